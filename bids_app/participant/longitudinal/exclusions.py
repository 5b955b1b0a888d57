"""The reasons for which a visit has no change, or has one that is left out of rates."""

from collections.abc import Mapping
from pathlib import Path

from bids_app.core.messages import Message
from bids_app.dataset.reviews import read_review_decisions
from bids_app.dataset.scanner_corrections import list_correction_differences
from bids_app.dataset.status import ProcessingStatus
from bids_app.participant.anat.modality import T1W

# These are stored in the change's status file, under reason_codes.
DUPLICATE_SCAN_CODE = "change_scan_is_duplicate"
FAILED_REVIEW_CODE = "change_scan_failed_review"


def select_sessions_by_code(change_status: ProcessingStatus, code: str) -> set[str]:
    """Return the sessions for which `change_status` records the reason `code`."""
    return {session_id for session_id, stored_code in change_status.reason_codes.items() if stored_code == code}


def find_sessions_failed_in_review(output_directory: Path, participant_id: str) -> set[str]:
    """Return the sessions of `participant_id` whose T1w the review that is stored in `output_directory` excludes."""
    decisions = read_review_decisions(output_directory, participant_id, T1W.name)
    return {session_id for session_id, qc_status in decisions.items() if qc_status == "excluded"}


def describe_failed_review(session_id: str) -> Message:
    return Message(FAILED_REVIEW_CODE, t"the T1w of {session_id} failed review")


def describe_failed_qc(session_id: str) -> Message:
    return Message("change_scan_failed_qc", t"the T1w of {session_id} was excluded by quality control")


def describe_excluded_visit(reason: Message) -> Message:
    """Return the note on a visit that has no change. `reason` names the visit."""
    return Message("change_visit_excluded", t"Since {reason}, that visit has no change.")


def list_t1w_differences(status: ProcessingStatus, other_status: ProcessingStatus) -> list[str]:
    """Return the properties of the scanner, the protocol and the scanner's corrections that differ between two T1ws."""
    return [
        *status.list_acquisition_differences(other_status),
        *list_correction_differences(status.corrections, other_status.corrections),
    ]


def get_rate_exclusion_reason(
    session_id: str, reference_session: str, statuses: Mapping[str, ProcessingStatus]
) -> Message | None:
    """Return the reason to omit the change at `session_id` from rates, if there is one.

    `statuses` are those of the participant's usable T1w scans, by session id, in the order of the visits.
    """
    status = statuses[session_id]
    digests = status.compute_scan_digests()
    original_session = next(
        (name for name, other in statuses.items() if other.compute_scan_digests() & digests), session_id
    )
    if original_session != session_id:
        return Message(
            DUPLICATE_SCAN_CODE, t"the T1w is a copy of that of {original_session}, so this is left out of rates"
        )
    if differences := list_t1w_differences(status, statuses[reference_session]):
        return Message(
            "change_acquisition_differs",
            t"the scanner or protocol changed ({differences:list99}), so this is left out of rates",
        )
    return None


def describe_omission_from_rates(session_id: str, reference_session: str, reason: Message) -> Message:
    """Return the note on a `reason` from `get_rate_exclusion_reason`."""
    return Message("change_omitted_from_rates", t"From {reference_session} to {session_id}, {reason}.")
