"""Deterministic samples of the standard normal distribution."""

import numpy as np
from scipy import stats


def compute_normal_scores(count):
    """Return `count` quantiles of the standard normal distribution, at evenly spaced probabilities."""
    return stats.norm.ppf((np.arange(count) + 0.5) / count)
