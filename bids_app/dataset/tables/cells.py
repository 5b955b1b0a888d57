"""Parsing of numbers and dates in any locale's format. An ambiguous cell is reported, and never guessed."""

import re
import unicodedata
import warnings
from collections.abc import Iterable

import numpy as np
import pandas as pd

from bids_app.core.messages import Message
from bids_app.dataset.tables.issues import LOCATIONS, ValidationIssue

REPLACEMENT_CHARACTER = "\N{REPLACEMENT CHARACTER}"  # replaces the bytes of a file that could not be decoded
DAYS_PER_YEAR = 365.25
_SECONDS_PER_DAY = 86_400

_MISSING_NUMBER_MARKERS = ["-", "--", "–", "—", "?"]  # not for categorical columns, where a dash may mean "negative"
_UNGROUPED_NUMBER = re.compile(r"[+-]?(?:\d+(?P<decimal>[.,])?\d*|(?P<leading_decimal>[.,])\d+)(?:[eE][+-]?\d+)?")
_GROUPED_NUMBER = re.compile(
    r"[+-]?[1-9]\d{0,2}(?P<thousands>[., '])\d{3}(?:(?P=thousands)\d{3})*(?:(?!(?P=thousands))(?P<decimal>[.,])\d*)?"
)
_AMBIGUOUS_NUMBER = re.compile(r"[+-]?[1-9]\d{0,2}(?P<separator>[.,])\d{3}")  # such as 1,307
_OPPOSITE_SEPARATORS = {".": ",", ",": "."}

_YEAR_LAST_DATE = r"^(\d{1,2})[./-] ?(\d{1,2})[./-] ?\d{2}"
_COMPLETE_DATE = r"\d{8}|\w+[ ./,-]+\w+[ ./,-]+\w+|\d+[a-zA-Z]{3}\d+"
_SPREADSHEET_SERIAL_DATE = r"[1-6]\d{4}(?:\.\d+)?"
_SPREADSHEET_EPOCH = "1899-12-30"


def _normalise_characters(cell: str) -> str:
    return unicodedata.normalize("NFKC", cell).replace("−", "-").replace("\N{RIGHT SINGLE QUOTATION MARK}", "'").strip()


def is_numeric_text(cell: str) -> bool:
    text = _normalise_characters(cell)
    return bool(_UNGROUPED_NUMBER.fullmatch(text) or _GROUPED_NUMBER.fullmatch(text))


def _find_implied_decimal_separator(text: str) -> str | None:
    """Return the decimal separator that the number `text` implies, if any. Both 0,5 and 1.234.567 imply a comma."""
    if _AMBIGUOUS_NUMBER.fullmatch(text):
        return None
    if match := _GROUPED_NUMBER.fullmatch(text):
        return match["decimal"] or _OPPOSITE_SEPARATORS.get(match["thousands"])
    match = _UNGROUPED_NUMBER.fullmatch(text)
    return (match["decimal"] or match["leading_decimal"]) if match else None


def detect_decimal_separator(cells: Iterable[str], default_separator: str) -> str:
    """Return the decimal separator that the majority of `cells` imply, or `default_separator` in a tie."""
    separators = [_find_implied_decimal_separator(_normalise_characters(cell)) for cell in cells]
    return max(default_separator, _OPPOSITE_SEPARATORS[default_separator], key=separators.count)


def _to_float_literal(text: str, implied_separators: set[str], default_separator: str) -> str | None:
    """Return `text` with a decimal point and no thousands separator, or None if it is ambiguous or not a number.

    `implied_separators` are the decimal separators that the other cells of its column imply.
    """
    if match := _AMBIGUOUS_NUMBER.fullmatch(text):
        separator = match["separator"]
        if len(implied_separators) > 1 or (not implied_separators and separator != default_separator):
            return None
        is_decimal_separator = separator in (implied_separators or {default_separator})
        return text.replace(separator, "." if is_decimal_separator else "")
    if match := _GROUPED_NUMBER.fullmatch(text):
        return text.replace(match["thousands"], "").replace(",", ".")
    return text.replace(",", ".") if _UNGROUPED_NUMBER.fullmatch(text) else None


def parse_numbers(
    cells: pd.Series, source_prefix: str = "", default_separator: str = "."
) -> tuple[pd.Series, list[ValidationIssue]]:
    """Parse a text column as numbers.

    Parameters
    ----------
    cells : Series
        Text, indexed by visit. In the column `age`, a capped value such as ``89+`` is parsed as 89.
    source_prefix : str
        The start of each message, such as ``"features.tsv: "``.
    default_separator : str
        The decimal separator of the rest of the table.

    Returns
    -------
    numbers : Series
        Finite floats, with NaN for missing and invalid cells.
    issues : list of ValidationIssue
        One for each invalid cell.
    """
    column_name = str(cells.name)
    texts = {
        cell: _normalise_characters(cell) for cell in cells.dropna().unique() if cell not in _MISSING_NUMBER_MARKERS
    }
    if column_name == "age":
        texts = {cell: text.removesuffix("+") for cell, text in texts.items()}
    implied_separators = {separator for text in texts.values() if (separator := _find_implied_decimal_separator(text))}
    literals = {cell: _to_float_literal(text, implied_separators, default_separator) for cell, text in texts.items()}
    numbers = pd.to_numeric(cells.map(literals)).astype(float)

    issues = []
    for visit, cell in cells[cells.isin(texts.keys()) & ~np.isfinite(numbers)].items():
        if _AMBIGUOUS_NUMBER.fullmatch(texts[cell]):
            message = Message(
                "ambiguous_decimal_separator",
                t"{source_prefix}column {column_name} has a separator that could be for decimals or thousands, for "
                t"{LOCATIONS}; write numbers without thousands separators, such as 1307.5",
            )
        else:
            message = Message(
                "cell_not_numeric",
                t"{source_prefix}column {column_name} is not a number for {LOCATIONS}; write n/a where a value is "
                t"unknown",
            )
        issues.append(ValidationIssue(message, visit, column_name, repr(cell)))
    return numbers.where(np.isfinite(numbers)), issues


def _to_epoch_days(timestamps: pd.Series) -> pd.Series:
    return (timestamps.dt.as_unit("s") - pd.Timestamp(0, tz="UTC")).dt.total_seconds() / _SECONDS_PER_DAY


def parse_dates(cells: pd.Series) -> tuple[pd.Series, list[ValidationIssue]]:
    """Parse the non-missing `cells`, which are indexed by visit, as days since 1970-01-01.

    The order of day and month is inferred from the whole column. An invalid or ambiguous date gives NaN and an issue.
    """
    column_name = str(cells.name)
    cells = cells.dropna()
    fields = cells.str.extract(_YEAR_LAST_DATE).astype(float)
    is_year_last = fields[0].notna()
    is_day_first = bool((fields[0] > 12).any())
    is_month_first = bool((fields[1] > 12).any())
    is_ambiguous = is_year_last & (fields[0] != fields[1]) & (is_day_first == is_month_first)
    is_serial = cells.str.fullmatch(_SPREADSHEET_SERIAL_DATE)
    is_text_date = cells.str.contains(_COMPLETE_DATE) & ~is_serial & ~is_ambiguous

    with warnings.catch_warnings(action="ignore"):  # about time zone names, which shift a visit by hours at most
        timestamps = [
            pd.to_datetime(cells[is_text_date & row_mask], errors="coerce", format="mixed", dayfirst=dayfirst, utc=True)
            for row_mask, dayfirst in ((is_year_last, is_day_first), (~is_year_last, False))
        ]
    timestamps.append(pd.to_datetime(cells[is_serial].astype(float), unit="D", origin=_SPREADSHEET_EPOCH, utc=True))
    days = pd.concat(map(_to_epoch_days, timestamps)).reindex(cells.index)

    ambiguous_message = Message(
        "ambiguous_date",
        t"column {column_name} does not show which is the day and which the month, for {LOCATIONS}; write dates as "
        t"2020-03-14",
    )
    invalid_message = Message(
        "cell_not_date", t"column {column_name} is not a date for {LOCATIONS}; write dates as 2020-03-14"
    )
    return days, [
        ValidationIssue(ambiguous_message if is_ambiguous[visit] else invalid_message, visit, value=repr(cell))
        for visit, cell in cells[days.isna()].items()
    ]
