"""Annual rates and trial sample sizes: against statsmodels on a real table, and against simulated ground truth."""

import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import stats
from statsmodels.regression.mixed_linear_model import MixedLM, MixedLMParams

from benchmarks.common import measure_cpu_time, read_tsv, run_checks, run_parkscan
from benchmarks.datasets import read_session_tables
from bids_app.dataset.tables.cells import DAYS_PER_YEAR
from bids_app.stats.endpoint_selection import cross_validate_endpoints
from bids_app.stats.mixed_model import fit_random_slope_model
from bids_app.stats.rates import compute_t_test, estimate_group_rates
from bids_app.stats.subject_regressions import SubjectRegressions
from bids_app.stats.trials import (
    bootstrap_rates,
    compute_effect_interval,
    compute_sample_size_per_arm,
    draw_bootstrap_counts,
)
from simulators.follow_up import FollowUpSimulator

_DESIGNS = {
    "up to four visits": FollowUpSimulator(),
    "two visits, 0.3 to 2 years apart": FollowUpSimulator(visit_count=2, interval_range_years=(0.3, 2)),
    "two visits, a year apart": FollowUpSimulator(visit_count=2, interval_range_years=(0.9, 1.1)),
    "low values drop out": FollowUpSimulator(dropout_probability=0.3, dropout_log_odds_per_sd=1.5),
    "nearly equal rates": FollowUpSimulator(rate_sd=0.002),
}
_TRIAL_COUNT = 4000
_TARGET_POWER = 0.8


def _fit_with_statsmodels(visits: pd.DataFrame) -> tuple[float, float, float]:
    """Return statsmodels' slope, its standard error, and the gain in its log-likelihood at parkscan's variances."""
    years = visits["years"].to_numpy()
    values = visits["value"].to_numpy()
    participant_indices = visits["participant_id"].factorize()[0]
    regressions = SubjectRegressions.from_visits(years, values[:, None], participant_indices)
    l11, l21, l22 = fit_random_slope_model(regressions).covariance_factor[:, 0]
    cholesky_factor = np.array([[l11, 0], [l21, l22]])
    covariance = cholesky_factor @ cholesky_factor.T + 1e-9 * np.eye(2)
    parameters = MixedLMParams.from_components(np.zeros(2), cov_re=covariance)
    design = np.column_stack([np.ones(len(years)), years])
    model = MixedLM(values, design, participant_indices, design)
    with warnings.catch_warnings(action="ignore"):
        fit = model.fit(method="lbfgs")
        return fit.fe_params[1], fit.bse_fe[1], model.loglike(parameters) - fit.llf


def check_against_statsmodels(data_directory: Path, scratch_directory: Path) -> None:
    """Compare the command's rates for the MS table with those of statsmodels' mixed model."""
    bids_directory = data_directory / "tables/ms"
    options = ["--features-table", bids_directory / "features.tsv", "--analyses", "change", "--nprocs", "1"]
    seconds, _ = measure_cpu_time(lambda: run_parkscan(bids_directory, scratch_directory / "ms", "group", *options))
    rates = read_tsv(scratch_directory / "ms/group/main/change/rates.tsv").set_index("feature")
    visits = read_session_tables(bids_directory).merge(read_tsv(bids_directory / "features.tsv"))
    visits = visits.merge(read_tsv(bids_directory / "participants.tsv")).query("group == 'MS'")
    times = visits[["participant_id"]].assign(years=visits["days_from_baseline"] / DAYS_PER_YEAR)
    tables = (times.assign(value=np.log(visits[feature])).dropna(subset="value") for feature in rates.index)
    slopes, standard_errors, likelihood_gains = np.array([_fit_with_statsmodels(table) for table in tables]).T
    comparison = pd.DataFrame(
        {
            "rate difference in SEs": np.abs(np.log1p(rates["rate"]) - slopes) / standard_errors,
            "SE / statsmodels' SE": rates["se"] / (1 + rates["rate"]) / standard_errors,
        }
    )
    print(f"log-likelihood minus statsmodels': {likelihood_gains.min():.2g} to {likelihood_gains.max():.2g}")
    for is_suboptimal, rows in comparison.groupby(likelihood_gains > 0.01):
        print(f"{len(rows)} measures where statsmodels {'missed' if is_suboptimal else 'reached'} the maximum:")
        print(rows.quantile([0, 0.05, 0.5, 0.95, 1]).round(4).T)
    print(f"the command took {seconds:.1f} CPU s")


def _fit_simulated_studies(
    design: FollowUpSimulator, study_count: int, rng: np.random.Generator
) -> tuple[SubjectRegressions, pd.DataFrame]:
    """Fit `study_count` studies at once, each as one measure. Return the regressions and rates of those with a rate."""
    studies = [design.draw_dataset(rng).regressions for _ in range(study_count)]
    regressions = SubjectRegressions.concatenate(studies, axis=1)
    rates = estimate_group_rates(regressions).dropna()
    return regressions[:, rates.index], rates


def check_coverage(_data_directory: Path, _scratch_directory: Path) -> None:
    """Report the coverage of the rate's confidence interval, by design and sample size."""
    rng = np.random.default_rng(0)
    for name, design in _DESIGNS.items():
        coverage = {}
        for participant_count in (8, 20, 50, 150):
            _, rates = _fit_simulated_studies(replace(design, participant_count=participant_count), 1000, rng)
            errors = compute_t_test(rates["rate"] - design.rates[0], rates["se"], rates["n"] - 1)
            coverage[participant_count] = f"{((errors['ci_low'] < 0) & (errors['ci_high'] > 0)).mean():.1%}"
        print(f"{name}, by participants enrolled: {coverage}")


def _simulate_trial_power(design: FollowUpSimulator, arm_sizes: np.ndarray, years: float, slowing: float) -> float:
    """Simulate equally many trials for each of `arm_sizes`, and return the fraction that are significant."""
    rng = np.random.default_rng(1)
    treated_design = replace(design, rates=tuple(rate * (1 - slowing) for rate in design.rates))
    repeat_count = _TRIAL_COUNT // len(arm_sizes)
    is_significant = []
    for arm_size in arm_sizes.astype(int):
        times = np.tile([0, years], (repeat_count * arm_size, 1))
        changes = [
            np.diff(arm_design.draw_values(times, rng)[..., 0]).reshape(repeat_count, arm_size)
            for arm_design in (design, treated_design)
        ]
        is_significant.append(stats.ttest_ind(*changes, axis=1).pvalue < 0.05)
    return float(np.mean(is_significant))


def check_power(_data_directory: Path, _scratch_directory: Path) -> None:
    """Report the power of trials whose sample sizes come from 200 simulated studies of 100 participants."""
    rng = np.random.default_rng(0)
    for name, design in _DESIGNS.items():
        regressions, rates = _fit_simulated_studies(replace(design, participant_count=100), 200, rng)
        fitted_rates, variation = bootstrap_rates(regressions, rates, np.ones((1, 100)))
        results = {}
        for years, slowing in ((1, 0.25), (1, 0.5), (0.5, 0.5), (2, 0.25), (2, 0.5)):
            effect_sizes = variation.compute_effect_size(years, -fitted_rates)[0]
            arm_sizes = compute_sample_size_per_arm(effect_sizes, slowing, _TARGET_POWER)
            power = _simulate_trial_power(design, arm_sizes, years, slowing)
            results[f"{years} y, {slowing:.0%}"] = f"{power:.1%} (n {np.median(arm_sizes):.0f})"
        print(f"{name}: {results}")


def _compute_true_effect_size(design: FollowUpSimulator, weights: np.ndarray) -> float:
    """Return the mean over the SD of the one-year change in the weighted sum of the measures."""
    return weights @ design.rates / np.linalg.norm(weights) / np.sqrt(design.rate_sd**2 + 2 * design.noise_sd**2)


def check_size_intervals(_data_directory: Path, _scratch_directory: Path) -> None:
    """Report the coverage of the effect size's confidence interval, which gives that of the sample size."""
    rng = np.random.default_rng(0)
    for participant_count in (10, 30, 100):
        design = FollowUpSimulator(participant_count=participant_count)
        is_covered = []
        for _ in range(200):
            regressions = design.draw_dataset(rng).regressions
            rates = estimate_group_rates(regressions)
            if rates["rate"].isna().any():
                continue
            bootstrap_counts = draw_bootstrap_counts(regressions.time_sum_of_squares.any(1), rng)
            resampled_rates, variation = bootstrap_rates(regressions, rates, bootstrap_counts)
            effect_sizes = variation.compute_effect_size(1, -resampled_rates)
            _, ci_low, ci_high = compute_effect_interval(effect_sizes, regressions.slope_count)
            is_covered.append(ci_low < _compute_true_effect_size(design, -np.ones(1)) < ci_high)
        print(f"{participant_count} participants: {np.mean(is_covered):.1%}")


def _compute_true_power(design: FollowUpSimulator, weights: np.ndarray, estimated_effect_size: float) -> float:
    """Return the exact power for 25% slowing of a trial that is sized from `estimated_effect_size`."""
    slowing = 0.25
    arm_size = min(compute_sample_size_per_arm(np.array(estimated_effect_size), slowing, _TARGET_POWER), 1e6)
    noncentrality = slowing * _compute_true_effect_size(design, weights) * np.sqrt(arm_size / 2)
    degrees_of_freedom = 2 * arm_size - 2
    return stats.nct.sf(stats.t.isf(0.025, degrees_of_freedom), degrees_of_freedom, noncentrality)


def _evaluate_selected_endpoints(design: FollowUpSimulator, rng: np.random.Generator) -> dict[str, float]:
    single, composite = cross_validate_endpoints([design.draw_dataset(rng)], 1, rng)
    row = {
        "best, in-sample": _compute_true_power(design, single.endpoint.weights, single.endpoint.training_effect_size)
    }
    for name, result in (("best", single), ("composite", composite)):
        estimate, ci_low, ci_high = result.effect_size
        row[f"{name}, cross-validated"] = _compute_true_power(design, result.endpoint.weights, estimate)
        row[f"{name}, coverage"] = ci_low < _compute_true_effect_size(design, result.endpoint.weights) < ci_high
    return row


def check_endpoint_selection(_data_directory: Path, _scratch_directory: Path) -> None:
    """Report the power of trials of a selected endpoint, when they are sized with and without cross-validation."""
    rng = np.random.default_rng(0)
    for participant_count in (30, 100):
        design = FollowUpSimulator(participant_count=participant_count, rates=tuple(np.linspace(-0.015, 0, 100)))
        table = pd.DataFrame([_evaluate_selected_endpoints(design, rng) for _ in range(100)]).astype(float)
        print(f"{participant_count} participants:", table.agg(["mean", "median"]).T.round(3), sep="\n")
        null_design = replace(design, rates=(0.0,) * 100)
        null_results = [cross_validate_endpoints([null_design.draw_dataset(rng)], 1, rng) for _ in range(100)]
        is_positive = [[result.effect_size[1] > 0 for result in pair] for pair in null_results]
        single_rate, composite_rate = np.mean(is_positive, axis=0)
        print(f"false positives without change: best measure {single_rate:.0%}, composite {composite_rate:.0%}")


CHECKS = {
    "against_statsmodels": check_against_statsmodels,
    "coverage": check_coverage,
    "power": check_power,
    "size_intervals": check_size_intervals,
    "endpoint_selection": check_endpoint_selection,
}

if __name__ == "__main__":
    run_checks(__doc__)
