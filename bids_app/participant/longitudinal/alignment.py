"""Registration of a participant's visits to a common pose, and the check of their identity."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.spatial.transform import Rotation

from bids_app.core.atlases import pack
from bids_app.core.atlases.landmarks import is_in_cranial_vault
from bids_app.core.imaging.affine import (
    RIGID_GENERATORS,
    PointSamples,
    convert_cost_to_correlation,
    fit_affine,
    sample_mask_points,
)
from bids_app.core.imaging.filters import smooth_to_resolution, smooth_volume
from bids_app.core.imaging.morphology import dilate_mask, erode_mask
from bids_app.core.imaging.sampling import resample_volume, sample_nearest, sample_on_grid, sample_volume
from bids_app.core.imaging.volume import Volume, apply_affine, make_translation
from bids_app.participant.longitudinal.inputs import VisitImages

MIN_IDENTITY_CORRELATION = 0.55  # of two gyral patterns; see docs/change.md
_POINT_COUNT = 30_000
# From the intracranial mask. It excludes the brain, which atrophies, and the scalp, which varies with body weight.
_BONE_DISTANCE_RANGE_MM = (2.1, 8)
_SKULL_SIGMA_VOXELS = 0.8
_SKULL_MARGIN_VOXELS = 2  # from the edge of a skull image's mask, which differs between visits


def estimate_rigid_pose(visit: VisitImages) -> np.ndarray:
    """Estimate the rigid transform from standard space to the scan that best approximates the warp of `visit`."""
    points = pack.load_intracranial_points()[:, ::5]
    scan_points = visit.warp.map_forward(points).astype(float)
    template_points = points.astype(float)
    scan_centre = scan_points.mean(1)
    template_centre = template_points.mean(1)
    rotation = np.eye(4)
    rotation[:3, :3] = Rotation.align_vectors(scan_points.T - scan_centre, template_points.T - template_centre)[
        0
    ].as_matrix()
    return make_translation(scan_centre) @ rotation @ make_translation(-template_centre)


def compute_template_poses(visits: Sequence[VisitImages], matrices: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Return the affine from the visits' mean standard space to each scan. `matrices` map from the first scan."""
    pairs = zip(visits, matrices, strict=True)
    first_pose = np.mean([np.linalg.solve(matrix, estimate_rigid_pose(visit)) for visit, matrix in pairs], 0)
    return [matrix @ first_pose for matrix in matrices]


@dataclass(frozen=True, eq=False)
class AlignmentFeatures:
    """The images and sample points by which a visit is registered, computed on first use."""

    visit: VisitImages

    @cached_property
    def gyral_pattern(self) -> Volume:
        """The brain after a band-pass filter, which removes the coarse anatomy that all brains share."""
        brain = self.visit.brain
        return brain.with_data(smooth_to_resolution(brain, 2).data - smooth_volume(brain, 4).data)

    @cached_property
    def _intracranial_mask(self) -> Volume:
        brain = self.visit.brain
        fraction = resample_volume(brain.with_data(brain.data > 0), brain.grid.with_spacing(2))
        return fraction.with_data(fraction.data > 0.5)

    @cached_property
    def brain_points(self) -> np.ndarray:
        """Points in the cerebrum, away from the mask's edge and from the centre, where all brains are alike."""
        points = sample_mask_points(erode_mask(self._intracranial_mask, 5), 2 * _POINT_COUNT)
        x, y, z = apply_affine(np.linalg.inv(self.visit.warp.affine), points)
        return points[:, (np.abs(x) > 35) | (np.abs(y + 10) > 50) | (z > 35)]

    @cached_property
    def skull(self) -> Volume:
        """The smoothed image of the skull, divided by its local mean. The visit must have one."""
        assert self.visit.skull
        skull = self.visit.skull
        coarse = resample_volume(skull.with_data(np.stack([skull.data, skull.data > 0])), skull.grid.with_spacing(3))
        total, coverage = smooth_volume(coarse, 12).data
        local_mean = sample_on_grid(coarse.with_data(total / (coverage + 1e-6)), skull.grid, extend_edges=True)
        return smooth_volume(
            skull.with_data(skull.data / (local_mean + 1e-6)), _SKULL_SIGMA_VOXELS * max(self.visit.voxel_mm, 1)
        )

    @cached_property
    def _skull_interior(self) -> Volume:
        assert self.visit.skull
        skull = self.visit.skull
        coverage = resample_volume(skull.with_data(skull.data > 0), skull.grid.with_spacing(2))
        return erode_mask(coverage.with_data(coverage.data > 0.4), _SKULL_MARGIN_VOXELS * self.visit.voxel_mm + 0.1)

    def is_in_skull(self, points: np.ndarray) -> np.ndarray:
        """Test which of the scan's `points` lie in the image of the skull, and clear of its edge."""
        return sample_nearest(self._skull_interior, points)

    @cached_property
    def bone_points(self) -> np.ndarray:
        """Points in the bone of the cranial vault."""
        assert self.visit.skull
        grid = self.visit.skull.grid.with_spacing(2)
        intracranial_mask = Volume(sample_on_grid(self._intracranial_mask, grid) > 0.5, grid.affine)
        inner, outer = (dilate_mask(intracranial_mask, distance_mm).data for distance_mm in _BONE_DISTANCE_RANGE_MM)
        # Lowering the points by 10 mm keeps only those that are at least that far inside the vault.
        to_lowered_template = make_translation(np.array([0, 0, -10])) @ np.linalg.inv(self.visit.warp.affine)
        is_in_vault = is_in_cranial_vault(apply_affine(to_lowered_template, grid.compute_points()))
        return sample_mask_points(intracranial_mask.with_data(outer & ~inner & is_in_vault), _POINT_COUNT)


def register_brains(
    fixed: AlignmentFeatures, moving: AlignmentFeatures, family: np.ndarray = RIGID_GENERATORS
) -> tuple[np.ndarray, float]:
    """Register two visits by their gyral patterns, with a transform of `family`.

    Returns
    -------
    matrix : ndarray of shape (4, 4)
        The transform from `fixed` points to `moving` points.
    correlation : float
        Pearson's r of the registered gyral patterns.
    """
    initial_matrix = estimate_rigid_pose(moving.visit) @ np.linalg.inv(estimate_rigid_pose(fixed.visit))
    points = fixed.brain_points[
        :, sample_volume(moving.visit.brain, apply_affine(initial_matrix, fixed.brain_points)) > 0
    ]
    samples = PointSamples(points, sample_volume(fixed.gyral_pattern, points))
    fit = fit_affine(samples, moving.gyral_pattern, initial_matrix, family)
    return fit.matrix, convert_cost_to_correlation(fit.cost)
