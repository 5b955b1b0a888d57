"""Voxel grids and the images on them.

Points are arrays of shape (3, ...), in world mm unless stated otherwise. An image with several channels has shape
(channel, i, j, k), so that each channel is contiguous.
"""

from dataclasses import dataclass
from functools import reduce
from itertools import product

import numpy as np
from nibabel import orientations

from bids_app.core.runtime.threads import run_in_chunks

BoundingBox = tuple[slice, ...]
_CACHE_BLOCK_SIZE = 2**16  # elements per block, few enough to stay in the CPU cache


def apply_affine(matrix: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Apply the 4 x 4 affine `matrix` to floating-point `points` of shape (3, ...), in their own precision."""
    matrix = matrix.astype(points.dtype)
    transformed = matrix[:3, :3] @ points.reshape(3, -1)
    transformed += matrix[:3, 3:]
    return transformed.reshape(points.shape)


def unmask_channels(values: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Scatter `values`, of shape (channel, voxel in `mask`), into images that are zero outside `mask`."""
    images = np.zeros((len(values), *mask.shape), values.dtype)
    # Boolean assignment is fastest one channel at a time.
    for image, channel in zip(images, values, strict=True):
        image[mask] = channel
    return images


def copy_to_c_order(data: np.ndarray) -> np.ndarray:
    """Copy `data` to C order, in cache-sized tiles, which is faster when its axes are stored in another order."""
    copy = np.empty(data.shape, data.dtype)
    tile_size = round(_CACHE_BLOCK_SIZE ** (1 / data.ndim))
    tiles = list(
        product(
            *([slice(tile_start, tile_start + tile_size) for tile_start in range(0, n, tile_size)] for n in data.shape)
        )
    )

    def copy_tiles(start: int, stop: int) -> None:
        for tile in tiles[start:stop]:
            copy[tile] = data[tile]

    run_in_chunks(copy_tiles, len(tiles))
    return copy


def make_translation(offset: np.ndarray) -> np.ndarray:
    matrix = np.eye(4)
    matrix[:3, 3] = offset
    return matrix


@dataclass(frozen=True, eq=False)
class Grid:
    """A lattice of voxels. `affine` maps voxel indices to world coordinates."""

    shape: tuple[int, ...]
    affine: np.ndarray

    @classmethod
    def from_bounds(cls, low: tuple[float, ...], high: tuple[float, ...], spacing: float) -> Grid:
        """Create an axis-aligned grid whose first voxel is at `low`, and whose last is at or just past `high`."""
        shape = np.ceil(np.subtract(high, low) / spacing - 1e-6).astype(int) + 1
        return cls(tuple(shape.tolist()), make_translation(np.array(low)) @ np.diag([spacing] * 3 + [1.0]))

    @property
    def zooms(self) -> np.ndarray:
        return np.linalg.norm(self.affine[:3, :3], axis=0)

    @property
    def voxel_volume(self) -> float:
        return float(abs(np.linalg.det(self.affine[:3, :3])))

    def compute_points(self) -> np.ndarray:
        """Compute the world coordinates of every voxel, as float32 of shape (3, i, j, k)."""
        i, j, k = np.indices(self.shape, np.float32, sparse=True)
        points = np.empty((3, *self.shape), np.float32)
        for out, row in zip(points, self.affine[:3].astype(np.float32), strict=True):
            np.add(row[0] * i + row[1] * j + row[3], row[2] * k, out=out)
        return points

    def compute_corners(self) -> np.ndarray:
        """Compute the world coordinates of the corner voxels, of shape (3, 8)."""
        return apply_affine(self.affine, np.array(list(product(*[(0.0, n - 1.0) for n in self.shape]))).T)

    def contains(self, points: np.ndarray, margin_voxels: float = 0.5) -> np.ndarray:
        """Test which `points` lie at most `margin_voxels` beyond the outermost voxel centres."""
        world_to_voxel = np.linalg.inv(self.affine)
        flat_points = points.reshape(3, -1)
        is_inside = np.ones(flat_points.shape[1], bool)
        for block_start in range(0, len(is_inside), _CACHE_BLOCK_SIZE):
            block = slice(block_start, block_start + _CACHE_BLOCK_SIZE)
            for coordinates, axis_length in zip(
                apply_affine(world_to_voxel, flat_points[:, block]), self.shape, strict=True
            ):
                is_inside[block] &= (coordinates >= -margin_voxels) & (coordinates <= axis_length - 1 + margin_voxels)
        return is_inside.reshape(points.shape[1:])

    def to_voxel_indices(self, points: np.ndarray) -> np.ndarray:
        """Return the indices of the voxel nearest to each point. They are not clipped to the grid."""
        return np.rint(apply_affine(np.linalg.inv(self.affine), points)).astype(int)

    def find_closest_axis(self, direction: np.ndarray) -> int:
        """Find the voxel axis that is most nearly parallel or antiparallel to the world vector `direction`."""
        return int(np.argmax(np.abs(direction @ self.affine[:3, :3] / self.zooms)))

    def with_spacing(self, spacing: float) -> Grid:
        """Return a grid with the same axes and centre, and isotropic voxels of `spacing` mm."""
        step = spacing / self.zooms
        extent = np.array(self.shape) - 1
        shape = np.maximum(np.rint(extent / step), 1).astype(int) + 1
        start = (extent - (shape - 1) * step) / 2
        return Grid(tuple(shape.tolist()), self.affine @ make_translation(start) @ np.diag([*step, 1.0]))

    def compute_bounding_box(self, points: np.ndarray, margin_mm: float = 0.0) -> BoundingBox:
        """Compute the slices that enclose `points` with a margin, clipped to the grid and at least 2 voxels long."""
        indices = apply_affine(np.linalg.inv(self.affine), points.reshape(3, -1))
        margin = margin_mm / self.zooms
        low = np.clip(np.floor(indices.min(1) - margin + 1e-3), 0, np.array(self.shape) - 2).astype(int)
        high = np.clip(np.ceil(indices.max(1) + margin - 1e-3) + 1, low + 2, self.shape).astype(int)
        return tuple(slice(start, stop) for start, stop in zip(low.tolist(), high.tolist(), strict=True))

    def crop(self, box: BoundingBox) -> Grid:
        start = np.array([axis.start for axis in box])
        return Grid(tuple(axis.stop - axis.start for axis in box), self.affine @ make_translation(start))


@dataclass(frozen=True, eq=False)
class Volume:
    """An image of shape (i, j, k) or (channel, i, j, k). `affine` maps voxel indices to world coordinates."""

    data: np.ndarray
    affine: np.ndarray

    @property
    def grid(self) -> Grid:
        return Grid(self.data.shape[-3:], self.affine)

    def with_data(self, data: np.ndarray) -> Volume:
        """Return a volume with `data` on the same grid."""
        return Volume(data, self.affine)

    def apply_inverse_affine(self, matrix: np.ndarray) -> Volume:
        """Return a volume `v` with `v(x) = self(matrix @ x)`. Only the affine changes; the data are not resampled."""
        return Volume(self.data, np.linalg.inv(matrix) @ self.affine)

    def get_channel(self, index: int) -> Volume:
        return self.with_data(self.data[index])

    def average_channels(self, channel_indices: np.ndarray) -> np.ndarray:
        """Average the channels at `channel_indices`, without copying them all."""
        return reduce(np.add, (self.data[index] for index in channel_indices)) / len(channel_indices)

    def crop(self, box: BoundingBox) -> Volume:
        return Volume(np.ascontiguousarray(self.data[..., box[0], box[1], box[2]]), self.grid.crop(box).affine)

    def find_nonzero_points(self) -> np.ndarray:
        """Find the world coordinates of the non-zero voxels, of shape (3, point)."""
        mask = self.data.astype(bool, copy=False)
        indices = np.broadcast_arrays(*np.indices(mask.shape, np.float32, sparse=True))
        return apply_affine(self.affine, np.stack([axis_indices[mask] for axis_indices in indices]))

    def find_nonzero_bounds(self) -> np.ndarray:
        """Find the world coordinates, of shape (3, 2), of the first and last corners of the non-zero bounding box."""
        nonzero_indices = [np.flatnonzero(self.data.any(axis=other_axes)) for other_axes in ((1, 2), (0, 2), (0, 1))]
        return apply_affine(self.affine, np.array([indices[[0, -1]] for indices in nonzero_indices], float))

    def compute_centroid(self) -> np.ndarray:
        """Compute the intensity-weighted mean position, in world coordinates."""
        profiles = [self.data.sum(axis=other_axes, dtype=float) for other_axes in ((1, 2), (0, 2), (0, 1))]
        return apply_affine(
            self.affine, np.array([profile @ np.arange(profile.size) / profile.sum() for profile in profiles])
        )

    def reorient_to(self, affine: np.ndarray) -> Volume:
        """Permute and flip the voxel axes to match the orientation of `affine`, without resampling."""
        transform = orientations.ornt_transform(
            orientations.io_orientation(self.affine), orientations.io_orientation(affine)
        )
        spatial_first = np.moveaxis(self.data, (-3, -2, -1), (0, 1, 2))
        data = np.moveaxis(orientations.apply_orientation(spatial_first, transform), (0, 1, 2), (-3, -2, -1))
        return Volume(data, self.affine @ orientations.inv_ornt_aff(transform, self.grid.shape))

    def as_ras(self) -> Volume:
        """Return the volume in RAS orientation and C order, so that no result depends on a file's storage order."""
        reoriented = self.reorient_to(np.eye(4))
        return (
            reoriented if reoriented.data.flags.c_contiguous else reoriented.with_data(copy_to_c_order(reoriented.data))
        )

    def round_affine(self) -> Volume:
        """Round the voxel axes to 0.0001 mm, and the position of the centre to 0.01 mm.

        Files of one scan differ in the last digits of their geometry, which registration would amplify. The rounding
        offset is 0.44 instead of 0.5, so that no common value, such as 0.46875, lies on a tie.
        """
        centre_index = (np.array(self.grid.shape) - 1) / 2
        affine = np.eye(4)
        affine[:3, :3] = np.floor(self.affine[:3, :3] * 1e4 + 0.44) / 1e4
        affine[:3, 3] = (
            np.floor((self.affine[:3] @ [*centre_index, 1]) * 100 + 0.44) / 100 - affine[:3, :3] @ centre_index
        )
        return Volume(self.data, affine)

    def embed_in_grid(self, grid: Grid) -> Volume:
        """Undo `as_ras`, `round_affine` and `crop`: copy the voxels into their original `grid`, padded with zeros."""
        reoriented = self.reorient_to(grid.affine)
        # In Fortran order, as in a NIfTI file.
        data = np.zeros(self.data.shape[:-3] + grid.shape[::-1], self.data.dtype).swapaxes(-3, -1)
        start_indices = np.rint(np.linalg.solve(grid.affine, reoriented.affine[:, 3])[:3]).astype(int)
        i, j, k = (slice(start, start + size) for start, size in zip(start_indices, reoriented.grid.shape, strict=True))
        data[..., i, j, k] = reoriented.data
        return Volume(data, grid.affine)
