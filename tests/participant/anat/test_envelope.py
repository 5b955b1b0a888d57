import numpy as np
import pytest

from bids_app.participant.anat import envelope


@pytest.mark.parametrize("table_intensity", [0.2, 0.75])
def test_brain_edge_is_inside_inner_table_however_shallow_its_minimum(table_intensity):
    # White matter, cortex, the inner table at 0 mm, marrow, scalp and air.
    profile = np.interp(envelope._DEPTHS_MM, [-6, -3, 0, 3, 8, 12], [1, 0.85, table_intensity, 1.1, 1.8, 0.1])
    edge_depths = envelope._locate_brain_edge(np.tile(profile, (9, 9, 1)), warped_mask_depths=np.zeros((9, 9)))
    np.testing.assert_allclose(edge_depths, -1, atol=1)
