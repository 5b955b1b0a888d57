"""The classify analysis: evaluation of each cohort, a primary result for each pair, and the saved classifiers."""

from collections import defaultdict
from dataclasses import replace
from functools import partial
from pathlib import Path

import pandas as pd

from bids_app.core.messages import Message
from bids_app.core.runtime.jobs import run_jobs
from bids_app.group.analyses.classify import figures, findings, methods, tables
from bids_app.group.analyses.classify.analysis import ClassificationOptions
from bids_app.group.analyses.classify.comparisons import ClassificationCohort, build_classification_cohorts
from bids_app.group.analyses.classify.component import ClassifierComponent
from bids_app.group.analyses.classify.designs import ClassificationJob
from bids_app.group.analyses.classify.evaluation import EvaluationResult, evaluate_classification_job
from bids_app.group.analyses.classify.headline import PrimaryResult, compute_primary_result
from bids_app.group.analyses.classify.training import TrainingResult, train_classifiers
from bids_app.group.contract import AnalysisResult, ModelComponents
from bids_app.group.features.sets import FeatureSet, FeatureSetVisits
from bids_app.group.features.specs import FeatureSetSpec
from bids_app.group.outputs import escape_file_name
from bids_app.group.study.measurements import StudyFeatures
from bids_app.learn import validation
from bids_app.learn.learners import Learner, select_learner
from bids_app.learn.search import LARGE_COHORT_SIZE
from bids_app.report.group_page import ReportSection


def build_classification_jobs(
    cohorts: list[ClassificationCohort],
    feature_sets: dict[FeatureSetSpec, FeatureSet],
    learner: Learner,
    options: ClassificationOptions,
) -> list[ClassificationJob]:
    """Build a job for each cohort. A pair's feature sets get the same repeat count, so that they can be pooled."""
    runnable_cohorts = [cohort for cohort in cohorts if not cohort.skip_reason]
    has_wide_set = any(features.is_wide for features in feature_sets.values())
    jobs = []
    for cohort in cohorts:
        features = feature_sets[cohort.features].drop_weight_mappers()
        group_sizes = [
            other.labels[other.cv_visits].value_counts() for other in runnable_cohorts if other.groups == cohort.groups
        ]
        repeat_count = learner.get_repeat_count(max((sizes.min() for sizes in group_sizes), default=1))
        if len(cohort.groups) > 2:
            max_repeat_count = validation.get_multiclass_repeat_count(len(cohort.cv_visits), features.is_wide)
            repeat_count = min(repeat_count, max_repeat_count)
        elif has_wide_set and any(sizes.sum() > LARGE_COHORT_SIZE for sizes in group_sizes):
            repeat_count = 1
        jobs.append(ClassificationJob(cohort, features, learner, repeat_count, options.derive_seed(cohort.groups)))
    return jobs


def _compute_primary_results(
    evaluations: list[EvaluationResult], options: ClassificationOptions, has_user_split: bool, bytes_per_job: int
) -> tuple[dict[tuple[str, ...], tables.PairEvaluation], list[Message]]:
    """Return each pair's evaluations with its primary result, and a note on each pair that has none."""
    evaluations_by_pair = defaultdict(list)
    for evaluation in evaluations:
        if evaluation.held_out:
            evaluations_by_pair[evaluation.job.cohort.groups].append(evaluation)
    pool_pair = partial(compute_primary_result, options=options, has_user_split=has_user_split)
    results = run_jobs("Permutations", pool_pair, list(evaluations_by_pair.values()), options.nprocs, bytes_per_job)
    pair_evaluations = {}
    notes = []
    for result, pair in zip(results, evaluations_by_pair, strict=True):
        if isinstance(result, PrimaryResult):
            pair_evaluations[pair] = evaluations_by_pair[pair], result
        else:
            notes.append(Message("pair_without_primary_result", t"{pair:and} have no headline: {result}."))
    return pair_evaluations, notes


def _collect_sample_labels(cohorts: list[ClassificationCohort]) -> dict[str, pd.Series]:
    """Return the group labels of the cross-validation and validation samples, for Table 1."""
    runnable_cohorts = [cohort for cohort in cohorts if not cohort.skip_reason]
    spec = max(runnable_cohorts, key=lambda cohort: len(cohort.groups)).features
    set_cohorts = [cohort for cohort in runnable_cohorts if cohort.features == spec]
    samples = {
        "cross-validation": pd.concat(cohort.labels[cohort.cv_visits] for cohort in set_cohorts),
        "validation": pd.concat(cohort.labels[cohort.validation_visits] for cohort in set_cohorts),
    }
    return {name: labels[~labels.index.duplicated()].sort_index() for name, labels in samples.items()}


def _build_model_components(training: TrainingResult, feature_sets: list[FeatureSet]) -> ModelComponents:
    blocks = {block.name: block for features in feature_sets for block in features.blocks}
    return ModelComponents(
        training_visits=training.training_visits,
        required_blocks=[blocks[name].spec for classifier in training.classifiers for name in classifier.block_names],
        component=ClassifierComponent(training.classifiers),
    )


def run_classification_analysis(
    set_visits: list[FeatureSetVisits],
    cohorts: list[ClassificationCohort],
    options: ClassificationOptions,
    measurements: StudyFeatures,
) -> AnalysisResult:
    """Evaluate the planned `cohorts` and train the saved classifiers. `set_visits` are the visits that were planned."""
    study = measurements.study
    has_user_split = study.training_mask is not None
    cohort_notes: list[Message] = []
    feature_sets = {planned.spec: measurements.get_feature_set(planned.spec) for planned in set_visits}
    if any(len(planned.visits.symmetric_difference(feature_sets[planned.spec].visits)) for planned in set_visits):
        # Feature extraction excluded scans with insufficient coverage, so the groups are balanced again.
        feature_sets = {spec: features for spec, features in feature_sets.items() if not features.is_empty}
        set_visits = [FeatureSetVisits(spec, features.visits) for spec, features in feature_sets.items()]
        cohorts, cohort_notes = build_classification_cohorts(study, set_visits, options)
        if all(cohort.skip_reason for cohort in cohorts):
            return AnalysisResult(notes=cohort_notes)
    cohorts = [replace(cohort, template_participants=measurements.template_participants) for cohort in cohorts]

    has_wide_set = any(features.is_wide for features in feature_sets.values())
    learner = select_learner(options.ranking, options.kernel, options.inner_folds, has_wide_set)
    jobs = build_classification_jobs(cohorts, feature_sets, learner, options)
    bytes_per_job = max(features.working_bytes for features in feature_sets.values())
    evaluate_job = partial(evaluate_classification_job, permutation_count=options.permutations)
    evaluations = list(run_jobs("Comparisons", evaluate_job, jobs, options.nprocs, bytes_per_job))
    pair_evaluations, pooling_notes = _compute_primary_results(evaluations, options, has_user_split, bytes_per_job)
    output_tables, weight_maps = tables.collect_classification_outputs(evaluations, pair_evaluations, measurements)
    training = train_classifiers(list(feature_sets.values()), measurements, learner, options)
    if len(training.validation_predictions):
        output_tables["model_predictions"] = training.validation_predictions

    blocks = study.feature_store.block_specs
    summary = output_tables["summary"]
    nested_rows = summary[(summary["scheme"] == "nested") & summary["balanced_accuracy"].notna()]
    primary_rows = findings.label_primary_results(nested_rows)
    modalities_by_set = {spec.name: spec.modalities for spec in feature_sets}
    confounding_rows = findings.summarise_confounding(nested_rows, output_tables, modalities_by_set)
    held_out = {pair: primary.nested_predictions for pair, (_, primary) in pair_evaluations.items()}
    section_context = {
        "tables": output_tables,
        "nested_rows": nested_rows,
        "primary_rows": primary_rows,
        "confounding_rows": confounding_rows,
        "weight_map_keys": list(dict.fromkeys((set_name, measure) for set_name, _, _, measure in weight_maps)),
        "has_user_split": has_user_split,
        "apply_display_names": tables.apply_display_names,
        "select_largest_weights": tables.select_largest_weights,
    }
    has_shared_sample = has_user_split or (options.matching == "all" and not options.is_weighted)
    schemes = set(summary["scheme"])
    return AnalysisResult(
        tables={f"classification/{name}": table for name, table in output_tables.items()},
        column_descriptions=tables.CLASSIFICATION_COLUMN_DESCRIPTIONS,
        images={
            "classification/weight_maps/{}/{}_vs_{}_{}".format(*map(escape_file_name, key)): image
            for key, image in weight_maps.items()
        },
        figures=dict(figures.iter_classification_figures(output_tables, nested_rows, held_out, weight_maps, blocks)),
        findings=findings.build_classification_findings(primary_rows, confounding_rows, blocks),
        pair_results=findings.build_classification_pair_results(primary_rows, confounding_rows),
        section=ReportSection(
            "classification",
            "Diagnosis",
            Path(__file__).with_name("section.html"),
            section_context,
            findings.CLASSIFICATION_INTRODUCTION,
        ),
        methods=list(methods.describe_classification_methods(jobs, options, has_user_split, schemes, blocks)),
        references=methods.CLASSIFICATION_REFERENCES,
        notes=[*cohort_notes, *pooling_notes, *training.notes],
        samples=_collect_sample_labels(cohorts) if has_shared_sample else {},
        model_components=_build_model_components(training, list(feature_sets.values()))
        if training.classifiers
        else None,
    )
