"""Kernels of the default learner: an ensemble of a ranked and a dense least-squares SVM.

A least-squares SVM is ridge regression on labels of -1 and 1, with both classes weighted equally. The ranked model
uses the top features by Fisher ratio, and is better where one or two carry the signal. The dense model uses all
features, and is better where many carry a weak signal. Each is weighted by its squared inner cross-validation score.

Training rows are sorted by inner fold, so that each fold's sums of products are computed once.
"""

import numpy as np

from bids_app.core.runtime.kernels import kernel
from bids_app.stats.least_squares import (
    compute_cholesky_factor,
    solve_back_substitution,
    solve_forward_substitution,
    solve_normal_equations,
)
from bids_app.stats.regression import apply_adjustment, centre_covariates, fit_adjustment

RANKED_FEATURE_COUNTS = np.array([1, 2, 4, 8, 16, 32])  # candidates for the inner cross-validation
_INTERCEPT_SCALE = 10.0  # a constant column this large is effectively unpenalised
# A ridge penalty is a feature count over the effective sample size. The dense model uses its own feature count.
_RANKED_PENALTY_NUMERATOR = RANKED_FEATURE_COUNTS[-1] / 2
_MIN_PENALTY = 1e-3
_ENSEMBLE_WEIGHT_OFFSET = 0.02  # added to each squared score, so that two models with low scores get similar weights
_NEIGHBOUR_WEIGHT = 0.45  # smoothing weight of the scores of adjacent feature counts, relative to 1


@kernel
def compute_ranked_penalty(effective_sample_size: float) -> float:
    return max(_RANKED_PENALTY_NUMERATOR / effective_sample_size, _MIN_PENALTY)


@kernel
def _find_top_indices(scores: np.ndarray, count: int) -> np.ndarray:
    """Return the indices of the `count` highest `scores`, in descending order of score."""
    top_indices = np.zeros(count, np.int64)
    top_scores = np.empty(count)
    filled_count = 0
    for k, score in enumerate(scores):
        if filled_count < count or score > top_scores[count - 1]:
            index = min(filled_count, count - 1)
            while index > 0 and score > top_scores[index - 1]:
                top_indices[index] = top_indices[index - 1]
                top_scores[index] = top_scores[index - 1]
                index -= 1
            top_indices[index] = k
            top_scores[index] = score
            filled_count = min(filled_count + 1, count)
    return top_indices


@kernel
def _score_decisions(decisions: np.ndarray, signs: np.ndarray, weights: np.ndarray) -> tuple[float, float]:
    """Return a soft balanced accuracy in [-1, 1], which is a sigmoid of the margins, and the SD of `decisions`."""
    mean = 0.0
    mean_square = 0.0
    score = 0.0
    for r in range(len(signs)):
        mean += weights[r] * decisions[r]
        mean_square += weights[r] * decisions[r] ** 2
    std = np.sqrt(max(mean_square - mean**2, 0.0)) + 1e-9
    for r in range(len(signs)):
        margin = 2 * signs[r] * decisions[r] / std
        score += weights[r] * margin / np.sqrt(1 + margin**2)
    return score, std


@kernel
def _balance_class_weights(weights: np.ndarray, signs: np.ndarray) -> np.ndarray:
    """Return `weights` rescaled to sum to 0.5 in each class."""
    totals = np.zeros(2)
    scaled = np.empty(len(signs))
    for r in range(len(signs)):
        totals[int(signs[r] > 0)] += weights[r]
    for r in range(len(signs)):
        scaled[r] = weights[r] / (2 * totals[int(signs[r] > 0)])
    return scaled


@kernel
def _add_scaled(first: np.ndarray, sign: float, second: np.ndarray, out: np.ndarray) -> None:
    """Write `first + sign * second` to `out`. Numba's array arithmetic is far slower, to compile and to run."""
    for a in range(len(out)):
        for b in range(out.shape[1]):
            out[a, b] = first[a, b] + sign * second[a, b]


@kernel
def _fit_ranked_models(
    rows: np.ndarray,
    gram: np.ndarray,
    train_indices: np.ndarray,
    order: np.ndarray,
    targets: np.ndarray,
    effective_sample_size: float,
) -> np.ndarray:
    """Return coefficients of shape (feature count, term) for the columns in `order`, whose first is the intercept.

    If `gram` is empty, the required block of it is computed from `rows[train_indices]`.
    """
    term_count = len(order)
    if len(gram):
        system = np.empty((term_count, term_count))
        for a in range(term_count):
            for b in range(term_count):
                system[a, b] = gram[order[a], order[b]]
    else:
        selected_values = np.empty((len(train_indices), term_count))
        for r in range(len(train_indices)):
            for a in range(term_count):
                selected_values[r, a] = rows[train_indices[r], order[a]]
        system = selected_values.T @ selected_values
    target = np.empty(term_count)
    for a in range(term_count):
        system[a, a] += compute_ranked_penalty(effective_sample_size)
        target[a] = targets[order[a]]
    upper = compute_cholesky_factor(system)
    forward_solution = solve_forward_substitution(upper, target)
    coefficients = np.zeros((len(RANKED_FEATURE_COUNTS), term_count))
    for s in range(len(RANKED_FEATURE_COUNTS)):
        solution = solve_back_substitution(upper, forward_solution, min(RANKED_FEATURE_COUNTS[s] + 1, term_count))
        for a in range(len(solution)):
            coefficients[s, a] = solution[a]
    return coefficients


@kernel
def _fit_dense_model(
    rows: np.ndarray,
    gram: np.ndarray,
    kernel_matrix: np.ndarray,
    train_indices: np.ndarray,
    labels: np.ndarray,
    targets: np.ndarray,
    penalty: float,
) -> np.ndarray:
    """Return the ridge coefficients of all columns, from the primal system, or from the dual if `gram` is empty."""
    if len(gram):
        system = gram.copy()
        for a in range(len(system)):
            system[a, a] += penalty
        return solve_normal_equations(system, targets)
    system = np.empty((len(train_indices), len(train_indices)))
    target = np.empty(len(train_indices))
    dual_coefficients = np.zeros(len(rows))
    for a in range(len(train_indices)):
        for b in range(len(train_indices)):
            system[a, b] = kernel_matrix[train_indices[a], train_indices[b]]
        system[a, a] += penalty
        target[a] = labels[train_indices[a]]
    solution = solve_normal_equations(system, target)
    for a in range(len(train_indices)):
        dual_coefficients[train_indices[a]] = solution[a]
    return dual_coefficients @ rows


@kernel
def _rank_columns(moments: np.ndarray, is_rankable: np.ndarray) -> np.ndarray:
    """Return the intercept's index, then the top features' indices by squared correlation with the label."""
    feature_count = len(is_rankable)
    weight_sum = moments[0, feature_count] / _INTERCEPT_SCALE
    label_sum = moments[2, feature_count] / _INTERCEPT_SCALE
    scores = np.empty(feature_count + 1)
    for k in range(feature_count):
        variance = moments[1, k] - moments[0, k] ** 2 / weight_sum
        score = (moments[2, k] - moments[0, k] * label_sum / weight_sum) ** 2 / (variance + 1e-9)
        scores[k] = score if is_rankable[k] else -1.0
    scores[feature_count] = np.inf
    return _find_top_indices(scores, min(RANKED_FEATURE_COUNTS[-1], is_rankable.sum()) + 1)


@kernel
def fit_ridge_ensemble(
    values: np.ndarray, signs: np.ndarray, weights: np.ndarray, fold_bounds: np.ndarray, is_rankable: np.ndarray
) -> tuple[np.ndarray, float, np.ndarray]:
    """Fit the ensemble, and select the ranked model's feature count by inner cross-validation.

    Parameters
    ----------
    values : ndarray of shape (sample_count, feature_count)
        Preprocessed features, with the rows sorted by inner fold.
    signs, weights : ndarray of shape (sample_count,)
        Labels of -1 and 1, and sample weights, which apply to the scores but not to the fit.
    fold_bounds : ndarray of shape (fold_count + 1,)
        The first row of each inner fold, and then `sample_count`.
    is_rankable : ndarray of shape (feature_count,)
        The features that the ranked model may select.

    Returns
    -------
    coefficients : ndarray of shape (feature_count + 1,)
        With the intercept last, and scaled so that the inner folds' held-out decisions have an SD of 1.
    score : float
        The inner cross-validation score.
    ranked_indices : ndarray
        The features of the ranked model.
    """
    sample_count = len(signs)
    feature_count = values.shape[1]
    fold_count = len(fold_bounds) - 1
    sqrt_weights = np.sqrt(_balance_class_weights(np.ones(sample_count), signs))
    weights = _balance_class_weights(weights, signs)
    labels = sqrt_weights * signs
    effective_sample_size = 1 / (sqrt_weights**4).sum()

    # For each inner fold, and last for their union: each column's weighted sum, sum of squares and product with y.
    rows = np.empty((sample_count, feature_count + 1))
    moments = np.zeros((fold_count + 1, 3, feature_count + 1))
    is_primal = feature_count < sample_count
    gram_size = feature_count + 1 if is_primal else 0
    grams = np.zeros((fold_count + 1, gram_size, gram_size))
    for fold in range(fold_count):
        sums = moments[fold, 0]
        squares = moments[fold, 1]
        products = moments[fold, 2]
        for r in range(fold_bounds[fold], fold_bounds[fold + 1]):
            row = rows[r]
            sqrt_weight = sqrt_weights[r]
            label = labels[r]
            for k in range(feature_count):
                row[k] = values[r, k] * sqrt_weight
            row[feature_count] = _INTERCEPT_SCALE * sqrt_weight
            for k in range(feature_count + 1):
                sums[k] += row[k] * sqrt_weight
                squares[k] += row[k] * row[k]
                products[k] += row[k] * label
        _add_scaled(moments[fold_count], 1.0, moments[fold], moments[fold_count])
        if is_primal:
            fold_rows = rows[fold_bounds[fold] : fold_bounds[fold + 1]]
            np.dot(fold_rows.T, fold_rows, grams[fold])
            _add_scaled(grams[fold_count], 1.0, grams[fold], grams[fold_count])
    kernel_matrix = np.zeros((0, 0)) if is_primal else rows @ rows.T
    penalty = max(feature_count / effective_sample_size, _MIN_PENALTY)

    # One row for each feature count of the ranked model, and a last row for the dense model.
    held_out = np.zeros((len(RANKED_FEATURE_COUNTS) + 1, sample_count))
    train_moments = np.empty((3, feature_count + 1))
    gram = np.empty((gram_size, gram_size))
    for fold in range(fold_count):
        start = fold_bounds[fold]
        stop = fold_bounds[fold + 1]
        train_indices = np.arange(sample_count - (stop - start))
        for r in range(start, len(train_indices)):
            train_indices[r] += stop - start
        _add_scaled(moments[fold_count], -1.0, moments[fold], train_moments)
        _add_scaled(grams[fold_count], -1.0, grams[fold], gram)
        order = _rank_columns(train_moments, is_rankable)
        ranked_models = _fit_ranked_models(rows, gram, train_indices, order, train_moments[2], effective_sample_size)
        dense_decisions = rows[start:stop] @ _fit_dense_model(
            rows, gram, kernel_matrix, train_indices, labels, train_moments[2], penalty
        )
        for r in range(start, stop):
            held_out[-1, r] = dense_decisions[r - start] / sqrt_weights[r]
            for s in range(len(RANKED_FEATURE_COUNTS)):
                decision = 0.0
                for a in range(min(RANKED_FEATURE_COUNTS[s] + 1, len(order))):
                    decision += ranked_models[s, a] * rows[r, order[a]]
                held_out[s, r] = decision / sqrt_weights[r]

    scores = np.empty(len(held_out))
    stds = np.empty(len(held_out))
    for s in range(len(held_out)):
        scores[s], stds[s] = _score_decisions(held_out[s], signs, weights)
    smoothed_scores = np.empty(len(RANKED_FEATURE_COUNTS))
    for s in range(len(RANKED_FEATURE_COUNTS)):
        smoothed_scores[s] = scores[s] + _NEIGHBOUR_WEIGHT * (
            scores[max(s - 1, 0)] + scores[min(s + 1, len(RANKED_FEATURE_COUNTS) - 1)]
        )
    best_index = smoothed_scores.argmax()
    all_indices = np.arange(sample_count)

    order = _rank_columns(moments[fold_count], is_rankable)
    # With equal weights, a dense model fitted to noise would mask even a perfect feature.
    weight_ratio = (max(scores[best_index], 0.0) ** 2 + _ENSEMBLE_WEIGHT_OFFSET) / (
        max(scores[-1], 0.0) ** 2 + _ENSEMBLE_WEIGHT_OFFSET
    )
    ranked_weight = weight_ratio / stds[best_index] if len(order) > 1 else 0.0
    ranked_coefficients = _fit_ranked_models(
        rows, grams[fold_count], all_indices, order, moments[fold_count, 2], effective_sample_size
    )[best_index]
    coefficients = (
        _fit_dense_model(rows, grams[fold_count], kernel_matrix, all_indices, labels, moments[fold_count, 2], penalty)
        / stds[-1]
    )
    for a in range(len(order)):
        coefficients[order[a]] += ranked_weight * ranked_coefficients[a]
    coefficients[feature_count] *= _INTERCEPT_SCALE

    ensemble_decisions = ranked_weight * held_out[best_index] + held_out[-1] / stds[-1]
    # The smaller class's noisier mean biases the boundary towards it. Held-out decisions estimate that bias.
    offset = (weights * ensemble_decisions).sum()
    score, std = _score_decisions(ensemble_decisions - offset, signs, weights)
    coefficients[feature_count] -= offset
    return coefficients / std, score, order[1 : RANKED_FEATURE_COUNTS[best_index] + 1]


@kernel
def pool_block_scales(scale: np.ndarray, block_bounds: np.ndarray) -> np.ndarray:
    """Return `scale` with one value for each PCA block, so that the penalty shrinks its weak components most."""
    scale = scale.copy()
    for start, stop in block_bounds:
        variance = 0.0
        for k in range(start, stop):
            variance += 1 / scale[k] ** 2 if scale[k] else 0.0
        for k in range(start, stop):
            scale[k] = np.sqrt((stop - start) / variance) if variance else 0.0
    return scale


@kernel
def run_ridge_folds(
    start: int,
    stop: int,
    table: np.ndarray,
    covariates: np.ndarray,
    groups: np.ndarray,
    sites: np.ndarray,
    site_count: int,
    non_pca_mask: np.ndarray,
    block_bounds: np.ndarray,
    signs: np.ndarray,
    weights: np.ndarray,
    row_orders: np.ndarray,
    inner_fold_bounds: np.ndarray,
    segment_ends: np.ndarray,
    decisions: np.ndarray,
    inner_cv_scores: np.ndarray,
    is_selected: np.ndarray,
) -> None:
    """Adjust, fit and predict in the outer folds from `start` to `stop`, which `NestedCvLayout` describes.

    The results are written to `decisions`, `inner_cv_scores` and `is_selected`.
    """
    for fold in range(start, stop):
        train_end = segment_ends[fold, 0]
        test_start = segment_ends[fold, 1]
        test_end = segment_ends[fold, 2]
        output_offset = segment_ends[fold, 3]
        rows = row_orders[fold, :test_start]
        means, covariate_means, slopes, scale, site_shifts, site_factors = fit_adjustment(
            table, rows, train_end, covariates[rows], groups[rows], sites[rows], site_count, non_pca_mask
        )
        train_rows = rows[:train_end]
        rows = np.concatenate((train_rows, row_orders[fold, test_start:test_end]))
        values = np.empty((len(rows), table.shape[1]))
        centred_covariates = centre_covariates(covariates[rows], covariate_means)
        apply_adjustment(
            table,
            rows,
            centred_covariates,
            sites[rows],
            means,
            slopes,
            pool_block_scales(scale, block_bounds),
            site_shifts,
            site_factors,
            values,
        )
        fold_bounds = inner_fold_bounds[fold, : np.searchsorted(inner_fold_bounds[fold], train_end) + 1]
        coefficients, inner_cv_scores[fold], ranked_indices = fit_ridge_ensemble(
            values[:train_end], signs[train_rows], weights[train_rows], fold_bounds, non_pca_mask
        )
        test_decisions = values[train_end:] @ coefficients[:-1]
        for r in range(len(test_decisions)):
            decisions[output_offset + r] = test_decisions[r] + coefficients[-1]
        for k in ranked_indices:
            is_selected[fold, k] = True
