"""Estimation of one group's rates of change, and the tables of rates and rate differences."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from bids_app.group.analyses.change.sources import FEATURE_KEY_COLUMNS, FRACTION_UNIT, LongitudinalSource
from bids_app.stats.effects import compute_q_values
from bids_app.stats.rates import compute_rate_differences, compute_t_test, estimate_group_rates
from bids_app.stats.subject_regressions import LongitudinalData, SubjectRegressions
from bids_app.stats.trials import ChangeVarianceComponents, bootstrap_rates

_RATE_COLUMNS = [
    *FEATURE_KEY_COLUMNS,
    *("group", "n", "rate", "ci_low", "ci_high", "sd", "se", "p_value", "q_value"),
    *("sd_of_rates", "sd_of_noise", "unit", "source"),
]


@dataclass(frozen=True, eq=False)
class GroupRateFit:
    """One group's rates. Every group's fit has the same measures, in the order of `sources`."""

    group: str
    sources: list[LongitudinalSource]
    longitudinal_data: list[LongitudinalData]  # one for each source
    regressions: SubjectRegressions
    rates: pd.DataFrame  # the sources' `measures` joined with `estimate_group_rates`, on the scale of the fit

    @classmethod
    def from_sources(cls, group: str, participant_ids: pd.Index, sources: list[LongitudinalSource]) -> GroupRateFit:
        longitudinal_data = [source.to_longitudinal_data(participant_ids) for source in sources]
        regressions = SubjectRegressions.concatenate([data.regressions for data in longitudinal_data], axis=1)
        measures = pd.concat([source.measures for source in sources], ignore_index=True)
        return cls(group, sources, longitudinal_data, regressions, measures.join(estimate_group_rates(regressions)))

    @property
    def has_follow_up(self) -> np.ndarray:
        """Whether each participant has a slope in any measure."""
        return self.regressions.time_sum_of_squares.any(1)

    def bootstrap_rates(self, counts: np.ndarray, columns: np.ndarray) -> tuple[np.ndarray, ChangeVarianceComponents]:
        """Estimate the measures `columns` in each resample of `counts`, of shape (bootstrap sample, participant)."""
        return bootstrap_rates(self.regressions[:, columns], self.rates.loc[columns], counts)


def _convert_log_slopes(table: pd.DataFrame, columns: list[str]) -> pd.DataFrame:
    """Convert `columns` from log slopes to fractional change per year, in the rows whose unit is a fraction."""
    table = table.copy()
    is_logarithmic = table["unit"] == FRACTION_UNIT
    with np.errstate(over="ignore"):
        table.loc[is_logarithmic, columns] = np.expm1(table.loc[is_logarithmic, columns])
    return table


def build_rates_table(fit: GroupRateFit) -> pd.DataFrame:
    """Tabulate the measures that have a rate. The index is that of `fit.rates`."""
    rates = fit.rates.dropna(subset="rate")
    table = rates.join(compute_t_test(rates["rate"], rates["se"], rates["n"] - 1)).assign(group=fit.group)
    table["q_value"] = compute_q_values(table["p_value"].to_numpy())
    _, variance_components = fit.bootstrap_rates(np.ones((1, len(fit.has_follow_up))), rates.index.to_numpy())
    # Delta method: the factor that converts the SD of a log slope to that of a fraction.
    scale = np.exp(rates["rate"].where(rates["unit"] == FRACTION_UNIT, 0))
    table["se"] *= scale
    table["sd"] = variance_components.compute_change_sd(1)[0] * scale
    table["sd_of_rates"] = (np.sqrt(variance_components.rate_variance[0]) * scale).where(
        variance_components.is_identifiable
    )
    table["sd_of_noise"] = pd.Series(np.sqrt(variance_components.noise_variance[0]), rates.index).where(
        variance_components.is_identifiable
    )
    return _convert_log_slopes(table, ["rate", "ci_low", "ci_high"])[_RATE_COLUMNS]


def build_rate_differences_table(rates_a: pd.DataFrame, rates_b: pd.DataFrame) -> pd.DataFrame:
    """Compare two results of `build_rates_table`, and sort by ascending p-value."""
    rates_a, rates_b = rates_a.align(rates_b, "inner", axis=0)
    table = (
        rates_a[FEATURE_KEY_COLUMNS]
        .assign(group_a=rates_a["group"], group_b=rates_b["group"])
        .join(compute_rate_differences(rates_a, rates_b))
    )
    table["q_value"] = compute_q_values(table["p_value"].to_numpy(float))
    return table.assign(unit=rates_a["unit"]).sort_values("p_value", kind="stable")
