import pytest

from bids_app.cli.configure import resolve_settings


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({}, "weights"),
        ({"match_tolerance": 0.1}, "matching"),
        ({"matched_per_group": 9}, "matching"),
        ({"protocol": "matched-svm"}, "matching"),
        ({"protocol": "matched-svm", "balance": "weights"}, "weights"),
    ],
)
def test_matching_option_implies_matching_unless_balance_is_given(flags, expected):
    assert resolve_settings({"bids_dir": "a", "output_dir": "b"} | flags).values["balance"] == expected
