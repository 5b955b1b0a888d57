"""The SVM solvers, through the grid search and the fitted model, against LIBSVM."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from bids_app.learn.model import BinaryClassifier
from bids_app.learn.search import HyperparameterGrid, compute_fold_decisions
from bids_app.stats.folds import make_stratified_folds
from simulators.reference_svm import compute_reference_decisions
from tests.support.designs import SEEDS, simulate_design


@given(SEEDS, st.booleans(), st.sampled_from([0.1, 1.0]))
def test_linear_sweep_and_model_match_scikit_learn(seed, pca, c):
    rng = np.random.default_rng(seed)
    design, is_positive = simulate_design(rng, (12, 21), 60, effect=1, pca=pca)
    fold = make_stratified_folds(is_positive, 5, rng)[0]
    grid = HyperparameterGrid(feature_counts=(3, 8, 20), c_values=(c,))
    expected = compute_reference_decisions(design, is_positive, fold, grid.feature_counts, c)
    actual = compute_fold_decisions(design, is_positive[None], fold, grid)[0, :, 0, 0]
    np.testing.assert_allclose(actual, expected, atol=0.03)
    np.testing.assert_allclose(compute_model_decisions(design, is_positive, fold, 8, c, rng), expected[1], atol=0.03)


@given(SEEDS, st.sampled_from([0.0, 0.7]), st.sampled_from([0.01, 0.1, 1.0]))
def test_newton_solver_matches_libsvm(seed, effect, c):
    rng = np.random.default_rng(seed)
    design, is_positive = simulate_design(rng, (70, 90), 30, effect)
    fold = make_stratified_folds(is_positive, 5, rng)[0]
    grid = HyperparameterGrid(feature_counts=(1, 4, 30), c_values=(c,))
    expected = compute_reference_decisions(design, is_positive, fold, grid.feature_counts, c)
    actual = compute_fold_decisions(design, is_positive[None], fold, grid)[0, :, 0, 0]
    # If all samples lie inside the margin, as with few features and a small C, the intercept is not unique.
    np.testing.assert_allclose(np.diff(actual), np.diff(expected), atol=0.03)
    np.testing.assert_allclose(actual[2], expected[2], atol=0.03)
    np.testing.assert_allclose(compute_model_decisions(design, is_positive, fold, 30, c, rng), expected[2], atol=0.03)


@given(SEEDS)
def test_rbf_sweep_matches_libsvm(seed):
    rng = np.random.default_rng(seed)
    design, is_positive = simulate_design(rng, (14, 20), 40, effect=1)
    fold = make_stratified_folds(is_positive, 5, rng)[0]
    grid = HyperparameterGrid(feature_counts=(5, 30), kernel_widths=(0.25, 0.5, 2), c_values=(0.5, 4))
    actual = compute_fold_decisions(design, is_positive[None], fold, grid)[0]
    for width_index, width in enumerate(grid.kernel_widths):
        for c_index, c in enumerate(grid.c_values):
            expected = compute_reference_decisions(design, is_positive, fold, grid.feature_counts, c, width)
            np.testing.assert_allclose(actual[:, width_index, c_index], expected, atol=0.01)


def compute_model_decisions(design, is_positive, fold, feature_count, c, rng):
    """Return the unscaled test decisions of a `BinaryClassifier` with fixed hyperparameters."""
    train, test = fold
    grid = HyperparameterGrid(feature_counts=(feature_count,), c_values=(c,))
    model = BinaryClassifier.fit(design.select_rows(train), is_positive[train], rng, grid)
    return model.compute_decisions(design.select_rows(test)) * model.decision_std
