import numpy as np
import pytest
from scipy import stats

from bids_app.subtypes.skewed_noise import SkewedNoise, apply_yeo_johnson


@pytest.fixture
def skewed_values(rng):
    return np.expm1(0.5 * rng.standard_normal((500, 3))) * [2, 2, -2]


def test_yeo_johnson_matches_scipy(skewed_values):
    actual, _ = apply_yeo_johnson(skewed_values[:, 0], np.array(0.3))
    np.testing.assert_allclose(actual, stats.yeojohnson(skewed_values[:, 0], 0.3))


def test_fitted_powers_remove_skewness(skewed_values):
    transformed, _ = apply_yeo_johnson(skewed_values, SkewedNoise.fit(skewed_values).powers)
    assert np.abs(stats.skew(transformed)).max() < 0.3
