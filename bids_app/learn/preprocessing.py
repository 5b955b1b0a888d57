"""Preprocessing before feature ranking: covariate adjustment, PCA and z-scoring."""

from dataclasses import dataclass

import numpy as np

from bids_app.stats.adjustment import CovariateAdjustment, DesignMatrix
from bids_app.stats.regression import RELATIVE_TOLERANCE


def _compute_principal_axes(adjusted: np.ndarray) -> np.ndarray:
    """Return the (feature, component) principal axes of `adjusted`, by descending variance, from its Gram matrix."""
    variances, eigenvectors = np.linalg.eigh(adjusted @ adjusted.T)
    component_indices = np.flatnonzero(variances > RELATIVE_TOLERANCE * variances[-1])[::-1]
    return adjusted.T @ (eigenvectors[:, component_indices] / np.sqrt(variances[component_indices]))


@dataclass(frozen=True, eq=False)
class FeaturePreprocessor:
    """A fitted preprocessing. Its output has the non-PCA columns in order, then the components of each PCA block."""

    adjustment: CovariateAdjustment
    non_pca_mask: np.ndarray
    pca_axes: tuple[tuple[slice, np.ndarray], ...]
    scale: np.ndarray

    @classmethod
    def fit(cls, train: DesignMatrix) -> FeaturePreprocessor:
        adjustment = CovariateAdjustment.fit(train)
        non_pca_mask = train.non_pca_mask
        if not train.pca_blocks:
            return cls(adjustment, non_pca_mask, (), adjustment.scale)
        adjusted = adjustment.apply(train)
        axes = tuple((block, _compute_principal_axes(adjusted[:, block])) for block in train.pca_blocks)
        scales = [1 / np.sqrt(((adjusted[:, block] @ basis) ** 2).mean(0)) for block, basis in axes]
        return cls(adjustment, non_pca_mask, axes, np.concatenate([adjustment.scale[non_pca_mask], *scales]))

    def transform(self, design: DesignMatrix) -> np.ndarray:
        if not self.pca_axes:
            return self.adjustment.apply(design, self.scale)
        adjusted = self.adjustment.apply(design)
        parts = [adjusted[:, self.non_pca_mask], *(adjusted[:, block] @ basis for block, basis in self.pca_axes)]
        return np.hstack(parts) * self.scale

    def get_block_components(self, block: slice) -> tuple[int, np.ndarray]:
        """Return the output index at which `block` starts, and its axes: the identity if it was not reduced."""
        start = int(self.non_pca_mask.sum())
        for fitted_block, basis in self.pca_axes:
            if fitted_block == block:
                return start, basis
            start += basis.shape[1]
        return block.start, np.eye(block.stop - block.start)

    def project_weights_to_inputs(self, weights: np.ndarray) -> np.ndarray:
        """Map `weights` on the output to the input columns: per SD for non-PCA columns, per unit within a block."""
        projected = np.zeros(len(self.non_pca_mask))
        start = int(self.non_pca_mask.sum())
        projected[self.non_pca_mask] = weights[:start]
        for block, basis in self.pca_axes:
            components = slice(start, start + basis.shape[1])
            projected[block] = basis @ (weights[components] * self.scale[components])
            start = components.stop
        return projected
