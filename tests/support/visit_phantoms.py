"""Phantoms of one visit with a known tissue volume, for the tests of longitudinal change."""

import numpy as np
from scipy import ndimage

from bids_app.core.atlases.labels import BRAINSTEM
from bids_app.core.atlases.regions import MAIN_LABELS
from bids_app.core.imaging.filters import apply_ramp, smooth_volume
from bids_app.core.imaging.sampling import sample_volume
from bids_app.core.imaging.volume import Grid, Volume
from bids_app.core.imaging.warp import Warp
from bids_app.participant.longitudinal.inputs import VisitImages

_GRID = Grid.from_bounds((-24, -24, -24), (24, 24, 24), 1)
_FINE_GRID = _GRID.with_spacing(0.5)
# Neuromorphometrics label ids.
_WHITE_MATTER_LABEL = 44
_INSULA_LABEL = 102
_FRONTAL_LABEL = 120


def _build_visit(image, tissue_fraction, rng, anatomical_labels, main_labels=0):
    """Add noise to `image`, and wrap the arrays as a skull-stripped visit that lies in template space."""

    def make_label_volume(labels):
        return Volume(np.full(_GRID.shape, labels, np.uint8), _GRID.affine)

    return VisitImages(
        brain=Volume(image + rng.normal(0, 0.02, _GRID.shape).astype(np.float32), _GRID.affine),
        tissue_fraction=Volume(tissue_fraction, _GRID.affine),
        main_labels=make_label_volume(main_labels),
        anatomical_labels=make_label_volume(anatomical_labels),
        skull=None,
        warp=Warp.from_affine(np.eye(4)),
        volumes={},
        missing_reasons={},
    )


def simulate_ball_visit(log_volume, rng):
    """Simulate a ball of tissue in CSF, labelled as pons, whose volume is proportional to `exp(log_volume)`.

    A small ball of cortex lies in a corner.
    """
    points = _GRID.compute_points()
    pons, cortex = (
        apply_ramp(radius - np.linalg.norm(points - centre, axis=0), -0.5, 0.5).astype(np.float32)
        for centre, radius in ((0, 14 * np.exp(log_volume / 3)), (17, 4))
    )
    image = smooth_volume(Volume(0.25 + 0.75 * pons + 0.45 * cortex, _GRID.affine), 0.6).data
    labels = np.select([pons > 0.5, cortex > 0.5], [BRAINSTEM, _FRONTAL_LABEL])
    return _build_visit(image, pons + cortex, rng, labels, MAIN_LABELS["pons_left"] * (pons > 0.5))


def simulate_folded_visit(thinning_mm, blur_mm, rng):
    """Simulate folds of white matter, cortex and CSF on a supersampled grid, with the pial surface `thinning_mm` in.

    Return the visit, and the true volume of its cortex.
    """
    noise = np.random.default_rng(1).standard_normal(_FINE_GRID.shape, np.float32)
    pattern = smooth_volume(Volume(noise, _FINE_GRID.affine), 3).data
    radius = np.linalg.norm(_FINE_GRID.compute_points(), axis=0)
    white_mask = (pattern > 0) & (radius < 16)
    height = ndimage.distance_transform_edt(~white_mask, 0.5) - ndimage.distance_transform_edt(white_mask, 0.5)
    height = smooth_volume(Volume(height, _FINE_GRID.affine), 0.5).data
    fine_fractions = np.stack([apply_ramp(2.7 - thinning_mm - height, -0.25, 0.25), apply_ramp(-height, -0.25, 0.25)])
    fractions = smooth_volume(Volume(fine_fractions, _FINE_GRID.affine), blur_mm)
    tissue_fraction, white_fraction = sample_volume(fractions, _GRID.compute_points())
    labels = np.select([tissue_fraction < 0.5, white_fraction > 0.5], [0, _WHITE_MATTER_LABEL], _FRONTAL_LABEL)
    image = 0.25 + 0.45 * tissue_fraction + 0.3 * white_fraction
    cortex_volume = np.subtract(*fine_fractions).sum(dtype=float)
    return _build_visit(image, tissue_fraction, rng, anatomical_labels=labels), cortex_volume


def simulate_fissure_visit(gap_mm, rng):
    """Simulate two hemispheres `gap_mm` apart, with 4 mm of insula on each side of the gap, on a supersampled grid."""
    x, y, z = _FINE_GRID.compute_points()
    depth = np.abs(x) - gap_mm / 2
    radius = np.sqrt(depth**2 + y**2 + z**2)
    fine_tissue = apply_ramp(depth, -0.25, 0.25) * apply_ramp(19 - radius, -0.25, 0.25)
    fine_white = fine_tissue * apply_ramp(depth, 3.75, 4.25) * apply_ramp(15 - radius, -0.25, 0.25)
    fine_fractions = Volume(np.stack([fine_tissue, fine_white]).astype(np.float32), _FINE_GRID.affine)
    points = _GRID.compute_points()
    tissue_fraction, white_fraction = sample_volume(smooth_volume(fine_fractions, 0.6), points)
    is_wall = np.abs(points[0]) - gap_mm / 2 < 4
    labels = np.select(
        [tissue_fraction < 0.5, white_fraction > 0.5, is_wall], [0, _WHITE_MATTER_LABEL, _INSULA_LABEL], _FRONTAL_LABEL
    )
    image = 0.25 + 0.45 * tissue_fraction + 0.3 * white_fraction
    return _build_visit(image, tissue_fraction, rng, anatomical_labels=labels)
