"""The values that each feature can take: its bounds, whether it is a count, and any point mass at zero."""

from dataclasses import dataclass

import numpy as np
from scipy import special

from bids_app.stats.norms.design import compute_term_scales
from bids_app.stats.skew import find_point_masses

_MAX_MEDIAN_COUNT = 500  # larger integers, such as volumes in mm³, are treated as continuous
_UPPER_BOUNDS = (100.0, 1.0)  # of a percentage and of a fraction
_MIN_BOUNDED_SAMPLE_SIZE = 50  # fewer values stay under a bound too often by chance
_ZERO_PRIOR_SD = 2.0  # of a term's largest effect on the log odds of a zero
_NEWTON_ITERATIONS = 8


def _fit_zero_log_odds(is_zero: np.ndarray, terms: np.ndarray) -> np.ndarray:
    """Return the coefficients of a ridge-penalised logistic regression of `is_zero` on `terms`, intercept first."""
    scales = compute_term_scales(terms)
    terms = terms * scales
    precision = np.diag(np.arange(terms.shape[1]) > 0) / _ZERO_PRIOR_SD**2
    coefficients = np.zeros(terms.shape[1])
    for _ in range(_NEWTON_ITERATIONS):
        probabilities = special.expit(terms @ coefficients)
        hessian = terms.T * (probabilities * (1 - probabilities)) @ terms + precision
        coefficients += np.linalg.solve(hessian, terms.T @ (is_zero - probabilities) - precision @ coefficients)
    return coefficients * scales


@dataclass(frozen=True, eq=False)
class MeasureSupport:
    """The discrete part of each feature's distribution.

    A count is a continuous value that has been rounded. Zeros have a logistic regression of their own, and the
    continuous part describes only the other values, as in a hurdle model.
    """

    bounds: np.ndarray  # (2, feature); the lowest and highest possible values
    is_count: np.ndarray
    has_point_mass: np.ndarray
    zero_coefficients: np.ndarray  # (feature, term); of the log odds of a zero

    @classmethod
    def fit(cls, values: np.ndarray, terms: np.ndarray) -> MeasureSupport:
        """Fit to (participant, feature) `values`, in which NaN is missing, and the norms' `terms`."""
        is_observed = np.isfinite(values)
        observed_counts = is_observed.sum(0)
        minima = values.min(0, where=is_observed, initial=np.inf)
        maxima = values.max(0, where=is_observed, initial=-np.inf)
        is_nonnegative = minima >= 0
        bounds = np.array([np.where(is_nonnegative, 0, -np.inf), np.full(len(minima), np.inf)])
        for bound in _UPPER_BOUNDS:
            bounds[1, is_nonnegative & (maxima <= bound) & (observed_counts >= _MIN_BOUNDED_SAMPLE_SIZE)] = bound
        is_count = is_nonnegative & (maxima > minima) & ~(values % 1 > 0).any(0)
        is_count &= (values > _MAX_MEDIAN_COUNT).sum(0) < observed_counts / 2
        has_point_mass = find_point_masses(values)
        coefficients = np.zeros((values.shape[1], terms.shape[1]))
        for column in np.flatnonzero(has_point_mass):
            rows = is_observed[:, column]
            coefficients[column] = _fit_zero_log_odds(values[rows, column] == 0, terms[rows])
        return cls(bounds, is_count, has_point_mass, coefficients)

    @property
    def is_discrete(self) -> np.ndarray:
        return self.is_count | self.has_point_mass

    def mask_zeros(self, values: np.ndarray) -> np.ndarray:
        """Return `values` with NaN for the zeros of the point masses."""
        return np.where(self.has_point_mass & (values == 0), np.nan, values)

    def compute_intervals(self, values: np.ndarray) -> np.ndarray:
        """Return the limits of the continuous values that round to `values`, as (2, participant, feature)."""
        return self.mask_zeros(values) + np.multiply.outer([-0.5, 0.5], self.is_count)[:, None]

    def to_possible_values(self, values: np.ndarray) -> np.ndarray:
        """Round continuous `values` of counts, and clip all to the bounds."""
        return np.where(self.is_count, np.floor(values + 0.5), values).clip(*self.bounds)

    def predict_zero_probabilities(self, terms: np.ndarray) -> np.ndarray:
        """Return the (participant, feature) probabilities of the point mass."""
        return special.expit(terms @ self.zero_coefficients.T) * self.has_point_mass
