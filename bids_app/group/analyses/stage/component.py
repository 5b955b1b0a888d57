"""The saved event-based models, and the stage that they give a new visit."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Literal, Self

import numpy as np
import pandas as pd

from bids_app.core.formatting import join_with_and
from bids_app.core.measures import BlockSpec
from bids_app.core.messages import Message
from bids_app.group.component import (
    ComponentDescription,
    ComponentOverview,
    ComponentScore,
    ModelComponent,
    ModelContext,
    OverviewColumn,
    PredictionInput,
    SheetContext,
    SheetPart,
)
from bids_app.group.disclosure import ProtectedSample
from bids_app.group.norms.reference_ranges import describe_direction
from bids_app.group.progression.saved_biomarkers import (
    BIOMARKER_STORED_KEYS,
    STAGE_HEADING,
    SavedBiomarkers,
    build_stage_overview,
    describe_missing_stage,
)
from bids_app.report import display_names
from bids_app.report.rendering import format_number, render_template_file
from bids_app.staging.mixture import BiomarkerMixtures
from bids_app.staging.model import EventSequenceModel
from bids_app.staging.uncertainty import compute_stage_intervals
from bids_app.staging.verdict import SequenceConclusion

SavedStagingVerdict = Literal[SequenceConclusion, "untested"]  # a model of format 1 is untested

_SUMMARY_TEMPLATE = Path(__file__).with_name("sheet_summary.html")
_DETAILS_TEMPLATE = Path(__file__).with_name("sheet_details.html")
_MAX_SHEET_EVENTS = 16  # divided among the stages on a sheet
_UNORDERED_LABEL = "Counted as abnormal"
# For each verdict, the label of the events up to a visit's stage, and the interpretation of that stage.
_STAGE_WORDING = {
    "sequence": ("Events so far, first to latest", "a point in the sequence"),
    "uncertain": (_UNORDERED_LABEL, "perhaps only a severity; the order is not established"),
    "no-sequence": (_UNORDERED_LABEL, "a severity; the order shows only what is most affected"),
    "subtypes": (_UNORDERED_LABEL, "a rough severity; the disorder has more than one pattern"),
    "untested": (_UNORDERED_LABEL, "perhaps only a severity; the order was not tested"),
}


@dataclass(frozen=True, eq=False)
class SavedStaging(SavedBiomarkers):
    """One group's event-based model."""

    events: list[str]  # biomarker names, in the fitted order
    model: EventSequenceModel
    verdict: SavedStagingVerdict

    def build_caveat(self, group: str) -> Message | None:
        """Return the caveat of `verdict` for the stages of `group`, or None if a sequence was established."""
        match self.verdict:
            case "sequence":
                return None
            case "uncertain":
                return Message(
                    "stage_order_uncertain",
                    t"An order of events for {group} is not established, so its stage may only measure severity.",
                )
            case "no-sequence":
                return Message(
                    "stage_without_sequence",
                    t"The study found no sequence of events for {group}, so its stage is a measure of severity.",
                )
            case "subtypes":
                return Message(
                    "stage_with_subtypes",
                    t"The study found more than one pattern in {group}, so its single stage is only a rough severity.",
                )
            case "untested":
                return Message(
                    "stage_order_untested",
                    t"This model predates the test for an order of events, so its stage for {group} may only measure "
                    t"severity. Train it again to have the order tested.",
                )


@dataclass(frozen=True)
class StageView:
    """A visit's stage under one group's model, as its sheet shows it."""

    group: str
    stage: int
    last_stage: int
    low: int  # with `high`, the 90% interval
    high: int
    label: str
    interpretation: str
    events: list[str]  # up to `stage`, each with its direction

    @classmethod
    def from_posterior(
        cls, group: str, posterior: np.ndarray, staging: SavedStaging, blocks: display_names.BlockSpecsByName
    ) -> StageView:
        stage = int(posterior.argmax())
        low, high = compute_stage_intervals(posterior).tolist()
        is_increase = staging.model.scaler.scale[staging.model.order] > 0
        events = []
        for event, is_higher in zip(staging.events[:stage], is_increase.tolist(), strict=False):
            feature = display_names.find_feature_column(event, staging.feature_set_name, blocks)
            direction = describe_direction(feature[2] if feature else None, is_higher)
            phrase = display_names.format_feature_phrase(event, staging.feature_set_name, blocks, include_article=False)
            events.append(f"{direction} {phrase}")
        return cls(group, stage, len(staging.events), low, high, *_STAGE_WORDING[staging.verdict], events)


@dataclass(frozen=True, eq=False)
class StagingComponent(ModelComponent):
    """The event-based model of each staged group. It gives the columns `stage_GROUP`."""

    models: dict[str, SavedStaging]  # by group

    def apply_disclosure_control(self, sample: ProtectedSample, specs: Sequence[BlockSpec]) -> Self | None:
        models = {}
        for group, saved in self.models.items():
            if scaler := saved.refit_scaler(saved.model.scaler, sample, specs):
                mixtures = saved.model.mixtures.remove_training_values()
                models[group] = replace(saved, model=replace(saved.model, scaler=scaler, mixtures=mixtures))
        return replace(self, models=models) if models else None

    def score_visit(self, visit: PredictionInput, context: ModelContext) -> ComponentScore:
        cells: dict[str, int | None] = {}
        posteriors = {}
        warnings = []
        for group, saved in self.models.items():
            stage = None
            if sample := saved.extract_sample(visit):
                posteriors[group] = saved.model.predict_stage_posterior(sample)[0]
                stage = int(posteriors[group].argmax())
                warnings += saved.list_covariate_warnings(visit)
            cells[f"stage_{group}"] = stage
        return ComponentScore(
            cells=cells, warnings=warnings, build_sheet_part=partial(self._build_sheet_part, posteriors)
        )

    def _build_sheet_part(self, posteriors: Mapping[str, np.ndarray], context: SheetContext) -> SheetPart:
        stages = [
            StageView.from_posterior(group, posterior, self.models[group], context.model.block_specs)
            for group, posterior in posteriors.items()
        ]
        displayed = [stage for stage in stages if stage.group in context.displayed_groups]
        max_event_count = _MAX_SHEET_EVENTS // max(1, len(displayed))
        return SheetPart(
            headline_phrases=[f"stage {stage.stage} of {stage.last_stage} for {stage.group}" for stage in stages],
            model_caveats=self._list_group_caveats(context.displayed_groups),
            heading=STAGE_HEADING,
            summary=render_template_file(_SUMMARY_TEMPLATE, stages=displayed, max_event_count=max_event_count),
            placeholder=describe_missing_stage(context),
            details=render_template_file(_DETAILS_TEMPLATE, stages=stages),
        )

    def _list_group_caveats(self, groups: Collection[str]) -> list[Message]:
        caveats = (saved.build_caveat(group) for group, saved in self.models.items() if group in groups)
        return [caveat for caveat in caveats if caveat]

    def list_caveats(self) -> list[Message]:
        return self._list_group_caveats(self.models)

    def build_description(self, context: ModelContext) -> ComponentDescription:
        return ComponentDescription(scope=f"It stages {join_with_and(self.models)}.")

    def build_overview(self, predictions: pd.DataFrame, context: ModelContext) -> ComponentOverview:
        columns = [
            OverviewColumn(
                heading=f"Stage for {group}, of {len(saved.events)}",
                cells=[format_number(stage, ".0f") for stage in predictions[f"stage_{group}"]],
                css_class="n",
            )
            for group, saved in self.models.items()
        ]
        return build_stage_overview(columns)


StagingComponent.stored_keys = {
    **BIOMARKER_STORED_KEYS,
    StagingComponent: {"models": "models"},
    SavedStaging: {"events": "events", "model": "model", "verdict": "verdict"},
    EventSequenceModel: {"scaler": "norms", "mixtures": "mixtures", "order": "order"},
    BiomarkerMixtures: {
        "grid": "grid",
        "normal_density": "normal",
        "abnormal_density": "abnormal",
        "log_ratio": "log_ratio",
    },
}
