"""Search for the maximum-likelihood mixture of orders with a given number of subtypes.

Throughout, `scores` holds the patients' z-scores and `control_scores` the controls', as (participant, biomarker).
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import pairwise

import numpy as np

from bids_app.staging.evidence import STRONG_LOG_BAYES_FACTOR
from bids_app.staging.noise import estimate_shrunk_covariance
from bids_app.subtypes.events import ZScoreEvents
from bids_app.subtypes.likelihood import GaussianObservations, SubtypeMixture, compute_logsumexp
from bids_app.subtypes.sampler import run_mcmc_chain

_ITERATION_COUNT = 30  # of the chain from each start; two copies of an order diverge within about ten
_RESTART_COUNT = 2  # starts from the one-subtype fit, which can undo a poor earlier split
_RESIDUAL_BURN_IN = 10  # iterations until the residuals are a posterior draw, even with missing values
_SEARCH_COUNT = 3  # for the final fit, each from one subtype upward
_ASCENT_COUNT = 12  # for the final fit; the log likelihood has many local maxima within one unit of the highest
_MAX_MOVE_DISTANCE = 5  # positions per step of the ascent, which the chain has already brought near an optimum
_MIN_ASCENT_GAIN = 1e-6  # in log likelihood, so that rounding error cannot prevent termination
_MAX_CACHED_VALUES = 2**23  # log likelihoods of one participant under one order; 64 MB in all

type OrderLogLikelihood = Callable[[np.ndarray], np.ndarray]


def _compute_total_log_likelihood(mixture: SubtypeMixture, scores: np.ndarray) -> float:
    return mixture.compute_log_likelihoods(scores).sum()


def _select_best_mixture(mixtures: list[SubtypeMixture], scores: np.ndarray) -> SubtypeMixture:
    return max(mixtures, key=lambda mixture: _compute_total_log_likelihood(mixture, scores))


def _generate_initial_mixtures(
    one_subtype_fit: SubtypeMixture, previous_fit: SubtypeMixture
) -> Iterator[SubtypeMixture]:
    """Yield mixtures with one more subtype than `previous_fit`, by duplicating orders that the chain then separates."""
    subtype_count = len(previous_fit.orders) + 1
    for split_index in range(subtype_count - 1):
        weights = previous_fit.mixture_weights.copy()
        weights[split_index] /= 2
        orders = np.vstack([previous_fit.orders, previous_fit.orders[split_index]])
        yield replace(one_subtype_fit, orders=orders, mixture_weights=np.append(weights, weights[split_index]))
    for _ in range(_RESTART_COUNT):
        yield replace(
            one_subtype_fit,
            orders=np.repeat(one_subtype_fit.orders, subtype_count, axis=0),
            mixture_weights=np.full(subtype_count, 1 / subtype_count),
        )


def fit_subtype_mixtures(
    scores: np.ndarray,
    covariance: np.ndarray,
    events: ZScoreEvents,
    max_subtypes: int,
    rng: np.random.Generator,
    heavy_tails: bool = False,
) -> list[SubtypeMixture]:
    """Fit a mixture for each number of subtypes from 1 to `max_subtypes`, with the noise `covariance` held fixed."""

    def fit_mixture(start: SubtypeMixture) -> SubtypeMixture:
        return run_mcmc_chain(scores, start, _ITERATION_COUNT, rng, heavy_tails).compute_posterior_mean(start)

    fits = [fit_mixture(SubtypeMixture(events, events.order_by_frequency(scores)[None], np.ones(1), covariance))]
    while len(fits) < max_subtypes:
        candidates = [fit_mixture(start) for start in _generate_initial_mixtures(fits[0], fits[-1])]
        fits.append(_select_best_mixture(candidates, scores))
    return fits


def pool_residuals(
    scores: np.ndarray,
    control_scores: np.ndarray | None,
    mixture: SubtypeMixture,
    rng: np.random.Generator,
    heavy_tails: bool = False,
) -> np.ndarray:
    """Return a sample of the noise: `control_scores`, followed by the patients' residuals at sampled states."""
    residuals = run_mcmc_chain(scores, mixture, _RESIDUAL_BURN_IN, rng, heavy_tails).residuals
    return residuals if control_scores is None else np.vstack([control_scores, residuals])


def estimate_control_covariance(control_scores: np.ndarray | None, biomarker_count: int) -> np.ndarray:
    """Return the covariance of `control_scores`, or the identity of the published model if there are no controls."""
    return np.eye(biomarker_count) if control_scores is None else estimate_shrunk_covariance(control_scores)


def fit_maximum_likelihood_mixture(
    scores: np.ndarray,
    control_scores: np.ndarray | None,
    events: ZScoreEvents,
    subtype_count: int,
    rng: np.random.Generator,
) -> SubtypeMixture:
    """Fit the mixture of `subtype_count` orders that maximises the likelihood of `scores`.

    The search uses only the controls' covariance, because the patients' residuals still contain the subtype structure.
    The result has the identity covariance of the published model, unless the fitted covariance raises the log
    likelihood by more than `STRONG_LOG_BAYES_FACTOR`.
    """
    covariance = estimate_control_covariance(control_scores, scores.shape[1])
    candidates = [
        fit_subtype_mixtures(scores, covariance, events, subtype_count, rng)[-1] for _ in range(_SEARCH_COUNT)
    ]
    mixture = _select_best_mixture(candidates, scores)
    if control_scores is not None:
        residuals = pool_residuals(scores, control_scores, mixture, rng)
        correlated = replace(mixture, covariance=estimate_shrunk_covariance(residuals))
        independent = replace(mixture, covariance=np.eye(len(covariance)))
        gain = _compute_total_log_likelihood(correlated, scores) - _compute_total_log_likelihood(independent, scores)
        mixture = correlated if gain > STRONG_LOG_BAYES_FACTOR else independent
    local_optima = []
    compute_order_likelihoods = make_order_log_likelihood(scores, mixture)
    for _ in range(_ASCENT_COUNT):
        mixture = run_mcmc_chain(scores, mixture, 2 * _ITERATION_COUNT, rng).compute_posterior_mean(mixture)
        local_optima.append(run_greedy_ascent(mixture, compute_order_likelihoods))
    return run_greedy_ascent(_splice_orders(scores, local_optima), compute_order_likelihoods)


def _splice_orders(scores: np.ndarray, mixtures: list[SubtypeMixture]) -> SubtypeMixture:
    """Improve the best of `mixtures` with segments of the others' orders that permute the same events."""
    best_mixture = _select_best_mixture(mixtures, scores)
    best_log_likelihood = _compute_total_log_likelihood(best_mixture, scores)
    one_hot = np.eye(scores.shape[1], dtype=int)
    for donor_order in (order for mixture in mixtures for order in mixture.orders):
        for subtype in range(len(best_mixture.orders)):
            # Two orders can be spliced at any position where their prefixes contain the same events.
            is_cut_point = ~np.cumsum(one_hot[donor_order] - one_hot[best_mixture.orders[subtype]], axis=0).any(1)
            for start, stop in pairwise([0, *np.flatnonzero(is_cut_point) + 1]):
                if stop - start == 1:
                    continue
                candidate = replace(best_mixture, orders=best_mixture.orders.copy())
                candidate.orders[subtype, start:stop] = donor_order[start:stop]
                log_likelihood = _compute_total_log_likelihood(candidate, scores)
                if log_likelihood > best_log_likelihood:
                    best_mixture = candidate
                    best_log_likelihood = log_likelihood
    return best_mixture


def _generate_moves(order: np.ndarray, position: int) -> Iterator[np.ndarray]:
    """Yield copies of `order` with the event at `position` moved by up to `_MAX_MOVE_DISTANCE` in either direction.

    An event never passes another event of its own biomarker.
    """
    for direction in (-1, 1):
        moved_order = order
        for target in range(position + direction, position + direction * (_MAX_MOVE_DISTANCE + 1), direction):
            if not 0 <= target < len(order) or order[target] == order[position]:
                break
            moved_order = moved_order.copy()
            moved_order[target - direction] = order[target]
            moved_order[target] = order[position]
            yield moved_order


def make_order_log_likelihood(scores: np.ndarray, mixture: SubtypeMixture) -> OrderLogLikelihood:
    """Return a function from an order to each participant's log likelihood, with the events and noise of `mixture`.

    The function is memoised, because the ascents evaluate most orders repeatedly.
    """
    observations = GaussianObservations.from_scores(scores, mixture.covariance)

    @lru_cache(_MAX_CACHED_VALUES // len(scores))
    def compute_log_likelihoods(order: tuple[int, ...]) -> np.ndarray:
        trajectories = mixture.events.compute_trajectories(np.array([order]))
        return compute_logsumexp(observations.compute_log_densities(trajectories))

    return lambda order: compute_log_likelihoods(tuple(order.tolist()))


def run_greedy_ascent(mixture: SubtypeMixture, compute_order_likelihoods: OrderLogLikelihood) -> SubtypeMixture:
    """Move single events until no move raises the exact likelihood, and sort the subtypes by decreasing weight."""
    orders = mixture.orders.copy()
    weights = mixture.mixture_weights
    log_likelihoods = np.column_stack([compute_order_likelihoods(order) for order in orders])
    has_improved = True
    while has_improved:
        has_improved = False
        for subtype, order in enumerate(orders):
            # The likelihood under all other subtypes, divided by the weight of this one.
            other_terms = np.logaddexp.reduce(np.delete(log_likelihoods + np.log(weights), subtype, axis=1), axis=1)
            relative_other_terms = other_terms - np.log(weights[subtype])
            best_total = np.logaddexp(relative_other_terms, log_likelihoods[:, subtype]).sum()
            for position in range(len(order)):
                for moved_order in _generate_moves(order.copy(), position):
                    moved_log_likelihoods = compute_order_likelihoods(moved_order)
                    total = np.logaddexp(relative_other_terms, moved_log_likelihoods).sum()
                    if total > best_total + _MIN_ASCENT_GAIN:
                        order[:] = moved_order
                        log_likelihoods[:, subtype] = moved_log_likelihoods
                        best_total = total
                        has_improved = True
        weights = fit_mixture_weights(log_likelihoods)
    sort_indices = np.argsort(-weights, kind="stable")
    return replace(mixture, orders=orders[sort_indices], mixture_weights=weights[sort_indices])


def fit_mixture_weights(log_likelihoods: np.ndarray, iteration_count: int = 50) -> np.ndarray:
    """Fit the mixture weights by expectation-maximisation, given (participant, subtype) `log_likelihoods`."""
    likelihoods = np.exp(log_likelihoods - log_likelihoods.max(1, keepdims=True))
    weights = np.ones(log_likelihoods.shape[1])
    for _ in range(iteration_count):
        joint = likelihoods * weights
        weights = np.maximum((joint / joint.sum(1, keepdims=True)).mean(0), np.finfo(float).eps)
    return weights
