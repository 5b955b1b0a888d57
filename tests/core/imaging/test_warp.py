import numpy as np
import pytest
from hypothesis import given
from scipy.linalg import polar

from bids_app.core.imaging.affine import (
    make_rotation,
)
from bids_app.core.imaging.poisson import build_volume_change_deformation
from bids_app.core.imaging.volume import Grid, Volume
from bids_app.core.imaging.warp import Warp, compute_local_rotations, compute_principal_directions, reorient_tensors
from tests.support.volumes import SEEDS


def test_jacobian_recovers_simulated_volume_change():
    grid = Grid.from_bounds((-30, -30, -30), (30, 30, 30), 1.5)
    radius = np.linalg.norm(grid.compute_points(), axis=0)
    log_ratio = Volume((np.log(0.7) * (radius < 10)).astype(np.float32), grid.affine)
    deformation = build_volume_change_deformation(log_ratio, ((radius > 11) & (radius < 18)).astype(np.float32))
    jacobian = Warp(deformation.with_data(deformation.data / 1.5), np.diag([2.0, 1, 1, 1])).compute_jacobian().data / 2
    assert np.median(jacobian[radius < 6]) == pytest.approx(1 / 0.7, rel=0.03)
    assert np.median(jacobian[radius > 22]) == pytest.approx(1, abs=0.005)


def draw_affine(seed):
    """Draw an affine with shear, and return it with the rotation of its polar decomposition."""
    rng = np.random.default_rng(seed)
    affine = make_rotation(rng.normal(0, 30, 3), np.zeros(3)) @ (np.eye(4) + np.pad(rng.normal(0, 0.1, (3, 3)), (0, 1)))
    return affine, polar(affine[:3, :3])[0]


@given(SEEDS)
def test_local_rotation_matches_polar_decomposition(seed):
    affine, expected = draw_affine(seed)
    actual = compute_local_rotations(Warp.from_affine(affine), np.zeros((3, 1), np.float32))
    np.testing.assert_allclose(actual[..., 0], expected, atol=1e-4)


@given(SEEDS)
def test_reorient_tensors_restores_fibre_direction(seed):
    affine, rotation = draw_affine(seed)
    fibre = np.array([0.6, 0, 0.8])
    moving_tensor = (np.outer(rotation @ fibre, rotation @ fibre) + 0.2 * np.eye(3))[np.triu_indices(3)]
    rotations = compute_local_rotations(Warp.from_affine(affine), np.zeros((3, 1), np.float32))
    actual = compute_principal_directions(reorient_tensors(moving_tensor[:, None], rotations))[:, 0]
    assert abs(actual @ fibre) > 0.9999
