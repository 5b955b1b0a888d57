"""The dependence of each feature's residual SD on age and site."""

from dataclasses import dataclass

import numpy as np

from bids_app.stats.shrinkage import shrink_by_mixture
from bids_app.stats.sites import estimate_site_scales

_PRIOR_SD = 0.4  # of any term's effect on the log variance
_SCORING_ITERATIONS = 20
_AGE_SCORING_ITERATIONS = 4
_MIN_AGE_DF = 10  # for a feature's variance to depend on age
_MIN_QUADRATIC_SAMPLE_SIZE = 100


def _compute_age_powers(ages: np.ndarray, knots: np.ndarray) -> np.ndarray:
    """Return age and its square, with age scaled to [-1, 1] over `knots` and clipped to that range.

    Both are 0 for a missing age, and if there is no inner knot.
    """
    if len(knots) < 3:
        return np.zeros((len(ages), 2))
    scaled = np.nan_to_num(np.interp(ages, knots[[0, -1]], [-1, 1]))
    return np.column_stack([scaled, scaled**2])


def _fit_log_variance_slopes(squared_residuals: np.ndarray, terms: np.ndarray) -> np.ndarray:
    """Return the slopes of a ridge-penalised gamma regression, with log link, of `squared_residuals` on `terms`.

    The penalty is proportional to the dispersion, so noisier data are shrunk more.
    """
    if not len(squared_residuals):
        return np.zeros(terms.shape[1])
    terms = np.column_stack([np.ones(len(terms)), terms])
    prior_precision = np.diag(np.arange(terms.shape[1]) > 0) / _PRIOR_SD**2
    slopes = np.zeros(terms.shape[1])
    for _ in range(_SCORING_ITERATIONS):
        working_residuals = squared_residuals * np.exp(-terms @ slopes) - 1
        penalty = prior_precision * max(np.mean(working_residuals**2), 1e-6)
        step = np.linalg.solve(terms.T @ terms + penalty, terms.T @ working_residuals - penalty @ slopes)
        slopes += step / max(np.abs(step).max(), 1)
    return slopes[1:]


def _fit_age_slopes(
    squared_residuals: np.ndarray, residual_fractions: np.ndarray, age_powers: np.ndarray
) -> np.ndarray:
    """Return (power, feature) slopes of each feature's log variance on `age_powers`, shrunk across the features.

    Each feature gets a gamma regression. The first two arguments are as for `ResidualScale.fit`.
    """
    slopes = np.zeros((age_powers.shape[1], squared_residuals.shape[1]))
    term_count = 1 + (len(age_powers) >= _MIN_QUADRATIC_SAMPLE_SIZE)
    centred = (age_powers - age_powers.mean(0))[:, :term_count]
    if np.linalg.matrix_rank(centred) < term_count:
        return slopes
    # Uncorrelated terms with unit variance, so that each slope can be updated and shrunk alone.
    terms, triangular = np.linalg.qr(centred)
    terms *= np.sqrt(len(centred))
    df = np.maximum(residual_fractions.sum(0), 1)
    term_slopes = slopes[:term_count].copy()
    for _ in range(_AGE_SCORING_ITERATIONS):
        rescaled = squared_residuals * np.exp(-terms @ term_slopes)
        working_residuals = rescaled / np.maximum(rescaled.sum(0) / df, 1e-300) - residual_fractions
        term_slopes += (terms.T @ working_residuals / df).clip(-0.5, 0.5)
    # The dispersion is 2 for normal residuals, and more for long tails.
    standard_errors = np.sqrt(np.maximum((working_residuals**2).sum(0) / df, 2) / df)
    term_slopes[:, df < _MIN_AGE_DF] = np.nan
    shrunk = [shrink_by_mixture(estimates, standard_errors, _PRIOR_SD) for estimates in term_slopes]
    slopes[:term_count] = np.linalg.solve(triangular, shrunk) * np.sqrt(len(centred))
    return slopes


@dataclass(frozen=True, eq=False)
class ResidualScale:
    """Factors on each feature's residual SD, by age and site.

    One feature gives a poor estimate of the variance at a small site. Each participant's mean squared residual over all
    features gives a better one, and is fitted by a penalised gamma regression. The remaining variance of each feature
    at each site is then shrunk, as in the covariate adjustment. Each feature has its own dependence on age.
    """

    age_coefficients: np.ndarray  # (power, feature); slopes of the log variance on scaled age and its square
    site_factors: np.ndarray  # (site, feature); the last row is for an unknown site

    @classmethod
    def fit(
        cls,
        squared_residuals: np.ndarray,
        residual_fractions: np.ndarray,
        ages: np.ndarray,
        knots: np.ndarray,
        site_indicators: np.ndarray,
    ) -> ResidualScale:
        """Fit to (participant, feature) `squared_residuals`, whose expectation is `residual_fractions` * variance.

        A residual fraction is 1 minus the leverage, or 0 for a missing value. `site_indicators` is (participant, site).
        """
        variances = np.maximum(squared_residuals.sum(0) / np.maximum(residual_fractions.sum(0), 1e-9), 1e-300)
        has_residuals = residual_fractions.sum(1) > 0
        mean_squares = (squared_residuals / variances).sum(1)[has_residuals] / residual_fractions.sum(1)[has_residuals]
        age_powers = _compute_age_powers(ages, knots)
        terms = np.column_stack([age_powers, site_indicators])
        site_slopes = _fit_log_variance_slopes(mean_squares, terms[has_residuals])[age_powers.shape[1] :]
        rescaled_squares = squared_residuals / np.exp(site_indicators @ site_slopes)[:, None]
        age_slopes = _fit_age_slopes(rescaled_squares, residual_fractions, age_powers)
        rescaled_squares /= np.exp(age_powers @ age_slopes)
        df = site_indicators.T @ residual_fractions
        factors = estimate_site_scales(site_indicators.T @ rescaled_squares, df + 1, np.ones(len(variances), bool))
        site_factors = np.vstack([np.exp(site_slopes[:, None] / 2) / factors, np.ones(len(variances))])
        return cls(age_slopes, site_factors)

    def compute_factors(self, ages: np.ndarray, knots: np.ndarray, sites: np.ndarray) -> np.ndarray:
        """Return the (participant, feature) factors. In `sites`, -1 is an unknown site."""
        return np.exp(_compute_age_powers(ages, knots) @ self.age_coefficients / 2) * self.site_factors[sites]
