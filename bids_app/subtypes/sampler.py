"""Markov chain Monte Carlo over the orders of all subtypes.

Each iteration samples every participant's subtype and stage, then the missing values, then the orders and the mixture
weights. Given the stages, an order's likelihood depends on the data only through the count and the sum at each stage,
so the cost of evaluating a swap of two events is independent of the sample size.
"""

from dataclasses import dataclass, replace

import numpy as np

from bids_app.core.runtime.kernels import kernel
from bids_app.subtypes.events import fill_trajectory_segment, find_trajectory_knots
from bids_app.subtypes.likelihood import SubtypeMixture
from bids_app.subtypes.skewed_noise import STUDENT_T_DF

_SWEEPS_PER_ITERATION = 4  # updating the orders then costs about as much as sampling the stages
_MIN_RELATIVE_LOG_WEIGHT = -15.0  # a state this far below a participant's most probable one is never sampled
# Under a flat likelihood every swap is accepted, so without random skips the chain would be periodic.
_SWAP_SKIP_PROBABILITY = 0.05


@kernel
def sample_states(log_weights: np.ndarray, uniforms: np.ndarray) -> np.ndarray:
    """Sample a column index for each row, in proportion to `exp(log_weights)`, by inverting the CDF at `uniforms`."""
    participant_count, state_count = log_weights.shape
    states = np.zeros(participant_count, np.int64)
    cumulative_weights = np.empty(state_count)
    for i in range(participant_count):
        row = log_weights[i]
        max_log_weight = -np.inf
        total_weight = 0.0
        for state in range(state_count):
            max_log_weight = max(max_log_weight, row[state])
        for state in range(state_count):
            if row[state] - max_log_weight > _MIN_RELATIVE_LOG_WEIGHT:
                total_weight += np.exp(row[state] - max_log_weight)
            cumulative_weights[state] = total_weight
        while cumulative_weights[states[i]] <= uniforms[i] * total_weight and states[i] < state_count - 1:
            states[i] += 1
    return states


@kernel
def sample_missing_residuals(
    residuals: np.ndarray, missing_indices: np.ndarray, precision: np.ndarray, normals: np.ndarray
) -> None:
    """Resample `residuals` in place at each (participant, biomarker) of `missing_indices`, given the rest of its row.

    `normals` holds one zero-mean normal variate for each missing value.
    """
    for i in range(len(missing_indices)):
        row = residuals[missing_indices[i, 0]]
        biomarker = missing_indices[i, 1]
        weighted_residual = 0.0
        for other in range(len(row)):
            weighted_residual += precision[biomarker, other] * row[other]
        conditional_precision = precision[biomarker, biomarker]
        row[biomarker] += normals[i] / np.sqrt(conditional_precision) - weighted_residual / conditional_precision


@kernel
def _move_knot(
    trajectory: np.ndarray, knots: np.ndarray, old_position: int, new_position: int, max_z_score: float
) -> tuple[int, int, int]:
    """Fill the two segments of `trajectory` that change if the knot at `old_position` moves to `new_position`.

    Return the index of that knot, and the start and stop of the stages that were filled. `knots` is not modified.
    """
    level = 1
    while knots[level] != old_position:
        level += 1
    fill_trajectory_segment(trajectory, knots[level - 1], new_position, level - 1, max_z_score)
    fill_trajectory_segment(trajectory, new_position, knots[level + 1], level, max_z_score)
    return level, knots[level - 1], knots[level + 1]


@kernel
def swap_adjacent_events(
    order: np.ndarray,
    max_z_scores: np.ndarray,
    trajectories: np.ndarray,
    gradient: np.ndarray,
    stage_counts: np.ndarray,
    precision: np.ndarray,
    thresholds: np.ndarray,
) -> None:
    """Sweep `order` alternately forward and backward, and make each adjacent swap whose gain exceeds its threshold.

    Parameters
    ----------
    order : ndarray of shape (position,)
        Updated in place.
    max_z_scores : ndarray of shape (biomarker,)
    trajectories, gradient : ndarray of shape (biomarker, stage)
        The expected z-scores under `order`, and the log likelihood's gradient with respect to them. Updated in place.
    stage_counts : ndarray of shape (stage,)
        Weighted number of participants at each stage.
    precision : ndarray of shape (biomarker, biomarker)
        Inverse covariance of the noise.
    thresholds : ndarray of shape (sweep, position - 1)
        Log-likelihood gain above which each proposal is accepted.
    """
    knots = find_trajectory_knots(order, len(max_z_scores))
    stage_count = len(stage_counts)
    # A swap delays an event of biomarker `a` and advances one of `b`. These buffers hold the two proposed
    # trajectories, and then their differences from the current ones.
    buffer_a = np.empty(stage_count)
    buffer_b = np.empty(stage_count)
    for sweep in range(len(thresholds)):
        for step in range(len(order) - 1):
            position = len(order) - 2 - step if sweep % 2 else step
            a = order[position]
            b = order[position + 1]
            if a == b:
                continue
            knot_a, start_a, stop_a = _move_knot(buffer_a, knots[a], position + 1, position + 2, max_z_scores[a])
            knot_b, start_b, stop_b = _move_knot(buffer_b, knots[b], position + 2, position + 1, max_z_scores[b])
            start = min(start_a, start_b)
            stop = max(stop_a, stop_b)
            gain = 0.0
            for k in range(start, stop):
                delta_a = buffer_a[k] - trajectories[a, k] if start_a <= k < stop_a else 0.0
                delta_b = buffer_b[k] - trajectories[b, k] if start_b <= k < stop_b else 0.0
                quadratic = (
                    precision[a, a] * delta_a**2
                    + 2 * precision[a, b] * delta_a * delta_b
                    + precision[b, b] * delta_b**2
                )
                gain += delta_a * gradient[a, k] + delta_b * gradient[b, k] - 0.5 * stage_counts[k] * quadratic
                buffer_a[k] = delta_a
                buffer_b[k] = delta_b
            if gain <= thresholds[sweep, step]:
                continue

            order[position] = b
            order[position + 1] = a
            knots[a, knot_a] = position + 2
            knots[b, knot_b] = position + 1
            for k in range(start, stop):
                trajectories[a, k] += buffer_a[k]
                trajectories[b, k] += buffer_b[k]
                buffer_a[k] *= stage_counts[k]
                buffer_b[k] *= stage_counts[k]
            weighted_deltas_a = buffer_a[start:stop]
            weighted_deltas_b = buffer_b[start:stop]
            for biomarker in range(len(max_z_scores)):
                row = gradient[biomarker, start:stop]
                precision_a = precision[biomarker, a]
                precision_b = precision[biomarker, b]
                for k in range(len(row)):
                    row[k] -= precision_a * weighted_deltas_a[k] + precision_b * weighted_deltas_b[k]


@kernel
def _accumulate_gradients(
    states: np.ndarray,
    weighted_residuals: np.ndarray,
    precision_scales: np.ndarray,
    subtype_count: int,
    stage_count: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the gradients, as (subtype, biomarker, stage), and the sums of `precision_scales`, as (subtype, stage)."""
    gradients = np.zeros((subtype_count, weighted_residuals.shape[1], stage_count))
    stage_counts = np.zeros((subtype_count, stage_count))
    for i in range(len(states)):
        subtype, stage = divmod(states[i], stage_count)
        stage_counts[subtype, stage] += precision_scales[i]
        for biomarker in range(weighted_residuals.shape[1]):
            gradients[subtype, biomarker, stage] += precision_scales[i] * weighted_residuals[i, biomarker]
    return gradients, stage_counts


@dataclass(frozen=True, eq=False)
class McmcChain:
    """The draws of `run_mcmc_chain`."""

    orders: np.ndarray  # (iteration, subtype, position)
    mixture_weights: np.ndarray  # (iteration, subtype)
    residuals: np.ndarray  # (participant, biomarker) in the last iteration, with NaN for missing values

    def compute_posterior_mean(self, initial_mixture: SubtypeMixture) -> SubtypeMixture:
        """Return `initial_mixture` with the mean orders and mixture weights of the second half of the chain."""
        burn_in = len(self.orders) // 2
        return replace(
            initial_mixture,
            orders=initial_mixture.events.compute_mean_order(self.orders[burn_in:]),
            mixture_weights=self.mixture_weights[burn_in:].mean(0),
        )


def run_mcmc_chain(
    scores: np.ndarray,
    initial_mixture: SubtypeMixture,
    iteration_count: int,
    rng: np.random.Generator,
    heavy_tails: bool = False,
) -> McmcChain:
    """Sample orders and mixture weights from their posterior, under flat priors.

    Parameters
    ----------
    scores : ndarray of shape (participant, biomarker)
        The patients' z-scores, with NaN for missing values.
    initial_mixture : SubtypeMixture
        The start of the chain. Its covariance is held fixed.
    iteration_count : int
    rng : numpy.random.Generator
    heavy_tails : bool
        Whether to use Student's t noise, by sampling a scale factor for each participant's precision. A few outliers
        then cannot distort an order or form their own subtype.
    """
    orders = initial_mixture.orders.astype(np.int64, order="C")
    mixture_weights = initial_mixture.mixture_weights
    max_z_scores = initial_mixture.events.max_z_scores
    subtype_count = len(orders)
    stage_count = orders.shape[1] + 1
    precision = np.linalg.inv(initial_mixture.covariance)
    is_missing = np.isnan(scores)
    missing_indices = np.ascontiguousarray(np.argwhere(is_missing))
    values = np.ascontiguousarray(np.where(is_missing, np.nanmean(scores, axis=1, keepdims=True), scores))
    trajectories = np.array([initial_mixture.events.compute_trajectories(order[None]) for order in orders])

    precision_scales = np.ones(len(values))
    order_draws = []
    weight_draws = []
    for _ in range(iteration_count):
        state_means = trajectories.transpose(0, 2, 1).reshape(subtype_count * stage_count, -1)
        weighted_means = state_means @ precision
        log_likelihoods = values @ weighted_means.T - 0.5 * (weighted_means * state_means).sum(1)
        states = sample_states(
            precision_scales[:, None] * log_likelihoods + np.repeat(np.log(mixture_weights), stage_count),
            rng.random(len(values)),
        )
        residuals = values - state_means[states]
        if len(missing_indices):
            normals = rng.standard_normal(len(missing_indices)) / np.sqrt(precision_scales[missing_indices[:, 0]])
            sample_missing_residuals(residuals, missing_indices, precision, normals)
            values = residuals + state_means[states]

        weighted_residuals = residuals @ precision
        if heavy_tails:
            squared_distances = (weighted_residuals * residuals).sum(1)
            precision_scales = rng.gamma(
                (STUDENT_T_DF + len(max_z_scores)) / 2, 2 / (STUDENT_T_DF - 2 + squared_distances)
            )
        gradients, stage_counts = _accumulate_gradients(
            states, weighted_residuals, precision_scales, subtype_count, stage_count
        )
        uniforms = rng.random((subtype_count, _SWEEPS_PER_ITERATION, stage_count - 2)) / (1 - _SWAP_SKIP_PROBABILITY)
        thresholds = np.where(uniforms < 1, np.log(uniforms), np.inf)
        for s in range(subtype_count):
            swap_adjacent_events(
                orders[s], max_z_scores, trajectories[s], gradients[s], stage_counts[s], precision, thresholds[s]
            )
        mixture_weights = rng.dirichlet(np.bincount(states // stage_count, minlength=subtype_count) + 1)
        order_draws.append(orders.copy())
        weight_draws.append(mixture_weights)
    return McmcChain(np.array(order_draws), np.array(weight_draws), np.where(is_missing, np.nan, residuals))
