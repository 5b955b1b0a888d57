import numpy as np
import pytest

from bids_app.core.imaging.affine import (
    AFFINE_GENERATORS,
    RIGID_GENERATORS,
    PointSamples,
    fit_affine,
    make_correlation_cost,
    make_mutual_information_cost,
    make_rotation,
    sample_mask_points,
)
from bids_app.core.imaging.filters import (
    smooth_to_resolution,
    smooth_volume,
)
from bids_app.core.imaging.sampling import sample_volume
from bids_app.core.imaging.volume import Volume, make_translation
from bids_app.participant.dwi.timeseries import compute_rms_displacement


@pytest.mark.parametrize(
    ("family", "similarity_metric"),
    [(AFFINE_GENERATORS, make_correlation_cost), (RIGID_GENERATORS, make_mutual_information_cost)],
)
def test_fit_affine_recovers_simulated_transform(brain, family, similarity_metric):
    expected = make_translation(np.array([4, -3, 2.0])) @ make_rotation((5, -4, 3), np.zeros(3))
    moving = brain
    if family is AFFINE_GENERATORS:
        expected = expected @ np.diag([1.05, 0.96, 1.02, 1])
    else:
        moving = brain.with_data(np.abs(brain.data - 55))  # a non-monotonic change of contrast
    moving = Volume(moving.data, expected @ moving.affine)
    points = sample_mask_points(brain.with_data(smooth_volume(brain, 4).data > 5), 20_000)
    actual = np.eye(4)
    for resolution_mm in (9, 3):
        fixed = PointSamples(points, sample_volume(smooth_to_resolution(brain, resolution_mm), points))
        actual = fit_affine(
            fixed, smooth_to_resolution(moving, resolution_mm), actual, family, similarity_metric
        ).matrix
    assert compute_rms_displacement(actual, expected, np.zeros(3)) < 0.15
