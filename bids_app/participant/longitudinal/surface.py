"""The shift of the surface of grey matter against CSF, from the intensity that a displacement leaves unexplained.

Cortex is too thin, and most sulci too narrow, for a displacement to follow: a sulcus that widens mainly darkens. So in
each parcel the residual is regressed on the darkening that a uniform shift of its surface would cause, together with
the differences in contrast and blur that would mimic it.
"""

from dataclasses import dataclass
from itertools import combinations_with_replacement

import numpy as np

from bids_app.core.atlases import labels
from bids_app.core.atlases.regional import sum_by_label
from bids_app.core.imaging.filters import (
    compute_gradient_magnitude,
    convolve_separable,
    smooth_volume,
)
from bids_app.core.imaging.volume import Volume
from bids_app.participant.longitudinal.cells import compute_wide_local_mean
from bids_app.participant.longitudinal.partition import TemplatePartition, propagate_labels
from bids_app.participant.longitudinal.template import ParticipantTemplate

_LABEL_COUNT = 256
CORTEX_LABELS = (*labels.CEREBELLAR_CORTEX, *labels.VERMIS, *range(labels.FIRST_CORTICAL_LABEL, _LABEL_COUNT))
_WHITE_LABELS = (*labels.CEREBRAL_WHITE, *labels.CEREBELLAR_WHITE)
_MAX_SURFACE_DISTANCE_MM = 3
_MAX_PARCEL_DISTANCE_MM = 6  # the regression includes the white matter and CSF around a parcel
_POINT_SPREAD_KERNEL = np.array([0.075, 0.85, 0.075])  # calibrated on simulated thinning in real heads
_GREY_SIGMA_MM = 8
_BLUR_SIGMAS_MM = (1, 2.5)
_PARCEL_TERM_COUNT = 2  # the surface's shift and the offset; the other terms are shrunk towards their mean
_POOLING_PARCEL_COUNT = 2  # the weight of that mean, in average parcels


@dataclass(frozen=True, eq=False)
class SurfaceModel:
    """The surface of each parcel. Arrays of voxels hold those of `mask`."""

    mask: np.ndarray
    parcel_labels: np.ndarray  # of each voxel
    area_density: np.ndarray  # an image of the surface's area per volume, in 1/mm
    shift_response: np.ndarray  # an image of the change in intensity per mm of outward shift

    @classmethod
    def from_template(
        cls, template: ParticipantTemplate, partition: TemplatePartition, mean_image: Volume
    ) -> SurfaceModel:
        tissue_fraction = template.tissue_fraction
        grey_mask = np.isin(partition.anatomical_image, (*CORTEX_LABELS, *labels.HIPPOCAMPUS))
        distance_mm, parcel_image = propagate_labels(grey_mask, partition.anatomical_image)
        is_pial = np.isin(partition.nearest_tissue_image, (*CORTEX_LABELS, *_WHITE_LABELS))
        # The hippocampus's surface includes the wall of a ventricle.
        is_surface = (is_pial & ~partition.near_ventricle_mask) | np.isin(
            partition.nearest_tissue_image, labels.HIPPOCAMPUS
        )
        area_density = compute_gradient_magnitude(tissue_fraction) * is_surface
        area_density *= distance_mm < _MAX_SURFACE_DISTANCE_MM
        csf_mask = template.comparable_mask & (tissue_fraction.data < 0.05)
        # The power selects the middle of the cortex, which has least partial volume.
        grey_weights = smooth_volume(mean_image.with_data(grey_mask), 1).data ** 8
        grey_intensity = compute_wide_local_mean(mean_image, grey_weights, _GREY_SIGMA_MM)
        contrast = np.maximum(grey_intensity - np.median(mean_image.data[csf_mask]), 0)
        shift_response = contrast * convolve_separable(area_density, [_POINT_SPREAD_KERNEL] * 3)
        mask = template.comparable_mask & (distance_mm < _MAX_PARCEL_DISTANCE_MM)
        return cls(mask, parcel_image[mask], area_density, shift_response)

    def sum_by_parcel(self, voxel_values: np.ndarray) -> np.ndarray:
        return sum_by_label(self.parcel_labels, voxel_values, _LABEL_COUNT - 1)

    def make_shift_image(self, shifts_mm: np.ndarray) -> np.ndarray:
        """Make an image of `shifts_mm`, which is indexed by parcel."""
        image = np.zeros(self.mask.shape, np.float32)
        image[self.mask] = shifts_mm[self.parcel_labels]
        return image


@dataclass(frozen=True, eq=False)
class SurfaceRegression:
    """The weighted least squares of every parcel, factorised for any residual."""

    model: SurfaceModel
    terms: np.ndarray  # (term, voxel); the first is the response to a shift
    weights: np.ndarray  # (voxel,)
    normal_matrices: np.ndarray  # (parcel, term, term)

    @classmethod
    def from_image(cls, model: SurfaceModel, denoised_image: Volume, weights: np.ndarray) -> SurfaceRegression:
        image = denoised_image.data[model.mask]
        narrow, wide = (smooth_volume(denoised_image, sigma_mm).data[model.mask] for sigma_mm in _BLUR_SIGMAS_MM)
        terms = np.stack([model.shift_response[model.mask], np.ones_like(image), image, image - narrow, narrow - wide])
        voxel_weights = weights[model.mask]
        normal_matrices = np.tile(1e-3 * np.eye(len(terms)), (_LABEL_COUNT, 1, 1))
        for row, column in combinations_with_replacement(range(len(terms)), 2):
            normal_matrices[:, row, column] += model.sum_by_parcel(voxel_weights * terms[row] * terms[column])
            normal_matrices[:, column, row] = normal_matrices[:, row, column]
        return cls(model, terms, voxel_weights, normal_matrices)

    def solve_coefficients(self, scores: np.ndarray) -> np.ndarray:
        """Solve the normal equations for `scores` of shape (parcel, term, sample). The result has that shape."""
        own, shared = slice(_PARCEL_TERM_COUNT), slice(_PARCEL_TERM_COUNT, None)
        system = np.concatenate([self.normal_matrices, scores], 2)
        # The Schur complement eliminates each parcel's own terms, which leaves its evidence on the shared ones.
        evidence = system[:, shared] - system[:, shared, own] @ np.linalg.solve(system[:, own, own], system[:, own])
        system[:, shared] += _POOLING_PARCEL_COUNT * evidence[np.unique(self.model.parcel_labels)].mean(0)
        return np.linalg.solve(system[:, :, : len(self.terms)], system[:, :, len(self.terms) :])

    def fit_shifts(self, residual: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Fit the image `residual`. Return each parcel's outward shift in mm, and each voxel's remaining residual."""
        values = residual[self.model.mask]
        scores = np.stack([self.model.sum_by_parcel(self.weights * term * values) for term in self.terms], 1)
        coefficients = self.solve_coefficients(scores[..., None])[..., 0].astype(np.float32)
        return coefficients[:, 0], values - (coefficients.T[:, self.model.parcel_labels] * self.terms).sum(0)
