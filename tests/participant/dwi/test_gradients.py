"""The bvec convention, and the selection of shells."""

import numpy as np
import pytest

from bids_app.participant.dwi.gradients import compute_bvec_axes
from tests.support.diffusion import (
    draw_shells,
)


@pytest.mark.parametrize("x_spacing", [-2, 2])
def test_first_bvec_axis_points_left_in_either_handedness(x_spacing):
    np.testing.assert_allclose(compute_bvec_axes(np.diag([x_spacing, 2, 2, 1.0])), np.diag([-1, 1, 1]))


@pytest.mark.parametrize(
    ("bvals", "expected"),
    [([995, 1005, 3000], [0, 1000]), ([300, 1000, 2000], [0, 300, 1000]), ([2000, 2000, 3000], [0, 2000])],
)
def test_select_tensor_volumes_uses_low_shells(rng, bvals, expected):
    gradients = draw_shells(rng, *bvals, direction_count=8)
    assert gradients[gradients.select_tensor_volumes()].compute_shell_bvals() == expected


@pytest.mark.parametrize(
    ("bvals", "expected"),
    [
        ([1000], None),
        ([1000, 1200], None),
        ([100, 1000], None),
        ([500, 1000], [0, 500, 1000]),
        ([1000, 2000, 3000], [0, 1000, 2000]),
        ([1000, 2500, 4000], [0, 1000, 2500]),
    ],
)
def test_select_two_compartment_volumes_uses_lowest_separated_shells(rng, bvals, expected):
    gradients = draw_shells(rng, *bvals)
    volume_mask = gradients.select_two_compartment_volumes()
    actual = None if volume_mask is None else gradients[volume_mask].compute_shell_bvals()
    assert actual == expected
