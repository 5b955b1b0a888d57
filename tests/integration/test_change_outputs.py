"""One participant's tables of change and of longitudinal volumes, and their page, with a stub for registration."""

import re
import shutil

import numpy as np
import pytest

from bids_app.dataset import files
from bids_app.dataset.overrides import QcOverride
from bids_app.dataset.participant_derivatives import ParticipantDerivatives
from bids_app.dataset.reviews import get_review_path, load_review, save_review
from bids_app.dataset.status import read_status, write_status
from bids_app.participant.longitudinal.outputs import get_change_status_path
from tests.support.follow_up_study import (
    STANDARD_ERROR,
    YEARLY_LOG_CHANGE,
    get_t1w_path,
    patch_registration,
    read_participant_table,
    read_single_scan_volumes,
    run_participant_level,
    write_dataset,
    write_visit_days,
)
from tests.support.reports import extract_visible_text

PARTICIPANT_ID = "sub-p0"


@pytest.fixture
def template_sessions(monkeypatch):
    return patch_registration(monkeypatch)


@pytest.fixture
def study_directory(tmp_path, template_sessions):
    write_dataset(tmp_path, [PARTICIPANT_ID])
    return tmp_path


def read_tables(study_directory, exit_code=0):
    """Run the participant level, and return the change table and the longitudinal volumes."""
    assert run_participant_level(study_directory) == exit_code
    return [read_participant_table(study_directory, PARTICIPANT_ID, name) for name in ("change", "longitudinal")]


def read_page_text(study_directory):
    return extract_visible_text((study_directory / f"out/{PARTICIPANT_ID}.html").read_text())


def store_review(study_directory, session_id, qc_label):
    review = load_review(study_directory / "out", [QcOverride(PARTICIPANT_ID, session_id, {"qc": qc_label})], ())
    save_review(study_directory / "out", review, [PARTICIPANT_ID])


def write_sidecars(study_directory, *flags_by_visit):
    for number, flags in enumerate(flags_by_visit, 1):
        path = get_t1w_path(study_directory, PARTICIPANT_ID, f"ses-{number}", ".json")
        files.write_json(path, {"ImageType": ["ORIGINAL", "PRIMARY", "M", *flags]})


def assert_level_matches_single_scans(study_directory, volumes, session_ids):
    expected = read_single_scan_volumes(study_directory, PARTICIPANT_ID).loc["midbrain", session_ids].prod()
    assert volumes.loc["midbrain", "value"][session_ids].prod() == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize(
    ("description", "expected"),
    [
        ("change", "session_id reference_session atlas region measure value se reason percent"),
        ("longitudinal", "session_id atlas region measure value reason"),
    ],
)
def test_table_and_sidecar_have_documented_columns(study_directory, description, expected):
    read_tables(study_directory)
    path = study_directory / f"out/{PARTICIPANT_ID}/{PARTICIPANT_ID}_desc-{description}_stats.tsv"
    assert path.read_text().splitlines()[0].split() == expected.split()
    assert list(files.read_json(path.with_suffix(".json"))) == expected.split()


def test_volumes_have_ratios_of_change_and_level_of_single_scans(study_directory):
    change, volumes = read_tables(study_directory)
    log_volumes = np.log(volumes["value"].unstack())
    log_ratios = log_volumes.sub(log_volumes["ses-1"], axis=0).stack()
    np.testing.assert_allclose(log_ratios[change.index], change["value"], atol=1e-6, equal_nan=False)
    assert_level_matches_single_scans(study_directory, volumes, ["ses-1", "ses-2", "ses-3"])
    assert (change["se"] == STANDARD_ERROR).all()


@pytest.mark.parametrize(("region", "pattern"), [("whole_brain", "^cerebral"), ("ventricles", "^(3rd|lateral)")])
def test_total_takes_level_from_its_parcels(study_directory, region, pattern):
    _, volumes = read_tables(study_directory)
    totals = read_single_scan_volumes(study_directory, PARTICIPANT_ID).filter(regex=pattern, axis=0).sum()
    assert volumes.loc[region, "value"].prod() == pytest.approx(totals.prod(), rel=1e-6)


@pytest.mark.parametrize(
    ("flags", "expected_name"),
    [(["NORM", "ND"], "NonlinearGradientCorrection"), (["DIS3D"], "intensity_normalisation")],
)
def test_changed_correction_is_named_and_omitted_from_level(study_directory, flags, expected_name):
    write_sidecars(study_directory, ["NORM", "DIS3D"], ["NORM", "DIS3D"], flags)
    change, volumes = read_tables(study_directory)
    for table in (change, volumes):
        assert table["value"].notna().all()
        assert set(table["reason"].dropna().index.unique("session_id")) == {"ses-3"}
        assert f"({expected_name})" in table.loc[("midbrain", "ses-3"), "reason"]
    assert_level_matches_single_scans(study_directory, volumes, ["ses-1", "ses-2"])


def test_corrections_do_not_split_protocol_of_qc_rules(study_directory):
    write_sidecars(study_directory, ["NORM", "DIS3D"], ["ND"])
    read_tables(study_directory)
    scans = ParticipantDerivatives.from_directory(study_directory / "out", (), ()).build_scan_table()
    assert scans["protocol"].nunique() == 1


def test_duplicate_scan_is_omitted_from_level(study_directory):
    shutil.copy(*(get_t1w_path(study_directory, PARTICIPANT_ID, name) for name in ("ses-2", "ses-3")))
    _, volumes = read_tables(study_directory)
    assert volumes.loc["midbrain", "reason"].dropna().index.tolist() == ["ses-3"]
    assert_level_matches_single_scans(study_directory, volumes, ["ses-1", "ses-2"])


def test_other_head_has_no_volumes(study_directory, monkeypatch):
    patch_registration(monkeypatch, other_head_sessions=["ses-1"])
    _, volumes = read_tables(study_directory, exit_code=65)
    assert volumes.xs("ses-1", level=1)["value"].isna().all()
    assert_level_matches_single_scans(study_directory, volumes, ["ses-2", "ses-3"])


def test_editing_times_changes_reference_once(study_directory, template_sessions):
    read_tables(study_directory)
    write_visit_days(study_directory, PARTICIPANT_ID, {"ses-1": 700, "ses-2": 300, "ses-3": 0})
    assert run_participant_level(study_directory, "--session-label", "1") == 0
    change, volumes = read_tables(study_directory)
    assert set(change["reference_session"]) == {"ses-3"}
    assert volumes.loc["midbrain"].index.tolist() == ["ses-3", "ses-2", "ses-1"]
    assert len(template_sessions) == 2


def test_failed_reference_is_left_out_of_template_until_review_is_withdrawn(study_directory, template_sessions):
    expected, _ = read_tables(study_directory)
    store_review(study_directory, "ses-1", "excluded")
    read_tables(study_directory)
    change, volumes = read_tables(study_directory)
    assert template_sessions[1:] == [["ses-2", "ses-3"]]
    assert set(change["reference_session"]) == {"ses-2"}
    assert change.loc[("midbrain", "ses-3"), "value"] == pytest.approx(YEARLY_LOG_CHANGE, abs=0.005)
    assert change.xs("ses-1", level=1)[["value", "se", "percent"]].isna().all(axis=None)
    assert volumes.xs("ses-1", level=1)["value"].isna().all()
    assert volumes.xs("ses-1", level=1)["reason"].str.contains("failed review").all()
    assert_level_matches_single_scans(study_directory, volumes, ["ses-2", "ses-3"])
    assert re.findall(r"change in volume from (\S+) to (\S+)\.", read_page_text(study_directory)) == [
        ("ses-2", "ses-3")
    ]

    store_review(study_directory, "ses-1", "flagged")
    assert read_tables(study_directory)[0].equals(expected)


@pytest.mark.parametrize(("failed_sessions", "expected_sessions"), [(["ses-1", "ses-3"], ["ses-2"]), ([""], [])])
def test_fewer_than_two_passed_visits_have_no_change(study_directory, failed_sessions, expected_sessions):
    read_tables(study_directory)
    for session_id in failed_sessions:
        store_review(study_directory, session_id, "excluded")
    change, volumes = read_tables(study_directory)
    assert change["value"].isna().all()
    assert volumes["value"].dropna().index.unique("session_id").tolist() == expected_sessions
    assert (volumes["value"].isna() == volumes["reason"].notna()).all()
    assert "change in volume from" not in read_page_text(study_directory)


def test_damaged_review_fails_only_its_participant(study_directory):
    write_dataset(study_directory, [PARTICIPANT_ID, "sub-p1"])
    read_tables(study_directory)
    files.write_json(get_review_path(study_directory / "out", PARTICIPANT_ID), {"overrides": 1})
    get_change_status_path(study_directory / "out", "sub-p1").unlink()
    assert run_participant_level(study_directory) == 65
    assert get_change_status_path(study_directory / "out", "sub-p1").exists()
    assert "change in volume from" not in read_page_text(study_directory)


def test_change_of_earlier_method_is_measured_again(study_directory, template_sessions):
    read_tables(study_directory)
    path = get_change_status_path(study_directory / "out", PARTICIPANT_ID)
    write_status(path, read_status(path).model_copy(update={"methods": {"change": 1}}))
    read_tables(study_directory)
    assert len(template_sessions) == 2
    assert read_status(path).methods == {"change": 2}


def test_page_gives_interval_and_only_longitudinal_volumes(study_directory):
    change, volumes = read_tables(study_directory)
    text = read_page_text(study_directory)
    log_ratios = change.loc[("midbrain", "ses-2"), "value"] + 1.96 * STANDARD_ERROR * np.array([0, -1, 1])
    assert "{:+.1f} ({:+.1f} to {:+.1f})".format(*100 * np.expm1(log_ratios)) in text
    assert " ".join(f"{volume:,.0f}" for volume in volumes.loc["midbrain", "value"]) in text
    single_scan_volumes = read_single_scan_volumes(study_directory, PARTICIPANT_ID).map("{:,.0f}".format)
    assert [volume for volume in single_scan_volumes.loc["cerebral_white_matter_left"] if volume in text] == []
    assert all(volume in text for volume in single_scan_volumes.loc["tiv"])
