"""What the study's report, a visit's sheet and predictions.html show of the saved classifiers."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd
from markupsafe import Markup

from bids_app.core.formatting import join_with_and
from bids_app.core.messages import Message
from bids_app.group.analyses.classify.classifier import MIN_DECISIVE_ODDS, ClassDecision, EnsembleClassifier
from bids_app.group.analyses.classify.external_validation import (
    compute_external_validation,
    describe_external_validation,
    describe_validation_exclusions,
)
from bids_app.group.component import (
    ComponentDescription,
    ComponentOverview,
    ModelContext,
    OverviewColumn,
    SheetContext,
    SheetPart,
)
from bids_app.report import display_names
from bids_app.report.group_page import Finding, FindingStyle
from bids_app.report.rendering import format_number, format_probability, render_template_file

_CLASSIFIERS_TEMPLATE = Path(__file__).with_name("saved_classifiers.html")
_SUMMARY_TEMPLATE = Path(__file__).with_name("sheet_summary.html")
_OVERVIEW_TEMPLATE = Path(__file__).with_name("overview.html")
_METRIC_FORMATS = {  # the display name and the format spec of each metric of the external validation
    "balanced_accuracy": ("Balanced accuracy", ".0%"),
    "sensitivity": ("Sensitivity", ".0%"),
    "auc": ("Area under the ROC curve", ".2f"),
    "calibration_error": ("Calibration error", ".2f"),
}
_PAIR_VERDICTS = {True: {"verdict": "told apart", "tone": "good"}, False: {"verdict": "not shown", "tone": "warn"}}
_WARNING_BADGE = Markup('<span class="badge warn">{}</span>')


def list_classifier_caveats(classifiers: Sequence[EnsembleClassifier]) -> list[Message]:
    """List the limitations that cross-validation showed for `classifiers`."""
    caveats = [
        Message("classifier_not_above_chance", t"The {classifier.title} was not shown to beat chance.")
        for classifier in classifiers
        if not classifier.is_above_chance
    ]
    return caveats + [
        Message(
            "classifier_without_overlap",
            t"The {classifier.title}'s groups barely overlap in their confounds, so its accuracy is unknown.",
        )
        for classifier in classifiers
        if not classifier.has_confound_overlap
    ]


def _list_classified_groups(classifiers: Sequence[EnsembleClassifier], context: ModelContext) -> list[str]:
    """List the groups that any of `classifiers` can predict. A smaller group may have been staged only."""
    return [group for group in context.groups if any(group in classifier.groups for classifier in classifiers)]


def _build_finding(classifier: EnsembleClassifier) -> Finding:
    metrics = classifier.metrics
    summary = (
        f"Among {join_with_and(classifier.groups)}, the saved classifier has a balanced accuracy of "
        f"{metrics.balanced_accuracy:.0%} (95% CI {metrics.ci_low:.0%} to {metrics.ci_high:.0%}), where chance is "
        f"{1 / len(classifier.groups):.0%}."
    )
    style: FindingStyle = "good" if classifier.is_above_chance else "neutral"
    if not classifier.has_confound_overlap:
        summary += (
            f" That says little, because a group counts as only {metrics.min_effective_size:.1f} people once balanced."
        )
        style = "warn"
    return Finding(summary, style=style, table_anchor="saved-classifiers", is_featured=True)


def _render_classifier_table(classifiers: Sequence[EnsembleClassifier], context: ModelContext) -> Markup:
    return render_template_file(_CLASSIFIERS_TEMPLATE, classifiers=classifiers, blocks=context.block_specs)


def build_classifier_description(
    classifiers: Sequence[EnsembleClassifier], context: ModelContext
) -> ComponentDescription:
    """Describe `classifiers` for the study's report. The first, which uses the most data, gives the finding."""
    return ComponentDescription(
        scope=f"It classifies {join_with_and(_list_classified_groups(classifiers, context))}.",
        findings=[_build_finding(classifiers[0])],
        section=_render_classifier_table(classifiers, context),
    )


def _format_decision(decision: ClassDecision) -> str:
    groups = join_with_and(
        f"{group} ({format_probability(decision.ranked_probabilities[group])})" for group in decision.candidate_groups
    )
    return f"most like {groups}" if decision.is_decisive else f"too close to call between {groups}"


def _iter_decision_caveats(decision: ClassDecision) -> Iterator[Message]:
    top_group = decision.top_group
    if decision.close_groups:
        other_groups = join_with_and(decision.close_groups, "or")
        yield Message(
            "decision_odds_too_low",
            t"The likeliest group, {top_group}, is less than {MIN_DECISIVE_ODDS} times as likely as {other_groups}.",
        )
    if decision.indistinguishable_groups:
        other_groups = join_with_and(decision.indistinguishable_groups, "or")
        yield Message(
            "decision_groups_not_discriminated",
            t"In its own study, the model was not shown to tell {top_group} from {other_groups}.",
        )


def build_classifier_sheet_part(
    classifier: EnsembleClassifier, decision: ClassDecision, context: SheetContext
) -> SheetPart:
    """Render `decision`, which `classifier` made for one visit."""
    members = sorted(classifier.members, key=lambda member: -member.pair_weights.sum())
    feature_set_names = [
        display_names.format_feature_set_name(name, context.model.block_specs)
        for member in members
        for name in member.block_names
    ]
    return SheetPart(
        headline_phrases=[_format_decision(decision)],
        result_caveats=list(_iter_decision_caveats(decision)),
        model_caveats=list_classifier_caveats([classifier]),
        is_uncertain=decision.is_uncertain,
        heading="Probabilities",
        summary=render_template_file(
            _SUMMARY_TEMPLATE, decision=decision, metrics=classifier.metrics, feature_set_names=feature_set_names
        ),
    )


def _read_decision(row: Mapping[Any, Any], classifiers: Sequence[EnsembleClassifier]) -> ClassDecision | None:
    """Return the decision for a `row` of predictions.tsv, or None if no classifier scored it."""
    for classifier in classifiers:
        if classifier.name == row["classifier"]:
            probabilities = {group: row[f"probability_{group}"] for group in classifier.groups}
            return ClassDecision.from_probabilities(probabilities, classifier)
    return None


def _render_decision_cell(decision: ClassDecision | None, has_warnings: bool) -> Markup:
    if decision is None:
        return _WARNING_BADGE.format("not scored")
    if not decision.is_decisive:
        return _WARNING_BADGE.format("too close to call") + " " + " or ".join(decision.candidate_groups)
    template = _WARNING_BADGE if decision.is_uncertain or has_warnings else Markup("<b>{}</b>")
    return template.format(decision.top_group)


def _build_decision_columns(
    classifiers: Sequence[EnsembleClassifier], predictions: pd.DataFrame, groups: list[str]
) -> list[OverviewColumn]:
    rows = predictions[["classifier", *(f"probability_{group}" for group in groups)]].to_dict("records")
    decisions = [_read_decision(row, classifiers) for row in rows]
    decision_cells = list(map(_render_decision_cell, decisions, predictions["warnings"].notna(), strict=True))
    columns = [OverviewColumn("Answer", decision_cells, "answer")]
    for group in groups:
        probabilities = predictions[f"probability_{group}"]
        cells = ["n/a" if pd.isna(probability) else format_probability(probability) for probability in probabilities]
        columns.append(OverviewColumn(group, cells, "n"))
    return columns


def _format_validation_metrics(validation: pd.DataFrame) -> pd.DataFrame:
    names, format_specs = zip(*validation["measure"].map(_METRIC_FORMATS), strict=True)
    value_texts = list(map(format_number, validation["value"], format_specs, strict=True))
    return validation.assign(display_name=names, value_text=value_texts)


def _build_pair_table(classifiers: Sequence[EnsembleClassifier]) -> pd.DataFrame:
    return pd.DataFrame(
        vars(pair)
        | {"classifier": classifier.title, "groups": " and ".join(pair.groups)}
        | _PAIR_VERDICTS[classifier.can_discriminate(*pair.groups)]
        for classifier in classifiers
        for pair in classifier.metrics.pairwise_metrics
    )


def build_classifier_overview(
    classifiers: Sequence[EnsembleClassifier], predictions: pd.DataFrame, context: ModelContext
) -> ComponentOverview:
    """Summarise the probabilities in `predictions`, and validate them against any known diagnoses."""
    groups = _list_classified_groups(classifiers, context)
    tables = compute_external_validation(predictions, groups)
    return ComponentOverview(
        table_title="Each visit's probabilities.",
        table_note=(
            "Probabilities assume that the groups are equally common, and that each person belongs to one of them. "
            f"An answer is too close to call if the likeliest group is less than {MIN_DECISIVE_ODDS} times as likely "
            "as the next, or if the model was not shown to tell those two apart."
        ),
        columns=_build_decision_columns(classifiers, predictions, context.groups),
        is_primary=True,
        findings=[describe_external_validation(tables["validation"])] if tables else [],
        warnings=describe_validation_exclusions(predictions, groups),
        assumption="Probabilities assume that all groups are equally common.",
        tables=tables,
        section=render_template_file(
            _OVERVIEW_TEMPLATE,
            validation=tables,
            metrics=_format_validation_metrics(tables["validation"]) if tables else None,
            classifier_table=_render_classifier_table(classifiers, context),
            pairs=_build_pair_table(classifiers),
        ),
    )
