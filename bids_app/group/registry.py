"""The registry of group analyses, and the options that select among them.

The description of the study, the norms and the saved model are not registered, because every run has them.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from bids_app.core.options import Options, declare_option
from bids_app.group.analyses.change.analysis import CHANGE
from bids_app.group.analyses.classify.analysis import CLASSIFY
from bids_app.group.analyses.compare.analysis import COMPARE
from bids_app.group.analyses.stage.analysis import STAGE
from bids_app.group.analyses.subtype.analysis import SUBTYPE
from bids_app.group.analyses.voxelwise.analysis import TBSS, VBM
from bids_app.group.analysis import Analysis

# In the order of the report's sections, and of the columns of predictions.tsv.
ANALYSES: tuple[Analysis[Any], ...] = (
    COMPARE,
    TBSS,
    VBM,
    CLASSIFY,
    STAGE,
    SUBTYPE,
    CHANGE,
)

if TYPE_CHECKING:
    AnalysisName = str
else:
    AnalysisName = Literal[tuple(analysis.name for analysis in ANALYSES)]


@dataclass(frozen=True, kw_only=True)
class GroupOptions(Options):
    title = "group level"

    analyses: tuple[AnalysisName, ...] = declare_option(
        ("compare", "classify", "stage", "change"), "which to run", min_length=1
    )
    analysis_name: str = declare_option("main", "results go to OUTPUT_DIR/group/NAME", "NAME", pattern=r"^\w[\w.+-]*$")
    protocol: Literal["matched-svm", "skeleton-svm", "event-staging"] | None = declare_option(
        None, "take a paper's choices; --config and flags win"
    )

    @property
    def selected_analyses(self) -> list[Analysis[Any]]:
        """The records of `analyses`, in the order of the registry."""
        return [analysis for analysis in ANALYSES if analysis.name in self.analyses]
