"""Least squares: a basis of the covariates, and kernels that solve normal equations by their Cholesky factor."""

import numpy as np
from scipy import linalg

from bids_app.core.runtime.kernels import kernel

_MIN_LAPACK_SIZE = 40  # for fewer unknowns, the call overhead exceeds the cost of the factorisation


def compute_covariate_basis(covariates: np.ndarray) -> np.ndarray:
    """Return an orthonormal basis of an intercept and `covariates`, which must have no missing values."""
    scaled = covariates / (np.abs(covariates).max(0) + 1e-300)
    return linalg.orth(np.column_stack([np.ones(len(covariates)), scaled]), 1e-8)


@kernel
def compute_cholesky_factor(gram: np.ndarray) -> np.ndarray:
    """Return U with UᵀU = `gram`, which must be positive definite. Only the upper triangle of the result is valid."""
    size = len(gram)
    if size >= _MIN_LAPACK_SIZE:
        return np.ascontiguousarray(np.linalg.cholesky(gram).T)
    upper = gram.copy()
    for i in range(size):
        columns = range(np.uint64(i), np.uint64(size))  # unsigned, so that the loops vectorise
        unrolled_end = i - i % 4
        for j in range(0, unrolled_end, 4):  # unrolled, so that each load of row i serves four earlier rows
            a, b, c, d = upper[j, i], upper[j + 1, i], upper[j + 2, i], upper[j + 3, i]
            for k in columns:
                upper[i, k] = (
                    upper[i, k] - a * upper[j, k] - b * upper[j + 1, k] - c * upper[j + 2, k] - d * upper[j + 3, k]
                )
        for j in range(unrolled_end, i):
            factor = upper[j, i]
            for k in columns:
                upper[i, k] -= factor * upper[j, k]
        pivot = np.sqrt(upper[i, i])
        for k in columns:
            upper[i, k] /= pivot
    return upper


@kernel
def solve_forward_substitution(upper: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Solve Uᵀx = `target` for U = `upper`. The first k elements of x also solve the leading k x k system."""
    solution = target.copy()
    for i in range(len(solution)):
        value = solution[i] / upper[i, i]
        solution[i] = value
        for k in range(np.uint64(i + 1), np.uint64(len(solution))):
            solution[k] -= value * upper[i, k]
    return solution


@kernel
def solve_back_substitution(upper: np.ndarray, target: np.ndarray, count: int) -> np.ndarray:
    """Solve the leading `count` x `count` system of Ux = `target`, for U = `upper`."""
    solution = np.empty(count)
    for i in range(count - 1, -1, -1):
        value = target[i]
        for k in range(np.uint64(i + 1), np.uint64(count)):
            value -= upper[i, k] * solution[k]
        solution[i] = value / upper[i, i]
    return solution


@kernel
def solve_cholesky_columns(upper: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Solve UᵀUX = `targets` for U = `upper`. The inner loops run along rows, so that they vectorise."""
    solution = targets.copy()
    size, column_count = solution.shape
    for i in range(size):
        row = solution[i]
        pivot = upper[i, i]
        for j in range(i):
            solved_row = solution[j]
            factor = upper[j, i]
            for k in range(column_count):
                row[k] -= factor * solved_row[k]
        for k in range(column_count):
            row[k] /= pivot
    for i in range(size - 1, -1, -1):
        row = solution[i]
        pivot = upper[i, i]
        for j in range(i + 1, size):
            solved_row = solution[j]
            factor = upper[i, j]
            for k in range(column_count):
                row[k] -= factor * solved_row[k]
        for k in range(column_count):
            row[k] /= pivot
    return solution


@kernel
def solve_normal_equations(gram: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Solve `gram @ x = target` for a positive definite `gram`."""
    upper = compute_cholesky_factor(gram)
    return solve_back_substitution(upper, solve_forward_substitution(upper, target), len(target))
