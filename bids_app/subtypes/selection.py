"""Selection of the number of subtypes by cross-validated likelihood.

An extra subtype gains likelihood from any misspecification of the model, so three are corrected before scoring:

- The noise has heavy tails, and the correlations and skewness of the controls.
- Its variance is inflated to that of the patients' residuals.
- Each biomarker's trajectory has a piecewise-linear correction that all subtypes share, because real trajectories
  plateau and do not all end at the same z-score.
"""

from dataclasses import dataclass, replace

import numpy as np

from bids_app.staging.noise import estimate_shrunk_covariance
from bids_app.subtypes.events import ZScoreEvents
from bids_app.subtypes.likelihood import GaussianObservations, SubtypeMixture, compute_logsumexp
from bids_app.subtypes.sampler import run_mcmc_chain
from bids_app.subtypes.search import estimate_control_covariance, fit_subtype_mixtures, pool_residuals
from bids_app.subtypes.skewed_noise import SkewedNoise

SUBTYPE_FOLD_COUNT = 10  # with five folds, each training set loses too much of a small subtype
# Log likelihood per patient and biomarker. Errors in the scaler give a smaller gain, but one that every patient shares.
MIN_LOG_LIKELIHOOD_GAIN = 0.01
MIN_GAIN_T_STATISTIC = 1.5  # the gain over its standard error
# The held-out likelihood is averaged over draws from a chain. Too few draws bias it downward, and the bias grows with
# the number of subtypes.
_ITERATION_COUNT = 130
_BURN_IN = 10
_THINNING = 3
_CORRECTION_KNOTS = np.array([0, 0.5, 1, 1.5, 2, 3, 5])  # z-scores
_CORRECTION_RIDGE_PENALTY = 15.0  # equivalent to this many participants with zero correction at each knot
_CORRECTION_ITERATION_COUNT = 4


def _build_correction_basis(trajectories: np.ndarray) -> np.ndarray:
    """Return (biomarker, state, knot): the linear interpolation weight of each knot at each expected z-score."""
    return np.stack(
        [np.interp(trajectories, _CORRECTION_KNOTS, unit_vector) for unit_vector in np.eye(len(_CORRECTION_KNOTS))],
        axis=-1,
    )


def _apply_corrections(trajectories: np.ndarray, corrections: np.ndarray) -> np.ndarray:
    return trajectories + np.array(
        [
            np.interp(trajectory, _CORRECTION_KNOTS, correction)
            for trajectory, correction in zip(trajectories, corrections, strict=True)
        ]
    )


def _add_log_prior(log_densities: np.ndarray, mixture_weights: np.ndarray) -> np.ndarray:
    """Return (visit, state): `log_densities` plus the log prior probability of each state."""
    stage_count = log_densities.shape[1] // len(mixture_weights)
    return log_densities + np.repeat(np.log(mixture_weights / stage_count), stage_count)


def _fit_corrections(scores: np.ndarray, observations: GaussianObservations, mixture: SubtypeMixture) -> np.ndarray:
    """Return (biomarker, knot): offsets to the expected z-scores, fitted by ridge regression within EM."""
    trajectories = mixture.events.compute_trajectories(mixture.orders)
    is_observed = np.isfinite(scores)
    values = np.nan_to_num(scores)
    basis = _build_correction_basis(trajectories)
    corrections = np.zeros((len(trajectories), len(_CORRECTION_KNOTS)))
    transposed_basis = basis.transpose(0, 2, 1)
    for _ in range(_CORRECTION_ITERATION_COUNT):
        log_densities = observations.compute_log_densities(_apply_corrections(trajectories, corrections))
        log_joint = _add_log_prior(log_densities, mixture.mixture_weights)
        responsibilities = np.exp(log_joint - compute_logsumexp(log_joint)[:, None])
        counts = is_observed.T @ responsibilities
        gram = transposed_basis * counts[:, None] @ basis + _CORRECTION_RIDGE_PENALTY * np.eye(len(_CORRECTION_KNOTS))
        residual_sums = values.T @ responsibilities - counts * trajectories
        corrections = np.linalg.solve(gram, transposed_basis @ residual_sums[..., None])[..., 0]
    return corrections


def _fit_scoring_noise(pooled_residuals: np.ndarray, control_scores: np.ndarray | None) -> SkewedNoise:
    """Fit the controls' noise, inflated to the variance of the patients' residuals if that is larger.

    Only the variance of the patients' residuals is used, because their correlations contain part of the subtype
    structure under test. `pooled_residuals` is the result of `pool_residuals`, with the controls first.
    """
    if control_scores is None:
        return SkewedNoise.fit(pooled_residuals)
    inflation = max(np.nanvar(pooled_residuals[len(control_scores) :]) / np.nanvar(control_scores), 1.0)
    return SkewedNoise.fit(control_scores * np.sqrt(inflation))


def _score_fold(
    train_scores: np.ndarray,
    test_scores: np.ndarray,
    control_scores: np.ndarray | None,
    events: ZScoreEvents,
    max_subtypes: int,
    rng: np.random.Generator,
) -> np.ndarray:
    """Return (test patient, subtype count): log likelihoods, all under the noise of the largest mixture."""
    control_covariance = estimate_control_covariance(control_scores, train_scores.shape[1])
    fits = fit_subtype_mixtures(train_scores, control_covariance, events, max_subtypes, rng, heavy_tails=True)
    residuals = pool_residuals(train_scores, control_scores, fits[-1], rng, heavy_tails=True)
    covariance = estimate_shrunk_covariance(residuals)
    noise = _fit_scoring_noise(residuals, control_scores)
    observations = GaussianObservations.from_scores(train_scores, covariance)
    columns = []
    for fit in fits:
        mixture = replace(fit, covariance=covariance)
        chain = run_mcmc_chain(train_scores, mixture, _ITERATION_COUNT, rng, heavy_tails=True)
        corrections = _fit_corrections(train_scores, observations, chain.compute_posterior_mean(mixture))
        draws = []
        for iteration in range(_BURN_IN, _ITERATION_COUNT, _THINNING):
            trajectories = _apply_corrections(events.compute_trajectories(chain.orders[iteration]), corrections)
            log_densities = noise.compute_log_densities(test_scores, trajectories)
            draws.append(compute_logsumexp(_add_log_prior(log_densities, chain.mixture_weights[iteration])))
        columns.append(compute_logsumexp(np.column_stack(draws)) - np.log(len(draws)))
    return np.column_stack(columns)


def compute_held_out_likelihoods(
    scores: np.ndarray,
    control_scores: np.ndarray | None,
    events: ZScoreEvents,
    max_subtypes: int,
    rng: np.random.Generator,
) -> np.ndarray:
    """Return (patient, subtype count from 1 to `max_subtypes`): cross-validated log likelihoods of `scores`."""
    log_likelihoods = np.empty((len(scores), max_subtypes))
    fold_indices = np.empty(len(scores), int)
    # The folds are stratified by severity, so that each spans the whole course of the disease.
    severity_order = np.argsort(np.nanmean(scores, axis=1), kind="stable")
    strata = rng.permuted(np.tile(np.arange(SUBTYPE_FOLD_COUNT), (len(scores) // SUBTYPE_FOLD_COUNT + 1, 1)), axis=1)
    fold_indices[severity_order] = strata.ravel()[: len(scores)]
    for fold in np.unique(fold_indices):
        is_test = fold_indices == fold
        log_likelihoods[is_test] = _score_fold(
            scores[~is_test], scores[is_test], control_scores, events, max_subtypes, rng
        )
    return log_likelihoods


@dataclass(frozen=True, eq=False)
class HeldOutLikelihood:
    """Cross-validated likelihoods. Element `i` of each array is for `i + 1` subtypes, or NaN if not evaluated."""

    log_likelihood: np.ndarray  # summed over the patients, up to a constant that all subtype counts share
    gain: np.ndarray  # mean per patient, relative to one subtype fewer; NaN unless both were evaluated
    gain_standard_error: np.ndarray

    @classmethod
    def from_log_likelihoods(cls, log_likelihoods: np.ndarray) -> HeldOutLikelihood:
        """Summarise the (patient, subtype count) result of `compute_held_out_likelihoods`."""
        gains = np.diff(log_likelihoods, axis=1, prepend=np.nan)
        return cls(log_likelihoods.sum(0), gains.mean(0), gains.std(0, ddof=1) / np.sqrt(len(gains)))

    def compute_required_gain(self, biomarker_count: int) -> np.ndarray:
        """Return the minimum `gain` at which each additional subtype is accepted."""
        return np.maximum(MIN_LOG_LIKELIHOOD_GAIN * biomarker_count, MIN_GAIN_T_STATISTIC * self.gain_standard_error)

    def select_subtype_count(self, biomarker_count: int) -> int:
        """Return the smallest number of subtypes, from two, to which another would add less than the required gain."""
        return 2 + int(np.cumprod(self.gain[2:] >= self.compute_required_gain(biomarker_count)[2:]).sum())
