"""One-versus-one classification of any number of groups, with calibrated probabilities.

Classes are numbered from 0, and `decisions` have shape (class pair, sample), positive for the pair's second class.
"""

from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np
from scipy import optimize, special

from bids_app.learn.learners import Learner
from bids_app.learn.model import BinaryClassifier
from bids_app.stats.adjustment import DesignMatrix
from bids_app.stats.folds import Fold
from bids_app.stats.weights import compute_effective_sample_size

_SLOPE_BOUNDS = (0.01, 50.0)  # positive, so that chance cannot invert the model
_CALIBRATION_FOLD_COUNT = 10
_MAX_LOG_ODDS = 30


def list_class_pairs(class_count: int) -> list[tuple[int, int]]:
    return list(combinations(range(class_count), 2))


def fit_pairwise_models(
    design: DesignMatrix, classes: np.ndarray, rng: np.random.Generator, learner: Learner
) -> list[BinaryClassifier]:
    """Fit one model per class pair. If `design` has groups, the other classes also enter its covariate adjustment."""
    models = []
    for pair in list_class_pairs(classes.max() + 1):
        pair_mask = np.isin(classes, pair)
        other_groups = design.select_rows(~pair_mask) if design.groups is not None and not pair_mask.all() else None
        pair_design = replace(design.select_rows(pair_mask), adjustment_only_samples=other_groups)
        models.append(learner.fit_model(pair_design, classes[pair_mask] == pair[1], rng))
    return models


def count_pairwise_votes(decisions: np.ndarray, class_count: int) -> np.ndarray:
    """Return the number of pairs that each class wins, as (class, sample). A fractional margin term breaks ties."""
    votes = np.zeros((class_count, decisions.shape[1]))
    for (first, second), margin in zip(list_class_pairs(class_count), decisions, strict=True):
        vote = (margin > 0) + np.tanh(margin) / (3 * class_count)
        votes[second] += vote
        votes[first] += 1 - vote
    return votes


@dataclass(frozen=True, eq=False)
class OuterFoldPredictions:
    """One feature set's predictions in the outer folds. Both arrays have shape (class pair, held-out entry)."""

    decisions: np.ndarray
    inner_cv_scores: np.ndarray  # of the model that made each decision

    @classmethod
    def from_cross_validation(
        cls, design: DesignMatrix, classes: np.ndarray, splits: list[Fold], seed: int, learner: Learner
    ) -> OuterFoldPredictions:
        decisions = []
        inner_cv_scores = []
        for index, (train, test) in enumerate(splits):
            models = fit_pairwise_models(
                design.select_rows(train), classes[train], np.random.default_rng([seed, index]), learner
            )
            decisions.append(np.array([model.compute_decisions(design.select_rows(test)) for model in models]))
            inner_cv_scores.append(np.array([np.full(len(test), model.inner_cv_scores.max()) for model in models]))
        return cls(np.hstack(decisions), np.hstack(inner_cv_scores))


def _fit_platt_slope(class_samples: list[tuple[np.ndarray, np.ndarray, float]]) -> float:
    """Return the slope that maximises the class-balanced likelihood.

    `class_samples` holds each class's margins (positive if correct), their weights, and Platt's target probability.
    """

    def compute_gradient(slope: float) -> float:
        return sum(
            np.average((target - special.expit(slope * margins)) * margins, weights=weights)
            for margins, weights, target in class_samples
        )

    min_slope, max_slope = _SLOPE_BOUNDS
    if compute_gradient(min_slope) <= 0:
        return min_slope
    if compute_gradient(max_slope) >= 0:
        return max_slope
    return optimize.brentq(compute_gradient, min_slope, max_slope)


def fit_calibration_slopes(
    decisions: np.ndarray,
    classes: np.ndarray,
    participant_indices: np.ndarray,
    class_count: int,
    weights: np.ndarray | None = None,
) -> np.ndarray:
    """Return each pair's log odds per unit of held-out decision, at equal prevalence.

    Platt's targets prevent perfect separation in a small sample from giving a probability of 1. A participant who
    recurs in `participant_indices` counts once towards the sample size.
    """
    weights = np.ones(len(classes)) if weights is None else weights
    first_indices = np.unique(participant_indices, return_index=True)[1]
    effective_sizes = [
        compute_effective_sample_size(weights[first_indices][classes[first_indices] == group])
        for group in range(class_count)
    ]
    slopes = []
    for pair, margins in zip(list_class_pairs(class_count), decisions, strict=True):
        class_samples = [
            (
                sign * margins[classes == group],
                weights[classes == group],
                (effective_sizes[group] + 1) / (effective_sizes[group] + 2),
            )
            for group, sign in zip(pair, (-1, 1), strict=True)
        ]
        slopes.append(_fit_platt_slope(class_samples))
    return np.array(slopes)


def compute_class_probabilities(decisions: np.ndarray, slopes: np.ndarray, class_count: int) -> np.ndarray:
    """Return (class, sample) probabilities at equal prevalence, by the pairwise coupling of Price et al. (1995)."""
    inverse_probabilities = np.ones((class_count, decisions.shape[1]))
    log_odds = np.clip(slopes[:, None] * decisions, -_MAX_LOG_ODDS, _MAX_LOG_ODDS)
    for (first, second), pair_log_odds in zip(list_class_pairs(class_count), log_odds, strict=True):
        inverse_probabilities[first] += np.exp(pair_log_odds)
        inverse_probabilities[second] += np.exp(-pair_log_odds)
    return 1 / inverse_probabilities / (1 / inverse_probabilities).sum(0)


def compute_held_out_probabilities(
    decisions: np.ndarray, classes: np.ndarray, participant_indices: np.ndarray, class_count: int, weights: np.ndarray
) -> np.ndarray:
    """Return (class, sample) probabilities, each calibrated with slopes fitted to other participants."""
    _, first_indices, participant_codes = np.unique(participant_indices, return_index=True, return_inverse=True)
    participant_folds = np.empty(len(first_indices), int)
    participant_folds[np.argsort(classes[first_indices], kind="stable")] = (
        np.arange(len(first_indices)) % _CALIBRATION_FOLD_COUNT
    )
    probabilities = np.empty((class_count, len(participant_indices)))
    for fold in np.unique(participant_folds):
        train_mask = participant_folds[participant_codes] != fold
        slopes = fit_calibration_slopes(
            decisions[:, train_mask],
            classes[train_mask],
            participant_indices[train_mask],
            class_count,
            weights[train_mask],
        )
        probabilities[:, ~train_mask] = compute_class_probabilities(decisions[:, ~train_mask], slopes, class_count)
    return probabilities
