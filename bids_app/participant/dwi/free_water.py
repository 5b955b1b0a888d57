"""The free-water fraction of each voxel's signal, and the tensor of the remaining tissue compartment.

The signal is S0 [(1 - f) exp(-b g'Dg) + f exp(-b FREE_WATER_DIFFUSIVITY)]. Two shells determine f (Hoy 2014). One shell
does not, so there f is the value that gives the tissue a fixed mean diffusivity, and any increase in the tissue's own
diffusivity is measured as free water.
"""

from dataclasses import dataclass

import numpy as np
from dipy.reconst.dti import fractional_anisotropy

from bids_app.core.runtime.threads import map_in_threads
from bids_app.participant.dwi.gradients import GradientTable
from bids_app.participant.dwi.tensor import FittedTensors, compute_eigensystems, solve_symmetric_systems

ONE_SHELL = "one-shell"
TWO_SHELLS = "two-shell"
FREE_WATER_DIFFUSIVITY = 3e-3  # mm²/s, at body temperature
TISSUE_MD = 0.6e-3  # mm²/s, up to `_TISSUE_MD_REFERENCE_B`
_TISSUE_MD_REFERENCE_B = 1000
# The apparent diffusivity of tissue falls with b by this exponent. With it, white matter that is scanned at b = 1000
# and at b = 2000 gives the same fraction at both.
_TISSUE_MD_EXPONENT = -0.15
_MAX_FRACTION_WITH_TISSUE = 0.9  # above this, too little tissue signal remains to estimate a tensor
_PURE_WATER_MD = 0.9 * FREE_WATER_DIFFUSIVITY
_BISECTION_STEPS = 12
_MAX_ITERATIONS = 30
_VOXELS_PER_BLOCK = 1024
_DIAGONAL_INDICES = [0, 2, 5]  # in xx, xy, yy, xz, yz, zz
_UPPER_ROWS, _UPPER_COLUMNS = np.triu_indices(8)


@dataclass(frozen=True, eq=False)
class FreeWaterFit:
    """The free-water fraction and the tissue compartment's FA, with one value per voxel."""

    fraction: np.ndarray
    tissue_fa: np.ndarray  # 0 where the voxel is nearly all water

    @classmethod
    def from_tissue_tensors(cls, fraction: np.ndarray, tissue_tensors: np.ndarray) -> FreeWaterFit:
        """Compute FA from (element, voxel) `tissue_tensors`, ordered xx, xy, yy, xz, yz, zz."""
        eigenvalues = compute_eigensystems(np.ascontiguousarray(tissue_tensors.T, float), 0.0)[:, :3]
        return cls(fraction, fractional_anisotropy(eigenvalues) * (fraction < _MAX_FRACTION_WITH_TISSUE))


def compute_tissue_md(bval: float) -> float:
    """Return the mean diffusivity, in mm²/s, that the one-shell fit assumes for tissue at `bval`."""
    return TISSUE_MD * max(bval / _TISSUE_MD_REFERENCE_B, 1) ** _TISSUE_MD_EXPONENT


def _bisect_fraction(attenuation: np.ndarray, gradients: GradientTable) -> tuple[np.ndarray, np.ndarray]:
    """Return the fraction that gives the tissue its assumed MD, and the tissue's (element, voxel) tensors.

    `attenuation` is the (volume, voxel) signal of the weighted volumes divided by S0.
    """
    inverse_design = np.linalg.pinv(gradients.build_design_matrix()).astype(np.float32)
    water_attenuation = np.exp(-gradients.bvals * FREE_WATER_DIFFUSIVITY).astype(np.float32)[:, None]
    md_weights = inverse_design[_DIAGONAL_INDICES].mean(0)
    target_md = compute_tissue_md(float(gradients.bvals.max()))
    # Clipped, since no tissue diffuses faster than free water.
    excess = np.ascontiguousarray(np.maximum(attenuation - water_attenuation, 0))

    def compute_tissue_decay(fraction: np.ndarray) -> np.ndarray:
        return -np.log(water_attenuation + excess / (1 - fraction))

    fraction = np.zeros(attenuation.shape[1], np.float32)
    for step in 0.5 ** np.arange(1, _BISECTION_STEPS + 1, dtype=np.float32):
        fraction += step * (md_weights @ compute_tissue_decay(fraction + step) > target_md)
    return fraction, inverse_design @ compute_tissue_decay(fraction)


def _fit_with_fixed_tissue_md(
    signal: np.ndarray, gradients: GradientTable, tensors: FittedTensors
) -> tuple[np.ndarray, np.ndarray]:
    """Run `_bisect_fraction` on the shells that `tensors` were fitted to, with their prediction in place of NaN."""
    is_weighted = gradients.select_tensor_volumes() & (gradients.bvals > 0)
    signal = signal[is_weighted]
    table = gradients[is_weighted]
    imputed = np.where(np.isnan(signal), tensors.predict_signal(table), signal)
    attenuation = imputed / tensors.dipy_fit.S0_hat.astype(np.float32)
    starts = range(0, signal.shape[1], _VOXELS_PER_BLOCK)
    blocks = map_in_threads(
        lambda start: _bisect_fraction(attenuation[:, start : start + _VOXELS_PER_BLOCK], table), starts
    )
    return np.concatenate([block[0] for block in blocks]), np.hstack([block[1] for block in blocks])


def fit_free_water_one_shell(signal: np.ndarray, gradients: GradientTable, tensors: FittedTensors) -> FreeWaterFit:
    """Fit the fraction that gives the tissue its assumed MD. The parameters are as in `fit_free_water_two_shells`."""
    return FreeWaterFit.from_tissue_tensors(*_fit_with_fixed_tissue_md(signal, gradients, tensors))


def _run_levenberg_marquardt(
    design: np.ndarray, water_attenuation: np.ndarray, signal: np.ndarray, parameters: np.ndarray
) -> None:
    """Refine (8, voxel) `parameters` in place, ignoring NaN in (volume, voxel) `signal`.

    The first seven are the tissue's coefficients of the log-linear `design`. The last is the b=0 signal of free water,
    which is constrained to be non-negative.
    """
    columns = np.column_stack([design, water_attenuation])
    products = np.ascontiguousarray((columns[:, _UPPER_ROWS] * columns[:, _UPPER_COLUMNS]).T)
    is_tissue_term = _UPPER_COLUMNS < 7
    is_cross_term = (_UPPER_ROWS < 7) & (_UPPER_COLUMNS == 7)
    weights = np.isfinite(signal).astype(np.float32)
    signal = np.nan_to_num(signal)

    def evaluate_model(trial: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        tissue = np.exp(np.clip(design @ trial[:7], -20, 5)) * weights
        return tissue, signal - tissue - water_attenuation[:, None] * trial[7] * weights

    active = np.arange(signal.shape[1])
    damping = np.full(len(active), 1e-3, np.float32)
    tissue, residual = evaluate_model(parameters)
    for _ in range(_MAX_ITERATIONS):
        normal = np.empty((len(products), len(active)), np.float32)
        normal[is_tissue_term] = products[is_tissue_term] @ tissue**2
        normal[is_cross_term] = products[is_cross_term] @ tissue
        normal[-1] = products[-1] @ weights
        gradient = np.vstack([design.T @ (tissue * residual), water_attenuation @ residual])
        is_at_bound = (parameters[7, active] <= 0) & (gradient[7] <= 0)
        normal[is_cross_term] *= ~is_at_bound
        normal[_UPPER_ROWS == _UPPER_COLUMNS] *= 1 + damping
        step = np.nan_to_num(solve_symmetric_systems(normal + np.float32(1e-20), gradient), posinf=0, neginf=0)
        trial = parameters[:, active] + step
        trial[7] = np.maximum(trial[7], 0)
        trial_tissue, trial_residual = evaluate_model(trial)
        is_accepted = (trial_residual**2).sum(0) <= (residual**2).sum(0)
        is_unconverged = np.abs(trial - parameters[:, active]).max(0) > 1e-3
        parameters[:, active[is_accepted]] = trial[:, is_accepted]
        tissue = np.where(is_accepted, trial_tissue, tissue)
        residual = np.where(is_accepted, trial_residual, residual)
        damping = np.maximum(np.where(is_accepted, damping / 5, damping * 10), np.float32(1e-5))
        if not is_unconverged.any():
            break
        active = active[is_unconverged]
        damping = damping[is_unconverged]
        signal, weights, tissue, residual = (
            values.compress(is_unconverged, 1) for values in (signal, weights, tissue, residual)
        )


def fit_free_water_two_shells(signal: np.ndarray, gradients: GradientTable, tensors: FittedTensors) -> FreeWaterFit:
    """Fit both compartments by non-linear least squares.

    `signal` is (volume, voxel), with NaN for excluded samples. `tensors` is the single-tensor fit of the same voxels,
    which gives the initial values.
    """
    max_bval = gradients.bvals.max()
    design = np.column_stack([-gradients.build_design_matrix() / max_bval, np.ones(len(gradients))]).astype(np.float32)
    water_attenuation = np.exp(-gradients.bvals * FREE_WATER_DIFFUSIVITY).astype(np.float32)
    fraction, tissue_tensors = _fit_with_fixed_tissue_md(signal, gradients, tensors)
    parameters = np.vstack([tissue_tensors * max_bval, np.log(1 - fraction), fraction]).astype(np.float32)
    b0_signal = tensors.dipy_fit.S0_hat.astype(np.float32)

    def fit_block(start: int) -> None:
        block = slice(start, start + _VOXELS_PER_BLOCK)
        attenuation = np.ascontiguousarray(signal[:, block] / b0_signal[block], np.float32)
        _run_levenberg_marquardt(design, water_attenuation, attenuation, parameters[:, block])

    map_in_threads(fit_block, range(0, len(fraction), _VOXELS_PER_BLOCK))
    fraction = parameters[7] / (parameters[7] + np.exp(np.clip(parameters[6], -20, 5)))
    # In CSF the model is degenerate: a tissue compartment with the diffusivity of water fits equally well.
    fraction[tensors.get_metric("md") > _PURE_WATER_MD] = 1
    return FreeWaterFit.from_tissue_tensors(fraction, parameters[:6] / max_bval)
