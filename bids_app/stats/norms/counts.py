"""The number of abnormal values that a healthy participant has, given that measures are correlated."""

import numpy as np
from scipy import stats

_MAX_SQUARE = 9  # so that one extreme z-score does not dominate
# The correlation of two normal variables' exceedances of 2 SD, over that of their squares, by a Hermite expansion.
_EXCEEDANCE_CORRELATION_RATIO = 0.6
_COVERAGE = 0.95


def estimate_square_correlation(z_scores: np.ndarray) -> float:
    """Return the mean correlation between the squares of two columns of `z_scores`, in which NaN is missing."""
    is_observed = np.isfinite(z_scores)
    squares = np.minimum(np.nan_to_num(z_scores) ** 2, _MAX_SQUARE)
    centred = (squares - squares.sum(0) / np.maximum(is_observed.sum(0), 1)) * is_observed
    feature_counts = is_observed.sum(1)
    pair_count = feature_counts @ (feature_counts - 1)
    if not pair_count or not centred.any():
        return 0.0
    covariance = ((centred.sum(1) ** 2).sum() - (centred**2).sum()) / pair_count
    return float(np.clip(covariance / np.mean(centred[is_observed] ** 2), 0, 1))


def compute_max_healthy_count(value_count: int, abnormal_fraction: float, square_correlation: float) -> int:
    """Return the number of abnormal values that 95% of healthy participants do not exceed.

    The count is beta-binomial: each of `value_count` values is abnormal with probability `abnormal_fraction`.

    Examples
    --------
    >>> [compute_max_healthy_count(200, 0.046, correlation) for correlation in (0.0, 0.1)]
    [14, 31]
    """
    concentration = 1 / max(_EXCEEDANCE_CORRELATION_RATIO * square_correlation, 1e-6) - 1
    shapes = concentration * abnormal_fraction, concentration * (1 - abnormal_fraction)
    return int(
        np.searchsorted(stats.betabinom.pmf(np.arange(value_count + 1), value_count, *shapes).cumsum(), _COVERAGE)
    )
