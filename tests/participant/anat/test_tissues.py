import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from bids_app.participant.anat.tissues import TissueModel


@given(st.lists(st.tuples(st.floats(-1, 3, width=32), *[st.floats(0, 1, width=32)] * 3), min_size=1))
def test_tissue_fractions_are_non_negative_and_sum_to_one(voxels):
    values = np.array(voxels, np.float32).T.copy()
    fractions = TissueModel(0.25, 0.7, 1).compute_fractions(intensity=values[0], support=values[1:])
    assert fractions.min() >= -1e-6
    np.testing.assert_allclose(fractions.sum(0), 1, atol=1e-5)
