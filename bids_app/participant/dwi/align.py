"""Correction of head motion, eddy currents and outlier slices within one diffusion series."""

from dataclasses import dataclass, replace

import numpy as np

from bids_app.core.imaging.sampling import sample_volume
from bids_app.core.imaging.volume import Volume
from bids_app.core.runtime.threads import map_in_threads
from bids_app.participant.dwi import slices
from bids_app.participant.dwi.gradients import GradientTable
from bids_app.participant.dwi.mask import compute_brain_mask, find_signal_voids
from bids_app.participant.dwi.motion import (
    MIN_SHELL_VOLUMES,
    MotionEstimator,
    compute_leave_one_out_weights,
    extract_head_rotations,
    sample_aligned_volumes,
)
from bids_app.participant.dwi.series import DwiSeries, PhaseEncoding


@dataclass(frozen=True, eq=False)
class AlignedSeries:
    """A series with its per-volume transforms and artefact masks. The images are cropped to a box around the brain."""

    series: DwiSeries
    mask: Volume
    transforms: np.ndarray  # (volume, 4, 4): map world points of the first b=0 volume to each volume
    cleaned: Volume  # as acquired, but outlier slices hold predictions, so that interpolation does not propagate them
    outlier_mask: np.ndarray  # (volume, slice)
    stripe_index: np.ndarray  # (volume,), as are the next two; see `slices`
    stripe_residual: np.ndarray
    stripe_depth: np.ndarray
    shell_means: Volume  # one channel per shell, after alignment
    void_mask: np.ndarray  # shaped like `cleaned`: brain voxels without signal

    def sample_signal(self, points: np.ndarray) -> tuple[np.ndarray, GradientTable]:
        """Return the (volume, point) signal at `points` of the first b=0 volume, and the gradients in its frame."""
        rotations = extract_head_rotations(self.transforms, self.series.phase_encoding)
        volumes = [self.cleaned.get_channel(index) for index in range(len(self.transforms))]
        signal = sample_aligned_volumes(volumes, self.transforms, points)
        return signal, self.series.gradients.rotate_to_head_frame(rotations)

    def exclude_volumes(self, volume_mask: np.ndarray) -> AlignedSeries:
        """Mark every slice of the volumes in `volume_mask` as an outlier, so that no fit uses them."""
        return replace(self, outlier_mask=self.outlier_mask | volume_mask[:, None])


def expand_along_slice_axis(values: np.ndarray, slice_axis: int) -> np.ndarray:
    """Reshape (volume, slice) `values` to broadcast against a (volume, i, j, k) array."""
    return np.expand_dims(values, tuple(axis + 1 for axis in range(3) if axis != slice_axis))


def _predict_acquired_volumes(
    estimator: MotionEstimator, image: Volume, shell: np.ndarray, variance_inflation: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the leave-one-out prediction and the brain mask of each volume in `shell`, in its acquired pose."""
    points = image.grid.compute_points()
    transforms = estimator.transforms[shell]
    # Overwritten in place by the predictions, to save memory.
    volumes = sample_aligned_volumes([image.get_channel(index) for index in shell], transforms, points)
    weights = compute_leave_one_out_weights(estimator.series.gradients.vectors[shell], variance_inflation)
    brain_masks = np.empty(volumes.shape, bool)

    def predict_plane(plane: int) -> None:
        volumes[:, plane] = np.tensordot(weights, volumes[:, plane], 1)

    def resample_to_acquired_pose(index: int) -> None:
        stacked = image.with_data(np.stack([volumes[index], estimator.mask.data]))
        volumes[index], coverage = sample_volume(stacked.apply_inverse_affine(np.linalg.inv(transforms[index])), points)
        brain_masks[index] = coverage > 0.9

    map_in_threads(predict_plane, range(image.grid.shape[0]))
    map_in_threads(resample_to_acquired_pose, range(len(shell)))
    return volumes, brain_masks


def align_series(series: DwiSeries, mask: Volume | None = None, verify_phase_axis: bool = True) -> AlignedSeries:
    """Estimate one affine per volume, and detect outlier slices and signal voids.

    Parameters
    ----------
    series : DwiSeries
        The series as acquired.
    mask : Volume, optional
        Brain mask on the grid of `series`. By default it is computed from the images.
    verify_phase_axis : bool
        If true and the eddy currents act along another axis than `series.phase_encoding`, use that axis. The
        result's `series` then has the corrected phase encoding.
    """
    mask = compute_brain_mask(series) if mask is None else mask
    slice_axis = series.slice_axis
    box = mask.grid.compute_bounding_box(mask.find_nonzero_points(), margin_mm=15)
    # The slice axis is not cropped, so that slice indices stay those of the series.
    box = tuple(slice(0, size) if axis == slice_axis else box[axis] for axis, size in enumerate(mask.grid.shape))
    raw = series.image.crop(box)
    mask = mask.crop(box)
    estimator = MotionEstimator(series, mask)
    estimator.initialise_transforms()
    estimator.update_contrast_images(raw, range(len(raw.data)))
    estimator.refine_transforms(use_prediction=False)
    if verify_phase_axis and (eddy_axis := estimator.detect_conflicting_eddy_axis()) is not None:
        phase_encoding = PhaseEncoding.from_axis(raw.grid, eddy_axis, series.phase_encoding)
        return align_series(replace(series, phase_encoding=phase_encoding), verify_phase_axis=False)

    # Outlier slices bias the motion estimate, and motion biases their detection, so the two steps alternate.
    cleaned = raw.with_data(raw.data.copy())
    outlier_mask = np.zeros((len(raw.data), raw.grid.shape[slice_axis]), bool)
    stripe_index, stripe_residual, stripe_depth = np.full((3, len(raw.data)), np.nan)
    variance_inflation = np.ones(len(raw.data))
    for shell in estimator.shells:
        stripe_index[shell] = slices.compute_stripe_index([series.image.data[index] for index in shell], slice_axis)
    for is_last_pass in (False, True):
        for shell in estimator.shells:
            if len(shell) < MIN_SHELL_VOLUMES:
                continue
            predicted, brain_masks = _predict_acquired_volumes(estimator, cleaned, shell, variance_inflation[shell])
            observed = [raw.data[index] for index in shell]
            deviations = slices.SliceDeviations.from_prediction(observed, predicted, brain_masks, slice_axis)
            shell_outliers = deviations.detect_outliers()
            stripe_depth[shell] = deviations.compute_stripe_depth()
            changed = np.flatnonzero((shell_outliers | outlier_mask[shell]).any(1))
            outlier_mask[shell] = shell_outliers
            variance_inflation[shell] = deviations.compute_variance_inflation()
            is_outlier = expand_along_slice_axis(shell_outliers[changed], slice_axis)
            replacement = np.maximum(predicted[changed], 0)
            cleaned.data[shell[changed]] = np.where(is_outlier, replacement, raw.data[shell[changed]])
            estimator.update_contrast_images(cleaned, shell[changed].tolist())
            if is_last_pass:
                predicted *= brain_masks
                expected_index = slices.compute_stripe_index(list(predicted), slice_axis)
                stripe_residual[shell] = slices.compute_stripe_residual(stripe_index[shell], expected_index)
        estimator.refine_transforms(use_prediction=is_last_pass)
    estimator.align_shells(cleaned)

    shell_means = np.stack([estimator.compute_shell_mean(cleaned, shell).data for shell in estimator.shells])
    return AlignedSeries(
        series=series,
        mask=mask,
        transforms=estimator.transforms,
        cleaned=cleaned,
        outlier_mask=outlier_mask,
        stripe_index=stripe_index,
        stripe_residual=stripe_residual,
        stripe_depth=stripe_depth,
        shell_means=cleaned.with_data(shell_means),
        void_mask=find_signal_voids(raw, series.gradients, mask.data),
    )
