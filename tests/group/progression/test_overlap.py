"""Staging and subtypes of groups that are confounded with a covariate, through the command line."""

from dataclasses import replace

import numpy as np
import pytest

from bids_app.dataset import files
from tests.conftest import read_tsv
from tests.support.progression import (
    SEQUENTIAL_DISEASE,
    predict_training_participants,
    run_on_table,
    write_biomarker_study,
)

pytestmark = pytest.mark.usefixtures("disabled_rendering", "reduced_resampling")

DISEASE = replace(SEQUENTIAL_DISEASE, patients=30, controls=30)
IS_PATIENT = np.arange(60) >= 30


def write_study(study_directory, sample, **columns):
    bids_directory = write_biomarker_study(study_directory / "bids", sample)
    path = bids_directory / "participants.tsv"
    files.write_table(path, read_tsv(path).assign(**columns))
    return bids_directory


@pytest.mark.parametrize(
    ("columns", "options", "expected_reason"),
    [
        ({"site": np.where(IS_PATIENT, "B", "A")}, [], "they do not overlap in site"),
        ({"scanner": np.where(IS_PATIENT, "B", "A")}, ["--site-column", "scanner"], "they do not overlap in site"),
        ({"sex": np.where(IS_PATIENT, "F", "M")}, [], "they do not overlap in sex"),
        ({"age": 30.5 + np.arange(60)}, [], "they do not overlap in age"),
        ({"coil": np.where(IS_PATIENT, "B", "A")}, ["--match-on", "coil"], "they do not overlap in coil"),
        ({"site": ["A"] * 33 + ["B"] * 27}, [], "only 3 patients share their site with a control"),
    ],
)
def test_confounded_group_is_skipped_by_both_analyses(tmp_path, rng, capsys, columns, options, expected_reason):
    bids_directory = write_study(tmp_path, DISEASE.draw(rng)[0], **columns)
    assert run_on_table(bids_directory, tmp_path / "out", "group", "--analyses", "stage", "subtype", *options) == 65
    error_text = " ".join(capsys.readouterr().err.split())
    for participle in ("staged", "subtyped"):
        assert f"PSP was not {participle} against the controls: {expected_reason}" in error_text


def test_saved_model_has_no_stage_for_a_confounded_group(tmp_path, rng):
    sample, _ = DISEASE.draw(rng)
    groups = np.repeat(["control", "PSP", "CBS"], [30, 15, 15])
    bids_directory = write_study(tmp_path, sample, group=groups, site=np.where(groups == "CBS", "B", "A"))
    assert run_on_table(bids_directory, tmp_path / "out", "group", "--analyses", "stage", "subtype") == 0
    predictions = read_tsv(predict_training_participants(tmp_path, "--participant-label", "059") / "predictions.tsv")
    assert {"stage_PSP", "subtype_PSP"} <= set(predictions)
    assert not predictions.filter(like="CBS").columns.size


def test_site_without_controls_is_not_staged_as_disease(tmp_path, rng, capsys):
    sample, _ = replace(DISEASE, shifts=(0, 0)).draw(rng)
    sites = np.repeat(["A", "B"], [38, 22])
    sample.values[sites == "B"] *= 0.88
    bids_directory = write_study(tmp_path, sample, site=sites)
    assert run_on_table(bids_directory, tmp_path / "out", "group", "--analyses", "stage") == 65
    error_text = " ".join(capsys.readouterr().err.split())
    assert "no control has the site B" in error_text
    assert "No biomarker differs" in error_text
