"""Evaluation of one classification job under each validation scheme."""

from dataclasses import asdict, dataclass, field, replace

import numpy as np
import pandas as pd

from bids_app.group.analyses.classify.designs import ClassificationJob
from bids_app.learn import svm_learner, validation
from bids_app.learn.multiclass import OuterFoldPredictions, compute_held_out_probabilities, count_pairwise_votes
from bids_app.learn.predictions import HeldOutPredictions
from bids_app.learn.ridge_learner import RidgeLearner
from bids_app.learn.search import LARGE_COHORT_SIZE
from bids_app.learn.svm_learner import SvmLearner
from bids_app.stats import folds, metrics
from bids_app.stats.adjustment import DesignMatrix
from bids_app.stats.matching import MIN_GROUP_SIZE

type TablesByName = dict[str, pd.DataFrame]

_MAX_LARGE_COHORT_PAIRS = 100  # leave-two-out folds, in a cohort above `LARGE_COHORT_SIZE`


@dataclass(frozen=True, eq=False)
class EvaluationResult:
    """The output tables and held-out predictions of `job`. A multiclass or skipped job has no `held_out`."""

    job: ClassificationJob
    tables: TablesByName
    held_out: dict[str, HeldOutPredictions] = field(default_factory=dict)  # by scheme
    # For `SvmLearner` only: its surrogate statistic, as observed and then for each permutation.
    null_distribution: np.ndarray | None = None


def _make_folds_by_scheme(
    job: ClassificationJob, is_positive: np.ndarray, is_high_dimensional: bool
) -> dict[str, list[folds.Fold]]:
    """Return the folds of each validation scheme that the cohort supports, with "nested" first."""
    cohort = job.cohort
    rng = np.random.default_rng(job.seed)
    cv_count = len(cohort.cv_visits)
    schemes = {"nested": job.make_outer_folds(rng)}
    if not is_high_dimensional:
        max_pair_count = folds.MAX_LEAVE_TWO_OUT_PAIRS if cv_count <= LARGE_COHORT_SIZE else _MAX_LARGE_COHORT_PAIRS
        schemes["leave-two-out"] = folds.make_leave_two_out_folds(is_positive[:cv_count], rng, max_pair_count)
    if cohort.has_validation_set:
        schemes["validation"] = [(np.arange(cv_count), np.arange(cv_count, len(is_positive)))]
    sites = cohort.sites[cohort.cv_visits].to_numpy(str)
    site_folds = folds.make_leave_one_site_out_folds(sites, is_positive[:cv_count], MIN_GROUP_SIZE)
    if len(site_folds) > 1:
        test_rows = np.concatenate([test for _, test in site_folds])
        if len(np.unique(is_positive[test_rows])) == 2:
            schemes["leave-one-site-out"] = site_folds
    return schemes


def build_predictions_table(
    visits: pd.Index, groups: tuple[str, ...], true_classes: np.ndarray, predicted_classes: np.ndarray
) -> pd.DataFrame:
    """Tabulate the true and predicted group of `visits`. The classes are indices into `groups`."""
    group_names = np.array(groups)
    return visits.to_frame(index=False).assign(
        group=group_names[true_classes.astype(int)], predicted_group=group_names[predicted_classes.astype(int)]
    )


def build_summary_row(held_out: HeldOutPredictions, scheme: str) -> dict[str, object]:
    """Return the metrics of `held_out` as a row of summary.tsv."""
    row = {"scheme": scheme, **asdict(held_out.compute_metrics(cross_validated=scheme != "validation"))}
    if scheme == "nested":
        classes = held_out.is_positive.astype(int)
        probabilities = compute_held_out_probabilities(
            held_out.decisions[None], classes, held_out.row_indices, 2, held_out.weights
        )
        row["calibration_error"] = metrics.compute_calibration_error(probabilities, classes, held_out.weights)
    return row


def _compute_unweighted_baseline_accuracy(
    job: ClassificationJob, baseline: DesignMatrix, is_positive: np.ndarray
) -> float:
    """Return the balanced accuracy of the confounds alone, in all eligible participants and without weights."""
    splits = validation.make_outer_folds(is_positive, np.random.default_rng(job.seed), job.repeat_count)
    held_out = RidgeLearner().cross_validate(replace(baseline, weights=None), is_positive, splits, job.seed)
    return held_out.balanced_accuracy


def _compute_feature_weights(
    job: ClassificationJob, design: DesignMatrix, is_positive: np.ndarray, selection_frequency: np.ndarray
) -> pd.DataFrame:
    """Fit a model to all of `design`, and return each column's weight and rank, which is 0 if it is not selected."""
    model = job.learner.fit_model(design, is_positive, np.random.default_rng([job.seed, 2]))
    selected_columns = model.get_selected_input_columns()
    ranks = np.zeros(design.table.shape[1], int)
    ranks[selected_columns] = np.arange(len(selected_columns)) + 1
    weights = model.compute_input_weights()
    return pd.DataFrame({"weight": weights, "rank": ranks, "selection_frequency": selection_frequency})


def _evaluate_pair(job: ClassificationJob, permutation_count: int) -> EvaluationResult:
    cohort = job.cohort
    is_positive = job.classes == 1
    design = job.build_design(cohort.covariates)
    baseline = job.build_baseline_design()
    summary_rows = []
    prediction_tables = []
    hyperparameter_tables = []
    curves = []
    held_out_by_scheme = {}
    for scheme, splits in _make_folds_by_scheme(job, is_positive, design.is_high_dimensional).items():
        # Correia 2020 reports these schemes at every feature count, without tuning.
        is_published_scheme = scheme in ("leave-two-out", "validation") and not design.is_high_dimensional
        learner = job.learner
        if is_published_scheme and isinstance(learner, SvmLearner):
            learner = learner.with_default_hyperparameters()
        held_out = learner.cross_validate(design, is_positive, splits, job.seed)
        held_out_by_scheme[scheme] = held_out

        summary_row = build_summary_row(held_out, scheme)
        if baseline is not None:
            baseline_held_out = learner.cross_validate(baseline, is_positive, splits, job.seed)
            summary_row["confounds_accuracy"] = baseline_held_out.balanced_accuracy
        summary_rows.append(summary_row)

        table = build_predictions_table(
            job.visits[held_out.row_indices], cohort.groups, held_out.is_positive, held_out.decisions > 0
        )
        prediction_tables.append(
            table.assign(scheme=scheme, fold=held_out.fold_indices + 1, decision=held_out.decisions)
        )
        fold_index = pd.MultiIndex.from_product([[scheme], held_out.hyperparameters.index + 1])
        hyperparameter_tables.append(held_out.hyperparameters.set_axis(fold_index))

        if is_published_scheme:
            max_feature_count = learner.count_available_features(design.select_rows(splits[0][0]))
            feature_counts = validation.compute_curve_feature_counts(design, max_feature_count)
            decisions = learner.predict_by_feature_count(design, is_positive, splits, feature_counts)
            curves.append(held_out.compute_accuracy_curve(feature_counts, decisions).assign(scheme=scheme))
        elif (by_count := held_out.decisions_by_feature_count) is not None and scheme != "leave-one-site-out":
            curves.append(held_out.compute_accuracy_curve(by_count.index, by_count.to_numpy()).assign(scheme=scheme))
    if baseline is not None:
        summary_rows[0]["confounds_accuracy_plain"] = _compute_unweighted_baseline_accuracy(job, baseline, is_positive)

    cv_design = design.select_rows(job.cv_rows)
    cv_is_positive = is_positive[job.cv_rows]
    null_distribution = None
    if permutation_count and isinstance(job.learner, SvmLearner):
        sites = cohort.sites[cohort.cv_visits].to_numpy(str)
        rng = np.random.default_rng([job.seed, 1])
        null_distribution = svm_learner.compute_svm_null_distribution(
            cv_design, cv_is_positive, sites, permutation_count, rng, job.learner.grid
        )
    selection_frequency = held_out_by_scheme["nested"].selection_frequency
    tables = {
        "summary": pd.DataFrame(summary_rows),
        "predictions": pd.concat(prediction_tables),
        "curves": pd.concat(curves),
        "choices": pd.concat(hyperparameter_tables).rename_axis(["scheme", "fold"]).reset_index(),
        "weights": _compute_feature_weights(job, cv_design, cv_is_positive, selection_frequency),
    }
    return EvaluationResult(job, tables, held_out_by_scheme, null_distribution)


def _evaluate_multiclass(job: ClassificationJob) -> EvaluationResult:
    cohort = job.cohort
    classes = job.classes
    groups = list(job.cohort.groups)
    design = job.build_design(cohort.covariates)
    baseline = job.build_baseline_design()
    splits = job.make_outer_folds(np.random.default_rng(job.seed))
    rows = np.concatenate([test for _, test in splits])
    weights = design.score_weights[rows]

    def predict_classes(design: DesignMatrix) -> np.ndarray:
        predictions = OuterFoldPredictions.from_cross_validation(design, classes, splits, job.seed, job.learner)
        return count_pairwise_votes(predictions.decisions, len(groups)).argmax(0)

    predicted_classes = predict_classes(design)
    confusion = pd.DataFrame(
        metrics.compute_confusion_matrix(predicted_classes, classes[rows], len(groups), weights),
        pd.Index(groups, name="group"),
        pd.Index(groups, name="predicted_group"),
    )
    summary = {
        "balanced_accuracy": np.diag(confusion).mean(),
        "chance": 1 / len(groups),
        "n": len(cohort.cv_visits),
    }
    summary["confounds_accuracy"] = (
        metrics.compute_mean_recall(predict_classes(baseline), classes[rows], weights) if baseline else np.nan
    )
    tables = {
        "multiclass_summary": pd.DataFrame([summary]),
        "multiclass_confusion": confusion.stack().rename("share").reset_index(),
        "multiclass_predictions": build_predictions_table(
            job.visits[rows], cohort.groups, classes[rows], predicted_classes
        ),
    }
    return EvaluationResult(job, tables)


def evaluate_classification_job(job: ClassificationJob, permutation_count: int) -> EvaluationResult:
    """Cross-validate `job`. Only `SvmLearner` is permuted here; `compute_primary_result` permutes the default one."""
    skip_reason = job.cohort.skip_reason
    if len(job.cohort.groups) > 2:
        return EvaluationResult(job, {}) if skip_reason else _evaluate_multiclass(job)
    if skip_reason:
        return EvaluationResult(job, {"summary": pd.DataFrame([{"scheme": "nested", "note": str(skip_reason)}])})
    return _evaluate_pair(job, permutation_count)
