"""The scikit-learn interface of the event-based model."""

from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.metrics import balanced_accuracy_score

from bids_app.staging import sequence
from bids_app.staging.estimator_base import GroupLabel, ProgressionEstimator
from bids_app.staging.model import EventSequenceModel
from bids_app.staging.selection import has_enough_biomarkers
from bids_app.staging.uncertainty import find_optimal_stage_threshold


class EventBasedModel(ProgressionEstimator):
    """Estimate the order in which the columns of `X` become abnormal, and assign a stage to each row.

    NaN in `X` is a missing value. A column that is constant among the controls is left out, with a warning.

    Parameters
    ----------
    mixture : {"kde", "gaussian"}
        The form of each biomarker's normal and abnormal densities.
    n_covariates : int
        The last `n_covariates` columns of `X` are regressed out of the others, with slopes fitted on the controls.
    n_samples : int
        Number of MCMC sweeps for `positional_variance_`.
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
    order_ : ndarray of shape (position,)
        Column indices from the first event to the last, sorted by posterior mean position.
    likeliest_order_ : ndarray of shape (position,)
        The maximum-likelihood order.
    positional_variance_ : ndarray of shape (column, position)
        Posterior probability of each column at each position. It is 0 for a column that is left out.
    threshold_ : int
        The stage from which `score` counts a row as a patient. It has the best balanced accuracy in the training data.
    """

    def __init__(
        self,
        mixture: str = "kde",
        n_covariates: int = 0,
        n_samples: int = 2000,
        random_state: int = 0,
        control_label: GroupLabel | None = None,
    ) -> None:
        self.mixture = mixture
        self.n_covariates = n_covariates
        self.n_samples = n_samples
        self.random_state = random_state
        self.control_label = control_label

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Fit the order and the densities. `y` has two labels, for the controls and the patients."""
        if self.mixture not in ("kde", "gaussian"):
            raise ValueError(f"mixture must be 'kde' or 'gaussian', not {self.mixture!r}")
        if self.n_samples < 1:
            raise ValueError(f"n_samples must be at least 1, not {self.n_samples}")
        sample = self._validate_training_sample(X, y)
        biomarker_count = sample.values.shape[1]
        if biomarker_count > sequence.MAX_STAGING_BIOMARKERS:
            raise ValueError(
                f"X must have at most {sequence.MAX_STAGING_BIOMARKERS} biomarkers, but has {biomarker_count}"
            )
        rng = np.random.default_rng(self.random_state)
        self.model_ = EventSequenceModel.fit(sample, rng, use_kde=self.mixture == "kde")
        likeliest_order, order_draws = self.model_.sample_order_posterior(sample, self.n_samples, rng)
        self.order_ = self.biomarker_indices_[self.model_.order]
        self.likeliest_order_ = self.biomarker_indices_[likeliest_order]
        self.positional_variance_ = np.zeros((self.n_features_in_ - self.n_covariates, biomarker_count))
        self.positional_variance_[self.biomarker_indices_] = sequence.compute_positional_variance(order_draws)
        staged = sample.select_rows(has_enough_biomarkers(sample.values))
        if len(np.unique(staged.is_patient)) < 2:
            raise ValueError("X must have a control and a patient with at least half of the biomarkers")
        self.threshold_ = find_optimal_stage_threshold(self.model_.predict_stages(staged), staged.is_patient)
        return self

    def predict_proba(self, X: ArrayLike) -> np.ndarray:
        """Return (row, stage): posterior probabilities, or NaN for a row with fewer than half of the biomarkers.

        The columns are the stages from 0 to the number of biomarkers, and not `classes_`.
        """
        sample = self._validate_prediction_sample(X)
        return np.where(
            has_enough_biomarkers(sample.values)[:, None], self.model_.predict_stage_posterior(sample), np.nan
        )

    def predict(self, X: ArrayLike) -> np.ndarray:
        """Return each row's most probable stage, or NaN, which makes the dtype float, if it lacks most biomarkers."""
        posterior = self.predict_proba(X)
        is_unstaged = np.isnan(posterior[:, 0])
        return np.where(is_unstaged, np.nan, posterior.argmax(1)) if is_unstaged.any() else posterior.argmax(1)

    def score(self, X: ArrayLike, y: ArrayLike) -> float:
        """Return the balanced accuracy of `stage >= threshold_` as a test for patients, over the rows with a stage."""
        sample = self._validate_prediction_sample(X, y)
        staged = sample.select_rows(has_enough_biomarkers(sample.values))
        if not len(staged.values):
            raise ValueError("X has no row with at least half of the biomarkers")
        return float(balanced_accuracy_score(staged.is_patient, self.model_.predict_stages(staged) >= self.threshold_))
