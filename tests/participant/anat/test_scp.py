import numpy as np
import pytest
from scipy import ndimage

from bids_app.core.atlases import pack
from bids_app.core.imaging.filters import apply_ramp
from bids_app.core.imaging.sampling import resample_volume, sample_volume
from bids_app.core.imaging.warp import Warp
from bids_app.participant.anat.scp import measure_scp
from bids_app.participant.anat.tissues import TEMPLATE_TISSUE_MODEL
from simulators.volume_change import simulate_volume_change


def run_scp(image, voxel_mm=1.0):
    return measure_scp(image, TEMPLATE_TISSUE_MODEL, Warp.from_affine(np.eye(4)), voxel_mm)


def make_label(image, measurement):
    return sample_volume(measurement.fraction, image.grid.compute_points()) > 0.5


@pytest.fixture(scope="module")
def image():
    template = pack.load_t1w_template()
    return template.crop(template.grid.compute_bounding_box(np.array([0.0, -41.0, -27.0]), 26))


@pytest.fixture(scope="module")
def baseline(image):
    return run_scp(image)


@pytest.mark.parametrize(("side", "sign"), [("left", -1), ("right", 1)])
def test_label_is_one_piece_of_white_matter_with_the_reported_volume(image, baseline, side, sign):
    label = make_label(image, baseline[side])

    assert ndimage.label(label)[1] == 1
    assert (sign * image.grid.compute_points()[0][label] > 0).all()
    interior = ndimage.binary_erosion(label)  # the surface voxels are partly CSF
    assert np.median(image.data[interior]) > (TEMPLATE_TISSUE_MODEL.grey + TEMPLATE_TISSUE_MODEL.white) / 2
    assert label.sum() == pytest.approx(baseline[side].volume_mm3, rel=0.05)


def test_width_is_the_length_of_its_line(baseline):
    width = baseline["left"].width
    assert np.linalg.norm(np.diff(width.endpoints)) == pytest.approx(width.width_mm)
    assert 3.5 < width.width_mm < 4.5


def test_unilateral_atrophy_is_recovered(image, baseline):
    region = make_label(image, baseline["left"]).astype(np.float32)
    csf_fraction = 1 - apply_ramp(image.data, TEMPLATE_TISSUE_MODEL.csf, TEMPLATE_TISSUE_MODEL.grey)
    atrophied_image, ratio = simulate_volume_change(image, image.with_data(region), csf_fraction * (1 - region), 0.7)

    atrophied = run_scp(atrophied_image)

    assert 1 - atrophied["left"].volume_mm3 / baseline["left"].volume_mm3 == pytest.approx(1 - ratio, rel=0.15)
    assert atrophied["right"].volume_mm3 == pytest.approx(baseline["right"].volume_mm3, rel=0.03)


def test_volume_is_measured_at_2mm(image, baseline):
    coarse = resample_volume(image, image.grid.with_spacing(2.0), extend_edges=True)

    actual = run_scp(image.with_data(sample_volume(coarse, image.grid.compute_points(), "cubic", True)), 2.0)

    assert actual["right"].volume_mm3 == pytest.approx(baseline["right"].volume_mm3, rel=0.1)


def test_peduncle_without_lateral_border_is_missing(image):
    filled = np.where(image.grid.compute_points()[0] < -4, np.float32(TEMPLATE_TISSUE_MODEL.white), image.data)

    actual = run_scp(image.with_data(filled))

    assert np.isnan([actual["left"].volume_mm3, actual["left"].width.width_mm]).all()
    assert not actual["left"].fraction.data.any()
    assert actual["right"].volume_mm3 > 0
