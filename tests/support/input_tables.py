"""Small input tables, and the loading of a study from them."""

import numpy as np
import pandas as pd

from bids_app.cli.configure import resolve_settings
from bids_app.dataset import files
from bids_app.dataset.tables.rows import build_visit_index
from bids_app.group.study.loading import load_study
from bids_app.group.study.options import StudyOptions


def build_sessionless_index(numbers):
    return build_visit_index([(f"sub-{number:03}", "") for number in numbers])


def build_text_column(name, *cells):
    return pd.Series(cells, build_sessionless_index(range(len(cells))), "str", name)


def simulate_input_tables():
    """Return valid participants and features tables for 12 controls and 12 patients, sub-001 to sub-024."""
    rng = np.random.default_rng(0)
    participants = pd.DataFrame(
        {
            "participant_id": [f"sub-{number:03}" for number in range(1, 25)],
            "group": ["control"] * 12 + ["PD"] * 12,
            "sex": ["F", "M"] * 12,
        }
    )
    values = pd.DataFrame(rng.normal(1, 0.1, (24, 8)) * np.arange(900, 5000, 550)).round(1).add_prefix("roi")
    return participants.assign(age=rng.normal(65, 6, 24).round(1)), participants[["participant_id"]].join(values)


def load_table_study(bids_directory, participants=None, features=None, **flags):
    """Write the tables that are given to `bids_directory`, and load it as a study with features.tsv."""
    for name, table in (("participants", participants), ("features", features)):
        if table is not None:
            files.write_table(bids_directory / f"{name}.tsv", table)
    default_flags = {
        "bids_dir": bids_directory,
        "output_dir": bids_directory / "out",
        "features_table": [bids_directory / "features.tsv"],
    }
    return load_study(resolve_settings(default_flags | flags).get_options(StudyOptions))
