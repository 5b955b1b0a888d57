"""The t statistic of a group difference at each voxel, and its null distribution by a residual bootstrap.

Permuting residuals assumes that the groups have equal variances, and flipping their signs assumes that they are
symmetric. Here they are divided by their group's SD, resampled, and multiplied by the SD of the group that receives
them, which preserves both the variances and the skewness.

A small group's variance is noisy and, in skewed data, correlated with its mean. So the ratio of the groups' variances
is averaged over neighbouring voxels, in the statistic and in the bootstrap.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from bids_app.core.errors import DataError
from bids_app.stats.adjustment import CovariateAdjustment, DesignMatrix, as_kernel_array
from bids_app.stats.folds import permute_within_sites
from bids_app.stats.least_squares import compute_covariate_basis
from bids_app.stats.regression import centre_covariates

_BATCH_SIZE = 16
_MIN_DEGREES_OF_FREEDOM = 3
_MIN_VARIANCE = 1e-6  # of residuals that are scaled to unit variance
_SMOOTHING_PASS_COUNT = 3  # each averages a voxel with its neighbours
# A smaller site is permuted, since resampling it with replacement often repeats one row and leaves no contrast.
_MIN_BOOTSTRAP_SITE_SIZE = 10


def resample_within_sites(sites: np.ndarray, resample_count: int, rng: np.random.Generator) -> np.ndarray:
    """Return row indices of shape (resample_count, row), each drawn from the row's own site."""
    indices = permute_within_sites(sites, resample_count, rng)[1:]
    for site in np.unique(sites):
        rows = np.flatnonzero(sites == site)
        if len(rows) >= _MIN_BOOTSTRAP_SITE_SIZE:
            indices[:, rows] = rng.choice(rows, (resample_count, len(rows)))
    return indices


def _multiply_resampled(weights: np.ndarray, indices: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return `weights.T @ values[index]` for each row of `indices`, with shape (resample, column, voxel).

    Accumulating `weights` instead of gathering `values` makes this one matrix product.
    """
    accumulated = np.zeros((len(indices), *weights.shape), np.float32)
    np.add.at(accumulated, (np.arange(len(indices))[:, None], indices), weights)
    product = accumulated.transpose(0, 2, 1).reshape(-1, len(weights)) @ values
    return product.reshape(len(indices), weights.shape[1], -1)


@dataclass(frozen=True, eq=False)
class VoxelwiseModel:
    """The regression of each voxel on the group and the covariates."""

    basis: np.ndarray  # (participant, term), orthonormal; column 0 is the group effect
    is_group_b: np.ndarray
    residuals: np.ndarray  # (participant, voxel), of the covariate-only model, scaled to unit variance
    smoother: sparse.csr_array  # (voxel, voxel), the mean of each voxel and its neighbours

    @classmethod
    def from_design(cls, design: DesignMatrix, is_group_b: np.ndarray, adjacency: sparse.csr_array) -> VoxelwiseModel:
        """Fit the covariates. A missing value is imputed by their prediction, so it favours neither group.

        Raises `DataError` if the covariates determine the group, or leave too few degrees of freedom.
        """
        adjustment = CovariateAdjustment.fit(design)
        covariates = centre_covariates(as_kernel_array(design.covariates), adjustment.covariate_means)
        nuisance = compute_covariate_basis(covariates)
        effect = is_group_b - nuisance @ (nuisance.T @ is_group_b)
        if len(design) - nuisance.shape[1] - 1 < _MIN_DEGREES_OF_FREEDOM or effect @ effect < 1e-6:
            raise DataError(
                f"Cannot estimate the group effect with {len(design)} participants and {nuisance.shape[1] - 1} "
                "covariate terms: the terms are too many, or determine the group. Remove variables from --covariates."
            )
        basis = np.column_stack([effect / np.linalg.norm(effect), nuisance]).astype(np.float32)
        residuals = adjustment.apply(design, adjustment.scale).astype(np.float32, copy=False)
        residuals -= basis[:, 1:] @ (basis[:, 1:].T @ residuals)
        neighbourhoods = (adjacency + sparse.eye_array(adjacency.shape[0])) > 0
        smoother = sparse.csr_array(neighbourhoods / neighbourhoods.sum(1)[:, None], dtype=np.float32)
        return cls(basis, is_group_b, residuals, smoother)

    def _compute_degrees_of_freedom(self, group_mask: np.ndarray) -> float:
        """Return the share of the residual degrees of freedom that belongs to the rows of `group_mask`."""
        return max(float(group_mask.sum() - (self.basis[group_mask] ** 2).sum()), 1)

    def _smooth_variances(self, variances: np.ndarray) -> np.ndarray:
        smoothed = variances.T
        for _ in range(_SMOOTHING_PASS_COUNT):
            smoothed = self.smoother @ smoothed
        return smoothed.T

    def _fit_resamples(
        self, errors: np.ndarray, squared_errors: np.ndarray, indices: np.ndarray, sd_ratios: np.ndarray | float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Fit `errors[index]`, with group B's rows multiplied by `sd_ratios`, for each row of `indices`.

        Return the t values and the smoothed variance ratios of group B to group A, both of shape (resample, voxel).
        """
        mask_a = ~self.is_group_b
        mask_b = self.is_group_b
        basis_a = self.basis * mask_a[:, None]
        basis_b = self.basis * mask_b[:, None]
        projections_b = _multiply_resampled(basis_b, indices, errors)
        projections_b *= sd_ratios
        coefficients = _multiply_resampled(basis_a, indices, errors)
        coefficients += projections_b
        squares = _multiply_resampled(np.column_stack([mask_a, mask_b]), indices, squared_errors)
        squares_b = squares[:, 1] * sd_ratios**2
        # Each group's residual sum of squares, from the expansion of its squared residuals.
        residual_ss = squares[:, 0] + squares_b - np.einsum("bkv,bkv->bv", coefficients, coefficients)
        cross_terms = 2 * projections_b - basis_b.T @ basis_b @ coefficients
        residual_ss_b = squares_b - np.einsum("bkv,bkv->bv", coefficients, cross_terms)

        df_a = self._compute_degrees_of_freedom(mask_a)
        df_b = self._compute_degrees_of_freedom(mask_b)
        variances_a = np.maximum((residual_ss - residual_ss_b) / df_a, _MIN_VARIANCE)
        variances_b = np.maximum(residual_ss_b / df_b, _MIN_VARIANCE)
        ratios = self._smooth_variances(variances_b) / self._smooth_variances(variances_a)
        pooled_variances_a = (df_a * variances_a + df_b * variances_b / ratios) / (df_a + df_b)
        effect_weight_b = basis_b[:, 0] @ basis_b[:, 0]
        effect_variances = pooled_variances_a * (1 - effect_weight_b + effect_weight_b * ratios)
        return coefficients[:, 0] / np.sqrt(effect_variances), ratios

    def iter_t_values(self, indices: np.ndarray) -> Iterator[np.ndarray]:
        """Yield t values in batches of shape (resample, voxel): the observed ones alone, then those of `indices`.

        They are positive where group B is higher. At a voxel without neighbours, t is Welch's.
        """
        identity = np.arange(len(self.basis))[None]
        observed, (ratios,) = self._fit_resamples(self.residuals, self.residuals**2, identity, 1)
        yield observed
        sd_ratios = np.sqrt(ratios)
        errors = self.residuals.copy()
        errors[self.is_group_b] /= sd_ratios
        errors -= self.basis[:, 1:] @ (self.basis[:, 1:].T @ errors)  # a nonzero mean would become a group effect
        squared_errors = errors**2
        for start in range(0, len(indices), _BATCH_SIZE):
            yield self._fit_resamples(errors, squared_errors, indices[start : start + _BATCH_SIZE], sd_ratios)[0]
