"""A control's failed segmentation is named, and changes neither the norms nor the comparison."""

import numpy as np
import pandas as pd
import pytest

from bids_app.dataset import files
from tests.conftest import read_tsv
from tests.support.scans import run_parkscan
from tests.support.shortcuts import patch_figure_rendering

FAILED_ID = "sub-007"


@pytest.fixture(scope="module")
def results_directories(tmp_path_factory):
    """The results for a table that lacks one control's brainstem, and for one that has 30% of it."""
    directory = tmp_path_factory.mktemp("control_outliers")
    rng = np.random.default_rng(0)
    index = pd.Index([f"sub-{number:03}" for number in range(80)], name="participant_id")
    participants = pd.DataFrame({"group": ["control"] * 50 + ["PSP"] * 30, "age": rng.normal(66, 6, 80).round()}, index)
    features = pd.DataFrame(rng.normal(9000, 700, (80, 4)), index, ["brainstem", "thalamus", "putamen", "caudate"])
    features.loc[participants["group"] == "PSP", "brainstem"] *= 0.8
    files.write_table(directory / "bids/participants.tsv", participants.reset_index())
    with pytest.MonkeyPatch.context() as monkeypatch:
        patch_figure_rendering(monkeypatch)
        for name, value in (("clean", np.nan), ("failed", 0.3 * features.loc[FAILED_ID, "brainstem"])):
            features.loc[FAILED_ID, "brainstem"] = value
            files.write_table(directory / name / "features.tsv", features.reset_index())
            options = ["--features-table", directory / name / "features.tsv", "--analyses", "compare", "--nprocs", 1]
            assert run_parkscan(directory / "bids", directory / name / "out", "group", *options) == 0
    return directory / "clean/out/group/main", directory / "failed/out/group/main"


def test_patients_keep_their_z_scores(results_directories):
    expected, actual = (
        read_tsv(directory / "norms/z_scores.tsv").query("group == 'PSP'")["z_features_brainstem"]
        for directory in results_directories
    )
    np.testing.assert_allclose(actual, expected, rtol=0.02)


def test_comparison_omits_failed_value(results_directories):
    expected, actual = (read_tsv(directory / "comparison/effects.tsv").iloc[0] for directory in results_directories)
    pd.testing.assert_series_equal(actual, expected)


def test_failed_control_is_named(results_directories):
    clean_outliers, outliers = (read_tsv(directory / "norms/outliers.tsv") for directory in results_directories)
    assert not clean_outliers["failed"].any()
    assert outliers.query("failed == 1")[["participant_id", "feature"]].to_numpy().tolist() == [
        [FAILED_ID, "brainstem"]
    ]
    assert f"{FAILED_ID} (brainstem, z = -" in (results_directories[1] / "report.html").read_text()
