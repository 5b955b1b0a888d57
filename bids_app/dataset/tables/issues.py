"""Validation issues of input tables, which are collected so that one error can list them all."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from string.templatelib import Interpolation, Template

import pandas as pd

from bids_app.core.errors import DataError, ParkscanError
from bids_app.core.formatting import format_index_label
from bids_app.core.messages import Message
from bids_app.dataset.layout import VisitId

_MAX_ERROR_LINES = 100
_MAX_LOCATIONS_PER_LINE = 40


class _LocationsPlaceholder:
    def __repr__(self) -> str:
        return "<locations>"


# Interpolate this in an issue's message where the affected visits, or line numbers, are to be listed.
LOCATIONS = _LocationsPlaceholder()


@dataclass(frozen=True)
class ValidationIssue:
    """One defect of an input table.

    Attributes
    ----------
    message : Message
        The defect and its remedy. It has `LOCATIONS` in place of `visit` and `value`, so that the issues of several
        visits have equal messages.
    visit : VisitId or None
        The affected visit, or None if the issue concerns all visits.
    column : str or None
        The affected column, if the issue matters only when that column is used.
    value : str or None
        The content of the visit's cell or, without `visit`, a line number.
    """

    message: Message
    visit: VisitId | None = None
    column: str | None = None
    value: str | None = None

    @classmethod
    def from_error(cls, error: ParkscanError, visit: VisitId | None = None) -> ValidationIssue:
        """Wrap `error`, so that it is reported together with the other issues."""
        return cls(Message("table_error", t"{error}"), visit)

    @property
    def location_label(self) -> str:
        if self.visit and self.value:
            return f"{format_index_label(self.visit)} ({self.value})"
        return format_index_label(self.visit or self.value or "")


def bind_locations(message: Message, location_labels: Iterable[str]) -> Message:
    """Return `message` with the parameter `locations`, a list of `location_labels`, in place of `LOCATIONS`."""
    locations = Interpolation(list(location_labels), "locations", None, f"list{_MAX_LOCATIONS_PER_LINE}")
    parts = [
        locations if isinstance(part, Interpolation) and part.value is LOCATIONS else part for part in message.template
    ]
    return Message(message.code, Template(*parts))


def filter_issues(
    issues: Iterable[ValidationIssue], visits: pd.Index, columns: Collection[str]
) -> list[ValidationIssue]:
    """Return the `issues` that concern `columns` and the participants of `visits`, in any of their sessions."""
    participant_ids = set(visits.unique(0))
    return [
        issue
        for issue in issues
        if (not issue.visit or issue.visit[0] in participant_ids) and (not issue.column or issue.column in columns)
    ]


def merge_issues(issues: Iterable[ValidationIssue]) -> list[Message]:
    """Return each distinct message of `issues`, with the list of its locations."""
    labels_by_message: dict[Message, list[str]] = defaultdict(list)
    for issue in issues:
        labels_by_message[issue.message].append(issue.location_label)
    return [bind_locations(message, dict.fromkeys(labels)) for message, labels in labels_by_message.items()]


def raise_if_issues(issues: Iterable[ValidationIssue]) -> None:
    """Raise a `DataError` with one line for each distinct message in `issues`, unless there are none."""
    lines = list(map(str, merge_issues(issues)))
    if not lines:
        return
    if len(lines) == 1:
        raise DataError(lines[0])
    listed_lines = lines[:_MAX_ERROR_LINES]
    if len(lines) > _MAX_ERROR_LINES:
        listed_lines.append(f"and {len(lines) - _MAX_ERROR_LINES:,} more")
    raise DataError("\n- ".join([f"the tables have {len(lines):,} problems:", *listed_lines]))
