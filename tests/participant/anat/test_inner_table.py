import numpy as np
import pytest

from bids_app.participant.anat import inner_table
from bids_app.participant.anat.tissues import TissueModel


def test_inner_table_is_located_under_scalp_as_dark_as_dura():
    # Cortex, CSF, a thin inner table at 3 mm, scalp with low coil sensitivity, and air.
    profile = np.interp(inner_table.DEPTHS_MM, [-2, 0, 2, 3.5, 6, 11, 13], [0.8, 0.4, 0.35, 0.25, 0.48, 0.48, 0])
    (depth_mm,), _, _ = inner_table.locate_dark_bone(profile[None], TissueModel(0.35, 0.8, 1), voxel_mm=1)
    assert depth_mm == pytest.approx(3, abs=2)


def test_optimal_surface_follows_a_slope_and_ignores_isolated_maxima():
    expected_indices = np.tile(10 + np.arange(30) // 2, (20, 1))
    scores = np.eye(len(inner_table.DEPTHS_MM), dtype=np.float32)[expected_indices]
    scores[3::7, 3::7, 50] = 3
    actual = inner_table.find_optimal_surface(scores)
    np.testing.assert_allclose(actual, inner_table.DEPTHS_MM[expected_indices], atol=inner_table.STEP_MM)
