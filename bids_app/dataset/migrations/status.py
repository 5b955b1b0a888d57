"""Conversion of a scan's status file from earlier formats."""

import re
from typing import Any

# The version of each stage in format 1, by modality. Format 2 has the same modalities and stages.
FORMAT_1_METHODS = {
    "anat": {"tissues": 1, "thickness": 1, "planimetry": 1, "smoothness": 1},
    "dwi": {"diffusion": 1},
}
_FORMAT_2_DUPLICATE_NOTE = re.compile(r"From \S+ to (?P<session_id>\S+), the T1w is a copy of ")


def _add_reason_codes(content: dict[str, Any]) -> dict[str, Any]:
    """Add `reason_codes` to a status of 0.2.0, which recorded a duplicate scan only in the text of a note."""
    if "reason_codes" in content or not isinstance(notes := content.get("notes"), list):
        return content
    matches = filter(None, (_FORMAT_2_DUPLICATE_NOTE.match(str(note)) for note in notes))
    reason_codes = {match["session_id"]: "change_scan_is_duplicate" for match in matches}
    return content | {"reason_codes": reason_codes} if reason_codes else content


def migrate_status(content: dict[str, Any], modality: str) -> dict[str, Any]:
    """Convert a scan's status file to the current format.

    Parameters
    ----------
    content : dict
        The parsed status file. It is returned unchanged unless an earlier release wrote it.
    modality : str
        The scan's modality, which determines the stages to record under `methods`.
    """
    if content.get("format_version") == 2:
        return _add_reason_codes(content)
    if content.get("format_version") != 1:
        return content
    methods = dict(FORMAT_1_METHODS.get(modality, {}))
    if isinstance(protocol := content.get("protocol"), dict) and protocol.get("distortion") == "t1w":
        methods["tissues"] = 1
    upgraded = content | {"format_version": 2, "methods": methods}
    if isinstance(last_good := content.get("last_good"), dict):
        upgraded["last_good"] = migrate_status(last_good, modality)
    return upgraded
