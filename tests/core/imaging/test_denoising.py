from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from bids_app.core.imaging.denoising import denoise_volume, estimate_noise_std
from bids_app.core.imaging.volume import Volume
from bids_app.core.runtime.threads import limit_threads


def denoise_directly(data, noise_std):
    padded = np.pad(data.astype(float), 3, "reflect")
    weighted_sum = padded.copy()
    weight_sum = np.ones_like(padded)
    for offset in product(range(-2, 3), repeat=3):
        if 0 < np.dot(offset, offset) < 6:
            neighbours = np.roll(padded, offset, (0, 1, 2))
            distance = ndimage.uniform_filter((padded - neighbours) ** 2, 3) / (2 * noise_std**2)
            weight = np.clip((2.4 - distance) / 1.6, 0, 1) ** 2
            weighted_sum += weight * neighbours
            weight_sum += weight
    return (weighted_sum / weight_sum)[3:-3, 3:-3, 3:-3]


def make_noisy_ball(rng, noise_std):
    radius = np.linalg.norm(np.indices((48, 48, 48)) - 23.5, axis=0)
    clean = (20 + 80 * np.clip(15.5 - radius, 0, 1)).astype(np.float32)
    return clean, Volume(clean + noise_std * rng.standard_normal(clean.shape, np.float32), np.eye(4))


@given(st.tuples(*[st.integers(4, 18)] * 3), st.floats(0.5, 2), st.integers(1, 2))
def test_denoise_volume_matches_direct_computation(shape, noise_std, thread_count):
    data = np.random.default_rng(0).normal(10, 1, shape).astype(np.float32)
    with limit_threads(thread_count):
        actual = denoise_volume(Volume(data, np.eye(4)), noise_std).data
    np.testing.assert_allclose(actual, denoise_directly(data, noise_std), atol=1e-4)


def test_denoise_volume_reduces_error_and_preserves_edge(rng):
    clean, noisy = make_noisy_ball(rng, 10)
    actual = denoise_volume(noisy, 10).data
    assert np.std(actual - clean) < 3
    assert np.cbrt((actual > 60).sum() * 3 / (4 * np.pi)) == pytest.approx(15, abs=0.1)


def test_denoise_volume_preserves_zero_background(rng):
    clean, noisy = make_noisy_ball(rng, 10)
    assert not denoise_volume(noisy.with_data(noisy.data * (clean > 20)), 30).data[clean == 20].any()


@pytest.mark.parametrize("smoothing_voxels", [0, 0.5])
def test_estimate_noise_std_ignores_edges_and_correlation(rng, smoothing_voxels):
    clean, noisy = make_noisy_ball(rng, 5)
    noise = ndimage.gaussian_filter(noisy.data - clean, smoothing_voxels)
    image = noisy.with_data(clean + noise)
    actual = estimate_noise_std(image, image.with_data(clean > 20).find_nonzero_points())
    assert actual == pytest.approx(noise.std(), rel=0.1)


def test_noiseless_image_is_unchanged():
    image = Volume(np.ones((9, 9, 9), np.float32), np.eye(4))
    assert denoise_volume(image, estimate_noise_std(image, image.find_nonzero_points())) is image
