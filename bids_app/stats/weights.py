"""Overlap weights (Li and Li 2019), which balance confounders between groups without excluding any participant."""

import numpy as np
import pandas as pd

from bids_app.stats.matching import MIN_GROUP_SIZE
from bids_app.stats.variables import add_age_squared, encode_variables, is_numeric_column

# A weak penalty, which only keeps the coefficients finite where the groups are separable.
_RIDGE_PENALTY = 0.25
_MIN_OBSERVED_FRACTION = 0.5  # of a group's rows, for the group to count as having a variable
_MIN_EFFECTIVE_FRACTION = 0.5  # of the size of a small group


def _build_propensity_terms(variables: pd.DataFrame, groups: pd.Series) -> np.ndarray:
    """Return centred terms: numeric variables in SDs and levels as indicators, with missing values at the mean.

    A variable that only one group has, such as a motor score in patients, cannot be balanced and is omitted.
    """
    is_shared = (variables.notna().groupby(groups).mean() >= _MIN_OBSERVED_FRACTION).sum() > 1
    variables = variables.loc[:, is_shared]
    numeric_names = [name for name, column in variables.items() if is_numeric_column(column)]
    variables = variables.assign(**{name: variables[name] - variables[name].mean() for name in numeric_names})
    encoded = encode_variables(add_age_squared(variables))
    encoded = encoded.loc[:, encoded.std() > 0]
    scales = encoded.std().where(encoded.nunique() > 2, encoded.max() - encoded.min())
    return ((encoded - encoded.mean()) / scales).fillna(0).to_numpy()


def compute_overlap_weights(variables: pd.DataFrame, groups: pd.Series) -> pd.Series:
    """Return the generalised overlap weight of each row of `variables`, normalised to sum to 1 in each of `groups`."""
    terms = _build_propensity_terms(variables, groups)
    weights = pd.Series(1.0, groups.index)
    if terms.size:
        from sklearn.linear_model import LogisticRegression  # slow to import

        classes = groups.factorize()[0]
        model = LogisticRegression(alpha=_RIDGE_PENALTY, solver="newton-cholesky", tol=1e-8).fit(terms, classes)
        propensities = np.maximum(model.predict_proba(terms), 1e-12)
        weights[:] = 1 / (1 / propensities).sum(1) / propensities[np.arange(len(classes)), classes]
    return weights / weights.groupby(groups).transform("sum")


def compute_effective_sample_size(weights: np.ndarray) -> float:
    """Return Kish's effective sample size for `weights`."""
    return float(weights.sum() ** 2 / (weights**2).sum())


def compute_required_effective_size(group_size: int) -> float:
    """Return the effective size below which a group of `group_size` overlaps too little with the others.

    Any unequal weights put the effective size below `group_size`, and chance differences make them unequal. So a small
    group needs only a fraction of its size, instead of `MIN_GROUP_SIZE`.
    """
    return min(MIN_GROUP_SIZE, _MIN_EFFECTIVE_FRACTION * group_size)
