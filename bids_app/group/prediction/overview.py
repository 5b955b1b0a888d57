"""The page predictions.html, which lists the predictions of every participant."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from bids_app.dataset.tables.rows import VISIT_COLUMNS
from bids_app.group.component import ComponentOverview, OverviewColumn
from bids_app.group.prediction.model import SavedModel
from bids_app.group.prediction.outputs import list_z_score_columns
from bids_app.report.display_names import to_upper_first
from bids_app.report.rendering import format_number, render_template
from bids_app.stats.norms.distribution import ABNORMAL_Z_THRESHOLD


@dataclass(frozen=True, eq=False)
class _OverviewTable:
    title: str
    note: str
    columns: list[OverviewColumn]


def _build_abnormal_count_columns(model: SavedModel, predictions: pd.DataFrame) -> list[OverviewColumn]:
    """Build the columns of each visit's fraction of abnormal z-scores and, if known, of the controls' range for it."""
    blocks_by_column = {column: block for column, (block, _) in list_z_score_columns(model).items()}
    z_scores = predictions[list(blocks_by_column)].astype(float)
    value_counts = z_scores.notna().T.groupby(blocks_by_column).sum().T
    max_counts = pd.Series(map(model.compute_max_healthy_count, value_counts.to_dict("records")), z_scores.index, float)
    counts = {"Values beyond 2 SD": (z_scores.abs() > ABNORMAL_Z_THRESHOLD).sum(axis=1)}
    if max_counts.notna().any():
        counts["Normal up to (95th centile)"] = max_counts
    return [
        OverviewColumn(heading, [format_number(fraction, ".1%") for fraction in count / value_counts.sum(axis=1)], "n")
        for heading, count in counts.items()
    ]


def _iter_shared_columns(
    model: SavedModel, predictions: pd.DataFrame, warnings: Sequence[str]
) -> Iterator[OverviewColumn]:
    """Yield the columns of the first table that belong to no component."""
    if model.is_norms_only:
        yield from _build_abnormal_count_columns(model, predictions)
    if predictions["group"].notna().any():
        yield OverviewColumn("Known diagnosis", predictions["group"].fillna("").tolist())
    yield OverviewColumn("Warnings", [text and f"{to_upper_first(text)}." for text in warnings], "warnings")


def _build_tables(overviews: Sequence[ComponentOverview], shared_columns: list[OverviewColumn]) -> list[_OverviewTable]:
    """Arrange the columns of `overviews` in tables, of which the first ends with `shared_columns`."""
    primary = [overview for overview in overviews if overview.is_primary]
    first_table = _OverviewTable(
        title=primary[0].table_title if primary else "The visits that were scored.",
        note=primary[0].table_note if primary else "",
        columns=[column for overview in primary for column in overview.columns] + shared_columns,
    )
    other_tables: dict[str, _OverviewTable] = {}
    for overview in overviews:
        if overview.columns and not overview.is_primary:
            title = overview.table_title
            table = other_tables.setdefault(title, _OverviewTable(title, overview.table_note, []))
            table.columns.extend(overview.columns)
    return [first_table, *other_tables.values()]


def render_predictions_report(
    model: SavedModel,
    predictions: pd.DataFrame,
    overviews: Sequence[ComponentOverview],
    warnings: Sequence[str],
    is_simulated: bool,
) -> str:
    """Render predictions.html.

    Parameters
    ----------
    model : SavedModel
    predictions : pandas.DataFrame
        The content of predictions.tsv.
    overviews : sequence of ComponentOverview
        One for each component of `model`.
    warnings : sequence of str
        The display text of the warnings in each row of `predictions`, which is empty if it has none.
    is_simulated : bool
        Whether the scored dataset is simulated.
    """
    # A model of tables uses no atlas, so its page credits none.
    atlas_credits: dict[str, dict] = {} if model.processing_settings else {"sources": {}}
    return render_template(
        Path(__file__).with_name("overview.html"),
        title="Predictions",
        overviews=overviews,
        caveats=model.list_caveats(),
        visits=predictions[VISIT_COLUMNS].fillna("").to_numpy().tolist(),
        tables=_build_tables(overviews, list(_iter_shared_columns(model, predictions, warnings))),
        simulated=is_simulated,
        **atlas_credits,
    )
