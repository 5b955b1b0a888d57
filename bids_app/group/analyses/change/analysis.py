"""The options and the registry record of the change analysis."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

from bids_app.core.options import FieldConstraints, RunOptions, declare_option
from bids_app.group.analysis import Analysis

if TYPE_CHECKING:
    from bids_app.group.contract import AnalysisPlan
    from bids_app.group.study.study import Study

TrialYears = Annotated[float, FieldConstraints(ge=0.05, le=20)]
SlowingFraction = Annotated[float, FieldConstraints(ge=0.01, le=1)]


@dataclass(frozen=True, kw_only=True)
class ChangeOptions(RunOptions):
    title = "group level: change"

    trial_years: tuple[TrialYears, ...] = declare_option(
        (1.0, 2.0), "the lengths of the trials to size", "X", min_length=1
    )
    trial_slowing: tuple[SlowingFraction, ...] = declare_option(
        (0.25, 0.5), "the shares of the change that a treatment would prevent; 0.25 is a quarter", "X", min_length=1
    )
    trial_power: float = declare_option(0.8, "the trials' power, in a two-sided test at 5%", "X", ge=0.5, le=0.99)
    keep_scanner_changes: bool = declare_option(False, "let rates run across a change of scanner, protocol or site")


def _plan_analysis(study: Study, options: ChangeOptions) -> AnalysisPlan:
    from bids_app.group.analyses.change.run import plan_change_analysis

    return plan_change_analysis(study, options)


CHANGE = Analysis(name="change", options_class=ChangeOptions, plan=_plan_analysis)
