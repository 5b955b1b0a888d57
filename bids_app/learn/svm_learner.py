"""The papers' learner, an SVM on ranked features tuned by inner cross-validation, and its permutation test."""

from dataclasses import dataclass, replace

import numpy as np

from bids_app.learn import validation
from bids_app.learn.model import DEFAULT_SEARCH, BinaryClassifier
from bids_app.learn.predictions import HeldOutPredictions
from bids_app.learn.preprocessing import FeaturePreprocessor
from bids_app.learn.search import (
    LARGE_COHORT_SIZE,
    HyperparameterGrid,
    compute_fold_decisions,
    compute_inner_cv_scores,
    compute_log_spaced_counts,
)
from bids_app.learn.validation import OUTER_FOLD_COUNT
from bids_app.stats import folds
from bids_app.stats.adjustment import DesignMatrix
from bids_app.stats.folds import Fold
from bids_app.stats.metrics import compute_balanced_accuracy

MAX_VOXEL_PERMUTATIONS = 999


@dataclass(frozen=True)
class SvmLearner:
    grid: HyperparameterGrid

    def get_repeat_count(self, _min_group_size: int) -> int:
        return validation.OUTER_REPEAT_COUNT

    def compute_ensemble_weights(self, inner_cv_scores: np.ndarray) -> np.ndarray:
        """Give weight 1 to the feature set, along axis 0, with the highest score. NaN marks an absent set."""
        return np.moveaxis(np.eye(len(inner_cv_scores))[np.nanargmax(inner_cv_scores, axis=0)], -1, 0)

    def with_default_hyperparameters(self) -> SvmLearner:
        return SvmLearner(self.grid.with_default_hyperparameters())

    def count_available_features(self, train: DesignMatrix) -> int:
        return len(FeaturePreprocessor.fit(train).scale)

    def fit_model(self, design: DesignMatrix, is_positive: np.ndarray, rng: np.random.Generator) -> BinaryClassifier:
        return BinaryClassifier.fit(design, is_positive, rng, self.grid)

    def cross_validate(
        self, design: DesignMatrix, is_positive: np.ndarray, splits: list[Fold], seed: int
    ) -> HeldOutPredictions:
        return validation.cross_validate_svm(design, is_positive, splits, seed, self.grid)

    def predict_by_feature_count(
        self, design: DesignMatrix, is_positive: np.ndarray, splits: list[Fold], feature_counts: np.ndarray
    ) -> np.ndarray:
        """Return the decisions of the untuned SVM, as (feature count, held-out entry)."""
        grid = replace(self.grid.with_default_hyperparameters(), feature_counts=tuple(feature_counts.tolist()))
        grid = grid.resolve_for_design(design)
        return np.hstack([compute_fold_decisions(design, is_positive[None], fold, grid)[0, :, 0, 0] for fold in splits])


def compute_svm_null_distribution(
    design: DesignMatrix,
    is_positive: np.ndarray,
    sites: np.ndarray,
    permutation_count: int,
    rng: np.random.Generator,
    grid: HyperparameterGrid = DEFAULT_SEARCH,
) -> np.ndarray:
    """Return the balanced accuracy for the true labels, and then for each permutation of them within `sites`.

    The statistic comes from one reduced cross-validation. Its folds and its adjustment ignore the labels, so the true
    labelling is exchangeable with the permuted ones. Sample weights are permuted with the labels. A high-dimensional
    `design` has no inner folds: the decisions at three feature counts are summed.
    """
    if design.is_high_dimensional:
        permutation_count = min(permutation_count, MAX_VOXEL_PERMUTATIONS)
    permutations = folds.permute_within_sites(sites, permutation_count, rng)
    labellings = is_positive[permutations]
    weights = design.score_weights[permutations]
    design = replace(design, groups=None, weights=None, adjustment_only_samples=None)
    is_expensive = design.is_high_dimensional or len(is_positive) > LARGE_COHORT_SIZE
    outer_fold_count = 5 if is_expensive else OUTER_FOLD_COUNT
    inner_fold_count = 2 if is_expensive else 5
    feature_counts = (
        (100, 500, 2000) if design.is_high_dimensional else compute_log_spaced_counts(design, 6, max_feature_count=100)
    )
    grid = replace(grid.with_default_hyperparameters(0.1), feature_counts=feature_counts, tolerance=0.05)
    decisions = np.empty(labellings.shape)
    for train, test in folds.make_stratified_folds(np.zeros(len(is_positive)), outer_fold_count, rng):
        decisions_by_count = compute_fold_decisions(design, labellings, (train, test), grid)[:, :, 0, 0]
        if design.is_high_dimensional:
            decisions[:, test] = decisions_by_count.sum(1)
        else:
            splits = folds.make_stratified_folds(np.zeros(len(train)), inner_fold_count, rng)
            scores, _ = compute_inner_cv_scores(design.select_rows(train), labellings[:, train], splits, grid)
            decisions[:, test] = decisions_by_count[np.arange(len(decisions_by_count)), scores[:, :, 0, 0].argmax(1)]
    return compute_balanced_accuracy(decisions, labellings, weights)
