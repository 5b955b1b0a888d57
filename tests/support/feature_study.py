"""A simulated study with one feature table and three groups, for training and applying saved models."""

import numpy as np
import pandas as pd
import pytest

from bids_app.dataset import files
from tests.support.scans import run_parkscan
from tests.support.shortcuts import patch_figure_rendering, reduce_resampling

GROUPS = ["control", "=PD", "PSP"]  # A spreadsheet would evaluate the second name as a formula.


def write_feature_study(bids_directory, seed, group_size, prefix):
    """Write participants.tsv and the feature table `PREFIX.tsv`, and return `bids_directory`.

    The features f0 to f7 have an SD of 1 and increase with age. In the second group f0 is 3 higher. In PSP the first
    one to four of f1 to f4 are 3 lower, so that these are its events, in order. Rows are sorted by group.
    """
    rng = np.random.default_rng(seed)
    participant_count = len(GROUPS) * group_size
    group_indices = np.repeat(np.arange(len(GROUPS)), group_size)
    ages = rng.uniform(55, 75, participant_count).round()
    values = rng.standard_normal((participant_count, 8)) + 0.1 * ages[:, None]
    values[group_indices == 1, 0] += 3
    values[group_indices == 2, 1:5] -= 3 * (np.arange(4) < rng.integers(1, 5, (group_size, 1)))
    sexes = rng.choice(["F", "M"], participant_count)

    ids = pd.DataFrame({"participant_id": [f"sub-{prefix}{index:03}" for index in range(participant_count)]})
    participants = ids.assign(group=np.take(GROUPS, group_indices), age=ages, sex=sexes)
    bids_directory.mkdir()
    participants.to_csv(bids_directory / "participants.tsv", sep="\t", index=False)
    files.write_table(bids_directory / f"{prefix}.tsv", ids.join(pd.DataFrame(values).add_prefix("f")))
    return bids_directory


def train_feature_model(directory, group_size, *options):
    """Run the group level with `options` on a new study in `directory / "bids"`, and return its model's directory."""
    bids_directory = write_feature_study(directory / "bids", 0, group_size, "old")
    arguments = ["--features-table", bids_directory / "old.tsv", "--permutations", 0, "--nprocs", 1]
    with pytest.MonkeyPatch.context() as patch:
        patch_figure_rendering(patch)
        reduce_resampling(patch)
        assert run_parkscan(bids_directory, directory / "out", "group", *arguments, "--match-on", "none", *options) == 0
    return directory / "out/group/main/model"
