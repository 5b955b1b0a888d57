"""Forest plots and strip plots of a pair's most significant differences."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from bids_app.report.canvas import BLUE, GREY, create_axes_grid, set_group_ticks, set_row_labels, wrap_label
from bids_app.stats.metrics import ALPHA


@dataclass(frozen=True, eq=False)
class StripPlotData:
    """The covariate-adjusted values of one measure."""

    label: str
    values_by_group: dict[str, np.ndarray]


def plot_effect_sizes(rows: pd.DataFrame) -> Figure:
    """Draw a forest plot of `rows`, which are one pair's effects with a `label` column."""
    figure, (panel,) = create_axes_grid(1, 1, height=0.9 + 0.25 * len(rows))
    y_positions = -np.arange(len(rows))
    is_significant = (rows["q_value"] < ALPHA).to_numpy()
    colours = np.where(is_significant, BLUE, GREY).tolist()
    panel.axvline(0, color="black", linewidth=0.8)
    panel.hlines(y_positions, rows["ci_low"], rows["ci_high"], colours)
    panel.scatter(
        rows["d"], y_positions, c=np.where(is_significant, BLUE, "white").tolist(), edgecolors=colours, zorder=3
    )
    panel.locator_params("x", nbins=9)
    set_row_labels(panel, y_positions, rows["label"])
    group_a = rows["group_a"].iloc[0]
    group_b = rows["group_b"].iloc[0]
    panel.set_xlabel(wrap_label(f"d (SDs by which {group_b} lies above {group_a}), with its 95% CI", 70))
    panel.set_ylim(y_positions[-1] - 0.7, 0.7)
    return figure


def plot_participant_values(measures: list[StripPlotData], colours: Mapping[str, str]) -> Figure:
    """Draw a jittered strip plot of each of `measures`, with the group means. `colours` are by group."""
    figure, panels = create_axes_grid(len(measures), 3, height=2.6)
    rng = np.random.default_rng(0)
    for panel, measure in zip(panels, measures, strict=True):
        for index, (group, values) in enumerate(measure.values_by_group.items()):
            panel.plot(index + rng.uniform(-0.2, 0.2, len(values)), values, ".", color=colours[group], alpha=0.75)
            panel.hlines(np.nanmean(values), index - 0.3, index + 0.3, "black")
        set_group_ticks(panel, list(measure.values_by_group))
        panel.set_xlim(-0.5, 1.5)
        panel.set_title(wrap_label(measure.label, 40), fontsize=10)
    return figure
