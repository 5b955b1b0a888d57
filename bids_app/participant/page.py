"""A participant's HTML page: its assembly from stored outputs, and the update of its fragments."""

import logging
from collections.abc import Iterable, Mapping
from pathlib import Path

from markupsafe import Markup

from bids_app.core.errors import DataError, ParkscanError
from bids_app.core.formatting import format_truncated_list
from bids_app.core.messages import Message
from bids_app.dataset.layout import VisitId, is_simulated_dataset
from bids_app.dataset.locks import lock_participant
from bids_app.dataset.orphaned_scans import find_orphaned_scans
from bids_app.dataset.participant_files import get_page_path, invalidate_page, save_page
from bids_app.dataset.quality import build_absolute_qc_rules
from bids_app.dataset.reviews import read_review_decisions
from bids_app.dataset.scan_outputs import find_figure_paths
from bids_app.dataset.status import (
    ProcessingStatus,
    find_statuses,
    read_orphan_record,
    read_regional_table,
    write_orphan_record,
)
from bids_app.participant.anat.modality import T1W
from bids_app.participant.group_summaries import compute_input_digest, read_participant_summaries
from bids_app.participant.longitudinal.exclusions import describe_failed_qc, describe_failed_review
from bids_app.participant.longitudinal.outputs import CHANGE_CAPTIONS
from bids_app.participant.longitudinal.record import ChangeRecord, read_change_record
from bids_app.participant.longitudinal.volumes import REGION_COLUMNS
from bids_app.participant.modality import Modality
from bids_app.participant.options import ScanOptions
from bids_app.participant.registry import MODALITIES
from bids_app.report.captions import CaptionedImage, FigureCaption, build_captioned_images
from bids_app.report.change_section import ChangeSection, render_change_fragment
from bids_app.report.participant_page import (
    PredictionFragments,
    ScanSection,
    render_group_summary_fragment,
    render_participant_report,
    replace_html_fragment,
)
from bids_app.report.qc_status import ScanQcSummary, describe_violated_rules

log = logging.getLogger(__name__)

type StatusesByScan = Mapping[tuple[VisitId, str], ProcessingStatus]


def _read_figures(
    output_directory: Path, relative_paths: Iterable[str], captions: Mapping[str, FigureCaption]
) -> list[CaptionedImage[bytes]]:
    figure_paths = find_figure_paths(output_directory, relative_paths)
    images = {name: (output_directory / path).read_bytes() for name, path in figure_paths.items()}
    return build_captioned_images(images, captions)


def _build_scan_section(
    output_directory: Path, visit_id: VisitId, modality: Modality, status: ProcessingStatus, change: ChangeRecord | None
) -> ScanSection:
    """Build the section of one scan. It omits the volumes that `change` covers, which would give a second change."""
    measures = read_regional_table(output_directory, status)
    has_longitudinal_volumes = False
    if change and modality is T1W and visit_id.session in change.t1w_statuses:
        key_columns = [*REGION_COLUMNS, "measure"]
        measures = measures[~measures.set_index(key_columns).index.isin(change.table.set_index(key_columns).index)]
        has_longitudinal_volumes = True
    return ScanSection(
        session=visit_id.session,
        modality=modality.name,
        notes=status.notes,
        qc=status.qc,
        images=_read_figures(output_directory, status.outputs.values(), modality.captions),
        measures=measures,
        qc_hint=modality.qc_hint,
        has_longitudinal_volumes=has_longitudinal_volumes,
    )


def _find_t1w_exclusions(output_directory: Path, participant_id: str, statuses: StatusesByScan) -> dict[str, Message]:
    """Return why each excluded T1w is excluded, by session id.

    The stored review decides, and otherwise the first up-to-date analysis that includes the scan.
    """
    input_digest = compute_input_digest(statuses.values())
    qc_statuses: dict[str, str] = {}
    for summary in read_participant_summaries(output_directory, participant_id).values():
        for scan in summary.qc_summaries:
            if summary.input_digest == input_digest and scan.modality == T1W.name:
                qc_statuses.setdefault(scan.session, scan.qc_status)
    decisions = read_review_decisions(output_directory, participant_id, T1W.name)
    return {
        session_id: describe_failed_review(session_id) if session_id in decisions else describe_failed_qc(session_id)
        for session_id, qc_status in (qc_statuses | decisions).items()
        if qc_status == "excluded"
    }


def _render_change_fragment(participant_id: str, statuses: StatusesByScan, stored_change: ChangeRecord) -> Markup:
    """Render `stored_change` without the visits that review or quality control has excluded since."""
    output_directory = stored_change.output_directory
    change = stored_change.exclude_sessions(_find_t1w_exclusions(output_directory, participant_id, statuses))
    # The figures compare a visit with the stored reference.
    paths = change.status.outputs.values() if change.reference_session == stored_change.reference_session else ()
    images = {
        name: _read_figures(output_directory, [path for path in paths if f"_{name}_desc-" in path], CHANGE_CAPTIONS)
        for name in change.measured_sessions
    }
    return render_change_fragment(ChangeSection(change.notes, images, change.table, change.build_volume_table()))


def _summarise_absolute_qc(
    visit_id: VisitId, modality_name: str, status: ProcessingStatus, options: ScanOptions
) -> ScanQcSummary:
    """Return the QC summary of a scan under the thresholds that need no cohort."""
    if status.reason:
        return ScanQcSummary.from_failure(visit_id.session, modality_name, status.reason)
    rules = build_absolute_qc_rules(options.qc_step_mm, options.qc_striped_volumes)
    if reasons := describe_violated_rules(status.qc, None, rules):
        usage_text = "It was measured, but a group analysis with these limits will leave it out."
        return ScanQcSummary(visit_id.session, modality_name, "excluded", usage_text, reasons)
    usage_text = "It was measured, but no group analysis has compared it with other people's scans."
    return ScanQcSummary(visit_id.session, modality_name, "measured", usage_text, [])


def _render_study_fragment(
    participant_id: str,
    statuses: StatusesByScan,
    change: ChangeRecord | None,
    options: ScanOptions,
    predictions: PredictionFragments | None = None,
) -> Markup:
    """Render the QC results and group summaries. A saved model's QC result takes precedence over absolute QC."""
    model_qc_summaries = (
        {(summary.session, summary.modality): summary for summary in predictions.qc_summaries} if predictions else {}
    )
    qc_summaries = [
        model_qc_summaries.get((visit_id.session, modality_name))
        or _summarise_absolute_qc(visit_id, modality_name, status, options)
        for (visit_id, modality_name), status in statuses.items()
    ]
    group_summaries = read_participant_summaries(options.output_dir, participant_id)
    input_digest = compute_input_digest(statuses.values())
    change_digest = change.compute_digest() if change else None
    return render_group_summary_fragment(participant_id, qc_summaries, group_summaries, input_digest, change_digest)


def update_orphan_record(participant_id: str, options: ScanOptions) -> bool:
    """Record which scans of `participant_id` are orphaned in `options.bids_dir`, and return whether that changed.

    A change invalidates the participant's page. The caller must hold the participant's lock.
    """
    output_directory = options.output_dir
    orphaned_scans = find_orphaned_scans(options.bids_dir, output_directory, [participant_id])
    if orphaned_scans == read_orphan_record(output_directory, [participant_id]):
        return False
    invalidate_page(output_directory, participant_id)
    write_orphan_record(output_directory, participant_id, orphaned_scans)
    return True


def write_participant_report(
    participant_id: str, options: ScanOptions, predictions: PredictionFragments | None = None
) -> None:
    """Write the whole page of `participant_id`, with any `predictions`. The caller must hold the participant's lock."""
    output_directory = options.output_dir
    statuses = find_statuses(output_directory, [participant_id])
    change = read_change_record(output_directory, participant_id)
    try:
        change_fragment = _render_change_fragment(participant_id, statuses, change) if change else Markup()
    except DataError:  # the review is damaged, which the change job reports
        change = None
        change_fragment = Markup()
    scan_sections = [
        _build_scan_section(output_directory, visit_id, MODALITIES[modality_name], status, change)
        for (visit_id, modality_name), status in statuses.items()
        if status.status == "ok"
    ]
    study_fragment = _render_study_fragment(participant_id, statuses, change, options, predictions)
    rejection_reason = change.status.reason if change else None
    is_simulated = is_simulated_dataset(options.bids_dir)
    page = render_participant_report(
        participant_id, study_fragment, scan_sections, change_fragment, rejection_reason, predictions, is_simulated
    )
    save_page(output_directory, participant_id, page)


def update_report_fragment(output_directory: Path, participant_id: str, fragment_name: str, html: str) -> bool:
    """Replace the fragment `fragment_name` of a participant's page by `html`, and return whether the page has it.

    The caller must hold the participant's lock.
    """
    path = get_page_path(output_directory, participant_id)
    page = path.read_bytes() if path.is_file() else b""
    updated_page = replace_html_fragment(page, fragment_name, html)
    if updated_page and updated_page != page:
        save_page(output_directory, participant_id, updated_page)
    return updated_page is not None


def _update_group_fragments(participant_id: str, options: ScanOptions) -> None:
    output_directory = options.output_dir
    with lock_participant(output_directory, participant_id):
        if update_orphan_record(participant_id, options):
            write_participant_report(participant_id, options)
            return
        statuses = find_statuses(output_directory, [participant_id])
        change = read_change_record(output_directory, participant_id)
        html = _render_study_fragment(participant_id, statuses, change, options)
        has_fragments = update_report_fragment(output_directory, participant_id, "study", html)
        if change:
            html = _render_change_fragment(participant_id, statuses, change)
            has_fragments &= update_report_fragment(output_directory, participant_id, "change", html)
        # A page without fragment markers is rewritten, unless that would lose a prediction.
        if not (has_fragments or any((output_directory / participant_id).glob("sub-*_predictions.tsv"))):
            write_participant_report(participant_id, options)


def update_group_summaries(participant_ids: Iterable[str], options: ScanOptions) -> None:
    """Update the summaries of group analyses, and the change that their QC leaves, on the pages of `participant_ids`.

    A page that cannot be written causes only a warning, because the analysis is already saved.
    """
    output_directory = options.output_dir
    failed_ids = []
    for participant_id in sorted(participant_ids):
        page_path = get_page_path(output_directory, participant_id)
        try:
            if (output_directory / participant_id).is_dir() and page_path.is_file():
                _update_group_fragments(participant_id, options)
        except OSError, ParkscanError:
            log.debug("The page of %s could not be written.", participant_id, exc_info=True)
            failed_ids.append(participant_id)
    if failed_ids:
        log.warning(
            "These participants' pages could not be brought up to date (-v shows the errors): %s",
            format_truncated_list(failed_ids),
        )
