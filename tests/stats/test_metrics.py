import numpy as np
import pytest
from sklearn.metrics import roc_auc_score
from statsmodels.stats.multitest import multipletests
from statsmodels.stats.proportion import proportion_confint

from bids_app.stats import metrics


def test_auc_matches_scikit_learn(rng):
    decisions = rng.standard_normal(40).round(1)
    is_positive = rng.random(40) < 0.4
    assert metrics.compute_auc(decisions, is_positive) == pytest.approx(roc_auc_score(is_positive, decisions))


def test_holm_correction_matches_statsmodels_and_ignores_nan(rng):
    p_values = rng.random(9) ** 3
    actual = metrics.apply_holm_correction(np.append(p_values, np.nan))[:-1]
    np.testing.assert_allclose(actual, multipletests(p_values, method="holm")[1])


def test_wilson_interval_matches_statsmodels_at_effective_sample_size():
    actual = metrics.compute_wilson_interval(0.75, (30, 30), cross_validated=True)
    assert actual == pytest.approx(proportion_confint(30, 40, method="wilson"))


def test_auc_interval_covers_true_auc(rng):
    is_positive = np.repeat([False, True], (30, 15))
    # A shift of 1.19 SD gives a true AUC of 0.8.
    aucs = [metrics.compute_auc(rng.standard_normal(45) + 1.19 * is_positive, is_positive) for _ in range(300)]
    intervals = np.array([metrics.compute_auc_interval(auc, (30, 15), cross_validated=False) for auc in aucs])
    assert 0.92 < np.mean((intervals[:, 0] < 0.8) & (intervals[:, 1] > 0.8)) < 0.99


def test_auc_interval_has_nonzero_width_at_auc_of_one():
    assert 0.8 < metrics.compute_auc_interval(1.0, (30, 15), cross_validated=False)[0] < 0.95


def test_holm_correction_passes_bound_on_only_where_it_sets_the_maximum():
    p_values = np.array([0.01, 0.01, 0.016, 0.3])
    adjusted, is_bound = metrics.apply_holm_correction_to_bounds(p_values, p_values == 0.01)
    np.testing.assert_allclose(adjusted, [0.04, 0.04, 0.04, 0.3])
    assert is_bound.tolist() == [True, True, True, False]


def test_required_permutation_count_is_minimum_that_can_reach_significance():
    for test_count in range(1, 100):
        required_count = metrics.compute_required_permutation_count(test_count)
        for permutation_count in (required_count - 1, required_count):
            floors = np.full(test_count, 1 / (permutation_count + 1))
            adjusted, _ = metrics.apply_holm_correction_to_bounds(floors, floors > 0)
            assert (adjusted[0] < metrics.ALPHA) == (permutation_count == required_count)
