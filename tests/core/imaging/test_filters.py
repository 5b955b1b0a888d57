import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from bids_app.core.imaging.filters import (
    compute_spline_coefficients,
    convolve_separable,
)
from tests.support.volumes import SEEDS


@given(SEEDS)
def test_convolve_separable_matches_scipy(seed):
    rng = np.random.default_rng(seed)
    data = rng.random((2, *rng.integers(2, 12, 3)), np.float32)
    weights = [np.concatenate([half, [1], half[::-1]]) for half in (rng.random(rng.integers(0, 4)) for _ in range(3))]
    expected = data
    for axis, axis_weights in enumerate(weights, 1):
        expected = ndimage.correlate1d(expected, axis_weights, axis, mode="nearest")
    np.testing.assert_allclose(convolve_separable(data, weights), expected, rtol=1e-4)


@given(st.lists(st.integers(2, 20), min_size=3, max_size=3))
def test_spline_coefficients_match_scipy(shape):
    data = np.random.default_rng(0).random(shape, np.float32)
    actual = compute_spline_coefficients(data[None])[0]
    np.testing.assert_allclose(actual, ndimage.spline_filter(data, mode="mirror"), atol=2e-5)
