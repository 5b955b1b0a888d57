import numpy as np
import pytest
from scipy import stats
from sklearn.base import clone

from bids_app.simulate.tables import Disease
from bids_app.subtypes.estimator import SubtypeStageModel


@pytest.fixture(scope="module")
def study():
    return Disease("z-scores", 200, 100, 6).draw(np.random.default_rng(0))


@pytest.fixture(scope="module")
def estimator(study):
    """An estimator fitted to the even rows of `study`."""
    sample, _ = study
    return SubtypeStageModel(max_subtypes=1, n_bootstraps=5).fit(sample.values[::2], sample.is_patient[::2])


def test_estimator_assigns_held_out_rows(study, estimator):
    sample, ground_truth = study
    held_out_values = sample.values[sample.is_patient][1::2]
    assert stats.spearmanr(estimator.predict_stage(held_out_values), ground_truth.stages[1::2]).statistic > 0.9
    assert set(estimator.predict(held_out_values)) == {-1, 0}


def test_fit_is_deterministic(study, estimator):
    sample, _ = study
    refitted = clone(estimator).fit(sample.values[::2], sample.is_patient[::2])
    np.testing.assert_array_equal(refitted.positional_variance_, estimator.positional_variance_)
