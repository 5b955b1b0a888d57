"""The papers' learner: its nested cross-validation and its permutation test."""

import numpy as np
import pytest

from bids_app.learn.model import BinaryClassifier
from bids_app.learn.svm_learner import compute_svm_null_distribution
from bids_app.learn.validation import cross_validate_svm
from bids_app.stats.folds import make_leave_two_out_folds, make_stratified_folds
from bids_app.stats.metrics import compute_permutation_p_value
from tests.support.designs import simulate_design


def compute_nested_accuracy(design, is_positive, rng):
    splits = make_stratified_folds(is_positive, 10, rng)
    return cross_validate_svm(design, is_positive, splits, 0).compute_metrics().balanced_accuracy


@pytest.mark.parametrize(("pca", "group_sizes"), [(False, (19, 19)), (True, (19, 19)), (False, (12, 36))])
def test_noise_is_classified_at_chance(rng, pca, group_sizes):
    accuracies = [compute_nested_accuracy(*simulate_design(rng, group_sizes, 200, pca=pca), rng) for _ in range(40)]
    assert np.mean(accuracies) == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize("pca", [False, True])
def test_simulated_effect_is_detected_in_affected_features(rng, pca):
    design, is_positive = simulate_design(rng, (30, 30), effect=2, pca=pca)
    assert compute_nested_accuracy(design, is_positive, rng) > 0.8
    assert np.argmax(BinaryClassifier.fit(design, is_positive, rng).compute_input_weights()) < 3
    accuracies = compute_svm_null_distribution(design, is_positive, np.zeros(60), 99, rng)
    assert compute_permutation_p_value(accuracies) == 0.01


@pytest.mark.parametrize("pca", [False, True])
def test_held_out_row_does_not_affect_other_predictions(rng, pca):
    design, is_positive = simulate_design(rng, effect=1, pca=pca)
    splits = make_leave_two_out_folds(is_positive, rng, 1)
    before = cross_validate_svm(design, is_positive, splits, 0)
    _, test = splits[0]
    design.features[test[0]] *= 100
    design.covariates[test[0]] += 50
    after = cross_validate_svm(design, is_positive, splits, 0)
    assert before.decisions[0] != after.decisions[0]
    assert before.decisions[1] == after.decisions[1]
    np.testing.assert_array_equal(before.selection_frequency, after.selection_frequency)


def test_null_p_values_are_uniform_despite_site_effect(rng):
    p_values = []
    for _ in range(60):
        design, is_positive = simulate_design(rng, (15, 15), 10)
        sites = np.where(rng.random(30) < 0.8, is_positive, ~is_positive)
        design.features[sites] += 2
        accuracies = compute_svm_null_distribution(design, is_positive, sites, 39, rng)
        p_values.append(compute_permutation_p_value(accuracies))
    assert np.mean(np.array(p_values) <= 0.1) <= 0.2
    assert 0.4 < np.mean(p_values) < 0.7
