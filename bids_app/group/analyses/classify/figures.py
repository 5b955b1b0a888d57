"""Figures of the classification analysis."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from bids_app.core.imaging.volume import Volume
from bids_app.group.analyses.classify.tables import WeightMaps, apply_display_names
from bids_app.group.contract import PAIR_COLUMNS
from bids_app.learn.predictions import HeldOutPredictions
from bids_app.report import display_names
from bids_app.report.brains import DIVERGING_COLOURMAP, plot_brain_maps
from bids_app.report.canvas import (
    BLUE,
    GREEN,
    GREY,
    ORANGE,
    PALETTE,
    add_top_legend,
    create_axes_grid,
    set_group_ticks,
    wrap_label,
)
from bids_app.report.group_page import FigureFactory
from bids_app.report.rendering import format_number

_MIN_DISPLAYED_WEIGHT = 0.1  # relative to the largest; smaller weights would cover the whole brain
_MAX_PAIR_COLUMNS = 3
_SINGLE_COLUMN_WIDTH_INCHES = 8
_MULTI_COLUMN_WIDTH_INCHES = 11
_QUARTILE_LEVELS = (0, 0.25, 0.5, 0.75, 1)
_CURVE_STYLES = {  # the colour and line width of each metric
    "sensitivity": (ORANGE, 0.8),
    "specificity": (GREEN, 0.8),
    "balanced_accuracy": (BLUE, 2),
}
_ACCURACY_TICKS = (0, 0.25, 0.5, 0.75, 1)


def _create_pair_panels(pairs: Sequence[tuple[str, ...]], height: float) -> tuple[Figure, list[Axes]]:
    """Create a titled panel for each pair. The y scale is common, so only the first column has tick labels."""
    column_count = min(len(pairs), _MAX_PAIR_COLUMNS)
    titles = [wrap_label(display_names.format_comparison(*pair), 84 // column_count) for pair in pairs]
    line_break_count = max(title.count("\n") for title in titles)
    width = _MULTI_COLUMN_WIDTH_INCHES if column_count > 1 else _SINGLE_COLUMN_WIDTH_INCHES
    figure, panels = create_axes_grid(len(pairs), column_count, height + 0.17 * line_break_count, width)
    for index, (panel, title) in enumerate(zip(panels, titles, strict=True)):
        panel.set_title(title, fontsize=10)
        panel.tick_params(labelleft=index % column_count == 0, labelsize=9)
    return figure, panels


def _create_accuracy_panels(rows: pd.DataFrame, row_height_inches: float) -> tuple[Figure, list[Axes], list[str]]:
    """Create a panel for each pair with a row for each feature set. Also return the names of the sets."""
    set_names = list(rows["features"].unique())
    pairs = list(rows[PAIR_COLUMNS].drop_duplicates().itertuples(index=False))
    figure, panels = _create_pair_panels(pairs, 1.3 + row_height_inches * len(set_names))
    for panel in panels:
        panel.axvline(0.5, color=GREY, linewidth=0.8)
        panel.set_yticks(range(len(set_names)), [wrap_label(name, 36) for name in set_names])
        panel.set_xticks(_ACCURACY_TICKS, [f"{fraction:.0%}" for fraction in _ACCURACY_TICKS])
        panel.set(xlim=(0, 1.03), ylim=(len(set_names) - 0.5, -0.5), xlabel="balanced accuracy")
    return figure, panels, set_names


def plot_accuracies(nested: pd.DataFrame) -> Figure:
    """Plot the accuracy and interval of each row of `nested`, with the confounds-only baselines."""
    figure, panels, set_names = _create_accuracy_panels(nested, 0.3)
    baselines = {
        "confounds alone, after balancing": ("confounds_accuracy", "x", ORANGE),
        "confounds alone, before it": ("confounds_accuracy_plain", "+", GREY),
    }
    for panel, (_, rows) in zip(panels, nested.groupby(PAIR_COLUMNS, sort=False), strict=True):
        y_positions = rows["features"].map(set_names.index)
        for is_headline, label, colour in ((1, "the pair's result", "black"), (0, "one feature set alone", BLUE)):
            if len(selected_rows := rows[rows["headline"] == is_headline]):
                y = y_positions[selected_rows.index]
                panel.hlines(y, selected_rows["ci_low"], selected_rows["ci_high"], color=colour)
                panel.plot(selected_rows["balanced_accuracy"], y, "o", color=colour, label=label)
        for label, (column, marker, colour) in baselines.items():
            if rows[column].notna().any():
                panel.plot(rows[column], y_positions, marker, color=colour, label=label)
    add_top_legend(figure)
    return figure


def plot_feature_count_curves(curves: pd.DataFrame) -> Figure:
    """Plot accuracy against feature count for one feature set. The validation set has dashed lines."""
    curves_by_pair = dict(list(curves.groupby(PAIR_COLUMNS, sort=False)))
    figure, panels = _create_pair_panels(list(curves_by_pair), 2.4)
    for panel, rows in zip(panels, curves_by_pair.values(), strict=True):
        for scheme, curve in rows.groupby("scheme", sort=False):
            style, suffix = ("--", " in validation") if scheme == "validation" else ("-", "")
            for metric, (colour, width) in _CURVE_STYLES.items():
                line_options: dict = {"color": colour, "linewidth": width, "marker": "." if len(curve) < 9 else ""}
                label = metric.replace("_", " ") + suffix
                panel.plot(curve["n_features"], curve[metric], style, label=label, **line_options)
        panel.set(ylim=(0, 1.03), yticks=(0, 0.5, 1), xlabel="number of features")
        panel.xaxis.set_major_locator(MaxNLocator(4, integer=True, min_n_ticks=1))
        panel.yaxis.set_major_formatter(PercentFormatter(1))
    add_top_legend(figure)
    return figure


def plot_accuracy_ranges(curves: pd.DataFrame) -> Figure:
    """Plot the quartiles and range of accuracy over feature counts, as in Figures 2 to 4 of Correia 2020."""
    figure, panels, set_names = _create_accuracy_panels(curves, 0.36)
    scheme_offset = 0.18 * (curves["scheme"] == "validation").any()
    for panel, (_, rows) in zip(panels, curves.groupby(PAIR_COLUMNS, sort=False), strict=True):
        for (name, scheme), curve in rows.groupby(["features", "scheme"], sort=False):
            is_validation = scheme == "validation"
            colour = ORANGE if is_validation else BLUE
            label = "validation" if is_validation else "cross-validation"
            y = [set_names.index(name) + (scheme_offset if is_validation else -scheme_offset)] * 2
            minimum, q1, median, q3, maximum = curve["balanced_accuracy"].quantile(_QUARTILE_LEVELS)
            panel.plot([minimum, maximum], y, color=colour, linewidth=0.8)
            panel.plot([q1, q3], y, color=colour, linewidth=6, solid_capstyle="butt", label=label)
            panel.plot(median, y[0], "|", color="black", markersize=10)
    add_top_legend(figure)
    return figure


def plot_roc_curves(curves: dict[tuple[str, ...], dict[str, HeldOutPredictions]]) -> Figure:
    """Plot `curves`, which are by pair and feature set. Each pair's last set is its primary result."""
    from sklearn.metrics import roc_curve  # deferred, because it is slow to import

    set_names = list(dict.fromkeys(name for predictions_by_set in curves.values() for name in predictions_by_set))
    figure, panels = _create_pair_panels(list(curves), 3.5 if len(curves) > 2 else 4.6)
    for panel, predictions_by_set in zip(panels, curves.values(), strict=True):
        panel.plot([0, 1], [0, 1], color=GREY, linewidth=0.5)
        for name, held_out in predictions_by_set.items():
            index = set_names.index(name)
            style: dict = {"color": PALETTE[index % len(PALETTE)], "linestyle": "-" if index < len(PALETTE) else "--"}
            if len(predictions_by_set) > 1:
                is_primary = name == list(predictions_by_set)[-1]
                style |= {"color": "black", "linewidth": 2} if is_primary else {"linewidth": 0.9}
            rates = roc_curve(held_out.is_positive, held_out.decisions, sample_weight=held_out.weights)[:2]
            panel.plot(*rates, label=f" {name}", **style)  # a legend would skip a name that starts with _
        panel.set(xlabel="1 - specificity", xticks=(0, 0.5, 1), yticks=(0, 0.5, 1), box_aspect=1)
    for panel in panels[::_MAX_PAIR_COLUMNS]:
        panel.set_ylabel("sensitivity")
    add_top_legend(figure)
    return figure


def plot_confusion_matrices(confusion: pd.DataFrame) -> Figure:
    """Plot a row-normalised confusion matrix for each feature set in `confusion`."""
    rows_by_set = confusion.groupby("features", sort=False)
    groups = list(confusion["group"].unique())
    is_compact = len(groups) < 5 and max(map(len, groups)) < 9
    column_count = min(len(rows_by_set), 3 if is_compact else 2)
    width = _MULTI_COLUMN_WIDTH_INCHES if column_count > 1 else _SINGLE_COLUMN_WIDTH_INCHES
    figure, panels = create_axes_grid(len(rows_by_set), column_count, 1.5 + 0.42 * len(groups), width)
    for index, (panel, (name, rows)) in enumerate(zip(panels, rows_by_set, strict=True)):
        matrix = rows.pivot(index="group", columns="predicted_group", values="share")
        matrix = matrix.reindex(index=groups, columns=groups)
        panel.imshow(matrix, "Blues", vmin=0, vmax=1, interpolation="none", aspect="auto")
        for (i, j), fraction in np.ndenumerate(matrix.to_numpy()):
            text = format_number(fraction, ".0%")
            colour = "white" if fraction > 0.55 else "black"
            panel.text(j, i, text, ha="center", va="center", color=colour, fontsize=9, in_layout=False)
        is_first_column = index % column_count == 0
        set_group_ticks(panel, groups)
        panel.set_yticks(range(len(groups)), [wrap_label(group, 24) if is_first_column else "" for group in groups])
        panel.set(xlabel="called", ylabel="true group" if is_first_column else "")
        panel.set_title(wrap_label(name, 100 // column_count), fontsize=10)
    return figure


def plot_weight_maps(maps: dict[tuple[str, str], Volume]) -> Figure | None:
    """Plot one measure's weight map for each pair. Return None if no weight reaches the display threshold."""
    maps_by_title = {}
    for pair, image in maps.items():
        thresholded = image.data * (np.abs(image.data) >= _MIN_DISPLAYED_WEIGHT)
        if thresholded.any():
            maps_by_title[display_names.format_comparison(*pair)] = image.with_data(thresholded)
    if not maps_by_title:
        return None
    return plot_brain_maps(maps_by_title, DIVERGING_COLOURMAP, (-1, 1), "weight", slice_at_peaks=True)


def _build_pair_confusion_table(nested: pd.DataFrame) -> pd.DataFrame:
    """Derive confusion matrices, in long format, from the sensitivity and specificity in `nested`."""
    rows = []
    for row in nested.itertuples():
        group_a = row.group_a
        group_b = row.group_b
        fractions = {
            (group_a, group_a): row.specificity,
            (group_a, group_b): 1 - row.specificity,
            (group_b, group_b): row.sensitivity,
            (group_b, group_a): 1 - row.sensitivity,
        }
        rows += [
            (row.features, true_group, predicted_group, fraction)
            for (true_group, predicted_group), fraction in fractions.items()
        ]
    return pd.DataFrame(rows, columns=["features", "group", "predicted_group", "share"])


def iter_classification_figures(
    tables: dict[str, pd.DataFrame],
    nested: pd.DataFrame,
    held_out: dict[tuple[str, ...], dict[str, HeldOutPredictions]],
    maps: WeightMaps,
    blocks: display_names.BlockSpecsByName,
) -> Iterator[tuple[str, FigureFactory]]:
    """Yield the name and factory of each figure. `nested` holds the nested cross-validation rows of the summary."""
    format_set_name = partial(display_names.format_feature_set_name, blocks=blocks)
    yield "accuracy", partial(plot_accuracies, apply_display_names(nested, blocks))
    if held_out:
        curves = {
            pair: {format_set_name(name): predictions for name, predictions in by_set.items()}
            for pair, by_set in held_out.items()
        }
        yield "roc", partial(plot_roc_curves, curves)
    labelled_curves = tables["curves"].assign(features=tables["curves"]["features"].map(format_set_name))
    yield "accuracy_over_features", partial(plot_accuracy_ranges, labelled_curves)
    if "multiclass_confusion" in tables:
        yield "confusion", partial(plot_confusion_matrices, apply_display_names(tables["multiclass_confusion"], blocks))
    elif nested.groupby(PAIR_COLUMNS).ngroups == 1:
        confusion = _build_pair_confusion_table(nested)
        yield "confusion", partial(plot_confusion_matrices, apply_display_names(confusion, blocks))
    for name, rows in tables["curves"].groupby("features", sort=False):
        if rows["n_features"].nunique() > 1:
            yield f"curves_{name}", partial(plot_feature_count_curves, rows)
    maps_by_measure: dict[tuple[str, str], dict[tuple[str, str], Volume]] = defaultdict(dict)
    for (set_name, group_a, group_b, measure), image in maps.items():
        maps_by_measure[set_name, measure][group_a, group_b] = image
    for (set_name, measure), maps_by_pair in maps_by_measure.items():
        yield f"weights_{set_name}_{measure}", partial(plot_weight_maps, maps_by_pair)
