"""Estimation of susceptibility distortion from an opposite phase encoding or from the same visit's T1w."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from bids_app.core.imaging.affine import (
    RIGID_GENERATORS,
    PointSamples,
    fit_affine,
    fit_affine_multistart,
    make_rotation,
    sample_mask_points,
)
from bids_app.core.imaging.filters import normalise_by_local_mean, smooth_to_resolution, smooth_volume
from bids_app.core.imaging.morphology import dilate_mask, erode_mask
from bids_app.core.imaging.sampling import sample_volume
from bids_app.core.imaging.volume import Grid, Volume, apply_affine, make_translation
from bids_app.core.runtime.threads import map_in_threads
from bids_app.participant.dwi.align import AlignedSeries
from bids_app.participant.dwi.series import PhaseEncoding
from bids_app.participant.dwi.unwarp import MAX_DISPLACEMENT_GRADIENT, DisplacementModel, fit_displacement

_REVERSE_SMOOTHNESS_PENALTY = 0.03
# A synthetic image is only approximate, so its smoothness penalty is higher.
_T1W_MODEL = DisplacementModel(displacement_scale=0.0, smoothness_penalty=0.5, is_jacobian_modulated=False)
# Another axis overrides the sidecar's if its mismatch with the T1w (1 - correlation) is under this fraction of the
# sidecar axis's. The true axis gives under 0.85.
_MAX_OVERRIDE_MISMATCH_RATIO = 0.93
_LOCAL_MEAN_SIGMA_MM = 8


@dataclass(frozen=True, eq=False)
class DistortionField:
    """The displacement of each point's signal along `phase_encoding.direction`, on the grid of the main series."""

    displacement_mm: Volume
    phase_encoding: PhaseEncoding

    @classmethod
    def create_identity(cls, grid: Grid, phase_encoding: PhaseEncoding) -> DistortionField:
        return cls(Volume(np.zeros(grid.shape, np.float32), grid.affine), phase_encoding)

    def displace_points(self, points: np.ndarray, displacement_scale: float = 1.0) -> tuple[np.ndarray, np.ndarray]:
        """Return where the signal of undistorted `points` was recorded, and the Jacobian that corrects its intensity.

        `points` has shape (3, ...), in world mm. `displacement_scale` multiplies the field: -1 for an opposite series.
        """
        grid = self.displacement_mm.grid
        direction = np.multiply.outer(self.phase_encoding.direction, np.ones(points.shape[1:])).astype(np.float32)
        step_mm = grid.zooms[grid.find_closest_axis(self.phase_encoding.direction)]
        backward, shift, forward = (
            sample_volume(self.displacement_mm, points + offset * direction, extend_edges=True)
            for offset in (-step_mm, 0, step_mm)
        )
        slope = np.clip(displacement_scale * (forward - backward) / (2 * step_mm), -MAX_DISPLACEMENT_GRADIENT, 3)
        return points + np.float32(displacement_scale) * shift * direction, (1 + slope).astype(np.float32)

    def correct_image(self, image: Volume, displacement_scale: float = 1.0) -> Volume:
        """Undistort `image` on its own grid, with Jacobian modulation."""
        points, jacobian = self.displace_points(image.grid.compute_points(), displacement_scale)
        return image.with_data(sample_volume(image, points, extend_edges=True) * jacobian)

    def refit_field(
        self, first: Volume, second: np.ndarray, model: DisplacementModel, mask: np.ndarray, sigmas_mm: tuple
    ) -> DistortionField:
        """Run `fit_displacement`, whose parameters these are, starting from this field."""
        axis = first.grid.find_closest_axis(self.phase_encoding.direction)
        mm_per_voxel = float(first.affine[:3, axis] @ self.phase_encoding.direction)
        field = fit_displacement(first, second, model, axis, mask, sigmas_mm, self.displacement_mm.data / mm_per_voxel)
        return DistortionField(first.with_data(field * mm_per_voxel), self.phase_encoding)


def _normalise_shell_means(aligned: AlignedSeries, shell_count: int) -> Volume:
    """Return the mean images of the first `shell_count` shells, each scaled to a mean of 1 in the brain."""
    means = aligned.shell_means.data[:shell_count]
    return aligned.shell_means.with_data(means / means[:, aligned.mask.data].mean(1)[:, None, None, None])


def _build_constrained_generators(direction: np.ndarray) -> np.ndarray:
    """Return the rigid generators without translation along `direction`, which equals a constant distortion."""
    perpendicular_axes = np.linalg.svd(direction[None])[2][1:]
    return np.concatenate([np.tensordot(perpendicular_axes, RIGID_GENERATORS[:3], 1), RIGID_GENERATORS[3:]])


def register_rigid(
    fixed: Volume, mask: Volume, moving: Volume, initial_matrix: np.ndarray, generators: np.ndarray = RIGID_GENERATORS
) -> np.ndarray:
    """Return the transform from world points of `fixed` to those of `moving`, fitted in and around `mask`."""
    points = sample_mask_points(dilate_mask(mask, 5), 30_000)
    matrix = initial_matrix
    for resolution_mm in (10, 5):
        values = sample_volume(smooth_to_resolution(fixed, resolution_mm), points, extend_edges=True)
        target = PointSamples(points, values)
        matrix = fit_affine(target, smooth_to_resolution(moving, resolution_mm), matrix, generators).matrix
    return matrix


def register_rigid_across_phase_axis(
    distortion: DistortionField, first: Volume, mask: Volume, second: Volume, displacement_scale: float
) -> np.ndarray:
    """Estimate the head motion from `first` to `second`, on one grid, after undistorting their first channels.

    `displacement_scale` applies to `second`. Translation along the phase-encoding axis is not estimated.
    """
    fixed = distortion.correct_image(first.get_channel(0))
    moving = distortion.correct_image(second.get_channel(0), displacement_scale)
    generators = _build_constrained_generators(distortion.phase_encoding.direction)
    return register_rigid(fixed, mask, moving, np.eye(4), generators)


def estimate_distortion_from_reverse(main: AlignedSeries, reverse: AlignedSeries) -> tuple[DistortionField, np.ndarray]:
    """Return the distortion of `main`, and the rigid transform from its space to that of `reverse`."""
    assert main.series.phase_encoding is not None
    tables = main.series.gradients, reverse.series.gradients
    has_common_shell = (
        all(table.can_fit_tensor() for table in tables)
        and len({table.compute_shell_bvals()[1] for table in tables}) == 1
    )
    main_means, reverse_means = (
        _normalise_shell_means(aligned, 2 if has_common_shell else 1) for aligned in (main, reverse)
    )
    dilated_mask = dilate_mask(main.mask, 12).data
    points = main_means.grid.compute_points()
    distortion = DistortionField.create_identity(main_means.grid, main.series.phase_encoding)
    displacement_scale = -main.series.phase_encoding.compute_readout_ratio(reverse.series.phase_encoding)
    model = DisplacementModel(displacement_scale, _REVERSE_SMOOTHNESS_PENALTY)
    pose = np.eye(4)
    resampled = main_means.with_data(sample_volume(reverse_means, points, extend_edges=True))
    for sigmas_mm in ((8, 4), (4, 2), (2, 1, 0)):
        pose = pose @ register_rigid_across_phase_axis(distortion, main_means, main.mask, resampled, displacement_scale)
        reverse_points = apply_affine(pose, points)
        resampled = main_means.with_data(sample_volume(reverse_means, reverse_points, "cubic", extend_edges=True))
        is_in_view = reverse_means.grid.contains(reverse_points)
        # Distortion conserves the total signal, so the ratio of the totals is the ratio of the receiver gains.
        overlap_mask = dilated_mask & is_in_view
        gain_ratio = main_means.data[:, overlap_mask].sum(1) / resampled.data[:, overlap_mask].sum(1)
        resampled = resampled.with_data(resampled.data * gain_ratio[:, None, None, None])
        distortion = distortion.refit_field(main_means, resampled.data, model, is_in_view, sigmas_mm)
    return distortion, pose


def _synthesise_image(image: Volume, tissue_fractions: np.ndarray, mask: np.ndarray) -> Volume:
    """Approximate each channel of `image` by a non-negative combination of `tissue_fractions`.

    The coefficients are fitted to high-pass filtered data within `mask`, which removes the receive field.
    """
    tissue_detail, image_detail = (
        (data - smooth_volume(image.with_data(data), 8).data)[:, mask] for data in (tissue_fractions, image.data)
    )
    coefficients = np.maximum(np.linalg.lstsq(tissue_detail.T, image_detail.T)[0].T, 0)
    return image.with_data(np.tensordot(coefficients, tissue_fractions, 1))


def _estimate_t1w_pose(main: AlignedSeries, shell_means: Volume, tissue_fractions: Volume) -> np.ndarray:
    """Return the rigid transform from `main` to the T1w, whether or not their headers share an origin.

    The diffusion-weighted mean shows little but brain, so it is registered to the sum of grey and white matter.
    """
    brain = smooth_to_resolution(tissue_fractions.with_data(tissue_fractions.data[1] + tissue_fractions.data[2]), 8)
    points = sample_mask_points(dilate_mask(main.mask, 8), 5000)
    centre = main.mask.compute_centroid()
    centring = make_translation(brain.compute_centroid() - centre)
    initial_matrices = [np.eye(4), *(centring @ make_rotation((pitch, 0, 0), centre) for pitch in (0, -20, 20))]
    target = PointSamples(points, sample_volume(smooth_to_resolution(shell_means.get_channel(1), 8), points))
    return fit_affine_multistart(target, brain, initial_matrices, RIGID_GENERATORS).matrix


def _fit_distortion_to_tissues(
    shell_means: Volume, mask: Volume, tissue_fractions: Volume, pose: np.ndarray, phase_encoding: PhaseEncoding
) -> tuple[DistortionField, float]:
    """Alternate rigid registration and field estimation. Return the field, and the weighted images' correlation."""
    distortion = DistortionField.create_identity(shell_means.grid, phase_encoding)
    points = shell_means.grid.compute_points()
    normalised_means = normalise_by_local_mean(shell_means, _LOCAL_MEAN_SIGMA_MM)
    # The outline of the b=0 image is that of CSF, which a T1w barely shows, so only the weighted image is used there.
    channel_masks = np.stack([erode_mask(mask, 6).data, dilate_mask(mask, 8).data])

    def build_image_pair() -> tuple[Volume, Volume]:
        corrected = distortion.correct_image(shell_means)
        synthetic = _synthesise_image(corrected, sample_volume(tissue_fractions, apply_affine(pose, points)), mask.data)
        return (
            normalise_by_local_mean(corrected, _LOCAL_MEAN_SIGMA_MM),
            normalise_by_local_mean(synthetic, _LOCAL_MEAN_SIGMA_MM),
        )

    for sigmas_mm in ((), (5,), (3,), (2, 1)):
        corrected, synthetic = build_image_pair()
        pose = pose @ register_rigid(corrected.get_channel(1), mask, synthetic.get_channel(1), np.eye(4))
        if sigmas_mm:
            _, synthetic = build_image_pair()
            distortion = distortion.refit_field(normalised_means, synthetic.data, _T1W_MODEL, channel_masks, sigmas_mm)
    corrected, synthetic = build_image_pair()
    return distortion, float(np.corrcoef(corrected.data[1][mask.data], synthetic.data[1][mask.data])[0, 1])


def estimate_distortion_from_t1w(main: AlignedSeries, tissue_fractions: Volume) -> tuple[DistortionField, float]:
    """Return the distortion of `main`, and the correlation of the corrected series with an image made from the T1w.

    `tissue_fractions` has the T1w's CSF, grey matter and white matter as channels. The distortion runs along the
    sidecar's axis, unless the other in-plane axis fits clearly better.
    """
    sidecar_encoding = main.series.phase_encoding
    assert sidecar_encoding is not None
    shell_means = _normalise_shell_means(main, 2)
    grid = shell_means.grid
    tissue_fractions = smooth_to_resolution(tissue_fractions, 1.2 * float(np.cbrt(grid.voxel_volume)))
    pose = _estimate_t1w_pose(main, shell_means, tissue_fractions)
    other_axes = {0, 1, 2} - {main.series.slice_axis, grid.find_closest_axis(sidecar_encoding.direction)}
    other_encodings = [PhaseEncoding.from_axis(grid, axis, sidecar_encoding) for axis in sorted(other_axes)]
    fit_encoding = partial(_fit_distortion_to_tissues, shell_means, main.mask, tissue_fractions, pose)
    sidecar_fit, *other_fits = map_in_threads(fit_encoding, [sidecar_encoding, *other_encodings])
    best_fit = max(other_fits, key=lambda fit: fit[1])
    return best_fit if 1 - best_fit[1] < _MAX_OVERRIDE_MISMATCH_RATIO * (1 - sidecar_fit[1]) else sidecar_fit
