"""The job that keeps a participant's change outputs consistent with their T1w outputs, whichever runs wrote those."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from bids_app.core.errors import DataError
from bids_app.core.measures import CHANGE_METHOD_VERSION
from bids_app.dataset.manifest import OutputManifest
from bids_app.dataset.participant_files import invalidate_page, register_legacy_outputs, remove_outputs
from bids_app.dataset.status import ProcessingStatus, write_status
from bids_app.participant.longitudinal.exclusions import (
    FAILED_REVIEW_CODE,
    find_sessions_failed_in_review,
    select_sessions_by_code,
)
from bids_app.participant.longitudinal.outputs import (
    MIN_SESSION_COUNT,
    build_expected_change_status,
    find_processed_t1w_sessions,
    get_change_status_path,
    read_change_status,
    read_up_to_date_change_status,
)


def _find_ordered_sessions(
    output_directory: Path, participant_id: str, session_order: Sequence[str]
) -> dict[str, ProcessingStatus]:
    """Return the processed T1w sessions in `session_order`, followed by any others in label order."""
    t1w_statuses = find_processed_t1w_sessions(output_directory, participant_id)
    return {name: t1w_statuses[name] for name in (*session_order, *t1w_statuses) if name in t1w_statuses}


def _read_reusable_status(
    output_directory: Path, participant_id: str, t1w_statuses: Mapping[str, ProcessingStatus]
) -> ProcessingStatus | None:
    """Return the stored status if it has the current method, the order of `t1w_statuses` and the current review."""
    status = read_up_to_date_change_status(output_directory, participant_id)
    if status is None or len(t1w_statuses) < MIN_SESSION_COUNT:  # an earlier release's change cannot be measured again
        return status
    failed_sessions = find_sessions_failed_in_review(output_directory, participant_id) & t1w_statuses.keys()
    is_reusable = (
        status.methods.get("change") == CHANGE_METHOD_VERSION
        and list(status.inputs) == list(t1w_statuses)
        and select_sessions_by_code(status, FAILED_REVIEW_CODE) == failed_sessions
    )
    return status if is_reusable else None


def is_change_complete(output_directory: Path, participant_id: str, session_order: Sequence[str] = ()) -> bool:
    """Return whether the change outputs of `participant_id` are up to date, or are neither needed nor present.

    A change with a rejected session is never complete, so that every run reports it. `session_order` is as for
    `update_change_outputs`.
    """
    t1w_statuses = _find_ordered_sessions(output_directory, participant_id, session_order)
    try:
        status = _read_reusable_status(output_directory, participant_id, t1w_statuses)
    except DataError:  # the job reports a damaged review as this participant's failure
        return False
    if status:
        return status.reason is None
    is_needed = len(t1w_statuses) >= MIN_SESSION_COUNT
    return not is_needed and not get_change_status_path(output_directory, participant_id).exists()


def remove_change_outputs(output_directory: Path, participant_id: str) -> None:
    """Remove the change outputs of `participant_id` and their status file, so that no stale table can be read."""
    status_path = get_change_status_path(output_directory, participant_id)
    if status := read_change_status(output_directory, participant_id):
        register_legacy_outputs(output_directory, participant_id, status.outputs.values(), status_path)
        remove_outputs(output_directory, participant_id, status.outputs.values())
    status_path.unlink(missing_ok=True)


def update_change_outputs(
    output_directory: Path, participant_id: str, temporary_directory: Path, session_order: Sequence[str] = ()
) -> ProcessingStatus | None:
    """Measure the change of `participant_id` unless it is up to date, and return its status.

    Return None if fewer than two sessions have a processed T1w. The caller must hold the participant's lock.
    `session_order` holds session ids in chronological order; without it, their labels give the order.
    """
    t1w_statuses = _find_ordered_sessions(output_directory, participant_id, session_order)
    if status := _read_reusable_status(output_directory, participant_id, t1w_statuses):
        return status
    remove_change_outputs(output_directory, participant_id)
    invalidate_page(output_directory, participant_id)
    if len(t1w_statuses) < MIN_SESSION_COUNT:
        return None
    from bids_app.participant.longitudinal.stage import run_change_stage  # which imports the image pipeline

    fields = run_change_stage(output_directory, participant_id, t1w_statuses, temporary_directory)
    status = ProcessingStatus(**build_expected_change_status(t1w_statuses).model_dump() | fields)
    OutputManifest(output_directory, participant_id).move_files(temporary_directory, status.outputs.values())
    write_status(get_change_status_path(output_directory, participant_id), status)
    return status
