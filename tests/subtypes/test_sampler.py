from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special

from bids_app.subtypes import sampler
from bids_app.subtypes.events import compute_event_positions
from bids_app.subtypes.likelihood import SubtypeMixture
from bids_app.subtypes.search import fit_maximum_likelihood_mixture
from tests.support.z_score_model import ALL_ORDERS, COVARIANCE, EVENTS, compute_reference_trajectories


@given(st.integers(0, 2**32 - 1))
def test_swaps_use_exact_likelihood_change(seed):
    rng = np.random.default_rng(seed)
    order = rng.permutation(EVENTS.biomarker_indices)
    precision = np.linalg.inv(COVARIANCE)
    stage_counts = rng.integers(0, 4, 7) * 1.0
    stage_means = rng.normal(2, 1, (3, 7))
    thresholds = rng.normal(-1, 1, (2, 5))

    def compute_log_likelihood(order):
        residuals = stage_means - compute_reference_trajectories(order)
        return -0.5 * stage_counts @ (precision @ residuals * residuals).sum(0)

    expected_order = order.copy()
    for position, threshold in zip([0, 1, 2, 3, 4, 4, 3, 2, 1, 0], thresholds.ravel(), strict=True):
        proposal = expected_order.copy()
        proposal[[position, position + 1]] = expected_order[[position + 1, position]]
        if compute_log_likelihood(proposal) - compute_log_likelihood(expected_order) > threshold:
            expected_order = proposal

    trajectories = EVENTS.compute_trajectories(order[None])
    gradient = precision @ (stage_means - trajectories) * stage_counts
    sampler.swap_adjacent_events(
        order, EVENTS.max_z_scores, trajectories, gradient, stage_counts, precision, thresholds
    )
    np.testing.assert_array_equal(order, expected_order)
    np.testing.assert_allclose(trajectories, compute_reference_trajectories(expected_order))


def test_sample_states_is_proportional_to_weights(rng):
    weights = np.array([0.1, 1e-30, 0.6, 0.3])
    states = sampler.sample_states(np.tile(np.log(weights) + 900, (20_000, 1)), rng.random(20_000))
    np.testing.assert_allclose(np.bincount(states) / len(states), weights, atol=0.015)


@pytest.fixture(scope="module")
def small_study():
    """Twelve patients with missing values, with the results of the chain and of the search that is built on it."""
    rng = np.random.default_rng(0)
    trajectories = compute_reference_trajectories(EVENTS.biomarker_indices)
    scores = trajectories.T[rng.integers(0, 7, 12)] + rng.standard_normal((12, 3))
    scores[[0, 3, 5, 8], [0, 1, 2, 0]] = np.nan
    initial_mixture = SubtypeMixture(EVENTS, ALL_ORDERS[:1], np.ones(1), COVARIANCE)
    return SimpleNamespace(
        scores=scores,
        chain=sampler.run_mcmc_chain(scores, initial_mixture, 10_000, rng),
        best_mixture=fit_maximum_likelihood_mixture(scores, None, EVENTS, 1, rng),
    )


def enumerate_log_likelihoods(scores, covariance):
    return [
        SubtypeMixture(EVENTS, order[None], np.ones(1), covariance).compute_log_likelihoods(scores).sum()
        for order in ALL_ORDERS
    ]


def test_chain_matches_enumeration(small_study):
    posterior = special.softmax(enumerate_log_likelihoods(small_study.scores, COVARIANCE))
    actual = compute_event_positions(small_study.chain.orders[:, 0]).mean(0)
    np.testing.assert_allclose(actual, posterior @ compute_event_positions(ALL_ORDERS), atol=0.06)


def test_maximum_likelihood_search_matches_enumeration(small_study):
    expected = ALL_ORDERS[np.argmax(enumerate_log_likelihoods(small_study.scores, np.eye(3)))]
    np.testing.assert_array_equal(small_study.best_mixture.orders[0], expected)
