"""Linear SVM for many samples and few features, solved by Newton's method on an augmented Lagrangian.

Where the classes overlap, most samples are support vectors, which sequential minimal optimisation (SMO) updates one
pair at a time. A Newton step updates all of them by solving a system of the size of the feature count, and forms no
sample-by-sample matrix. The two solutions agree to within the tolerance on the margins.
"""

import numpy as np

from bids_app.core.runtime.kernels import finite_kernel, kernel
from bids_app.stats.least_squares import solve_normal_equations

_MIN_SAMPLE_COUNT = 100
_MIN_SAMPLE_COUNT_IF_LOOSE = 220  # SMO gains more from a loose tolerance
_MIN_LOOSE_TOLERANCE = 0.01
_BOUND_TOLERANCE = 1e-3  # fraction of the upper bound; a multiplier this close to either bound is not free
_PENALTY_GROWTH = 5.0  # factor per outer iteration
_MAX_OUTER_ITERATIONS = 12
_MAX_NEWTON_STEPS = 40
_MAX_LINE_SEARCH_STEPS = 12


def should_use_newton_solver(sample_count: int, feature_count: int, tolerance: float) -> bool:
    """Return whether `solve_linear_svm` is faster than SMO for this problem size and `tolerance`."""
    min_sample_count = _MIN_SAMPLE_COUNT if tolerance < _MIN_LOOSE_TOLERANCE else _MIN_SAMPLE_COUNT_IF_LOOSE
    return sample_count >= min_sample_count and 2 * feature_count <= sample_count


@finite_kernel
def _compute_loss_decrease_rate(
    unclipped_multipliers: np.ndarray, margin_changes: np.ndarray, shift: float, upper_bounds: np.ndarray
) -> float:
    """Return the negated derivative of the loss term along a step, at `shift` = step length * penalty."""
    total = 0.0
    for r in range(len(upper_bounds)):
        total += (
            min(max(unclipped_multipliers[r] - shift * margin_changes[r], 0.0), upper_bounds[r]) * margin_changes[r]
        )
    return total


@kernel
def _search_step_length(
    unclipped_multipliers: np.ndarray,
    margin_changes: np.ndarray,
    upper_bounds: np.ndarray,
    penalty: float,
    slope: float,
    curvature: float,
) -> float:
    """Return the step length in (0, 1] that approximately minimises the objective, by regula falsi.

    The derivative is piecewise linear. `slope` and `curvature` are those of the regularisation term along the step.
    """
    low = 0.0
    high = 1.0
    low_derivative = initial_derivative = slope - _compute_loss_decrease_rate(
        unclipped_multipliers, margin_changes, 0.0, upper_bounds
    )
    high_derivative = (
        slope + curvature - _compute_loss_decrease_rate(unclipped_multipliers, margin_changes, penalty, upper_bounds)
    )
    if high_derivative <= -0.1 * initial_derivative or initial_derivative >= 0:
        return 1.0
    length = 1.0
    for _ in range(_MAX_LINE_SEARCH_STEPS):
        length = low + (high - low) * min(max(low_derivative / (low_derivative - high_derivative), 0.02), 0.9)
        derivative = (
            slope
            + length * curvature
            - _compute_loss_decrease_rate(unclipped_multipliers, margin_changes, length * penalty, upper_bounds)
        )
        if abs(derivative) <= -0.1 * initial_derivative:
            break
        if derivative < 0:
            low = length
            low_derivative = derivative
        else:
            high = length
            high_derivative = derivative
    return length


@finite_kernel
def _compute_newton_step(
    signed_rows: np.ndarray,
    unclipped_multipliers: np.ndarray,
    upper_bounds: np.ndarray,
    penalty: float,
    weights: np.ndarray,
) -> np.ndarray:
    """Return the Newton step for `weights`. Only rows whose multiplier is within its bounds enter the Hessian."""
    clipped_multipliers = np.empty(len(signed_rows))
    free_rows = np.empty(signed_rows.shape)
    free_count = 0
    for r in range(len(signed_rows)):
        clipped_multipliers[r] = min(max(unclipped_multipliers[r], 0.0), upper_bounds[r])
        if 0 < unclipped_multipliers[r] < upper_bounds[r]:
            for k in range(signed_rows.shape[1]):
                free_rows[free_count, k] = signed_rows[r, k]
            free_count += 1
    negative_gradient = clipped_multipliers @ signed_rows
    hessian = penalty * (free_rows[:free_count].T @ free_rows[:free_count])
    hessian[0, 0] += 1e-3 * penalty  # the intercept has no penalty, and may have no curvature either
    for k in range(1, len(weights)):
        negative_gradient[k] -= weights[k]
        hessian[k, k] += 1
    return solve_normal_equations(hessian, negative_gradient)


@kernel
def _compute_intercept_shift(
    signed_rows: np.ndarray, margins: np.ndarray, multipliers: np.ndarray, upper_bounds: np.ndarray
) -> float:
    """Return the shift that centres the intercept in its optimal interval, or 0 if a sample lies on the margin."""
    low = -np.inf
    high = np.inf
    for r in range(len(signed_rows)):
        shift_to_margin = signed_rows[r, 0] * (1 - margins[r])
        is_inactive = multipliers[r] <= _BOUND_TOLERANCE * upper_bounds[r]
        if not is_inactive and multipliers[r] < (1 - _BOUND_TOLERANCE) * upper_bounds[r]:
            return 0.0
        if is_inactive == (signed_rows[r, 0] > 0):
            low = max(low, shift_to_margin)
        else:
            high = min(high, shift_to_margin)
    return (low + high) / 2 if np.isfinite(low + high) else 0.0


@kernel
def solve_linear_svm(
    signed_rows: np.ndarray, upper_bounds: np.ndarray, weights: np.ndarray, multipliers: np.ndarray, tolerance: float
) -> None:
    """Optimise `weights` and `multipliers` in place, starting from their current values.

    Parameters
    ----------
    signed_rows : ndarray of shape (sample_count, feature_count + 1)
        From `build_signed_rows`.
    upper_bounds : ndarray of shape (sample_count,)
        The value of C for each sample.
    weights : ndarray of shape (feature_count + 1,)
        The primal solution, with the intercept first.
    multipliers : ndarray of shape (sample_count,)
        The dual solution.
    tolerance : float
        Convergence threshold, in units of the margin.
    """
    margins = signed_rows @ weights
    penalty = upper_bounds.mean()
    for iteration in range(_MAX_OUTER_ITERATIONS):
        for _ in range(_MAX_NEWTON_STEPS):
            unclipped_multipliers = multipliers + penalty * (1 - margins)
            step = _compute_newton_step(signed_rows, unclipped_multipliers, upper_bounds, penalty, weights)
            margin_changes = signed_rows @ step
            slope = 0.0
            curvature = 0.0
            max_margin_change = 0.0
            for k in range(1, len(step)):
                slope += weights[k] * step[k]
                curvature += step[k] ** 2
            length = _search_step_length(unclipped_multipliers, margin_changes, upper_bounds, penalty, slope, curvature)
            for k in range(len(step)):
                weights[k] += length * step[k]
            for r in range(len(signed_rows)):
                margins[r] += length * margin_changes[r]
                max_margin_change = max(max_margin_change, abs(margin_changes[r]))
            if max_margin_change < max(tolerance, _PENALTY_GROWTH**-iteration):  # inexact in early iterations
                break
        violation = 0.0
        for r in range(len(signed_rows)):
            updated = min(max(multipliers[r] + penalty * (1 - margins[r]), 0.0), upper_bounds[r])
            violation = max(violation, abs(updated - multipliers[r]) / penalty)
            multipliers[r] = updated
        if max(violation, max_margin_change) < tolerance:
            break
        penalty *= _PENALTY_GROWTH
    weights[0] += _compute_intercept_shift(signed_rows, margins, multipliers, upper_bounds)


@kernel
def build_signed_rows(values: np.ndarray, is_positive: np.ndarray, feature_count: int) -> np.ndarray:
    """Return `y * [1, x]`, with y = ±1, for the first `len(is_positive)` rows and `feature_count` columns."""
    signed_rows = np.empty((len(is_positive), feature_count + 1))
    for r in range(len(signed_rows)):
        signed_rows[r, 0] = sign = 1.0 if is_positive[r] else -1.0
        for k in range(feature_count):
            signed_rows[r, k + 1] = sign * values[r, k]
    return signed_rows
