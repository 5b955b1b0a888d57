import numpy as np
import pytest
from sklearn.base import clone
from sklearn.model_selection import StratifiedKFold, cross_val_score

from bids_app.simulate.tables import EventProgressionSimulator
from bids_app.staging.estimator import EventBasedModel


def test_estimator_recovers_order_and_stages_held_out_rows(rng):
    sample, true_order, true_stages = EventProgressionSimulator(150, 100, 8, (2.5, 3)).draw(rng)
    estimator = clone(EventBasedModel(n_samples=200)).fit(sample.values[::2], sample.is_patient[::2])
    np.testing.assert_array_equal(estimator.order_, true_order)
    assert np.mean(estimator.predict(sample.values[1::2]) == true_stages[1::2]) > 0.8
    np.testing.assert_allclose(estimator.positional_variance_.sum(0), 1)


def test_score_is_held_out_balanced_accuracy(rng):
    sample, _, _ = EventProgressionSimulator(60, 60, 8, (2.5, 3)).draw(rng)
    labels = np.where(sample.is_patient, "PSP", "control")
    estimator = EventBasedModel(n_samples=1)
    assert cross_val_score(estimator, sample.values, labels, cv=StratifiedKFold(3)).mean() > 0.85
    is_called_patient = estimator.fit(sample.values, labels).predict(sample.values) >= estimator.threshold_
    expected = (is_called_patient[60:].mean() + (~is_called_patient[:60]).mean()) / 2
    assert estimator.score(sample.values, labels) == pytest.approx(expected)
