"""The findings of classification. Each describes one row of one table."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from bids_app.core.formatting import format_p_expression, format_p_value, format_truncated_list
from bids_app.group.analyses.classify.evaluation import TablesByName
from bids_app.group.contract import PAIR_COLUMNS
from bids_app.group.permutations import TOO_FEW_PERMUTATIONS
from bids_app.report import display_names
from bids_app.report.group_page import Finding, GroupPair, PairSummary
from bids_app.stats.metrics import ALPHA

CLASSIFICATION_INTRODUCTION = (
    "A classifier was trained to tell two groups apart, and was scored on people whom it had not seen."
)
# The standardised mean difference before balancing above which adjustment is unreliable.
CONFOUNDING_SMD_THRESHOLD = 0.5


def label_primary_results(nested: pd.DataFrame) -> pd.DataFrame:
    """Return the primary row of each pair in `nested`, with the added columns `verdict` and `tone`."""
    rows = nested[nested["headline"] == 1]
    is_at_floor = rows["p_value_is_bound"].fillna(0).astype(bool)
    conditions = [rows["p_holm"].isna(), rows["p_holm"] < ALPHA, is_at_floor]
    return rows.assign(
        verdict=np.select(conditions, ["Not tested", "Told apart", TOO_FEW_PERMUTATIONS], "Not told apart"),
        tone=np.select(conditions, ["neutral", "good", "warn"], "neutral"),
    )


def summarise_confounding(
    nested: pd.DataFrame, tables: TablesByName, modalities: Mapping[str, tuple[str, ...]]
) -> pd.DataFrame:
    """Return, for each pair and combination of modalities, the row of `nested` with the largest imbalance.

    Each combination has its own confounds; `modalities` gives it by feature set name. Sets with zero weight in the
    primary result are omitted. The added column `gap` is the largest standardised mean difference before balancing,
    `variable` names its confound, and `gaps` lists it with any others above `CONFOUNDING_SMD_THRESHOLD`.
    """
    balance = tables["balance"].dropna(subset="before")
    key_columns = ["features", *PAIR_COLUMNS]
    if "shares" in tables:
        unused_sets = tables["shares"].query("scheme == 'nested' and share == 0")
        unused_keys = unused_sets.set_index(["set", *PAIR_COLUMNS]).index
        balance = balance[~balance.set_index(key_columns).index.isin(unused_keys)]
    rows = []
    for (set_name, *pair), set_balance in balance.groupby(key_columns, sort=False):
        differences = (
            set_balance.set_index("variable")["before"]
            .sort_values(ascending=False, kind="stable")
            .rename(display_names.format_variable_name)
        )
        listed_differences = differences[: max(1, (differences > CONFOUNDING_SMD_THRESHOLD).sum())]
        differences_text = format_truncated_list(
            f"{name} ({difference:.1f} SD)" for name, difference in listed_differences.items()
        )
        rows.append(
            (set_name, *pair, modalities[set_name], differences.index[0], differences.iloc[0], differences_text)
        )
    table = nested.merge(pd.DataFrame(rows, columns=[*key_columns, "modalities", "variable", "gap", "gaps"]))
    table = table.loc[table.groupby([*PAIR_COLUMNS, "modalities"], sort=False)["gap"].idxmax()]
    return nested[PAIR_COLUMNS].drop_duplicates().merge(table)


def _describe_permutation_test(row: pd.Series, pair_count: int) -> str:
    if pd.isna(row["p_value"]):
        return "It was not tested against chance."
    p_text = format_p_expression(row["p_holm"], is_bound=bool(row["p_holm_is_bound"]))
    if pair_count > 1:
        p_text += f" after correction for {pair_count} pairs"
    prefix = ""
    if pd.notna(row["tested_accuracy"]):
        prefix = f"The permutations test a simpler run, whose accuracy is {row['tested_accuracy']:.0%}. "
    if row["verdict"] == TOO_FEW_PERMUTATIONS:
        return (
            f"{prefix}No permutation did as well, but they were too few to rule out chance ({p_text}); "
            "raise --permutations."
        )
    conclusion = "That is above chance" if row["tone"] == "good" else "Chance is not ruled out"
    return f"{prefix}{conclusion} ({p_text})."


def _format_accuracy(row: pd.Series, interval_label: str = "") -> str:
    return f"{row['balanced_accuracy']:.0%} ({interval_label}{row['ci_low']:.0%} to {row['ci_high']:.0%})"


def _build_pair_finding(row: pd.Series, pair_count: int, blocks: display_names.BlockSpecsByName) -> Finding:
    comparison = display_names.format_comparison(*row[PAIR_COLUMNS])
    set_name = display_names.format_feature_set_name(row["features"], blocks)
    summary = (
        f"{comparison}: balanced accuracy {_format_accuracy(row, '95% CI ')} and AUC {row['auc']:.2f} "
        f"({row['auc_ci_low']:.2f} to {row['auc_ci_high']:.2f}), from {set_name}, "
        f"in {row['n_b']} and {row['n_a']} people."
    )
    return Finding(summary, _describe_permutation_test(row, pair_count), row["tone"], "classified")


def _build_confounding_finding(row: pd.Series, blocks: display_names.BlockSpecsByName) -> Finding:
    comparison = display_names.format_comparison(*row[PAIR_COLUMNS])
    set_name = display_names.format_feature_set_name(row["features"], blocks)
    return Finding(
        f"{comparison}, in {set_name}: before balancing, the groups differed in {row['gaps']}, and the confounds "
        f"alone gave an accuracy of {row['confounds_accuracy_plain']:.0%}.",
        "Balancing cannot fully remove a confound that is measured with noise.",
        "warn",
        "confounds",
    )


def build_classification_findings(
    primary_rows: pd.DataFrame, confounding_rows: pd.DataFrame, blocks: display_names.BlockSpecsByName
) -> list[Finding]:
    """Describe the tables from `label_primary_results` and `summarise_confounding`."""
    cautions = [
        _build_confounding_finding(row, blocks)
        for _, row in confounding_rows.iterrows()
        if row["gap"] > CONFOUNDING_SMD_THRESHOLD
    ]
    return [*(_build_pair_finding(row, len(primary_rows), blocks) for _, row in primary_rows.iterrows()), *cautions]


def build_classification_pair_results(
    primary_rows: pd.DataFrame, confounding_rows: pd.DataFrame
) -> dict[GroupPair, PairSummary]:
    """Return each pair's cells of the summary table. A null result gets no caution about confounds."""
    largest_confounds = (
        confounding_rows[confounding_rows["gap"] > CONFOUNDING_SMD_THRESHOLD]
        .sort_values("gap")
        .set_index(PAIR_COLUMNS)["variable"]
        .to_dict()
    )
    results = {}
    for _, row in primary_rows.iterrows():
        pair = row["group_a"], row["group_b"]
        cells = {
            "Balanced accuracy (95% CI)": _format_accuracy(row),
            "AUC": f"{row['auc']:.2f}",
        }
        statistics = ["accuracy", "interval", "auc", "holm"]
        if pd.notna(row["tested_accuracy"]):
            cells["Tested accuracy"] = f"{row['tested_accuracy']:.0%}"
            statistics.append("tested")
        is_tested = pd.notna(row["p_holm"])
        is_bound = is_tested and bool(row["p_holm_is_bound"])
        cells["Corrected p"] = format_p_value(row["p_holm"], is_bound=is_bound) if is_tested else "n/a"
        if is_bound:
            statistics.append("bound")
        needs_caution = pair in largest_confounds and row["verdict"] != "Not told apart"
        caution = f"unequal {largest_confounds[pair]}" if needs_caution else ""
        results[pair] = PairSummary(row["verdict"], row["tone"], cells, statistics, is_tested, caution)
    return results
