"""Slice mosaics of a participant's scan, each rendered with and without overlays so that a page can toggle them.

Mosaics are composed with Pillow, which takes a fraction of matplotlib's time. A slice that could include the face must
be blacked out wherever `compute_defacing_mask` is False.
"""

import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
from matplotlib import colormaps, get_data_path
from PIL import Image, ImageDraw, ImageFont

from bids_app.core.atlases import pack
from bids_app.core.imaging.filters import smooth_volume
from bids_app.core.imaging.sampling import sample_volume
from bids_app.core.imaging.volume import Volume

MOSAIC_WIDTH_PX = 1600
LINE_HEIGHT_PX = 30  # of a line of text
T1W_DISPLAY_MAX = 1.25  # the intensity displayed as white; white matter is near 1

# These contrast with both white matter and CSF.
OVERLAY_RED = "#ff3b1f"
OVERLAY_ORANGE = "#ff9d00"
OVERLAY_YELLOW = "#ffe600"
OVERLAY_GREEN = "#00c060"
OVERLAY_CYAN = "#00d5e8"
OVERLAY_BLUE = "#1a8cff"
OVERLAY_PURPLE = "#a857ff"
OVERLAY_PINK = "#ff5cc8"

_ABOVE_FACE_Z_MM = 30  # in template space, well above the brows
_ORIENTATION_LABELS = ("PA", "LR", "LR")  # at the left and right edges of a sagittal, coronal and axial slice
_SCALE_BAR_MM = 10

type PixelPosition = tuple[int, int]  # (x, y) from the top left


@dataclass(frozen=True)
class SlicePlane:
    """A rectangle normal to `axis`: 0 is sagittal, 1 coronal and 2 axial.

    The image's x increases to the right (anteriorly if sagittal), and its top is superior (anterior if axial).
    """

    axis: int
    centre: tuple[float, float, float]  # in template space, in mm
    width_mm: float
    title: str = ""

    def compute_offsets(self, column_count: int, row_count: int) -> np.ndarray:
        """Return each pixel's offset from `centre` in mm, with shape (3, row_count, column_count)."""
        horizontal_axis, vertical_axis = (axis for axis in range(3) if axis != self.axis)
        pixel_mm = self.width_mm / column_count
        offsets = np.zeros((3, row_count, column_count), np.float32)
        offsets[horizontal_axis] = pixel_mm * (np.arange(column_count) - (column_count - 1) / 2)
        offsets[vertical_axis] = pixel_mm * ((row_count - 1) / 2 - np.arange(row_count))[:, None]
        return offsets

    def compute_points(self, column_count: int, row_count: int) -> np.ndarray:
        """Return each pixel's template coordinates in mm, with shape (3, row_count, column_count)."""
        return self.compute_offsets(column_count, row_count) + np.array(self.centre, np.float32)[:, None, None]


_WHOLE_BRAIN_PLANES = (
    SlicePlane(0, (3, -17, 6), 200),
    SlicePlane(1, (0, -20, 6), 160),
    *(SlicePlane(2, (0, -17, z), 160) for z in (-28, -10, 8, 32)),
)
_PIXELS_PER_MM = MOSAIC_WIDTH_PX / sum(plane.width_mm for plane in _WHOLE_BRAIN_PLANES)
_SLICE_HEIGHT_PX = round(200 * _PIXELS_PER_MM)
STRIP_HEIGHT_PX = LINE_HEIGHT_PX + _SLICE_HEIGHT_PX  # a row of whole-brain slices with its title

_DETAIL_COLUMN_COUNT = 4
_DETAIL_CELL_WIDTH_PX = MOSAIC_WIDTH_PX // _DETAIL_COLUMN_COUNT
DETAIL_SIZE_PX = _DETAIL_CELL_WIDTH_PX - 6  # the side of a square detail panel
# Two rows of titled detail panels, and two lines of legend.
DETAIL_GRID_HEIGHT_PX = 2 * (LINE_HEIGHT_PX + DETAIL_SIZE_PX) + 2 * LINE_HEIGHT_PX + 10


@cache
def get_whole_brain_points() -> np.ndarray:
    """Return the template coordinates of a strip of six whole-brain slices, with shape (3, row, column)."""
    points = [
        plane.compute_points(round(plane.width_mm * _PIXELS_PER_MM), _SLICE_HEIGHT_PX) for plane in _WHOLE_BRAIN_PLANES
    ]
    return np.concatenate(points, axis=2)


@cache
def _load_smoothed_intracranial_mask() -> Volume:
    return smooth_volume(pack.load_intracranial_mask(), 4)


def compute_defacing_mask(template_points: np.ndarray) -> np.ndarray:
    """Return True for the `template_points`, of shape (3, ...), that can be displayed without showing the face.

    These lie within about 8 mm of the brain, or in the top of the head, where an outline may leak into a thick skull.
    """
    is_near_brain = sample_volume(_load_smoothed_intracranial_mask(), template_points) > 0.02
    return is_near_brain | (template_points[2] > _ABOVE_FACE_Z_MM)


@cache
def _load_font() -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(Path(get_data_path(), "fonts/ttf/DejaVuSans.ttf"), 18)


def _scale_to_uint8(values: np.ndarray, low: float, high: float) -> np.ndarray:
    return np.clip((np.nan_to_num(values) - low) * (255 / (high - low)), 0, 255).astype(np.uint8)


def apply_colourmap(values: np.ndarray, colourmap: str, low: float, high: float) -> np.ndarray:
    """Map `values` in [`low`, `high`] through a matplotlib `colourmap`, to uint8 of shape (row, column, RGB)."""
    lookup_table = colormaps[colourmap](np.arange(256), bytes=True)[:, :3]
    return lookup_table.take(_scale_to_uint8(values, low, high), axis=0)


def _compute_inner_boundary(mask: np.ndarray, width_px: int) -> np.ndarray:
    """Return the pixels of `mask` that `width_px` erosions remove. The image's edge does not count as a boundary."""
    eroded = mask
    for _ in range(width_px):
        padded = np.pad(eroded, 1, mode="edge")
        eroded = eroded & padded[:-2, 1:-1] & padded[2:, 1:-1] & padded[1:-1, :-2] & padded[1:-1, 2:]
    return mask & ~eroded


class SliceMosaic:
    """A base image and an overlay image, both initially black.

    Slices, text and scale bars are drawn on both; outlines, colour overlays and legends only on the overlay image.
    `corner` is the top left of the item that a method draws.
    """

    def __init__(self, height_px: int) -> None:
        self._base_image = Image.new("RGB", (MOSAIC_WIDTH_PX, height_px))
        self._overlay_image = self._base_image.copy()
        self.overlay_draw = ImageDraw.Draw(self._overlay_image)

    def draw_image(self, corner: PixelPosition, values: np.ndarray, display_max: float) -> None:
        """Draw `values`, of shape (row, column) or (row, column, RGB), with 0 as black and `display_max` as white."""
        slice_image = Image.fromarray(_scale_to_uint8(values, 0, display_max)).convert("RGB")
        for image in (self._base_image, self._overlay_image):
            image.paste(slice_image, corner)

    def draw_text(self, position: PixelPosition, text: str, anchor: str = "la") -> None:
        """Draw white `text` with a black outline. `anchor` is a Pillow text anchor."""
        for image in (self._base_image, self._overlay_image):
            draw = ImageDraw.Draw(image)
            draw.text(position, text, "white", _load_font(), anchor, stroke_width=1, stroke_fill="black")

    def draw_orientation_labels(self, corner: PixelPosition, width_px: int, axis: int) -> None:
        """Label the left and right edges of a slice that is normal to `axis`."""
        x, y = corner
        self.draw_text((x + 6, y + 4), _ORIENTATION_LABELS[axis][0])
        self.draw_text((x + width_px - 6, y + 4), _ORIENTATION_LABELS[axis][1], "ra")

    def draw_strip(self, row_index: int, title: str, values: np.ndarray, display_max: float) -> PixelPosition:
        """Draw `values`, sampled at `get_whole_brain_points`, under `title`, and return their top left corner.

        Only the first row gets orientation labels.
        """
        top = row_index * STRIP_HEIGHT_PX
        corner = (0, top + LINE_HEIGHT_PX)
        self.draw_image(corner, values, display_max)
        self.draw_text((6, top + 6), title)
        if row_index == 0:
            left = 0
            for plane in _WHOLE_BRAIN_PLANES:
                width_px = round(plane.width_mm * _PIXELS_PER_MM)
                self.draw_orientation_labels((left + 8, LINE_HEIGHT_PX), width_px - 16, plane.axis)
                left += width_px
        return corner

    def draw_outline(self, corner: PixelPosition, mask: np.ndarray, colour: str, width_px: int = 1) -> None:
        """Draw the inner boundary of the 2D boolean `mask`."""
        if mask.any():
            self._overlay_image.paste(colour, corner, Image.fromarray(_compute_inner_boundary(mask, width_px)))

    def draw_overlay(self, corner: PixelPosition, colours: np.ndarray, mask: np.ndarray, opacity: float) -> None:
        """Blend `colours`, uint8 of shape (row, column, RGB), over the pixels where `mask` is True."""
        self._overlay_image.paste(Image.fromarray(colours), corner, Image.fromarray(mask * np.uint8(255 * opacity)))

    def draw_legend(self, corner: PixelPosition, colours: Mapping[str, str]) -> None:
        """Draw a one-line legend of `colours`, which maps labels to colours."""
        x, y = corner
        for label, colour in colours.items():
            self.overlay_draw.rectangle((x, y + 3, x + 15, y + 18), colour)
            self.overlay_draw.text((x + 22, y), label, "white", _load_font())
            x += 48 + round(_load_font().getlength(label))

    def draw_colour_bar(self, corner: PixelPosition, colourmap: str, end_labels: Sequence[str]) -> None:
        """Draw a horizontal colour bar between the two `end_labels`."""
        x, y = corner
        ramp = np.tile(np.arange(256), (16, 1))
        self._overlay_image.paste(Image.fromarray(apply_colourmap(ramp, colourmap, 0, 255)), (x, y + 3))
        self.overlay_draw.text((x - 8, y), end_labels[0], "white", _load_font(), "ra")
        self.overlay_draw.text((x + ramp.shape[1] + 8, y), end_labels[1], "white", _load_font())

    def draw_scale_bar(self, corner: PixelPosition, pixels_per_mm: float) -> None:
        x, y = corner
        for image in (self._base_image, self._overlay_image):
            ImageDraw.Draw(image).rectangle((x, y, x + _SCALE_BAR_MM * pixels_per_mm, y + 4), "white", "black")

    def encode_webp(self, name: str, suffix: str) -> dict[str, bytes]:
        """Encode the overlay image under the key `<name>_<suffix>`, and the base image under `<name>bare_<suffix>`."""
        images = {f"{name}_{suffix}": self._overlay_image, f"{name}bare_{suffix}": self._base_image}
        buffers = {key: io.BytesIO() for key in images}
        for key, image in images.items():
            image.save(buffers[key], "webp", quality=80, method=0)
        return {key: buffer.getvalue() for key, buffer in buffers.items()}


def draw_detail_panel(
    mosaic: SliceMosaic, index: int, plane: SlicePlane, title: str, values: np.ndarray, display_max: float
) -> PixelPosition:
    """Draw panel `index` of a 2 by 4 grid, with orientation labels and a scale bar, and return its top left corner."""
    row_index, column_index = divmod(index, _DETAIL_COLUMN_COUNT)
    left = column_index * _DETAIL_CELL_WIDTH_PX + 3
    top = row_index * (LINE_HEIGHT_PX + DETAIL_SIZE_PX) + LINE_HEIGHT_PX
    mosaic.draw_image((left, top), values, display_max)
    mosaic.draw_text((left + DETAIL_SIZE_PX // 2, top - LINE_HEIGHT_PX + 6), title, "ma")
    mosaic.draw_orientation_labels((left, top), DETAIL_SIZE_PX, plane.axis)
    mosaic.draw_scale_bar((left + 8, top + DETAIL_SIZE_PX - 14), DETAIL_SIZE_PX / plane.width_mm)
    return left, top


def draw_detail_legend(mosaic: SliceMosaic, colours: Mapping[str, str]) -> None:
    """Draw a legend of `colours` on two lines below the grid of detail panels."""
    entries = list(colours.items())
    split_index = (len(entries) + 1) // 2
    mosaic.draw_legend((6, DETAIL_GRID_HEIGHT_PX - 2 * LINE_HEIGHT_PX), dict(entries[:split_index]))
    mosaic.draw_legend((6, DETAIL_GRID_HEIGHT_PX - LINE_HEIGHT_PX), dict(entries[split_index:]))
