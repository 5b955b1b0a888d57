"""Progression paths, fitted by variational Bayes fast enough to be refitted to hundreds of simulated studies.

Along a path, each biomarker follows one shape from a dictionary, scaled by its own amplitude. If the only shape is a
straight line, all biomarkers change proportionally. If the shapes are sigmoids with different midpoints, they change in
sequence. Shapes and amplitudes are marginalised, so the log evidence penalises the larger dictionary.

With two paths, a biomarker has a shape on each, from the same family. It has one amplitude on both, so that mild and
severe disease are not two patterns. A state is a pair of a path and a point on it, flattened so that the point index
varies fastest.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy import special

from bids_app.staging.path_updates import update_paths, update_responsibilities

PATH_POINT_COUNT = 12
_STEP_WIDTH = 0.165  # in intervals between points
_GRADUAL_WIDTHS = (0.08, 0.2)  # fractions of the path: a gradual change, and one that spans most of it
_ITERATION_COUNT = 15
_INITIAL_PATH_PROBABILITY = 0.95  # of the path to which a two-path start assigns a participant
_TWO_PATH_START_COUNT = 2  # more starts gave little improvement
# The Gaussian process of a smooth path is a random slope plus a squared-exponential term.
_SMOOTH_LENGTH_SCALE = 0.25  # fraction of the path
_SMOOTH_VARIANCE_RATIO = 0.3  # of the squared-exponential term to the slope
_MIN_SMOOTH_EIGENVALUE = 1e-3  # relative to the largest; smaller components of the process are dropped
_MIN_INITIAL_SMOOTH_VARIANCE = 0.01  # applies when there is no disease effect


@cache
def build_linear_shapes(point_count: int) -> np.ndarray:
    """Return the (family, shape, point) dictionary whose only shape is a line from 0 to 1."""
    return np.linspace(0, 1, point_count)[None, None].copy()


@cache
def build_sigmoid_shapes(point_count: int) -> np.ndarray:
    """Return the (family, shape, point) dictionary of sigmoids from 0 to 1, by width and by midpoint."""
    times = np.linspace(0, 1, point_count)
    midpoints = (times[1:] + times[:-1]) / 2
    widths = np.array([_STEP_WIDTH / (point_count - 1), *_GRADUAL_WIDTHS])
    sigmoids = special.expit((times - midpoints[:, None]) / widths[:, None, None])
    return (sigmoids - sigmoids[..., :1]) / (sigmoids[..., -1:] - sigmoids[..., :1])


@cache
def _build_smooth_basis(point_count: int) -> np.ndarray:
    """Return (point, component): a square root of the covariance of a smooth path."""
    times = np.linspace(0, 1, point_count)
    correlations = np.exp(-0.5 * ((times[:, None] - times) / _SMOOTH_LENGTH_SCALE) ** 2)
    eigenvalues, eigenvectors = np.linalg.eigh(np.outer(times, times) + _SMOOTH_VARIANCE_RATIO * correlations)
    keep_mask = eigenvalues > _MIN_SMOOTH_EIGENVALUE * eigenvalues.max()
    return eigenvectors[:, keep_mask] * np.sqrt(eigenvalues[keep_mask])


@dataclass(frozen=True, eq=False)
class ProgressionPathFit:
    """The variational posterior of one path or two."""

    log_evidence: float  # lower bound on the log marginal likelihood, up to a constant that depends only on the noise
    means: np.ndarray  # (state, biomarker)
    responsibilities: np.ndarray  # (participant, state): posterior probabilities
    variance_inflation: float  # the patients' residual variance over the controls' variance; at least 1

    def compute_residuals(self, scores: np.ndarray) -> np.ndarray:
        """Return the fitted `scores` minus their posterior means, divided by the square root of the inflation."""
        return (scores - self.responsibilities @ self.means) / np.sqrt(self.variance_inflation)


def select_best_fit(*fits: ProgressionPathFit) -> ProgressionPathFit:
    return max(fits, key=lambda fit: fit.log_evidence)


def fit_progression_paths(
    scores: np.ndarray,
    precision: np.ndarray,
    dictionary: np.ndarray,
    responsibilities: np.ndarray,
    uniform_stages: bool = True,
) -> ProgressionPathFit:
    """Fit one path or two to the patients' scores, under Student's t noise.

    Parameters
    ----------
    scores : ndarray of shape (participant, biomarker)
        In control SDs, with no missing values.
    precision : ndarray of shape (biomarker, biomarker)
        Inverse covariance of the noise.
    dictionary : ndarray of shape (family, shape, point)
        The weights of the families are fitted; the prior within a family is uniform.
    responsibilities : ndarray of shape (participant, state)
        Initial state probabilities. The number of states determines the number of paths.
    uniform_stages : bool
        Whether the prior on the points of a path is uniform. Otherwise it is fitted.
    """
    point_count = dictionary.shape[2]
    state_count = responsibilities.shape[1]
    states_per_weight = point_count if uniform_stages else 1
    weighted_scores = scores @ precision
    score_norms = (weighted_scores * scores).sum(1)
    means = np.outer(2 * scores.mean(0), np.resize(np.linspace(0, 1, point_count), state_count))
    path_norms = np.empty(state_count)
    responsibilities = responsibilities.copy()
    weights = responsibilities.copy()
    state_counts = weights.sum(0)
    inflation = 1.0
    amplitude_prior = np.array([means[:, -1].mean(), 1.0])
    family_weights = np.full(len(dictionary), 1 / len(dictionary))
    for _ in range(_ITERATION_COUNT):
        state_totals = weighted_scores.T @ weights
        divergence = update_paths(
            dictionary, family_weights, amplitude_prior, state_totals, state_counts, precision, means, path_norms
        )
        products = weighted_scores @ means
        log_likelihood, inflation = update_responsibilities(
            score_norms,
            products,
            path_norms,
            len(means),
            states_per_weight,
            inflation,
            responsibilities,
            weights,
            state_counts,
        )
    return ProgressionPathFit(log_likelihood - divergence, means.T, responsibilities, inflation)


def fit_smooth_path(scores: np.ndarray, precision: np.ndarray, responsibilities: np.ndarray) -> ProgressionPathFit:
    """Fit one path on which each biomarker follows a Gaussian process. The arguments are `fit_progression_paths`'s.

    The posterior factorises over the eigenvectors of `precision`, so each update is exact for all biomarkers jointly,
    and the fit has fewer local optima than that of a dictionary.
    """
    point_count = responsibilities.shape[1]
    prior_basis = _build_smooth_basis(point_count)
    axis_precisions, axes = np.linalg.eigh(precision)
    weighted_scores = scores @ axes * axis_precisions
    score_norms = (weighted_scores**2 / axis_precisions).sum(1)
    prior_means = np.outer(np.linspace(0, 2 * scores.mean(), point_count), axes.sum(0))
    prior_variance = max(scores.mean() ** 2, _MIN_INITIAL_SMOOTH_VARIANCE)
    responsibilities = responsibilities.copy()
    weights = responsibilities.copy()
    state_counts = weights.sum(0)
    inflation = 1.0
    for _ in range(_ITERATION_COUNT):
        component_counts, rotation = np.linalg.eigh(prior_basis.T * state_counts @ prior_basis)
        basis = prior_basis @ rotation
        residual_totals = weights.T @ weighted_scores - state_counts[:, None] * prior_means * axis_precisions
        variances = 1 / (1 / prior_variance + component_counts[:, None] * axis_precisions)
        coefficients = variances * (basis.T @ residual_totals)
        means = prior_means + basis @ coefficients
        prior_variance = (coefficients**2 + variances).sum() / variances.size
        products = weighted_scores @ means.T
        path_norms = (means**2 + basis**2 @ variances) @ axis_precisions
        log_likelihood, inflation = update_responsibilities(
            score_norms,
            products,
            path_norms,
            len(axes),
            point_count,
            inflation,
            responsibilities,
            weights,
            state_counts,
        )
    # The quadratic terms of the divergence cancel, because `prior_variance` is the mean second moment.
    divergence = 0.5 * float(np.log(prior_variance / variances).sum())
    return ProgressionPathFit(log_likelihood - divergence, means @ axes.T, responsibilities, inflation)


def initialise_responsibilities(scores: np.ndarray, point_count: int) -> np.ndarray:
    """Return (participant, point): probabilities that distribute participants uniformly along a path by mean score."""
    ranks = (np.argsort(np.argsort(scores.sum(1))) + 0.5) / len(scores)
    return special.softmax(-0.5 * ((ranks[:, None] - np.linspace(0, 1, point_count)) * PATH_POINT_COUNT) ** 2, axis=1)


def fit_two_paths(scores: np.ndarray, precision: np.ndarray, one_path_fit: ProgressionPathFit) -> ProgressionPathFit:
    """Fit two paths, starting from median splits along the principal axes of the residuals of `one_path_fit`."""
    residuals = one_path_fit.compute_residuals(scores) @ np.linalg.cholesky(precision)
    residuals /= np.linalg.norm(residuals, axis=1, keepdims=True) + 1e-12
    principal_axes = np.linalg.eigh(residuals.T @ residuals)[1][:, ::-1][:, :_TWO_PATH_START_COUNT]
    point_probabilities = initialise_responsibilities(scores, PATH_POINT_COUNT)
    fits = []
    for projections in (residuals @ principal_axes).T:
        first_path_probability = np.where(
            projections > np.median(projections), _INITIAL_PATH_PROBABILITY, 1 - _INITIAL_PATH_PROBABILITY
        )[:, None]
        responsibilities = np.hstack(
            [first_path_probability * point_probabilities, (1 - first_path_probability) * point_probabilities]
        )
        fits.append(fit_progression_paths(scores, precision, build_sigmoid_shapes(PATH_POINT_COUNT), responsibilities))
    return select_best_fit(*fits)
