"""Selection of a trial's endpoint, and cross-validation of that selection.

The effect size of the best of many measures is biased upwards. The selection is therefore repeated in each training
fold, and each held-out participant's change is measured in their fold's endpoint, oriented to increase and scaled by
its SD. Those changes determine the sample size.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bids_app.stats import folds
from bids_app.stats.metrics import ALPHA
from bids_app.stats.rates import MIN_FOLLOW_UP_PARTICIPANTS, estimate_group_rates
from bids_app.stats.subject_regressions import LongitudinalData, SubjectRegressions, divide_or_zero
from bids_app.stats.trials import (
    ChangeVarianceComponents,
    bootstrap_rates,
    compute_effect_interval,
    draw_bootstrap_counts,
)

ENDPOINT_FOLD_COUNT = 10
ENDPOINT_REPEAT_COUNT = 5
MAX_COMPOSITE_MEASURES = 10
_CORRELATION_SHRINKAGE = 0.5  # towards 0, because a few dozen participants estimate correlations poorly
_MIN_OBSERVED_FRACTION = 0.5  # of the participant count of a table's most complete measure
# Each participant affects the others' endpoint, which at most doubles the variance of the mean under the null.
_INTERVAL_INFLATION = np.sqrt(2)
_SELECTION_BOOTSTRAP_COUNT = 200  # bootstrap samples in which the best measure is selected again


@dataclass(frozen=True, eq=False)
class TrialEndpoint:
    """A weighted sum of the measures of one table."""

    table_index: int
    weights: np.ndarray
    training_effect_size: float = np.nan  # in the participants on whom it was selected


@dataclass(frozen=True, eq=False)
class CrossValidatedEndpoint:
    endpoint: TrialEndpoint  # selected on all participants
    effect_size: np.ndarray  # held-out mean change over its SD, and the limits of its 95% interval
    is_upper_bound: bool  # whether that SD is only an upper bound
    participant_count: int
    fold_agreement: float  # the mean fraction of the endpoint's measures that a fold also selected


def _estimate_variance_components(regressions: SubjectRegressions, counts: np.ndarray) -> ChangeVarianceComponents:
    """Estimate the variance components with weights that depend only on visit times, so no held-out value leaks."""
    return ChangeVarianceComponents.from_regressions(
        regressions, divide_or_zero(np.ones(1), regressions.mean_time_sum_of_squares), counts
    )


def _compute_candidate_effects(
    regressions: SubjectRegressions, counts: np.ndarray, years: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the (sample, measure) effect sizes, 0 for a measure with too few participants, and the SDs of change."""
    components = _estimate_variance_components(regressions, counts)
    participant_counts = counts @ (regressions.time_sum_of_squares > 0)
    is_eligible = participant_counts >= np.maximum(
        _MIN_OBSERVED_FRACTION * participant_counts.max(1, keepdims=True), MIN_FOLLOW_UP_PARTICIPANTS
    )
    return components.compute_effect_size(years) * is_eligible, components.compute_change_sd(years)


def _compute_composite_weights(regressions: SubjectRegressions, effects: np.ndarray, sds: np.ndarray) -> np.ndarray:
    """Return weights on the top measures that maximise the effect size of their sum, whose SD of change is 1."""
    indices = np.argsort(-np.abs(effects), kind="stable")[: min(MAX_COMPOSITE_MEASURES, np.count_nonzero(effects))]
    slopes = regressions.slope[:, indices]
    sqrt_precision = np.sqrt(regressions.time_sum_of_squares[:, indices])
    deviations = sqrt_precision * (
        slopes - divide_or_zero((sqrt_precision**2 * slopes).sum(0), (sqrt_precision**2).sum(0))
    )
    deviations = divide_or_zero(deviations, np.linalg.norm(deviations, axis=0))
    correlations = (1 - _CORRELATION_SHRINKAGE) * deviations.T @ deviations + _CORRELATION_SHRINKAGE * np.eye(
        len(indices)
    )
    standardised_weights = np.linalg.solve(correlations, effects[indices])
    weights = np.zeros(len(effects))
    weights[indices] = (
        standardised_weights / np.sqrt(standardised_weights @ correlations @ standardised_weights) / sds[indices]
    )
    return weights


def _select_endpoints(
    tables: Sequence[LongitudinalData], training_counts: np.ndarray, years: float
) -> list[list[TrialEndpoint]]:
    """Return, for each row of `training_counts`, the best single measure overall and then each table's composite."""
    single_endpoints: list[list[TrialEndpoint]] = [[] for _ in training_counts]
    composite_endpoints: list[list[TrialEndpoint]] = [[] for _ in training_counts]
    for table_index, table in enumerate(tables):
        for row, (effects, sds) in enumerate(
            zip(*_compute_candidate_effects(table.regressions, training_counts, years), strict=True)
        ):
            best_index = np.abs(effects).argmax()
            weights = np.zeros(len(effects))
            weights[best_index] = divide_or_zero(np.sign(effects[best_index]), sds[best_index])
            single_endpoints[row].append(TrialEndpoint(table_index, weights, abs(effects[best_index])))
            composite_endpoints[row].append(
                TrialEndpoint(
                    table_index, _compute_composite_weights(table.regressions[training_counts[row] > 0], effects, sds)
                )
            )
    return [
        [max(fold_singles, key=lambda endpoint: endpoint.training_effect_size), *fold_composites]
        for fold_singles, fold_composites in zip(single_endpoints, composite_endpoints, strict=True)
    ]


def _compute_fold_agreement(final_endpoint: TrialEndpoint, fold_endpoint: TrialEndpoint) -> float:
    if final_endpoint.table_index != fold_endpoint.table_index or not final_endpoint.weights.any():
        return 0
    return float((fold_endpoint.weights[final_endpoint.weights != 0] != 0).mean())


def _bootstrap_best_effect_interval(tables: Sequence[LongitudinalData], counts: np.ndarray, years: float) -> np.ndarray:
    """Return the 95% interval of the largest effect size, corrected for the bootstrap's selection bias.

    A measure with a large chance advantage is selected in every fold, so the folds alone give too narrow an interval.
    """
    effects = np.hstack(
        [
            _compute_candidate_effects(table.regressions, counts[: _SELECTION_BOOTSTRAP_COUNT + 1], years)[0]
            for table in tables
        ]
    )
    best_indices = np.abs(effects).argmax(1)
    best_effects = effects[np.arange(len(effects)), best_indices]
    selection_bias = np.abs(best_effects) - np.sign(best_effects) * effects[0, best_indices]
    return abs(best_effects[0]) - np.quantile(selection_bias[1:], [1 - ALPHA / 2, ALPHA / 2])


def _estimate_held_out_effect(
    regressions: SubjectRegressions, counts: np.ndarray, years: float
) -> tuple[np.ndarray, bool]:
    """Return the effect size with its interval, and whether its SD is only an upper bound.

    The columns of `regressions` are the repeats, over which the effect size is averaged.
    """
    fit = estimate_group_rates(regressions)
    if fit["rate"].isna().any():
        return np.full(3, np.nan), False
    rates, components = bootstrap_rates(regressions, fit, counts)
    effects = components.compute_effect_size(years, rates).mean(1, keepdims=True)
    effect = compute_effect_interval(effects, regressions.slope_count.min(keepdims=True))[:, 0]
    return effect[0] + _INTERVAL_INFLATION * (effect - effect[0]), bool(components.is_upper_bound(years).any())


def cross_validate_endpoints(
    tables: Sequence[LongitudinalData], years: float, rng: np.random.Generator
) -> list[CrossValidatedEndpoint]:
    """Cross-validate the best single measure, and then each table's composite, for a trial that lasts `years`.

    All `tables` must use the same participant indices.
    """
    has_follow_up = np.any([table.regressions.time_sum_of_squares.any(1) for table in tables], axis=0)
    participant_indices = np.flatnonzero(has_follow_up)
    test_sets = [
        participant_indices[test]
        for _ in range(ENDPOINT_REPEAT_COUNT)
        for _, test in folds.make_stratified_folds(np.zeros(len(participant_indices)), ENDPOINT_FOLD_COUNT, rng)
    ]
    training_counts = np.tile(has_follow_up.astype(float), (len(test_sets) + 1, 1))
    for row, test in enumerate(test_sets, 1):
        training_counts[row, test] = 0
    final_endpoints, *endpoints_by_fold = _select_endpoints(tables, training_counts, years)
    counts = draw_bootstrap_counts(has_follow_up, rng)
    results = []
    for final_endpoint, fold_endpoints in zip(final_endpoints, zip(*endpoints_by_fold, strict=True), strict=True):
        fold_regressions = [
            tables[endpoint.table_index].fit_composite_regressions(endpoint.weights)[test]
            for endpoint, test in zip(fold_endpoints, test_sets, strict=True)
        ]
        # Each participant is held out once per repeat, so sorting by participant gives one column per repeat.
        order = np.argsort(np.concatenate(test_sets), kind="stable").reshape(
            len(participant_indices), ENDPOINT_REPEAT_COUNT
        )
        held_out = SubjectRegressions.concatenate(fold_regressions, axis=0)[order, 0]
        effect, is_upper_bound = _estimate_held_out_effect(held_out, counts[:, participant_indices], years)
        if final_endpoint is final_endpoints[0]:
            ci_low, ci_high = _bootstrap_best_effect_interval(tables, counts, years)
            effect[1:] = min(effect[1], ci_low), max(effect[2], ci_high)
        agreement = float(
            np.mean([_compute_fold_agreement(final_endpoint, fold_endpoint) for fold_endpoint in fold_endpoints])
        )
        results.append(
            CrossValidatedEndpoint(final_endpoint, effect, is_upper_bound, held_out.slope_count.min(), agreement)
        )
    return results
