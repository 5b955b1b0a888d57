"""The options and the registry record of the subtype analysis."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from bids_app.core.options import declare_option
from bids_app.group.analysis import Analysis
from bids_app.group.progression.options import BiomarkerOptions
from bids_app.subtypes import MAX_SUBTYPES

if TYPE_CHECKING:
    from bids_app.group.component import ModelComponent
    from bids_app.group.contract import AnalysisPlan
    from bids_app.group.study.study import Study


@dataclass(frozen=True, kw_only=True)
class SubtypeOptions(BiomarkerOptions):
    max_subtypes: int = declare_option(MAX_SUBTYPES, "the most subtypes to try in each group", "N", ge=1, le=10)


def _plan_analysis(study: Study, options: SubtypeOptions) -> AnalysisPlan:
    from bids_app.group.analyses.subtype.run import plan_subtype_analysis

    return plan_subtype_analysis(study, options)


def _load_component_class() -> type[ModelComponent]:
    from bids_app.group.analyses.subtype.component import SubtypeComponent

    return SubtypeComponent


SUBTYPE = Analysis(
    name="subtype", options_class=SubtypeOptions, plan=_plan_analysis, load_component_class=_load_component_class
)
