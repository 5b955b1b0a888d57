"""Selection of the visits that a rate may compare."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

import pandas as pd

from bids_app.core.formatting import MAX_LISTED_PARTICIPANTS
from bids_app.core.messages import Message
from bids_app.dataset.tables.time_checks import MIN_FOLLOW_UP_DAYS, are_whole_years, is_too_short
from bids_app.group.study.registered_changes import select_longitudinal_visits
from bids_app.group.study.scanner_segments import assign_scanner_segments
from bids_app.group.study.study import Study


@dataclass(frozen=True, eq=False)
class ComparableVisits:
    """The visits of one source that have a known time, and notes on those that cannot be compared."""

    visits: pd.DataFrame  # with `group`, `years` and `scanner_segment`; sorted by participant and time
    notes: list[Message]


def _describe_scanner_changes(
    source_title: str, visits: pd.DataFrame, changes_by_participant: Mapping[str, list[str]], keep_scanner_changes: bool
) -> Iterator[Message]:
    if not changes_by_participant:
        return
    changes = [
        f"{participant_id} ({', '.join(dict.fromkeys(names))})"
        for participant_id, names in changes_by_participant.items()
    ]
    if keep_scanner_changes:
        yield Message(
            "change_spans_scanner_change",
            t"For change in {source_title}, as asked, rates run across a change of scanner, protocol or site, which "
            t"can be mistaken for decline: {changes:list{MAX_LISTED_PARTICIPANTS}}.",
        )
        return
    yield Message(
        "change_split_at_scanner_change",
        t"For change in {source_title}, only visits with the same scanner, protocol and site were compared, unless "
        t"--keep-scanner-changes is given. They changed for {changes:list{MAX_LISTED_PARTICIPANTS}}.",
    )
    max_segment_sizes = visits.groupby(["participant_id", "scanner_segment"]).size().groupby(level=0).max()
    participant_ids = [
        participant_id for participant_id in changes_by_participant if max_segment_sizes[participant_id] < 2
    ]
    if participant_ids:
        yield Message(
            "change_without_comparable_visits",
            t"For change in {source_title}, no two visits have the same scanner, protocol and site, so the rates "
            t"exclude {participant_ids:list{MAX_LISTED_PARTICIPANTS}}.",
        )


def _find_short_segment_visits(visits: pd.DataFrame, accepted_ids: Collection[str]) -> pd.Index:
    """Return the later `visits` of each segment that is too short for a rate, as exclusions may leave one."""
    years = visits.groupby(["participant_id", "scanner_segment"])["years"]
    first_years = years.transform("min")
    is_short = (years.transform("max") - first_years).map(is_too_short) & (visits["years"] > first_years)
    return visits.index[is_short & ~visits.index.isin(accepted_ids, level=0)]


def find_comparable_visits(
    study: Study, modality: str | None, source_title: str, usable_visits: pd.Index, keep_scanner_changes: bool
) -> ComparableVisits:
    """Sort `usable_visits`, drop those without a time, and assign scanner segments.

    `modality` is None for a user's table, and `source_title` names the data in the notes. With `keep_scanner_changes`,
    every visit is in segment 0.
    """
    visits = study.records.visits.loc[usable_visits].sort_values(["participant_id", "order"])
    notes = []
    untimed_visits = visits.index[visits["years"].isna()].intersection(select_longitudinal_visits(usable_visits))
    untimed_visits = untimed_visits[~untimed_visits.isin(study.visit_times.untimed_ids, level=0)]  # noted by the study
    if len(untimed_visits):
        notes.append(
            Message(
                "change_visit_time_unknown",
                t"For change in {source_title}, these visits are excluded, since their time is unknown: "
                t"{untimed_visits:list{MAX_LISTED_PARTICIPANTS}}. Give each its acq_time or days_from_baseline.",
            )
        )
    is_baseline = (visits["order"] == 0) & ~visits.index.isin(untimed_visits)
    visits = visits.assign(years=visits["years"].mask(is_baseline, 0)).dropna(subset="years")
    modalities = [modality] if modality else []
    segment_indices, changes_by_participant = assign_scanner_segments(study.records, modalities, visits.index)
    visits = visits.assign(scanner_segment=0 if keep_scanner_changes else segment_indices)
    notes += _describe_scanner_changes(source_title, visits, changes_by_participant, keep_scanner_changes)
    if short_visits := _find_short_segment_visits(visits, study.visit_times.accepted_ids).tolist():
        notes.append(
            Message(
                "change_interval_too_short",
                t"For change in {source_title}, these visits are excluded, since every comparable visit is under "
                t"{MIN_FOLLOW_UP_DAYS} days away: {short_visits:list{MAX_LISTED_PARTICIPANTS}}.",
            )
        )
    return ComparableVisits(visits.drop(short_visits), notes)


def check_time_resolution(study: Study) -> Iterator[Message]:
    """Yield a warning if the follow-up times of some participants come from ages, and those are in whole years."""
    visits = study.records.visits
    timelines = (study.visit_times.timelines[name] for name in visits.index[visits["years"] > 0].unique(0))
    ages = [age for item in timelines if item.time_source and item.time_source.is_age for age in item.years.values()]
    if are_whole_years(ages):
        yield Message(
            "change_times_from_integer_ages",
            t"The times between visits come from ages in whole years, so each has an error of up to a year, which "
            t"affects the rates. Give each visit its acq_time or days_from_baseline.",
        )
