"""Held-out predictions, and their pooling across feature sets.

Each decision, and the inner cross-validation score that weights it, comes from a fold that excludes its participant. A
pooled decision therefore accounts for the selection among the sets, which need not share participants or folds.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from bids_app.stats.adjustment import DesignMatrix
from bids_app.stats.folds import Fold
from bids_app.stats.metrics import (
    BinaryClassificationMetrics,
    compute_balanced_accuracy,
    compute_sensitivity,
    compute_specificity,
)


@dataclass(frozen=True, eq=False)
class HeldOutPredictions:
    """Cross-validated predictions. The first five fields have one entry per test row per fold."""

    row_indices: np.ndarray
    fold_indices: np.ndarray
    decisions: np.ndarray
    is_positive: np.ndarray
    weights: np.ndarray
    # The fraction of folds that selected each column.
    selection_frequency: np.ndarray = field(default_factory=lambda: np.zeros(0))
    # For each outer fold, the hyperparameters that its inner folds selected, and their score.
    hyperparameters: pd.DataFrame = field(default_factory=pd.DataFrame)
    # For voxels: the decisions at each feature count, with C and the kernel width tuned.
    decisions_by_feature_count: pd.DataFrame | None = None

    @classmethod
    def from_folds(
        cls,
        design: DesignMatrix,
        is_positive: np.ndarray,
        splits: list[Fold],
        decisions: np.ndarray,
        selection_frequency: np.ndarray,
        hyperparameters: Mapping[str, Any],
    ) -> HeldOutPredictions:
        row_indices = np.concatenate([test for _, test in splits])
        fold_indices = np.repeat(np.arange(len(splits)), [len(test) for _, test in splits])
        weights = design.score_weights[row_indices]
        return cls(
            row_indices,
            fold_indices,
            decisions,
            is_positive[row_indices],
            weights,
            selection_frequency,
            pd.DataFrame(hyperparameters),
        )

    def compute_metrics(self, cross_validated: bool = True) -> BinaryClassificationMetrics:
        return BinaryClassificationMetrics.from_decisions(
            self.decisions, self.is_positive, self.row_indices, cross_validated, self.weights
        )

    @property
    def balanced_accuracy(self) -> float:
        return float(compute_balanced_accuracy(self.decisions, self.is_positive, self.weights))

    def compute_accuracy_curve(self, feature_counts: np.ndarray, decisions: np.ndarray) -> pd.DataFrame:
        """Tabulate the metrics of `decisions`, of shape (feature count, held-out entry), against these labels."""
        metric_functions = {
            "balanced_accuracy": compute_balanced_accuracy,
            "sensitivity": compute_sensitivity,
            "specificity": compute_specificity,
        }
        columns = {
            name: compute_metric(decisions, self.is_positive, self.weights)
            for name, compute_metric in metric_functions.items()
        }
        return pd.DataFrame({"n_features": feature_counts, **columns})


@dataclass(frozen=True, eq=False)
class DecisionPool:
    """The alignment of several feature sets' held-out decisions, by participant and repeat."""

    participant_indices: np.ndarray  # the participant of each pooled decision
    repeat_indices: np.ndarray  # the number of earlier predictions of that participant
    pooled_indices: list[np.ndarray]  # for each set, the pooled index of each of its decisions

    @classmethod
    def from_participant_indices(cls, indices_by_set: Sequence[np.ndarray]) -> DecisionPool:
        """Align feature sets, given for each the participant index of every decision."""
        participant_count = max(indices.max() for indices in indices_by_set) + 1
        keys = [
            pd.Series(indices).groupby(indices).cumcount().to_numpy() * participant_count + indices
            for indices in indices_by_set
        ]
        pooled_keys = np.unique(np.concatenate(keys))
        return cls(
            pooled_keys % participant_count,
            pooled_keys // participant_count,
            [np.searchsorted(pooled_keys, key) for key in keys],
        )

    def align_values(self, values_by_set: Sequence[np.ndarray]) -> np.ndarray:
        """Return the values as (feature set, pooled decision), with NaN where a set lacks the participant."""
        table = np.full((len(self.pooled_indices), len(self.participant_indices)), np.nan)
        for row, indices, values in zip(table, self.pooled_indices, values_by_set, strict=True):
            row[indices] = values
        return table

    def combine_decisions(
        self,
        decisions: Sequence[np.ndarray],
        inner_cv_scores: Sequence[np.ndarray],
        compute_weights: Callable[[np.ndarray], np.ndarray],
    ) -> np.ndarray:
        """Average `decisions` across feature sets, weighted by `compute_weights` of the aligned `inner_cv_scores`."""
        weights = compute_weights(self.align_values(inner_cv_scores))
        return (weights * np.nan_to_num(self.align_values(decisions))).sum(0)
