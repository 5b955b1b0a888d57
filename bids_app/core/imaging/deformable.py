"""Diffeomorphic registration by local correlation, on any number of channels.

Each iteration takes a smoothed Gauss-Newton step, shorter than a voxel and so invertible, and composes it with the
current warp. Dividing the force by the local curvature makes weak and strong edges converge at the same rate, so
tens of iterations replace the hundreds of gradient descent.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bids_app.core.imaging.filters import (
    apply_ramp,
    as_channels,
    convolve_separable,
    make_gaussian_kernel,
    smooth_to_resolution,
    smooth_volume,
)
from bids_app.core.imaging.interpolation import Vector3, clamp_min, interpolate_trilinear, locate_voxel, transform_point
from bids_app.core.imaging.sampling import resample_volume, sample_on_grid, sample_volume
from bids_app.core.imaging.volume import Volume
from bids_app.core.imaging.warp import Warp, add_displacement
from bids_app.core.runtime.kernels import inline_kernel, kernel
from bids_app.core.runtime.simd import (
    LANE_COUNT,
    get_lane_indices,
    is_any_lane_set,
    load_lanes,
    sqrt,
    store_lanes,
    to_float,
    where,
)
from bids_app.core.runtime.threads import run_in_chunks

_MAX_STEP_VOXELS = np.float32(0.6)
_MOMENTUM = np.float32(0.6)
_DAMPING = np.float32(0.02)  # the curvature below which a neighbourhood counts as featureless
_MIN_JACOBIAN = 0.08


@dataclass(frozen=True)
class RegistrationLevel:
    """One level of the resolution pyramid. Lengths other than `spacing_mm` are in its voxels."""

    spacing_mm: float
    iteration_count: int
    step_sigma: float = 1.7  # fluid regularisation: smooths each step
    field_sigma: float = 0.5  # elastic regularisation: smooths the total displacement
    window_radius: int = 2  # of the correlation window
    noise_fraction: float = 0.02  # local contrast below this fraction of an image's range counts as noise


@inline_kernel
def _load_vectors(field: np.ndarray, i: int, j: int, k: int) -> Vector3:
    return load_lanes(field, (0, i, j, k)), load_lanes(field, (1, i, j, k)), load_lanes(field, (2, i, j, k))


@inline_kernel
def _displace_voxels(i: int, j: int, k: int, displacement: Vector3) -> Vector3:
    """Add `displacement` to the coordinates of the voxels from (i, j, k) on, one per lane."""
    return (
        to_float(i) + displacement[0],
        to_float(j) + displacement[1],
        to_float(k + get_lane_indices()) + displacement[2],
    )


@kernel
def _compute_warped_products(
    start: int,
    stop: int,
    moving: np.ndarray,
    matrix: np.ndarray,
    field: np.ndarray,
    fixed: np.ndarray,
    required_mask: np.ndarray,
    channel: int,
    out: np.ndarray,
) -> None:
    """Write the warped image, its square and its product with `fixed` to `out`, where `required_mask` is positive."""
    for i in range(start, stop):
        for j in range(field.shape[2]):
            for k in range(0, field.shape[3], LANE_COUNT):
                if not is_any_lane_set(load_lanes(required_mask, (channel, i, j, k)) > 0):
                    continue
                point = transform_point(matrix, _displace_voxels(i, j, k, _load_vectors(field, i, j, k)))
                warped = interpolate_trilinear(moving, channel, locate_voxel(moving.shape[1:], point))
                store_lanes(out, (0, i, j, k), warped)
                store_lanes(out, (1, i, j, k), warped * warped)
                store_lanes(out, (2, i, j, k), warped * load_lanes(fixed, (channel, i, j, k)))


@kernel
def _accumulate_forces(
    start: int,
    stop: int,
    warped: np.ndarray,
    means: np.ndarray,
    fixed_statistics: np.ndarray,
    noise_variance: float,
    weight: np.ndarray,
    out: np.ndarray,
) -> None:
    """Add to `out` the force (three channels) and curvature (one) of fitting fixed = a * warped + b in each window.

    `means` are the window means of the output of `_compute_warped_products`. `fixed_statistics` holds the fixed image,
    its window mean and the reciprocal of its window SD.
    """
    for i in range(start + 1, stop + 1):
        for j in range(1, warped.shape[1] - 1):
            for k in range(1, warped.shape[2] - 1, LANE_COUNT):
                voxel_weight = where(k + get_lane_indices() < warped.shape[2] - 1, load_lanes(weight, (i, j, k)), 0)
                if not is_any_lane_set(voxel_weight > 0):
                    continue
                warped_mean, square_mean, product_mean = _load_vectors(means, i, j, k)
                fixed_value, fixed_mean, fixed_scale = _load_vectors(fixed_statistics, i, j, k)
                warped_scale = 1 / sqrt(clamp_min(square_mean - warped_mean * warped_mean, 0) + noise_variance)
                correlation = clamp_min((product_mean - warped_mean * fixed_mean) * warped_scale * fixed_scale, 0)
                residual = (fixed_value - fixed_mean) * fixed_scale - correlation * warped_scale * (
                    load_lanes(warped, (i, j, k)) - warped_mean
                )
                slope = 0.5 * correlation * warped_scale
                force_gain = voxel_weight * slope * residual
                curvature_gain = voxel_weight * slope * slope
                curvature = load_lanes(out, (3, i, j, k))
                differences = (
                    load_lanes(warped, (i + 1, j, k)) - load_lanes(warped, (i - 1, j, k)),
                    load_lanes(warped, (i, j + 1, k)) - load_lanes(warped, (i, j - 1, k)),
                    load_lanes(warped, (i, j, k + 1)) - load_lanes(warped, (i, j, k - 1)),
                )
                for axis, difference in enumerate(differences):
                    store_lanes(out, (axis, i, j, k), load_lanes(out, (axis, i, j, k)) + force_gain * difference)
                    curvature = curvature + curvature_gain * difference * difference
                store_lanes(out, (3, i, j, k), curvature)


@kernel
def _compose_step(
    start: int, stop: int, field: np.ndarray, forces: np.ndarray, step: np.ndarray, out: np.ndarray
) -> None:
    """Update `step` from the smoothed `forces`, and write to `out` the displacement of `step` followed by `field`."""
    for i in range(start, stop):
        for j in range(field.shape[2]):
            for k in range(0, field.shape[3], LANE_COUNT):
                gain = 2 / (load_lanes(forces, (3, i, j, k)) + _DAMPING)
                u, v, w = _load_vectors(step, i, j, k)
                x, y, z = _load_vectors(forces, i, j, k)
                u = _MOMENTUM * u + gain * x
                v = _MOMENTUM * v + gain * y
                w = _MOMENTUM * w + gain * z
                length = sqrt(u * u + v * v + w * w)
                clip_factor = _MAX_STEP_VOXELS / clamp_min(length, _MAX_STEP_VOXELS)
                clipped_step = u * clip_factor, v * clip_factor, w * clip_factor
                composed = add_displacement(field, _displace_voxels(i, j, k, clipped_step), clipped_step)
                for axis in range(3):
                    store_lanes(step, (axis, i, j, k), clipped_step[axis])
                    store_lanes(out, (axis, i, j, k), composed[axis])


def _compute_noise_variances(channels: np.ndarray, noise_fraction: float) -> np.ndarray:
    """Return, for each channel, the variance that is added to a local variance to suppress noise."""
    intensity_ranges = np.percentile(np.abs(channels[:, ::2, ::2, ::2]), 99, axis=(1, 2, 3))
    return ((noise_fraction * intensity_ranges) ** 2 + 1e-20).astype("f4")


def remove_folds(warp: Warp) -> Warp:
    """Smooth the field in place where it nearly folds, as it can at a sulcus that only one image has."""
    field = warp.field.data
    weights = [make_gaussian_kernel(1.0)] * 3
    for _ in range(50):
        is_near_folding = Warp(warp.field, np.eye(4)).compute_jacobian().data < _MIN_JACOBIAN
        if not is_near_folding.any():
            break
        blend = apply_ramp(convolve_separable(is_near_folding, weights), 0, 0.05)
        field += blend * (convolve_separable(field, weights) - field)
    return warp


def find_valid_points(moving: Volume, points: np.ndarray, missing_mask: Volume | None, radius_mm: float) -> np.ndarray:
    """Test which `points` are inside `moving`, with a window of `radius_mm` that does not overlap `missing_mask`."""
    is_valid = moving.grid.contains(points, margin_voxels=0)
    if missing_mask is not None and missing_mask.data.any():
        is_valid &= sample_volume(smooth_volume(missing_mask, radius_mm), points) < 0.1
    return is_valid


def _fit_level(
    fixed: Volume, moving: Volume, weight: Volume, warp: Warp, level: RegistrationLevel, missing_mask: Volume | None
) -> Warp:
    """Refine `warp` at one level of the pyramid."""
    grid = fixed.grid.with_spacing(level.spacing_mm)
    warp = warp.resample_field(grid)
    points = warp.map_forward(grid.compute_points())
    is_valid = find_valid_points(moving, points, missing_mask, level.spacing_mm * level.window_radius)
    target = as_channels(resample_volume(fixed, grid, extend_edges=True).data)
    weights = np.broadcast_to(sample_on_grid(weight, grid, extend_edges=True), target.shape) * is_valid
    # The affine's scale converts the level's resolution from fixed to moving millimetres.
    source = as_channels(smooth_to_resolution(moving, level.spacing_mm * np.cbrt(np.linalg.det(warp.affine))).data)
    matrix = np.ascontiguousarray(np.linalg.inv(moving.affine) @ warp.affine @ grid.affine, np.float32)

    window = [np.full(2 * level.window_radius + 1, 1 / (2 * level.window_radius + 1))] * 3
    mean = convolve_separable(target, window)
    variance = np.maximum(convolve_separable(target * target, window) - mean * mean, 0)
    scale = 1 / np.sqrt(variance + _compute_noise_variances(target, level.noise_fraction)[:, None, None, None])
    fixed_statistics = np.stack([target, mean, scale], axis=1)
    noise_variances = _compute_noise_variances(source, level.noise_fraction)

    # Skip windows in which the fixed image is zero: they give no force, and are over half of a brain's bounding box.
    weights = weights * (convolve_separable(np.abs(target), window) > 0)
    required_mask = convolve_separable(weights > 0, window)

    field = warp.field.data
    step = np.zeros_like(warp.field.data)
    forces = np.zeros((4, *grid.shape), np.float32)
    # Two buffers, each used twice per iteration: `work` for the window means and then the smoothed forces, and
    # `products` for the warped products and then the composed field.
    work = np.zeros((4, *grid.shape), np.float32)
    products = np.zeros((3, *grid.shape), np.float32)
    for _ in range(level.iteration_count):
        forces.fill(0)
        for channel in range(len(target)):
            run_in_chunks(
                _compute_warped_products, grid.shape[0], source, matrix, field, target, required_mask, channel, products
            )
            means = convolve_separable(products, window, work[:3])
            run_in_chunks(
                _accumulate_forces,
                grid.shape[0] - 2,
                products[0],
                means,
                fixed_statistics[channel],
                noise_variances[channel],
                weights[channel],
                forces,
            )
        convolve_separable(forces, [make_gaussian_kernel(level.step_sigma)] * 3, work)
        run_in_chunks(_compose_step, grid.shape[0], field, work, step, products)
        convolve_separable(products, [make_gaussian_kernel(level.field_sigma)] * 3, field)
    return remove_folds(warp)


def fit_warp(
    fixed: Volume,
    moving: Volume,
    initial_warp: Warp,
    levels: Sequence[RegistrationLevel],
    weight: Volume,
    missing_mask: Volume | None = None,
) -> Warp:
    """Register `moving` to `fixed` non-linearly, over the field of view of `fixed`.

    Parameters
    ----------
    fixed, moving : Volume
        Images with the same channels, each of similar contrast in both.
    initial_warp : Warp
        Starting estimate. Its affine part is not changed.
    levels : sequence of RegistrationLevel
        Resolutions, from coarse to fine.
    weight : Volume
        Weight of each fixed-space point, for all channels or per channel. Points that map outside `moving` have none.
    missing_mask : Volume, optional
        Moving-space mask of further points to ignore.

    Returns
    -------
    Warp
        The transform from fixed-space to moving-space points.
    """
    warp = initial_warp
    for level in levels:
        warp = _fit_level(fixed, moving, weight, warp, level, missing_mask)
    return warp
