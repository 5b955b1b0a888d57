import numpy as np
import pytest

from bids_app.core.atlases import pack
from bids_app.core.errors import DataError
from bids_app.core.imaging.volume import apply_affine
from bids_app.participant.anat.intensity_encoding import check_intensity_range, repair_intensities
from simulators.t1w_damage import simulate_integer_overflow


@pytest.fixture(scope="module")
def brain_points(head):
    return apply_affine(head.template_to_scanner, pack.load_intracranial_points())


def test_repair_intensities_reverses_signed_overflow(t1w):
    repaired, _ = repair_intensities(simulate_integer_overflow(t1w, 420))
    np.testing.assert_allclose(repaired.data * 420 / 32768, np.minimum(t1w.data, 840), atol=0.1)


def test_repair_intensities_removes_negative_offset(t1w):
    repaired, _ = repair_intensities(t1w.with_data(t1w.data - 150))
    assert np.abs(repaired.data - t1w.data).max() < 25  # the noise floor of the background


def test_check_intensity_range_accepts_valid_scan(t1w, brain_points):
    check_intensity_range(t1w, brain_points)


def test_check_intensity_range_rejects_clipping(t1w, brain_points):
    with pytest.raises(DataError, match="clipped"):
        check_intensity_range(t1w.with_data(np.minimum(t1w.data, 350)), brain_points)


def test_check_intensity_range_rejects_unsigned_overflow(t1w, brain_points):
    with pytest.raises(DataError, match="wrapped around to zero"):
        check_intensity_range(t1w.with_data(t1w.data % 380), brain_points)
