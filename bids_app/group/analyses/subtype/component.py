"""The saved subtype models, and the subtype and stage that they give a new visit."""

from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Self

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
from bids_app.group.progression.saved_biomarkers import (
    BIOMARKER_STORED_KEYS,
    STAGE_HEADING,
    SavedBiomarkers,
    build_stage_overview,
    describe_missing_stage,
)
from bids_app.report import display_names
from bids_app.report.rendering import format_probability, render_template_file
from bids_app.subtypes.events import ZScoreEvents
from bids_app.subtypes.likelihood import SubtypeMixture
from bids_app.subtypes.model import SubtypeModel

_SUMMARY_TEMPLATE = Path(__file__).with_name("sheet_summary.html")
_DETAILS_TEMPLATE = Path(__file__).with_name("sheet_details.html")


def _get_column_names(group: str) -> tuple[str, str, str]:
    """Return the columns of predictions.tsv that hold the fields of a `SubtypePrediction` for `group`."""
    return f"subtype_{group}", f"subtype_probability_{group}", f"subtype_stage_{group}"


@dataclass(frozen=True, eq=False)
class SubtypePrediction:
    """A visit's subtype and stage under one group's model."""

    subtype: int | None  # from 1; None at the first and the last stage, where the subtypes do not differ
    probability: float | None
    stage: int

    @classmethod
    def from_values(cls, subtype: float, probability: float, stage: float) -> SubtypePrediction:
        """Build a prediction from numbers, of which `subtype` is NaN if it is undefined."""
        if pd.isna(subtype):
            return cls(None, None, int(stage))
        return cls(int(subtype), float(probability), int(stage))


@dataclass(frozen=True, eq=False)
class SavedSubtypes(SavedBiomarkers):
    """One group's subtype model."""

    model: SubtypeModel
    top_biomarkers: list[list[str]]  # the most abnormal, for each subtype

    def build_caveat(self, group: str) -> Message:
        """Return the caveat that applies to every prediction for `group`."""
        if len(self.top_biomarkers) == 1:
            return Message(
                "subtype_model_with_one_pattern",
                t"The subtype model of {group} has only one pattern, so it does not tell subtypes apart.",
            )
        return Message(
            "subtype_order_assumed",
            t"The subtype model of {group} assumes an order of events, so its stage may only measure severity.",
        )

    def format_prediction(self, prediction: SubtypePrediction) -> str:
        """Format `prediction` as in `subtype 1 of 2 (93%), at z-score stage 4 of 12`."""
        subtype_count, last_stage = self.model.mixture.orders.shape
        text = f"subtype {prediction.subtype} of {subtype_count}" if prediction.subtype else "no subtype"
        # With one subtype the probability is always 1, which would read as certainty.
        if prediction.probability is not None and subtype_count > 1:
            text += f" ({format_probability(prediction.probability)})"
        return f"{text}, at z-score stage {prediction.stage} of {last_stage}"

    def describe_pattern(self, subtype: int | None, blocks: display_names.BlockSpecsByName) -> str:
        """Name the most abnormal biomarkers of `subtype`, which counts from 1."""
        if not subtype:
            return "At this stage all subtypes look alike."
        phrases = join_with_and(
            display_names.format_feature_phrase(name, self.feature_set_name, blocks)
            for name in self.top_biomarkers[subtype - 1]
        )
        return f"Most affected in that subtype: {phrases}."


@dataclass(frozen=True)
class SubtypeView:
    """A visit's subtype under one group's model, as its sheet shows it."""

    group: str
    description: str
    pattern: str


@dataclass(frozen=True, eq=False)
class SubtypeComponent(ModelComponent):
    """The subtype model of each group. It gives the columns that start with `subtype_`."""

    models: dict[str, SavedSubtypes]  # by group

    def apply_disclosure_control(self, sample: ProtectedSample, specs: Sequence[BlockSpec]) -> Self | None:
        models = {
            group: replace(saved, model=replace(saved.model, scaler=scaler))
            for group, saved in self.models.items()
            if (scaler := saved.refit_scaler(saved.model.scaler, sample, specs))
        }
        return replace(self, models=models) if models else None

    def score_visit(self, visit: PredictionInput, context: ModelContext) -> ComponentScore:
        cells: dict[str, object] = {}
        predictions = {}
        warnings = []
        for group, saved in self.models.items():
            columns = _get_column_names(group)
            cells |= dict.fromkeys(columns)
            if sample := saved.extract_sample(visit):
                assignment = saved.model.assign_subtypes(sample)
                predictions[group] = SubtypePrediction.from_values(
                    assignment.subtype[0], assignment.probability[0], assignment.stage[0]
                )
                cells |= zip(columns, astuple(predictions[group]), strict=True)
                warnings += saved.list_covariate_warnings(visit)
        return ComponentScore(
            cells=cells, warnings=warnings, build_sheet_part=partial(self._build_sheet_part, predictions)
        )

    def _build_sheet_part(self, predictions: Mapping[str, SubtypePrediction], context: SheetContext) -> SheetPart:
        subtypes = [
            SubtypeView(
                group=group,
                description=self.models[group].format_prediction(prediction),
                pattern=self.models[group].describe_pattern(prediction.subtype, context.model.block_specs),
            )
            for group, prediction in predictions.items()
        ]
        groups = context.displayed_groups
        return SheetPart(
            headline_phrases=[f"{subtype.description} for {subtype.group}" for subtype in subtypes],
            model_caveats=[saved.build_caveat(group) for group, saved in self.models.items() if group in groups],
            heading=STAGE_HEADING,
            summary=render_template_file(
                _SUMMARY_TEMPLATE, subtypes=[view for view in subtypes if view.group in groups]
            ),
            placeholder=describe_missing_stage(context),
            details=render_template_file(_DETAILS_TEMPLATE, subtypes=subtypes),
        )

    def list_caveats(self) -> list[Message]:
        return [saved.build_caveat(group) for group, saved in self.models.items()]

    def describe_columns(self) -> dict[str, str]:
        descriptions = {}
        for group in self.models:
            subtype, probability, stage = _get_column_names(group)
            descriptions[subtype] = f"The likeliest, if the person has {group}; n/a at stage 0 and the last stage"
            descriptions[probability] = "Of that subtype, taking the fitted orders as known"
            descriptions[stage] = "How many of that subtype's z-score events the visit has passed, from 0"
        return descriptions

    def build_description(self, context: ModelContext) -> ComponentDescription:
        return ComponentDescription(scope=f"It has the subtype model of {join_with_and(self.models)}.")

    def build_overview(self, predictions: pd.DataFrame, context: ModelContext) -> ComponentOverview:
        columns = []
        for group, saved in self.models.items():
            cells = [
                "n/a"
                if pd.isna(stage)
                else saved.format_prediction(SubtypePrediction.from_values(subtype, probability, stage))
                for subtype, probability, stage in predictions[list(_get_column_names(group))].to_numpy(float)
            ]
            columns.append(OverviewColumn(f"Subtype of {group}", cells))
        return build_stage_overview(columns)


SubtypeComponent.stored_keys = {
    **BIOMARKER_STORED_KEYS,
    SubtypeComponent: {"models": "models"},
    SavedSubtypes: {"model": "model", "top_biomarkers": "most_affected"},
    SubtypeModel: {"scaler": "norms", "mixture": "subtypes"},
    SubtypeMixture: {"events": "events", "orders": "orders", "mixture_weights": "shares", "covariance": "covariance"},
    ZScoreEvents: {"level_counts": "levels", "max_z_scores": "maxima"},
}
