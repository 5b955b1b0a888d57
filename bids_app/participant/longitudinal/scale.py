"""The scanner's change of scale between visits, estimated from the skull and shrunk according to its error."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np
from scipy import linalg, special

from bids_app.core.imaging.affine import AFFINE_GENERATORS
from bids_app.core.imaging.sampling import fit_spline, sample_spline
from bids_app.core.imaging.volume import apply_affine, make_translation
from bids_app.participant.longitudinal.alignment import AlignmentFeatures, estimate_rigid_pose

# The prior on the log volume ratio between two visits: a scanner usually drifts little, and is sometimes recalibrated.
_PRIOR_WEIGHTS = np.array([0.8, 0.2])
_PRIOR_STDS = np.array([0.0015, 0.015])
_PATCH_MM = 35
_MIN_PATCH_POINT_COUNT = 100
_MIN_PATCH_COUNT = 16
_DIFFERENCE_STEP_MM = 0.75
_STEP_COUNT = 5
_JACKKNIFE_INFLATION = 3  # since motion blurs neighbouring patches alike
_MIN_CORRELATION = 0.7  # of a visit's skull with the first's
# A cap cannot tell its height from its position, so the vertical translation, the last generator, is the brain's.
_GENERATORS = AFFINE_GENERATORS[:-1]
# Of the log volume ratio, per mm of voxel size: an error of the whole skull's position leaves no residual.
_SYSTEMATIC_LOG_ERROR = 0.001
_STENCIL_MM = _DIFFERENCE_STEP_MM * np.vstack([np.zeros(3), np.eye(3), -np.eye(3)]).astype(np.float32)


@dataclass(frozen=True)
class ScannerScale:
    """The change of scale between two visits. All values are log ratios of volumes."""

    measured: float
    measured_se: float
    applied: float  # the posterior mean
    applied_se: float  # the posterior SD


@dataclass(frozen=True, eq=False)
class SkullScales:
    """The log volume of each visit's skull, relative to the mean of the visits that have an estimate."""

    visit_indices: list[int]
    log_volumes: np.ndarray
    jackknife_errors: np.ndarray  # (visit, patch); the sum of squares over patches is the variance
    systematic_variance: float  # of the log ratio between two visits

    def compute_scale(self, index: int, reference_index: int) -> ScannerScale | None:
        """Compute the change of scale from the visit at `reference_index`, or None if either has no estimate.

        Each visit is shrunk on its own, so that the steps between visits add up.
        """
        if not {index, reference_index} <= set(self.visit_indices):
            return None
        visit_count = len(self.visit_indices)
        rows = [self.visit_indices.index(index), self.visit_indices.index(reference_index)]
        variance_ratio = (visit_count - 1) / (2 * visit_count)  # of one visit's deviation to a pair's difference
        means, variances = _shrink_log_scales(
            self.log_volumes[rows],
            np.square(self.jackknife_errors[rows]).sum(1) + variance_ratio * self.systematic_variance,
            variance_ratio * _PRIOR_STDS**2,
        )
        jackknife_variance = np.square(np.subtract(*self.jackknife_errors[rows])).sum()
        return ScannerScale(
            measured=float(np.subtract(*self.log_volumes[rows])),
            measured_se=float(np.sqrt(jackknife_variance + self.systematic_variance)),
            applied=float(np.subtract(*means)),
            applied_se=float(np.sqrt(variances.mean() / variance_ratio)),
        )


def _shrink_log_scales(
    estimates: np.ndarray, variances: np.ndarray, prior_variances: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the posterior means and variances of `estimates`, under a mixture of normals with `prior_variances`."""
    total_variances = variances[:, None] + prior_variances
    log_likelihoods = -(estimates[:, None] ** 2 / total_variances + np.log(total_variances)) / 2
    weights = special.softmax(np.log(_PRIOR_WEIGHTS) + log_likelihoods, 1)
    shrinkage = prior_variances / total_variances
    component_means = shrinkage * estimates[:, None]
    means = (weights * component_means).sum(1)
    return means, (weights * (shrinkage * variances[:, None] + (component_means - means[:, None]) ** 2)).sum(1)


def _fit_affine_steps(points: np.ndarray, samples: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """Fit the affine step that takes the mean skull to each visit's.

    `samples` has shape (visit, stencil, point). Each patch has its own offset, contrast and blur, and a weight that
    falls with its residual.

    Returns
    -------
    steps : ndarray of shape (visit, 4, 4)
        To first order, the affines minus the identity.
    jackknife_errors : ndarray of shape (visit, patch)
        Those of the log determinant. The result is None if too few patches are usable.
    """
    mean_samples = samples.mean(0)
    centre, forward, backward = mean_samples[0], mean_samples[1:4], mean_samples[4:]
    gradient = (forward - backward) / (2 * _DIFFERENCE_STEP_MM)
    nuisances = np.stack([np.ones_like(centre), centre, (forward + backward).sum(0) - 6 * centre])
    derivatives = (gradient[:, None] * np.vstack([points, np.ones_like(centre)])).reshape(12, -1)
    parameter_count = len(_GENERATORS)
    columns = np.vstack([derivatives[:parameter_count], centre - samples[:, 0]]).T.astype(float)
    patches, patch_indices = np.unique_inverse([1, 100, 10_000] @ np.floor(points / _PATCH_MM))
    grams, residual_variances = [], []
    for patch_index in range(len(patches)):
        if (is_in_patch := patch_indices == patch_index).sum() >= _MIN_PATCH_POINT_COUNT:
            design = nuisances.T[is_in_patch].astype(float)
            adjusted = columns[is_in_patch] - design @ np.linalg.lstsq(design, columns[is_in_patch])[0]
            grams.append(adjusted.T @ adjusted)
            residual_variances.append(np.square(adjusted[:, parameter_count:]).mean() + 1e-12)
    if len(grams) < _MIN_PATCH_COUNT:
        return None
    weighted_grams = np.divide(grams, np.add(residual_variances, np.median(residual_variances))[:, None, None])
    total = weighted_grams.sum(0)
    systems = np.concatenate([total[None], total - weighted_grams])
    coefficients = np.linalg.solve(
        systems[:, :parameter_count, :parameter_count], systems[:, :parameter_count, parameter_count:]
    )
    steps = np.einsum("spv,pij->svij", coefficients, _GENERATORS)
    log_determinants = np.trace(steps[1:], axis1=2, axis2=3).T
    return steps[0], _JACKKNIFE_INFLATION * (log_determinants - log_determinants.mean(1, keepdims=True))


def _remove_strain(matrix: np.ndarray) -> np.ndarray:
    """Return the rigid transform that is nearest to `matrix` about the origin."""
    rigid_matrix = matrix.copy()
    rigid_matrix[:3, :3] = linalg.polar(matrix[:3, :3])[0]
    return rigid_matrix


def estimate_skull_scales(features: Sequence[AlignmentFeatures], brain_matrices: Sequence[np.ndarray]) -> SkullScales:
    """Estimate the scale of every visit whose skull matches that of the first.

    `brain_matrices` map the first visit's points to each visit's. All skulls are interpolated alike, so that
    interpolation does not favour one.
    """
    no_scales = SkullScales([], np.empty(0), np.empty((0, 0)), 0)
    indices = [index for index, entry in enumerate(features) if entry.visit.skull]
    if len(indices) < 2 or indices[0] != 0:
        return no_scales
    first = features[0]
    frame = estimate_rigid_pose(first.visit)
    frame = frame @ make_translation(first.visit.tissue_fraction.apply_inverse_affine(frame).compute_centroid())
    matrices = [_remove_strain(brain_matrices[index] @ frame) for index in indices]
    points = apply_affine(np.linalg.inv(frame), first.bone_points)
    for index, matrix in zip(indices, matrices, strict=True):
        points = points[:, features[index].is_in_skull(apply_affine(matrix, points))]
    splines = [fit_spline(features[index].skull) for index in indices]
    for _ in range(_STEP_COUNT):
        skulls = (spline.apply_inverse_affine(matrix) for spline, matrix in zip(splines, matrices, strict=True))
        samples = np.stack([sample_spline(skull, points[:, None] + _STENCIL_MM.T[..., None]) for skull in skulls])
        if not (fit := _fit_affine_steps(points, samples)):
            return no_scales
        steps, jackknife_errors = fit
        matrices = [matrix + matrix @ step for matrix, step in zip(matrices, steps, strict=True)]
    if not (is_matched := np.corrcoef(samples[:, 0])[0] > _MIN_CORRELATION).all():
        matched = list(compress(indices, is_matched))
        scales = estimate_skull_scales([features[i] for i in matched], [brain_matrices[i] for i in matched])
        return replace(scales, visit_indices=[matched[index] for index in scales.visit_indices])
    log_volumes = np.linalg.slogdet(matrices)[1]
    systematic_error = _SYSTEMATIC_LOG_ERROR * max(features[index].visit.voxel_mm for index in indices)
    return SkullScales(indices, log_volumes - log_volumes.mean(), jackknife_errors, systematic_error**2)
