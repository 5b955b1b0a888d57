"""The options and the registry record of the stage analysis."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from bids_app.core.options import declare_option
from bids_app.group.analysis import Analysis
from bids_app.group.progression.options import BiomarkerOptions

if TYPE_CHECKING:
    from bids_app.group.component import ModelComponent
    from bids_app.group.contract import AnalysisPlan
    from bids_app.group.study.study import Study


@dataclass(frozen=True, kw_only=True)
class StagingOptions(BiomarkerOptions):
    mixture: Literal["kde", "gaussian"] = declare_option("kde", "the densities before and after each event")

    @property
    def has_bootstrap_selection(self) -> bool:
        """Whether each bootstrap sample selects its own biomarkers."""
        return self.biomarker_rule == "lenient" and not self.biomarkers


def _plan_analysis(study: Study, options: StagingOptions) -> AnalysisPlan:
    from bids_app.group.analyses.stage.run import plan_staging_analysis

    return plan_staging_analysis(study, options)


def _load_component_class() -> type[ModelComponent]:
    from bids_app.group.analyses.stage.component import StagingComponent

    return StagingComponent


STAGE = Analysis(
    name="stage", options_class=StagingOptions, plan=_plan_analysis, load_component_class=_load_component_class
)
