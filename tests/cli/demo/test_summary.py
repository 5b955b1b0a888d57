"""The remarks in a demo's table of simulated and estimated effects."""

import pandas as pd
import pytest

from bids_app.cli.demo.summary import format_rate_recovery

RATES = pd.DataFrame(
    [("PSP", "a", -0.02, -0.03, -0.01), ("PSP", "b", -0.01, -0.03, 0.01)],
    columns=["group", "feature", "rate", "ci_low", "ci_high"],
)


@pytest.mark.parametrize(
    ("feature", "true_rate", "expected_suffix"),
    [
        ("a", -0.02, "-3.00% to -1.00%"),
        ("a", -0.04, "(misses what was planted)"),
        ("b", -0.02, "(includes zero)"),
        ("absent", 0, "was not measured"),
    ],
)
def test_format_rate_recovery_annotates_interval(feature, true_rate, expected_suffix):
    _, line = format_rate_recovery({("PSP", feature): true_rate}, {"change/rates": RATES})
    assert line.endswith(expected_suffix)
