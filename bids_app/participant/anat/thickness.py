"""Volume-based cortical thickness, after the projection-based method of Dahnke et al. (2013).

As in that method, the distance from white matter is followed outward to CSF or, in a closed sulcus, to the ridge of
the distance map, beyond which the opposite bank is closer. Unlike it, rays start on a sub-voxel white surface and
integrate the partial volume, so the result is not quantised by the voxel grid.
"""

from dataclasses import dataclass

import numpy as np

from bids_app.core.atlases import labels, pack
from bids_app.core.atlases.regional import RegionalMeasure, average_by_label
from bids_app.core.imaging.filters import as_channels, compute_masked_local_mean
from bids_app.core.imaging.interpolation import HALF, ONE, interpolate_trilinear, locate_voxel
from bids_app.core.imaging.morphology import propagate_squared_distances
from bids_app.core.imaging.sampling import sample_labels, sample_volume
from bids_app.core.imaging.volume import Volume, apply_affine
from bids_app.core.imaging.warp import Warp, compute_central_difference
from bids_app.core.runtime.kernels import kernel
from bids_app.core.runtime.threads import run_in_chunks
from bids_app.participant.anat.coverage import RegionCoverage, ScanCoverage

MAX_THICKNESS_MM = 6.0  # a longer ray has run along a sulcus or into the dura
CORTICAL_LABEL_IDS = range(1, 49)  # of the Harvard-Oxford atlas

_SUBCORTICAL_LABEL_IDS = (*labels.CENTRAL_GREY, *labels.LATERAL_VENTRICLES)  # treated as white matter
_STEP_VOXELS = 0.2
_MAX_OVERSHOOT_VOXELS = 1.2  # a ray whose length exceeds the distance map by more has passed the ridge


@dataclass(frozen=True, eq=False)
class ThicknessSamples:
    """Thickness at points that are evenly distributed over the white surface, just inside the cortex."""

    points: np.ndarray  # (3, n), world coordinates
    thickness_mm: np.ndarray  # (n,)

    def to_volume(self, reference: Volume) -> Volume:
        """Return the local mean of the samples at each voxel near the cortex, on the grid of `reference`."""
        values = np.zeros(reference.grid.shape, np.float32)
        values[*reference.grid.to_voxel_indices(self.points)] = self.thickness_mm
        return reference.with_data(compute_masked_local_mean(reference.with_data(values), values > 0, 1.8))


@kernel
def _update_crossing_distances(white: np.ndarray, squared_distances: np.ndarray) -> None:
    """Lower `squared_distances` in place to the squared distance along axis 1 to where `white` crosses 0.5."""
    distances = np.empty(white.shape[2], np.float32)
    row_count = white.shape[1]
    for i in range(len(white)):
        for start, stop, step in ((1, row_count, 1), (row_count - 2, -1, -1)):
            distances[:] = 1e4
            for j in range(start, stop, step):
                current = white[i, j]
                previous = white[i, j - step]
                output_row = squared_distances[i, j]
                for k in range(len(distances)):
                    has_crossed = (current[k] > HALF) != (previous[k] > HALF)
                    distances[k] = (
                        (HALF - current[k]) / (previous[k] - current[k]) if has_crossed else distances[k] + ONE
                    )
                    output_row[k] = min(output_row[k], distances[k] * distances[k])


def _compute_white_surface_distance(white: np.ndarray, max_distance: float) -> np.ndarray:
    """Return the signed distance in voxels to the nearest 0.5 crossing of `white` between two adjacent voxels.

    It is negative inside white matter, and exact up to `max_distance`. Crossings along one axis have integer
    coordinates on the other two, so their distance transform is separable.
    """
    squared_distances = np.full(white.shape, max_distance**2, np.float32)
    for axis in range(3):
        along_axis = np.full(white.shape, max_distance**2, np.float32)
        shape = (int(np.prod(white.shape[:axis])), white.shape[axis], -1)
        _update_crossing_distances(as_channels(white).reshape(shape), along_axis.reshape(shape))
        np.minimum(
            squared_distances,
            propagate_squared_distances(along_axis, np.where(np.arange(3) == axis, np.inf, 1), max_distance),
            out=squared_distances,
        )
    return np.where(white > 0.5, -1, np.float32(1)) * np.sqrt(squared_distances)


@kernel
def _integrate_rays(
    start: int,
    stop: int,
    distance: np.ndarray,
    brain: np.ndarray,
    seeds: np.ndarray,
    max_length: float,
    lengths: np.ndarray,
) -> None:
    """Integrate `brain` along the gradient of `distance` through each of `seeds[start:stop]`, into `lengths`.

    Lengths are in voxels. The entry of a ray that does not terminate within `max_length` is left unchanged.
    """
    for n in range(start, stop):
        i, j, k = seeds[n, 0], seeds[n, 1], seeds[n, 2]
        u, v, w = compute_central_difference(distance, 0, i, j, k)
        norm = np.sqrt(u * u + v * v + w * w)
        if norm < 0.6:  # the seed is on a ridge, where the outward direction is undefined
            continue
        integral = 0.0
        min_fraction = 1.0
        path_length = _STEP_VOXELS / 2
        while path_length < max_length:
            t = (path_length - distance[0, i, j, k]) / norm
            location = locate_voxel(
                brain.shape[1:], (np.float32(i + t * u), np.float32(j + t * v), np.float32(k + t * w))
            )
            fraction = interpolate_trilinear(brain, 0, location)
            if fraction < 0.05 or (min_fraction < 0.5 and fraction > min_fraction + 0.05):  # in CSF, or past it
                lengths[n] = integral
                break
            overshoot = path_length - interpolate_trilinear(distance, 0, location)
            integral = integral + _STEP_VOXELS * fraction
            min_fraction = min(min_fraction, fraction)
            if overshoot > _MAX_OVERSHOOT_VOXELS:  # the ridge is half the overshoot behind
                lengths[n] = integral - fraction * (overshoot + _STEP_VOXELS) / 2
                break
            path_length += _STEP_VOXELS


def cast_thickness_rays(white: Volume, brain: np.ndarray, cortex_mask: np.ndarray) -> ThicknessSamples:
    """Measure thickness along rays that start on the white surface, within `cortex_mask`.

    `white` is the white-matter fraction, and `brain` is the sum of the grey and white fractions, on isotropic voxels.
    """
    voxel_mm = float(white.grid.zooms[0])
    max_length = MAX_THICKNESS_MM / voxel_mm
    distance = _compute_white_surface_distance(white.data, max_length + 2)
    seed_mask = (distance >= 0.4) & (distance < 1.4) & cortex_mask & (brain > 0.2)
    seeds = np.argwhere(seed_mask[1:-1, 1:-1, 1:-1]) + 1
    lengths = np.zeros(len(seeds), np.float32)
    run_in_chunks(
        _integrate_rays,
        len(seeds),
        distance[None],
        brain.astype(np.float32)[None],
        np.ascontiguousarray(seeds),
        max_length,
        lengths,
    )
    is_valid = lengths > 0
    return ThicknessSamples(
        apply_affine(white.affine, seeds[is_valid].T.astype(np.float32)), lengths[is_valid] * voxel_mm
    )


def measure_thickness(tissue_fractions: Volume, grey_labels: np.ndarray) -> ThicknessSamples:
    """Measure the cerebral cortex. `grey_labels` is `Segmentation.grey_labels` on the same grid."""
    _, grey, white = tissue_fractions.data
    cortex_mask = grey_labels >= labels.FIRST_CORTICAL_LABEL
    cerebrum_mask = cortex_mask | np.isin(grey_labels, labels.CEREBRAL_WHITE)
    subcortical_mask = np.isin(grey_labels, _SUBCORTICAL_LABEL_IDS)
    white, brain = (np.maximum(fraction * cerebrum_mask, subcortical_mask) for fraction in (white, grey + white))
    return cast_thickness_rays(tissue_fractions.with_data(white), brain, cortex_mask)


def compute_regional_thickness(samples: ThicknessSamples, warp: Warp, coverage: ScanCoverage) -> list[RegionalMeasure]:
    """Average `samples` over the whole cortex, and over each Harvard-Oxford cortical region."""
    atlas = pack.load_atlas("HarvardOxford")
    label_ids = sample_labels(atlas.labels, warp.map_backward(samples.points))
    region_coverage = RegionCoverage(coverage, atlas.labels.data, atlas.max_label)
    regional_means = average_by_label(label_ids, samples.thickness_mm, max_label=atlas.max_label)
    cortex_mean = samples.thickness_mm[np.isin(label_ids, CORTICAL_LABEL_IDS)].mean()
    return [
        RegionalMeasure.from_value_or_reason(
            region_coverage.get_missing_reason([i] for i in CORTICAL_LABEL_IDS),
            "parkscan",
            "cortex",
            "thickness",
            cortex_mean,
        ),
        *region_coverage.build_measures(atlas, "thickness", regional_means, CORTICAL_LABEL_IDS),
    ]


def mask_thickness_to_cortex(thickness: Volume, anatomical_labels: Volume) -> Volume:
    """Resample `thickness` to the grid of `anatomical_labels`, with zero outside the cortical labels."""
    cortex_mask = anatomical_labels.data >= labels.FIRST_CORTICAL_LABEL
    values = np.zeros(anatomical_labels.data.shape, np.float32)
    values[cortex_mask] = sample_volume(thickness, anatomical_labels.with_data(cortex_mask).find_nonzero_points())
    return anatomical_labels.with_data(values)
