import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from bids_app.stats.norms.counts import compute_max_healthy_count
from bids_app.stats.norms.design import to_participant_variables
from bids_app.stats.norms.fitting import fit_control_norms
from bids_app.stats.norms.local import SiteCalibration, compute_control_residuals
from simulators.measure_kinds import MEASURE_KINDS, simulate_measures
from tests.support.designs import SEEDS, simulate_controls, simulate_degenerate_measures


def fit_norms(values, covariates):
    return fit_control_norms(values, covariates)[0]


def compute_z_scores(norms, values, covariates):
    return norms.predict_distribution(to_participant_variables(covariates)).compute_z_scores(values)


def test_new_controls_have_nominal_outlier_rate_at_every_age_and_site(rng):
    norms = fit_norms(*simulate_controls(rng, 400))
    values, covariates = simulate_controls(rng, 3000)
    z_scores = compute_z_scores(norms, values, covariates)
    outlier_fractions = pd.Series((np.abs(z_scores) > 2).mean(1))
    for strata in (covariates["site"], covariates["age"] // 20):
        assert outlier_fractions.groupby(strata).mean().between(0.03, 0.07).all()


def test_skewed_feature_is_log_transformed(rng):
    assert fit_norms(*simulate_controls(rng, 400)).log_offsets[-1] > 0


def test_site_without_controls_has_wider_reference_range(rng):
    norms = fit_norms(*simulate_controls(rng, 200))
    limits = norms.predict_distribution(
        [{"age": 50.0, "site": site} for site in ("A", "new")]
    ).compute_reference_range()
    training_site_width, new_site_width = np.diff(limits, axis=0)[0, :, -2]
    assert new_site_width > 1.5 * training_site_width


def test_age_is_out_of_range_only_if_observed_and_outside_controls(rng):
    norms = fit_norms(*simulate_controls(rng, 200))
    assert [norms.is_age_out_of_range(age) for age in (15.0, 50.0, np.nan)] == [True, False, False]


@pytest.fixture(scope="module")
def four_feature_norms():
    return fit_norms(*simulate_controls(np.random.default_rng(0), 120, 4))


@given(z=st.floats(-5, 5), age=st.floats(1, 110), site=st.sampled_from(["A", "c", None]))
def test_invert_normal_scores_is_inverse_of_compute_z_scores(four_feature_norms, z, age, site):
    distribution = four_feature_norms.predict_distribution([{"age": age, "site": site}])
    values = distribution.invert_normal_scores(np.array(z))
    is_within_bounds = (values != four_feature_norms.support.bounds).all(0, keepdims=True)
    np.testing.assert_allclose(distribution.compute_z_scores(values)[is_within_bounds], z, atol=1e-6)


@given(z=st.floats(-5, 5), age=st.floats(1, 110), site=st.sampled_from(["A", "c", None]))
def test_select_feature_preserves_centiles(four_feature_norms, z, age, site):
    participants = [{"age": age, "site": site}]
    expected = four_feature_norms.predict_distribution(participants).invert_normal_scores(np.array(z))[:, 3:]
    actual = four_feature_norms.select_feature(3).predict_distribution(participants).invert_normal_scores(np.array(z))
    np.testing.assert_allclose(actual, expected)


def test_z_scores_match_tail_area_of_statsmodels_prediction_interval(rng):
    ages = rng.normal(60, 5, 12)
    values = rng.standard_normal((12, 2))
    values[:3, 1] = np.nan
    new_values = np.array([3.0, -2.0])
    actual = compute_z_scores(
        fit_norms(values, pd.DataFrame({"age": ages})), new_values, pd.DataFrame({"age": [72.0]})
    )[0]
    for column, new_value in enumerate(new_values):
        regression = sm.OLS(values[:, column], sm.add_constant(ages), missing="drop").fit()
        prediction = regression.get_prediction([1, 72])
        t_statistic = (new_value - prediction.predicted_mean) / prediction.se_obs
        assert stats.norm.cdf(actual[column]) == pytest.approx(stats.t.cdf(t_statistic, regression.df_resid).item())


KINDS = list(MEASURE_KINDS)
UNBOUNDED_KINDS = [kind for kind in KINDS if kind != "fraction"]


@pytest.fixture(scope="module")
def mixed_fit():
    """The norms and outliers of 1,500 controls with four features of each of `KINDS`."""
    return fit_control_norms(*simulate_measures(np.random.default_rng(0), 1500, KINDS * 4))


@pytest.mark.parametrize("kind", UNBOUNDED_KINDS)
def test_each_kind_of_measure_has_nominal_outlier_rate_in_each_third_of_ages(mixed_fit, kind):
    values, covariates = simulate_measures(np.random.default_rng(1), 6000, KINDS * 4)
    index = KINDS.index(kind)
    distributions = (
        mixed_fit[0].select_feature(column).predict_distribution(to_participant_variables(covariates))
        for column in range(index, values.shape[1], len(KINDS))
    )
    z_scores = np.hstack(
        [
            distribution.compute_z_scores(column[:, None])
            for distribution, column in zip(distributions, values.T[index :: len(KINDS)], strict=True)
        ]
    )
    fractions = pd.Series((np.abs(z_scores) > 2).mean(1)).groupby(pd.qcut(covariates["age"], 3)).mean()
    assert fractions.between(0.035, 0.06).all()


def test_long_tails_are_not_outliers(mixed_fit):
    assert np.count_nonzero(mixed_fit[1]) <= 5


@pytest.mark.parametrize("age", [45.0, 80.0])
def test_centiles_match_those_of_simulated_distributions(mixed_fit, age):
    rng = np.random.default_rng(1)
    scores = stats.norm.ppf([0.025, 0.25, 0.5, 0.75, 0.975])
    tolerance = 0.3  # four standard errors of a fitted quantile near either end of the ages
    centiles = mixed_fit[0].predict_distribution([{"age": age}]).invert_normal_scores(scores[:, None])
    for kind in UNBOUNDED_KINDS:
        kind_centiles = centiles[:, KINDS.index(kind)]
        sample = MEASURE_KINDS[kind](rng, np.full((20_000, 1), (age - 62.5) / 22.5))
        assert ((sample < kind_centiles).mean(0) < stats.norm.cdf(scores + tolerance)).all()
        assert ((sample <= kind_centiles).mean(0) > stats.norm.cdf(scores - tolerance)).all()


@given(z=st.floats(-6, 6), age=st.floats(1, 110))
def test_every_centile_can_occur(mixed_fit, z, age):
    centiles = mixed_fit[0].predict_distribution([{"age": age}]).invert_normal_scores(np.array(z))
    by_kind = dict(zip(KINDS, centiles.reshape(-1, len(KINDS)).T, strict=True))
    assert (centiles >= 0).all()
    assert (by_kind["fraction"] <= 1).all()
    assert not (np.array([by_kind["Poisson"], by_kind["negative binomial"]]) % 1).any()


def test_value_is_outside_reference_range_exactly_if_z_score_exceeds_limit(mixed_fit, rng):
    values, covariates = simulate_measures(rng, 500, KINDS * 4)
    distribution = mixed_fit[0].predict_distribution(to_participant_variables(covariates))
    low, high = distribution.compute_reference_range()
    np.testing.assert_array_equal((values < low) | (values > high), np.abs(distribution.compute_z_scores(values)) > 2)


@pytest.mark.parametrize("factor", [0, 0.3, 0.5, 2])
def test_corrupted_controls_are_detected_and_leave_z_scores_intact(rng, factor):
    values, covariates = simulate_measures(rng, 100, ["normal"] * 6)
    patient_values, patient_covariates = simulate_measures(rng, 20, ["normal"] * 6)
    expected = compute_z_scores(fit_norms(values, covariates), 0.8 * patient_values, patient_covariates)
    values[:4] *= factor
    norms, outlier_z_scores = fit_control_norms(values, covariates)
    assert outlier_z_scores[:4].all()
    actual = compute_z_scores(norms, 0.8 * patient_values, patient_covariates)
    np.testing.assert_allclose(actual.mean(0), expected.mean(0), rtol=0.1)


def test_few_controls_have_no_outliers(rng):
    assert not fit_control_norms(*simulate_measures(rng, 9, ["normal"] * 500))[1].any()


def simulate_correlated_values(rng, participant_count, feature_count=40):
    return 0.6 * rng.standard_normal((participant_count, 1)) + 0.8 * rng.standard_normal(
        (participant_count, feature_count)
    )


def test_healthy_range_of_abnormal_count_allows_for_correlation(rng):
    covariates = pd.DataFrame({"age": rng.uniform(40, 80, 2000)})
    norms = fit_norms(simulate_correlated_values(rng, 500, 150), covariates[:500])
    counts = (np.abs(compute_z_scores(norms, simulate_correlated_values(rng, 2000, 150), covariates)) > 2).sum(1)
    assert 0.025 < np.mean(counts > compute_max_healthy_count(150, 0.0455, norms.square_correlation)) < 0.075
    assert np.mean(counts > compute_max_healthy_count(150, 0.0455, 0)) > 0.12


@pytest.mark.parametrize("control_count", [5, 10, 25])
def test_local_controls_give_nominal_outlier_rate(rng, control_count):
    norms = fit_norms(simulate_correlated_values(rng, 200), pd.DataFrame(index=range(200)))
    fractions = []
    for _ in range(150):
        values = rng.standard_normal(40) + rng.uniform(0.8, 1.4) * simulate_correlated_values(rng, control_count + 20)
        residuals = compute_control_residuals(norms, values[:control_count], [{}] * control_count)
        calibration = SiteCalibration.fit(norms, residuals)
        distribution = calibration.norms.predict_distribution([{}])
        fractions.append(
            np.abs(distribution.compute_z_scores(calibration.subtract_offsets(values[control_count:]))) > 2
        )
    assert 0.035 < np.mean(fractions) < 0.06


def test_failed_local_control_does_not_move_offsets(rng):
    norms = fit_norms(rng.standard_normal((200, 8)), pd.DataFrame(index=range(200)))
    values = rng.standard_normal((6, 8))
    expected = SiteCalibration.fit(norms, compute_control_residuals(norms, values[1:], [{}] * 5))
    values[0] -= 12
    actual = SiteCalibration.fit(norms, compute_control_residuals(norms, values, [{}] * 6))
    np.testing.assert_allclose(actual.offsets, expected.offsets)


@given(seed=SEEDS, control_count=st.integers(2, 40))
def test_degenerate_measures_give_ordered_finite_scores_or_none(seed, control_count):
    rng = np.random.default_rng(seed)
    values, covariates = simulate_degenerate_measures(rng, control_count)
    norms = fit_norms(values, covariates)
    distribution = norms.predict_distribution(to_participant_variables(covariates[:1]))
    new_values = np.array([-5, 0, 0.5, 1, 2, 7, 1e3, 1e9])[:, None]
    z_scores = distribution.compute_z_scores(new_values)[:, np.isfinite(norms.sds)]
    assert np.isfinite(z_scores).all()
    assert (np.diff(z_scores, axis=0) > -1e-9).all()
    low, high = distribution.compute_reference_range()
    assert not (low > high).any()
