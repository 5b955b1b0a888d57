import numpy as np
import pandas as pd
import pytest
from scipy import stats

from bids_app.simulate.tables import Disease
from bids_app.staging.evidence import BayesFactorTest
from bids_app.staging.split import SplitAssessment
from bids_app.subtypes.events import compute_event_positions
from bids_app.subtypes.inference import get_subtyping_skip_reason, infer_subtypes
from bids_app.subtypes.model import build_subtype_sequence_table


@pytest.fixture(scope="module")
def two_subtype_study():
    """A sample with a covariate, correlated noise and missing values, its ground truth, and the inference result.

    The split is given, since its test misses some such cohorts; `test_split` tests its power.
    """
    rng = np.random.default_rng(0)
    disease = Disease("z-scores", 150, 150, 8, (2, 1), correlation=0.2, missing=0.05, ageing=0.3)
    sample, ground_truth = disease.draw(rng)
    split = SplitAssessment(BayesFactorTest(5, 0.01, 99), 0.4)
    return sample, ground_truth, infer_subtypes(sample, rng, max_subtypes=3, bootstrap_count=30, split=split)


def test_no_third_subtype_is_added(two_subtype_study):
    _, _, result = two_subtype_study
    assert len(result.model.mixture.orders) == 2


def test_subtypes_and_stages_are_recovered(two_subtype_study):
    sample, ground_truth, result = two_subtype_study
    assignments = result.model.assign_subtypes(sample.select_rows(sample.is_patient))
    has_subtype = np.isfinite(assignments.subtype)
    assert np.mean(assignments.subtype[has_subtype] == ground_truth.subtypes[has_subtype] + 1) > 0.8
    assert stats.spearmanr(assignments.stage, ground_truth.stages, nan_policy="omit").statistic > 0.85


def test_bootstrap_intervals_cover_true_positions(two_subtype_study):
    _, ground_truth, result = two_subtype_study
    table = build_subtype_sequence_table(result.model.mixture, result.bootstrap_orders, pd.Index(range(8)))
    event_indices = 3 * table["biomarker"] + table["z"] - 1
    true_positions = compute_event_positions(ground_truth.orders)[table["subtype"] - 1, event_indices] + 1
    assert np.mean((table["bootstrap_low"] <= true_positions) & (true_positions <= table["bootstrap_high"])) > 0.8


def test_skewed_common_factor_is_not_a_subtype(rng):
    sample, _ = Disease("z-scores", 150, 100, 8, correlation=0.5, skewed=True).draw(rng)
    assert len(infer_subtypes(sample, rng, max_subtypes=2, bootstrap_count=1).model.mixture.orders) == 1


@pytest.mark.parametrize(("true_shares", "p_value", "expected_count"), [((1,), 0.01, 2), ((1, 1), 0.3, 1)])
def test_split_test_alone_decides_on_a_second_subtype(rng, true_shares, p_value, expected_count):
    sample, _ = Disease("z-scores", 40, 30, 4, true_shares).draw(rng)
    split = SplitAssessment(BayesFactorTest(5, p_value, 99), 0.4)
    assert len(infer_subtypes(sample, rng, 2, 1, split).model.mixture.orders) == expected_count


def test_small_group_has_one_subtype_and_a_note(rng):
    result = infer_subtypes(Disease("z-scores", 15, 30, 4, (1, 1)).draw(rng)[0], rng, bootstrap_count=2)
    assert len(result.model.mixture.orders) == 1
    assert result.note.code == "subtype_count_limited_by_sample_size"


def test_group_below_minimum_size_is_skipped(rng):
    reason = get_subtyping_skip_reason(Disease("z-scores", 6, 30, 4).draw(rng)[0])
    assert reason.code == "too_few_patients_for_subtyping"
    assert reason.parameters["patient_count"] == 6
