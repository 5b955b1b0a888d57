"""Refinement of a warp by Gauss-Newton descent on a cosine basis, with a penalty on bending energy.

The fit converges to a penalised optimum in which each edge constrains only the displacement across it, in proportion
to its contrast. Where the image has no edge, the displacement is interpolated and does not follow the noise.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.sparse.linalg import LinearOperator, cg

from bids_app.core.imaging.deformable import find_valid_points, remove_folds
from bids_app.core.imaging.filters import smooth_to_resolution, smooth_volume
from bids_app.core.imaging.sampling import resample_volume, sample_on_grid, sample_volume
from bids_app.core.imaging.volume import Grid, Volume
from bids_app.core.imaging.warp import Warp, compute_central_difference
from bids_app.core.runtime.kernels import kernel
from bids_app.core.runtime.threads import map_in_threads, run_in_chunks

_SYMMETRIC_ROWS = ((0, 1, 2), (1, 3, 4), (2, 4, 5))  # the rows of a 3 x 3 matrix, as indices of its six elements
_SOLVER_ITERATION_COUNT = 10


@dataclass(frozen=True)
class CosineLevel:
    """The settings of one refinement. The axes of the fixed image must be the world's."""

    spacing_mm: float
    iteration_count: int
    min_wavelength_mm: float  # of the basis
    stiffness: float  # the weight of the bending energy, in mm²
    edge_sigma_mm: float  # of the high-pass filter, and of the window that normalises the contrast
    min_contrast: float  # the local SD, in the images' units, below which an edge is not normalised
    correlation_length_mm: float = 12.5  # beyond which the penalty is on the displacement rather than on its bending


def _apply_matrices(fields: np.ndarray, matrices: list[np.ndarray]) -> np.ndarray:
    """Multiply the three spatial axes of each of `fields` by their own `matrices`."""

    def transform_field(field: np.ndarray) -> np.ndarray:
        field = matrices[1] @ (field @ matrices[2].T)
        return (matrices[0] @ field.reshape(len(field), -1)).reshape(-1, *field.shape[1:])

    return np.stack(map_in_threads(transform_field, list(fields)))


class CosineBasis:
    """An orthonormal basis of displacement fields on `grid`, with the penalty of each coefficient."""

    def __init__(self, grid: Grid, level: CosineLevel) -> None:
        wavenumbers = [
            np.pi * np.arange(int(2 * size * level.spacing_mm / level.min_wavelength_mm) + 1) / size
            for size in grid.shape
        ]

        def evaluate_cosines(block_size: int) -> list[np.ndarray]:
            return [
                np.float32(np.sqrt(np.where(k > 0, 2, 1) / size))
                * np.cos(np.outer(np.arange(0, size, block_size) + block_size / 2, k), dtype=np.float32)
                for size, k in zip(grid.shape, wavenumbers, strict=True)
            ]

        self._voxel_cosines = evaluate_cosines(1)
        self._block_cosines = evaluate_cosines(2)
        squared_wavenumbers = sum((k / level.spacing_mm) ** 2 for k in np.ix_(*wavenumbers))
        self.penalties = np.asarray(
            level.stiffness * (squared_wavenumbers + level.correlation_length_mm**-2) ** 2, np.float32
        )

    def evaluate(self, coefficients: np.ndarray) -> np.ndarray:
        """Return the field, of shape (3, *grid.shape), that has these `coefficients`."""
        return _apply_matrices(coefficients, self._voxel_cosines)

    def project(self, field: np.ndarray) -> np.ndarray:
        """Return the inner product of `field` with each basis function."""
        return _apply_matrices(field, [cosines.T for cosines in self._voxel_cosines])

    def solve(self, block_hessians: np.ndarray, gradient: np.ndarray, iteration_count: int) -> np.ndarray:
        """Solve (Hessian + penalties) @ coefficients = `gradient` by preconditioned conjugate gradients.

        `block_hessians` is the Hessian of the data term, as `accumulate_normal_equations` returns it.
        """
        transposed_cosines = [cosines.T for cosines in self._block_cosines]

        def apply_hessian(coefficients: np.ndarray) -> np.ndarray:
            u, v, w = _apply_matrices(coefficients, self._block_cosines)
            forces = [
                block_hessians[a] * u + block_hessians[b] * v + block_hessians[c] * w for a, b, c in _SYMMETRIC_ROWS
            ]
            return _apply_matrices(np.stack(forces), transposed_cosines) + self.penalties * coefficients

        def as_operator(function: Callable[[np.ndarray], np.ndarray]) -> LinearOperator:
            return LinearOperator(
                (gradient.size,) * 2, lambda vector: function(vector.reshape(gradient.shape)).ravel(), dtype=np.float32
            )

        diagonal = self.penalties + block_hessians[[0, 3, 5]].mean() / 8
        solution, _ = cg(
            as_operator(apply_hessian), gradient.ravel(), maxiter=iteration_count, M=as_operator(lambda r: r / diagonal)
        )
        return solution.reshape(gradient.shape)


def normalise_edges(image: Volume, level: CosineLevel) -> np.ndarray:
    """High-pass filter `image` and divide it by its local SD, so that it is independent of local gain and offset."""
    detail = image.data - smooth_volume(image, level.edge_sigma_mm).data
    variance = smooth_volume(image.with_data(detail * detail), level.edge_sigma_mm).data
    return detail / np.sqrt(variance + np.float32(level.min_contrast**2))


@kernel
def _accumulate_blocks(
    start: int,
    stop: int,
    edges: np.ndarray,
    weights: np.ndarray,
    scale: float,
    forces: np.ndarray,
    hessians: np.ndarray,
) -> None:
    """Fill `forces` by voxel, and `hessians` by block, for the planes of blocks `start:stop`."""
    for i in range(max(2 * start, 1), min(2 * stop, weights.shape[0] - 1)):
        for j in range(1, weights.shape[1] - 1):
            for k in range(1, weights.shape[2] - 1):
                weight = weights[i, j, k]
                if weight == 0:
                    continue
                a = compute_central_difference(edges, 0, i, j, k)
                b = compute_central_difference(edges, 1, i, j, k)
                gradient = (scale * (a[0] + b[0]), scale * (a[1] + b[1]), scale * (a[2] + b[2]))
                residual = edges[0, i, j, k] - edges[1, i, j, k]
                element = 0
                for row in range(3):
                    forces[row, i, j, k] = weight * gradient[row] * residual
                    for column in range(row, 3):
                        hessians[element, i // 2, j // 2, k // 2] += weight * gradient[row] * gradient[column]
                        element += 1


def accumulate_normal_equations(
    fixed_edges: np.ndarray, warped_edges: np.ndarray, weights: np.ndarray, spacing_mm: float
) -> tuple[np.ndarray, np.ndarray]:
    """Linearise the weighted squared difference of two images, with the mean of their gradients.

    Returns
    -------
    forces : ndarray of shape (3, *image_shape)
    block_hessians : ndarray of shape (6, ...)
        The elements xx, xy, xz, yy, yz and zz, summed over blocks of 2 x 2 x 2 voxels.
    """
    forces = np.zeros((3, *weights.shape), np.float32)
    hessians = np.zeros((6, *((size + 1) // 2 for size in weights.shape)), np.float32)
    edges = np.stack([fixed_edges, warped_edges])
    run_in_chunks(_accumulate_blocks, hessians.shape[1], edges, weights, np.float32(0.5 / spacing_mm), forces, hessians)
    return forces, hessians


def refine_warp(
    fixed: Volume, moving: Volume, warp: Warp, level: CosineLevel, weight: Volume, missing_mask: Volume | None = None
) -> Warp:
    """Compose `warp` with the smooth displacement that best aligns the edges of `moving` with those of `fixed`.

    `warp` must already align them within about `level.edge_sigma_mm`. `weight` and `missing_mask` are as in `fit_warp`.
    """
    grid = fixed.grid.with_spacing(level.spacing_mm)
    points = grid.compute_points()
    target = resample_volume(fixed, grid, extend_edges=True)
    fixed_edges = normalise_edges(target, level)
    source = smooth_to_resolution(moving, level.spacing_mm * np.cbrt(np.linalg.det(warp.affine)))
    moving_points = warp.map_forward(points)
    is_valid = (fixed_edges != 0) & find_valid_points(moving, moving_points, missing_mask, level.edge_sigma_mm)
    weights = sample_on_grid(weight, grid, extend_edges=True) * is_valid
    basis = CosineBasis(grid, level)
    coefficients = np.zeros((3, *basis.penalties.shape), np.float32)
    for _ in range(level.iteration_count):
        warped_edges = normalise_edges(target.with_data(sample_volume(source, moving_points, extend_edges=True)), level)
        forces, hessians = accumulate_normal_equations(fixed_edges, warped_edges, weights, level.spacing_mm)
        gradient = basis.project(forces) - basis.penalties * coefficients
        coefficients += basis.solve(hessians, gradient, _SOLVER_ITERATION_COUNT)
        moving_points = warp.map_forward(points + basis.evaluate(coefficients))
    return remove_folds(Warp.from_mapped_points(grid, moving_points, warp.affine))
