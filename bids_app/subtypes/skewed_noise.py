"""A skewed, heavy-tailed and correlated noise model, for scoring held-out patients."""

from dataclasses import dataclass

import numpy as np

from bids_app.staging.noise import estimate_shrunk_covariance
from bids_app.stats.shrinkage import shrink_uniformly
from bids_app.subtypes.likelihood import compute_observed_precisions

STUDENT_T_DF = 10.0
_POWER_GRID = np.linspace(-0.45, 2.45, 30)  # 1 is the identity; the grid avoids 0 and 2, where the formula is singular
_POWER_UNIT_VARIANCE = 3.0  # approximate sampling variance of a fitted power, multiplied by the sample size


def apply_yeo_johnson(values: np.ndarray, powers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the Yeo-Johnson transform of `values` and its log derivative. `powers` must not contain 0 or 2."""
    log_magnitudes = np.log1p(np.abs(values))
    exponents = np.where(values > 0, powers, 2 - powers)
    return np.sign(values) * np.expm1(exponents * log_magnitudes) / exponents, (exponents - 1) * log_magnitudes


@dataclass(frozen=True, eq=False)
class SkewedNoise:
    """Noise that follows a multivariate t distribution after a Yeo-Johnson transform of each biomarker."""

    powers: np.ndarray  # (biomarker,)
    centre: np.ndarray  # (biomarker,): mean of the transformed noise
    covariance: np.ndarray  # (biomarker, biomarker): of the transformed noise

    @classmethod
    def fit(cls, residuals: np.ndarray) -> SkewedNoise:
        """Fit (participant, biomarker) `residuals`. Powers maximise the profile likelihood, and are then shrunk."""
        counts = np.maximum(np.isfinite(residuals).sum(0), 1)
        transformed, log_derivatives = apply_yeo_johnson(residuals, _POWER_GRID[:, None, None])
        profile = np.nansum(log_derivatives, axis=1) - counts / 2 * np.log(np.nanvar(transformed, axis=1) + 1e-12)
        powers = shrink_uniformly(_POWER_GRID[profile.argmax(0)], _POWER_UNIT_VARIANCE / counts)
        powers[np.isclose(powers, 0) | np.isclose(powers, 2)] += 1e-6
        transformed = apply_yeo_johnson(residuals, powers)[0]
        centre = np.nanmean(transformed, axis=0)
        return cls(powers, centre, estimate_shrunk_covariance(transformed - centre))

    def compute_log_densities(self, scores: np.ndarray, trajectories: np.ndarray) -> np.ndarray:
        """Return (visit, state): log densities, up to a constant per visit. `trajectories` is (biomarker, state)."""
        is_observed = np.isfinite(scores)
        residuals = np.where(is_observed[:, None], scores[:, None] - trajectories.T, 0)
        transformed, log_derivatives = apply_yeo_johnson(residuals, self.powers)
        transformed -= self.centre
        precisions = compute_observed_precisions(is_observed, self.covariance)[0]
        squared_distances = (transformed @ precisions * transformed).sum(2)
        exponents = (STUDENT_T_DF + is_observed.sum(1, keepdims=True)) / 2
        return log_derivatives.sum(2) - exponents * np.log1p(squared_distances / (STUDENT_T_DF - 2))
