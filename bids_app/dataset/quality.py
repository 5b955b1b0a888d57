"""Quality control: the rules that flag or exclude a scan by its QC metrics. They are fitted blind to diagnosis."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from bids_app.core.measures import QC_METRIC_DEFINITIONS
from bids_app.core.messages import Message

MIN_SCANS_PER_PROTOCOL = 8  # fewer cannot estimate the distribution of a metric
_MAD_TO_SD = 1.4826  # for a normal distribution
_MIN_METRIC_FOR_LOG = 1e-3
_ROUNDING_TOLERANCE = 1e-12  # relative; if all scans have the same value, none exceeds their mean
_OUTER_SMOOTHNESS = "smoothness_of_bone_and_scalp"
# The metrics that the robust rule excludes by, and a lower bound on the SD of their logarithms. Without the bound, a
# few very similar scans would exclude others for negligible differences. Slow drift is only flagged, because
# registration corrects it.
_MIN_LOG_SDS = {_OUTER_SMOOTHNESS: 0.04, "relative_displacement": 0.25}


@dataclass(frozen=True)
class QcThresholds:
    """The settings from which `fit_qc_rules` derives a study's rules."""

    exclusion_method: str  # "paper" excludes at `sd_threshold`; "robust" only flags there
    sd_threshold: float  # in SDs above the protocol's mean
    robust_sd_threshold: float  # in robust SDs of the logarithm, above the protocol's median
    max_step_mm: float  # of the displacement between consecutive diffusion volumes
    max_striped_volumes: int


@dataclass(frozen=True)
class QcRule:
    """An upper limit on one QC metric."""

    metric: str
    threshold: float
    qc_status: str  # of a scan that exceeds `threshold`: "flagged" or "excluded"
    description: str  # completes "<metric> is ..."; a saved model stores it
    protocol: str | None = None  # None if the rule applies to every protocol

    def is_applicable_to(self, protocol: str | None) -> bool:
        return self.protocol in (None, protocol)


def list_relative_qc_metrics() -> list[str]:
    """Return the QC metrics that are compared between the scans of a protocol. Higher is worse for each."""
    return [name for name, definition in QC_METRIC_DEFINITIONS.items() if definition.is_relative]


def build_absolute_qc_rules(max_step_mm: float, max_striped_volumes: int) -> list[QcRule]:
    """Return the exclusion rules that depend on no other scan. The parameters are as in `QcThresholds`."""
    return [
        QcRule("max_relative_displacement", max_step_mm, "excluded", f"over {max_step_mm:g} mm"),
        QcRule("striped_volumes", max_striped_volumes, "excluded", f"over {max_striped_volumes}"),
    ]


def add_outer_smoothness(scans: pd.DataFrame) -> pd.DataFrame:
    """Return `scans` with a column for the geometric mean of the smoothness of bone and of soft tissue.

    Motion blurs both, whereas a thick skull or a thick scalp changes only one of them.
    """
    smoothness = scans.reindex(columns=["smoothness_bone", "smoothness_soft_tissue"]).astype(float)
    return scans.assign(**{_OUTER_SMOOTHNESS: np.exp(np.log(smoothness).mean(axis=1))})


def _fit_robust_rule(metric: str, values: pd.Series, sd_count: float, protocol: str) -> QcRule:
    """Return the rule that excludes at `sd_count` robust SDs above the median, in the logarithm of `values`."""
    log_values = np.log(values.dropna().clip(lower=_MIN_METRIC_FOR_LOG))
    log_median = log_values.median()
    log_sd = max(_MAD_TO_SD * (log_values - log_median).abs().median(), _MIN_LOG_SDS[metric])
    description = f"over {sd_count:g} robust SDs above its protocol's median"
    return QcRule(metric, float(np.exp(log_median + sd_count * log_sd)), "excluded", description, protocol)


def _fit_mean_rule(metric: str, values: pd.Series, sd_count: float, protocol: str, qc_status: str) -> QcRule:
    """Return the rule that assigns `qc_status` at `sd_count` SDs above the mean of `values`."""
    threshold = float(values.mean() + sd_count * values.std()) * (1 + _ROUNDING_TOLERANCE)
    return QcRule(metric, threshold, qc_status, f"over {sd_count:g} SDs above its protocol's mean", protocol)


def fit_qc_rules(scans: pd.DataFrame, thresholds: QcThresholds) -> list[QcRule]:
    """Return the absolute rules, and the relative rules of each protocol that has enough successful scans.

    `scans` has the columns `protocol` and `failure`, and one for each QC metric. Of two rules for the same metric and
    protocol, the one that excludes comes first.
    """
    rules = build_absolute_qc_rules(thresholds.max_step_mm, thresholds.max_striped_volumes)
    is_robust = thresholds.exclusion_method == "robust"
    mean_rule_status = "flagged" if is_robust else "excluded"
    relative_metrics = list_relative_qc_metrics()
    # The smoothness of CSF increases with atrophy, so only the paper's method applies a rule to it.
    mean_rule_metrics = [metric for metric in relative_metrics if metric != "smoothness_csf" or not is_robust]

    successful_scans = add_outer_smoothness(scans[scans["failure"].isna()])
    metric_table = successful_scans.reindex(columns=[_OUTER_SMOOTHNESS, *relative_metrics]).astype(float)
    for protocol, protocol_table in metric_table.groupby(successful_scans["protocol"]):
        for metric in protocol_table.columns[protocol_table.count() >= MIN_SCANS_PER_PROTOCOL]:
            values = protocol_table[metric]
            if is_robust and metric in _MIN_LOG_SDS:
                rules.append(_fit_robust_rule(metric, values, thresholds.robust_sd_threshold, str(protocol)))
            if metric in mean_rule_metrics:
                rules.append(_fit_mean_rule(metric, values, thresholds.sd_threshold, str(protocol), mean_rule_status))
    return rules


def select_uncovered_rules(rules: Sequence[QcRule], existing_rules: Sequence[QcRule]) -> list[QcRule]:
    """Return those of `rules` for whose metric and protocol `existing_rules` have none."""
    covered_keys = {(rule.metric, rule.protocol) for rule in existing_rules}
    return [rule for rule in rules if (rule.metric, rule.protocol) not in covered_keys]


def find_violated_rules(metrics: Mapping, protocol: str | None, rules: Sequence[QcRule]) -> list[QcRule]:
    """Return the first, and so the strictest, of `rules` that each of the `metrics` of a scan of `protocol` exceeds."""
    rules_by_metric: dict[str, QcRule] = {}
    for rule in rules:
        if rule.is_applicable_to(protocol) and (metrics.get(rule.metric) or 0) > rule.threshold:
            rules_by_metric.setdefault(rule.metric, rule)
    return list(rules_by_metric.values())


def _describe_violation(metric: str, value: float, rule_description: str) -> Message:
    return Message("qc_threshold_exceeded", t"{metric} {value:.3g} is {rule_description}")


def evaluate_scan_qc(metrics: Mapping, protocol: str | None, rules: list[QcRule]) -> tuple[str, list[Message]]:
    """Return the QC status ("ok", "flagged" or "excluded") of a scan's `metrics`, and a reason for each violation."""
    violated_rules = find_violated_rules(metrics, protocol, rules)
    reasons = [_describe_violation(rule.metric, metrics[rule.metric], rule.description) for rule in violated_rules]
    qc_status = min((rule.qc_status for rule in violated_rules), default="ok")  # "excluded" sorts before "flagged"
    return qc_status, reasons


def apply_qc_rules(scans: pd.DataFrame, rules: list[QcRule]) -> pd.DataFrame:
    """Return `scans` with the text columns `qc` and `reason`, and `is_overridden`, which is False before a review."""
    rows = []
    for scan in add_outer_smoothness(scans).to_dict("records"):
        if pd.isna(failure := scan["failure"]):
            qc_status, reasons = evaluate_scan_qc(scan, scan["protocol"], rules)
        else:
            qc_status = "excluded"
            reasons = [Message("scan_processing_failed", t"failed: {failure}")]
        rows.append((qc_status, "; ".join(map(str, reasons)) or None))
    return scans.join(pd.DataFrame(rows, scans.index, ["qc", "reason"], dtype="str")).assign(is_overridden=False)


@dataclass(frozen=True, eq=False)
class StudyQcRules:
    """The rules of a study. No follow-up scan affects those of a participant's first scan of each modality."""

    baseline: list[QcRule]  # fitted to the first scans
    follow_up: list[QcRule]  # the same, and rules fitted to all scans where a protocol has too few first scans
    follow_up_scans: set[tuple[str, str, str]]  # participant id, session id and modality

    def _is_follow_up(self, scan: Mapping) -> bool:
        return (scan["participant_id"], scan["session_id"], scan["modality"]) in self.follow_up_scans

    def select_for_scan(self, scan: Mapping) -> list[QcRule]:
        """Return the rules for `scan`, which is a row of a scan table."""
        return self.follow_up if self._is_follow_up(scan) else self.baseline

    def apply(self, scans: pd.DataFrame) -> pd.DataFrame:
        """Return the result of `apply_qc_rules`, with the rules that are selected for each of `scans`."""
        is_follow_up = np.array(list(map(self._is_follow_up, scans.to_dict("records"))), bool)
        parts = [
            apply_qc_rules(scans[~is_follow_up], self.baseline),
            apply_qc_rules(scans[is_follow_up], self.follow_up),
        ]
        return pd.concat(parts).loc[scans.index]


def compute_exclusion_rates(cohort: pd.DataFrame) -> pd.DataFrame:
    """Count all, flagged and excluded scans in `cohort` by `modality` and `group`, and add the fraction excluded."""
    indicators = cohort.assign(scans=1, flagged=cohort["qc"] == "flagged", excluded=cohort["qc"] == "excluded")
    counts = indicators.groupby(["modality", "group"])[["scans", "flagged", "excluded"]].sum()
    return counts.assign(share_excluded=counts["excluded"] / counts["scans"]).reset_index()
