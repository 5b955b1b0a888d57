"""Linear and RBF SVMs with balanced class weights, solved by sequential minimal optimisation (SMO).

A linear SVM with many more samples than features uses `linear_svm.py` instead.

The unknowns are beta = y * alpha. Adding features is a low-rank update of the Gram matrix, and each solution
warm-starts the next, so a sweep over the feature count costs little more than one fit.

The RBF kernel is exp(-width * mean squared difference per feature), so that one grid of widths suits any feature
count. A width of 0 selects the linear kernel.
"""

from dataclasses import dataclass

import numpy as np
from scipy.spatial.distance import cdist

from bids_app.core.runtime.kernels import finite_kernel, kernel
from bids_app.core.runtime.threads import run_in_chunks
from bids_app.learn.linear_svm import build_signed_rows, should_use_newton_solver, solve_linear_svm

SVM_TOLERANCE = 1e-3  # LIBSVM's default


@kernel
def _compute_dual_bounds(is_positive: np.ndarray, c: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the lower and upper bounds of beta, with `c` weighted inversely to class size."""
    lower_bounds = np.zeros(len(is_positive))
    upper_bounds = np.zeros(len(is_positive))
    positive_count = is_positive.sum()
    for i in range(len(is_positive)):
        if is_positive[i]:
            upper_bounds[i] = c * len(is_positive) / (2 * positive_count)
        else:
            lower_bounds[i] = -c * len(is_positive) / (2 * (len(is_positive) - positive_count))
    return lower_bounds, upper_bounds


@finite_kernel
def _find_threshold_index(values: np.ndarray, threshold: float) -> int:
    """Return the first index where `values >= threshold`, or else the last. With no early exit, it vectorises."""
    first_index = len(values) - 1
    for t in range(len(values)):
        first_index = min(first_index, t if values[t] >= threshold else len(values))
    return first_index


@finite_kernel
def _solve_smo(
    gram: np.ndarray,
    lower_bounds: np.ndarray,
    upper_bounds: np.ndarray,
    beta: np.ndarray,
    residuals: np.ndarray,
    tolerance: float,
) -> float:
    """Optimise `beta` and `residuals` = y - gram @ beta in place, and return the intercept."""
    sample_count = len(beta)
    max_residual = 0.0
    min_residual = 0.0
    diagonal = np.empty(sample_count)
    scores = np.empty(sample_count)
    for t in range(sample_count):
        diagonal[t] = gram[t, t]
    for _ in range(100_000 + 200 * sample_count):
        # Each search computes the extreme value in a loop that vectorises, and then finds its index.
        max_residual = -1e30
        min_residual = 1e30
        for t in range(sample_count):
            scores[t] = residuals[t] if beta[t] < upper_bounds[t] else -1e30
            candidate = residuals[t] if beta[t] > lower_bounds[t] else 1e30
            max_residual = scores[t] if scores[t] > max_residual else max_residual
            min_residual = candidate if candidate < min_residual else min_residual
        if max_residual - min_residual < tolerance:
            break
        i = _find_threshold_index(scores, max_residual)
        row_i = gram[i]
        max_gain = 0.0
        for t in range(sample_count):  # second-order selection of the second variable
            gap = max_residual - residuals[t] if (beta[t] > lower_bounds[t]) & (residuals[t] < max_residual) else 0.0
            scores[t] = gap * gap / (abs(diagonal[i] + diagonal[t] - 2 * row_i[t]) + 1e-12)
            max_gain = scores[t] if scores[t] > max_gain else max_gain
        j = _find_threshold_index(scores, max_gain)
        curvature = abs(diagonal[i] + diagonal[j] - 2 * row_i[j]) + 1e-12
        row_j = gram[j]
        max_increase = upper_bounds[i] - beta[i]
        max_decrease = beta[j] - lower_bounds[j]
        step = min((max_residual - residuals[j]) / curvature, max_increase, max_decrease)
        beta[i] = upper_bounds[i] if step == max_increase else beta[i] + step
        beta[j] = lower_bounds[j] if step == max_decrease else beta[j] - step
        for t in range(sample_count):
            residuals[t] -= step * (row_i[t] - row_j[t])
    residual_sum = 0.0
    free_count = 0
    for t in range(sample_count):
        if lower_bounds[t] + 1e-12 < beta[t] < upper_bounds[t] - 1e-12:
            residual_sum += residuals[t]
            free_count += 1
    return residual_sum / free_count if free_count else (max_residual + min_residual) / 2


def _compute_rbf_kernel(first: np.ndarray, second: np.ndarray, width: float) -> np.ndarray:
    return np.exp(-width * cdist(first, second, "sqeuclidean") / first.shape[1])


@dataclass(frozen=True, eq=False)
class DecisionFunction:
    """A fitted SVM. A linear one stores its weights as a single support vector, and hence no participant's data."""

    support_vectors: np.ndarray
    dual_coefficients: np.ndarray
    intercept: float
    kernel_width: float

    @classmethod
    def fit(cls, values: np.ndarray, is_positive: np.ndarray, c: float, width: float) -> DecisionFunction:
        """Fit to `values` of shape (sample, feature), with cost `c` and kernel `width` (0 for linear)."""
        values = np.asarray(values, float)
        beta = np.zeros(len(values))
        is_positive = np.ascontiguousarray(is_positive)
        if not width and should_use_newton_solver(len(values), values.shape[1], SVM_TOLERANCE):
            lower_bounds, upper_bounds = _compute_dual_bounds(is_positive, c)
            rows = build_signed_rows(np.ascontiguousarray(values), is_positive, values.shape[1])
            weights = np.zeros(rows.shape[1])
            solve_linear_svm(rows, upper_bounds - lower_bounds, weights, beta, SVM_TOLERANCE)
            return cls(weights[None, 1:], np.ones(1), float(weights[0]), 0.0)
        gram = _compute_rbf_kernel(values, values, width) if width else values @ values.T
        intercept = _solve_smo(gram, *_compute_dual_bounds(is_positive, c), beta, 2.0 * is_positive - 1, SVM_TOLERANCE)
        if width:
            return cls(values[beta != 0], beta[beta != 0], intercept, width)
        return cls((beta @ values)[None], np.ones(1), intercept, 0.0)

    @property
    def weights(self) -> np.ndarray:
        """The feature weights; for an RBF kernel, the direction of its linear part."""
        return self.dual_coefficients @ self.support_vectors

    def compute_decisions(self, values: np.ndarray) -> np.ndarray:
        """Return a decision value for each row of `values`, above 0 for the positive class."""
        kernel_matrix = (
            _compute_rbf_kernel(values, self.support_vectors, self.kernel_width)
            if self.kernel_width
            else values @ self.support_vectors.T
        )
        return kernel_matrix @ self.dual_coefficients + self.intercept


@kernel
def _write_test_decisions(gram: np.ndarray, beta: np.ndarray, intercept: float, out: np.ndarray) -> None:
    """Write the decision values of the test rows, which follow the `len(beta)` training rows in `gram`, to `out`."""
    for i in range(len(out)):
        out[i] = intercept
        for t in range(len(beta)):
            out[i] += gram[len(beta) + i, t] * beta[t]


@kernel
def _run_smo_sweep(
    values: np.ndarray,
    is_positive: np.ndarray,
    feature_counts: np.ndarray,
    widths: np.ndarray,
    c_values: np.ndarray,
    tolerance: float,
    out: np.ndarray,
) -> None:
    """Write the test rows' decision values to `out`, of shape (feature count, width, C, test row).

    `values` has the training rows and then the test rows, with its columns in rank order.
    """
    train_count = len(is_positive)
    row_count = len(values)
    is_linear = widths[0] == 0
    gram = np.zeros((row_count, train_count))
    kernel_matrix = np.empty((row_count, train_count))
    squared_norms = np.zeros(row_count)
    signs = np.empty(train_count)
    beta = np.zeros((len(c_values), train_count))
    residuals = np.empty((len(c_values), train_count))
    bounds = [_compute_dual_bounds(is_positive, c) for c in c_values]
    for t in range(train_count):
        signs[t] = 1.0 if is_positive[t] else -1.0
        for c in range(len(c_values)):
            residuals[c, t] = signs[t]
    feature_count = 0
    for s in range(len(feature_counts)):
        added_count = min(feature_counts[s], values.shape[1]) - feature_count
        added_columns = np.empty((row_count, added_count))
        for i in range(row_count):
            for k in range(added_count):
                added_columns[i, k] = values[i, feature_count + k]
                squared_norms[i] += added_columns[i, k] * added_columns[i, k]
        if added_count:
            np.dot(added_columns, added_columns[:train_count].T, kernel_matrix)
            for i in range(row_count):
                for t in range(train_count):
                    gram[i, t] += kernel_matrix[i, t]
            for c in range(len(c_values) if is_linear else 0):
                for i in range(train_count):
                    weight = beta[c, i]
                    for t in range(train_count if weight else 0):
                        residuals[c, t] -= weight * kernel_matrix[i, t]
        feature_count += added_count
        for c in range(len(c_values) if is_linear else 0):
            intercept = _solve_smo(gram, bounds[c][0], bounds[c][1], beta[c], residuals[c], tolerance)
            _write_test_decisions(gram, beta[c], intercept, out[s, 0, c])
        for w in range(0 if is_linear else len(widths)):
            for i in range(row_count):
                for t in range(train_count):
                    if w and widths[w] == 2 * widths[w - 1]:
                        kernel_matrix[i, t] *= kernel_matrix[i, t]
                    else:
                        kernel_matrix[i, t] = np.exp(
                            -widths[w] * (squared_norms[i] + squared_norms[t] - 2 * gram[i, t]) / feature_count
                        )
            for t in range(train_count):
                beta[0, t] = 0.0
                residuals[0, t] = signs[t]
            for c in range(len(c_values)):  # C increases, so each solution is a feasible warm start for the next
                intercept = _solve_smo(kernel_matrix, bounds[c][0], bounds[c][1], beta[0], residuals[0], tolerance)
                _write_test_decisions(kernel_matrix, beta[0], intercept, out[s, w, c])


@kernel
def _run_newton_sweep(
    values: np.ndarray,
    is_positive: np.ndarray,
    feature_counts: np.ndarray,
    c_values: np.ndarray,
    tolerance: float,
    out: np.ndarray,
) -> None:
    """Fill `out` as `_run_smo_sweep` does, for the linear kernel. Each feature count warm-starts the next."""
    train_count = len(is_positive)
    weights = np.zeros((len(c_values), values.shape[1] + 1))
    multipliers = np.zeros((len(c_values), train_count))
    for s in range(len(feature_counts)):
        feature_count = min(feature_counts[s], values.shape[1])
        rows = build_signed_rows(values, is_positive, feature_count)
        for c in range(len(c_values)):
            lower_bounds, upper_bounds = _compute_dual_bounds(is_positive, c_values[c])
            solve_linear_svm(
                rows, upper_bounds - lower_bounds, weights[c, : feature_count + 1], multipliers[c], tolerance
            )
            for i in range(len(values) - train_count):
                decision = weights[c, 0]
                for k in range(feature_count):
                    decision += weights[c, k + 1] * values[train_count + i, k]
                out[s, 0, c, i] = decision


def evaluate_svm_grid(
    values: np.ndarray,
    labellings: np.ndarray,
    feature_orders: np.ndarray,
    grid: tuple[np.ndarray, np.ndarray, np.ndarray],
    tolerance: float,
) -> np.ndarray:
    """Fit an SVM for each labelling and each point of `grid`, and return its decision values for the test rows.

    Parameters
    ----------
    values : ndarray of shape (train_count + test_count, feature_count)
    labellings : ndarray of shape (labelling_count, train_count)
        True for the positive class.
    feature_orders : ndarray of shape (labelling_count, ranked_count)
        Column indices of `values`, in rank order.
    grid : tuple of ndarray
        The feature counts, kernel widths and values of C, each in ascending order.
    tolerance : float
        Convergence threshold of the solver.

    Returns
    -------
    ndarray of shape (labelling, feature count, width, C, test row)
    """
    feature_counts, widths, c_values = grid
    values = np.ascontiguousarray(values)
    labellings = np.ascontiguousarray(labellings)
    decisions = np.empty((len(labellings), *map(len, grid), len(values) - labellings.shape[1]))
    use_newton = widths[0] == 0 and should_use_newton_solver(labellings.shape[1], feature_orders.shape[1], tolerance)

    def evaluate_labellings(start: int, stop: int) -> None:
        for index in range(start, stop):
            ranked_values = np.ascontiguousarray(values.take(feature_orders[index], axis=1), float)
            if use_newton:
                _run_newton_sweep(
                    ranked_values, labellings[index], feature_counts, c_values, tolerance, decisions[index]
                )
            else:
                _run_smo_sweep(
                    ranked_values, labellings[index], feature_counts, widths, c_values, tolerance, decisions[index]
                )

    run_in_chunks(evaluate_labellings, len(labellings))
    return decisions
