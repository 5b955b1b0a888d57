"""The display text of scans' QC results."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import pandas as pd

from bids_app.core.measures import QC_METRIC_DEFINITIONS
from bids_app.dataset.quality import QcRule, add_outer_smoothness, find_violated_rules
from bids_app.report import display_names

# Ordered from worst to best.
QC_STATUS_LABELS = {
    "failed": "not measured",
    "excluded": "excluded",
    "flagged": "flagged",
    "ok": "passed",
    "measured": "not yet judged",
}
QC_STATUSES = tuple(QC_STATUS_LABELS)
QC_STATUS_STYLES = {"failed": "fail", "excluded": "fail", "flagged": "warn", "ok": "good", "measured": ""}
_THRESHOLD_LABELS = {"flagged": "the limit for a flag", "excluded": "the limit for exclusion"}
_MAX_EXTRA_DIGITS = 4


def format_qc_metric(metric: str, value: float, extra_digits: int = 0) -> str:
    """Format `value` with the unit of `metric`, and with `extra_digits` beyond the metric's default precision."""
    definition = QC_METRIC_DEFINITIONS[metric]
    precision = int(definition.format_spec[1:-1]) + extra_digits
    presentation_type = definition.format_spec[-1]
    unit = "" if definition.unit == "r" else definition.unit  # a correlation has no unit
    return f"{value:.{precision}{presentation_type}} {unit}".strip()


def _describe_violation(value: float, rule: QcRule) -> str:
    """State that `value` exceeds the threshold of `rule`, with enough digits for the two numbers to differ."""
    for extra_digits in range(_MAX_EXTRA_DIGITS + 1):
        value_text = format_qc_metric(rule.metric, value, extra_digits)
        threshold_text = format_qc_metric(rule.metric, rule.threshold, extra_digits)
        if value_text != threshold_text:
            break
    rule_clause = f", and so {rule.description}" if rule.protocol else ""
    name = display_names.to_upper_first(display_names.format_qc_metric_name(rule.metric))
    return f"{name}: {value_text}. That is over {_THRESHOLD_LABELS[rule.qc_status]}, {threshold_text}{rule_clause}."


def describe_violated_rules(metrics: Mapping, protocol: str | None, rules: Sequence[QcRule]) -> list[str]:
    """Return one sentence, with the value and the threshold, for each of a scan's `metrics` that violates `rules`."""
    return [_describe_violation(metrics[rule.metric], rule) for rule in find_violated_rules(metrics, protocol, rules)]


def format_qc_reason(scan: Mapping, rules: Sequence[QcRule]) -> str:
    """Return the reason why `scan`, a row from `apply_qc_rules`, was flagged or excluded, with display names and units.

    The reason of a scan that failed, or whose status a reviewer changed, is returned as it is stored.
    """
    if pd.notna(scan["failure"]) or scan["is_overridden"]:
        return scan["reason"]
    metrics = add_outer_smoothness(pd.DataFrame([scan])).iloc[0].to_dict()
    clauses = []
    for rule in find_violated_rules(metrics, scan["protocol"], rules):
        definition = QC_METRIC_DEFINITIONS[rule.metric]
        value = metrics[rule.metric]
        quantity = f"of {value:.3g} {definition.unit}" if definition.unit else f"({value:.3g})"
        clauses.append(f"{definition.display_name} {quantity} is {rule.description}")
    return "; ".join(clauses)


def describe_study_qc(scan: Mapping, rules: Sequence[QcRule]) -> list[str]:
    """Describe the `rules` that `scan`, a cohort row, violates, with a caveat if none is specific to its protocol."""
    reasons = describe_violated_rules(scan, scan["protocol"], rules)
    if not any(rule.protocol == scan["protocol"] for rule in rules):
        reasons.append("It was not compared with other scans, since the study could set no limit for its protocol.")
    return reasons


def format_scan_title(session_id: str, modality: str) -> str:
    """Return a scan's heading, such as `ses-1 T1w scan`, or `The T1w scan` if `session_id` is empty."""
    return f"{session_id or 'The'} {display_names.format_modality(modality)} scan"


def build_scan_anchor(*labels: str) -> str:
    """Return a scan's HTML id from its non-empty `labels`: participant, session and modality."""
    return "_".join(filter(None, labels))


@dataclass(frozen=True)
class ScanQcSummary:
    """A scan's QC result as displayed on a page. Its sentences are stored in `group/<name>/people`."""

    session: str
    modality: str
    qc_status: str  # a key of QC_STATUS_LABELS
    usage_text: str  # a sentence on whether the scan was used
    reasons: list[str]

    @classmethod
    def from_failure(cls, session: str, modality: str, cause: str, comments: Sequence[str] = ()) -> ScanQcSummary:
        """Summarise a scan whose processing failed with `cause`. `comments` are sentences on a reviewer's decision."""
        usage_text = "Its processing failed, so it was not used."
        return cls(session, modality, "failed", usage_text, [f"The cause: {cause}.", *comments])

    @property
    def status_label(self) -> str:
        return QC_STATUS_LABELS[self.qc_status]

    @property
    def style(self) -> str:
        """The CSS class of the status."""
        return QC_STATUS_STYLES[self.qc_status]


def find_adjacent_participants(participant_ids: Iterable[str]) -> dict[str, tuple[str | None, str | None]]:
    """Return the previous and next ID of each of `participant_ids` in sorted order, with None at either end."""
    sorted_ids = sorted(set(participant_ids))
    padded_ids = [None, *sorted_ids, None]
    return {
        participant_id: (padded_ids[index], padded_ids[index + 2]) for index, participant_id in enumerate(sorted_ids)
    }
