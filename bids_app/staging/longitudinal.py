"""Validation of stages against follow-up visits, clinical scores and age.

Throughout, `visits` is indexed by participant and session. Its columns are `stage`, `order` (the chronological rank of
the visit within its participant), `years`, `site` and `scanner_segment`, which changes with the scanner or protocol.
"""

from dataclasses import asdict, dataclass

import numpy as np
import pandas as pd
from scipy import stats

from bids_app.stats.mixed_model import fit_random_intercept_model, fit_simple_regression

_MIN_REGRESSION_PARTICIPANTS = 5
_MIN_MIXED_MODEL_PARTICIPANTS = 3  # whose variable differs between visits


def select_baseline_visits(visits: pd.DataFrame) -> pd.DataFrame:
    """Return the row of `visits` with the lowest `order` for each participant."""
    return visits.loc[visits.groupby(level=0)["order"].idxmin()]


def build_follow_up_table(visits: pd.DataFrame) -> pd.DataFrame:
    """Return a row for each follow-up visit, which compares it with the same participant's baseline."""
    baseline_visits = select_baseline_visits(visits)
    follow_ups = visits.drop(baseline_visits.index)
    baselines = baseline_visits.droplevel(1).reindex(follow_ups.index.get_level_values(0)).set_axis(follow_ups.index)
    scanner_switched = (
        follow_ups["site"].notna() & baselines["site"].notna() & (follow_ups["site"] != baselines["site"])
    )
    scanner_switched |= follow_ups["scanner_segment"] != baselines["scanner_segment"]
    return pd.DataFrame(
        {
            "baseline_stage": baselines["stage"],
            "stage": follow_ups["stage"],
            "years": follow_ups["years"] - baselines["years"],
            "scanner_switched": scanner_switched,
        }
    )


def select_first_and_last_visits(visits: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the first and the last visit of each participant who has two or more, both indexed by participant."""
    visit_ranks = visits.groupby(level=0)["order"]
    has_follow_up = visit_ranks.size() > 1
    first_visits = visits.loc[visit_ranks.idxmin()[has_follow_up].tolist()]
    last_visits = visits.loc[visit_ranks.idxmax()[has_follow_up].tolist()]
    return first_visits.droplevel(1), last_visits.droplevel(1)


@dataclass(frozen=True)
class SignTestResult:
    """Counts of participants by their change of stage from first to last visit, as the columns of `sign_test.tsv`."""

    advanced: int
    retreated: int
    stayed: int
    p_value: float  # one-sided, under the null hypothesis that increases and decreases are equally probable


def run_sign_test(visits: pd.DataFrame) -> SignTestResult:
    """Test whether stages increase more often than they decrease.

    Each participant is counted once, because their visits share a baseline. Ties are excluded, so the p-value is 1 for
    a model whose stages never change, and for a study with no follow-up.
    """
    first_visits, last_visits = select_first_and_last_visits(visits.dropna(subset="stage"))
    changes = last_visits["stage"] - first_visits["stage"]
    increase_count = int((changes > 0).sum())
    decrease_count = int((changes < 0).sum())
    p_value = float(stats.binom.sf(increase_count - 1, increase_count + decrease_count, 0.5))
    return SignTestResult(increase_count, decrease_count, len(changes) - increase_count - decrease_count, p_value)


def _centre_within_participants(table: pd.DataFrame) -> pd.DataFrame:
    return table - table.groupby(level=0).transform("mean")


def estimate_annual_change(values: pd.DataFrame, years: pd.Series) -> pd.DataFrame:
    """Average the participants' least-squares slopes against `years`, for each column of `values`.

    Both arguments are indexed by participant and session. The result has a row for each column of `values`, and the
    columns `per_year`, `standard_error` and `n`.
    """
    observed_years = values.notna().mul(years, axis=0).where(values.notna())
    centred_years = _centre_within_participants(observed_years)
    centred_values = _centre_within_participants(values.where(observed_years.notna()))
    sums_of_products = (centred_years * centred_values).groupby(level=0).sum()
    sums_of_squares = (centred_years**2).groupby(level=0).sum()
    slopes = sums_of_products / sums_of_squares.replace(0, np.nan)
    return pd.DataFrame({"per_year": slopes.mean(), "standard_error": slopes.sem(), "n": slopes.count()})


def regress_on_stage(
    visits: pd.DataFrame, variable: pd.Series, include_mixed_model: bool = True
) -> list[dict[str, object]]:
    """Regress `variable` on stage, and return a table row for each model that has enough data.

    The `baseline` model is a simple regression of the baseline visits. With `include_mixed_model`, the `mixed` model
    fits all visits with a random intercept for each participant.
    """
    rows: list[dict[str, object]] = []
    for model_name, model_visits in (("baseline", select_baseline_visits(visits)), ("mixed", visits)):
        response = variable.reindex(model_visits.index).dropna()
        stages = model_visits.loc[response.index, "stage"].to_numpy(float)
        participant_ids = response.index.get_level_values(0)
        if participant_ids.nunique() < _MIN_REGRESSION_PARTICIPANTS or np.ptp(stages) == 0 or response.nunique() < 2:
            continue
        if model_name == "baseline":
            fit = fit_simple_regression(stages, response.to_numpy())
        elif include_mixed_model and (response.groupby(level=0).nunique() > 1).sum() >= _MIN_MIXED_MODEL_PARTICIPANTS:
            fit = fit_random_intercept_model(stages, response.to_numpy(), participant_ids.to_numpy(str))
        else:
            continue
        rows.append(
            {
                "variable": variable.name,
                "model": model_name,
                **asdict(fit),
                "people": participant_ids.nunique(),
                "visits": len(stages),
            }
        )
    return rows
