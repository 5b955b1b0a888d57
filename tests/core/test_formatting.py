"""Formatting of p-values."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bids_app.core.formatting import format_p_expression, format_p_value

P_VALUES = st.floats(0, 1) | st.floats(0.0495, 0.0505)


@given(P_VALUES)
def test_format_p_value_approximates_value(p_value):
    actual = format_p_value(p_value)
    is_valid_bound = {"<": p_value < 0.001, ">": p_value > 0.99}.get(actual[0])
    assert is_valid_bound or float(actual) == pytest.approx(p_value, rel=0.5)


@given(P_VALUES)
def test_format_p_value_does_not_round_to_significance_level(p_value):
    assert format_p_value(p_value) != "0.050" or p_value == pytest.approx(0.05)


@given(P_VALUES)
def test_displayed_bound_is_never_below_p_value(p_value):
    actual = format_p_value(p_value, is_bound=True)
    assert actual[0] in "<≤"
    assert p_value - 1e-9 <= float(actual[1:]) <= p_value + 0.01


@pytest.mark.parametrize(
    ("p_value", "expected"),
    [
        (1 / 10_001, "p < 0.001"),
        (1 / 1000, "p ≤ 0.001"),
        (1 / 80, "p ≤ 0.013"),
        (3 / 200, "p ≤ 0.015"),
        (3 / 61, "p ≤ 0.0492"),
        (1 / 20, "p ≤ 0.050"),
    ],
)
def test_format_p_expression_displays_bound(p_value, expected):
    assert format_p_expression(p_value, is_bound=True) == expected
