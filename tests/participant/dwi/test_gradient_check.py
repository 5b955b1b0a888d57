"""Detection of flipped, permuted and rotated gradient tables."""

from dataclasses import replace

import numpy as np
import pytest

from bids_app.core.imaging.affine import make_rotation
from bids_app.participant.dwi.align import align_series
from bids_app.participant.dwi.gradient_check import check_gradient_orientation
from bids_app.participant.dwi.gradients import compute_bvec_axes
from tests.support.diffusion import (
    replace_gradient_vectors,
)


def check_transformed_table(aligned, transform):
    """Apply `transform` to the bvec components of `aligned`, and return the suggested fix."""
    series = aligned.series
    axes = compute_bvec_axes(series.file_grid.affine)
    transformed = replace_gradient_vectors(series, series.gradients.vectors @ axes @ transform @ axes.T)
    return check_gradient_orientation(replace(aligned, series=transformed))


def test_correct_table_needs_no_fix(aligned_series):
    assert check_transformed_table(aligned_series, np.eye(3)) is None


@pytest.mark.parametrize(
    ("transform", "expected_code", "expected_parameters"),
    [
        (np.diag([-1, 1, 1]), "bvec_fix_negate", {"component": "x"}),
        (np.diag([1, 1, -1]), "bvec_fix_negate", {"component": "z"}),
        (np.eye(3)[[0, 2, 1]], "bvec_fix_permute", {"components": ["x", "z", "y"]}),
    ],
)
def test_flipped_or_permuted_table_is_reported_with_fix(aligned_series, transform, expected_code, expected_parameters):
    fix = check_transformed_table(aligned_series, transform)
    assert fix.code == expected_code
    assert fix.parameters == expected_parameters


def test_rotated_table_is_reported(coarse_series):
    rotation = make_rotation((20, 0, 0), np.zeros(3))[:3, :3]
    series = replace_gradient_vectors(coarse_series, coarse_series.gradients.vectors @ rotation.T)
    assert check_gradient_orientation(align_series(series)).code == "bvec_fix_rotate"
