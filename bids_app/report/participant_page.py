"""A participant's page, and the fragments of it that the group and predict levels update."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd
from markupsafe import Markup

from bids_app.core.atlases import pack
from bids_app.core.measures import MEASURE_DEFINITIONS
from bids_app.report import display_names
from bids_app.report.captions import CaptionedImage
from bids_app.report.group_summary import ParticipantGroupSummary
from bids_app.report.qc_status import ScanQcSummary, build_scan_anchor, format_qc_metric, format_scan_title
from bids_app.report.rendering import render_template

_ATLAS_TABLE_TITLES = {
    "parkscan": "Main regions",
    "planimetry": "Brainstem planimetry",
    "HarvardOxford": "Regions of the Harvard-Oxford atlas",
    "Nuclei": "Deep nuclei",
    "Parkinsonism": "Nuclei and peduncles that matter in parkinsonism",
}


def format_atlas_table_title(atlas: str) -> str:
    return _ATLAS_TABLE_TITLES.get(atlas, f"Regions of the {atlas} atlas")


@dataclass(frozen=True, eq=False)
class ScanSection:
    """The section of one successfully processed scan."""

    session: str
    modality: str
    notes: list[str]  # as stored in the status file
    qc: dict[str, float | None]
    images: list[CaptionedImage[bytes]]
    measures: pd.DataFrame  # columns: atlas, region, measure, value, reason
    qc_hint: str = ""  # a sentence on how to read `qc`
    has_longitudinal_volumes: bool = False  # if True, the section on change has the volumes, and `measures` does not

    @property
    def title(self) -> str:
        return format_scan_title(self.session, self.modality)

    @property
    def anchor(self) -> str:
        return build_scan_anchor(self.session, self.modality)

    def format_qc_metrics(self) -> dict[str, str]:
        """Return the formatted value of each QC metric, by display name."""
        return {
            display_names.format_qc_metric_name(name): "n/a" if value is None else format_qc_metric(name, value)
            for name, value in self.qc.items()
        }

    def build_atlas_tables(self) -> dict[str, tuple[list[str], dict[str, dict[str, Any]]]]:
        """Return each atlas's measure names and rows, by table title.

        The rows are keyed by region. A row maps measure names to values, and "reason" to the cause of a missing value.
        """
        rows_by_title: dict[str, dict[str, dict[str, Any]]] = {}
        for atlas, region, measure, value, reason in self.measures.to_numpy():
            row = rows_by_title.setdefault(format_atlas_table_title(atlas), {}).setdefault(region, {})
            row[measure] = value
            if isinstance(reason, str):
                row["reason"] = reason
        return {
            title: (list(dict.fromkeys(name for row in rows.values() for name in row if name != "reason")), rows)
            for title, rows in rows_by_title.items()
        }


@dataclass(frozen=True)
class PredictionFragments:
    """The rendered HTML that the predict level adds to a participant's page."""

    sheets: Markup  # one printable sheet for each visit
    details: Markup
    script: Markup
    qc_summaries: Sequence[ScanQcSummary]  # the scans' QC results under the model's limits


def _list_distinct_qc_summaries(
    default_summary: ScanQcSummary, group_summaries: Mapping[str, ParticipantGroupSummary]
) -> list[tuple[ScanQcSummary, list[str]]]:
    """Return the distinct QC summaries of the scan of `default_summary`, each with the analyses that reported it.

    If no analysis in `group_summaries` includes the scan, the result is `default_summary` with no analyses.
    """
    summaries_by_analysis = {
        analysis_name: summary
        for analysis_name, group_summary in group_summaries.items()
        for summary in group_summary.qc_summaries
        if (summary.session, summary.modality) == (default_summary.session, default_summary.modality)
    }
    entries = []
    for summary in summaries_by_analysis.values():
        entry = (summary, [name for name, other in summaries_by_analysis.items() if other == summary])
        if entry not in entries:
            entries.append(entry)
    return entries or [(default_summary, [])]


def render_group_summary_fragment(
    participant_id: str,
    default_qc_summaries: Sequence[ScanQcSummary],
    group_summaries: Mapping[str, ParticipantGroupSummary],
    input_digest: str,
    change_digest: str | None,
) -> Markup:
    """Render the QC results and reference ranges that the group analyses give a participant.

    Parameters
    ----------
    participant_id : str
        For the links to the review page.
    default_qc_summaries : sequence of ScanQcSummary
        One per scan, displayed if no up-to-date analysis includes that scan.
    group_summaries : mapping
        By analysis name.
    input_digest : str
        Digest of the participant's current scans. A summary with another digest is reported as stale.
    change_digest : str or None
        Digest of the participant's current longitudinal volumes. The ranges of a summary with another are withheld.
    """
    current_summaries = {
        name: summary for name, summary in group_summaries.items() if summary.input_digest == input_digest
    }
    qc_entries = [
        entry for summary in default_qc_summaries for entry in _list_distinct_qc_summaries(summary, current_summaries)
    ]
    return Markup(
        render_template(
            "group_summary.html",
            participant_id=participant_id,
            qc_entries=qc_entries,
            group_summaries=group_summaries,
            current_summaries=current_summaries,
            change_digest=change_digest,
            format_scan_title=format_scan_title,
            build_scan_anchor=build_scan_anchor,
        )
    )


def replace_html_fragment(page: bytes, name: str, fragment: str) -> bytes | None:
    """Return `page` with `fragment` between `<!--name-->` and `<!--/name-->`, or None if it lacks these markers."""
    start_marker = f"<!--{name}-->".encode()
    start = page.find(start_marker)
    end = page.find(f"<!--/{name}-->".encode())
    if not 0 <= start < end:
        return None
    return page[:start] + start_marker + fragment.encode() + page[end:]


def render_participant_report(
    participant_id: str,
    group_summary_fragment: Markup,
    sections: Sequence[ScanSection],
    change_fragment: Markup,
    change_rejection_reason: str | None,
    predictions: PredictionFragments | None,
    is_simulated: bool,
) -> str:
    """Return the HTML of a participant's page.

    `group_summary_fragment` is from `render_group_summary_fragment`, and `change_fragment` is empty or from
    `render_change_fragment`. `change_rejection_reason` says why the change at some visits was not measured.
    """
    sources = {name: source for name, source in pack.load_atlas_sources().items() if name != "Talairach"}
    return render_template(
        "participant.html",
        title=participant_id,
        group_summary_fragment=group_summary_fragment,
        sections=sections,
        change_fragment=change_fragment,
        change_rejection_reason=change_rejection_reason,
        predictions=predictions,
        simulated=is_simulated,
        measure_definitions=MEASURE_DEFINITIONS,
        sources=sources if sections else {},
    )
