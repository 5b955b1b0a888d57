"""Random deformations, and the points that a deformation maps from.

A deformation is a `Volume` that holds, at each point of the deformed head, the displacement in mm to the corresponding
point of the original.
"""

import numpy as np

from bids_app.core.imaging.filters import smooth_volume
from bids_app.core.imaging.sampling import sample_volume
from bids_app.core.imaging.volume import Grid, Volume


def compute_source_points(deformation: Volume, points: np.ndarray) -> np.ndarray:
    """Map (3, ...) `points` of the deformed head to the original, in world mm."""
    return points + sample_volume(deformation, points, extend_edges=True)


def draw_random_deformation(grid: Grid, rng: np.random.Generator, rms_mm: float, smoothness_mm: float) -> Volume:
    """Return smoothed Gaussian noise with an RMS displacement of `rms_mm`, to model anatomical variability."""
    coarse_grid = grid.with_spacing(smoothness_mm / 2.5)
    # Six voxels of padding on each side keep the edge effects of the smoothing out of the result.
    padded_noise = rng.standard_normal((3, *np.add(coarse_grid.shape, 12)), np.float32)
    field = smooth_volume(Volume(padded_noise, coarse_grid.affine), smoothness_mm).data[:, 6:-6, 6:-6, 6:-6]
    return Volume(field * np.float32(rms_mm / np.sqrt(np.mean(field**2) * 3)), coarse_grid.affine)
