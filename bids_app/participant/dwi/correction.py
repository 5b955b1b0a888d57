"""Selection of the method that corrects a visit's susceptibility distortion."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce

import numpy as np

from bids_app.core.errors import DataError
from bids_app.core.imaging.volume import Volume
from bids_app.core.messages import Message
from bids_app.participant.dwi.align import AlignedSeries, align_series
from bids_app.participant.dwi.distortion import (
    DistortionField,
    estimate_distortion_from_reverse,
    estimate_distortion_from_t1w,
)
from bids_app.participant.dwi.encoding import SecondarySeries, resolve_phase_encodings
from bids_app.participant.dwi.fieldmap import FieldMap, estimate_distortion_from_fieldmap, estimate_fieldmap_from_pair
from bids_app.participant.dwi.series import DwiSeries

MIN_T1W_CORRELATION = 0.5
# Returns the tissue fractions of the visit's T1w, or None if it has no usable one. Called only for the t1w method.
TissueLoader = Callable[[], Volume | None]


@dataclass(frozen=True, eq=False)
class DistortionCorrection:
    """The selected method, the reason for it, and the field that it estimated."""

    method: str  # reverse, fieldmap, t1w, qsiprep or none
    reason: Message
    distortion: DistortionField | None = None
    reverse_series: AlignedSeries | None = None  # the opposite series, if the main one was compared with it directly
    reverse_pose: np.ndarray | None = None  # rigid transform from the main series to `reverse_series`
    notes: list[Message] = field(default_factory=list)


def _describe_source(source_name: str) -> Message:
    return Message("distortion_estimated_from_scan", t"estimated with {source_name}")


def _list_opposite_series(secondary_series: list[SecondarySeries]) -> list[AlignedSeries]:
    return [secondary.aligned for secondary in secondary_series if secondary.encoding_relation == "opposite"]


def _correct_from_opposite_series(
    main: AlignedSeries, secondary_series: list[SecondarySeries]
) -> DistortionCorrection | None:
    """Use the oppositely encoded series with the most directions, or return None if there is none."""
    opposite_series = _list_opposite_series(secondary_series)
    if not opposite_series:
        return None
    reverse = max(opposite_series, key=lambda aligned: aligned.series.direction_count)
    distortion, pose = estimate_distortion_from_reverse(main, reverse)
    return DistortionCorrection("reverse", _describe_source(reverse.series.name), distortion, reverse, pose)


def _apply_fieldmap(
    method: str, main: AlignedSeries, fieldmap: FieldMap, readout_time: float, notes: list[Message]
) -> DistortionCorrection | None:
    """Return the correction from `fieldmap`, or None if the images contradict it. Append any note to `notes`."""
    distortion, note = estimate_distortion_from_fieldmap(main, fieldmap, readout_time)
    if note:
        notes.append(note)
    return DistortionCorrection(method, _describe_source(fieldmap.name), distortion) if distortion else None


def _correct_from_references(
    main: AlignedSeries, references: list[DwiSeries], notes: list[Message]
) -> DistortionCorrection | None:
    """Use the b=0 volumes of `references`, appending to `notes`.

    A pair of opposite references is tried first, since they share a contrast that `main` may not have.
    """
    aligned_references = []
    for series in references:
        try:
            aligned_references.append(align_series(series.select_volumes(series.gradients.bvals == 0)))
        except DataError as error:
            reason = str(error)
            notes.append(Message("distortion_reference_excluded", t"{series.name} was left out: {reason}."))
    for index, candidate in enumerate(aligned_references[:-1]):
        first, secondary_series, encoding_notes = resolve_phase_encodings(candidate, aligned_references[index + 1 :])
        for second in _list_opposite_series(secondary_series):
            notes += encoding_notes
            fieldmap, readout_time = estimate_fieldmap_from_pair(first, second, main)
            if correction := _apply_fieldmap("reverse", main, fieldmap, readout_time, notes):
                return correction
    main, secondary_series, encoding_notes = resolve_phase_encodings(main, aligned_references)
    notes += encoding_notes
    return _correct_from_opposite_series(main, secondary_series)


def _correct_from_fieldmaps(
    main: AlignedSeries, fieldmaps: list[FieldMap], notes: list[Message]
) -> DistortionCorrection | None:
    """Use the first of `fieldmaps` that the images do not contradict, appending to `notes`."""
    readout_time = main.series.phase_encoding and main.series.phase_encoding.readout_time
    for fieldmap in fieldmaps:
        if not readout_time:
            notes.append(
                Message(
                    "fieldmap_needs_readout_time",
                    t"{fieldmap.name} was not used, since the sidecar of {main.series.name} must give its "
                    t"PhaseEncodingDirection, and its TotalReadoutTime or EffectiveEchoSpacing in seconds.",
                )
            )
        elif correction := _apply_fieldmap("fieldmap", main, fieldmap, readout_time, notes):
            return correction
    return None


def _correct_from_t1w(
    main: AlignedSeries, load_tissues: TissueLoader, notes: list[Message]
) -> DistortionCorrection | Message:
    """Return the correction against the T1w, or the reason that there is none. Append any note to `notes`."""
    phase_encoding = main.series.phase_encoding
    if phase_encoding is None:
        return Message("distortion_no_phase_encoding", t"the sidecar gives no PhaseEncodingDirection")
    if (tissue_fractions := load_tissues()) is None:
        return Message("distortion_no_t1w", t"the visit has no usable T1w")
    distortion, correlation = estimate_distortion_from_t1w(main, tissue_fractions)
    if correlation < MIN_T1W_CORRELATION:
        return Message("distortion_t1w_mismatch", t"the series does not match the T1w (correlation {correlation:.2f})")
    if not phase_encoding.has_same_axis(distortion.phase_encoding):
        axis_letter = main.series.get_axis_letter(distortion.phase_encoding.direction)
        notes.append(
            Message(
                "phase_axis_overridden_by_t1w",
                t"Relative to the T1w, {main.series.name} is distorted along {axis_letter}, so its sidecar's axis was "
                t"not followed.",
            )
        )
    reason = Message("distortion_estimated_from_t1w", t"estimated against the T1w")
    return DistortionCorrection("t1w", reason, distortion)


def _join_reasons(first_reason: Message, next_reason: Message) -> Message:
    return Message("distortion_methods_unavailable", t"{first_reason}; {next_reason}")


def select_distortion_correction(
    main: AlignedSeries,
    secondary_series: list[SecondarySeries],
    fieldmaps: Sequence[DwiSeries | FieldMap],
    load_tissues: TissueLoader,
    requested_method: str,
) -> DistortionCorrection:
    """Estimate the distortion of `main` by the requested method, or by the first that the data allow.

    Parameters
    ----------
    main : AlignedSeries
        The series to correct.
    secondary_series : list of SecondarySeries
        The visit's other diffusion series.
    fieldmaps : sequence of DwiSeries or FieldMap
        EPI references and measured field maps.
    load_tissues : TissueLoader
        Source of the T1w's tissue fractions.
    requested_method : {"auto", "reverse", "fieldmap", "t1w", "none"}
        "auto" tries the other values in this order.

    Raises
    ------
    DataError
        If `requested_method` names a method that the data do not allow.
    """
    if requested_method == "none":
        return DistortionCorrection("none", Message("distortion_not_requested", t"none was asked for"))
    notes: list[Message] = []
    references = [series for series in fieldmaps if isinstance(series, DwiSeries) and series.has_b0]
    measured_fieldmaps = [fieldmap for fieldmap in fieldmaps if isinstance(fieldmap, FieldMap)]

    def iter_attempts() -> Iterator[DistortionCorrection | Message]:
        if requested_method in ("auto", "reverse"):
            yield (
                _correct_from_opposite_series(main, secondary_series)
                or _correct_from_references(main, references, notes)
                or Message("distortion_no_opposite_series", t"no series has the opposite phase encoding")
            )
        if requested_method in ("auto", "fieldmap"):
            correction = _correct_from_fieldmaps(main, measured_fieldmaps, notes)
            yield correction or Message("distortion_no_fieldmap", t"there is no usable field map")
        if requested_method in ("auto", "t1w"):
            yield _correct_from_t1w(main, load_tissues, notes)

    reasons = []
    for attempt in iter_attempts():
        if isinstance(attempt, DistortionCorrection):
            return replace(attempt, notes=list(dict.fromkeys(notes)))
        reasons.append(attempt)
    if requested_method != "auto":
        summary = f"distortion cannot be corrected by the method {requested_method}: {reasons[0]}."
        # Whatever displays a DataError adds the final full stop.
        raise DataError(" ".join([summary, *map(str, notes)]).removesuffix("."))
    return DistortionCorrection("none", reduce(_join_reasons, reasons), notes=list(dict.fromkeys(notes)))
