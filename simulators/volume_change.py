"""A known change in the volume of one region of an existing image."""

import numpy as np

from bids_app.core.imaging.poisson import build_volume_change_deformation
from bids_app.core.imaging.sampling import sample_volume
from bids_app.core.imaging.volume import Volume
from bids_app.simulate.deform import compute_source_points


def simulate_volume_change(
    image: Volume, region: Volume, compensating_fraction: np.ndarray, ratio: float, radius_mm: float = 6.0
) -> tuple[Volume, float]:
    """Scale the volume of `region` by about `ratio`, and return the deformed image and the ratio achieved.

    `region` holds voxel fractions on any grid. `compensating_fraction`, on the grid of `region`, and `radius_mm` are
    passed to `build_volume_change_deformation`.
    """
    log_ratio = np.log(ratio)
    for _ in range(2):  # partial volume at the region's edge makes the first iteration undershoot
        deformation = build_volume_change_deformation(
            region.with_data(np.float32(log_ratio) * region.data), compensating_fraction, radius_mm
        )
        actual_ratio = sample_volume(region, region.grid.compute_points() + deformation.data).sum() / region.data.sum()
        log_ratio *= np.log(ratio) / np.log(actual_ratio)
    deformed_data = sample_volume(
        image, compute_source_points(deformation, image.grid.compute_points()), "cubic", extend_edges=True
    )
    return image.with_data(np.maximum(deformed_data, 0)), float(actual_ratio)
