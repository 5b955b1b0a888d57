from dataclasses import replace

import numpy as np
import pytest
from sklearn.linear_model import Ridge

from bids_app.learn.ridge import compute_ranked_penalty
from bids_app.learn.ridge_learner import RidgeLearner
from bids_app.learn.validation import make_outer_folds
from bids_app.stats.adjustment import DesignMatrix
from tests.support.designs import simulate_confounded_design


def test_perfect_feature_is_detected_among_300_noise_features(rng):
    values = rng.standard_normal((20, 300))
    is_patient = np.tile([False, True], 10)
    values[is_patient, 7] += 12
    splits = make_outer_folds(is_patient, rng)
    predictions = RidgeLearner().cross_validate(DesignMatrix(values, values[:, :0]), is_patient, splits, 0)
    assert predictions.balanced_accuracy > 0.95


@pytest.fixture
def single_fold(rng):
    """A design with ten adjustment-only samples of a third group, its labels, and one outer fold."""
    design, is_patient = simulate_confounded_design(rng, 1, missing_fraction=0.1)
    third_group = replace(design.select_rows(np.arange(10)), groups=np.full(10, 2))
    design = replace(design.select_rows(np.arange(10, 70)), adjustment_only_samples=third_group)
    return design, is_patient[10:], make_outer_folds(is_patient[10:], rng, 1)[0]


def test_cross_validation_kernel_matches_fitted_model(single_fold):
    design, is_patient, (train, test) = single_fold
    actual = RidgeLearner().cross_validate(design, is_patient, [(train, test)], 5).decisions
    model = RidgeLearner().fit_model(design.select_rows(train), is_patient[train], np.random.default_rng([5, 0]))
    np.testing.assert_allclose(actual, model.compute_decisions(design.select_rows(test)), atol=1e-8)


def test_decisions_ignore_test_labels_and_other_test_rows(single_fold):
    design, is_patient, (train, test) = single_fold
    expected = RidgeLearner().cross_validate(design, is_patient, [(train, test)], 5).decisions
    is_patient[test] = ~is_patient[test]
    design.groups[test] = 1 - design.groups[test]
    design.table[design.row_indices[test[0]]] += 100
    actual = RidgeLearner().cross_validate(design, is_patient, [(train, test)], 5).decisions
    np.testing.assert_array_equal(actual[1:], expected[1:])


def test_predict_by_feature_count_matches_ridge_on_top_features(rng):
    values = rng.standard_normal((40, 9))
    is_patient = np.tile([False, True], 20)
    values[is_patient, :2] += [3, 2]
    train = np.arange(36)
    test = np.arange(36, 40)
    feature_counts = np.array([1, 2, 9])
    design = DesignMatrix(values, values[:, :0])
    decisions = RidgeLearner().predict_by_feature_count(design, is_patient, [(train, test)], feature_counts)
    scaled = (values - values[train].mean(0)) / values[train].std(0)
    for actual, count in zip(decisions, feature_counts, strict=True):
        oracle = Ridge(alpha=36 * compute_ranked_penalty(36.0)).fit(scaled[train, :count], 2 * is_patient[train] - 1)
        np.testing.assert_allclose(actual, oracle.predict(scaled[test, :count]), atol=1e-8)
