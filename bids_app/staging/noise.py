"""The covariance of the biomarkers' noise: its estimation, and its use in imputation."""

import numpy as np

from bids_app.stats.shrinkage import shrink_uniformly

_MIN_EIGENVALUE = 0.05  # in control variances; keeps the covariance invertible if a column is duplicated


def _estimate_moments(residuals: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the shrunk SDs of zero-mean `residuals`, their off-diagonal correlations, and the latter's variances."""
    is_observed = np.isfinite(residuals).astype(float)
    values = np.nan_to_num(residuals)
    pair_counts = np.maximum(is_observed.T @ is_observed, 1)
    covariance = values.T @ values / pair_counts
    sampling_variances = ((values**2).T @ values**2 / pair_counts - covariance**2) / np.maximum(pair_counts - 1, 1)
    variances = np.maximum(np.diag(covariance), _MIN_EIGENVALUE)
    variance_products = np.outer(variances, variances)
    is_off_diagonal = ~np.eye(len(variances), dtype=bool)
    return (
        np.sqrt(shrink_uniformly(variances, np.diag(sampling_variances))),
        (covariance / np.sqrt(variance_products))[is_off_diagonal],
        (sampling_variances / variance_products)[is_off_diagonal],
    )


def _build_covariance(stds: np.ndarray, off_diagonal_correlations: np.ndarray) -> np.ndarray:
    correlations = np.eye(len(stds))
    correlations[correlations == 0] = off_diagonal_correlations
    eigenvalues, eigenvectors = np.linalg.eigh(correlations * np.outer(stds, stds))
    return (eigenvectors * np.maximum(eigenvalues, _MIN_EIGENVALUE)) @ eigenvectors.T


def estimate_shrunk_covariance(residuals: np.ndarray) -> np.ndarray:
    """Estimate the covariance of zero-mean `residuals`, which are (participant, biomarker) with NaN where missing.

    Variances are shrunk toward their mean, and correlations toward theirs, by the fraction of their dispersion that
    sampling error explains. A factor common to all biomarkers is therefore preserved at any sample size.
    """
    stds, correlations, sampling_variances = _estimate_moments(residuals)
    return _build_covariance(
        stds, shrink_uniformly(correlations, sampling_variances) if len(stds) > 1 else correlations
    )


def estimate_pooled_covariance(control_scores: np.ndarray, patient_residuals: np.ndarray) -> np.ndarray:
    """Estimate the noise covariance of at least two biomarkers from the controls and the patients together.

    The correlations are shrunk toward their mean with a prior variance that comes from the controls alone. The patients
    thus refine a structure that the controls show, but their subtypes are not absorbed into noise that has none.
    """
    _, control_correlations, control_sampling_variances = _estimate_moments(control_scores)
    prior_variance = max(control_correlations.var() - control_sampling_variances.mean(), 0)
    stds, correlations, sampling_variances = _estimate_moments(np.vstack([control_scores, patient_residuals]))
    reliability = prior_variance / (prior_variance + sampling_variances.mean())
    return _build_covariance(stds, correlations.mean() + reliability * (correlations - correlations.mean()))


def pad_covariances(is_observed: np.ndarray, covariance: np.ndarray) -> np.ndarray:
    """Return (row, biomarker, biomarker): `covariance` for each row's observed biomarkers, and the identity elsewhere.

    The padding keeps each matrix invertible. `is_observed` is (row, biomarker).
    """
    return np.where(is_observed[:, :, None] & is_observed[:, None, :], covariance, np.eye(len(covariance)))


def impute_missing_scores(scores: np.ndarray) -> np.ndarray:
    """Replace each NaN by its Gaussian conditional mean given the rest of its row, using the covariance of all rows."""
    is_observed = np.isfinite(scores)
    if is_observed.all():
        return scores
    means = np.nansum(scores, axis=0) / np.maximum(is_observed.sum(0), 1)
    covariance = estimate_shrunk_covariance(scores - means)
    row_covariances = pad_covariances(is_observed, covariance)
    weights = np.linalg.solve(row_covariances, np.nan_to_num(scores - means)[..., None])[..., 0]
    return np.where(is_observed, scores, means + weights @ covariance)


def draw_missing_residuals(residuals: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Replace each NaN of the zero-mean `residuals` by a draw from its Gaussian conditional distribution."""
    if np.isfinite(residuals).all():
        return residuals
    draws = rng.standard_normal(residuals.shape) @ np.linalg.cholesky(estimate_shrunk_covariance(residuals)).T
    return draws + impute_missing_scores(residuals - draws)
