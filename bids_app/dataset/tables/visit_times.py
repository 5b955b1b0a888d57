"""The choice of each participant's source of times, among those that pass the plausibility check."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import pandas as pd

from bids_app.core.messages import Message
from bids_app.dataset.layout import VisitId
from bids_app.dataset.tables import time_checks
from bids_app.dataset.tables.cells import DAYS_PER_YEAR
from bids_app.dataset.tables.ids import parse_visit_key
from bids_app.dataset.tables.issues import LOCATIONS, ValidationIssue, merge_issues
from bids_app.dataset.tables.time_checks import MIN_FOLLOW_UP_DAYS, ReferenceAges, TimeDefect, YearsByParticipant
from bids_app.dataset.tables.time_sources import ParsedTimes
from bids_app.dataset.tables.timeline import SessionTimeline, TimeSource, get_session_sort_key

type _Defects = dict[str, dict[TimeSource, TimeDefect]]  # by participant id

_DEFECT_DESCRIPTIONS = {
    TimeDefect.TOO_LONG: Message("visit_times_too_long", t"are implausibly long"),
    TimeDefect.TOO_SHORT: Message(
        "visit_times_too_short", t"are too short for a follow-up, which needs {MIN_FOLLOW_UP_DAYS} days"
    ),
    TimeDefect.CONTRADICTS_AGES: Message("visit_times_contradict_ages", t"disagree with the ages"),
    TimeDefect.MISTYPED_AGE: Message(
        "visit_ages_contradict_times", t"disagree with the other times, so check the ages"
    ),
    TimeDefect.COARSE_AGES: Message("visit_ages_too_coarse", t"come from ages that are rounded too coarsely"),
}


@dataclass(frozen=True, eq=False)
class VisitTimes:
    """The order and the times of all participants' sessions."""

    timelines: Mapping[str, SessionTimeline]  # of each participant who has a session
    untimed_ids: set[str]  # their times give the order and the age, but no interval for a yearly rate
    accepted_ids: set[str]  # --accept names them, or their source of times
    issues: list[ValidationIssue]
    rejections: list[ValidationIssue]  # of a source for a participant, which do not stop a run

    @property
    def has_doubtful_times(self) -> bool:
        return bool(self.issues or self.rejections)

    def describe_rejections(self, visits: pd.Index) -> list[Message]:
        """Return notes on the rejected times of the participants who have several of `visits`."""
        participant_ids = visits.get_level_values(0)
        followed_ids = set(participant_ids[participant_ids.duplicated()])
        return merge_issues(issue for issue in self.rejections if issue.visit and issue.visit[0] in followed_ids)


def _select_repeated_times(
    years: YearsByParticipant, sessions_with_data: Mapping[str, Collection[str]] | None = None
) -> dict[str, dict[str, float]]:
    """Return the `years` of the participants who have several, counting only any `sessions_with_data`."""
    selected_years = {}
    for participant_id, times in years.items():
        sessions = (sessions_with_data or {}).get(participant_id) or times
        if len(selected_times := {name: time for name, time in times.items() if name in sessions}) > 1:
            selected_years[participant_id] = selected_times
    return selected_years


def _collect_reference_ages(age_years: Sequence[YearsByParticipant]) -> ReferenceAges:
    """Take each participant's ages from the first of `age_years` in which they vary, or else from the last."""
    ages: dict[str, Mapping[str, float]] = {}
    for years in age_years:
        ages |= {name: times for name, times in years.items() if len(set(ages.get(name, {}).values())) < 2}
    return ReferenceAges.from_ages(ages)


def _find_defects(
    years_by_source: Mapping[TimeSource, YearsByParticipant], sessions_with_data: Mapping[str, Collection[str]]
) -> tuple[_Defects, ReferenceAges]:
    """Check each source of `years_by_source`, and return the defects with the ages that served as the reference."""
    defects: _Defects = defaultdict(dict)
    repeated_years = {}
    for source, years in years_by_source.items():
        long_ids = time_checks.find_long_follow_ups(source, years)
        for participant_id in long_ids:
            defects[participant_id][source] = TimeDefect.TOO_LONG
        repeated_years[source] = _select_repeated_times({name: years[name] for name in years.keys() - long_ids})

    age_sources = [source for source in years_by_source if source.is_age]
    reference_ages = _collect_reference_ages([repeated_years[source] for source in age_sources])
    for source, years in repeated_years.items():
        data_years = _select_repeated_times(years, sessions_with_data)
        if source.is_age:  # a constant age is a copy, and gives no interval
            data_years = {name: ages for name, ages in data_years.items() if len(set(ages.values())) > 1}
        for participant_id in time_checks.find_short_follow_ups(data_years):
            defects[participant_id].setdefault(source, TimeDefect.TOO_SHORT)
        if source.is_age:
            continue
        wrong_time_ids, wrong_age_ids = reference_ages.find_contradictions(years)
        for participant_id in wrong_time_ids:
            defects[participant_id][source] = TimeDefect.CONTRADICTS_AGES
        for age_source in age_sources:
            for participant_id in wrong_age_ids & repeated_years[age_source].keys():
                defects[participant_id][age_source] = TimeDefect.MISTYPED_AGE
    return defects, reference_ages


def _build_timeline(
    sessions: Collection[str],
    sessions_with_data: Collection[str],
    times_by_source: Mapping[TimeSource, Mapping[str, float]],
    defects: Mapping[TimeSource, TimeDefect],
) -> SessionTimeline:
    """Build one participant's timeline from a source without `defects`, or else from one that is only too short."""
    short_times = {
        source: times for source, times in times_by_source.items() if defects.get(source) == TimeDefect.TOO_SHORT
    }
    # If the ages do not contradict a short follow-up, any step in them is only a birthday.
    ignores_ages = any(
        not source.is_age and times.keys() >= set(sessions_with_data) for source, times in short_times.items()
    )
    valid_times = {
        source: times
        for source, times in times_by_source.items()
        if source not in defects and not (source.is_age and ignores_ages)
    }
    timeline = SessionTimeline.from_sessions(sessions, sessions_with_data, valid_times)
    if timeline.time_source is None:
        return SessionTimeline.from_sessions(sessions, sessions_with_data, short_times)
    if not timeline.time_source.is_age and timeline.years.keys() >= set(sessions_with_data) and timeline.is_single_day:
        return replace(timeline, is_order_certain=True)  # the check took the visits for repeats, whose order is moot
    return timeline


def _format_intervals(source: TimeSource, times: Mapping[str, float]) -> str:
    """Format the intervals between consecutive `times` in the order of their labels, as in ``365, 371 days``."""
    values = pd.Series([times[name] for name in sorted(times, key=get_session_sort_key)])
    intervals = values.diff().dropna() if len(values) > 1 else values
    if source.is_age:
        return ", ".join(f"{years:.3g}" for years in intervals) + " years"
    return ", ".join(f"{round(years * DAYS_PER_YEAR, 2):g}" for years in intervals) + " days"


def _describe_rejection(source: TimeSource, defect: TimeDefect, replacement: TimeSource | None) -> Message:
    reason = _DEFECT_DESCRIPTIONS[defect]
    if replacement:
        return Message(
            "visit_times_replaced",
            t"The intervals between visits by {source} {reason}. The times come from {replacement} instead for "
            t"{LOCATIONS}.",
        )
    if defect == TimeDefect.TOO_LONG:
        return Message(
            "visit_times_impossible",
            t"the intervals between visits by {source} {reason} for {LOCATIONS}; check the units, write n/a for an "
            t"unknown time, or give --accept {source.column_name} if they are true",
        )
    return Message(
        "visit_times_unusable",
        t"The intervals between visits by {source} {reason}, so they give no yearly rate for {LOCATIONS}. Give each "
        t"visit its true acq_time or days_from_baseline, or give --accept {source.column_name} to use these.",
    )


def _iter_relevant_defects(
    sources: Sequence[TimeSource], defects: Mapping[TimeSource, TimeDefect], replacement: TimeSource | None
) -> Iterator[tuple[TimeSource, TimeDefect]]:
    """Yield the `defects` of the `sources` that take precedence over `replacement`, and those of mistyped ages."""
    preferred_sources = sources[: sources.index(replacement)] if replacement else sources
    for source in sources:
        if source in defects and (source in preferred_sources or defects[source] == TimeDefect.MISTYPED_AGE):
            yield source, defects[source]


def resolve_visit_times(
    parsed_times: Sequence[ParsedTimes],
    sessions: Mapping[str, Collection[str]],
    sessions_with_data: Mapping[str, Collection[str]],
    accepted_names: Collection[str] = (),
) -> VisitTimes:
    """Order and time each participant's sessions by their first plausible source.

    Parameters
    ----------
    parsed_times : sequence of ParsedTimes
        The sources in order of precedence, except that ages always come last.
    sessions, sessions_with_data : mapping
        All session ids, and those that have a scan or features, by participant id.
    accepted_names : collection of str
        The value of --accept: the columns and participants whose times are not checked.
    """
    years_by_source = {times.source: times.years for times in sorted(parsed_times, key=lambda item: item.source.is_age)}
    all_defects, reference_ages = _find_defects(years_by_source, sessions_with_data)
    accepted_columns = {name.casefold() for name in accepted_names}
    accepted_ids = {parse_visit_key(name).participant for name in accepted_names}

    def is_accepted(participant_id: str, source: TimeSource | None) -> bool:
        return participant_id in accepted_ids or (source is not None and source.column_name in accepted_columns)

    timelines = {}
    for name, session_ids in sessions.items():
        all_defects[name] = {key: defect for key, defect in all_defects[name].items() if not is_accepted(name, key)}
        times_by_source = {source: years[name] for source, years in years_by_source.items() if name in years}
        timelines[name] = _build_timeline(session_ids, sessions_with_data[name], times_by_source, all_defects[name])

    age_dependent_ids = [name for name, item in timelines.items() if not item.time_source or item.time_source.is_age]
    if reference_ages.is_too_coarse(age_dependent_ids):
        for name in age_dependent_ids:
            if (source := timelines[name].time_source) and not is_accepted(name, source):
                all_defects[name][source] = TimeDefect.COARSE_AGES
    untimed_ids = {name for name, timeline in timelines.items() if timeline.time_source in all_defects[name]}

    issues = []
    rejections = []
    for name, timeline in timelines.items():
        replacement = None if name in untimed_ids else timeline.time_source
        for source, defect in _iter_relevant_defects(list(years_by_source), all_defects[name], replacement):
            intervals = _format_intervals(source, years_by_source[source][name])
            issue = ValidationIssue(_describe_rejection(source, defect, replacement), VisitId(name), value=intervals)
            if replacement or defect != TimeDefect.TOO_LONG:
                rejections.append(issue)
            elif len(sessions[name]) > 1:
                issues.append(issue)
    for times in parsed_times:
        for issue in times.issues:
            # An invalid cell is harmless if there is only one session, or if another source gives the times.
            # Ages do not excuse one in the dataset's own tables, whose dates are the more precise.
            name = issue.visit[0] if issue.visit else ""
            source = timelines[name].time_source
            if len(sessions[name]) > 1 and (source is None or (source.is_age and times.source.is_metadata)):
                issues.append(issue)
    accepted_ids = {name for name, timeline in timelines.items() if is_accepted(name, timeline.time_source)}
    return VisitTimes(timelines, untimed_ids, accepted_ids, issues, rejections)
