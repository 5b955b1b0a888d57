"""The group report's centile charts, with every participant's baseline visit."""

from dataclasses import dataclass
from itertools import cycle

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from bids_app.core.measures import BlockSpec
from bids_app.group.norms.centiles import CentileChart
from bids_app.group.norms.fitting import FittedNorms
from bids_app.report import display_names
from bids_app.report.canvas import (
    GREY,
    add_top_legend,
    assign_group_colours,
    create_axes_grid,
    set_group_ticks,
    wrap_label,
)
from bids_app.stats.norms.design import to_participant_variables

_GROUP_MARKERS = "o^sDvPX"
_MAX_LARGE_MARKER_COUNT = 200  # more participants than this get small markers


@dataclass(frozen=True, eq=False)
class CentilePanel:
    """One feature's centile chart, and the points to plot on it."""

    chart: CentileChart
    participant_values: pd.DataFrame  # columns: group, age, value

    @classmethod
    def from_norms(cls, spec: BlockSpec, column: str, fitted_norms: FittedNorms, groups: pd.Series) -> CentilePanel:
        """Chart `column` for an average control at the largest site, with the visits that index `groups`.

        Each value is adjusted to that control's covariates other than age, which preserves its centile.
        """
        norms = fitted_norms.norms.select_feature(fitted_norms.z_scores.columns.get_loc(column))
        ages = fitted_norms.covariates.reindex(index=groups.index, columns=["age"])["age"].to_numpy(float)
        average_control = {"site": norms.largest_site}
        raw_values = fitted_norms.values.loc[groups.index, [column]].to_numpy()
        participants = to_participant_variables(fitted_norms.covariates.loc[groups.index])
        scores = norms.predict_distribution(participants).compute_normal_scores(raw_values)
        average_controls = [average_control | {"age": age} for age in ages.tolist()]
        adjusted_values = norms.predict_distribution(average_controls).invert_normal_scores(scores)
        adjusted_values[norms.support.has_point_mass & (raw_values == 0)] = 0
        points = pd.DataFrame({"group": groups.to_numpy(), "age": ages, "value": adjusted_values[:, 0]})
        label = display_names.format_feature_name(
            column, spec.name, display_names.index_specs_by_name([spec]), include_unit=True
        )
        return cls(CentileChart.from_norms(label, norms, average_control, ages), points)


def plot_centile_charts(panels: list[CentilePanel], groups: list[str]) -> Figure | None:
    """Plot each of `panels` against age, or against `groups` if its chart has no ages. Return None if it is empty."""
    if not panels:
        return None
    figure, axes_grid = create_axes_grid(len(panels), 4, height=2.7)
    rng = np.random.default_rng(0)
    for panel, axes in zip(panels, axes_grid, strict=True):
        chart = panel.chart
        points = panel.participant_values
        if chart.ages is None:
            curve_x = np.array([-0.5, len(groups) - 0.5])
            point_x = pd.Index(groups).get_indexer(points["group"]) + rng.uniform(-0.25, 0.25, len(points))
            set_group_ticks(axes, groups)
        else:
            curve_x = chart.ages
            point_x = points["age"].to_numpy()
            axes.set_xlabel("age (years)", fontsize=9)
        lowest, lower, median, upper, highest = chart.curves
        axes.fill_between(curve_x, lowest, highest, color=GREY, alpha=0.15, linewidth=0)
        axes.fill_between(curve_x, lower, upper, color=GREY, alpha=0.25, linewidth=0)
        axes.plot(curve_x, median, color="black", linewidth=1, zorder=3)
        size = 1.5 if len(points) > _MAX_LARGE_MARKER_COUNT else 3.5
        for (group, colour), marker in zip(assign_group_colours(groups).items(), cycle(_GROUP_MARKERS), strict=False):
            group_mask = (points["group"] == group).to_numpy()
            axes.plot(
                point_x[group_mask], points["value"][group_mask], marker, color=colour, markersize=size, alpha=0.8
            )
        axes.set_title(wrap_label(chart.label, 30), fontsize=10)
        axes.tick_params(labelsize=9)
    if len(groups) > 1:
        add_top_legend(figure, dict(zip(groups, axes_grid[0].lines[1:], strict=True)))  # line 0 is the median
    return figure
