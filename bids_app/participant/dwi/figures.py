"""Quality-control figures of one diffusion scan."""

import numpy as np
from matplotlib.figure import Figure

from bids_app.core.atlases import pack
from bids_app.core.imaging.sampling import sample_labels, sample_volume
from bids_app.core.imaging.volume import apply_affine
from bids_app.participant.dwi.pipeline import DiffusionResult
from bids_app.participant.dwi.slices import MAX_STRIPE_RESIDUAL
from bids_app.report import display_names, slices
from bids_app.report.canvas import BLUE, FIGURE_WIDTH_INCHES, GREY, ORANGE, VERMILION, encode_figure
from bids_app.report.slices import DETAIL_SIZE_PX, STRIP_HEIGHT_PX, SliceMosaic, SlicePlane

_DISPLAY_MAX = {"fa": 0.8, "fw": 1.0}
_NATIVE_FA_DISPLAY_MAX = 0.7
_DETAIL_PLANES = (
    SlicePlane(2, (0, -18, -12), 56, "midbrain, axial"),
    SlicePlane(1, (0, -13, -4), 80, "nuclei, coronal"),
    SlicePlane(2, (0, -35, -24), 56, "superior peduncles"),
    SlicePlane(2, (0, -45, -35), 80, "middle peduncles"),
)
_REGION_COLOURS = {
    "substantia_nigra_anterior": slices.OVERLAY_CYAN,
    "substantia_nigra_posterior": slices.OVERLAY_GREEN,
    "red_nucleus": slices.OVERLAY_RED,
    "subthalamic_nucleus": slices.OVERLAY_PURPLE,
    "putamen": slices.OVERLAY_BLUE,
    "superior_cerebellar_peduncle": slices.OVERLAY_YELLOW,
    "middle_cerebellar_peduncle": slices.OVERLAY_PINK,
    "dentate": slices.OVERLAY_ORANGE,
}


def _draw_overlays(diffusion: DiffusionResult) -> SliceMosaic:
    """Draw the native b=0 and FA images, and the warped FA and free-water maps with atlas outlines."""
    maps = diffusion.maps
    mosaic = SliceMosaic(4 * STRIP_HEIGHT_PX)
    template_points = slices.get_whole_brain_points()
    points = apply_affine(maps.warp.affine, template_points)
    defacing_mask = slices.compute_defacing_mask(template_points)
    b0_display_max = np.percentile(diffusion.b0_reference.data[maps.mask.data], 99)
    b0_image = sample_volume(diffusion.b0_reference, points) * defacing_mask
    origin = mosaic.draw_strip(0, "Unweighted image (b=0)", b0_image, b0_display_max)
    mosaic.draw_outline(origin, sample_volume(maps.mask, points) > 0.5, slices.OVERLAY_RED, 2)
    mosaic.draw_legend((400, 6), {"brain mask": slices.OVERLAY_RED})

    if diffusion.has_valid_directions:
        title = "Fractional anisotropy by direction: red is left to right, green front to back, and blue up and down"
        fa_image = np.moveaxis(sample_volume(maps.colour_fa, points) * defacing_mask, 0, -1)
    else:
        title = "Fractional anisotropy, without directions, since the gradient table looks wrong"
        fa_image = sample_volume(maps.native_maps["fa"], points) * defacing_mask
    mosaic.draw_strip(1, title, fa_image, _NATIVE_FA_DISPLAY_MAX)

    warped_strips = ((2, "fa", "JHU", "tracts"), (3, "fw", "Parkinsonism", "nuclei and peduncles"))
    for row, measure, atlas_name, region_kind in warped_strips:
        title = f"{display_names.to_upper_first(display_names.format_measure_name(measure))}, warped"
        image = sample_volume(maps.standard_maps[measure], template_points) * defacing_mask
        origin = mosaic.draw_strip(row, title, image, _DISPLAY_MAX[measure])
        atlas_mask = sample_labels(pack.load_atlas(atlas_name).labels, template_points) > 0
        mosaic.draw_outline(origin, atlas_mask, slices.OVERLAY_ORANGE)
        mosaic.draw_legend((400, row * STRIP_HEIGHT_PX + 6), {f"the atlas's {region_kind}": slices.OVERLAY_ORANGE})
    return mosaic


def _draw_brainstem(diffusion: DiffusionResult) -> SliceMosaic:
    """Draw details of FA and free water in template space, where the outlined regions are averaged."""
    mosaic = SliceMosaic(slices.DETAIL_GRID_HEIGHT_PX)
    atlas = pack.load_atlas("Parkinsonism")
    for column, plane in enumerate(_DETAIL_PLANES):
        points = plane.compute_points(DETAIL_SIZE_PX, DETAIL_SIZE_PX)
        labels = sample_labels(atlas.labels, points)
        for row, (measure, display_name) in enumerate((("fa", "Anisotropy"), ("fw", "Free water"))):
            image = sample_volume(diffusion.maps.standard_maps[measure], points)
            title = f"{display_name}: {plane.title}"
            origin = slices.draw_detail_panel(mosaic, 4 * row + column, plane, title, image, _DISPLAY_MAX[measure])
            for region, colour in _REGION_COLOURS.items():
                left_id, right_id = atlas.find_label_ids(f"{region}_left", f"{region}_right")
                mosaic.draw_outline(origin, (labels == left_id) | (labels == right_id), colour, 2)
    legend = {display_names.format_region_name(region): colour for region, colour in _REGION_COLOURS.items()}
    slices.draw_detail_legend(mosaic, legend)
    return mosaic


def _plot_motion(diffusion: DiffusionResult, step_limit_mm: float) -> Figure:
    """Plot each volume's displacement and, if the series was corrected here, its stripes and outlier slices."""
    table = diffusion.motion_table
    volume_numbers = np.arange(1, len(table) + 1)
    row_count = 3 if diffusion.outlier_masks else 1
    height = 1.7 * row_count + 0.5
    figure = Figure((FIGURE_WIDTH_INCHES, height))
    # Fixed margins, since automatic layout takes as long as drawing.
    margins = {"left": 0.085, "right": 0.99, "bottom": 0.5 / height, "top": 1 - 0.35 / height}
    panels = figure.subplots(row_count, sharex=True, squeeze=False, gridspec_kw=margins)[:, 0]
    panels[0].plot(volume_numbers, table["absolute_displacement"], color=BLUE, label="from the first b=0")
    panels[0].plot(volume_numbers, table["relative_displacement"], color=ORANGE, label="from the volume before")
    panels[0].axhline(step_limit_mm, color=GREY, linestyle="--", label="limit between volumes")
    panels[0].set(ylabel="displacement (mm)", ylim=(0, max(3.3, panels[0].get_ylim()[1])))
    panels[0].legend(frameon=False, ncols=3, loc="lower right", bbox_to_anchor=(1, 0.95))
    if diffusion.outlier_masks:
        panels[1].bar(volume_numbers, table["stripe_residual"], color=np.where(table["striped"], VERMILION, BLUE))
        panels[1].axhline(MAX_STRIPE_RESIDUAL, color=GREY, linestyle="--")
        panels[1].set(ylabel="strength of stripes")
        slice_masks = [slice_mask for outlier_mask in diffusion.outlier_masks for slice_mask in outlier_mask]
        outliers = [
            (volume_number, slice_index + 1)
            for volume_number, slice_mask in enumerate(slice_masks, 1)
            for slice_index in np.flatnonzero(slice_mask)
        ]
        panels[2].plot(*np.array(outliers).reshape(-1, 2).T, "s", color=VERMILION, markersize=3)
        panels[2].set(ylabel="slice left out", ylim=(0, max(map(len, slice_masks)) + 1))
        if not outliers:
            panels[2].text(0.5, 0.5, "No slice was left out.", color=GREY, ha="center", transform=panels[2].transAxes)
    for panel in panels:
        panel.set_xlim(0.3, len(table) + 0.7)
        panel.spines[["top", "right"]].set_visible(False)
    panels[-1].set_xlabel("volume")
    panels[-1].locator_params("x", integer=True)
    return figure


def render_dwi_figures(diffusion: DiffusionResult, step_limit_mm: float) -> dict[str, bytes]:
    """Return the figures as WebP, by file-name suffix. `step_limit_mm` is the QC limit on relative displacement."""
    return (
        _draw_overlays(diffusion).encode_webp("overlays", "dwi")
        | _draw_brainstem(diffusion).encode_webp("brainstem", "dwi")
        | {"motion_dwi": encode_figure(_plot_motion(diffusion, step_limit_mm))}
    )
