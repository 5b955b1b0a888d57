"""Affine registration by quasi-Newton descent on a few thousand sampled points.

A transform maps fixed-space points to moving-space points.

A similarity metric takes the fixed values, their weights and the initial moving values. It returns a cost function,
which maps moving values to the cost and its derivative with respect to each value. Every cost is a negative
log-likelihood per point, in nats, so that one optimiser can choose the step sizes for all metrics.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
from scipy.linalg import expm
from scipy.spatial.transform import Rotation

from bids_app.core.imaging.filters import as_channels
from bids_app.core.imaging.interpolation import (
    interpolate_trilinear_with_gradient,
    load_points,
    locate_voxel,
    store_points,
    transform_point,
)
from bids_app.core.imaging.sampling import as_points
from bids_app.core.imaging.volume import Volume, apply_affine, make_translation
from bids_app.core.runtime.kernels import inline_kernel, kernel
from bids_app.core.runtime.simd import LANE_COUNT, store_lanes
from bids_app.core.runtime.threads import map_in_threads

CostFunction = Callable[[np.ndarray], tuple[float, np.ndarray]]
SimilarityMetric = Callable[[np.ndarray, np.ndarray, np.ndarray], CostFunction]

_BIN_COUNT = 32


def make_correlation_cost(fixed: np.ndarray, weights: np.ndarray, _moving: np.ndarray) -> CostFunction:
    """Make the cost log(1 - r) / 2, where r is the weighted Pearson correlation. For images of similar contrast."""
    centred = fixed - weights @ fixed
    standardised = centred / np.sqrt(weights @ centred**2 + 1e-30)

    def compute_cost(moving: np.ndarray) -> tuple[float, np.ndarray]:
        moving = moving - weights @ moving
        moving_std = np.sqrt(weights @ moving**2 + 1e-30)
        r = weights @ (standardised * moving) / moving_std
        one_minus_r = 1.0001 - r
        return 0.5 * float(np.log(one_minus_r)), weights * (r / moving_std * moving - standardised) / (
            2 * one_minus_r * moving_std
        )

    return compute_cost


def convert_cost_to_correlation(cost: float) -> float:
    """Convert a `cost` from `make_correlation_cost` to Pearson's r, clipped below at 0."""
    return max(float(1 - np.exp(2 * cost)), 0.0)


@inline_kernel
def _compute_parzen_window(position: float) -> tuple[int, tuple[float, float, float], tuple[float, float, float]]:
    """Return the first of the three bins around `position`, their quadratic B-spline weights, and the derivatives."""
    centre = int(position + 0.5)
    t = position - centre
    return centre - 1, (0.5 * (0.5 - t) ** 2, 0.75 - t * t, 0.5 * (0.5 + t) ** 2), (t - 0.5, -2 * t, t + 0.5)


@kernel
def _add_to_histogram(
    fixed_bins: np.ndarray, moving_positions: np.ndarray, weights: np.ndarray, joint_histogram: np.ndarray
) -> None:
    for n in range(fixed_bins.size):
        first_bin, bin_weights, _ = _compute_parzen_window(moving_positions[n])
        for t in range(3):
            joint_histogram[fixed_bins[n], first_bin + t] += weights[n] * bin_weights[t]


@kernel
def _accumulate_derivatives(
    fixed_bins: np.ndarray,
    moving_positions: np.ndarray,
    weights: np.ndarray,
    log_ratio: np.ndarray,
    derivatives: np.ndarray,
) -> None:
    for n in range(fixed_bins.size):
        first_bin, _, weight_derivatives = _compute_parzen_window(moving_positions[n])
        for t in range(3):
            derivatives[n] -= weights[n] * weight_derivatives[t] * log_ratio[fixed_bins[n], first_bin + t]


def _compute_negative_mutual_information(
    fixed_bins: np.ndarray, moving_positions: np.ndarray, weights: np.ndarray
) -> tuple[float, np.ndarray]:
    """Return the negative mutual information, and its derivative with respect to each of `moving_positions`."""
    joint_histogram = np.full((_BIN_COUNT, _BIN_COUNT), 1e-9)
    derivatives = np.zeros(fixed_bins.size)
    _add_to_histogram(fixed_bins, moving_positions, weights, joint_histogram)
    log_ratio = np.log(joint_histogram / np.outer(joint_histogram.sum(1), joint_histogram.sum(0)))
    _accumulate_derivatives(fixed_bins, moving_positions, weights, log_ratio, derivatives)
    return -(joint_histogram * log_ratio).sum(), derivatives


def make_mutual_information_cost(fixed: np.ndarray, weights: np.ndarray, moving: np.ndarray) -> CostFunction:
    """Make the negative mutual information cost, for images of different contrast.

    The initial values `moving` fix the range of the histogram.
    """
    fixed_bins = np.searchsorted(np.linspace(fixed.min(), np.percentile(fixed, 99.5), _BIN_COUNT)[1:], fixed)
    low, high = np.percentile(moving, [0, 99.5])
    bins_per_unit = (_BIN_COUNT - 3) / (high - low + 1e-30)

    def compute_cost(moving: np.ndarray) -> tuple[float, np.ndarray]:
        moving_positions = 1 + (np.clip(moving, low, high) - low) * bins_per_unit
        cost, derivatives = _compute_negative_mutual_information(
            fixed_bins, moving_positions.astype(float), weights.astype(float)
        )
        return cost, (derivatives * bins_per_unit * ((moving > low) & (moving < high))).astype(np.float32)

    return compute_cost


# Lie algebra bases: each transform of a family is the matrix exponential of a weighted sum of its generators.
AFFINE_GENERATORS = np.eye(16)[:12].reshape(12, 4, 4)
RIGID_GENERATORS = np.stack(
    [*AFFINE_GENERATORS[[3, 7, 11]], *(AFFINE_GENERATORS[[9, 2, 4]] - AFFINE_GENERATORS[[6, 8, 1]])]
)
SIMILARITY_GENERATORS = np.stack([*RIGID_GENERATORS, AFFINE_GENERATORS[[0, 5, 10]].sum(0)])

_MIN_POINT_COUNT = 200
_MAX_STEP_MM = 4.0
_MAX_ITERATIONS = 60
_BACKTRACKING_FACTOR = 0.3
_MULTISTART_TOLERANCE_MM = 0.4


@dataclass(frozen=True, eq=False)
class PointSamples:
    """Values of the fixed image at world `points` of shape (3, point), with optional weights."""

    points: np.ndarray
    values: np.ndarray
    weights: np.ndarray | None = None


@dataclass(frozen=True, eq=False)
class AffineFit:
    """The result of a registration. `matrix` maps fixed-space points to moving space."""

    matrix: np.ndarray
    cost: float  # infinite if too few points lie inside the moving image
    overlap_fraction: float  # of the points that lie inside the moving image


def make_rotation(degrees: Iterable[float], centre: np.ndarray) -> np.ndarray:
    """Make the 4 x 4 affine of a rotation about `centre`. `degrees` is a rotation vector."""
    matrix = np.eye(4)
    matrix[:3, :3] = Rotation.from_rotvec(list(degrees), degrees=True).as_matrix()
    return make_translation(centre) @ matrix @ make_translation(-centre)


def sample_mask_points(mask: Volume, point_count: int) -> np.ndarray:
    """Draw world points uniformly from `mask`, with a fixed seed.

    The points are jittered off the voxel centres, so that interpolation does not favour alignment with the grid.
    """
    rng = np.random.default_rng(0)
    voxels = np.array(np.unravel_index(np.sort(rng.choice(np.flatnonzero(mask.data), point_count)), mask.data.shape))
    return apply_affine(mask.affine, (voxels + rng.uniform(-0.5, 0.5, voxels.shape)).astype(np.float32))


@kernel
def _sample_with_gradient(data: np.ndarray, matrix: np.ndarray, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    values = np.empty(points.shape[1], np.float32)
    gradients = np.empty(points.shape, np.float32)
    for n in range(0, len(values), LANE_COUNT):
        location = locate_voxel(data.shape[1:], transform_point(matrix, load_points(points, n)))
        value, gradient = interpolate_trilinear_with_gradient(data, 0, location)
        store_lanes(values, (n,), value)
        store_points(gradients, n, gradient)
    return values, gradients


def fit_affine(
    fixed: PointSamples,
    moving: Volume,
    initial_matrix: np.ndarray,
    family: np.ndarray = AFFINE_GENERATORS,
    similarity_metric: SimilarityMetric = make_correlation_cost,
    tolerance_mm: float = 0.01,
) -> AffineFit:
    """Register `moving` to `fixed` by BFGS descent to the nearest optimum.

    Parameters
    ----------
    fixed : PointSamples
        Only the points that `initial_matrix` maps inside `moving` are used, so a truncated field of view adds no bias.
    moving : Volume
        Single-channel image.
    initial_matrix : ndarray of shape (4, 4)
        Starting transform from fixed-space to moving-space points.
    family : ndarray of shape (parameter, 4, 4)
        Generators of the transforms by which `initial_matrix` may be multiplied on the right.
    similarity_metric : SimilarityMetric
        `make_correlation_cost` or `make_mutual_information_cost`.
    tolerance_mm : float
        The descent stops when a step moves the points by less than a quarter of this, as a root mean square.
    """
    is_inside = moving.grid.contains(apply_affine(initial_matrix, fixed.points), margin_voxels=0)
    if is_inside.sum() < _MIN_POINT_COUNT:
        return AffineFit(initial_matrix, np.inf, float(is_inside.mean()))
    points = fixed.points.compress(is_inside, axis=1)
    centre = points.mean(1)
    points = as_points(points - centre[:, None])
    homogeneous = np.vstack([points, np.ones_like(points[:1])])
    weights = (is_inside if fixed.weights is None else fixed.weights)[is_inside].astype(np.float32)
    weights /= weights.sum()
    data = as_channels(moving.data)
    world_to_voxel = np.linalg.inv(moving.affine)
    generators = family[:, :3].reshape(len(family), 12)
    # step @ metric @ step is the mean squared distance that a step moves the points.
    metric = generators @ np.kron(np.eye(3), homogeneous @ homogeneous.T / len(weights)) @ generators.T

    def sample_moving(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        point_to_voxel = np.ascontiguousarray(world_to_voxel @ matrix, np.float32)
        values, image_gradients = _sample_with_gradient(data, point_to_voxel, points)
        return values, point_to_voxel[:3, :3].T @ image_gradients

    matrix = initial_matrix @ make_translation(centre)
    values, image_gradients = sample_moving(matrix)
    compute_cost = similarity_metric(fixed.values[is_inside], weights, values)
    cost, cost_derivatives = compute_cost(values)
    gradient = generators @ ((image_gradients * cost_derivatives) @ homogeneous.T).ravel()
    # The initial Hessian is the Fisher information: the sum of the outer products of the per-point gradients.
    scores = ((image_gradients * (cost_derivatives / np.sqrt(weights + 1e-20)))[:, None] * homogeneous).reshape(12, -1)
    information = generators @ (scores @ scores.T) @ generators.T
    inverse_hessian = np.linalg.inv(information + 1e-6 * metric)

    step = -inverse_hessian @ gradient
    for _ in range(_MAX_ITERATIONS):
        step_length_mm = np.sqrt(step @ metric @ step)
        if not step_length_mm > tolerance_mm / 4:
            break
        step *= min(1.0, _MAX_STEP_MM / step_length_mm)
        trial_matrix = matrix @ expm(np.tensordot(step, family, 1))
        values, image_gradients = sample_moving(trial_matrix)
        trial_cost, cost_derivatives = compute_cost(values)
        if trial_cost >= cost:
            step *= _BACKTRACKING_FACTOR
            continue
        trial_gradient = generators @ ((image_gradients * cost_derivatives) @ homogeneous.T).ravel()
        gradient_change = trial_gradient - gradient
        if (curvature := step @ gradient_change) > 0:  # the BFGS update
            projector = np.eye(len(step)) - np.outer(step, gradient_change) / curvature
            inverse_hessian = projector @ inverse_hessian @ projector.T + np.outer(step, step) / curvature
        matrix = trial_matrix
        cost = trial_cost
        gradient = trial_gradient
        step = -inverse_hessian @ gradient
    return AffineFit(matrix @ make_translation(-centre), cost, float(is_inside.mean()))


def fit_affine_multistart(
    fixed: PointSamples, moving: Volume, initial_matrices: Iterable[np.ndarray], family: np.ndarray
) -> AffineFit:
    """Run `fit_affine` from each of `initial_matrices`, and return the fit of lowest cost, weighted by overlap."""

    def fit_from_start(initial_matrix: np.ndarray) -> AffineFit:
        approximate_matrix = fit_affine(
            fixed, moving, initial_matrix, family, tolerance_mm=_MULTISTART_TOLERANCE_MM
        ).matrix
        # The second fit includes the points that the first moved into the field of view.
        return fit_affine(fixed, moving, approximate_matrix, family, tolerance_mm=_MULTISTART_TOLERANCE_MM)

    return min(
        map_in_threads(fit_from_start, list(initial_matrices)),
        key=lambda fit: fit.cost * np.sqrt(fit.overlap_fraction + 1e-9),
    )
