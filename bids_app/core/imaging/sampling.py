"""Interpolation of volumes at world points.

The kernels fill the range `start:stop` of `out` (see `run_in_chunks`). Their `matrix` maps world points to voxels.
"""

from collections.abc import Callable
from typing import Literal

import numpy as np

from bids_app.core.imaging.filters import as_channels, compute_spline_coefficients, smooth_to_resolution
from bids_app.core.imaging.interpolation import (
    HALF,
    ONE,
    ZERO,
    Vector3,
    compute_spline_weights,
    interpolate_trilinear,
    is_inside_grid,
    load_points,
    locate_voxel,
    split_coordinate,
    transform_point,
)
from bids_app.core.imaging.volume import Grid, Volume
from bids_app.core.runtime.kernels import inline_kernel, kernel
from bids_app.core.runtime.simd import LANE_COUNT, gather_pair, get_lane_indices, store_lanes, to_float, where
from bids_app.core.runtime.threads import run_in_chunks

MIN_POINTS_PER_THREAD = 20_000  # with fewer, the overhead of a thread outweighs its gain


@inline_kernel
def _interpolate_channels(
    data: np.ndarray, point: Vector3, extend_edges: bool, out: np.ndarray, index: tuple[int, ...]
) -> None:
    """Interpolate every channel of `data` at the voxel coordinates `point`, into `out[:, *index]`."""
    location = locate_voxel(data.shape[1:], point)
    is_inside = is_inside_grid(data.shape[1:], point)
    for channel in range(len(data)):
        value = interpolate_trilinear(data, channel, location)
        store_lanes(out, (channel, *index), value if extend_edges else where(is_inside, value, ZERO))


@kernel
def _sample_linear(
    start: int, stop: int, data: np.ndarray, matrix: np.ndarray, points: np.ndarray, extend_edges: bool, out: np.ndarray
) -> None:
    for n in range(start, stop, LANE_COUNT):
        _interpolate_channels(data, transform_point(matrix, load_points(points, n)), extend_edges, out, (n,))


@kernel
def _sample_linear_on_grid(
    start: int,
    stop: int,
    data: np.ndarray,
    matrix: np.ndarray,
    grid_affine: np.ndarray,
    extend_edges: bool,
    out: np.ndarray,
) -> None:
    """Sample at points that equal those of `Grid.compute_points` bit for bit, without storing them."""
    for i in range(start, stop):
        for j in range(out.shape[2]):
            x, y, z = transform_point(grid_affine, (to_float(i), to_float(j), ZERO))
            for k in range(0, out.shape[3], LANE_COUNT):
                k_coordinates = to_float(k + get_lane_indices())
                point = (
                    x + grid_affine[0, 2] * k_coordinates,
                    y + grid_affine[1, 2] * k_coordinates,
                    z + grid_affine[2, 2] * k_coordinates,
                )
                _interpolate_channels(data, transform_point(matrix, point), extend_edges, out, (i, j, k))


@kernel
def _sample_cubic(
    start: int,
    stop: int,
    coefficients: np.ndarray,
    matrix: np.ndarray,
    points: np.ndarray,
    extend_edges: bool,
    out: np.ndarray,
) -> None:
    """Evaluate the cubic B-spline whose `coefficients` are padded by reflection with one voxel on every side."""
    channel_count, ni, nj, nk = coefficients.shape
    for n in range(start, stop, LANE_COUNT):
        x, y, z = point = transform_point(matrix, load_points(points, n))
        i, u = split_coordinate(x, ni - 2)
        j, v = split_coordinate(y, nj - 2)
        k, w = split_coordinate(z, nk - 2)
        flat_index = (i * nj + j) * nk + k
        is_inside = is_inside_grid((ni - 2, nj - 2, nk - 2), point)
        weights_i = compute_spline_weights(u)
        weights_j = compute_spline_weights(v)
        weights_k = compute_spline_weights(w)
        for channel in range(channel_count):
            total = ZERO * u
            for a in range(4):
                for b in range(4):
                    offset = ((channel * ni + a) * nj + b) * nk
                    p, q, r, s = gather_pair(coefficients, flat_index, offset) + gather_pair(
                        coefficients, flat_index, offset + 2
                    )
                    total = total + weights_i[a] * weights_j[b] * (
                        weights_k[0] * p + weights_k[1] * q + weights_k[2] * r + weights_k[3] * s
                    )
            store_lanes(out, (channel, n), total if extend_edges else where(is_inside, total, ZERO))


@kernel
def _sample_majority_label(
    start: int, stop: int, labels: np.ndarray, matrix: np.ndarray, points: np.ndarray, out: np.ndarray
) -> None:
    flat_labels = labels.ravel()
    row_stride = labels.shape[2]
    plane_stride = labels.shape[1] * labels.shape[2]
    for n in range(start, stop):
        point = transform_point(matrix, (points[0, n], points[1, n], points[2, n]))
        if not is_inside_grid(labels.shape, point):
            continue
        lower_index, (u, v, w) = locate_voxel(labels.shape, point)
        upper_index = lower_index + plane_stride
        corners = (
            flat_labels[lower_index],
            flat_labels[lower_index + 1],
            flat_labels[lower_index + row_stride],
            flat_labels[lower_index + row_stride + 1],
            flat_labels[upper_index],
            flat_labels[upper_index + 1],
            flat_labels[upper_index + row_stride],
            flat_labels[upper_index + row_stride + 1],
        )
        if corners[:4] == corners[4:] and corners[0] == corners[1] == corners[2] == corners[3]:
            out[n] = corners[0]
            continue
        max_weight = ZERO
        for candidate in corners:
            weight = ZERO
            for corner in range(8):
                if corners[corner] == candidate:
                    weight += (
                        (u if corner & 4 else ONE - u) * (v if corner & 2 else ONE - v) * (w if corner & 1 else ONE - w)
                    )
            if weight > max_weight:
                max_weight = weight
                out[n] = candidate
            if max_weight > HALF:
                break


def as_points(points: np.ndarray) -> np.ndarray:
    """Return `points` in the layout that kernels are compiled for: contiguous float32, of shape (3, point)."""
    return np.require(points, np.float32, ["C", "W"]).reshape(3, -1)


def as_labels(labels: np.ndarray) -> np.ndarray:
    """Return `labels` in a type that kernels are compiled for: uint8 if they are bool or uint8, else int32."""
    is_single_byte = labels.dtype in (bool, np.uint8)
    return np.require(labels, np.uint8 if is_single_byte else np.int32, ["C", "W"])


def _compute_world_to_voxel(volume: Volume) -> np.ndarray:
    return np.ascontiguousarray(np.linalg.inv(volume.affine), np.float32)


def sample_volume(
    volume: Volume, points: np.ndarray, order: Literal["linear", "cubic"] = "linear", extend_edges: bool = False
) -> np.ndarray:
    """Interpolate `volume` at world points.

    Parameters
    ----------
    volume : Volume
        Image of shape (i, j, k) or (channel, i, j, k).
    points : ndarray of shape (3, ...)
        World coordinates, in mm.
    order : {"linear", "cubic"}
        Trilinear or cubic B-spline interpolation.
    extend_edges : bool
        Whether a point outside the field of view takes the value of the nearest edge. Otherwise it is zero.

    Returns
    -------
    ndarray of float32, of shape (...) or (channel, ...)
    """
    if order == "cubic":
        return sample_spline(fit_spline(volume), points, extend_edges)
    return _sample_points(_sample_linear, volume, points, extend_edges)


def fit_spline(volume: Volume) -> Volume:
    """Return the cubic B-spline coefficients of `volume` for `sample_spline`: its affine, and a border of one voxel."""
    coefficients = np.pad(compute_spline_coefficients(as_channels(volume.data)), [(0, 0), *[(1, 1)] * 3], "reflect")
    return Volume(coefficients.reshape(volume.data.shape[:-3] + coefficients.shape[1:]), volume.affine)


def sample_spline(coefficients: Volume, points: np.ndarray, extend_edges: bool = False) -> np.ndarray:
    """Interpolate the result of `fit_spline` at world `points`, as `sample_volume` does."""
    return _sample_points(_sample_cubic, coefficients, points, extend_edges)


def _sample_points(sample: Callable[..., None], volume: Volume, points: np.ndarray, extend_edges: bool) -> np.ndarray:
    data = as_channels(volume.data)
    flat_points = as_points(points)
    out = np.empty((len(data), flat_points.shape[1]), np.float32)
    run_in_chunks(
        sample,
        flat_points.shape[1],
        data,
        _compute_world_to_voxel(volume),
        flat_points,
        extend_edges,
        out,
        min_chunk_size=MIN_POINTS_PER_THREAD,
        chunk_alignment=LANE_COUNT,
    )
    return out.reshape(volume.data.shape[:-3] + points.shape[1:])


def sample_on_grid(volume: Volume, grid: Grid, extend_edges: bool = False) -> np.ndarray:
    """Interpolate `volume` linearly at every voxel of `grid`, as `sample_volume` does at `grid.compute_points()`."""
    data = as_channels(volume.data)
    grid_affine = np.ascontiguousarray(grid.affine, np.float32)
    out = np.empty((len(data), *grid.shape), np.float32)
    min_plane_count = max(MIN_POINTS_PER_THREAD // (grid.shape[1] * grid.shape[2]), 1)
    run_in_chunks(
        _sample_linear_on_grid,
        grid.shape[0],
        data,
        _compute_world_to_voxel(volume),
        grid_affine,
        extend_edges,
        out,
        min_chunk_size=min_plane_count,
    )
    return out.reshape(volume.data.shape[:-3] + grid.shape)


def sample_labels(labels: Volume, points: np.ndarray) -> np.ndarray:
    """Return the label with the largest trilinear weight at each world point, or 0 outside the field of view."""
    flat_points = as_points(points)
    data = as_labels(labels.data)
    out = np.zeros(flat_points.shape[1], data.dtype)
    run_in_chunks(
        _sample_majority_label,
        len(out),
        data,
        _compute_world_to_voxel(labels),
        flat_points,
        out,
        min_chunk_size=MIN_POINTS_PER_THREAD,
    )
    return out.reshape(points.shape[1:])


def sample_nearest(volume: Volume, points: np.ndarray) -> np.ndarray:
    """Return the nearest voxel's value at each world point, in the dtype of `volume`; 0 outside the field of view."""
    flat_indices = np.ravel_multi_index(tuple(volume.grid.to_voxel_indices(points)), volume.grid.shape, mode="clip")
    return volume.data.ravel()[flat_indices] * volume.grid.contains(points)


def resample_volume(volume: Volume, grid: Grid, extend_edges: bool = False) -> Volume:
    """Resample `volume` linearly to `grid`, with anti-aliasing if `grid` is coarser."""
    return Volume(sample_on_grid(smooth_to_resolution(volume, grid.zooms.min()), grid, extend_edges), grid.affine)
