"""Each scan's QC result in a study: the rules that it violates, a reviewer's decision, and whether it was used."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from bids_app.dataset.overrides import QcOverride, match_overrides_to_scans
from bids_app.dataset.quality import add_outer_smoothness, evaluate_scan_qc
from bids_app.dataset.status import ProcessingStatus, ScanKey
from bids_app.group.study.study import Study
from bids_app.report.qc_status import QC_STATUSES, ScanQcSummary, describe_study_qc


@dataclass(frozen=True, eq=False)
class ScanQcResult:
    """What the review page and the participant's page need to know about one scan."""

    key: ScanKey
    status: ProcessingStatus
    protocol: str
    metrics: dict[str, Any]  # the scan's row of the cohort table
    qc_summary: ScanQcSummary
    overrides: list[QcOverride]  # those that cover the scan, in file order
    sort_key: tuple[float, ...]  # lower is worse


def compute_protocol_medians(scans: pd.DataFrame, metrics: Collection[str]) -> dict[str, dict[str, float]]:
    """Return the median of each of `metrics` over the cohort rows `scans`, by protocol."""
    values = add_outer_smoothness(scans).reindex(columns=list(metrics)).astype(float)
    return values.groupby(scans["protocol"]).median().to_dict("index")


def _compute_severity(scan: dict[str, Any], study: Study, medians: dict[str, float]) -> float:
    """Return the worst metric of `scan`, scaled so that its protocol's median is 0 and a rule's threshold is 1."""
    scaled_values = [
        (scan[rule.metric] - medians[rule.metric]) / (rule.threshold - medians[rule.metric])
        for rule in study.qc_rules.select_for_scan(scan)
        if rule.is_applicable_to(scan["protocol"]) and rule.threshold > medians[rule.metric]
    ]
    return float(np.nanmax([0, *scaled_values]))


def _describe_usage(scan: dict[str, Any], key: ScanKey, study: Study, used_scans: Collection[ScanKey]) -> str:
    if scan["qc"] == "excluded":
        return "It was not used."
    if key[:2] not in study.records.visits.index:
        cause = "the person has no group" if pd.isna(scan["group"]) else "--groups leaves the person's group out"
        return f"It was not used, since {cause}."
    return "It was used." if key in used_scans else "It was kept, but no feature set was measured from it."


def _describe_overrides(overrides: list[QcOverride]) -> list[str]:
    """Return sentences for the last of `overrides` that sets a status, and for any later comments."""
    decision_index = max((index for index, override in enumerate(overrides) if override.qc_status), default=0)
    return [sentence for override in overrides[decision_index:] if (sentence := override.format_decision())]


def collect_scan_qc_results(study: Study, used_scans: Collection[ScanKey]) -> list[ScanQcResult]:
    """List the QC results of the scans of `study`, worst first. `used_scans` have values in some feature set."""
    scans = add_outer_smoothness(study.cohort[study.cohort["protocol"].notna()])
    medians = compute_protocol_medians(scans, {rule.metric for rule in study.qc_rules.follow_up})
    overrides_by_scan = match_overrides_to_scans(scans, study.qc_overrides)
    results = []
    for scan, overrides in zip(scans.to_dict("records"), overrides_by_scan, strict=True):
        key = (scan["participant_id"], scan["session_id"], scan["modality"])
        protocol = scan["protocol"]
        status = study.records.derivatives.statuses[key]
        rules = study.qc_rules.select_for_scan(scan)
        if status.reason:
            summary = ScanQcSummary.from_failure(*key[1:], status.reason, _describe_overrides(overrides))
        else:
            reasons = describe_study_qc(scan, rules) + _describe_overrides(overrides)
            summary = ScanQcSummary(*key[1:], scan["qc"], _describe_usage(scan, key, study, used_scans), reasons)
        # A scan keeps its rank when a reviewer passes it, so that the decision is easy to find again.
        automatic_qc_status = evaluate_scan_qc(scan, protocol, rules)[0]
        status_rank = min(QC_STATUSES.index(summary.qc_status), QC_STATUSES.index(automatic_qc_status))
        severity = _compute_severity(scan, study, medians[protocol])
        sort_key = (status_rank, -severity, status.qc.get("template_fit") or 0)
        results.append(ScanQcResult(key, status, protocol, scan, summary, overrides, sort_key))
    return sorted(results, key=lambda result: result.sort_key)
