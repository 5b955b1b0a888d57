"""The QC review page, `quality.html`. It links to the scans' images instead of embedding them, so it loads quickly."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import pandas as pd

from bids_app.core.measures import QC_METRIC_DEFINITIONS
from bids_app.dataset.quality import QcRule
from bids_app.report import display_names
from bids_app.report.captions import CaptionedImage
from bids_app.report.qc_status import ScanQcSummary, build_scan_anchor
from bids_app.report.rendering import render_template

type QcMetricRow = tuple[str, str, str, str]  # metric name; formatted value, protocol median and threshold


@dataclass(frozen=True)
class ReviewDecision:
    """A reviewer's decision on a scan. The field names are also keys in the page's localStorage."""

    qc: str  # "ok", "excluded", or "" if undecided
    comment: str


@dataclass(frozen=True, eq=False)
class ScanReviewEntry:
    """One scan in the review page's list."""

    participant: str
    has_page: bool
    qc_summary: ScanQcSummary
    input_digest: str  # invalidates a decision in localStorage when the scan is replaced
    images: list[CaptionedImage[str]]  # as relative URLs
    metric_rows: list[QcMetricRow]
    notes: list[str]  # as stored in the status file
    applied_decision: ReviewDecision  # from all of the run's overrides that cover the scan
    inherited_decision: ReviewDecision  # from those of them that are not specific to the scan

    @property
    def anchor(self) -> str:
        return build_scan_anchor(self.participant, self.qc_summary.session, self.qc_summary.modality)

    def to_script_data(self, captions: list[str]) -> dict[str, Any]:
        """Return the JSON object that quality.js reads. Each image refers to its caption by index in `captions`."""
        summary = self.qc_summary
        return {
            "ids": {"participant_id": self.participant, "session_id": summary.session, "modality": summary.modality},
            "inputDigest": self.input_digest,
            "canPass": summary.qc_status != "failed",
            "images": [
                [image.title, captions.index(image.caption), image.overlay_image, image.base_image]
                for image in self.images
            ],
            "metricRows": self.metric_rows,
            "notes": self.notes,
            "applied": asdict(self.applied_decision),
            "inherited": asdict(self.inherited_decision),
        }


def build_qc_metric_rows(
    metrics: Mapping[str, Any], protocol_medians: Mapping[str, float], protocol: str, rules: Sequence[QcRule]
) -> list[QcMetricRow]:
    """Format a scan's `metrics`, each with its median and the lowest threshold that `rules` set for `protocol`."""
    rows = []
    for name, definition in QC_METRIC_DEFINITIONS.items():
        if pd.isna(metrics.get(name)):
            continue
        spec = definition.format_spec
        thresholds = [rule.threshold for rule in rules if rule.metric == name and rule.is_applicable_to(protocol)]
        threshold_text = format(min(thresholds), spec) if thresholds else ""
        rows.append((name, format(metrics[name], spec), format(protocol_medians[name], spec), threshold_text))
    return rows


def render_qc_review_page(
    analysis_name: str,
    scans: Sequence[ScanReviewEntry],
    override_rows: Sequence[Mapping[str, str]],
    is_simulated: bool,
    qc_hints: Mapping[str, str],
) -> str:
    """Return the HTML of `quality.html`.

    Parameters
    ----------
    analysis_name : str
        For the page's title.
    scans : sequence of ScanReviewEntry
        In display order, worst first.
    override_rows : sequence of mappings
        The rows of the QC overrides that the run applied.
    is_simulated : bool
        Whether to label the data as simulated.
    qc_hints : mapping
        For each modality that the page can filter by, a sentence on its QC metrics, or "".
    """
    captions = list(dict.fromkeys(image.caption for scan in scans for image in scan.images))
    script_data = {
        "scans": [scan.to_script_data(captions) for scan in scans],
        "overrideRows": override_rows,
        "metricLabels": {
            metric: display_names.to_upper_first(display_names.format_qc_metric_name(metric, include_unit=True))
            for metric in QC_METRIC_DEFINITIONS
        },
        "captions": captions,
        "qcHints": qc_hints,
    }
    return render_template(
        "quality.html",
        title=f"Review of scans: {analysis_name}",
        scans=scans,
        status_counts=Counter((scan.qc_summary.status_label, scan.qc_summary.style) for scan in scans),
        script_data=script_data,
        modalities=list(qc_hints),
        simulated=is_simulated,
        sources={},
    )
