"""Segmentation of the midbrain, pons and medulla: the scan gives their surface, and the warp their boundaries."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy import ndimage

from bids_app.core.atlases import labels, pack
from bids_app.core.atlases.landmarks import (
    BRAINSTEM_LANDMARKS,
    INFERIOR_COLLICULUS_MIN_Z_MM,
    compute_height_above_notch,
    compute_height_above_plane,
)
from bids_app.core.atlases.regions import SIDES
from bids_app.core.imaging.filters import apply_ramp, compute_masked_local_mean
from bids_app.core.imaging.morphology import dilate_mask, erode_mask, find_largest_component
from bids_app.core.imaging.sampling import sample_on_grid, sample_volume
from bids_app.core.imaging.volume import Grid, Volume
from bids_app.core.imaging.warp import Warp
from bids_app.participant.anat.scp import ScpMeasurement
from bids_app.participant.anat.tissues import CSF, WHITE, TissueModel, load_template_fractions

BRAINSTEM_PARTS = ("midbrain", "pons", "medulla", "scp")

_BOUNDS_MM = np.array([[-26.0, 26.0], [-58.0, -2.0], [-70.0, 6.0]])
_MEDULLA_LENGTH_MM = 15  # at the template's head size; skull stripping often truncates the medulla just below this
_MEDULLA_POINTS = Grid.from_bounds((-6, -44, -56), (6, -34, -38), 2).compute_points().reshape(3, -1)
# Tissue that lies further outside the template's surface than this, in voxels, is an artery or a nerve.
_SURFACE_DISTANCE_RANGE = (1.5, 3.0)
_SULCUS_DISTANCE_RANGE = (0.5, 2.0)  # where the basilar artery can lie against the pons
_SULCUS_HALF_WIDTH_MM = 4
_INTERIOR_DEPTH_MM = 2.5
_LOCAL_INTENSITY_SIGMA_MM = 4
_CISTERN_PERCENTILE = 35  # below the vessels, nerves and partial volume
_MAX_CISTERN_BRIGHTENING = 0.3  # from CSF toward grey matter; narrow cisterns hold no pure CSF
_BORDER_INTENSITY_RANGE = (0.2, 0.8)  # between CSF and the local tissue, at tissue fractions of 0 and 1
_MAX_RELATIVE_INTENSITY = 1.3  # to the local tissue; only flowing blood is brighter


@dataclass(frozen=True, eq=False)
class BrainstemSegmentation:
    """The parts of the brainstem, with channels in the order of `BRAINSTEM_PARTS` and, within each, of `SIDES`."""

    fractions: Volume
    volumes_mm3: np.ndarray  # NaN for a peduncle whose borders were not found


def make_brainstem_template_mask(white_labels: Volume) -> Volume:
    """Return the mask of where the brainstem can lie, from the white-matter channel of the Neuromorphometrics atlas.

    That atlas labels the anterior midbrain as ventral diencephalon, together with the hypothalamus and the geniculate
    bodies, which this mask excludes. The mask extends into the cisterns, so the scan's own tissue defines the surface.
    """
    x, y, z = white_labels.grid.compute_points()
    behind_hypothalamus = y <= np.where(np.abs(x) < 6, -12, -9)
    medial_to_geniculate = np.abs(x) <= np.where(z > -13, np.minimum(20, 20 + 0.55 * (y + 16)), 20)
    anterior_midbrain = np.isin(white_labels.data, labels.VENTRAL_DC) & behind_hypothalamus & medial_to_geniculate
    return white_labels.with_data(anterior_midbrain | (white_labels.data == labels.BRAINSTEM))


@cache
def _load_template_weights() -> Volume:
    """Return four template maps.

    They are the weight with which tissue belongs to the brainstem, without the SCP; the template's own brainstem; its
    interior; and the cisterns around it.
    """
    box = pack.load_t1w_template().grid.compute_bounding_box(_BOUNDS_MM)
    region = make_brainstem_template_mask(pack.load_atlas("Neuromorphometrics").labels.get_channel(WHITE).crop(box))
    is_tissue = load_template_fractions().data[CSF][box] < 0.5
    surface_distance = ndimage.distance_transform_edt(~find_largest_component(region.data & is_tissue))
    x, y, z = region.grid.compute_points()
    in_basilar_sulcus = (np.abs(x) <= _SULCUS_HALF_WIDTH_MM) & (y > -30) & (z > -51) & (z < -23)
    weight = region.data * np.where(
        in_basilar_sulcus,
        1 - apply_ramp(surface_distance, *_SULCUS_DISTANCE_RANGE),
        1 - apply_ramp(surface_distance, *_SURFACE_DISTANCE_RANGE),
    )
    weight *= ~pack.load_atlas("Infratentorial").make_mask("scp").data[box]
    interior_mask = region.data & erode_mask(region.with_data(is_tissue), _INTERIOR_DEPTH_MM).data
    cistern_mask = (
        (surface_distance >= 2) & (surface_distance <= 4) & ~is_tissue & pack.load_intracranial_mask().data[box]
    )
    return region.with_data(np.stack([weight, surface_distance <= 1, interior_mask, cistern_mask], dtype=np.float32))


def _get_oba_direction() -> np.ndarray:
    return np.subtract(BRAINSTEM_LANDMARKS["upper_notch"], BRAINSTEM_LANDMARKS["tectum_lower_edge"])


def _compute_height_above_medulla(template_points: np.ndarray) -> np.ndarray:
    return compute_height_above_plane(
        template_points, np.array(BRAINSTEM_LANDMARKS["lower_notch"]), _get_oba_direction()
    )


def compute_plane_fractions(template_points: np.ndarray, medulla_depths_mm: np.ndarray | None = None) -> np.ndarray:
    """Return the fractions of a 1 mm voxel that lie between the boundaries of the midbrain, pons and medulla.

    `template_points` and the result have shape (3, ...). `medulla_depths_mm` is each point's distance below the pons,
    at the template's head size; by default it is measured on the template.
    """
    fossa, tectum_top, notch, tectum_bottom = (
        np.array(BRAINSTEM_LANDMARKS[name])
        for name in ("fossa_top", "tectum_upper_edge", "upper_notch", "tectum_lower_edge")
    )
    height_above_medulla = _compute_height_above_medulla(template_points)
    heights = [
        compute_height_above_plane(template_points, fossa, fossa - tectum_top),
        # Oba's line is midsagittal. Beside the midline it would cut through the inferior colliculi.
        np.maximum(
            compute_height_above_notch(template_points, notch, tectum_bottom),
            template_points[2] - INFERIOR_COLLICULUS_MIN_Z_MM,
        ),
        height_above_medulla,
        _MEDULLA_LENGTH_MM - (-height_above_medulla if medulla_depths_mm is None else medulla_depths_mm),
    ]
    fractions_above = apply_ramp(np.stack(heights), -0.5, 0.5)
    return fractions_above[1:] * (1 - fractions_above[:-1])


def _compute_medulla_depths(warp: Warp, scan_points: np.ndarray) -> np.ndarray:
    """Return the distance of `scan_points` below the pons, scaled to the template's head size.

    No edge marks the lower end of the medulla, so the warp cannot locate it.
    """
    reference_points = np.vstack([warp.map_forward(_MEDULLA_POINTS), np.ones(_MEDULLA_POINTS.shape[1])])
    plane = np.linalg.lstsq(reference_points.T, _compute_height_above_medulla(_MEDULLA_POINTS))[0]
    plane /= np.linalg.norm(plane[:3]) * np.cbrt(np.linalg.det(warp.affine))
    return -(np.tensordot(plane[:3], scan_points, 1) + plane[3]).astype(np.float32)


def _estimate_tissue_fraction(image: Volume, model: TissueModel, template_weights: np.ndarray) -> np.ndarray:
    """Return the fraction of brainstem tissue, relative to its own local intensity, without vessels and nerves.

    `template_weights` is `_load_template_weights()` at each voxel. The interior is tissue whatever its intensity, since
    pulsating arteries cast bright and dark ghosts across it. Ghosts also brighten the cisterns, so the
    intensity of CSF is local too.
    """
    weight, template_tissue, interior, cisterns = template_weights
    cistern_intensities = image.data[(cisterns > 0.5) & (image.data > 0)]
    csf = np.percentile(cistern_intensities, _CISTERN_PERCENTILE) if cistern_intensities.size else model.csf
    csf = min(float(csf), model.csf + _MAX_CISTERN_BRIGHTENING * (model.grey - model.csf))
    is_tissue = image.data > (model.csf + model.grey) / 2
    local_intensity = compute_masked_local_mean(image, interior * is_tissue, _LOCAL_INTENSITY_SIGMA_MM)
    relative_intensity = (image.data - csf) / (np.maximum(local_intensity, model.grey) - csf)
    fraction = apply_ramp(relative_intensity, *_BORDER_INTENSITY_RANGE)
    vessel_mask = dilate_mask(image.with_data(relative_intensity > _MAX_RELATIVE_INTENSITY), 1.5).data
    fraction = weight * np.maximum(fraction * np.where(vessel_mask, template_tissue, 1), interior)
    core_mask = find_largest_component(erode_mask(image.with_data(fraction > 0.5), 1.1).data)
    return fraction * dilate_mask(image.with_data(core_mask), 3.1).data


def segment_brainstem(
    image: Volume, model: TissueModel, warp: Warp, scp_by_side: Mapping[str, ScpMeasurement]
) -> BrainstemSegmentation:
    """Segment a denoised and bias-corrected `image` that is on a 1 mm grid."""
    template_weights = _load_template_weights()
    region_points = template_weights.get_channel(0).find_nonzero_points()[:, ::11]
    image = image.crop(image.grid.compute_bounding_box(warp.map_forward(region_points), 10))
    scan_points = image.grid.compute_points()
    template_points = warp.map_backward(scan_points)
    scp_fractions = np.stack([sample_on_grid(scp_by_side[side].fraction, image.grid) for side in SIDES])
    tissue_fraction = np.minimum(
        _estimate_tissue_fraction(image, model, sample_volume(template_weights, template_points)),
        np.maximum(1 - scp_fractions.sum(0), 0),
    )
    part_fractions = tissue_fraction * compute_plane_fractions(
        template_points, _compute_medulla_depths(warp, scan_points)
    )
    right_fraction = apply_ramp(template_points[0], -0.5, 0.5)
    fractions = np.stack([part * side for part in part_fractions for side in (1 - right_fraction, right_fraction)])
    volumes_mm3 = fractions.sum((1, 2, 3), dtype=float) * image.grid.voxel_volume
    return BrainstemSegmentation(
        image.with_data(np.vstack([fractions, scp_fractions])),
        np.append(volumes_mm3, [scp_by_side[side].volume_mm3 for side in SIDES]),
    )
