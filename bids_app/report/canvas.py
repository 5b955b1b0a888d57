"""Shared matplotlib helpers: a colour-blind-safe palette, axes grids, labels, legends and encoding."""

import io
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import cycle
from math import ceil
from textwrap import fill

from matplotlib import rc_context
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine

# Okabe and Ito's palette.
BLUE = "#0072b2"
ORANGE = "#e69f00"
GREEN = "#009e73"
VERMILION = "#d55e00"
SKY = "#56b4e9"
PURPLE = "#cc79a7"
YELLOW = "#f0e442"
GREY = "#777777"
PALETTE = (BLUE, ORANGE, GREEN, VERMILION, SKY, PURPLE, YELLOW, GREY)

FIGURE_WIDTH_INCHES = 11
DPI = 110
_LINE_HEIGHT_INCHES = 0.15
_FIGURE_WIDTH_CHARS = 120  # the number of 9-point characters in FIGURE_WIDTH_INCHES
_LEGEND_HANDLE_CHARS = 8  # including padding
_MAX_ROW_LABEL_CHARS = 84  # leaves half of the figure's width to the axes
_MIN_TICK_LABEL_CHARS = 7
_PRINT_WIDTH_PX = 2200  # over 300 dpi on a journal's page of 180 mm
_MAX_SVG_BYTES = 200_000  # a larger figure is embedded as a raster image


def encode_figure(figure: Figure, image_format: str = "webp", dpi: int = DPI) -> bytes:
    """Encode `figure` reproducibly in `image_format`: "webp", "png" or "svg"."""
    buffer = io.BytesIO()
    options = {
        "webp": {"pil_kwargs": {"quality": 88, "method": 0}},
        "png": {"pil_kwargs": {"compress_level": 3}},
        "svg": {"metadata": {"Date": None}},
    }
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "parkscan"}):  # editable text and deterministic ids
        figure.savefig(buffer, format=image_format, dpi=dpi, **options[image_format])  # type: ignore[arg-type]
    return buffer.getvalue()


def render_figure(create_figure: Callable[[], Figure | None]) -> dict[str, bytes]:
    """Plot a figure and return its encodings by file extension, or {} if `create_figure` returns None.

    The result has "png" and "svg", and also "webp" if the SVG is too large to embed.
    """
    with rc_context({"axes.titley": 1.0}):  # automatic title positioning would take a quarter of the time
        figure = create_figure()
    if figure is None:
        return {}
    # Compute the layout once: savefig draws twice while a figure has a layout engine, even the one called "none".
    if engine := figure.get_layout_engine():
        figure.set_dpi(DPI)
        engine.execute(figure)
        figure.set_layout_engine(None)
    print_dpi = round(_PRINT_WIDTH_PX / figure.get_figwidth())
    encodings = {"svg": encode_figure(figure, "svg", print_dpi), "png": encode_figure(figure, "png")}
    if len(encodings["svg"]) > _MAX_SVG_BYTES:
        encodings["webp"] = encode_figure(figure, "webp", print_dpi)
    return encodings


def create_axes_grid(
    panel_count: int, column_count: int, height: float, width: float = FIGURE_WIDTH_INCHES
) -> tuple[Figure, list[Axes]]:
    """Return a figure and its axes in row-major order. Each row is `height` by `width` inches."""
    row_count = ceil(panel_count / column_count)
    figure = Figure((width, height * row_count), layout=ConstrainedLayoutEngine(h_pad=0.07))
    panels = [figure.add_subplot(row_count, column_count, index + 1) for index in range(panel_count)]
    for panel in panels:
        panel.spines[["top", "right"]].set_visible(False)
        panel.locator_params(nbins=5)  # ticks dominate the rendering time
    return figure, panels


def assign_group_colours(groups: Sequence[str]) -> dict[str, str]:
    """Map each group to its colour. For colours to agree across figures, `groups` must be all of `Study.groups`."""
    return dict(zip(groups, cycle(PALETTE), strict=False))


def escape_mathtext(text: object) -> str:
    """Escape user-supplied `text` so that matplotlib does not parse it as mathtext."""
    return str(text).replace("$", r"\$")


def wrap_label(text: object, max_chars: int) -> str:
    """Escape user-supplied `text`, and wrap it at `max_chars` so that it is not clipped."""
    return escape_mathtext(fill(str(text), max_chars))


def set_group_ticks(panel: Axes, groups: Sequence[str]) -> None:
    """Label x = 0, 1, ... with `groups`, wrapped to fit, and increase the figure's height by the extra lines."""
    figure = panel.figure
    max_chars = int(_FIGURE_WIDTH_CHARS * panel.bbox.width / figure.dpi / FIGURE_WIDTH_INCHES / len(groups))
    labels = [wrap_label(group, max(max_chars, _MIN_TICK_LABEL_CHARS)) for group in groups]
    panel.set_xticks(range(len(groups)), labels, fontsize=9)
    subplot_spec = panel.get_subplotspec()
    if subplot_spec and subplot_spec.is_first_col() and isinstance(figure, Figure):  # once per row of panels
        extra_line_count = max(label.count("\n") for label in labels)
        figure.set_figheight(figure.get_figheight() + _LINE_HEIGHT_INCHES * extra_line_count)


def add_top_legend(figure: Figure, handles: Mapping[str, Artist] | None = None) -> None:
    """Add a legend above the axes, in as many columns as fit.

    `handles` maps labels to artists, and defaults to every labelled artist in `figure`.
    """
    if handles is None:
        handles = {
            label.strip(): handle
            for panel in figure.axes
            for handle, label in zip(*panel.get_legend_handles_labels(), strict=True)
        }
    figure_chars = int(_FIGURE_WIDTH_CHARS * figure.get_figwidth() / FIGURE_WIDTH_INCHES)
    label_chars = min(max(map(len, handles)), figure_chars - _LEGEND_HANDLE_CHARS)
    labels = [wrap_label(label, label_chars) for label in handles]
    column_count = figure_chars // (label_chars + _LEGEND_HANDLE_CHARS)
    figure.legend(handles.values(), labels, loc="outside upper center", ncols=column_count, frameon=False, fontsize=9)


def set_row_labels(panel: Axes, y_positions: Iterable[float], labels: Iterable[object]) -> None:
    """Set the y ticks of `panel`, wrapping long `labels`."""
    wrapped_labels = [wrap_label(label, _MAX_ROW_LABEL_CHARS) for label in labels]
    panel.set_yticks(list(y_positions), wrapped_labels, fontsize=9, linespacing=0.9)
