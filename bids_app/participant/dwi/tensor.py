"""The diffusion tensor by non-linear least squares, as a fast solver for DIPY's `TensorModel`."""

from dataclasses import dataclass

import numpy as np
from dipy.core.gradients import gradient_table
from dipy.reconst import dti

from bids_app.core.runtime.kernels import inline_kernel, kernel
from bids_app.core.runtime.threads import map_in_threads
from bids_app.participant.dwi.gradients import GradientTable

# In mm²/s; flowing CSF measures up to 0.004. Where a weighted signal is zero the fit is unbounded, and a single voxel
# would dominate a regional mean.
_MAX_DIFFUSIVITY = 5e-3
_VOXELS_PER_BLOCK = 4096
_PARAMETER_COUNT = 7  # six tensor elements and log S0
_UPPER_ROWS, _UPPER_COLUMNS = np.triu_indices(_PARAMETER_COUNT)


@inline_kernel
def _subtract_product(target: np.ndarray, first: np.ndarray, second: np.ndarray) -> None:
    for n in range(len(target)):
        target[n] -= first[n] * second[n]


@kernel
def solve_symmetric_systems(upper: np.ndarray, right_side: np.ndarray) -> np.ndarray:
    """Solve one small symmetric system per voxel by Gaussian elimination, overwriting both arguments.

    `upper` is (element, voxel), in the order of `np.triu_indices`, and `right_side` is (unknown, voxel). Voxels are
    the last axis so that the loops vectorise.
    """
    size, voxel_count = right_side.shape
    factor = np.empty_like(right_side[0])
    offsets = [i * size - i * (i + 1) // 2 for i in range(size)]  # element (i, j) is row offsets[i] + j of `upper`
    for i in range(size):
        pivot = upper[offsets[i] + i]
        for j in range(i + 1, size):
            for n in range(voxel_count):
                factor[n] = upper[offsets[i] + j, n] / pivot[n]
            for k in range(j, size):
                _subtract_product(upper[offsets[j] + k], factor, upper[offsets[i] + k])
            _subtract_product(right_side[j], factor, right_side[i])
    for i in range(size - 1, -1, -1):
        for j in range(i + 1, size):
            _subtract_product(right_side[i], upper[offsets[i] + j], right_side[j])
        for n in range(voxel_count):
            right_side[i, n] /= upper[offsets[i] + i, n]
    return right_side


@kernel
def compute_eigensystems(lower: np.ndarray, min_eigenvalue: float) -> np.ndarray:
    """Diagonalise tensors by Jacobi rotations. Each row of `lower` starts with xx, xy, yy, xz, yz and zz.

    The result is (voxel, 12), in DIPY's layout: three descending eigenvalues, clipped at `min_eigenvalue`, and then
    the flattened matrix whose columns are the eigenvectors.
    """
    result = np.empty((len(lower), 12))
    a = np.empty((3, 3))  # the tensor, which converges to a diagonal matrix
    v = np.empty((3, 3))  # the product of the rotations
    for n in range(len(lower)):
        for i in range(3):
            for j in range(3):
                a[i, j] = lower[n, max(i, j) * (max(i, j) + 1) // 2 + min(i, j)]
                v[i, j] = i == j
        for iteration in range(30):
            p = iteration % 3
            q = (iteration + 1) % 3
            r = (iteration + 2) % 3
            if abs(a[0, 1]) + abs(a[0, 2]) + abs(a[1, 2]) <= 1e-8 * (abs(a[0, 0]) + abs(a[1, 1]) + abs(a[2, 2])):
                break
            gap = a[q, q] - a[p, p]
            # The tangent and the cosine of the rotation that zeroes a[p, q].
            t = 2 * a[p, q] / (gap + np.copysign(np.sqrt(gap * gap + 4 * a[p, q] ** 2) + 1e-300, gap))
            c = 1 / np.sqrt(1 + t * t)
            a[p, p] = a[p, p] - t * a[p, q]
            a[q, q] = a[q, q] + t * a[p, q]
            a[r, p], a[r, q] = c * (a[r, p] - t * a[r, q]), c * (a[r, q] + t * a[r, p])
            a[p, q] = 0
            a[q, p] = 0
            a[p, r] = a[r, p]
            a[q, r] = a[r, q]
            for i in range(3):
                v[i, p], v[i, q] = c * (v[i, p] - t * v[i, q]), c * (v[i, q] + t * v[i, p])
        for i in range(3):
            rank = 0
            for j in range(3):
                rank += a[j, j] > a[i, i] or (a[j, j] == a[i, i] and j < i)
            result[n, rank] = max(a[i, i], min_eigenvalue)
            for j in range(3):
                result[n, 3 + 3 * j + rank] = v[j, i]
    return result


def _fit_block(design: np.ndarray, signal: np.ndarray, iterations: int) -> np.ndarray:
    """Return (7, voxel) parameters, from a weighted log-linear fit and up to `iterations` Gauss-Newton steps.

    `signal` is (volume, voxel) and at most 1, with NaN for excluded samples.
    """
    products = np.ascontiguousarray((design[:, _UPPER_ROWS] * design[:, _UPPER_COLUMNS]).T)
    is_finite = np.isfinite(signal)
    sample_mask = is_finite.astype(np.float32)
    signal = np.where(is_finite, signal, np.float32(1))

    def solve_least_squares(weights: np.ndarray, weighted_target: np.ndarray) -> np.ndarray:
        normal = products @ weights
        normal[_UPPER_ROWS == _UPPER_COLUMNS] *= np.float32(1 + 1e-6)
        solution = solve_symmetric_systems(normal + np.float32(1e-20), design.T @ weighted_target)
        return np.where(np.isfinite(solution), solution, np.float32(0))

    def evaluate_model(parameters: np.ndarray) -> np.ndarray:
        return np.exp(np.clip(design @ parameters, -20, 5))

    weights = sample_mask * (signal**2 + np.float32(1e-5))
    parameters = solve_least_squares(weights, weights * np.log(signal))
    signal *= sample_mask
    active = np.arange(signal.shape[1])
    predicted = evaluate_model(parameters) * sample_mask
    step_size = np.ones(len(active), np.float32)
    for _ in range(iterations):
        residual = signal - predicted
        step = step_size * solve_least_squares(predicted**2, predicted * residual)
        trial = evaluate_model(parameters.take(active, axis=1) + step) * sample_mask
        is_accepted = ((signal - trial) ** 2).sum(0) <= (residual**2).sum(0)
        parameters[:, active] += step * is_accepted
        trial[:, ~is_accepted] = predicted[:, ~is_accepted]
        predicted = trial
        step_size = np.where(is_accepted, np.float32(1), step_size / 4)
        is_unconverged = np.abs(step).max(0) > 1e-3
        if not is_unconverged.any():
            break
        if not is_unconverged.all():
            active = active[is_unconverged]
            step_size = step_size[is_unconverged]
            # Boolean indexing would change the memory order, which slows every later step.
            signal, sample_mask, predicted = (
                values.compress(is_unconverged, axis=1) for values in (signal, sample_mask, predicted)
            )
    return parameters


def fit_tensor_gauss_newton(design_matrix: np.ndarray, data: np.ndarray, iterations: int = 20, **_: object) -> tuple:
    """Fit (voxel, volume) `data` with the log-linear `design_matrix`, as a `fit_method` of DIPY's `TensorModel`."""
    column_scales = np.abs(design_matrix).max(0)
    design = (design_matrix / column_scales).astype(np.float32)
    max_signal = np.fmax.reduce(data, axis=1)
    parameters = np.empty((len(data), _PARAMETER_COUNT))

    def fit_voxels(start: int) -> None:
        block = slice(start, start + _VOXELS_PER_BLOCK)
        signal = np.ascontiguousarray(data[block].T / max_signal[block], np.float32)
        parameters[block] = _fit_block(design, signal, iterations).T / column_scales

    map_in_threads(fit_voxels, range(0, len(data), _VOXELS_PER_BLOCK))
    eigensystems = compute_eigensystems(parameters, 1e-6 / column_scales.max())
    eigensystems[:, :3] = np.minimum(eigensystems[:, :3], _MAX_DIFFUSIVITY)
    b0_signal = max_signal * np.exp(-np.clip(parameters[:, 6], -20, 20))
    return (eigensystems, b0_signal[:, None]), None


@dataclass(frozen=True, eq=False)
class FittedTensors:
    """Tensors with one row per voxel, in the frame of the gradients, in mm²/s."""

    dipy_fit: dti.TensorFit
    residual_std: np.ndarray  # of the signal about the model; NaN if there are no more volumes than parameters

    @property
    def elements(self) -> np.ndarray:
        """The (voxel, 6) elements in the order of BIDS: xx, xy, xz, yy, yz, zz."""
        return self.dipy_fit.lower_triangular()[:, [0, 1, 3, 2, 4, 5]]

    @property
    def principal_direction(self) -> np.ndarray:
        return self.dipy_fit.evecs[:, :, 0]

    def get_metric(self, name: str) -> np.ndarray:
        """Return the attribute `name` of DIPY's fit, such as "fa" or "md"."""
        return getattr(self.dipy_fit, name)

    def predict_signal(self, gradients: GradientTable) -> np.ndarray:
        """Return the model's (volume, voxel) signal for `gradients`."""
        design = gradients.build_design_matrix().astype(np.float32)
        exponent = design @ self.dipy_fit.lower_triangular().T.astype(np.float32)
        return self.dipy_fit.S0_hat.astype(np.float32) * np.exp(-exponent)


def build_tensor_model(gradients: GradientTable, **options: object) -> dti.TensorModel:
    """Return a DIPY model with `options`. Its `fit_method` defaults to `fit_tensor_gauss_newton`."""
    table = gradient_table(gradients.bvals, bvecs=gradients.vectors, b0_threshold=0)
    return dti.TensorModel(table, return_S0_hat=True, **{"fit_method": fit_tensor_gauss_newton, **options})


def fit_tensors(signal: np.ndarray, gradients: GradientTable, iterations: int = 20) -> FittedTensors:
    """Fit a tensor to each voxel of (volume, voxel) `signal`, ignoring NaN. With 0 `iterations` it is log-linear."""
    model = build_tensor_model(gradients, iterations=iterations, min_signal=1e-6 * float(np.nanmax(signal)))
    fit = model.fit(signal.T)
    sum_of_squares = np.nansum((signal - FittedTensors(fit, np.empty(0)).predict_signal(gradients)) ** 2, axis=0)
    degrees_of_freedom = np.isfinite(signal).sum(0) - _PARAMETER_COUNT
    return FittedTensors(fit, np.sqrt(sum_of_squares / np.where(degrees_of_freedom > 0, degrees_of_freedom, np.nan)))
