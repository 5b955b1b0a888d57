"""Matching: equal-sized groups with minimal standardised differences, selected by local search over swaps."""

import numpy as np
import pandas as pd

from bids_app.core.errors import DataError
from bids_app.stats.variables import encode_variables, is_numeric_column

MIN_GROUP_SIZE = 5
_RESTART_COUNT = 3


class MatchingError(DataError):
    """Groups cannot be matched even at `MIN_GROUP_SIZE`. `variable` has the largest standardised difference."""

    def __init__(self, variable: str) -> None:
        super().__init__(f"not even {MIN_GROUP_SIZE} of each can be matched; they differ most in {variable}")
        self.variable = variable


def _compute_pooled_sd(values: pd.DataFrame, groups: pd.Series) -> pd.Series:
    within = np.sqrt(values.groupby(groups).var().mean())
    return within.where(within > 0, values.std())


def compute_standardised_differences(
    variables: pd.DataFrame, groups: pd.Series, weights: pd.Series | None = None
) -> pd.Series:
    """Return the range of the group means of each variable or level, in pooled SDs of all rows of `variables`.

    If `weights` is given, the means are weighted, and use only the rows in its index.
    """
    values = encode_variables(variables)
    weights = pd.Series(1.0, values.index) if weights is None else weights
    selected_values = values.loc[weights.index]
    weight_sums = selected_values.notna().mul(weights, axis=0).groupby(groups).sum()
    means = selected_values.mul(weights, axis=0).groupby(groups).sum() / weight_sums
    differences = (means.max() - means.min()) / _compute_pooled_sd(values, groups)
    return differences.where(means.count() > 1).fillna(0)


def find_non_overlapping_variable(variables: pd.DataFrame, groups: pd.Series) -> str | None:
    """Return the first of `variables` in which `groups` have no range or level in common, or None."""
    for name, column in variables.items():
        samples = [sample for _, sample in column.dropna().groupby(groups)]
        if len(samples) < 2 or column.nunique() < 2:
            continue
        if is_numeric_column(column):
            has_overlap = max(sample.min() for sample in samples) <= min(sample.max() for sample in samples)
        else:
            has_overlap = bool(set.intersection(*map(set, samples)))
        if not has_overlap:
            return str(name)
    return None


def _search_balanced_subsets(
    values_by_group: list[np.ndarray], has_variable: np.ndarray, group_size: int, rng: np.random.Generator
) -> tuple[list, float]:
    """Select `group_size` rows of each group at random, then apply each group's best swap in turn until none helps.

    Return a row mask for each group, and the largest remaining difference between group means.
    """
    keep_masks = [rng.permutation(len(values)) < group_size for values in values_by_group]
    means = np.array([values[keep_mask].mean(0) for values, keep_mask in zip(values_by_group, keep_masks, strict=True)])
    other_group_counts = np.maximum(has_variable.sum(0) - 1, 1)
    improved = True
    while improved:
        improved = False
        for group_index, (values, keep_mask) in enumerate(zip(values_by_group, keep_masks, strict=True)):
            if keep_mask.all():
                continue
            is_matched = has_variable[group_index] & (has_variable.sum(0) > 1)
            other_group_means = ((means * has_variable).sum(0) - means[group_index]) / other_group_counts
            imbalance = group_size * (means[group_index] - other_group_means)[is_matched]
            after_removal = imbalance - values[keep_mask][:, is_matched]
            candidates = values[~keep_mask][:, is_matched]
            costs = (after_removal**2).sum(1)[:, None] + 2 * after_removal @ candidates.T + (candidates**2).sum(1)
            i, j = np.unravel_index(costs.argmin(), costs.shape)
            if costs[i, j] < imbalance @ imbalance - 1e-6:
                keep_mask[[np.flatnonzero(keep_mask)[i], np.flatnonzero(~keep_mask)[j]]] = False, True
                means[group_index] = values[keep_mask].mean(0)
                improved = True
    masked_means = np.ma.masked_where(~has_variable, means)
    return keep_masks, float(np.ma.filled(masked_means.max(0) - masked_means.min(0), 0).max(initial=0))


def match_groups(
    variables: pd.DataFrame, groups: pd.Series, tolerance: float, seed: int, max_group_size: int | None = None
) -> pd.Index:
    """Return the index of the largest equal-sized groups whose standardised differences are within `tolerance`.

    No group exceeds `max_group_size`. A variable that a group mostly lacks, such as a motor score in controls, is
    matched among the other groups only.

    Raises
    ------
    MatchingError
        If a variable has no overlap, or groups of `MIN_GROUP_SIZE` still exceed `tolerance`.
    """
    if name := find_non_overlapping_variable(variables, groups):
        raise MatchingError(name)
    values = encode_variables(variables)
    values = (values / _compute_pooled_sd(values, groups)).loc[:, lambda table: table.std() > 0]
    group_tables = [rows for _, rows in values.groupby(groups)]
    has_variable = np.array([rows.notna().mean() >= 0.5 for rows in group_tables], bool).reshape(len(group_tables), -1)
    values_by_group = [rows.fillna(rows.mean()).fillna(0).to_numpy() for rows in group_tables]

    def match_at_size(group_size: int) -> tuple[pd.Index, float]:
        rng = np.random.default_rng([seed, group_size])
        keep_masks, max_difference = min(
            (_search_balanced_subsets(values_by_group, has_variable, group_size, rng) for _ in range(_RESTART_COUNT)),
            key=lambda result: result[1],
        )
        return pd.concat(
            [rows[selection] for rows, selection in zip(group_tables, keep_masks, strict=True)]
        ).sort_index().index, max_difference

    group_size = min(*map(len, group_tables), max_group_size or len(groups))
    while True:
        selection, max_difference = match_at_size(group_size)
        if max_difference <= tolerance:
            return selection
        if group_size <= MIN_GROUP_SIZE:
            raise MatchingError(str(compute_standardised_differences(variables, groups).idxmax()))
        group_size = max(group_size - 1 - group_size // 40, MIN_GROUP_SIZE)
