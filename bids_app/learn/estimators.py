"""The ranker and the classifier as scikit-learn estimators."""

from numbers import Integral

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.feature_selection import SelectorMixin
from sklearn.utils import Tags
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_consistent_length, check_is_fitted, column_or_1d, validate_data

from bids_app.core.formatting import format_truncated_list
from bids_app.learn.learners import select_learner
from bids_app.learn.multiclass import count_pairwise_votes, fit_pairwise_models
from bids_app.learn.ranking import compute_fisher_ratios
from bids_app.stats.adjustment import DesignMatrix

_MIN_CLASS_SIZE = 3  # so that every inner training fold has a variance of each class


def _find_varying_columns(features: np.ndarray) -> np.ndarray:
    """Return a mask of the columns with two distinct observed values, or raise `ValueError` if there is none."""
    is_varying = np.fmax.reduce(features) > np.fmin.reduce(features)
    if not is_varying.any():
        raise ValueError("every feature of X is constant or missing; expected at least one that varies")
    return is_varying


def _find_observed_rows(features: np.ndarray) -> np.ndarray:
    return ~np.isnan(features).all(1)


def _encode_labels(y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted classes of `y` and each row's index. Raise `ValueError` if a label looks mistyped."""
    if (is_missing := pd.isna(y)).any():
        raise ValueError(f"y has no label in rows {format_truncated_list(np.flatnonzero(is_missing))}")
    if len(set(y)) > 2:  # any two values are labels, even fractions
        check_classification_targets(y)
    classes, indices, sizes = np.unique(y, return_inverse=True, return_counts=True)
    labels = pd.Series(classes.tolist(), dtype=object)
    if len(labels) < 2:
        raise ValueError(f"y contains only one class, {labels[0]!r}; expected at least two")
    is_variant = labels.map(lambda label: str(label).strip().casefold()).duplicated(keep=False)
    if is_variant.any():
        raise ValueError(
            f"the labels {format_truncated_list(map(repr, labels[is_variant]))} of y differ only in case or spaces; "
            "expected one spelling of each class"
        )
    if sizes.min() < _MIN_CLASS_SIZE:
        raise ValueError(
            f"y has {sizes.min()} sample(s) of class {labels[sizes.argmin()]!r}; expected at least {_MIN_CLASS_SIZE} "
            "of each class. Correct the label if it is mistyped, or remove those rows"
        )
    return classes, indices


class FisherRanker(SelectorMixin, BaseEstimator):
    """Select the features with the highest Fisher ratio; for more than two classes, the largest one-versus-rest ratio.

    A missing value counts as its column's mean, so it favours no class. A constant column is never selected.

    Parameters
    ----------
    k : int or "all"
        The maximum number of features to select.

    Attributes
    ----------
    classes_ : ndarray of shape (class,)
    scores_ : ndarray of shape (feature,)
        The Fisher ratios, with NaN for a constant column.
    """

    def __init__(self, k: int | str = 10) -> None:
        self.k = k

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.target_tags.required = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def fit(self, X: ArrayLike, y: ArrayLike) -> FisherRanker:
        """Score each column of `X` against the class labels `y`."""
        if self.k != "all" and not (isinstance(self.k, Integral) and self.k >= 0):
            raise ValueError(f"expected k to be 'all' or an integer of at least 0; got k={self.k!r}")
        values, labels = validate_data(self, X, y, dtype=float, ensure_all_finite="allow-nan", ensure_min_samples=2)
        is_varying = _find_varying_columns(values)
        is_observed = _find_observed_rows(values[:, is_varying])
        self.classes_, classes = _encode_labels(labels[is_observed])
        features = values[np.ix_(is_observed, is_varying)]
        features = np.where(np.isnan(features), np.nanmean(features, 0), features)
        self.scores_ = np.full(len(is_varying), np.nan)
        self.scores_[is_varying] = compute_fisher_ratios(features, np.unique(classes)[:, None] == classes).max(0)
        return self

    def _get_support_mask(self) -> np.ndarray:
        check_is_fitted(self)
        ranks = pd.Series(self.scores_).rank(ascending=False, method="first").to_numpy()  # NaN has no rank
        return ranks <= (len(ranks) if self.k == "all" else self.k)


class RankedSVM(ClassifierMixin, BaseEstimator):
    """The papers' classifier: covariate adjustment, z-scoring, ranking, and an SVM tuned by inner cross-validation.

    More than two classes are predicted by one-versus-one voting. If `ranking` and `kernel` are both None, this is the
    group level's default learner: an ensemble of a ranked and a dense least-squares SVM.

    Parameters
    ----------
    n_covariates : int
        The number of trailing columns of X that are covariates, to be regressed out of the others.
    pca : bool
        Whether to replace the features with their principal components.
    random_state : int, RandomState or None
        Seed of the inner folds.
    ranking : {"fisher", "relieff", None}
    kernel : {"linear", "rbf", None}

    Attributes
    ----------
    classes_ : ndarray of shape (class,)
    feature_mask_ : ndarray of bool, shape (feature,)
        False for a feature that was constant or missing throughout `fit`, and is left out.
    """

    def __init__(
        self,
        n_covariates: int = 0,
        pca: bool = False,
        random_state: int | np.random.RandomState | None = 0,
        ranking: str | None = "fisher",
        kernel: str | None = "linear",
    ) -> None:
        self.ranking = ranking
        self.kernel = kernel
        self.n_covariates = n_covariates
        self.pca = pca
        self.random_state = random_state

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def _validate_parameters(self, column_count: int) -> None:
        if not (isinstance(self.n_covariates, Integral) and 0 <= self.n_covariates < column_count):
            raise ValueError(
                f"expected n_covariates to be an integer from 0 to {column_count - 1}, since X has {column_count} "
                f"columns; got n_covariates={self.n_covariates!r}"
            )
        if self.ranking not in ("fisher", "relieff", None) or self.kernel not in ("linear", "rbf", None):
            raise ValueError(
                "expected ranking to be 'fisher', 'relieff' or None, and kernel to be 'linear', 'rbf' or None; "
                f"got ranking={self.ranking!r} and kernel={self.kernel!r}"
            )

    def _build_design(self, values: np.ndarray) -> DesignMatrix:
        features, covariates = np.hsplit(values, [len(self.feature_mask_)])
        features = np.ascontiguousarray(features[:, self.feature_mask_])
        return DesignMatrix(features, covariates, (slice(0, features.shape[1]),) if self.pca else ())

    def fit(self, X: ArrayLike, y: ArrayLike) -> RankedSVM:
        """Fit to the class labels `y`, without the constant columns of `X` and its rows that have no feature."""
        values, labels = validate_data(self, X, y, dtype=float, ensure_all_finite="allow-nan", ensure_min_samples=2)
        self._validate_parameters(values.shape[1])
        self.feature_mask_ = _find_varying_columns(values[:, : values.shape[1] - self.n_covariates])
        design = self._build_design(values)
        is_observed = _find_observed_rows(design.table)
        self.classes_, classes = _encode_labels(labels[is_observed])
        rng = np.random.default_rng(self.random_state)
        learner = select_learner(self.ranking, self.kernel)
        self.models_ = fit_pairwise_models(design.select_rows(is_observed), classes, rng, learner)
        return self

    def decision_function(self, X: ArrayLike) -> np.ndarray:
        """Return decision values, positive for the second of two classes; for more classes, the votes of each.

        A row that has no feature gets NaN.
        """
        check_is_fitted(self)
        design = self._build_design(validate_data(self, X, dtype=float, ensure_all_finite="allow-nan", reset=False))
        pairwise = np.array([model.compute_decisions(design) for model in self.models_])
        decisions = pairwise[0] if len(self.classes_) == 2 else count_pairwise_votes(pairwise, len(self.classes_)).T
        decisions[~_find_observed_rows(design.table)] = np.nan
        return decisions

    def _predict_observed_rows(self, X: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        """Return a mask of the rows of `X` that have a feature, and the classes of those rows."""
        decisions = self.decision_function(X)
        scores = np.column_stack([-decisions, decisions]) if decisions.ndim == 1 else decisions
        is_observed = _find_observed_rows(scores)
        return is_observed, self.classes_[scores[is_observed].argmax(1)]

    def predict(self, X: ArrayLike) -> np.ndarray:
        """Return each row's class. A row that has no feature gets NaN, which makes the dtype float or object."""
        is_observed, classes = self._predict_observed_rows(X)
        if is_observed.all():
            return classes
        predictions = np.full(len(is_observed), np.nan, float if classes.dtype.kind in "iuf" else object)
        predictions[is_observed] = classes
        return predictions

    def score(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """Return the accuracy, which is not balanced, over the rows of `X` that have a feature."""
        is_observed, classes = self._predict_observed_rows(X)
        check_consistent_length(is_observed, y, sample_weight)
        weights = None if sample_weight is None else np.asarray(sample_weight)[is_observed]
        return float(np.average(column_or_1d(y)[is_observed] == classes, weights=weights))
