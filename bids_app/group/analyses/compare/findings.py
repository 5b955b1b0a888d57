"""The findings, notes, column descriptions and methods paragraph of the compare analysis."""

from collections.abc import Collection, Iterable, Iterator

import pandas as pd

from bids_app.core.formatting import format_p_expression
from bids_app.core.messages import Message
from bids_app.group.confounds import VariablesByModality, format_adjustment_sentence
from bids_app.report import display_names
from bids_app.report.group_page import Finding, GroupPair, PairSummary, build_count_finding, build_difference_summary
from bids_app.stats.metrics import ALPHA

_DISPLAYED_ROW_COUNT = 20  # measures per pair
COMPARISON_COLUMN_DESCRIPTIONS = {
    "difference": "group_b less group_a, adjusted for the covariates, in the measure's own unit",
    "percent": "The difference, per hundred of group_a's mean at group_b's covariates; n/a if values can be negative",
    "d": "The difference over the pooled SD that the covariates leave",
    "r": "The partial correlation with the score, within the group",
    "ci_low": "With ci_high, the 95% interval of the column before it, d or r",
    "auc": "The chance that a person of group_b has a higher adjusted value than one of group_a",
    "p_value": "Two-sided, and not corrected",
    "q_value": "The false discovery rate over all measures of this pair, or of this group and score",
    "difference_ci_low": "With difference_ci_high, its 95% interval; so too for percent and auc",
    "se": "The HC3 standard error of the difference; the intervals and p_value also allow for skew",
    "df": "Its degrees of freedom, by Welch's rule",
    "transform": "log: d, auc and p_value are of the measure's logarithm; rank: r is of its ranks' normal scores",
}
COMPARISON_REFERENCES = {
    "Benjamini 1995": "Benjamini and Hochberg 1995, Journal of the Royal Statistical Society B 57:289",
    "MacKinnon 1985": "MacKinnon and White 1985, Journal of Econometrics 29:305",
}


def select_top_rows(
    rows: pd.DataFrame, blocks: display_names.BlockSpecsByName, count: int = _DISPLAYED_ROW_COUNT
) -> pd.DataFrame:
    """Return the first `count` tested rows, with display labels. `rows` must be sorted by p-value."""
    return display_names.add_feature_labels(rows.dropna(subset="p_value").head(count), blocks)


def describe_untested_measures(effects: pd.DataFrame, blocks: display_names.BlockSpecsByName) -> list[Message]:
    """Return a note on the measures without a p-value in one pair's `effects`, if there are any."""
    untested = effects[effects["p_value"].isna()]
    if untested.empty:
        return []
    group_a = untested["group_a"].iloc[0]
    group_b = untested["group_b"].iloc[0]
    measure_names = display_names.add_feature_labels(untested, blocks)["phrase"].tolist()
    return [
        Message(
            "measures_not_compared",
            t"{group_a} and {group_b} were not compared where too few have a value, or the covariates leave nothing "
            t"to compare: {measure_names:list}.",
        )
    ]


def summarise_test_families(families: Iterable[pd.DataFrame], blocks: display_names.BlockSpecsByName) -> pd.DataFrame:
    """Return the most significant row of each family, with its counts of significant and of tested measures."""
    rows = [
        select_top_rows(family, blocks, 1).assign(
            found=(family["q_value"] < ALPHA).sum(), tested=family["q_value"].count()
        )
        for family in families
    ]
    return pd.concat(rows, ignore_index=True) if rows else pd.DataFrame()


def _build_family_finding(
    subject: str, row: pd.Series, verb: str, effect_size: str, table_anchor: str, is_featured: bool
) -> Finding:
    statistic = "d" if "d" in row else "r"
    interval = f"95% CI {row['ci_low']:z.2f} to {row['ci_high']:z.2f}"
    detail = f"{statistic} = {row[statistic]:z.2f} ({interval}; {format_p_expression(row['q_value'], 'q')})"
    return build_count_finding(subject, row, verb, effect_size, detail, table_anchor, is_featured)


def build_comparison_findings(effects: pd.DataFrame, associations: pd.DataFrame) -> list[Finding]:
    """Describe two tables from `summarise_test_families`. The row with the smallest q-value in each is featured."""
    findings = []
    for index, row in effects.iterrows():
        percent_text = f"{abs(row['percent']):.1f}% " if row["percent"] * row["d"] > 0 else ""
        effect_size = f"which is {percent_text}{'lower' if row['d'] < 0 else 'higher'} in {row['group_b']}"
        subject = display_names.format_comparison(row["group_a"], row["group_b"])
        findings.append(
            _build_family_finding(
                subject, row, "differ", effect_size, "differences", index == effects["q_value"].idxmin()
            )
        )
    for index, row in associations.iterrows():
        subject = f"The score {row['score']} in {row['group']}"
        is_featured = index == associations["q_value"].idxmin()
        effect_size = f"which {'falls' if row['r'] < 0 else 'rises'} as the score rises"
        findings.append(_build_family_finding(subject, row, "correlate", effect_size, "correlations", is_featured))
    return findings


def build_comparison_pair_results(effects: pd.DataFrame) -> dict[GroupPair, PairSummary]:
    """Return each pair's cells of the summary table. `effects` is from `summarise_test_families`."""
    return {
        (row["group_a"], row["group_b"]): build_difference_summary(
            row["found"] > 0, {"Measures that differ": f"{row['found']:,} of {row['tested']:,}"}, ["fdr"]
        )
        for _, row in effects.iterrows()
    }


def describe_comparison_methods(table_names: Collection[str], covariates: VariablesByModality) -> Iterator[str]:
    """Yield the sentences of the methods paragraph. `table_names` are those of the tables that were written."""
    if "effects" in table_names:
        yield (
            "Groups were compared two at a time in each measure by linear regression, with HC3 standard errors "
            "(MacKinnon 1985) and Welch's degrees of freedom, which allow unequal variances. Clearly skewed measures "
            "were tested as logarithms, and the standard errors were increased for any skew that remained."
        )
    if "associations" in table_names:
        yield (
            "Within each group, the measures were related to each clinical score by Pearson's partial correlation, "
            "with rank-based normal scores for skewed measures."
        )
    yield format_adjustment_sentence("The covariates were", covariates, include_age_squared=True)
    yield "The false discovery rate was controlled over all measures of each comparison (Benjamini 1995)."
