"""The input validation and tags that the scikit-learn estimators of staging and subtypes share."""

import warnings

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.utils import ClassifierTags, Tags
from sklearn.utils.validation import check_consistent_length, check_is_fitted, column_or_1d, validate_data

from bids_app.core.formatting import format_truncated_list
from bids_app.core.group_labels import CONTROL_GROUP_ALIASES
from bids_app.staging.model import BiomarkerSample, BiomarkerScaler

type GroupLabel = str | int | float | bool

_MIN_BIOMARKER_COUNT = 2


def _describe_labels(labels: np.ndarray) -> str:
    """List the distinct `labels` with their counts. The rarest come first, so that a mistyped one is named."""
    counts = pd.Series(labels).value_counts(ascending=True, dropna=False)
    return ", ".join(f"{label!r} (n={count})" for label, count in counts.head(5).items()) + ", ..." * (len(counts) > 5)


def _resolve_control_label(classes: list[GroupLabel], control_label: GroupLabel | None) -> GroupLabel:
    """Return `control_label` if it is given, else the lower of two numbers, else the string that names controls."""
    if control_label is not None:
        if control_label not in classes:
            raise ValueError(f"control_label={control_label!r} is not one of the labels in y, which are {classes}")
        return control_label
    if not isinstance(classes[0], str):
        return classes[0]
    candidates = [label for label in classes if str(label).casefold() in CONTROL_GROUP_ALIASES]
    if len(candidates) != 1:
        raise ValueError(f"Cannot determine which of the labels {classes} in y marks the controls. Set control_label.")
    return candidates[0]


class ProgressionEstimator(BaseEstimator):
    """An estimator that is fitted to controls and patients. It is no classifier, since it does not predict `y`."""

    n_covariates: int
    control_label: GroupLabel | None

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.target_tags.required = True
        tags.classifier_tags = ClassifierTags(multi_class=False)  # how scikit-learn declares a binary target
        return tags

    def _split_covariates(self, X: np.ndarray, is_patient: np.ndarray) -> BiomarkerSample:
        column_count = X.shape[1] - self.n_covariates
        return BiomarkerSample(X[:, :column_count], X[:, column_count:], is_patient)

    def _validate_training_sample(self, X: ArrayLike, y: ArrayLike) -> BiomarkerSample:
        """Return the usable biomarkers of `X`, and set `classes_`, `control_label_` and `biomarker_indices_`."""
        if self.n_covariates < 0:
            raise ValueError(f"n_covariates must be at least 0, not {self.n_covariates}")
        values, labels = validate_data(
            self,
            X,
            y,
            dtype=float,
            ensure_all_finite="allow-nan",
            ensure_min_samples=2,
            ensure_min_features=self.n_covariates + _MIN_BIOMARKER_COUNT,
        )
        if len(pd.unique(labels)) != 2 or pd.isna(labels).any():
            raise ValueError(
                f"y must hold two classes, the controls and the patients, but holds {_describe_labels(labels)}"
            )
        self.classes_ = np.unique(labels)
        self.control_label_ = _resolve_control_label(self.classes_.tolist(), self.control_label)
        sample = self._split_covariates(values, labels != self.control_label_)

        is_usable = (BiomarkerScaler.fit(sample).scale != 0) & np.isfinite(sample.values[sample.is_patient]).any(0)
        self.biomarker_indices_ = np.flatnonzero(is_usable)
        if is_usable.sum() < _MIN_BIOMARKER_COUNT:
            raise ValueError(
                f"X must have {_MIN_BIOMARKER_COUNT} biomarkers that vary among the controls and have values in the "
                f"patients, but has {is_usable.sum()}"
            )
        if not is_usable.all():
            names = getattr(self, "feature_names_in_", np.arange(values.shape[1]))[np.flatnonzero(~is_usable)]
            warnings.warn(
                "These columns of X are left out, because they are constant among the controls or missing in all "
                f"patients: {format_truncated_list(map(str, names))}",
                stacklevel=3,
            )
        return sample.select_columns(self.biomarker_indices_)

    def _validate_prediction_sample(self, X: ArrayLike, y: ArrayLike | None = None) -> BiomarkerSample:
        """Return the fitted biomarkers of `X`. Without `y`, every row is marked as a patient."""
        check_is_fitted(self, "model_")
        values = validate_data(self, X, dtype=float, ensure_all_finite="allow-nan", reset=False)
        is_patient = np.ones(len(values), bool)
        if y is not None:
            labels = column_or_1d(y)
            check_consistent_length(values, labels)
            is_known = (labels == self.classes_[0]) | (labels == self.classes_[1])
            if not is_known.all():
                raise ValueError(
                    f"y must hold only {self.classes_.tolist()}, but holds {_describe_labels(labels[~is_known])}"
                )
            is_patient = labels != self.control_label_
        return self._split_covariates(values, is_patient).select_columns(self.biomarker_indices_)
