from dataclasses import replace

import numpy as np
import pytest

from bids_app.simulate.tables import Disease
from bids_app.staging import evidence
from bids_app.staging.split import MAX_SUBTYPE_BIOMARKERS, SplitAssessment
from bids_app.subtypes.split import evaluate_split
from simulators.sites import add_site_effects

DISEASE = Disease(biomarkers=12, shifts=(1.0, 2.2), correlation=0.12, ageing=0.3)
COHORT_COUNT = 12


@pytest.fixture(autouse=True)
def shortest_permutation_test(monkeypatch):
    """Use the fewest simulations that give a test of size 5%, and stop at the first that rules out significance."""
    monkeypatch.setattr(evidence, "MAX_NULL_SIMULATIONS", 19)
    monkeypatch.setattr(evidence, "_MAX_EXCEEDANCES", 1)


def count_splits(disease, site_count=0, cohort_count=COHORT_COUNT):
    split_count = 0
    for seed in range(cohort_count):
        rng = np.random.default_rng(seed)
        sample, _ = disease.draw(rng)
        split_count += evaluate_split(add_site_effects(sample, site_count, rng) if site_count else sample, rng).is_split
    return split_count


@pytest.mark.parametrize(
    ("overrides", "site_count"),
    [
        pytest.param({"block_correlation": 0.5, "patients": 150, "controls": 150}, 0, id="block-correlated"),
        pytest.param({"patients": 40, "controls": 40}, 40, id="sites-of-two"),
        pytest.param({"skewed": True, "correlation": 0.3}, 0, id="skewed"),
        pytest.param({"course": "together"}, 0, id="together"),
        pytest.param({"shifts": (3, 4), "patients": 100, "biomarkers": 19}, 0, id="large-effects"),
        pytest.param({"shifts": (3, 4), "patients": 80, "biomarkers": 6}, 0, id="few-large-effects"),
        pytest.param({"course": "z-scores", "patients": 150, "skewed": True}, 0, id="z-scores"),
    ],
)
def test_one_order_or_none_is_rarely_split(overrides, site_count):
    """A rate of 5% exceeds this bound with probability 0.02. `benchmarks.staging` measures the rates precisely."""
    assert count_splits(replace(DISEASE, **overrides), site_count) <= 2


def test_two_orders_are_split_in_block_correlated_noise():
    assert count_splits(replace(DISEASE, biomarkers=19, shares=(1, 1), block_correlation=0.5), cohort_count=3) == 3


def test_unequal_subtypes_of_few_biomarkers_are_usually_split():
    disease = Disease("z-scores", 150, 150, 8, (2, 1), correlation=0.2, missing=0.05, ageing=0.3)
    assert count_splits(disease, cohort_count=6) >= 4


@pytest.mark.parametrize(
    ("log_bayes_factor", "p_value", "gain_ratio", "expected"),
    [(5, 0.01, np.nan, True), (5, 0.2, np.nan, False), (-4, 0.01, 1.5, True), (1, 0.01, 0.5, False)],
)
def test_significant_split_needs_bayes_factor_or_held_out_gain(log_bayes_factor, p_value, gain_ratio, expected):
    assert (
        SplitAssessment(evidence.BayesFactorTest(log_bayes_factor, p_value, 99), 0.4, gain_ratio).is_split == expected
    )


def test_small_group_is_not_tested(rng):
    split = evaluate_split(replace(DISEASE, patients=19, shares=(1, 1)).draw(rng)[0], rng)
    assert not split.is_tested
    assert not split.is_split


def test_biomarkers_beyond_those_of_the_subtype_model_do_not_change_the_result(rng):
    sample, _ = replace(DISEASE, course="fixed", patients=20, biomarkers=MAX_SUBTYPE_BIOMARKERS, shifts=(3, 4)).draw(
        rng
    )
    extended = replace(sample, values=np.hstack([sample.values, rng.standard_normal((80, 5))]))
    expected = evaluate_split(sample, rng).test.log_bayes_factor
    assert evaluate_split(extended, rng).test.log_bayes_factor == pytest.approx(expected)
