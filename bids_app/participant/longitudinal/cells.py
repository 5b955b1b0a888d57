"""Conversions between an image and its cells, which are blocks of 2 x 2 x 2 voxels."""

import numpy as np
from scipy import sparse

from bids_app.core.imaging.filters import smooth_volume
from bids_app.core.imaging.sampling import sample_on_grid
from bids_app.core.imaging.volume import Volume, make_translation


def average_over_cells(data: np.ndarray) -> np.ndarray:
    """Average the last three axes of `data`, whose lengths must be even, over blocks of 2 x 2 x 2."""
    data = data[..., ::2, :, :] + data[..., 1::2, :, :]
    data = data[..., ::2, :] + data[..., 1::2, :]
    return (data[..., ::2] + data[..., 1::2]) / 8


def build_cell_fraction_matrix(
    row_indices: np.ndarray, voxel_indices: tuple[np.ndarray, ...], fractions: np.ndarray, shape: tuple[int, ...]
) -> sparse.csr_array:
    """Build the (row, cell) matrix of the fraction of each cell that belongs to each row.

    The voxels at `voxel_indices`, in an image of `shape`, belong to `row_indices` by `fractions`.
    """
    cell_shape = tuple(length // 2 for length in shape)
    cell_indices = np.ravel_multi_index([indices // 2 for indices in voxel_indices], cell_shape)
    matrix_shape = (int(row_indices.max()) + 1, int(np.prod(cell_shape)))
    return sparse.csr_array((fractions / 8, (row_indices, cell_indices)), matrix_shape, np.float32)


def repeat_over_cells(data: np.ndarray) -> np.ndarray:
    """Repeat each value of the 3D array `data` in a block of 2 x 2 x 2."""
    return data.repeat(2, 2).repeat(2, 1).repeat(2, 0)


def compute_wide_local_mean(image: Volume, weights: np.ndarray, sigma_mm: float) -> np.ndarray:
    """Compute a weighted Gaussian local mean on the cells, which is quicker for a `sigma_mm` of several voxels."""
    cell_affine = image.affine @ make_translation(np.full(3, 0.5)) @ np.diag([2, 2, 2, 1])
    cell_sums = Volume(average_over_cells(np.stack([image.data * weights, weights], dtype=np.float32)), cell_affine)
    total, weight = smooth_volume(cell_sums, sigma_mm).data
    return sample_on_grid(cell_sums.with_data(total / np.maximum(weight, 1e-9)), image.grid, extend_edges=True)
