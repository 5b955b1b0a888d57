"""Volume and width of the superior cerebellar peduncle (SCP), where it forms the wall of the fourth ventricle.

There the peduncle is a sheet, whose two surfaces are fitted to the scan. Its ends have no visible border, so its
extent is an ellipse on the template, which a local affine maps to the scan.
"""

from dataclasses import dataclass

import numpy as np

from bids_app.core.imaging.affine import SIMILARITY_GENERATORS
from bids_app.core.imaging.filters import apply_ramp
from bids_app.core.imaging.sampling import sample_volume
from bids_app.core.imaging.volume import Grid, Volume, apply_affine
from bids_app.core.imaging.warp import Warp
from bids_app.participant.anat.local_frame import fit_local_affine, refine_local_affine
from bids_app.participant.anat.sheet_model import SheetFit, fit_sheet
from bids_app.participant.anat.tissues import TissueModel
from bids_app.participant.anat.widths import WidthMeasurement

# Template geometry, in mm; of the right side where it is lateral.
_VENTRICLE_CENTRE = (0.0, -41.0, -27.0)
_VENTRICLE_SIGMAS_MM = (6.0, 5.0, 6.0)
_SHEET_CENTRE = (6.3, -41.8, -25.8)
_SHEET_SIGMAS_MM = (3.1, 3.1, 3.1)  # a wider window is more repeatable, but underestimates a change in extent
_SHEET_NORMAL = (0.78, -0.3, 0.55)
_FIBRE_DIRECTION = (-0.2, 0.7, 0.68)
_FLOOR_NORMAL = (0.0, 0.97, -0.24)  # of the fourth ventricle
_FITTED_SEMI_AXES_MM = np.array([4.9, 3.5])  # along and across the fibres; both surfaces are visible within them
_LABEL_SEMI_AXES_MM = np.array([7.0, 4.6])
_TEGMENTUM_POINTS = Grid.from_bounds((-9, -36, -36), (9, -30, -22), 1).compute_points()

_OFFSETS_MM = np.arange(-5.5, 7.1, 0.5)
_PROFILES_PER_DIAMETER = 9
# The SD of the point spread function combines a part due to interpolation and denoising with one due to the voxel.
_PROCESSING_BLUR_MM = 0.4
_BLUR_PER_VOXEL = 0.45
_CEREBELLAR_TO_CEREBRAL_GREY = 1.05  # intensity ratio; the folia contain unresolved white matter
_FRACTION_SPACING_MM = 0.4
_THICKNESS_RANGE_MM = (0.8, 7.0)
_CONTRAST_PERCENTILE = 75  # over the profiles; an artefact can hide a border in most of them
_MIN_BORDER_CONTRAST = 0.03  # as a fraction of the difference between white matter and CSF


@dataclass(frozen=True, eq=False)
class ScpMeasurement:
    """One peduncle. If its borders were not found, its volume and width are NaN, and its fraction is zero."""

    volume_mm3: float
    width: WidthMeasurement
    fraction: Volume  # on a small oblique grid in the scan's world coordinates; its integral is `volume_mm3`


def _make_sheet_generators(side: int) -> np.ndarray:
    """Return the generators of translation, isotropic scaling, and scaling normal to the template's sheet."""
    normal = np.array([side, 1, 1, 0]) * [*_SHEET_NORMAL, 0] / np.linalg.norm(_SHEET_NORMAL)
    return np.stack([*SIMILARITY_GENERATORS[[0, 1, 2, -1]], np.outer(normal, normal)])


def _make_sheet_frame(template_to_scan: np.ndarray, side: int) -> np.ndarray:
    """Return the affine to the scan from (scan mm along the normal, template mm along the fibres, and across them)."""
    mirror = np.array([side, 1, 1])
    across = np.cross(_SHEET_NORMAL, _FIBRE_DIRECTION)
    axes = np.column_stack([np.cross(across, _SHEET_NORMAL), across])
    scan_axes = template_to_scan[:3, :3] @ (mirror[:, None] * axes / np.linalg.norm(axes, axis=0))
    normal = np.linalg.inv(template_to_scan[:3, :3]).T @ (mirror * _SHEET_NORMAL)
    frame = np.eye(4)
    frame[:3, :3] = np.column_stack([normal / np.linalg.norm(normal), scan_axes])
    frame[:, 3] = template_to_scan @ [*(mirror * _SHEET_CENTRE), 1]
    return frame


def _sample_across_sheet(
    image: Volume, frame: np.ndarray, offsets_mm: np.ndarray, u: np.ndarray, v: np.ndarray
) -> np.ndarray:
    """Sample `image` at `offsets_mm` along the normals through the positions (`u`, `v`) of the fitted ellipse."""
    along_mm, across_mm = _FITTED_SEMI_AXES_MM[:, None, None] * [u[:, None], v[:, None]]
    return sample_volume(
        image, apply_affine(frame, np.stack(np.broadcast_arrays(offsets_mm, along_mm, across_mm))), "cubic"
    )


def _has_both_borders(image: Volume, frame: np.ndarray, fit: SheetFit, u: np.ndarray, v: np.ndarray) -> bool:
    """Test whether the fitted sheet has a plausible thickness, and is brighter than what borders each surface."""
    inner_mm, outer_mm = fit.compute_borders(u, v)
    offsets_mm = np.column_stack([inner_mm - 0.5, (inner_mm + outer_mm) / 2, outer_mm + 0.5])
    inside, middle, outside = _sample_across_sheet(image, frame, offsets_mm, u, v).T
    contrast = np.percentile(middle - np.maximum(inside, outside), _CONTRAST_PERCENTILE)
    min_thickness_mm, max_thickness_mm = _THICKNESS_RANGE_MM
    return min_thickness_mm < fit.mean_thickness_mm < max_thickness_mm and contrast > _MIN_BORDER_CONTRAST


def _rasterise_sheet(frame: np.ndarray, fit: SheetFit) -> Volume:
    """Return the fraction of each voxel that is between the fitted surfaces and within `_LABEL_SEMI_AXES_MM`."""
    half_extents_mm = _LABEL_SEMI_AXES_MM + 1
    grid = Grid.from_bounds((-9, *-half_extents_mm), (9, *half_extents_mm), _FRACTION_SPACING_MM)
    offsets_mm, *in_plane_mm = grid.compute_points()
    inner_mm, outer_mm = fit.compute_borders(*np.divide(in_plane_mm, _FITTED_SEMI_AXES_MM[:, None, None, None]))
    # The bound keeps the extrapolated sheet in one piece.
    half_thickness_mm = np.maximum(outer_mm - inner_mm, fit.mean_thickness_mm / 2) / 2
    depth_mm = half_thickness_mm - np.abs(offsets_mm - (inner_mm + outer_mm) / 2)
    radius = np.hypot(*np.divide(in_plane_mm, _LABEL_SEMI_AXES_MM[:, None, None, None]))
    distances_mm = np.stack([depth_mm, (1 - radius) * _LABEL_SEMI_AXES_MM.mean()])
    fraction = apply_ramp(distances_mm, -_FRACTION_SPACING_MM / 2, _FRACTION_SPACING_MM / 2).prod(0)
    return Volume(fraction.astype(np.float32), frame @ grid.affine)


def _measure_sheet_width(frame: np.ndarray, fit: SheetFit, floor_normal: np.ndarray) -> WidthMeasurement:
    """Return the sheet's mean width in sections normal to `floor_normal` (Quattrone 2008), drawn through its centre."""
    normal = np.linalg.inv(frame[:3, :3]).T @ [1, *-fit.midsurface_gradient / _FITTED_SEMI_AXES_MM]
    direction = normal - floor_normal * (normal @ floor_normal) / (floor_normal @ floor_normal)
    direction /= np.linalg.norm(direction)
    width_mm = float(fit.mean_thickness_mm * (normal @ frame[:3, 0]) / (normal @ direction))
    centre = frame @ [np.mean(fit.compute_borders(np.zeros(1), np.zeros(1))), 0, 0, 1]
    return WidthMeasurement(width_mm, centre[:3, None] + np.outer(direction, (-width_mm / 2, width_mm / 2)))


def _measure_side(
    image: Volume, frame: np.ndarray, floor_normal: np.ndarray, grey: float, voxel_mm: float
) -> ScpMeasurement:
    """Measure the sheet at `frame` in an `image` that is 0 in CSF, `grey` in grey matter and 1 in white matter."""
    u, v = np.meshgrid(*[np.linspace(-1, 1, _PROFILES_PER_DIAMETER)] * 2)
    u, v = np.stack([u, v])[:, np.hypot(u, v) <= 1]
    profiles = _sample_across_sheet(image, frame, _OFFSETS_MM, u, v)
    fit = fit_sheet(profiles, _OFFSETS_MM, u, v, grey, np.hypot(_PROCESSING_BLUR_MM, _BLUR_PER_VOXEL * voxel_mm))
    fraction = _rasterise_sheet(frame, fit)
    if not _has_both_borders(image, frame, fit, u, v):
        return ScpMeasurement(np.nan, WidthMeasurement.make_missing(), fraction.with_data(np.zeros_like(fraction.data)))
    return ScpMeasurement(
        float(fraction.data.sum()) * fraction.grid.voxel_volume,
        _measure_sheet_width(frame, fit, floor_normal),
        fraction,
    )


def measure_scp(image: Volume, model: TissueModel, warp: Warp, voxel_mm: float) -> dict[str, ScpMeasurement]:
    """Measure the "left" and "right" peduncles in a bias-corrected `image` that was acquired at `voxel_mm`."""
    ventricle_to_scan = fit_local_affine(image, model, warp, _VENTRICLE_CENTRE, _VENTRICLE_SIGMAS_MM)
    image = image.crop(
        image.grid.compute_bounding_box(apply_affine(ventricle_to_scan, np.array(_VENTRICLE_CENTRE)), 24)
    )
    tegmentum = float(np.median(sample_volume(image, apply_affine(ventricle_to_scan, _TEGMENTUM_POINTS))))
    contrast = max(tegmentum, model.grey) - model.csf
    normalised = image.with_data((image.data - model.csf) / contrast)
    grey = (_CEREBELLAR_TO_CEREBRAL_GREY * model.grey - model.csf) / (model.white - model.csf)
    floor_normal = np.linalg.inv(ventricle_to_scan[:3, :3]).T @ _FLOOR_NORMAL
    x, y, z = _SHEET_CENTRE
    measurements = {}
    for name, side in (("left", -1), ("right", 1)):
        sheet_to_scan = refine_local_affine(
            image, model, ventricle_to_scan, (side * x, y, z), _SHEET_SIGMAS_MM, _make_sheet_generators(side)
        )
        measurements[name] = _measure_side(
            normalised, _make_sheet_frame(sheet_to_scan, side), floor_normal, grey, voxel_mm
        )
    return measurements
