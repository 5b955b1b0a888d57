"""Follow-up analyses and pages use the registered change, and baseline results do not depend on it."""

import re
import shutil

import numpy as np
import pandas as pd
import pytest

import parkscan
from bids_app.dataset import files
from bids_app.dataset.quality import QcRule
from bids_app.dataset.status import read_status, write_status
from bids_app.group.study import loading
from bids_app.participant.group_summaries import read_participant_summaries
from bids_app.participant.longitudinal.outputs import get_change_status_path
from tests.compatibility.tables import list_tables
from tests.conftest import read_tsv
from tests.support.follow_up_study import (
    STANDARD_ERROR,
    YEARLY_LOG_CHANGE,
    get_t1w_path,
    patch_registration,
    read_participant_table,
    read_single_scan_volumes,
    run_participant_level,
    write_dataset,
)
from tests.support.reports import extract_visible_text
from tests.support.stored_study import write_overrides

pytestmark = pytest.mark.usefixtures("disabled_rendering", "reduced_resampling")

PARTICIPANT_IDS = [f"sub-{group}{index}" for group in "cp" for index in range(7)]
PATIENT_COUNT = 7
BIOMARKERS = ["midbrain", "pons", "thalamus"]


@pytest.fixture(scope="module")
def measured_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("follow_up")
    write_dataset(directory, PARTICIPANT_IDS)
    with pytest.MonkeyPatch.context() as monkeypatch:
        patch_registration(monkeypatch)
        assert run_participant_level(directory) == 0
    return directory


@pytest.fixture
def study_directory(measured_directory, tmp_path, monkeypatch):
    patch_registration(monkeypatch)
    return shutil.copytree(measured_directory, tmp_path / "study")


def run_group(study_directory, *analyses, **options):
    options = {"features": ["staging-volumes"], "covariates": ["tiv"], "biomarkers": BIOMARKERS} | options
    return parkscan.group(study_directory / "bids", study_directory / "out", analyses=analyses, nprocs=1, **options)


def get_patient_rate(result):
    return result.tables["change/rates"].set_index(["group", "feature"]).loc["PSP", "midbrain"]


def read_page_text(study_directory, participant_id):
    return extract_visible_text((study_directory / f"out/{participant_id}.html").read_text())


def list_page_comparisons(study_directory, participant_id):
    return re.findall(r"change in volume from (\S+) to (\S+)\.", read_page_text(study_directory, participant_id))


def update_change_status(study_directory, participant_id, **fields):
    path = get_change_status_path(study_directory / "out", participant_id)
    write_status(path, read_status(path).model_copy(update=fields))


def read_baseline_results(study_directory):
    """Run the baseline analyses, and return their tables without the rows of later visits, and the model's arrays."""
    run_group(study_directory, "compare", "classify", "stage", permutations=0, match_on=["none"])
    directory = study_directory / "out/group/main"
    names = [name for name in list_tables(directory) if "/" in name]
    tables = {name: read_tsv(directory / name).drop(columns="years", errors="ignore") for name in names}
    tables = {
        name: table[table["session_id"] == "ses-1"].reset_index(drop=True) if "session_id" in table else table
        for name, table in tables.items()
    }
    with np.load(directory / "model/arrays.npz") as arrays:
        return tables, dict(arrays)


def test_later_visits_change_no_baseline_result(study_directory, tmp_path):
    write_dataset(tmp_path / "baseline", PARTICIPANT_IDS, ["ses-1"])
    assert run_participant_level(tmp_path / "baseline") == 0
    expected_tables, expected_arrays = read_baseline_results(tmp_path / "baseline")
    actual_tables, actual_arrays = read_baseline_results(study_directory)
    required_names = ["features/staging-volumes", "classification/predictions", "staging/PSP/stages", "norms/z_scores"]
    assert {f"{name}.tsv" for name in required_names} <= expected_tables.keys()
    for name, expected in expected_tables.items():
        pd.testing.assert_frame_equal(actual_tables[name], expected, check_exact=True, obj=name)
    np.testing.assert_equal(actual_arrays, expected_arrays)


def test_staging_follows_registered_change_and_names_visits_without_it(study_directory):
    """The single-scan volumes have no trend and 2% of noise, so they would give no precise decline."""
    get_change_status_path(study_directory / "out", "sub-p0").unlink()
    result = run_group(study_directory, "stage")
    change = result.tables["staging/PSP/yearly_change"].set_index("measure").loc[BIOMARKERS]
    assert (change["per_year"] < -10 * change["standard_error"]).all()
    assert (change["n"] == PATIENT_COUNT - 1).all()
    assert any("sub-p0 ses-2, sub-p0 ses-3" in note for note in result.notes)


def test_page_ranges_show_longitudinal_volumes_and_measures_table_does_not(study_directory):
    run_group(study_directory, "compare")
    rows_by_session = read_participant_summaries(study_directory / "out", "sub-p0")["main"].reference_rows
    actual = [row.value for rows in rows_by_session.values() for row in rows if "midbrain" in row.name.casefold()]
    expected = read_participant_table(study_directory, "sub-p0", "longitudinal").loc["midbrain", "value"]
    assert actual == [f"{volume:,.0f}" for volume in expected]
    measures = read_tsv(study_directory / "out/group/main/measures.tsv").query("participant_id == 'sub-p0'")
    single_scan_volumes = read_single_scan_volumes(study_directory, "sub-p0").loc["midbrain"]
    assert measures["parkscan_midbrain_volume"].tolist() == single_scan_volumes.tolist()


def test_rates_use_outputs_alone(study_directory):
    for path in list(study_directory.glob("bids/sub-*/ses-*")):
        shutil.rmtree(path)
    rate = get_patient_rate(run_group(study_directory, "change"))
    assert (rate["n"], rate["source"]) == (PATIENT_COUNT, "registered visits")
    assert rate["rate"] == pytest.approx(YEARLY_LOG_CHANGE, abs=0.001)


def test_rates_split_at_changed_correction(study_directory):
    for session_id, flag in (("ses-1", "DIS3D"), ("ses-2", "DIS2D"), ("ses-3", "ND")):
        files.write_json(get_t1w_path(study_directory, "sub-p0", session_id, ".json"), {"ImageType": [flag]})
    assert run_participant_level(study_directory) == 0
    result = run_group(study_directory, "change")
    assert get_patient_rate(result)["n"] == PATIENT_COUNT - 1
    assert any("sub-p0 (NonlinearGradientCorrection)" in note for note in result.notes)


def test_staging_marks_changed_protocol(study_directory):
    for session_id, echo_time in (("ses-1", 0.003), ("ses-2", 0.003), ("ses-3", 0.006)):
        path = study_directory / f"out/sub-p0/{session_id}/anat/sub-p0_{session_id}_status.json"
        write_status(path, read_status(path).model_copy(update={"protocol": {"EchoTime": echo_time}}))
    follow_up = run_group(study_directory, "stage").tables["staging/PSP/follow_up"]
    marked_visits = follow_up.loc[follow_up["scanner_switched"], ["participant_id", "session_id"]]
    assert marked_visits.to_numpy().tolist() == [["sub-p0", "ses-3"]]


def test_rates_exclude_and_name_change_of_earlier_method(study_directory):
    update_change_status(study_directory, "sub-p0", methods={"change": 1})
    result = run_group(study_directory, "change")
    assert get_patient_rate(result)["n"] == PATIENT_COUNT - 1
    assert any("earlier method" in note and "sub-p0" in note for note in result.notes)


def test_later_review_of_reference_keeps_only_change_between_other_visits(study_directory):
    """The failed reference adds a false change of 30% to both later visits."""
    path = study_directory / "out/sub-p0/sub-p0_desc-change_stats.tsv"
    table = read_tsv(path)
    files.write_table(path, table.assign(value=table["value"] + 0.3))
    overrides = write_overrides(study_directory / "qc.tsv", ("sub-p0", "ses-1", "anat", "excluded"))
    rate = get_patient_rate(run_group(study_directory, "change", qc_overrides=overrides))
    assert (rate["n"], rate["source"]) == (PATIENT_COUNT, "registered visits")
    assert rate["rate"] == pytest.approx(YEARLY_LOG_CHANGE, abs=0.001)

    assert list_page_comparisons(study_directory, "sub-p0") == [("ses-2", "ses-3")]
    log_ratio = table.query("region == 'midbrain'")["value"].diff().iloc[-1]
    log_ratios = log_ratio + 1.96 * np.sqrt(2) * STANDARD_ERROR * np.array([0, -1, 1])
    expected_text = "{:+.1f} ({:+.1f} to {:+.1f})".format(*100 * np.expm1(log_ratios))
    assert expected_text in read_page_text(study_directory, "sub-p0")

    assert run_participant_level(study_directory) == 0
    assert "The main measures" not in read_page_text(study_directory, "sub-p0")
    assert get_patient_rate(run_group(study_directory, "change"))["rate"] == pytest.approx(rate["rate"], rel=1e-4)
    assert "The main measures" in read_page_text(study_directory, "sub-p0")


def test_withdrawn_review_names_visit_that_lacks_change(study_directory):
    path = study_directory / "qc.tsv"
    run_group(study_directory, "compare", qc_overrides=write_overrides(path, ("sub-p0", "ses-3", "anat", "excluded")))
    assert run_participant_level(study_directory) == 0
    result = run_group(study_directory, "change", qc_overrides=write_overrides(path, ("sub-p0", "ses-3", "anat", "ok")))
    assert [note for note in result.notes if "failed review" in note and "sub-p0 ses-3" in note] != []
    assert not any("rates of change exclude" in note for note in result.notes)


def test_page_omits_change_to_scan_that_qc_excludes(study_directory, monkeypatch):
    status_path = study_directory / "out/sub-p0/ses-2/anat/sub-p0_ses-2_status.json"
    write_status(status_path, read_status(status_path).model_copy(update={"qc": {"smoothness_bone": 9.0}}))
    monkeypatch.setattr(loading, "fit_qc_rules", lambda *_: [QcRule("smoothness_bone", 5, "excluded", "over 5 mm")])
    run_group(study_directory, "compare")
    assert list_page_comparisons(study_directory, "sub-p0") == [("ses-1", "ses-3")]
    assert list_page_comparisons(study_directory, "sub-p1") == [("ses-1", "ses-2"), ("ses-1", "ses-3")]
