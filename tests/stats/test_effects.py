import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from hypothesis import assume, given
from scipy import stats
from sklearn.metrics import roc_auc_score

from bids_app.stats.contrast import GroupContrasts
from bids_app.stats.effects import (
    compute_partial_correlations,
    compute_q_values,
    estimate_group_effects,
    impute_group_means,
)
from simulators.confounded_cohort import (
    NOISE_KINDS,
    POSITIVE_KINDS,
    has_finding,
    simulate_confounded_cohort,
    simulate_positive_cohort,
)
from tests.support.designs import (
    SEEDS,
    simulate_degenerate_measures,
)


@given(SEEDS)
def test_group_effect_matches_ols_with_hc3_error(seed):
    values, is_patient, covariates = simulate_confounded_cohort(np.random.default_rng(seed), (25, 18), feature_count=2)
    values[::7, 1] = np.nan
    effects, _ = estimate_group_effects(values, is_patient, covariates)
    # A few normal samples look skewed.
    adjusted_errors, _ = GroupContrasts.fit(values, is_patient, covariates).compute_skew_adjusted_errors()
    assume(np.array_equal(adjusted_errors, effects["se"]) and (effects["transform"] == "none").all())
    terms = sm.add_constant(np.column_stack([is_patient, covariates]))
    for row, column in zip(effects.itertuples(), values.T, strict=True):
        fit = sm.OLS(column, terms, missing="drop").fit(cov_type="HC3")
        assert (row.difference, row.se, row.n_a + row.n_b) == pytest.approx((fit.params[1], fit.bse[1], fit.nobs))
        assert row.d == pytest.approx(fit.params[1] / np.sqrt(fit.mse_resid))
        assert row.p_value == pytest.approx(2 * stats.t.sf(abs(fit.tvalues[1]), row.df))
        adjusted = fit.model.endog - fit.model.exog[:, 2:] @ fit.params[2:]
        assert row.auc == pytest.approx(roc_auc_score(fit.model.exog[:, 1], adjusted))
        assert (row.ci_low * row.ci_high > 0) == (row.difference_ci_low * row.difference_ci_high > 0)


def test_group_effect_without_covariates_has_welch_df_and_raw_percent(rng):
    is_patient = np.repeat([False, True], 12)
    values = 10 + rng.standard_normal((24, 1)) * (1 + 3 * is_patient[:, None])
    (row,) = estimate_group_effects(values, is_patient, np.empty((24, 0)))[0].itertuples()
    assert row.df == pytest.approx(stats.ttest_ind(values[is_patient], values[~is_patient], equal_var=False).df.item())
    assert row.percent == pytest.approx(100 * (values[is_patient].mean() / values[~is_patient].mean() - 1))


@pytest.mark.parametrize("noise_kind", NOISE_KINDS)
def test_false_positive_rate_is_controlled_under_confounding(rng, noise_kind):
    findings = [has_finding(*simulate_confounded_cohort(rng, (60, 15), 30, noise_kind)) for _ in range(100)]
    assert np.mean(findings) <= 0.08


@pytest.mark.parametrize("kind", POSITIVE_KINDS)
def test_greater_spread_at_equal_means_is_not_a_finding(rng, kind):
    findings = [has_finding(*simulate_positive_cohort(rng, (60, 15), kind, feature_count=30)) for _ in range(100)]
    assert np.mean(findings) <= 0.08


@pytest.mark.parametrize("factor", [0.4, 2.5])
def test_log_normal_difference_is_detected_and_matches_ols_of_logarithm(rng, factor):
    values, is_patient, covariates = simulate_positive_cohort(rng, (60, 30), "log-normal", 1, feature_count=10)
    values[is_patient] *= factor
    effects, _ = estimate_group_effects(values, is_patient, covariates)
    terms = sm.add_constant(np.column_stack([is_patient, covariates]))
    fits = [sm.OLS(np.log(column), terms).fit() for column in values.T]
    np.testing.assert_allclose(effects["d"], [fit.params[1] / np.sqrt(fit.mse_resid) for fit in fits], rtol=0.1)
    np.testing.assert_allclose(effects["difference"], [sm.OLS(column, terms).fit().params[1] for column in values.T])
    assert (effects["p_value"] < 0.01).all()


def test_skewed_measures_do_not_correlate_with_independent_skewed_score(rng):
    tables = (
        compute_partial_correlations(rng.lognormal(size=(30, 30)), rng.lognormal(size=30), rng.normal(size=(30, 1)))
        for _ in range(100)
    )
    assert np.mean([(compute_q_values(table["p_value"].to_numpy()) < 0.05).any() for table in tables]) <= 0.08


def test_group_mean_imputation_leaves_no_residual_confounding(rng):
    is_patient = np.repeat([False, True], 400)
    age = rng.normal(60 + 10 * is_patient, 5)
    covariates = impute_group_means(pd.DataFrame({"age": np.where(rng.random(800) < 0.3, np.nan, age)}), is_patient)
    effects, _ = estimate_group_effects((age + rng.standard_normal(800))[:, None], is_patient, covariates)
    assert abs(effects["difference"][0]) < 1


def test_constant_collinear_and_sparse_features_are_not_tested(rng):
    values, is_patient, covariates = simulate_confounded_cohort(rng, (20, 20), feature_count=4)
    values[:, 0] = 7
    values[:, 1] = 3 * covariates[:, 0]
    values[23:, 2] = np.nan
    effects, _ = estimate_group_effects(values, is_patient, covariates)
    assert effects["p_value"].notna().tolist() == [False, False, False, True]


@given(SEEDS)
def test_partial_correlation_matches_ols_coefficient_test(seed):
    values, _, covariates = simulate_confounded_cohort(np.random.default_rng(seed), (20, 10), feature_count=2)
    values[0, 0] = values[1, 1] = np.nan
    (row,) = compute_partial_correlations(values[:, :1], values[:, 1], covariates).itertuples()
    assume(row.transform == "none")
    fit = sm.OLS(values[:, 0], sm.add_constant(np.column_stack([values[:, 1], covariates])), missing="drop").fit()
    assert (row.n, row.p_value) == pytest.approx((28, fit.pvalues[1]))
    assert row.r == pytest.approx(fit.tvalues[1] / np.sqrt(fit.tvalues[1] ** 2 + fit.df_resid))


@given(SEEDS)
def test_degenerate_measures_give_valid_p_values_or_none(seed):
    values, covariates = simulate_degenerate_measures(np.random.default_rng(seed), 24)
    ages = covariates[["age"]].to_numpy()
    effects, _ = estimate_group_effects(values, np.arange(24) < 9, ages)
    correlations = compute_partial_correlations(values, np.arange(24.0), ages)
    assert pd.concat([effects["p_value"], correlations["p_value"]]).dropna().between(0, 1).all()
    assert np.isfinite(effects.dropna(subset="p_value")[["d", "ci_low", "difference_ci_low", "auc"]]).all(axis=None)
