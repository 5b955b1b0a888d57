"""The analyses of regional measures give the pinned tables. `record_pins` records an intended change."""

import pandas as pd
import pytest

from tests.compatibility.pins import EXPECTED_DIRECTORY, TABLE_RUNS, compute_actual_tables, read_expected_tables
from tests.compatibility.tables import assert_tables_match


@pytest.mark.parametrize("run_name", TABLE_RUNS)
def test_group_level_gives_pinned_tables(run_name, tmp_path):
    assert_tables_match(compute_actual_tables(run_name, tmp_path), read_expected_tables(EXPECTED_DIRECTORY / run_name))


@pytest.mark.parametrize(
    ("actual", "expected"), [("0.00070002", "0.0007"), ("n/a", "0"), ("nan", "n/a"), ("pons", "Pons")]
)
def test_comparison_rejects_one_different_cell(actual, expected):
    actual_table = pd.DataFrame({"value": ["1"] * 999 + [actual]})
    expected_table = pd.DataFrame({"value": ["1.000001"] * 999 + [expected]})
    with pytest.raises(AssertionError, match="1 of 1000 cells"):
        assert_tables_match({"table.tsv": actual_table}, {"table.tsv": expected_table})
