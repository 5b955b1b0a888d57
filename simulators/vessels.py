"""An artery, added to an existing image."""

import numpy as np
from scipy import spatial, special

from bids_app.core.imaging.volume import Volume

_BLUR_MM = 0.5  # SD of the point spread function


def add_artery(image: Volume, centreline: np.ndarray, radius_mm: float, intensity: float) -> Volume:
    """Draw a tube of `intensity` around `centreline`, closely spaced world points of shape (3, point)."""
    box = image.grid.compute_bounding_box(centreline, radius_mm + 4 * _BLUR_MM)
    distances_mm = spatial.KDTree(centreline.T).query(np.moveaxis(image.grid.crop(box).compute_points(), 0, -1))[0]
    data = image.data.copy()
    data[box] += special.ndtr((radius_mm - distances_mm) / _BLUR_MM) * (intensity - data[box])
    return image.with_data(data)
