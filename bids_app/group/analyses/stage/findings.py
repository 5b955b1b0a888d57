"""The findings of staging. A group's verdict determines how its order and stages may be described."""

from dataclasses import dataclass

from bids_app.core.formatting import format_p_expression, join_with_and
from bids_app.group.analyses.stage.results import GroupStagingResult
from bids_app.group.progression.reporting import MAX_BIOMARKERS_PER_FINDING
from bids_app.report.display_names import format_comparison
from bids_app.report.group_page import Finding, FindingStyle
from bids_app.report.rendering import format_integer_range
from bids_app.staging.uncertainty import INTERVAL_PERCENT
from bids_app.staging.verdict import SequenceConclusion

STAGING_INTRODUCTION = (
    "An event-based model puts biomarkers in an order, and gives each visit a stage, which counts those that are "
    "abnormal. The verdict says whether the data show that to be an order in time."
)
_GROUPS_WITH_PUBLISHED_SUBTYPES = ("cbs", "cbd")


@dataclass(frozen=True)
class ConclusionText:
    """The report's wording for one verdict."""

    badge: str
    style: FindingStyle
    headline: str
    order_caption: str  # how to read the order, for the captions
    stage_caption: str  # what a stage means
    table_title: str  # of the table of events


CONCLUSION_TEXTS: dict[SequenceConclusion, ConclusionText] = {
    "sequence": ConclusionText(
        badge="Sequence found",
        style="good",
        headline="the data support a sequence of events",
        order_caption="The biomarker at position 1 is estimated to change first, then that at position 2, and so on.",
        stage_caption="A stage is the number of events that have happened.",
        table_title="The sequence",
    ),
    "uncertain": ConclusionText(
        badge="Not established",
        style="neutral",
        headline="an order of events is not established",
        order_caption=(
            "An order in time is not established, so low positions may only mark the most affected biomarkers."
        ),
        stage_caption="A stage counts abnormal biomarkers, and may only measure severity.",
        table_title="The fitted order, which is not established",
    ),
    "no-sequence": ConclusionText(
        badge="No sequence",
        style="neutral",
        headline="the data show no sequence of events",
        order_caption="This is no order in time: at most, low positions mark the most affected biomarkers.",
        stage_caption="A stage is a measure of severity, and not a point in a sequence.",
        table_title="The fitted order, which is no order in time",
    ),
    "subtypes": ConclusionText(
        badge="Several patterns",
        style="warn",
        headline="the patients show more than one pattern",
        order_caption=(
            "The patients show more than one pattern, so this single order mixes them and may describe nobody."
        ),
        stage_caption="A stage is only a rough measure of severity, since one order is imposed on different patterns.",
        table_title="The single order, which mixes different patterns",
    ),
}


def _format_event(row: dict) -> str:
    low = row["bootstrap_low"]
    high = row["bootstrap_high"]
    positions = "position" if low == high else "positions"
    return f"{row['phrase']} ({row['direction']} in patients; {positions} {format_integer_range(low, high)})"


def _build_earliest_events_finding(staging: GroupStagingResult, table_anchor: str) -> Finding:
    first_event, *later_events = map(_format_event, staging.events.head(MAX_BIOMARKERS_PER_FINDING).to_dict("records"))
    summary = (
        f"Of the events in {staging.group}, the first is estimated to be {first_event}, "
        f"then {', then '.join(later_events)}."
    )
    return Finding(summary, f"Those positions hold {INTERVAL_PERCENT}% of the bootstraps.", "good", table_anchor)


def _list_verdict_details(staging: GroupStagingResult) -> list[str]:
    conclusion = staging.assessment.verdict
    sentences = []
    if conclusion == "subtypes":
        return ["A single order mixes them. To count and describe them, see the result of --analyses subtype."]
    if conclusion != "sequence" and staging.top_biomarkers:
        events = staging.events.set_index("biomarker").loc[staging.top_biomarkers[:MAX_BIOMARKERS_PER_FINDING]]
        sentences.append(
            f"The group is most affected in {join_with_and(events['phrase'] + ' (' + events['direction'] + ')')}."
        )
    if staging.group.casefold() in _GROUPS_WITH_PUBLISHED_SUBTYPES:
        sentences.append("CBS has two published atrophy subtypes, but these data did not show a split.")
    return sentences


def _build_validation_finding(staging: GroupStagingResult) -> Finding:
    """Report the stage's accuracy in discriminating patients from controls, and its sign test at follow-up."""
    accuracy = staging.tables["accuracy"].iloc[0]
    sentences = []
    summary = (
        f"{format_comparison(staging.control, staging.group)}, by the stage alone, in held-out people: balanced "
        f"accuracy {accuracy['balanced_accuracy']:.0%} (95% CI {accuracy['ci_low']:.0%} to {accuracy['ci_high']:.0%})."
    )
    for test in staging.tables["sign_test"].to_dict("records"):
        sentences.append(
            f"Between baseline and their last visit, the stage rose in {test['advanced']} of the patients, fell in "
            f"{test['retreated']} and was unchanged in {test['stayed']} "
            f"(one-sided sign test, {format_p_expression(test['p_value'])})."
        )
    style: FindingStyle = "good" if accuracy["ci_low"] > 0.5 else "neutral"
    if staging.has_stage_progression is False:
        sentences.append("Follow-up therefore does not show that stages advance.")
        style = "warn"
    return Finding(summary, " ".join(sentences), style, "stage-checks")


def build_staging_findings(staging: GroupStagingResult, table_anchor: str) -> list[Finding]:
    """Build one group's findings. `table_anchor` is the HTML id of its table of events."""
    conclusion = staging.assessment.verdict
    conclusion_text = CONCLUSION_TEXTS[conclusion]
    is_unconfirmed = conclusion == "sequence" and staging.has_stage_progression is False
    caveat = ", but stages were not shown to advance" if is_unconfirmed else ""
    summary = f"{staging.group}: {conclusion_text.headline}{caveat}."
    detail = " ".join([str(staging.assessment.reason), *_list_verdict_details(staging), conclusion_text.stage_caption])
    findings = [
        Finding(summary, detail, "warn" if is_unconfirmed else conclusion_text.style, "orders", is_featured=True)
    ]
    if conclusion == "sequence":
        findings.append(_build_earliest_events_finding(staging, table_anchor))
    return [*findings, _build_validation_finding(staging)]
