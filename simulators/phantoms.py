"""Geometric phantoms whose true measures are known exactly."""

import numpy as np

from bids_app.core.imaging.affine import make_rotation
from bids_app.core.imaging.volume import Grid, Volume, apply_affine

_WHITE_HALF_WIDTH_MM = 1.6  # of the white matter in a gyrus
_GYRUS_HALF_HEIGHT_MM = 8.0


def make_cortex_phantom(
    thickness_mm: float, sulcal_widths_mm: tuple[float, ...], rotation_degrees: tuple[float, float, float]
) -> Volume:
    """Return CSF, grey and white fractions at 1 mm of concentric gyri under a cortex of uniform `thickness_mm`.

    `sulcal_widths_mm` gives the width of CSF in each sulcus from the centre outward; 0 is a closed sulcus.
    """
    radii = np.cumsum([0.0, *(2 * (_WHITE_HALF_WIDTH_MM + thickness_mm) + width_mm for width_mm in sulcal_widths_mm)])
    half_extent_mm = float(np.ceil(radii[-1] + _WHITE_HALF_WIDTH_MM + thickness_mm + 4))
    grid = Grid.from_bounds((-half_extent_mm,) * 3, (half_extent_mm,) * 3, 1.0)
    white, brain = np.zeros((2, *grid.shape), np.float32)
    subvoxel_offsets = (np.indices((3, 3, 3), np.float32).reshape(3, -1).T - 1) / 3
    for offset in subvoxel_offsets:
        x, y, z = apply_affine(
            make_rotation(rotation_degrees, np.zeros(3)), grid.compute_points() + offset[:, None, None, None]
        )
        r = np.hypot(x, y)
        gyrus_distance = np.hypot(
            np.abs(r[..., None] - radii).min(-1), np.maximum(np.abs(z) - _GYRUS_HALF_HEIGHT_MM, 0)
        )
        base_distance = np.hypot(np.maximum(r - radii[-1], 0), np.maximum(np.abs(z + _GYRUS_HALF_HEIGHT_MM) - 1, 0))
        white_distance = np.minimum(gyrus_distance, base_distance) - _WHITE_HALF_WIDTH_MM
        white += np.clip(0.5 - 3 * white_distance, 0, 1) / len(subvoxel_offsets)
        brain += np.clip(0.5 - 3 * (white_distance - thickness_mm), 0, 1) / len(subvoxel_offsets)
    return Volume(np.stack([1 - brain, brain - white, white]), grid.affine)
