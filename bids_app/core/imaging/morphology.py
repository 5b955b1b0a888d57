"""Thresholding and binary morphology, with distances in mm."""

import numpy as np
from scipy import ndimage

from bids_app.core.imaging.volume import Volume
from bids_app.core.runtime.kernels import kernel
from bids_app.core.runtime.threads import run_in_chunks

_CACHE_BLOCK_SIZE = 4096  # elements


@kernel
def _compute_lower_envelope(
    start: int, stop: int, squared_distances: np.ndarray, stride: int, costs: np.ndarray, out: np.ndarray
) -> None:
    """Lower each element of `out` to the minimum of `squared_distances[n + step * stride] + costs[abs(step)]`."""
    length = squared_distances.shape[1]
    for row in range(start, stop):
        for block_start in range(0, length, _CACHE_BLOCK_SIZE):
            for step in range(1 - len(costs), len(costs)):
                low = max(block_start, -step * stride)
                high = min(block_start + _CACHE_BLOCK_SIZE, length, length - step * stride)
                minima = out[row, low:]
                neighbours = squared_distances[row, low + step * stride :]
                cost = costs[abs(step)]
                for n in range(high - low if step else 0):
                    # Without the added zero, LLVM emits masked stores, which take three times as long.
                    minima[n] = (neighbours[n] + cost if neighbours[n] + cost < minima[n] else minima[n]) + np.float32(
                        0
                    )


def propagate_squared_distances(squared_distances: np.ndarray, zooms: np.ndarray, max_distance_mm: float) -> np.ndarray:
    """Apply a truncated squared Euclidean distance transform, for voxels of size `zooms`.

    Each voxel becomes the minimum, over the voxels within `max_distance_mm` along each axis, of their value in
    `squared_distances` plus their squared distance from it.
    """
    for axis, zoom in enumerate(zooms):
        if zoom <= max_distance_mm:
            costs = ((np.arange(int(max_distance_mm / zoom) + 1) * zoom) ** 2).astype(np.float32)
            rows = np.ascontiguousarray(squared_distances, np.float32).reshape(
                int(np.prod(squared_distances.shape[:axis])), -1
            )
            out = rows.copy()
            run_in_chunks(
                _compute_lower_envelope, len(rows), rows, int(np.prod(squared_distances.shape[axis + 1 :])), costs, out
            )
            squared_distances = out.reshape(squared_distances.shape)
    return squared_distances


def dilate_mask(mask: Volume, radius_mm: float) -> Volume:
    """Dilate `mask` by a ball of radius `radius_mm`."""
    max_distance_mm = radius_mm * (1 + 1e-6)
    squared_distances = propagate_squared_distances(
        np.where(mask.data, 0, np.float32(1e9)), mask.grid.zooms, max_distance_mm
    )
    return mask.with_data(squared_distances <= max_distance_mm**2)


def erode_mask(mask: Volume, radius_mm: float) -> Volume:
    """Erode `mask` by a ball of radius `radius_mm`. The edge of the grid does not erode a structure that it cuts."""
    return mask.with_data(~dilate_mask(mask.with_data(~mask.data), radius_mm).data)


def find_largest_component(mask: np.ndarray) -> np.ndarray:
    """Return the mask of the largest face-connected component of `mask`."""
    components, _ = ndimage.label(mask)
    return components == 1 + np.argmax(np.bincount(components.ravel(), minlength=2)[1:])


def compute_otsu_threshold(values: np.ndarray) -> float:
    """Compute Otsu's threshold. The brightest 1% of `values` are excluded, so that they cannot form a class."""
    counts, edges = np.histogram(values, 128, (float(values.min()), float(np.percentile(values, 99))))
    cumulative_count = np.cumsum(counts, dtype=float)
    cumulative_moment = np.cumsum(counts * edges[:-1].astype(float))
    between_class_variance = (
        cumulative_moment[-1] * cumulative_count - cumulative_count[-1] * cumulative_moment
    ) ** 2 / np.maximum(cumulative_count * (cumulative_count[-1] - cumulative_count), 1)
    return float(edges[np.argmax(between_class_variance) + 1])
