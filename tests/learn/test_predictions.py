import numpy as np

from bids_app.learn.predictions import DecisionPool
from bids_app.learn.ridge_learner import RidgeLearner


def test_pool_weights_available_feature_sets_by_squared_score():
    pool = DecisionPool.from_participant_indices([np.array([0, 1, 1, 0]), np.array([1, 1])])
    decisions = [np.array([1.0, 2, 3, 4]), np.array([-3.0, 8])]
    inner_cv_scores = [np.full(4, 0.2), np.array([0.4, -0.1])]
    actual = pool.combine_decisions(decisions, inner_cv_scores, RidgeLearner.compute_ensemble_weights)
    assert pool.participant_indices.tolist() == [0, 1, 0, 1]
    np.testing.assert_allclose(actual, [1, -2, 4, 3], atol=1e-3)
