import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from bids_app.subtypes.likelihood import SubtypeMixture
from tests.support.z_score_model import COVARIANCE, EVENTS, compute_reference_trajectories


@given(st.integers(0, 2**32 - 1))
def test_log_likelihoods_match_scipy_with_missing_values(seed):
    rng = np.random.default_rng(seed)
    orders = np.array([rng.permutation(EVENTS.biomarker_indices) for _ in range(2)])
    mixture_weights = np.array([0.7, 0.3])
    scores = rng.normal(1.5, 1.5, (4, 3))
    scores[[0, 1, 1], [2, 0, 1]] = np.nan
    log_likelihoods = SubtypeMixture(EVENTS, orders, mixture_weights, COVARIANCE).compute_log_likelihoods(scores)
    for row, actual in zip(scores, log_likelihoods, strict=True):
        is_observed = np.isfinite(row)
        noise = stats.multivariate_normal(cov=COVARIANCE[np.ix_(is_observed, is_observed)])
        subtype_likelihoods = [
            noise.pdf((row - compute_reference_trajectories(order).T)[:, is_observed]).mean() for order in orders
        ]
        assert actual == pytest.approx(np.log(mixture_weights @ subtype_likelihoods))
