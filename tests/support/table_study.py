"""A simulated study with one features table, and the group level run on it through the command line."""

import numpy as np
import pandas as pd

from bids_app.cli.main import main


def simulate_table_study(rng, group_sizes):
    """Return a participants table with `group_sizes[name]` rows per group, and six noise features f0 to f5."""
    groups = np.repeat(list(group_sizes), list(group_sizes.values()))
    participant_ids = [f"sub-{index:03}" for index in range(len(groups))]
    participants = pd.DataFrame(
        {
            "participant_id": participant_ids,
            "group": groups,
            "age": rng.normal(65, 7, len(groups)).round(1),
            "sex": rng.choice(["F", "M"], len(groups)),
        }
    )
    values = rng.standard_normal((len(groups), 6)).round(4)
    return participants, pd.DataFrame(values, pd.Index(participant_ids, name="participant_id")).add_prefix("f")


def run_group_on_table(directory, participants, features, *options):
    """Write both tables under `directory`, run the group level into `directory`/out, and return its exit code."""
    (directory / "bids").mkdir(exist_ok=True)
    participants.to_csv(directory / "bids/participants.tsv", sep="\t", index=False, na_rep="n/a")
    features.to_csv(directory / "table.tsv", sep="\t", na_rep="n/a")
    default_options = ["--features-table", directory / "table.tsv", "--nprocs", 1, "--permutations", 39]
    arguments = [directory / "bids", directory / "out", "group", *default_options, *options]
    return main([str(argument) for argument in arguments])


def read_group_table(directory, relative_path):
    """Read an output table of `run_group_on_table`."""
    return pd.read_csv(directory / "out/group/main" / relative_path, sep="\t")
