"""A group's yearly rate of change in each measure, and the difference between two groups' rates."""

from dataclasses import replace

import numpy as np
import pandas as pd
from scipy import stats

from bids_app.stats.metrics import ALPHA
from bids_app.stats.mixed_model import fit_random_slope_model
from bids_app.stats.subject_regressions import SubjectRegressions

MIN_FOLLOW_UP_PARTICIPANTS = 3
# With fewer participants, the intercept-slope correlation is overfitted and the intervals are too narrow.
MIN_RANDOM_INTERCEPT_PARTICIPANTS = 30
_RELATIVE_TOLERANCE = 1e-9  # of a measure's magnitude


def estimate_group_rates(regressions: SubjectRegressions) -> pd.DataFrame:
    """Return a row for each measure, with `n`, `rate`, `se` and the mixed model's `slope_ratio`.

    All but `n` are NaN for a measure with too few slopes, or with no within-participant variation.
    """
    within_variation = np.sqrt(
        (regressions.residual_sum_of_squares + regressions.time_sum_of_squares * regressions.slope**2).sum(0)
    )
    has_change = within_variation > _RELATIVE_TOLERANCE * np.abs(regressions.mean_value).max(0, initial=0)
    is_estimable = (regressions.slope_count >= MIN_FOLLOW_UP_PARTICIPANTS) & has_change
    table = pd.DataFrame({"n": regressions.slope_count, "rate": np.nan, "se": np.nan, "slope_ratio": np.nan})
    if is_estimable.any():
        uses_levels = regressions.slope_count >= MIN_RANDOM_INTERCEPT_PARTICIPANTS
        regressions = replace(regressions, observation_count=regressions.observation_count * uses_levels)
        fit = fit_random_slope_model(regressions[:, is_estimable])
        estimates = np.c_[fit.slope, fit.standard_error, fit.slope_variance_ratio]
        table.loc[is_estimable, ["rate", "se", "slope_ratio"]] = estimates
    return table


def compute_t_test(estimate: pd.Series, standard_error: pd.Series, df: pd.Series) -> pd.DataFrame:
    """Return the 95% interval and the two-sided p-value of each estimate."""
    margin = stats.t.isf(ALPHA / 2, df) * standard_error
    p_value = 2 * stats.t.sf((estimate / standard_error).abs(), df)
    return pd.DataFrame({"ci_low": estimate - margin, "ci_high": estimate + margin, "p_value": p_value})


def compute_rate_differences(first: pd.DataFrame, second: pd.DataFrame) -> pd.DataFrame:
    """Return the `rate` of `second` minus that of `first`, with Welch's test from their `se` and `n` columns."""
    difference = second["rate"] - first["rate"]
    standard_error = np.hypot(first["se"], second["se"])
    df = 1 / sum((group["se"] / standard_error) ** 4 / (group["n"] - 1) for group in (first, second))
    table = pd.DataFrame({"n_a": first["n"], "n_b": second["n"], "difference": difference})
    return table.join(compute_t_test(difference, standard_error, df))
