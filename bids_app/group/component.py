"""The interface between an analysis's part of the saved model and the predict level."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from markupsafe import Markup

from bids_app.core.measures import BlockSpec
from bids_app.core.messages import Message
from bids_app.dataset.model_codec import KeyTable
from bids_app.group.disclosure import ProtectedSample
from bids_app.report.group_page import Finding
from bids_app.stats.norms.model import ControlNorms


@dataclass(frozen=True, eq=False)
class ModelContext:
    """The parts of a saved model that all of its components share."""

    groups: list[str]
    control_group: str | None
    block_specs: Mapping[str, BlockSpec]  # by block name
    block_centres: Mapping[str, np.ndarray]  # the training means, by block name


@dataclass(frozen=True, eq=False)
class PredictionInput:
    """One new visit, measured as the model's study measured its own."""

    values: dict[str, np.ndarray]  # by block name
    variables: Mapping[tuple[str, ...], Mapping[str, Any]]  # the covariates, for each combination of modalities
    failed_modalities: set[str]  # those whose scans the study's QC rules exclude
    warnings: list[Message]
    local_control_count: int = 0  # of the controls by which `values` were corrected for their site
    local_norms: Mapping[str, ControlNorms] = field(default_factory=dict)  # replace the model's, by block name


@dataclass(frozen=True)
class VisitDiagnosis:
    """The groups that a visit is assigned to. Its sheet shows the other components' results for these alone."""

    candidate_groups: list[str]  # in order of probability
    modalities: set[str]  # those that the probabilities depend on


@dataclass(frozen=True, eq=False, kw_only=True)
class SheetContext:
    """What a component needs to render its part of one visit's prediction sheet."""

    model: ModelContext
    diagnosis: VisitDiagnosis | None

    @property
    def displayed_groups(self) -> list[str]:
        """The groups whose results the sheet shows: the two most probable, or all if there is no diagnosis."""
        return self.diagnosis.candidate_groups[:2] if self.diagnosis else self.model.groups


@dataclass(frozen=True, eq=False, kw_only=True)
class SheetPart:
    """A component's part of one visit's prediction sheet."""

    headline_phrases: Sequence[str] = ()  # those of a component that gives a diagnosis replace all others
    result_caveats: Sequence[Message] = ()  # about this result; they precede the visit's warnings
    model_caveats: Sequence[Message] = ()  # about the models that gave it; they follow the visit's warnings
    is_uncertain: bool = False
    heading: str = ""  # parts with the same heading share it
    summary: Markup = field(default_factory=Markup)  # on the printed page
    placeholder: str = ""  # shown if no part with this heading has a summary
    details: Markup = field(default_factory=Markup)  # after the printed page


@dataclass(frozen=True, eq=False, kw_only=True)
class ComponentScore:
    """A component's result for one visit."""

    cells: Mapping[str, object]  # by column of predictions.tsv; every visit has the same keys, with None for n/a
    warnings: Sequence[Message] = ()
    diagnosis: VisitDiagnosis | None = None
    build_sheet_part: Callable[[SheetContext], SheetPart] | None = None


@dataclass(frozen=True, eq=False)
class OverviewColumn:
    """A column of a table in predictions.html, with one cell for each row of predictions.tsv."""

    heading: str
    cells: Sequence[str]
    css_class: str = ""


@dataclass(frozen=True, eq=False, kw_only=True)
class ComponentOverview:
    """A component's part of predictions.html, which gathers every visit."""

    table_title: str = ""  # the columns of components with the same title share a table
    table_note: str = ""
    columns: Sequence[OverviewColumn] = ()
    is_primary: bool = False  # whether `columns` belong in the first table, beside the warnings
    findings: Sequence[str] = ()
    warnings: Sequence[Message] = ()
    assumption: str = ""  # a sentence for the last line of the log
    tables: Mapping[str, pd.DataFrame] = field(default_factory=dict)  # each is saved as predictions_NAME.tsv
    section: Markup = field(default_factory=Markup)


@dataclass(frozen=True, eq=False, kw_only=True)
class ComponentDescription:
    """A component's part of the section "Saved model" in the study's report."""

    scope: str = ""  # a sentence on what it predicts, which `--dry-run` logs too
    findings: Sequence[Finding] = ()
    section: Markup = field(default_factory=Markup)


class ModelComponent(ABC):
    """An analysis's part of the saved model. A subclass is a dataclass, whose fields are what is saved.

    Attributes
    ----------
    stored_keys : mapping
        The key in `model.json` of each field, as `ModelCodec` takes them, for the subclass and each dataclass in it
        that `prediction.schema` does not list.
    """

    stored_keys: ClassVar[KeyTable]

    @abstractmethod
    def apply_disclosure_control(self, sample: ProtectedSample, specs: Sequence[BlockSpec]) -> Self | None:
        """Return a component that isolates no participant, or None if there is none.

        Whatever was not fitted on `sample` must be fitted on it again. `specs` includes the component's blocks.
        """

    @abstractmethod
    def score_visit(self, visit: PredictionInput, context: ModelContext) -> ComponentScore:
        """Score `visit`, whose `values` hold only the blocks that it has enough observed features of."""

    def list_personal_data(self) -> list[str]:
        """Describe any data of individual participants that the component holds."""
        return []

    def list_caveats(self) -> list[Message]:
        """List the limitations that apply to every prediction."""
        return []

    def describe_columns(self) -> dict[str, str]:
        """Return descriptions of the component's columns, for the sidecar of predictions.tsv."""
        return {}

    def build_description(self, context: ModelContext) -> ComponentDescription:
        """Describe the component for the study's report."""
        return ComponentDescription()

    def build_overview(self, predictions: pd.DataFrame, context: ModelContext) -> ComponentOverview:
        """Summarise `predictions`, the content of predictions.tsv, which other jobs may have scored."""
        return ComponentOverview()
