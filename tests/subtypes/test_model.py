import numpy as np
import pandas as pd

from bids_app.staging.model import BiomarkerSample
from bids_app.subtypes.likelihood import SubtypeMixture
from bids_app.subtypes.model import SubtypeAssignments, compute_subtype_stability, is_standardised
from tests.support.z_score_model import EVENTS


def test_assignments_are_missing_at_end_stages_and_for_sparse_visits():
    orders = np.array([EVENTS.biomarker_indices, EVENTS.biomarker_indices[::-1]])
    scores = np.array([[-1, -1, -1], [6, 3, 4], [0.5, 1, 2.5], [2, np.nan, np.nan]])
    assignments = SubtypeAssignments.from_scores(SubtypeMixture(EVENTS, orders, np.full(2, 0.5), np.eye(3)), scores)
    np.testing.assert_array_equal(assignments.subtype, [np.nan, np.nan, 2, np.nan])
    np.testing.assert_array_equal(assignments.stage[[0, 1, 3]], [0, 6, np.nan])
    assert assignments.to_table(pd.RangeIndex(4))["subtype"].count() == 1


def test_is_standardised_rejects_shifted_and_scaled_values(rng):
    z_scores = rng.standard_normal((200, 6))
    is_patient = np.arange(200) >= 100
    actual = [
        is_standardised(BiomarkerSample(values, z_scores[:, :0], is_patient))
        for values in (z_scores, z_scores + 0.5, 1.5 * z_scores)
    ]
    assert actual == [True, False, False]


def make_visits(first_subtypes, last_subtypes):
    index = pd.MultiIndex.from_product([range(len(first_subtypes)), ["a", "b"]])
    subtypes = np.column_stack([first_subtypes, last_subtypes]).ravel()
    return pd.DataFrame({"subtype": subtypes, "order": [0, 1] * len(first_subtypes)}, index)


def test_stability_is_significant_for_perfect_agreement(rng):
    stability = compute_subtype_stability(make_visits([1, 2] * 8 + [1], [1, 2] * 8 + [np.nan]), rng)
    assert (stability.people, stability.kept, stability.chance) == (16, 16, 0.5)
    assert stability.p_value < 0.001


def test_stability_is_not_significant_for_a_single_subtype(rng):
    assert compute_subtype_stability(make_visits([1] * 16, [1] * 16), rng).p_value == 1


def test_stability_excludes_participants_with_one_subtyped_visit(rng):
    assert compute_subtype_stability(make_visits([1], [np.nan]), rng).people == 0
