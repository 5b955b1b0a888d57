import numpy as np
import pandas as pd
import pytest

from bids_app.group.study.validation.duplicates import find_duplicate_participants
from bids_app.group.study.validation.feature_columns import validate_feature_values
from bids_app.group.study.validation.leaks import find_covariate_duplicates, find_index_columns, find_label_leak_columns
from bids_app.group.study.validation.plausibility import PlausibleRange, find_implausible_values
from simulators.skewed_study import simulate_skewed_study
from tests.support.input_tables import build_sessionless_index


@pytest.mark.parametrize("seed", range(30))
def test_skewed_features_and_extreme_patients_give_no_false_positive(seed):
    participants, values = simulate_skewed_study(np.random.default_rng(seed))
    participants.index = build_sessionless_index(participants.index)
    table = pd.DataFrame(values, participants.index).add_prefix("f")
    assert not list(find_implausible_values(table, "", PlausibleRange.from_values(values), participants["group"]))
    assert not list(find_label_leak_columns(table, participants["group"]))
    assert not find_duplicate_participants(table)
    assert not find_index_columns(table)
    assert not find_covariate_duplicates(table, participants[["age", "sex"]])


@pytest.fixture
def table_with_two_errors(rng):
    """300 rows, of which sub-009 is a rounded copy of sub-004, and sub-020 has a failed measurement."""
    table = pd.DataFrame(rng.normal(3000, 300, (300, 10)), build_sessionless_index(range(300)))
    table.iloc[9] = table.iloc[4].round()
    table.iloc[20, 3] = 0
    return table


def validate_first_rows(table, row_count):
    plausible_range = PlausibleRange.from_values(table.to_numpy())
    groups = pd.Series("control", table.index)
    return validate_feature_values(table[:row_count], "features.tsv", plausible_range, groups[:row_count])


def test_rare_errors_in_large_table_are_corrected(table_with_two_errors):
    actual, notes, issues = validate_first_rows(table_with_two_errors, 300)
    assert len(actual) == 298
    assert actual.isna().sum(axis=None) == 1
    assert not issues
    assert [note.code for note in notes] == ["failed_measurements_masked", "duplicate_participants_excluded"]
    assert notes[1].parameters["note"].parameters["duplicates"] == ["sub-009 (as sub-004)"]


def test_same_errors_in_small_table_are_issues(table_with_two_errors):
    _, _, issues = validate_first_rows(table_with_two_errors, 40)
    assert [issue.message.code for issue in issues] == ["missing_value_code", "duplicate_feature_rows"]
