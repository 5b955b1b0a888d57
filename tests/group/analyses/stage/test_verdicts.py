"""The stage analysis through the command line: its verdicts, and their wording in reports and predictions."""

import json
import re
import shutil
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import stats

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
from tests.support.shortcuts import patch_figure_rendering, reduce_resampling
from tools.browser import find_page_errors

TEMPORAL_WORDING = re.compile(r"\bfirst\b(?! (usable )?visit)|so far")


def read_verdict(group_directory):
    return json.loads((group_directory / "staging/PSP/verdict.json").read_text())["verdict"]


@pytest.fixture(scope="module")
def sequential_study(tmp_path_factory):
    """A study with one true order, in which the patients progress at follow-up."""
    directory = tmp_path_factory.mktemp("sequential")
    rng = np.random.default_rng(0)
    sample, ground_truth = SEQUENTIAL_DISEASE.draw(rng)
    group_directory = analyse_sample(
        directory, sample, "--analyses", "stage", follow_up_values=draw_follow_up_values(sample, rng, 1)
    )
    return SimpleNamespace(
        directory=directory,
        group_directory=group_directory,
        true_order=[f"f{column}" for column in ground_truth.orders[0]],
        report_text=read_page_text(group_directory / "report.html"),
    )


def test_true_order_has_sequence_verdict(sequential_study):
    group_directory = sequential_study.group_directory
    assert read_verdict(group_directory) == "sequence"
    assert read_tsv(group_directory / "staging/PSP/sequence.tsv")["biomarker"].tolist() == sequential_study.true_order


def test_report_names_first_events(sequential_study):
    first, second = sequential_study.true_order[:2]
    assert re.search(rf"the first is estimated to be {first} .*?then {second} ", sequential_study.report_text)


def test_prediction_lists_events_without_cautions(sequential_study):
    prediction_directory = predict_training_participants(sequential_study.directory, "--participant-label", "100")
    assert "Events so far" in read_page_text(prediction_directory / "sub-100.html")
    assert json.loads((prediction_directory / "predictions.json").read_text())["Cautions"] == []


def test_report_lists_stage_and_interval_of_each_patient(sequential_study):
    report_text = sequential_study.report_text
    stages = read_tsv(sequential_study.group_directory / "staging/PSP/stages.tsv")
    cumulative_posterior = stages.filter(like="probability_").cumsum(axis=1).to_numpy()
    stages[["low", "high"]] = [np.searchsorted(row, [0.05, 0.95]) for row in cumulative_posterior]
    for row in stages.query("group == 'PSP'").itertuples():
        upper_bound = "" if row.high == row.low else f" to {row.high}"
        assert f"{row.participant_id} {row.session_id} {row.stage} of 6 {row.low}{upper_bound} " in report_text
    assert not re.search(r"(?<![\d.])(\d+) to \1 |positions (\d+) to \2\)", report_text)


def test_single_site_report_mentions_no_scanner_change(sequential_study):
    assert "another scanner" not in sequential_study.report_text


def test_report_has_no_browser_errors(sequential_study, browser):
    assert find_page_errors(browser, sequential_study.group_directory / "report.html") == []


def test_follow_up_is_evaluated_by_sign_test(sequential_study):
    group_directory = sequential_study.group_directory
    stages = read_tsv(group_directory / "staging/PSP/stages.tsv").pivot(index="participant_id", columns="session_id")
    changes = (stages["stage"]["ses-2"] - stages["stage"]["ses-1"]).dropna()
    increase_count = int((changes > 0).sum())
    decrease_count = int((changes < 0).sum())
    tie_count = SEQUENTIAL_DISEASE.patients - increase_count - decrease_count
    expected_p_value = stats.binomtest(increase_count, increase_count + decrease_count, alternative="greater").pvalue

    actual = read_tsv(group_directory / "staging/PSP/sign_test.tsv").iloc[0]
    assert actual[["advanced", "retreated", "stayed"]].tolist() == [increase_count, decrease_count, tie_count]
    assert actual["p_value"] == pytest.approx(expected_p_value, rel=1e-5)
    assert actual["p_value"] < 0.01
    assert (
        f"the stage rose in {increase_count} of the patients, fell in {decrease_count}" in sequential_study.report_text
    )
    assert "sign test" in validate_and_read_methods(group_directory)


def test_predict_rejects_model_with_unknown_verdict(sequential_study, tmp_path, capsys):
    path = shutil.copytree(sequential_study.group_directory / "model", tmp_path / "model") / "model.json"
    path.write_text(path.read_text().replace('"verdict": "sequence"', '"verdict": "sure"'))
    assert run_on_table(sequential_study.directory / "bids", tmp_path / "out", "predict", "--model", path.parent) == 65
    assert "damaged" in capsys.readouterr().err


@pytest.fixture(scope="module")
def fixed_deficit_study(tmp_path_factory):
    """A study in which every patient has the same deficit, and identical values at follow-up."""
    directory = tmp_path_factory.mktemp("fixed_deficit")
    sample, _ = replace(SEQUENTIAL_DISEASE, course="fixed", patients=40, shifts=(1, 4)).draw(np.random.default_rng(0))
    with pytest.MonkeyPatch.context() as patch:
        patch_figure_rendering(patch)
        reduce_resampling(patch)
        group_directory = analyse_sample(
            directory, sample, "--analyses", "stage", "subtype", follow_up_values=sample.values[sample.is_patient]
        )
        prediction_directory = predict_training_participants(directory, "--participant-label", "070")
    return SimpleNamespace(
        group_directory=group_directory,
        prediction_directory=prediction_directory,
        report_text=read_page_text(group_directory / "report.html"),
    )


def test_fixed_deficit_has_no_sequence_and_one_subtype(fixed_deficit_study):
    group_directory = fixed_deficit_study.group_directory
    assert read_verdict(group_directory) in ("no-sequence", "uncertain")
    assert len(read_tsv(group_directory / "staging/PSP/sequence.tsv")) == SEQUENTIAL_DISEASE.biomarkers
    assert read_tsv(group_directory / "subtypes/PSP/selection.tsv").query("chosen == 1")["subtypes"].item() == 1
    validate_and_read_methods(group_directory)


def test_unchanged_stages_are_not_evidence_of_progression(fixed_deficit_study):
    """The fraction of patients whose stage does not decrease would be a perfect score here."""
    sign_test = read_tsv(fixed_deficit_study.group_directory / "staging/PSP/sign_test.tsv")
    assert sign_test.iloc[0].tolist() == [0, 0, 40, 1]
    assert "rose in 0 of the patients" in fixed_deficit_study.report_text
    assert "does not show that stages advance" in fixed_deficit_study.report_text


def test_fixed_deficit_report_names_top_biomarker(fixed_deficit_study):
    biomarkers = read_tsv(fixed_deficit_study.group_directory / "staging/PSP/biomarkers.tsv")
    differences = biomarkers.set_index("biomarker")["difference"]
    direction = "lower" if max(differences, key=abs) < 0 else "higher"
    assert f"most affected in {differences.abs().idxmax()} ({direction})," in fixed_deficit_study.report_text


def test_fixed_deficit_is_described_without_temporal_wording(fixed_deficit_study):
    prediction_directory = fixed_deficit_study.prediction_directory
    assert read_tsv(prediction_directory / "predictions.tsv")["stage_PSP"].min() > 0
    for page in (
        fixed_deficit_study.group_directory / "report.html",
        prediction_directory / "sub-070.html",
        prediction_directory / "predictions.html",
    ):
        assert "severity" in read_page_text(page)
        assert not TEMPORAL_WORDING.search(read_page_text(page)), page.name


@pytest.mark.usefixtures("disabled_rendering", "reduced_resampling")
def test_two_true_orders_have_subtypes_verdict(tmp_path, rng):
    sample, _ = replace(SEQUENTIAL_DISEASE, shares=(1, 1), opposed=True).draw(rng)
    group_directory = analyse_sample(tmp_path, sample, "--analyses", "stage")
    assert read_verdict(group_directory) == "subtypes"
    report_text = read_page_text(group_directory / "report.html")
    assert "more than one pattern" in report_text
    assert "--analyses subtype" in report_text
    assert not TEMPORAL_WORDING.search(report_text)
    assert "two orders were compared with one" in validate_and_read_methods(group_directory)


def test_biomarker_rule_overrides_bonferroni_default_of_protocol(tmp_path, rng, capsys):
    """One biomarker passes both rules, and two more have a p-value between the two thresholds."""
    sample, _ = replace(SEQUENTIAL_DISEASE, patients=60).draw(rng)
    noise = stats.zscore(rng.standard_normal((60, SEQUENTIAL_DISEASE.biomarkers)))
    values = np.vstack([noise, noise + np.array([3, 0.33, 0.33, 0, 0, 0])])
    bids_directory = write_biomarker_study(tmp_path / "bids", replace(sample, values=values))
    arguments = ["group", "--protocol", "event-staging", "--covariates", "none", "--dry-run"]
    assert run_on_table(bids_directory, tmp_path / "out", *arguments) == 65
    assert "after Bonferroni's correction, but has 1" in capsys.readouterr().err
    assert run_on_table(bids_directory, tmp_path / "out", *arguments, "--biomarker-rule", "lenient") == 0
    assert "PSP is staged" in capsys.readouterr().err
