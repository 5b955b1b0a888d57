"""Figures of individual trajectories and of trial sample sizes."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

from bids_app.group.analyses.change.fitting import GroupRateFit
from bids_app.group.analyses.change.sources import FRACTION_UNIT
from bids_app.report.canvas import BLUE, GREY, ORANGE, add_top_legend, create_axes_grid, set_row_labels, wrap_label

_MAX_AXIS_RATIO = 1000  # of the upper axis limit to the smallest sample size; longer intervals are clipped


@dataclass(frozen=True, eq=False)
class GroupTrajectories:
    """One group's change in one measure, on the scale of the fit."""

    group: str
    segments: list[np.ndarray]  # (visit, 2): the years and the change, for each scanner segment
    rate: float

    @classmethod
    def from_fit(cls, fit: GroupRateFit, measure_index: int) -> GroupTrajectories:
        """Extract one measure from `fit`. Each segment is shifted to start on its participant's fitted slope."""
        source_offsets = np.cumsum([0, *(len(source_index.measures) for source_index in fit.sources)])
        source_index = np.searchsorted(source_offsets, measure_index, "right") - 1
        data = fit.longitudinal_data[source_index]
        visits = pd.DataFrame(
            {"years": data.years, "value": data.values[:, measure_index - source_offsets[source_index]]}
        )
        segments = []
        for (participant_index, _), segment_visits in visits.groupby([data.participant_indices, data.scanner_segments]):
            points = segment_visits.dropna().to_numpy(copy=True)
            if len(points) > 1:
                points[:, 1] += fit.regressions.slope[participant_index, measure_index] * points[0, 0] - points[0, 1]
                segments.append(points)
        return cls(fit.group, segments, fit.rates["rate"][measure_index])


@dataclass(frozen=True, eq=False)
class TrajectoryPanel:
    """Every group's trajectories in one measure."""

    label: str
    unit: str
    groups: list[GroupTrajectories]

    def to_display_units(self, change: np.ndarray) -> np.ndarray:
        """Convert `change` from log units to percent if `unit` is a fraction."""
        return 100 * np.expm1(change) if self.unit == FRACTION_UNIT else change


def plot_trajectories(measures: list[TrajectoryPanel], colours: Mapping[str, str]) -> Figure:
    """Plot each participant's change since baseline and each group's rate, with one panel per measure."""
    figure, panels = create_axes_grid(
        len(measures), min(len(measures), 3), height=3.2, width=11 if len(measures) > 1 else 7
    )
    handles = {}
    for panel, measure in zip(panels, measures, strict=True):
        panel.axhline(0, color="black", linewidth=0.6)
        for group in measure.groups:
            if not group.segments:
                continue
            colour = colours[group.group]
            lines = [np.column_stack([line[:, 0], measure.to_display_units(line[:, 1])]) for line in group.segments]
            opacity = float(np.clip(3 / np.sqrt(len(lines)), 0.1, 0.6))
            panel.add_collection(LineCollection(lines, colors=colour, linewidths=0.7, alpha=opacity))
            years = np.linspace(0, max(line[-1, 0] for line in lines), 20)
            mean_change = measure.to_display_units(group.rate * years)
            panel.plot(years, mean_change, color="white", linewidth=4.5, zorder=3)
            (handles[group.group],) = panel.plot(years, mean_change, color=colour, linewidth=2.5, zorder=4)
        panel.autoscale_view()
        panel.set(xlabel="years", ylabel="change, %" if measure.unit == FRACTION_UNIT else "change, in its own units")
        panel.set_title(wrap_label(measure.label, 40), fontsize=10)
    add_top_legend(figure, handles)
    return figure


def plot_sample_sizes(ranking: pd.DataFrame, endpoints: pd.DataFrame) -> Figure:
    """Plot the sample sizes of one group and trial design. `endpoints` holds the cross-validated sizes.

    Both tables have the columns `label`, `n_per_arm`, `ci_low` and `ci_high`.
    """
    rows = pd.concat([endpoints.assign(colour=ORANGE), ranking.assign(colour=BLUE)], ignore_index=True)
    figure, (panel,) = create_axes_grid(1, 1, height=1 + 0.24 * len(rows))
    sizes = rows[["n_per_arm", "ci_low", "ci_high"]].to_numpy(float)
    finite_sizes = sizes[np.isfinite(sizes)]
    x_min = finite_sizes.min() / 1.5
    x_max = min(finite_sizes.max() * 1.5, _MAX_AXIS_RATIO * finite_sizes.min())
    y_positions = -np.arange(len(rows))
    (size, low, high) = sizes.clip(max=x_max).T
    panel.hlines(y_positions, low, high, rows["colour"].tolist())
    panel.scatter(size[size < x_max], y_positions[size < x_max], c=rows["colour"][size < x_max].tolist(), zorder=3)
    panel.plot(high[high == x_max], y_positions[high == x_max], ">", color=GREY, markersize=5, clip_on=False)
    set_row_labels(panel, y_positions, rows["label"])
    panel.set(xscale="log", xlim=(x_min, x_max), ylim=(y_positions[-1] - 0.7, 0.7))
    panel.set_xlabel("people per arm, with the 95% CI")
    panel.xaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), minor_formatter=NullFormatter())
    panel.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    panel.grid(axis="x", linewidth=0.3)
    return figure
