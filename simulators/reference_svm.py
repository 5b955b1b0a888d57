"""The papers' classifier as a sequence of scikit-learn steps: the oracle for the kernels' tests and benchmarks."""

import numpy as np
from sklearn.decomposition import PCA
from sklearn.linear_model import LinearRegression
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from bids_app.stats.adjustment import DesignMatrix
from bids_app.stats.folds import Fold


def rank_by_fisher_ratio(values: np.ndarray, is_positive: np.ndarray) -> np.ndarray:
    """Return the column indices of `values` in descending order of Fisher ratio."""
    positives = values[is_positive]
    negatives = values[~is_positive]
    variance_sums = positives.var(0, ddof=1) + negatives.var(0, ddof=1)
    return np.argsort(-((positives.mean(0) - negatives.mean(0)) ** 2) / variance_sums)


def compute_reference_decisions(
    design: DesignMatrix, is_positive: np.ndarray, fold: Fold, feature_counts: np.ndarray, c: float, width: float = 0
) -> np.ndarray:
    """Return decision values as (feature count, test row). A PCA block is assumed to span all features."""
    train, test = fold
    values = design.features
    if design.covariates.size:
        values = values - LinearRegression().fit(design.covariates[train], values[train]).predict(design.covariates)
    if design.pca_blocks:
        component_count = len(train) - 1 - design.covariates.shape[1]
        values = PCA(component_count, svd_solver="full").fit(values[train]).transform(values)
    values = StandardScaler().fit(values[train]).transform(values)
    order = rank_by_fisher_ratio(values[train], is_positive[train])
    svm = SVC(kernel="rbf" if width else "linear", C=c, gamma=width or 1, class_weight="balanced")
    subsets = (values[:, order[:count]] / (np.sqrt(count) if width else 1) for count in feature_counts)
    return np.array([svm.fit(subset[train], is_positive[train]).decision_function(subset[test]) for subset in subsets])
