"""The terms of the norms' regression: the covariates, and age as a natural cubic spline."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from bids_app.stats.adjustment import as_kernel_array
from bids_app.stats.missingness import group_columns_by_missingness
from bids_app.stats.regression import RELATIVE_TOLERANCE, centre_covariates
from bids_app.stats.variables import DummyCoding

_INNER_KNOT_SAMPLE_SIZES = (20, 100, 300)  # each threshold reached allows one more inner knot
_MIN_AGES_PER_KNOT = 2
_CONTROL_FOLD_COUNT = 10

type ParticipantVariables = Mapping[str, Any]  # one participant's values, by variable name


def select_age_knots(ages: np.ndarray) -> np.ndarray:
    """Return the spline knots for `ages`, with the end knots rounded outwards to whole years; none if all are NaN.

    Inner knots lie at quantiles of the distinct years, so that many participants of one age do not attract them all.
    """
    ages = ages[np.isfinite(ages)]
    if not len(ages):
        return ages
    distinct_years = np.unique(ages.round())
    max_inner_count = sum(len(ages) >= min_size for min_size in _INNER_KNOT_SAMPLE_SIZES)
    inner_count = min(max_inner_count, max(len(distinct_years) // _MIN_AGES_PER_KNOT - 2, 0))
    inner_knots = np.quantile(distinct_years, np.arange(1, inner_count + 1) / (inner_count + 1))
    return np.array([np.floor(ages.min()), *inner_knots, np.ceil(ages.max())])


def compute_spline_basis(ages: np.ndarray, knots: np.ndarray) -> np.ndarray:
    """Return the nonlinear terms of a natural cubic spline, as (age, inner knot).

    See Hastie, Tibshirani and Friedman (2009), section 5.2.1.
    """
    if len(knots) < 3:
        return np.empty((len(ages), 0))
    truncated_cubes = np.maximum(ages[:, None] - knots, 0) ** 3
    divided_differences = (truncated_cubes[:, :-1] - truncated_cubes[:, -1:]) / (knots[-1] - knots[:-1])
    return divided_differences[:, :-1] - divided_differences[:, -1:]


def to_participant_variables(variables: pd.DataFrame) -> list[ParticipantVariables]:
    return [dict(zip(variables.columns, row, strict=True)) for row in variables.to_numpy(object)]


@dataclass(frozen=True, eq=False)
class EncodedParticipants:
    covariates: np.ndarray  # the coding's columns, then the age spline's basis
    ages: np.ndarray
    sites: np.ndarray  # indices into the coding's sites, or -1 if unknown

    @classmethod
    def from_variables(
        cls, participants: Sequence[ParticipantVariables], coding: DummyCoding, knots: np.ndarray
    ) -> EncodedParticipants:
        columns = coding.column_names
        folded_sites = [name.casefold() for name in coding.levels.get("site", [])]
        encoded_rows = np.reshape(
            [coding.encode_row(participant) for participant in participants], (len(participants), len(columns))
        )
        ages = encoded_rows[:, columns.index("age")] if "age" in columns else np.full(len(participants), np.nan)
        sites = [
            folded_sites.index(participant["site"].casefold())
            if folded_sites and coding.can_encode("site", participant.get("site"))
            else -1
            for participant in participants
        ]
        return cls(np.column_stack([encoded_rows, compute_spline_basis(ages, knots)]), ages, np.array(sites, int))

    def build_terms(self, means: np.ndarray) -> np.ndarray:
        """Return an intercept column and the covariates centred on `means`, with 0 for a missing value."""
        centred = centre_covariates(as_kernel_array(self.covariates), as_kernel_array(means))
        return np.column_stack([np.ones(len(self.ages)), centred])


def compute_term_scales(terms: np.ndarray) -> np.ndarray:
    """Return 1 / the largest absolute value of each column of `terms`, or 0 where that is negligible."""
    return 1 / np.where(np.abs(terms).max(0) > RELATIVE_TOLERANCE, np.abs(terms).max(0), np.inf)


def compute_leverages(values: np.ndarray, terms: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each feature's missingness pattern, and each pattern's inverse Gram matrix and 1 - leverage per row."""
    pattern_indices = np.zeros(values.shape[1], int)
    inverses = []
    residual_fractions = []
    for index, (is_observed, columns) in enumerate(group_columns_by_missingness(values)):
        pattern_indices[columns] = index
        inverses.append(np.linalg.pinv(terms[is_observed].T @ terms[is_observed], rtol=1e-11, hermitian=True))
        fractions = 1 - (terms @ inverses[-1] * terms).sum(1)
        residual_fractions.append(np.where(is_observed & (fractions > 1e-6), fractions, 0))
    return pattern_indices, np.array(inverses), np.array(residual_fractions)


def assign_control_folds(covariates: pd.DataFrame) -> np.ndarray:
    """Return a fold index for each row of `covariates`, stratified by site and age."""
    sorted_covariates = covariates.reset_index(drop=True).sort_values(
        [name for name in ("site", "age") if name in covariates]
    )
    return np.argsort(sorted_covariates.index) % _CONTROL_FOLD_COUNT
