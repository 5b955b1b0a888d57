"""A longitudinal study whose participant-level outputs are written directly, so that no scan is measured."""

import numpy as np
import pandas as pd
import pytest

from bids_app.cli.configure import resolve_settings
from bids_app.dataset import files
from bids_app.dataset.status import write_status
from bids_app.group import publishing
from bids_app.participant.anat.modality import T1W
from bids_app.participant.jobs import build_scan_jobs
from bids_app.participant.longitudinal.outputs import (
    build_expected_change_status,
    find_processed_t1w_sessions,
    get_change_status_path,
)
from bids_app.participant.options import ScanOptions
from bids_app.participant.page import write_participant_report
from bids_app.participant.preflight import select_visits
from tests.conftest import read_tsv
from tests.support.scans import run_parkscan

PARTICIPANT_IDS = [f"sub-{group}{index}" for group in "cp" for index in range(6)]
REGION_VOLUMES = {
    "midbrain": 6e3,
    "pons_left": 7e3,
    "pons_right": 7e3,
    "tiv": 1.5e6,
    "third_ventricle": 900,
    "fourth_ventricle": 1500,
}


def write_change_table(output_directory, participant_id, t1w_statuses, temporary_directory):
    """Write a change of -2% from the first of `t1w_statuses` to each later one, as a stub of `run_change_stage`."""
    reference_session, *session_ids = t1w_statuses
    table = pd.DataFrame({"session_id": session_ids, "reference_session": reference_session, "atlas": "parkscan"})
    table = table.assign(region="midbrain", measure="volume", value=-0.02, reason=None, percent=-2)
    name = f"{participant_id}/{participant_id}_desc-change_stats.tsv"
    files.write_table(temporary_directory / name, table)
    return {"outputs": {"desc-change_stats.tsv": name}}


def _write_scan_outputs(job, rng):
    """Write a regional table with 2% noise, and a successful status, for `job`."""
    if job.modality is T1W:
        rows = [("parkscan", region, "volume", volume) for region, volume in REGION_VOLUMES.items()]
    else:
        rows = [("JHU", "pons", "fa", 0.5)]
    table = pd.DataFrame(rows, columns=["atlas", "region", "measure", "value"]).assign(reason=None)
    table["value"] *= rng.normal(1, 0.02, len(table))
    path = job.status_path.with_name(f"{job.visit.id}_desc-test_stats.tsv")
    files.write_table(path, table)
    outputs = {"desc-test_stats.tsv": str(path.relative_to(job.options.output_dir))}
    write_status(job.status_path, job.build_expected_status().model_copy(update={"outputs": outputs}))


def write_outputs(study_directory, *participant_ids):
    """Write status files, tables and pages for the unmeasured scans of `participant_ids`; by default, of all."""
    flags = {
        "bids_dir": study_directory / "bids",
        "output_dir": study_directory / "out",
        "participant_label": participant_ids,
    }
    options = resolve_settings(flags).get_options(ScanOptions)
    rng = np.random.default_rng(0)
    for participant_id, jobs in build_scan_jobs(select_visits(options), options, None).items():
        for job in jobs:
            if not job.read_up_to_date_status():
                _write_scan_outputs(job, rng)
        t1w_statuses = find_processed_t1w_sessions(options.output_dir, participant_id)
        if len(t1w_statuses) > 1:
            fields = write_change_table(options.output_dir, participant_id, t1w_statuses, options.output_dir)
            status = build_expected_change_status(t1w_statuses).model_copy(update=fields)
            write_status(get_change_status_path(options.output_dir, participant_id), status)
        write_participant_report(participant_id, options)


def write_study(study_directory):
    """Write the subdirectories `bids` and `out`. All participants have a T1w in ses-1; sub-c0 has both scans, twice."""
    participants = pd.DataFrame({"participant_id": PARTICIPANT_IDS, "group": np.repeat(["control", "PSP"], 6)})
    files.write_table(study_directory / "bids/participants.tsv", participants)
    files.write_json(study_directory / "bids/dataset_description.json", {"Name": "simulated", "BIDSVersion": "1.11.0"})
    names = [f"{participant_id}/ses-1/anat/{participant_id}_ses-1_T1w" for participant_id in PARTICIPANT_IDS]
    names += [
        "sub-c0/ses-2/anat/sub-c0_ses-2_T1w",
        "sub-c0/ses-1/dwi/sub-c0_ses-1_dwi",
        "sub-c0/ses-2/dwi/sub-c0_ses-2_dwi",
    ]
    for name in names:
        files.write_text(study_directory / f"bids/{name}.nii.gz", name)
    write_outputs(study_directory)
    return study_directory


def run_level(study_directory, level, *options):
    return run_parkscan(study_directory / "bids", study_directory / "out", level, "--nprocs", 1, *options)


def run_group(study_directory, *options, name="main"):
    """Run a group comparison, and return its cohort.tsv indexed by participant, session and modality."""
    analysis_options = ["--analyses", "compare", "--features", "volumes-parkscan", "--covariates", "none"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(publishing, "render_figure", lambda drawing: {})
        assert run_level(study_directory, "group", *analysis_options, "--analysis-name", name, *options) == 0
    cohort = read_tsv(study_directory / "out/group" / name / "cohort.tsv")
    return cohort.set_index(["participant_id", "session_id", "modality"])


def write_overrides(path, *rows):
    """Write a table for `--qc-overrides` to `path`, and return `path`."""
    files.write_table(path, pd.DataFrame(rows, columns=["participant_id", "session_id", "modality", "qc"]))
    return path
