import numpy as np
import pytest

from bids_app.simulate.tables import Disease
from bids_app.staging.evidence import BayesFactorTest
from bids_app.staging.split import SplitAssessment
from bids_app.staging.verdict import SequenceAssessment, classify_sequence_evidence, evaluate_event_sequence
from bids_app.subtypes.split import evaluate_split

SIGNIFICANT = BayesFactorTest(20, 0.01, 99)
NOT_SIGNIFICANT = BayesFactorTest(20, 0.3, 33)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({}, "sequence"),
        ({"course": "fixed"}, "no-sequence"),
        ({"course": "together"}, "no-sequence"),
        ({"shifts": (0, 0)}, "no-sequence"),
        ({"shares": (1, 1)}, "subtypes"),
        ({"patients": 8}, "uncertain"),
    ],
)
def test_verdict_matches_simulated_course(rng, overrides, expected):
    study = {"patients": 80, "biomarkers": 10, "shifts": (1.5, 3.5), "correlation": 0.3, "missing": 0.05, "ageing": 0.3}
    sample, _ = Disease(**study | overrides).draw(rng)
    assert evaluate_event_sequence(sample, np.arange(10), 0.3, rng, evaluate_split(sample, rng)).verdict == expected


@pytest.mark.parametrize(
    ("order_test", "split", "range_width", "expected"),
    [
        (SIGNIFICANT, SplitAssessment(NOT_SIGNIFICANT, 0.4), 0.3, "sequence"),
        (SIGNIFICANT, SplitAssessment(), 0.8, "uncertain"),
        (NOT_SIGNIFICANT, SplitAssessment(NOT_SIGNIFICANT, 0.4), 0.3, "uncertain"),
        (SIGNIFICANT, SplitAssessment(SIGNIFICANT, 0.4), 0.3, "subtypes"),
    ],
)
def test_sequence_verdict_requires_significance_and_narrow_intervals(order_test, split, range_width, expected):
    assert classify_sequence_evidence(order_test, split, 80, range_width)[0] == expected


def test_to_dict_has_the_documented_keys_and_formats_the_reason():
    split = SplitAssessment(NOT_SIGNIFICANT, 0.4)
    verdict, reason = classify_sequence_evidence(SIGNIFICANT, split, 80, 0.3)
    actual = SequenceAssessment(verdict, reason, 80, SIGNIFICANT, split, 0.3).to_dict()
    assert list(actual) == [
        "verdict",
        "reason",
        "patients",
        "order",
        "subtypes",
        "rarer_share",
        "gain_ratio",
        "range_width",
    ]
    assert actual["reason"] == str(reason)


def test_p_value_at_the_floor_of_its_simulations_is_a_bound():
    assert SIGNIFICANT.format_p_value() == "p ≤ 0.010"
    assert NOT_SIGNIFICANT.format_p_value() == "p = 0.30"
