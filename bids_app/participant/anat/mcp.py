"""Width of the middle cerebellar peduncle (MCP), from the lateral recess below it to the cistern above it.

A local affine locates the two borders, since flow artefacts from the carotid arteries often cross the peduncle and
mislead a search along single lines. Each border is then refined on the mean of many profiles.
"""

import numpy as np

from bids_app.core.atlases import pack
from bids_app.core.imaging.filters import apply_ramp
from bids_app.core.imaging.sampling import sample_volume
from bids_app.core.imaging.volume import Grid, Volume, apply_affine
from bids_app.core.imaging.warp import Warp
from bids_app.participant.anat.local_frame import fit_local_affine
from bids_app.participant.anat.tissues import TEMPLATE_TISSUE_MODEL, TissueModel
from bids_app.participant.anat.widths import WidthMeasurement

# Template geometry of the right side, in mm. The columns are the lower and the upper border.
_CENTRE = (12.0, -43.0, -35.5)
_SIGMAS_MM = (3.0, 4.0, 4.5)
_ENDPOINTS = np.array([[11.5, 11.5], [-46.3, -41.2], [-40.7, -31.3]])  # of the narrowest parasagittal line
_BORDER_DIRECTIONS = np.array([[1.0, 1.0], [0.4, 0.75], [-0.85, 0.35]])  # per mm of x
_SECTION_OFFSETS_MM = np.linspace(-1.25, 1.25, 6)

_LINE_OFFSETS_MM = np.array([-0.6, 0, 0.6])  # within each section
_STEP_MM = 0.1
_PROFILE_OFFSETS_MM = np.arange(-30, 26) * _STEP_MM  # outward from the predicted border
_SEARCH_RADIUS_MM = 2.0
_MAX_INTENSITY = 1.05  # relative to white matter; brighter samples are artefacts
_NEIGHBOURHOOD_OFFSETS = Grid.from_bounds((-4, -4, -4), (4, 4, 4), 1).compute_points().reshape(3, -1)
_ARTEFACT_STD = 0.07  # relative to white matter; denoised white matter has an SD of about 0.02
_MIN_BORDER_CONTRAST = 0.15  # as a fraction of the difference between white and grey matter


def _has_border(image: Volume, model: TissueModel, template_to_scan: np.ndarray, template_point: np.ndarray) -> bool:
    """Test whether `image` is darker around `template_point` where the template has no white matter."""
    points = template_point[:, None] + _NEIGHBOURHOOD_OFFSETS
    template_threshold = (TEMPLATE_TISSUE_MODEL.grey + TEMPLATE_TISSUE_MODEL.white) / 2
    is_white = sample_volume(pack.load_t1w_template(), points) > template_threshold
    intensities = sample_volume(image, apply_affine(template_to_scan, points))
    contrast = np.median(intensities[is_white]) - np.median(intensities[~is_white])
    return contrast > _MIN_BORDER_CONTRAST * (model.white - model.grey)


def _estimate_reliability(image: Volume, model: TissueModel, template_to_scan: np.ndarray, mirror: np.ndarray) -> float:
    """Return the weight of the profiles: near 1 if the peduncle's core is uniform, near 0 if an artefact crosses it."""
    core_points = apply_affine(template_to_scan, mirror * (np.array(_CENTRE)[:, None] + _NEIGHBOURHOOD_OFFSETS / 2))
    return float(1 / (1 + (sample_volume(image, core_points).std() / model.white / _ARTEFACT_STD) ** 4))


def _find_half_height_offset(profile: np.ndarray) -> float:
    """Return the offset in mm at which `profile` falls half-way from white matter to its minimum beyond the border.

    The offset is the integral of a ramp around the half height, which is less noisy than the first crossing.
    """
    white = profile[_PROFILE_OFFSETS_MM < -1.5].mean()
    contrast = white - profile[_PROFILE_OFFSETS_MM > 0].min()
    if contrast <= 0:
        return 0.0
    searched = profile[np.abs(_PROFILE_OFFSETS_MM) <= _SEARCH_RADIUS_MM]
    inside_fractions = apply_ramp(searched, white - 0.8 * contrast, white - 0.2 * contrast)
    return float((inside_fractions - 0.5).sum() * _STEP_MM)


def measure_mcp_width(image: Volume, warp: Warp, model: TissueModel, side: int) -> WidthMeasurement:
    """Measure the mean parasagittal width over 2.5 mm of the peduncle. `side` is -1 for left and 1 for right."""
    mirror = np.array([[side], [1], [1]])
    x, y, z = _CENTRE
    template_to_scan = fit_local_affine(image, model, warp, (side * x, y, z), _SIGMAS_MM)
    if not all(_has_border(image, model, template_to_scan, point) for point in (mirror * _ENDPOINTS).T):
        return WidthMeasurement.make_missing()

    # The local affine can shear the line out of the sagittal plane, so the line is projected onto that plane.
    lateral = warp.affine[:3, 0] / np.linalg.norm(warp.affine[:3, 0])
    endpoints = apply_affine(template_to_scan, mirror * _ENDPOINTS)
    endpoints -= np.outer(lateral, lateral @ (endpoints - endpoints.mean(1, keepdims=True)))
    direction = np.diff(endpoints)[:, 0] / np.linalg.norm(np.diff(endpoints))
    line_offsets = np.outer(np.cross(lateral, direction), _LINE_OFFSETS_MM)
    reliability = _estimate_reliability(image, model, template_to_scan, mirror)
    for index, outward in enumerate((-direction, direction)):
        template_points = _ENDPOINTS[:, [index]] + _BORDER_DIRECTIONS[:, [index]] * _SECTION_OFFSETS_MM
        origins = apply_affine(template_to_scan, mirror * template_points)[:, :, None] + line_offsets[:, None]
        profiles = sample_volume(image, origins.reshape(3, -1, 1) + np.outer(outward, _PROFILE_OFFSETS_MM)[:, None])
        mean_profile = np.minimum(profiles, _MAX_INTENSITY * model.white).mean(0)
        endpoints[:, index] += outward * reliability * _find_half_height_offset(mean_profile)
    return WidthMeasurement(float(np.linalg.norm(np.diff(endpoints))), endpoints)
