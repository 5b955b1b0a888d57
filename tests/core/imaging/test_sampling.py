import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from bids_app.core.imaging.affine import (
    make_rotation,
)
from bids_app.core.imaging.sampling import sample_labels, sample_on_grid, sample_volume
from bids_app.core.imaging.volume import Grid, Volume, apply_affine, make_translation
from bids_app.core.runtime.threads import limit_threads
from tests.support.volumes import SEEDS, draw_random_volume


@given(SEEDS, st.sampled_from([("linear", 1), ("cubic", 3)]))
def test_sample_volume_matches_scipy(seed, orders):
    order, spline_order = orders
    rng = np.random.default_rng(seed)
    volume = draw_random_volume(rng)
    voxels = rng.uniform(0, np.array(volume.data.shape)[:, None] - 1, (3, 50))
    expected = ndimage.map_coordinates(volume.data, voxels, order=spline_order, mode="mirror")
    actual = sample_volume(volume, apply_affine(volume.affine, voxels), order)
    np.testing.assert_allclose(actual, expected, atol=1e-3)


@given(SEEDS)
def test_sample_labels_selects_label_with_largest_weight(seed):
    rng = np.random.default_rng(seed)
    labels = draw_random_volume(rng)
    labels = labels.with_data((labels.data * 3).astype(np.uint8))
    points = apply_affine(labels.affine, rng.uniform(0, 4, (3, 50)))
    label_weights = np.array([sample_volume(labels.with_data(labels.data == label), points) for label in range(3)])
    np.testing.assert_allclose(
        label_weights[sample_labels(labels, points), np.arange(50)], label_weights.max(0), atol=1e-4
    )


@given(SEEDS, st.integers(1, 3), st.booleans())
def test_sample_on_grid_equals_sample_volume_at_grid_points(seed, thread_count, extend_edges):
    rng = np.random.default_rng(seed)
    image = Volume(rng.random((2, 9, 8, 7), np.float32), make_rotation(rng.normal(0, 20, 3), np.zeros(3)))
    grid = Grid(
        (rng.integers(1, 30).item(), 150, 160), make_translation(-rng.random(3)) @ np.diag([0.3, 0.05, 0.05, 1])
    )
    with limit_threads(thread_count):
        actual = sample_on_grid(image, grid, extend_edges)
        expected = sample_volume(image, grid.compute_points(), extend_edges=extend_edges)
    np.testing.assert_array_equal(actual, expected)


def test_sample_labels_preserves_labels_beyond_eight_bits():
    labels = Volume(np.repeat([44, 300, 70_000], 32).reshape(6, 4, 4), np.eye(4))
    np.testing.assert_array_equal(sample_labels(labels, labels.grid.compute_points()), labels.data)


def test_sample_volume_is_zero_outside_field_of_view_unless_edges_are_extended():
    volume = Volume(np.ones((4, 4, 4)), np.eye(4))
    outside_point = np.array([[9.0], [1], [1]])
    assert sample_volume(volume, outside_point) == 0
    assert sample_volume(volume, outside_point, extend_edges=True) == 1
