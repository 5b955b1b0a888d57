"""Figures of the subtype analysis."""

import numpy as np
import pandas as pd
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from bids_app.core.atlases import pack
from bids_app.core.atlases.regions import make_template_region_mask
from bids_app.core.imaging.volume import Volume
from bids_app.group.analyses.subtype.fitting import GroupSubtypeResult
from bids_app.group.progression.reporting import compute_stage_bin_edges
from bids_app.report.brains import DIVERGING_COLOURMAP, plot_brain_maps
from bids_app.report.canvas import (
    BLUE,
    GREEN,
    GREY,
    ORANGE,
    PURPLE,
    SKY,
    VERMILION,
    YELLOW,
    add_top_legend,
    create_axes_grid,
    set_row_labels,
)

_EVENT_COLOURS = {1: ORANGE, 2: PURPLE, 3: BLUE}  # by z-score threshold
_SUBTYPE_COLOURS = (BLUE, VERMILION, GREEN, PURPLE, ORANGE, SKY, YELLOW, "black", "saddlebrown", "navy")
_MAX_STAGE_BINS = 60


def _format_subtype_label(result: GroupSubtypeResult, subtype_number: int) -> str:
    if result.subtype_count == 1:
        return "all patients"
    return f"subtype {subtype_number} ({result.inference.model.mixture.mixture_weights[subtype_number - 1]:.0%})"


def plot_subtype_selection(result: GroupSubtypeResult) -> Figure | None:
    """Plot the held-out and the required gain of each subtype after the second. Return None if none was tried."""
    rows = result.tables["selection"].dropna(subset="gain")
    if rows.empty:
        return None
    figure, (panel,) = create_axes_grid(1, 1, height=2.8)
    subtype_counts = rows["subtypes"].to_numpy()
    panel.axhline(0, color=GREY, linewidth=0.8)
    panel.errorbar(subtype_counts, rows["gain"], rows["gain_error"], fmt="o", color=BLUE, label="gain ± standard error")
    panel.hlines(rows["gain_needed"], subtype_counts - 0.15, subtype_counts + 0.15, VERMILION, label="gain needed")
    panel.set_xticks(subtype_counts, [f"{count} against {count - 1}" for count in subtype_counts])
    panel.set(
        xlabel="number of subtypes", ylabel="held-out log likelihood\nper patient", xlim=(2.5, subtype_counts[-1] + 0.5)
    )
    figure.legend(frameon=False, loc="outside right upper")
    return figure


def plot_subtype_orders(result: GroupSubtypeResult) -> Figure:
    """Plot each subtype's positional variance diagram, with a marker at each event's fitted position."""
    sequences = result.tables["sequences"]
    positional_variance = result.tables["positional_variance"]
    biomarker_count = sequences["biomarker"].nunique()
    position_count = sequences["position"].max()
    figure, panels = create_axes_grid(result.subtype_count, 1, height=1.2 + 0.2 * biomarker_count)
    for subtype_number, panel in enumerate(panels, 1):
        events = sequences[sequences["subtype"] == subtype_number]
        row_indices = {name: row for row, name in enumerate(events["biomarker"].unique())}
        image = np.ones((biomarker_count, position_count, 3))
        for z, frequencies in positional_variance[positional_variance["subtype"] == subtype_number].groupby("z"):
            # A square root keeps an event visible when it is spread over many positions.
            absorption = np.outer(np.sqrt(frequencies["bootstrap_share"]), 1 - np.array(to_rgb(_EVENT_COLOURS[z])))
            image[frequencies["biomarker"].map(row_indices), frequencies["position"] - 1] *= 1 - absorption
        panel.imshow(
            image, extent=(0.5, position_count + 0.5, biomarker_count - 0.5, -0.5), aspect="auto", interpolation="none"
        )
        colours = events["z"].map(_EVENT_COLOURS)
        panel.scatter(events["position"], events["biomarker"].map(row_indices), 16, colours, edgecolors="black", lw=0.7)
        set_row_labels(panel, range(biomarker_count), result.event_labels[list(row_indices)])
        panel.set(title=_format_subtype_label(result, subtype_number), xlabel="position")
        panel.xaxis.set_major_locator(MaxNLocator(integer=True))
    legend_handles = [Patch(color=_EVENT_COLOURS[z], label=f"z = {z}") for z in sorted(sequences["z"].unique())]
    figure.legend(handles=legend_handles, frameon=False, loc="outside right upper")
    return figure


def plot_subtype_profiles(result: GroupSubtypeResult) -> Figure:
    """Plot each subtype's mean z-scores, with the biomarkers sorted by those of subtype 1."""
    means = result.tables["profiles"].pivot(index="biomarker", columns="subtype", values="mean_z").sort_values(1)
    figure, (panel,) = create_axes_grid(1, 1, height=1.2 + 0.21 * len(means))
    row_indices = np.arange(len(means))
    panel.axvline(0, color=GREY, linewidth=0.8)
    panel.hlines(row_indices, means.min(axis=1), means.max(axis=1), GREY, linewidth=0.8, zorder=0)
    for subtype_number, colour in zip(means.columns, _SUBTYPE_COLOURS, strict=False):
        panel.scatter(
            means[subtype_number], row_indices, 24, colour, label=_format_subtype_label(result, subtype_number)
        )
    set_row_labels(panel, row_indices, result.event_labels[means.index])
    panel.set(xlabel="mean distance from the controls, in their SDs", ylim=(-0.7, len(means) - 0.3))
    panel.grid(axis="y", linewidth=0.3)
    add_top_legend(figure)
    return figure


def _fill_template_regions(values: pd.Series) -> Volume:
    """Fill each template region in the index of `values` with its value. Earlier regions win where they overlap."""
    image = np.zeros(pack.load_t1w_template().data.shape, np.float32)
    for name, value in values[::-1].items():
        image[make_template_region_mask(name)] = value
    return pack.load_t1w_template().with_data(image)


def plot_subtype_profile_maps(result: GroupSubtypeResult) -> Figure | None:
    """Plot each subtype's mean z-scores on the template. Return None unless the features are `staging-volumes`."""
    if [block.kind for block in result.features.blocks] != ["staging-volumes"]:
        return None
    profiles = result.tables["profiles"].set_index("biomarker").dropna(subset="mean_z")
    z_scores = profiles["mean_z"] * np.where(profiles["direction"] == "lower", -1, 1)
    maps = {
        _format_subtype_label(result, subtype_number): _fill_template_regions(rows)
        for subtype_number, rows in z_scores.groupby(profiles["subtype"].to_numpy())
    }
    max_abs_z = z_scores.abs().max()
    return plot_brain_maps(maps, DIVERGING_COLOURMAP, (-max_abs_z, max_abs_z), "mean z-score")


def plot_subtype_stages(result: GroupSubtypeResult) -> Figure:
    """Plot the histogram of baseline stages by subtype, and each patient's subtype probability."""
    last_stage = result.tables["sequences"]["position"].max()
    baseline = result.baseline_assignments.astype(float)
    figure, panels = create_axes_grid(min(result.subtype_count, 2), min(result.subtype_count, 2), height=3)
    patients_by_subtype = [
        baseline[baseline["subtype"] == subtype_number] for subtype_number in range(1, result.subtype_count + 1)
    ]
    labels = [_format_subtype_label(result, subtype_number) for subtype_number in range(1, result.subtype_count + 1)]
    colours = list(_SUBTYPE_COLOURS[: result.subtype_count])
    if result.subtype_count == 1:
        patients_by_subtype = [baseline]
    else:
        subtyped_patients = baseline.dropna(subset="subtype")
        jittered_stages = subtyped_patients["stage"] + np.random.default_rng(0).uniform(
            -0.3, 0.3, len(subtyped_patients)
        )
        panels[1].scatter(
            jittered_stages,
            subtyped_patients["probability"],
            14,
            [colours[int(subtype) - 1] for subtype in subtyped_patients["subtype"]],
            alpha=0.6,
        )
        panels[1].set(ylabel="probability of the subtype", ylim=(0, 1.04))
        patients_by_subtype.append(baseline[baseline["subtype"].isna()])
        labels.append("no subtype")
        colours.append(GREY)
    edges = compute_stage_bin_edges(last_stage, _MAX_STAGE_BINS).tolist()
    panels[0].hist(
        [rows["stage"] for rows in patients_by_subtype], edges, stacked=True, color=colours, label=labels, rwidth=0.9
    )
    panels[0].set(ylabel="patients")
    panels[0].yaxis.set_major_locator(MaxNLocator(integer=True))
    for panel in panels:
        panel.set(xlabel="baseline stage", xlim=(-1, edges[-1] + 0.5))
        panel.xaxis.set_major_locator(MaxNLocator(integer=True))
    figure.legend(frameon=False, loc="outside right upper")
    return figure


SUBTYPE_PLOT_FUNCTIONS = {
    "selection": plot_subtype_selection,
    "orders": plot_subtype_orders,
    "profiles": plot_subtype_profiles,
    "regions": plot_subtype_profile_maps,
    "stages": plot_subtype_stages,
}
