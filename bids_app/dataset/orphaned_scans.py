"""Orphaned scans: those that have outputs, but that were since deleted from the dataset or relabelled.

Their outputs are ignored and never deleted. Only file names are compared, so an image that DataLad dropped still
counts. Selections and filter files have no effect. Where the dataset has no images at all, the last record of each
participant's orphaned scans applies.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from bids_app.core.errors import ParkscanError
from bids_app.core.measures import MODALITY_DEFINITIONS
from bids_app.core.messages import Message
from bids_app.dataset import files
from bids_app.dataset.layout import VisitId, parse_entities
from bids_app.dataset.status import ScanKey, find_status_paths, read_orphan_record, read_status

_IMAGE_NAME = re.compile(r"_(?P<suffix>[^_.]+)\.nii(\.gz)?$")


def _list_images(bids_dir: Path, participant_patterns: Sequence[str]) -> dict[ScanKey, set[str]]:
    """Return the names of the NIfTI files of `participant_patterns` (ids or globs) in `bids_dir`, by scan.

    A file is listed under every modality that reads its directory.
    """
    images = defaultdict(set)
    for pattern in participant_patterns:
        # The deepest level is not valid BIDS, but --skip-bids-validation accepts it.
        for subdirectory in ("", "[!.]*/", "[!.]*/[!.]*/"):
            for modality, definition in MODALITY_DEFINITIONS.items():
                for path in bids_dir.glob(f"{pattern}/{subdirectory}{definition.datatype}/[!.]*.nii*"):
                    entities = parse_entities(path)
                    if "sub" in entities and _IMAGE_NAME.search(path.name):
                        visit = VisitId.from_entities(entities)
                        images[visit.participant, visit.session, modality].add(path.name)
    return dict(images)


def _has_default_suffix(modality: str, image_names: Iterable[str]) -> bool:
    """Return whether any of `image_names` has the BIDS suffix that is measured for `modality` by default."""
    matches = filter(None, map(_IMAGE_NAME.search, image_names))
    return any(match["suffix"] == MODALITY_DEFINITIONS[modality].suffix for match in matches)


def _has_input_image(status_path: Path, image_names: Collection[str]) -> bool:
    """Return whether any of `image_names` is an input in `status_path`. A filter file can select another suffix."""
    with suppress(ParkscanError):
        status = read_status(status_path)
        return not (status.last_good or status).inputs.keys().isdisjoint(image_names)
    return False


def _is_unavailable(bids_dir: Path, key: ScanKey) -> bool:
    """Return whether the scan `key` lies behind a broken link, or in a DataLad subdataset that is not installed."""
    participant_id, session_id, _ = key
    for directory in (bids_dir / participant_id, bids_dir / participant_id / session_id):
        if directory.is_symlink() and not directory.exists():
            return True
        if directory.is_dir() and not any(directory.iterdir()):
            for parent in {bids_dir, directory.parent}:
                with suppress(ParkscanError):
                    submodules = re.findall(r"(?m)^\s*path\s*=\s*(\S+)", files.read_text(parent / ".gitmodules"))
                    if directory.relative_to(parent).as_posix() in submodules:
                        return True
    return False


def find_orphaned_scans(bids_dir: Path, output_directory: Path, participant_ids: Sequence[str] = ()) -> set[ScanKey]:
    """Return the scans that have a status file in `output_directory`, but no image in `bids_dir`.

    Parameters
    ----------
    bids_dir : Path
        The dataset. If it has no image of any of `participant_ids`, their recorded orphaned scans are returned.
    output_directory : Path
        The directory that holds the participants' outputs.
    participant_ids : sequence of str, optional
        The participants to check; by default, all.
    """
    participant_patterns = participant_ids or ["sub-*"]
    images = _list_images(bids_dir, participant_patterns)
    recorded_scans = read_orphan_record(output_directory, participant_patterns)
    orphaned_scans = set()
    for key, status_path in find_status_paths(output_directory, participant_patterns).items():
        image_names = images.get(key, set())
        _, _, modality = key
        if _has_default_suffix(modality, image_names) or (image_names and _has_input_image(status_path, image_names)):
            continue
        if key in recorded_scans or (images and not _is_unavailable(bids_dir, key)):
            orphaned_scans.add(key)
    return orphaned_scans


def find_deleted_visits(
    bids_dir: Path, output_scans: Collection[ScanKey], orphaned_scans: Collection[ScanKey]
) -> set[VisitId]:
    """Return the visits whose `output_scans` are all `orphaned_scans`, and that have no scan in `bids_dir`."""
    visits = {key[:2] for key in orphaned_scans} - {key[:2] for key in output_scans if key not in orphaned_scans}
    images = _list_images(bids_dir, sorted({participant_id for participant_id, _ in visits}))
    scanned_visits = {key[:2] for key, image_names in images.items() if _has_default_suffix(key[2], image_names)}
    return {VisitId(*visit) for visit in visits - scanned_visits}


def describe_orphaned_scans(orphaned_scans: Collection[ScanKey]) -> list[Message]:
    """Return a note that lists `orphaned_scans`, or no note if there are none."""
    if not orphaned_scans:
        return []
    scan_keys = sorted(orphaned_scans)
    template = t"These outputs are ignored, because their scans are no longer in the dataset: {scan_keys:list100}."
    return [Message("orphaned_outputs_ignored", template)]
