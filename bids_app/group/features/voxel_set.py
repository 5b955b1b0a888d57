"""The voxels of a mask, as the flat list that permutation tests and clusters index."""

from dataclasses import dataclass
from itertools import product

import numpy as np
from scipy import sparse

from bids_app.core.imaging.volume import Volume

NEIGHBOUR_OFFSETS = np.array(list(product((-1, 0, 1), repeat=3)))  # (27, 3)
CENTRE_OFFSET_INDEX = 13  # the row (0, 0, 0); rows at equal distances before and after it are opposite offsets


def to_flat_offsets(offsets: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Convert `offsets`, of shape (n, 3), to offsets in a flattened C-order array of `shape`."""
    return offsets @ np.array([shape[1] * shape[2], shape[2], 1])


@dataclass(frozen=True, eq=False)
class VoxelSet:
    """The true voxels of the boolean volume `mask`, in C order."""

    mask: Volume

    def to_volume(self, values: np.ndarray) -> Volume:
        """Return a volume that has `values`, one for each voxel of the set, and is 0 elsewhere."""
        data = np.zeros(self.mask.data.shape, np.float32)
        data[self.mask.data] = values
        return self.mask.with_data(data)

    def select_subset(self, keep_mask: np.ndarray) -> VoxelSet:
        """Return the voxels for which `keep_mask`, with one element for each voxel of the set, is true."""
        return VoxelSet(self.mask.with_data(self.to_volume(keep_mask).data > 0))

    def build_adjacency(self) -> sparse.csr_array:
        """Build the boolean (voxel, voxel) adjacency matrix, with 26-connectivity."""
        padded_mask = np.pad(self.mask.data, 1)
        flat_indices = np.flatnonzero(padded_mask)
        set_indices = np.full(padded_mask.size, -1, np.int32)
        set_indices[flat_indices] = np.arange(len(flat_indices))
        offsets = to_flat_offsets(np.delete(NEIGHBOUR_OFFSETS, CENTRE_OFFSET_INDEX, 0), padded_mask.shape)
        neighbours = set_indices[flat_indices[:, None] + offsets]
        is_in_set = neighbours >= 0
        row_starts = np.append(0, np.cumsum(is_in_set.sum(1))).astype(np.int32)
        shape = (len(flat_indices), len(flat_indices))
        return sparse.csr_array((np.ones(row_starts[-1], bool), neighbours[is_in_set], row_starts), shape)
