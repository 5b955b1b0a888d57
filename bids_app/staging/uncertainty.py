"""Uncertainty of the event order and the stages, by bootstrap and cross-validation with a full refit each time."""

from dataclasses import dataclass

import numpy as np

from bids_app.staging.model import (
    MIN_BIOMARKERS,
    BiomarkerRule,
    BiomarkerSample,
    EventSequenceModel,
    select_significant_biomarkers,
)
from bids_app.stats import folds
from bids_app.stats.metrics import BinaryClassificationMetrics, compute_balanced_accuracy

ORDER_BOOTSTRAP_COUNT = 100
INTERVAL_PERCENT = 90  # nominal coverage of the central intervals of positions and stages
STAGING_REPEAT_COUNT = 10
STAGING_FOLD_COUNT = 5


def draw_bootstrap_sample(sample: BiomarkerSample, rng: np.random.Generator) -> BiomarkerSample:
    """Resample the patients and the controls separately, with replacement."""
    group_rows = [np.flatnonzero(sample.is_patient), np.flatnonzero(~sample.is_patient)]
    return sample.select_rows(np.concatenate([rng.choice(rows, len(rows)) for rows in group_rows]))


def bootstrap_orders(
    sample: BiomarkerSample, rng: np.random.Generator, use_kde: bool, bootstrap_count: int = ORDER_BOOTSTRAP_COUNT
) -> np.ndarray:
    """Return (bootstrap, position): the order of all the columns of `sample`, refitted to each resample."""
    return np.array(
        [EventSequenceModel.fit(draw_bootstrap_sample(sample, rng), rng, use_kde).order for _ in range(bootstrap_count)]
    )


@dataclass(frozen=True, eq=False)
class OrderBootstrapResult:
    """The orders and the biomarker selections of all resamples."""

    orders: np.ndarray  # (bootstrap, position): indices into the selected biomarkers
    selection_frequency: np.ndarray  # (candidate,): fraction of the resamples that selected it

    @property
    def range_width(self) -> float:
        """The mean width of the biomarkers' position intervals, as a fraction of the sequence."""
        low, high = compute_position_intervals(self.orders)
        return float((high - low).mean() / (self.orders.shape[1] - 1))


def bootstrap_event_model(
    candidates: BiomarkerSample,
    column_indices: np.ndarray,
    rule: BiomarkerRule | None,
    rng: np.random.Generator,
    use_kde: bool,
    bootstrap_count: int = ORDER_BOOTSTRAP_COUNT,
) -> OrderBootstrapResult:
    """Refit the order of the selected biomarkers to bootstrap resamples.

    Parameters
    ----------
    candidates : BiomarkerSample
        All candidate biomarkers.
    column_indices : ndarray
        The columns of `candidates` that were selected on the full sample.
    rule : {"lenient", "bonferroni"} or None
        The rule that selected them, or None if the user named them. Only `lenient` repeats the selection in each
        resample. A biomarker that it drops shows no event there, and is placed last. One that it adds contributes to
        the fit, but has no position in the result.
    rng : numpy.random.Generator
    use_kde : bool
    bootstrap_count : int
    """
    selection_counts = np.zeros(candidates.values.shape[1])
    if rule != "lenient":
        selection_counts[column_indices] = 1
        return OrderBootstrapResult(
            bootstrap_orders(candidates.select_columns(column_indices), rng, use_kde, bootstrap_count), selection_counts
        )
    event_by_column = np.full(len(selection_counts), -1)
    event_by_column[column_indices] = np.arange(len(column_indices))
    orders = []
    for _ in range(bootstrap_count):
        resample = draw_bootstrap_sample(candidates, rng)
        resample_columns = select_significant_biomarkers(resample, MIN_BIOMARKERS, rule)
        selection_counts[resample_columns] += 1
        model = EventSequenceModel.fit(resample.select_columns(resample_columns), rng, use_kde)
        order = event_by_column[resample_columns[model.order]]
        dropped_events = rng.permutation(np.setdiff1d(event_by_column[column_indices], order))
        orders.append(np.concatenate([order[order >= 0], dropped_events]))
    return OrderBootstrapResult(np.array(orders), selection_counts / bootstrap_count)


def compute_percentile_interval(positions: np.ndarray) -> np.ndarray:
    """Return the lower and upper bounds of the central `INTERVAL_PERCENT` of `positions`, over their first axis."""
    tail_percent = (100 - INTERVAL_PERCENT) / 2
    low = np.percentile(positions, tail_percent, 0, method="lower")
    high = np.percentile(positions, 100 - tail_percent, 0, method="higher")
    return np.array([low, high])


def compute_position_intervals(orders: np.ndarray) -> np.ndarray:
    """Return (2, biomarker): the bounds of the central `INTERVAL_PERCENT` of the 1-based positions in `orders`."""
    return compute_percentile_interval(np.argsort(orders, axis=1) + 1)


def compute_stage_intervals(posterior: np.ndarray) -> np.ndarray:
    """Return the bounds of the central `INTERVAL_PERCENT` credible interval. Stage is the last axis of `posterior`."""
    tail_probability = (1 - INTERVAL_PERCENT / 100) / 2
    return np.array(
        [(posterior.cumsum(-1) < quantile).sum(-1) for quantile in (tail_probability, 1 - tail_probability)]
    )


def find_optimal_stage_threshold(stages: np.ndarray, is_patient: np.ndarray) -> int:
    """Return the threshold at which `stages >= threshold` predicts `is_patient` with the highest balanced accuracy."""
    thresholds = np.arange(1, max(stages.max(), 1) + 1)
    return int(thresholds[compute_balanced_accuracy(stages - thresholds[:, None] + 0.5, is_patient).argmax()])


@dataclass(frozen=True, eq=False)
class StagingCrossValidationResult:
    """The fits to all training folds, and their held-out accuracy."""

    orders: np.ndarray  # (fold, position): indices into the selected biomarkers
    thresholds: np.ndarray  # (fold,): the stage threshold that is optimal on the training fold
    metrics: BinaryClassificationMetrics  # patients against controls


def cross_validate_event_model(
    candidates: BiomarkerSample,
    column_indices: np.ndarray,
    reselect_biomarkers: bool,
    rng: np.random.Generator,
    use_kde: bool,
    rule: BiomarkerRule = "bonferroni",
) -> StagingCrossValidationResult:
    """Cross-validate the discrimination of patients from controls by stage, with repeated stratified folds.

    The returned orders are always those of the `column_indices` of `candidates`. With `reselect_biomarkers`, the
    thresholds and metrics come from the biomarkers that `rule` selects on each training fold.
    """
    splits = [
        split
        for _ in range(STAGING_REPEAT_COUNT)
        for split in folds.make_stratified_folds(candidates.is_patient, STAGING_FOLD_COUNT, rng)
    ]
    orders = []
    thresholds = []
    margins = []
    for train, test in splits:
        sample = candidates.select_columns(column_indices)
        model = EventSequenceModel.fit(sample.select_rows(train), rng, use_kde)
        orders.append(model.order)
        fold_columns = (
            select_significant_biomarkers(candidates.select_rows(train), MIN_BIOMARKERS, rule)
            if reselect_biomarkers
            else column_indices
        )
        if not np.array_equal(fold_columns, column_indices):
            sample = candidates.select_columns(fold_columns)
            model = EventSequenceModel.fit(sample.select_rows(train), rng, use_kde)
        stages = model.predict_stages(sample)
        thresholds.append(find_optimal_stage_threshold(stages[train], candidates.is_patient[train]))
        margins.append(stages[test] - thresholds[-1] + 0.5)
    test_rows = np.concatenate([test for _, test in splits])
    metrics = BinaryClassificationMetrics.from_decisions(
        np.concatenate(margins), candidates.is_patient[test_rows], test_rows, cross_validated=True
    )
    return StagingCrossValidationResult(np.array(orders), np.array(thresholds), metrics)
