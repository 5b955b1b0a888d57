"""Site location and scale effects, shrunk across features as in ComBat (Johnson 2007).

A site with three participants gives a poor estimate for one feature, but a good one for the mean over all features.
Each estimate is shrunk towards that mean by the fraction of its variance that is sampling error.
"""

import numpy as np

from bids_app.core.runtime.kernels import kernel
from bids_app.stats.shrinkage import JAMES_STEIN_DF_OFFSET, shrink_towards_mean

_PRIOR_DF = 10.0  # weight, in participants, of the prior that a site has the pooled variance
_MIN_VARIANCE_RATIO = 0.25  # relative to the pooled variance, so that no site's residuals are more than doubled


@kernel
def estimate_site_shifts(effects: np.ndarray, counts: np.ndarray, variances: np.ndarray) -> np.ndarray:
    """Return each site's shrunk offset from the count-weighted mean of `effects`.

    `effects`, `counts` and the result have shape (site, feature). `variances` are the features' residual variances.
    """
    site_count, feature_count = effects.shape
    total_counts = np.zeros(feature_count)
    weighted_sums = np.zeros(feature_count)
    for s in range(site_count):
        for k in range(feature_count):
            total_counts[k] += counts[s, k]
            weighted_sums[k] += counts[s, k] * effects[s, k]
    shifts = np.zeros((site_count, feature_count))
    standardised = np.empty(feature_count)
    sampling_variances = np.empty(feature_count)
    for s in range(site_count):
        for k in range(feature_count):
            is_estimable = counts[s, k] > 0 and variances[k] > 0
            standardised[k] = (
                (effects[s, k] - weighted_sums[k] / total_counts[k]) / np.sqrt(variances[k]) if is_estimable else np.nan
            )
            sampling_variances[k] = 1 / counts[s, k] - 1 / total_counts[k] if is_estimable else 0.0
        shrunk = shrink_towards_mean(standardised, sampling_variances, JAMES_STEIN_DF_OFFSET)
        for k in range(feature_count):
            if counts[s, k] > 0:
                # A feature with zero residual variance has no sampling error to shrink.
                raw_shift = effects[s, k] - weighted_sums[k] / total_counts[k]
                shifts[s, k] = shrunk[k] * np.sqrt(variances[k]) if variances[k] > 0 else raw_shift
    return shifts


@kernel
def estimate_site_scales(residual_squares: np.ndarray, counts: np.ndarray, is_scalable: np.ndarray) -> np.ndarray:
    """Return the factors that scale each site's residuals to the pooled SD, or 1 where `is_scalable` is false.

    `residual_squares` (sums of squares), `counts` and the result have shape (site, feature).
    """
    site_count, feature_count = residual_squares.shape
    pooled_squares = np.zeros(feature_count)
    pooled_df = np.zeros(feature_count)
    for s in range(site_count):
        for k in range(feature_count):
            pooled_squares[k] += residual_squares[s, k]
            pooled_df[k] += max(counts[s, k] - 1, 0.0)
    scales = np.ones((site_count, feature_count))
    variance_ratios = np.empty(feature_count)
    sampling_variances = np.empty(feature_count)
    for s in range(site_count):
        for k in range(feature_count):
            site_df = counts[s, k] - 1
            variance_ratios[k] = np.nan
            sampling_variances[k] = 0.0
            if is_scalable[k] and site_df > 0 and pooled_squares[k] > 0:
                variance_ratios[k] = (residual_squares[s, k] * pooled_df[k] / pooled_squares[k] + _PRIOR_DF) / (
                    site_df + _PRIOR_DF
                )
                sampling_variances[k] = 2 * site_df / (site_df + _PRIOR_DF) ** 2
        shrunk = shrink_towards_mean(variance_ratios, sampling_variances, JAMES_STEIN_DF_OFFSET)
        for k in range(feature_count):
            if shrunk[k] == shrunk[k]:
                scales[s, k] = 1 / np.sqrt(max(shrunk[k], _MIN_VARIANCE_RATIO))
    return scales
