"""Figures of the staging analysis."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator, PercentFormatter

from bids_app.dataset.tables.rows import VISIT_COLUMNS
from bids_app.group.analyses.stage.results import GroupStagingResult
from bids_app.group.progression.reporting import compute_stage_bin_edges
from bids_app.report.canvas import GREY, add_top_legend, create_axes_grid, set_row_labels, wrap_label
from bids_app.staging.longitudinal import select_baseline_visits

MAX_MIXTURE_PANELS = 30
_MAX_STAGE_BINS = 25  # per group
_MIXTURE_BIN_COUNT = 24
_STAGE_JITTER = 0.15  # half-width, in stages


def plot_positional_variance(staging: GroupStagingResult) -> Figure:
    """Plot the positional variance diagram of each resampling method."""
    event_labels = staging.events["event"]
    rows_by_method = staging.tables["positional_variance"].groupby("method", sort=False)
    figure, panels = create_axes_grid(
        len(rows_by_method), len(rows_by_method), height=1.4 + 0.2 * max(len(event_labels), 5)
    )
    for panel, (method, rows) in zip(panels, rows_by_method, strict=True):
        extent = (0.5, len(event_labels) + 0.5, len(event_labels) - 0.5, -0.5)
        frequencies = rows["share"].to_numpy().reshape(len(event_labels), -1)
        # A square root keeps a biomarker visible when it is spread over many positions.
        image = panel.imshow(
            frequencies, "Blues", PowerNorm(0.5, 0, 1), extent=extent, aspect="auto", interpolation="none"
        )
        panel.set(xlabel="position", yticks=[])
        panel.set_title(method, fontsize=10)
        panel.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    set_row_labels(panels[0], range(len(event_labels)), event_labels)
    figure.colorbar(
        image, ax=panels, label="share", aspect=max(15, len(event_labels)), ticks=[0, 0.05, 0.2, 0.5, 1], pad=0.02
    )
    return figure


def _add_group_legend(figure: Figure, staging: GroupStagingResult, colours: Mapping[str, str]) -> None:
    add_top_legend(figure, {group: Patch(color=colours[group]) for group in (staging.control, staging.group)})


def plot_biomarker_mixtures(staging: GroupStagingResult, colours: Mapping[str, str]) -> Figure:
    """Plot each biomarker's histogram in both groups, with its fitted normal and abnormal densities."""
    model = staging.model
    # Unlike `staging.visits`, this table includes the visits with too few biomarkers for a stage.
    groups = staging.tables["stages"].set_index(VISIT_COLUMNS)["group"][staging.adjusted_biomarkers.index]
    figure, panels = create_axes_grid(min(len(model.order), MAX_MIXTURE_PANELS), 5, height=1.9)
    for panel, index, label in zip(panels, model.order, staging.events["label"], strict=False):
        values = staging.adjusted_biomarkers.iloc[:, index]
        x = model.mixtures.grid[index] * (np.sign(model.scaler.scale[index]) or 1)
        for group, density in (
            (staging.control, model.mixtures.normal_density),
            (staging.group, model.mixtures.abnormal_density),
        ):
            colour = colours[group]
            counts, edges = np.histogram(values[groups == group].dropna(), _MIXTURE_BIN_COUNT, (x.min(), x.max()))
            panel.stairs(
                counts / np.maximum(counts.sum(), 1) / np.diff(edges), edges, fill=True, alpha=0.25, color=colour
            )
            panel.plot(x, density[index], color=colour)
        panel.set_yticks([])
        panel.set_title(wrap_label(label, 26), fontsize=9)
    _add_group_legend(figure, staging, colours)
    return figure


def _draw_stage_histogram(panel: Axes, staging: GroupStagingResult, colours: Mapping[str, str]) -> None:
    baseline = select_baseline_visits(staging.visits)
    groups = [staging.control, staging.group]
    stages_by_group = [baseline.loc[baseline["group"] == group, "stage"].to_numpy(int) for group in groups]
    weights = [np.ones(len(stages)) / len(stages) for stages in stages_by_group]
    edges = compute_stage_bin_edges(len(staging.model.order), _MAX_STAGE_BINS).tolist()
    panel.hist(stages_by_group, edges, weights=weights, color=[colours[group] for group in groups])
    panel.set(xlabel="baseline stage", ylabel="share of the group")
    panel.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))


def _draw_follow_up_stages(panel: Axes, staging: GroupStagingResult, colour: str, rng: np.random.Generator) -> None:
    follow_up = staging.tables["follow_up"]
    last_stage = len(staging.model.order)
    jitter = rng.uniform(-_STAGE_JITTER, _STAGE_JITTER, (2, len(follow_up)))
    x, y = follow_up[["baseline_stage", "stage"]].to_numpy(float).T + jitter
    panel.plot([0, last_stage], [0, last_stage], color=GREY, linewidth=0.8)
    for has_scanner_change, marker, edge_colour in ((False, "o", colour), (True, "^", "black")):
        mask = (follow_up["scanner_switched"] == has_scanner_change).to_numpy()
        panel.plot(x[mask], y[mask], marker, color=colour, markeredgecolor=edge_colour, markersize=4, alpha=0.7)
    panel.yaxis.set_major_locator(MaxNLocator(integer=True))
    panel.set(xlabel="baseline stage", ylabel="stage at follow-up")


def _draw_score_by_stage(panel: Axes, visits: pd.DataFrame, colour: str, rng: np.random.Generator) -> None:
    """Draw `score` against `stage` for all `visits`, with a regression line fitted to the baseline visits."""
    jitter = rng.uniform(-_STAGE_JITTER, _STAGE_JITTER, len(visits))
    panel.scatter(visits["stage"] + jitter, visits["score"], 14, colour, alpha=0.6)
    baseline = select_baseline_visits(visits)[["stage", "score"]].dropna().astype(float)
    if baseline["stage"].nunique() > 1:
        stage_range = [baseline["stage"].min(), baseline["stage"].max()]
        coefficients = np.polyfit(baseline["stage"], baseline["score"], 1)
        panel.plot(stage_range, np.polyval(coefficients, stage_range), color="black", linewidth=1)


def plot_stage_distribution(staging: GroupStagingResult, colours: Mapping[str, str]) -> Figure:
    """Plot the histogram of baseline stages, the stages at follow-up, and each clinical score against the stage."""
    has_follow_up = not staging.tables["follow_up"].empty
    panel_count = 1 + has_follow_up + len(staging.score_columns)
    figure, panels = create_axes_grid(panel_count, min(panel_count, 3), height=3.2, width=11 if panel_count > 1 else 7)
    colour = colours[staging.group]
    rng = np.random.default_rng(0)
    _draw_stage_histogram(panels[0], staging, colours)
    _add_group_legend(figure, staging, colours)
    if has_follow_up:
        _draw_follow_up_stages(panels[1], staging, colour, rng)
    for name, panel in zip(staging.score_columns, panels[1 + has_follow_up :], strict=True):
        _draw_score_by_stage(panel, staging.patient_visits.assign(score=staging.clinical_scores[name]), colour, rng)
        panel.set(xlabel="stage", ylabel=wrap_label(name, 30))
    for panel in panels:
        panel.xaxis.set_major_locator(MaxNLocator(integer=True))
    return figure
