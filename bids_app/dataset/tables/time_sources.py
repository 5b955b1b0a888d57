"""Parsing of the times of visits from the dataset's tables, scans.tsv, features tables and session labels."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import pandas as pd

from bids_app.core.messages import Message
from bids_app.dataset.tables.cells import DAYS_PER_YEAR, parse_dates, parse_numbers
from bids_app.dataset.tables.columns import mask_invalid_ages
from bids_app.dataset.tables.issues import LOCATIONS, ValidationIssue
from bids_app.dataset.tables.rows import VisitRows, build_visit_index, normalise_column_name
from bids_app.dataset.tables.timeline import (
    DAYS_FROM_BASELINE_COLUMN,
    LABEL_SOURCE,
    SCAN_TIME_COLUMN,
    SCAN_TIME_SOURCE,
    TIME_COLUMNS,
    TimeSource,
)

_MISSING_DAYS_CODES = (-99, -999, -9999, 9999)

_YEAR = r"(?P<year>(?:19|20|21)\d\d)"
_MONTH_NAME = r"(?P<month>jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_DAY = r"(?P<day>[0-3]?\d)"
# The fields of each spelling, and the date that `parse_dates` receives. A two-digit year could be a day.
_LABEL_DATE_FORMATS = [
    (re.compile(rf"(?<!\d){'[-_./ ]?'.join(fields)}(?:\d{{4}}|\d{{6}})?(?!\d)", re.IGNORECASE), template)
    for fields, template in (
        ((_YEAR, r"(?P<month>0[1-9]|1[0-2])", r"(?P<day>[0-3]\d)"), r"\g<year>-\g<month>-\g<day>"),
        ((r"(?P<first>[0-3]\d)", r"(?P<second>[0-3]\d)", _YEAR), r"\g<first>.\g<second>.\g<year>"),
        ((_DAY, _MONTH_NAME, _YEAR), r"\g<day> \g<month> \g<year>"),
        ((_YEAR, _MONTH_NAME, _DAY), r"\g<day> \g<month> \g<year>"),
        ((_MONTH_NAME, _DAY, _YEAR), r"\g<day> \g<month> \g<year>"),
    )
]


@dataclass(frozen=True, eq=False)
class ParsedTimes:
    """The times that one source gives."""

    source: TimeSource
    years: dict[str, dict[str, float]]  # by participant id and session id, from an origin that depends on `source`
    issues: list[ValidationIssue]  # of the cells that could not be parsed


def group_values_by_participant(column: pd.Series) -> dict[str, dict[str, float]]:
    """Return the non-missing values of `column` by participant id and session id, as a `defaultdict`."""
    values: dict[str, dict[str, float]] = defaultdict(dict)
    for (participant_id, session_id), value in column.dropna().items():
        values[participant_id][session_id] = value
    return values


def _parse_times(source: TimeSource, cells: pd.Series) -> ParsedTimes:
    """Parse `cells`, which are indexed by visit. Ages must be numbers in years already; other cells are text."""
    if source.is_age:
        return ParsedTimes(source, dict(group_values_by_participant(cells)), [])
    cells = cells.rename(str(source))
    if source.column_name == DAYS_FROM_BASELINE_COLUMN:
        days, parse_issues = parse_numbers(cells)
        message = Message(
            "invalid_visit_time",
            t"column {source} cannot be the time of a visit for {LOCATIONS}; write n/a where it is unknown",
        )
        is_code = days.isin(_MISSING_DAYS_CODES)
        # An issue with a column would be reported only if that column were a covariate.
        issues = [ValidationIssue(issue.message, issue.visit, value=issue.value) for issue in parse_issues]
        issues += [ValidationIssue(message, visit, value=cell) for visit, cell in cells[is_code].items()]
        days = days.mask(is_code)
    else:
        days, issues = parse_dates(cells)
    return ParsedTimes(source, dict(group_values_by_participant(days / DAYS_PER_YEAR)), issues)


def parse_metadata_times(session_table: pd.DataFrame) -> Iterator[ParsedTimes]:
    """Yield the times in each of `TIME_COLUMNS` and in `age`, if `session_table` has any."""
    for name in (*TIME_COLUMNS, "age"):
        if name in session_table and session_table[name].notna().any():
            yield _parse_times(SCAN_TIME_SOURCE if name == SCAN_TIME_COLUMN else TimeSource(name), session_table[name])


def _extract_label_date(session_id: str) -> str | None:
    """Return the date in `session_id`, if any, in a spelling that `parse_dates` accepts.

    >>> [_extract_label_date(label) for label in ("ses-20160314T0930", "ses-14032016", "ses-14Mar2016", "ses-160314")]
    ['2016-03-14', '14.03.2016', '14 Mar 2016', None]
    """
    dates = (match.expand(template) for regex, template in _LABEL_DATE_FORMATS if (match := regex.search(session_id)))
    return next(dates, None)


def parse_label_times(visits: Collection[tuple[str, str]]) -> Iterator[ParsedTimes]:
    """Yield the dates in the session labels of `visits`, if any participant has several."""
    dates = {visit: date for visit in sorted(visits) if (date := _extract_label_date(visit[1]))}
    cells = pd.Series(list(dates.values()), build_visit_index(list(dates)), "str")
    cells = cells[cells.index.get_level_values(0).duplicated(keep=False)]
    if len(cells):
        yield _parse_times(LABEL_SOURCE, cells)


def parse_feature_table_times(feature_rows: Sequence[VisitRows]) -> Iterator[ParsedTimes]:
    """Yield the times in each of `TIME_COLUMNS` and in `age`, for the rows of `feature_rows` that have a session."""
    for rows in feature_rows:
        column_indices = {normalise_column_name(name): index for index, name in rows.column_names.items()}
        for name in filter(column_indices.__contains__, (*TIME_COLUMNS, "age")):
            source = TimeSource(name, rows.raw_table.path.name)
            cells = pd.Series(rows.raw_table.get_column(column_indices[name]), build_visit_index(rows.visits), "str")
            cells = cells[cells.index.get_level_values(1) != ""].dropna().rename(name)
            cells = cells[~cells.index.duplicated()]
            if cells.empty:
                continue
            if source.is_age:  # invalid ages are reported where the column serves as a covariate
                ages, _ = parse_numbers(cells, default_separator=rows.raw_table.infer_decimal_separator())
                cells, _ = mask_invalid_ages(ages, source.file_name)
            yield _parse_times(source, cells)
