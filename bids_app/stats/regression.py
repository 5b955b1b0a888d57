"""Kernels of the covariate adjustment. `adjustment.CovariateAdjustment` describes the model and wraps them."""

import numpy as np

from bids_app.core.runtime.kernels import kernel
from bids_app.stats.least_squares import compute_cholesky_factor, solve_cholesky_columns
from bids_app.stats.sites import estimate_site_scales, estimate_site_shifts

RELATIVE_TOLERANCE = 1e-9  # an SD below this fraction of the mean is rounding error
_MIN_RESIDUAL_FRACTION = 1e-5  # of a feature's SD; below it, the feature is a function of the covariates
_RIDGE_PENALTY = 1e-10  # splits a slope between collinear terms, and is too small to bias the others
_BLOCK_WIDTH = 256  # columns that fit in the CPU cache together


@kernel
def centre_covariates(covariates: np.ndarray, means: np.ndarray) -> np.ndarray:
    """Return `covariates - means`, with 0 for a missing value."""
    centred = np.zeros(covariates.shape)
    for r in range(len(centred)):
        for c in range(centred.shape[1]):
            if covariates[r, c] == covariates[r, c]:
                centred[r, c] = covariates[r, c] - means[c]
    return centred


@kernel
def _compute_standardisation(covariates: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each covariate's mean, and 1 / its SD, or 0 if it is constant."""
    row_count, covariate_count = covariates.shape
    means = np.zeros(covariate_count)
    inverse_stds = np.zeros(covariate_count)
    for c in range(covariate_count):
        observed_count = 0
        squares = 0.0
        for r in range(row_count):
            if covariates[r, c] == covariates[r, c]:
                observed_count += 1
                means[c] += covariates[r, c]
        means[c] /= max(observed_count, 1)
        for r in range(row_count):
            if covariates[r, c] == covariates[r, c]:
                squares += (covariates[r, c] - means[c]) ** 2
        std = np.sqrt(squares / row_count)
        inverse_stds[c] = 1 / std if std > RELATIVE_TOLERANCE * abs(means[c]) else 0.0
    return means, inverse_stds


@kernel
def _load_centred_row(
    source: np.ndarray, origin: np.ndarray, row: np.ndarray, row_observed: np.ndarray, squares: np.ndarray
) -> bool:
    """Write `source - origin` to `row`, add its squares to `squares`, and return whether a value is missing.

    `row_observed` is set to 1 for an observed value. A missing value is 0 in both it and `row`.
    """
    missing_count = 0
    for k in range(len(row)):
        value = source[k] - origin[k]
        is_observed = value == value
        value = value if is_observed else 0.0
        row[k] = value
        row_observed[k] = 1.0 if is_observed else 0.0
        squares[k] += value * value
        missing_count += not is_observed
    return missing_count > 0


@kernel
def _regress_columns(
    values: np.ndarray, is_observed: np.ndarray, row_has_missing: np.ndarray, terms: np.ndarray, gram: np.ndarray
) -> np.ndarray:
    """Return (term, column) coefficients of each column of `values` on `terms`, fitted in its observed rows.

    Missing values must be 0, and may occur only in the rows marked by `row_has_missing`.
    """
    row_count, width = values.shape
    products = terms.T @ values
    term_count = len(gram)
    coefficients = solve_cholesky_columns(compute_cholesky_factor(gram), products)
    column_has_missing = np.zeros(width, np.bool_)
    is_run_start = np.zeros(width + 1, np.bool_)
    for r in range(row_count):
        if row_has_missing[r]:
            row_observed = is_observed[r]
            for k in range(width):
                column_has_missing[k] |= not row_observed[k]
            for k in range(width - 1):
                is_run_start[k + 1] |= row_observed[k] != row_observed[k + 1]
    is_run_start[width] = True
    # Adjacent voxels are mostly missing in the same rows, so each run of one pattern is solved at once.
    run_start = 0
    for run_end in range(1, width + 1):
        if not is_run_start[run_end]:
            continue
        if column_has_missing[run_start]:
            observed_gram = gram.copy()
            for r in range(row_count):
                if not is_observed[r, run_start]:
                    for a in range(term_count):
                        for b in range(term_count):
                            observed_gram[a, b] -= terms[r, a] * terms[r, b]
            solution = solve_cholesky_columns(
                compute_cholesky_factor(observed_gram), products[:, run_start:run_end].copy()
            )
            for a in range(term_count):
                for k in range(run_start, run_end):
                    coefficients[a, k] = solution[a, k - run_start]
        run_start = run_end
    return coefficients


@kernel
def fit_adjustment(
    table: np.ndarray,
    rows: np.ndarray,
    train_count: int,
    covariates: np.ndarray,
    groups: np.ndarray,
    sites: np.ndarray,
    site_count: int,
    is_scalable: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Fit the adjustment to `table[rows]`, and return the fields of a `CovariateAdjustment`.

    All `rows` enter the regression; only the first `train_count` determine the mean and scale. `covariates`, `groups`
    and `sites` are aligned with `rows`, and an unknown site is -1. `is_scalable` marks features that get site scales.
    """
    row_count = len(rows)
    covariate_count = covariates.shape[1]
    feature_count = table.shape[1]
    covariate_means, inverse_stds = _compute_standardisation(covariates)
    standardised = centre_covariates(covariates, covariate_means)
    first_site_term = covariate_count + groups.max() + 1
    terms = np.zeros((row_count, first_site_term + (site_count + 1 if site_count else 0)))
    for r in range(row_count):
        for c in range(covariate_count):
            standardised[r, c] *= inverse_stds[c]
            terms[r, c] = standardised[r, c]
        terms[r, covariate_count + groups[r]] = 1.0
        if site_count:
            terms[r, first_site_term + (sites[r] if sites[r] >= 0 else site_count)] = 1.0
    gram = terms.T @ terms
    for a in range(len(gram)):
        gram[a, a] += _RIDGE_PENALTY * row_count

    # The last row is for participants whose site is unknown.
    shape = (site_count + 1, feature_count)
    site_shape = shape if site_count else (0, feature_count)
    site_effects = np.zeros(site_shape)
    site_counts = np.zeros(site_shape)
    residual_squares = np.zeros(site_shape)
    train_counts = np.zeros(shape)
    train_sums = np.zeros(shape)
    train_squares = np.zeros(shape)
    origins = np.zeros(feature_count)
    raw_squares = np.zeros(feature_count)
    slopes = np.zeros((covariate_count, feature_count))
    for start in range(0, feature_count, _BLOCK_WIDTH):
        width = min(_BLOCK_WIDTH, feature_count - start)
        values = np.empty((row_count, width))
        is_observed = np.empty((row_count, width))
        row_has_missing = np.empty(row_count, np.bool_)
        origin = origins[start:]
        block_squares = raw_squares[start:]
        for k in range(width):  # centre on the first observed value, to avoid cancellation
            for r in range(row_count):
                if table[rows[r], start + k] == table[rows[r], start + k]:
                    origin[k] = table[rows[r], start + k]
                    break
        for r in range(row_count):
            row_has_missing[r] = _load_centred_row(
                table[rows[r], start:], origin, values[r], is_observed[r], block_squares
            )
        coefficients = _regress_columns(values, is_observed, row_has_missing, terms, gram)
        if site_count:
            for s in range(site_count + 1):
                for k in range(width):
                    site_effects[s, start + k] = coefficients[first_site_term + s, k]
        for c in range(covariate_count):
            for k in range(width):
                slopes[c, start + k] = coefficients[c, k] * inverse_stds[c]
        for r in range(row_count):
            row = values[r]
            row_observed = is_observed[r]
            s = sites[r] if sites[r] >= 0 else site_count
            for c in range(covariate_count):
                weight = standardised[r, c]
                slope = coefficients[c]
                for k in range(width):
                    row[k] -= weight * slope[k]
            if site_count:
                group_effect = coefficients[covariate_count + groups[r]]
                site_effect = coefficients[first_site_term + s]
                observed_counts = site_counts[s, start:]
                squares = residual_squares[s, start:]
                for k in range(width):
                    observed_counts[k] += row_observed[k]
                    squares[k] += row_observed[k] * (row[k] - group_effect[k] - site_effect[k]) ** 2
            if r < train_count:
                observed_counts = train_counts[s, start:]
                sums = train_sums[s, start:]
                squares = train_squares[s, start:]
                for k in range(width):
                    value = row_observed[k] * row[k]
                    observed_counts[k] += row_observed[k]
                    sums[k] += value
                    squares[k] += value * value

    site_shifts = np.zeros(site_shape)
    site_factors = np.ones(site_shape)
    if site_count:
        variances = np.zeros(feature_count)
        for k in range(feature_count):
            variances[k] = residual_squares[:, k].sum() / max(site_counts[:, k].sum() - len(gram) + 2, 1.0)
        shrunk_shifts = estimate_site_shifts(site_effects[:site_count], site_counts[:site_count], variances)
        shrunk_factors = estimate_site_scales(residual_squares[:site_count], site_counts[:site_count], is_scalable)
        for s in range(site_count):
            for k in range(feature_count):
                site_shifts[s, k] = shrunk_shifts[s, k]
                site_factors[s, k] = shrunk_factors[s, k]

    means = np.empty(feature_count)
    scale = np.zeros(feature_count)
    for k in range(feature_count):
        observed_count = 0.0
        mean = 0.0
        sum_of_squares = 0.0
        for s in range(site_count + 1):
            observed_count += train_counts[s, k]
            mean += train_sums[s, k] - train_counts[s, k] * (site_shifts[s, k] if site_count else 0.0)
        mean /= max(observed_count, 1.0)
        for s in range(site_count + 1):
            centre, factor = (mean + site_shifts[s, k], site_factors[s, k]) if site_count else (mean, 1.0)
            centred_squares = train_squares[s, k] - 2 * centre * train_sums[s, k] + train_counts[s, k] * centre**2
            sum_of_squares += factor**2 * centred_squares
        means[k] = origins[k] + mean
        std = np.sqrt(max(sum_of_squares, 0.0) / max(observed_count, 1.0))
        if std > max(RELATIVE_TOLERANCE * abs(means[k]), _MIN_RESIDUAL_FRACTION * np.sqrt(raw_squares[k] / row_count)):
            scale[k] = 1 / std
    return means, covariate_means, slopes, scale, site_shifts[:site_count].copy(), site_factors[:site_count].copy()


@kernel
def apply_adjustment(
    table: np.ndarray,
    rows: np.ndarray,
    covariates: np.ndarray,
    sites: np.ndarray,
    means: np.ndarray,
    slopes: np.ndarray,
    scale: np.ndarray,
    site_shifts: np.ndarray,
    site_factors: np.ndarray,
    out: np.ndarray,
) -> None:
    """Write the adjusted and scaled `table[rows]` to `out`. A missing value becomes 0, which is the training mean.

    `covariates` must be centred. They and `sites` are aligned with `rows`.
    """
    row = np.empty(_BLOCK_WIDTH)
    for start in range(0, table.shape[1], _BLOCK_WIDTH):
        width = min(_BLOCK_WIDTH, table.shape[1] - start)
        mean = means[start:]
        factor = scale[start:]
        for r in range(len(rows)):
            source = table[rows[r], start:]
            target = out[r, start:]
            for k in range(width):
                row[k] = source[k] - mean[k]
            for c in range(len(slopes)):
                slope = slopes[c, start:]
                weight = covariates[r, c]
                for k in range(width):
                    row[k] -= weight * slope[k]
            if sites[r] >= 0:
                shift = site_shifts[sites[r], start:]
                site_factor = site_factors[sites[r], start:]
                for k in range(width):
                    row[k] = (row[k] - shift[k]) * site_factor[k]
            for k in range(width):
                value = row[k] * factor[k]
                target[k] = value if source[k] == source[k] else 0.0
