"""Balancing of confounds between groups, by overlap weights or by matching."""

import math

import pandas as pd

from bids_app.core.errors import DataError
from bids_app.core.messages import Message
from bids_app.group.analyses.classify.analysis import ClassificationOptions
from bids_app.report.display_names import format_variable_name
from bids_app.stats import matching
from bids_app.stats.matching import MIN_GROUP_SIZE
from bids_app.stats.variables import is_numeric_column
from bids_app.stats.weights import (
    compute_effective_sample_size,
    compute_overlap_weights,
    compute_required_effective_size,
)

# The fraction of the smallest group that is matched if a validation set is reserved. Correia 2020 matched 19 of 26.
_MATCHED_FRACTION = 0.75


class NoOverlapError(DataError):
    """The groups cannot be balanced. `reason` is a clause for a note."""

    def __init__(self, reason: Message) -> None:
        super().__init__(reason)
        self.reason = reason


def _check_shared_levels(variables: pd.DataFrame, labels: pd.Series) -> None:
    """Raise `NoOverlapError` if too few of a group have a level, such as a site, that another group has too.

    The effective size misses this case, because the penalised weights of the others in the group do not reach zero.
    """
    for name, column in variables.items():
        if is_numeric_column(column) or labels[column.notna()].nunique() < 2:
            continue
        is_shared = labels.groupby(column).transform("nunique") != 1  # true for a missing level too
        for group, group_mask in is_shared.groupby(labels):
            shared_count = int(group_mask.sum())
            group_size = len(group_mask)
            required_count = math.ceil(compute_required_effective_size(group_size))
            if shared_count < required_count:
                variable_name = format_variable_name(str(name))
                raise NoOverlapError(
                    Message(
                        "too_few_at_shared_levels",
                        t"they overlap too little in {variable_name}. Only {shared_count} of the {group_size} people "
                        t"of {group} share theirs with another group, and {required_count} are needed. Leave it out "
                        t"of --match-on, or add people who overlap",
                    )
                )


def _compute_checked_overlap_weights(variables: pd.DataFrame, labels: pd.Series) -> pd.Series:
    """Return overlap weights, or raise `NoOverlapError` if a group's effective size is below its required one."""
    _check_shared_levels(variables, labels)
    weights = compute_overlap_weights(variables, labels)
    group_sizes = labels.value_counts()
    required_sizes = group_sizes.map(compute_required_effective_size)
    effective_sizes = weights.groupby(labels).agg(lambda group: compute_effective_sample_size(group.to_numpy()))
    size_ratios = effective_sizes / required_sizes
    if size_ratios.min() >= 1:
        return weights
    group = size_ratios.idxmin()
    effective_size = math.floor(10 * effective_sizes[group]) / 10  # rounded down, so that 4.96 is not displayed as 5.0
    group_size = group_sizes[group]
    required_size = required_sizes[group]
    variable_name = format_variable_name(str(matching.compute_standardised_differences(variables, labels).idxmax()))
    raise NoOverlapError(
        Message(
            "effective_group_size_too_small",
            t"they overlap too little. Once balanced, the {group_size} people of {group} count as "
            t"{effective_size:.1f}, and {required_size:g} are needed; the groups differ most in {variable_name}. "
            t"Leave that out of --match-on, or add people who overlap",
        )
    )


class GroupBalancer:
    """Balances groups, and caches the weights so that feature sets with the same sample and confounds share them.

    With `reserve_validation_set`, matching leaves part of even the smallest group unmatched.
    """

    def __init__(self, options: ClassificationOptions, reserve_validation_set: bool = False) -> None:
        self._options = options
        self._reserve_validation_set = reserve_validation_set
        self._weights_cache: dict[bytes, pd.Series] = {}

    def _compute_matching_weights(self, variables: pd.DataFrame, labels: pd.Series) -> pd.Series:
        options = self._options
        max_group_size = options.matched_per_group
        if max_group_size is None and self._reserve_validation_set:
            max_group_size = max(int(_MATCHED_FRACTION * labels.value_counts().min()), MIN_GROUP_SIZE)
        if variables.columns.empty and max_group_size is None:
            return pd.Series(1.0, labels.index)
        try:
            matched_visits = matching.match_groups(
                variables, labels, options.effective_match_tolerance, options.random_seed, max_group_size
            )
        except matching.MatchingError as error:
            cause = str(error)
            reason = Message(
                "groups_not_matched",
                t"{cause}. Leave that out of --match-on, raise --match-tolerance, or add people who overlap",
            )
            raise NoOverlapError(reason) from error
        return pd.Series(1.0, matched_visits)

    def compute_weights(self, variables: pd.DataFrame, labels: pd.Series) -> pd.Series:
        """Return weights, by visit, that balance `variables` between the groups in `labels`.

        Matching gives each matched visit the weight 1 and omits the others. Raises `NoOverlapError` if the groups
        cannot be balanced.
        """
        variables = variables.loc[labels.index]
        cache_key = pd.util.hash_pandas_object(pd.concat([variables, labels], axis=1)).to_numpy().tobytes()
        if cache_key not in self._weights_cache:
            balance = _compute_checked_overlap_weights if self._options.is_weighted else self._compute_matching_weights
            self._weights_cache[cache_key] = balance(variables, labels)
        return self._weights_cache[cache_key]
