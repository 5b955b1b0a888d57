"""The tables of the regional comparison, and the table of all measures, through the command line."""

import json

import numpy as np
import pytest
from statsmodels.stats.multitest import multipletests

from tests.support.shortcuts import patch_figure_rendering
from tests.support.table_study import read_group_table, run_group_on_table, simulate_table_study


@pytest.fixture(scope="module")
def compared_study(tmp_path_factory):
    """The directory, participants and features of a run on two tables that share f1.

    In PSP, f2 is 20% lower and the rating depends on f4.
    """
    directory = tmp_path_factory.mktemp("compare")
    rng = np.random.default_rng(0)
    participants, features = simulate_table_study(rng, {"control": 20, "PD": 20, "PSP": 20, "n/a": 1})
    _, other_features = simulate_table_study(rng, {"any": 61})
    is_psp = (participants["group"] == "PSP").to_numpy()
    features += 20
    features.loc[is_psp, "f2"] -= 4
    participants["rating"] = np.where(is_psp, 5 * features["f4"].to_numpy() + rng.normal(0, 2, 61), np.nan)
    other_features[["f0"]].assign(f1=features["f1"]).to_csv(directory / "other.tsv", sep="\t")
    options = ["--features-table", directory / "table.tsv", directory / "other.tsv", "--clinical-scores", "rating"]
    with pytest.MonkeyPatch.context() as monkeypatch:
        patch_figure_rendering(monkeypatch)
        assert run_group_on_table(directory, participants, features, *options, "--analyses", "compare") == 0
    return directory, participants, features


def test_q_values_are_corrected_per_group_pair_over_all_tables(compared_study):
    directory, _, _ = compared_study
    for _, rows in read_group_table(directory, "comparison/effects.tsv").groupby(["group_a", "group_b"]):
        assert len(rows) == 7  # f1 is in both tables, and is tested once
        np.testing.assert_allclose(rows["q_value"], multipletests(rows["p_value"], method="fdr_bh")[1], rtol=1e-5)


def test_only_simulated_group_effect_is_significant(compared_study):
    directory, _, _ = compared_study
    significant = read_group_table(directory, "comparison/effects.tsv").query("q_value < 0.01")
    assert significant[["feature", "group_b"]].to_numpy().tolist() == [["f2", "PSP"]] * 2
    assert ((significant["percent_ci_low"] < -20) & (significant["percent_ci_high"] > -20)).all()


def test_only_simulated_association_is_significant(compared_study):
    directory, _, _ = compared_study
    significant = read_group_table(directory, "comparison/associations.tsv").query("q_value < 0.01")
    assert significant[["feature", "group"]].to_numpy().tolist() == [["f4", "PSP"]]


def test_measures_table_includes_participant_without_group(compared_study):
    directory, participants, features = compared_study
    measures = read_group_table(directory, "measures.tsv")
    np.testing.assert_allclose(measures[["f2", "table_f0", "age"]], np.c_[features[["f2", "f0"]], participants["age"]])
    assert measures["group"].isna().tolist() == [False] * 60 + [True]


def test_measures_sidecar_describes_every_column_after_ids(compared_study):
    directory, _, _ = compared_study
    sidecar = json.loads((directory / "out/group/main/measures.json").read_text())
    assert list(sidecar) == list(read_group_table(directory, "measures.tsv"))[2:]


@pytest.mark.usefixtures("disabled_rendering")
def test_duplicate_measure_is_tested_once_but_equal_counts_are_not_duplicates(tmp_path, rng, capsys):
    participants, features = simulate_table_study(rng, {"control": 20, "PSP": 20})
    bleeds = np.resize([0, 0, 1, 0, 2], 40)
    features = features.assign(again=features["f3"], bleeds=bleeds, infarcts=bleeds)
    assert run_group_on_table(tmp_path, participants, features, "--analyses", "compare") == 0
    assert set(read_group_table(tmp_path, "comparison/effects.tsv")["feature"]) == set(features) - {"again"}
    assert "repeat an earlier measure, which is tested once: again." in capsys.readouterr().err
