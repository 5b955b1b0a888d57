"""Segmentation of the midbrain and pons in the scan's midsagittal plane (Oba 2005).

Each border is the smooth curve of steepest intensity decrease near the template's. That does not depend on the
intensity beyond the border, which partial volume raises in a narrow aqueduct or third ventricle.
"""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from bids_app.core.imaging.filters import apply_ramp
from bids_app.core.imaging.morphology import find_largest_component
from bids_app.core.imaging.sampling import sample_volume
from bids_app.core.imaging.volume import Grid, Volume, apply_affine
from bids_app.core.imaging.warp import Warp
from bids_app.participant.anat.contours import (
    OFFSET_STEP_MM,
    OFFSETS_MM,
    compute_normals,
    estimate_offsets,
    interpolate_curve,
    rasterise_outline,
)
from bids_app.participant.anat.landmarks import BrainstemLandmarks
from bids_app.participant.anat.local_frame import fit_local_affine
from bids_app.participant.anat.tissues import TissueModel

SECTION_PIXEL_MM = 0.2
_SECTION_GRID = Grid.from_bounds((0, -38, -48), (0, 38, 48), SECTION_PIXEL_MM)  # in the landmarks' frame

# The template's borders, as the y and the z of their knots in mm. The dorsal border runs up the floor of the fourth
# ventricle and the aqueduct, and along the third ventricle to just behind the mammillary bodies.
_DORSAL_KNOTS = (
    (-44.0, -42.3, -39.8, -37.0, -36.0, -34.5, -33.0, -31.7, -28.0, -24.0, -20.0, -16.0, -11.5),
    (-49.0, -41.0, -34.0, -27.0, -21.0, -16.0, -12.7, -9.8, -6.7, -5.7, -5.4, -6.4, -8.6),
)
_VENTRAL_PONS_KNOTS = (
    (-17.0, -14.8, -13.4, -14.0, -16.3, -19.5, -23.5, -27.0, -31.0),
    (-22.1, -23.8, -27.5, -33.0, -39.5, -44.5, -48.4, -49.4, -47.9),
)
# The windows of the local affines, as centre and SDs in template mm, and the range of z over which they are blended.
_MIDBRAIN_WINDOW = ((0.0, -25.0, -11.0), (3.0, 7.0, 6.0))
_PONS_WINDOW = ((0.0, -28.0, -35.0), (4.0, 10.0, 9.0))
_BLENDING_RANGE_MM = (-26.0, -17.0)

_SLAB_OFFSETS_MM = (-0.7, 0.0, 0.7)  # their mean depends little on where the acquired slices lie
_MAX_INTENSITY = 1.0  # intensities are 0 in CSF and 1 in white matter
_ARTERY_INTENSITY = 1.3  # above that of the pons's bright rim
_FOLD_SLOPE = 3.0
_EDGE_WEIGHT_MM = 12.0  # log-likelihood per unit of intensity gradient
_OFFSET_STD_MM = 2.5  # of the prior on each point
_AQUEDUCT_RANGE_MM = (-19.0, -5.8)  # template z
_AQUEDUCT_OUTWARD_STD_MM = 1.0
_BASILAR_RANGE_MM = (-48.0, -24.0)  # template z
_SULCUS_HALF_WIDTH_MM = 3.5
_SULCUS_DEPTH_MM = 0.35
_SULCUS_OUTWARD_STD_MM = 0.6
# Template points that close the outline through the interpeduncular fossa, behind the mammillary bodies.
_FOSSA_POINTS = ((0.0, 0.0), (-11.5, -16.0), (-13.0, -18.5))
_FOSSA_MARGIN_MM = 4.0  # behind and below the upper notch
_FOSSA_SLOPE = 0.25  # of a line from the upper notch that passes above the pons
_MIN_TISSUE_RADIUS_MM = 0.4  # thinner tissue is a membrane or a vessel


@dataclass(frozen=True, eq=False)
class MidsagittalSection:
    """The midsagittal slab, with axes (anterior, superior) and pixels of `SECTION_PIXEL_MM`."""

    image: np.ndarray
    midbrain_mask: np.ndarray
    pons_mask: np.ndarray
    oba_lines: np.ndarray  # (line, endpoint, axis), in pixels
    landmark_pixels: np.ndarray  # (landmark, axis); only the landmarks that were detected


def _sample_planes(image: Volume, points: np.ndarray, x_offsets_mm: tuple[float, ...]) -> np.ndarray:
    """Sample `image` at the (y, z) `points` in each sagittal plane. The first axis of the result is the plane."""
    return sample_volume(image, np.stack([np.insert(points, 0, x, axis=0) for x in x_offsets_mm], axis=1), "cubic")


@dataclass(frozen=True, eq=False)
class _InitialBorder:
    """A border of the template, mapped to (y, z) in the landmarks' frame."""

    points: np.ndarray
    normals: np.ndarray
    template_z: np.ndarray

    def displace(self, offsets_mm: np.ndarray) -> np.ndarray:
        return self.points + self.normals * offsets_mm

    def is_within(self, z_range_mm: tuple[float, float]) -> np.ndarray:
        return (self.template_z > z_range_mm[0]) & (self.template_z < z_range_mm[1])

    def sample_profiles(self, image: Volume, x_offsets_mm: tuple[float, ...]) -> np.ndarray:
        """Sample `image` along the normals in each sagittal plane. The result has shape (plane, point, offset)."""
        points = self.points[:, :, None] + self.normals[:, :, None] * OFFSETS_MM
        return _sample_planes(image, points, x_offsets_mm)


def _convert_to_pixels(coordinates: np.ndarray) -> np.ndarray:
    """Convert `coordinates`, whose last axis is (y, z) in the landmarks' frame, to pixel indices."""
    return (coordinates - _SECTION_GRID.affine[1:3, 3]) / SECTION_PIXEL_MM


def _find_main_part(mask: np.ndarray) -> np.ndarray:
    """Return the largest component of `mask` after its opening by a disc of `_MIN_TISSUE_RADIUS_MM`."""
    radius = round(_MIN_TISSUE_RADIUS_MM / SECTION_PIXEL_MM)
    disc = np.hypot(*np.ogrid[-radius : radius + 1, -radius : radius + 1]) < radius + 0.5
    return find_largest_component(ndimage.binary_opening(mask, disc))


def _map_border(knots: tuple, pons_to_frame: np.ndarray, midbrain_to_frame: np.ndarray) -> _InitialBorder:
    template_points = np.insert(interpolate_curve(np.array(knots)), 0, 0, axis=0)
    weights = apply_ramp(template_points[2], *_BLENDING_RANGE_MM)
    points = (1 - weights) * apply_affine(pons_to_frame, template_points)[1:]
    points += weights * apply_affine(midbrain_to_frame, template_points)[1:]
    return _InitialBorder(points, compute_normals(points), template_points[2])


def _score_edges(profiles: np.ndarray) -> np.ndarray:
    """Return the log-likelihood that each sample of the outward `profiles` is the border."""
    decrease = -ndimage.gaussian_filter1d(np.minimum(profiles, _MAX_INTENSITY), 0.3 / OFFSET_STEP_MM, order=1)
    return _EDGE_WEIGHT_MM * np.maximum(decrease / OFFSET_STEP_MM, 0)


def _compute_log_prior(
    mean_mm: np.ndarray | float = 0, outward_std_mm: np.ndarray | float = _OFFSET_STD_MM
) -> np.ndarray:
    """Return the log-density of `OFFSETS_MM` under a split normal distribution. Each argument may vary by point."""
    deviations_mm = OFFSETS_MM - np.reshape(mean_mm, (-1, 1))
    stds_mm = np.where(deviations_mm > 0, np.reshape(outward_std_mm, (-1, 1)), _OFFSET_STD_MM)
    return -0.5 * (deviations_mm / stds_mm) ** 2


def _trace_border(image: Volume, border: _InitialBorder, log_prior: np.ndarray) -> np.ndarray:
    profiles = border.sample_profiles(image, _SLAB_OFFSETS_MM).mean(0)
    return border.displace(estimate_offsets(_score_edges(profiles) + log_prior))


def _trace_dorsal_border(image: Volume, border: _InitialBorder) -> np.ndarray:
    """Trace the dorsal border. The prior excludes the tectum, whose edge is stronger than a narrow aqueduct's."""
    outward_stds_mm = np.where(border.is_within(_AQUEDUCT_RANGE_MM), _AQUEDUCT_OUTWARD_STD_MM, _OFFSET_STD_MM)
    return _trace_border(image, border, _compute_log_prior(0, outward_stds_mm))


def _trace_ventral_pons(image: Volume, border: _InitialBorder) -> np.ndarray:
    """Trace the ventral border of the pons, excluding the basilar artery.

    The artery lies in a median sulcus, so the border is behind the surface on either side of the sulcus. That surface
    is traced in the darker of two parasagittal planes, because the artery is too narrow to be in both.
    """
    # Folding the intensity scale makes a border of the transition to a bright artery.
    folded = _MAX_INTENSITY - _FOLD_SLOPE * (image.data - _ARTERY_INTENSITY)
    image = image.with_data(np.minimum(image.data, np.maximum(folded, 0)))
    parasagittal_profiles = border.sample_profiles(image, (-_SULCUS_HALF_WIDTH_MM, _SULCUS_HALF_WIDTH_MM)).min(0)
    parasagittal_offsets_mm = estimate_offsets(_score_edges(parasagittal_profiles) + _compute_log_prior())
    in_sulcus = border.is_within(_BASILAR_RANGE_MM)
    log_prior = _compute_log_prior(
        in_sulcus * (parasagittal_offsets_mm - _SULCUS_DEPTH_MM),
        np.where(in_sulcus, _SULCUS_OUTWARD_STD_MM, _OFFSET_STD_MM),
    )
    return _trace_border(image, border, log_prior)


def _trace_outline(image: Volume, pons_to_frame: np.ndarray, midbrain_to_frame: np.ndarray) -> np.ndarray:
    """Return a closed outline of the midbrain and the pons that includes the interpeduncular fossa."""
    return np.column_stack(
        [
            _trace_dorsal_border(image, _map_border(_DORSAL_KNOTS, pons_to_frame, midbrain_to_frame)),
            apply_affine(midbrain_to_frame, np.array(_FOSSA_POINTS))[1:],
            _trace_ventral_pons(image, _map_border(_VENTRAL_PONS_KNOTS, pons_to_frame, midbrain_to_frame)),
        ]
    )


def _divide_outline(image: Volume, outline: np.ndarray, landmarks: BrainstemLandmarks) -> tuple[np.ndarray, np.ndarray]:
    """Return the masks of the midbrain and the pons within `outline`.

    The shape of the interpeduncular fossa varies too much to be traced from the template's, so its CSF is removed by a
    threshold.
    """
    frame_points = _SECTION_GRID.compute_points()[:, 0]
    anterior_mm, superior_mm = frame_points[1:] - landmarks.coordinates["upper_notch"][:, None, None]
    above_pons = (landmarks.compute_height_above_pons(frame_points) > 0) & (superior_mm > _FOSSA_SLOPE * anterior_mm)
    above_medulla = landmarks.compute_height_above_medulla(frame_points) > 0
    outline_mask = rasterise_outline(_convert_to_pixels(outline.T).T, above_pons.shape)

    intensity = np.zeros(above_pons.shape)
    intensity[outline_mask] = _sample_planes(image, frame_points[1:, outline_mask], _SLAB_OFFSETS_MM).mean(0)
    half_height = np.median(intensity[outline_mask & (anterior_mm < 0) & (superior_mm > -_FOSSA_MARGIN_MM)]) / 2
    fossa_mask = (np.minimum(anterior_mm, superior_mm) > -_FOSSA_MARGIN_MM) & (intensity < half_height)
    tissue_mask = ndimage.binary_fill_holes(outline_mask & ~fossa_mask)
    return _find_main_part(tissue_mask & above_pons), _find_main_part(tissue_mask & above_medulla & ~above_pons)


def segment_midsagittal_section(
    image: Volume, model: TissueModel, warp: Warp, landmarks: BrainstemLandmarks
) -> MidsagittalSection:
    """Segment the midbrain and pons in a bias-corrected `image`."""
    pons_to_frame, midbrain_to_frame = (
        np.linalg.solve(landmarks.frame_to_scan, fit_local_affine(image, model, warp, *window))
        for window in (_PONS_WINDOW, _MIDBRAIN_WINDOW)
    )
    frame_points = _SECTION_GRID.compute_points()[:, 0]
    image = image.apply_inverse_affine(landmarks.frame_to_scan)
    image = image.crop(image.grid.compute_bounding_box(frame_points, 8))
    normalised = image.with_data((image.data - model.csf) / (model.white - model.csf))
    outline = _trace_outline(normalised, pons_to_frame, midbrain_to_frame)
    midbrain_mask, pons_mask = _divide_outline(normalised, outline, landmarks)

    notches = np.array([landmarks.coordinates["lower_notch"], landmarks.coordinates["upper_notch"]])
    detected_coordinates = [
        point for name, point in landmarks.coordinates.items() if name not in landmarks.missing_names
    ]
    endpoint_offsets = np.outer((-20, 12), landmarks.oba_line_direction)
    return MidsagittalSection(
        _sample_planes(image, frame_points[1:], _SLAB_OFFSETS_MM).mean(0),
        midbrain_mask,
        pons_mask,
        _convert_to_pixels(notches[:, None] + endpoint_offsets),
        _convert_to_pixels(np.reshape(detected_coordinates, (-1, 2))),
    )
