"""The likelihood of an event order (equations 1 and 2 of Scotton 2022), with a uniform prior on stages.

Throughout, `log_ratios` is (participant, biomarker): the log of a value's density after its event over its density
before the event, and 0 for a missing value. An order lists biomarker indices from the first event to the last. At stage
`k`, the first `k` events have occurred.
"""

import numpy as np
from scipy import special

from bids_app.core.runtime.kernels import inline_kernel, kernel

MAX_STAGING_BIOMARKERS = 100
MAX_LOG_RATIO = 12.0  # with `MAX_STAGING_BIOMARKERS`, keeps products of ratios within the range of float64
_MAX_PRODUCT_LENGTH = 56  # the largest number of ratios whose product cannot overflow or underflow
_SWEEP_BATCH_SIZE = 200  # limits the memory of the Gumbel noise
_ASCENT_SWEEP_COUNT = 8


def compute_stage_log_likelihoods(log_ratios: np.ndarray, order: np.ndarray) -> np.ndarray:
    """Return (participant, stage): log likelihoods relative to stage 0, for stages 0 to `len(order)`."""
    log_likelihoods = np.zeros((len(log_ratios), len(order) + 1))
    np.cumsum(log_ratios[:, order], axis=1, out=log_likelihoods[:, 1:])
    return log_likelihoods


def compute_stage_posterior(log_ratios: np.ndarray, order: np.ndarray) -> np.ndarray:
    """Return (participant, stage): posterior probabilities under `order`."""
    return special.softmax(compute_stage_log_likelihoods(log_ratios, order), axis=1)


def compute_order_log_likelihood(log_ratios: np.ndarray, order: np.ndarray) -> float:
    """Return the log likelihood of `order`, up to a constant that is the same for all orders."""
    return float(special.logsumexp(compute_stage_log_likelihoods(log_ratios, order), axis=1).sum())


def compute_event_posterior(log_ratios: np.ndarray, order: np.ndarray) -> np.ndarray:
    """Return (participant, biomarker): the posterior probability that the event has occurred."""
    probabilities_by_position = np.cumsum(compute_stage_posterior(log_ratios, order)[:, :0:-1], axis=1)[:, ::-1]
    return probabilities_by_position[:, np.argsort(order)]


@inline_kernel
def _compute_log_product(values: np.ndarray) -> float:
    """Return `log(prod(values))`, with one logarithm for every `_MAX_PRODUCT_LENGTH` factors.

    Each quarter of `values` has its own accumulator, so that the multiplications can be pipelined.
    """
    total = 0.0
    quarter_length = len(values) // 4
    for start in range(0, quarter_length, _MAX_PRODUCT_LENGTH):
        factors_0 = values[start:]
        factors_1 = factors_0[quarter_length:]
        factors_2 = factors_0[2 * quarter_length :]
        factors_3 = factors_0[3 * quarter_length :]
        product_0 = product_1 = product_2 = product_3 = 1.0
        for j in range(min(_MAX_PRODUCT_LENGTH, quarter_length - start)):
            product_0 *= factors_0[j]
            product_1 *= factors_1[j]
            product_2 *= factors_2[j]
            product_3 *= factors_3[j]
        total += np.log(product_0) + np.log(product_1) + np.log(product_2) + np.log(product_3)
    for value in values[4 * quarter_length :]:
        total += np.log(value)
    return total


@kernel
def _score_insertions(
    ratios: np.ndarray,
    stage_zero_likelihoods: np.ndarray,
    other_events: np.ndarray,
    moved_event: int,
    cumulative_likelihoods: np.ndarray,
) -> np.ndarray:
    """Return the log likelihood, up to a constant, of inserting `moved_event` at each position in `other_events`.

    `ratios` and the scratch buffer `cumulative_likelihoods` are (biomarker, participant).
    """
    event_count, participant_count = ratios.shape
    likelihoods = stage_zero_likelihoods.copy()
    previous_fractions = np.zeros(participant_count)
    for j in range(participant_count):
        cumulative_likelihoods[0, j] = stage_zero_likelihoods[j]
    for k in range(1, event_count):
        event_ratios = ratios[other_events[k - 1]]
        previous_sums = cumulative_likelihoods[k - 1]
        current_sums = cumulative_likelihoods[k]
        for j in range(participant_count):
            likelihoods[j] *= event_ratios[j]
        for j in range(participant_count):  # fusing these two loops doubles their run time
            current_sums[j] = previous_sums[j] + likelihoods[j]
    inverse_totals = 1 / cumulative_likelihoods[event_count - 1]
    event_ratios = ratios[moved_event]
    scores = np.zeros(event_count)
    for k in range(event_count):
        # Stages up to k exclude the moved event, and stages from k onward include it, so stage k is counted twice.
        partial_sums = cumulative_likelihoods[k]
        for j in range(participant_count):
            fraction = partial_sums[j] * inverse_totals[j]
            likelihoods[j] = fraction + event_ratios[j] * max(1 - previous_fractions[j], 0.0)
            previous_fractions[j] = fraction
        scores[k] = _compute_log_product(likelihoods)
    return scores


@kernel
def _reinsert_events(
    ratios: np.ndarray, stage_zero_likelihoods: np.ndarray, order: np.ndarray, noise: np.ndarray
) -> np.ndarray:
    """Remove each event from `order` in turn, and reinsert it where its log likelihood plus `noise` is highest."""
    event_count = len(order)
    orders = np.empty((len(noise), event_count), np.int64)
    scratch_buffer = np.empty(ratios.shape)
    other_events = np.empty(event_count, np.int64)
    for sweep in range(len(noise)):
        for moved_event in range(event_count):
            other_count = 0
            for event in order:
                if event != moved_event:
                    other_events[other_count] = event
                    other_count += 1
            scores = _score_insertions(ratios, stage_zero_likelihoods, other_events, moved_event, scratch_buffer)
            position = np.argmax(scores + noise[sweep, moved_event])
            for k in range(event_count):
                order[k] = moved_event if k == position else other_events[k - (k > position)]
        for k in range(event_count):
            orders[sweep, k] = order[k]
    return orders


def _run_sweeps(log_ratios: np.ndarray, initial_order: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """Return (sweep, position): the order after each sweep.

    `noise` is (sweep, event, position). Gumbel noise gives Gibbs sampling, and zeros give greedy ascent.
    """
    clipped_log_ratios = np.clip(log_ratios, -MAX_LOG_RATIO, MAX_LOG_RATIO)
    # A factor for each participant, which does not affect the posterior and prevents overflow.
    stage_zero_likelihoods = np.exp(-np.maximum(clipped_log_ratios, 0).sum(1) / 2)
    return _reinsert_events(
        np.ascontiguousarray(np.exp(clipped_log_ratios.T)),
        stage_zero_likelihoods,
        initial_order.astype(np.int64),
        noise,
    )


def sample_orders(
    log_ratios: np.ndarray, initial_order: np.ndarray, sweep_count: int, rng: np.random.Generator
) -> np.ndarray:
    """Return (sweep, position): orders drawn from the posterior by Gibbs sampling.

    Each move draws one event's position from its exact conditional distribution, so no move is rejected.
    """
    batches = [initial_order[None]]
    for start in range(0, sweep_count, _SWEEP_BATCH_SIZE):
        noise = rng.gumbel(size=(min(_SWEEP_BATCH_SIZE, sweep_count - start), len(initial_order), len(initial_order)))
        batches.append(_run_sweeps(log_ratios, batches[-1][-1], noise))
    return np.concatenate(batches[1:])


def find_maximum_likelihood_order(log_ratios: np.ndarray, initial_orders: list[np.ndarray]) -> np.ndarray:
    """Run a greedy ascent from each of `initial_orders`, and return the result with the highest likelihood."""
    local_optima = (
        _run_sweeps(log_ratios, order, np.zeros((_ASCENT_SWEEP_COUNT, len(order), len(order))))[-1]
        for order in initial_orders
    )
    return max(local_optima, key=lambda order: compute_order_log_likelihood(log_ratios, order))


def compute_mean_order(orders: np.ndarray) -> np.ndarray:
    """Sort the biomarkers by their mean position in `orders`, which is (draw, position)."""
    return np.argsort(np.argsort(orders, axis=1).mean(0), kind="stable")


def compute_positional_variance(orders: np.ndarray) -> np.ndarray:
    """Return (biomarker, position): the fraction of `orders` that have the biomarker at that position."""
    return np.array([(orders == biomarker).mean(0) for biomarker in range(orders.shape[1])])
