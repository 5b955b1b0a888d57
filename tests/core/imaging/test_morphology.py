import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from bids_app.core.imaging.morphology import dilate_mask
from bids_app.core.imaging.volume import Volume
from tests.support.volumes import SEEDS


@given(SEEDS, st.floats(1, 9))
def test_dilate_mask_matches_scipy(seed, radius_mm):
    rng = np.random.default_rng(seed)
    mask = Volume(rng.random((9, 14, 11)) < 0.01, np.diag([*rng.uniform(0.8, 3, 3), 1]))
    mask.data[4, 4, 4] = True
    expected = ndimage.distance_transform_edt(~mask.data, sampling=mask.grid.zooms) <= radius_mm
    np.testing.assert_array_equal(dilate_mask(mask, radius_mm).data, expected)
