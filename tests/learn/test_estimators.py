import numpy as np
import pandas as pd
import pytest
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.svm import SVC
from sklearn.utils.estimator_checks import parametrize_with_checks

from bids_app.learn.estimators import FisherRanker, RankedSVM

pytestmark = pytest.mark.filterwarnings("ignore")


@parametrize_with_checks([RankedSVM(), FisherRanker(k=1)])
def test_estimator_passes_scikit_learn_check(estimator, check):
    check(estimator)


@pytest.mark.parametrize(
    "estimator",
    [RankedSVM(), RankedSVM(ranking=None, kernel=None), make_pipeline(FisherRanker(2), SVC())],
    ids=["svm", "ridge", "ranker"],
)
def test_estimator_classifies_three_classes_in_cross_val_score(rng, estimator):
    labels = np.repeat(["a", "b", "c"], 15)
    values = rng.standard_normal((45, 20))
    values[labels == "b", 0] += 4
    values[labels == "c", 1] += 4
    assert cross_val_score(estimator, values, labels).mean() > 0.85


@pytest.fixture
def sample(rng):
    """Six features of 20 controls and then 20 patients, in whom feature 0 is 5 SD higher, and their labels."""
    values = rng.standard_normal((40, 6))
    values[20:, 0] += 5
    return values, np.repeat(["control", "PSP"], 20).astype(object)


LABEL_PAIRS = [("control", "PSP"), (False, True), (7, -1), (0.5, 1.5)]


@pytest.mark.parametrize("label_pair", LABEL_PAIRS)
def test_ranked_svm_accepts_any_two_labels(sample, label_pair):
    values, _ = sample
    labels = np.repeat(label_pair, 20)
    model = RankedSVM().fit(values, labels)
    assert model.classes_.tolist() == sorted(label_pair)
    assert model.predict(values).dtype == labels.dtype
    assert model.score(values, labels) > 0.9
    np.testing.assert_array_equal(model.decision_function(values) > 0, model.predict(values) == model.classes_[1])


@pytest.mark.parametrize("label_pair", LABEL_PAIRS)
def test_row_without_features_gets_no_class(sample, label_pair):
    values, _ = sample
    labels = np.repeat(label_pair, 20)
    model = RankedSVM(n_covariates=1).fit(values, labels)
    expected = model.predict(values)
    values[0, :-1] = np.nan  # only its covariate is left
    actual = model.predict(values)
    assert pd.isna(actual[0])
    assert np.isnan(model.decision_function(values)[0])
    assert actual[1:].tolist() == expected[1:].tolist()
    assert model.score(values, labels) == np.mean(expected[1:] == labels[1:])


def test_row_without_features_gets_no_class_of_three(sample):
    values, labels = sample
    labels[:10] = "MSA"
    assert pd.isna(RankedSVM().fit(values, labels).predict(np.full((1, 6), np.nan))).all()


def test_training_row_without_features_does_not_affect_fit(sample):
    values, labels = sample
    expected = RankedSVM().fit(values[1:], labels[1:]).decision_function(values[1:])
    values[0] = np.nan
    np.testing.assert_allclose(RankedSVM().fit(values, labels).decision_function(values[1:]), expected)


@pytest.mark.parametrize("estimator", [RankedSVM(), FisherRanker()], ids=["svm", "ranker"])
@pytest.mark.parametrize(
    ("label", "row_count", "expected"),
    [("PPS", 1, "'PPS'"), ("PPS", 2, "'PPS'"), ("psp ", 6, "'psp '"), (None, 1, "rows 39")],
)
def test_mistyped_label_is_refused_by_name(sample, estimator, label, row_count, expected):
    values, labels = sample
    labels[-row_count:] = label
    with pytest.raises(ValueError, match=expected):
        estimator.fit(values, labels)


@pytest.mark.parametrize("constant", [0.1, np.nan])
@pytest.mark.parametrize("parameters", [{}, {"pca": True}, {"ranking": None, "kernel": None}])
def test_ranked_svm_leaves_out_constant_column(sample, constant, parameters):
    values, labels = sample
    expected = RankedSVM(**parameters).fit(values, labels).decision_function(values)
    model = RankedSVM(**parameters).fit(np.insert(values, 0, constant, axis=1), labels)
    np.testing.assert_allclose(model.decision_function(np.insert(values, 0, 99, axis=1)), expected)


@pytest.mark.parametrize("k", [7, "all"])
def test_fisher_ranker_never_selects_constant_column(sample, k):
    values, labels = sample
    values[:, 2] = 0.1
    values[:, 4] = np.nan
    assert FisherRanker(k).fit(values, labels).get_support(indices=True).tolist() == [0, 1, 3, 5]


def test_fisher_ranker_accepts_missing_values(sample):
    values, labels = sample
    values[::5, 0] = np.nan
    values[:20, 1] = np.nan  # observed in one class only
    np.testing.assert_array_equal(FisherRanker(1).fit_transform(values, labels), values[:, :1])


@pytest.mark.parametrize(
    ("estimator", "expected"),
    [
        (RankedSVM(n_covariates=-1), "n_covariates=-1"),
        (RankedSVM(n_covariates=6), "n_covariates=6"),
        (RankedSVM(kernel="poly"), "kernel='poly'"),
        (FisherRanker(k=0.5), r"k=0\.5"),
    ],
)
def test_invalid_parameter_is_refused_by_name(sample, estimator, expected):
    with pytest.raises(ValueError, match=expected):
        estimator.fit(*sample)


def test_ranked_svm_accepts_random_state_instance(sample):
    assert RankedSVM(random_state=np.random.RandomState(0)).fit(*sample).score(*sample) > 0.9
