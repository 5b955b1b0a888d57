"""Validity of the regional comparison and the norms, on simulated and real tables. `norms` needs neuroCombat."""

import contextlib
import io
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import statsmodels.api as sm
from scipy import special, stats
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.ensemble import ExtraTreesClassifier
from sklearn.model_selection import StratifiedKFold, cross_val_score
from sklearn.preprocessing import scale

from benchmarks.common import read_tsv, run_checks, run_parkscan
from benchmarks.datasets import load_fcon1000
from bids_app.stats.effects import compute_q_values, estimate_group_effects
from bids_app.stats.least_squares import compute_covariate_basis
from bids_app.stats.metrics import ALPHA
from bids_app.stats.norms.counts import compute_max_healthy_count
from bids_app.stats.norms.design import to_participant_variables
from bids_app.stats.norms.distribution import ABNORMAL_Z_THRESHOLD, EXPECTED_ABNORMAL_FRACTION
from bids_app.stats.norms.fitting import fit_control_norms
from bids_app.stats.norms.local import SiteCalibration, compute_control_residuals
from bids_app.stats.norms.model import ControlNorms
from bids_app.stats.variables import add_age_squared, encode_variables
from simulators.confounded_cohort import (
    NOISE_KINDS,
    POSITIVE_KINDS,
    has_finding,
    simulate_confounded_cohort,
    simulate_positive_cohort,
)
from simulators.measure_kinds import MEASURE_KINDS, simulate_measures

_GROUP_SIZES = ((60, 15), (40, 25), (30, 30), (15, 60))  # controls, patients
_REPEAT_COUNT = 50  # real null cohorts for each pair of sizes
_NULL_SIZES = ((60, 15), (30, 30))
_NULL_COHORT_COUNT = 200
_MIN_STRATUM_SIZE = 15
_MIN_NEW_SITE_SIZE = 35


def _read_controls(data_directory: Path) -> tuple[np.ndarray, pd.DataFrame]:
    """Return the measures and the covariates of `fcon1000`."""
    participants, features = load_fcon1000(data_directory)
    return features.to_numpy(), participants[["age", "sex", "site", "tiv"]]


def check_als(data_directory: Path, scratch_directory: Path) -> None:
    """Compare the command's effects table with statsmodels' OLS with HC3 standard errors."""
    bids_directory = data_directory / "tables/als"
    table_path = bids_directory / "tract_means.tsv"
    output_directory = scratch_directory / "als"
    run_parkscan(bids_directory, output_directory, "group", "--features-table", table_path, "--analyses", "compare")
    effects = read_tsv(output_directory / "group/main/comparison/effects.tsv").set_index("feature")
    table = read_tsv(table_path).merge(read_tsv(bids_directory / "participants.tsv"))
    terms = np.column_stack([table["group"] == "ALS", table["age"], table["age"] ** 2, table["sex"] == "M"])
    ratios = []
    for feature, row in effects.iterrows():
        fit = sm.OLS(table[feature].to_numpy(), sm.add_constant(terms)).fit(cov_type="HC3", use_t=True)
        ci_width = row["difference_ci_high"] - row["difference_ci_low"]
        welch_p_value = 2 * stats.t.sf(abs(fit.tvalues[1]), row["df"])
        actual = np.array([row["difference"], row["se"], ci_width, row["p_value"], row["p_value"]])
        expected = [fit.params[1], fit.bse[1], np.ptp(fit.conf_int()[1]), fit.pvalues[1], welch_p_value]
        ratios.append(actual / expected)
    errors = pd.DataFrame(ratios, columns=["difference", "se", "CI width", "p", "p at Welch's df"]) - 1
    print("largest relative difference from statsmodels:", errors.abs().max(), sep="\n")
    print(effects.head(3)[["percent", "d", "q_value"]])


def check_nulls(data_directory: Path, _scratch_directory: Path) -> None:
    """Report how often confounded cohorts without a group effect have a finding, on simulated and real values."""
    rng = np.random.default_rng(0)
    simulators = {f"{kind} noise": partial(simulate_confounded_cohort, noise_kind=kind) for kind in NOISE_KINDS}
    for kind in POSITIVE_KINDS:
        simulators[f"{kind} measures"] = partial(simulate_positive_cohort, kind=kind)
        simulators[f"{kind} measures, equal spread"] = partial(simulate_positive_cohort, kind=kind, patient_spread=1)
    for name, simulate in simulators.items():
        rates = [
            np.mean([has_finding(*simulate(rng, sizes)) for _ in range(_NULL_COHORT_COUNT)]) for sizes in _NULL_SIZES
        ]
        print(f"{name}:", ", ".join(f"{rate:.1%} of {sizes}" for rate, sizes in zip(rates, _NULL_SIZES, strict=True)))

    values, covariates = _read_controls(data_directory)
    sites = pd.Index(["ICBM", "Milwaukee_b", "Cleveland", "NewYork_a"])
    site_mask = covariates["site"].isin(sites)
    values = values[site_mask]
    covariates = covariates[site_mask]
    site_indices = sites.get_indexer(covariates["site"])
    terms = encode_variables(add_age_squared(covariates)).to_numpy()
    basis = compute_covariate_basis(terms)
    residuals = values - basis @ (basis.T @ values)
    findings = []
    for control_count, patient_count in _GROUP_SIZES * _REPEAT_COUNT:
        rows = rng.choice(len(values), control_count + patient_count, replace=False)
        propensity = 0.5 * scale(covariates["age"]) + rng.normal(0, 0.5, len(sites))[site_indices]
        is_patient = stats.rankdata(-propensity[rows] - rng.standard_normal(len(rows))) <= patient_count
        findings.append(has_finding(values[rows] + residuals[rows] * is_patient[:, None], is_patient, terms[rows]))
    print(f"real values, patients' residuals doubled: {np.mean(findings):.1%} of {len(findings)} have a finding")


def check_power(_data_directory: Path, _scratch_directory: Path) -> None:
    """Report the fraction of six true differences that is detected, beside that of the plain HC3 test."""
    rng = np.random.default_rng(1)
    for sizes in _NULL_SIZES:
        for kind, effect in (("normal", -2.5), ("log-normal", 0.4), ("zero-inflated", 5), ("count", 2.2)):
            detection_rates = []
            for _ in range(100):
                if kind == "normal":
                    values, is_patient, covariates = simulate_confounded_cohort(rng, sizes)
                    values[is_patient, :6] += effect
                else:
                    values, is_patient, covariates = simulate_positive_cohort(rng, sizes, kind, patient_spread=1)
                    values[is_patient, :6] *= effect
                effects, _ = estimate_group_effects(values, is_patient, covariates)
                plain_p_values = 2 * special.stdtr(effects["df"], -np.abs(effects["difference"] / effects["se"]))
                q_values = [compute_q_values(p.to_numpy()) for p in (effects["p_value"], plain_p_values)]
                detection_rates.append(np.mean(np.array(q_values)[:, :6] < ALPHA, axis=1))
            print(sizes, kind, "{:.1%}, against {:.1%}".format(*np.mean(detection_rates, axis=0)))


def check_coverage(_data_directory: Path, _scratch_directory: Path) -> None:
    """Report the coverage of each confidence interval, for a true difference of two control SDs."""
    rng = np.random.default_rng(0)
    rows = []
    for sizes in _GROUP_SIZES * 10:
        values, is_patient, covariates = simulate_confounded_cohort(rng, sizes)
        effects = estimate_group_effects(values - 2 * is_patient[:, None], is_patient, covariates)[0]
        true_values = {
            "difference_ci": -2,
            "ci": -2 / np.sqrt(1 + 3 * is_patient.mean()),
            "auc_ci": special.ndtr(-2 / 5**0.5),
        }
        coverage = {
            name: ((effects[f"{name}_low"] < true_value) & (true_value < effects[f"{name}_high"])).mean()
            for name, true_value in true_values.items()
        }
        rows.append(coverage)
    print(pd.DataFrame(rows).mean().round(3))


def _harmonise_with_combat(values: np.ndarray, covariates: pd.DataFrame, train: np.ndarray) -> np.ndarray:
    """Harmonise all rows with estimates from the rows `train`. neuroCombat's own function ignores new covariates."""
    from neuroCombat import neuroCombat

    with contextlib.redirect_stdout(io.StringIO()):
        train_covariates = covariates.iloc[train].astype(object)
        estimates = neuroCombat(values[train].T, train_covariates, "site", ["sex"], ["age", "tiv"])["estimates"]
    terms = sm.add_constant(scale(encode_variables(covariates.drop(columns="site"))))
    means = terms @ np.linalg.lstsq(terms[train], (estimates["stand.mean"] + estimates["mod.mean"]).T)[0]
    site_indices = pd.Index(estimates["batches"]).get_indexer(covariates["site"])
    site_offsets = estimates["gamma.star"][site_indices] * np.sqrt(estimates["var.pooled"]).T
    return means + (values - means - site_offsets) / np.sqrt(estimates["delta.star"][site_indices])


def _measure_site_accuracies(values: np.ndarray, sites: pd.Series) -> list[float]:
    """Return the balanced accuracies of a linear and a tree-based classifier that predict `sites` from `values`."""
    classifiers = (LinearDiscriminantAnalysis("lsqr", 0.3), ExtraTreesClassifier(100, random_state=0))
    folds = StratifiedKFold(4, shuffle=True, random_state=0)
    return [
        cross_val_score(classifier, scale(values), sites.to_numpy(str), cv=folds, scoring="balanced_accuracy").mean()
        for classifier in classifiers
    ]


def _compute_z_scores(norms: ControlNorms, values: np.ndarray, covariates: pd.DataFrame) -> np.ndarray:
    return norms.predict_distribution(to_participant_variables(covariates)).compute_z_scores(values)


def check_norms(data_directory: Path, _scratch_directory: Path) -> None:
    """Report the calibration of held-out z-scores by site and decade, and how much site information they retain."""
    values, covariates = _read_controls(data_directory)
    sites = covariates["site"]
    is_large_site = (covariates.groupby("site")["age"].transform("size") >= _MIN_STRATUM_SIZE).to_numpy()
    accuracies = []
    for fold_count in (10, 2):
        z_scores = np.empty(values.shape)
        for train, test in StratifiedKFold(fold_count, shuffle=True, random_state=0).split(values, sites):
            norms, _ = fit_control_norms(values[train], covariates.iloc[train])
            z_scores[test] = _compute_z_scores(norms, values[test], covariates.iloc[test])
            if fold_count == 2:
                tables = (values, _harmonise_with_combat(values, covariates, train), z_scores)
                rows = test[is_large_site[test]]
                accuracies.append([_measure_site_accuracies(table[rows], sites.iloc[rows]) for table in tables])
        outlier_fractions = pd.Series((np.abs(z_scores) > 2).mean(1), covariates.index)
        print(f"{fold_count} folds: {outlier_fractions.mean():.1%} beyond 2 SD")
        max_count = compute_max_healthy_count(values.shape[1], EXPECTED_ABNORMAL_FRACTION, norms.square_correlation)
        print(
            f"  {np.mean(outlier_fractions * values.shape[1] > max_count + 0.5):.1%} have over {max_count} such values"
        )
        for name, strata in (("sites", sites), ("decades", covariates["age"] // 10)):
            summary = outlier_fractions.groupby(strata).agg(["mean", "size"])
            means = summary.loc[summary["size"] >= _MIN_STRATUM_SIZE, "mean"]
            print(f"  {len(means)} {name}: {means.min():.1%} to {means.max():.1%}")
    print("balanced accuracy of predicting the site in the held-out half:")
    print(pd.DataFrame(np.mean(accuracies, 0), ["raw", "neuroCombat", "z-scores"], ["linear", "trees"]).round(3))


def check_local_controls(data_directory: Path, _scratch_directory: Path) -> None:
    """Report the fraction of healthy values beyond 2 SD at each large site, with norms from all the other sites."""
    rng = np.random.default_rng(0)
    values, covariates = _read_controls(data_directory)
    site_sizes = covariates["site"].value_counts()
    fractions = {}
    for site in site_sizes.index[site_sizes >= _MIN_NEW_SITE_SIZE]:
        is_new = (covariates["site"] == site).to_numpy()
        norms, _ = fit_control_norms(values[~is_new], covariates[~is_new])
        new_values = values[is_new]
        fractions[site, 0] = np.mean(
            np.abs(_compute_z_scores(norms, new_values, covariates[is_new])) > ABNORMAL_Z_THRESHOLD
        )
        new_covariates = covariates[is_new].assign(site=norms.largest_site)
        residuals = compute_control_residuals(norms, new_values, to_participant_variables(new_covariates))
        for control_count in (5, 10, 25):
            z_scores = []
            for _ in range(20):
                controls, others = np.split(rng.permutation(len(new_values)), [control_count])
                calibration = SiteCalibration.fit(norms, residuals[controls])
                corrected = calibration.subtract_offsets(new_values[others])
                z_scores.append(_compute_z_scores(calibration.norms, corrected, new_covariates.iloc[others]))
            fractions[site, control_count] = np.mean(np.abs(z_scores) > ABNORMAL_Z_THRESHOLD)
    print(
        "percentage beyond 2 SD, by the number of local controls:",
        (100 * pd.Series(fractions).unstack()).round(1),
        sep="\n",
    )


def check_measure_kinds(_data_directory: Path, _scratch_directory: Path) -> None:
    """Report the fraction of new controls' values beyond 2 SD, for each kind of measure in each third of the ages."""
    rng = np.random.default_rng(0)
    kinds = [*MEASURE_KINDS, *MEASURE_KINDS]
    for control_count in (60, 200, 1000):
        tables = []
        for _ in range(50):
            norms, _ = fit_control_norms(*simulate_measures(rng, control_count, kinds))
            values, covariates = simulate_measures(rng, 600, kinds)
            is_abnormal = np.abs(_compute_z_scores(norms, values, covariates)) > ABNORMAL_Z_THRESHOLD
            tables.append(
                pd.DataFrame(is_abnormal, columns=kinds).groupby(pd.qcut(covariates["age"], 3, False)).mean().T
            )
        print(f"{control_count} controls:", (100 * pd.concat(tables).groupby(level=0).mean()).round(1), sep="\n")


def check_corrupted_controls(data_directory: Path, _scratch_directory: Path) -> None:
    """Report how much of the patients' z-scores remains when 4% of 50 real controls have their volumes scaled."""
    rng = np.random.default_rng(0)
    participants, features = load_fcon1000(data_directory)
    covariates = participants.loc[participants["site"] == "Cambridge_Buckner", ["age", "sex", "tiv"]]
    values = features.loc[covariates.index].filter(regex="Thalamus|Putamen|Caudate|Hippocampus|Brain-Stem").to_numpy()
    for factor in (0, 0.3, 0.5, 0.7, 1.5, 3):
        ratios = []
        for _ in range(30):
            controls, patients = np.split(rng.permutation(len(values))[:80], [50])
            corrupted = values[controls] * np.where(np.arange(50) < 2, factor, 1)[:, None]
            clean_mean, corrupted_mean = (
                _compute_z_scores(
                    fit_control_norms(table, covariates.iloc[controls])[0],
                    0.8 * values[patients],
                    covariates.iloc[patients],
                ).mean()
                for table in (values[controls], corrupted)
            )
            ratios.append(corrupted_mean / clean_mean)
        print(f"scaled by {factor}: mean {np.mean(ratios):.0%}, least {min(ratios):.0%}")


CHECKS = {
    "als": check_als,
    "nulls": check_nulls,
    "power": check_power,
    "coverage": check_coverage,
    "norms": check_norms,
    "local_controls": check_local_controls,
    "measure_kinds": check_measure_kinds,
    "corrupted_controls": check_corrupted_controls,
}

if __name__ == "__main__":
    run_checks(__doc__)
