"""A study with follow-up whose T1w outputs are written directly, and whose change stage has a stub for registration."""

import zlib
from types import SimpleNamespace

import numpy as np
import pandas as pd

from bids_app.cli.configure import resolve_settings
from bids_app.core.imaging.volume import Grid
from bids_app.core.messages import Message
from bids_app.dataset import files
from bids_app.dataset.status import write_status
from bids_app.participant.jobs import build_scan_jobs, describe_acquisition
from bids_app.participant.longitudinal import stage
from bids_app.participant.options import ScanOptions
from bids_app.participant.preflight import select_visits
from tests.conftest import read_tsv
from tests.support.stored_study import run_level

SESSION_YEARS = {"ses-1": 0, "ses-2": 1, "ses-3": 2}
YEARLY_LOG_CHANGE = -0.02  # of every region; the single-scan volumes have noise, and no trend
STANDARD_ERROR = 0.004
_SCAN_VOLUMES = {
    **{("parkscan", name): 6e3 for name in ("midbrain", "pons", "thalamus", "pons_left", "pons_right")},
    ("parkscan", "third_ventricle"): 900,
    ("parkscan", "fourth_ventricle"): 1500,
    ("Neuromorphometrics", "3rd_ventricle"): 900,
    ("Neuromorphometrics", "lateral_ventricle_left"): 9e3,
    ("Neuromorphometrics", "cerebral_white_matter_left"): 2e5,
    ("Neuromorphometrics", "cerebral_white_matter_right"): 2e5,
}
_CHANGE_REGIONS = [("parkscan", "whole_brain"), ("parkscan", "ventricles"), *_SCAN_VOLUMES]


def _create_rng(*labels):
    return np.random.default_rng(zlib.crc32(" ".join(labels).encode()))


def _compute_log_volumes(visit_label):
    """Return the registered log volumes, from an arbitrary level, of a visit such as `sub-1/ses-2`."""
    noise = _create_rng(visit_label, "change").normal(0, 0.001, len(_CHANGE_REGIONS))
    return YEARLY_LOG_CHANGE * SESSION_YEARS[visit_label.split("/")[1]] + noise


def patch_registration(monkeypatch, other_head_sessions=()):
    """Replace the image processing of the change stage. Return a list that receives the sessions of each template."""
    template_sessions = []

    def group_sessions(features):
        mismatches = {name: 0.1 for name in features if name in other_head_sessions}
        return [name for name in features if name not in mismatches], mismatches

    def measure_change(features, reference_session):
        template_sessions.append(list(features))
        rows = pd.DataFrame(_CHANGE_REGIONS, columns=["atlas", "region"])
        rows = rows.assign(reference_session=reference_session, measure="volume", se=STANDARD_ERROR, reason=None)
        reference_volumes = _compute_log_volumes(features[reference_session])
        tables = {
            name: rows.assign(session_id=name, value=_compute_log_volumes(label) - reference_volumes)
            for name, label in features.items()
        }
        return SimpleNamespace(session_changes={name: SimpleNamespace(table=table) for name, table in tables.items()})

    monkeypatch.setattr(stage, "read_visit_anatomy", lambda _, status: status.outputs["desc-test_stats.tsv"])
    monkeypatch.setattr(stage, "AlignmentFeatures", lambda path: path.partition("/anat/")[0])
    monkeypatch.setattr(stage, "iter_change_regions", lambda: _CHANGE_REGIONS)
    monkeypatch.setattr(stage, "group_sessions_by_identity", group_sessions)
    monkeypatch.setattr(stage, "measure_change", measure_change)
    monkeypatch.setattr(stage, "render_change_figures", lambda *_: {})
    monkeypatch.setattr(stage, "_describe_scale_correction", lambda *_: Message("example", t"The scale is unchanged."))
    return template_sessions


def _write_t1w_outputs(job):
    participant_id, session_id = job.visit.id
    volumes = pd.Series(_SCAN_VOLUMES) * _create_rng(participant_id).normal(1, 0.04, len(_SCAN_VOLUMES))
    if participant_id.startswith("sub-p"):
        volumes *= _create_rng(participant_id, "severity").uniform(0.7, 0.9)
    volumes["parkscan", "tiv"] = 1.5e6 * _create_rng(participant_id, "tiv").normal(1, 0.05)
    volumes *= _create_rng(participant_id, session_id).normal(1, 0.02, len(volumes))
    table = volumes.rename_axis(["atlas", "region"]).rename("value").reset_index()
    path = job.status_path.with_name(f"{job.visit.id}_desc-test_stats.tsv")
    files.write_table(path, table.assign(measure="volume", reason=None).iloc[:, [0, 1, 3, 2, 4]])
    fields = describe_acquisition(job.scans[0], Grid.from_bounds((0, 0, 0), (2, 2, 2), 1))
    fields["outputs"] = {"desc-test_stats.tsv": str(path.relative_to(job.options.output_dir))}
    write_status(job.status_path, job.build_expected_status().model_copy(update=fields))


def write_visit_days(study_directory, participant_id, days_by_session):
    table = pd.DataFrame(days_by_session.items(), columns=["session_id", "days_from_baseline"])
    files.write_table(study_directory / f"bids/{participant_id}/{participant_id}_sessions.tsv", table)


def write_dataset(study_directory, participant_ids, session_ids=tuple(SESSION_YEARS)):
    """Write the subdirectory `bids`, whose images are text. An id that starts with `sub-p` is a patient's."""
    groups = ["PSP" if name.startswith("sub-p") else "control" for name in participant_ids]
    participants = pd.DataFrame({"participant_id": participant_ids, "group": groups})
    files.write_table(study_directory / "bids/participants.tsv", participants)
    files.write_json(study_directory / "bids/dataset_description.json", {"Name": "simulated", "BIDSVersion": "1.11.0"})
    for participant_id in participant_ids:
        write_visit_days(study_directory, participant_id, {name: 365.25 * SESSION_YEARS[name] for name in session_ids})
        for session_id in session_ids:
            path = get_t1w_path(study_directory, participant_id, session_id)
            files.write_text(path, path.name)


def get_t1w_path(study_directory, participant_id, session_id, extension=".nii.gz"):
    return study_directory / f"bids/{participant_id}/{session_id}/anat/{participant_id}_{session_id}_T1w{extension}"


def run_participant_level(study_directory, *options):
    """Write the outputs of each unmeasured T1w, run the participant level, and return its exit code."""
    flags = {"bids_dir": study_directory / "bids", "output_dir": study_directory / "out"}
    scan_options = resolve_settings(flags).get_options(ScanOptions)
    for jobs in build_scan_jobs(select_visits(scan_options), scan_options, None).values():
        for job in jobs:
            if not job.read_up_to_date_status():
                _write_t1w_outputs(job)
    return run_level(study_directory, "participant", *options)


def read_participant_table(study_directory, participant_id, description):
    """Read the table `desc-<description>` of `participant_id`, indexed by region and session."""
    path = study_directory / f"out/{participant_id}/{participant_id}_desc-{description}_stats.tsv"
    return read_tsv(path).set_index(["region", "session_id"])


def read_single_scan_volumes(study_directory, participant_id):
    """Return the single-scan volumes of `participant_id`, with a row for each region and a column for each session."""
    paths = sorted(study_directory.glob(f"out/{participant_id}/ses-*/anat/*_stats.tsv"))
    return pd.DataFrame({path.parents[1].name: read_tsv(path).set_index("region")["value"] for path in paths})
