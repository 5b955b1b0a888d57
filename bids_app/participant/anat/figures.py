"""Figures for the visual quality control of one T1w."""

import numpy as np
from PIL import ImageColor
from scipy.spatial.transform import Rotation

from bids_app.core.atlases import pack
from bids_app.core.atlases.labels import assign_label_colours
from bids_app.core.atlases.regions import MAIN_LABELS, NESTED_LABELS
from bids_app.core.imaging.sampling import sample_labels, sample_volume
from bids_app.core.imaging.volume import Volume, apply_affine, make_translation
from bids_app.participant.anat.midsagittal import SECTION_PIXEL_MM
from bids_app.participant.anat.pipeline import AnatomyResult
from bids_app.participant.anat.widths import WidthMeasurement
from bids_app.report import display_names, slices
from bids_app.report.slices import (
    DETAIL_SIZE_PX,
    LINE_HEIGHT_PX,
    OVERLAY_BLUE,
    OVERLAY_CYAN,
    OVERLAY_GREEN,
    OVERLAY_ORANGE,
    OVERLAY_PINK,
    OVERLAY_PURPLE,
    OVERLAY_RED,
    OVERLAY_YELLOW,
    STRIP_HEIGHT_PX,
    T1W_DISPLAY_MAX,
    PixelPosition,
    SliceMosaic,
    SlicePlane,
)

_THICKNESS_RANGE_MM = (1, 4.5)
_DETAIL_PLANES = (
    SlicePlane(0, (0, -28, -30), 92, "Brainstem, in the midline"),
    SlicePlane(2, (0, -20, -14), 56, "Midbrain and its nuclei, axial"),
    SlicePlane(1, (0, -14, -6), 60, "Subthalamic nuclei, coronal"),
    SlicePlane(2, (0, -5, 3), 84, "Basal ganglia and thalami, axial"),
    SlicePlane(1, (0, -44, -36), 76, "Cerebellar peduncles, coronal"),
    SlicePlane(2, (0, -37, -26), 56, "Superior peduncles, axial"),
    SlicePlane(2, (0, -43, -35), 76, "Middle peduncles and deep nuclei, axial"),
    SlicePlane(2, (0, -41, -55), 48, "Medulla, axial"),
)
_OUTLINE_COLOURS = {
    "midbrain": OVERLAY_RED,
    "pons": OVERLAY_BLUE,
    "medulla": OVERLAY_GREEN,
    "scp": OVERLAY_YELLOW,
    "mcp": OVERLAY_PINK,
    "deep_nuclei": OVERLAY_ORANGE,
    "thalamus": "#00a090",
    "caudate": "#b4ff3c",
    "putamen": "#c88c50",
    "pallidum": "#5050ff",
    "substantia_nigra": OVERLAY_CYAN,
    "red_nucleus": "#b00040",
    "subthalamic_nucleus": OVERLAY_PURPLE,
}
_SECTION_ZOOM = 1.5  # figure pixels per pixel of the midsagittal section
_WIDTH_PANEL_SIZE_PX = 330
_WIDTH_REGIONS = ("scp_left", "scp_right", "mcp_left", "mcp_right", "third_ventricle", "frontal_horns")
# The axis normal to the displayed slice. Other widths are shown on axial slices.
_WIDTH_SLICE_AXES = {"scp_left": 1, "scp_right": 1, "mcp_left": 0, "mcp_right": 0}


def _draw_overlay_figure(anatomy: AnatomyResult) -> SliceMosaic:
    """Draw four strips of whole-brain slices: tissues, regions, cortical thickness and the registration."""
    mosaic = SliceMosaic(4 * STRIP_HEIGHT_PX)
    template_points = slices.get_whole_brain_points()
    points = apply_affine(anatomy.warp.affine, template_points)
    image = sample_volume(anatomy.bias_corrected, points) * slices.compute_defacing_mask(template_points)

    corner = mosaic.draw_strip(0, "Tissues", image, T1W_DISPLAY_MAX)
    mosaic.draw_outline(corner, sample_volume(anatomy.intracranial_mask, points) > 0.5, OVERLAY_RED, 2)
    mosaic.draw_outline(corner, sample_volume(anatomy.tissue_fractions.get_channel(2), points) > 0.5, OVERLAY_BLUE)
    mosaic.draw_outline(corner, sample_volume(anatomy.lesion_fraction, points) > 0.5, OVERLAY_YELLOW)
    mosaic.draw_legend(
        (400, 6),
        {"intracranial cavity": OVERLAY_RED, "white matter": OVERLAY_BLUE, "white-matter lesions": OVERLAY_YELLOW},
    )

    corner = mosaic.draw_strip(1, "Regions whose volumes are reported", image, T1W_DISPLAY_MAX)
    pixel_labels = sample_labels(anatomy.main_labels, points)
    colours = np.array([(0, 0, 0), *map(ImageColor.getrgb, assign_label_colours(MAIN_LABELS))], np.uint8)
    mosaic.draw_overlay(corner, colours.take(pixel_labels, axis=0), pixel_labels > 0, 0.5)

    corner = mosaic.draw_strip(2, "Cortical thickness", image, T1W_DISPLAY_MAX)
    cortex_fraction = sample_volume(anatomy.thickness.with_data(anatomy.thickness.data > 0), points)
    thickness_mm = sample_volume(anatomy.thickness, points) / np.maximum(cortex_fraction, 0.5)
    mosaic.draw_overlay(
        corner, slices.apply_colourmap(thickness_mm, "viridis", *_THICKNESS_RANGE_MM), cortex_fraction > 0.5, 1
    )
    mosaic.draw_colour_bar((460, 2 * STRIP_HEIGHT_PX + 6), "viridis", [f"{limit} mm" for limit in _THICKNESS_RANGE_MM])

    corner = mosaic.draw_strip(
        3, "Warped to the template", sample_volume(anatomy.standard_maps["T1w"], template_points), T1W_DISPLAY_MAX
    )
    mosaic.draw_outline(
        corner, sample_volume(pack.load_tissue_priors().get_channel(1), template_points) > 0.5, OVERLAY_ORANGE
    )
    mosaic.draw_legend((400, 3 * STRIP_HEIGHT_PX + 6), {"the template's white matter": OVERLAY_ORANGE})
    return mosaic


def _draw_brainstem_figure(anatomy: AnatomyResult) -> SliceMosaic:
    """Draw `_DETAIL_PLANES`. The warp maps only each plane's centre, so shapes and sizes are those of the scan."""
    mosaic = SliceMosaic(slices.DETAIL_GRID_HEIGHT_PX)
    plane_to_scan = anatomy.planimetry.landmarks.frame_to_scan.copy()
    for index, plane in enumerate(_DETAIL_PLANES):
        plane_to_scan[:3, 3] = anatomy.warp.map_forward(np.array(plane.centre, np.float32)[:, None])[:, 0]
        points = apply_affine(plane_to_scan, plane.compute_offsets(DETAIL_SIZE_PX, DETAIL_SIZE_PX))
        box = anatomy.bias_corrected.grid.compute_bounding_box(
            points[:, :: DETAIL_SIZE_PX - 1, :: DETAIL_SIZE_PX - 1].reshape(3, -1), 4
        )
        image = sample_volume(anatomy.bias_corrected.crop(box), points)
        image *= slices.compute_defacing_mask(apply_affine(np.linalg.inv(anatomy.warp.affine), points))
        corner = slices.draw_detail_panel(mosaic, index, plane, plane.title, image, T1W_DISPLAY_MAX)
        for label_image, label_ids in ((anatomy.main_labels, MAIN_LABELS), (anatomy.nested_labels, NESTED_LABELS)):
            pixel_labels = sample_labels(label_image.crop(box), points)
            for region, colour in _OUTLINE_COLOURS.items():
                if left_id := label_ids.get(f"{region}_left"):
                    mosaic.draw_outline(
                        corner, (pixel_labels == left_id) | (pixel_labels == label_ids[f"{region}_right"]), colour, 2
                    )
    slices.draw_detail_legend(
        mosaic, {display_names.format_region_name(region): colour for region, colour in _OUTLINE_COLOURS.items()}
    )
    return mosaic


def _draw_midsagittal_panel(mosaic: SliceMosaic, anatomy: AnatomyResult) -> None:
    section = anatomy.planimetry.section
    width_px, height_px = (round(_SECTION_ZOOM * size) for size in section.image.shape)
    anterior_indices, superior_indices = (np.indices((height_px, width_px))[::-1] / _SECTION_ZOOM).astype(int)

    def resample_to_panel(values: np.ndarray) -> np.ndarray:
        return values[anterior_indices, superior_indices][::-1]

    def convert_to_panel_pixels(section_pixels: np.ndarray) -> list[tuple[float, float]]:
        return [
            (_SECTION_ZOOM * (y + 0.5), LINE_HEIGHT_PX + height_px - _SECTION_ZOOM * (z + 0.5))
            for y, z in section_pixels.tolist()
        ]

    corner = (0, LINE_HEIGHT_PX)
    mosaic.draw_image(corner, resample_to_panel(section.image), T1W_DISPLAY_MAX)
    mosaic.draw_orientation_labels(corner, width_px, 0)
    mosaic.draw_scale_bar((8, LINE_HEIGHT_PX + height_px - 14), _SECTION_ZOOM / SECTION_PIXEL_MM)
    mosaic.draw_outline(corner, resample_to_panel(section.midbrain_mask), OVERLAY_RED, 2)
    mosaic.draw_outline(corner, resample_to_panel(section.pons_mask), OVERLAY_BLUE, 2)
    for line in section.oba_lines:
        mosaic.overlay_draw.line(convert_to_panel_pixels(line), OVERLAY_YELLOW)
    for x, y in convert_to_panel_pixels(section.landmark_pixels):
        mosaic.overlay_draw.line([(x - 6, y), (x + 6, y)], OVERLAY_YELLOW, 2)
        mosaic.overlay_draw.line([(x, y - 6), (x, y + 6)], OVERLAY_YELLOW, 2)
    areas = [row for row in anatomy.planimetry.measures if row.measure == "area"]
    title = ", ".join(f"{area.region} {'n/a' if area.reason else f'{area.value:.0f} mm²'}" for area in areas)
    mosaic.draw_text((width_px // 2, 6), display_names.to_upper_first(title), "ma")


def _draw_width_panel(
    mosaic: SliceMosaic,
    corner: PixelPosition,
    image: Volume,
    frame_to_scan: np.ndarray,
    region: str,
    width: WidthMeasurement,
) -> None:
    """Draw the line of `width` on a slice of the landmarks' frame, tilted so that it contains the line."""
    size_px = _WIDTH_PANEL_SIZE_PX
    axis = _WIDTH_SLICE_AXES.get(region, 2)
    line = np.linalg.solve(frame_to_scan[:3, :3], np.diff(width.endpoints)[:, 0])
    projection = line * (np.arange(3) != axis)
    projection *= np.linalg.norm(line) / np.linalg.norm(projection)
    plane_to_scan = make_translation(width.endpoints.mean(1))
    plane_to_scan[:3, :3] = frame_to_scan[:3, :3] @ Rotation.align_vectors(line, projection)[0].as_matrix()
    plane = SlicePlane(axis, (0, 0, 0), max(28.0, 1.6 * width.width_mm))
    points = apply_affine(plane_to_scan, plane.compute_points(size_px, size_px))
    mosaic.draw_image(corner, sample_volume(image, points), T1W_DISPLAY_MAX)
    mosaic.draw_orientation_labels(corner, size_px, axis)
    offsets_px = np.outer((-0.5, 0.5), np.delete(projection, axis)) * (1, -1) * size_px / plane.width_mm
    mosaic.overlay_draw.line((offsets_px + corner + size_px / 2).ravel().tolist(), OVERLAY_RED, 3)


def _draw_planimetry_figure(anatomy: AnatomyResult) -> SliceMosaic:
    """Draw the midsagittal section, and beside it one panel for each of `_WIDTH_REGIONS`, in two rows."""
    planimetry = anatomy.planimetry
    row_height_px = _WIDTH_PANEL_SIZE_PX + 2 * LINE_HEIGHT_PX
    mosaic = SliceMosaic(2 * row_height_px)
    _draw_midsagittal_panel(mosaic, anatomy)
    for index, region in enumerate(_WIDTH_REGIONS):
        left = slices.MOSAIC_WIDTH_PX - (3 - index // 2) * (_WIDTH_PANEL_SIZE_PX + 10)
        top = (index % 2) * row_height_px
        centre_x = left + _WIDTH_PANEL_SIZE_PX // 2
        width = planimetry.widths.get(region)
        mosaic.draw_text(
            (centre_x, top + 6), display_names.to_upper_first(display_names.format_region_name(region)), "ma"
        )
        mosaic.draw_text(
            (centre_x, top + LINE_HEIGHT_PX), f"{width.width_mm:.1f} mm" if width else "n/a; the table says why", "ma"
        )
        if width:
            corner = (left, top + 2 * LINE_HEIGHT_PX - 4)
            _draw_width_panel(mosaic, corner, anatomy.bias_corrected, planimetry.landmarks.frame_to_scan, region, width)
    return mosaic


def render_t1w_figures(anatomy: AnatomyResult) -> dict[str, bytes]:
    """Return the WebP data of each figure, keyed by the end of its file name."""
    return (
        _draw_overlay_figure(anatomy).encode_webp("overlays", "T1w")
        | _draw_brainstem_figure(anatomy).encode_webp("brainstem", "T1w")
        | _draw_planimetry_figure(anatomy).encode_webp("planimetry", "T1w")
    )
