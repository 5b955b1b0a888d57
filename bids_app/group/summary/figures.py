"""Figures that describe a study: normal Q-Q plots, scan quality, templates and the skeleton."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from scipy import stats

from bids_app.core.imaging.sampling import sample_volume
from bids_app.core.imaging.template import StudyTemplate
from bids_app.core.measures import QC_METRIC_DEFINITIONS
from bids_app.dataset.quality import list_relative_qc_metrics
from bids_app.group.features.skeleton import Skeleton
from bids_app.group.study.templates import get_template_support
from bids_app.report import display_names
from bids_app.report.brains import DEFAULT_SLICE_PLANES, compute_slice_points, draw_slices, plot_brain_maps
from bids_app.report.canvas import (
    BLUE,
    GREY,
    ORANGE,
    VERMILION,
    add_top_legend,
    create_axes_grid,
    set_group_ticks,
    wrap_label,
)
from bids_app.report.qc_status import QC_STATUS_LABELS
from bids_app.stats.demographics import compute_group_residuals
from bids_app.stats.variables import is_numeric_column

_ABSOLUTE_QC_METRICS = ("max_relative_displacement", "striped_volumes")


def plot_normal_quantiles(variables: pd.DataFrame, groups: pd.Series) -> Figure | None:
    """Plot the within-group residuals of each numeric variable against normal quantiles, or return None if none."""
    residuals = {
        name: compute_group_residuals(column, groups) for name, column in variables.items() if is_numeric_column(column)
    }
    residuals = {name: values for name, values in residuals.items() if values.nunique() > 2}
    if not residuals:
        return None
    figure, panels = create_axes_grid(len(residuals), 5, height=2.2)
    for panel, (name, values) in zip(panels, residuals.items(), strict=True):
        (expected, observed), (slope, intercept, _) = stats.probplot(values / values.std())
        panel.plot(expected, slope * expected + intercept, color=GREY, linewidth=1)
        panel.plot(expected, observed, ".", color=BLUE)
        panel.set_title(wrap_label(display_names.format_variable_name(str(name)), 22), fontsize=10)
        panel.set_xlabel("normal quantile")
    panels[0].set_ylabel("SDs from the mean")
    return figure


def plot_scan_quality(cohort: pd.DataFrame, groups: list[str]) -> Figure | None:
    """Plot each motion metric in `cohort` by group, with a marker per QC status, or return None if there is none."""
    scans = cohort[cohort["group"].isin(groups)]
    metrics = [
        name
        for name in (*list_relative_qc_metrics(), *_ABSOLUTE_QC_METRICS)
        if name in scans and scans[name].notna().any()
    ]
    if not metrics:
        return None
    figure, panels = create_axes_grid(len(metrics), 4 if len(groups) < 5 else 2, height=2.6)
    jittered_x = pd.Index(groups).get_indexer(scans["group"]) + np.random.default_rng(0).uniform(
        -0.25, 0.25, len(scans)
    )
    for panel, metric in zip(panels, metrics, strict=True):
        for qc_status, marker, colour in (("ok", ".", BLUE), ("flagged", "^", ORANGE), ("excluded", "x", VERMILION)):
            status_mask = (scans["qc"] == qc_status).to_numpy()
            values = scans[metric].to_numpy(float)[status_mask]
            panel.plot(
                jittered_x[status_mask], values, marker, color=colour, label=QC_STATUS_LABELS[qc_status], alpha=0.7
            )
        panel.set_title(wrap_label(display_names.format_qc_metric_name(metric), 28), fontsize=10)
        panel.set_ylabel(QC_METRIC_DEFINITIONS[metric].unit or "count")
        if metric == "striped_volumes":
            panel.set_ylim(-0.5, max(scans[metric].max(), 2) + 0.5)
            panel.locator_params("y", integer=True)
        set_group_ticks(panel, groups)
    add_top_legend(figure)
    return figure


def plot_skeleton_slices(skeleton: Skeleton) -> Figure:
    """Plot `skeleton` in blue over the standard template."""
    return plot_brain_maps({"": skeleton.to_volume(np.ones(len(skeleton)))}, "Blues", (0, 1.3), None)


def plot_template_slices(template: StudyTemplate, modality: str) -> Figure:
    """Draw slices of the study's `template` of `modality`, which is empty outside the brain."""
    figure, (panel,) = create_axes_grid(1, 1, height=2.2)
    channels = sample_volume(template.image, compute_slice_points(DEFAULT_SLICE_PLANES))
    brightness = get_template_support(modality).compute_brightness(channels)
    draw_slices(panel, np.dstack([brightness.clip(0, 1)] * 3), DEFAULT_SLICE_PLANES, "white")
    return figure
