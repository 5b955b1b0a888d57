"""Calibration of norms to a new site, from a few controls at that site."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from bids_app.stats.norms.design import ParticipantVariables
from bids_app.stats.norms.model import ControlNorms
from bids_app.stats.shrinkage import JAMES_STEIN_DF_OFFSET, shrink_towards_mean

_OUTLIER_THRESHOLD = 5  # in the norms' SDs, from the median of the site's controls
_PRIOR_DF = 10  # the weight of the prior that the site has the study's variance
_DEFAULT_SQUARE_CORRELATION = 0.05  # that of FreeSurfer's measures, for norms that did not record theirs


def _set_site_factor(norms: ControlNorms, factors: np.ndarray | float) -> ControlNorms:
    """Return `norms` with each feature's SD multiplied by `factors` at every site, in place of the site's own."""
    site_factors = np.ones_like(norms.residual_scale.site_factors) * factors
    return replace(norms, residual_scale=replace(norms.residual_scale, site_factors=site_factors))


def compute_control_residuals(
    norms: ControlNorms, values: np.ndarray, participants: Sequence[ParticipantVariables]
) -> np.ndarray:
    """Return the residuals of the controls' `values` from `norms`, and their SDs, as (control, 2, feature)."""
    distribution = _set_site_factor(norms, 1.0).predict_distribution(participants)
    return np.stack([norms.to_model_scale(values) - distribution.centres, distribution.scales], axis=1)


@dataclass(frozen=True, eq=False)
class SiteCalibration:
    """A new site's offsets, and the norms for its values once those are subtracted."""

    offsets: np.ndarray  # (feature,), on the model scale
    norms: ControlNorms

    @classmethod
    def fit(cls, norms: ControlNorms, control_residuals: np.ndarray) -> SiteCalibration:
        """Fit to the result of `compute_control_residuals` for the site's controls.

        The predictive variance is the site's own, pooled over the features, plus that of the estimated offset.
        """
        residuals, scales = control_residuals.transpose(1, 0, 2)
        medians = pd.DataFrame(residuals).median().to_numpy()
        is_usable = np.abs(residuals - medians) < _OUTLIER_THRESHOLD * scales
        counts = is_usable.sum(0)
        divisors = np.maximum(counts, 1)
        means = np.where(counts > 0, residuals.sum(0, where=is_usable) / divisors, np.nan)
        offsets = shrink_towards_mean(means / norms.sds, 1 / divisors, JAMES_STEIN_DF_OFFSET) * norms.sds

        # The norms' own error in `scales` makes these squares larger, by the variance of a t distribution.
        training_df = np.maximum(norms.degrees_of_freedom[norms.pattern_indices], 3)
        squares = ((residuals - means) / scales) ** 2 * (training_df - 2) / training_df
        total_df = int((divisors - 1).sum())
        correlation = np.nan_to_num(norms.square_correlation, nan=_DEFAULT_SQUARE_CORRELATION)
        local_df = total_df / (1 + max(int(np.count_nonzero(counts)) - 1, 0) * correlation)
        local_variance = squares.sum(where=is_usable) / max(total_df, 1)
        variance = (local_df * local_variance + _PRIOR_DF) / (local_df + _PRIOR_DF)
        local_norms = replace(
            _set_site_factor(norms, np.sqrt(variance * (1 + 1 / divisors))),
            degrees_of_freedom=1 / (1 / norms.degrees_of_freedom + 1 / (local_df + _PRIOR_DF)),
        )
        return cls(np.nan_to_num(offsets), local_norms)

    def subtract_offsets(self, values: np.ndarray) -> np.ndarray:
        """Return `values` without the site's offsets. The zeros of a point mass stay."""
        corrected = self.norms.to_measurement_scale(self.norms.to_model_scale(values) - self.offsets)
        return np.where(np.isnan(corrected), values, corrected)
