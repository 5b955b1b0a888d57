"""A study with one group or none saves a model that holds only norms, which the predict level applies."""

import re

import numpy as np
import pandas as pd
import pytest

from bids_app.dataset import files
from tests.conftest import read_tsv
from tests.support.designs import simulate_controls
from tests.support.scans import run_parkscan
from tests.support.shortcuts import patch_figure_rendering


def write_study(directory, values, covariates):
    """Write participants.tsv and a features table to `directory`, and return the options that read them."""
    ids = pd.DataFrame({"participant_id": [f"sub-{directory.name}{index}" for index in range(len(covariates))]})
    files.write_table(directory / "participants.tsv", ids.join(covariates))
    features = pd.DataFrame(values).add_prefix("f").rename(columns={"f0": "midbrain"})
    files.write_table(directory / "regions.tsv", ids.join(features))
    return ["--features-table", directory / "regions.tsv", "--nprocs", 1]


@pytest.fixture(scope="module", params=[True, False], ids=["one group", "no group"])
def has_group(request):
    return request.param


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory, has_group):
    """The outputs of the group level in out/, and of predict for two new participants in scored/."""
    directory = tmp_path_factory.mktemp("norms_only")
    rng = np.random.default_rng(0)
    with pytest.MonkeyPatch.context() as monkeypatch:
        patch_figure_rendering(monkeypatch)
        values, covariates = simulate_controls(rng, 90)
        values[0, 1] += 9
        options = write_study(directory / "old", values, covariates.assign(group="HC") if has_group else covariates)
        assert run_parkscan(directory / "old", directory / "out", "group", *options) == 0

        values, covariates = simulate_controls(rng, 2)
        values[0, 0] -= 12
        options = write_study(directory / "new", values, covariates.assign(age=[covariates["age"][0], np.nan]))
        options += ["--model", directory / "out/group/main"]
        assert run_parkscan(directory / "new", directory / "scored", "predict", *options) == 0
    return directory


def test_measures_table_has_every_participant(run_directory):
    assert len(read_tsv(run_directory / "out/group/main/measures.tsv")) == 90


def test_outlying_control_has_high_z_score(run_directory):
    z_scores = read_tsv(run_directory / "out/group/main/norms/z_scores.tsv").set_index("participant_id")
    assert z_scores.loc["sub-old0", "z_regions_f1"] > 3


def test_median_centile_follows_simulated_decline(run_directory):
    centiles = read_tsv(run_directory / "out/group/main/norms/centiles.tsv")
    median = centiles.query("feature == 'midbrain'").set_index("age")["centile_50"]
    assert median[40] - median[75] == pytest.approx(5.4, abs=1.5)


def test_predict_reports_low_z_score_in_table_and_page(run_directory):
    z_score = read_tsv(run_directory / "scored/predictions.tsv")["z_regions_midbrain"][0]
    page = (run_directory / "scored/sub-new0.html").read_text()
    assert z_score < -3
    assert re.search(rf'aria-label="midbrain: z = {z_score:.1f}, under centile', page)


def test_predict_warns_of_missing_age(run_directory):
    assert "age is unknown" in read_tsv(run_directory / "scored/predictions.tsv")["warnings"][1]


def test_page_cautions_only_if_reference_sample_has_no_group(run_directory, has_group):
    page = (run_directory / "scored/sub-new0.html").read_text()
    assert ("not known to be healthy" in page) != has_group
