"""The hyperparameter grid of the papers' SVM, and its evaluation in the inner folds."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import ndimage

from bids_app.learn.preprocessing import FeaturePreprocessor
from bids_app.learn.ranking import rank_features
from bids_app.learn.svm import SVM_TOLERANCE, evaluate_svm_grid
from bids_app.stats.adjustment import DesignMatrix
from bids_app.stats.folds import Fold

LARGE_COHORT_SIZE = 200  # participants; above it, the costliest steps use cheaper approximations
_LOOSE_TOLERANCE = 0.1  # for a large cohort's grid search: a sixth of the time, with 99% of predictions equal
# The grids of the skeleton paper.
VOXEL_FEATURE_COUNTS = (100, 250, 500, 750, 1000, 2000, 3000, 4000, 5000)
_RBF_KERNEL_WIDTHS = tuple(2.0 ** np.arange(-8, 3))
_RBF_C_VALUES = tuple(2.0 ** np.arange(-4, 5))
_SMOOTHING_SD = 0.8  # of the Gaussian filter on the scores, in grid steps


def compute_log_spaced_counts(design: DesignMatrix, count: int, max_feature_count: int) -> tuple[int, ...]:
    """Return up to `count` log-spaced feature counts, from 1 to the number available or `max_feature_count`."""
    redundant_column_count = sum(max(block.stop - block.start - len(design), 0) for block in design.pca_blocks)
    largest_count = min(design.table.shape[1] - redundant_column_count, max_feature_count)
    return tuple(sorted({round(largest_count ** (i / (count - 1))) for i in range(count)}))


@dataclass(frozen=True)
class HyperparameterGrid:
    """The candidates among which the inner cross-validation selects."""

    ranking: str = "fisher"
    inner_folds: int = 5
    feature_counts: tuple[int, ...] = ()  # if empty, `resolve_for_design` chooses them
    kernel_widths: tuple[float, ...] = (0.0,)  # 0 is the linear kernel
    c_values: tuple[float, ...] = (0.01, 0.1, 1.0)
    tolerance: float = SVM_TOLERANCE

    @classmethod
    def from_names(cls, ranking: str, kernel: str, inner_folds: int = 5) -> HyperparameterGrid:
        if kernel == "rbf":
            return cls(ranking, inner_folds, kernel_widths=_RBF_KERNEL_WIDTHS, c_values=_RBF_C_VALUES)
        return cls(ranking, inner_folds)

    def with_default_hyperparameters(self, linear_c: float = 1.0) -> HyperparameterGrid:
        """Return a grid with LIBSVM's default C and width, so that only the feature count is tuned."""
        if self.kernel_widths[0]:
            return replace(self, kernel_widths=(1.0,), c_values=(1.0,))
        return replace(self, c_values=(linear_c,))

    def resolve_for_design(self, design: DesignMatrix) -> HyperparameterGrid:
        """Return a grid with the feature counts and the solver tolerance that suit the size of `design`."""
        feature_counts = self.feature_counts or (
            VOXEL_FEATURE_COUNTS if design.is_high_dimensional else compute_log_spaced_counts(design, 8, 500)
        )
        return replace(
            self,
            feature_counts=feature_counts,
            tolerance=_LOOSE_TOLERANCE if len(design) > LARGE_COHORT_SIZE else self.tolerance,
        )


def compute_fold_decisions(
    design: DesignMatrix,
    labellings: np.ndarray,
    fold: Fold,
    grid: HyperparameterGrid,
    preprocessor: FeaturePreprocessor | None = None,
) -> np.ndarray:
    """Return the decisions for the test rows of `fold`, as (labelling, feature count, width, C, test row).

    All `labellings` share one `preprocessor`, which by default is fitted to the training rows of `fold`.
    """
    train = fold[0]
    preprocessor = preprocessor or FeaturePreprocessor.fit(design.select_rows(train))
    values = preprocessor.transform(design.select_rows(np.concatenate(fold)))
    feature_orders = rank_features(values[: len(train)], labellings[:, train], grid.ranking, grid.feature_counts[-1])
    grid_axes = (
        np.array(grid.feature_counts, np.int64),
        np.array(grid.kernel_widths, float),
        np.array(grid.c_values, float),
    )
    return evaluate_svm_grid(values, labellings[:, train], feature_orders, grid_axes, grid.tolerance)


def compute_inner_cv_scores(
    design: DesignMatrix, labellings: np.ndarray, splits: list[Fold], grid: HyperparameterGrid
) -> tuple[np.ndarray, np.ndarray]:
    """Return each candidate's score in [-1, 1], and the SD of its held-out decisions.

    Both have shape (labelling, feature count, width, C). Accuracy is too coarse and noisy to select by in a small
    sample, so the score is a sigmoid of the margins, smoothed over neighbouring candidates.
    """
    decisions = np.concatenate([compute_fold_decisions(design, labellings, fold, grid) for fold in splits], axis=-1)
    rows = np.concatenate([test for _, test in splits])
    is_positive = labellings[:, None, None, None, rows]
    weights = design.score_weights[rows]
    decision_stds = decisions.std(-1) + 1e-12
    positive_fraction = np.average(is_positive, -1, weights, keepdims=True)
    soft_correctness = np.tanh(2 * np.where(is_positive, decisions, -decisions) / decision_stds[..., None])
    scores = (
        np.average(soft_correctness / np.where(is_positive, positive_fraction, 1 - positive_fraction), -1, weights) / 2
    )
    filter_sds = [0, *(_SMOOTHING_SD * (length > 1) for length in scores.shape[1:])]
    return ndimage.gaussian_filter(scores, filter_sds, mode="nearest"), decision_stds
