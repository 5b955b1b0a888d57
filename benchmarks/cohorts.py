"""Simulated feature tables whose groups differ in age, site and size, with or without a disease effect."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from benchmarks.datasets import load_fcon1000


class CohortTables(NamedTuple):
    """The two input tables of a study. Both have a `participant_id` column."""

    participants: pd.DataFrame
    features: pd.DataFrame


def build_cohort_tables(variables: pd.DataFrame, values: np.ndarray, label_prefix: str = "") -> CohortTables:
    """Give participant IDs to the rows of `variables` and of `values`, whose columns become f0, f1, ..."""
    ids = pd.DataFrame({"participant_id": [f"sub-{label_prefix}{index:05}" for index in range(len(values))]})
    return CohortTables(ids.join(variables.reset_index(drop=True)), ids.join(pd.DataFrame(values).add_prefix("f")))


def write_cohort_tables(bids_directory: Path, tables: CohortTables) -> dict[str, Any]:
    """Write `tables` to `bids_directory`, and return the parkscan options that read them."""
    bids_directory.mkdir(parents=True, exist_ok=True)
    for name, table in (("participants", tables.participants), ("table", tables.features)):
        table.to_csv(bids_directory / f"{name}.tsv", sep="\t", index=False, na_rep="n/a", float_format="%.6g")
    return {
        "bids_dir": bids_directory,
        "output_dir": bids_directory / "derivatives",
        "features_table": [bids_directory / "table.tsv"],
    }


@dataclass(frozen=True)
class SyntheticCohortDesign:
    """Features that share one factor, mostly decrease with age, and differ between two sites. Effects are in SDs."""

    group_sizes: tuple[int, int] = (40, 30)  # controls, patients
    age_difference: float = 0
    patient_age_sd: float = 1
    age_curvature: float = 0
    first_site_patient_fraction: float = 0.5  # the same fraction of the controls is at the second site
    patient_missing_fraction: float = 0
    first_site_missing_fraction: float = 0
    effect_size: float = 0  # in a fifth of the features
    feature_count: int = 40

    def draw_tables(self, rng: np.random.Generator, _data_directory: Path | None = None) -> CohortTables:
        is_patient = np.repeat([False, True], self.group_sizes)
        row_count = len(is_patient)
        shape = (row_count, self.feature_count)
        age_sds = np.where(is_patient, self.patient_age_sd, 1)
        age = rng.standard_normal(row_count) * age_sds + self.age_difference * is_patient
        is_first_site = _draw_first_site_mask(is_patient, self.first_site_patient_fraction, rng)
        values = 0.87 * rng.standard_normal(shape) + 0.5 * rng.standard_normal((row_count, 1))
        values += np.outer(age, rng.normal(-0.4, 0.3, self.feature_count))
        values += np.outer(age**2, self.age_curvature * rng.normal(-1, 0.5, self.feature_count))
        values += np.outer(is_first_site, rng.normal(0, 0.7, self.feature_count))
        values[is_patient, : self.feature_count // 5] -= self.effect_size
        missing_rates = self.patient_missing_fraction * is_patient + self.first_site_missing_fraction * is_first_site
        values[rng.random(shape) < missing_rates[:, None]] = np.nan
        variables = {
            "group": np.where(is_patient, "patient", "control"),
            "age": 62 + 7 * age,
            "sex": rng.choice(["F", "M"], row_count),
            "site": np.where(is_first_site, "A", "B"),
        }
        return build_cohort_tables(pd.DataFrame(variables), values)


@dataclass(frozen=True)
class RealSiteCohortDesign:
    """FreeSurfer measures of controls from the two largest sites of `fcon1000`, with labels confounded by site."""

    group_sizes: tuple[int, int] = (40, 30)  # controls, patients
    first_site_patient_fraction: float = 0.8
    effect_size: float = 0  # in SDs, in a tenth of the features

    def draw_tables(self, rng: np.random.Generator, data_directory: Path) -> CohortTables:
        participants, features = load_fcon1000(data_directory)
        is_patient = np.repeat([False, True], self.group_sizes)
        is_first_site = _draw_first_site_mask(is_patient, self.first_site_patient_fraction, rng)
        largest_sites = participants["site"].value_counts().index[:2]
        rows = np.empty(len(is_patient), int)
        for site, site_mask in zip(largest_sites, (is_first_site, ~is_first_site), strict=True):
            rows[site_mask] = rng.choice(np.flatnonzero(participants["site"] == site), site_mask.sum(), replace=False)
        values = features.iloc[rows].to_numpy(float, copy=True)
        affected_columns = rng.choice(values.shape[1], values.shape[1] // 10, replace=False)
        feature_sds = features.iloc[:, affected_columns].std().to_numpy()
        values[np.ix_(is_patient, affected_columns)] -= self.effect_size * feature_sds
        variables = participants.iloc[rows].assign(group=np.where(is_patient, "patient", "control"))
        return build_cohort_tables(variables, values)


def _draw_first_site_mask(is_patient: np.ndarray, patient_fraction: float, rng: np.random.Generator) -> np.ndarray:
    return rng.random(len(is_patient)) < np.where(is_patient, patient_fraction, 1 - patient_fraction)


# The names seed the random generators, so renaming a design changes its published results.
NULL_DESIGNS = {
    "age gap of 1 SD": SyntheticCohortDesign(age_difference=1),
    "age gap of 2 SD": SyntheticCohortDesign(age_difference=2),
    "curved age, unequal spreads": SyntheticCohortDesign(age_difference=0.8, patient_age_sd=0.5, age_curvature=0.3),
    "real sites 80:20": RealSiteCohortDesign(),
    "gaps follow the group": SyntheticCohortDesign(age_difference=1, patient_missing_fraction=0.3),
    "gaps follow the site": SyntheticCohortDesign(
        age_difference=1, first_site_patient_fraction=0.8, first_site_missing_fraction=0.3
    ),
}
# The effect sizes were calibrated to a power of about 60% in release 0.1.0.
DISEASE_DESIGNS = {
    "60 against 15": SyntheticCohortDesign((60, 15), effect_size=0.88),
    "40 against 25, unlike in age and site": SyntheticCohortDesign(
        (40, 25), age_difference=1, first_site_patient_fraction=0.7, effect_size=0.76
    ),
}
