"""Writing of a group run's QC review page and per-participant summaries."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from pathlib import Path
from urllib.parse import quote

from bids_app.core.measures import QC_METRIC_DEFINITIONS
from bids_app.dataset import files
from bids_app.dataset.layout import VisitId
from bids_app.dataset.overrides import QcOverride
from bids_app.dataset.participant_files import get_page_path
from bids_app.dataset.scan_outputs import find_figure_paths
from bids_app.dataset.status import find_statuses
from bids_app.group.contract import AnalysisResult
from bids_app.group.norms.centiles import NormativeComparison
from bids_app.group.norms.reference_ranges import list_key_reference_rows
from bids_app.group.study.measurements import StudyFeatures
from bids_app.group.study.study import Study
from bids_app.group.summary.qc_results import ScanQcResult, collect_scan_qc_results, compute_protocol_medians
from bids_app.participant.group_summaries import compute_input_digest, write_participant_summaries
from bids_app.participant.registry import MODALITIES
from bids_app.report.captions import build_captioned_images
from bids_app.report.group_summary import ParticipantGroupSummary
from bids_app.report.qc_status import find_adjacent_participants
from bids_app.report.quality_page import ReviewDecision, ScanReviewEntry, build_qc_metric_rows, render_qc_review_page

type ComparisonsByVisit = Mapping[VisitId, Sequence[NormativeComparison]]


def _resolve_decision(overrides: Sequence[QcOverride]) -> ReviewDecision:
    """Return the last status that `overrides` set, with the comment of their last row."""
    qc_statuses = [override.qc_status for override in overrides if override.qc_status]
    return ReviewDecision(qc_statuses[-1] if qc_statuses else "", overrides[-1].comment if overrides else "")


def _build_review_entries(
    qc_results: Sequence[ScanQcResult], study: Study, ids_with_page: set[str]
) -> Iterator[ScanReviewEntry]:
    medians = compute_protocol_medians(study.cohort, QC_METRIC_DEFINITIONS)
    for scan in qc_results:
        participant_id, _, modality = scan.key
        figure_paths = find_figure_paths(study.options.output_dir, scan.status.outputs.values())
        figure_urls = {name: quote(str(Path("../..", path))) for name, path in figure_paths.items()}
        yield ScanReviewEntry(
            participant=participant_id,
            has_page=participant_id in ids_with_page,
            qc_summary=scan.qc_summary,
            input_digest=compute_input_digest([scan.status]),
            images=build_captioned_images(figure_urls, MODALITIES[modality].captions),
            metric_rows=build_qc_metric_rows(
                scan.metrics, medians[scan.protocol], scan.protocol, study.qc_rules.select_for_scan(scan.metrics)
            ),
            notes=scan.status.notes,
            applied_decision=_resolve_decision(scan.overrides),
            inherited_decision=_resolve_decision([override for override in scan.overrides if override.key != scan.key]),
        )


def _build_participant_summaries(
    qc_results: Sequence[ScanQcResult], study: Study, comparisons: ComparisonsByVisit, ids_with_page: set[str]
) -> dict[str, ParticipantGroupSummary]:
    adjacent_ids = find_adjacent_participants(ids_with_page)
    sorted_results = sorted(qc_results, key=lambda scan: scan.key)
    summaries = {}
    for participant_id, participant_results in groupby(sorted_results, lambda scan: scan.key[0]):
        scans = list(participant_results)
        if study.options.session_label:  # the digest must also cover the page's unselected sessions
            ignored_scans = study.records.derivatives.ignored_scans
            statuses = list(find_statuses(study.options.output_dir, [participant_id], ignored_scans).values())
        else:
            statuses = [scan.status for scan in scans]
        rows_by_session = {
            session_id: list_key_reference_rows(comparisons.get(VisitId(participant_id, session_id), ()))
            for session_id in dict.fromkeys(scan.key[1] for scan in scans)
        }
        previous_id, next_id = adjacent_ids.get(participant_id, (None, None))
        change_record = study.registered_changes.change_records.get(participant_id)
        summaries[participant_id] = ParticipantGroupSummary(
            input_digest=compute_input_digest(statuses),
            qc_summaries=[scan.qc_summary for scan in scans],
            reference_rows={session_id: rows for session_id, rows in rows_by_session.items() if rows},
            has_controls=study.control_group is not None,
            previous_participant=previous_id,
            next_participant=next_id,
            change_digest=change_record.compute_digest() if change_record else None,
        )
    return summaries


def write_qc_review(
    analysis_directory: Path, analysis_name: str, study_features: StudyFeatures, results: Sequence[AnalysisResult]
) -> None:
    """Write `quality.html` and `people/*.json` into `analysis_directory`, unless the study has no scans.

    `results` supply the normative comparisons for the participants' reference range tables.
    """
    study = study_features.study
    if not study.records.derivatives.statuses:
        return
    used_scans = {
        (participant_id, session_id, spec.modality)
        for spec in study_features.block_specs
        if spec.modality
        for participant_id, session_id in study_features.get_block(spec).visits
    }
    qc_results = collect_scan_qc_results(study, used_scans)
    participant_ids = {scan.key[0] for scan in qc_results}
    ids_with_page = {
        participant_id
        for participant_id in participant_ids
        if get_page_path(study.options.output_dir, participant_id).is_file()
    }

    page = render_qc_review_page(
        analysis_name,
        scans=list(_build_review_entries(qc_results, study, ids_with_page)),
        override_rows=[override.to_row() for override in study.qc_overrides],
        is_simulated=study.is_simulated,
        qc_hints={modality.name: modality.qc_hint for modality in MODALITIES.values()},
    )
    files.write_text(analysis_directory / "quality.html", page)
    comparisons = {visit: blocks for result in results for visit, blocks in result.normative_comparisons.items()}
    summaries = _build_participant_summaries(qc_results, study, comparisons, ids_with_page)
    write_participant_summaries(analysis_directory, summaries)
