"""Validation of each series of a visit, and selection of the main series."""

from dataclasses import dataclass, field

import numpy as np

from bids_app.core.errors import DataError
from bids_app.core.messages import Message
from bids_app.participant.dwi.align import AlignedSeries, align_series
from bids_app.participant.dwi.b0 import attach_missing_b0, drop_mislabelled_b0
from bids_app.participant.dwi.gradient_check import check_gradient_orientation
from bids_app.participant.dwi.gradient_residuals import build_excluded_volume_notes, validate_series_gradients
from bids_app.participant.dwi.gradients import TENSOR_MAX_B, require_tensor_directions
from bids_app.participant.dwi.mask import compute_brain_mask
from bids_app.participant.dwi.series import DwiSeries

_MIN_LOW_B_DIRECTIONS = 12  # for a series at a low b-value to be preferred to any at a high one


@dataclass(frozen=True, eq=False)
class ValidatedSeries:
    """One aligned series, with the results of the tests that need no other series."""

    aligned: AlignedSeries
    rejection_reason: Message | None = None  # if it cannot be fitted; its b=0 volumes may still serve for distortion
    unexplained_fraction: float = np.nan
    gradient_fix: Message | None = None  # if its bvec file appears to be flipped, permuted or rotated
    notes: list[Message] = field(default_factory=list)

    @property
    def series(self) -> DwiSeries:
        return self.aligned.series


def _validate_series(series: DwiSeries) -> ValidatedSeries:
    """Align `series` and test its gradient table. Raise `DataError` if not even its b=0 volumes are usable."""
    if not series.has_b0:
        raise DataError(f"{series.name} has no b=0 volume")
    mask = compute_brain_mask(series)
    series, notes = drop_mislabelled_b0(series, mask)
    aligned = align_series(series, None if notes else mask)  # a dropped volume invalidates the mask
    detected_encoding = aligned.series.phase_encoding
    if series.phase_encoding and detected_encoding and not series.phase_encoding.has_same_axis(detected_encoding):
        axis_letter = series.get_axis_letter(detected_encoding.direction)
        notes.append(
            Message(
                "phase_axis_overridden_by_eddy_currents",
                t"The eddy currents of {series.name} act along {axis_letter}, so its sidecar's axis was not followed.",
            )
        )
    if not series.gradients.can_fit_tensor():
        return ValidatedSeries(aligned, Message("series_too_few_directions", t"it has too few directions"), notes=notes)
    try:
        unexplained_fraction, is_excluded = validate_series_gradients(aligned)
        aligned = aligned.exclude_volumes(is_excluded)
        gradient_fix = check_gradient_orientation(aligned)
    except DataError as error:
        reason = str(error)
        return ValidatedSeries(aligned, Message("series_gradient_table_invalid", t"{reason}"), notes=notes)
    notes += build_excluded_volume_notes(series.name, is_excluded)
    return ValidatedSeries(aligned, None, unexplained_fraction, gradient_fix, notes)


def _compute_priority(series: DwiSeries) -> tuple[bool, bool, int]:
    """Return the sort key for the main series. A high b-value biases the tensor, so it outweighs direction count."""
    gradients = series.gradients[series.gradients.select_tensor_volumes()]
    has_low_b_directions = (
        gradients.compute_shell_bvals()[-1] <= TENSOR_MAX_B
        and np.count_nonzero(gradients.bvals) >= _MIN_LOW_B_DIRECTIONS
    )
    return gradients.can_fit_tensor(), bool(has_low_b_directions), series.direction_count


def validate_visit_series(candidates: list[DwiSeries]) -> tuple[ValidatedSeries, list[ValidatedSeries], list[Message]]:
    """Return the main series among `candidates`, the other usable series, and notes.

    Raises
    ------
    DataError
        If every series with the highest priority is invalid. One with a lower priority never replaces them.
    """
    candidates, notes = attach_missing_b0(candidates)
    require_tensor_directions({series.name: series.gradients for series in candidates})
    results = []
    errors: dict[DwiSeries, Message | str] = {}
    for series in candidates:
        try:
            result = _validate_series(series)
        except DataError as error:
            errors[series] = reason = str(error)
            notes.append(Message("series_unusable", t"{series.name} was left out: {reason}."))
            continue
        results.append(result)
        notes += result.notes
        if result.rejection_reason:
            errors[series] = result.rejection_reason
    max_priority = max(map(_compute_priority, candidates))
    top_candidates = [series for series in candidates if _compute_priority(series) == max_priority]
    eligible_names = {series.name for series in top_candidates if series not in errors}
    if not eligible_names:
        raise DataError(str(errors[top_candidates[0]]))
    eligible_results = [result for result in results if result.series.name in eligible_names]
    main = min(eligible_results, key=lambda result: bool(result.gradient_fix))
    return main, [result for result in results if result is not main], notes
