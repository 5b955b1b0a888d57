"""The brain envelope: the template's intracranial mask, warped to the scan and extended to the brain's own edge.

The template's skull is dark. If a scan has bright marrow, which is common in older participants, registration aligns
the template's scalp with the marrow and the warped mask ends inside the brain. The edge in the cranial vault is
therefore also detected in the scan. The envelope shrinks with the brain, so it is suitable for skull stripping but
not for measuring intracranial volume.
"""

from functools import cache

import numpy as np
from scipy import ndimage

from bids_app.core.atlases import pack
from bids_app.core.atlases.landmarks import is_in_cranial_vault
from bids_app.core.imaging.filters import apply_ramp
from bids_app.core.imaging.sampling import sample_volume
from bids_app.core.imaging.volume import Volume, apply_affine
from bids_app.core.imaging.warp import Warp

_RAY_ORIGIN = np.array([0, -20, 5], np.float32)  # template coordinates
# Both axes of a stereographic projection of the ray directions, viewed from above. Rays end about 5 mm apart.
_PROJECTION_AXIS = np.linspace(-1.3, 1.3, 66)
_DEPTHS_MM = np.arange(-14.0, 15.0)  # outward from the template's intracranial surface
_MIN_TABLE_RISE = 1.3  # the ratio of marrow or scalp to the inner table, after smoothing


@cache
def _make_template_rays() -> tuple[np.ndarray, np.ndarray]:
    """Return the rays' template points, of shape (3, u, v, depth), and the intracranial radius along each ray."""
    u, v = np.meshgrid(_PROJECTION_AXIS, _PROJECTION_AXIS, indexing="ij")
    directions = (np.array([2 * u, 2 * v, 1 - u * u - v * v]) / (1 + u * u + v * v))[..., None]
    origin = _RAY_ORIGIN[:, None, None, None]
    radii = sample_volume(pack.load_intracranial_mask(), origin + directions * np.arange(0.5, 120)).sum(-1)
    return (origin + directions * (radii[..., None] + _DEPTHS_MM)).astype(np.float32), radii


def _locate_brain_edge(intensities: np.ndarray, warped_mask_depths: np.ndarray) -> np.ndarray:
    """Return for each ray a depth in mm that is just outside the brain, and not beyond the darkest layer.

    `intensities` has shape (u, v, depth), and `warped_mask_depths` is where each ray leaves the warped mask. Smoothing
    across rays removes the sulci, so the darkest layer is the first pronounced minimum.
    """
    profiles = ndimage.gaussian_filter(intensities, (1.5, 1.5, 0), mode="nearest")
    running_max = np.maximum.accumulate(profiles, axis=-1)
    minimum_index = np.argmax((np.diff(profiles, append=np.inf) > 0) & (profiles < 0.65 * running_max), axis=-1)
    # A thin inner table is only a shallow minimum, and the next pronounced one is the air beyond the scalp.
    is_past_table = np.logical_or.accumulate(profiles > _MIN_TABLE_RISE * np.minimum.accumulate(profiles, -1), -1)
    table_index = np.where(is_past_table, np.inf, profiles).argmin(-1)
    minimum_index = ndimage.median_filter(np.minimum(minimum_index, table_index), 7)[..., None]
    minimum, maximum = (np.take_along_axis(values, minimum_index, -1) for values in (profiles, running_max))
    is_brain = (profiles > minimum + 0.2 * (maximum - minimum)) & (np.arange(len(_DEPTHS_MM)) < minimum_index)
    edge_depths = np.where(is_brain, _DEPTHS_MM, _DEPTHS_MM[0]).max(-1) + 0.75
    # The edge moves with atrophy, so add a margin only where the warped mask clearly ends inside it.
    edge_depths += np.clip(edge_depths - warped_mask_depths, 0, 1.5)
    return ndimage.gaussian_filter(np.minimum(edge_depths, _DEPTHS_MM[minimum_index[..., 0]]), 1)


def estimate_brain_envelope(head: Volume, warp: Warp, is_skull_stripped: bool) -> Volume:
    """Return the fraction of each voxel inside the envelope, on the 2 mm grid of `head`, cropped to the brain."""
    grid = head.grid.crop(
        head.grid.compute_bounding_box(warp.map_forward(pack.load_intracranial_points()), margin_mm=15)
    )
    envelope = sample_volume(pack.load_intracranial_mask(), warp.map_backward(grid.compute_points()))
    if not is_skull_stripped:
        ray_points, template_radii = _make_template_rays()
        # Use only the affine, because the warp may have aligned a sulcus with the template's skull.
        ray_points = apply_affine(warp.affine, ray_points)
        warped_mask_depths = sample_volume(Volume(envelope, grid.affine), ray_points).sum(-1) + _DEPTHS_MM[0] - 0.5
        edge_radii = template_radii + _locate_brain_edge(sample_volume(head, ray_points), warped_mask_depths)
        template_points = apply_affine(np.linalg.inv(warp.affine), grid.compute_points())
        vault_mask = is_in_cranial_vault(template_points)
        offsets = template_points[:, vault_mask] - _RAY_ORIGIN[:, None]
        voxel_radii = np.linalg.norm(offsets, axis=0)
        projected = offsets[:2] / (voxel_radii + offsets[2] + 1e-6)
        ray_indices = (projected - _PROJECTION_AXIS[0]) / (_PROJECTION_AXIS[1] - _PROJECTION_AXIS[0])
        distance_inside = ndimage.map_coordinates(edge_radii, ray_indices, order=1, mode="nearest") - voxel_radii
        envelope[vault_mask] = np.maximum(envelope[vault_mask], apply_ramp(distance_inside, -1, 1))
    return Volume(envelope, grid.affine)
