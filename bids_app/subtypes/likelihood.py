"""The likelihood of the z-score model: Gaussian noise around the trajectories, with a uniform prior on stages."""

from dataclasses import dataclass

import numpy as np

from bids_app.staging.noise import pad_covariances
from bids_app.subtypes.events import ZScoreEvents


def compute_logsumexp(log_values: np.ndarray) -> np.ndarray:
    """Return `scipy.special.logsumexp(log_values, axis=-1)`, several times faster."""
    max_values = log_values.max(-1)
    return max_values + np.log(np.exp(log_values - max_values[..., None]).sum(-1))


def compute_observed_precisions(is_observed: np.ndarray, covariance: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Invert the submatrix of `covariance` that each row of `is_observed` selects.

    Return the precisions, as (row, biomarker, biomarker) with zeros for missing biomarkers, and the log determinants
    of the submatrices.
    """
    padded_covariances = pad_covariances(is_observed, covariance)
    return np.linalg.inv(padded_covariances) * is_observed[:, None, :], np.linalg.slogdet(padded_covariances)[1]


@dataclass(frozen=True, eq=False)
class GaussianObservations:
    """The terms of the scores' Gaussian density that do not depend on the order. Missing values are marginalised."""

    precision_weighted_scores: np.ndarray  # (visit, biomarker): the scores times the precision of the observed ones
    squared_norms: np.ndarray  # (visit,): squared Mahalanobis distance from zero
    log_determinants: np.ndarray  # (visit,): of the covariance of the observed scores
    observed_counts: np.ndarray  # (visit,)
    precisions: np.ndarray  # (missingness pattern, biomarker, biomarker), with zeros for missing biomarkers
    pattern_indices: np.ndarray  # (visit,): index into `precisions`

    @classmethod
    def from_scores(cls, scores: np.ndarray, covariance: np.ndarray) -> GaussianObservations:
        """Precompute the terms for (visit, biomarker) `scores`, with one inversion per missingness pattern."""
        is_observed = np.isfinite(scores)
        values = np.nan_to_num(scores)
        _, first_rows, pattern_indices = np.unique(
            np.packbits(is_observed, axis=1), return_index=True, return_inverse=True, axis=0
        )
        precisions, log_determinants = compute_observed_precisions(is_observed[first_rows], covariance)
        weighted_scores = np.empty(values.shape)
        for pattern, precision in enumerate(precisions):
            weighted_scores[pattern_indices == pattern] = values[pattern_indices == pattern] @ precision
        return cls(
            weighted_scores,
            (weighted_scores * values).sum(1),
            log_determinants[pattern_indices],
            is_observed.sum(1),
            precisions,
            pattern_indices,
        )

    def compute_squared_distances(self, trajectories: np.ndarray) -> np.ndarray:
        """Return (visit, state): squared Mahalanobis distances from `trajectories`, which is (biomarker, state)."""
        trajectory_norms = (self.precisions @ trajectories * trajectories).sum(1)
        return (
            self.squared_norms[:, None]
            - 2 * self.precision_weighted_scores @ trajectories
            + trajectory_norms[self.pattern_indices]
        )

    def compute_log_densities(self, trajectories: np.ndarray) -> np.ndarray:
        """Return (visit, state): Gaussian log densities around `trajectories`, which is (biomarker, state)."""
        return -0.5 * (
            self.compute_squared_distances(trajectories)
            + (self.log_determinants + self.observed_counts * np.log(2 * np.pi))[:, None]
        )


@dataclass(frozen=True, eq=False)
class SubtypeMixture:
    """A mixture of event orders with a common noise covariance. Its methods take (visit, biomarker) z-scores."""

    events: ZScoreEvents
    orders: np.ndarray  # (subtype, position): the biomarker that reaches its next z threshold
    mixture_weights: np.ndarray  # (subtype,)
    covariance: np.ndarray  # (biomarker, biomarker); the identity gives the model of Young 2018

    def compute_log_joint(self, scores: np.ndarray) -> np.ndarray:
        """Return (visit, subtype, stage): the joint log probability of the state and the scores."""
        log_densities = GaussianObservations.from_scores(scores, self.covariance).compute_log_densities(
            self.events.compute_trajectories(self.orders)
        )
        stage_count = self.orders.shape[1] + 1
        log_prior = np.log(self.mixture_weights / stage_count)[:, None]
        return log_densities.reshape(len(scores), len(self.orders), stage_count) + log_prior

    def compute_log_likelihoods(self, scores: np.ndarray) -> np.ndarray:
        """Return the log likelihood of each visit, marginalised over subtype and stage."""
        return compute_logsumexp(self.compute_log_joint(scores).reshape(len(scores), -1))

    def compute_posterior(self, scores: np.ndarray) -> np.ndarray:
        """Return (visit, subtype, stage): posterior probabilities, which sum to 1 for each visit."""
        log_joint = self.compute_log_joint(scores)
        weights = np.exp(log_joint - log_joint.max((1, 2), keepdims=True))
        return weights / weights.sum((1, 2), keepdims=True)
