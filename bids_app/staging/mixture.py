"""Each biomarker's density before and after its event.

Values are in control SDs, signed so that higher is more abnormal. A biomarker's two densities share a uniform grid.
"""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import isotonic_regression

from bids_app.core.runtime.kernels import kernel
from bids_app.staging.sequence import MAX_LOG_RATIO

_NODE_COUNT = 128
_MIN_GRID_SCORE = -8  # control SDs; the grid extends 1 SD beyond the data, clipped to these limits
_MAX_GRID_SCORE = 25
_SAVED_GRID_ROUNDING = 0.25  # control SDs
_DENSITY_FLOOR = 1e-12
_KERNEL_RADIUS = 11.0  # bandwidths; the tail beyond is below the rounding error of `_DENSITY_FLOOR`
_GAUSSIAN_PRIOR_COUNT = 60.0  # participants; the weight of the fitted Gaussian against the kernel density estimate
_VARIANCE_PRIOR_COUNT = 15.0  # participants; the weight of the controls' variance against the sample variance
_MIN_SHIFT_CV = 0.15  # lower bound on the SD of the biomarkers' shifts, as a fraction of their mean


def _compute_weighted_moments(values: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the total weight, mean and variance of each column of `values`."""
    counts = np.einsum("nb->b", weights) + 1e-9
    means = np.einsum("nb,nb->b", weights, values) / counts
    return counts, means, np.einsum("nb,nb->b", weights, (values - means) ** 2) / counts


def _compute_gaussian_density(grid: np.ndarray, mean: np.ndarray, variance: np.ndarray) -> np.ndarray:
    return np.exp(-0.5 * (grid - mean[:, None]) ** 2 / variance[:, None]) / np.sqrt(2 * np.pi * variance[:, None])


@kernel
def _estimate_kernel_density(
    grid: np.ndarray, values: np.ndarray, weights: np.ndarray, bandwidths: np.ndarray
) -> np.ndarray:
    """Return (biomarker, node): the weighted density of `values`, by linear binning and Gaussian convolution."""
    density = np.zeros(grid.shape)
    for b in range(len(grid)):
        step = grid[b, 1] - grid[b, 0]
        histogram = np.zeros(_NODE_COUNT)
        total_weight = 1e-12
        for n in range(len(values)):
            position = min(max((values[n, b] - grid[b, 0]) / step, 0.0), _NODE_COUNT - 1.001)
            node = int(position)
            histogram[node] += weights[n, b] * (node + 1 - position)
            histogram[node + 1] += weights[n, b] * (position - node)
            total_weight += weights[n, b]
        taps = np.exp(-0.5 * (np.arange(1 - _NODE_COUNT, _NODE_COUNT) * step / bandwidths[b]) ** 2)
        scale = 1 / (taps.sum() * step * total_weight)
        radius = int(min(_KERNEL_RADIUS * bandwidths[b] / step, _NODE_COUNT))
        for source_node in range(_NODE_COUNT):
            start = max(source_node - radius, 0)
            mass = scale * histogram[source_node]
            window = density[b, start : source_node + radius + 1]
            window_taps = taps[_NODE_COUNT - 1 - source_node + start :]
            for node in range(len(window) if mass else 0):
                window[node] += mass * window_taps[node]
    return density


@kernel
def _interpolate_on_grid(values: np.ndarray, grid: np.ndarray, curves: np.ndarray) -> np.ndarray:
    """Interpolate as `np.interp` does for each biomarker, without searching the uniform `grid`. NaN maps to 0."""
    interpolated = np.zeros(values.shape)
    last_node = grid.shape[1] - 1
    for b in range(len(grid)):
        nodes_per_unit = last_node / (grid[b, last_node] - grid[b, 0])
        for n in range(len(values)):
            if not np.isnan(values[n, b]):
                position = min(max((values[n, b] - grid[b, 0]) * nodes_per_unit, 0.0), last_node)
                node = min(int(position), last_node - 1)
                interpolated[n, b] = curves[b, node] + (position - node) * (curves[b, node + 1] - curves[b, node])
    return interpolated


def _shrink_shifts(shifts: np.ndarray, sampling_variances: np.ndarray) -> np.ndarray:
    """Shrink `shifts` toward their common mean by empirical Bayes, and clip them at 0.

    A late event has occurred in few patients. Without pooling, its shift is underestimated, and it is mistaken for an
    early event with a small effect.
    """
    prior_variance = 0.0
    for _ in range(3):
        precision = 1 / (sampling_variances + prior_variance)
        prior_mean = precision @ shifts / precision.sum()
        excess_variance = precision**2 @ ((shifts - prior_mean) ** 2 - sampling_variances) / (precision**2).sum()
        prior_variance = max(excess_variance, (_MIN_SHIFT_CV * prior_mean) ** 2, 1e-6)
    return np.maximum(prior_mean + (shifts - prior_mean) * prior_variance / (prior_variance + sampling_variances), 0)


def _fit_isotonic_rows(rows: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Fit a non-decreasing curve to each row. Offsets separate the rows, so that one regression fits them all."""
    offsets = (np.ptp(rows) + 1) * np.arange(len(rows))[:, None]
    return isotonic_regression((rows + offsets).ravel(), weights=weights.ravel()).x.reshape(rows.shape) - offsets


@dataclass(frozen=True, eq=False)
class BiomarkerMixtures:
    """The normal and abnormal densities of all biomarkers. Each array is (biomarker, node)."""

    grid: np.ndarray
    normal_density: np.ndarray
    abnormal_density: np.ndarray
    log_ratio: np.ndarray  # non-decreasing along the grid, so that a more abnormal value never lowers the stage

    @classmethod
    def fit(cls, values: np.ndarray, event_probabilities: np.ndarray, use_kde: bool = True) -> BiomarkerMixtures:
        """Fit both densities of each biomarker.

        Parameters
        ----------
        values : ndarray of shape (participant, biomarker)
            NaN values are ignored.
        event_probabilities : ndarray of shape (participant, biomarker)
            Probability that the event has occurred; 0 for controls.
        use_kde : bool
            Whether to blend a kernel density estimate into each fitted Gaussian.
        """
        is_observed = ~np.isnan(values)
        # `fmin` and `fmax` ignore NaN, so that a biomarker with no value in a resample still has a grid.
        low = np.fmax(np.fmin.reduce(values), _MIN_GRID_SCORE)
        high = np.fmin(np.fmax.reduce(values), _MAX_GRID_SCORE)
        grid = np.linspace(low - 1, high + 1, _NODE_COUNT, axis=1)
        values = np.clip(np.where(is_observed, values, 0), grid[:, 0], grid[:, -1])

        normal_weights = is_observed * (1 - event_probabilities)
        abnormal_weights = is_observed * event_probabilities
        normal_counts, normal_means, normal_variances = _compute_weighted_moments(values, normal_weights)
        abnormal_counts, abnormal_means, abnormal_variances = _compute_weighted_moments(values, abnormal_weights)
        normal_variances = (normal_counts * normal_variances + _VARIANCE_PRIOR_COUNT) / (
            normal_counts + _VARIANCE_PRIOR_COUNT
        )
        shifts = _shrink_shifts(abnormal_means - normal_means, 2 * normal_variances / abnormal_counts)
        abnormal_variances = (abnormal_counts * abnormal_variances + _VARIANCE_PRIOR_COUNT * normal_variances) / (
            abnormal_counts + _VARIANCE_PRIOR_COUNT
        )

        densities = []
        for weights, counts, sample_means, means, variances in (
            (normal_weights, normal_counts, normal_means, normal_means, normal_variances),
            (abnormal_weights, abnormal_counts, abnormal_means, normal_means + shifts, abnormal_variances),
        ):
            density = _compute_gaussian_density(grid, means, variances)
            if use_kde:
                # Scott's rule. The values are contracted to cancel the variance that the kernel adds.
                bandwidth_factor = np.maximum(counts, 2) ** -0.2
                contracted_values = means + (values - sample_means) * np.sqrt(1 - bandwidth_factor**2)
                kde_weight = (counts / (counts + _GAUSSIAN_PRIOR_COUNT))[:, None]
                kernel_density = _estimate_kernel_density(
                    np.ascontiguousarray(grid), contracted_values, weights, bandwidth_factor * np.sqrt(variances)
                )
                density = kde_weight * kernel_density + (1 - kde_weight) * density
            densities.append(density + _DENSITY_FLOOR)

        normal_density, abnormal_density = densities
        log_ratio = _fit_isotonic_rows(np.log(abnormal_density / normal_density), normal_density + abnormal_density)
        return cls(grid, normal_density, abnormal_density, np.clip(log_ratio, -MAX_LOG_RATIO, MAX_LOG_RATIO))

    def remove_training_values(self) -> BiomarkerMixtures:
        """Return a copy that is safe to save, with only what `compute_log_ratios` needs.

        Each end of `grid` reveals one participant's score, so it is rounded inwards. `normal_density` and
        `abnormal_density` are kernel density estimates, which can be deconvolved into scores, so they are set to zero.
        """
        low = np.ceil(self.grid[:, 0] / _SAVED_GRID_ROUNDING) * _SAVED_GRID_ROUNDING
        high = np.floor(self.grid[:, -1] / _SAVED_GRID_ROUNDING) * _SAVED_GRID_ROUNDING
        grid = np.linspace(low, high, _NODE_COUNT, axis=1)
        log_ratio = np.ascontiguousarray(self.compute_log_ratios(grid.T).T)
        return BiomarkerMixtures(grid, np.zeros(grid.shape), np.zeros(grid.shape), log_ratio)

    def compute_log_ratios(self, values: np.ndarray) -> np.ndarray:
        """Return (participant, biomarker): `log_ratio` interpolated at `values`, and 0 where a value is missing."""
        return _interpolate_on_grid(
            np.ascontiguousarray(values, float), np.ascontiguousarray(self.grid), self.log_ratio
        )
