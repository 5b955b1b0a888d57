from types import SimpleNamespace

import numpy as np
import pytest

from bids_app.simulate.tables import Disease, EventProgressionSimulator
from bids_app.staging import uncertainty
from bids_app.staging.model import select_significant_biomarkers


@pytest.fixture(scope="module")
def null_study():
    """The bootstrap and the cross-validation of a study with no disease effect."""
    rng = np.random.default_rng(0)
    sample, _, _ = EventProgressionSimulator(60, 60, 8, shifts=(0, 0)).draw(rng)
    return SimpleNamespace(
        bootstrap_orders=uncertainty.bootstrap_orders(sample, rng, use_kde=True, bootstrap_count=40),
        cross_validation=uncertainty.cross_validate_event_model(
            sample, np.arange(8), reselect_biomarkers=True, rng=rng, use_kde=True
        ),
    )


def test_null_study_has_wide_position_intervals(null_study):
    low, high = uncertainty.compute_position_intervals(null_study.bootstrap_orders)
    assert np.mean(high - low) > 4


def test_null_study_has_chance_accuracy(null_study):
    assert null_study.cross_validation.metrics.ci_low < 0.5


@pytest.fixture
def small_sample(rng):
    return Disease(patients=20, controls=30, biomarkers=10, missing=0.1).draw(rng)[0]


def test_lenient_bootstrap_reselects_biomarkers(small_sample, rng):
    columns = select_significant_biomarkers(small_sample, rule="lenient")
    result = uncertainty.bootstrap_event_model(small_sample, columns, "lenient", rng, use_kde=True, bootstrap_count=15)
    assert (np.sort(result.orders) == np.arange(len(columns))).all()
    assert ((result.selection_frequency > 0) & (result.selection_frequency < 1)).any()


def test_bonferroni_bootstrap_uses_fixed_biomarkers(small_sample):
    columns = select_significant_biomarkers(small_sample, rule="lenient")
    actual = uncertainty.bootstrap_event_model(
        small_sample, columns, "bonferroni", np.random.default_rng(1), use_kde=True, bootstrap_count=3
    )
    expected = uncertainty.bootstrap_orders(
        small_sample.select_columns(columns), np.random.default_rng(1), use_kde=True, bootstrap_count=3
    )
    np.testing.assert_array_equal(actual.orders, expected)
