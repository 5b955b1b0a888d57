"""The classify analysis on simulated tables, through the command line."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from bids_app.cli.main import main
from bids_app.stats import folds
from tests.support.reports import parse_findings, parse_report_table, validate_and_read_methods
from tests.support.shortcuts import patch_figure_rendering
from tests.support.table_study import read_group_table, run_group_on_table, simulate_table_study

MARKUP_GROUP = "<b>x/$y$"  # has special characters of HTML, paths and mathtext
FORMULA_GROUP = "=1+1"  # a spreadsheet formula, which output tables prefix with a quote


@dataclass(frozen=True)
class CompletedRun:
    directory: Path
    participants: pd.DataFrame
    features: pd.DataFrame
    balance: str = "weights"

    def read_table(self, name):
        return read_group_table(self.directory, f"classification/{name}.tsv")

    def read_report(self):
        return (self.directory / "out/group/main/report.html").read_text()

    def read_methods(self):
        return validate_and_read_methods(self.directory / "out/group/main")


def run_without_figures(*arguments):
    with pytest.MonkeyPatch.context() as monkeypatch:
        patch_figure_rendering(monkeypatch)
        return run_group_on_table(*arguments)


@pytest.fixture(scope="module", autouse=True)
def few_leave_two_out_pairs():
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(folds, "MAX_LEAVE_TWO_OUT_PAIRS", 30)
        yield


@pytest.fixture(scope="module")
def effect_run(tmp_path_factory):
    """A run in which f2 is 3 SD higher in `MARKUP_GROUP`, with a constant feature and a group of three."""
    directory = tmp_path_factory.mktemp("effect")
    group_sizes = {"HC": 30, MARKUP_GROUP: 20, FORMULA_GROUP: 20, "rare": 3}
    participants, features = simulate_table_study(np.random.default_rng(0), group_sizes)
    features.loc[(participants["group"] == MARKUP_GROUP).to_numpy(), "f2"] += 3
    features["flat"] = 1
    assert run_group_on_table(directory, participants, features) == 0
    return CompletedRun(directory, participants, features)


@pytest.fixture(scope="module")
def control_comparisons(effect_run):
    return effect_run.read_table("summary").query("scheme == 'nested' and group_a == 'HC'").set_index("group_b")


def test_group_with_effect_is_discriminated(control_comparisons):
    assert control_comparisons.loc[MARKUP_GROUP, "ci_low"] > 0.65
    assert control_comparisons.loc[MARKUP_GROUP, "p_value"] == 0.025


def test_group_without_effect_is_not_discriminated(control_comparisons):
    assert control_comparisons.loc[f"'{FORMULA_GROUP}", "ci_low"] < 0.5


def test_feature_with_effect_has_largest_weight(effect_run):
    assert effect_run.read_table("weights").iloc[0][["feature", "weight"]].tolist() == ["f2", 1]


def test_multiclass_model_recalls_group_with_effect(effect_run):
    confusion = effect_run.read_table("multiclass_confusion").set_index(["group", "predicted_group"])
    assert confusion.loc[(MARKUP_GROUP, MARKUP_GROUP), "share"] > 0.7


def test_report_escapes_group_names(effect_run):
    page = effect_run.read_report()
    assert "<b>x" not in page
    assert "&lt;b&gt;x" in page


@pytest.mark.parametrize("expected", ["(table): rare. Only 3 of its people", "constant: flat", "research use only"])
def test_report_includes_notes_and_disclaimer(effect_run, expected):
    assert expected in effect_run.read_report()


def test_summary_is_independent_of_row_order(effect_run, tmp_path):
    shuffled_participants = effect_run.participants.sample(frac=1, random_state=0)
    assert run_without_figures(tmp_path, shuffled_participants, effect_run.features[::-1]) == 0
    actual = read_group_table(tmp_path, "classification/summary.tsv")
    pd.testing.assert_frame_equal(actual, effect_run.read_table("summary"))


@pytest.fixture(scope="module", params=["weights", "matching"])
def confounded_run(tmp_path_factory, request):
    """A run in which the features depend on age alone, and patients are 8 years older."""
    directory = tmp_path_factory.mktemp("confounded")
    rng = np.random.default_rng(0)
    participants, features = simulate_table_study(rng, {"control": 60, "PD": 60})
    participants["age"] += 8 * (participants["group"] == "PD")
    participants["site"] = rng.choice([1, 2, 3], 120)
    features += 0.5 * participants["age"].to_numpy()[:, None]
    assert run_without_figures(directory, participants, features, "--balance", request.param) == 0
    return CompletedRun(directory, participants, features, request.param)


def test_balancing_removes_accuracy_due_to_confound(confounded_run):
    nested = confounded_run.read_table("summary").set_index("scheme").loc["nested"]
    assert nested["ci_low"] < 0.5
    assert nested["confounds_accuracy"] < 0.55
    assert nested["confounds_accuracy_plain"] > 0.62


def test_only_matching_leaves_validation_set(confounded_run):
    summary = confounded_run.read_table("summary").set_index("scheme")
    is_weighted = confounded_run.balance == "weights"
    assert (summary.loc["nested", "n_a"] == 60) == is_weighted
    assert ("validation" not in summary.index) == is_weighted


def test_leave_one_site_out_uses_cross_validation_sample(confounded_run):
    summary = confounded_run.read_table("summary").set_index("scheme")
    assert summary.loc["leave-one-site-out", "n_a"] == summary.loc["nested", "n_a"]


def test_balanced_age_difference_is_within_tolerance(confounded_run):
    assert confounded_run.read_table("balance").set_index("variable").loc["age", "matched"] <= 0.2


def test_report_names_confound(confounded_run):
    assert "differed in age" in confounded_run.read_report()


def test_methods_name_balancing_method(confounded_run):
    methods = confounded_run.read_methods()
    assert ("were matched" in methods) == (confounded_run.balance == "matching")
    assert ("weighted (Li 2019)" in methods) == (confounded_run.balance == "weights")


def test_confound_discriminates_groups_without_balancing_or_adjustment(confounded_run, tmp_path):
    options = ["--match-on", "none", "--covariates", "none", "--analyses", "classify"]
    assert run_without_figures(tmp_path, confounded_run.participants, confounded_run.features, *options) == 0
    assert read_group_table(tmp_path, "classification/summary.tsv")["ci_low"][0] > 0.5


@pytest.fixture(scope="module")
def matched_svm_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("matched_svm")
    participants, features = simulate_table_study(np.random.default_rng(0), {"control": 30, "PD": 16, "PSP": 20})
    assert run_group_on_table(directory, participants, features, "--protocol", "matched-svm") == 0
    return CompletedRun(directory, participants, features, "matching")


def test_matched_svm_uses_one_matched_sample_and_validates_on_remainder(matched_svm_run):
    samples = matched_svm_run.read_table("samples").drop_duplicates(["participant_id", "set"])
    assert samples.groupby(["set", "group"]).size().tolist() == [12, 12, 12, 4, 8, 18]


def test_matched_svm_reports_curves_for_published_schemes(matched_svm_run):
    assert set(matched_svm_run.read_table("accuracy_over_features")["scheme"]) == {"leave-two-out", "validation"}


def test_matched_svm_reports_demographics_of_each_sample(matched_svm_run):
    demographics = read_group_table(matched_svm_run.directory, "demographics.tsv")
    assert set(demographics["sample"]) == {"everyone", "cross-validation", "validation"}


def test_matched_svm_methods_describe_only_what_ran(matched_svm_run):
    methods = matched_svm_run.read_methods()
    for phrase in ("0.25 standard deviations, on age and sex.", "linear support vector"):
        assert phrase in methods
    for phrase in ("site", "motion", "Li 2019", "Freedman", "least-squares"):
        assert phrase not in methods


def test_matched_svm_displays_tested_accuracy_beside_p_value(matched_svm_run):
    primary_rows = matched_svm_run.read_table("summary").query("headline == 1")
    expected = [f"{accuracy:.0%}" for accuracy in primary_rows["tested_accuracy"]]
    assert primary_rows["tested_accuracy"].between(0, 1).all()
    page = matched_svm_run.read_report()
    (headings, *rows), _ = parse_report_table(page, "classified")
    assert headings[-3:] == ["Tested accuracy", "p", "Corrected p"]
    assert [row[-3] for row in rows] == expected
    texts = [text for text, anchor in parse_findings(page) if anchor == "classified"]
    assert all(f"accuracy is {accuracy}" in text for text, accuracy in zip(texts, expected, strict=True))


def test_split_column_determines_validation_set(tmp_path, rng):
    participants, features = simulate_table_study(rng, {"0": 15, "1": 15})
    participants["set"] = np.tile(["train", "Train", "validation"], 10)
    assert run_without_figures(tmp_path, participants, features, "--split-column", "set") == 0
    predictions = read_group_table(tmp_path, "classification/predictions.tsv")
    ids_by_scheme = predictions.groupby("scheme")["participant_id"].agg(set)
    expected = set(participants["participant_id"][2::3])
    assert ids_by_scheme["validation"] == expected
    assert set(participants["participant_id"]) - ids_by_scheme["nested"] == expected


def test_demographics_follow_split_when_multiclass_cohort_is_skipped(tmp_path, rng):
    participants, features = simulate_table_study(rng, {"a": 24, "b": 24, "c": 24})
    participants["site"] = list("xy" * 12 + "xz" * 12 + "yz" * 12)  # no site has all three groups
    participants["set"] = np.resize(["train"] * 18 + ["validation"] * 6, 72)
    options = ["--split-column", "set", "--match-on", "none", "--analyses", "classify", "--permutations", 0]
    assert run_without_figures(tmp_path, participants, features, *options) == 0
    size_rows = read_group_table(tmp_path, "demographics.tsv").query("variable == 'n'")
    actual = size_rows.groupby("sample")["summary"].agg(list).to_dict()
    assert actual == {"everyone": ["24"] * 3, "cross-validation": ["18"] * 3, "validation": ["6"] * 3}


@pytest.fixture(scope="module")
def pooled_run(tmp_path_factory):
    """A run on a table with an effect in PSP, and a table of noise that lacks six participants."""
    directory = tmp_path_factory.mktemp("pooled")
    rng = np.random.default_rng(0)
    group_sizes = {"control": 24, "PD": 20, "PSP": 20}
    participants, features = simulate_table_study(rng, group_sizes)
    features.loc[(participants["group"] == "PSP").to_numpy(), "f0"] += 3
    _, noise = simulate_table_study(rng, group_sizes)
    noise[3:-3].to_csv(directory / "noise.tsv", sep="\t")
    table_paths = [directory / "table.tsv", directory / "noise.tsv"]
    options = ["--features-table", *table_paths, "--analyses", "classify", "--permutations", 79]
    assert run_without_figures(directory, participants, features, *options) == 0
    return CompletedRun(directory, participants, features)


def test_each_pair_has_one_pooled_primary_result(pooled_run):
    assert pooled_run.read_table("summary").query("headline == 1")["features"].tolist() == ["all sets"] * 3


def test_primary_result_detects_effect_in_union_of_participants(pooled_run):
    primary_rows = pooled_run.read_table("summary").query("headline == 1").set_index(["group_a", "group_b"])
    row = primary_rows.loc["control", "PSP"]
    assert row[["n_a", "n_b", "p_value", "p_holm"]].tolist() == [24, 20, 1 / 80, 0.0375]
    assert row["balanced_accuracy"] > 0.8


def test_summary_flags_p_values_at_floor(pooled_run):
    rows = pooled_run.read_table("summary").query("scheme == 'nested'")
    assert rows["p_value_is_bound"].tolist() == (rows["p_value"] == 1 / 80).tolist()
    assert rows["p_holm_is_bound"].tolist() == np.isclose(rows["p_holm"], 3 / 80).tolist()
    assert set(rows["p_holm_is_bound"]) == {0, 1}
    assert rows["tested_accuracy"].isna().all()


def test_report_displays_p_values_at_floor_only_as_bounds(pooled_run):
    page = pooled_run.read_report()
    assert "p ≤ 0.038 after correction for 3 pairs" in page
    assert ">≤0.013<" in page
    assert not re.search(r"(>|p = )0\.0(12|13|37|38)\b", page)
    assert "Tested accuracy" not in page


@pytest.mark.parametrize(("permutation_count", "is_named"), [(0, False), (59, True), (60, False)])
def test_dry_run_names_too_few_permutations(tmp_path, rng, capsys, permutation_count, is_named):
    participants, features = simulate_table_study(rng, {"control": 12, "PD": 12, "PSP": 12})
    options = ["--analyses", "classify", "--permutations", permutation_count, "--dry-run"]
    assert run_group_on_table(tmp_path, participants, features, *options) == 0
    assert ("--permutations to at least 60" in capsys.readouterr().err) == is_named


def test_informative_feature_set_dominates_ensemble(pooled_run):
    ensemble_weights = pooled_run.read_table("shares").set_index(["group_a", "group_b", "set"])["share"]
    assert ensemble_weights["control", "PSP", "table"] > 0.85


@pytest.mark.usefixtures("disabled_rendering")
def test_saved_settings_reproduce_summary(tmp_path, rng):
    participants, features = simulate_table_study(rng, {"control": 12, "PD": 12})
    assert run_group_on_table(tmp_path, participants, features, "--random-seed", 3, "--analyses", "classify") == 0
    expected = read_group_table(tmp_path, "classification/summary.tsv")
    settings_path = tmp_path / "out/group/main/settings.toml"
    assert 'balance = "weights"' in settings_path.read_text()

    arguments = [tmp_path / "bids", tmp_path / "out", "group", "--config", settings_path, "--nprocs", 2]
    assert main([str(argument) for argument in arguments]) == 0
    actual = read_group_table(tmp_path, "classification/summary.tsv")
    pd.testing.assert_frame_equal(actual, expected, check_exact=True)


def test_groups_with_insufficient_overlap_are_rejected(tmp_path, rng, capsys):
    participants, features = simulate_table_study(rng, {"control": 20, "PD": 20})
    participants["age"] = np.concatenate([np.linspace(30, 45, 19), [66], [64], np.linspace(80, 90, 19)])
    assert run_group_on_table(tmp_path, participants, features, "--analyses", "classify") == 65
    assert "overlap too little" in capsys.readouterr().err


def test_five_patients_are_classified_and_compared_against_many_controls(tmp_path, rng):
    participants, features = simulate_table_study(rng, {"control": 500, "PSP": 5})
    features.loc[participants["group"].eq("PSP").to_numpy(), "f0"] -= 5
    options = ["--analyses", "classify", "compare", "--permutations", 0]
    assert run_without_figures(tmp_path, participants, features, *options) == 0
    (row,) = read_group_table(tmp_path, "classification/summary.tsv").query("headline == 1").itertuples()
    assert (row.n_a, row.n_b) == (500, 5)
    assert row.auc > 0.95
    assert read_group_table(tmp_path, "comparison/effects.tsv").loc[0, ["feature", "n_b"]].tolist() == ["f0", 5]
    assert "once balanced" not in (tmp_path / "out/group/main/report.html").read_text()
