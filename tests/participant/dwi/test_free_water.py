"""The free-water fits, against simulated fractions and DIPY."""

import numpy as np
import pytest
from dipy.core.gradients import gradient_table
from dipy.reconst.fwdti import FreeWaterTensorModel
from hypothesis import given
from hypothesis import strategies as st

from bids_app.participant.dwi import free_water
from bids_app.participant.dwi.tensor import fit_tensors
from bids_app.simulate.artefacts import add_rician_noise
from tests.support.diffusion import draw_shells, generate_random_tensors, simulate_tensor_signal


def simulate_water_signal(gradients):
    return simulate_tensor_signal(free_water.FREE_WATER_DIFFUSIVITY * np.eye(3)[None], gradients)


def simulate_two_compartments(rng, gradients, voxel_count, tissue_md=None):
    """Return a (volume, voxel) signal, its free-water fractions, and the FA of its tissue."""
    tensors = 0.7 * generate_random_tensors(rng, voxel_count)
    fraction = rng.uniform(0, 0.6, voxel_count)
    if tissue_md:
        tensors *= 3 * tissue_md / np.trace(tensors, axis1=1, axis2=2)[:, None, None]
    eigenvalues = np.linalg.eigvalsh(tensors)
    fa = np.sqrt(4.5 * eigenvalues.var(1) / (eigenvalues**2).sum(1))
    signal = (1 - fraction) * simulate_tensor_signal(tensors, gradients) + fraction * simulate_water_signal(gradients)
    return signal.astype(np.float32), fraction, fa


def run_fit(fit_function, signal, gradients):
    tensor_volumes = gradients.select_tensor_volumes()
    return fit_function(signal, gradients, fit_tensors(signal[tensor_volumes], gradients[tensor_volumes]))


@given(st.integers(0, 2**32 - 1))
def test_two_shell_fit_recovers_fraction_with_missing_samples(seed):
    rng = np.random.default_rng(seed)
    gradients = draw_shells(rng, 700, 1800)
    signal, expected_fraction, expected_fa = simulate_two_compartments(rng, gradients, 20)
    signal[1:][rng.random(signal[1:].shape) < 0.1] = np.nan
    actual = run_fit(free_water.fit_free_water_two_shells, signal, gradients)
    np.testing.assert_allclose([actual.fraction, actual.tissue_fa], [expected_fraction, expected_fa], atol=0.005)


def test_two_shell_fit_matches_dipy_on_noisy_signal(rng):
    gradients = draw_shells(rng, 1000, 2000)
    signal = add_rician_noise(simulate_two_compartments(rng, gradients, 100)[0], 12, rng)
    model = FreeWaterTensorModel(gradient_table(gradients.bvals, bvecs=gradients.vectors))
    expected = model.fit(signal.T.astype(float))
    actual = run_fit(free_water.fit_free_water_two_shells, signal, gradients)
    assert np.percentile(np.abs([actual.fraction - expected.f, actual.tissue_fa - expected.fa]), 90) < 0.002


@pytest.mark.parametrize("bval", [700, 1000, 2000])
def test_one_shell_fit_recovers_fraction_at_assumed_tissue_md(rng, bval):
    gradients = draw_shells(rng, bval)
    tissue_md = free_water.compute_tissue_md(bval)
    signal, expected_fraction, expected_fa = simulate_two_compartments(rng, gradients, 50, tissue_md)
    actual = run_fit(free_water.fit_free_water_one_shell, signal, gradients)
    np.testing.assert_allclose([actual.fraction, actual.tissue_fa], [expected_fraction, expected_fa], atol=0.01)


@pytest.mark.parametrize("fit_function", [free_water.fit_free_water_one_shell, free_water.fit_free_water_two_shells])
def test_pure_water_has_no_tissue_compartment(rng, fit_function):
    gradients = draw_shells(rng, 1000, 2000)
    actual = run_fit(fit_function, simulate_water_signal(gradients), gradients)
    assert actual.fraction[0] > 0.99
    assert actual.tissue_fa[0] == 0
