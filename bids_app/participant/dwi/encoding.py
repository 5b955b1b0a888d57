"""Inference of the relation between two series' phase encodings from the images, regardless of their sidecars.

A displacement field along any axis explains part of the difference between two images. One axis explains far more than
the other two only if the images were encoded in opposite directions.
"""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from bids_app.core.imaging.filters import smooth_to_resolution
from bids_app.core.imaging.morphology import dilate_mask
from bids_app.core.imaging.sampling import sample_volume
from bids_app.core.imaging.volume import Volume, apply_affine
from bids_app.core.messages import Message
from bids_app.participant.dwi.align import AlignedSeries, align_series
from bids_app.participant.dwi.distortion import DistortionField, register_rigid, register_rigid_across_phase_axis
from bids_app.participant.dwi.series import PhaseEncoding
from bids_app.participant.dwi.unwarp import DisplacementModel

_VOXEL_MM = 4.0
_OPPOSITE_MODEL = DisplacementModel(displacement_scale=-1, smoothness_penalty=0.1)
# The residual of the best axis over that of the second best. Opposite series give under 0.4, and repeats of one
# encoding over 0.55. The limit is looser where the sidecars also give opposite encodings.
_MAX_RESIDUAL_RATIO = 0.45
_MAX_RESIDUAL_RATIO_WITH_SIDECARS = 0.8
_MIN_DISPLACEMENT_STD_MM = 0.3  # over the brain; under this there is nothing to correct
_MAX_ALIKE_DISPLACEMENT_STD_MM = 0.75  # a head rotation of 20° between two series gives 0.5
_MIN_BRAIN_OVERLAP = 0.5

type EncodingRelation = Literal["alike", "opposite", "different"]


@dataclass(frozen=True, eq=False)
class SecondarySeries:
    """Another series of the visit, and the relation of its distortion to that of the main series."""

    aligned: AlignedSeries
    encoding_relation: EncodingRelation


def _fit_candidate_axes(main: AlignedSeries, other: AlignedSeries) -> tuple[np.ndarray, np.ndarray] | None:
    """Undistort the pair along each voxel axis, as if they were encoded oppositely.

    Return each axis's mean squared residual and displacement SD in mm, or None if the series overlap too little.
    """
    grid = main.mask.grid.with_spacing(_VOXEL_MM)
    points = grid.compute_points()
    main_b0 = main.shell_means.get_channel(0)
    other_b0 = other.shell_means.get_channel(0)
    initial_pose = register_rigid(main_b0, main.mask, other_b0, np.eye(4))
    brain_mask = Volume(sample_volume(main.mask, points) > 0.5, grid.affine)
    dilated_mask = dilate_mask(brain_mask, 8).data
    other_b0 = smooth_to_resolution(other_b0, _VOXEL_MM)
    downsampled = sample_volume(smooth_to_resolution(main_b0, _VOXEL_MM), points, extend_edges=True)
    fixed = brain_mask.with_data(downsampled[None] / downsampled[dilated_mask].mean())
    if other_b0.grid.contains(apply_affine(initial_pose, brain_mask.find_nonzero_points())).mean() < _MIN_BRAIN_OVERLAP:
        return None

    def resample_other(pose: np.ndarray) -> tuple[Volume, np.ndarray]:
        other_points = apply_affine(pose, points)
        overlap_mask = dilated_mask & other_b0.grid.contains(other_points, margin_voxels=0)
        values = sample_volume(other_b0, other_points, extend_edges=True)
        gain_ratio = fixed.data[0][overlap_mask].sum() / values[overlap_mask].sum()
        return brain_mask.with_data(values[None] * gain_ratio), overlap_mask

    scale = _OPPOSITE_MODEL.displacement_scale
    residuals, displacement_stds = np.empty((2, 3))
    for axis in range(3):
        phase_encoding = PhaseEncoding(grid.affine[:3, axis] / _VOXEL_MM, is_sign_known=False)
        distortion = DistortionField.create_identity(grid, phase_encoding)
        moving, overlap_mask = resample_other(initial_pose)
        distortion = distortion.refit_field(fixed, moving.data, _OPPOSITE_MODEL, overlap_mask, (8, 4))
        pose = initial_pose @ register_rigid_across_phase_axis(distortion, fixed, brain_mask, moving, scale)
        moving, overlap_mask = resample_other(pose)
        distortion = distortion.refit_field(fixed, moving.data, _OPPOSITE_MODEL, overlap_mask, (2,))
        difference = distortion.correct_image(fixed).data - distortion.correct_image(moving, scale).data
        residuals[axis] = np.mean(difference[0][overlap_mask] ** 2)
        displacement_stds[axis] = distortion.displacement_mm.data[brain_mask.data].std()
    return residuals, displacement_stds


def compare_encodings(main: AlignedSeries, other: AlignedSeries) -> tuple[EncodingRelation, int]:
    """Return the relation of `other` to `main` and, if it is opposite, the voxel axis of `main` that it lies along."""
    axis_fits = _fit_candidate_axes(main, other)
    if axis_fits is None:
        return "different", 0
    residuals, displacement_stds = axis_fits
    best_axis, second_axis = np.argsort(residuals)[:2].tolist()
    main_encoding = main.series.phase_encoding
    other_encoding = other.series.phase_encoding
    sidecar_polarity = main_encoding.compare_polarity(other_encoding) if main_encoding and other_encoding else None
    is_supported_by_sidecars = (
        main_encoding is not None
        and sidecar_polarity == -1
        and main.mask.grid.find_closest_axis(main_encoding.direction) == best_axis
    )
    # Two readout times with one polarity also differ along one axis, but the undistorted image is not between them.
    has_other_readout_time = (
        main_encoding is not None
        and sidecar_polarity == 1
        and not np.isclose(main_encoding.compute_readout_ratio(other_encoding), 1, atol=0.05)
    )
    max_ratio = _MAX_RESIDUAL_RATIO_WITH_SIDECARS if is_supported_by_sidecars else _MAX_RESIDUAL_RATIO
    displacement_std = displacement_stds[best_axis]
    if displacement_std > _MIN_DISPLACEMENT_STD_MM and residuals[best_axis] < max_ratio * residuals[second_axis]:
        return "different" if has_other_readout_time else "opposite", best_axis
    is_alike = displacement_std < _MAX_ALIKE_DISPLACEMENT_STD_MM and sidecar_polarity != 0
    return "alike" if is_alike else "different", best_axis


def _replace_phase_encoding(aligned: AlignedSeries, phase_encoding: PhaseEncoding) -> AlignedSeries:
    """Set `phase_encoding`, and realign the series if its axis has changed, since eddy currents act along it."""
    series = replace(aligned.series, phase_encoding=phase_encoding)
    previous_encoding = aligned.series.phase_encoding
    if series.direction_count and not (previous_encoding and previous_encoding.has_same_axis(phase_encoding)):
        return align_series(series, verify_phase_axis=False).exclude_volumes(aligned.outlier_mask.all(1))
    return replace(aligned, series=series)


def resolve_phase_encodings(
    main: AlignedSeries, others: list[AlignedSeries]
) -> tuple[AlignedSeries, list[SecondarySeries], list[Message]]:
    """Return `main` and `others` with the phase encodings that the images show, and notes on conflicting sidecars."""
    comparisons = [compare_encodings(main, other) for other in others]
    sidecar_encoding = main.series.phase_encoding
    grid = main.mask.grid
    phase_axis = next((axis for relation, axis in comparisons if relation == "opposite"), None)
    if phase_axis is not None and not (
        sidecar_encoding and grid.find_closest_axis(sidecar_encoding.direction) == phase_axis
    ):
        main = _replace_phase_encoding(main, PhaseEncoding.from_axis(grid, phase_axis, sidecar_encoding))

    main_encoding = main.series.phase_encoding
    secondary_series = []
    notes = []
    for other, (relation, axis) in zip(others, comparisons, strict=True):
        other_encoding = other.series.phase_encoding
        are_sidecars_opposite = sidecar_encoding is not None and sidecar_encoding.compare_polarity(other_encoding) < 0
        if relation == "opposite" and axis != phase_axis:
            relation = "different"
        if relation == "opposite" and main_encoding:
            readout_time = other_encoding.readout_time if other_encoding else None
            opposite_encoding = PhaseEncoding(-main_encoding.direction, main_encoding.is_sign_known, readout_time)
            other = _replace_phase_encoding(other, opposite_encoding)
            if not (are_sidecars_opposite and main_encoding is sidecar_encoding):
                axis_letter = main.series.get_axis_letter(main_encoding.direction)
                notes.append(
                    Message(
                        "opposite_encoding_not_in_sidecars",
                        t"The images show {main.series.name} and {other.series.name} to be encoded oppositely along "
                        t"{axis_letter}; no sidecar says so.",
                    )
                )
        elif are_sidecars_opposite:
            notes.append(
                Message(
                    "opposite_encoding_not_in_images",
                    t"The sidecars give {main.series.name} and {other.series.name} opposite phase encodings, but the "
                    t"images do not show that.",
                )
            )
        secondary_series.append(SecondarySeries(other, relation))
    return main, secondary_series, notes
