"""The scikit-learn interface of subtype and stage inference."""

from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from bids_app.staging.estimator_base import GroupLabel, ProgressionEstimator
from bids_app.staging.selection import has_enough_biomarkers
from bids_app.staging.uncertainty import ORDER_BOOTSTRAP_COUNT
from bids_app.subtypes import MAX_SUBTYPES
from bids_app.subtypes.inference import infer_subtypes
from bids_app.subtypes.model import SubtypeAssignments, compute_subtype_positional_variance


class SubtypeStageModel(ProgressionEstimator):
    """Estimate the subtypes of a disease, and assign a subtype and a stage to each row of `X`.

    NaN in `X` is a missing value. A column that is constant among the controls is left out, with a warning.

    Parameters
    ----------
    max_subtypes : int
        The largest number of subtypes to evaluate.
    n_covariates : int
        The last `n_covariates` columns of `X` are regressed out of the others, with slopes fitted on the controls.
    n_bootstraps : int
        Number of resamples for `positional_variance_`.
    random_state : int
    control_label : str, int or bool, optional
        The label of the controls in `y`. By default it is the lower of two numbers or booleans, or the string that the
        command line would recognise, such as "control" or "HC".

    Attributes
    ----------
    classes_ : ndarray of shape (2,)
        The sorted labels of `y`.
    control_label_ : str, int or bool
        The one of `classes_` that marks the controls.
    biomarker_indices_ : ndarray of shape (biomarker,)
        The columns that the model uses.
    n_subtypes_ : int
        The number of subtypes that the data support.
    note_ : str
        What limited `n_subtypes_`; empty if nothing did.
    orders_ : ndarray of shape (subtype, position)
        Column indices. A column's first occurrence is its event at z = 1, its second that at z = 2, and so on.
    shares_ : ndarray of shape (subtype,)
        The mixture weights.
    split_ : SplitAssessment
        The test of two orders against one, which decides whether there is more than one subtype.
    held_out_ : HeldOutLikelihood
        The cross-validated likelihood of each number of subtypes from two, if there is more than one.
    positional_variance_ : ndarray of shape (subtype, event, position)
        Bootstrap frequency of each event at each position. Events are indexed by biomarker, then by z.
    """

    def __init__(
        self,
        max_subtypes: int = MAX_SUBTYPES,
        n_covariates: int = 0,
        n_bootstraps: int = ORDER_BOOTSTRAP_COUNT,
        random_state: int = 0,
        control_label: GroupLabel | None = None,
    ) -> None:
        self.max_subtypes = max_subtypes
        self.n_covariates = n_covariates
        self.n_bootstraps = n_bootstraps
        self.random_state = random_state
        self.control_label = control_label

    def _assign_subtypes(self, X: ArrayLike) -> SubtypeAssignments:
        sample = self._validate_prediction_sample(X)
        return self.model_.assign_subtypes(sample)

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Select the number of subtypes and fit their orders. `y` has two labels: controls and patients."""
        if min(self.max_subtypes, self.n_bootstraps) < 1:
            raise ValueError(
                f"max_subtypes and n_bootstraps must be at least 1, not {self.max_subtypes} and {self.n_bootstraps}"
            )
        sample = self._validate_training_sample(X, y)
        rng = np.random.default_rng(self.random_state)
        result = infer_subtypes(sample, rng, self.max_subtypes, self.n_bootstraps)
        self.model_ = result.model
        self.orders_ = self.biomarker_indices_[result.model.mixture.orders]
        self.shares_ = result.model.mixture.mixture_weights
        self.n_subtypes_ = len(self.orders_)
        self.split_ = result.split
        self.held_out_ = result.held_out_likelihood
        self.note_ = str(result.note) if result.note else ""
        self.positional_variance_ = compute_subtype_positional_variance(result.bootstrap_orders)
        return self

    def predict(self, X: ArrayLike) -> np.ndarray:
        """Return each row's subtype, as an index into `orders_`, or -1 if it has none."""
        return np.nan_to_num(self._assign_subtypes(X).subtype).astype(int) - 1

    def predict_proba(self, X: ArrayLike) -> np.ndarray:
        """Return (row, subtype): posterior probabilities, or NaN for a row with fewer than half of the biomarkers."""
        return self._assign_subtypes(X).probabilities

    def predict_stage(self, X: ArrayLike) -> np.ndarray:
        """Return each row's stage, or NaN if it has fewer than half of the biomarkers."""
        return self._assign_subtypes(X).stage

    def score(self, X: ArrayLike, y: ArrayLike | None = None) -> float:
        """Return the mean log likelihood of the rows that have a stage, or of their patients if `y` is given."""
        sample = self._validate_prediction_sample(X, y)
        patients = sample.select_rows(sample.is_patient & has_enough_biomarkers(sample.values))
        if not len(patients.values):
            raise ValueError("X has no patient with at least half of the biomarkers")
        return float(self.model_.mixture.compute_log_likelihoods(self.model_.scaler.transform(patients)).mean())
