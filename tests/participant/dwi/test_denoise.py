"""MP-PCA denoising, on a phantom of smoothly varying tensors."""

import numpy as np
import pytest
import scipy.signal

from bids_app.core.imaging.filters import smooth_volume
from bids_app.core.imaging.volume import Volume
from bids_app.core.runtime.threads import limit_threads
from bids_app.participant.dwi.denoise import denoise_if_valid, denoise_mppca
from tests.support.diffusion import draw_shells, generate_random_tensors, simulate_tensor_signal

NOISE_STD = 15


def make_full_mask(image):
    return image.with_data(np.ones(image.grid.shape, bool))


@pytest.fixture(scope="module")
def phantom():
    """The noise-free signal, and the same signal with Gaussian noise."""
    rng = np.random.default_rng(0)
    shape = (24, 24, 16)
    random_tensors = generate_random_tensors(rng, np.prod(shape))
    elements = Volume(random_tensors.reshape(*shape, 9).transpose(3, 0, 1, 2), np.diag([2, 2, 2, 1]))
    tensors = smooth_volume(elements, 1.5).data.reshape(9, -1).T.reshape(-1, 3, 3)
    tensors = 3 * tensors - 2e-3 * np.eye(3)
    gradients = draw_shells(rng, 1000, direction_count=30)
    noise_free = elements.with_data(simulate_tensor_signal(tensors, gradients).reshape(-1, *shape))
    noise = NOISE_STD * rng.standard_normal(noise_free.data.shape, np.float32)
    return noise_free, noise_free.with_data(noise_free.data + noise)


@pytest.fixture(scope="module")
def denoised(phantom):
    _, noisy = phantom
    image, skip_reason = denoise_if_valid(noisy, make_full_mask(noisy))
    assert skip_reason is None
    return image


def test_denoising_reduces_error(phantom, denoised):
    noise_free, _ = phantom
    assert np.mean((denoised.data - noise_free.data) ** 2) < 0.3 * NOISE_STD**2


def test_removed_noise_is_uncorrelated_with_anatomy(phantom, denoised):
    noise_free, noisy = phantom
    anatomy = noise_free.data - noise_free.data.mean((1, 2, 3), keepdims=True)
    assert abs(np.corrcoef((noisy.data - denoised.data).ravel(), anatomy.ravel())[0, 1]) < 0.03


def test_result_is_independent_of_thread_count(phantom, denoised):
    _, noisy = phantom
    with limit_threads(2):
        np.testing.assert_array_equal(denoise_mppca(noisy, make_full_mask(noisy)).image.data, denoised.data)


def test_duplicated_volume_does_not_prevent_denoising(phantom):
    noise_free, noisy = phantom
    actual, _ = denoise_if_valid(noisy.with_data(noisy.data[[0, *range(31)]]), make_full_mask(noisy))
    assert np.mean((actual.data[1:] - noise_free.data) ** 2) < 0.35 * NOISE_STD**2


def test_outlier_slice_does_not_affect_other_volumes(phantom):
    _, noisy = phantom
    outlier_mask = np.zeros((31, 1, 1, 16), bool)
    outlier_mask[4, ..., 7] = True
    dark, bright = (
        denoise_mppca(
            noisy.with_data(noisy.data * np.where(outlier_mask, gain, 1)), make_full_mask(noisy), outlier_mask
        )
        for gain in (0.2, 2)
    )
    np.testing.assert_allclose(np.delete(dark.image.data, 4, 0), np.delete(bright.image.data, 4, 0), atol=0.01)


def get_skip_reason(image):
    """Return the reason that `image` is not denoised, and check that it is returned unchanged."""
    actual, skip_reason = denoise_if_valid(image, make_full_mask(image))
    assert actual is image
    return skip_reason


def test_denoising_is_skipped_with_too_few_volumes(phantom):
    _, noisy = phantom
    skip_reason = get_skip_reason(noisy.with_data(noisy.data[:7]))
    assert skip_reason.code == "denoising_too_few_volumes"
    assert skip_reason.parameters["volume_count"] == 7


def test_denoising_is_skipped_for_zero_filled_image(phantom):
    _, noisy = phantom
    zero_filled = scipy.signal.resample(scipy.signal.resample(noisy.data, 48, axis=1), 48, axis=2)
    assert get_skip_reason(Volume(zero_filled, np.diag([1, 1, 2, 1]))).code == "denoising_noise_correlated"


def test_denoising_is_skipped_for_denoised_image(denoised):
    assert get_skip_reason(denoised).code == "denoising_already_applied"
