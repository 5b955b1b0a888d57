"""Inline kernels that interpolate an image between its voxels.

Coordinates are in voxels. They may be scalars or SIMD vectors (see `runtime.simd`), and the results are likewise.
"""

import numpy as np

from bids_app.core.runtime.kernels import Scalar, inline_kernel
from bids_app.core.runtime.simd import gather_pair, load_lanes, store_lanes, to_float, to_int, where

ZERO: Scalar = np.float32(0)
HALF: Scalar = np.float32(0.5)
ONE: Scalar = np.float32(1)
Vector3 = tuple[Scalar, Scalar, Scalar]


@inline_kernel
def clamp_min(x: Scalar, min_value: Scalar) -> Scalar:
    return where(x > min_value, x, min_value)


@inline_kernel
def transform_point(matrix: np.ndarray, point: Vector3) -> Vector3:
    """Apply the 4 x 4 affine `matrix` to `point`."""
    x, y, z = point
    return (
        matrix[0, 0] * x + matrix[0, 1] * y + matrix[0, 2] * z + matrix[0, 3],
        matrix[1, 0] * x + matrix[1, 1] * y + matrix[1, 2] * z + matrix[1, 3],
        matrix[2, 0] * x + matrix[2, 1] * y + matrix[2, 2] * z + matrix[2, 3],
    )


@inline_kernel
def load_points(points: np.ndarray, start: int) -> Vector3:
    """Load the columns of `points`, of shape (3, point), from `start` on: one per lane."""
    return load_lanes(points, (0, start)), load_lanes(points, (1, start)), load_lanes(points, (2, start))


@inline_kernel
def store_points(points: np.ndarray, start: int, point: Vector3) -> None:
    for axis in range(3):
        store_lanes(points, (axis, start), point[axis])


@inline_kernel
def is_inside_grid(shape: tuple[int, int, int], point: Vector3) -> Scalar:
    """Test whether `point` is at most half a voxel beyond the outermost voxel centres."""
    x, y, z = point
    ni = to_float(shape[0])
    nj = to_float(shape[1])
    nk = to_float(shape[2])
    return (x >= -HALF) & (x <= ni - HALF) & (y >= -HALF) & (y <= nj - HALF) & (z >= -HALF) & (z <= nk - HALF)


@inline_kernel
def split_coordinate(x: Scalar, axis_length: int) -> tuple[Scalar, Scalar]:
    """Clamp `x` to the axis, and split it into the index of the lower of two voxels and a fraction in [0, 1]."""
    x = clamp_min(x, ZERO)
    max_coordinate = to_float(axis_length - 1)
    x = where(x < max_coordinate, x, max_coordinate)
    index = to_int(x)
    index = where(index < axis_length - 2, index, axis_length - 2)
    return index, x - to_float(index)


@inline_kernel
def locate_voxel(shape: tuple[int, int, int], point: Vector3) -> tuple[Scalar, Vector3]:
    """Return the flat index of the lowest of the eight voxels around `point`, and the fractional offsets from it."""
    i, u = split_coordinate(point[0], shape[0])
    j, v = split_coordinate(point[1], shape[1])
    k, w = split_coordinate(point[2], shape[2])
    return (i * shape[1] + j) * shape[2] + k, (u, v, w)


@inline_kernel
def interpolate_trilinear_with_gradient(
    data: np.ndarray, channel: int, location: tuple[Scalar, Vector3]
) -> tuple[Scalar, Vector3]:
    """Return the value and the per-voxel gradient of `data[channel]` at a `location` from `locate_voxel`."""
    flat_index, (u, v, w) = location
    row_stride = data.shape[3]
    plane_stride = data.shape[2] * data.shape[3]
    channel_offset = channel * data.shape[1] * plane_stride
    # The four corners in each of the planes i and i + 1, in the order (j, k), (j, k + 1), (j + 1, k), (j + 1, k + 1).
    a = gather_pair(data, flat_index, channel_offset) + gather_pair(data, flat_index, channel_offset + row_stride)
    b = gather_pair(data, flat_index, channel_offset + plane_stride) + gather_pair(
        data, flat_index, channel_offset + plane_stride + row_stride
    )
    a0 = a[0] + w * (a[1] - a[0])
    a1 = a[2] + w * (a[3] - a[2])
    b0 = b[0] + w * (b[1] - b[0])
    b1 = b[2] + w * (b[3] - b[2])
    value_a = a0 + v * (a1 - a0)
    value_b = b0 + v * (b1 - b0)
    dz_a = a[1] - a[0] + v * (a[3] - a[2] - a[1] + a[0])
    dz_b = b[1] - b[0] + v * (b[3] - b[2] - b[1] + b[0])
    gradient = (value_b - value_a, a1 - a0 + u * (b1 - b0 - a1 + a0), dz_a + u * (dz_b - dz_a))
    return value_a + u * (value_b - value_a), gradient


@inline_kernel
def interpolate_trilinear(data: np.ndarray, channel: int, location: tuple[Scalar, Vector3]) -> Scalar:
    return interpolate_trilinear_with_gradient(data, channel, location)[0]


@inline_kernel
def compute_spline_weights(t: Scalar) -> tuple[Scalar, Scalar, Scalar, Scalar]:
    """Return the cubic B-spline weights of four consecutive voxels, for a point at fraction `t` past the second."""
    s = ONE - t
    sixth = np.float32(1 / 6)
    w0 = sixth * s * s * s
    w3 = sixth * t * t * t
    w1 = np.float32(2 / 3) - t * t + HALF * t * t * t
    return w0, w1, ONE - w0 - w1 - w3, w3
