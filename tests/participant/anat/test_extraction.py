import numpy as np
import pytest

from bids_app.core.imaging.volume import Grid, Volume
from bids_app.core.imaging.warp import Warp
from bids_app.participant.anat.extraction import refine_envelope
from bids_app.participant.anat.tissues import TissueModel


@pytest.mark.parametrize("initial_radius_mm", [27, 36])
def test_envelope_moves_to_brain_edge_inside_thin_bone(initial_radius_mm):
    grid = Grid.from_bounds((-42, -42, -42), (42, 42, 42), 1)
    radius = np.linalg.norm(grid.compute_points(), axis=0)
    image = Volume(np.where((radius > 30) & (radius < 32), 0.1, 0.7).astype(np.float32), grid.affine)
    envelope_grid = grid.with_spacing(2)
    envelope_radius = np.linalg.norm(envelope_grid.compute_points(), axis=0)
    envelope = Volume((envelope_radius < initial_radius_mm).astype(np.float32), envelope_grid.affine)

    actual = refine_envelope(envelope, image, TissueModel(0.2, 0.7, 1), Warp.from_affine(np.eye(4)), 1.0).data > 0.5

    assert actual[envelope_radius < 29.5].mean() > 0.99
    assert not actual[envelope_radius > 32].any()


def test_envelope_excludes_marrow_beyond_shallow_valley():
    """The inner table is brighter than the tissue threshold, and the initial envelope ends 5 mm into the marrow."""
    grid = Grid.from_bounds((-44, -44, 6), (44, 44, 94), 1)
    centre = np.array([0, 0, 50])[:, None, None, None]
    radius = np.linalg.norm(grid.compute_points() - centre, axis=0)
    layers = np.select([radius < 30, radius < 32, radius < 40], [0.75, 0.6, 0.9])
    envelope_grid = grid.with_spacing(2)
    envelope_radius = np.linalg.norm(envelope_grid.compute_points() - centre, axis=0)
    envelope = Volume((envelope_radius < 37).astype(np.float32), envelope_grid.affine)
    image = Volume(layers.astype(np.float32), grid.affine)

    actual = refine_envelope(envelope, image, TissueModel(0.2, 0.7, 1), Warp.from_affine(np.eye(4)), 1.0).data > 0.5

    assert actual[envelope_radius < 29.5].mean() > 0.99
    assert not actual[envelope_radius > 33].any()
