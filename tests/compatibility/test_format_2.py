"""Outputs and models of parkscan 0.2.0 (format 2) still open, and give the results that they gave then."""

import json
import re
import shutil
from functools import partial

import pandas as pd
import pytest

from bids_app.cli.configure import resolve_settings
from bids_app.cli.main import main
from bids_app.core.atlases.regions import MIDBRAIN_NUCLEI
from bids_app.core.measures import PROCESSING_STAGES
from bids_app.dataset.participant_derivatives import ParticipantDerivatives
from bids_app.dataset.status import read_status, write_status
from bids_app.group.study import loading
from bids_app.participant.anat import stage as anat_stage
from bids_app.participant.dwi import stage as dwi_stage
from bids_app.participant.dwi.modality import DIFFUSION
from bids_app.participant.execution import run_scan_stage
from bids_app.participant.jobs import ScanJob
from bids_app.participant.longitudinal import stage as change_stage
from bids_app.participant.longitudinal.record import read_change_record
from bids_app.participant.options import ScanOptions
from bids_app.participant.preflight import select_visits
from tests.compatibility.archives import FORMAT_2_ARCHIVE, INPUTS_ARCHIVE, extract_archive
from tests.compatibility.cohort import write_cohort, write_tsv
from tests.compatibility.format_2 import MODEL_RUNS, PARTICIPANT_COMMAND, add_faulty_scans, predict_new_participants
from tests.compatibility.pins import run_command
from tests.compatibility.tables import assert_tables_match, list_tables, read_cells
from tests.support.scans import ANAT_STEM, DWI_STEM
from tests.support.stored_study import write_change_table


@pytest.fixture
def archive_root(tmp_path, monkeypatch):
    extract_archive(INPUTS_ARCHIVE, tmp_path)
    extract_archive(FORMAT_2_ARCHIVE, tmp_path)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def read_tables(directory, pattern="**/*.tsv"):
    return {name: read_cells(directory / name) for name in list_tables(directory, pattern)}


def read_modification_times(directory):
    return {path: path.stat().st_mtime_ns for suffix in ("tsv", "nii.gz") for path in directory.rglob(f"*.{suffix}")}


def update_status(path, **fields):
    write_status(path, read_status(path).model_copy(update=fields))


def mark_as_remeasured(status_paths):
    """Set each stage that the statuses at `status_paths` record to its current version."""
    for path in status_paths:
        update_status(path, methods={name: PROCESSING_STAGES[name].version for name in read_status(path).methods})


def remove_t1w_correction(status_path):
    protocol = read_status(status_path).protocol | {"distortion": "none"}
    update_status(status_path, methods={"diffusion": 2}, protocol=protocol)


@pytest.mark.parametrize("run_name", MODEL_RUNS)
def test_model_gives_stored_predictions(archive_root, run_name):
    """The tables have a column for each part of a model: probabilities, stages, subtypes and z-scores."""
    expected = read_tables(archive_root / run_name.replace("/", "/scored/"), "predictions*.tsv")
    predict_new_participants(run_name, "actual")
    assert_tables_match(read_tables(archive_root / "actual", "predictions*.tsv"), expected)


def test_participant_level_would_remeasure_t1w_and_series_corrected_against_it(archive_root, capsys):
    add_faulty_scans(archive_root / "raw")
    assert main([*PARTICIPANT_COMMAND.split(), "--participant-label", "001", "--dry-run"]) == 0
    stderr = capsys.readouterr().err
    assert "The outputs of 4 scans were made by an earlier method" in stderr
    assert stderr.count("would measure") == 4


def test_participant_level_reuses_series_not_corrected_against_t1w(archive_root):
    """A run that measures no T1w also keeps the change between visits."""
    add_faulty_scans(archive_root / "raw")
    directory = archive_root / "scans/out/sub-001"
    remove_t1w_correction(archive_root / f"scans/out/{DWI_STEM}_status.json")
    expected = read_modification_times(directory)
    (archive_root / "scans/out/sub-001.html").unlink()
    run_command(f"{PARTICIPANT_COMMAND} --participant-label 001 --modalities dwi")
    assert directory / "sub-001_desc-change_stats.tsv" in expected
    assert read_modification_times(directory) == expected


def write_stub_t1w_outputs(job, temporary_directory):
    """Write only a regional table, under a new name, as a stub of `run_t1w_stage`."""
    name = f"{job.relative_directory}/{job.visit.id}_desc-new_stats.tsv"
    row = {"atlas": "parkscan", "region": "pons", "measure": "volume", "value": 15e3, "reason": None}
    write_tsv(temporary_directory / name, pd.DataFrame([row]))
    return {"outputs": {"desc-new_stats.tsv": name}}


def test_participant_level_replaces_t1w_and_change_outputs(archive_root, monkeypatch):
    """The stored files of ses-1 have `run` in their names, as when 0.2.0 selected one of several runs."""
    monkeypatch.setattr(anat_stage, "run_t1w_stage", write_stub_t1w_outputs)
    monkeypatch.setattr(change_stage, "run_change_stage", write_change_table)
    add_faulty_scans(archive_root / "raw")
    output_directory = archive_root / "scans/out"
    status_path = output_directory / f"{ANAT_STEM}_status.json"
    outputs = read_status(status_path).outputs
    run_outputs = {role: name.replace("_ses-1_", "_ses-1_run-1_") for role, name in outputs.items()}
    for role, name in outputs.items():
        (output_directory / name).rename(output_directory / run_outputs[role])
    update_status(status_path, outputs=run_outputs)
    command = f"{PARTICIPANT_COMMAND} --participant-label 001 --modalities anat"

    run_command(f"{command} --session-label 1")
    assert not list(output_directory.glob("sub-001/**/*desc-change*"))

    run_command(command)
    assert read_change_record(output_directory, "sub-001").table["region"].tolist() == ["midbrain", "midbrain"]
    paths = [path for path in output_directory.glob("sub-001/**/*") if path.is_file() and not path.name.startswith(".")]
    statuses = [read_status(path) for path in paths if path.name.endswith("_status.json")]
    expected = {output_directory / name for status in statuses for name in status.outputs.values()}
    assert {path for path in paths if not path.name.endswith("_status.json")} == expected


def test_series_records_version_of_t1w_that_corrected_it(archive_root, monkeypatch):
    """The predict level reuses a T1w of its model's version, and may correct a new series against it."""
    monkeypatch.setattr(dwi_stage, "run_dwi_stage", lambda *_: {"protocol": {"distortion": "t1w"}})
    output_directory = archive_root / "scans/out"
    options = resolve_settings({"bids_dir": archive_root / "raw", "output_dir": output_directory}).get_options(
        ScanOptions
    )
    job = ScanJob(select_visits(options)[0], DIFFUSION, options)
    t1w_status = read_status(output_directory / f"{ANAT_STEM}_status.json")
    status = job.run_and_commit(partial(run_scan_stage, job, {"anat": t1w_status}, []), archive_root)
    assert status.methods == {"diffusion": 2, "tissues": 2}


@pytest.mark.parametrize("modality", ["anat", "dwi"])
def test_group_level_rejects_mixed_tissue_versions(archive_root, capsys, modality):
    mark_as_remeasured(archive_root.glob(f"scans/out/sub-psp1/*/{modality}/*_status.json"))
    assert main(["scans/study", "scans/out", "group", "--dry-run"]) == 65
    stderr = capsys.readouterr().err
    assert f"the {modality} outputs were made in different ways" in stderr
    assert "run the participant level on all participants" in stderr


def test_series_not_corrected_against_t1w_matches_any_tissue_version(archive_root):
    *status_paths, last_path = sorted(archive_root.glob("scans/out/sub-*/*/dwi/*_status.json"))
    mark_as_remeasured(status_paths)
    remove_t1w_correction(last_path)
    derivatives = ParticipantDerivatives.from_directory(archive_root / "scans/out", (), ())
    assert derivatives.get_method_versions()["dwi.tissues"] == PROCESSING_STAGES["tissues"].version
    assert derivatives.find_outdated_release("dwi") is None


def test_model_requires_retraining_for_remeasured_outputs(archive_root, capsys):
    """The new T1w tables lack the volumes of the midbrain nuclei, which the model has among its features."""
    output_directory = archive_root / "actual"
    write_cohort(
        archive_root / "measured",
        archive_root / "scans/new",
        output_directory,
        with_maps=False,
        group_size=1,
        prefix="new",
    )
    for path in output_directory.glob("sub-*/*/anat/*_stats.tsv"):
        table = read_cells(path)
        write_tsv(path, table[~table["region"].str.startswith(MIDBRAIN_NUCLEI)])
    mark_as_remeasured(output_directory.glob("sub-*/*/anat/*_status.json"))
    command = "scans/new actual predict --model scans/out/group/main/model"
    run_command(command)
    predictions = read_cells(output_directory / "predictions.tsv")
    assert predictions["warnings"].str.contains("tissue volumes is not .* retrain").all()
    assert set(predictions.filter(like="z_volumes").stack()) == {"n/a"}
    assert set(predictions.filter(like="z_dti-roi").stack()) != {"n/a"}

    mark_as_remeasured(output_directory.glob("sub-*/*/dwi/*_status.json"))
    assert main([*command.split(), "--nprocs", "1"]) == 65
    assert re.search("the method for diffusion, .* cannot score these participants; retrain", capsys.readouterr().err)


def test_model_measures_no_scan_that_it_cannot_score(archive_root, capsys):
    assert main(["raw", "actual", "predict", "--model", "maps/out/group/skeleton/model", "--nprocs", "1"]) == 65
    assert re.search("cannot score .*sub-001_ses-1 dwi.*; retrain", capsys.readouterr().err)
    assert not (archive_root / "actual").exists()


def test_stored_outputs_and_settings_give_stored_tables(archive_root, monkeypatch):
    """The study has a failed scan, QC overrides, a protocol change and a duplicated T1w."""
    # 0.2.0 fitted the QC limits to all visits.
    monkeypatch.setattr(loading, "_mark_follow_up_scans", lambda scans, _: pd.Series(False, scans.index))
    directory = archive_root / "scans/out/group/reviewed"
    expected = read_tables(directory)
    shutil.copy(directory / "settings.toml", archive_root)
    shutil.rmtree(directory)
    run_command("scans/study scans/out group --config settings.toml")
    actual = read_tables(directory)
    # 0.2.0 had no table of outliers, tested no measure as a logarithm, and gave negative centiles.
    del actual["norms/outliers.tsv"]
    effects = actual["comparison/effects.tsv"]
    logged_features = effects["feature"][effects.pop("transform") == "log"]
    assert sorted(logged_features) == ["mcp_asymmetry", "medulla_asymmetry"]
    for tables in (actual, expected):  # every q-value depends on those two p-values
        effects = tables["comparison/effects.tsv"]
        tables["comparison/effects.tsv"] = effects[~effects["feature"].isin(logged_features)].drop(columns="q_value")
    expected["norms/centiles.tsv"] = expected["norms/centiles.tsv"].replace(r"^-.*", "0", regex=True)
    assert_tables_match(actual, expected)


def test_participant_page_shows_stored_notes_and_analyses(archive_root):
    """The page's links to `main` and `reviewed` come from their `people/*.json`."""
    status_path = archive_root / "scans/out/sub-001/sub-001_desc-change_status.json"
    assert any("EchoTime" in note for note in json.loads(status_path.read_text())["notes"])
    run_command("scans/study scans/out group --analysis-name later --analyses compare --features planimetry")
    page = (archive_root / "scans/out/sub-001.html").read_text()
    expected = ("group/main/", "group/reviewed/", "group/later/", "EchoTime")
    assert [text for text in expected if text not in page] == []


def test_stored_change_opens_without_standard_errors_or_volume_table(archive_root):
    record = read_change_record(archive_root / "scans/out", "sub-001")
    stored_table = pd.read_csv(archive_root / "scans/out/sub-001/sub-001_desc-change_stats.tsv", sep="\t")
    assert record.table["value"].equals(stored_table["value"])
    assert record.table["se"].isna().all()
    assert (record.method_version, record.has_volume_table) == (1, False)
