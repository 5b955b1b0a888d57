"""The white-matter skeleton of TBSS: the ridge of a cohort's mean FA, and each scan's projection onto it.

Lengths are in voxels of the template's 1 mm grid. Voxel indices and offsets refer to flattened C-order arrays.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from bids_app.core.atlases import pack
from bids_app.core.atlases.regional import MIN_COVERAGE
from bids_app.core.errors import DataError
from bids_app.core.imaging.filters import convolve_separable
from bids_app.core.imaging.morphology import propagate_squared_distances
from bids_app.core.imaging.volume import Volume, apply_affine
from bids_app.core.imaging.warp import Warp
from bids_app.core.runtime.kernels import kernel
from bids_app.group.features.voxel_set import CENTRE_OFFSET_INDEX, NEIGHBOUR_OFFSETS, VoxelSet, to_flat_offsets
from bids_app.participant.dwi.standard import sample_within_mask

MIN_SKELETON_FA = 0.2
_MIN_CENTROID_OFFSET = 0.1  # the distance to the local centroid of FA above which it gives the tract's normal
_SEARCH_SIGMA = 10.0  # of the Gaussian that weights FA by its distance from the skeleton
_MAX_SEARCH_STEPS = 30
_GRID_MARGIN = 3  # voxels at the edge of the grid that cannot be in the skeleton
_MIN_WHITE_MATTER_PRIOR = 0.05
_MIN_SKELETON_VOXELS = 1000
_FIRST_AXIS_INDEX = CENTRE_OFFSET_INDEX + 1
_LATTICE_AXES = NEIGHBOUR_OFFSETS[_FIRST_AXIS_INDEX:]  # 13 directions, each of which also represents its opposite
_AXIS_COUNT = len(_LATTICE_AXES)


@kernel
def _estimate_normals(fa: np.ndarray, voxels: np.ndarray, flat_offsets: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Return, for each of `voxels`, the index in `_LATTICE_AXES` of the direction perpendicular to the tract.

    `offsets` is `NEIGHBOUR_OFFSETS`, and `flat_offsets` its equivalent in the flattened `fa`.
    """
    normal_indices = np.zeros(len(voxels), np.int8)
    for n, voxel in enumerate(voxels):
        x = y = z = fa_sum = 0.0
        for m in range(27):
            value = fa[voxel + flat_offsets[m]]
            x += value * offsets[m, 0]
            y += value * offsets[m, 1]
            z += value * offsets[m, 2]
            fa_sum += value
        length = np.sqrt(x * x + y * y + z * z)
        if length > _MIN_CENTROID_OFFSET * fa_sum:  # Away from the ridge, FA increases toward the tract's centre.
            # The rounded unit vector, read as a balanced ternary number, is its row's distance from the centre row.
            normal_indices[n] = abs(9 * round(x / length) + 3 * round(y / length) + round(z / length)) - 1
            continue
        max_curvature = -np.inf
        for m in range(_FIRST_AXIS_INDEX, 27):
            squared_length = offsets[m, 0] ** 2 + offsets[m, 1] ** 2 + offsets[m, 2] ** 2
            curvature = (2 * fa[voxel] - fa[voxel + flat_offsets[m]] - fa[voxel - flat_offsets[m]]) / squared_length
            if curvature > max_curvature:
                max_curvature = curvature
                normal_indices[n] = m - _FIRST_AXIS_INDEX
    return normal_indices


@kernel
def _apply_mode_filter(normal_image: np.ndarray, voxels: np.ndarray, flat_offsets: np.ndarray) -> np.ndarray:
    """Return the most frequent value of `normal_image` around each of `voxels`, ignoring the missing value -1."""
    modes = np.empty(len(voxels), np.int8)
    counts = np.empty(_AXIS_COUNT + 1, np.int64)  # The last element counts the value -1.
    for n, voxel in enumerate(voxels):
        counts[:] = 0
        for offset in flat_offsets:
            counts[normal_image[voxel + offset]] += 1
        modes[n] = np.argmax(counts[:_AXIS_COUNT])
    return modes


def _compute_squared_distances(mask: np.ndarray) -> np.ndarray:
    """Compute the flattened squared distance to `mask`, which is exact within the longest diagonal search."""
    initial_distances = np.where(mask, 0, np.float32(1e9))
    return propagate_squared_distances(initial_distances, np.ones(3), _MAX_SEARCH_STEPS * np.sqrt(3)).ravel()


@kernel
def _count_search_steps(distances: np.ndarray, voxels: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """Count the `steps` that can be taken from each of `voxels` before `distances` decreases or is 0."""
    step_counts = np.zeros(len(voxels), np.uint8)
    for n, voxel in enumerate(voxels):
        while step_counts[n] < _MAX_SEARCH_STEPS and 0 <= voxel + steps[n] < len(distances):
            if distances[voxel + steps[n]] < max(distances[voxel], 0.5):
                break
            voxel += steps[n]
            step_counts[n] += 1
    return step_counts


@kernel
def _find_fa_maxima(
    fa: np.ndarray, voxels: np.ndarray, steps: np.ndarray, step_lengths: np.ndarray, step_counts: np.ndarray
) -> np.ndarray:
    """Return the voxel of maximum distance-weighted `fa` on the search line through each of `voxels`."""
    best_voxels = voxels.copy()
    for n, voxel in enumerate(voxels):
        best_score = fa[voxel]
        for side in range(2):
            for step_count in range(1, step_counts[side, n] + 1):
                candidate = voxel + (1 - 2 * side) * step_count * steps[n]
                if fa[candidate] > best_score:
                    score = fa[candidate] * np.exp(-0.5 * (step_count * step_lengths[n] / _SEARCH_SIGMA) ** 2)
                    if score > best_score:
                        best_score = score
                        best_voxels[n] = candidate
    return best_voxels


def erode_one_voxel(mask: np.ndarray) -> np.ndarray:
    """Erode `mask` by a 3 x 3 x 3 cube, which removes the bright rim of an FA map."""
    return convolve_separable(mask, [np.ones(3)] * 3) > 26.5


@dataclass(frozen=True, eq=False)
class Skeleton(VoxelSet):
    """The voxels of a skeleton, each with the line along which a scan's FA is searched."""

    normal_indices: np.ndarray  # (voxel,): the index in `_LATTICE_AXES` of the direction perpendicular to the tract
    search_step_counts: np.ndarray  # (2, voxel): the extent of the search along that direction, and against it

    @classmethod
    def from_mean_fa(cls, mean_fa: Volume, allowed_mask: np.ndarray | bool = True) -> Skeleton:
        """Find the ridge of `mean_fa` within `allowed_mask`. `mean_fa` must be 0 where the cohort lacks coverage."""
        shape = mean_fa.data.shape
        interior = (slice(_GRID_MARGIN, -_GRID_MARGIN),) * 3
        brain_mask = np.zeros(shape, bool)
        brain_mask[interior] = mean_fa.data[interior] > 0
        fa = mean_fa.data.astype(np.float32).ravel()
        brain_voxels = np.flatnonzero(brain_mask)
        flat_offsets = to_flat_offsets(NEIGHBOUR_OFFSETS, shape)
        normal_image = np.full(fa.size, -1, np.int8)
        normal_image[brain_voxels] = _estimate_normals(fa, brain_voxels, flat_offsets, NEIGHBOUR_OFFSETS)
        voxels = brain_voxels[((mean_fa.data >= MIN_SKELETON_FA) & allowed_mask).ravel()[brain_voxels]]
        normal_indices = _apply_mode_filter(normal_image, voxels, flat_offsets)

        steps = flat_offsets[_FIRST_AXIS_INDEX:][normal_indices]
        voxel_fa = fa[voxels]
        # One inequality is strict, so that exactly one of two equal neighbours is on the ridge.
        is_ridge = (voxel_fa >= fa[voxels + steps]) & (voxel_fa > fa[voxels - steps])
        is_ridge &= (voxel_fa >= fa[voxels + 2 * steps]) & (voxel_fa > fa[voxels - 2 * steps])
        mask = np.zeros(shape, bool)
        mask.flat[voxels[is_ridge]] = True
        # The second distance is constant along the brain's edge, where only the first stops short of the next ridge.
        distance_maps = [_compute_squared_distances(mask), _compute_squared_distances(mask | ~brain_mask)]
        step_counts = [
            [_count_search_steps(distances, voxels[is_ridge], sign * steps[is_ridge]) for sign in (1, -1)]
            for distances in distance_maps
        ]
        return cls(mean_fa.with_data(mask), normal_indices[is_ridge], np.min(step_counts, axis=0))

    def __len__(self) -> int:
        return len(self.normal_indices)

    def find_projection_points(self, fa: np.ndarray) -> np.ndarray:
        """Return the world coordinates, (3, voxel), of the ridge of a scan's `fa`, which is on the skeleton's grid."""
        steps = to_flat_offsets(_LATTICE_AXES, fa.shape)[self.normal_indices]
        step_lengths = np.linalg.norm(_LATTICE_AXES, axis=1)[self.normal_indices]
        ridge_voxels = _find_fa_maxima(
            fa.astype(np.float32).ravel(), np.flatnonzero(self.mask.data), steps, step_lengths, self.search_step_counts
        )
        return apply_affine(self.mask.affine, np.array(np.unravel_index(ridge_voxels, fa.shape), np.float32))


def resample_fa_to_template(fa: Volume, mask: Volume, warp: Warp) -> np.ndarray:
    """Resample the native `fa` to the template's 1 mm grid. The result is 0 outside `mask`, eroded by one voxel."""
    brain_mask = pack.load_intracranial_mask()
    values = np.zeros(brain_mask.data.shape, np.float32)
    is_covered = np.zeros_like(brain_mask.data)
    native_points = warp.map_forward(brain_mask.find_nonzero_points())
    values[brain_mask.data], is_covered[brain_mask.data] = sample_within_mask(fa, mask, native_points)
    return values * erode_one_voxel(is_covered)


def compute_mean_fa(maps: Iterable[np.ndarray]) -> Volume:
    """Average `maps` from `resample_fa_to_template`. The result is 0 where under `MIN_COVERAGE` of them have data.

    One map may always be missing, so that a single scan's signal void cannot cut the cohort's skeleton.
    """
    template = pack.load_fa_template()
    sums = np.zeros(template.data.shape)
    observed_counts = np.zeros(template.data.shape, np.int32)
    map_count = 0
    for image in maps:
        sums += image
        observed_counts += image > 0
        map_count += 1
    is_covered = observed_counts >= min(map_count - 1, MIN_COVERAGE * map_count)
    return template.with_data((sums * is_covered / np.maximum(observed_counts, 1)).astype(np.float32))


def build_white_matter_skeleton(mean_fa: Volume) -> Skeleton:
    """Build the skeleton of `mean_fa`, without the ridge that motion and partial volume create at the brain's edge.

    Raises
    ------
    DataError
        If the skeleton has fewer than `_MIN_SKELETON_VOXELS` voxels.
    """
    skeleton = Skeleton.from_mean_fa(mean_fa, pack.load_tissue_priors().data[1] > _MIN_WHITE_MATTER_PRIOR)
    if len(skeleton) < _MIN_SKELETON_VOXELS:
        raise DataError(
            f"the skeleton has only {len(skeleton)} voxels, and needs {_MIN_SKELETON_VOXELS}: the scans share too "
            "little of the brain. Exclude those with a partial field of view"
        )
    return skeleton


def project_to_skeleton(skeleton: Skeleton, metrics: Volume, mask: Volume, warp: Warp) -> np.ndarray:
    """Sample the native `metrics` on the ridge of their first channel, which must be FA.

    The result has shape (metric, skeleton voxel), and is NaN where the scan has no data.
    """
    fa = resample_fa_to_template(metrics.get_channel(0), mask, warp)
    values, _ = sample_within_mask(metrics, mask, warp.map_forward(skeleton.find_projection_points(fa)))
    return np.where(fa[skeleton.mask.data] > 0, values, np.float32(np.nan))
