"""A simulated study of regional volumes without scans, written as a BIDS dataset together with its ground truth.

Regions atrophy in sequence, each along a linear ramp. Neither the event-based model nor the subtype model assumes that
shape, so neither is evaluated on its own assumptions. The orders follow each disorder's known pattern, but are not
estimates.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from bids_app.core.imaging.filters import apply_ramp
from bids_app.dataset import files
from bids_app.dataset.layout import SIMULATED_DATASET_NAME
from bids_app.dataset.tables.cells import DAYS_PER_YEAR
from bids_app.simulate.cohort import GROUND_TRUTH_DIRECTORY
from bids_app.simulate.disease import REFERENCE_AGE
from bids_app.simulate.raw_dataset import write_raw_dataset_description

VOLUMES_FILENAME = "volumes.tsv"
# At `REFERENCE_AGE`.
_HEALTHY_VOLUMES_MM3 = {
    "midbrain": 6600,
    "scp": 300,
    "pons": 15_000,
    "pallidum": 3400,
    "thalamus": 15_000,
    "putamen": 8500,
    "frontal": 170_000,
    "parietal": 105_000,
}
SIMULATED_REGIONS = list(_HEALTHY_VOLUMES_MM3)
# For each disorder, the order of regional atrophy in each of its subtypes.
SUBTYPE_ORDERS = {
    "PSP": [["midbrain", "scp", "pons", "pallidum", "thalamus", "putamen", "frontal", "parietal"]],
    "CBS": [
        ["parietal", "frontal", "thalamus", "putamen", "pallidum", "pons", "midbrain", "scp"],
        ["putamen", "pallidum", "thalamus", "midbrain", "scp", "frontal", "pons", "parietal"],
    ],
}
_FINAL_LOG_VOLUME_LOSS = 0.3
_RAMP_STAGE_COUNT = 3  # duration of each region's atrophy
_STAGES_PER_YEAR = 0.4
_STAGES_PER_YEAR_SD = 0.1
_AGEING_LOSS_PER_YEAR = 0.003
_REGIONAL_SD = 0.055  # of log volume between participants, independently in each region
_GLOBAL_SD = 0.025  # of log volume between participants, common to all regions
_MEASUREMENT_SD = 0.007  # of log volume between visits
_FOLLOW_UP_YEARS = (0, 1, 2)


@dataclass(frozen=True, eq=False)
class TableStudyGroundTruth:
    """The simulated effects. Each table is indexed by participant and session."""

    # Columns: group, sex, age, years from baseline, stage, and subtype (1-based in `SUBTYPE_ORDERS`; 0 for a control).
    visits: pd.DataFrame
    log_volume_changes: pd.DataFrame  # the disease effect on each region
    expected_log_volumes: pd.DataFrame  # without the participant's random effects or measurement noise


def _draw_visits(group_size: int, prefix: str, follow_up: bool, rng: np.random.Generator) -> pd.DataFrame:
    """Return `TableStudyGroundTruth.visits`. The subtypes of a disorder are equally probable."""
    groups = rng.permutation(np.repeat(["control", *SUBTYPE_ORDERS], group_size))
    rows = []
    for number, group in enumerate(groups.tolist(), 1):
        is_patient = group in SUBTYPE_ORDERS
        participant = {
            "participant_id": f"sub-{prefix}{number:03}",
            "group": group,
            "sex": rng.choice(["F", "M"]),
            "subtype": rng.integers(len(SUBTYPE_ORDERS[group])) + 1 if is_patient else 0,
        }
        age = round(rng.normal(68 if is_patient else 66, 7), 1)
        baseline_stage = rng.uniform(1, len(SIMULATED_REGIONS) + _RAMP_STAGE_COUNT / 2)
        stages_per_year = rng.normal(_STAGES_PER_YEAR, _STAGES_PER_YEAR_SD)
        for years in _FOLLOW_UP_YEARS if follow_up and number % 2 else (0,):
            visit = {"session_id": f"ses-{years + 1}", "years": years, "age": age + years}
            rows.append(participant | visit | {"stage": baseline_stage + stages_per_year * years if is_patient else 0})
    return pd.DataFrame(rows).set_index(["participant_id", "session_id"])


def _compute_log_volume_changes(visits: pd.DataFrame) -> pd.DataFrame:
    onset_stages = [
        [SUBTYPE_ORDERS[group][subtype - 1].index(region) if subtype else np.inf for region in SIMULATED_REGIONS]
        for group, subtype in zip(visits["group"], visits["subtype"], strict=True)
    ]
    stages_since_onset = visits[["stage"]].to_numpy() - onset_stages
    return pd.DataFrame(
        -_FINAL_LOG_VOLUME_LOSS * apply_ramp(stages_since_onset, 0, _RAMP_STAGE_COUNT), visits.index, SIMULATED_REGIONS
    )


def write_table_study(
    bids_directory: Path, group_size: int, seed: int, prefix: str = "", follow_up: bool = True
) -> TableStudyGroundTruth:
    """Write a study with its volumes in `VOLUMES_FILENAME`, and return its ground truth.

    Parameters
    ----------
    bids_directory : Path
    group_size : int
        Number of controls, and of patients with each disorder in `SUBTYPE_ORDERS`.
    seed : int
    prefix : str
        Start of every participant's label. It is also part of the seed.
    follow_up : bool
        Whether every second participant has two further annual visits.
    """
    rng = np.random.default_rng([seed, *prefix.encode()])
    visits = _draw_visits(group_size, prefix, follow_up, rng)
    log_volume_changes = _compute_log_volume_changes(visits)
    ageing_losses = _AGEING_LOSS_PER_YEAR * (visits[["age"]].to_numpy() - REFERENCE_AGE)
    expected_log_volumes = log_volume_changes + np.log(list(_HEALTHY_VOLUMES_MM3.values())) - ageing_losses
    participant_indices, participant_ids = pd.factorize(visits.index.get_level_values("participant_id"))
    regional_effects = rng.normal(0, _REGIONAL_SD, (len(participant_ids), len(SIMULATED_REGIONS)))
    random_effects = regional_effects + rng.normal(0, _GLOBAL_SD, (len(participant_ids), 1))
    noise = rng.normal(0, _MEASUREMENT_SD, expected_log_volumes.shape)
    volumes = np.exp(expected_log_volumes + random_effects[participant_indices] + noise)
    ratings = (15 + 5 * visits["stage"] + rng.normal(0, 4, len(visits))).round().where(visits["subtype"] > 0)

    write_raw_dataset_description(bids_directory, SIMULATED_DATASET_NAME)
    participants = visits.query("years == 0").reset_index()[["participant_id", "group", "age", "sex"]]
    files.write_table(
        bids_directory / "participants.tsv", participants, {"group": {"Description": "Simulated diagnosis"}}
    )
    phenotype = pd.DataFrame({"days_from_baseline": (visits["years"] * DAYS_PER_YEAR).round(), "rating": ratings})
    files.write_table(bids_directory / "phenotype/visits.tsv", phenotype.reset_index())
    files.write_table(bids_directory / VOLUMES_FILENAME, volumes.round(1).reset_index())
    files.write_text(bids_directory / ".bidsignore", f"/{VOLUMES_FILENAME}\n")
    files.write_table(
        bids_directory / GROUND_TRUTH_DIRECTORY / "visits.tsv",
        visits.join(log_volume_changes.add_prefix("log_change_")).reset_index(),
    )
    files.write_json(bids_directory / GROUND_TRUTH_DIRECTORY / "orders.json", SUBTYPE_ORDERS)
    return TableStudyGroundTruth(visits, log_volume_changes, expected_log_volumes)
