"""A participant's stored change, and its restriction to the visits that pass quality control."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from bids_app.core.messages import Message
from bids_app.dataset.files import compute_short_digest, hash_file
from bids_app.dataset.migrations.change import migrate_change_table
from bids_app.dataset.status import ProcessingStatus, ScanKey, read_regional_table
from bids_app.participant.longitudinal.exclusions import (
    FAILED_REVIEW_CODE,
    describe_excluded_visit,
    describe_failed_review,
    describe_omission_from_rates,
    get_rate_exclusion_reason,
    select_sessions_by_code,
)
from bids_app.participant.longitudinal.outputs import (
    CHANGE_TABLE_ROLE,
    VOLUME_TABLE_ROLE,
    find_successful_t1w_sessions,
    read_up_to_date_change_status,
)
from bids_app.participant.longitudinal.volumes import REGION_COLUMNS, build_volume_table


def _subtract_reference_rows(rows: pd.DataFrame, reference_rows: pd.DataFrame) -> pd.DataFrame:
    """Return the change from the visit of `reference_rows` to that of `rows`. Both are indexed by atlas and region.

    The two changes share the noise of the stored reference, which cancels, so the standard error is an upper bound.
    Only a missing value has a reason.
    """
    reference_rows = reference_rows.reindex(rows.index)
    own_reasons, reference_reasons = (table["reason"].where(table["value"].isna()) for table in (rows, reference_rows))
    return rows.assign(
        value=rows["value"] - reference_rows["value"],
        se=np.hypot(rows["se"], reference_rows["se"]),
        reason=own_reasons.fillna(reference_reasons),
    )


@dataclass(frozen=True, eq=False)
class ChangeRecord:
    """The change between one participant's visits."""

    output_directory: Path
    status: ProcessingStatus
    t1w_statuses: Mapping[str, ProcessingStatus]  # by session id, in the order of the visits
    table: pd.DataFrame  # the change table without `percent`
    notes: list[str]

    @property
    def reference_session(self) -> str:
        return self.table["reference_session"].iloc[0]

    @property
    def measured_sessions(self) -> list[str]:
        """The sessions that have any change from the reference, in order."""
        return self.table.dropna(subset="value")["session_id"].unique().tolist()

    @property
    def method_version(self) -> int:
        return self.status.methods["change"]

    @property
    def has_volume_table(self) -> bool:
        """Whether the outputs include longitudinal volumes, which those of 0.2.0 do not."""
        return VOLUME_TABLE_ROLE in self.status.outputs

    def compute_digest(self) -> str | None:
        """Return a digest of the stored longitudinal volumes, or None if there are none."""
        if not self.has_volume_table:
            return None
        return compute_short_digest(hash_file(self.output_directory / self.status.outputs[VOLUME_TABLE_ROLE]).encode())

    def build_volume_table(self) -> pd.DataFrame:
        """Build the longitudinal volumes of `table`. They equal the stored ones unless a session was excluded since."""
        return build_volume_table(self.output_directory, self.t1w_statuses, self.table)

    def exclude_sessions(self, reasons: Mapping[str, Message]) -> ChangeRecord:
        """Return the record without any change to or from the sessions in `reasons`, which says why each is excluded.

        If the reference is among them, the first remaining visit replaces it.
        """
        old_reference = self.reference_session
        registered_sessions = [old_reference, *self.measured_sessions]
        failed_sessions = select_sessions_by_code(self.status, FAILED_REVIEW_CODE)
        if (reasons.keys() - failed_sessions).isdisjoint(registered_sessions):
            return self
        reasons = {**reasons, **{name: describe_failed_review(name) for name in failed_sessions}}
        usable_statuses = {name: status for name, status in self.t1w_statuses.items() if name not in reasons}
        remaining_sessions = [name for name in registered_sessions if name not in reasons]
        reference_session = next(iter(remaining_sessions), old_reference)

        rows_by_session = dict(list(self.table.set_index(REGION_COLUMNS).groupby("session_id")))
        any_rows = next(iter(rows_by_session.values()))
        rows_by_session[old_reference] = any_rows.assign(session_id=old_reference, value=0.0, se=0.0, reason=None)
        tables = []
        notes = []
        for session_id in self.t1w_statuses:
            rows = rows_by_session[session_id]
            if session_id in reasons:
                tables.append(rows.assign(value=np.nan, se=np.nan, reason=str(reasons[session_id])))
                notes.append(describe_excluded_visit(reasons[session_id]))
            elif session_id not in remaining_sessions:  # it shows another head
                tables.append(rows)
            elif session_id != reference_session:
                rows = _subtract_reference_rows(rows, rows_by_session[reference_session])
                if reason := get_rate_exclusion_reason(session_id, reference_session, usable_statuses):
                    rows = rows.assign(reason=rows["reason"].fillna(str(reason)))
                    notes.append(describe_omission_from_rates(session_id, reference_session, reason))
                tables.append(rows)
        if len(remaining_sessions) > 1:
            notes.append(
                Message(
                    "change_measured_with_excluded_scan",
                    t"The other visits were measured together with an excluded scan. To measure them without it, "
                    t"fail it in review and run the participant level again.",
                )
            )
        table = pd.concat(tables).reset_index().assign(reference_session=reference_session)
        return replace(self, table=table, notes=list(map(str, notes)))


def read_change_record(
    output_directory: Path, participant_id: str, ignored_scans: Collection[ScanKey] | None = None
) -> ChangeRecord | None:
    """Read the change of `participant_id`, which any release may have written in `output_directory`.

    Return None if it is missing or stale, as it is if it includes any of `ignored_scans` (see `find_statuses`).
    """
    if not (status := read_up_to_date_change_status(output_directory, participant_id, ignored_scans)):
        return None
    table = migrate_change_table(read_regional_table(output_directory, status, CHANGE_TABLE_ROLE))
    if table.empty:
        return None
    statuses = find_successful_t1w_sessions(output_directory, participant_id, ignored_scans)
    t1w_statuses = {session_id: statuses[session_id] for session_id in status.inputs}
    return ChangeRecord(output_directory, status, t1w_statuses, table.drop(columns="percent"), status.notes)
