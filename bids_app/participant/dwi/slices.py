"""Detection of slices corrupted by motion during their acquisition: signal dropout and spin-history stripes."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage, stats

from bids_app.core.imaging.filters import convolve_separable
from bids_app.core.runtime.threads import map_in_threads

MAX_STRIPE_RESIDUAL = 0.1
_OUTLIER_Z_SCORE = 5.0
_MIN_OUTLIER_LOG_RATIO = 0.13  # a large slice that is nearer than this to its prediction is never an outlier
_MIN_SLICE_VOXELS = 20
_MAX_STRIPE_DEPTH = 0.06
_MAX_STRIPE_DEPTH_WITH_HIGH_RESIDUAL = 0.035


@dataclass(frozen=True, eq=False)
class SliceDeviations:
    """The deviation of each acquired slice of one shell from its prediction. Both arrays are (volume, slice)."""

    log_ratio: np.ndarray  # of the brain's signal to its prediction; 0 in a slice with almost no brain
    relative_area: np.ndarray  # of the brain, relative to the volume's largest slice

    @classmethod
    def from_prediction(
        cls, observed: list[np.ndarray], predicted: np.ndarray, brain_masks: np.ndarray, slice_axis: int
    ) -> SliceDeviations:
        """Compare `observed` with `predicted` within `brain_masks`. Each has one 3D array per volume."""
        in_plane_axes = tuple(axis for axis in range(3) if axis != slice_axis)

        def sum_slices(index: int) -> list[np.ndarray]:
            mask = brain_masks[index]
            sums = [np.sum(volumes[index], in_plane_axes, float, where=mask) for volumes in (observed, predicted)]
            return [*np.maximum(sums, 1e-6), mask.sum(in_plane_axes)]

        slice_sums = map_in_threads(sum_slices, range(len(brain_masks)))
        observed_sums, predicted_sums, voxel_counts = np.swapaxes(slice_sums, 0, 1)
        log_ratios = np.ma.masked_where(
            voxel_counts < _MIN_SLICE_VOXELS, np.maximum(np.log(observed_sums / predicted_sums), -3)
        )
        # A volume's overall intensity varies with its direction, by a few percent at most.
        volume_offsets = np.ma.clip(np.ma.median(log_ratios, axis=1, keepdims=True), -0.05, 0.05)
        relative_area = voxel_counts / np.maximum(voxel_counts.max(1, keepdims=True), 1)
        return cls(np.ma.filled(log_ratios - volume_offsets, 0), relative_area)

    def detect_outliers(self) -> np.ndarray:
        """Mark slices that deviate from the same slice of other volumes. Small and bright ones have wider limits."""
        centred = self.log_ratio - np.median(self.log_ratio, axis=0)
        std = stats.median_abs_deviation(centred, axis=0, scale="normal")
        std = ndimage.median_filter(std, 7, mode="nearest")  # few volumes give a noisy estimate for a single slice
        min_limit = _MIN_OUTLIER_LOG_RATIO / np.sqrt(np.clip(self.relative_area / 0.6, 0.03, 1))
        limit = np.maximum(_OUTLIER_Z_SCORE * std, min_limit)
        return (centred < -limit) | (centred > 2 * limit)

    def compute_stripe_depth(self) -> np.ndarray:
        """Return, for each volume, the approximate fraction by which the signals of adjacent slices differ."""
        weights = np.minimum(self.relative_area[:, :-2], self.relative_area[:, 2:]) ** 2 + 1e-9
        return np.sqrt(np.average(np.diff(self.log_ratio, 2) ** 2, axis=1, weights=weights)) / 2

    def compute_variance_inflation(self) -> np.ndarray:
        """Return each volume's noise factor as a predictor, from the stripes that remain after outlier replacement."""
        cleaned = SliceDeviations(self.log_ratio * ~self.detect_outliers(), self.relative_area)
        cleaned_depth = cleaned.compute_stripe_depth()
        baseline_depth = 1.5 * np.percentile(cleaned_depth, 25) + 0.01
        return 1 + (np.maximum(cleaned_depth, self.compute_stripe_depth() / 4) / baseline_depth) ** 6


def is_striped(residual: np.ndarray, depth: np.ndarray) -> np.ndarray:
    """Classify volumes by stripe `residual` and `depth`.

    At a high b-value, contrast alone can raise `residual` above its limit, so `depth` must confirm it.
    """
    has_high_residual = residual > MAX_STRIPE_RESIDUAL
    return (has_high_residual & (depth > _MAX_STRIPE_DEPTH_WITH_HIGH_RESIDUAL)) | (depth > _MAX_STRIPE_DEPTH)


def compute_stripe_index(volumes: list[np.ndarray], slice_axis: int) -> np.ndarray:
    """Return the apparent stripe index of Neto-Henriques for one shell's `volumes`. The smoothest volume has 1."""
    weights = [np.array([1.0, -2.0, 1.0]) if axis == slice_axis else np.ones(5) for axis in range(3)]
    sums = map_in_threads(lambda volume: np.abs(convolve_separable(volume, weights)).sum(dtype=float), volumes)
    roughness = np.array(sums) + 1e-12
    # A blank volume is a dropout, and must not become the reference for the others.
    return roughness / roughness[roughness > 0.5 * np.median(roughness)].min()


def compute_stripe_residual(stripe_index: np.ndarray, expected_index: np.ndarray) -> np.ndarray:
    """Return the residual of `stripe_index` from a robust regression on `expected_index`."""
    has_variation = np.ptp(expected_index) > 1e-3
    slope = np.clip(stats.siegelslopes(stripe_index, expected_index).slope, 0, 1.5) if has_variation else 0
    residual = stripe_index - slope * expected_index
    # Stripes only raise the index, so the intercept is fitted to the lowest volumes, however many are striped.
    return residual - np.median(residual[residual <= np.percentile(residual, 20) + MAX_STRIPE_RESIDUAL])
