"""Fit of a blurred, curved sheet of white matter to the intensity profiles that cross it.

Along each profile the layers are CSF, the sheet, a cleft of CSF and grey matter. The blur is part of the model, so
the thickness can be estimated even if the sheet is too thin to reach the intensity of white matter, or the cleft
that of CSF. Each parameter is a quadratic polynomial of the profile's position (u, v) in the unit disc. Intensities
are normalised to 0 in CSF and 1 in white matter.
"""

from dataclasses import dataclass

import numpy as np
from scipy import special

# The rows of the coefficient matrix. `_LOG_CLEFT` is the logarithm of the cleft's width in mm.
_INNER_MM, _THICKNESS_MM, _LOG_CLEFT, _GREY, _WHITE, _CSF, _BLUR_MM = range(7)
_CONSTANT_STD = 1e-4  # fixes a coefficient at its prior mean
# The prior SD of each parameter's constant, linear and quadratic coefficients, in the columns of `_compute_basis`.
_PRIOR_STDS = np.repeat(
    [
        [2.0, 1.0, 0.1],
        [0.8, 0.5, 0.1],
        [0.2, 0.15, 0.15],
        [0.1, 0.1, _CONSTANT_STD],
        [0.025, _CONSTANT_STD, _CONSTANT_STD],
        [0.05, _CONSTANT_STD, _CONSTANT_STD],
        [0.03, _CONSTANT_STD, _CONSTANT_STD],
    ],
    [1, 2, 3],
    axis=1,
)
_PRIOR_THICKNESS_MM = 3.0
_PRIOR_CLEFT_MM = 0.5
_MIN_THICKNESS_MM = 0.3
_MAX_INTENSITY = 1.1  # brighter samples are arteries or their flow artefacts
_NOISE_STD = 0.15  # per sample; above the true noise, because adjacent samples are correlated
_OUTLIER_SCALE = 0.15  # of the Cauchy loss
_MARGIN_MM = 2.0  # samples further from the sheet belong to other structures
_MAX_STEP = 0.5
_STEP_TOLERANCE = 0.005
_ITERATION_RANGE = (6, 25)


def _compute_basis(u: np.ndarray, v: np.ndarray) -> np.ndarray:
    """Return the polynomial terms along the first axis. All but the first have a mean of 0 over the unit disc."""
    return np.stack([np.ones_like(u), u, v, u * u - 0.25, v * v - 0.25, u * v])


@dataclass(frozen=True, eq=False)
class SheetFit:
    """The fitted sheet. Offsets and thicknesses are in mm along the profiles."""

    coefficients: np.ndarray  # (parameter, polynomial term)

    @property
    def mean_thickness_mm(self) -> float:
        return float(self.coefficients[_THICKNESS_MM, 0])

    @property
    def midsurface_gradient(self) -> np.ndarray:
        """The mean derivatives of the midsurface's offset with respect to u and v."""
        return self.coefficients[_INNER_MM, 1:3] + self.coefficients[_THICKNESS_MM, 1:3] / 2

    def compute_borders(self, u: np.ndarray, v: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the offsets of the inner and outer surfaces at (`u`, `v`)."""
        inner_mm, thickness_mm = np.tensordot(self.coefficients[[_INNER_MM, _THICKNESS_MM]], _compute_basis(u, v), 1)
        return inner_mm, inner_mm + thickness_mm


def _evaluate_model(parameters: np.ndarray, offsets_mm: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the intensities, their Jacobian of shape (profile, parameter, sample), and the window around the sheet.

    `parameters` has shape (parameter, profile, 1).
    """
    inner_mm, thickness_mm, log_cleft, grey, white, csf, blur_mm = parameters
    outer_mm = inner_mm + np.maximum(thickness_mm, _MIN_THICKNESS_MM)
    cleft_mm = np.exp(log_cleft)
    z = (offsets_mm - np.stack([inner_mm, outer_mm, outer_mm + cleft_mm])) / blur_mm
    steps = special.ndtr(z)
    step_heights = np.stack([white - csf, csf - white, grey - csf])
    edge_derivatives = -step_heights * np.exp(-z * z / 2) / (np.sqrt(2 * np.pi) * blur_mm)
    white_fraction = steps[0] - steps[1]
    derivatives = [
        edge_derivatives.sum(0),
        edge_derivatives[1:].sum(0),
        edge_derivatives[2] * cleft_mm,
        steps[2],
        white_fraction,
        1 - white_fraction - steps[2],
        (edge_derivatives * z).sum(0),
    ]
    distance_mm = np.maximum(inner_mm - offsets_mm, offsets_mm - outer_mm)
    window = np.clip(_MARGIN_MM + 0.5 - distance_mm, 0, 1)
    return csf + (step_heights * steps).sum(0), np.stack(derivatives, axis=1), window


def _compute_profile_weights(profiles: np.ndarray, offsets_mm: np.ndarray, u: np.ndarray, v: np.ndarray) -> np.ndarray:
    """Return precisions that fall toward the rim of the disc, and where a bright artefact could hide the cleft."""
    peaks = profiles[:, np.abs(offsets_mm) < _PRIOR_THICKNESS_MM / 2 + _MARGIN_MM + 1].max(1)
    excess = np.maximum(peaks - _MAX_INTENSITY, 0) / _OUTLIER_SCALE
    return (1.15 - u * u - v * v) / (1 + excess**4) / _NOISE_STD**2


def fit_sheet(
    profiles: np.ndarray, offsets_mm: np.ndarray, u: np.ndarray, v: np.ndarray, grey: float, blur_mm: float
) -> SheetFit:
    """Find the maximum a posteriori sheet by iteratively reweighted Gauss-Newton steps.

    Parameters
    ----------
    profiles : ndarray of shape (profile, sample)
        Normalised intensities. The sheet must lie within about 2 mm of offset 0.
    offsets_mm : ndarray of shape (sample,)
        Positions along each profile, increasing from the CSF to the grey matter.
    u, v : ndarray of shape (profile,)
        Positions of the profiles in the unit disc.
    grey, blur_mm : float
        The expected intensity of grey matter, and the expected SD of the point spread function.
    """
    basis = _compute_basis(u, v)
    profile_weights = _compute_profile_weights(profiles, offsets_mm, u, v)[:, None]
    profiles = np.minimum(profiles, _MAX_INTENSITY)
    prior_means = np.zeros_like(_PRIOR_STDS)
    prior_means[:, 0] = -_PRIOR_THICKNESS_MM / 2, _PRIOR_THICKNESS_MM, np.log(_PRIOR_CLEFT_MM), grey, 1, 0, blur_mm
    prior_precisions = _PRIOR_STDS.ravel() ** -2
    coefficients = prior_means.copy()
    min_iteration_count, max_iteration_count = _ITERATION_RANGE
    for iteration in range(max_iteration_count):
        predicted, jacobian, window = _evaluate_model((coefficients @ basis)[:, :, None], offsets_mm)
        residuals = profiles - predicted
        outlier_scale = _OUTLIER_SCALE * (1 + 4 * 0.5**iteration)  # annealed, since the first residuals are large
        weighted_jacobian = jacobian * (profile_weights * window / (1 + (residuals / outlier_scale) ** 2))[:, None]
        hessian = np.einsum(
            "pab,kp,lp->akbl", weighted_jacobian @ jacobian.swapaxes(1, 2), basis, basis, optimize=True
        ).reshape(coefficients.size, -1)
        gradient = (basis @ (weighted_jacobian * residuals[:, None]).sum(2)).T
        step = np.linalg.solve(
            hessian + np.diag(prior_precisions),
            gradient.ravel() + prior_precisions * (prior_means - coefficients).ravel(),
        )
        step_size = np.abs(step).max()
        coefficients += step.reshape(coefficients.shape) * _MAX_STEP / max(step_size, _MAX_STEP)
        if iteration >= min_iteration_count and step_size < _STEP_TOLERANCE:
            break
    return SheetFit(coefficients)
