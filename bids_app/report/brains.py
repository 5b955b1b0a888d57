"""Figures of maps on the standard template. Only the brain is drawn, so no figure shows a face."""

from collections.abc import Mapping, Sequence
from functools import cache, partial

import nibabel as nib
import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Colormap, LinearSegmentedColormap, Normalize
from matplotlib.figure import Figure

from bids_app.core.atlases import pack
from bids_app.core.imaging.sampling import sample_nearest
from bids_app.core.imaging.volume import Volume
from bids_app.report.canvas import (
    BLUE,
    FIGURE_WIDTH_INCHES,
    SKY,
    VERMILION,
    create_axes_grid,
    escape_mathtext,
    wrap_label,
)
from bids_app.report.slices import SlicePlane

type WorldPoint = tuple[float, float, float]

# Blue is negative and orange positive. There is no white midpoint, at which weak values would vanish against the brain.
DIVERGING_COLOURMAP = LinearSegmentedColormap.from_list(
    "signed", [(0, "#002b5c"), (0.25, BLUE), (0.5, SKY), (0.5, "#ffd166"), (0.75, VERMILION), (1, "#6b1d00")]
)
_BRAIN_CENTRE_MM = (0.0, -21.0, 2.0)
# The sizes are odd, so that every pixel lies at the centre of a template voxel.
_SLICE_WIDTHS_MM = (191, 157, 157)  # sagittal, coronal, axial
_SLICE_HEIGHT_MM = 205
_TEMPLATE_DISPLAY_RANGE = (-40, 110)  # the intensities displayed as black and white
_PEAK_COUNT = 2
_MIN_PEAK_DISTANCE_MM = 25  # closer peaks would show the same location twice
_DUPLICATE_SLICE_DISTANCE_MM = 2  # parallel slices within this distance look identical


def build_slice_plane(axis: int, position_mm: float) -> SlicePlane:
    """Return the whole-brain plane that is normal to `axis` at the template coordinate `position_mm`."""
    x, y, z = (position_mm if index == axis else centre for index, centre in enumerate(_BRAIN_CENTRE_MM))
    return SlicePlane(axis, (x, y, z), _SLICE_WIDTHS_MM[axis], f"{'xyz'[axis]} = {position_mm:z.0f}")


# Together, these intersect every region that is staged by default.
DEFAULT_SLICE_PLANES = (
    build_slice_plane(0, 4),
    build_slice_plane(1, -5),
    *(build_slice_plane(2, z) for z in (-33, -14, 2, 40)),
)


def compute_slice_points(planes: Sequence[SlicePlane]) -> np.ndarray:
    """Return the template coordinates of `planes`, tiled horizontally at 1 mm per pixel, as (3, row, column)."""
    return np.concatenate([plane.compute_points(int(plane.width_mm), _SLICE_HEIGHT_MM) for plane in planes], axis=2)


def render_template_background(points: np.ndarray) -> np.ndarray:
    """Sample the template's brain at `points`, on a white background, as uint8 of shape (row, column, RGB)."""
    grey_levels = np.interp(sample_nearest(pack.load_t1w_template(), points), _TEMPLATE_DISPLAY_RANGE, (0, 255))
    grey_levels = np.where(sample_nearest(pack.load_intracranial_mask(), points), grey_levels, 255)
    return np.repeat(grey_levels.astype(np.uint8)[..., None], 3, axis=2)


def draw_slices(panel: Axes, pixels: np.ndarray, planes: Sequence[SlicePlane], text_colour: str = "black") -> None:
    """Display `pixels`, an image of horizontally tiled `planes`, with each plane's title and orientation labels."""
    panel.imshow(pixels, interpolation="none")
    panel.set_axis_off()
    draw_label = partial(panel.text, fontsize=8, color=text_colour, in_layout=False)
    pixels_per_mm = pixels.shape[1] / sum(plane.width_mm for plane in planes)
    left = 0.0
    for plane in planes:
        right = left + pixels_per_mm * plane.width_mm
        if plane.axis != 0:
            draw_label(left + 16, 2, "L", ha="left", va="top")
            draw_label(right - 16, 2, "R", ha="right", va="top")
        draw_label(left + 16, len(pixels) - 2, plane.title, va="bottom")
        left = right


def find_separated_peaks(image: Volume, initial_peaks: Sequence[WorldPoint] = ()) -> list[WorldPoint]:
    """Extend `initial_peaks` to two points, if possible, with well-separated maxima of `abs(image)`.

    A plateau, such as a region in a map of regions, is represented by the voxel nearest to its centroid.
    """
    is_nonzero = image.data != 0
    points = image.with_data(is_nonzero).find_nonzero_points()
    magnitudes = np.abs(image.data[is_nonzero])
    peaks = list(initial_peaks)
    while len(peaks) < _PEAK_COUNT:
        for peak in peaks:
            magnitudes = np.where(np.linalg.norm(points.T - peak, axis=1) < _MIN_PEAK_DISTANCE_MM, 0, magnitudes)
        if not magnitudes.any():
            break
        is_maximum = magnitudes == magnitudes.max()
        plateau = points[:, is_maximum].T
        magnitudes = np.where(is_maximum, 0, magnitudes)
        centroid_distances = np.linalg.norm(plateau - plateau.mean(0), axis=1)
        peaks.append(tuple(plateau[centroid_distances.argmin()].tolist()))
    return peaks


def select_peak_slices(image: Volume) -> list[SlicePlane]:
    """Return three orthogonal planes through each of the two peaks of `image`.

    Default planes replace those of a missing peak, and any plane that both peaks share, as mirrored regions do.
    """
    peak_planes = [
        build_slice_plane(axis, position_mm)
        for peak in find_separated_peaks(image)
        for axis, position_mm in enumerate(peak)
    ]
    selected_planes: list[SlicePlane] = []
    for plane in (*peak_planes, *DEFAULT_SLICE_PLANES):
        axis = plane.axis
        distances = [abs(plane.centre[axis] - other.centre[axis]) for other in selected_planes if other.axis == axis]
        if min(distances, default=np.inf) > _DUPLICATE_SLICE_DISTANCE_MM:
            selected_planes.append(plane)
    return selected_planes[: len(DEFAULT_SLICE_PLANES)]


def plot_brain_maps(
    maps: Mapping[str, Volume],
    colourmap: str | Colormap,
    limits: tuple[float, float],
    unit: str | None,
    slice_at_peaks: bool = False,
) -> Figure:
    """Plot a row of slices for each map, over the template.

    Parameters
    ----------
    maps : mapping
        Standard-space volumes by row title. Zero is transparent.
    colourmap : str or Colormap
        Spans the values from `limits[0]` to `limits[1]`.
    unit : str or None
        The label of the colour bar, or None to omit the bar.
    slice_at_peaks : bool
        Whether to slice each map through its peaks instead of at `DEFAULT_SLICE_PLANES`.
    """
    figure, panels = create_axes_grid(len(maps), 1, height=2.25)
    mappable = ScalarMappable(Normalize(*limits), colormaps.get_cmap(colourmap))
    for panel, (label, image) in zip(panels, maps.items(), strict=True):
        planes = select_peak_slices(image) if slice_at_peaks else DEFAULT_SLICE_PLANES
        points = compute_slice_points(planes)
        values = sample_nearest(image, points)
        pixels = render_template_background(points)
        pixels[values != 0] = mappable.to_rgba(values[values != 0], bytes=True)[:, :3]
        draw_slices(panel, pixels, planes)
        panel.set_title(wrap_label(label, 100), fontsize=10, loc="left")
    if unit:
        shrink = min(1, 2 / len(maps))
        figure.colorbar(mappable, ax=panels, label=unit, shrink=shrink, aspect=12, pad=0.01, panchor=False)
    return figure


def _to_nifti(image: Volume) -> nib.Nifti1Image:
    return nib.Nifti1Image(image.data, image.affine)


@cache
def _load_background_image() -> nib.Nifti1Image:
    """Return the template's brain on a white background, with intensities from 0 to 1."""
    template = pack.load_t1w_template()
    grey_levels = np.interp(template.data, _TEMPLATE_DISPLAY_RANGE, (0, 1)).astype(np.float32)
    return _to_nifti(template.with_data(np.where(pack.load_intracranial_mask().data, grey_levels, 1)))


def plot_statistical_maps(maps: Mapping[str, tuple[Volume, Sequence[WorldPoint]]], unit: str) -> Figure:
    """Plot a row for each thresholded map, with three orthogonal slices through each of its circled peaks.

    `maps` holds a volume and up to two peaks, by row title. `unit` labels the colour bars.
    """
    from nilearn.plotting import plot_anat  # takes over a second to import

    figure = Figure((FIGURE_WIDTH_INCHES, 2.3 * len(maps)))
    row_height = 1 / len(maps)  # in figure coordinates
    for row_index, (label, (image, peaks)) in enumerate(maps.items()):
        top = 1 - row_index * row_height
        limit = float(np.percentile(np.abs(image.data[image.data != 0]), 99))
        figure.text(0.005, top - 0.03 * row_height, escape_mathtext(label), fontsize=10, va="top")
        for column_index, peak in enumerate(peaks):
            display = plot_anat(
                _load_background_image(),
                cut_coords=peak,
                figure=figure,
                axes=figure.add_axes((0.008 + 0.458 * column_index, top - row_height, 0.45, 0.86 * row_height)),
                vmin=0,
                vmax=1,
                annotate=False,
                draw_cross=False,
                black_bg=False,
                colorbar=False,
            )
            display.add_overlay(_to_nifti(image), threshold=1e-6, cmap=DIVERGING_COLOURMAP, vmin=-limit, vmax=limit)
            display.add_markers([peak], "none", 260, edgecolors="black", linewidths=0.7)
            display.annotate(size=8)
        bar_axes = figure.add_axes((0.928, top - 0.92 * row_height, 0.014, 0.74 * row_height))
        figure.colorbar(ScalarMappable(Normalize(-limit, limit), DIVERGING_COLOURMAP), cax=bar_axes, extend="both")
        bar_axes.set_title(unit, fontsize=10, pad=10)
    return figure
