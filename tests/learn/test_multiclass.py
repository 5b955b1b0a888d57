import numpy as np
import pytest

from bids_app.learn.multiclass import compute_class_probabilities, fit_calibration_slopes, list_class_pairs
from bids_app.stats.metrics import compute_calibration_error


@pytest.fixture(scope="module")
def gaussian_classes():
    """The classes, true posteriors and calibrated probabilities of three Gaussian groups of unequal size."""
    rng = np.random.default_rng(0)
    means = np.array([[0, 0], [1.5, 0], [0, 2]])
    classes = np.repeat([0, 1, 2], [3000, 1000, 500])
    log_densities = -0.5 * ((means[classes] + rng.standard_normal((4500, 2)) - means[:, None]) ** 2).sum(-1)
    # The decisions are half the true log odds, so calibration must find a slope of 2.
    decisions = np.array([log_densities[j] - log_densities[i] for i, j in list_class_pairs(3)]) / 2
    slopes = fit_calibration_slopes(decisions, classes, np.arange(4500), 3)
    posteriors = np.exp(log_densities) / np.exp(log_densities).sum(0)
    return classes, posteriors, compute_class_probabilities(decisions, slopes, 3)


def test_probabilities_recover_posteriors_at_equal_prevalence(gaussian_classes):
    _, expected, actual = gaussian_classes
    np.testing.assert_allclose(actual, expected, atol=0.05)


def test_calibration_error_detects_overconfidence(gaussian_classes):
    classes, _, calibrated = gaussian_classes
    overconfident = calibrated**3 / (calibrated**3).sum(0)
    assert compute_calibration_error(calibrated, classes) < 0.03 < compute_calibration_error(overconfident, classes)
