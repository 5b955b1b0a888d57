"""The corrections that a scanner applied to an image, as far as its sidecar records them.

dcm2niix copies Siemens's flags to `ImageType` or, for XA software, to `ImageTypeText`, and derives
`NonlinearGradientCorrection` from them. It has no field for GE's PURE and SCIC or for Philips's CLEAR. GE marks a
filtered reconstruction, without naming the filter, by `FILTERED_GEMS` in `ScanOptions`.
"""

import re
from collections.abc import Mapping
from typing import Any

_GRADIENT_KEY = "NonlinearGradientCorrection"
_NOT_APPLIED = "none"
_APPLIED = "applied"  # by a method that the sidecar does not name
# In order of precedence: an image that was corrected in 3D may have both of the first two flags.
_GRADIENT_CORRECTIONS_BY_FLAG = {"DIS3D": "3D", "DIS2D": "2D", "ND": _NOT_APPLIED}
_NORMALISATION_FLAGS = ("NORM", "PURE", "SCIC", "CLEAR")
_STANDARD_IMAGE_TYPE_FLAGS = {"ORIGINAL", "DERIVED", "PRIMARY", "SECONDARY"}


def _parse_flags(value: Any) -> set[str]:
    """Return the upper-case flags of a multi-valued DICOM attribute, which is a list or a delimited string."""
    return set(re.findall(r"\w+", str(value or "").upper()))


def _read_gradient_correction(sidecar: Mapping[str, Any], flags: set[str]) -> str | None:
    """Return the kind of correction. The BIDS field overrules `flags`, since it also covers an offline correction."""
    flagged_kind = next((kind for flag, kind in _GRADIENT_CORRECTIONS_BY_FLAG.items() if flag in flags), None)
    match str(sidecar.get(_GRADIENT_KEY)).casefold():
        case "false":
            return _NOT_APPLIED
        case "true":
            return _APPLIED if flagged_kind in (None, _NOT_APPLIED) else flagged_kind
    return flagged_kind


def _read_intensity_normalisation(flags: set[str]) -> str | None:
    """Return the name of the normalisation. Its absence counts only if `flags` is a scanner's complete list."""
    if name := next((flag for flag in _NORMALISATION_FLAGS if flag in flags), None):
        return name
    # The ImageType of enhanced DICOM has NONE in place of the vendor's flags.
    is_scanner_list = "ORIGINAL" in flags and "NONE" not in flags and not flags <= _STANDARD_IMAGE_TYPE_FLAGS
    return _NOT_APPLIED if is_scanner_list or flags & _GRADIENT_CORRECTIONS_BY_FLAG.keys() else None


def _read_ge_image_filter(scan_options: set[str]) -> str | None:
    if not any(option.endswith("_GEMS") for option in scan_options):
        return None
    return _APPLIED if "FILTERED_GEMS" in scan_options else _NOT_APPLIED


def read_scanner_corrections(sidecar: Mapping[str, Any]) -> dict[str, str]:
    """Return the state of each correction that `sidecar` records, by the name of the correction.

    Examples
    --------
    >>> read_scanner_corrections({"ImageType": ["ORIGINAL", "PRIMARY", "M", "ND", "NORM"]})
    {'NonlinearGradientCorrection': 'none', 'intensity_normalisation': 'NORM'}
    >>> read_scanner_corrections({"EchoTime": 0.003})
    {}
    """
    flags = _parse_flags(sidecar.get("ImageTypeText") or sidecar.get("ImageType"))
    corrections = {
        _GRADIENT_KEY: _read_gradient_correction(sidecar, flags),
        "intensity_normalisation": _read_intensity_normalisation(flags),
        "intensity_filter": _read_ge_image_filter(_parse_flags(sidecar.get("ScanOptions"))),
    }
    return {name: state for name, state in corrections.items() if state}


def list_correction_differences(first: Mapping[str, str], second: Mapping[str, str]) -> list[str]:
    """Return the corrections that differ between two results of `read_scanner_corrections`.

    A correction that either lacks is skipped, and one by an unnamed method matches any method.
    """
    states_by_name = {name: {state, second[name]} for name, state in first.items() if name in second}
    return [
        name
        for name, states in states_by_name.items()
        if len(states) > 1 and (_NOT_APPLIED in states or _APPLIED not in states)
    ]
