import numpy as np
import pytest

from bids_app.staging.noise import (
    draw_missing_residuals,
    estimate_pooled_covariance,
    estimate_shrunk_covariance,
    impute_missing_scores,
)

COVARIANCE = 0.5 + 0.5 * np.eye(8)


@pytest.fixture
def complete_scores(rng):
    return rng.multivariate_normal(np.zeros(8), COVARIANCE, 1000)


@pytest.fixture
def incomplete_scores(complete_scores, rng):
    return np.where(rng.random(complete_scores.shape) < 0.2, np.nan, complete_scores)


def test_covariance_is_recovered_with_missing_values(incomplete_scores):
    np.testing.assert_allclose(estimate_shrunk_covariance(incomplete_scores), COVARIANCE, atol=0.1)


def test_drawn_residuals_have_the_covariance_of_complete_ones(incomplete_scores, complete_scores, rng):
    actual = draw_missing_residuals(incomplete_scores, rng)
    np.testing.assert_allclose(np.where(np.isnan(incomplete_scores), np.nan, actual), incomplete_scores)
    assert np.var(actual) == pytest.approx(np.var(complete_scores), abs=0.03)


def test_pooling_refines_correlations_that_controls_show(rng):
    expected = 0.4 * np.eye(12) + 0.6 * np.kron(np.eye(3), np.ones((4, 4)))
    controls, patients = np.split(rng.multivariate_normal(np.zeros(12), expected, 440), [40])
    pooled_error = np.linalg.norm(estimate_pooled_covariance(controls, patients) - expected)
    assert pooled_error < 0.6 * np.linalg.norm(estimate_shrunk_covariance(controls) - expected)


def test_pooling_does_not_absorb_correlations_of_patients_alone(rng):
    contrasts = []
    for _ in range(20):
        patients = rng.standard_normal((60, 12)) + rng.choice([-1, 1], (60, 1)) * np.repeat([-1, 1], 6)
        covariance = estimate_pooled_covariance(rng.standard_normal((60, 12)), patients)
        contrasts.append(covariance[0, 1:6].mean() - covariance[0, 6:].mean())
    assert np.mean(contrasts) < 0.4  # 1 without shrinkage


def test_imputation_error_is_below_marginal_variance(complete_scores, incomplete_scores):
    errors = impute_missing_scores(incomplete_scores) - complete_scores
    assert np.mean(errors[np.isnan(incomplete_scores)] ** 2) < 0.7
