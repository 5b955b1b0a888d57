"""The template regions of biomarkers, and the figure that displays each event in its region."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from bids_app.core.atlases import pack
from bids_app.core.atlases.regions import (
    MAIN_LABELS,
    MIDLINE_REGIONS,
    NESTED_LABELS,
    NEUROMORPHOMETRICS_REGIONS,
    STAGING_REGIONS,
    make_template_region_mask,
    split_side,
)
from bids_app.core.imaging.sampling import sample_nearest
from bids_app.core.imaging.volume import Volume
from bids_app.core.measures import BlockSpec
from bids_app.group.features.specs import FeatureSetSpec
from bids_app.report import display_names
from bids_app.report.brains import build_slice_plane, compute_slice_points, draw_slices, render_template_background
from bids_app.report.canvas import BLUE, VERMILION, add_top_legend, create_axes_grid, wrap_label

EVENT_FIGURE_ATLASES = ("T1w", "Neuromorphometrics", "Infratentorial", "Nuclei")  # that the figure draws
_DIRECTION_COLOURS = {"lower": BLUE, "higher": VERMILION}
_PANEL_COLUMN_COUNT = 5
_MIN_MIDLINE_AREA_FRACTION = 0.4  # of a region's largest cross-section, above which the midline slice is displayed
_VENTRICLE_LABELS = {name: [label] for name, label in MIDLINE_REGIONS.items()} | {
    name: [label + side for label in NEUROMORPHOMETRICS_REGIONS["lateral_ventricle"] for side in (0, 1)]
    for name in ("lateral_ventricle", "frontal_horns")
}


def _build_parkscan_region_mask(region: str) -> Volume:
    stem, side = split_side(region)
    if stem in _VENTRICLE_LABELS:  # Only the atlas's CSF channel contains the complete ventricles.
        mask = np.isin(pack.load_atlas("Neuromorphometrics").labels.data[0], _VENTRICLE_LABELS[stem])
    else:
        mask = make_template_region_mask(stem)
    if side:
        affine = pack.load_t1w_template().affine
        is_left = affine[0, 0] * np.arange(len(mask)) + affine[0, 3] < 0
        mask = mask & (is_left == (side == "left"))[:, None, None]
    return pack.load_t1w_template().with_data(mask)


def build_region_mask(spec: BlockSpec, region: str, user_atlases: Mapping[str, pack.Atlas]) -> Volume:
    """Return the template-space mask of `region` in block `spec`. It is empty for a non-regional measure."""
    if not (atlas_name := display_names.get_source_atlas(spec, region)):
        return _build_parkscan_region_mask(region)
    atlas = user_atlases[atlas_name] if spec.kind == "atlas" else pack.load_atlas(atlas_name)
    mask = np.isin(atlas.labels.data, [index for index, name in atlas.region_names.items() if name == region])
    return Volume(mask.any(0) if mask.ndim == 4 else mask, atlas.labels.affine)


def locate_biomarker(biomarker: str, features: FeatureSetSpec) -> tuple[BlockSpec, str] | None:
    """Return the block and the region of `biomarker`, or None if it has no region.

    A column of a user's table has a region only if its name is that of a parkscan region, ignoring case.
    """
    specs = display_names.index_specs_by_name(features.blocks)
    if feature := display_names.find_feature_column(biomarker, features.name, specs):
        return feature[:2]
    region = biomarker.casefold()
    parkscan_regions = (*STAGING_REGIONS, *NEUROMORPHOMETRICS_REGIONS, *MAIN_LABELS, *NESTED_LABELS)
    return (features.blocks[0], region) if not features.modalities and region in parkscan_regions else None


def select_region_slice(mask: Volume) -> tuple[int, float]:
    """Return the axis and the position (mm) of the largest cross-section of `mask`, preferring the midline."""
    points = mask.find_nonzero_points().round()
    candidates = []
    for axis, coordinates in enumerate(points):
        positions_mm, counts = np.unique(coordinates, return_counts=True)
        candidates.append((counts.max(), axis, float(positions_mm[counts.argmax()])))
    max_area, axis, position_mm = max(candidates)
    midline_area = min(np.count_nonzero(points[0] == x) for x in (-1, 1))
    return (0, 1) if midline_area > _MIN_MIDLINE_AREA_FRACTION * max_area else (axis, position_mm)


def plot_event_regions(
    events: pd.DataFrame, features: FeatureSetSpec, user_atlases: Mapping[str, pack.Atlas]
) -> Figure:
    """Plot each row of `events`, from `GroupStagingResult.events`, on a separate slice through its region."""
    column_count = (
        _PANEL_COLUMN_COUNT if len(events) > _PANEL_COLUMN_COUNT + 1 else max(len(events), _PANEL_COLUMN_COUNT)
    )
    figure, panels = create_axes_grid(len(events), column_count, height=2.7)
    for panel, event in zip(panels, events.to_dict("records"), strict=True):
        location = locate_biomarker(event["biomarker"], features)
        mask = location and build_region_mask(*location, user_atlases)
        if mask and mask.data.any():
            planes = [build_slice_plane(*select_region_slice(mask))]
            points = compute_slice_points(planes)
            pixels = render_template_background(points)
            is_in_region = sample_nearest(mask, points)
            colour = 255 * np.array(to_rgb(_DIRECTION_COLOURS[event["direction"]]))
            pixels[is_in_region] = (2 * colour + pixels[is_in_region]) / 3  # alpha blending at an opacity of 2/3
            draw_slices(panel, pixels, planes)
        else:
            panel.text(0.5, 0.5, "No one place\nis known for it.", ha="center", va="center", fontsize=9)
            panel.set_axis_off()
        panel.set_title(wrap_label(f"{event['position']}. {event['event']}", 130 // column_count), fontsize=9)
    directions = [direction for direction in _DIRECTION_COLOURS if (events["direction"] == direction).any()]
    add_top_legend(
        figure, {f"{direction} in patients": Patch(color=_DIRECTION_COLOURS[direction]) for direction in directions}
    )
    return figure
