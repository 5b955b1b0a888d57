"""Skewed measures: the choice of a log transform, and the skew that remains after it."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import special

from bids_app.stats.least_squares import compute_covariate_basis
from bids_app.stats.missingness import group_columns_by_missingness
from bids_app.stats.shrinkage import shrink_by_mixture

# The candidate offsets, as fractions of a feature's geometric mean. The last acts much as a square root does.
_LOG_OFFSET_FRACTIONS = np.array([0.001, 0.1, 1.0])
_MIN_LOG_LIKELIHOOD_GAIN = 3.0  # required of a log transform; under 1% of normal features reach it
_HUBER_THRESHOLD = 1.5  # in robust SDs
_HUBER_ITERATIONS = 3
_SCALE_QUANTILE = 0.75  # of the absolute residuals, which gives the robust SD
_SUSPECT_THRESHOLD = 3.5  # in robust SDs
# Zeros are failed measurements, not a point mass, if they are rare and this many SDs from the other values.
_MAX_FAILED_FRACTION = 0.1
_MIN_FAILED_DISTANCE = 4
IQR_PER_SD = 1.349
_SHAPE_PRIOR_SD = 0.4
_MIN_SHAPE_SAMPLE_SIZE = 8
# The skew transform is linear beyond this many SDs on the short side, or where its slope reaches the maximum.
_SHORT_TAIL_SDS = 2.5
_MAX_SLOPE = 7.0


def apply_log_transform(values: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Return `log(values + offsets)` in the columns whose offset is positive, and `values` in the others."""
    return np.where(offsets > 0, np.log(np.maximum(values + offsets, 1e-30)), values)


def invert_log_transform(values: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Invert `apply_log_transform`."""
    is_logged = offsets > 0
    return np.where(is_logged, np.exp(np.minimum(values * is_logged, 700)) - offsets, values)


def find_point_masses(values: np.ndarray) -> np.ndarray:
    """Return a mask of the columns of `values` that are positive apart from zeros that are real measurements."""
    has_point_mass = (values == 0).any(0) & (values > 0).any(0) & ~(values < 0).any(0)
    candidates = pd.DataFrame(values[:, has_point_mass])
    low, median, high = candidates.where(candidates > 0).quantile([0.25, 0.5, 0.75]).to_numpy()
    is_common = (candidates == 0).sum().to_numpy() > _MAX_FAILED_FRACTION * candidates.count().to_numpy()
    has_point_mass[has_point_mass] = is_common | (median < _MIN_FAILED_DISTANCE * (high - low) / IQR_PER_SD)
    return has_point_mass


def _compute_geometric_means(values: np.ndarray) -> np.ndarray:
    """Return the geometric mean of the positive values in each column, or 0 if the column has a negative value."""
    is_positive = values > 0
    log_means = np.log(np.where(is_positive, values, 1)).sum(0) / np.maximum(is_positive.sum(0), 1)
    return np.exp(log_means) * ~(values < 0).any(0)


def _estimate_robust_sds(residuals: np.ndarray) -> np.ndarray:
    """Return an SD for each row of `residuals`, as a column."""
    quantiles = np.sort(np.abs(residuals, order="C"))[:, [int(_SCALE_QUANTILE * residuals.shape[1])]]
    return quantiles / special.ndtri((1 + _SCALE_QUANTILE) / 2)


def _compute_huber_residuals(values: np.ndarray, basis: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the residuals of a Huber regression of each column of `values` on `basis`, and their robust SDs."""
    residuals = values.T - values.T @ basis @ basis.T  # transposed, since contiguous rows sort several times faster
    sds = _estimate_robust_sds(residuals)
    for _ in range(_HUBER_ITERATIONS):
        residuals -= residuals.clip(-_HUBER_THRESHOLD * sds, _HUBER_THRESHOLD * sds) @ basis @ basis.T
        sds = _estimate_robust_sds(residuals)
    return residuals.T, sds[:, 0] * np.sqrt(len(basis) / (len(basis) - basis.shape[1]))


def _select_complete_log_offsets(values: np.ndarray, basis: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Apply `select_log_offsets` to `values` without NaN, given an orthonormal `basis` of the covariates."""
    row_count, feature_count = values.shape
    offsets = np.outer([0, *_LOG_OFFSET_FRACTIONS], _compute_geometric_means(values))
    candidates = apply_log_transform(values[:, None], offsets)  # (row, candidate, feature)
    residuals, sds = _compute_huber_residuals(candidates.reshape(row_count, -1), basis)
    is_suspect = (np.abs(residuals) > _SUSPECT_THRESHOLD * sds).reshape(candidates.shape)
    # A value that no candidate explains is probably a failed measurement, and must not decide between them.
    is_inlier = ~is_suspect.all(1, keepdims=True)
    squares = (residuals.reshape(candidates.shape) ** 2 * is_inlier).sum(0)
    log_jacobians = -(candidates * is_inlier).sum(0) * (offsets > 0)
    log_likelihoods = log_jacobians - is_inlier.sum(0) / 2 * np.log(np.maximum(squares, 1e-300))
    log_likelihoods[0] += np.where(np.ptp(values, axis=0) > 0, _MIN_LOG_LIKELIHOOD_GAIN, np.inf)
    best = log_likelihoods.argmax(0)
    return offsets[best, np.arange(feature_count)], is_suspect[:, best, np.arange(feature_count)]


def select_log_offsets(values: np.ndarray, covariates: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Choose each feature's transform by the likelihood of a robust regression on `covariates` (Box and Cox 1964).

    Parameters
    ----------
    values : ndarray of shape (row_count, feature_count)
        NaN is missing.
    covariates : ndarray of shape (row_count, covariate_count)
        With no missing values.

    Returns
    -------
    offsets : ndarray of shape (feature_count,)
        For `apply_log_transform`: 0 unless a logarithm is clearly more normal, or zeros are a point mass.
    is_suspect : ndarray of shape (row_count, feature_count)
        The values that lie far from the regression, on the chosen scale.
    """
    offsets = np.zeros(values.shape[1])
    is_suspect = np.zeros(values.shape, bool)
    for is_observed, columns in group_columns_by_missingness(values):
        if is_observed.sum() < _MIN_SHAPE_SAMPLE_SIZE:
            continue
        basis = compute_covariate_basis(covariates[is_observed])
        if len(basis) > basis.shape[1] + 1:
            cells = np.ix_(is_observed, columns)
            offsets[columns], is_suspect[cells] = _select_complete_log_offsets(values[cells].astype(float), basis)
    # Ties at zero would favour the smallest offset, which puts them far from all other values.
    return np.where(find_point_masses(values), _compute_geometric_means(values), offsets), is_suspect


def _compute_l_moments(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the L-scale and L-skewness of each column of `values`, ignoring NaN (Hosking 1990)."""
    counts = np.maximum(np.isfinite(values).sum(0), 3)
    ranks = np.arange(len(values))
    sorted_values = np.sort(np.ascontiguousarray(values.T))
    sorted_values[np.isnan(sorted_values)] = 0
    # The probability-weighted moments of orders 0, 1 and 2.
    zeroth, first, second = np.array([ranks**0, ranks, ranks * (ranks - 1)]) @ sorted_values.T / counts
    first /= counts - 1
    second /= (counts - 1) * (counts - 2)
    l_scales = np.maximum(2 * first - zeroth, 1e-300)
    return l_scales, (6 * second - 6 * first + zeroth) / l_scales


def estimate_shapes(residuals: np.ndarray) -> np.ndarray:
    """Return the shape of a shifted log-normal distribution for each column of `residuals`, in which NaN is missing.

    The shape is the SD of the logarithm, signed as the skew is. It is estimated from the L-skewness, which a long tail
    biases less than it does the third moment, and shrunk across the columns. It is 0 without evidence of skew.
    """
    counts = np.isfinite(residuals).sum(0).astype(float)
    counts[counts < _MIN_SHAPE_SAMPLE_SIZE] = np.nan
    l_skewness = _compute_l_moments(residuals)[1].clip(-1, 1)
    # A cubic approximation of the inverse of the log-normal distribution's L-skewness, and its error at shape 0.
    shapes = 2.047 * l_skewness * (1 + 0.26 * l_skewness**2)
    return shrink_by_mixture(shapes, 2.047 * np.sqrt(0.187 / counts + 0.8 / counts**2), _SHAPE_PRIOR_SD)


@dataclass(frozen=True, eq=False)
class SkewTransform:
    """A map of each feature's standardised residuals to a normal variable.

    It is the standardised `log(1 + curvature * residual) / curvature`, continued by its tangent on the short side, so
    that every value has a finite score. A curvature of 0 is the identity.
    """

    curvatures: np.ndarray
    centres: np.ndarray
    scales: np.ndarray

    @classmethod
    def fit(cls, residuals: np.ndarray) -> SkewTransform:
        """Fit to (participant, feature) `residuals` with mean 0 and SD 1, in which NaN is missing."""
        shapes = estimate_shapes(residuals)
        is_skewed = shapes != 0
        skewed = residuals[:, is_skewed]
        curvatures, centres, scales = np.array([[0.0], [0.0], [1.0]]).repeat(len(shapes), axis=1)
        curvatures[is_skewed] = special.erf(shapes[is_skewed] / 2) / _compute_l_moments(skewed)[0]
        normalised = cls(curvatures[is_skewed], centres[is_skewed], scales[is_skewed]).apply(skewed)
        centres[is_skewed] = np.nanmean(normalised - skewed, axis=0)
        scales[is_skewed] = np.nanstd(normalised, axis=0) / np.nanstd(skewed, axis=0)
        return cls(curvatures, centres, scales)

    @property
    def _tangent_points(self) -> np.ndarray:
        return np.maximum(1 - _SHORT_TAIL_SDS * np.abs(self.curvatures), 1 / _MAX_SLOPE)

    def apply(self, residuals: np.ndarray) -> np.ndarray:
        """Transform `residuals`, whose last axis is the feature."""
        is_skewed = self.curvatures != 0
        arguments = 1 + self.curvatures * residuals
        bounded = np.maximum(arguments, self._tangent_points)
        logarithms = np.log(bounded) + (arguments - bounded) / self._tangent_points
        normalised = np.where(is_skewed, logarithms / np.where(is_skewed, self.curvatures, 1), residuals)
        return (normalised - self.centres) / self.scales

    def invert(self, scores: np.ndarray) -> np.ndarray:
        """Invert `apply`."""
        is_skewed = self.curvatures != 0
        normalised = scores * self.scales + self.centres
        logarithms = np.minimum(normalised * self.curvatures, 700)
        bounded = np.maximum(logarithms, np.log(self._tangent_points))
        arguments = np.exp(bounded) + (logarithms - bounded) * self._tangent_points
        return np.where(is_skewed, (arguments - 1) / np.where(is_skewed, self.curvatures, 1), normalised)
