"""The status file of each scan, which is written last and records whether, and from what, its outputs were made."""

# pydantic copies mutable defaults, but ruff does not recognise its models through an imported base class.
# ruff: noqa: RUF012

import re
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import pandas as pd
from pydantic import BeforeValidator, PlainSerializer, ValidationError

from bids_app import __version__
from bids_app.core.errors import DataError
from bids_app.core.measures import MODALITY_DEFINITIONS
from bids_app.core.messages import Message
from bids_app.dataset.files import compute_short_digest, read_json, write_json
from bids_app.dataset.layout import VisitId, parse_entities
from bids_app.dataset.migrations.status import migrate_status
from bids_app.dataset.stored_record import StoredRecord, declare_key

type ScanKey = tuple[str, str, str]  # participant_id, session_id (empty if there is none) and modality

STATUS_FORMAT_VERSION = 2
SCANNER_KEYS = ("Manufacturer", "ManufacturersModelName", "MagneticFieldStrength", "DeviceSerialNumber")
SCANNER_SIGNIFICANT_DIGITS = 12  # enough to distinguish numeric serial numbers
_PROTOCOL_RELATIVE_TOLERANCE = 0.03  # a scanner adjusts the parameters of one protocol by up to this fraction
_ORPHAN_RECORD_SUFFIX = "_desc-orphaned_status.json"


def normalise_metadata_values(metadata: dict[str, Any], significant_digits: int) -> dict[str, str]:
    """Return the non-null values of `metadata` as case-folded text, with numbers rounded to `significant_digits`.

    Examples
    --------
    >>> normalise_metadata_values({"Manufacturer": "SIEMENS ", "EchoTime": "0.00298", "FlipAngle": 9.0}, 2)
    {'Manufacturer': 'siemens', 'EchoTime': '0.003', 'FlipAngle': '9'}
    """
    texts = {name: str(value).strip().casefold() for name, value in metadata.items() if value is not None}
    return {
        name: f"{float(text):.{significant_digits}g}" if re.fullmatch(r"\d*\.?\d+", text) else text
        for name, text in texts.items()
    }


def _is_same_protocol_value(first: Any, second: Any) -> bool:
    """Return whether `first` and `second` are equal; numbers and arrays of them to a relative tolerance."""
    try:
        return np.shape(first) == np.shape(second) and np.allclose(
            np.double(first), np.double(second), rtol=_PROTOCOL_RELATIVE_TOLERANCE, atol=0
        )
    except TypeError, ValueError:
        return first == second


def _format_if_message(value: Any) -> Any:
    return str(value) if isinstance(value, Message) else value


# The text of a `Message`. The serialiser formats one that `model_copy` inserted, which validates nothing.
_MessageText = Annotated[str, BeforeValidator(_format_if_message), PlainSerializer(_format_if_message)]


class ProcessingStatus(StoredRecord):
    """The content of a status file, for one scan or for one participant's longitudinal change."""

    format_version: Annotated[int, declare_key("format_version")] = STATUS_FORMAT_VERSION
    version: Annotated[str, declare_key("version")] = __version__  # of parkscan
    status: Annotated[Literal["ok", "failed"], declare_key("status")] = "ok"
    reason: Annotated[_MessageText | None, declare_key("reason")] = None  # the cause of a failure
    notes: Annotated[list[_MessageText], declare_key("notes")] = []
    # For longitudinal change: by session, the code of the reason to omit that session from rates.
    reason_codes: Annotated[dict[str, str], declare_key("reason_codes")] = {}
    qc: Annotated[dict[str, float | None], declare_key("qc")] = {}
    scanner: Annotated[dict[str, Any], declare_key("scanner")] = {}
    protocol: Annotated[dict[str, Any], declare_key("protocol")] = {}
    # From `read_scanner_corrections`. They are not in `protocol`, by which QC rules and saved models identify scans.
    corrections: Annotated[dict[str, str], declare_key("corrections")] = {}
    inputs: Annotated[dict[str, str], declare_key("inputs")] = {}  # SHA-256 by file name
    # The size, mtime and ctime of each large input. It is not hashed again while they are unchanged.
    input_file_stats: Annotated[dict[str, str], declare_key("stamps")] = {}
    settings: Annotated[dict[str, Any], declare_key("settings")] = {}
    methods: Annotated[dict[str, int], declare_key("methods")] = {}  # the version of each stage that the outputs need
    outputs: Annotated[dict[str, str], declare_key("outputs")] = {}  # by role, relative to the output directory
    # After a failure: the last successful status, whose outputs still exist.
    last_good: Annotated[ProcessingStatus | None, declare_key("last_good")] = None

    def compute_scan_digests(self) -> set[str]:
        """Return a short digest of each NIfTI input, which identifies the image whatever its name."""
        return {compute_short_digest(checksum.encode()) for name, checksum in self.inputs.items() if ".nii" in name}

    def list_acquisition_differences(self, other: ProcessingStatus) -> list[str]:
        """Return the scanner and protocol keys whose values differ in `other`. A key that either lacks is skipped."""
        scanner = normalise_metadata_values(self.scanner, SCANNER_SIGNIFICANT_DIGITS)
        other_scanner = normalise_metadata_values(other.scanner, SCANNER_SIGNIFICANT_DIGITS)
        scanner_keys = [key for key in scanner if key in other_scanner and scanner[key] != other_scanner[key]]

        defaults = {"contrast_agent": False}
        protocol = defaults | self.protocol
        other_protocol = defaults | other.protocol
        protocol_keys = [
            key
            for key in protocol
            if key in other_protocol and not _is_same_protocol_value(protocol[key], other_protocol[key])
        ]
        return scanner_keys + protocol_keys

    def is_up_to_date(self, expected: ProcessingStatus, output_directory: Path) -> bool:
        """Return whether the inputs, settings and methods are as `expected`, and `output_directory` has all outputs."""
        return (
            (self.status, self.inputs, self.settings) == (expected.status, expected.inputs, expected.settings)
            and expected.methods.items() <= self.methods.items()
            and all((output_directory / name).is_file() for name in self.outputs.values())
        )


def get_status_path(output_directory: Path, visit: VisitId, modality: str) -> Path:
    """Return the path of a scan's status file in `output_directory`.

    It lies in the modality's BIDS directory. Several modalities may share one, so the file's `desc` entity names any
    `modality` that the directory does not.
    """
    datatype = MODALITY_DEFINITIONS[modality].datatype
    stem = str(visit) if modality == datatype else f"{visit}_desc-{modality}"
    return output_directory / visit.relative_directory / datatype / f"{stem}_status.json"


def read_status(path: Path) -> ProcessingStatus:
    """Read the status file at `path`, which may be in any released format.

    Raises
    ------
    MissingInputError
        If there is no such file.
    DataError
        If the file is damaged, or has a later format.
    """
    document = migrate_status(read_json(path), modality=path.parent.name)
    if (format_version := document.get("format_version")) != STATUS_FORMAT_VERSION:
        raise DataError(
            f"{path} has format {format_version}, but this parkscan reads formats up to "
            f"{STATUS_FORMAT_VERSION}; use the parkscan that wrote it, or run the participant level again"
        )
    try:
        return ProcessingStatus.from_document(document)
    except ValidationError as error:
        raise DataError(f"{path} is damaged; run the participant level again") from error


def write_status(path: Path, status: ProcessingStatus) -> None:
    """Write `status` to `path` atomically."""
    write_json(path, status.to_document())


def find_status_paths(output_directory: Path, participant_patterns: Iterable[str] = ("sub-*",)) -> dict[ScanKey, Path]:
    """Return the sorted status files in `output_directory`, by scan. `participant_patterns` holds ids or globs."""
    datatypes = {definition.datatype for definition in MODALITY_DEFINITIONS.values()}
    patterns = (
        f"{participant_pattern}/{session_pattern}{datatype}/sub-*_status.json"
        for participant_pattern in participant_patterns
        for session_pattern in ("", "ses-*/")
        for datatype in datatypes
    )
    paths = {}
    for path in sorted({path for pattern in patterns for path in output_directory.glob(pattern)}):
        visit = VisitId(*path.relative_to(output_directory).parts[:-2])
        if (modality := parse_entities(path).get("desc", path.parent.name)) in MODALITY_DEFINITIONS:
            paths[visit.participant, visit.session, modality] = path
    return paths


class _OrphanedScan(StoredRecord):
    session_id: Annotated[str, declare_key("session_id")]
    modality: Annotated[str, declare_key("modality")]


class _OrphanRecord(StoredRecord):
    """The scans of one participant that have outputs, but were not in the dataset when it was last read."""

    format_version: Annotated[Literal[1], declare_key("format_version")] = 1
    scans: Annotated[list[_OrphanedScan], declare_key("scans")]


def read_orphan_record(output_directory: Path, participant_patterns: Iterable[str]) -> set[ScanKey]:
    """Return the scans that `output_directory` records as orphaned. `participant_patterns` holds ids or globs."""
    orphaned_scans = set()
    for pattern in participant_patterns:
        for path in output_directory.glob(f"{pattern}/sub-*{_ORPHAN_RECORD_SUFFIX}"):
            try:
                record = _OrphanRecord.from_document(read_json(path))
            except ValidationError as error:
                raise DataError(f"{path} is damaged; delete it, and run the participant level again") from error
            orphaned_scans |= {(path.parent.name, scan.session_id, scan.modality) for scan in record.scans}
    return orphaned_scans


def write_orphan_record(output_directory: Path, participant_id: str, orphaned_scans: Collection[ScanKey]) -> None:
    """Record the `orphaned_scans` of `participant_id`. The caller must hold the participant's lock."""
    scans = [
        _OrphanedScan(session_id=session_id, modality=modality) for _, session_id, modality in sorted(orphaned_scans)
    ]
    path = output_directory / participant_id / f"{participant_id}{_ORPHAN_RECORD_SUFFIX}"
    write_json(path, _OrphanRecord(scans=scans).to_document())


def find_statuses(
    output_directory: Path, participant_patterns: list[str], ignored_scans: Collection[ScanKey] | None = None
) -> dict[tuple[VisitId, str], ProcessingStatus]:
    """Read the status files in `output_directory`, by visit and modality.

    Parameters
    ----------
    output_directory : Path
        The directory that holds the participants' outputs.
    participant_patterns : list of str
        Participant ids or glob patterns.
    ignored_scans : collection of ScanKey, optional
        The scans to skip; by default, those that are recorded as orphaned.
    """
    if ignored_scans is None:
        ignored_scans = read_orphan_record(output_directory, participant_patterns)
    paths = find_status_paths(output_directory, participant_patterns)
    return {
        (VisitId(participant_id, session_id), modality): read_status(path)
        for (participant_id, session_id, modality), path in paths.items()
        if (participant_id, session_id, modality) not in ignored_scans
    }


def read_regional_table(
    output_directory: Path, status: ProcessingStatus, role_suffix: str = "_stats.tsv"
) -> pd.DataFrame:
    """Read the output of the successful `status` whose role ends in `role_suffix`.

    Raises
    ------
    DataError
        If the table is missing or damaged.
    """
    path = output_directory / next(path for role, path in status.outputs.items() if role.endswith(role_suffix))
    try:
        return pd.read_csv(path, sep="\t", dtype={"value": float, "reason": str})
    except (OSError, ValueError) as error:
        raise DataError(f"{path} is missing or damaged; run the participant level again") from error
