"""The files of a participant's change between visits, and whether they match the current T1w outputs."""

import json
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path

from bids_app.core.errors import ParkscanError
from bids_app.core.measures import CHANGE_METHOD_VERSION, find_outdated_stages
from bids_app.dataset.files import compute_short_digest
from bids_app.dataset.status import ProcessingStatus, ScanKey, find_statuses, read_status
from bids_app.dataset.tables.timeline import get_session_sort_key
from bids_app.participant.anat.modality import T1W
from bids_app.report.captions import ORIENTATION_CAPTION, FigureCaption

MIN_SESSION_COUNT = 2
CHANGE_TABLE_ROLE = "desc-change_stats.tsv"
VOLUME_TABLE_ROLE = "desc-longitudinal_stats.tsv"
CHANGE_CAPTIONS = {
    "change_T1w": FigureCaption(
        "Change",
        "The yellow line should fit both visits alike, except where tissue was lost. Small patches of change are "
        f"mostly noise. {ORIENTATION_CAPTION}",
    )
}
_REGION_COLUMN_DESCRIPTIONS = {
    "atlas": {"Description": "The atlas that names the region; parkscan is this package's own"},
    "region": {"Description": "Both sides together, unless it ends in _left or _right"},
    "measure": {"Levels": {"volume": "Volume"}},
}
# The keys of a sidecar are the columns of its table, in order.
CHANGE_TABLE_SIDECAR = {
    "session_id": {"Description": "The visit whose change this is"},
    "reference_session": {"Description": "The visit that it is compared with"},
    **_REGION_COLUMN_DESCRIPTIONS,
    "value": {
        "Description": "The change as a fraction of the two visits' mean volume, which is the natural logarithm of "
        "their ratio: -0.02 is a loss of 2%. Steps add up, and reversing one changes only its sign."
    },
    "se": {"Description": "The standard error of value, in the same units, from this participant's own images"},
    "reason": {"Description": "Why the value is n/a, or why it is left out of rates"},
    "percent": {"Description": "The same change, as a percentage of the reference visit's volume"},
}
VOLUME_TABLE_SIDECAR = {
    "session_id": {"Description": "The visit whose volume this is"},
    **_REGION_COLUMN_DESCRIPTIONS,
    "value": {
        "Description": "The volume. Its ratios between visits are those of the table of change, and its geometric "
        "mean over the visits without a reason is that of their single-scan volumes. It depends on later visits, so "
        "it must not be used as a baseline predictor.",
        "Units": "mm^3",
    },
    "reason": {"Description": "Why the value is n/a, or why it is left out of rates"},
}


def get_change_status_path(output_directory: Path, participant_id: str) -> Path:
    return output_directory / participant_id / f"{participant_id}_desc-change_status.json"


def find_successful_t1w_sessions(
    output_directory: Path, participant_id: str, ignored_scans: Collection[ScanKey] | None
) -> dict[str, ProcessingStatus]:
    """Return the statuses of the T1w scans that any release measured successfully, by session id, in label order."""
    scan_statuses = find_statuses(output_directory, [participant_id], ignored_scans)
    t1w_statuses = {
        visit_id.session: status
        for (visit_id, modality_name), status in scan_statuses.items()
        if modality_name == T1W.name and visit_id.session and status.status == "ok"
    }
    return {session_id: t1w_statuses[session_id] for session_id in sorted(t1w_statuses, key=get_session_sort_key)}


def _select_latest_sessions(t1w_statuses: dict[str, ProcessingStatus]) -> dict[str, ProcessingStatus]:
    """Select the sessions of the latest method versions that at least `MIN_SESSION_COUNT` of `t1w_statuses` share."""
    statuses_by_versions: dict[tuple[tuple[str, int], ...], dict[str, ProcessingStatus]] = defaultdict(dict)
    for session_id, status in t1w_statuses.items():
        statuses_by_versions[tuple(sorted(status.methods.items()))][session_id] = status
    shared_versions = [key for key, statuses in statuses_by_versions.items() if len(statuses) >= MIN_SESSION_COUNT]
    return statuses_by_versions[max(shared_versions)] if shared_versions else {}


def find_processed_t1w_sessions(
    output_directory: Path, participant_id: str, ignored_scans: Collection[ScanKey] | None = None
) -> dict[str, ProcessingStatus]:
    """Return the statuses of the T1w scans that the current methods measured successfully, by session id.

    They are in label order. `ignored_scans` is as for `find_statuses`.
    """
    t1w_statuses = find_successful_t1w_sessions(output_directory, participant_id, ignored_scans)
    return {name: status for name, status in t1w_statuses.items() if not find_outdated_stages(status.methods)}


def build_expected_change_status(t1w_statuses: dict[str, ProcessingStatus]) -> ProcessingStatus:
    """Return a status whose `inputs` hold a digest of the inputs and methods of each session in `t1w_statuses`.

    `inputs` keeps the order of `t1w_statuses`, and so records the order of the visits.
    """
    input_digests = {
        session_id: compute_short_digest(json.dumps([status.inputs, status.methods], sort_keys=True).encode())
        for session_id, status in t1w_statuses.items()
    }
    return ProcessingStatus(inputs=input_digests, methods={"change": CHANGE_METHOD_VERSION})


def read_change_status(output_directory: Path, participant_id: str) -> ProcessingStatus | None:
    """Return the stored change status, or None if its file is missing or damaged."""
    try:
        return read_status(get_change_status_path(output_directory, participant_id))
    except ParkscanError:
        return None


def read_up_to_date_change_status(
    output_directory: Path, participant_id: str, ignored_scans: Collection[ScanKey] | None = None
) -> ProcessingStatus | None:
    """Return the stored change status if it matches the stored T1w outputs other than `ignored_scans`.

    An earlier release's change stays valid for as long as the T1w outputs that it was measured from are unchanged,
    unless two other sessions have outputs of a later method. So does a change whose visits were since reordered or
    reviewed, since the change between two visits does not depend on the reference.
    """
    if not (status := read_change_status(output_directory, participant_id)):
        return None
    t1w_statuses = find_successful_t1w_sessions(output_directory, participant_id, ignored_scans)
    expected_status = build_expected_change_status(_select_latest_sessions(t1w_statuses))
    expected_status.methods = status.methods
    return status if status.is_up_to_date(expected_status, output_directory) else None
