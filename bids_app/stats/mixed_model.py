"""Linear mixed models with a random intercept and an optional random slope, by restricted maximum likelihood (REML).

A participant's values enter through their least-squares slope, and their mean given that slope. These are independent,
so for fixed variances the fit is a weighted regression with two rows per participant, vectorised over measures.

The random effects' covariance is parameterised by a `factor` of three rows. A participant's intercept deviates by
factor[0] u and their slope by factor[1] u + factor[2] v, where u and v are independent and have the residual SD.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import combinations

import numpy as np
from scipy import optimize, stats

from bids_app.stats.subject_regressions import SubjectRegressions, divide_or_zero

_TINY = 1e-300
_FINITE_DIFFERENCE_STEP = 1e-3
_MIN_CURVATURE = 1e-3  # two equally spaced visits leave the deviance flat in one direction
_MAX_PARAMETER = 12.0  # bound on arcsinh(factor), which keeps the residual variance above 0
_DEVIANCE_TOLERANCE = 1e-7  # the search stops at a smaller decrease
_MAX_ITERATIONS = 60
_MAX_BATCH_ELEMENTS = 20_000  # participants times measures, sized for the CPU cache


@dataclass(frozen=True, eq=False)
class _ProfiledFit:
    """The fit for fixed variance ratios. Each array has one value per measure."""

    slope: np.ndarray
    information: np.ndarray  # residual variance over the slope's variance
    sum_of_squares: np.ndarray
    df: np.ndarray
    log_determinant: np.ndarray

    @property
    def noise_variance(self) -> np.ndarray:
        """The residual variance of one visit."""
        return self.sum_of_squares / self.df

    @property
    def deviance(self) -> np.ndarray:
        return self.log_determinant + self.df * np.log(self.noise_variance)


def _fit_given_factor(regressions: SubjectRegressions, factor: np.ndarray) -> _ProfiledFit:
    slope_ratio = factor[1] ** 2 + factor[2] ** 2
    has_level = regressions.observation_count > 0
    weights = regressions.compute_slope_weights(slope_ratio)
    inflation = 1 + slope_ratio * regressions.time_sum_of_squares
    u_loading = factor[0] + factor[1] * regressions.mean_time
    v_loading = factor[2] * regressions.mean_time
    # The coefficient of the regression of a participant's mean on their slope.
    mean_on_slope = weights * (u_loading * factor[1] + v_loading * factor[2])
    conditional_variance = (
        u_loading**2 + v_loading**2 + regressions.time_sum_of_squares * (factor[0] * factor[2]) ** 2
    ) / inflation
    level_variance = np.where(
        has_level, conditional_variance + divide_or_zero(np.ones(1), regressions.observation_count), 1
    )
    level_weights = has_level / level_variance

    total_weight = level_weights.sum(0)
    x = regressions.mean_time - mean_on_slope
    y = regressions.mean_value - mean_on_slope * regressions.slope
    x = x - divide_or_zero((level_weights * x).sum(0), total_weight)
    y = y - divide_or_zero((level_weights * y).sum(0), total_weight)
    information = (weights + level_weights * x**2).sum(0)
    slope = (weights * regressions.slope + level_weights * x * y).sum(0) / information
    sum_of_squares = (
        regressions.residual_sum_of_squares
        + weights * (regressions.slope - slope) ** 2
        + level_weights * (y - slope * x) ** 2
    ).sum(0)
    df = regressions.difference_count.sum(0) + np.maximum(has_level.sum(0) - 1, 0) - 1
    log_determinant = np.log(inflation * level_variance).sum(0) + np.log(
        information * np.where(total_weight > 0, total_weight, 1)
    )
    return _ProfiledFit(slope, information, np.maximum(sum_of_squares, _TINY), df, log_determinant)


def _compute_derivatives(
    function: Callable[[np.ndarray], np.ndarray], parameters: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the finite-difference gradient (measure, i) and Hessian (measure, i, j) at `parameters` (i, measure)."""
    steps = _FINITE_DIFFERENCE_STEP * np.eye(len(parameters))[:, :, None]
    centre = function(parameters)
    forward, backward = (np.array([function(parameters + sign * step) for step in steps]) for sign in (1, -1))
    second_differences = forward + backward - 2 * centre
    hessian = second_differences.T[:, :, None] * np.eye(len(parameters))
    for i, j in combinations(range(len(parameters)), 2):
        joint_difference = (
            function(parameters + steps[i] + steps[j]) + function(parameters - steps[i] - steps[j]) - 2 * centre
        )
        hessian[:, i, j] = hessian[:, j, i] = (joint_difference - second_differences[i] - second_differences[j]) / 2
    return (forward - backward).T / (2 * _FINITE_DIFFERENCE_STEP), hessian / _FINITE_DIFFERENCE_STEP**2


def _to_covariance_factor(regressions: SubjectRegressions, parameters: np.ndarray) -> np.ndarray:
    """Return the covariance factor for `parameters`, in which 1 is a large step for any time unit and noise level."""
    return np.sinh(parameters) / regressions.mean_time_sum_of_squares ** np.array([[0], [0.5], [0.5]])


def _compute_deviance(regressions: SubjectRegressions, parameters: np.ndarray) -> np.ndarray:
    return _fit_given_factor(regressions, _to_covariance_factor(regressions, parameters)).deviance


def _compute_principal_curvatures(hessian: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the eigenvalues of each measure's `hessian`, made positive, and its eigenvectors."""
    curvatures, axes = np.linalg.eigh(hessian)
    return np.maximum(np.abs(curvatures), _MIN_CURVATURE), axes


def _take_newton_step(regressions: SubjectRegressions, parameters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return improved parameters for each measure, and the decrease in deviance."""
    gradient, hessian = _compute_derivatives(partial(_compute_deviance, regressions), parameters)
    curvatures, axes = _compute_principal_curvatures(hessian)
    axis_steps = np.einsum("mij,mi->mj", axes, gradient) / curvatures
    step = np.einsum("mij,mj->im", axes, axis_steps.clip(-1, 1))
    candidates = np.array(
        [(parameters - step_length * step).clip(-_MAX_PARAMETER, _MAX_PARAMETER) for step_length in (0, 0.02, 0.25, 1)]
    )
    deviances = np.array([_compute_deviance(regressions, candidate) for candidate in candidates])
    return candidates[deviances.argmin(0), :, np.arange(parameters.shape[1])].T, deviances[0] - deviances.min(0)


def _minimise_deviance(regressions: SubjectRegressions) -> np.ndarray:
    parameters = np.ones((3, regressions.slope.shape[1])) * np.array([[_MAX_PARAMETER], [0], [1]])
    noise_variance = _fit_given_factor(regressions, _to_covariance_factor(regressions, parameters)).noise_variance
    has_level = regressions.observation_count > 0
    mean_level = divide_or_zero((regressions.mean_value * has_level).sum(0), has_level.sum(0))
    level_variance = divide_or_zero(((regressions.mean_value - mean_level) ** 2 * has_level).sum(0), has_level.sum(0))
    parameters[0] = np.arcsinh(np.sqrt(level_variance) / np.sqrt(noise_variance)).clip(1, _MAX_PARAMETER)
    active_indices = np.arange(parameters.shape[1])
    for _ in range(_MAX_ITERATIONS):
        parameters[:, active_indices], decrease = _take_newton_step(
            regressions[:, active_indices], parameters[:, active_indices]
        )
        active_indices = active_indices[decrease > _DEVIANCE_TOLERANCE]
        if not active_indices.size:
            break
    return parameters


def _compute_slope_variance(regressions: SubjectRegressions, parameters: np.ndarray) -> np.ndarray:
    """Return the variance of the slope, including the uncertainty of the variance parameters.

    This is the inverse of the observed information, which unlike the expected information is valid when dropout depends
    on earlier values (Kenward and Molenberghs 1998).
    """
    fit = _fit_given_factor(regressions, _to_covariance_factor(regressions, parameters))
    curvatures, axes = _compute_principal_curvatures(
        _compute_derivatives(partial(_compute_deviance, regressions), parameters)[1]
    )
    gradient = _compute_derivatives(
        lambda perturbed: _fit_given_factor(regressions, _to_covariance_factor(regressions, perturbed)).slope,
        parameters,
    )[0]
    return fit.noise_variance / fit.information + 2 * (np.einsum("mij,mi->mj", axes, gradient) ** 2 / curvatures).sum(1)


@dataclass(frozen=True, eq=False)
class RandomSlopeFit:
    """The mean slope of each measure."""

    slope: np.ndarray
    standard_error: np.ndarray
    covariance_factor: np.ndarray

    @property
    def slope_variance_ratio(self) -> np.ndarray:
        """The variance of participants' true slopes over the residual variance."""
        return self.covariance_factor[1] ** 2 + self.covariance_factor[2] ** 2


def fit_random_slope_model(regressions: SubjectRegressions) -> RandomSlopeFit:
    """Fit each measure with a correlated random intercept and slope. It needs two participants with a slope.

    A participant whose `observation_count` is 0 informs only the slope, as if their intercept were a fixed effect.
    """
    batch_size = max(_MAX_BATCH_ELEMENTS // len(regressions.slope), 1)
    batch_results = []
    for start in range(0, regressions.slope.shape[1], batch_size):
        batch = regressions[:, start : start + batch_size]
        parameters = _minimise_deviance(batch)
        factor = _to_covariance_factor(batch, parameters)
        standard_error = np.sqrt(_compute_slope_variance(batch, parameters))
        batch_results.append([_fit_given_factor(batch, factor).slope, standard_error, *factor])
    results = np.concatenate(batch_results, axis=1)
    return RandomSlopeFit(results[0], results[1], results[2:])


@dataclass(frozen=True)
class LinearFit:
    slope: float
    standard_error: float
    df: float
    p_value: float
    r2_marginal: float  # of the fixed effects alone
    r2_conditional: float  # with the random intercepts (Nakagawa and Schielzeth 2013); NaN without them


def fit_simple_regression(x: np.ndarray, y: np.ndarray) -> LinearFit:
    fit = stats.linregress(x, y)
    return LinearFit(fit.slope, fit.stderr, len(x) - 2, fit.pvalue, fit.rvalue**2, np.nan)


def fit_random_intercept_model(x: np.ndarray, y: np.ndarray, participant_ids: np.ndarray) -> LinearFit:
    """Regress `y` on `x` with a random intercept per participant, and Satterthwaite's degrees of freedom."""
    regressions = SubjectRegressions.from_visits(x, y[:, None], np.unique(participant_ids, return_inverse=True)[1])

    def fit_at_ratio(sd_ratio: float) -> _ProfiledFit:
        return _fit_given_factor(regressions, np.array([sd_ratio, 0, 0]))

    def unpack_parameters(parameters: np.ndarray) -> tuple[_ProfiledFit, np.ndarray]:
        """Return the fit and the residual variance for `parameters` = [arcsinh(SD ratio), log(residual variance)]."""
        return fit_at_ratio(np.sinh(parameters[0, 0])), np.exp(parameters[1])

    def compute_deviance(parameters: np.ndarray) -> np.ndarray:
        fit, noise_variance = unpack_parameters(parameters)
        return fit.log_determinant + fit.df * np.log(noise_variance) + fit.sum_of_squares / noise_variance

    def compute_slope_variance(parameters: np.ndarray) -> np.ndarray:
        fit, noise_variance = unpack_parameters(parameters)
        return noise_variance / fit.information

    optimisation = optimize.minimize_scalar(
        lambda angle: fit_at_ratio(np.tan(angle)).deviance.item(), bounds=(0, 1.57), options={"xatol": 1e-9}
    )
    sd_ratio = np.tan(optimisation.x)
    slope = fit_at_ratio(sd_ratio).slope.item()
    noise_variance = fit_at_ratio(sd_ratio).noise_variance.item()
    optimum = np.array([[np.arcsinh(sd_ratio)], [np.log(noise_variance)]])
    variance = compute_slope_variance(optimum).item()
    gradient = _compute_derivatives(compute_slope_variance, optimum)[0][0]
    hessian = _compute_derivatives(compute_deviance, optimum)[1][0]
    df = variance**2 / (gradient @ np.linalg.pinv(hessian) @ gradient)

    explained_variance = np.var(slope * x, ddof=1)
    total_variance = explained_variance + noise_variance * (1 + sd_ratio**2)
    p_value = 2 * stats.t.sf(abs(slope) / np.sqrt(variance), df)
    return LinearFit(
        slope, np.sqrt(variance), df, p_value, explained_variance / total_variance, 1 - noise_variance / total_variance
    )
