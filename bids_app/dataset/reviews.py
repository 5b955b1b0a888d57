"""The rows of `--qc-overrides` that the output directory keeps, so that every later run applies them.

Each participant's rows are stored in their own output directory. They are copied and erased with their other outputs,
and a job writes only the files of its own participants.
"""

import glob
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from pydantic import ValidationError

from bids_app.core.errors import DataError, ParkscanError
from bids_app.dataset import files
from bids_app.dataset.locks import lock_participant
from bids_app.dataset.overrides import QcOverride
from bids_app.dataset.status import ProcessingStatus, ScanKey, find_status_paths, read_orphan_record, read_status
from bids_app.dataset.stored_record import StoredRecord, declare_key

_FILE_SUFFIX = "_desc-review_status.json"


class StoredOverride(StoredRecord):
    """One row of `--qc-overrides`, without its participant."""

    session_id: Annotated[str, declare_key("session_id")]  # empty if the row covers every session
    column_values: Annotated[dict[str, str], declare_key("cells")]  # the other non-empty cells, by column
    # Of the images that the row covers. They identify a session after it is relabelled.
    scan_digests: Annotated[list[str], declare_key("scan_digests")]


class _ReviewFile(StoredRecord):
    format_version: Annotated[Literal[1], declare_key("format_version")] = 1
    overrides: Annotated[list[StoredOverride], declare_key("overrides")]


@dataclass(frozen=True)
class Review:
    """The stored rows of an output directory, merged with those of `--qc-overrides`."""

    overrides: list[QcOverride]  # the rows to apply; a later row overrules an earlier one
    unsaved: dict[str, list[StoredOverride]]  # all rows of each participant whose review file is out of date


def get_review_path(output_directory: Path, participant_id: str) -> Path:
    """Return the path of the review file of `participant_id` in `output_directory`."""
    return output_directory / participant_id / f"{participant_id}{_FILE_SUFFIX}"


def _read_review_file(path: Path) -> list[StoredOverride]:
    if not path.exists(follow_symlinks=False):
        return []
    try:
        return _ReviewFile.from_document(files.read_json(path)).overrides
    except ValidationError as error:
        raise DataError(
            f"{path} is damaged, or a later parkscan wrote it; delete it, and give the review with --qc-overrides"
        ) from error


def _read_scan_digests(output_directory: Path, participant_id: str) -> dict[ScanKey, set[str]]:
    """Return the digests of the images of each output scan of `participant_id`; none if its status is unreadable."""
    digests = {}
    for key, path in find_status_paths(output_directory, [glob.escape(participant_id)]).items():
        status = ProcessingStatus()
        with suppress(ParkscanError):  # a run that selects the scan reports this error
            status = read_status(path)
        digests[key] = (status.last_good or status).compute_scan_digests()
    return digests


def _build_stored_override(override: QcOverride, digests: Mapping[ScanKey, set[str]]) -> StoredOverride:
    covered_digests = {digest for key in filter(override.covers_scan, digests) for digest in digests[key]}
    return StoredOverride(
        session_id=override.session, column_values=override.column_values, scan_digests=sorted(covered_digests)
    )


def _resolve_session(participant_id: str, stored: StoredOverride, digests: Mapping[ScanKey, set[str]]) -> QcOverride:
    """Return `stored` under the label of the session in `digests` that now has its images, or else under its own."""
    override_for_any_session = QcOverride(participant_id, "", stored.column_values)
    session_ids = [
        key[1]
        for key, scan_digests in digests.items()
        if override_for_any_session.covers_scan(key) and scan_digests.intersection(stored.scan_digests)
    ]
    is_relabelled = stored.session_id and session_ids and stored.session_id not in session_ids
    return QcOverride(participant_id, session_ids[0] if is_relabelled else stored.session_id, stored.column_values)


def _has_covered_scan(override: QcOverride, scan_keys: Iterable[ScanKey]) -> bool:
    return any(map(override.covers_scan, scan_keys))


def load_review(
    output_directory: Path,
    given_overrides: Sequence[QcOverride],
    ignored_scans: Collection[ScanKey],
    participant_pattern: str = "sub-*",
) -> Review:
    """Merge the stored review with the rows of `--qc-overrides`.

    Parameters
    ----------
    output_directory : Path
        The directory that holds the participants' outputs.
    given_overrides : sequence of QcOverride
        The rows of `--qc-overrides`. Each replaces the stored rows with the same participant, session and modality.
    ignored_scans : collection of ScanKey
        The output scans that the run does not read. A row that covers only these is not applied.
    participant_pattern : str, optional
        The id or glob of the participants whose stored rows are read.

    Returns
    -------
    Review
        Its `overrides` include the given rows that match no scan, so that `apply_qc_overrides` rejects them.
    """
    given_indices_by_participant = defaultdict(list)
    for index, override in enumerate(given_overrides):
        given_indices_by_participant[override.participant].append(index)
    reviewed_ids = {path.parent.name for path in output_directory.glob(f"{participant_pattern}/sub-*{_FILE_SUFFIX}")}
    stored_overrides = []
    resolved_overrides = dict(enumerate(given_overrides))
    unsaved = {}
    for participant_id in sorted(reviewed_ids | given_indices_by_participant.keys()):
        digests = _read_scan_digests(output_directory, participant_id)
        active_digests = {key: value for key, value in digests.items() if key not in ignored_scans}
        new_rows = []
        new_keys = set()
        for index in given_indices_by_participant[participant_id]:
            if not _has_covered_scan(given_overrides[index], digests):
                continue
            row = _build_stored_override(given_overrides[index], digests)
            override = _resolve_session(participant_id, row, active_digests)
            resolved_overrides[index] = override
            if not _has_covered_scan(override, active_digests):
                del resolved_overrides[index]
            if override.is_valid:
                new_rows.append(row)
                new_keys.add(override.key)

        old_rows = _read_review_file(get_review_path(output_directory, participant_id))
        retained_rows = []
        for row in old_rows:
            override = _resolve_session(participant_id, row, active_digests)
            if override.key not in new_keys:
                retained_rows.append(row)
                if _has_covered_scan(override, active_digests):
                    stored_overrides.append(override)
        if retained_rows + new_rows != old_rows:
            unsaved[participant_id] = retained_rows + new_rows
    return Review([*stored_overrides, *resolved_overrides.values()], unsaved)


def read_review_decisions(output_directory: Path, participant_id: str, modality: str) -> dict[str, str]:
    """Return the stored decision, "ok" or "excluded", on each reviewed `modality` scan of a participant, by session id.

    Raises
    ------
    DataError
        If the review file of `participant_id` in `output_directory` is damaged.
    """
    orphaned_scans = read_orphan_record(output_directory, [participant_id])
    overrides = load_review(output_directory, [], orphaned_scans, participant_id).overrides
    return {
        key[1]: override.qc_status
        for key in find_status_paths(output_directory, [participant_id])
        for override in overrides
        if key[2] == modality and override.qc_status and override.covers_scan(key)
    }


def save_review(output_directory: Path, review: Review, participant_ids: Iterable[str]) -> None:
    """Write the review files in `output_directory` that `review` changes, for `participant_ids` only."""
    for participant_id in sorted(review.unsaved.keys() & set(participant_ids)):
        content = _ReviewFile(overrides=review.unsaved[participant_id])
        with lock_participant(output_directory, participant_id):
            files.write_json(get_review_path(output_directory, participant_id), content.to_document())
