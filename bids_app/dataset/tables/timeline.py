"""The order of one participant's sessions, the intervals between them, and the age at each."""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from itertools import groupby, pairwise
from typing import NamedTuple

from bids_app.dataset.tables.cells import DAYS_PER_YEAR

DAYS_FROM_BASELINE_COLUMN = "days_from_baseline"
SCAN_TIME_COLUMN = "acq_time of scans.tsv"
# In order of precedence.
TIME_COLUMNS = ("acq_time", DAYS_FROM_BASELINE_COLUMN, "scan_date", "visit_date", "date", SCAN_TIME_COLUMN)

_DAYS_PER_UNIT = {
    **dict.fromkeys(("d", "day"), 1),
    **dict.fromkeys(("w", "wk", "week"), 7),
    **dict.fromkeys(("m", "mo", "month"), 30.4),
    **dict.fromkeys(("y", "yr", "year"), 365),
}


class TimeSource(NamedTuple):
    """A column that gives the times of visits."""

    column_name: str  # one of `TIME_COLUMNS`, age or session_id
    file_name: str = ""  # empty for the joined metadata tables, and for session labels

    @property
    def is_age(self) -> bool:
        return self.column_name == "age"

    @property
    def is_metadata(self) -> bool:
        """Whether it is a column of the dataset's tables, as opposed to a features table or the session labels."""
        return self == SCAN_TIME_SOURCE or (not self.file_name and self != LABEL_SOURCE)

    def __str__(self) -> str:
        return f"{self.column_name} of {self.file_name}" if self.file_name else self.column_name


SCAN_TIME_SOURCE = TimeSource("acq_time", "scans.tsv")
LABEL_SOURCE = TimeSource("session_id")


class _SessionPhase(IntEnum):
    SCREENING = 0
    BASELINE = 1
    FOLLOW_UP = 2


class _SessionLabel(NamedTuple):
    phase: _SessionPhase
    unit: str  # of `numbers`: "days" for a duration such as m6, and otherwise the label's letters
    numbers: tuple[float, ...]


def _parse_session_label(session_id: str) -> _SessionLabel:
    label = session_id.casefold().removeprefix("ses-")
    if re.match(r"scr|sc\d*$", label):
        phase = _SessionPhase.SCREENING
    elif re.match("base|bl|pre|test$|scan$", label):
        phase = _SessionPhase.BASELINE
    else:
        phase = _SessionPhase.FOLLOW_UP
    numbers = tuple(float(digits) for digits in re.findall(r"\d+", label))
    tokens = re.findall(r"[^\W\d_]+", label)
    time_units = [unit for token in tokens if (unit := token.removesuffix("s")) in _DAYS_PER_UNIT]
    if len(numbers) == len(time_units) == 1:
        return _SessionLabel(phase, "days", (numbers[0] * _DAYS_PER_UNIT[time_units[0]],))
    return _SessionLabel(phase, " ".join(tokens), numbers)


def get_session_sort_key(session_id: str) -> tuple:
    """Return a key that sorts sessions chronologically, as far as their labels allow.

    >>> sorted(["y1", "m6", "bl", "screening"], key=get_session_sort_key)
    ['screening', 'bl', 'm6', 'y1']
    >>> sorted(["post", "pre"], key=get_session_sort_key)
    ['pre', 'post']
    """
    label = _parse_session_label(session_id)
    return label.phase, label.numbers, session_id


def _is_order_implied_by_labels(sorted_session_ids: Sequence[str]) -> bool:
    """Return whether each two consecutive sessions differ in their phase, or in numbers of the same unit."""
    return all(
        earlier.phase != later.phase or (earlier.unit == later.unit and earlier.numbers != later.numbers)
        for earlier, later in pairwise(map(_parse_session_label, sorted_session_ids))
    )


def contradicts_label_order(times: Mapping[str, float]) -> bool:
    """Return whether the session ids of `times` imply an order, in which the times decrease somewhere."""
    session_ids = sorted(times, key=get_session_sort_key)
    is_decreasing = any(times[later] < times[earlier] for earlier, later in pairwise(session_ids))
    return is_decreasing and _is_order_implied_by_labels(session_ids)


def to_day_number(years: float) -> int:
    """Return the whole days in `years`, allowing for the rounding error of a conversion from days."""
    return math.floor(round(years * DAYS_PER_YEAR, 6))


def merge_same_day_times(times: Mapping[str, float]) -> dict[str, float]:
    """Return `times`, in years by session id, with the earliest time of each day for all sessions of that day."""
    earliest_times = {to_day_number(time): time for time in sorted(times.values(), reverse=True)}
    return {session_id: earliest_times[to_day_number(time)] for session_id, time in times.items()}


class _SourceRank(IntEnum):
    """How well a source times a participant's sessions. Lower is better."""

    DISTINCT_DAYS = 0
    REPEATED_DAYS = 1
    AGES = 2
    INCOMPLETE = 3
    SINGLE_DAY = 4


def _rank_source(
    source: TimeSource, times: Mapping[str, float], required_sessions: Sequence[str]
) -> _SourceRank | None:
    """Rank `source` by its `times` of `required_sessions`, or return None if they say nothing."""
    days = [to_day_number(times[session_id]) for session_id in required_sessions if session_id in times]
    day_count = len(set(days))
    has_origin = len(times) > 1 or source.column_name == DAYS_FROM_BASELINE_COLUMN
    if len(days) < len(required_sessions) or not has_origin:
        return _SourceRank.INCOMPLETE if day_count > 1 else None
    if day_count == 1 < len(days):
        return None if source.is_age else _SourceRank.SINGLE_DAY
    if source.is_age:
        return _SourceRank.AGES
    return _SourceRank.DISTINCT_DAYS if day_count == len(days) else _SourceRank.REPEATED_DAYS


def _sort_sessions(
    source: TimeSource, times: Mapping[str, float], required_sessions: Collection[str]
) -> tuple[list[str], bool]:
    """Sort the sessions of `times`, and return whether no two `required_sessions` are in merely alphabetical order.

    Within a day the labels precede the time of day, since anonymisation may put all of a participant's visits on one.
    """
    sorted_sessions = []
    is_order_certain = True
    for _, day_group in groupby(sorted(times, key=times.__getitem__), lambda name: to_day_number(times[name])):
        session_ids = sorted(day_group, key=get_session_sort_key)
        required_ids = [session_id for session_id in session_ids if session_id in required_sessions]
        if not _is_order_implied_by_labels(required_ids):
            if source != SCAN_TIME_SOURCE and len({times[name] for name in required_ids}) == len(required_ids):
                session_ids.sort(key=times.__getitem__)
            else:
                is_order_certain = False
        sorted_sessions += session_ids
    return sorted_sessions, is_order_certain


@dataclass(frozen=True)
class SessionTimeline:
    """One participant's sessions, in chronological order."""

    sessions: list[str]
    years: Mapping[str, float]  # the time of each session that has one, from an arbitrary origin; equal within a day
    time_source: TimeSource | None  # of `years`
    is_order_certain: bool  # for the sessions that have data

    @classmethod
    def from_sessions(
        cls,
        sessions: Collection[str],
        sessions_with_data: Collection[str],
        times_by_source: Mapping[TimeSource, Mapping[str, float]],
    ) -> SessionTimeline:
        """Order `sessions` by the source that times `sessions_with_data` best, or else by label.

        `times_by_source` maps each source, in order of precedence, to its time in years for each session. If
        `sessions_with_data` is empty, all `sessions` need a time.
        """
        label_order = sorted(sessions, key=get_session_sort_key)
        required_sessions = [
            session_id for session_id in label_order if session_id in sessions_with_data or not sessions_with_data
        ]
        ranks = {
            source: rank
            for source, times in times_by_source.items()
            if (rank := _rank_source(source, times, required_sessions)) is not None
        }
        if not ranks:
            return cls(label_order, {}, None, _is_order_implied_by_labels(required_sessions))
        source = min(ranks, key=ranks.__getitem__)
        years = merge_same_day_times(times_by_source[source])
        if ranks[source] == _SourceRank.INCOMPLETE:
            known_times = [years[session_id] for session_id in required_sessions if session_id in years]
            is_order_certain = _is_order_implied_by_labels(required_sessions) and known_times == sorted(known_times)
            return cls(label_order, years, source, is_order_certain)
        sorted_sessions, is_order_certain = _sort_sessions(source, times_by_source[source], required_sessions)
        # Visits that share a day amid others are repeats, whose order is immaterial. Equal whole ages are not.
        has_decimal_ages = ranks[source] == _SourceRank.AGES and any(age % 1 for age in years.values())
        has_repeats = ranks[source] == _SourceRank.REPEATED_DAYS or has_decimal_ages
        return cls(sorted_sessions, years, source, is_order_certain or has_repeats)

    @property
    def is_single_day(self) -> bool:
        return len(set(self.years.values())) == 1

    @property
    def _has_baseline_origin(self) -> bool:
        return self.time_source is not None and self.time_source.column_name == DAYS_FROM_BASELINE_COLUMN

    def get_baseline_session(self, candidates: Collection[str] = ()) -> str:
        """Return the first of `candidates` (by default, of all sessions), preferring one that is not a screening."""
        return min(
            (session_id for session_id in self.sessions if session_id in candidates or not candidates),
            key=lambda session_id: _parse_session_label(session_id).phase == _SessionPhase.SCREENING,
            default="",
        )

    def _compute_years_since_baseline(self, session_id: str) -> float | None:
        origin = 0 if self._has_baseline_origin else self.years.get(self.get_baseline_session())
        return None if origin is None or session_id not in self.years else self.years[session_id] - origin

    def compute_age(
        self, session_id: str, baseline_age: float | None, session_ages: Mapping[str, float]
    ) -> tuple[float | None, bool]:
        """Compute the age in years at `session_id`.

        Parameters
        ----------
        session_id : str
            One of the participant's sessions.
        baseline_age : float or None
            The age in the participant's row without a session.
        session_ages : mapping of str to float
            The ages that the tables give for particular sessions.

        Returns
        -------
        age : float or None
            None if the participant has no age at all.
        is_current : bool
            False if `age` is the baseline age only because the time since the baseline is unknown.
        """
        timed_sessions = [session for session in self.sessions if session in session_ages and session in self.years]
        has_constant_age = len(set(session_ages.values())) == 1
        if has_constant_age and timed_sessions and self.years[timed_sessions[-1]] - self.years[timed_sessions[0]] > 1:
            # The first age was copied to sessions that are more than a year later.
            baseline_age = None
            session_ages = {timed_sessions[0]: session_ages[timed_sessions[0]]}
        if session_id in session_ages:
            return session_ages[session_id], True
        if baseline_age is None and timed_sessions and session_id in self.years:
            return session_ages[timed_sessions[0]] + self.years[session_id] - self.years[timed_sessions[0]], True
        if baseline_age is None and session_ages:
            baseline_age = min(session_ages.values())
        if baseline_age is None:
            return None, True
        elapsed_years = self._compute_years_since_baseline(session_id)
        is_current = elapsed_years is not None or session_id == self.get_baseline_session()
        return baseline_age + (elapsed_years or 0), is_current
