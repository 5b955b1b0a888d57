"""Accuracy and cost of the event-based model."""

import subprocess
import time
from dataclasses import replace
from itertools import permutations, product
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import special, stats

from benchmarks.common import read_tsv, run_checks, run_parkscan, starmap_parallel
from benchmarks.datasets import read_biomarker_sample, read_session_tables
from bids_app.simulate.tables import Disease, EventProgressionSimulator
from bids_app.staging import sequence, uncertainty
from bids_app.staging.model import BiomarkerRule, BiomarkerScaler, EventSequenceModel, select_significant_biomarkers
from bids_app.staging.selection import select_staging_biomarkers
from bids_app.staging.verdict import evaluate_event_sequence
from bids_app.subtypes.split import evaluate_split
from simulators.sites import add_site_effects

_SEED = 4107
_BIOMARKER_RULES: tuple[BiomarkerRule, ...] = ("bonferroni", "lenient")
_CONDITIONS = {
    "default": EventProgressionSimulator(),
    "skewed": EventProgressionSimulator(skewed=True),
    "correlated": EventProgressionSimulator(correlation=0.3),
    "gradual": EventProgressionSimulator(gradual=2),
    "equal effects": EventProgressionSimulator(shifts=(1.5, 1.5)),
    "unequal effects": EventProgressionSimulator(shifts=(0.7, 3)),
    "missing": EventProgressionSimulator(missing=0.1),
    "combined": EventProgressionSimulator(shifts=(0.7, 3), skewed=True, correlation=0.3, gradual=2, missing=0.1),
}
# With these effects, stages under Bonferroni's rule correlate about 0.48, 0.62 and 0.77 with the ground truth.
_MODERATE_DISEASE = Disease(shifts=(1.0, 2.2), correlation=0.12, ageing=0.3)
_DISEASE_BY_PATIENT_COUNT = {
    count: replace(_MODERATE_DISEASE, patients=count, controls=max(count, 30)) for count in (15, 30, 60)
}
_UNORDERED_DISEASE = replace(_MODERATE_DISEASE, course="together")
# Diseases with one order or none, each with its number of sites and of cohorts.
_UNSPLIT_CONDITIONS = {
    "one order": (_MODERATE_DISEASE, 0, 100),
    "one order, block-correlated noise": (replace(_MODERATE_DISEASE, block_correlation=0.5), 0, 100),
    "one order, skewed noise": (replace(_MODERATE_DISEASE, skewed=True, correlation=0.3), 0, 100),
    "one order, 40 sites of two": (replace(_MODERATE_DISEASE, patients=40, controls=40), 40, 100),
    "declining together": (_UNORDERED_DISEASE, 0, 100),
    "declining together, block-correlated noise": (replace(_UNORDERED_DISEASE, block_correlation=0.5), 0, 100),
    "declining together, 40 sites of two": (replace(_UNORDERED_DISEASE, patients=40, controls=40), 40, 100),
    "one order, effects of 3 to 4 SD": (replace(_MODERATE_DISEASE, patients=100, shifts=(3, 4)), 0, 100),
    "one order, six biomarkers with effects of 3 to 4 SD": (
        Disease("events", 80, 60, 6, shifts=(3, 4), ageing=0.3),
        0,
        100,
    ),
    "one order of z-scores, 150 patients, skewed noise": (
        Disease("z-scores", 150, 100, 10, correlation=0.3, skewed=True, ageing=0.3),
        0,
        100,
    ),
}
_LMERTEST_SCRIPT = """
suppressMessages(library(lmerTest))
visits <- read.delim(file("stdin"))
fit <- lmer(y ~ x + (1 | participant), visits)
fixed_variance <- var(fixef(fit)[2] * fit@frame$x)
random_variances <- as.data.frame(VarCorr(fit))$vcov
total_variance <- fixed_variance + sum(random_variances)
r_squared <- c(fixed_variance / total_variance, 1 - random_variances[2] / total_variance)
cat(format(c(coef(summary(fit))[2, c(1, 2, 3, 5)], r_squared), digits = 8))
"""


def compute_order_tau(order: np.ndarray, true_order: np.ndarray) -> float:
    """Return Kendall's tau between the positions of the biomarkers in two orders."""
    return float(stats.kendalltau(np.argsort(order), np.argsort(true_order)).statistic)


def _read_order(path: Path, biomarker_names: pd.Index) -> np.ndarray:
    return biomarker_names.get_indexer(read_tsv(path)["biomarker"])


def check_same_stages(data_directory: Path, _scratch_directory: Path) -> None:
    """Report how many stages equal kde_ebm's, given its likelihoods and its order."""
    directory = data_directory / "staging/easy-1"
    abnormal, normal = (read_tsv(directory / f"kde_ebm_p_{state}.tsv").iloc[:, 1:] for state in ("abnormal", "normal"))
    log_ratios = np.log(abnormal.to_numpy() + 1e-300) - np.log(normal.to_numpy() + 1e-300)
    order = _read_order(directory / "kde_ebm_order.tsv", normal.columns)
    actual = sequence.compute_stage_posterior(log_ratios, order).argmax(1)
    expected = read_tsv(directory / "kde_ebm_stages.tsv")["stage"]
    print(f"{(actual == expected).sum()} of {len(actual)} stages equal kde_ebm's")


def check_reference_cohorts(data_directory: Path, _scratch_directory: Path) -> None:
    """Compare the recovered order with kde_ebm's on the stored cohorts, with all biomarkers and under each rule."""
    rows = []
    for directory in sorted((data_directory / "staging").iterdir()):
        sample, biomarker_names = read_biomarker_sample(directory)
        model = EventSequenceModel.fit(sample, np.random.default_rng(0))
        true_order = _read_order(directory / "true_order.tsv", biomarker_names)
        true_stages = read_tsv(directory / "participants.tsv")["true_stage"]
        row = {
            "difficulty": directory.name[:4],
            "tau": compute_order_tau(model.order, true_order),
            "kde_ebm tau": compute_order_tau(_read_order(directory / "kde_ebm_order.tsv", biomarker_names), true_order),
            "stage error": np.abs(model.predict_stages(sample) - true_stages)[sample.is_patient].mean(),
        }
        for rule in _BIOMARKER_RULES:
            selected_indices = select_staging_biomarkers(sample, rule).column_indices
            order = EventSequenceModel.fit(sample.select_columns(selected_indices), np.random.default_rng(0)).order
            row[f"{rule} selected"] = len(selected_indices)
            row[f"{rule} tau"] = compute_order_tau(order, np.argsort(np.argsort(true_order)[selected_indices]))
        rows.append(row)
    print(pd.DataFrame(rows).groupby("difficulty").mean().round(3).to_string())


def _fit_one_pass_order(scores: np.ndarray, is_patient: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Fit the classic event-based model: a Gaussian mixture per biomarker, by EM with the controls fixed as normal."""
    is_observed = np.isfinite(scores)
    values = np.nan_to_num(scores)

    def compute_log_density(weights: np.ndarray) -> np.ndarray:
        mean = np.average(values, 0, weights)
        sd = np.sqrt(np.average((values - mean) ** 2, 0, weights))
        return stats.norm.logpdf(values, mean, np.maximum(sd, 0.7))

    responsibilities = is_patient[:, None] * special.expit(2 * (values - 1))
    for _ in range(30):
        normal_log_density = compute_log_density(is_observed * (1 - responsibilities))
        log_ratios = compute_log_density(is_observed * responsibilities + 1e-9) - normal_log_density
        abnormal_fraction = np.clip(responsibilities[is_patient].mean(0), 0.05, 0.95)
        responsibilities = is_patient[:, None] * special.expit(log_ratios + special.logit(abnormal_fraction))
    initial_orders = [rng.permutation(scores.shape[1]) for _ in range(10)]
    return sequence.find_maximum_likelihood_order((is_observed * log_ratios)[is_patient], initial_orders)


def _compare_with_baselines(condition: str, patient_count: int) -> dict[str, object]:
    simulator = replace(_CONDITIONS[condition], patients=patient_count, controls=min(patient_count, 260))
    taus = []
    for seed in range(30 if patient_count < 100 else 10):
        rng = np.random.default_rng([seed, patient_count, 7])
        sample, true_order, _ = simulator.draw(rng)
        scores = BiomarkerScaler.fit(sample).transform(sample)
        orders = (
            EventSequenceModel.fit(sample, rng).order,
            _fit_one_pass_order(scores, sample.is_patient, rng),
            np.argsort(-np.nanmean(scores[sample.is_patient], axis=0)),
        )
        taus.append([compute_order_tau(order, true_order) for order in orders])
    model_tau, one_pass_tau, mean_difference_tau = np.mean(taus, axis=0)
    return {
        "condition": condition,
        "patients": patient_count,
        "parkscan": model_tau,
        "one pass": one_pass_tau,
        "mean difference": mean_difference_tau,
        "margin": model_tau - max(one_pass_tau, mean_difference_tau),
    }


def check_fresh_simulations(_data_directory: Path, _scratch_directory: Path) -> None:
    """Compare the recovered order with two baselines: the classic model, and ranking by mean difference."""
    rows = starmap_parallel(_compare_with_baselines, product(_CONDITIONS, (25, 60, 341)))
    print(pd.DataFrame(rows).round(3).to_string())


def _measure_interval_coverage(simulator: EventProgressionSimulator, seed: int) -> tuple[float, float, float]:
    """Return the coverage and mean width of the position intervals, and the largest positional probability."""
    rng = np.random.default_rng([seed, 11])
    sample, true_order, _ = simulator.draw(rng)
    orders = uncertainty.bootstrap_orders(sample, rng, use_kde=True)
    low, high = uncertainty.compute_position_intervals(orders)
    true_positions = np.argsort(true_order) + 1
    coverage = np.mean((low <= true_positions) & (true_positions <= high))
    return coverage, np.mean(high - low + 1), sequence.compute_positional_variance(orders).max()


def check_calibration(_data_directory: Path, _scratch_directory: Path) -> None:
    """Compare MCMC with enumeration, and report the coverage of intervals and the false selection of biomarkers."""
    rng = np.random.default_rng(0)
    biomarker_count = 7
    sample, _, _ = EventProgressionSimulator(30, 30, biomarker_count, (1, 1.5)).draw(rng)
    model = EventSequenceModel.fit(sample, rng)
    all_orders = np.array(list(permutations(range(biomarker_count))))
    log_ratios = model.compute_log_ratios(sample.select_rows(sample.is_patient))
    posterior = special.softmax([sequence.compute_order_log_likelihood(log_ratios, order) for order in all_orders])
    expected = np.array([posterior @ (all_orders == index) for index in range(biomarker_count)])
    actual = sequence.compute_positional_variance(model.sample_order_posterior(sample, 20_000, rng)[1])
    print(f"MCMC against enumeration: largest difference {np.abs(expected - actual).max():.4f}")

    null_simulator = EventProgressionSimulator(60, 60, shifts=(0, 0))
    for name, simulator in (
        ("341, weak", EventProgressionSimulator(shifts=(0.8, 1.3))),
        ("60, combined", replace(_CONDITIONS["combined"], patients=60, controls=60)),
        ("25", EventProgressionSimulator(25, 25)),
        ("no disease", null_simulator),
    ):
        results = starmap_parallel(_measure_interval_coverage, [(simulator, seed) for seed in range(6)])
        coverage, width, max_probability = np.mean(results, axis=0)
        print(
            f"{name}: 90% intervals cover {coverage:.1%} and span {width:.1f} positions; "
            f"largest positional probability {max_probability:.0%}"
        )
    selected_counts = np.array([len(select_significant_biomarkers(null_simulator.draw(rng)[0])) for _ in range(200)])
    print(f"no disease: {np.mean(selected_counts >= 3):.1%} of 200 cohorts select three or more biomarkers")


def _measure_stage_correlation(patient_count: int, rule: BiomarkerRule, seed: int) -> float:
    """Return the rank correlation of fitted and true stages, or 0 for a skipped cohort or constant stages."""
    rng = np.random.default_rng([_SEED, patient_count, seed])
    candidates, ground_truth = _DISEASE_BY_PATIENT_COUNT[patient_count].draw(rng)
    selection = select_staging_biomarkers(candidates, rule)
    if selection.skip_reason:
        return 0.0
    sample = candidates.select_columns(selection.column_indices)
    stages = EventSequenceModel.fit(sample, rng).predict_stages(sample)[sample.is_patient]
    return float(stats.spearmanr(stages, ground_truth.stages).statistic) if np.ptp(stages) else 0.0


def check_small_studies(_data_directory: Path, _scratch_directory: Path) -> None:
    """Report the recovery of stages by sample size and biomarker rule."""
    for patient_count, rule in product(_DISEASE_BY_PATIENT_COUNT, _BIOMARKER_RULES):
        rhos = starmap_parallel(_measure_stage_correlation, [(patient_count, rule, seed) for seed in range(100)])
        print(f"{patient_count} patients, {rule}: Spearman {np.mean(rhos):.3f} over {len(rhos)} cohorts", flush=True)


def _assess_cohort(disease: Disease, seed: int) -> tuple[str, float]:
    """Return the verdict, and the coverage of the 90% position intervals of the selected biomarkers.

    If `disease` has no single true order, the bootstrap is skipped and its intervals count as narrow. That can only
    increase the number of `sequence` verdicts.
    """
    rng = np.random.default_rng([_SEED + 2, disease.patients, seed])
    candidates, ground_truth = disease.draw(rng)
    selection = select_staging_biomarkers(candidates, "lenient")
    if selection.skip_reason:
        return "skipped", 0.0
    selected_indices = selection.column_indices
    split = evaluate_split(candidates.select_columns(selected_indices), rng)
    if len(ground_truth.orders) != 1 or not any(disease.shifts):
        return evaluate_event_sequence(candidates, selected_indices, 0.0, rng, split).verdict, np.nan
    bootstrap = uncertainty.bootstrap_event_model(candidates, selected_indices, "lenient", rng, use_kde=True)
    low, high = uncertainty.compute_position_intervals(bootstrap.orders)
    true_positions = stats.rankdata(np.argsort(ground_truth.orders[0])[selected_indices])
    verdict = evaluate_event_sequence(candidates, selected_indices, bootstrap.range_width, rng, split).verdict
    return verdict, float(np.mean((low <= true_positions) & (true_positions <= high)))


def _is_cohort_split(disease: Disease, site_count: int, seed: int) -> bool | None:
    """Return whether the test behind the verdict `subtypes` finds a split, or None if the cohort is skipped."""
    rng = np.random.default_rng([_SEED + 5, disease.patients, seed])
    candidates, _ = disease.draw(rng)
    if site_count:
        candidates = add_site_effects(candidates, site_count, rng)
    selection = select_staging_biomarkers(candidates, "lenient")
    if selection.skip_reason:
        return None
    return evaluate_split(candidates.select_columns(selection.column_indices), rng).is_split


def _print_false_split_rates() -> None:
    for name, (disease, site_count, cohort_count) in _UNSPLIT_CONDITIONS.items():
        results = starmap_parallel(_is_cohort_split, [(disease, site_count, seed) for seed in range(cohort_count)])
        split_count = results.count(True)
        staged_count = cohort_count - results.count(None)
        interval = stats.binomtest(split_count, staged_count).proportion_ci(method="wilson")
        print(
            f"{name}: subtypes in {split_count} of {staged_count} staged cohorts "
            f"(95% CI {interval.low:.1%} to {interval.high:.1%})",
            flush=True,
        )


def check_verdicts(_data_directory: Path, _scratch_directory: Path) -> None:
    """Count the verdicts on diseases with and without a single order of events."""
    _print_false_split_rates()
    for name, disease, cohort_count in (
        ("one order, 60 patients", _MODERATE_DISEASE, 30),
        ("two subtypes", replace(_MODERATE_DISEASE, shares=(1.0, 1.0)), 30),
        ("equal deficits", replace(_MODERATE_DISEASE, course="fixed"), 30),
        ("declining together", _UNORDERED_DISEASE, 30),
        ("no disease", replace(_MODERATE_DISEASE, shifts=(0, 0)), 100),
        ("one order, 15 patients", _DISEASE_BY_PATIENT_COUNT[15], 15),
        ("one order, 30 patients", _DISEASE_BY_PATIENT_COUNT[30], 15),
    ):
        rows = starmap_parallel(_assess_cohort, [(disease, seed) for seed in range(cohort_count)])
        results = pd.DataFrame(rows, columns=["verdict", "coverage"])
        coverage = f"; 90% intervals cover {results['coverage'].mean():.1%}" if name.startswith("one order") else ""
        print(f"{name}: {results['verdict'].value_counts().to_dict()} of {cohort_count}{coverage}", flush=True)


def _fit_with_lmertest(x: np.ndarray, y: np.ndarray, participant_ids: np.ndarray) -> list[float]:
    """Fit a random-intercept model in R. Return the slope, its SE, df and p-value, and marginal and conditional R²."""
    table = pd.DataFrame({"x": x, "y": y, "participant": participant_ids}).to_csv(sep="\t", index=False)
    result = subprocess.run(
        ["Rscript", "-e", _LMERTEST_SCRIPT], input=table, text=True, capture_output=True, check=True
    )
    return [float(token) for token in result.stdout.split()]


def check_mixed_model(data_directory: Path, scratch_directory: Path) -> None:
    """Compare the association of stage with PASAT in the MS table with lmerTest's. Requires R."""
    bids_directory = data_directory / "tables/ms"
    options = ["--features-table", bids_directory / "features.tsv", "--clinical-scores", "pasat"]
    run_parkscan(bids_directory, scratch_directory / "ms", "group", *options, "--protocol", "event-staging")
    results_directory = scratch_directory / "ms/group/main/staging/MS"
    visits = read_tsv(results_directory / "stages.tsv").merge(read_session_tables(bids_directory))
    visits = visits.query("group == 'MS'").dropna(subset=["pasat", "stage"])
    print(read_tsv(results_directory / "associations.tsv").query("model == 'mixed'").iloc[0].to_dict())
    print("lmerTest:", _fit_with_lmertest(*(visits[name].to_numpy() for name in ("stage", "pasat", "participant_id"))))


def check_cost(_data_directory: Path, _scratch_directory: Path) -> None:
    """Time MCMC, the bootstrap and cross-validation, for 601 participants and for ten times as many."""
    for scale_factor in (1, 10):
        rng = np.random.default_rng(0)
        sample = EventProgressionSimulator(341 * scale_factor, 260 * scale_factor).draw(rng)[0]
        model = EventSequenceModel.fit(sample, rng)
        start_time = time.process_time()
        selected_indices = select_significant_biomarkers(sample)
        model.sample_order_posterior(sample, 5000, rng)
        uncertainty.bootstrap_orders(sample.select_columns(selected_indices), rng, use_kde=True)
        uncertainty.cross_validate_event_model(sample, selected_indices, True, rng, use_kde=True)
        print(f"{len(sample.is_patient)} participants: {time.process_time() - start_time:.1f} CPU s")


CHECKS = {
    "same_stages": check_same_stages,
    "reference_cohorts": check_reference_cohorts,
    "fresh_simulations": check_fresh_simulations,
    "calibration": check_calibration,
    "small_studies": check_small_studies,
    "verdicts": check_verdicts,
    "mixed_model": check_mixed_model,
    "cost": check_cost,
}

if __name__ == "__main__":
    run_checks(__doc__)
