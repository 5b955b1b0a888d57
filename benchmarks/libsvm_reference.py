"""The fastest use of LIBSVM for a sweep over feature counts, against which parkscan's kernels are timed."""

import numpy as np
from sklearn.svm import _libsvm

from bids_app.stats.folds import Fold
from simulators.reference_svm import rank_by_fisher_ratio


def compute_incremental_decisions(values: np.ndarray, is_positive: np.ndarray, fold: Fold) -> np.ndarray:
    """Return the decision values for the test samples of `fold`, as (feature count, sample).

    The Gram matrix gains one ranked column of `values` at a time, and scikit-learn's input validation is bypassed.
    """
    train, test = fold
    values = (values - values[train].mean(0)) / values[train].std(0)
    gram = np.zeros((len(values), len(train)))
    classes = is_positive[train].astype(float)
    decisions = []
    _libsvm.set_verbosity_wrap(0)
    for column in values.T[rank_by_fisher_ratio(values[train], is_positive[train])]:
        gram += np.outer(column, column[train])
        support_indices, _, _, weights, intercept, *_ = _libsvm.fit(gram[train], classes, kernel="precomputed")
        decisions.append(-gram[test][:, support_indices] @ weights[0] - intercept)
    return np.array(decisions)
