"""Simulated table studies for running the stage and subtype analyses through the command line.

The functions that take a `study_directory` use its subdirectories `bids`, `out` and `scored`.
"""

import numpy as np
import pandas as pd

from bids_app.dataset import files
from bids_app.simulate.tables import Disease
from tests.support.reports import extract_visible_text
from tests.support.scans import run_parkscan

SEQUENTIAL_DISEASE = Disease("events", patients=80, controls=60, biomarkers=6, shifts=(3, 4), ageing=0.3)


def write_biomarker_study(bids_directory, sample, group="PSP", follow_up_values=None):
    """Write `sample` as a dataset of tables. `follow_up_values` gives the patients a second visit."""
    participants = pd.DataFrame({"participant_id": [f"sub-{i:03}" for i in range(len(sample.values))]})
    files.write_table(
        bids_directory / "participants.tsv",
        participants.assign(group=np.where(sample.is_patient, group, "control"), age=sample.covariates[:, 0]),
    )
    visits = [participants.assign(session_id="ses-1").join(pd.DataFrame(sample.values).add_prefix("f"))]
    if follow_up_values is not None:
        patients = participants[sample.is_patient].reset_index(drop=True)
        visits.append(patients.assign(session_id="ses-2").join(pd.DataFrame(follow_up_values).add_prefix("f")))
    files.write_table(bids_directory / "table.tsv", pd.concat(visits))
    return bids_directory


def draw_follow_up_values(sample, rng, mean_loss):
    """Return the patients' values at a second visit, lower by `mean_loss` control SDs and with added noise."""
    values = sample.values[sample.is_patient]
    return values - np.nanstd(sample.values[~sample.is_patient], axis=0) * rng.normal(mean_loss, 0.2, values.shape)


def run_on_table(bids_directory, output_directory, level, *options):
    """Run `level` on the table that `write_biomarker_study` wrote, and return the exit code."""
    return run_parkscan(
        bids_directory,
        output_directory,
        level,
        "--features-table",
        bids_directory / "table.tsv",
        "--nprocs",
        1,
        *options,
    )


def analyse_sample(study_directory, sample, *options, **study_options):
    """Write `sample`, run the group level on it, and return the directory of the results."""
    bids_directory = write_biomarker_study(study_directory / "bids", sample, **study_options)
    assert run_on_table(bids_directory, study_directory / "out", "group", *options) == 0
    return study_directory / "out/group/main"


def predict_training_participants(study_directory, *options):
    """Run the predict level on the study with its own saved model, and return the output directory."""
    output_directory = study_directory / "scored"
    model_directory = study_directory / "out/group/main"
    assert (
        run_on_table(study_directory / "bids", output_directory, "predict", "--model", model_directory, *options) == 0
    )
    return output_directory


def read_page_text(path):
    return extract_visible_text(path.read_text())
