import numpy as np
import pytest

from bids_app.participant.anat.thickness import cast_thickness_rays
from simulators.phantoms import make_cortex_phantom


@pytest.mark.parametrize("thickness_mm", [1.5, 2.7, 4])
def test_thickness_is_recovered_in_phantom_with_closed_sulci(thickness_mm):
    phantom = make_cortex_phantom(thickness_mm, sulcal_widths_mm=(0, 0), rotation_degrees=(20, -30, 10))
    _, grey, white = phantom.data
    samples = cast_thickness_rays(phantom.with_data(white), grey + white, np.ones(grey.shape, bool))
    assert np.abs(samples.to_volume(phantom).data[grey > 0.5] - thickness_mm).mean() < 0.2
