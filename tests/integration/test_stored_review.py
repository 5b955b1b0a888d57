"""The output directory stores a review, and every later run applies it."""

from pathlib import Path

import pandas as pd
import pytest

from bids_app.dataset import files
from bids_app.dataset.reviews import get_review_path
from bids_app.dataset.status import read_status
from tests.conftest import read_tsv
from tests.support.scans import collect_file_mtimes
from tests.support.stored_study import PARTICIPANT_IDS, run_group, run_level, write_overrides, write_study

EXCLUDED_SCAN = ("sub-c1", "ses-1", "anat")


def list_excluded_scans(cohort):
    return cohort.index[cohort["qc"] == "excluded"].tolist()


@pytest.fixture
def reviewed_study(tmp_path):
    """A study after a group run that excluded EXCLUDED_SCAN. The file of overrides no longer exists."""
    study_directory = write_study(tmp_path)
    run_group(
        study_directory, "--qc-overrides", write_overrides(study_directory / "qc.tsv", (*EXCLUDED_SCAN, "excluded"))
    )
    (study_directory / "qc.tsv").unlink()
    return study_directory


def test_group_level_applies_and_reports_stored_review_under_another_name(reviewed_study, capsys):
    capsys.readouterr()
    assert list_excluded_scans(run_group(reviewed_study, name="second")) == [EXCLUDED_SCAN]
    assert "sub-c1 ses-1 T1w (excluded)" in capsys.readouterr().err
    assert "sub-c1" not in set(read_tsv(reviewed_study / "out/group/second/features/volumes-parkscan.tsv").iloc[:, 0])


def test_second_review_adds_to_stored_review(reviewed_study):
    path = write_overrides(reviewed_study / "qc.tsv", ("sub-p1", None, None, "excluded"))
    cohort = run_group(reviewed_study, "--qc-overrides", path)
    assert list_excluded_scans(cohort) == [EXCLUDED_SCAN, ("sub-p1", "ses-1", "anat")]


def test_flagged_row_withdraws_stored_decision(reviewed_study):
    run_group(reviewed_study, "--qc-overrides", write_overrides(reviewed_study / "qc.tsv", (*EXCLUDED_SCAN, "flagged")))
    assert list_excluded_scans(run_group(reviewed_study)) == []


@pytest.mark.parametrize(("session_id", "options", "exit_code"), [("ses-1", ["--dry-run"], 0), ("ses-9", [], 65)])
def test_dry_or_rejected_run_stores_no_review(tmp_path, session_id, options, exit_code):
    study_directory = write_study(tmp_path)
    path = write_overrides(
        study_directory / "qc.tsv", (*EXCLUDED_SCAN, "excluded"), ("sub-p1", session_id, None, "excluded")
    )
    previous_mtimes = collect_file_mtimes(study_directory / "out")
    assert (
        run_level(study_directory, "group", "--features", "volumes-parkscan", "--qc-overrides", path, *options)
        == exit_code
    )
    assert collect_file_mtimes(study_directory / "out") == previous_mtimes


def test_review_is_stored_under_explicit_keys(reviewed_study):
    actual = files.read_json(get_review_path(reviewed_study / "out", "sub-c1"))
    status = read_status(reviewed_study / "out/sub-c1/ses-1/anat/sub-c1_ses-1_status.json")
    expected_row = {
        "session_id": "ses-1",
        "cells": {"modality": "anat", "qc": "excluded"},
        "scan_digests": sorted(status.compute_scan_digests()),
    }
    assert actual == {"format_version": 1, "overrides": [expected_row]}


def test_group_level_rejects_damaged_review_file(tmp_path):
    study_directory = write_study(tmp_path)
    files.write_json(get_review_path(study_directory / "out", "sub-c1"), {"overrides": 1})
    assert run_level(study_directory, "group", "--features", "volumes-parkscan", "--dry-run") == 65


def test_predict_level_applies_stored_review(reviewed_study):
    assert run_level(reviewed_study, "predict", "--model", reviewed_study / "out/group/main/model") == 0
    warnings = read_tsv(reviewed_study / "out/predictions.tsv").set_index("participant_id")["warnings"]
    assert warnings.index[warnings.str.contains("--qc-overrides", na=False)].tolist() == ["sub-c1"]


@pytest.mark.usefixtures("disabled_rendering")
def test_saved_settings_work_from_another_directory(tmp_path, monkeypatch, rng):
    study_directory = write_study(tmp_path)
    monkeypatch.chdir(study_directory)
    features = pd.DataFrame({"participant_id": PARTICIPANT_IDS, "score": rng.normal(10, 1, len(PARTICIPANT_IDS))})
    files.write_table(study_directory / "scores.tsv", features)
    overrides = write_overrides(Path("qc.tsv"), (*EXCLUDED_SCAN, "excluded"))
    run_group(Path(), "--features-table", "scores.tsv", "--qc-overrides", overrides)
    expected = read_tsv(study_directory / "out/group/main/measures.tsv")

    monkeypatch.chdir(study_directory / "out")
    assert run_level(study_directory, "group", "--config", "group/main/settings.toml") == 0
    pd.testing.assert_frame_equal(read_tsv(study_directory / "out/group/main/measures.tsv"), expected)
