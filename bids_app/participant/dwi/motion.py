"""Estimation of head motion and eddy currents, as one affine per volume.

A transform maps a world point of the series' first b=0 volume to the position of that tissue in another volume. Each
weighted volume is registered to a prediction from the other directions of its shell. The prediction has the volume's
own contrast, so differences in contrast are not estimated as motion.
"""

from collections.abc import Sequence
from functools import partial
from itertools import batched

import numpy as np

from bids_app.core.imaging.affine import (
    AFFINE_GENERATORS,
    RIGID_GENERATORS,
    PointSamples,
    fit_affine,
    make_mutual_information_cost,
    sample_mask_points,
)
from bids_app.core.imaging.filters import normalise_by_local_mean, smooth_to_resolution
from bids_app.core.imaging.morphology import dilate_mask, erode_mask
from bids_app.core.imaging.sampling import sample_volume
from bids_app.core.imaging.volume import Volume, make_translation
from bids_app.core.runtime.threads import iter_in_threads, map_in_threads
from bids_app.participant.dwi.series import DwiSeries, PhaseEncoding

MIN_SHELL_VOLUMES = 4  # to predict one volume from the others
_KERNEL_CONCENTRATION = 1.5  # how fast the covariance of two directions falls with their angle
_NOISE_VARIANCE = 0.15  # relative to the variance that direction explains
_MEAN_PRIOR_VARIANCE = 1000  # large enough to leave the mean unconstrained
_POINT_COUNT = 32_000
_BATCHES_PER_SHELL = 8
_CONTRAST_SIGMA_MM = 3.5
_CROSS_SHELL_RESOLUTION_VOXELS = 1.2  # at a coarser resolution, a false optimum about 5 mm away can have a lower cost
_FINE_RESOLUTION_VOXELS = 2.1  # smoothing equalises the noise, which interpolation reduces unevenly
# The number of volumes that are used to detect the axis of eddy currents.
_MIN_EDDY_TEST_VOLUMES = 8
_MAX_EDDY_TEST_VOLUMES = 16
# The strain perpendicular to the sidecar's axis that rejects it: absolute, and relative to that of the best axis.
_MIN_CONFLICTING_STRAIN = 0.015
_MIN_CONFLICTING_STRAIN_RATIO = 2


def compute_leave_one_out_weights(vectors: np.ndarray, variance_inflation: np.ndarray | float = 1.0) -> np.ndarray:
    """Return the matrix whose row v predicts volume v from the others, by Gaussian-process regression on the sphere.

    Opposite `vectors` are equivalent. Their eddy currents have opposite signs, so a prediction is undistorted. With
    zero vectors, it is the mean of the other volumes. `variance_inflation` multiplies each volume's noise variance.
    """
    covariance = np.exp(-_KERNEL_CONCENTRATION * (1 - (vectors @ vectors.T) ** 2))
    identity = np.eye(len(vectors))
    precision = np.linalg.inv(covariance + _MEAN_PRIOR_VARIANCE + _NOISE_VARIANCE * variance_inflation * identity)
    return (identity - precision / np.diag(precision)[:, None]).astype(np.float32)


def _build_eddy_generators(phase_encoding: PhaseEncoding | None) -> np.ndarray:
    """Return the generators of rigid motion plus scale and shear along the phase-encoding axis, or of any affine."""
    if phase_encoding is None:
        return AFFINE_GENERATORS
    eddy_generators = np.tensordot(phase_encoding.direction, AFFINE_GENERATORS.reshape(3, 4, 4, 4)[:, :3], 1)
    return np.concatenate([RIGID_GENERATORS, eddy_generators])


def extract_head_rotations(transforms: np.ndarray, phase_encoding: PhaseEncoding | None) -> np.ndarray:
    """Return the (volume, 3, 3) rotations of `transforms`, from the components that eddy currents do not affect."""
    linear = transforms[:, :3, :3]
    if phase_encoding is not None:
        linear = linear - 0.999 * np.outer(phase_encoding.direction, phase_encoding.direction) @ linear
    u, _, vt = np.linalg.svd(linear)
    return u @ vt


def sample_aligned_volumes(volumes: Sequence[Volume], transforms: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Sample each of `volumes` at (3, ...) `points` mapped by its transform. Return an array of shape (volume, ...)."""
    values = np.empty((len(transforms), *points.shape[1:]), np.float32)

    def sample_row(index: int) -> None:
        values[index] = sample_volume(volumes[index].apply_inverse_affine(transforms[index]), points, extend_edges=True)

    map_in_threads(sample_row, range(len(transforms)))
    return values


def _compute_point_weights(values: np.ndarray) -> np.ndarray:
    """Weight the points of (volume, point) `values` inversely to their variance, which is highest in large tracts."""
    variance = values.var(0)
    return 1 / (variance + 2 * np.median(variance) + 1e-12)


class MotionEstimator:
    """Holds the sample points and the current transforms, so that they can be refined after outlier replacement."""

    def __init__(self, series: DwiSeries, mask: Volume) -> None:
        self.series = series
        self.mask = mask
        self.shells = series.gradients.group_by_shell()
        self.points = sample_mask_points(dilate_mask(mask, 6), _POINT_COUNT)
        self.voxel_mm = float(np.cbrt(mask.grid.voxel_volume))
        self.transforms = np.tile(np.eye(4), (len(series.gradients), 1, 1))
        self.contrast_images: dict[int, Volume] = {}  # the images that are registered, by volume index

    def initialise_transforms(self) -> None:
        """Register each shell rigidly to its first volume, starting each fit from the previous volume's result."""
        points = self.points[:, ::6]
        for shell in self.shells:
            coarse_images = iter_in_threads(
                lambda index: smooth_to_resolution(self.series.image.get_channel(index), 9), shell.tolist()
            )
            target = PointSamples(points, sample_volume(next(coarse_images), points, extend_edges=True))
            matrix = np.eye(4)
            for index, image in zip(shell[1:], coarse_images, strict=True):
                matrix = fit_affine(target, image, matrix, RIGID_GENERATORS, tolerance_mm=0.1).matrix
                self.transforms[index] = matrix

    def update_contrast_images(self, image: Volume, volume_indices: Sequence[int]) -> None:
        """Recompute `contrast_images` for `volume_indices` from the channels of `image`.

        Each is divided by its local mean, so that a difference in contrast is not fitted as a shifted edge.
        """

        def compute_contrast_image(index: int) -> Volume:
            normalised = normalise_by_local_mean(image.get_channel(index), _CONTRAST_SIGMA_MM)
            return smooth_to_resolution(normalised, _FINE_RESOLUTION_VOXELS * self.voxel_mm)

        self.contrast_images |= zip(volume_indices, map_in_threads(compute_contrast_image, volume_indices), strict=True)

    def refine_transforms(self, use_prediction: bool) -> None:
        """Register each volume to the mean of the rest of its shell or, with `use_prediction`, to its prediction.

        A prediction reproduces any error that varies smoothly with direction, so passes against the mean come first.
        """
        for shell in self.shells:
            if len(shell) == 1:
                continue
            has_eddy_model = self.series.gradients.bvals[shell[0]] > 0 and len(shell) >= MIN_SHELL_VOLUMES
            generators = _build_eddy_generators(self.series.phase_encoding) if has_eddy_model else RIGID_GENERATORS
            values = self._sample_contrast_images(shell, self.points)
            point_weights = _compute_point_weights(values)
            volume_weights = compute_leave_one_out_weights(self.series.gradients.vectors[shell] * use_prediction)
            # Volumes in one batch do not see each other's updates, so a batch is a small fraction of the shell.
            for batch in batched(range(len(shell)), max(len(shell) // _BATCHES_PER_SHELL, 1), strict=False):
                jobs = [(shell[n], PointSamples(self.points, volume_weights[n] @ values, point_weights)) for n in batch]
                values[list(batch)] = map_in_threads(partial(self._register_volume, generators=generators), jobs)

    def _sample_contrast_images(self, shell: np.ndarray, points: np.ndarray) -> np.ndarray:
        return sample_aligned_volumes([self.contrast_images[index] for index in shell], self.transforms[shell], points)

    def _register_volume(self, job: tuple[int, PointSamples], generators: np.ndarray) -> np.ndarray:
        """Update the transform for `job`, a volume index and its target. Return the volume's values at `points`."""
        index, target = job
        image = self.contrast_images[index]
        self.transforms[index] = fit_affine(target, image, self.transforms[index], generators, tolerance_mm=0.03).matrix
        return sample_volume(image.apply_inverse_affine(self.transforms[index]), self.points, extend_edges=True)

    def detect_conflicting_eddy_axis(self) -> int | None:
        """Return the voxel axis of the eddy currents if they are strong and it is not the sidecar's, else None.

        Eddy currents preserve lengths and angles in the plane perpendicular to their axis, at any head rotation.
        """
        shell = max(self.shells[1:], key=len, default=np.arange(0))[:_MAX_EDDY_TEST_VOLUMES]
        phase_encoding = self.series.phase_encoding
        if phase_encoding is None or len(shell) < _MIN_EDDY_TEST_VOLUMES:
            return None
        grid = self.mask.grid
        points = self.points[:, ::3]
        values = self._sample_contrast_images(shell, points)
        target = PointSamples(points, values.mean(0), _compute_point_weights(values))
        voxel_axes = grid.affine[:3, :3] / grid.zooms
        fits = [
            fit_affine(target, self.contrast_images[index], self.transforms[index], tolerance_mm=0.05)
            for index in shell
        ]
        linear = voxel_axes.T @ np.array([fit.matrix[:3, :3] for fit in fits])
        design = np.column_stack([np.ones(len(shell)), self.series.gradients.vectors[shell]])
        strains = np.linalg.lstsq(design, (linear @ linear.mT).reshape(-1, 9))[0][1:].reshape(3, 3, 3)
        plane_strains = [np.linalg.norm(np.delete(np.delete(strains, axis, 1), axis, 2)) for axis in range(3)]
        sidecar_strain = plane_strains[grid.find_closest_axis(phase_encoding.direction)]
        threshold = max(_MIN_CONFLICTING_STRAIN, _MIN_CONFLICTING_STRAIN_RATIO * min(plane_strains))
        return int(np.argmin(plane_strains)) if sidecar_strain > threshold else None

    def align_shells(self, image: Volume) -> None:
        """Register each shell of `image`, as a whole, to the pose and shape of the first b=0 volume."""
        b0_shell, *weighted_shells = self.shells
        self.transforms[b0_shell] = self.transforms[b0_shell] @ np.linalg.inv(self.transforms[b0_shell[0]])
        b0_mean = self.compute_shell_mean(image, b0_shell)
        for shell in weighted_shells:
            self.transforms[shell] = self.transforms[shell] @ np.linalg.inv(self._estimate_common_stretch(shell))
            pose = self._register_shell_mean(b0_mean, self.compute_shell_mean(image, shell))
            self.transforms[shell] = self.transforms[shell] @ pose

    def _register_shell_mean(self, b0_mean: Volume, weighted_mean: Volume) -> np.ndarray:
        """Return the rigid transform from `b0_mean` to `weighted_mean`, fitted to detail deep inside the brain.

        The outline gives only initial values. It is that of CSF at b=0 and of the cortex in the weighted image, and
        the CSF layer is thicker above the brain than below it.
        """
        points = self.points[:, ::3]
        target = PointSamples(points, sample_volume(smooth_to_resolution(b0_mean, 8), points, extend_edges=True))
        outline_pose = fit_affine(
            target, smooth_to_resolution(weighted_mean, 8), np.eye(4), RIGID_GENERATORS, make_mutual_information_cost
        ).matrix
        shifts_mm = 2.5 * np.vstack([np.eye(3), -np.eye(3)])
        candidates = [np.eye(4), outline_pose, *(make_translation(shift) @ outline_pose for shift in shifts_mm)]

        resolution_mm = _CROSS_SHELL_RESOLUTION_VOXELS * self.voxel_mm
        fixed, moving = (
            smooth_to_resolution(normalise_by_local_mean(image, _CONTRAST_SIGMA_MM), resolution_mm)
            for image in (b0_mean, weighted_mean)
        )
        points = sample_mask_points(erode_mask(self.mask, 12), 6 * _POINT_COUNT)
        points = points[:, b0_mean.grid.contains(points, margin_voxels=-1)]
        for stride, tolerance_mm in ((16, 0.1), (1, 0.01)):
            target = PointSamples(points[:, ::stride], sample_volume(fixed, points[:, ::stride]))
            refine_candidate = partial(
                fit_affine,
                target,
                moving,
                family=RIGID_GENERATORS,
                similarity_metric=make_mutual_information_cost,
                tolerance_mm=tolerance_mm,
            )
            fits = map_in_threads(refine_candidate, candidates)
            candidates = [min(fits, key=lambda fit: fit.cost).matrix]
        return candidates[0]

    def compute_shell_mean(self, image: Volume, shell: np.ndarray) -> Volume:
        """Return the geometric mean of the aligned volumes in `shell`, which does not brighten anisotropic tissue."""
        volumes = [image.get_channel(index) for index in shell]
        aligned = sample_aligned_volumes(volumes, self.transforms[shell], image.grid.compute_points())
        offset = 0.02 * aligned.mean() + 1e-12
        log_means = map_in_threads(lambda plane: np.log(aligned[:, plane] + offset).mean(0), range(aligned.shape[1]))
        return image.with_data(np.exp(log_means) - offset)

    def _estimate_common_stretch(self, shell: np.ndarray) -> np.ndarray:
        """Return the stretch of `shell` at zero gradient. It is an error, as eddy currents scale with the gradient."""
        rotations = extract_head_rotations(self.transforms[shell], self.series.phase_encoding)
        stretches = rotations.transpose(0, 2, 1) @ self.transforms[shell, :3, :3]
        design = np.column_stack([np.ones(len(shell)), self.series.gradients.vectors[shell]])
        design = design if len(shell) >= 10 else design[:, :1]
        common_stretch = np.eye(4)
        common_stretch[:3, :3] = np.linalg.lstsq(design, stretches.reshape(-1, 9))[0][0].reshape(3, 3)
        centre = self.points.mean(1)
        return make_translation(centre) @ common_stretch @ make_translation(-centre)
