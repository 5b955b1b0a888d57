import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from bids_app.staging import longitudinal


@pytest.fixture
def visits():
    """Participant `a` is listed in reverse chronological order, and participant `c` has no follow-up."""
    index = pd.MultiIndex.from_tuples([("a", "m12"), ("a", "m6"), ("a", "bl"), ("b", "bl"), ("b", "m6"), ("c", "bl")])
    columns = {
        "stage": [5, 4, 3, 7, 6, 1],
        "order": [2, 1, 0, 0, 1, 0],
        "years": [1, 0.5, 0, 0, 0.5, np.nan],
        "site": list("yxxxxx"),
        "scanner_segment": 0,
    }
    return pd.DataFrame(columns, index)


def test_follow_up_table_compares_visits_with_baseline(visits):
    actual = longitudinal.build_follow_up_table(visits).to_numpy().tolist()
    assert actual == [[3, 5, 1, True], [3, 4, 0.5, False], [7, 6, 0.5, False]]


def test_annual_change_averages_participant_slopes(visits):
    assert longitudinal.estimate_annual_change(visits[["stage"]], visits["years"]).loc["stage"].tolist() == [0, 2, 2]


@given(st.lists(st.integers(-3, 3), max_size=20))
def test_sign_test_counts_each_participant_once_and_excludes_ties(changes):
    rows = [
        (participant, visit, visit, stage)
        for participant, change in enumerate(changes)
        for visit, stage in enumerate([5, 9, 5 + change])
    ]
    visits = pd.DataFrame([*rows, (99, 0, 0, 1)], columns=["participant", "session", "order", "stage"])
    actual = longitudinal.run_sign_test(visits.set_index(["participant", "session"]))
    increase_count = sum(change > 0 for change in changes)
    decrease_count = sum(change < 0 for change in changes)
    assert (actual.advanced, actual.retreated, actual.stayed) == (increase_count, decrease_count, changes.count(0))
    trial_count = increase_count + decrease_count
    expected = stats.binomtest(increase_count, trial_count, alternative="greater").pvalue if trial_count else 1
    assert actual.p_value == pytest.approx(expected)
