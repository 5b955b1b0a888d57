"""Processing one NIfTI file or DICOM directory as the only visit of a temporary dataset.

The input files are linked under fixed names, so that a patient's name in a file name cannot appear in an output.
"""

import logging
from dataclasses import dataclass
from pathlib import Path

from bids_app.core.errors import DataError, UsageError
from bids_app.core.messages import Message
from bids_app.dataset import files
from bids_app.dataset.derivatives import create_derivative_dataset
from bids_app.dataset.dicom import convert_and_rank_series
from bids_app.dataset.images import read_image_header
from bids_app.dataset.layout import BidsScan, BidsVisit, VisitId, is_contrast_enhanced
from bids_app.dataset.manifest import lock_dataset_manifest
from bids_app.dataset.migrations.outputs import select_unmodified_pair
from bids_app.dataset.participant_derivatives import ParticipantDerivatives
from bids_app.dataset.status import find_statuses, write_status
from bids_app.group.prediction.model import SavedModel
from bids_app.group.prediction.scans import plan_prediction_jobs
from bids_app.participant.anat.modality import T1W
from bids_app.participant.dwi.modality import DIFFUSION
from bids_app.participant.execution import process_participants
from bids_app.participant.jobs import ScanJob
from bids_app.participant.modality import Modality
from bids_app.participant.options import ScanOptions
from bids_app.participant.page import write_participant_report
from bids_app.participant.preflight import find_pending_jobs
from bids_app.participant.registry import MODALITIES

log = logging.getLogger(__name__)

SINGLE_SCAN_PARTICIPANT = "sub-scan"
MEASURES_FILE_NAME = "measures.tsv"
_NIFTI_EXTENSIONS = (".nii", ".nii.gz")
_SIDECAR_EXTENSIONS = (".json", ".bval", ".bvec")


@dataclass(frozen=True)
class ScanCandidate:
    """An image that may be measured, as a visit with one scan."""

    visit: BidsVisit
    note: Message | None = None  # identifies a DICOM series in the report
    description: str = ""  # the DICOM series description, which is only logged

    @property
    def modality(self) -> Modality:
        return next(modality for modality in MODALITIES.values() if self.visit.get_scans(modality.query))


def _link_as_visit(image_path: Path, has_contrast_agent: bool, link_directory: Path) -> BidsVisit:
    """Link `image_path` and its sidecars into `link_directory` under BIDS names.

    An image with several volumes and a bval file is taken as a diffusion series, and any other as a T1w.
    """
    image_extension = next(extension for extension in _NIFTI_EXTENSIONS if image_path.name.endswith(extension))
    source_stem = image_path.name.removesuffix(image_extension)
    source_paths = {image_extension: image_path}
    for extension in _SIDECAR_EXTENSIONS:
        if (sidecar_path := image_path.with_name(source_stem + extension)).exists():
            source_paths[extension] = sidecar_path

    is_diffusion = read_image_header(image_path).volume_count > 1 and ".bval" in source_paths
    modality = DIFFUSION if is_diffusion else T1W
    contrast_entity = "_ce-agent" if has_contrast_agent and not is_diffusion else ""
    link_stem = f"{SINGLE_SCAN_PARTICIPANT}{contrast_entity}_{modality.definition.suffix}"
    link_directory.mkdir(parents=True)
    for extension, source_path in source_paths.items():
        (link_directory / f"{link_stem}{extension}").symlink_to(source_path.resolve())
    image_link, *sidecar_links = (link_directory / f"{link_stem}{extension}" for extension in source_paths)
    scan = BidsScan(image_link, tuple(sidecar_links))
    return BidsVisit(VisitId(SINGLE_SCAN_PARTICIPANT), {modality.query: (scan,)})


def find_scan_candidates(source: Path, scratch_directory: Path) -> list[ScanCandidate]:
    """List the measurable images in `source`, a NIfTI file or a DICOM file or directory, with the best first."""
    if not source.is_dir() and files.require_file(source).name.endswith(_NIFTI_EXTENSIONS):
        has_contrast_agent = is_contrast_enhanced(source.name, {})
        return [ScanCandidate(_link_as_visit(source, has_contrast_agent, scratch_directory / "linked"))]
    ranked_series, series_count, notes = convert_and_rank_series(source, scratch_directory / "converted")
    for note in notes:
        log.warning("%s", note)
    return [
        ScanCandidate(
            _link_as_visit(series.path, series.is_contrast_enhanced, scratch_directory / f"linked{index}"),
            Message("dicom_series_selected", t"Of {series_count} DICOM series, {series.display_name} was taken."),
            series.description,
        )
        for index, series in enumerate(ranked_series)
    ]


def _check_no_other_results(jobs: list[ScanJob], output_directory: Path) -> None:
    """Raise `UsageError` if `output_directory` holds results that do not come from a scan of `jobs`."""
    statuses = find_statuses(output_directory, ["sub-*"])
    input_digests = {digest for job in jobs for digest in job.build_expected_status().compute_scan_digests()}
    if statuses:
        has_other_results = any(
            visit != VisitId(SINGLE_SCAN_PARTICIPANT)
            or (status.last_good or status).compute_scan_digests() - input_digests
            for (visit, _), status in statuses.items()
        )
    else:
        table_path = output_directory / MEASURES_FILE_NAME
        has_other_results = table_path.exists() or table_path.with_suffix(".json").exists()
    if has_other_results:
        raise UsageError(f"{output_directory} holds other results; use a separate output directory for each scan")


def _measure_candidate(candidate: ScanCandidate, options: ScanOptions, model: SavedModel | None) -> None:
    if model is None:
        pending = find_pending_jobs([candidate.visit], options)
    elif candidate.modality.name not in {block.modality for block in model.blocks.values()}:
        raise UsageError(f"the model has no {candidate.modality.name} features, so it cannot score this scan")
    else:
        pending, _ = plan_prediction_jobs(model, [candidate.visit], options)
    create_derivative_dataset(options.output_dir)
    process_participants(pending, options.nprocs)


def _write_measures_table(output_directory: Path) -> None:
    table, sidecar = ParticipantDerivatives.from_directory(output_directory, (), ()).build_wide_table()
    table_path = output_directory / MEASURES_FILE_NAME
    sidecar_path = table_path.with_suffix(".json")
    with lock_dataset_manifest(output_directory) as manifest:
        manifest.register_legacy_files(select_unmodified_pair(table_path, sidecar_path))
        manifest.write_files({table_path: files.format_table(table), sidecar_path: files.format_json(sidecar)})


def process_single_scan(candidates: list[ScanCandidate], options: ScanOptions, model: SavedModel | None) -> None:
    """Measure `candidates` in order until one succeeds, and write its table and its page.

    Raises
    ------
    UsageError
        If the output directory holds another scan's results, or `model` has no features of the scan's modality.
    DataError
        If every candidate fails.
    """
    jobs = [ScanJob(candidate.visit, candidate.modality, options) for candidate in candidates]
    _check_no_other_results(jobs, options.output_dir)
    failure_reasons = []
    for candidate, job in zip(candidates, jobs, strict=True):
        if candidate.note:
            log.info("%s It is described as %r.", candidate.note, candidate.description)
        _measure_candidate(candidate, options, model)
        if (status := job.read_previous_status()) and status.status == "ok":
            break
        failure_reasons.append(str(status and status.reason))
        if candidate is not candidates[-1]:
            log.warning("this series could not be measured, so the next is tried: %s", failure_reasons[-1])
    else:
        raise DataError(f"the scan could not be measured: {failure_reasons[0]}")

    if candidate.note and str(candidate.note) not in status.notes:
        write_status(job.status_path, status.model_copy(update={"notes": [str(candidate.note), *status.notes]}))
        write_participant_report(SINGLE_SCAN_PARTICIPANT, options)
    _write_measures_table(options.output_dir)
