"""The stored summary of a group analysis for each participant's page.

The files lie in the analysis's directory, so they are replaced or deleted with it.
"""

import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from bids_app.core.errors import DataError, ParkscanError
from bids_app.dataset import files
from bids_app.dataset.status import ProcessingStatus
from bids_app.report.group_summary import ParticipantGroupSummary, ReferenceRangeRow
from bids_app.report.qc_status import ScanQcSummary

SUMMARY_DIRECTORY = "people"
FORMAT_VERSION = 2
_UNMARKED_FORMAT_VERSION = 2  # of a file without the key format_version
_SUMMARY_ADAPTER = TypeAdapter(ParticipantGroupSummary)
# The stored key of each field, so that renaming a field changes no file.
_QC_SUMMARY_KEYS = {
    "session": "session",
    "modality": "modality",
    "qc_status": "outcome",
    "usage_text": "use",
    "reasons": "reasons",
}
_REFERENCE_ROW_KEYS = {
    "name": "name",
    "phrase": "phrase",
    "unit": "unit",
    "value": "value",
    "reference_range": "usual",
    "z_score": "z",
    "deviation_text": "departure",
}


def compute_input_digest(statuses: Iterable[ProcessingStatus]) -> str:
    """Return a digest that changes with the failure reason, inputs, settings or methods of any of `statuses`."""
    descriptions = sorted(
        json.dumps([status.reason, status.inputs, status.settings, status.methods], sort_keys=True)
        for status in statuses
    )
    return files.compute_short_digest("".join(descriptions).encode())


def _encode_fields(record: object, keys_by_field: Mapping[str, str]) -> dict[str, Any]:
    return {key: getattr(record, field_name) for field_name, key in keys_by_field.items()}


def _decode_fields(content: Mapping[str, Any], keys_by_field: Mapping[str, str]) -> dict[str, Any]:
    return {field_name: content[key] for field_name, key in keys_by_field.items()}


def _serialize_summary(summary: ParticipantGroupSummary) -> dict[str, Any]:
    """Return the content of the JSON file for `summary`."""
    return {
        "format_version": FORMAT_VERSION,
        "made_from": summary.input_digest,
        "verdicts": [_encode_fields(qc_summary, _QC_SUMMARY_KEYS) for qc_summary in summary.qc_summaries],
        "readings": {
            session_id: [_encode_fields(row, _REFERENCE_ROW_KEYS) for row in rows]
            for session_id, rows in summary.reference_rows.items()
        },
        "has_controls": summary.has_controls,
        "previous": summary.previous_participant,
        "following": summary.next_participant,
        "change_digest": summary.change_digest,
    }


def _read_summary(path: Path) -> ParticipantGroupSummary:
    """Read the file `path`, which holds the result of `_serialize_summary`.

    Raises
    ------
    ParkscanError
        If the file is missing or damaged, or has another format version.
    """
    content = files.read_json(path)
    if (format_version := content.get("format_version", _UNMARKED_FORMAT_VERSION)) != FORMAT_VERSION:
        raise DataError(f"{path} has format_version {format_version}; expected {FORMAT_VERSION}")
    try:
        summary = ParticipantGroupSummary(
            input_digest=content["made_from"],
            qc_summaries=[ScanQcSummary(**_decode_fields(row, _QC_SUMMARY_KEYS)) for row in content["verdicts"]],
            reference_rows={
                session_id: [ReferenceRangeRow(**_decode_fields(row, _REFERENCE_ROW_KEYS)) for row in rows]
                for session_id, rows in dict(content["readings"]).items()
            },
            has_controls=content["has_controls"],
            previous_participant=content["previous"],
            next_participant=content["following"],
            change_digest=content.get("change_digest"),
        )
        return _SUMMARY_ADAPTER.validate_python(asdict(summary))
    except (KeyError, TypeError, ValueError) as error:
        raise DataError(f"{path} is damaged; run the group level again") from error


def write_participant_summaries(analysis_directory: Path, summaries: Mapping[str, ParticipantGroupSummary]) -> None:
    """Write one file under `analysis_directory` for each of `summaries`, which are keyed by participant id."""
    for participant_id, summary in summaries.items():
        files.write_json(analysis_directory / SUMMARY_DIRECTORY / f"{participant_id}.json", _serialize_summary(summary))


def list_summarised_participants(analysis_directory: Path) -> set[str]:
    """Return the ids of the participants that have a summary under `analysis_directory`."""
    return {path.stem for path in analysis_directory.glob(f"{SUMMARY_DIRECTORY}/sub-*.json")}


def read_participant_summaries(output_directory: Path, participant_id: str) -> dict[str, ParticipantGroupSummary]:
    """Return the summary of `participant_id` in each finished analysis, by the analysis's name, with `main` first."""
    summaries = {}
    for path in output_directory.glob(f"group/[!.]*/{SUMMARY_DIRECTORY}/{participant_id}.json"):
        try:
            summaries[path.parents[1].name] = _read_summary(path)
        except ParkscanError, OSError:  # the analysis is being replaced, or has another format version
            continue
    return {name: summaries[name] for name in sorted(summaries, key=lambda name: (name != "main", name))}
