"""The report tables, findings and methods paragraph of TBSS and VBM."""

from collections.abc import Iterable, Iterator

import numpy as np
import pandas as pd

from bids_app.core.formatting import format_p_expression, join_with_and
from bids_app.group.analyses.voxelwise.inference import TFCE_HEIGHT_EXPONENT
from bids_app.group.analyses.voxelwise.tables import VoxelwiseMethod
from bids_app.group.confounds import VariablesByModality, format_adjustment_sentence
from bids_app.group.contract import PAIR_COLUMNS
from bids_app.group.permutations import TOO_FEW_PERMUTATIONS
from bids_app.report import display_names
from bids_app.report.group_page import Finding, GroupPair, PairSummary, build_difference_summary
from bids_app.stats.metrics import ALPHA

VOXELWISE_REFERENCES = {
    "Smith 2009": "Smith and Nichols 2009, NeuroImage 44:83",
}


def format_cluster_table(method: VoxelwiseMethod, clusters: pd.DataFrame) -> pd.DataFrame:
    """Add the display names of each cluster's metric and main region, and its volume in millilitres."""
    return clusters.assign(
        metric_name=clusters["metric"].map(method.metric_display_names),
        region_name=clusters["region"].map(display_names.format_region_name, na_action="ignore"),
        volume_ml=clusters["volume"] / 1000,
    )


def format_voxelwise_summary(method: VoxelwiseMethod, summary: pd.DataFrame) -> pd.DataFrame:
    """Add each test's verdict and the display name of its metric."""
    conditions = [summary["p_holm"] < ALPHA, summary["p_fwe"] < ALPHA, summary["p_fwe_is_bound"] == 1]
    return summary.assign(
        metric_name=summary["metric"].map(method.metric_display_names),
        verdict=np.select(conditions, ["Differs", "May differ", TOO_FEW_PERMUTATIONS], "Not shown"),
        tone=np.select(conditions, ["good", "warn", "warn"], "neutral"),
    )


def _format_test_p_value(test: pd.Series, column: str) -> str:
    return format_p_expression(test[column], is_bound=bool(test[f"{column}_is_bound"]))


def _build_null_finding(best_test: pd.Series, table_anchor: str) -> Finding:
    """Report a pair with no significant voxel. `best_test` is its test with the least p-value."""
    comparison = display_names.format_comparison(*best_test[PAIR_COLUMNS])
    p_text = f"family-wise {_format_test_p_value(best_test, 'p_fwe')}"
    if best_test["verdict"] == TOO_FEW_PERMUTATIONS:
        summary = f"{comparison}: the permutations were too few to rule out chance ({p_text}); raise --permutations."
        return Finding(summary, style="warn", table_anchor=table_anchor)
    return Finding(f"{comparison}: no voxel differs after correction ({p_text} at best).", table_anchor=table_anchor)


def _build_test_finding(test: pd.Series, clusters: pd.DataFrame, table_anchor: str, is_featured: bool) -> Finding:
    """Report one significant `test`. Both of its p-values are those of its peak voxel."""
    clauses = []
    keys = [*PAIR_COLUMNS, "metric"]
    for direction, rows in clusters[(clusters[keys] == test[keys]).all(axis=1)].groupby("direction", sort=False):
        voxel_count = test[f"voxels_{direction}"]
        main_region = rows["region"].iloc[0]
        location = (
            f", with the largest cluster mostly in {display_names.format_region_phrase(main_region)}"
            if pd.notna(main_region)
            else ""
        )
        clauses.append(f"{direction} in {voxel_count:,} voxel{'s' * int(voxel_count != 1)}{location}")
    verb = "is" if test["tone"] == "good" else "may be"
    comparison = display_names.format_comparison(*test[PAIR_COLUMNS])
    summary = f"{comparison}: {test['metric_name']} {verb} {'; and '.join(clauses)}."
    detail = (
        f"At best, family-wise {_format_test_p_value(test, 'p_fwe')}, and {_format_test_p_value(test, 'p_holm')} "
        "after correction for all the measures and pairs."
    )
    return Finding(summary, detail, test["tone"], table_anchor, is_featured)


def build_voxelwise_findings(method: VoxelwiseMethod, tests: pd.DataFrame, clusters: pd.DataFrame) -> Iterator[Finding]:
    """Yield the findings of `tests`, from `format_voxelwise_summary`.

    Among the tests with the strongest verdict, that with the most significant voxels is featured.
    """
    table_anchor = f"{method.name.lower()}-tests"
    ranked = tests.assign(is_confirmed=tests["tone"] == "good", voxels=tests["voxels_lower"] + tests["voxels_higher"])
    featured_index = ranked.sort_values(["is_confirmed", "voxels"]).index[-1]
    for _, rows in tests.groupby(PAIR_COLUMNS, sort=False):
        if (significant_tests := rows[rows["p_fwe"] < ALPHA]).empty:
            yield _build_null_finding(rows.loc[rows["p_fwe"].idxmin()], table_anchor)
        yield from (
            _build_test_finding(test, clusters, table_anchor, index == featured_index)
            for index, test in significant_tests.iterrows()
        )


def build_voxelwise_pair_results(method: VoxelwiseMethod, tests: pd.DataFrame) -> dict[GroupPair, PairSummary]:
    """Count each pair's tests that are significant after Holm's correction."""
    results = {}
    for pair, rows in tests.groupby(PAIR_COLUMNS, sort=False):
        significant_count = int((rows["tone"] == "good").sum())
        cells = {f"{method.name} maps that differ": f"{significant_count} of {len(rows)}"}
        if not significant_count and rows["p_fwe_is_bound"].any():
            results[pair] = PairSummary(TOO_FEW_PERMUTATIONS, "warn", cells, ["maps"])
        else:
            results[pair] = build_difference_summary(significant_count > 0, cells, ["maps"])
    return results


def describe_voxelwise_methods(
    method: VoxelwiseMethod,
    tested_metrics: Iterable[str],
    permutation_count: int,
    covariates: VariablesByModality,
    within_sites: bool,
) -> list[str]:
    """Return the methods sentences. `tested_metrics` omits any metric for which the scans share no voxel."""
    metrics = join_with_and(method.metric_display_names[name] for name in tested_metrics)
    test_sentence = (
        f"Groups were compared in {metrics} {method.domain_description}, by t statistics with a variance for each "
        "group, whose ratio was smoothed over neighbouring voxels, and threshold-free cluster enhancement (Smith 2009; "
        f"H = {TFCE_HEIGHT_EXPONENT}, E = {method.extent_exponent})."
    )
    bootstrap_sentence = (
        f"P-values come from {permutation_count:,} bootstrap resamples{' within sites' * within_sites} of the null "
        "model's residuals, rescaled to each group's variance, and were corrected family-wise over voxels and both "
        "directions."
    )
    holm_sentence = "Each test's least p-value was then corrected over the measures and pairs by Holm's method."
    return [
        test_sentence,
        bootstrap_sentence,
        holm_sentence,
        format_adjustment_sentence("The model included", covariates, include_age_squared=True),
    ]
