"""Non-linear transforms between two spaces, and the reorientation of tensors under them.

A tensor has the elements xx, xy, xz, yy, yz, zz in world axes, along the first axis of its array.
"""

from dataclasses import dataclass

import numpy as np

from bids_app.core.imaging.filters import as_channels
from bids_app.core.imaging.interpolation import (
    HALF,
    ONE,
    ZERO,
    Vector3,
    clamp_min,
    interpolate_trilinear,
    interpolate_trilinear_with_gradient,
    load_points,
    locate_voxel,
    store_points,
    transform_point,
)
from bids_app.core.imaging.sampling import MIN_POINTS_PER_THREAD, as_points, sample_on_grid
from bids_app.core.imaging.volume import Grid, Volume, apply_affine
from bids_app.core.runtime.kernels import Scalar, inline_kernel, kernel
from bids_app.core.runtime.simd import LANE_COUNT, is_any_lane_set, where
from bids_app.core.runtime.threads import run_in_chunks

_INVERSE_TOLERANCE = 1e-4  # squared residual, in voxels²
_MAX_NEWTON_ITERATIONS = 40
_MIN_NEWTON_DETERMINANT = 0.05  # bounds the step where the field is nearly singular
_TENSOR_MATRIX_INDICES = np.array(
    [[0, 1, 2], [1, 3, 4], [2, 4, 5]]
)  # expands six elements to the symmetric 3 x 3 matrix
_DIFFERENCE_STEP_MM = 2.0


@inline_kernel
def _compute_determinant(a: Vector3, b: Vector3, c: Vector3) -> Scalar:
    return a[0] * (b[1] * c[2] - b[2] * c[1]) - a[1] * (b[0] * c[2] - b[2] * c[0]) + a[2] * (b[0] * c[1] - b[1] * c[0])


@inline_kernel
def compute_central_difference(data: np.ndarray, channel: int, i: int, j: int, k: int) -> Vector3:
    """Return the per-voxel gradient of `data[channel]` at (i, j, k), which must not be on the edge of the grid."""
    return (
        HALF * (data[channel, i + 1, j, k] - data[channel, i - 1, j, k]),
        HALF * (data[channel, i, j + 1, k] - data[channel, i, j - 1, k]),
        HALF * (data[channel, i, j, k + 1] - data[channel, i, j, k - 1]),
    )


@inline_kernel
def _add_identity(a: Vector3, b: Vector3, c: Vector3) -> tuple[Vector3, Vector3, Vector3]:
    return (a[0] + ONE, a[1], a[2]), (b[0], b[1] + ONE, b[2]), (c[0], c[1], c[2] + ONE)


@kernel
def _compute_jacobian_determinants(start: int, stop: int, field: np.ndarray, out: np.ndarray) -> None:
    """Fill `out`, which omits the edge voxels of `field`, with the determinant of I + the gradient of `field`."""
    for i in range(start + 1, stop + 1):
        for j in range(1, field.shape[2] - 1):
            for k in range(1, field.shape[3] - 1):
                a, b, c = _add_identity(
                    compute_central_difference(field, 0, i, j, k),
                    compute_central_difference(field, 1, i, j, k),
                    compute_central_difference(field, 2, i, j, k),
                )
                out[i - 1, j - 1, k - 1] = _compute_determinant(a, b, c)


@inline_kernel
def add_displacement(field: np.ndarray, point: Vector3, base: Vector3) -> Vector3:
    """Return `base` plus the displacement that `field` has at the voxel coordinates `point`."""
    location = locate_voxel(field.shape[1:], point)
    return (
        interpolate_trilinear(field, 0, location) + base[0],
        interpolate_trilinear(field, 1, location) + base[1],
        interpolate_trilinear(field, 2, location) + base[2],
    )


@kernel
def _map_points_forward(
    start: int,
    stop: int,
    field: np.ndarray,
    fixed_to_voxel: np.ndarray,
    voxel_to_moving: np.ndarray,
    points: np.ndarray,
    out: np.ndarray,
) -> None:
    for n in range(start, stop, LANE_COUNT):
        point = transform_point(fixed_to_voxel, load_points(points, n))
        store_points(out, n, transform_point(voxel_to_moving, add_displacement(field, point, point)))


@kernel
def _invert_displacement(
    start: int, stop: int, field: np.ndarray, moving_to_voxel: np.ndarray, points: np.ndarray, out: np.ndarray
) -> None:
    """Solve p + field(p) = target in voxels by Newton's method, halving any step that does not reduce the error.

    A point that has converged is not updated while the other lanes continue.
    """
    for n in range(start, stop, LANE_COUNT):
        tx, ty, tz = x, y, z = transform_point(moving_to_voxel, load_points(points, n))
        dx = dy = dz = ZERO * x
        min_error = dx + 1e30
        for _ in range(_MAX_NEWTON_ITERATIONS):
            location = locate_voxel(field.shape[1:], (x + dx, y + dy, z + dz))
            u, du = interpolate_trilinear_with_gradient(field, 0, location)
            v, dv = interpolate_trilinear_with_gradient(field, 1, location)
            w, dw = interpolate_trilinear_with_gradient(field, 2, location)
            residual = (tx - x - dx - u, ty - y - dy - v, tz - z - dz - w)
            error = residual[0] * residual[0] + residual[1] * residual[1] + residual[2] * residual[2]
            is_improved = (error < min_error) & (min_error > _INVERSE_TOLERANCE)
            x = where(is_improved, x + dx, x)
            y = where(is_improved, y + dy, y)
            z = where(is_improved, z + dz, z)
            min_error = where(is_improved, error, min_error)
            if not is_any_lane_set(min_error > _INVERSE_TOLERANCE):
                break
            a, b, c = _add_identity((du[0], dv[0], dw[0]), (du[1], dv[1], dw[1]), (du[2], dv[2], dw[2]))
            # Cramer's rule
            inverse_determinant = ONE / clamp_min(_compute_determinant(a, b, c), _MIN_NEWTON_DETERMINANT)
            dx = where(is_improved, inverse_determinant * _compute_determinant(residual, b, c), HALF * dx)
            dy = where(is_improved, inverse_determinant * _compute_determinant(a, residual, c), HALF * dy)
            dz = where(is_improved, inverse_determinant * _compute_determinant(a, b, residual), HALF * dz)
        store_points(out, n, (x, y, z))


@dataclass(frozen=True, eq=False)
class Warp:
    """A transform of the fixed-space point p to the moving-space point `affine @ (p + displacement(p))`.

    To resample a moving image into fixed space, sample it at the points from `map_forward`; for the reverse, use
    `map_backward`. Points are world coordinates in mm, of shape (3, ...).
    """

    field: Volume  # displacements in voxels of its own grid, along that grid's axes
    affine: np.ndarray

    @classmethod
    def from_affine(cls, affine: np.ndarray) -> Warp:
        return cls(Volume(np.zeros((3, 2, 2, 2), np.float32), np.eye(4)), affine)

    @classmethod
    def from_mapped_points(cls, grid: Grid, mapped_points: np.ndarray, affine: np.ndarray) -> Warp:
        """Create the warp with the linear part `affine` that maps the points of `grid` to `mapped_points`."""
        voxels = apply_affine(np.linalg.inv(affine @ grid.affine), mapped_points)
        return cls(Volume(voxels - np.indices(grid.shape, np.float32), grid.affine), affine)

    def compute_displacement(self, points: np.ndarray) -> np.ndarray:
        """Return the displacement at `points` in fixed-space mm, excluding `affine`."""
        return apply_affine(np.linalg.inv(self.affine), self.map_forward(points)) - points

    def resample_field(self, grid: Grid) -> Warp:
        """Return the same transform with its displacement field resampled to `grid`."""
        change_of_basis = np.linalg.inv(grid.affine) @ self.field.affine
        change_of_basis[:3, 3] = 0
        displacements = apply_affine(change_of_basis, sample_on_grid(self.field, grid, extend_edges=True))
        return Warp(Volume(displacements, grid.affine), self.affine)

    def map_forward(self, points: np.ndarray) -> np.ndarray:
        """Map fixed-space `points` to moving space."""
        flat_points = as_points(points)
        field = as_channels(self.field.data)
        mapped_points = np.empty_like(flat_points)
        matrices = np.array([np.linalg.inv(self.field.affine), self.affine @ self.field.affine], np.float32)
        run_in_chunks(
            _map_points_forward,
            flat_points.shape[1],
            field,
            *matrices,
            flat_points,
            mapped_points,
            min_chunk_size=MIN_POINTS_PER_THREAD,
            chunk_alignment=LANE_COUNT,
        )
        return mapped_points.reshape(points.shape)

    def map_backward(self, points: np.ndarray) -> np.ndarray:
        """Map moving-space `points` to fixed space, by inverting `map_forward` to 0.01 voxel."""
        flat_points = as_points(points)
        voxels = np.empty_like(flat_points)
        matrix = np.ascontiguousarray(np.linalg.inv(self.affine @ self.field.affine), np.float32)
        run_in_chunks(
            _invert_displacement,
            flat_points.shape[1],
            as_channels(self.field.data),
            matrix,
            flat_points,
            voxels,
            chunk_alignment=LANE_COUNT,
        )
        return apply_affine(self.field.affine, voxels).reshape(points.shape)

    def compute_jacobian(self) -> Volume:
        """Compute the Jacobian determinant, including `affine`: moving-space volume per unit of fixed-space volume."""
        interior = np.empty([n - 2 for n in self.field.grid.shape], np.float32)
        run_in_chunks(_compute_jacobian_determinants, len(interior), as_channels(self.field.data), interior)
        return self.field.with_data(np.pad(interior, 1, "edge") * np.float32(np.linalg.det(self.affine)))


def compute_local_rotations(warp: Warp, points: np.ndarray) -> np.ndarray:
    """Compute the rotation of `warp` at fixed-space `points`, by polar decomposition of its Jacobian matrix.

    `points` has shape (3, point), and the result (3, 3, point).
    """
    steps = _DIFFERENCE_STEP_MM * np.eye(3, dtype=np.float32)[:, :, None]
    differences = [warp.map_forward(points + step) - warp.map_forward(points - step) for step in steps]
    columns = np.array(differences) / (2 * _DIFFERENCE_STEP_MM)
    for _ in range(6):  # Newton's iteration: average the matrix with its inverse transpose
        cofactors = np.cross(columns[[1, 2, 0]], columns[[2, 0, 1]], axis=1)
        columns = (columns + cofactors / np.maximum((columns[0] * cofactors[0]).sum(0), 0.01)) / 2
    return columns.swapaxes(0, 1)


def reorient_tensors(elements: np.ndarray, rotations: np.ndarray) -> np.ndarray:
    """Rotate moving-space tensors into fixed space (finite strain, Alexander 2001).

    `elements` has shape (6, point), and `rotations` are from `compute_local_rotations`.
    """
    rotated = np.einsum(
        "ain,ajn->ijn", rotations, np.einsum("abn,bjn->ajn", elements[_TENSOR_MATRIX_INDICES], rotations)
    )
    return rotated[np.triu_indices(3)]


def compute_deviatoric_tensors(elements: np.ndarray) -> np.ndarray:
    """Subtract each tensor's isotropic part, and scale the remainder so that its Frobenius norm is the FA."""
    deviatoric = elements.copy()
    deviatoric[[0, 3, 5]] -= elements[[0, 3, 5]].mean(0)
    return (
        deviatoric
        * np.float32(1.5**0.5)
        / np.maximum(np.sqrt((elements[_TENSOR_MATRIX_INDICES] ** 2).sum((0, 1))), 1e-12)
    )


def compute_principal_directions(elements: np.ndarray) -> np.ndarray:
    """Return the principal eigenvectors, of shape (3, point), of tensors of shape (6, point)."""
    return np.linalg.eigh(elements[_TENSOR_MATRIX_INDICES].T)[1][:, :, -1].T
