import io
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image, ImageColor

from bids_app.core.imaging.volume import apply_affine
from bids_app.participant.anat import figures
from bids_app.report import slices


def decode_pixels(webp_data):
    return np.asarray(Image.open(io.BytesIO(webp_data)).convert("RGB"), int)


def set_bright_voxels(anatomy, predicate):
    """Return `anatomy` with a high intensity at the voxels whose template coordinates satisfy `predicate`."""
    image = anatomy.bias_corrected
    mask = predicate(*apply_affine(np.linalg.inv(anatomy.warp.affine), image.grid.compute_points()))
    assert mask.sum() > 1000
    return replace(anatomy, bias_corrected=image.with_data(np.where(mask, np.float32(2), image.data)))


def is_in_face(x, y, z):
    """Return the mask of the eyes, nose, cheeks and mouth."""
    return ((y > 50) & (z < -42)) | ((y > 45) & (z < -32) & (abs(x) > 28))


@pytest.fixture(scope="module")
def baseline_figures(anatomy):
    return figures.render_t1w_figures(anatomy)


def test_figures_do_not_depend_on_face_voxels(anatomy, baseline_figures):
    assert figures.render_t1w_figures(set_bright_voxels(anatomy, is_in_face)) == baseline_figures


def test_left_hemisphere_is_displayed_on_left(anatomy, baseline_figures):
    brightened_figures = figures.render_t1w_figures(set_bright_voxels(anatomy, lambda x, y, z: x < -4))
    axial_panel = np.s_[
        slices.LINE_HEIGHT_PX : slices.LINE_HEIGHT_PX + slices.DETAIL_SIZE_PX,
        slices.MOSAIC_WIDTH_PX // 4 : slices.MOSAIC_WIDTH_PX // 2,
    ]
    difference = decode_pixels(brightened_figures["brainstembare_T1w"]) - decode_pixels(
        baseline_figures["brainstembare_T1w"]
    )
    left, right = np.hsplit(difference[axial_panel], 2)
    assert abs(right).mean() < 3
    assert left.mean() > 30


def test_brainstem_figure_outlines_every_region(baseline_figures):
    pixels_above_legend = decode_pixels(baseline_figures["brainstem_T1w"])[: -2 * slices.LINE_HEIGHT_PX - 5].reshape(
        -1, 3
    )
    coloured_pixels = pixels_above_legend[np.ptp(pixels_above_legend, axis=1) > 60]
    for region, colour in figures._OUTLINE_COLOURS.items():
        assert (abs(coloured_pixels - ImageColor.getrgb(colour)).max(1) < 60).sum() > 50, region


def test_figures_without_overlays_are_greyscale(baseline_figures):
    for name, webp_data in baseline_figures.items():
        if "bare" in name:
            assert np.ptp(decode_pixels(webp_data), axis=2).max() < 10, name
