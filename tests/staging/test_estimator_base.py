"""The conventions that `EventBasedModel` and `SubtypeStageModel` share."""

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone, is_classifier
from sklearn.utils import get_tags
from sklearn.utils.estimator_checks import parametrize_with_checks

from bids_app.simulate.tables import Disease
from bids_app.staging.estimator import EventBasedModel
from bids_app.subtypes.estimator import SubtypeStageModel

ESTIMATORS = [EventBasedModel(n_samples=5), SubtypeStageModel(max_subtypes=1, n_bootstraps=1)]
SAMPLE, _ = Disease("z-scores", 30, 20, 4).draw(np.random.default_rng(0))


@pytest.fixture(scope="module", params=ESTIMATORS, ids=lambda estimator: type(estimator).__name__)
def fitted(request):
    return clone(request.param).fit(SAMPLE.values, SAMPLE.is_patient)


def predict_stages(estimator, values):
    return getattr(estimator, "predict_stage", estimator.predict)(values)


@parametrize_with_checks(ESTIMATORS)
def test_estimator_passes_scikit_learn_check(estimator, check):
    check(estimator)


def test_tags_declare_missing_values_and_a_required_target(fitted):
    assert get_tags(fitted).input_tags.allow_nan
    assert get_tags(fitted).target_tags.required
    assert not is_classifier(fitted)


@pytest.mark.parametrize(
    ("control", "patient", "control_label"), [("control", "PSP", None), (1, 2, None), (2, 1, 2), ("b", "a", "b")]
)
def test_any_two_labels_give_the_same_model(fitted, control, patient, control_label):
    labels = np.where(SAMPLE.is_patient, patient, control)
    actual = clone(fitted).set_params(control_label=control_label).fit(SAMPLE.values, pd.Series(labels))
    assert actual.classes_.tolist() == sorted([control, patient])
    assert actual.control_label_ == control
    np.testing.assert_array_equal(predict_stages(actual, SAMPLE.values), predict_stages(fitted, SAMPLE.values))
    assert actual.score(SAMPLE.values, labels) == fitted.score(SAMPLE.values, SAMPLE.is_patient)


@pytest.mark.parametrize(
    ("labels", "expected_error"),
    [
        (["control"] * 20 + ["PSP"] * 29 + ["PPS"], r"'PPS' \(n=1\)"),
        (["PSP"] * 50, r"two classes.*'PSP' \(n=50\)"),
        (["CBS"] * 20 + ["PSP"] * 30, "control_label"),
    ],
)
def test_fit_rejects_labels_by_name(fitted, labels, expected_error):
    with pytest.raises(ValueError, match=expected_error):
        clone(fitted).fit(SAMPLE.values, labels)


def test_score_rejects_unknown_label_by_name(fitted):
    with pytest.raises(ValueError, match="'PSP'"):
        fitted.score(SAMPLE.values, ["PSP"] * 50)


def test_row_of_nan_has_no_stage_and_is_not_scored(fitted):
    values = np.vstack([SAMPLE.values, np.full(4, np.nan)])
    assert np.flatnonzero(np.isnan(predict_stages(fitted, values))).tolist() == [50]
    assert np.isnan(fitted.predict_proba(values)[-1]).all()
    assert not fitted.predict(values)[-1] >= 0
    expected = fitted.score(SAMPLE.values, SAMPLE.is_patient)
    assert fitted.score(values, np.append(SAMPLE.is_patient, True)) == pytest.approx(expected)


@pytest.mark.parametrize("constant", [0, 7.3, np.nan])
def test_constant_column_is_left_out(fitted, constant):
    table = pd.DataFrame(np.insert(SAMPLE.values, 0, constant, axis=1), columns=["constant", *"abcd"])
    with pytest.warns(UserWarning, match="patients: constant$"):
        actual = clone(fitted).fit(table, SAMPLE.is_patient)
    order_attribute = "order_" if isinstance(fitted, EventBasedModel) else "orders_"
    np.testing.assert_array_equal(getattr(actual, order_attribute), getattr(fitted, order_attribute) + 1)
    np.testing.assert_array_equal(predict_stages(actual, table), predict_stages(fitted, SAMPLE.values))
