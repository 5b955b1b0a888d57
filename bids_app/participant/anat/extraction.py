"""Refinement of the brain envelope by the connectivity of tissue, where the whole-head warp has misplaced it."""

import numpy as np
from scipy import ndimage

from bids_app.core.atlases.landmarks import FORAMEN_MAGNUM_Z_MM
from bids_app.core.imaging.filters import smooth_volume
from bids_app.core.imaging.morphology import dilate_mask, erode_mask
from bids_app.core.imaging.sampling import resample_volume, sample_on_grid, sample_volume
from bids_app.core.imaging.volume import Volume
from bids_app.core.imaging.warp import Warp
from bids_app.participant.anat.tissues import TissueModel

# Depths inside the envelope that marrow and scalp do not reach.
_SEED_DEPTH_MM = 6
_CEREBRAL_SEED_DEPTH_MM = 10
# These are steps of 1 mm.
_GROWTH_STEP_COUNT = 16  # limits a leak through a gap in the skull
_ATTACHMENT_STEP_COUNT = 6
_MARROW_STEP_COUNT = 10

_CORD_HALF_WIDTH_MM = 14
_NORMAL_SMOOTHING_MM = 6
_VALLEY_OFFSETS_MM = (1.5, 3)
# These two are relative to the intensity of white matter.
_MIN_VALLEY_DEPTH = 0.08
_MAX_RELATIVE_INTENSITY = 1.25  # fat and arteries are brighter


def _is_near_cerebellum_or_brainstem(template_points: np.ndarray) -> np.ndarray:
    x, y, z = template_points
    return ((y > -90) & (y < -30) & (z < -22)) | ((np.abs(x) < 25) & (y > -60) & (y < 10) & (z < 5))


def _measure_valley_depths(image: Volume, mask: np.ndarray, envelope: Volume) -> np.ndarray:
    """Return by how much each voxel of `mask` is darker than both of its sides along the normal of `envelope`."""
    points = image.with_data(mask).find_nonzero_points()
    voxel_gradient = envelope.with_data(np.array(np.gradient(smooth_volume(envelope, _NORMAL_SMOOTHING_MM).data)))
    normals = np.linalg.inv(envelope.affine[:3, :3]).T.astype(np.float32) @ sample_volume(voxel_gradient, points)
    normals /= np.linalg.norm(normals, axis=0) + np.float32(1e-9)
    inner, outer = (
        np.max([sample_volume(image, points + sign * offset_mm * normals) for offset_mm in _VALLEY_OFFSETS_MM], axis=0)
        for sign in (1, -1)
    )
    return np.minimum(inner, outer) - image.data[mask]


def refine_envelope(envelope: Volume, image: Volume, model: TissueModel, warp: Warp, voxel_mm: float) -> Volume:
    """Return `envelope` with the tissue that a thick path connects to its interior, and without detached marrow.

    `image` is denoised and bias-corrected, on a 1 mm grid. `voxel_mm` is the longest side of its acquired voxel: the
    larger that is, the more partial volume conceals the dark layer of CSF and bone. `warp` is the whole-head warp.
    """

    def upsample_mask(mask: np.ndarray) -> np.ndarray:
        return sample_on_grid(envelope.with_data(mask), image.grid) > 0.5

    blur = float(np.clip(voxel_mm - 1.25, 0, 1))
    radius_mm = 2 + 1.4 * blur
    template_points = warp.map_backward(envelope.grid.compute_points())
    is_cerebral = ~_is_near_cerebellum_or_brainstem(template_points)
    envelope_mask = envelope.with_data(envelope.data > 0.5)
    inner_mask = erode_mask(envelope_mask, _SEED_DEPTH_MM).data
    interior_mask = upsample_mask(
        np.where(is_cerebral, erode_mask(envelope_mask, _CEREBRAL_SEED_DEPTH_MM).data, inner_mask)
    )

    # Where cortex touches a thin inner table, the table is only a valley between cortex and marrow. The cerebellum's
    # fissures are such valleys too, so only the cerebrum is searched for them.
    bright_mask = image.data > model.csf + (0.7 + 0.15 * blur) * (model.grey - model.csf)
    shell_mask = bright_mask & ~interior_mask & upsample_mask(is_cerebral & dilate_mask(envelope_mask, 8).data)
    bright_mask[shell_mask] = _measure_valley_depths(image, shell_mask, envelope) < _MIN_VALLEY_DEPTH * model.white
    tissue_mask = bright_mask & (image.data < _MAX_RELATIVE_INTENSITY * model.white)
    core_mask = erode_mask(image.with_data(tissue_mask), radius_mm).data
    grown = image.with_data(
        ndimage.binary_dilation(core_mask & interior_mask, iterations=_GROWTH_STEP_COUNT, mask=core_mask)
    )
    brain = dilate_mask(grown, radius_mm + 1.2)

    # Thin gyri and folia have no core, but unlike marrow most are continuous with the brain. Those that are not still
    # differ from marrow, which extends beyond the envelope or is brighter than tissue.
    attached_mask = ndimage.binary_dilation(
        dilate_mask(grown, radius_mm).data | (interior_mask & tissue_mask),
        iterations=_ATTACHMENT_STEP_COUNT,
        mask=tissue_mask,
    )
    detached_mask = erode_mask(image.with_data(bright_mask), 1.1).data & ~attached_mask & ~interior_mask
    marrow_seeds = detached_mask & ~upsample_mask(inner_mask) & ~(tissue_mask & upsample_mask(envelope_mask.data))
    marrow_mask = ndimage.binary_dilation(marrow_seeds, iterations=_MARROW_STEP_COUNT, mask=detached_mask)
    marrow = dilate_mask(image.with_data(marrow_mask), 2.1)
    brain_fraction, marrow_fraction = resample_volume(
        image.with_data(np.stack([brain.data, marrow.data])), envelope.grid
    ).data
    x, _, z = template_points
    brain_fraction[(np.abs(x) < _CORD_HALF_WIDTH_MM) & (z < FORAMEN_MAGNUM_Z_MM)] = 0
    return envelope.with_data(np.maximum(envelope.data * (1 - marrow_fraction), brain_fraction))
