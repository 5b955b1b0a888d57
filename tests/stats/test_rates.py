from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from statsmodels.regression.mixed_linear_model import MixedLM

from bids_app.stats.rates import compute_t_test, estimate_group_rates
from bids_app.stats.subject_regressions import SubjectRegressions
from simulators.follow_up import FollowUpSimulator
from tests.support.designs import fit_follow_up_studies


def test_rate_and_standard_error_match_statsmodels(rng):
    data = FollowUpSimulator(participant_count=40, intercept_sd=0.02).draw_dataset(rng)
    terms = np.column_stack([np.ones(len(data.years)), data.years])
    expected = MixedLM(100 * data.values[:, 0], terms, data.participant_indices, terms).fit()
    actual = 100 * estimate_group_rates(data.regressions).iloc[0]
    assert actual["rate"] == pytest.approx(expected.fe_params[1], rel=1e-3)
    assert actual["se"] == pytest.approx(expected.bse_fe[1], rel=1e-3)


@pytest.mark.parametrize("participant_count", [6, 40])
def test_two_annual_visits_match_paired_t_test(rng, participant_count):
    data = FollowUpSimulator(
        participant_count=participant_count, visit_count=2, interval_range_years=(1, 1), dropout_probability=0
    ).draw_dataset(rng)
    changes = np.diff(data.values.reshape(participant_count, 2))
    fit = estimate_group_rates(data.regressions)
    assert fit.loc[0, ["rate", "se"]].tolist() == pytest.approx([changes.mean(), stats.sem(changes)[0]], rel=1e-3)


@given(st.integers(0, 99), st.sampled_from([1e-4, 1, 1e5]))
def test_rate_scales_with_unit_and_ignores_scanner_offset(seed, unit):
    rng = np.random.default_rng(seed)
    data = FollowUpSimulator(participant_count=12, dropout_probability=0).draw_dataset(rng)
    data = replace(data, scanner_segments=(data.years > 1.5).astype(int))
    transformed = replace(data, values=unit * (data.values + rng.normal() * data.scanner_segments[:, None]))
    regressions = SubjectRegressions.concatenate([data.regressions, transformed.regressions], axis=1)
    fit = estimate_group_rates(regressions)[["rate", "se"]]
    np.testing.assert_allclose(fit.loc[1], unit * fit.loc[0], rtol=1e-3)


@pytest.mark.parametrize(
    "simulator",
    [
        FollowUpSimulator(participant_count=12),
        FollowUpSimulator(participant_count=60, dropout_probability=0.3, dropout_log_odds_per_sd=1.5),
    ],
)
def test_interval_covers_true_rate_with_irregular_visits_and_dropout(rng, simulator):
    _, fit = fit_follow_up_studies(simulator, 400, rng)
    errors = compute_t_test(fit["rate"] - simulator.rates[0], fit["se"], fit["n"] - 1)
    assert 0.9 <= ((errors["ci_low"] < 0) & (errors["ci_high"] > 0)).mean() <= 0.98
