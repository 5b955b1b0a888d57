"""Permutation test of the default learner, whose statistic is the reported balanced accuracy.

Each permutation shuffles the residuals of the covariate-only model, adds them to its fitted values (Freedman and Lane),
and repeats the whole cross-validation. The groups therefore keep their confounding and lose only the disease effect.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from bids_app.core.runtime.threads import run_in_chunks
from bids_app.learn.predictions import DecisionPool
from bids_app.learn.ridge_learner import NestedCvLayout, RidgeLearner
from bids_app.stats.adjustment import CovariateAdjustment, DesignMatrix
from bids_app.stats.folds import permute_within_sites
from bids_app.stats.metrics import compute_balanced_accuracy

_BATCH_SIZE = 32
# Sequential stopping (Besag and Clifford 1991): p is clearly large once this many permutations reach the statistic.
_STOPPING_EXCEEDANCE_COUNT = 30


@dataclass(frozen=True, eq=False)
class FreedmanLaneData:
    """One feature set's cross-validation layout, and its features as fitted values and residuals of the confounds."""

    cv_layout: NestedCvLayout
    participant_indices: np.ndarray  # for each row of the pair, numbered consistently across feature sets
    test_rows: np.ndarray  # the row index of each held-out decision
    fitted_values: np.ndarray
    residuals: np.ndarray

    @classmethod
    def from_confounds(
        cls, confounds: DesignMatrix, participant_indices: np.ndarray, cv_layout: NestedCvLayout
    ) -> FreedmanLaneData:
        """Regress the features of `confounds` on its covariates: all variables that are adjusted for or balanced.

        `confounds` must have the same features as `cv_layout`.
        """
        pooled_design = replace(confounds, groups=np.zeros(len(confounds), int))
        fitted_values = CovariateAdjustment.fit(pooled_design).predict_features(pooled_design)
        return cls(
            cv_layout, participant_indices, cv_layout.test_rows, fitted_values, confounds.features - fitted_values
        )

    def run_permutation(self, permutation: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Cross-validate with participant i given the residuals of `permutation[i]`.

        Return the held-out decisions, and the inner cross-validation score of each one's fold.
        """
        row_by_participant = np.empty(len(permutation), int)
        row_by_participant[self.participant_indices] = np.arange(len(self.participant_indices))
        values = np.array(self.cv_layout.design.features, float)
        if (permutation != np.arange(len(permutation))).any():
            source_rows = row_by_participant[permutation[self.participant_indices]]
            values[: len(self.participant_indices)] = self.fitted_values + self.residuals[source_rows]
        decisions, inner_cv_scores, _ = self.cv_layout.cross_validate(values)
        return decisions, np.repeat(inner_cv_scores, self.cv_layout.test_sizes)

    def compute_accuracy(self, decisions: np.ndarray) -> float:
        weights = self.cv_layout.design.score_weights[self.test_rows]
        return float(compute_balanced_accuracy(decisions, self.cv_layout.signs[self.test_rows] > 0, weights))


def compute_ridge_null_distribution(
    feature_sets: Sequence[FreedmanLaneData],
    is_positive: np.ndarray,
    weights: np.ndarray,
    strata: np.ndarray,
    permutation_count: int,
    rng: np.random.Generator,
) -> np.ndarray:
    """Return the observed and the permuted balanced accuracies.

    Parameters
    ----------
    feature_sets : sequence of FreedmanLaneData
    is_positive, weights, strata : ndarray of shape (participant_count,)
        Residuals are exchanged only within a stratum, whose participants must all be in the same feature sets.
    permutation_count : int
        An upper limit: the test stops early if every p-value is clearly large.
    rng : Generator

    Returns
    -------
    ndarray of shape (run_count, len(feature_sets) + 1)
        The first row is the observed run, and the last column is the accuracy of the pooled decisions.
    """
    pool = DecisionPool.from_participant_indices(
        [feature_set.participant_indices[feature_set.test_rows] for feature_set in feature_sets]
    )

    def run_permutations(start: int, stop: int, permutations: np.ndarray, out: np.ndarray) -> None:
        for index in range(start, stop):
            decisions, inner_cv_scores = zip(
                *(feature_set.run_permutation(permutations[index]) for feature_set in feature_sets), strict=True
            )
            out[index, :-1] = [
                feature_set.compute_accuracy(set_decisions)
                for feature_set, set_decisions in zip(feature_sets, decisions, strict=True)
            ]
            pooled_decisions = pool.combine_decisions(decisions, inner_cv_scores, RidgeLearner.compute_ensemble_weights)
            out[index, -1] = compute_balanced_accuracy(
                pooled_decisions, is_positive[pool.participant_indices], weights[pool.participant_indices]
            )

    accuracies = np.empty((1, len(feature_sets) + 1))
    run_permutations(0, 1, np.arange(len(strata))[None], accuracies)
    while (
        len(accuracies) <= permutation_count
        and (accuracies[1:] >= accuracies[0]).sum(0).min() < _STOPPING_EXCEEDANCE_COUNT
    ):
        permutations = permute_within_sites(strata, min(_BATCH_SIZE, permutation_count + 1 - len(accuracies)), rng)[1:]
        batch = np.empty((len(permutations), len(feature_sets) + 1))
        run_in_chunks(run_permutations, len(permutations), permutations, batch)
        accuracies = np.vstack([accuracies, batch])
    return accuracies
