"""Fitting of the norms, without the controls' outlying values."""

import numpy as np
import pandas as pd
from scipy import special

from bids_app.stats.adjustment import CovariateAdjustment, DesignMatrix
from bids_app.stats.norms.counts import estimate_square_correlation
from bids_app.stats.norms.design import (
    EncodedParticipants,
    compute_leverages,
    compute_term_scales,
    select_age_knots,
    to_participant_variables,
)
from bids_app.stats.norms.distribution import convert_t_to_z
from bids_app.stats.norms.model import ControlNorms
from bids_app.stats.norms.scale import ResidualScale
from bids_app.stats.norms.support import MeasureSupport
from bids_app.stats.skew import SkewTransform, apply_log_transform, select_log_offsets
from bids_app.stats.variables import DummyCoding

OUTLIER_FDR = 0.01  # the fraction of clean features that lose a value
_MIN_OUTLIER_T = 2.5  # no smaller statistic is tested
_MAX_OUTLIER_FRACTION = 0.15  # of a feature's values; more are a part of its distribution
_MIN_OUTLIER_DF = 10  # with fewer, the other values are too often close to the fit by chance
_MAX_FIT_COUNT = 3
_COUNT_EM_ITERATIONS = 5  # before outliers are tested
_MIN_DF = 3
_GOLDEN_RATIO = (1 + 5**0.5) / 2


def _test_outliers(t: np.ndarray, df: np.ndarray) -> np.ndarray:
    """Return the z-scores of the (participant, feature) statistics `t` that are outliers, and 0 for the others.

    Each feature's false discovery rate is controlled (Motulsky and Brown 2006), so that the threshold falls where
    outliers are common.
    """
    is_large = np.abs(t) > _MIN_OUTLIER_T
    z_scores = np.zeros(t.shape)
    p_values = np.ones(t.shape)
    z_scores[is_large] = convert_t_to_z(t[is_large], np.broadcast_to(df, t.shape)[is_large])
    p_values[is_large] = 2 * special.ndtr(-np.abs(z_scores[is_large]))
    limits = OUTLIER_FDR * np.arange(1, len(t) + 1)[:, None] / np.maximum(np.isfinite(t).sum(0), 1)
    thresholds = (limits * (np.sort(p_values, axis=0) <= limits) * (limits <= OUTLIER_FDR)).max(0)
    return np.where(p_values <= thresholds, z_scores, 0)


class _ControlRegression:
    """The controls' transformed values and terms, which successive fits share."""

    def __init__(self, values: np.ndarray, covariates: pd.DataFrame) -> None:
        self._coding = DummyCoding.from_table(covariates)
        has_age = "age" in self._coding.column_names
        self._knots = select_age_knots(covariates["age"].to_numpy(float) if has_age else np.empty(0))
        self._encoded = EncodedParticipants.from_variables(
            to_participant_variables(covariates), self._coding, self._knots
        )
        self._means = pd.DataFrame(self._encoded.covariates).mean().fillna(0).to_numpy()
        self._terms = self._encoded.build_terms(self._means)
        self._support = MeasureSupport.fit(values, self._terms)
        self.has_counts = self._support.is_count.any()
        # Each count starts at a position in its interval, which is evenly distributed and not random.
        self._positions = (np.arange(len(values))[:, None] * _GOLDEN_RATIO + 0.5) % 1
        intervals = self._support.compute_intervals(values)
        continuous_values = intervals[0] + self._positions * self._support.is_count
        self._log_offsets, self.is_suspect = select_log_offsets(continuous_values, self._terms[:, 1:])
        self.values = apply_log_transform(continuous_values, self._log_offsets)
        self._intervals = apply_log_transform(intervals, self._log_offsets)
        lowest_counts = self._support.has_point_mass.astype(int)
        self._intervals[0, self._support.is_count & (values == lowest_counts)] = -np.inf

        scales = compute_term_scales(self._terms)
        self._pseudoinverse = scales[:, None] * np.linalg.pinv(self._terms * scales, rtol=1e-8)
        self._pattern_indices, inverses, fractions = compute_leverages(self.values, self._terms * scales)
        self._inverses = inverses * np.outer(scales, scales)
        self._pattern_df = fractions.sum(1).round()
        self._residual_fractions = fractions.T[:, self._pattern_indices]
        can_have_outliers = self._pattern_df[self._pattern_indices] >= _MIN_OUTLIER_DF
        self.max_outlier_counts = _MAX_OUTLIER_FRACTION * np.isfinite(self.values).sum(0) * can_have_outliers

    def _impute_counts(self, centres: np.ndarray, sds: np.ndarray, skew: SkewTransform) -> None:
        """Move each count to the quantile of its interval, under the fitted distribution, that its position gives."""
        low, high = special.ndtr(skew.apply((self._intervals.clip(-1e100) - centres) / sds))
        scores = special.ndtri((low + self._positions * (high - low)).clip(1e-12, 1 - 1e-12))
        imputed = (centres + sds * skew.invert(scores)).clip(*self._intervals)
        self.values = np.where(self._support.is_count & np.isfinite(imputed), imputed, self.values)

    def fit(self, is_outlier: np.ndarray) -> tuple[ControlNorms, np.ndarray]:
        """Fit without the values in `is_outlier`. Also return the result of `_test_outliers` for that fit.

        The counts are then imputed from the fit, so repeated calls are expectation maximisation.
        """
        encoded = self._encoded
        site_count = len(self._coding.levels.get("site", []))
        site_columns = np.array(list(self._coding.get_level_columns("site").values()), int)
        design = DesignMatrix(
            np.where(is_outlier, np.nan, self.values),
            np.delete(encoded.covariates, site_columns, axis=1),
            sites=encoded.sites,
            site_count=site_count,
        )
        adjustment = CovariateAdjustment.fit(design)
        # Express the sites' shrunk locations as coefficients of their dummy columns.
        coefficients = self._pseudoinverse @ adjustment.predict_features(design)
        residuals = self.values - self._terms @ coefficients

        is_estimable = (self._pattern_df[self._pattern_indices] >= _MIN_DF) & (adjustment.scale > 0)
        fractions = self._residual_fractions * (is_estimable & ~is_outlier)
        is_fitted = fractions > 0
        squares = np.where(is_fitted, residuals**2, 0)
        site_indicators = encoded.sites[:, None] == np.arange(site_count)
        residual_scale = ResidualScale.fit(squares, fractions, encoded.ages, self._knots, site_indicators)
        sd_factors = residual_scale.compute_factors(encoded.ages, self._knots, encoded.sites)
        df = np.maximum(fractions.sum(0), 2)
        sds = np.where(is_estimable, np.sqrt((squares / sd_factors**2).sum(0) / df), np.nan)

        # A residual's variance is 1 - leverage in the fit, and the inverse of that if the value was left out.
        root_fractions = np.sqrt(np.where(self._residual_fractions > 0, self._residual_fractions, np.nan))
        studentised = residuals / (sds * sd_factors) * np.where(is_outlier, root_fractions, 1 / root_fractions)
        skew = SkewTransform.fit(np.where(is_fitted, studentised, np.nan))
        scores = skew.apply(studentised)
        # A value in the fit inflates the SD by which it is judged.
        deleted_scores = scores * np.sqrt((df - 1) / np.maximum(df - scores**2, 1e-6))
        if self.has_counts:
            self._impute_counts(self.values - residuals, sds * sd_factors, skew)

        between_site_variance = np.zeros(len(sds))
        if site_count > 1:
            between_site_variance = adjustment.site_shifts.var(0, ddof=1) * (1 + 1 / site_count)
        norms = ControlNorms(
            coding=self._coding,
            covariate_means=self._means,
            coefficients=coefficients.T * is_estimable[:, None],
            pattern_indices=self._pattern_indices,
            inverse_gram_matrices=self._inverses,
            degrees_of_freedom=np.maximum(self._pattern_df, 1),
            sds=sds,
            knots=self._knots,
            log_offsets=self._log_offsets * is_estimable,
            residual_scale=residual_scale,
            between_site_variance=between_site_variance,
            skew=skew,
            support=self._support,
            square_correlation=estimate_square_correlation(np.where(is_fitted, scores, np.nan)),
        )
        return norms, _test_outliers(np.where(is_outlier, scores, deleted_scores), df - 1)


def fit_control_norms(values: np.ndarray, covariates: pd.DataFrame) -> tuple[ControlNorms, np.ndarray]:
    """Fit norms to the controls, leaving out their outlying values.

    The first fit leaves out whatever is far from a robust regression, so that outliers cannot mask each other. Values
    that the fitted skew and spread explain are then restored.

    Parameters
    ----------
    values : ndarray of shape (control_count, feature_count)
        NaN is missing.
    covariates : DataFrame
        A row for each control.

    Returns
    -------
    norms : ControlNorms
    outlier_z_scores : ndarray of shape (control_count, feature_count)
        The z-score of each outlier, and 0 for any other value.
    """
    regression = _ControlRegression(values, covariates)
    is_outlier = regression.is_suspect & (regression.is_suspect.sum(0) <= regression.max_outlier_counts)
    for _ in range(_COUNT_EM_ITERATIONS if regression.has_counts else 0):
        regression.fit(is_outlier)
    for _ in range(_MAX_FIT_COUNT):
        norms, z_scores = regression.fit(is_outlier)
        z_scores *= np.count_nonzero(z_scores, axis=0) <= regression.max_outlier_counts
        if np.array_equal(z_scores != 0, is_outlier):
            break
        is_outlier = z_scores != 0
    return norms, z_scores
