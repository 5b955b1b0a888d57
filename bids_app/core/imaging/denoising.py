"""Non-local means denoising of one volume (Coupé et al. 2008), and the estimate of its noise."""

from itertools import product

import numpy as np
from scipy import stats

from bids_app.core.imaging.volume import Volume
from bids_app.core.runtime.kernels import finite_kernel
from bids_app.core.runtime.threads import run_in_chunks

_SEARCH_RADIUS = 2  # in voxels along each axis
_SEARCH_OFFSETS = np.array(
    [
        offset
        for offset in product(range(-_SEARCH_RADIUS, _SEARCH_RADIUS + 1), repeat=3)
        if 0 < np.dot(offset, offset) < 6
    ]
)
_PATCH_VOXEL_COUNT = 27
_PADDING = _SEARCH_RADIUS + 1
# The patch distances at weights of 1 and 0, as multiples of their expectation for equal signal.
_DISTANCE_RANGE = (0.8, 2.4)
_UNIFORM_PERCENTILE = 15
_BLOCK_SIZE = 2048  # voxels, few enough that the rows which a block reads stay in the CPU cache


@finite_kernel
def _average_similar_voxels(
    start: int, stop: int, padded: np.ndarray, offsets: np.ndarray, max_distance: float, slope: float, out: np.ndarray
) -> None:
    """Denoise the planes `start:stop` of the unpadded image into `out`, which has the shape of `padded`.

    The image is addressed as one flat array, and `offsets` are flat too, so that every loop is vectorised.
    """
    row_stride = padded.shape[2]
    plane_stride = padded.shape[1] * row_stride
    values = padded.ravel()
    margin = row_stride + 1
    plane_sums = np.empty(_BLOCK_SIZE + 2 * margin, np.float32)
    column_sums = np.empty(_BLOCK_SIZE + 2, np.float32)
    weighted_sum = np.empty(_BLOCK_SIZE, np.float32)
    weight_sum = np.empty(_BLOCK_SIZE, np.float32)
    border = _PADDING * margin
    end = (stop + _PADDING) * plane_stride - border
    for block_start in range((start + _PADDING) * plane_stride + border, end, _BLOCK_SIZE):
        length = min(_BLOCK_SIZE, end - block_start)
        centre = values[block_start:]
        for n in range(length):
            weighted_sum[n] = centre[n]
            weight_sum[n] = 1
        first = block_start - margin
        a0, a1, a2 = values[first - plane_stride :], values[first:], values[first + plane_stride :]
        for offset in offsets:
            other = first + offset
            b0, b1, b2 = values[other - plane_stride :], values[other:], values[other + plane_stride :]
            for n in range(length + 2 * margin):
                d0, d1, d2 = a0[n] - b0[n], a1[n] - b1[n], a2[n] - b2[n]
                plane_sums[n] = d0 * d0 + d1 * d1 + d2 * d2
            middle, last = plane_sums[row_stride:], plane_sums[2 * row_stride :]
            for n in range(length + 2):
                column_sums[n] = plane_sums[n] + middle[n] + last[n]
            middle, last, neighbours = column_sums[1:], column_sums[2:], values[block_start + offset :]
            for n in range(length):
                similarity = (max_distance - column_sums[n] - middle[n] - last[n]) * slope
                similarity = min(max(similarity, np.float32(0)), np.float32(1))
                weighted_sum[n] += similarity * similarity * neighbours[n]
                weight_sum[n] += similarity * similarity
        target = out.ravel()[block_start:]
        for n in range(length):
            target[n] = weighted_sum[n] / weight_sum[n]


def denoise_volume(image: Volume, noise_std: float) -> Volume:
    """Replace each voxel by the mean of its neighbours whose 3 x 3 x 3 patches are equal to its own within the noise.

    Voxels that are zero, such as those outside a skull-stripped brain, remain zero.
    """
    if not noise_std > 0:
        return image
    padded = np.pad(image.data.astype(np.float32, copy=False), _PADDING, "reflect")
    min_distance, max_distance = 2 * _PATCH_VOXEL_COUNT * noise_std**2 * np.array(_DISTANCE_RANGE)
    out = np.empty_like(padded)
    run_in_chunks(
        _average_similar_voxels,
        len(image.data),
        padded,
        _SEARCH_OFFSETS @ (np.array(padded.strides) // padded.itemsize),
        np.float32(max_distance),
        np.float32(1 / (max_distance - min_distance)),
        out,
    )
    return image.with_data(out[(slice(_PADDING, -_PADDING),) * 3] * (image.data != 0))


def estimate_noise_std(image: Volume, points: np.ndarray) -> float:
    """Estimate the SD of the noise from the voxels at those of the world `points` whose surroundings are most uniform.

    Each voxel is compared with six neighbours about 2 mm away, because interpolation and a scanner's filters correlate
    the noise of adjacent voxels. Uniformity is that of other voxels, so that the selection does not favour low noise.
    """
    lags = np.maximum(np.rint(2 / image.grid.zooms), 1).astype(int)[:, None]
    indices = image.grid.to_voxel_indices(points)
    indices = indices[:, ((indices >= lags) & (indices < np.array(image.grid.shape)[:, None] - lags)).all(0)]

    def sample_neighbours(offsets: np.ndarray) -> np.ndarray:
        return image.data[*(indices[:, None] + (lags * offsets.T)[:, :, None])]

    offsets = np.array(list(product((-1, 0, 1), repeat=3)))
    step_counts = np.abs(offsets).sum(1)
    residuals = image.data[*indices] - sample_neighbours(offsets[step_counts == 1]).mean(0)
    surroundings = sample_neighbours(offsets[step_counts > 1])
    variation = surroundings.std(0) / np.maximum(surroundings.mean(0), 1e-9)
    if not variation.any():
        return 0.0
    is_uniform = (variation > 0) & (variation <= np.percentile(variation[variation > 0], _UNIFORM_PERCENTILE))
    return float(stats.median_abs_deviation(residuals[is_uniform], scale="normal") / np.sqrt(7 / 6))
