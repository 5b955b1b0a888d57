import numpy as np
import pytest
from scipy import fft

from bids_app.core.imaging.cosine_warp import CosineBasis, CosineLevel, accumulate_normal_equations, refine_warp
from bids_app.core.imaging.filters import smooth_volume
from bids_app.core.imaging.sampling import sample_volume
from bids_app.core.imaging.volume import Grid, Volume
from bids_app.core.imaging.warp import Warp

LEVEL = CosineLevel(1.5, 6, min_wavelength_mm=9, stiffness=20, edge_sigma_mm=2, min_contrast=0.09)
GRID = Grid.from_bounds((-30, -30, -30), (30, 30, 30), 1.5)
UNIFORM_WEIGHT = Volume(np.ones((2, 2, 2), np.float32), np.eye(4))
IDENTITY = Warp.from_affine(np.eye(4))


@pytest.fixture(scope="module")
def texture():
    image = smooth_volume(Volume(np.random.default_rng(0).standard_normal(GRID.shape, np.float32), GRID.affine), 2)
    return image.with_data(image.data / image.data.std())


def displace_points(points):
    return points + 1.2 * np.sin(points[[1, 2, 0]] / 12)


def test_basis_projection_matches_discrete_cosine_transform(rng):
    field = rng.standard_normal((3, *GRID.shape), np.float32)
    actual = CosineBasis(GRID, LEVEL).project(field)
    expected = fft.dctn(field, axes=(1, 2, 3), norm="ortho")[tuple(map(slice, actual.shape))]
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_normal_equations_match_numpy_gradients(rng):
    fixed, warped = rng.standard_normal((2, 8, 6, 10), np.float32)
    weights = np.pad(rng.random((6, 4, 8), np.float32), 1)

    forces, hessians = accumulate_normal_equations(fixed, warped, weights, 2.0)

    gradients = np.array(np.gradient((fixed + warped) / 2, 2.0))
    products = (weights * gradients[:, None] * gradients)[np.triu_indices(3)]
    np.testing.assert_allclose(forces, weights * gradients * (fixed - warped), atol=1e-5)
    np.testing.assert_allclose(hessians, products.reshape(6, 4, 2, 3, 2, 5, 2).sum((2, 4, 6)), atol=1e-5)


def test_refine_warp_recovers_displacement_under_other_gain_and_offset(texture):
    points = GRID.compute_points()
    fixed = texture.with_data(sample_volume(texture, displace_points(points), "cubic", extend_edges=True))

    warp = refine_warp(fixed, texture.with_data(3 * texture.data + 5), IDENTITY, LEVEL, UNIFORM_WEIGHT)

    interior = points[:, 8:-8, 8:-8, 8:-8]
    assert np.linalg.norm(warp.map_forward(interior) - displace_points(interior), axis=0).mean() < 0.15


def test_refine_warp_ignores_missing_region(texture):
    points = GRID.compute_points()
    missing_mask = texture.with_data(np.linalg.norm(points, axis=0) < 12)
    moving = texture.with_data(np.where(missing_mask.data, np.roll(texture.data, 1, 0), texture.data))

    warp = refine_warp(texture, moving, IDENTITY, LEVEL, UNIFORM_WEIGHT, missing_mask)

    assert np.abs(warp.compute_displacement(missing_mask.find_nonzero_points())).max() < 0.2  # 1.5 without the mask
