import numpy as np
import pytest
from skrebate import ReliefF

from bids_app.learn.ranking import iter_relieff_weights
from tests.support.designs import simulate_design


@pytest.mark.parametrize("group_sizes", [(20, 20), (13, 27)])
def test_relieff_weights_match_skrebate(rng, group_sizes):
    design, is_positive = simulate_design(rng, group_sizes, 1100, effect=4)
    ((actual,),) = iter_relieff_weights(design.features, [is_positive[None]])
    expected = ReliefF(n_neighbors=10).fit(design.features, is_positive.astype(int)).feature_importances_
    np.testing.assert_allclose(actual, expected, atol=1e-9)
