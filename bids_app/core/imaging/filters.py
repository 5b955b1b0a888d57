"""Separable convolution and the filters built on it. Images are extended by repeating their edge values."""

import numpy as np

from bids_app.core.imaging.volume import Volume
from bids_app.core.runtime.kernels import inline_kernel, kernel
from bids_app.core.runtime.threads import run_in_chunks


@kernel
def _sum_weighted_slices(source: np.ndarray, offsets: np.ndarray, weights: np.ndarray, out: np.ndarray) -> None:
    """Write to `out` the weighted sum of an odd number of slices of `source`, which start at `offsets`.

    Up to four slices are added per pass over `out`, always in order.
    """
    tap_count = len(weights)
    first_slice = source[offsets[0] :]
    first_weight = weights[0]
    if tap_count % 4 == 3:
        a = source[offsets[1] :]
        b = source[offsets[2] :]
        wa = weights[1]
        wb = weights[2]
        for k in range(len(out)):
            out[k] = first_weight * first_slice[k] + wa * a[k] + wb * b[k]
    else:
        for k in range(len(out)):
            out[k] = first_weight * first_slice[k]
    for t in range(tap_count % 4, tap_count, 4):
        a = source[offsets[t] :]
        b = source[offsets[t + 1] :]
        c = source[offsets[t + 2] :]
        d = source[offsets[t + 3] :]
        wa = weights[t]
        wb = weights[t + 1]
        wc = weights[t + 2]
        wd = weights[t + 3]
        for k in range(len(out)):
            out[k] = out[k] + wa * a[k] + wb * b[k] + wc * c[k] + wd * d[k]


@inline_kernel
def _copy_elements(source: np.ndarray, source_start: int, target: np.ndarray, target_start: int, count: int) -> None:
    """Copy `count` elements. In numba this loop is much faster than assignment to a slice."""
    for k in range(count):
        target[np.uintp(target_start + k)] = source[np.uintp(source_start + k)]


@kernel
def _convolve_planes(
    start: int,
    stop: int,
    data: np.ndarray,
    weights_i: np.ndarray,
    weights_j: np.ndarray,
    weights_k: np.ndarray,
    out: np.ndarray,
) -> None:
    """Convolve the planes `start:stop` of all channels, one at a time so that each stays in the CPU cache.

    Rows are padded and concatenated, so that the loops are vectorised.
    """
    _, ni, nj, nk = data.shape
    radius_i = weights_i.size // 2
    radius_j = weights_j.size // 2
    radius_k = weights_k.size // 2
    padded_width = nk + 2 * radius_k
    plane = np.empty(nj * nk, np.float32)
    padded = np.empty((nj + 2 * radius_j) * padded_width, np.float32)
    filtered_columns = np.zeros(nj * padded_width + 2 * radius_k, np.float32)
    offsets_i = np.empty(weights_i.size, np.int64)
    offsets_j = np.empty(weights_j.size, np.int64)
    offsets_k = np.empty(weights_k.size, np.int64)
    for t in range(weights_j.size):
        offsets_j[t] = t * padded_width
    for t in range(weights_k.size):
        offsets_k[t] = t
    for plane_index in range(start, stop):
        channel = plane_index // ni
        i = plane_index % ni
        for t in range(weights_i.size):
            offsets_i[t] = min(max(i + t - radius_i, 0), ni - 1) * nj * nk
        _sum_weighted_slices(data[channel].ravel(), offsets_i, weights_i, plane)
        for j in range(nj + 2 * radius_j):
            row_start = min(max(j - radius_j, 0), nj - 1) * nk
            _copy_elements(plane, row_start, padded, j * padded_width + radius_k, nk)
            for k in range(radius_k):
                padded[j * padded_width + k] = plane[row_start]
                padded[j * padded_width + radius_k + nk + k] = plane[row_start + nk - 1]
        _sum_weighted_slices(padded, offsets_j, weights_j, filtered_columns[: nj * padded_width])
        _sum_weighted_slices(filtered_columns, offsets_k, weights_k, padded[: nj * padded_width])
        target = out[channel, i].ravel()
        for j in range(nj):
            _copy_elements(padded, j * padded_width, target, j * nk, nk)


@kernel
def _flush_to_zero(value: np.float32) -> np.float32:
    """Return 0 for a negligible `value`. Over a zero background it would decay to a slow subnormal number."""
    return np.float32(0) if abs(value) < np.float32(1e-30) else value


@kernel
def _prefilter_spline(start: int, stop: int, lines: np.ndarray) -> None:
    """Apply the cubic B-spline's recursive prefilter (Unser 1999) along axis 1, in place, with mirrored ends."""
    length = lines.shape[1]
    width = lines.shape[2]
    pole = np.float32(3**0.5 - 2)
    for block in lines[start:stop]:
        total = np.zeros(width, np.float32)
        power = np.float32(6)
        for n in range(14):  # pole**14 is below the precision of float32
            row = block[length - 1 - abs(length - 1 - n % (2 * length - 2))]
            for k in range(width):
                total[k] += power * row[k]
            power *= pole
        for k in range(width):
            block[0, k] = total[k]
        for n in range(1, length):
            row = block[n]
            previous_row = block[n - 1]
            for k in range(width):
                row[k] = _flush_to_zero(np.float32(6) * row[k] + pole * previous_row[k])
        for k in range(width):
            block[-1, k] = pole / (pole * pole - np.float32(1)) * (block[-1, k] + pole * block[-2, k])
        for n in range(length - 2, -1, -1):
            row = block[n]
            next_row = block[n + 1]
            for k in range(width):
                row[k] = _flush_to_zero(pole * (next_row[k] - row[k]))


def compute_spline_coefficients(channels: np.ndarray) -> np.ndarray:
    """Compute the interpolating cubic B-spline coefficients of `channels`, of shape (channel, i, j, k)."""
    # The filter is vectorised along the last axis, so that axis is swapped away in order to be filtered.
    data = np.array(channels.swapaxes(2, 3), np.float32, order="C")
    run_in_chunks(_prefilter_spline, len(data) * data.shape[1], data.reshape(-1, *data.shape[2:]))
    data = np.ascontiguousarray(data.swapaxes(2, 3))
    run_in_chunks(_prefilter_spline, len(data) * data.shape[1], data.reshape(-1, *data.shape[2:]))
    run_in_chunks(_prefilter_spline, len(data), data.reshape(*data.shape[:2], -1))
    return data


def as_channels(data: np.ndarray) -> np.ndarray:
    """Return `data` in the layout that kernels are compiled for: contiguous float32, (channel, i, j, k)."""
    return np.require(data, np.float32, ["C", "W"]).reshape(-1, *data.shape[-3:])


def convolve_separable(data: np.ndarray, weights: list[np.ndarray], out: np.ndarray | None = None) -> np.ndarray:
    """Convolve each of the last three axes of `data` with its own symmetric, odd-length array of `weights`.

    The result is float32. `out`, if given, must be C-contiguous float32 and must not overlap `data`.
    """
    if out is None:
        out = np.empty(data.shape, np.float32)
    weights_i, weights_j, weights_k = (axis_weights.astype(np.float32) for axis_weights in weights)
    channels = as_channels(data)
    run_in_chunks(
        _convolve_planes,
        len(channels) * channels.shape[1],
        channels,
        weights_i,
        weights_j,
        weights_k,
        as_channels(out),
        min_chunk_size=8,
    )
    return out


def make_gaussian_kernel(sigma: float) -> np.ndarray:
    """Make normalised Gaussian weights, truncated at 2.5 `sigma`, which is in voxels."""
    radius = int(2.5 * sigma + 0.5)
    weights = np.exp(-0.5 * (np.arange(-radius, radius + 1) / max(sigma, 1e-6)) ** 2)
    return weights / weights.sum()


def smooth_volume(volume: Volume, sigma_mm: float | np.ndarray) -> Volume:
    """Smooth `volume` with a Gaussian of SD `sigma_mm`, which is a scalar or one value per voxel axis."""
    sigmas = sigma_mm / volume.grid.zooms
    return volume.with_data(convolve_separable(volume.data, [make_gaussian_kernel(sigma) for sigma in sigmas]))


def compute_masked_local_mean(volume: Volume, mask: np.ndarray, sigma_mm: float | np.ndarray) -> np.ndarray:
    """Compute the Gaussian local mean of `volume` within `mask`, which may hold weights; 0 far from the mask."""
    total, weight = smooth_volume(volume.with_data(np.stack([volume.data * mask, mask])), sigma_mm).data
    return total / np.maximum(weight, 1e-9)


def inpaint_holes(volume: Volume, hole_mask: np.ndarray, sigma_mm: float | np.ndarray) -> Volume:
    """Replace the voxels in `hole_mask` with the Gaussian local mean of the other voxels."""
    return volume.with_data(np.where(hole_mask, compute_masked_local_mean(volume, ~hole_mask, sigma_mm), volume.data))


def smooth_to_resolution(volume: Volume, resolution_mm: float) -> Volume:
    """Smooth `volume` to the resolution of voxels of size `resolution_mm`. Coarser axes are not smoothed."""
    return smooth_volume(volume, 0.45 * np.sqrt(np.maximum(resolution_mm**2 - volume.grid.zooms**2, 0)))


def normalise_by_local_mean(volume: Volume, sigma_mm: float) -> Volume:
    """Divide `volume` by its local mean, which cancels a bias field. An offset keeps the background near zero."""
    mean = smooth_volume(volume, sigma_mm).data
    return volume.with_data(volume.data / (mean + np.float32(0.1 * np.percentile(mean[..., ::3, ::3, ::3], 95))))


def compute_gradient_magnitude(volume: Volume) -> np.ndarray:
    """Compute the magnitude of the gradient, per mm, by central differences."""
    derivatives = np.gradient(volume.data, *volume.grid.zooms.astype(np.float32))
    return np.sqrt(sum(derivative * derivative for derivative in derivatives))


def apply_ramp(values: np.ndarray, low: float, high: float) -> np.ndarray:
    """Map `values` linearly so that `low` becomes 0 and `high` 1, and clip to that range."""
    return np.clip((values - float(low)) / float(high - low), 0, 1)
