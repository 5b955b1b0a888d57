"""Classification metrics and their confidence intervals. Samples are the last axis, and may have balancing weights.

Sensitivity and specificity are implemented here because permutation tests call them in a hot loop. The other metrics
are scikit-learn's.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy import optimize

from bids_app.stats.weights import compute_effective_sample_size

ALPHA = 0.05
_Z_95 = 1.959964  # two-sided 95% quantile of the normal distribution
_CV_SAMPLE_SIZE_FACTOR = 2 / 3  # effective sample size factor: cross-validated predictions are correlated
_CALIBRATION_BIN_COUNT = 10

type SampleWeights = np.ndarray | float


def _compute_weighted_fraction(is_correct: np.ndarray, class_mask: np.ndarray, weights: SampleWeights) -> np.ndarray:
    return ((is_correct & class_mask) * weights).sum(-1) / np.maximum((class_mask * weights).sum(-1), 1e-300)


def compute_sensitivity(decisions: np.ndarray, is_positive: np.ndarray, weights: SampleWeights = 1.0) -> np.ndarray:
    return _compute_weighted_fraction(decisions > 0, is_positive, weights)


def compute_specificity(decisions: np.ndarray, is_positive: np.ndarray, weights: SampleWeights = 1.0) -> np.ndarray:
    return _compute_weighted_fraction(decisions <= 0, ~is_positive, weights)


def compute_balanced_accuracy(
    decisions: np.ndarray, is_positive: np.ndarray, weights: SampleWeights = 1.0
) -> np.ndarray:
    return (
        compute_sensitivity(decisions, is_positive, weights) + compute_specificity(decisions, is_positive, weights)
    ) / 2


def compute_auc(decisions: np.ndarray, is_positive: np.ndarray, weights: np.ndarray | None = None) -> float:
    from sklearn.metrics import roc_auc_score  # slow to import

    return float(roc_auc_score(is_positive, decisions, sample_weight=weights))


def compute_mean_recall(predicted: np.ndarray, classes: np.ndarray, weights: np.ndarray | None = None) -> float:
    """Return the balanced accuracy over any number of classes."""
    from sklearn.metrics import recall_score

    return float(recall_score(classes, predicted, labels=np.unique(classes), average="macro", sample_weight=weights))


def compute_confusion_matrix(
    predicted: np.ndarray, classes: np.ndarray, class_count: int, weights: np.ndarray | None = None
) -> np.ndarray:
    """Return the (true class, predicted class) confusion matrix, with each row normalised to sum to 1."""
    from sklearn.metrics import confusion_matrix

    return confusion_matrix(classes, predicted, labels=range(class_count), sample_weight=weights, normalize="true")


def compute_wilson_interval(
    accuracy: float, effective_sizes: Sequence[float], cross_validated: bool
) -> tuple[float, float]:
    """Return the 95% Wilson interval of a balanced `accuracy` over groups of `effective_sizes`."""
    sample_size = (
        len(effective_sizes) ** 2
        / sum(1 / size for size in effective_sizes)
        * (_CV_SAMPLE_SIZE_FACTOR if cross_validated else 1)
    )
    centre = accuracy + _Z_95**2 / (2 * sample_size)
    half_width = _Z_95 * np.sqrt(
        max(accuracy * (1 - accuracy), 0) / sample_size + _Z_95**2 / (4 * sample_size * sample_size)
    )
    return max((centre - half_width) / (1 + _Z_95**2 / sample_size), 0.0), min(
        (centre + half_width) / (1 + _Z_95**2 / sample_size), 1.0
    )


def compute_auc_interval(auc: float, effective_sizes: Sequence[float], cross_validated: bool) -> tuple[float, float]:
    """Return the 95% score interval of `auc` (Newcombe 2006), whose width is non-zero even at an AUC of 1."""
    first_size, second_size = (size * (_CV_SAMPLE_SIZE_FACTOR if cross_validated else 1) for size in effective_sizes)

    def compute_score_excess(true_auc: float) -> float:
        dependence = ((first_size + second_size) / 2 - 1) * (
            (1 - true_auc) / (2 - true_auc) + true_auc / (1 + true_auc)
        )
        return (auc - true_auc) ** 2 - _Z_95**2 * true_auc * (1 - true_auc) * (1 + dependence) / (
            first_size * second_size
        )

    clipped_auc = float(np.clip(auc, 1e-9, 1 - 1e-9))
    ci_low = optimize.brentq(compute_score_excess, 0, clipped_auc) if auc > 1e-9 else 0.0
    ci_high = optimize.brentq(compute_score_excess, clipped_auc, 1) if auc < 1 - 1e-9 else 1.0
    return float(ci_low), float(ci_high)


def compute_calibration_error(
    probabilities: np.ndarray, classes: np.ndarray, weights: np.ndarray | None = None
) -> float:
    """Return the top-class expected calibration error of (class, sample) `probabilities`, at equal prevalence."""
    confidence = probabilities.max(0)
    is_correct = probabilities.argmax(0) == classes
    weights = np.ones(len(classes)) if weights is None else weights
    weights = weights / np.bincount(classes, weights)[classes]
    bins = np.minimum((_CALIBRATION_BIN_COUNT * confidence).astype(int), _CALIBRATION_BIN_COUNT - 1)
    return float(np.abs(np.bincount(bins, weights * (confidence - is_correct))).sum() / weights.sum())


def compute_permutation_p_value(statistics: np.ndarray) -> float:
    """Return the fraction of `statistics` that are at least the first, which is the observed one."""
    return float(np.mean(statistics >= statistics[0] - 1e-12))


def is_at_permutation_floor(p_values: ArrayLike, permutation_counts: ArrayLike) -> np.ndarray:
    """Return whether no permutation reached the observed statistic, so that each of `p_values` is an upper bound."""
    return np.isclose(np.asarray(p_values, float) * (np.asarray(permutation_counts, float) + 1), 1)


def compute_required_permutation_count(test_count: int) -> int:
    """Return the fewest permutations whose floor, 1 / (count + 1), is under `ALPHA` once corrected for `test_count`."""
    return round(test_count / ALPHA)


def apply_holm_correction(p_values: np.ndarray) -> np.ndarray:
    """Return Holm-adjusted `p_values`. NaN stays NaN, and does not count towards the family size."""
    order = np.argsort(p_values)[: np.isfinite(p_values).sum()]
    adjusted = np.full(len(p_values), np.nan)
    adjusted[order] = np.minimum(np.maximum.accumulate(p_values[order] * np.arange(len(order), 0, -1)), 1)
    return adjusted


def apply_holm_correction_to_bounds(p_values: np.ndarray, is_bound: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return Holm-adjusted permutation `p_values`, and whether each is an upper bound.

    `is_bound` marks the `p_values` that are bounds. Holm's running maximum can pass a bound on to a larger p-value.
    """
    adjusted = apply_holm_correction(p_values).round(12)  # so that exactly ALPHA does not fall below it by rounding
    return adjusted, apply_holm_correction(np.where(is_bound, 0, p_values)).round(12) < adjusted


@dataclass(frozen=True)
class BinaryClassificationMetrics:
    """Metrics with 95% intervals. The suffixes `_a` and `_b` denote the negative and the positive class."""

    balanced_accuracy: float
    ci_low: float
    ci_high: float
    sensitivity: float
    specificity: float
    auc: float
    n_a: int
    n_b: int
    auc_ci_low: float
    auc_ci_high: float
    effective_n_a: float
    effective_n_b: float

    @classmethod
    def from_decisions(
        cls,
        decisions: np.ndarray,
        is_positive: np.ndarray,
        participant_indices: np.ndarray,
        cross_validated: bool,
        weights: np.ndarray | None = None,
    ) -> BinaryClassificationMetrics:
        """Score held-out `decisions`, pooled over folds and repeats. Sample sizes count each participant once."""
        weights = np.ones(len(decisions)) if weights is None else weights
        first_indices = np.unique(participant_indices, return_index=True)[1]
        weights_by_class = [weights[first_indices][is_positive[first_indices] == label] for label in (False, True)]
        effective_sizes = [compute_effective_sample_size(class_weights) for class_weights in weights_by_class]
        accuracy = float(compute_balanced_accuracy(decisions, is_positive, weights))
        auc = compute_auc(decisions, is_positive, weights)
        return cls(
            accuracy,
            *compute_wilson_interval(accuracy, effective_sizes, cross_validated),
            float(compute_sensitivity(decisions, is_positive, weights)),
            float(compute_specificity(decisions, is_positive, weights)),
            auc,
            len(weights_by_class[0]),
            len(weights_by_class[1]),
            *compute_auc_interval(auc, effective_sizes, cross_validated),
            effective_sizes[0],
            effective_sizes[1],
        )
