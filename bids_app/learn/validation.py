"""The outer folds of nested cross-validation, and the held-out predictions of the papers' SVM."""

from dataclasses import replace

import numpy as np
import pandas as pd

from bids_app.learn.model import DEFAULT_SEARCH, BinaryClassifier
from bids_app.learn.predictions import HeldOutPredictions
from bids_app.learn.search import LARGE_COHORT_SIZE, HyperparameterGrid, compute_fold_decisions
from bids_app.stats import folds
from bids_app.stats.adjustment import DesignMatrix

OUTER_FOLD_COUNT = 10
OUTER_REPEAT_COUNT = 5
_MAX_CONSECUTIVE_FEATURE_COUNT = 300


def get_multiclass_repeat_count(participant_count: int, is_high_dimensional: bool) -> int:
    """Return the maximum repeat count for a multiclass model, which costs one fit per class pair."""
    if is_high_dimensional:
        return 1
    return 2 if participant_count > LARGE_COHORT_SIZE else OUTER_REPEAT_COUNT


def make_outer_folds(
    labels: np.ndarray, rng: np.random.Generator, repeats: int = OUTER_REPEAT_COUNT
) -> list[folds.Fold]:
    return [fold for _ in range(repeats) for fold in folds.make_stratified_folds(labels, OUTER_FOLD_COUNT, rng)]


def cross_validate_svm(
    design: DesignMatrix,
    is_positive: np.ndarray,
    splits: list[folds.Fold],
    seed: int,
    grid: HyperparameterGrid = DEFAULT_SEARCH,
) -> HeldOutPredictions:
    """Tune and fit the SVM on the training rows of each of `splits`, and predict its test rows."""
    decisions = []
    hyperparameters = []
    decisions_by_feature_count = []
    selection_frequency = np.zeros(design.table.shape[1])
    for index, (train, test) in enumerate(splits):
        model = BinaryClassifier.fit(
            design.select_rows(train), is_positive[train], np.random.default_rng([seed, index]), grid
        )
        decisions.append(model.compute_decisions(design.select_rows(test)))
        selection_frequency[model.get_selected_input_columns()] += 1 / len(splits)
        hyperparameters.append(
            {
                "n_features": len(model.selected_indices),
                "c": model.c,
                "width": model.decision_function.kernel_width,
                "merit": model.inner_cv_scores.max(),
            }
        )
        if design.is_high_dimensional:
            (grid_decisions,) = compute_fold_decisions(
                design, is_positive[None], (train, test), grid.resolve_for_design(design), model.preprocessor
            )
            best_indices = model.inner_cv_scores.reshape(len(grid_decisions), -1).argmax(1)
            decisions_by_feature_count.append(
                grid_decisions.reshape(len(grid_decisions), -1, len(test))[np.arange(len(grid_decisions)), best_indices]
            )
    predictions = HeldOutPredictions.from_folds(
        design, is_positive, splits, np.concatenate(decisions), selection_frequency, pd.DataFrame(hyperparameters)
    )
    if not decisions_by_feature_count:
        return predictions
    feature_counts = grid.resolve_for_design(design).feature_counts
    return replace(
        predictions, decisions_by_feature_count=pd.DataFrame(np.hstack(decisions_by_feature_count), feature_counts)
    )


def compute_curve_feature_counts(design: DesignMatrix, max_feature_count: int) -> np.ndarray:
    """Return the feature counts of the first paper's sweep: consecutive, then log-spaced up to `max_feature_count`."""
    last_consecutive = min(
        max_feature_count, _MAX_CONSECUTIVE_FEATURE_COUNT if len(design) <= LARGE_COHORT_SIZE else 10
    )
    return np.union1d(
        np.arange(1, last_consecutive + 1),
        np.geomspace(last_consecutive, max_feature_count, 20).round().astype(np.int64),
    )
