"""Training of the saved classifiers: a multiclass ensemble for each combination of data sources.

They are fitted without matching, so the adjustment always has a group term and scores use overlap weights.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pandas as pd

from bids_app.core.messages import Message
from bids_app.core.runtime.jobs import run_jobs
from bids_app.group.analyses.classify.analysis import ClassificationOptions
from bids_app.group.analyses.classify.classifier import (
    CrossValidationMetrics,
    EnsembleClassifier,
    EnsembleMember,
    NoveltyDetector,
    PairwiseMetrics,
)
from bids_app.group.analyses.classify.designs import build_confound_design, build_feature_design
from bids_app.group.analyses.classify.export import export_pair_model
from bids_app.group.analyses.classify.tasks import TrainingTask, build_training_tasks
from bids_app.group.disclosure import ProtectedSample
from bids_app.group.features.sets import FeatureSet
from bids_app.group.study.measurements import StudyFeatures
from bids_app.group.study.study import Study
from bids_app.learn import multiclass
from bids_app.learn.learners import Learner
from bids_app.learn.model import BinaryClassifier
from bids_app.learn.multiclass import OuterFoldPredictions
from bids_app.stats import metrics
from bids_app.stats.adjustment import DesignMatrix
from bids_app.stats.folds import Fold
from bids_app.stats.nearest_group import MAX_COVARIANCE_FEATURES, NearestCentroidModel
from bids_app.stats.terms import AdjustmentTerms
from bids_app.stats.weights import compute_effective_sample_size

type PairwiseFit = tuple[OuterFoldPredictions, list[BinaryClassifier]]  # held-out predictions, and the final models
type _FitJob = tuple[DesignMatrix, DesignMatrix, np.ndarray, list[Fold]]  # both designs, the classes and the folds


@dataclass(frozen=True, eq=False)
class TrainingResult:
    classifiers: list[EnsembleClassifier]
    training_visits: pd.Index  # the union over `classifiers`
    validation_predictions: pd.DataFrame  # for the participants that --split-column holds out
    notes: list[Message]


def _build_adjustment_terms(sample: ProtectedSample, task: TrainingTask, features: FeatureSet) -> AdjustmentTerms:
    return AdjustmentTerms.from_variables(
        sample.select_covariates(task.labels, features.spec.modalities), shrink_sites=True
    )


def _build_prediction_design(
    study: Study, terms: AdjustmentTerms, features: FeatureSet, visits: pd.Index
) -> DesignMatrix:
    variables = study.get_covariates(features.spec.modalities).table.loc[visits]
    return build_feature_design(features, variables, terms)


def _build_training_design(task: TrainingTask, features: FeatureSet, covariates: pd.DataFrame) -> DesignMatrix:
    design = build_feature_design(features, covariates, AdjustmentTerms.from_variables(covariates, shrink_sites=True))
    return replace(design, groups=task.classes, weights=task.weights)


def _build_designs(
    study: Study, sample: ProtectedSample, task: TrainingTask, features: FeatureSet
) -> tuple[DesignMatrix, DesignMatrix]:
    """Return the designs of `features` for the cross-validation of `task` and for its saved fit.

    Only the second is suppressed: what `sample` suppresses depends on the groups, which held-out rows must not show.
    """
    covariates = study.get_covariates(features.spec.modalities).table.loc[task.labels.index]
    design = _build_training_design(task, features, covariates)
    saved_covariates = sample.select_covariates(task.labels, features.spec.modalities)
    saved_features = FeatureSet(tuple(sample.get_block(block.spec) for block in features.blocks))
    if saved_covariates.equals(covariates) and not any(block.is_regional for block in features.blocks):
        return design, design  # avoids a copy of the voxels
    return design, _build_training_design(task, saved_features, saved_covariates)


def _fit_pairwise(job: _FitJob, learner: Learner, seed: int) -> PairwiseFit:
    design, saved_design, classes, splits = job
    held_out = OuterFoldPredictions.from_cross_validation(design, classes, splits, seed, learner)
    return held_out, multiclass.fit_pairwise_models(saved_design, classes, np.random.default_rng(seed), learner)


def _iter_pairwise_metrics(
    task: TrainingTask, decisions: np.ndarray, effective_sizes: list[float]
) -> Iterator[PairwiseMetrics]:
    classes = task.classes[task.held_out_rows]
    weights = task.weights[task.held_out_rows]
    for pair, pair_decisions in zip(multiclass.list_class_pairs(len(effective_sizes)), decisions, strict=True):
        pair_mask = np.isin(classes, pair)
        accuracy = metrics.compute_mean_recall(
            np.take(pair, pair_decisions[pair_mask] > 0), classes[pair_mask], weights[pair_mask]
        )
        ci_low, _ = metrics.compute_wilson_interval(
            accuracy, [effective_sizes[group] for group in pair], cross_validated=True
        )
        yield PairwiseMetrics([task.groups[group] for group in pair], accuracy, ci_low)


def _compute_cv_metrics(
    task: TrainingTask, decisions: np.ndarray, baseline: OuterFoldPredictions | None
) -> CrossValidationMetrics:
    """Score the pooled held-out `decisions`, of shape (pair, held-out row), and the confounds-only baseline."""
    rows = task.held_out_rows
    group_count = len(task.groups)
    classes = task.classes[rows]
    weights = task.weights[rows]
    probabilities = multiclass.compute_held_out_probabilities(decisions, classes, rows, group_count, weights)
    accuracy = metrics.compute_mean_recall(probabilities.argmax(0), classes, weights)
    effective_sizes = [
        compute_effective_sample_size(task.weights[task.classes == group]) for group in range(group_count)
    ]
    confounds_accuracy = None
    if baseline is not None:
        baseline_classes = multiclass.count_pairwise_votes(baseline.decisions, group_count).argmax(0)
        confounds_accuracy = metrics.compute_mean_recall(baseline_classes, classes, weights)
    return CrossValidationMetrics(
        accuracy,
        *metrics.compute_wilson_interval(accuracy, effective_sizes, cross_validated=True),
        calibration_error=metrics.compute_calibration_error(probabilities, classes, weights),
        confounds_accuracy=confounds_accuracy,
        participant_counts=dict(zip(task.groups, np.bincount(task.classes).tolist(), strict=True)),
        min_effective_size=min(effective_sizes),
        pairwise_metrics=list(_iter_pairwise_metrics(task, decisions, effective_sizes)),
    )


def _fit_novelty_detector(
    study: Study, sample: ProtectedSample, task: TrainingTask, seed: int
) -> NoveltyDetector | None:
    """Fit a detector to the regional features of `task`. Return None if there are none, or too many."""
    features = task.regional_features
    if not 0 < sum(len(block.columns) for block in features.blocks) <= MAX_COVARIANCE_FEATURES:
        return None
    _, saved_design = _build_designs(study, sample, task, features)
    distance_model = NearestCentroidModel.fit(saved_design, np.random.default_rng(seed))
    block_names = [block.name for block in features.blocks]
    return NoveltyDetector(
        block_names, list(features.spec.modalities), _build_adjustment_terms(sample, task, features), distance_model
    )


def _predict_validation_set(
    study: Study,
    sample: ProtectedSample,
    task: TrainingTask,
    fits: list[PairwiseFit],
    ensemble_weights: np.ndarray,
    slopes: np.ndarray,
) -> pd.DataFrame:
    """Predict the participants that the user's split holds out. `ensemble_weights` has shape (feature set, pair)."""
    labels = study.records.get_baseline_groups(task.visits)
    labels = labels[~labels.index.isin(task.labels.index.unique(0).union(sample.excluded_ids), level=0)]
    if study.training_mask is None or labels.empty:
        return pd.DataFrame()
    designs = [
        _build_prediction_design(study, _build_adjustment_terms(sample, task, features), features, labels.index)
        for features in task.feature_sets
    ]
    decisions = [
        [model.compute_decisions(design) for model in models] for design, (_, models) in zip(designs, fits, strict=True)
    ]
    probabilities = multiclass.compute_class_probabilities(
        (ensemble_weights[..., None] * decisions).sum(0), slopes, len(task.groups)
    )
    table = labels.to_frame().assign(
        classifier=task.name, predicted_group=np.take(task.groups, probabilities.argmax(0))
    )
    return table.join(pd.DataFrame(probabilities.T, labels.index, task.groups).add_prefix("probability_")).reset_index()


def _fit_tasks(
    study: Study, sample: ProtectedSample, tasks: list[TrainingTask], learner: Learner, options: ClassificationOptions
) -> dict[tuple, PairwiseFit]:
    """Fit each distinct feature set and confounds-only baseline of `tasks`. Keys are from `get_cache_key`."""
    jobs = {}
    for task in tasks:
        for features in task.feature_sets:
            jobs[task.get_cache_key(features)] = (
                *_build_designs(study, sample, task, features),
                task.classes,
                task.splits,
            )
        if baseline := build_confound_design(study.get_covariates(task.modalities).table.loc[task.labels.index]):
            baseline = replace(baseline, weights=task.weights)
            jobs[task.get_cache_key(None)] = baseline, baseline, task.classes, task.splits
    fit_job = partial(_fit_pairwise, learner=learner, seed=options.derive_seed("model"))
    bytes_per_job = max((features.working_bytes for task in tasks for features in task.feature_sets), default=0)
    # With one feature set, the only other job is the confounds', which takes less time than starting a worker.
    worker_count = options.nprocs if any(len(task.feature_sets) > 1 for task in tasks) else 1
    fits = list(run_jobs("Model", fit_job, list(jobs.values()), worker_count, bytes_per_job))
    return dict(zip(jobs, fits, strict=True))


def train_classifiers(
    feature_sets: list[FeatureSet], measurements: StudyFeatures, learner: Learner, options: ClassificationOptions
) -> TrainingResult:
    """Cross-validate, calibrate and fit the saved classifiers, on the protected sample of `measurements`."""
    study = measurements.study
    seed = options.derive_seed("model")
    sample = ProtectedSample(measurements)
    tasks, notes = build_training_tasks(feature_sets, study, sample, learner, seed)
    fits_by_key = _fit_tasks(study, sample, tasks, learner, options)

    classifiers = []
    validation_tables = [pd.DataFrame()]
    training_visits = study.records.visits.index[:0]
    for task in tasks:
        fits = [fits_by_key[task.get_cache_key(features)] for features in task.feature_sets]
        rows = task.held_out_rows
        inner_cv_scores = np.array([held_out.inner_cv_scores for held_out, _ in fits])
        set_decisions = [held_out.decisions for held_out, _ in fits]
        decisions = (learner.compute_ensemble_weights(inner_cv_scores) * set_decisions).sum(0)
        slopes = multiclass.fit_calibration_slopes(
            decisions, task.classes[rows], rows, len(task.groups), task.weights[rows]
        )
        # The mean inner score over all outer folds has less variance than one inner run on the whole sample.
        ensemble_weights = learner.compute_ensemble_weights(inner_cv_scores.mean(-1))
        members = [
            EnsembleMember(
                feature_set_name=features.name,
                modalities=list(features.spec.modalities),
                terms=_build_adjustment_terms(sample, task, features),
                pair_models=[export_pair_model(model, features, measurements.embeddings) for model in models],
                pair_weights=pair_weights,
            )
            for features, (_, models), pair_weights in zip(task.feature_sets, fits, ensemble_weights, strict=True)
            if pair_weights.any()
        ]
        baseline_fit = fits_by_key.get(task.get_cache_key(None))
        cv_metrics = _compute_cv_metrics(task, decisions, baseline_fit[0] if baseline_fit else None)
        novelty_detector = _fit_novelty_detector(study, sample, task, seed)
        classifiers.append(EnsembleClassifier(task.name, task.sources, members, slopes, cv_metrics, novelty_detector))
        validation_tables.append(_predict_validation_set(study, sample, task, fits, ensemble_weights, slopes))
        training_visits = training_visits.union(task.labels.index)
    return TrainingResult(classifiers, training_visits, pd.concat(validation_tables), notes)
