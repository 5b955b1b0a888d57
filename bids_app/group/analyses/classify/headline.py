"""The primary result of a pair of groups, which pools its feature sets, and its permutation test."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from bids_app.core.messages import Message
from bids_app.group.analyses.classify.analysis import ClassificationOptions
from bids_app.group.analyses.classify.balancing import GroupBalancer, NoOverlapError
from bids_app.group.analyses.classify.designs import ClassificationJob
from bids_app.group.analyses.classify.evaluation import (
    EvaluationResult,
    TablesByName,
    build_predictions_table,
    build_summary_row,
)
from bids_app.group.features.specs import ALL_SKELETON_SETS
from bids_app.learn.permutation import FreedmanLaneData, compute_ridge_null_distribution
from bids_app.learn.predictions import DecisionPool, HeldOutPredictions
from bids_app.learn.ridge_learner import NestedCvLayout, RidgeLearner
from bids_app.stats.weights import compute_overlap_weights

POOLED_SET_NAME = "all sets"
_POOLED_SCHEMES = ("nested", "validation", "leave-one-site-out")
_BASELINE_COLUMNS = ["confounds_accuracy", "confounds_accuracy_plain"]


@dataclass(frozen=True, eq=False)
class PrimaryResult:
    """The result to report for a pair of groups. Its estimate accounts for the selection among feature sets."""

    name: str  # its value in the column `features`
    tables: TablesByName  # empty if there is only one feature set
    nested_predictions: dict[str, HeldOutPredictions]  # by feature set, with the primary result last
    # Shape (1 + permutation, feature set + 1). The first row is observed, and the last column is the pooled statistic.
    null_distribution: np.ndarray | None


@dataclass(frozen=True, eq=False)
class _PooledSample:
    """The union of the participants of a pair's feature sets, each at their visit in the first set that has them."""

    visits: pd.Index
    is_positive: np.ndarray
    weights: np.ndarray  # zero for unmatched participants

    def get_participant_indices(self, visits: pd.Index) -> np.ndarray:
        return self.visits.get_level_values(0).get_indexer(visits.get_level_values(0))


def _build_pooled_sample(
    jobs: list[ClassificationJob], options: ClassificationOptions, has_user_split: bool, *, is_validation: bool = False
) -> _PooledSample:
    """Pool the cross-validation or validation samples of `jobs`, and balance them on all their confounds."""
    cohorts = [job.cohort for job in jobs]
    set_visits = [cohort.validation_visits if is_validation else cohort.cv_visits for cohort in cohorts]
    labels = pd.concat([cohort.labels[visits] for cohort, visits in zip(cohorts, set_visits, strict=True)])
    labels = labels[~labels.index.get_level_values(0).duplicated()].sort_index()
    variables = pd.DataFrame(index=labels.index.get_level_values(0))
    for cohort, visits in zip(cohorts, set_visits, strict=True):
        variables = variables.combine_first(cohort.balancing_variables.loc[visits].droplevel(1))
    variables = variables.loc[labels.index.get_level_values(0)].set_axis(labels.index)

    weights = pd.Series(1.0, labels.index)
    if options.is_weighted:
        weights = compute_overlap_weights(variables, labels)
    elif not is_validation and not has_user_split and any(len(visits) < len(labels) for visits in set_visits):
        weights = GroupBalancer(options).compute_weights(variables, labels).reindex(labels.index, fill_value=0)
    return _PooledSample(labels.index, (labels == cohorts[0].groups[1]).to_numpy(), weights.to_numpy())


def _pool_predictions(
    evaluations: list[EvaluationResult], scheme: str, sample: _PooledSample
) -> tuple[HeldOutPredictions, pd.DataFrame]:
    """Return the pooled predictions under `scheme`, and a table of each feature set's mean ensemble weight."""
    learner = evaluations[0].job.learner
    set_predictions = [evaluation.held_out[scheme] for evaluation in evaluations]
    pool = DecisionPool.from_participant_indices(
        [
            sample.get_participant_indices(evaluation.job.visits)[held_out.row_indices]
            for evaluation, held_out in zip(evaluations, set_predictions, strict=True)
        ]
    )
    inner_cv_scores = [
        held_out.hyperparameters["merit"].to_numpy()[held_out.fold_indices] for held_out in set_predictions
    ]
    decisions = pool.combine_decisions(
        [held_out.decisions for held_out in set_predictions], inner_cv_scores, learner.compute_ensemble_weights
    )
    set_names = [evaluation.job.cohort.features.name for evaluation in evaluations]
    mean_weights = learner.compute_ensemble_weights(pool.align_values(inner_cv_scores)).mean(1)
    weight_table = pd.DataFrame({"scheme": scheme, "set": set_names, "share": mean_weights})
    keep_mask = sample.weights[pool.participant_indices] > 0
    rows = pool.participant_indices[keep_mask]
    pooled = HeldOutPredictions(
        rows, pool.repeat_indices[keep_mask], decisions[keep_mask], sample.is_positive[rows], sample.weights[rows]
    )
    return pooled, weight_table


def _pool_schemes(
    evaluations: list[EvaluationResult], cv_sample: _PooledSample, options: ClassificationOptions, has_user_split: bool
) -> tuple[dict[str, HeldOutPredictions], TablesByName]:
    """Return the pooled predictions by scheme, and their output tables."""
    held_out = {}
    summary_rows = []
    prediction_tables = []
    weight_tables = []
    for scheme in _POOLED_SCHEMES:
        if not (scheme_evaluations := [evaluation for evaluation in evaluations if scheme in evaluation.held_out]):
            continue
        sample = cv_sample
        if scheme == "validation":
            jobs = [evaluation.job for evaluation in scheme_evaluations]
            sample = _build_pooled_sample(jobs, options, has_user_split, is_validation=True)
        pooled, weight_table = _pool_predictions(scheme_evaluations, scheme, sample)
        held_out[scheme] = pooled
        set_summaries = pd.concat(
            [evaluation.tables["summary"].query("scheme == @scheme") for evaluation in scheme_evaluations]
        )
        max_baselines = set_summaries.reindex(columns=_BASELINE_COLUMNS).max().to_dict()
        summary_rows.append(build_summary_row(pooled, scheme) | max_baselines)
        table = build_predictions_table(
            sample.visits[pooled.row_indices],
            evaluations[0].job.cohort.groups,
            pooled.is_positive,
            pooled.decisions > 0,
        )
        prediction_tables.append(table.assign(scheme=scheme, decision=pooled.decisions))
        weight_tables.append(weight_table)
    tables = {
        "summary": pd.DataFrame(summary_rows),
        "predictions": pd.concat(prediction_tables),
        "shares": pd.concat(weight_tables),
    }
    return held_out, tables


def _build_permutation_data(job: ClassificationJob, sample: _PooledSample, learner: RidgeLearner) -> FreedmanLaneData:
    cohort = job.cohort
    rows = job.cv_rows
    design = job.build_design(cohort.covariates).select_rows(rows)
    confound_design = job.build_design(cohort.confounds).select_rows(rows)
    splits = job.make_outer_folds(np.random.default_rng(job.seed))
    layout = NestedCvLayout.from_folds(design, job.classes[rows] == 1, splits, learner.inner_folds, job.seed)
    return FreedmanLaneData.from_confounds(confound_design, sample.get_participant_indices(cohort.cv_visits), layout)


def _compute_null_distribution(
    evaluations: list[EvaluationResult], sample: _PooledSample, permutation_count: int
) -> np.ndarray:
    """Return `PrimaryResult.null_distribution` for `evaluations`."""
    first_job = evaluations[0].job
    if not isinstance(first_job.learner, RidgeLearner):  # the pooled statistic is the maximum over feature sets
        set_distributions = [
            evaluation.null_distribution for evaluation in evaluations if evaluation.null_distribution is not None
        ]
        row_count = min(map(len, set_distributions))
        statistics = np.column_stack([distribution[:row_count] for distribution in set_distributions])
        return np.column_stack([statistics, statistics.max(1)])
    # Residuals are exchanged among participants of one site who have the same feature sets.
    cohorts = [evaluation.job.cohort for evaluation in evaluations]
    sites = pd.DataFrame({index: cohort.sites[cohort.cv_visits].droplevel(1) for index, cohort in enumerate(cohorts)})
    strata = sites.reindex(sample.visits.get_level_values(0)).groupby(list(sites), dropna=False).ngroup().to_numpy()
    set_data = [_build_permutation_data(evaluation.job, sample, first_job.learner) for evaluation in evaluations]
    rng = np.random.default_rng([first_job.seed, 1])
    return compute_ridge_null_distribution(set_data, sample.is_positive, sample.weights, strata, permutation_count, rng)


def is_skeleton_evaluation(evaluation: EvaluationResult) -> bool:
    """Return whether the feature set of `evaluation` is a single skeleton block."""
    return [block.kind for block in evaluation.job.cohort.features.blocks] == ["skeleton"]


def compute_primary_result(
    evaluations: list[EvaluationResult], options: ClassificationOptions, has_user_split: bool
) -> PrimaryResult | Message:
    """Pool the `evaluations` of one pair, or return the reason why their pooled sample cannot be balanced.

    With `has_user_split`, the sample comes from `--split-column` and is not matched.
    """
    try:
        sample = _build_pooled_sample([evaluation.job for evaluation in evaluations], options, has_user_split)
    except NoOverlapError as error:
        return Message(
            "pooled_sample_not_balanced", t"its feature sets have different people, and among them all {error.reason}"
        )
    null_distribution = (
        _compute_null_distribution(evaluations, sample, options.permutations) if options.permutations else None
    )
    nested_predictions = {
        evaluation.job.cohort.features.name: evaluation.held_out["nested"] for evaluation in evaluations
    }
    if len(evaluations) == 1:
        return PrimaryResult(evaluations[0].job.cohort.features.name, {}, nested_predictions, null_distribution)
    name = ALL_SKELETON_SETS if all(map(is_skeleton_evaluation, evaluations)) else POOLED_SET_NAME
    pooled, tables = _pool_schemes(evaluations, sample, options, has_user_split)
    return PrimaryResult(name, tables, nested_predictions | {name: pooled["nested"]}, null_distribution)
