"""Fitting and cross-validation of the default learner, whose kernels are in `ridge.py`."""

from dataclasses import dataclass

import numpy as np
from scipy import linalg

from bids_app.core.runtime.threads import run_in_chunks
from bids_app.learn import ridge
from bids_app.learn.model import BinaryClassifier
from bids_app.learn.predictions import HeldOutPredictions
from bids_app.learn.preprocessing import FeaturePreprocessor
from bids_app.learn.svm import DecisionFunction
from bids_app.stats import folds
from bids_app.stats.adjustment import CovariateAdjustment, DesignMatrix, as_kernel_array
from bids_app.stats.folds import Fold

_MAX_REPEAT_COUNT = 10
# Repeat count times the size of the smaller group. At this value, new folds change an accuracy by about 0.01.
_TARGET_PREDICTION_COUNT = 150
_MIN_ENSEMBLE_WEIGHT = 1e-6  # gives equal weights where no feature set has a positive score


def _get_pca_block_bounds(design: DesignMatrix) -> np.ndarray:
    return np.array([(block.start, block.stop) for block in design.pca_blocks], np.int64).reshape(-1, 2)


def _sort_by_inner_fold(
    is_positive: np.ndarray, fold_count: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return the row indices sorted by inner fold, and the `fold_count + 1` boundaries of the folds."""
    fold_rows = [test for _, test in folds.make_stratified_folds(is_positive, fold_count, rng)]
    return np.concatenate(fold_rows), np.cumsum([0, *map(len, fold_rows)])


def _fit_preprocessor(design: DesignMatrix) -> FeaturePreprocessor:
    adjustment = CovariateAdjustment.fit(design)
    scale = ridge.pool_block_scales(adjustment.scale, _get_pca_block_bounds(design))
    return FeaturePreprocessor(adjustment, np.ones(len(scale), bool), (), scale)


@dataclass(frozen=True, eq=False)
class NestedCvLayout:
    """The row order of a nested cross-validation, computed once and reused for every permutation of the values.

    Attributes
    ----------
    signs : ndarray of shape (sample_count,)
        Labels of -1 and 1.
    row_orders : ndarray of shape (outer_fold_count, len(design))
        Each outer fold's training rows sorted by inner fold, then the adjustment-only rows, then its test rows.
    inner_fold_bounds : ndarray of shape (outer_fold_count, inner_fold_count + 1)
        The boundaries of the inner folds in `row_orders`, padded with the last.
    segment_ends : ndarray of shape (outer_fold_count, 4)
        The ends of the three segments of `row_orders`, and the fold's offset among the held-out decisions.
    """

    design: DesignMatrix  # with its adjustment-only samples as its last rows
    signs: np.ndarray
    row_orders: np.ndarray
    inner_fold_bounds: np.ndarray
    segment_ends: np.ndarray

    @classmethod
    def from_folds(
        cls, design: DesignMatrix, is_positive: np.ndarray, splits: list[Fold], inner_folds: int, seed: int
    ) -> NestedCvLayout:
        full_design = design.with_adjustment_only_samples()
        adjustment_only_rows = np.arange(len(design), len(full_design))
        output_offset = 0
        row_orders = np.zeros((len(splits), len(full_design)), np.int64)
        inner_fold_bounds = np.zeros((len(splits), inner_folds + 1), np.int64)
        segment_ends = np.zeros((len(splits), 4), np.int64)
        for index, (train, test) in enumerate(splits):
            order, fold_bounds = _sort_by_inner_fold(
                is_positive[train], inner_folds, np.random.default_rng([seed, index])
            )
            rows = np.concatenate([train[order], adjustment_only_rows, test])
            row_orders[index, : len(rows)] = rows
            inner_fold_bounds[index] = np.pad(fold_bounds, (0, inner_folds + 1 - len(fold_bounds)), mode="edge")
            segment_ends[index] = len(train), len(train) + len(adjustment_only_rows), len(rows), output_offset
            output_offset += len(test)
        return cls(full_design, np.where(is_positive, 1.0, -1.0), row_orders, inner_fold_bounds, segment_ends)

    @property
    def test_sizes(self) -> np.ndarray:
        return self.segment_ends[:, 2] - self.segment_ends[:, 1]

    @property
    def test_rows(self) -> np.ndarray:
        """The row index of each held-out decision."""
        return np.concatenate(
            [
                order[test_start:test_end]
                for order, (_, test_start, test_end, _) in zip(self.row_orders, self.segment_ends, strict=True)
            ]
        )

    def cross_validate(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the held-out decisions, each fold's inner score, and a (fold, feature) mask of the ranked features.

        `values` replaces `design.features`, and has the same shape.
        """
        design = self.design
        fold_count = len(self.row_orders)
        decisions = np.empty(self.test_sizes.sum())
        inner_cv_scores = np.empty(fold_count)
        is_selected = np.zeros((fold_count, values.shape[1]), bool)
        run_in_chunks(
            ridge.run_ridge_folds,
            fold_count,
            as_kernel_array(values),
            as_kernel_array(design.covariates),
            design.group_codes,
            design.site_codes,
            design.site_count,
            design.non_pca_mask,
            _get_pca_block_bounds(design),
            self.signs,
            as_kernel_array(design.score_weights),
            self.row_orders,
            self.inner_fold_bounds,
            self.segment_ends,
            decisions,
            inner_cv_scores,
            is_selected,
        )
        return decisions, inner_cv_scores, is_selected


@dataclass(frozen=True)
class RidgeLearner:
    """The default learner: an ensemble of a ranked and a dense least-squares SVM."""

    inner_folds: int = 5

    def get_repeat_count(self, min_group_size: int) -> int:
        return min(-(-_TARGET_PREDICTION_COUNT // min_group_size), _MAX_REPEAT_COUNT)

    @staticmethod
    def compute_ensemble_weights(inner_cv_scores: np.ndarray) -> np.ndarray:
        """Weight the feature sets, along axis 0, by their squared score. NaN marks an absent set."""
        weights = np.nan_to_num(np.maximum(inner_cv_scores, 0) ** 2 + _MIN_ENSEMBLE_WEIGHT)
        return weights / weights.sum(0)

    def count_available_features(self, train: DesignMatrix) -> int:
        return train.table.shape[1]

    def fit_model(self, design: DesignMatrix, is_positive: np.ndarray, rng: np.random.Generator) -> BinaryClassifier:
        preprocessor = _fit_preprocessor(design)
        order, fold_bounds = _sort_by_inner_fold(is_positive, self.inner_folds, rng)
        sorted_design = design.select_rows(order)
        signs = np.where(is_positive[order], 1.0, -1.0)
        values = as_kernel_array(preprocessor.transform(sorted_design))
        weights = as_kernel_array(sorted_design.score_weights)
        coefficients, score, ranked_indices = ridge.fit_ridge_ensemble(
            values, signs, weights, fold_bounds, design.non_pca_mask
        )
        decision_function = DecisionFunction(coefficients[None, :-1], np.ones(1), float(coefficients[-1]), 0.0)
        return BinaryClassifier(
            preprocessor, np.arange(values.shape[1]), ranked_indices, decision_function, np.nan, 1.0, np.array(score)
        )

    def cross_validate(
        self, design: DesignMatrix, is_positive: np.ndarray, splits: list[Fold], seed: int
    ) -> HeldOutPredictions:
        layout = NestedCvLayout.from_folds(design, is_positive, splits, self.inner_folds, seed)
        decisions, inner_cv_scores, is_selected = layout.cross_validate(layout.design.features)
        hyperparameters = {"n_features": is_selected.sum(1), "c": np.nan, "width": 0.0, "merit": inner_cv_scores}
        return HeldOutPredictions.from_folds(
            design, is_positive, splits, decisions, is_selected.mean(0), hyperparameters
        )

    def predict_by_feature_count(
        self, design: DesignMatrix, is_positive: np.ndarray, splits: list[Fold], feature_counts: np.ndarray
    ) -> np.ndarray:
        """Return the ranked model's decisions as (feature count, held-out entry), from one factorisation per fold."""
        decisions = []
        for train, test in splits:
            preprocessor = _fit_preprocessor(design.select_rows(train))
            labels = is_positive[train]
            values = preprocessor.transform(design.select_rows(train)).astype(float)
            weights = 0.5 / np.where(labels, labels.sum(), (~labels).sum())
            centre = weights @ values
            values -= centre
            targets = (weights * np.where(labels, 1, -1)) @ values
            order = np.argsort(-(targets**2) / (weights @ values**2 + 1e-9), kind="stable")[: feature_counts[-1]]
            selected_values = values[:, order] * np.sqrt(weights)[:, None]
            penalty = ridge.compute_ranked_penalty(1 / (weights**2).sum()) * np.eye(len(order))
            lower = linalg.cholesky(selected_values.T @ selected_values + penalty, lower=True, check_finite=False)
            test_values = (preprocessor.transform(design.select_rows(test)) - centre)[:, order]
            forward_solutions = linalg.solve_triangular(
                lower, np.vstack([targets[order], test_values]).T, lower=True, check_finite=False
            )
            decisions.append(np.cumsum(forward_solutions[:, :1] * forward_solutions[:, 1:], axis=0)[feature_counts - 1])
        return np.hstack(decisions)
