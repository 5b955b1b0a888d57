"""Selection of the series of a visit that are fitted together, and their resampling in a single interpolation."""

from dataclasses import dataclass, replace

import numpy as np

from bids_app.core.imaging.filters import inpaint_holes
from bids_app.core.imaging.morphology import erode_mask
from bids_app.core.imaging.sampling import sample_nearest, sample_volume
from bids_app.core.imaging.volume import Volume, apply_affine
from bids_app.core.messages import Message
from bids_app.core.runtime.threads import map_in_threads
from bids_app.participant.dwi.align import AlignedSeries, expand_along_slice_axis
from bids_app.participant.dwi.correction import DistortionCorrection
from bids_app.participant.dwi.denoise import denoise_if_valid
from bids_app.participant.dwi.distortion import DistortionField, register_rigid
from bids_app.participant.dwi.encoding import EncodingRelation, SecondarySeries
from bids_app.participant.dwi.gradient_residuals import CORE_EROSION_MM, is_tensor_consistent
from bids_app.participant.dwi.gradients import GradientTable
from bids_app.participant.dwi.motion import extract_head_rotations
from bids_app.participant.dwi.screening import ValidatedSeries

_MAX_COMPARED_VOXELS = 20_000


@dataclass(frozen=True, eq=False)
class CorrectedSeries:
    """A series to fit, with the transforms that relate it to the undistorted space of the main series."""

    aligned: AlignedSeries
    pose: np.ndarray  # rigid transform from the main series' first b=0 volume to that of this series
    distortion: DistortionField | None
    displacement_scale: float = 1  # its displacement, as a multiple of the main series'
    signal_scale: float = 1  # compensates for a difference in receiver gain

    @property
    def gradients(self) -> GradientTable:
        """The gradients relative to the head, in the space of the main series."""
        series = self.aligned.series
        return series.gradients.rotate_to_head_frame(
            extract_head_rotations(self.aligned.transforms @ self.pose, series.phase_encoding)
        )

    def resample_signal(
        self, points: np.ndarray, volume_mask: np.ndarray | None = None, mask_invalid: bool = True
    ) -> np.ndarray:
        """Return the (volume, point) signal at undistorted `points`, composing all transforms before interpolating.

        Parameters
        ----------
        points : ndarray, shape (3, point)
            World coordinates in mm, in the undistorted space of the main series.
        volume_mask : ndarray of bool, optional
            The volumes to resample. By default, all.
        mask_invalid : bool
            If true, return NaN for a point outside the field of view, in an outlier slice or in a signal void.
        """
        aligned = self.aligned
        grid = aligned.cleaned.grid
        jacobian = np.ones(1, np.float32)
        if self.distortion is not None:
            points, jacobian = self.distortion.displace_points(points, self.displacement_scale)
        volume_indices = range(len(aligned.transforms)) if volume_mask is None else np.flatnonzero(volume_mask).tolist()
        signal = np.empty((len(volume_indices), points.shape[1]), np.float32)

        def resample_row(row_index: int) -> None:
            row = signal[row_index]
            volume_index = volume_indices[row_index]
            transform = aligned.transforms[volume_index] @ self.pose
            image = aligned.cleaned.get_channel(volume_index)
            void_mask = aligned.void_mask[volume_index]
            source_points = apply_affine(transform, points)
            has_voids = mask_invalid and void_mask.any()
            if has_voids:  # their edges would cause ringing under cubic interpolation
                image = inpaint_holes(image, void_mask, grid.zooms)
            row[:] = sample_volume(image, source_points, "cubic", extend_edges=True)
            row *= jacobian * np.float32(self.signal_scale * np.linalg.det(transform))
            if mask_invalid:
                slice_position = apply_affine(np.linalg.inv(grid.affine), source_points)[aligned.series.slice_axis]
                slice_indices = np.rint(slice_position).astype(int)
                is_outlier = np.take(aligned.outlier_mask[volume_index], slice_indices, mode="clip")
                row[is_outlier | ~grid.contains(source_points)] = np.nan
            if has_voids:
                row[sample_nearest(image.with_data(void_mask), source_points)] = np.nan

        map_in_threads(resample_row, range(len(volume_indices)))
        return signal

    def denoise_signal(self) -> tuple[CorrectedSeries, Message | None]:
        """Return the denoised series and None or, if MP-PCA is not valid, the unchanged series and the reason."""
        outlier_mask = expand_along_slice_axis(self.aligned.outlier_mask, self.aligned.series.slice_axis)
        image, skip_reason = denoise_if_valid(self.aligned.cleaned, self.aligned.mask, outlier_mask)
        return replace(self, aligned=replace(self.aligned, cleaned=image)), skip_reason


def _get_incompatibility_reason(
    main: ValidatedSeries, other: ValidatedSeries, relation: EncodingRelation, correction: DistortionCorrection
) -> Message | None:
    """Return the reason that `other` cannot be fitted with `main`, or None if there is none."""
    if other.rejection_reason:
        return other.rejection_reason
    if main.gradient_fix or other.gradient_fix:
        return Message("series_gradient_table_suspect", t"the gradient table of one of the two looks wrong")
    if not np.allclose(np.sort(main.series.file_grid.zooms), np.sort(other.series.file_grid.zooms), rtol=0.01):
        return Message("series_voxel_size_differs", t"its voxel size differs")
    if not main.series.has_same_echo_time(other.series):
        return Message("series_echo_time_differs", t"its echo time differs")
    if relation == "different" or (relation == "opposite" and correction.reverse_series is None):
        return Message("series_distortion_differs", t"it is distorted differently, and that was not corrected")
    return None


def _register_secondary_series(
    secondary: SecondarySeries, main: AlignedSeries, correction: DistortionCorrection
) -> CorrectedSeries:
    """Register `secondary` rigidly to the series with the same distortion: `main`, or the reverse series."""
    aligned = secondary.aligned
    reference = main
    pose = np.eye(4)
    displacement_scale = 1.0
    if secondary.encoding_relation == "opposite" and correction.reverse_series and correction.distortion:
        reference = correction.reverse_series
        pose = np.asarray(correction.reverse_pose)
        displacement_scale = -correction.distortion.phase_encoding.compute_readout_ratio(aligned.series.phase_encoding)
    if aligned is not reference:
        fixed = reference.shell_means.get_channel(0)
        moving = aligned.shell_means.get_channel(0)
        pose = register_rigid(fixed, reference.mask, moving, np.eye(4)) @ pose
    return CorrectedSeries(aligned, pose, correction.distortion, displacement_scale)


def _match_signal_scale(
    secondary: CorrectedSeries, main: CorrectedSeries, brain_mask: Volume
) -> CorrectedSeries | None:
    """Scale `secondary` to the b=0 signal of `main`. Return None if a single tensor does not fit both series."""
    points = erode_mask(brain_mask, CORE_EROSION_MM).find_nonzero_points()
    points = points[:, :: points.shape[1] // _MAX_COMPARED_VOXELS + 1]
    pair = main, secondary
    signals = [series.resample_signal(points) for series in pair]
    b0_signals = [signal[np.argmin(series.gradients.bvals)] for signal, series in zip(signals, pair, strict=True)]
    is_in_both = np.isfinite(b0_signals).all(0)
    if not is_in_both.any():
        return None
    scale = float(b0_signals[0][is_in_both].sum() / b0_signals[1][is_in_both].sum())
    signal = np.concatenate([signals[0], scale * signals[1]])
    gradients = GradientTable.concatenate([series.gradients for series in pair])
    is_valid = np.concatenate([~series.aligned.outlier_mask.any(1) for series in pair])
    is_consistent = is_tensor_consistent(signal[is_valid], gradients[is_valid])
    return replace(secondary, signal_scale=scale) if is_consistent else None


def select_series_to_fit(
    main: ValidatedSeries,
    others: list[ValidatedSeries],
    secondary_series: list[SecondarySeries],
    correction: DistortionCorrection,
    brain_mask: Volume,
) -> tuple[list[CorrectedSeries], list[Message]]:
    """Return the series to fit, with `main` first, and a note on each of `others` that is excluded.

    `secondary_series` holds the same series as `others`, in the same order, with their phase encodings resolved.
    """
    selected_series = [CorrectedSeries(main.aligned, np.eye(4), correction.distortion)]
    notes = []
    for other, secondary in zip(others, secondary_series, strict=True):
        reason = _get_incompatibility_reason(main, other, secondary.encoding_relation, correction)
        if reason is None:
            registered = _register_secondary_series(secondary, main.aligned, correction)
            if scaled := _match_signal_scale(registered, selected_series[0], brain_mask):
                selected_series.append(scaled)
                continue
            reason = Message("series_tensor_inconsistent", t"one tensor does not fit the two")
        notes.append(
            Message("series_not_combined", t"{other.series.name} was not fitted with {main.series.name}: {reason}.")
        )
    return selected_series, notes
