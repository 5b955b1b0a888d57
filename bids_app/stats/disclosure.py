"""Statistical disclosure control for regressions whose coefficients are saved.

The coefficients `B` of a regression of `Y` on `X`, with its Gram matrix, give `a @ X` and `a @ Y` for every vector `a`
in the column space of `X`. A row is identifiable if some such `a` is non-zero in that row and at most one other.
"""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy import linalg

from bids_app.stats.norms.design import compute_spline_basis, select_age_knots
from bids_app.stats.variables import encode_variables, is_numeric_column

MIN_CELL_SIZE = 3  # participants behind any saved statistic: the usual threshold rule of disclosure control
_MAX_LEVERAGE = 0.99  # above it, a fitted value is within 0.1 residual SD of the observed value
_TOLERANCE = 1e-8


def find_identifiable_rows(design: np.ndarray) -> np.ndarray:
    """Return a mask of the rows that the column space of `design` isolates, alone or as a pair.

    Parameters
    ----------
    design : ndarray of shape (row_count, term_count)
        Finite, and of any rank.

    Examples
    --------
    >>> find_identifiable_rows(np.eye(3)[[0, 0, 0, 1, 1, 2]]).tolist()
    [False, False, False, True, True, True]
    """
    basis = linalg.orth(design, rcond=_TOLERANCE)
    leverages = (basis**2).sum(axis=1)
    is_identifiable = leverages > _MAX_LEVERAGE
    # A pair is isolated if its two residuals are perfectly correlated, which needs one leverage of at least 1/2.
    for index in np.flatnonzero(~is_identifiable & (leverages > 0.5 - _TOLERANCE)):
        variance_products = (1 - leverages[index]) * (1 - leverages)
        is_partner = (basis @ basis[index]) ** 2 > (1 - _TOLERANCE) * variance_products
        is_partner &= leverages <= _MAX_LEVERAGE
        is_partner[index] = False
        is_identifiable |= is_partner
        is_identifiable[index] |= is_partner.any()
    return is_identifiable


def drop_identifiable_rows(designs: Sequence[np.ndarray], row_mask: np.ndarray) -> np.ndarray:
    """Return a copy of `row_mask` with rows removed until none of the rest is identifiable in any of `designs`."""
    row_mask = row_mask.copy()
    while row_mask.any():
        is_identifiable = np.any([find_identifiable_rows(design[row_mask]) for design in designs], axis=0)
        if not is_identifiable.any():
            break
        row_mask[row_mask] = ~is_identifiable
    return row_mask


def build_design(covariates: pd.DataFrame, strata: pd.Series | None = None) -> np.ndarray:
    """Return the standardised terms of a regression on `covariates`, with a missing value at the mean.

    Parameters
    ----------
    covariates : DataFrame
        Numeric and categorical columns. Any `age` enters as the spline of the norms.
    strata : Series, optional
        A label for each row of `covariates`. Each label gets an intercept; by default there is one intercept.
    """
    encoded = encode_variables(covariates)
    ages = encoded["age"].to_numpy() if "age" in encoded else np.full(len(encoded), np.nan)
    terms = pd.DataFrame(np.column_stack([encoded, compute_spline_basis(ages, select_age_knots(ages))]))
    terms = terms.loc[:, terms.nunique() > 1]
    intercepts = np.ones(len(terms)) if strata is None else pd.get_dummies(strata).to_numpy(float)
    return np.column_stack([intercepts, ((terms - terms.mean()) / terms.std()).fillna(0)])


def is_saturated(design: np.ndarray) -> bool:
    """Return whether `design` leaves fewer than `MIN_CELL_SIZE` residual degrees of freedom."""
    return len(design) < MIN_CELL_SIZE or bool(len(design) - np.linalg.matrix_rank(design) < MIN_CELL_SIZE)


def count_cell_sizes(covariates: pd.DataFrame) -> pd.DataFrame:
    """Return, for each cell of `covariates`, how many rows share its level, or have a value if it is numeric."""
    sizes = {
        name: column.count() if is_numeric_column(column) else column.map(column.value_counts()).astype(float)
        for name, column in covariates.items()
    }
    return pd.DataFrame(sizes, covariates.index)


def suppress_covariates(covariates: pd.DataFrame, strata: pd.Series | None = None) -> pd.DataFrame:
    """Return `covariates` with missing values wherever they would make a row of a regression identifiable.

    A level with fewer than `MIN_CELL_SIZE` rows becomes missing. A row that is still identifiable, by a numeric value
    or a combination of levels, loses all its covariates. No row is dropped, because the difference from another fit
    that includes the row would disclose it.

    Parameters
    ----------
    covariates, strata
        As for `build_design`, with exactly the rows of the regression.
    """
    while True:
        suppressed = covariates.mask(count_cell_sizes(covariates) < MIN_CELL_SIZE)
        design = build_design(suppressed, strata)
        # A saturated design isolates every row, but has too few degrees of freedom for its Gram matrix to be saved.
        if not is_saturated(design) and suppressed.equals(covariates):
            suppressed.loc[find_identifiable_rows(design)] = np.nan
        if suppressed.equals(covariates):
            return covariates
        covariates = suppressed
