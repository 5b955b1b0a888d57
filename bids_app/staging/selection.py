"""Selection of the biomarkers and visits on which a group is staged."""

from dataclasses import dataclass

import numpy as np

from bids_app.core.messages import Message
from bids_app.staging.model import (
    MIN_BIOMARKERS,
    BiomarkerRule,
    BiomarkerSample,
    BiomarkerScaler,
    compute_group_differences,
    compute_lenient_threshold,
    select_significant_biomarkers,
)
from bids_app.stats.matching import MIN_GROUP_SIZE
from bids_app.stats.metrics import ALPHA

NO_SIGNIFICANT_BIOMARKER_MESSAGE = Message(
    "no_significant_biomarker", t"No biomarker differs from the controls after Bonferroni's correction."
)


@dataclass(frozen=True, eq=False)
class BiomarkerSelection:
    """The selected columns of a sample of candidate biomarkers."""

    column_indices: np.ndarray
    skip_reason: Message | None  # None if the group can be staged


def compute_usable_biomarker_mask(sample: BiomarkerSample) -> np.ndarray:
    """Return whether each column varies among the controls and has `MIN_GROUP_SIZE` values in both groups."""
    is_observed = np.isfinite(sample.values)
    min_group_counts = np.minimum(is_observed[sample.is_patient].sum(0), is_observed[~sample.is_patient].sum(0))
    return (min_group_counts >= MIN_GROUP_SIZE) & (BiomarkerScaler.fit(sample).scale != 0)


def select_staging_biomarkers(
    candidates: BiomarkerSample, rule: BiomarkerRule, requested_columns: np.ndarray | None = None
) -> BiomarkerSelection:
    """Select the usable columns of `candidates` that pass `rule`, or that are in `requested_columns` if it is given.

    The result has a `skip_reason` if a group is too small, or if fewer than `MIN_BIOMARKERS` columns remain.
    """
    patient_count = int(candidates.is_patient.sum())
    control_count = int((~candidates.is_patient).sum())
    if min(patient_count, control_count) < MIN_GROUP_SIZE:
        reason = Message(
            "staging_group_too_small",
            t"There are {patient_count} patients and {control_count} controls, "
            t"but {MIN_GROUP_SIZE} of each are needed.",
        )
        return BiomarkerSelection(np.empty(0, int), reason)

    eligible_columns = (
        select_significant_biomarkers(candidates, rule=rule) if requested_columns is None else requested_columns
    )
    usable_columns = eligible_columns[compute_usable_biomarker_mask(candidates)[eligible_columns]]
    biomarker_count = len(usable_columns)
    if biomarker_count >= MIN_BIOMARKERS:
        return BiomarkerSelection(usable_columns, None)

    if requested_columns is None and len(eligible_columns) == 0:
        reason = NO_SIGNIFICANT_BIOMARKER_MESSAGE
    elif biomarker_count < len(eligible_columns):
        reason = Message(
            "too_few_usable_biomarkers",
            t"An order needs {MIN_BIOMARKERS} biomarkers that have {MIN_GROUP_SIZE} values in each group "
            t"and vary among the controls, but has {biomarker_count}.",
        )
    elif requested_columns is not None:
        reason = Message(
            "too_few_requested_biomarkers",
            t"An order needs {MIN_BIOMARKERS} biomarkers that were named, but has {biomarker_count}.",
        )
    elif rule == "lenient":
        threshold = compute_lenient_threshold(candidates.values.shape[1])
        reason = Message(
            "too_few_lenient_biomarkers",
            t"An order needs {MIN_BIOMARKERS} biomarkers that differ from the controls at p < {threshold:.2g}, "
            t"but has {biomarker_count}.",
        )
    else:
        reason = Message(
            "too_few_bonferroni_biomarkers",
            t"An order needs {MIN_BIOMARKERS} biomarkers that differ from the controls "
            t"after Bonferroni's correction, but has {biomarker_count}.",
        )
    return BiomarkerSelection(usable_columns, reason)


def rank_significant_biomarkers(candidates: BiomarkerSample, column_indices: np.ndarray) -> np.ndarray:
    """Return the `column_indices` that survive Bonferroni correction for their count, by decreasing effect size."""
    differences, p_values = compute_group_differences(candidates)
    significant_columns = column_indices[p_values[column_indices] < ALPHA / len(column_indices)]
    return significant_columns[np.argsort(-np.abs(differences[significant_columns]), kind="stable")]


def select_strongest_biomarkers(sample: BiomarkerSample, max_count: int) -> np.ndarray:
    """Return the sorted indices of the `max_count` columns of `sample` with the smallest p-values."""
    return np.sort(np.argsort(compute_group_differences(sample)[1], kind="stable")[:max_count])


def has_enough_biomarkers(values: np.ndarray) -> np.ndarray:
    """Return whether at least half of each row of `values` is observed. With less, the prior dominates its stage."""
    return np.isfinite(values).sum(1) >= values.shape[1] / 2


def drop_sparse_patients(sample: BiomarkerSample) -> BiomarkerSample:
    """Drop the patients who lack more than half of the biomarkers. All controls are retained."""
    return sample.select_rows(np.flatnonzero(has_enough_biomarkers(sample.values) | ~sample.is_patient))
