"""The registry record of the compare analysis, which has no options of its own."""

from typing import TYPE_CHECKING

from bids_app.core.options import RunOptions
from bids_app.group.analysis import Analysis

if TYPE_CHECKING:
    from bids_app.group.contract import AnalysisPlan
    from bids_app.group.study.study import Study


def _plan_analysis(study: Study, options: RunOptions) -> AnalysisPlan:
    from bids_app.group.analyses.compare.plan import plan_comparison_analysis

    return plan_comparison_analysis(study, options)


COMPARE = Analysis(name="compare", options_class=RunOptions, plan=_plan_analysis)
