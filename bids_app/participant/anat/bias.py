"""Bias-field estimation: a smooth gain whose removal leaves grey and white matter each with one intensity."""

from dataclasses import dataclass

import numpy as np

from bids_app.core.imaging.filters import apply_ramp, smooth_volume
from bids_app.core.imaging.sampling import sample_on_grid
from bids_app.core.imaging.volume import Grid, Volume

_BASIS_SIZE = 7  # cosines per axis; across a head, the shortest half-period is about 30 mm
_OUTLIER_STIFFNESS = 0.02
_OUTLIER_DENSITY = 0.1  # uniform likelihood of CSF, vessels and dura
_MAX_PURE_VARIATION = (
    2  # relative to the median in deep white matter; a voxel with this much has a quarter of the weight
)


def _make_cosine_basis(voxel_count: int) -> np.ndarray:
    return np.cos(np.pi * np.outer(np.linspace(0, 1, voxel_count), np.arange(_BASIS_SIZE))).astype(np.float32)


@dataclass(frozen=True, eq=False)
class BiasField:
    """A multiplicative field, stored as the coefficients of its logarithm in a separable cosine basis."""

    coefficients: np.ndarray

    def compute_log_gain(self, grid: Grid) -> np.ndarray:
        """Evaluate the log gain on `grid`, which must span the same field of view as the fitted image."""
        basis_i, basis_j, basis_k = map(_make_cosine_basis, grid.shape)
        return np.einsum("abc,ia,jb->ijc", self.coefficients, basis_i, basis_j, optimize=True) @ basis_k.T

    def correct_image(self, image: Volume) -> Volume:
        """Divide `image` by the gain."""
        return image.with_data(image.data * np.exp(-self.compute_log_gain(image.grid)))


def _fit_cosine_field(values: np.ndarray, weights: np.ndarray, stiffness: float) -> BiasField:
    """Fit `values` by penalised weighted least squares, accumulating the normal equations one axis at a time."""
    bases = [_make_cosine_basis(size).astype(float) for size in values.shape]
    basis_products = [np.einsum("ia,ib->iab", basis, basis) for basis in bases]
    weights = weights / weights.sum(dtype=float)
    gram = np.einsum("ijk,iad,jbe,kcf->abcdef", weights, *basis_products, optimize="greedy").reshape(_BASIS_SIZE**3, -1)
    projections = np.einsum("ijk,ia,jb,kc->abc", weights * values, *bases, optimize=True)
    bending_energy = (np.indices(projections.shape) ** 2).sum(0).ravel() ** 2
    solution = np.linalg.solve(gram + stiffness * np.diag(bending_energy), projections.ravel())
    return BiasField(solution.reshape(projections.shape).astype(np.float32))


def compute_local_variation(image: Volume, grid: Grid) -> np.ndarray:
    """Return the coefficient of variation of `image` around each voxel of `grid`, which is high at a tissue border."""
    sigma_mm = np.maximum(0.8, 0.55 * image.grid.zooms)
    moments = smooth_volume(image.with_data(np.stack([image.data, image.data**2])), sigma_mm)
    mean, mean_square = moments.data
    variation = np.sqrt(np.maximum(mean_square - mean**2, 0)) / np.maximum(mean, np.float32(1e-9))
    return sample_on_grid(image.with_data(variation), grid, extend_edges=True)


def estimate_bias_field(
    image: Volume, variation: np.ndarray, priors: np.ndarray, stiffness: float, iteration_count: int
) -> BiasField:
    """Estimate the bias field by expectation-maximisation, scaled so that corrected white matter is close to 1.

    `priors`, of shape (2, *image_shape), holds the probabilities of grey and white matter. Voxels of high `variation`
    (see `compute_local_variation`) get little weight. Otherwise the field would brighten the partial volume of a thin
    cortex, and so conceal its atrophy. `stiffness` is the weight of the bending energy relative to the mean squared
    residual.
    """
    brain_mask = (priors.sum(0) > 0.5) & (image.data > 0)
    log_intensities = np.log(image.data[brain_mask])
    prior = priors[:, brain_mask]
    variation = variation[brain_mask]
    max_variation = _MAX_PURE_VARIATION * np.median(variation[prior[1] >= 0.95 * prior[1].max()]) + np.float32(1e-3)
    purity = 1 / (1 + (variation / max_variation) ** 2) ** 2

    def fit_and_correct(
        residuals: np.ndarray, weights: np.ndarray, penalty: float = stiffness
    ) -> tuple[BiasField, np.ndarray]:
        dense = np.zeros((2, *brain_mask.shape), np.float32)
        dense[0][brain_mask] = residuals
        dense[1][brain_mask] = weights
        field = _fit_cosine_field(dense[0], dense[1], penalty)
        return field, log_intensities - field.compute_log_gain(image.grid)[brain_mask]

    # Enlarged ventricles and cavities lie where the template has white matter. They are outliers from a stiff field.
    white_weights = purity * prior[1] ** 4
    field, corrected = fit_and_correct(log_intensities, white_weights, _OUTLIER_STIFFNESS)
    for penalty in (_OUTLIER_STIFFNESS, stiffness):
        field, corrected = fit_and_correct(log_intensities, white_weights * apply_ramp(corrected, -0.7, -0.3), penalty)
    posterior = purity * prior**2 * apply_ramp(corrected, -1.2, -0.8)
    prior = 0.8 * prior + 0.1
    for _ in range(iteration_count):
        means = (posterior @ corrected / posterior.sum(1))[:, None]
        squared_residuals = (corrected - means) ** 2
        variances = ((posterior * squared_residuals).sum(1) / posterior.sum(1))[:, None] + 1e-4
        likelihood = prior * np.exp(-0.5 * squared_residuals / variances) / np.sqrt(2 * np.pi * variances)
        posterior = purity * likelihood / (likelihood.sum(0) + _OUTLIER_DENSITY)
        precision = posterior / variances
        total_precision = precision.sum(0) + 1e-12
        field, corrected = fit_and_correct(
            log_intensities - (precision * (means - means[1])).sum(0) / total_precision, total_precision
        )
    return field
