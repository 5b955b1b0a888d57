from itertools import permutations
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special

from bids_app.staging import sequence

SEEDS = st.integers(0, 2**32 - 1)


def draw_stage_posterior_case(seed):
    """Return log ratios, an order, and the stage posterior computed directly from the equation of Scotton 2022."""
    rng = np.random.default_rng(seed)
    abnormal = rng.random((6, 5)) + 0.01
    normal = rng.random((6, 5)) + 0.01
    order = rng.permutation(5)
    likelihoods = np.array([abnormal[:, order[:k]].prod(1) * normal[:, order[k:]].prod(1) for k in range(6)]).T
    return np.log(abnormal / normal), order, likelihoods / likelihoods.sum(1, keepdims=True)


@given(SEEDS)
def test_stage_posterior_matches_published_equation(seed):
    log_ratios, order, expected = draw_stage_posterior_case(seed)
    np.testing.assert_allclose(sequence.compute_stage_posterior(log_ratios, order), expected)


@given(SEEDS)
def test_event_posterior_sums_later_stages(seed):
    log_ratios, order, stage_posterior = draw_stage_posterior_case(seed)
    actual = sequence.compute_event_posterior(log_ratios, order)[:, order[2]]
    np.testing.assert_allclose(actual, stage_posterior[:, 3:].sum(1))


@pytest.fixture(scope="module")
def enumeration():
    """The exact posterior over all orders of seven events, with the results of the sampler and the search."""
    rng = np.random.default_rng(0)
    log_ratios = rng.normal(0, 1.2, (40, 7))
    orders = np.array(list(permutations(range(7))))
    return SimpleNamespace(
        orders=orders,
        posterior=special.softmax([sequence.compute_order_log_likelihood(log_ratios, order) for order in orders]),
        order_draws=sequence.sample_orders(log_ratios, np.arange(7), 20_000, rng),
        best_order=sequence.find_maximum_likelihood_order(log_ratios, [rng.permutation(7) for _ in range(10)]),
    )


def test_sample_orders_matches_enumeration(enumeration):
    expected = np.array([enumeration.posterior @ (enumeration.orders == biomarker) for biomarker in range(7)])
    np.testing.assert_allclose(sequence.compute_positional_variance(enumeration.order_draws), expected, atol=0.02)


def test_maximum_likelihood_order_matches_enumeration(enumeration):
    np.testing.assert_array_equal(enumeration.best_order, enumeration.orders[enumeration.posterior.argmax()])


def test_maximum_likelihood_order_does_not_overflow_at_max_biomarkers(rng):
    biomarker_count = sequence.MAX_STAGING_BIOMARKERS
    log_ratios = np.where(np.arange(biomarker_count + 1)[:, None] > np.arange(biomarker_count), 50.0, -50.0)
    actual = sequence.find_maximum_likelihood_order(log_ratios, [rng.permutation(biomarker_count)])
    np.testing.assert_array_equal(actual, np.arange(biomarker_count))


@pytest.mark.parametrize("participant_count", [3, 230, 1001])
def test_maximum_likelihood_order_does_not_overflow_at_any_sample_size(participant_count):
    log_ratios = np.where(np.resize([1, 2, 3], participant_count)[:, None] > np.arange(4), 50.0, -50.0)
    actual = sequence.find_maximum_likelihood_order(log_ratios, [np.arange(4)[::-1]])
    np.testing.assert_array_equal(actual, np.arange(4))
