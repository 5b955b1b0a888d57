"""Formatting of lists, index labels and p-values for messages and reports."""

import math
from collections.abc import Iterable

MAX_LISTED_PARTICIPANTS = 100  # in a note
# A p-value outside this range is displayed as an inequality.
_MIN_DISPLAYED_P = 0.001
_MAX_DISPLAYED_P = 0.99


def format_index_label(label: object) -> str:
    """Format a pandas index label as in `sub-01 ses-2`, omitting the empty parts of a tuple."""
    return " ".join(filter(None, label)) if isinstance(label, tuple) else str(label)


def format_truncated_list(names: Iterable, max_count: int = 6) -> str:
    """Join the first `max_count` of `names` with commas, and count the rest, as in `a, b and 3 more`."""
    labels = [format_index_label(name) for name in names]
    return ", ".join(labels[:max_count]) + (f" and {len(labels) - max_count} more" if len(labels) > max_count else "")


def join_with_and(names: Iterable[str], conjunction: str = "and") -> str:
    """Join the distinct `names` as in `age, sex and site`. There must be at least one."""
    *leading, last = dict.fromkeys(names)
    return f"{', '.join(leading)} {conjunction} {last}" if leading else last


def format_p_value(p_value: float, *, is_bound: bool = False) -> str:
    """Format `p_value` in journal style. Findings and tables both use this function, so that they agree.

    `is_bound` marks a p-value at the floor of its resampling test. It is an upper bound, and is rounded up.

    Examples
    --------
    >>> format_p_value(1 / 30), format_p_value(1 / 30, is_bound=True)
    ('0.033', '≤0.034')
    """
    if p_value < _MIN_DISPLAYED_P:
        return f"<{_MIN_DISPLAYED_P}"
    if p_value > _MAX_DISPLAYED_P and not is_bound:
        return f">{_MAX_DISPLAYED_P}"

    def format_decimals(decimal_count: int) -> str:
        scale = 10**decimal_count
        value = math.ceil(round(p_value * scale, 6)) / scale if is_bound else p_value
        return f"{value:.{decimal_count}f}"

    text = format_decimals(3 if p_value < 0.1 else 2)
    if text == "0.050" and not math.isclose(p_value, 0.05):
        text = format_decimals(4)  # the extra digit shows on which side of 0.05 the value lies
    return f"≤{text}" if is_bound else text


def format_p_expression(p_value: float, symbol: str = "p", *, is_bound: bool = False) -> str:
    """Format `p_value` for use in a sentence, as in `p = 0.003`, `p < 0.001` or, if `is_bound`, `p ≤ 0.005`."""
    text = format_p_value(p_value, is_bound=is_bound)
    return f"{symbol} {text[0]} {text[1:]}" if text[0] in "<>≤" else f"{symbol} = {text}"
