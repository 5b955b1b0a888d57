"""The covariate-adjusted difference between two groups in each feature, and its standard error.

A difference is the group coefficient of a least-squares regression, with the HC3 standard error (MacKinnon and White
1985). Its degrees of freedom are Welch's, from each group's contribution to that variance. With the residual degrees of
freedom, a small group with the larger variance would inflate the false positive rate.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bids_app.stats.least_squares import compute_covariate_basis
from bids_app.stats.matching import MIN_GROUP_SIZE
from bids_app.stats.missingness import group_columns_by_missingness
from bids_app.stats.shrinkage import shrink_by_mixture
from bids_app.stats.skew import estimate_shapes

MIN_RESIDUAL_DF = 3
_TOLERANCE = 1e-6  # relative; a feature with a smaller residual is constant or a function of the covariates
_LOG_RATIO_PRIOR_SD = 1.0  # of the logarithm of the ratio of the groups' variances
# From this shape, the lower bound on a group's variance applies in full. It is a skewness of about 1.
_FULL_BOUND_SHAPE = 1 / 3
# The largest increase in a group's log SD for each unit of shape; calibrated on log-normal and zero-inflated nulls.
_SD_INFLATION_PER_SHAPE = 0.4


def residualise(basis: np.ndarray, values: np.ndarray) -> np.ndarray:
    return values - basis @ (basis.T @ values)


def has_residual_variance(residuals: np.ndarray, values: np.ndarray) -> np.ndarray:
    return np.linalg.norm(residuals, axis=0) > _TOLERANCE * np.linalg.norm(values, axis=0)


def _build_contrast(is_second_group: np.ndarray, covariates: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """Return an orthonormal basis of `covariates` and the group, and the weights that give the group's coefficient.

    Return None if the sample is too small or `covariates` determine the group.
    """
    if min(is_second_group.sum(), (~is_second_group).sum()) < MIN_GROUP_SIZE:
        return None
    covariate_basis = compute_covariate_basis(covariates)
    group_residuals = residualise(covariate_basis, is_second_group.astype(float))
    sum_of_squares = group_residuals @ group_residuals
    if len(is_second_group) - covariate_basis.shape[1] - 1 < MIN_RESIDUAL_DF or sum_of_squares < 1e-6:
        return None
    basis = np.column_stack([covariate_basis, group_residuals / np.sqrt(sum_of_squares)])
    weights = group_residuals / sum_of_squares
    # A row with leverage 1 has no residual to estimate its error from, so it must not affect the difference.
    is_fitted_exactly = 1 - (basis**2).sum(1) <= _TOLERANCE
    return None if (np.abs(weights[is_fitted_exactly]) > _TOLERANCE).any() else (basis, weights)


@dataclass(frozen=True, eq=False)
class GroupContrasts:
    """The regression of each testable feature on the group and the covariates.

    The matrices are (participant, testable feature), and are 0 where a value is missing.
    """

    is_second_group: np.ndarray
    is_testable: np.ndarray  # (feature,)
    values: np.ndarray
    weights: np.ndarray  # a difference is the weighted sum of `values`
    residuals: np.ndarray
    residual_fractions: np.ndarray  # 1 minus the leverage

    @classmethod
    def fit(cls, values: np.ndarray, is_second_group: np.ndarray, covariates: np.ndarray) -> GroupContrasts:
        """Fit each column of `values` in the rows where it is not NaN. `covariates` must have no missing values."""
        is_testable = np.zeros(values.shape[1], bool)
        weights, residuals, fractions = np.zeros((3, *values.shape))
        for is_observed, columns in group_columns_by_missingness(values):
            if contrast := _build_contrast(is_second_group[is_observed], covariates[is_observed]):
                basis, row_weights = contrast
                cells = np.ix_(is_observed, columns)
                weights[cells] = row_weights[:, None]
                residuals[cells] = residualise(basis, values[cells])
                fractions[cells] = np.maximum(1 - (basis**2).sum(1), _TOLERANCE)[:, None]
                has_weight = np.abs(weights[cells]) > _TOLERANCE / len(basis)
                is_testable[columns] = has_residual_variance(residuals[cells] * has_weight, values[cells])
        matrices = (np.nan_to_num(values), weights, residuals, fractions)
        return cls(is_second_group, is_testable, *(matrix[:, is_testable] for matrix in matrices))

    def sum_by_group(self, matrix: np.ndarray) -> np.ndarray:
        """Return the column sums of `matrix` in each group, as (group, feature)."""
        return np.array([~self.is_second_group, self.is_second_group], float) @ matrix

    @cached_property
    def is_observed(self) -> np.ndarray:
        return self.residual_fractions > 0

    @cached_property
    def differences(self) -> np.ndarray:
        return (self.weights * self.values).sum(0)

    @cached_property
    def residual_df(self) -> np.ndarray:
        return self.residual_fractions.sum(0).round()

    @cached_property
    def deleted_residuals(self) -> np.ndarray:
        """Each value's residual from the fit without it."""
        return self.residuals / np.maximum(self.residual_fractions, _TOLERANCE)

    @cached_property
    def _group_df(self) -> np.ndarray:
        return self.sum_by_group(self.residual_fractions)

    @cached_property
    def _group_variances(self) -> np.ndarray:
        variances = self.sum_by_group(self.residuals**2) / self._group_df
        return np.maximum(variances, _TOLERANCE**2 * variances.max(0))

    @cached_property
    def _standardised_residuals(self) -> np.ndarray:
        """The studentised residuals, in their own group's SDs; NaN for a value that is missing or fitted exactly."""
        variances = self._group_variances[self.is_second_group.astype(int)] * self.residual_fractions
        return self.residuals / np.sqrt(np.where(self.residual_fractions > _TOLERANCE, variances, np.nan))

    @cached_property
    def _variance_ratios(self) -> np.ndarray:
        """Each group's variance over the other's, as (group, feature), shrunk across the features.

        No ratio is under 1 or under the features' median, since a sample can be narrow by chance.
        """
        dispersions = np.maximum(np.nanmean(self._standardised_residuals**4, axis=0) - 1, 2)
        sampling_variances = dispersions / self._group_df
        first, second = np.log(self._group_variances) + sampling_variances / 2  # without the logarithm's bias
        log_ratios = shrink_by_mixture(second - first, np.sqrt(sampling_variances.sum(0)), _LOG_RATIO_PRIOR_SD)
        median = np.median(log_ratios) if len(log_ratios) else 0
        return np.exp(np.maximum([-log_ratios, log_ratios], np.maximum([[-median], [median]], 0)))

    @cached_property
    def _pooled_variances(self) -> np.ndarray:
        """Each group's variance, estimated from both groups by `_variance_ratios`."""
        squares = self._group_variances * self._group_df
        return (squares + squares[::-1] * self._variance_ratios) / self._group_df.sum(0)

    @cached_property
    def _hc3_parts(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each group's part of the HC3 variance, its expectation for unit residual variance, and its df."""
        factors = (self.weights / np.maximum(self.residual_fractions, _TOLERANCE)) ** 2
        expectations = self.sum_by_group(factors * self.residual_fractions)
        df = expectations**2 / self.sum_by_group(factors**2 * self.residual_fractions)  # n - 1, without covariates
        return self.sum_by_group(factors * self.residuals**2), expectations, np.maximum(df, 1)

    def _combine_parts(self, parts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        variances = parts.sum(0)
        return np.sqrt(variances), np.minimum(variances**2 / (parts**2 / self._hc3_parts[2]).sum(0), self.residual_df)

    def compute_standard_errors(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the HC3 standard error of each difference, and its degrees of freedom."""
        return self._combine_parts(self._hc3_parts[0])

    def compute_skew_adjusted_errors(self, is_logged: np.ndarray | bool = False) -> tuple[np.ndarray, np.ndarray]:
        """Return standard errors and degrees of freedom that allow for skew, and equal HC3's where there is none.

        A sample that happens to lack the long tail has both a low mean and a low variance, which makes t extreme. So
        the group on the short side of a skewed feature is given at least the variance that both groups and the other
        features imply, and more as its shortfall grows. `is_logged` marks features that were skewed before a logarithm.
        """
        parts, expectations, df = self._hc3_parts
        shapes = estimate_shapes(self._standardised_residuals)
        is_second_short = self.differences * np.where(shapes < 0, -1, 1) < 0
        bound_fractions = np.minimum(np.abs(shapes) / _FULL_BOUND_SHAPE + is_logged, 1)
        is_short = np.array([~is_second_short, is_second_short])
        parts = np.maximum(parts, is_short * bound_fractions * expectations * self._pooled_variances)
        shortfalls = np.tanh(np.abs(self.differences) / np.sqrt(parts.sum(0) * df))
        return self._combine_parts(parts * np.exp(2 * _SD_INFLATION_PER_SHAPE * np.abs(shapes) * shortfalls * is_short))

    def estimate_excess_variances(self) -> np.ndarray:
        """Return how much more variable the group with the lower mean is; 0 without evidence that it is."""
        first, second = self._pooled_variances * (1 - 1 / self._variance_ratios)
        return np.where(self.differences < 0, second, first)
