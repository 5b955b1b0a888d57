"""A participant's template: a common grid that favours no visit, and the comparison of the visits on it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import fft

from bids_app.core.atlases.regions import LESION_REGION, MAIN_LABELS
from bids_app.core.imaging.filters import inpaint_holes, smooth_volume
from bids_app.core.imaging.sampling import fit_spline, sample_nearest, sample_on_grid, sample_spline
from bids_app.core.imaging.volume import Grid, Volume, apply_affine, make_translation
from bids_app.participant.longitudinal.cells import compute_wide_local_mean
from bids_app.participant.longitudinal.inputs import VisitImages

TEMPLATE_VOXEL_MM = 1.25
_BLOCK_VOXEL_COUNT = 4  # the grid can be halved twice
_GRID_MARGIN_MM = 8
_ANTIALIASING_SIGMA_MM = 0.5
_BIAS_SIGMA_MM = 10
_WEIGHT_SIGMA_MM = 3
_MIN_SQUARED_RESIDUAL = 0.005**2  # so that true change is not mistaken for an artefact in noiseless scans


@dataclass(frozen=True, eq=False)
class VisitComparison:
    """The visits on the template's grid, as their mean and their residuals from it."""

    mean_image: Volume
    residuals: list[np.ndarray]  # each visit's image minus `mean_image`; zero where they are not comparable


def _stack_fractions(visit: VisitImages) -> Volume:
    lesion_mask = visit.main_labels.data == MAIN_LABELS[LESION_REGION]
    return visit.brain.with_data(np.stack([visit.tissue_fraction.data, lesion_mask, visit.brain.data > 0]))


@dataclass(frozen=True, eq=False)
class ParticipantTemplate:
    """One participant's visits, aligned to a common grid."""

    visits: Sequence[VisitImages]
    poses: Sequence[np.ndarray]  # affines from the template's points to each visit's
    tissue_fraction: Volume
    comparable_mask: np.ndarray  # the intracranial voxels of all visits, without the lesions that only some have

    @classmethod
    def from_visits(cls, visits: Sequence[VisitImages], poses: Sequence[np.ndarray]) -> ParticipantTemplate:
        """Create a template on the axes of standard space, so that every visit is interpolated alike."""
        scan_points = [
            visit.tissue_fraction.with_data(visit.tissue_fraction.data > 0.5).find_nonzero_points()[:, ::10]
            for visit in visits
        ]
        points = np.hstack(
            [apply_affine(np.linalg.inv(pose), entry) for pose, entry in zip(poses, scan_points, strict=True)]
        )
        # The blocks have fixed positions, so that a slightly different brain is sampled at the same points.
        block_mm = _BLOCK_VOXEL_COUNT * TEMPLATE_VOXEL_MM
        low = block_mm * np.floor((points.min(1) - _GRID_MARGIN_MM) / block_mm)
        block_counts = np.ceil((points.max(1) + _GRID_MARGIN_MM - low) / block_mm).astype(int)
        shape = tuple(_BLOCK_VOXEL_COUNT * fft.next_fast_len(count) for count in block_counts)
        grid = Grid(shape, make_translation(low) @ np.diag([TEMPLATE_VOXEL_MM] * 3 + [1]))
        fraction_sums = sum(
            sample_on_grid(_stack_fractions(visit), Grid(grid.shape, pose @ grid.affine))
            for visit, pose in zip(visits, poses, strict=True)
        )
        tissue_fraction, lesion_fraction, mask_fraction = np.asarray(fraction_sums) / len(visits)
        is_stable = (lesion_fraction < 0.2) | (lesion_fraction > 0.8)  # a lesion's growth would mimic a displacement
        is_covered = mask_fraction > 1 - 0.2 / len(visits)
        return cls(visits, poses, Volume(tissue_fraction, grid.affine), is_stable & is_covered)

    @cached_property
    def _points(self) -> np.ndarray:
        return self.tissue_fraction.grid.compute_points()

    @cached_property
    def _splines(self) -> list[Volume]:
        """Each visit's brain, extrapolated beyond its mask so that the mask's edge is not an edge of the image."""
        extended_images = (inpaint_holes(visit.brain, visit.brain.data <= 0, 1.5) for visit in self.visits)
        return [fit_spline(smooth_volume(image, _ANTIALIASING_SIGMA_MM)) for image in extended_images]

    @cached_property
    def _smoothed_mask(self) -> np.ndarray:
        return smooth_volume(self.tissue_fraction.with_data(self.comparable_mask), 1).data

    def merge_labels(self, get_labels: Callable[[VisitImages], Volume]) -> np.ndarray:
        """Interleave the visits' labels voxel by voxel, since one visit's labels would correlate with its noise."""
        mask = (self.tissue_fraction.data > 0) | self.comparable_mask
        voxel_indices = np.array(np.nonzero(mask))
        points = apply_affine(self.tissue_fraction.affine, voxel_indices.astype(np.float32))
        visit_labels = [
            sample_nearest(get_labels(visit).apply_inverse_affine(pose), points)
            for visit, pose in zip(self.visits, self.poses, strict=True)
        ]
        labels = np.zeros(mask.shape, np.uint8)
        # Sorting makes the result independent of the order of the visits.
        choices = voxel_indices.sum(0, keepdims=True) % len(self.visits)
        labels[mask] = np.take_along_axis(np.sort(visit_labels, 0), choices, 0)[0]
        return labels

    def compare_visits(self, displacements: Sequence[np.ndarray | float]) -> VisitComparison:
        """Compare the visits after their `displacements`, in mm, without their differences in bias field."""
        images = [
            sample_spline(spline.apply_inverse_affine(pose), self._points + displacement, extend_edges=True)
            for spline, pose, displacement in zip(self._splines, self.poses, displacements, strict=True)
        ]
        mean_image = self.tissue_fraction.with_data(sum(images[1:], images[0]) / len(images))
        bias_weights = self.tissue_fraction.data * self.comparable_mask * mean_image.data
        residuals = []
        for image in images[:-1]:
            difference = image - mean_image.data
            relative_difference = mean_image.with_data(difference / np.maximum(mean_image.data, 0.01))
            gain = compute_wide_local_mean(relative_difference, bias_weights, _BIAS_SIGMA_MM)
            residuals.append((difference - gain * mean_image.data) * self.comparable_mask)
        return VisitComparison(mean_image, [*residuals, -sum(residuals[1:], residuals[0])])

    def compute_voxel_weights(self, residuals: Sequence[np.ndarray]) -> np.ndarray:
        """Weight each voxel by how well the visits agree around it, so that a pulsating artery counts for little."""
        squared_residual = self.tissue_fraction.with_data(np.square(residuals).sum(0))
        variance = compute_wide_local_mean(squared_residual, self.comparable_mask, _WEIGHT_SIGMA_MM)
        median_variance = max(float(np.median(variance[self.tissue_fraction.data > 0.7])), _MIN_SQUARED_RESIDUAL)
        return self.comparable_mask * self._smoothed_mask**2 * 4 / (1 + 3 * variance / median_variance)
