"""The options and the registry record of the classify analysis."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from bids_app.core.options import declare_option
from bids_app.group.analysis import Analysis, PermutationOptions

if TYPE_CHECKING:
    from bids_app.group.component import ModelComponent
    from bids_app.group.contract import AnalysisPlan
    from bids_app.group.study.study import Study

DEFAULT_MATCH_TOLERANCE = 0.2
_MATCHING = {"balance": "matching"}


@dataclass(frozen=True, kw_only=True)
class ClassificationOptions(PermutationOptions):
    """The options of balancing and of the learner. A matching option implies `balance="matching"`."""

    title = "group level: classification"

    balance: Literal["weights", "matching"] = declare_option(
        "weights", "how groups are made alike; an option of matching implies matching"
    )
    matching: Literal["pairs", "all"] | None = declare_option(
        None, "match each pair by itself (default), or all groups at once", implies=_MATCHING
    )
    match_tolerance: float | None = declare_option(
        None, f"the largest standardised difference (default: {DEFAULT_MATCH_TOLERANCE})", "X", implies=_MATCHING, gt=0
    )
    matched_per_group: int | None = declare_option(
        None, "match at most this many; the rest validate", "N", implies=_MATCHING, ge=5
    )
    ranking: Literal["fisher", "relieff"] | None = declare_option(None, "use the papers' SVM, with features ranked so")
    kernel: Literal["linear", "rbf"] | None = declare_option(None, "use the papers' SVM, with this kernel")
    inner_folds: int = declare_option(5, "that tune each model", "N", ge=2, le=20)

    @property
    def is_weighted(self) -> bool:
        return self.balance == "weights"

    @property
    def effective_match_tolerance(self) -> float:
        return self.match_tolerance or DEFAULT_MATCH_TOLERANCE


def _plan_analysis(study: Study, options: ClassificationOptions) -> AnalysisPlan:
    from bids_app.group.analyses.classify.plan import plan_classification_analysis

    return plan_classification_analysis(study, options)


def _load_component_class() -> type[ModelComponent]:
    from bids_app.group.analyses.classify.component import ClassifierComponent

    return ClassifierComponent


CLASSIFY = Analysis(
    name="classify",
    options_class=ClassificationOptions,
    plan=_plan_analysis,
    load_component_class=_load_component_class,
)
