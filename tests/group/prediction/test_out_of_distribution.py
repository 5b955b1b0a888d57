"""The false-positive rate and the sensitivity of `FeatureDistribution`."""

import numpy as np
import pytest

from bids_app.group.prediction.out_of_distribution import FeatureDistribution

pytestmark = pytest.mark.parametrize("feature_count", [3, 200])


@pytest.fixture
def distributions(rng, feature_count):
    """Distributions that are fitted on 20 independent samples of 30 standard normal rows."""
    return [
        FeatureDistribution.from_columns(rng.standard_normal((30, feature_count)), np.arange(30)) for _ in range(20)
    ]


def test_threshold_flags_few_rows_from_training_distribution(rng, distributions, feature_count):
    is_flagged = [
        distribution.compute_distance_ratio(rng.standard_normal(feature_count)) > 1
        for distribution in distributions
        for _ in range(20)
    ]
    assert np.mean(is_flagged) < 0.05


def test_threshold_flags_distant_row(distributions, feature_count):
    assert all(distribution.compute_distance_ratio(np.full(feature_count, 5.0)) > 1 for distribution in distributions)
