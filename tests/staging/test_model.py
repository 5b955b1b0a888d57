import numpy as np
import pytest
from scipy import stats

from bids_app.simulate.tables import EventProgressionSimulator
from bids_app.staging.model import (
    BiomarkerSample,
    EventSequenceModel,
    compute_group_differences,
    select_significant_biomarkers,
)


@pytest.mark.parametrize("use_kde", [True, False])
def test_fit_recovers_order_with_covariates_and_missing_values(rng, use_kde):
    sample, true_order, true_stages = EventProgressionSimulator(200, 150, 12, missing=0.1).draw(rng)
    age = rng.normal(60 + 8 * sample.is_patient, 8)[:, None]
    sample = BiomarkerSample(1000 + 50 * sample.values - age * rng.uniform(0, 8, 12), age, sample.is_patient)
    model = EventSequenceModel.fit(sample, rng, use_kde)
    assert stats.kendalltau(np.argsort(model.order), np.argsort(true_order)).statistic > 0.9
    assert np.abs(model.predict_stages(sample) - true_stages).mean() < 1


@pytest.fixture
def sample(rng):
    return EventProgressionSimulator(40, 30, 10, (0, 2), missing=0.1).draw(rng)[0]


def run_t_test(sample):
    return stats.ttest_ind(sample.values[sample.is_patient], sample.values[~sample.is_patient], nan_policy="omit")


def test_group_differences_match_scipy_t_test(sample):
    expected = run_t_test(sample)
    differences, p_values = compute_group_differences(sample)
    np.testing.assert_allclose(p_values, expected.pvalue)
    np.testing.assert_array_equal(np.sign(differences), np.sign(expected.statistic))


def test_default_selection_applies_bonferroni_correction(sample):
    expected = np.flatnonzero(run_t_test(sample).pvalue < 0.005)
    np.testing.assert_array_equal(select_significant_biomarkers(sample), expected)


def test_age_difference_does_not_inflate_false_positive_rate(rng):
    is_patient = np.arange(60) >= 20
    p_values = []
    for _ in range(200):
        age = rng.normal(1.5 * is_patient)[:, None]
        sample = BiomarkerSample(rng.standard_normal((60, 5)) + age, age, is_patient)
        p_values.extend(compute_group_differences(sample)[1])
    assert np.mean(np.array(p_values) < 0.05) < 0.07
