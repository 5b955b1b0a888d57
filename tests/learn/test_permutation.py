import numpy as np
import pytest

from bids_app.learn.permutation import FreedmanLaneData, compute_ridge_null_distribution
from bids_app.learn.ridge_learner import NestedCvLayout, RidgeLearner
from bids_app.learn.validation import make_outer_folds
from bids_app.stats.metrics import compute_permutation_p_value
from tests.support.designs import simulate_confounded_design


def run_permutation_test(design, is_patient, rng, permutation_count):
    """Return the held-out predictions, and the observed and permuted accuracies."""
    splits = make_outer_folds(is_patient, rng, 1)
    layout = NestedCvLayout.from_folds(design, is_patient, splits, 5, 0)
    feature_set = FreedmanLaneData.from_confounds(design, np.arange(len(design)), layout)
    accuracies = compute_ridge_null_distribution(
        [feature_set], is_patient, design.weights, design.sites, permutation_count, rng
    )
    return RidgeLearner().cross_validate(design, is_patient, splits, 0), accuracies[:, -1]


@pytest.mark.parametrize("missing_fraction", [0, 0.3])
def test_confounded_groups_without_effect_are_classified_at_chance(rng, missing_fraction):
    runs = [
        run_permutation_test(*simulate_confounded_design(rng, missing_fraction=missing_fraction), rng, 19)[1]
        for _ in range(60)
    ]
    assert np.mean([accuracies[0] for accuracies in runs]) == pytest.approx(0.49, abs=0.04)
    assert np.mean([compute_permutation_p_value(accuracies) <= 0.1 for accuracies in runs]) <= 0.2


@pytest.fixture(scope="module", params=[12, 150], ids="{} features".format)
def disease_result(request):
    rng = np.random.default_rng(0)
    return run_permutation_test(*simulate_confounded_design(rng, 2, request.param), rng, 99)


def test_observed_statistic_is_reported_accuracy(disease_result):
    predictions, accuracies = disease_result
    assert accuracies[0] == pytest.approx(predictions.balanced_accuracy)


def test_simulated_disease_is_detected_in_affected_features(disease_result):
    predictions, accuracies = disease_result
    assert predictions.balanced_accuracy > 0.8
    assert compute_permutation_p_value(accuracies) == 0.01
    assert predictions.selection_frequency[:3].mean() > 0.7


def test_permutations_stop_in_first_batch_with_30_exceedances(rng):
    for _ in range(3):
        _, accuracies = run_permutation_test(*simulate_confounded_design(rng), rng, 999)
        is_exceedance = accuracies[1:] >= accuracies[0]
        assert is_exceedance[:-32].sum() < 30 <= is_exceedance.sum()
