import numpy as np
import pytest
from scipy.spatial.distance import mahalanobis

from bids_app.stats.adjustment import DesignMatrix
from bids_app.stats.nearest_group import NearestCentroidModel


def test_distance_marginalises_over_missing_features(rng):
    groups = np.repeat([0, 1], 30)
    values = rng.standard_normal((60, 5)) + rng.standard_normal((60, 1)) + 4 * groups[:, None]
    model = NearestCentroidModel.fit(DesignMatrix(values, values[:, :0], groups=groups), rng)
    new_design = DesignMatrix(np.array([[1, np.nan, -1, 0.5, np.nan]]), np.empty((1, 0)))
    observed_columns = [0, 2, 3]
    adjusted = model.adjustment.apply(new_design, model.adjustment.scale)[0]
    precision = np.linalg.inv(np.linalg.inv(model.precision)[np.ix_(observed_columns, observed_columns)])
    expected = mahalanobis(adjusted[observed_columns], model.centroids[0, observed_columns], precision) / 3**0.5
    assert model.compute_distances(new_design).item() == pytest.approx(expected)
