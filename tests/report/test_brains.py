"""Selection of slice planes for maps on the template."""

import numpy as np
import pytest

from bids_app.core.imaging.volume import Volume
from bids_app.report.brains import build_slice_plane, select_peak_slices

ORIGIN_INDEX = 40


@pytest.mark.parametrize("peaks", [[(-20, 10, 30), (20, 10, 30)], [(4, -5, 2)], []], ids=["mirrored", "one", "none"])
def test_select_peak_slices_returns_distinct_planes_through_all_peaks(peaks):
    affine = np.eye(4)
    affine[:3, 3] = -ORIGIN_INDEX
    image = Volume(np.zeros((81, 81, 81), np.float32), affine)
    for value, peak in enumerate(peaks, 1):
        image.data[*np.add(peak, ORIGIN_INDEX)] = value

    actual_titles = [plane.title for plane in select_peak_slices(image)]

    assert len(set(actual_titles)) == len(actual_titles) == 6
    peak_titles = {build_slice_plane(axis, position).title for peak in peaks for axis, position in enumerate(peak)}
    assert peak_titles <= set(actual_titles)
