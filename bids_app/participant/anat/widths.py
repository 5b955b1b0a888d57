"""Widths of the third ventricle and the frontal horns, between edges that are detected in the scan.

Each width combines many adjacent lines, which are defined on the template and mapped to the scan by the warp.
"""

from dataclasses import dataclass
from itertools import product

import numpy as np
from scipy import ndimage

from bids_app.core.imaging.filters import apply_ramp
from bids_app.core.imaging.sampling import sample_volume
from bids_app.core.imaging.volume import Volume
from bids_app.core.imaging.warp import Warp
from bids_app.participant.anat.local_frame import linearise_warp
from bids_app.participant.anat.tissues import TissueModel

_STEP_MM = 0.1  # between the samples of a profile
# The anterior, middle and posterior positions in the third ventricle, as template (y, z), and the lines around each.
_THIRD_VENTRICLE_POSITIONS = ((-4, -4), (-12, -3), (-19, -2))
_LINE_OFFSETS_MM = tuple(product((-1.5, -0.5, 0.5, 1.5), (-1, 0, 1)))
_THIRD_VENTRICLE_WINDOW = ((0.0, -12.0, -3.0), (8.0, 8.0, 6.0))  # centre and SDs, in template mm


@dataclass(frozen=True, eq=False)
class WidthMeasurement:
    """A width, with one representative line for display."""

    width_mm: float  # NaN if no edges were detected
    endpoints: np.ndarray  # (3, 2), in the scan's world coordinates

    @classmethod
    def make_missing(cls) -> WidthMeasurement:
        return cls(np.nan, np.full((3, 2), np.nan))


def _sample_profiles(
    image: Volume, warp: Warp, template_centres: list, half_length_mm: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the world points, of shape (3, line, sample), and the intensities along lines from left to right."""
    centres = warp.map_forward(np.array(template_centres, np.float32).T)
    # The inverse transpose keeps the direction normal to the structure's surfaces.
    direction = np.linalg.inv(warp.affine[:3, :3]).T[:, 0]
    step_count = round(half_length_mm / _STEP_MM)
    offsets_mm = np.arange(-step_count, step_count + 1) * _STEP_MM
    points = centres[:, :, None] + np.outer(direction / np.linalg.norm(direction), offsets_mm)[:, None]
    return points, sample_volume(image.crop(image.grid.compute_bounding_box(points, 8)), points, "cubic")


def _summarise_widths(points: np.ndarray, edge_indices: np.ndarray, percentile: float = 50) -> WidthMeasurement:
    """Return a `percentile` of the widths between `edge_indices`, of shape (line, 2); NaN if most lines have none."""
    widths_mm = np.diff(edge_indices)[:, 0] * _STEP_MM
    if np.isnan(widths_mm).mean() > 0.5:
        return WidthMeasurement.make_missing()
    width_mm = float(np.nanpercentile(widths_mm, percentile))
    line_index = np.nanargmin(np.abs(widths_mm - width_mm))
    return WidthMeasurement(width_mm, points[:, line_index, np.rint(edge_indices[line_index]).astype(int)])


def _find_equivalent_width_edges(csf_fraction: np.ndarray, search_radius: int) -> tuple[float, float]:
    """Return the edge indices of a band of pure CSF with the same integral and centroid as the profile's central peak.

    A narrow ventricle never reaches the intensity of CSF, so its width at half height would measure the scanner's blur.
    """
    middle_index = len(csf_fraction) // 2
    start = middle_index - search_radius
    components, _ = ndimage.label(csf_fraction > 0.1)
    component_id = components[start + np.argmax(csf_fraction[start : start + 2 * search_radius + 1])]
    if not component_id:
        return middle_index, middle_index
    peak = csf_fraction * (components == component_id)
    centroid = np.average(np.arange(len(csf_fraction)), weights=peak)
    return centroid - peak.sum() / 2, centroid + peak.sum() / 2


def measure_third_ventricle_width(image: Volume, warp: Warp, model: TissueModel) -> WidthMeasurement:
    """Measure the mean of the anterior, middle and posterior widths, at the level of the commissures."""
    centres = [(0, y + dy, z + dz) for (y, z), (dy, dz) in product(_THIRD_VENTRICLE_POSITIONS, _LINE_OFFSETS_MM)]
    smooth_warp = Warp.from_affine(linearise_warp(warp, *_THIRD_VENTRICLE_WINDOW))
    points, profiles = _sample_profiles(image, smooth_warp, centres, 11)
    wall_intensity = model.grey + 0.35 * (model.white - model.grey)  # grey matter that is slightly brighter than cortex
    csf_fractions = 1 - apply_ramp(profiles, model.csf + 0.05 * (wall_intensity - model.csf), wall_intensity)
    edge_indices = np.array([_find_equivalent_width_edges(profile, 15) for profile in csf_fractions]).clip(
        0, profiles.shape[1] - 1
    )
    return WidthMeasurement(
        float(np.diff(edge_indices).mean() * _STEP_MM), _summarise_widths(points, edge_indices).endpoints
    )


def measure_frontal_horn_width(
    image: Volume, warp: Warp, csf_threshold: float, ventricle_mask: Volume
) -> WidthMeasurement:
    """Measure the maximum width across both frontal horns.

    A sample is ventricular if it is below `csf_threshold` and within `ventricle_mask`, which is on the template.
    """
    centres = [(0, y, z) for y, z in product(range(14, 35), range(21))]
    points, profiles = _sample_profiles(image, warp, centres, 40)
    mask_values = sample_volume(ventricle_mask, warp.map_backward(points[:, :, ::10])).repeat(10, axis=1)[
        :, : profiles.shape[1]
    ]
    is_ventricle = (profiles < csf_threshold) & (mask_values > 0.5)
    if not is_ventricle.any():
        return WidthMeasurement.make_missing()
    edge_indices = np.column_stack(
        [is_ventricle.argmax(1), is_ventricle.shape[1] - 1 - is_ventricle[:, ::-1].argmax(1)]
    ).astype(float)
    edge_indices[~is_ventricle.any(1)] = 0
    return _summarise_widths(points, edge_indices, percentile=98)
