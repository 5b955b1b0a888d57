"""Validity of the classification analysis: on real data, in its confidence intervals, and against scikit-learn."""

from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.common import read_tsv, run_checks, run_parkscan, starmap_parallel
from bids_app.learn import validation
from bids_app.learn.ridge_learner import RidgeLearner
from bids_app.learn.search import HyperparameterGrid, compute_fold_decisions
from bids_app.stats import folds
from bids_app.stats.adjustment import DesignMatrix
from bids_app.stats.matching import compute_standardised_differences, match_groups
from bids_app.stats.metrics import compute_balanced_accuracy
from simulators.reference_svm import compute_reference_decisions

_SUMMARY_COLUMNS = [
    "features",
    "balanced_accuracy",
    "ci_low",
    "ci_high",
    "auc",
    "confounds_accuracy_plain",
    "n_a",
    "n_b",
]


def _print_classification_summary(output_directory: Path) -> None:
    """Print the nested results and the top feature of each feature set."""
    results_directory = output_directory / "group/main/classification"
    summary = read_tsv(results_directory / "summary.tsv").query("scheme == 'nested'")
    print(summary[_SUMMARY_COLUMNS].round(3).to_string(index=False))
    print(read_tsv(results_directory / "weights.tsv").groupby("features", sort=False)["feature"].first().to_dict())


def check_tables(data_directory: Path, scratch_directory: Path) -> None:
    """Classify patients with ALS or MS against controls, from real tables."""
    for name, table_names in (("als", ["tract_means", "features"]), ("ms", ["features"])):
        bids_directory = data_directory / "tables" / name
        table_paths = [bids_directory / f"{table_name}.tsv" for table_name in table_names]
        options = ["--analyses", "classify", "--permutations", 0, "--features-table", *table_paths]
        run_parkscan(bids_directory, scratch_directory / name, "group", *options)
        _print_classification_summary(scratch_directory / name)


def check_ixi(data_directory: Path, scratch_directory: Path) -> None:
    """Classify young against older participants of IXI."""
    run_parkscan(data_directory / "ixi", scratch_directory / "ixi", "participant")
    options = ["--match-on", "sex", "--covariates", "sex", "tiv", "--permutations", 0]
    options += ["--features", "gm-roi", "gm-pca", "thickness-roi", "volumes"]
    run_parkscan(data_directory / "ixi", scratch_directory / "ixi", "group", *options)
    _print_classification_summary(scratch_directory / "ixi")


def _draw_two_groups(
    group_sizes: tuple[int, int], effect_size: float, rng: np.random.Generator
) -> tuple[DesignMatrix, np.ndarray]:
    is_positive = np.repeat([False, True], group_sizes)
    values = rng.standard_normal((len(is_positive), 20))
    values[is_positive, :5] += effect_size
    return DesignMatrix(values, values[:, :0]), is_positive


def _test_interval_coverage(group_sizes: tuple[int, int], effect_size: float, seed: int) -> dict[str, object]:
    learner = RidgeLearner()
    rng = np.random.default_rng([seed, *group_sizes, round(10 * effect_size)])
    design, is_positive = _draw_two_groups(group_sizes, effect_size, rng)
    test_design, test_is_positive = _draw_two_groups((2000, 2000), effect_size, rng)
    outer_folds = validation.make_outer_folds(is_positive, rng, learner.get_repeat_count(group_sizes[0]))
    metrics = learner.cross_validate(design, is_positive, outer_folds, seed).compute_metrics()
    test_decisions = learner.fit_model(design, is_positive, rng).compute_decisions(test_design)
    true_accuracy = compute_balanced_accuracy(test_decisions, test_is_positive)
    return {
        "sizes": group_sizes,
        "effect": effect_size,
        "true accuracy": true_accuracy,
        "coverage": metrics.ci_low <= true_accuracy <= metrics.ci_high,
    }


def check_intervals(_data_directory: Path, _scratch_directory: Path) -> None:
    """Report how often the confidence interval contains the accuracy on 4,000 new participants."""
    jobs = product(((19, 19), (12, 36)), (0, 0.7, 1.4), range(200))
    print(pd.DataFrame(starmap_parallel(_test_interval_coverage, jobs)).groupby(["sizes", "effect"]).mean().round(3))


def check_matching(_data_directory: Path, _scratch_directory: Path) -> None:
    """Match four simulated groups with the sizes, ages and motor scores of the matched-svm paper."""
    group_sizes = (62, 32, 33, 26)
    groups = pd.Series(np.repeat(list("CDPB"), group_sizes))
    mean_age = np.repeat((65, 66.9, 71.9, 66.9), group_sizes)
    mean_updrs = np.repeat((np.nan, 20.5, 30, 29), group_sizes)
    mean_motion = np.repeat((0, 0.3, 0.5, 0.3), group_sizes)
    female_fraction = np.repeat((0.6, 0.45, 0.45, 0.5), group_sizes)
    max_differences = []
    for seed in range(20):
        rng = np.random.default_rng(seed)
        noise = rng.standard_normal((4, len(groups)))
        table = pd.DataFrame(
            {
                "age": mean_age + 8 * noise[0],
                "updrs": mean_updrs + 13 * noise[1],
                "motion": mean_motion + noise[2],
                "smoothness": mean_motion + noise[3],
                "sex": np.where(rng.random(len(groups)) < female_fraction, "F", "M"),
            }
        )
        matched_index = match_groups(table, groups, tolerance=np.inf, seed=seed, max_group_size=19)
        before = compute_standardised_differences(table, groups, None).max()
        after = compute_standardised_differences(table, groups, pd.Series(1.0, matched_index)).max()
        max_differences.append([before, after])
    print(
        "largest standardised difference before and after matching: "
        f"median {np.median(max_differences, 0).round(3)}, maximum {np.max(max_differences, 0).round(3)}"
    )


def check_agreement(_data_directory: Path, _scratch_directory: Path) -> None:
    """Report the fraction of SVM predictions that equal those of a scikit-learn pipeline."""
    is_positive = np.repeat([False, True], 19)
    for use_pca in (False, True):
        rng = np.random.default_rng(0)
        feature_counts = np.arange(1, 33 if use_pca else 64)
        grid = HyperparameterGrid(feature_counts=tuple(feature_counts), c_values=(1,))
        agreements = []
        for _ in range(5):
            covariates = rng.standard_normal((38, 3))
            values = (
                rng.standard_normal((38, 63))
                + covariates @ rng.normal(0, 0.5, (3, 63))
                + np.outer(is_positive, rng.normal(0, 0.4, 63))
            )
            design = DesignMatrix(values, covariates, (slice(0, 63),) if use_pca else ())
            for fold in folds.make_leave_two_out_folds(is_positive, rng, 20):
                actual = compute_fold_decisions(design, is_positive[None], fold, grid)[0, :, 0, 0]
                expected = compute_reference_decisions(design, is_positive, fold, feature_counts, 1)
                agreements.append((actual > 0) == (expected > 0))
        name = "PCA" if use_pca else "ROI"
        print(f"{name}: {np.mean(agreements):.3%} of {np.size(agreements)} predictions equal scikit-learn's")


CHECKS = {
    "tables": check_tables,
    "ixi": check_ixi,
    "intervals": check_intervals,
    "matching": check_matching,
    "agreement": check_agreement,
}

if __name__ == "__main__":
    run_checks(__doc__)
