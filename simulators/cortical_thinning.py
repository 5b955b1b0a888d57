"""A known recession of the pial surface in an existing image, with the white surface left in place.

Each function returns the fraction of each voxel that turns to CSF per mm of recession, which is valid for depths well
below a voxel.
"""

import numpy as np
from scipy import ndimage

from bids_app.core.imaging.filters import apply_ramp, compute_gradient_magnitude, smooth_volume
from bids_app.core.imaging.sampling import sample_on_grid
from bids_app.core.imaging.volume import Volume

_FINE_VOXEL_MM = 0.6
_SURFACE_CSF_RANGE = (0.3, 0.4)  # below one half, so that the surface enters sulci that are narrower than a voxel
_POINT_SPREAD_VOXELS = 0.5  # the SD of the scanner's point spread function


def compute_isosurface_loss(tissue_fraction: Volume) -> np.ndarray:
    """Move a sharp surface, which is found on a finer grid, and blur the result as a scanner does."""
    grid = tissue_fraction.grid
    fine_grid = grid.with_spacing(_FINE_VOXEL_MM)
    fine_csf = 1 - sample_on_grid(smooth_volume(tissue_fraction, 0.5), fine_grid, extend_edges=True)
    indicator = Volume(apply_ramp(fine_csf, *_SURFACE_CSF_RANGE), fine_grid.affine)
    sigma_mm = np.sqrt((_POINT_SPREAD_VOXELS * grid.zooms.mean()) ** 2 - _FINE_VOXEL_MM**2 / 4)
    return sample_on_grid(smooth_volume(indicator.with_data(compute_gradient_magnitude(indicator)), sigma_mm), grid)


def compute_erosion_loss(tissue_fraction: Volume) -> np.ndarray:
    """Move each voxel's tissue fraction towards the lowest of its six neighbours'."""
    eroded = ndimage.grey_erosion(tissue_fraction.data, footprint=ndimage.generate_binary_structure(3, 1))
    return (tissue_fraction.data - eroded) / np.float32(tissue_fraction.grid.zooms.mean())
