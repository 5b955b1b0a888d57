"""The covariate adjustment that classification, staging, TBSS and the norms share.

Each feature is regressed on the covariates in the rows where it is observed. Groups, if given, get a term in that
regression, so that the slopes do not absorb a disease effect; only the covariates' part is subtracted. Sites, if given,
each get a shrunk location and scale. A missing value is imputed with the mean.
"""

from dataclasses import dataclass, replace

import numpy as np

from bids_app.stats.regression import apply_adjustment, centre_covariates, fit_adjustment

# From this feature count, features are treated as voxels and searched as in the skeleton paper.
MIN_VOXELWISE_FEATURES = 10_000


def is_high_dimensional(column_count: int, pca_blocks: tuple[slice, ...]) -> bool:
    """Return whether a table is treated as voxels, which a table with `pca_blocks` never is."""
    return column_count >= MIN_VOXELWISE_FEATURES and not pca_blocks


@dataclass(frozen=True, eq=False)
class DesignMatrix:
    """Features and covariates, with one row per participant and NaN for a missing value."""

    table: np.ndarray
    covariates: np.ndarray
    pca_blocks: tuple[slice, ...] = ()  # column ranges to be replaced by their principal components
    selected_rows: np.ndarray | None = None  # indices into `table`, so that a fold never copies it
    groups: np.ndarray | None = None  # codes from 0; read only from the training rows
    sites: np.ndarray | None = None  # codes from 0, or -1 if unknown
    site_count: int = 0
    weights: np.ndarray | None = None  # balancing weights, which apply to every score
    # Rows of other groups in the same `table`, which are used only to fit the adjustment.
    adjustment_only_samples: DesignMatrix | None = None

    def __len__(self) -> int:
        return len(self.covariates)

    @property
    def row_indices(self) -> np.ndarray:
        return np.arange(len(self)) if self.selected_rows is None else self.selected_rows

    @property
    def features(self) -> np.ndarray:
        return self.table if self.selected_rows is None else self.table[self.selected_rows]

    @property
    def is_high_dimensional(self) -> bool:
        return is_high_dimensional(self.table.shape[1], self.pca_blocks)

    @property
    def non_pca_mask(self) -> np.ndarray:
        """A mask of the columns outside all `pca_blocks`."""
        mask = np.ones(self.table.shape[1], bool)
        for block in self.pca_blocks:
            mask[block] = False
        return mask

    @property
    def group_codes(self) -> np.ndarray:
        return np.zeros(len(self), np.int64) if self.groups is None else self.groups.astype(np.int64)

    @property
    def site_codes(self) -> np.ndarray:
        return np.full(len(self), -1) if self.sites is None else self.sites.astype(np.int64)

    @property
    def score_weights(self) -> np.ndarray:
        return np.ones(len(self)) if self.weights is None else self.weights

    def select_rows(self, index: np.ndarray) -> DesignMatrix:
        """Return the rows at `index`, an index array or a mask. `table` is shared, not copied."""
        row_fields = {name: getattr(self, name) for name in ("covariates", "groups", "sites", "weights")}
        selected_fields = {name: values[index] for name, values in row_fields.items() if values is not None}
        return replace(self, selected_rows=self.row_indices[index], **selected_fields)

    def with_adjustment_only_samples(self) -> DesignMatrix:
        """Return one design with these rows followed by those of `adjustment_only_samples`."""
        if (extra_samples := self.adjustment_only_samples) is None:
            return self
        return replace(
            self,
            selected_rows=np.concatenate([self.row_indices, extra_samples.row_indices]),
            covariates=np.concatenate([self.covariates, extra_samples.covariates]),
            groups=np.concatenate([self.group_codes, extra_samples.group_codes]),
            sites=np.concatenate([self.site_codes, extra_samples.site_codes]),
            weights=np.concatenate([self.score_weights, extra_samples.score_weights]),
            adjustment_only_samples=None,
        )


def as_kernel_array(values: np.ndarray, keep_float32: bool = False) -> np.ndarray:
    """Return `values` as a writable C-contiguous float64 array; float32 is preserved if `keep_float32` is set."""
    return np.require(values, np.float32 if keep_float32 and values.dtype == np.float32 else float, ["C", "W"])


@dataclass(frozen=True, eq=False)
class CovariateAdjustment:
    """The fitted effects of covariates and sites on each feature."""

    feature_means: np.ndarray  # at the covariates' means and the average site
    covariate_means: np.ndarray
    slopes: np.ndarray  # (covariate, feature)
    scale: np.ndarray  # 1 / the adjusted SD, or 0 if that is negligible
    site_shifts: np.ndarray  # (site, feature)
    site_factors: np.ndarray  # (site, feature); they scale each site's residuals to the pooled SD

    @classmethod
    def fit(cls, design: DesignMatrix) -> CovariateAdjustment:
        full_design = design.with_adjustment_only_samples()
        fields = fit_adjustment(
            as_kernel_array(design.table, keep_float32=True),
            full_design.row_indices,
            len(design),
            as_kernel_array(full_design.covariates),
            full_design.group_codes,
            full_design.site_codes,
            design.site_count,
            design.non_pca_mask,
        )
        return cls(*fields)

    def _centre_covariates(self, design: DesignMatrix) -> np.ndarray:
        return centre_covariates(as_kernel_array(design.covariates), as_kernel_array(self.covariate_means))

    def apply(self, design: DesignMatrix, scale: np.ndarray | None = None) -> np.ndarray:
        """Return the adjusted, centred features, multiplied by `scale` if it is given. A missing value becomes 0."""
        table = as_kernel_array(design.table, keep_float32=True)
        adjusted = np.empty((len(design), table.shape[1]), table.dtype)
        factors = np.ones(table.shape[1]) if scale is None else scale
        fields = map(as_kernel_array, (self.feature_means, self.slopes, factors, self.site_shifts, self.site_factors))
        apply_adjustment(
            table, design.row_indices, self._centre_covariates(design), design.site_codes, *fields, adjusted
        )
        return adjusted

    def predict_features(self, design: DesignMatrix) -> np.ndarray:
        """Return the (participant, feature) values that the covariates and sites of `design` predict."""
        shifts = np.vstack([self.site_shifts, np.zeros(len(self.feature_means))])  # the last row is for site -1
        return self.feature_means + self._centre_covariates(design) @ self.slopes + shifts[design.site_codes]
