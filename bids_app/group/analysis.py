"""The record that registers a group analysis. `--help` imports it, so it imports nothing heavy."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from bids_app.core.options import Options, RunOptions, Settings, declare_option

if TYPE_CHECKING:
    from bids_app.group.component import ModelComponent
    from bids_app.group.contract import AnalysisPlan
    from bids_app.group.study.study import Study


@dataclass(frozen=True, kw_only=True)
class Analysis[AnalysisOptions: Options]:
    """A group analysis. Its functions import their modules when they are called.

    Attributes
    ----------
    name : str
        Its value of `--analyses`, and the key of its component in `model.json`.
    options_class : type
        The dataclass that declares its options.
    plan : callable
        `plan(study, options)` returns an `AnalysisPlan`. It is cheap and writes nothing, since `--dry-run` calls it.
    load_component_class : callable, optional
        Returns the class of the component that the analysis adds to the saved model.
    is_voxelwise : bool
        Whether it runs permutation tests on whole maps, which a cluster job needs more memory and time for.
    """

    name: str
    options_class: type[AnalysisOptions]
    plan: Callable[[Study, AnalysisOptions], AnalysisPlan]
    load_component_class: Callable[[], type[ModelComponent]] | None = None
    is_voxelwise: bool = False

    def build_plan(self, study: Study, settings: Settings) -> AnalysisPlan:
        """Plan the analysis of `study`, with its own options from `settings`."""
        return self.plan(study, settings.get_options(self.options_class))


@dataclass(frozen=True, kw_only=True)
class PermutationOptions(RunOptions):
    """The base class of the options of analyses that run permutation tests."""

    title = "group level"

    permutations: int = declare_option(
        999, "for the p-values of classification, TBSS and VBM; 0 skips them", "N", ge=0, le=100_000
    )
