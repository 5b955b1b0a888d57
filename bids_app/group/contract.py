"""The plan and the result that an analysis returns to the group level."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from bids_app.core.imaging.volume import Volume
from bids_app.core.measures import BlockSpec
from bids_app.core.messages import Message
from bids_app.dataset.layout import VisitId
from bids_app.group.component import ModelComponent
from bids_app.group.norms.centiles import NormativeComparison
from bids_app.group.study.measurements import StudyFeatures
from bids_app.report.group_page import FigureFactory, Finding, GroupPair, PairSummary, ReportSection
from bids_app.stats.norms.model import ControlNorms

PAIR_COLUMNS = ["group_a", "group_b"]  # the columns that name the two groups of a comparison


@dataclass(frozen=True, eq=False, kw_only=True)
class AnalysisPlan:
    """What an analysis will do, as determined before any feature is extracted."""

    run: Callable[[StudyFeatures], AnalysisResult] | None = None  # None if it is skipped; `notes` gives the reason
    blocks: Sequence[BlockSpec] = ()  # the features to extract before `run` is called
    validation_participants: frozenset[str] = frozenset()  # they must be excluded from study templates
    notes: Sequence[Message] = ()  # what is skipped or assumed
    steps: Sequence[str] = ()  # the log lines of --dry-run


@dataclass(frozen=True, eq=False, kw_only=True)
class ModelComponents:
    """An analysis's contribution to the saved model."""

    training_visits: pd.Index  # those that it was fitted on
    required_blocks: Sequence[BlockSpec]  # the features that it requires of a new visit
    norms: Mapping[BlockSpec, ControlNorms] = field(default_factory=dict)  # for the z-scores of new visits
    component: ModelComponent | None = None  # of the class that the analysis's record names


@dataclass(frozen=True, eq=False, kw_only=True)
class AnalysisResult:
    """The outputs of an analysis. Files are keyed by their path in the results directory, without the extension.

    Attributes
    ----------
    tables, column_descriptions : mapping
        The TSV files, and the descriptions of their columns for the sidecars.
    documents : mapping
        JSON files. One with the key of a table replaces that table's sidecar.
    images : mapping
        Volumes in standard space. A callable is evaluated when the image is written, which saves memory.
    figures : mapping
        Figure factories, by the name that the section's template uses.
    findings, section
        The analysis's section of the report, and the findings that open it.
    pair_results : mapping
        Its cells of the report's summary table.
    methods, references
        The sentences of its methods paragraph, and full references by the short citation used in them.
    atlases : sequence of str
        The bundled atlases that it uses in addition to those of its features.
    notes : sequence of Message
        What was skipped or assumed.
    samples : mapping
        Group labels by visit, for each named sample that gets its own Table 1.
    normative_comparisons : mapping
        Each visit's values with the controls' reference range, for the participant's page.
    model_components : ModelComponents, optional
        Its contribution to the saved model.
    """

    tables: Mapping[str, pd.DataFrame] = field(default_factory=dict)
    column_descriptions: Mapping[str, str] = field(default_factory=dict)
    documents: Mapping[str, dict[str, Any]] = field(default_factory=dict)
    images: Mapping[str, Volume | Callable[[], Volume]] = field(default_factory=dict)
    figures: Mapping[str, FigureFactory] = field(default_factory=dict)
    findings: Sequence[Finding] = ()
    pair_results: Mapping[GroupPair, PairSummary] = field(default_factory=dict)
    section: ReportSection | None = None
    methods: Sequence[str] = ()
    references: Mapping[str, str] = field(default_factory=dict)
    atlases: Sequence[str] = ()
    notes: Sequence[Message] = ()
    samples: Mapping[str, pd.Series] = field(default_factory=dict)
    normative_comparisons: Mapping[VisitId, Sequence[NormativeComparison]] = field(default_factory=dict)
    model_components: ModelComponents | None = None
