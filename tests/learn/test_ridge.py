import numpy as np
import pytest
from sklearn.linear_model import Ridge

from bids_app.learn.ridge import fit_ridge_ensemble
from bids_app.stats.weights import compute_effective_sample_size


@pytest.mark.parametrize("feature_count", [10, 80], ids=["primal", "dual"])
def test_dense_model_matches_class_balanced_ridge(rng, feature_count):
    values = rng.standard_normal((40, feature_count))
    signs = np.tile([-1.0, -1, -1, 1], 10)
    weights = np.where(signs > 0, 1 / 20, 1 / 60)
    coefficients, _, ranked_indices = fit_ridge_ensemble(
        values, signs, np.ones(40), np.arange(0, 41, 8), np.zeros(feature_count, bool)
    )
    penalty = feature_count / compute_effective_sample_size(weights)
    expected = Ridge(alpha=penalty).fit(values, signs, sample_weight=weights).coef_
    assert len(ranked_indices) == 0
    assert np.corrcoef(coefficients[:-1], expected)[0, 1] > 0.9999
