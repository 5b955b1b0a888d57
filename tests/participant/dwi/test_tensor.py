"""The tensor fit, against simulated tensors and DIPY."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bids_app.participant.dwi.tensor import build_tensor_model, fit_tensors
from bids_app.simulate.artefacts import add_rician_noise
from bids_app.simulate.scanner import DwiProtocol
from tests.support.diffusion import (
    generate_random_tensors,
    simulate_tensor_signal,
)


@given(st.integers(0, 2**32 - 1))
def test_fit_tensors_is_exact_with_missing_samples(seed):
    rng = np.random.default_rng(seed)
    gradients = DwiProtocol().draw_gradients(rng)
    tensors = generate_random_tensors(rng, 20)
    signal = simulate_tensor_signal(tensors, gradients)
    signal[1:][rng.random(signal[1:].shape) < 0.2] = np.nan
    np.testing.assert_allclose(fit_tensors(signal, gradients).elements, tensors[:, *np.triu_indices(3)], atol=2e-7)


def test_fit_tensors_matches_dipy_nlls(rng):
    gradients = DwiProtocol().draw_gradients(rng)
    signal = add_rician_noise(simulate_tensor_signal(generate_random_tensors(rng, 500), gradients), 30, rng)
    actual = fit_tensors(signal, gradients)
    expected = build_tensor_model(gradients, fit_method="NLLS").fit(signal.T.astype(float))
    assert np.percentile(np.abs(actual.get_metric("fa") - expected.fa), 99) < 1e-3
    assert np.median(actual.residual_std) == pytest.approx(30, rel=0.1)


def test_fit_tensors_bounds_diffusivity_when_weighted_signal_is_zero(rng):
    gradients = DwiProtocol(direction_count=12).draw_gradients(rng)
    signal = np.maximum(rng.normal(-5, 10, (13, 500)), 0).astype(np.float32)
    signal[0] = 1000
    assert fit_tensors(signal, gradients).get_metric("ad").max() <= 5e-3
