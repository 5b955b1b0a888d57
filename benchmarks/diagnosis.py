"""Validity, power and speed of the default classification, for groups that differ in age, site and size."""

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.cohorts import (
    DISEASE_DESIGNS,
    NULL_DESIGNS,
    CohortTables,
    RealSiteCohortDesign,
    SyntheticCohortDesign,
    write_cohort_tables,
)
from benchmarks.common import read_tsv, run_checks, starmap_parallel, time_command
from bids_app.cli.configure import resolve_settings
from bids_app.group.analyses.classify.analysis import ClassificationOptions
from bids_app.group.analyses.classify.comparisons import build_classification_cohorts
from bids_app.group.analyses.classify.evaluation import EvaluationResult
from bids_app.group.analyses.classify.headline import compute_primary_result
from bids_app.group.analyses.classify.run import build_classification_jobs
from bids_app.group.study.loading import load_study
from bids_app.group.study.options import StudyOptions
from bids_app.learn.learners import select_learner
from bids_app.stats.metrics import compute_permutation_p_value

_NULL_COHORT_COUNT = 200
_DISEASE_COHORT_COUNT = 100
_FIRST_SEED = 50_000


def _classify_cohort(tables: CohortTables, **overrides: object) -> dict[str, float]:
    """Compute the group level's primary classification result, without its other schemes or its report.

    `overrides` replace default options. The result is empty if the comparison is skipped.
    """
    with tempfile.TemporaryDirectory() as bids_directory:
        settings = resolve_settings(write_cohort_tables(Path(bids_directory), tables) | {"nprocs": 1} | overrides)
        study = load_study(settings.get_options(StudyOptions))
    options = settings.get_options(ClassificationOptions)
    (spec,) = study.feature_store.parse_feature_sets("table")
    (cohort,), _ = build_classification_cohorts(study, [study.feature_store.get_set_visits(spec)], options)
    if cohort.skip_reason:
        return {}
    learner = select_learner(options.ranking, options.kernel)
    (job,) = build_classification_jobs([cohort], {spec: study.feature_store.get_regional_set(spec)}, learner, options)
    outer_folds = job.make_outer_folds(np.random.default_rng(job.seed))
    predictions = learner.cross_validate(job.build_design(cohort.covariates), job.classes == 1, outer_folds, job.seed)
    metrics = predictions.compute_metrics()
    evaluation = EvaluationResult(job, {}, {"nested": predictions})
    null_distribution = compute_primary_result([evaluation], options, has_user_split=False).null_distribution
    has_p_value = null_distribution is not None
    return {
        "accuracy": metrics.balanced_accuracy,
        "significant": compute_permutation_p_value(null_distribution[:, -1]) <= 0.05 if has_p_value else np.nan,
        "accuracy CI contains 0.5": metrics.ci_low <= 0.5 <= metrics.ci_high,
        "AUC CI contains 0.5": metrics.auc_ci_low <= 0.5 <= metrics.auc_ci_high,
    }


def _draw_cohort(design_name: str, seed: int, data_directory: Path) -> CohortTables:
    rng = np.random.default_rng([seed, *design_name.encode()])
    return (NULL_DESIGNS | DISEASE_DESIGNS)[design_name].draw_tables(rng, data_directory)


def _classify_null_cohort(design_name: str, seed: int, data_directory: Path) -> dict[str, object]:
    # With 19 permutations, p <= 0.05 exactly when none of them reaches the observed accuracy.
    return {"design": design_name} | _classify_cohort(_draw_cohort(design_name, seed, data_directory), permutations=19)


def check_nulls(data_directory: Path, _scratch_directory: Path) -> None:
    """Report the accuracy, false-positive rate and interval coverage in confounded cohorts without disease."""
    jobs = [(name, _FIRST_SEED + index, data_directory) for name in NULL_DESIGNS for index in range(_NULL_COHORT_COUNT)]
    results = pd.DataFrame(starmap_parallel(_classify_null_cohort, jobs)).set_index("design").astype(float)
    by_design = results.groupby(level=0, sort=False)
    print(by_design.mean().assign(analysed=by_design["accuracy"].count()).round(3).to_string())
    print("over all designs:", results.mean().round(3).to_dict())


def _classify_disease_cohort(design_name: str, seed: int, data_directory: Path) -> dict[str, object]:
    result = _classify_cohort(_draw_cohort(design_name, seed, data_directory), permutations=39)
    return {"design": design_name, "accuracy": result.get("accuracy"), "power": result.get("significant", False)}


def check_power(data_directory: Path, _scratch_directory: Path) -> None:
    """Report the power to detect a disease. A skipped cohort counts as not significant."""
    seeds = range(_FIRST_SEED, _FIRST_SEED + _DISEASE_COHORT_COUNT)
    jobs = [(name, seed, data_directory) for name in DISEASE_DESIGNS for seed in seeds]
    results = pd.DataFrame(starmap_parallel(_classify_disease_cohort, jobs)).set_index("design").astype(float)
    print(results.groupby(level=0).mean().round(3))


def _measure_accuracy_range(cohort_seed: int, data_directory: Path) -> float:
    design = RealSiteCohortDesign((60, 15), first_site_patient_fraction=0.5, effect_size=0.6)
    tables = design.draw_tables(np.random.default_rng(cohort_seed), data_directory)
    return np.ptp([_classify_cohort(tables, permutations=0, random_seed=seed)["accuracy"] for seed in range(5)])


def check_seeds(data_directory: Path, _scratch_directory: Path) -> None:
    """Report the range of the accuracy over five seeds, for 60 against 15 in real measures with a simulated effect."""
    jobs = [(_FIRST_SEED + index, data_directory) for index in range(20)]
    ranges = pd.Series(starmap_parallel(_measure_accuracy_range, jobs))
    print(ranges.agg(["median", "max"]).round(3).to_dict(), f"{(ranges <= 0.05).mean():.0%} of cohorts within 0.05")


def check_speed(_data_directory: Path, scratch_directory: Path) -> None:
    """Time the whole command, on groups that overlap but differ enough for every permutation to be run."""
    for participant_count, effect_size in ((200, 0.5), (2000, 0.3), (20_000, 0.3)):
        group_sizes = (participant_count // 2, participant_count // 2)
        design = SyntheticCohortDesign(group_sizes, age_difference=0.5, effect_size=effect_size, feature_count=60)
        tables = design.draw_tables(np.random.default_rng(participant_count))
        paths = write_cohort_tables(scratch_directory / f"speed/{participant_count}", tables)
        options = ["--features-table", *paths["features_table"], "--analyses", "classify"]
        time_command(f"{participant_count} participants", paths["bids_dir"], paths["output_dir"], "group", *options)
        summary = read_tsv(paths["output_dir"] / "group/main/classification/summary.tsv").query("headline == 1")
        print(summary[["balanced_accuracy", "p_value", "permutations"]].to_dict("records"))


CHECKS = {"nulls": check_nulls, "power": check_power, "seeds": check_seeds, "speed": check_speed}

if __name__ == "__main__":
    run_checks(__doc__)
