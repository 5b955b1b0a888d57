"""Empirical Bayes shrinkage of noisy estimates towards their mean."""

import numpy as np
from scipy import special

from bids_app.core.runtime.kernels import kernel

JAMES_STEIN_DF_OFFSET = 3.0  # degrees of freedom that the James-Stein estimator subtracts
_GRID_STEP_COUNT = 60  # on each side of 0
_NULL_PSEUDO_COUNT = 6.0  # against 1 for all other effects together
_EM_ITERATIONS = 20


@kernel
def shrink_towards_mean(estimates: np.ndarray, sampling_variances: np.ndarray, df_offset: float) -> np.ndarray:
    """Shrink `estimates` by the fraction of their variance that `sampling_variances` explain. NaN stays NaN.

    Their variance is the sum of squared deviations over `count - df_offset`. If that divisor is not positive, they
    are returned unchanged.
    """
    count = 0
    mean = 0.0
    sum_of_squares = 0.0
    sampling_variance_sum = 0.0
    for k in range(len(estimates)):
        if estimates[k] == estimates[k]:
            count += 1
            mean += estimates[k]
            sum_of_squares += estimates[k] ** 2
            sampling_variance_sum += sampling_variances[k]
    shrunk = estimates.copy()
    if count <= df_offset:
        return shrunk
    mean /= count
    prior_variance = max((sum_of_squares - count * mean**2) / (count - df_offset) - sampling_variance_sum / count, 0.0)
    for k in range(len(estimates)):
        shrunk[k] = mean + (estimates[k] - mean) * prior_variance / max(prior_variance + sampling_variances[k], 1e-300)
    return shrunk


def shrink_uniformly(estimates: np.ndarray, sampling_variances: np.ndarray) -> np.ndarray:
    """Shrink all `estimates` by one factor, for `sampling_variances` that are too noisy to use individually."""
    return shrink_towards_mean(estimates, np.full(len(estimates), sampling_variances.mean()), 0.0)


def shrink_by_mixture(estimates: np.ndarray, standard_errors: np.ndarray, prior_sd: float) -> np.ndarray:
    """Return the posterior means of `estimates` under a prior that is fitted to them, or 0 where 0 is the likeliest.

    The prior is a distribution on a grid, fitted by expectation maximisation. Unlike a normal prior, it preserves a few
    large effects among many null ones. With few estimates it stays near its start: a point mass at 0, and a normal
    distribution with `prior_sd`. An estimate that is NaN gives 0.

    Examples
    --------
    >>> shrink_by_mixture(np.array([0.1, -0.1, 0.0, 1.0]), np.full(4, 0.1), 0.5).round(1).tolist()
    [0.0, 0.0, 0.0, 1.0]
    """
    is_valid = np.isfinite(estimates) & (standard_errors > 0)
    shrunk = np.zeros(len(estimates))
    if not is_valid.any():
        return shrunk
    estimates = estimates[is_valid, None]
    grid = np.linspace(-1, 1, 2 * _GRID_STEP_COUNT + 1) * max(np.abs(estimates).max(), 3 * prior_sd)
    errors = np.maximum(standard_errors[is_valid, None], grid[1] - grid[0])
    likelihoods = np.exp(-0.5 * ((estimates - grid) / errors) ** 2)
    pseudo_counts = special.softmax(-0.5 * (grid / prior_sd) ** 2)
    pseudo_counts[_GRID_STEP_COUNT] += _NULL_PSEUDO_COUNT
    prior = pseudo_counts
    for _ in range(_EM_ITERATIONS):
        prior = pseudo_counts + prior * (likelihoods.T @ (1 / (likelihoods @ prior)))
    posterior = likelihoods * prior / (likelihoods @ prior)[:, None]
    shrunk[is_valid] = np.where(posterior[:, _GRID_STEP_COUNT] > 0.5, 0, posterior @ grid)
    return shrunk
