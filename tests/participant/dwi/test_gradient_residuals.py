"""Validation of gradient tables by the residual of the tensor model."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bids_app.core.errors import DataError
from bids_app.participant.dwi.gradient_residuals import require_consistent_shells, validate_gradient_table
from bids_app.participant.dwi.gradients import GradientTable
from bids_app.simulate.artefacts import add_rician_noise
from bids_app.simulate.scanner import DwiProtocol
from tests.support.diffusion import (
    draw_shells,
    generate_random_tensors,
    simulate_tensor_signal,
)

given_any_protocol = given(
    st.integers(0, 2**32 - 1), st.integers(12, 64), st.sampled_from([700, 1000, 2500]), st.integers(10, 50)
)


def simulate_noisy_shell(seed, direction_count, bval, noise_std):
    """Return the signal of 2000 voxels and its gradients. `noise_std` applies at b = 700, and falls with `bval`."""
    rng = np.random.default_rng(seed)
    gradients = DwiProtocol(direction_count=direction_count, bval=bval).draw_gradients(rng)
    signal = simulate_tensor_signal(0.8 * generate_random_tensors(rng, 2000), gradients)
    return add_rician_noise(signal, noise_std * 700 / bval, rng), gradients


@given_any_protocol
def test_correct_table_passes_at_any_bval_and_noise(seed, direction_count, bval, noise_std):
    signal, gradients = simulate_noisy_shell(seed, direction_count, bval, noise_std)
    unexplained_fraction, is_excluded = validate_gradient_table("a", signal, gradients)
    assert unexplained_fraction < 0.04
    assert not is_excluded.any()


@given_any_protocol
def test_shifted_table_is_rejected_with_remedy(seed, direction_count, bval, noise_std):
    signal, gradients = simulate_noisy_shell(seed, direction_count, bval, noise_std)
    shifted = gradients[np.r_[0, np.roll(np.arange(1, direction_count + 1), 1)]]
    with pytest.raises(DataError, match="does fit with each direction moved 1 earlier"):
        validate_gradient_table("a", signal, shifted)


def test_two_shells_labelled_as_one_are_rejected():
    signal, gradients = simulate_noisy_shell(0, 20, 1000, 10)
    signal[11:] = signal[11:] ** 2 / 500
    with pytest.raises(DataError, match="a tensor does not fit"):
        validate_gradient_table("a", signal, gradients)


def test_single_inconsistent_volume_is_excluded():
    signal, gradients = simulate_noisy_shell(0, 20, 1000, 10)
    signal[7] = signal[0]
    _, is_excluded = validate_gradient_table("a", signal, gradients)
    assert np.flatnonzero(is_excluded).tolist() == [7]


def test_trace_image_among_many_directions_is_excluded():
    signal, gradients = simulate_noisy_shell(0, 60, 1000, 10)
    signal[60] = np.exp(np.log(signal[1:60]).mean(0))
    _, is_excluded = validate_gradient_table("a", signal, gradients)
    assert np.flatnonzero(is_excluded).tolist() == [60]


def test_require_consistent_shells_rejects_swapped_bvals(rng):
    gradients = draw_shells(rng, 1000, 2000, direction_count=12)
    signal = simulate_tensor_signal(generate_random_tensors(rng, 200), gradients)
    require_consistent_shells(signal, gradients)
    with pytest.raises(DataError, match="which no tissue gives"):
        require_consistent_shells(signal, GradientTable(np.roll(gradients.bvals, 13), gradients.vectors))
