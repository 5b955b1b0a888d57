"""Simulation of studies from a fitted path, by permuting residuals (Freedman and Lane 1983)."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from bids_app.staging.curves import ProgressionPathFit
from bids_app.staging.model import BiomarkerSample
from bids_app.staging.noise import draw_missing_residuals
from bids_app.stats.least_squares import compute_covariate_basis

_MIN_RESIDUAL_VARIANCE = 0.05  # lower bound on 1 - leverage, which is 0 for the only participant of a site


def _draw_state_means(fit: ProgressionPathFit, rng: np.random.Generator) -> np.ndarray:
    """Return (patient, biomarker): the mean scores at a state drawn from each patient's posterior."""
    cumulative_probabilities = fit.responsibilities.cumsum(1)[:, :-1]
    return fit.means[(cumulative_probabilities < rng.random((len(cumulative_probabilities), 1))).sum(1)]


def _centre_covariates(covariates: np.ndarray) -> np.ndarray:
    """Return `covariates` less their means, with 0 for NaN."""
    means = np.nansum(covariates, axis=0) / np.maximum(np.isfinite(covariates).sum(0), 1)
    return np.nan_to_num(covariates - means)


def generate_null_studies(
    scores: BiomarkerSample, null_fit: ProgressionPathFit, rng: np.random.Generator
) -> Iterator[BiomarkerSample]:
    """Yield studies with the participants, covariates and missing values of `scores`, in which `null_fit` is true.

    Whole rows of residuals are permuted among patients and controls, so the noise keeps its correlations, skew and
    outliers. Each group keeps its own variance. The covariates are regressed in both groups together, so an effect that
    the controls do not determine, such as that of a site without controls, stays in every study.
    """
    is_patient = scores.is_patient
    basis = compute_covariate_basis(_centre_covariates(scores.covariates))
    residual_stds = np.sqrt(np.maximum(1 - (basis**2).sum(1, keepdims=True), _MIN_RESIDUAL_VARIANCE))
    while True:
        means = np.zeros(scores.values.shape)
        means[is_patient] = _draw_state_means(null_fit, rng)
        deviations = draw_missing_residuals(scores.values - means, rng)
        covariate_effects = basis @ (basis.T @ deviations)
        residuals = (deviations - covariate_effects) / residual_stds
        variances = np.where(is_patient, np.mean(residuals[is_patient] ** 2), np.mean(residuals[~is_patient] ** 2))
        group_stds = np.sqrt(variances)[:, None]
        values = means + covariate_effects + rng.permutation(residuals / group_stds) * group_stds
        yield replace(scores, values=np.where(np.isnan(scores.values), np.nan, values))
