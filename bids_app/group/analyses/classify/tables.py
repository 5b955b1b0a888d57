"""The output tables and weight maps of classification, collected over all jobs."""

from collections import defaultdict

import numpy as np
import pandas as pd

from bids_app.core.imaging.volume import Volume
from bids_app.group.analyses.classify.evaluation import EvaluationResult, TablesByName
from bids_app.group.analyses.classify.headline import PrimaryResult, is_skeleton_evaluation
from bids_app.group.contract import PAIR_COLUMNS
from bids_app.group.features.clusters import CLUSTER_COLUMNS, ClusterFinder
from bids_app.group.features.sets import FeatureSet
from bids_app.group.permutations import describe_bound_column
from bids_app.group.study.measurements import StudyFeatures
from bids_app.learn.svm_learner import SvmLearner
from bids_app.report import display_names
from bids_app.stats.metrics import apply_holm_correction_to_bounds, compute_permutation_p_value, is_at_permutation_floor

type WeightMaps = dict[tuple[str, str, str, str], Volume]  # by feature set name, group_a, group_b and measure
type PairEvaluation = tuple[list[EvaluationResult], PrimaryResult]

MIN_SELECTED_CLUSTER_VOXELS = 20
_DISPLAYED_WEIGHT_COUNT = 5  # per pair
SCHEME_DISPLAY_NAMES = {
    "nested": "nested cross-validation",
    "leave-two-out": "leave-two-out cross-validation",
    "leave-one-site-out": "leave-one-site-out cross-validation",
    "validation": "separate validation set",
}
_INTEGER_TEST_COLUMNS = ("permutations", "p_value_is_bound", "p_holm_is_bound")
_TEST_COLUMNS = (*_INTEGER_TEST_COLUMNS, "tested_accuracy")
SUMMARY_COLUMNS = [
    *("features", "group_a", "group_b", "scheme", "balanced_accuracy", "ci_low", "ci_high", "sensitivity"),
    *("specificity", "auc", "p_value", "p_holm", "confounds_accuracy", "n_a", "n_b", "note", "headline"),
    *("auc_ci_low", "auc_ci_high", "calibration_error", "confounds_accuracy_plain", "effective_n_a", "effective_n_b"),
    *_TEST_COLUMNS,
]
CLASSIFICATION_COLUMN_DESCRIPTIONS = CLUSTER_COLUMNS | {
    "scheme": "How people were held out",
    "headline": "1 for the one row of each pair that is to be reported; it counts the choice among feature sets",
    "balanced_accuracy": "The mean of sensitivity and specificity, under any balancing weights, as a fraction",
    "ci_low": "With ci_high, a 95% Wilson interval",
    "auc_ci_low": "With auc_ci_high, a 95% score interval",
    "sensitivity": "The share of group_b called rightly",
    "specificity": "The share of group_a called rightly",
    "calibration_error": "The mean gap between a held-out probability and how often such calls are right",
    "p_value": "From permutations; not corrected for multiple comparisons",
    "p_holm": "For a headline, p_value corrected over the pairs by Holm's method. For one of several feature sets, "
    "corrected over those by their largest statistic, and over the pairs by Bonferroni's method",
    **describe_bound_column("p_value"),
    **describe_bound_column("p_holm"),
    "tested_accuracy": "With the papers' SVM, the statistic that p_value tests: the balanced accuracy of a simpler "
    "run, and for a headline the largest over the feature sets. It is n/a where p_value tests balanced_accuracy itself",
    "permutations": "How many were run; fewer than were asked for where p was clearly large",
    "confounds_accuracy": "Of the confounds alone, in the balanced groups, where it should be near or below 0.5",
    "confounds_accuracy_plain": "Of the confounds alone, in everyone, with no balancing",
    "effective_n_a": "With effective_n_b, how many equally weighted people the group is worth; this sets the intervals",
    "decision": "Positive for group_b",
    "weight": "In weights.tsv, the classifier's, against the largest, and positive if higher in group_b. "
    "In samples.tsv, the person's balancing weight",
    "selection_frequency": "The share of the nested folds whose ranking picked the feature",
    "before": "With matched and remainder, a standardised difference between the groups; matched is after balancing",
    "width": "The RBF kernel is exp(-width x mean squared difference); 0 is the linear kernel",
    "merit": "The smoothed balanced accuracy in the inner folds, from -1 to 1",
}


def _build_weight_outputs(features: FeatureSet, weights: pd.DataFrame) -> tuple[pd.DataFrame, dict[str, Volume]]:
    """Return a table of the non-voxelwise `weights`, and weight maps by measure.

    The table, and the maps of each block, are scaled to a maximum magnitude of 1.
    """
    block_tables = [weights[:0].rename_axis("feature").reset_index()]
    maps: dict[str, Volume] = {}
    for block, block_slice in features.get_block_slices():
        block_weights = weights[block_slice].set_axis(block.columns)
        if not block.spec.is_voxelwise:
            if block.is_regional:
                rows = block_weights.set_axis(features.get_column_names(block))
            else:
                rows = block_weights[block_weights["rank"] > 0]
            block_tables.append(rows.rename_axis("feature").reset_index())
        block_maps = block.weight_mapper(block_weights["weight"]) if block.weight_mapper else {}
        peak = max((float(np.abs(image.data).max()) for image in block_maps.values()), default=0) or 1
        prefix = "" if len(features.blocks) == 1 else f"{block.name}-"
        maps |= {prefix + measure: image.with_data(image.data / peak) for measure, image in block_maps.items()}
    table = pd.concat(block_tables).drop(columns="rank")
    magnitudes = table["weight"].abs()
    table = table.assign(weight=table["weight"] / (magnitudes.max() or 1), magnitude=magnitudes)
    table = table.sort_values(["magnitude", "selection_frequency"], ascending=False, kind="stable")
    return table.drop(columns="magnitude"), maps


def _build_selected_cluster_table(finder: ClusterFinder, weights: pd.DataFrame) -> pd.DataFrame:
    """Tabulate clusters of selected voxels, as in the skeleton paper's Table 1. A peak is the best-ranked voxel."""
    ranks = weights["rank"].to_numpy()
    table = finder.build_table(np.where(ranks > 0, ranks.max() + 1 - ranks, 0), MIN_SELECTED_CLUSTER_VOXELS)
    return table.assign(selection_frequency=weights["selection_frequency"].to_numpy()[table.index])


def _summarise_accuracy_curves(curves: pd.DataFrame) -> pd.DataFrame:
    """Summarise accuracy over feature counts, as in Tables 2 and 3 of Correia 2020."""
    accuracy = curves.groupby(["features", *PAIR_COLUMNS, "scheme"], sort=False)["balanced_accuracy"]
    return accuracy.agg(
        mean="mean", iqr=lambda values: values.quantile(0.75) - values.quantile(0.25), max="max"
    ).reset_index()


def _build_test_cells(statistics: np.ndarray, is_surrogate: bool) -> dict[str, object]:
    """Return the cells of one uncorrected test. `statistics` holds the observed value, then the permuted ones."""
    p_value = compute_permutation_p_value(statistics)
    permutation_count = len(statistics) - 1
    return {
        "p_value": p_value,
        "p_value_is_bound": int(is_at_permutation_floor(p_value, permutation_count)),
        "permutations": permutation_count,
        "tested_accuracy": statistics[0] if is_surrogate else np.nan,
    }


def _build_p_value_table(pair_evaluations: dict[tuple[str, ...], PairEvaluation]) -> pd.DataFrame:
    """Return the p-values and the `headline` flag of the summary's nested cross-validation rows.

    Primary results are corrected over pairs by Holm's method. Single feature sets are corrected over sets by the
    maximum statistic, and over pairs by Bonferroni's method.
    """
    rows = []
    for pair, (evaluations, primary) in pair_evaluations.items():
        shared_cells: dict[str, object] = dict(zip(PAIR_COLUMNS, pair, strict=True), scheme="nested")
        primary_cells = {"features": primary.name, "headline": 1}
        null_distribution = primary.null_distribution
        if null_distribution is None:
            rows.append(shared_cells | primary_cells)
            continue
        is_surrogate = isinstance(evaluations[0].job.learner, SvmLearner)
        rows.append(shared_cells | primary_cells | _build_test_cells(null_distribution[:, -1], is_surrogate))
        if len(evaluations) == 1:
            continue
        max_statistics = null_distribution[1:, :-1].max(1)
        for evaluation, statistics in zip(evaluations, null_distribution.T, strict=False):
            familywise_p_value = compute_permutation_p_value(np.append(statistics[0], max_statistics))
            set_cells = {
                "features": evaluation.job.cohort.features.name,
                "p_holm": min(len(pair_evaluations) * familywise_p_value, 1),
                "p_holm_is_bound": int(is_at_permutation_floor(familywise_p_value, len(max_statistics))),
            }
            rows.append(shared_cells | set_cells | _build_test_cells(statistics, is_surrogate))
    columns = ["features", *PAIR_COLUMNS, "scheme", "headline", "p_value", "p_holm", *_TEST_COLUMNS]
    table = pd.DataFrame(rows, columns=columns)
    primary_rows = table[(table["headline"] == 1) & table["p_value"].notna()]
    p_holm, is_bound = apply_holm_correction_to_bounds(
        primary_rows["p_value"].to_numpy(float), primary_rows["p_value_is_bound"].to_numpy(bool)
    )
    table.loc[primary_rows.index, ["p_holm", "p_holm_is_bound"]] = np.column_stack([p_holm, is_bound])
    return table


def collect_classification_outputs(
    evaluations: list[EvaluationResult],
    pair_evaluations: dict[tuple[str, ...], PairEvaluation],
    measurements: StudyFeatures,
) -> tuple[TablesByName, WeightMaps]:
    """Concatenate the tables of all evaluations and primary results, keyed by feature set and pair."""
    table_parts: dict[str, list[pd.DataFrame]] = defaultdict(list)
    maps: WeightMaps = {}

    def append_tables(tables: TablesByName, **keys: str) -> None:
        for name, table in tables.items():
            table_parts[name].append(table.assign(**keys)[[*keys, *table.columns]])

    for evaluation in evaluations:
        cohort = evaluation.job.cohort
        tables = dict(evaluation.tables)
        name = cohort.features.name
        (group_a, group_b, *other_groups) = cohort.groups
        if other_groups:
            append_tables(tables, features=name)
            continue
        if "weights" in tables:
            if is_skeleton_evaluation(evaluation):
                tables["selected_clusters"] = _build_selected_cluster_table(
                    measurements.cluster_finder, tables["weights"]
                )
            tables["weights"], set_maps = _build_weight_outputs(
                measurements.get_feature_set(cohort.features), tables["weights"]
            )
            maps |= {(name, group_a, group_b, measure): image for measure, image in set_maps.items()}
        cohort_tables = {"samples": cohort.build_samples_table(), "balance": cohort.build_balance_table()}
        append_tables(tables | cohort_tables, features=name, group_a=group_a, group_b=group_b)
    for (group_a, group_b), (_, primary) in pair_evaluations.items():
        append_tables(primary.tables, features=primary.name, group_a=group_a, group_b=group_b)

    tables = {name: pd.concat(parts, ignore_index=True) for name, parts in table_parts.items()}
    p_values = _build_p_value_table(pair_evaluations)
    summary = tables["summary"].merge(p_values, how="left").reindex(columns=SUMMARY_COLUMNS)
    integer_dtypes = dict.fromkeys(("n_a", "n_b", *_INTEGER_TEST_COLUMNS), "Int64") | {"headline": "int"}
    tables["summary"] = summary.fillna({"headline": 0}).astype(integer_dtypes)
    tables["predictions"] = tables["predictions"].astype({"fold": "Int64"})
    return tables | {"accuracy_over_features": _summarise_accuracy_curves(tables["curves"])}, maps


def apply_display_names(rows: pd.DataFrame, blocks: display_names.BlockSpecsByName) -> pd.DataFrame:
    """Replace the feature sets, schemes, variables and regions in `rows` with their display names."""
    formatters = {
        "features": lambda name: display_names.format_feature_set_name(name, blocks),
        "scheme": SCHEME_DISPLAY_NAMES.get,
        "variable": display_names.format_variable_name,
        "region": display_names.format_region_name,
    }
    return rows.assign(
        **{name: rows[name].map(formatters[name], na_action="ignore") for name in formatters if name in rows}
    )


def select_largest_weights(
    weights: pd.DataFrame, set_name: str, blocks: display_names.BlockSpecsByName
) -> pd.DataFrame:
    """Return each pair's largest nonzero weights in one feature set. `weights` must be sorted by magnitude."""
    rows = weights[(weights["features"] == set_name) & (weights["weight"] != 0)]
    return display_names.add_feature_labels(
        rows.groupby(PAIR_COLUMNS, sort=False).head(_DISPLAYED_WEIGHT_COUNT), blocks
    )
