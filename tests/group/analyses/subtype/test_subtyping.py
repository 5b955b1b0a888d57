"""The subtype analysis through the command line: its tables, report and predictions."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from bids_app.simulate.tables import Disease
from tests.conftest import read_tsv
from tests.support.progression import (
    SEQUENTIAL_DISEASE,
    analyse_sample,
    draw_follow_up_values,
    predict_training_participants,
    read_page_text,
    run_on_table,
    write_biomarker_study,
)
from tests.support.reports import validate_and_read_methods
from tests.support.shortcuts import reduce_resampling

TWO_SUBTYPES = Disease("z-scores", 90, 60, 8, shares=(2, 1), opposed=True, correlation=0.3, missing=0.05, ageing=0.3)
MARKUP_GROUP_NAME = "<b>x/$y$"  # must be escaped in pages, figures and paths


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """A study of `TWO_SUBTYPES`, whose first patient, sub-060, has only two of the eight biomarkers."""
    directory = tmp_path_factory.mktemp("two_subtypes")
    rng = np.random.default_rng(0)
    sample, ground_truth = TWO_SUBTYPES.draw(rng)
    sample.values[TWO_SUBTYPES.controls, 2:] = np.nan
    options = ["--analyses", "subtype", "--max-subtypes", 3]
    follow_up_values = draw_follow_up_values(sample, rng, 0.2)
    with pytest.MonkeyPatch.context() as patch:
        reduce_resampling(patch)
        group_directory = analyse_sample(
            directory, sample, *options, group=MARKUP_GROUP_NAME, follow_up_values=follow_up_values
        )
    return SimpleNamespace(
        directory=directory,
        group_directory=group_directory,
        subtype_directory=next((group_directory / "subtypes").iterdir()),
        ground_truth=ground_truth,
    )


def test_two_subtypes_are_selected(study):
    assert read_tsv(study.subtype_directory / "selection.tsv")["chosen"].tolist() == [0, 1, 0]


def test_sequences_match_true_orders(study):
    sequences = read_tsv(study.subtype_directory / "sequences.tsv")
    assert list(sequences)[:4] == ["subtype", "position", "biomarker", "z"]
    for (_, events), order in zip(sequences.groupby("subtype"), study.ground_truth.orders, strict=True):
        true_positions = [np.flatnonzero(order == int(row.biomarker[1:]))[row.z - 1] for row in events.itertuples()]
        assert stats.kendalltau(events["position"], true_positions).statistic > 0.6


def test_sparse_patient_has_no_assignment(study):
    assert "sub-060" not in set(read_tsv(study.subtype_directory / "assignments.tsv")["participant_id"])


def test_assignments_match_true_subtypes_and_stages(study):
    assignments = read_tsv(study.subtype_directory / "assignments.tsv")
    assert list(assignments) == ["participant_id", "session_id", "subtype", "probability", "stage"]
    baselines = assignments.query("session_id == 'ses-1'").assign(
        true_subtype=study.ground_truth.subtypes[1:] + 1, true_stage=study.ground_truth.stages[1:]
    )
    subtyped = baselines.dropna()
    assert len(subtyped) > 0.8 * TWO_SUBTYPES.patients
    assert (subtyped["subtype"] == subtyped["true_subtype"]).mean() > 0.85
    assert baselines["stage"].corr(baselines["true_stage"]) > 0.8  # the true model achieves 0.87 at this noise level


def test_subtype_stability_exceeds_chance_and_is_reported(study):
    stability = read_tsv(study.subtype_directory / "stability.tsv").iloc[0]
    assert stability["kept"] / stability["people"] > 0.9 > 0.7 > stability["chance"]
    report_text = read_page_text(study.group_directory / "report.html")
    assert f"{stability['kept']:.0f} of {stability['people']:.0f}" in report_text
    assert "earliest and latest subtype" in validate_and_read_methods(study.group_directory)


def test_report_escapes_group_name(study):
    assert "<b>x" not in (study.group_directory / "report.html").read_text()


def test_predict_reproduces_training_assignments(study):
    expected = read_tsv(study.subtype_directory / "assignments.tsv").head(24)
    prediction_directory = predict_training_participants(
        study.directory, "--participant-label", *expected["participant_id"].unique()
    )
    column_names = {
        f"subtype_{MARKUP_GROUP_NAME}": "subtype",
        f"subtype_probability_{MARKUP_GROUP_NAME}": "probability",
        f"subtype_stage_{MARKUP_GROUP_NAME}": "stage",
    }
    actual = read_tsv(prediction_directory / "predictions.tsv").rename(columns=column_names)[list(expected)]
    pd.testing.assert_frame_equal(actual, expected, rtol=1e-5)
    visit = expected.dropna().iloc[0]
    page = prediction_directory / f"{visit['participant_id']}.html"
    assert f"{visit['subtype']:.0f} of 2" in read_page_text(page)
    assert "<b>x" not in page.read_text() + (prediction_directory / "predictions.html").read_text()


@pytest.mark.usefixtures("disabled_rendering", "reduced_resampling")
def test_small_group_has_one_subtype_and_a_note(tmp_path, rng):
    sample, _ = replace(TWO_SUBTYPES, patients=14).draw(rng)
    group_directory = analyse_sample(tmp_path, sample, "--analyses", "subtype")
    assert set(read_tsv(group_directory / "subtypes/PSP/sequences.tsv")["subtype"]) == {1}
    assert "too small to split" in read_page_text(group_directory / "report.html")
    assert "cross-validation" not in validate_and_read_methods(group_directory)


@pytest.mark.parametrize(
    ("disease", "options", "expected_exit_code", "expected_error"),
    [
        (replace(TWO_SUBTYPES, patients=8), [], 65, "PSP was not subtyped. One order needs 10 patients"),
        (replace(TWO_SUBTYPES, patients=3), [], 65, "PSP was not subtyped: it has 3 usable participants"),
        (replace(SEQUENTIAL_DISEASE, shifts=(0, 0)), ["--biomarkers", "all"], 65, "No biomarker differs"),
        (TWO_SUBTYPES, ["--max-subtypes", 0], 64, "max-subtypes"),
    ],
)
def test_invalid_input_exits_with_reason_and_writes_nothing(
    tmp_path, rng, capsys, disease, options, expected_exit_code, expected_error
):
    bids_directory = write_biomarker_study(tmp_path / "bids", disease.draw(rng)[0])
    exit_code = run_on_table(bids_directory, tmp_path / "out", "group", "--analyses", "subtype", *options)
    assert exit_code == expected_exit_code
    assert expected_error in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
