from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from bids_app.stats.rates import estimate_group_rates
from bids_app.stats.trials import bootstrap_rates, compute_sample_size_per_arm
from simulators.follow_up import FollowUpSimulator
from tests.support.designs import fit_follow_up_studies


@pytest.mark.parametrize("participant_count", [6, 40])
def test_change_sd_is_worst_case_for_two_annual_visits(rng, participant_count):
    data = FollowUpSimulator(
        participant_count=participant_count, visit_count=2, interval_range_years=(1, 1), dropout_probability=0
    ).draw_dataset(rng)
    changes = np.diff(data.values.reshape(participant_count, 2))
    fit = estimate_group_rates(data.regressions)
    _, components = bootstrap_rates(data.regressions, fit, np.ones((1, participant_count)))
    # The components are not identifiable: a shorter trial assumes only noise, and a longer one only rate variance.
    actual = [components.compute_change_sd(years).item() for years in (0.5, 1, 2)]
    assert actual == pytest.approx(changes.std(ddof=1) * np.r_[1, 1, 2])


@pytest.mark.parametrize(("years", "slowing"), [(0.5, 0.5), (2, 0.75)])
def test_sample_size_gives_nominal_power(rng, years, slowing):
    placebo = FollowUpSimulator(participant_count=3000)
    treated = replace(placebo, rates=(placebo.rates[0] * (1 - slowing),))
    regressions, fit = fit_follow_up_studies(placebo, 1, rng)
    rates, components = bootstrap_rates(regressions, fit, np.ones((1, placebo.participant_count)))
    arm_size = int(compute_sample_size_per_arm(components.compute_effect_size(years, -rates), slowing, 0.8).item())
    visit_times = np.tile([0, years], (3000 * arm_size, 1))
    changes = [np.diff(arm.draw_values(visit_times, rng)[:, :, 0]).reshape(-1, arm_size) for arm in (placebo, treated)]
    assert 0.76 <= (stats.ttest_ind(*changes, axis=1).pvalue < 0.05).mean() <= 0.84
