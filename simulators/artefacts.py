"""Motion artefacts and signal dropout, applied to an existing image."""

import numpy as np

from bids_app.core.imaging.sampling import sample_volume
from bids_app.core.imaging.volume import Volume, apply_affine
from bids_app.simulate.artefacts import draw_random_pose


def apply_head_motion(image: Volume, pose: np.ndarray) -> Volume:
    """Resample `image` on its own grid after the head has moved by `pose`, a 4x4 matrix in world mm."""
    points = apply_affine(np.linalg.inv(pose), image.grid.compute_points())
    return image.with_data(np.maximum(sample_volume(image, points, "cubic"), 0))


def add_motion_blur(image: Volume, rng: np.random.Generator, translation_mm: float, pose_count: int = 6) -> Volume:
    """Average `image` over random poses, each shifted by `translation_mm` and rotated by half as many degrees."""
    centre = image.compute_centroid()
    total = sum(
        apply_head_motion(image, draw_random_pose(rng, translation_mm / 2, translation_mm, centre)).data
        for _ in range(pose_count)
    )
    return image.with_data(np.asarray(total) / pose_count)


def scale_slices(image: Volume, volume_index: int, axis: int, slices: np.ndarray | slice, factor: float) -> None:
    """Multiply `slices` of one volume by `factor`, in place: one slice for a dropout, alternate slices for stripes."""
    np.moveaxis(image.data[volume_index], axis, 0)[slices] *= factor
