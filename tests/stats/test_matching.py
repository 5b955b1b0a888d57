import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bids_app.stats.matching import MatchingError, compute_standardised_differences, match_groups

TOLERANCE = 0.2


def simulate_confounds(rng, group_sizes, age_gap_sds):
    """Return age and sex, and the groups. Group a is younger by `age_gap_sds`, and has more women."""
    groups = pd.Series(np.repeat(list("abcd")[: len(group_sizes)], group_sizes))
    is_first_group = (groups == "a").to_numpy()
    sex = pd.Series(np.where(rng.random(len(groups)) < 0.4 + 0.2 * is_first_group, "F", "M"), dtype="str")
    return pd.DataFrame({"age": rng.normal(68 - 7 * age_gap_sds * is_first_group, 7), "sex": sex}), groups


@given(st.integers(0, 2**32 - 1), st.lists(st.integers(20, 60), min_size=2, max_size=4))
def test_match_groups_gives_equal_sizes_within_tolerance(seed, group_sizes):
    table, groups = simulate_confounds(np.random.default_rng(seed), group_sizes, age_gap_sds=1)
    matched_index = match_groups(table, groups, TOLERANCE, seed=0)
    assert groups[matched_index].value_counts().nunique() == 1
    assert compute_standardised_differences(table, groups, pd.Series(1.0, matched_index)).max() <= TOLERANCE + 1e-9


def test_match_groups_retains_smallest_group_if_groups_are_similar(rng):
    table, groups = simulate_confounds(rng, (60, 25), age_gap_sds=0)
    assert len(match_groups(table, groups, TOLERANCE, seed=0)) == 50


def test_match_groups_balances_score_that_only_patients_have(rng):
    table, groups = simulate_confounds(rng, (40, 40, 40), age_gap_sds=0)
    table["updrs"] = (rng.normal(25, 8, 120) + 8 * (groups == "c")).where(groups != "a")
    matched_index = match_groups(table, groups, TOLERANCE, seed=0, max_group_size=20)
    assert len(matched_index) == 60
    assert compute_standardised_differences(table, groups, pd.Series(1.0, matched_index))["updrs"] <= TOLERANCE
    assert compute_standardised_differences(table, groups)["updrs"] > TOLERANCE


def test_match_groups_names_variable_without_overlap(rng):
    table, groups = simulate_confounds(rng, (20, 20), age_gap_sds=9)
    with pytest.raises(MatchingError, match="differ most in age"):
        match_groups(table, groups, TOLERANCE, seed=0)
