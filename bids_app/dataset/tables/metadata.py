"""The join of a dataset's metadata tables, which gives the variables, age and time of each visit."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from bids_app.core.messages import Message
from bids_app.dataset.layout import VisitId
from bids_app.dataset.tables.columns import normalise_levels
from bids_app.dataset.tables.issues import LOCATIONS, ValidationIssue
from bids_app.dataset.tables.rows import VisitRows, build_visit_index
from bids_app.dataset.tables.time_sources import (
    group_values_by_participant,
    parse_feature_table_times,
    parse_label_times,
    parse_metadata_times,
)
from bids_app.dataset.tables.timeline import SCAN_TIME_COLUMN, TIME_COLUMNS, SessionTimeline
from bids_app.dataset.tables.visit_times import VisitTimes, resolve_visit_times

_TIME_VARYING_COLUMNS = ("age", "motion", *TIME_COLUMNS)  # never filled from another session


def group_sessions_by_participant(visits: Iterable[tuple[str, str]]) -> dict[str, set[str]]:
    """Return the non-empty session ids in `visits` by participant id, as a `defaultdict`."""
    sessions = defaultdict(set)
    for participant_id, session_id in visits:
        if session_id:
            sessions[participant_id].add(session_id)
    return sessions


def find_group_conflicts(tables: Mapping[str, pd.DataFrame], column_name: str) -> Iterator[ValidationIssue]:
    """Yield an issue for each participant who has several groups in the column `column_name` of the named `tables`."""
    columns = {
        name: table[column_name].dropna().astype("str") for name, table in tables.items() if column_name in table
    }
    if not columns:
        return
    message = Message(
        "conflicting_groups",
        t"the tables disagree about column {column_name} for {LOCATIONS}; give each participant one value, or rename "
        t"a column",
    )
    groups = normalise_levels(pd.concat(columns))  # indexed by table name, participant and session
    has_conflict = groups.groupby(level=1).transform("nunique") > 1
    for participant_id, participant_groups in groups[has_conflict].groupby(level=1):
        value = ", ".join(f"{group} in {name}" for (name, *_), group in participant_groups.drop_duplicates().items())
        yield ValidationIssue(message, VisitId(participant_id), value=value)


@dataclass(frozen=True, eq=False)
class DatasetMetadata:
    """The joined metadata tables of a dataset."""

    participant_table: pd.DataFrame  # the rows without a session, indexed by participant id
    session_table: pd.DataFrame  # the rows with a session, indexed by visit
    sessions_with_data: Mapping[str, set[str]]  # the sessions that have a scan or features, by participant id
    visit_times: VisitTimes

    @classmethod
    def from_tables(
        cls,
        tables: Sequence[pd.DataFrame],
        visits_with_data: Collection[VisitId],
        feature_rows: Sequence[VisitRows] = (),
        accepted_names: Collection[str] = (),
    ) -> DatasetMetadata:
        """Join `tables`, which are indexed by visit. A value in a later table overrides one in an earlier table.

        `feature_rows` give the times that `tables` and the session labels do not. `accepted_names` is --accept.
        """
        joined_table = pd.DataFrame(index=build_visit_index([]))
        for table in tables:
            joined_table = table.combine_first(joined_table)
        is_sessionless = joined_table.index.get_level_values(1) == ""
        session_table = joined_table[~is_sessionless]

        all_visits = {*visits_with_data, *session_table.index}
        parsed_times = [
            *parse_metadata_times(session_table),
            *parse_label_times(all_visits),
            *parse_feature_table_times(feature_rows),
        ]
        sessions_with_data = group_sessions_by_participant(visits_with_data)
        all_sessions = group_sessions_by_participant(sorted(all_visits))
        visit_times = resolve_visit_times(parsed_times, all_sessions, sessions_with_data, accepted_names)
        return cls(joined_table[is_sessionless].droplevel(1), session_table, sessions_with_data, visit_times)

    @property
    def timelines(self) -> Mapping[str, SessionTimeline]:
        return self.visit_times.timelines

    def get_baseline_session(self, participant_id: str) -> str:
        """Return the session to which a row of `participant_id` without a session belongs, or "" if they have none."""
        if participant_id not in self.timelines:
            return ""
        return self.timelines[participant_id].get_baseline_session(self.sessions_with_data[participant_id])

    def _resolve_sessions(self, visits: pd.Index) -> list[VisitId]:
        """Return `visits` with the baseline session in place of each empty session id."""
        return [
            VisitId(participant_id, session_id or self.get_baseline_session(participant_id))
            for participant_id, session_id in visits
        ]

    def _compute_ages(self, visits: pd.Index, advance_age: bool) -> tuple[pd.Series, list[Message]]:
        """Return the age in years at each of `visits`, and notes on the ages that the tables do not state."""
        session_ages = group_values_by_participant(self.session_table["age"])
        baseline_ages = self.participant_table["age"].dropna().to_dict()
        ages = []
        advanced_count = 0
        untimed_visits = []
        for visit, (participant_id, session_id) in zip(visits, self._resolve_sessions(visits), strict=True):
            baseline_age = baseline_ages.get(participant_id)
            age = stated_age = session_ages[participant_id].get(session_id, baseline_age)
            if session_id:
                timeline = self.timelines[participant_id]
                age, is_current = timeline.compute_age(session_id, baseline_age, session_ages[participant_id])
                if not is_current:
                    untimed_visits.append(visit)
                elif age != stated_age:
                    advanced_count += 1
            ages.append(age if advance_age else stated_age)

        notes = []
        if advanced_count and advance_age:
            notes.append(
                Message(
                    "age_advanced",
                    t"Age at {advanced_count} visits was computed from the baseline age and the elapsed time.",
                )
            )
        elif advanced_count:
            notes.append(
                Message(
                    "age_not_advanced",
                    t"This model keeps the baseline's age at {advanced_count} later visits, as all models of "
                    t"parkscan 0.1.0 do; retrain it.",
                )
            )
        if untimed_visits:
            notes.append(
                Message(
                    "visits_keep_baseline_age",
                    t"No age or time is given for these visits, so they keep the baseline's age: "
                    t"{untimed_visits:list}.",
                )
            )
        return pd.Series(ages, visits, float), notes

    def _describe_unmatched_sessions(self, visits: Iterable[VisitId]) -> Iterator[Message]:
        """Yield a note on the `visits` without metadata whose participant has metadata for a session without data."""
        described_sessions = group_sessions_by_participant(self.session_table.dropna(how="all").index)
        unmatched_visits = [
            (participant_id, session_id)
            for participant_id, session_id in visits
            if session_id not in described_sessions[participant_id]
            and described_sessions[participant_id] - self.sessions_with_data.get(participant_id, set())
        ]
        if unmatched_visits:
            yield Message(
                "sessions_without_metadata",
                t"The dataset's tables have other sessions of these participants, but not: {unmatched_visits:list12}.",
            )

    def build_metadata_table(
        self, visits: pd.Index, score_columns: Collection[str] = (), advance_age: bool = True
    ) -> tuple[pd.DataFrame, list[Message]]:
        """Build the metadata of `visits`. A column that is constant for a participant fills their other visits.

        Parameters
        ----------
        visits : MultiIndex
            The rows of the result.
        score_columns : collection of str
            Clinical scores, which never fill other visits. A score without a session belongs to the baseline.
        advance_age : bool
            Whether to add the time since the baseline to the age, at visits that state none.

        Returns
        -------
        metadata_table : DataFrame
            `age` is in years, and the other columns are text.
        notes : list of Message
            The assumptions that were made.
        """
        resolved_visits = self._resolve_sessions(visits)
        participant_ids = visits.get_level_values(0)
        is_follow_up = np.array(
            [session_id != self.get_baseline_session(participant_id) for participant_id, session_id in resolved_visits],
            bool,
        )
        participant_values = self.participant_table.reindex(participant_ids).set_axis(visits)
        baseline_columns = participant_values.columns.intersection([*score_columns, *TIME_COLUMNS])
        participant_values.loc[is_follow_up, baseline_columns] = np.nan

        fillable_table = self.session_table.drop(columns=[*_TIME_VARYING_COLUMNS, *score_columns], errors="ignore")
        by_participant = fillable_table.groupby(level=0)
        constant_values = by_participant.first().where(by_participant.nunique() == 1)
        constant_values = constant_values.reindex(participant_ids).set_axis(visits)

        session_values = self.session_table.reindex(build_visit_index(resolved_visits)).set_axis(visits)
        metadata_table = session_values.fillna(participant_values).fillna(constant_values)
        metadata_table = metadata_table.drop(columns=SCAN_TIME_COLUMN, errors="ignore").astype("str")
        notes = list(self._describe_unmatched_sessions(resolved_visits))
        if "age" in metadata_table:
            metadata_table["age"], age_notes = self._compute_ages(visits, advance_age)
            notes += age_notes
        return metadata_table, notes

    def build_timeline_table(self, visits: pd.Index) -> pd.DataFrame:
        """Return the `order` (from 0) of each of `visits` within its participant, and the `years` since the first.

        `years` is NaN where a time is unknown or implausible, and for a participant with one visit.
        """
        rows: list[tuple[int, float | None]] = []
        for participant_id, session_id in self._resolve_sessions(visits):
            if session_id:
                timeline = self.timelines[participant_id]
                rows.append((timeline.sessions.index(session_id), timeline.years.get(session_id)))
            else:
                rows.append((0, None))
        table = pd.DataFrame(rows, visits, ["order", "years"], float)
        by_participant = table.sort_values("order").groupby(level=0)
        has_several_visits = by_participant["order"].transform("size") > 1
        first_years = by_participant["years"].transform("first", skipna=False).where(has_several_visits)
        table = table.assign(order=by_participant.cumcount(), years=table["years"] - first_years)
        is_untimed = visits.isin(self.visit_times.untimed_ids, level=0) & (table["order"] > 0)
        return table.assign(years=table["years"].mask(is_untimed))

    def get_visit_date(self, visit: VisitId) -> str | None:
        """Return the date of `visit` as YYYY-MM-DD, if a time column gives it in that format."""
        participant_id, session_id = visit
        table = self.session_table if session_id else self.participant_table
        row_key = (participant_id, session_id) if session_id else participant_id  # .loc needs a built-in tuple
        cells = (str(table.loc[row_key, name]) for name in TIME_COLUMNS if name in table and row_key in table.index)
        return next((match[0] for cell in cells if (match := re.match(r"\d{4}-\d\d-\d\d", cell))), None)

    def find_ambiguous_session_orders(
        self, visits: pd.Index, sessionless_participants: Collection[str]
    ) -> Iterator[ValidationIssue]:
        """Yield an issue for each participant whose session order is required, but only alphabetical.

        It is required for participants with several `visits`, and for `sessionless_participants`, whose data without
        a session belong to the baseline.
        """
        visit_counts = visits.get_level_values(0).value_counts().to_dict()
        message = Message(
            "ambiguous_session_order",
            t"cannot determine the order of the sessions of {LOCATIONS}; give each its acq_time or "
            t"days_from_baseline, or number the sessions",
        )
        for participant_id, timeline in self.timelines.items():
            if timeline.is_order_certain or participant_id not in visit_counts:
                continue
            if visit_counts[participant_id] < 2 and participant_id not in sessionless_participants:
                continue
            column_names: Iterable[str | None] = [None]
            if not self.sessions_with_data[participant_id]:
                # The order only selects a row of metadata, so it matters only for the columns that vary.
                column_names = self.session_table.columns[self.session_table.loc[participant_id].nunique() > 1]
            session_list = ", ".join(sorted(self.sessions_with_data[participant_id] or timeline.sessions))
            for column_name in column_names:
                yield ValidationIssue(message, VisitId(participant_id), column_name, session_list)
