"""The change stage of one participant: read their T1w outputs, measure the change, and write the outputs."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from bids_app.core.messages import Message
from bids_app.dataset import files
from bids_app.dataset.status import ProcessingStatus
from bids_app.participant.longitudinal.alignment import MIN_IDENTITY_CORRELATION, AlignmentFeatures
from bids_app.participant.longitudinal.exclusions import (
    describe_excluded_visit,
    describe_failed_review,
    describe_omission_from_rates,
    find_sessions_failed_in_review,
    get_rate_exclusion_reason,
)
from bids_app.participant.longitudinal.figures import render_change_figures
from bids_app.participant.longitudinal.inputs import read_visit_anatomy
from bids_app.participant.longitudinal.outputs import (
    CHANGE_TABLE_ROLE,
    CHANGE_TABLE_SIDECAR,
    VOLUME_TABLE_ROLE,
    VOLUME_TABLE_SIDECAR,
)
from bids_app.participant.longitudinal.pipeline import ParticipantChange, group_sessions_by_identity, measure_change
from bids_app.participant.longitudinal.regional_change import iter_change_regions
from bids_app.participant.longitudinal.volumes import REGION_COLUMNS, build_volume_table


def _describe_identity_mismatch(
    participant_id: str, session_id: str, reference_session: str, correlation: float
) -> Message:
    return Message(
        "change_identity_mismatch",
        t"{session_id} and {reference_session} are not the same head (their folds correlate {correlation:z.2f}, "
        t"expected {MIN_IDENTITY_CORRELATION} or more); check that both scans are of {participant_id}",
    )


def _build_rejected_rows(session_id: str, reference_session: str, reason: Message) -> pd.DataFrame:
    """Return the rows of the change table for `session_id`, each with a missing value and `reason`."""
    rows = pd.DataFrame([(atlas, region) for atlas, region, *_ in iter_change_regions()], columns=REGION_COLUMNS)
    return rows.assign(
        session_id=session_id, reference_session=reference_session, measure="volume", value=np.nan, reason=str(reason)
    )


def _describe_scale_correction(change: ParticipantChange, session_id: str) -> Message:
    """Return a note on whether the scanner's change of scale was removed from the change at `session_id`."""
    if scale := change.session_changes[session_id].scale:
        return Message(
            "change_scale_corrected",
            t"In {session_id} the skull's volume read {scale.measured:+z.2%} (standard error {scale.measured_se:.2%}). "
            t"Of that, {scale.applied:+z.2%} was attributed to the scanner's scale and removed.",
        )
    visits = (change.template.visits[change.session_ids.index(name)] for name in (change.reference_session, session_id))
    if all(visit.skull for visit in visits):
        return Message(
            "change_skulls_unmatched",
            t"The scanner's change of scale was not corrected for {session_id}, since the skulls could not be matched.",
        )
    return Message(
        "change_skull_missing",
        t"The scanner's change of scale was not corrected for {session_id}, since a scan has no skull.",
    )


def _write_figures(
    temporary_directory: Path, participant_id: str, change: ParticipantChange, session_id: str
) -> dict[str, str]:
    """Write the figures of `session_id`, and return their relative paths by role."""
    paths = {}
    for figure_name, image in render_change_figures(change, session_id).items():
        role = f"{session_id}_desc-{figure_name}.webp"
        paths[role] = f"{participant_id}/figures/{participant_id}_{role}"
        files.write_bytes(temporary_directory / paths[role], image)
    return paths


def _write_table(
    temporary_directory: Path, participant_id: str, role: str, table: pd.DataFrame, sidecar: dict[str, Any]
) -> dict[str, str]:
    """Write the columns of `table` that `sidecar` describes, and return the relative paths of both files by role."""
    paths = {name: f"{participant_id}/{participant_id}_{name}" for name in (role, role.replace(".tsv", ".json"))}
    files.write_table(temporary_directory / paths[role], table.reindex(columns=list(sidecar)), sidecar)
    return paths


def run_change_stage(
    output_directory: Path, participant_id: str, statuses: Mapping[str, ProcessingStatus], temporary_directory: Path
) -> dict[str, Any]:
    """Write the change outputs under `temporary_directory`, and return the status fields.

    `statuses` are those of the T1w scans in `output_directory`, by session id, in the order of the visits. The
    reference is the first visit that has not failed review and shows the participant's head.
    """
    failed_sessions = find_sessions_failed_in_review(output_directory, participant_id)
    review_reasons = {name: describe_failed_review(name) for name in statuses if name in failed_sessions}
    usable_statuses = {name: status for name, status in statuses.items() if name not in failed_sessions}
    features = {
        session_id: AlignmentFeatures(read_visit_anatomy(output_directory, status))
        for session_id, status in usable_statuses.items()
    }
    matched_sessions, mismatch_correlations = group_sessions_by_identity(features) if features else ([], {})
    reference_session, *follow_up_sessions = matched_sessions or [next(iter(statuses))]
    rejection_reasons = {
        session_id: _describe_identity_mismatch(participant_id, session_id, reference_session, correlation)
        for session_id, correlation in mismatch_correlations.items()
    }
    tables = {
        session_id: _build_rejected_rows(session_id, reference_session, reason)
        for session_id, reason in (review_reasons | rejection_reasons).items()
    }
    notes = [describe_excluded_visit(reason) for reason in review_reasons.values()]
    reason_codes = {session_id: reason.code for session_id, reason in review_reasons.items()}
    outputs: dict[str, str] = {}
    if follow_up_sessions:
        matched_features = {session_id: features[session_id] for session_id in matched_sessions}
        change = measure_change(matched_features, reference_session)
        for session_id in follow_up_sessions:
            table = change.session_changes[session_id].table
            if reason := get_rate_exclusion_reason(session_id, reference_session, usable_statuses):
                table = table.assign(reason=table["reason"].fillna(str(reason)))
                reason_codes[session_id] = reason.code
                notes.append(describe_omission_from_rates(session_id, reference_session, reason))
            tables[session_id] = table
            notes.append(_describe_scale_correction(change, session_id))
            outputs |= _write_figures(temporary_directory, participant_id, change, session_id)

    change_table = pd.concat(tables[session_id] for session_id in statuses if session_id in tables)
    change_table = change_table.assign(percent=100 * np.expm1(change_table["value"]))
    volume_table = build_volume_table(output_directory, statuses, change_table)
    outputs |= _write_table(temporary_directory, participant_id, CHANGE_TABLE_ROLE, change_table, CHANGE_TABLE_SIDECAR)
    outputs |= _write_table(temporary_directory, participant_id, VOLUME_TABLE_ROLE, volume_table, VOLUME_TABLE_SIDECAR)
    return {
        "notes": notes,
        "reason_codes": reason_codes,
        "outputs": outputs,
        "reason": "; ".join(map(str, rejection_reasons.values())) or None,
    }
