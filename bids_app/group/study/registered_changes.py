"""Volume changes that the participant level measured by longitudinal registration."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from bids_app.core.formatting import MAX_LISTED_PARTICIPANTS, format_index_label
from bids_app.core.messages import Message
from bids_app.dataset.tables.rows import build_visit_index
from bids_app.group.study.records import VisitRecords
from bids_app.participant.anat.modality import T1W
from bids_app.participant.longitudinal.exclusions import (
    DUPLICATE_SCAN_CODE,
    FAILED_REVIEW_CODE,
    select_sessions_by_code,
)
from bids_app.participant.longitudinal.record import ChangeRecord, read_change_record
from bids_app.participant.longitudinal.volumes import REGION_COLUMNS, estimate_log_levels


def select_longitudinal_visits(visits: pd.Index) -> pd.Index:
    """Select the visits of the participants who occur more than once in `visits`."""
    return visits[visits.get_level_values(0).duplicated(keep=False)]


@dataclass(frozen=True, eq=False)
class RegisteredVolumeChanges:
    """The registered volume changes of all participants."""

    change_records: Mapping[str, ChangeRecord]  # by participant id, of any method version
    # These two cover only the latest method version in `change_records`.
    has_longitudinal_volumes: bool
    log_volume_ratios: pd.DataFrame  # log(volume / volume at the reference visit); columns are (atlas, region)
    rejected_visits: pd.Index  # not comparable with their participant's other visits, and excluded from all rates
    notes: list[Message]  # on the rates

    def compute_log_volumes(self, atlas: str, cross_sectional_volumes: pd.DataFrame) -> pd.DataFrame:
        """Return the log volumes, (visit, region), of the regions of `atlas` whose change was measured.

        `cross_sectional_volumes` supplies only each participant's mean level; a region that it lacks gets level 0. A
        participant without registered changes has a value only at the first visit.
        """
        log_ratios = self.log_volume_ratios[atlas].reindex(cross_sectional_volumes.index)
        is_unregistered = ~cross_sectional_volumes.index.isin(self.log_volume_ratios.index.unique(0), level=0)
        log_ratios[is_unregistered & ~cross_sectional_volumes.index.get_level_values(0).duplicated()] = 0
        volumes = cross_sectional_volumes.reindex(columns=log_ratios.columns)
        log_levels = estimate_log_levels(log_ratios, volumes, ["participant_id"])
        return log_ratios + log_levels.fillna(log_levels.mean()).fillna(0)


def _compute_log_ratios(participant_id: str, record: ChangeRecord) -> pd.DataFrame:
    """Return the log volume ratios of `record`, with a row for each visit: 0 at the reference, NaN at a duplicate."""
    log_ratios = record.table.pivot(index="session_id", columns=REGION_COLUMNS, values="value")
    log_ratios.loc[log_ratios.index.isin(select_sessions_by_code(record.status, DUPLICATE_SCAN_CODE))] = np.nan
    log_ratios.loc[record.reference_session] = 0.0
    return log_ratios.set_axis(build_visit_index([(participant_id, session) for session in log_ratios.index]))


def _get_rejection_reasons(record: ChangeRecord) -> dict[str, object]:
    """Return the stored reason of each session that is a duplicate, or has no change although it passed review.

    A T1w that failed review says nothing about the visit's other data, so it does not reject the visit.
    """
    duplicate_sessions = select_sessions_by_code(record.status, DUPLICATE_SCAN_CODE)
    failed_sessions = select_sessions_by_code(record.status, FAILED_REVIEW_CODE)
    return {
        session_id: rows["reason"].iloc[0]
        for session_id, rows in record.table.groupby("session_id")
        if session_id in duplicate_sessions or (rows["value"].isna().all() and session_id not in failed_sessions)
    }


def _describe_rejected_visit(visit: tuple[str, str], stored_reason: object) -> Message:
    visit_label = format_index_label(visit)
    reason = str(stored_reason).rstrip(".")
    return Message("change_visit_rejected", t"The rates of change exclude {visit_label}: {reason}.")


def _describe_missing_registrations(participant_ids: list[str], has_any_registration: bool) -> Message:
    if has_any_registration:
        return Message(
            "change_registration_missing",
            t"Excluded from the rates of volumes, since their change is missing or stale: "
            t"{participant_ids:list{MAX_LISTED_PARTICIPANTS}}. Run the participant level again on them.",
        )
    return Message(
        "change_without_registration",
        t"No participant's visits have been registered to each other, so the rates of volumes use each visit's "
        t"cross-sectional measures, which are noisier. Run the participant level again on all participants.",
    )


def _describe_withdrawn_reviews(
    change_records: Mapping[str, ChangeRecord], usable_visits: pd.Index
) -> Iterator[Message]:
    """Yield a note on those of `usable_visits` that `change_records` omit because of an earlier review."""
    restored_visits = [
        (participant_id, session_id)
        for participant_id, record in change_records.items()
        for session_id in sorted(select_sessions_by_code(record.status, FAILED_REVIEW_CODE))
        if (participant_id, session_id) in usable_visits
    ]
    if restored_visits:
        yield Message(
            "change_review_withdrawn",
            t"Excluded from the rates of volumes, since they had failed review when change was measured: "
            t"{restored_visits:list{MAX_LISTED_PARTICIPANTS}}. Run the participant level again on them.",
        )


def read_registered_changes(records: VisitRecords) -> RegisteredVolumeChanges:
    """Read the changes of the participants of `records`, at all visits regardless of their QC status.

    The difference between two visits' log ratios involves no other visit, so a caller need only omit the rows of the
    excluded scans, even if one is the reference.
    """
    derivatives = records.derivatives
    t1w_visits = build_visit_index([key[:2] for key in derivatives.statuses if key[2] == T1W.name])
    all_records = {
        participant_id: record
        for participant_id in t1w_visits.unique(0).intersection(records.visits.index.unique(0))
        if (record := read_change_record(derivatives.output_directory, participant_id, derivatives.ignored_scans))
    }
    followed_ids = select_longitudinal_visits(t1w_visits).unique(0)
    followed_records = {name: record for name, record in all_records.items() if name in followed_ids}
    latest_version = max((record.method_version for record in followed_records.values()), default=None)
    latest_records = {
        name: record for name, record in followed_records.items() if record.method_version == latest_version
    }

    rejection_reasons = {
        (participant_id, session_id): reason
        for participant_id, record in followed_records.items()
        for session_id, reason in _get_rejection_reasons(record).items()
    }
    notes = [_describe_rejected_visit(visit, reason) for visit, reason in rejection_reasons.items()]
    usable_visits = select_longitudinal_visits(records.get_scans(T1W.name).index)
    if unregistered_ids := [name for name in usable_visits.unique(0) if name not in followed_records]:
        notes.append(_describe_missing_registrations(unregistered_ids, has_any_registration=bool(latest_records)))
    if outdated_ids := [name for name in followed_records if name not in latest_records]:
        notes.append(
            Message(
                "change_method_outdated",
                t"Excluded from the rates of volumes, since their change was measured by an earlier method than the "
                t"others': {outdated_ids:list{MAX_LISTED_PARTICIPANTS}}. Run the participant level again on them.",
            )
        )
    notes += _describe_withdrawn_reviews(latest_records, usable_visits)
    ratio_tables = [_compute_log_ratios(participant_id, record) for participant_id, record in latest_records.items()]
    return RegisteredVolumeChanges(
        change_records=all_records,
        has_longitudinal_volumes=any(record.has_volume_table for record in latest_records.values()),
        log_volume_ratios=pd.concat(ratio_tables) if ratio_tables else pd.DataFrame(index=build_visit_index([])),
        rejected_visits=build_visit_index(list(rejection_reasons)),
        notes=notes,
    )
