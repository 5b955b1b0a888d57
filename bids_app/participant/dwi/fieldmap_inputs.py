"""Selection and reading of the scans that serve only to correct susceptibility distortion."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from bids_app.core.errors import DataError
from bids_app.core.imaging.volume import Volume
from bids_app.core.messages import Message
from bids_app.dataset.images import read_volumes
from bids_app.dataset.layout import BidsScan, parse_entities
from bids_app.participant.dwi.inputs import describe_skipped_file, parse_positive_number, read_dwi_series
from bids_app.participant.dwi.series import DwiSeries

if TYPE_CHECKING:  # it imports the pipeline, which a run without pending jobs must not load
    from bids_app.participant.dwi.fieldmap import FieldMap

# The suffixes of the primary images of each method. Magnitude and phase2 images accompany a primary image.
_PRIMARY_SUFFIXES = {"reverse": ("epi", "sbref"), "fieldmap": ("fieldmap", "phasediff", "phase1")}
_MAGNITUDE_SUFFIXES = ("magnitude", "magnitude1", "magnitude2")
_FUNCTIONAL_ACQUISITION_LABELS = ("bold", "fmri", "func")
_HERTZ_PER_UNIT = {"hz": 1.0, "rad/s": 1 / (2 * np.pi), "t": 42.577e6}  # the last is the proton's gyromagnetic ratio
_PHASE_FULL_SCALES = (2048, 1000 * np.pi, 4096, 8192, 16384, 32768, 65536)  # of phase that is stored as integers
_DEFAULT_PHASE_FULL_SCALE = 4096
_MAX_PHASE_RADIANS = 2.02 * np.pi  # an image with a larger value is not in radians
_MAX_ECHO_TIME_DIFFERENCE = 0.05  # s; a larger one was given in milliseconds


def _as_string_list(value: Any) -> list[str]:
    return [str(item) for item in (value if isinstance(value, list) else [value]) if item]


def _read_metadata_or_empty(scan: BidsScan) -> dict[str, Any]:
    """Return the sidecar of `scan`, or {} if it is malformed. That error is reported when the scan is read."""
    try:
        return scan.read_metadata()
    except DataError:
        return {}


def _find_sibling(scan: BidsScan, candidates: Sequence[BidsScan], *suffixes: str) -> BidsScan | None:
    """Return the one of `candidates` that has the entities of `scan` and the earliest of `suffixes`."""
    entities = parse_entities(scan.path)
    siblings = {candidate.suffix: candidate for candidate in candidates if parse_entities(candidate.path) == entities}
    return next((siblings[suffix] for suffix in suffixes if suffix in siblings), None)


def select_fieldmaps(
    scans: Sequence[BidsScan], fieldmaps: Sequence[BidsScan], distortion: str = "auto"
) -> list[BidsScan]:
    """Select the files that may correct the distortion of a visit's diffusion series.

    Parameters
    ----------
    scans : sequence of BidsScan
        The diffusion series.
    fieldmaps : sequence of BidsScan
        The visit's images that match `FIELDMAP_QUERY`. Those intended for other scans, such as fMRI, are omitted.
    distortion : str
        The value of `--distortion`.

    Returns
    -------
    list of BidsScan
        The primary images, followed by their magnitude and phase2 images.
    """
    series_names = {scan.path.name for scan in scans}
    series_field_ids = {
        field_id
        for scan in scans
        for key in ("B0FieldSource", "B0FieldIdentifier")
        for field_id in _as_string_list(_read_metadata_or_empty(scan).get(key))
    }
    sbref_count = sum(fieldmap.suffix == "sbref" for fieldmap in fieldmaps)

    def is_intended_for_series(fieldmap: BidsScan) -> bool:
        if fieldmap.suffix == "sbref":  # a series' only single-band reference has the same distortion as the series
            return sbref_count > 1 or _find_sibling(fieldmap, scans, "dwi") is None
        metadata = _read_metadata_or_empty(fieldmap)
        field_ids = _as_string_list(metadata.get("B0FieldIdentifier"))
        if field_ids and series_field_ids:
            return not series_field_ids.isdisjoint(field_ids)
        if targets := _as_string_list(metadata.get("IntendedFor")):
            return any(Path(target).name in series_names for target in targets)
        acquisition_label = parse_entities(fieldmap.path).get("acq", "").lower()
        return not field_ids and acquisition_label not in _FUNCTIONAL_ACQUISITION_LABELS

    requested_suffixes = [
        suffix
        for method, suffixes in _PRIMARY_SUFFIXES.items()
        if distortion in ("auto", method)
        for suffix in suffixes
    ]
    primary_scans = [scan for scan in fieldmaps if scan.suffix in requested_suffixes and is_intended_for_series(scan)]
    companion_scans = [
        companion
        for scan in primary_scans
        if scan.suffix in _PRIMARY_SUFFIXES["fieldmap"]
        for suffixes in (_MAGNITUDE_SUFFIXES, ("phase2",))
        if (companion := _find_sibling(scan, fieldmaps, *suffixes))
    ]
    return [*primary_scans, *dict.fromkeys(companion_scans)]


def convert_phase_to_radians(phase: Volume) -> Volume:
    """Scale `phase`, which scanners store as integers from -n to n or from 0 to n, to radians."""
    min_value = float(phase.data.min())
    max_magnitude = float(np.abs(phase.data).max())
    if max_magnitude < _MAX_PHASE_RADIANS:
        return phase
    # The phase of background noise spans the full range, so the maximum identifies n.
    full_scale = next(
        (scale for scale in _PHASE_FULL_SCALES if 0.97 * scale < max_magnitude < 1.001 * scale),
        max(max_magnitude, _DEFAULT_PHASE_FULL_SCALE),
    )
    return phase.with_data(np.pi * (phase.data / full_scale if min_value < 0 else 2 * phase.data / full_scale - 1))


def build_fieldmap(name: str, image: Volume, magnitude: Volume, metadata: Mapping[str, Any]) -> FieldMap:
    """Build the field map `name` from `image` and its `magnitude` image.

    `image` is a field if the sidecar `metadata` has `Units` of Hz, rad/s or T, and otherwise the phase difference
    between `EchoTime1` and `EchoTime2`.

    Raises
    ------
    DataError
        If `metadata` has neither such units nor two distinct echo times in seconds.
    """
    from bids_app.participant.dwi.fieldmap import FieldMap

    units = str(metadata.get("Units")).strip().lower()
    if units in _HERTZ_PER_UNIT:
        return FieldMap.from_hertz(name, image.with_data(image.data * _HERTZ_PER_UNIT[units]), magnitude)
    echo_time_1 = parse_positive_number(metadata.get("EchoTime1"))
    echo_time_2 = parse_positive_number(metadata.get("EchoTime2"))
    if not (echo_time_1 and echo_time_2 and 0 < abs(echo_time_2 - echo_time_1) < _MAX_ECHO_TIME_DIFFERENCE):
        raise DataError(
            f"the sidecar of {name} must give two different echo times in seconds, or Units of Hz, rad/s or T"
        )
    return FieldMap.from_phase_difference(name, convert_phase_to_radians(image), echo_time_2 - echo_time_1, magnitude)


def _read_first_volume(scan: BidsScan) -> Volume:
    return read_volumes(scan.path).get_channel(0)


def _read_fieldmap(scan: BidsScan, candidates: Sequence[BidsScan]) -> FieldMap:
    """Read the field map whose primary image is `scan`, and whose other images are among `candidates`."""
    if (magnitude_scan := _find_sibling(scan, candidates, *_MAGNITUDE_SUFFIXES)) is None:
        raise DataError("it has no magnitude image, which is needed to register and validate it")
    image = _read_first_volume(scan)
    metadata = scan.read_metadata()
    if scan.suffix == "phase1":
        phase2_scan = _find_sibling(scan, candidates, "phase2")
        if phase2_scan is None or (phase2 := _read_first_volume(phase2_scan)).data.shape != image.data.shape:
            raise DataError("it has no phase2 image of the same size")
        phase_difference = convert_phase_to_radians(phase2).data - convert_phase_to_radians(image).data
        image = image.with_data(np.angle(np.exp(1j * phase_difference)))  # wrapped to (-pi, pi]
        metadata = {"EchoTime1": metadata.get("EchoTime"), "EchoTime2": phase2_scan.read_metadata().get("EchoTime")}
    return build_fieldmap(scan.path.name, image, _read_first_volume(magnitude_scan), metadata)


def read_fieldmaps(scans: Sequence[BidsScan], b0_threshold: float) -> tuple[list[DwiSeries | FieldMap], list[Message]]:
    """Read the `scans` from `select_fieldmaps`, and return the valid ones, with a note on each invalid one."""
    fieldmaps: list[DwiSeries | FieldMap] = []
    notes = []
    for scan in scans:
        try:
            if scan.suffix in _PRIMARY_SUFFIXES["reverse"]:
                series, _ = read_dwi_series(scan, b0_threshold)
                fieldmaps.append(series)
            elif scan.suffix in _PRIMARY_SUFFIXES["fieldmap"]:
                fieldmaps.append(_read_fieldmap(scan, scans))
        except DataError as error:
            notes.append(describe_skipped_file(scan.path.name, str(error)))
    return fieldmaps, notes
