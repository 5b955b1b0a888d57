"""The tables of the report's change section.

Input tables must have the display columns of `display_names.add_feature_labels`.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from bids_app.group.analyses.change import findings
from bids_app.group.analyses.change.figures import GroupTrajectories, TrajectoryPanel
from bids_app.group.analyses.change.fitting import GroupRateFit
from bids_app.group.analyses.change.sample_size import BEST_MEASURE_ENDPOINT
from bids_app.group.analyses.change.sources import FRACTION_UNIT
from bids_app.report import display_names
from bids_app.stats.metrics import ALPHA

_MAX_PLOTTED_MEASURES = 6
_MAX_LISTED_MEASURES = 12
_MAX_LISTED_RANK = 15
_STANDARD_ENDPOINTS = ("midbrain", "pons", "whole_brain")  # of trials in PSP and MSA


@dataclass(frozen=True, eq=False)
class TrialReportView:
    """The sample sizes of one patient group, as section.html displays them."""

    group: str
    anchor: str  # the HTML id of the table of `endpoints`
    ranking: pd.DataFrame  # from `format_sample_size_ranking`, for a single trial design
    endpoints: pd.DataFrame  # from `format_endpoint_table`, for all trial designs

    @property
    def design(self) -> str:
        """The trial design of `ranking`, as a phrase."""
        return findings.format_trial_design(self.ranking.iloc[0])

    @property
    def design_endpoints(self) -> pd.DataFrame:
        """The rows of `endpoints` that have the trial design of `ranking`."""
        return self.endpoints.merge(self.ranking[["years", "slowing"]].head(1))


def select_report_measures(rates: Sequence[pd.DataFrame]) -> pd.Index:
    """Return the indices of the measures to display: the standard endpoints, then the others by p-value."""
    rows = pd.concat(rates).sort_values("p_value", kind="stable")
    standard_indices = rows.index[rows["feature"].isin(_STANDARD_ENDPOINTS)].sort_values()
    return standard_indices.append(rows.index).unique()[:_MAX_LISTED_MEASURES]


def build_trajectory_panels(
    fits: Sequence[GroupRateFit], measure_indices: pd.Index, blocks: display_names.BlockSpecsByName
) -> list[TrajectoryPanel]:
    descriptions = display_names.add_feature_labels(fits[0].rates.loc[measure_indices[:_MAX_PLOTTED_MEASURES]], blocks)
    return [
        TrajectoryPanel(row["label"], row["unit"], [GroupTrajectories.from_fit(fit, measure_index) for fit in fits])
        for measure_index, row in descriptions.iterrows()
    ]


def _format_measure_label(row: pd.Series) -> str:
    return row["label"] + ("" if row["unit"] == FRACTION_UNIT else ", in its own units")


def summarise_rate_tests(families: Sequence[pd.DataFrame], column: str) -> pd.DataFrame:
    """Return each family's most significant row, with the estimate in `column` formatted as `size` and `size_phrase`.

    The columns `tested` and `found` count the family's tests and its significant tests.
    """
    rows = []
    for family in families:
        row = family.loc[family["p_value"].idxmin()]
        counts = {"found": (family["q_value"] < ALPHA).sum(), "tested": len(family)}
        counts |= {"participant_count": family["n"].max()} if "n" in family else {}
        texts = {
            "label": _format_measure_label(row),
            "size": findings.format_rate_with_interval(row, column),
            "size_phrase": findings.format_rate_with_interval(row, column, in_sentence=True),
        }
        rows.append(dict(row) | counts | texts)
    return pd.DataFrame(rows)


def build_rates_by_group_table(rates: Sequence[pd.DataFrame], measure_indices: pd.Index) -> tuple[pd.DataFrame, dict]:
    """Return the rows and the column definitions, for `render_table`, of a table with one column per group."""
    descriptions = pd.concat(rates).groupby(level=0).first().loc[measure_indices]
    columns = {"measure": descriptions.apply(_format_measure_label, axis=1)}
    headings = {"measure": ("Measure", "")}
    for index, table in enumerate(rates):
        cells = {
            measure_index: findings.format_rate_with_interval(table.loc[measure_index], "rate")
            for measure_index in measure_indices
            if measure_index in table.index
        }
        columns[str(index)] = pd.Series(cells, measure_indices, "str").fillna("n/a")
        headings[str(index)] = (f"{table['group'].iloc[0]} (up to {table['n'].max():,} people)", "")
    return pd.DataFrame(columns), headings


def format_rate_differences_table(rows: pd.DataFrame) -> pd.DataFrame:
    rows = rows.head(_MAX_LISTED_MEASURES)
    return rows.assign(
        label=rows.apply(_format_measure_label, axis=1),
        size=rows.apply(findings.format_rate_with_interval, axis=1, column="difference"),
    )


def _format_sample_sizes(rows: pd.DataFrame, *columns: str) -> list[str]:
    return [findings.format_sample_size(*cells) for cells in rows[list(columns)].to_numpy(float)]


def format_sample_size_ranking(sizes: pd.DataFrame) -> pd.DataFrame:
    """Format the top-ranked measures of the first trial design, and the standard endpoints at any rank."""
    rows = sizes[(sizes[["years", "slowing"]] == sizes[["years", "slowing"]].iloc[0]).all(axis=1)]
    rows = rows[(rows["rank"] <= _MAX_LISTED_RANK) | rows["feature"].isin(_STANDARD_ENDPOINTS)]
    return rows.assign(
        size=_format_sample_sizes(rows, "n_per_arm", "ci_low", "ci_high"),
        size_beyond_controls=_format_sample_sizes(rows, "n_beyond_controls", "beyond_ci_low", "beyond_ci_high"),
    )


def format_endpoint_table(outcomes: pd.DataFrame) -> pd.DataFrame:
    return outcomes.assign(
        label=outcomes["outcome"] + ", cross-validated",
        measure=outcomes["label"].where(outcomes["outcome"] == BEST_MEASURE_ENDPOINT),
        size=_format_sample_sizes(outcomes, "n_per_arm", "ci_low", "ci_high"),
    )
