from functools import partial

import numpy as np
import pytest

from bids_app.core.atlases import pack
from bids_app.core.imaging.deformable import RegistrationLevel, fit_warp
from bids_app.core.imaging.sampling import resample_volume, sample_volume
from bids_app.core.imaging.warp import Warp
from bids_app.core.runtime.threads import limit_threads
from bids_app.simulate.deform import compute_source_points, draw_random_deformation

LEVELS = [RegistrationLevel(6, 20), RegistrationLevel(3, 30, 2, 0.6)]


@pytest.fixture(scope="module")
def deformation(brain):
    return draw_random_deformation(brain.grid, np.random.default_rng(0), rms_mm=3, smoothness_mm=18)


@pytest.fixture(scope="module")
def registration(brain, deformation):
    """A function that registers a T1w and an FA channel to their deformed copies."""
    moving = brain.with_data(np.stack([brain.data, resample_volume(pack.load_fa_template(), brain.grid).data]))
    source_points = compute_source_points(deformation, brain.grid.compute_points())
    fixed = moving.with_data(sample_volume(moving, source_points, "cubic"))
    weight = brain.with_data(np.ones_like(brain.data))
    return partial(fit_warp, fixed, moving, Warp.from_affine(np.eye(4)), LEVELS, weight)


@pytest.fixture(scope="module")
def warp(registration):
    with limit_threads(1):
        return registration()


@pytest.fixture(scope="module")
def brain_points(brain):
    return brain.with_data(brain.data > 60).find_nonzero_points()


def test_fit_warp_recovers_simulated_deformation(warp, deformation, brain_points):
    expected = compute_source_points(deformation, brain_points)
    assert np.linalg.norm(warp.map_forward(brain_points) - expected, axis=0).mean() < 0.4


def test_fitted_warp_has_no_folds(warp):
    assert warp.compute_jacobian().data.min() > 0


def test_fitted_warp_is_invertible(warp, brain_points):
    np.testing.assert_allclose(warp.map_backward(warp.map_forward(brain_points)), brain_points, atol=0.1)


def test_fit_warp_is_independent_of_thread_count(warp, registration):
    with limit_threads(2):
        actual = registration()
    np.testing.assert_array_equal(actual.field.data, warp.field.data)
