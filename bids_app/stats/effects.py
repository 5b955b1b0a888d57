"""Covariate-adjusted group differences and partial correlations for each feature."""

import numpy as np
import pandas as pd
from scipy import special, stats

from bids_app.stats.contrast import MIN_RESIDUAL_DF, GroupContrasts, has_residual_variance, residualise
from bids_app.stats.least_squares import compute_covariate_basis
from bids_app.stats.matching import MIN_GROUP_SIZE
from bids_app.stats.metrics import ALPHA, compute_auc_interval
from bids_app.stats.missingness import group_columns_by_missingness
from bids_app.stats.skew import apply_log_transform, estimate_shapes, select_log_offsets

_MAX_EXACT_T = 30  # beyond it, the noncentral t distribution cannot be inverted reliably
_MAX_PEARSON_SHAPE = 0.25  # a skewness of about 0.8; a more skewed measure is correlated by rank
_TAIL_PROBABILITIES = np.array([[ALPHA / 2], [1 - ALPHA / 2]])
_EFFECT_COLUMNS = [
    *("difference", "percent", "d", "ci_low", "ci_high", "auc", "p_value"),
    *(f"{name}_ci_{end}" for name in ("difference", "percent", "auc") for end in ("low", "high")),
    *("se", "df"),
]


def impute_group_means(covariates: pd.DataFrame, groups: np.ndarray) -> np.ndarray:
    """Impute missing `covariates` with their group's mean. The overall mean would leave residual confounding."""
    imputed = covariates.fillna(covariates.groupby(groups).transform("mean"))
    return imputed.fillna(covariates.mean()).fillna(0).to_numpy(float)


def _adjust_values(contrasts: GroupContrasts) -> np.ndarray:
    """Return the values at the mean covariates of the second group, with NaN where they are missing."""
    means = contrasts.sum_by_group(contrasts.values)[1] / contrasts.sum_by_group(contrasts.is_observed)[1]
    adjusted = means - np.outer(~contrasts.is_second_group, contrasts.differences) + contrasts.residuals
    return np.where(contrasts.is_observed, adjusted, np.nan)


def _compute_aucs(contrasts: GroupContrasts) -> np.ndarray:
    """Return, per feature, the probability that a second-group value exceeds a first-group one. Ties count as half."""
    adjusted = contrasts.residuals + np.outer(contrasts.is_second_group, contrasts.differences)
    rounded = np.where(contrasts.is_observed, (adjusted / adjusted.std(0)).round(9), np.inf)
    rank_sums = contrasts.sum_by_group(stats.rankdata(rounded, axis=0) * contrasts.is_observed)[1]
    first_counts, second_counts = contrasts.sum_by_group(contrasts.is_observed)
    return (rank_sums / second_counts - (second_counts + 1) / 2) / first_counts


def _compute_noncentrality_interval(t: np.ndarray, df: np.ndarray) -> np.ndarray:
    """Return the 95% interval of the noncentrality of `t`, by a normal approximation where the exact one fails."""
    exact = special.nctdtrinc(df, _TAIL_PROBABILITIES[::-1], np.clip(t, -_MAX_EXACT_T, _MAX_EXACT_T))
    approximate = t + special.ndtri(_TAIL_PROBABILITIES) * np.sqrt(1 + t**2 / (2 * df))
    return np.where((np.abs(t) < _MAX_EXACT_T) & (np.abs(exact - approximate) < 1 + np.abs(t)), exact, approximate)


def _build_difference_table(contrasts: GroupContrasts) -> pd.DataFrame:
    """Tabulate the differences in the features' own units and as percentages, indexed by feature."""
    differences = contrasts.differences
    se, df = contrasts.compute_standard_errors()
    adjusted_se, adjusted_df = contrasts.compute_skew_adjusted_errors()
    margin_factors = special.stdtrit(adjusted_df, _TAIL_PROBABILITIES) * adjusted_se / se

    mean_weights = contrasts.is_observed * contrasts.is_second_group[:, None]
    baseline_weights = mean_weights / mean_weights.sum(0) - contrasts.weights
    baselines = (baseline_weights * contrasts.values).sum(0)  # the first group's mean at the second's covariates
    baselines[(contrasts.values < 0).any(0) | (baselines <= 0)] = np.nan
    # The baseline is also estimated, so the interval of the ratio uses the delta method.
    influence = (contrasts.weights - baseline_weights * differences / baselines) * contrasts.deleted_residuals
    percent_limits = 100 * (differences + margin_factors * np.linalg.norm(influence, axis=0)) / baselines
    difference_limits = differences + margin_factors * se
    columns = {
        "difference": differences,
        "difference_ci_low": difference_limits[0],
        "difference_ci_high": difference_limits[1],
        "percent": 100 * differences / baselines,
        "percent_ci_low": percent_limits[0],
        "percent_ci_high": percent_limits[1],
        "se": se,
        "df": df,
    }
    return pd.DataFrame(columns, np.flatnonzero(contrasts.is_testable))


def _build_test_table(contrasts: GroupContrasts, is_logged: np.ndarray) -> pd.DataFrame:
    """Tabulate the p-values, Cohen's d and the AUC, indexed by feature. `is_logged` marks the transformed features."""
    is_logged = is_logged[contrasts.is_testable]
    differences = contrasts.differences
    se, df = contrasts.compute_skew_adjusted_errors(is_logged)
    sds = np.sqrt((contrasts.residuals**2).sum(0) / contrasts.residual_df)
    d_limits = _compute_noncentrality_interval(differences / se, df) * se / sds
    # At equal means, the more variable group has the lower mean logarithm: by half the difference between the variances
    # if it is log-normal, and by more if it has zeros. A difference up to twice that is not evidence.
    t = np.maximum(np.abs(differences) - is_logged * contrasts.estimate_excess_variances(), 0) / se

    aucs = _compute_aucs(contrasts)
    group_sizes = contrasts.sum_by_group(contrasts.is_observed)
    # Confounding and unequal variances reduce the effective sample size.
    effective_sizes = group_sizes * np.minimum((1 / group_sizes).sum(0) * (sds / se) ** 2, 1)
    auc_limits = [compute_auc_interval(auc, sizes, False) for auc, sizes in zip(aucs, effective_sizes.T, strict=True)]
    columns = {
        "d": differences / sds,
        "ci_low": d_limits[0],
        "ci_high": d_limits[1],
        "auc": aucs,
        "auc_ci_low": [low for low, _ in auc_limits],
        "auc_ci_high": [high for _, high in auc_limits],
        "p_value": 2 * special.stdtr(df, -t),
    }
    return pd.DataFrame(columns, np.flatnonzero(contrasts.is_testable))


def estimate_group_effects(
    values: np.ndarray, is_second_group: np.ndarray, covariates: np.ndarray
) -> tuple[pd.DataFrame, np.ndarray]:
    """Estimate the second group's difference from the first in each feature, in the rows where it is observed.

    A skewed feature is tested on the scale that `select_log_offsets` chooses, which is also that of its d and AUC.

    Parameters
    ----------
    values : ndarray of shape (participant_count, feature_count)
        NaN is missing.
    is_second_group : ndarray of shape (participant_count,)
    covariates : ndarray of shape (participant_count, covariate_count)
        With no missing values.

    Returns
    -------
    effects : DataFrame
        One row per feature: the group sizes `n_a` and `n_b`, estimates that are NaN if it cannot be tested, and the
        `transform`.
    adjusted : ndarray
        `values`, adjusted to the mean covariates of the second group.
    """
    values = values.astype(float)
    contrasts = GroupContrasts.fit(values, is_second_group, covariates)
    offsets, _ = select_log_offsets(values, np.column_stack([covariates, is_second_group]))
    tested_contrasts = GroupContrasts.fit(apply_log_transform(values, offsets), is_second_group, covariates)
    estimates = _build_difference_table(contrasts).join(_build_test_table(tested_contrasts, offsets > 0), how="inner")
    counts = {"n_a": np.isfinite(values[~is_second_group]).sum(0), "n_b": np.isfinite(values[is_second_group]).sum(0)}
    effects = pd.DataFrame(counts).join(estimates[_EFFECT_COLUMNS].astype(float))
    adjusted = np.full(values.shape, np.nan)
    adjusted[:, contrasts.is_testable] = _adjust_values(contrasts)
    return effects.assign(transform=np.where(offsets > 0, "log", "none")), adjusted


def _compute_unit_residuals(basis: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return the residuals of `values` from `basis`, scaled to unit norm, or NaN where they are negligible."""
    residuals = residualise(basis, values)
    return residuals / np.where(has_residual_variance(residuals, values), np.linalg.norm(residuals, axis=0), np.nan)


def compute_partial_correlations(values: np.ndarray, score: np.ndarray, covariates: np.ndarray) -> pd.DataFrame:
    """Correlate each column of `values` with `score`, controlling for `covariates`, with Fisher's 95% interval.

    The test needs one of the two variables to be normal, so the residuals of a skewed column are replaced by the normal
    scores of their ranks. Its `transform` is then "rank".
    """
    values = np.where(np.isfinite(score)[:, None], values, np.nan)
    offsets, _ = select_log_offsets(values, covariates)
    transformed = apply_log_transform(values, offsets)
    residuals = np.full(values.shape, np.nan)
    patterns = []
    for is_observed, columns in group_columns_by_missingness(values):
        if is_observed.sum() >= MIN_GROUP_SIZE:
            basis = compute_covariate_basis(covariates[is_observed])
            cells = np.ix_(is_observed, columns)
            residuals[cells] = _compute_unit_residuals(basis, transformed[cells])
            patterns.append((is_observed, columns, basis))
    is_skewed = (offsets > 0) | (np.abs(estimate_shapes(residuals)) > _MAX_PEARSON_SHAPE)

    r, df = np.full((2, values.shape[1]), np.nan)
    for is_observed, columns, basis in patterns:
        if (residual_df := len(basis) - basis.shape[1] - 1) >= MIN_RESIDUAL_DF:
            observed = residuals[np.ix_(is_observed, columns)]
            normal_scores = special.ndtri(stats.rankdata(observed.round(9), axis=0) / (len(basis) + 1))
            observed = np.where(is_skewed[columns], _compute_unit_residuals(basis, normal_scores), observed)
            r[columns] = np.clip(_compute_unit_residuals(basis, score[is_observed]) @ observed, -1 + 1e-15, 1 - 1e-15)
            df[columns] = residual_df
    ci_low, ci_high = np.tanh(np.arctanh(r) + special.ndtri(_TAIL_PROBABILITIES) / np.sqrt(df - 1))
    p_values = 2 * special.stdtr(df, -np.abs(r) * np.sqrt(df / (1 - r**2)))
    table = pd.DataFrame({"n": np.isfinite(values).sum(0), "r": r, "ci_low": ci_low, "ci_high": ci_high})
    return table.assign(p_value=p_values, transform=np.where(is_skewed, "rank", "none"))


def compute_q_values(p_values: np.ndarray) -> np.ndarray:
    """Return Benjamini-Hochberg q-values. NaN stays NaN, and does not count towards the family size."""
    q_values = np.full(len(p_values), np.nan)
    is_tested = np.isfinite(p_values)
    q_values[is_tested] = stats.false_discovery_control(p_values[is_tested])
    return q_values
