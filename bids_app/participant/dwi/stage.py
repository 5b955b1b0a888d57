"""The diffusion stage of one visit: read its series, process them, and write the outputs."""

from functools import partial
from pathlib import Path

import numpy as np

from bids_app.core.errors import DataError
from bids_app.core.imaging.volume import Volume
from bids_app.core.messages import Message
from bids_app.core.runtime.threads import run_concurrently
from bids_app.dataset.layout import BidsScan, BidsVisit
from bids_app.dataset.scan_outputs import ScanOutputWriter
from bids_app.dataset.status import ProcessingStatus
from bids_app.participant.anat.modality import T1W
from bids_app.participant.anat.outputs import read_tissue_fractions, round_and_crop_tissues
from bids_app.participant.anat.stage import select_best_t1w
from bids_app.participant.dwi.fieldmap_inputs import read_fieldmaps
from bids_app.participant.dwi.figures import render_dwi_figures
from bids_app.participant.dwi.inputs import read_dwi_series, select_valid_series
from bids_app.participant.dwi.outputs import write_dwi_outputs, write_preprocessed_dwi
from bids_app.participant.dwi.pipeline import DiffusionResult, process_dwi, process_preprocessed_dwi
from bids_app.participant.dwi.preflight import list_fieldmaps
from bids_app.participant.dwi.qsiprep import find_qsiprep_outputs, read_qsiprep_outputs
from bids_app.participant.jobs import ScanJob, build_common_stem, describe_acquisition
from bids_app.participant.modality import StatusFields


def _load_tissue_fractions(
    visit: BidsVisit, output_directory: Path, t1w_status: ProcessingStatus | None
) -> Volume | None:
    """Return the tissue fractions of the T1w of `visit`, or None if it has no valid T1w.

    If `t1w_status` is None, as under `--modalities dwi`, they are computed here and not saved.
    """
    if t1w_status is not None:
        return read_tissue_fractions(output_directory, t1w_status) if t1w_status.status == "ok" else None
    try:
        t1w, _ = select_best_t1w(visit.get_scans(T1W.query))
        return round_and_crop_tissues(t1w.anatomy.tissue_fractions)
    except DataError:
        return None


def _process_raw_series(
    job: ScanJob, t1w_status: ProcessingStatus | None
) -> tuple[DiffusionResult, BidsScan, list[Message]]:
    """Correct and fit the series of `job`. Return the result, the main scan, and notes on the inputs."""
    options = job.options
    valid_scans, _ = select_valid_series(job.scans, options.b0_threshold)  # the preflight has noted the others
    all_series = []
    notes = []
    for scan in valid_scans:
        series, series_notes = read_dwi_series(scan, options.b0_threshold)
        all_series.append(series)
        notes += series_notes
    fieldmaps, fieldmap_notes = read_fieldmaps(list_fieldmaps(job), options.b0_threshold)
    load_tissues = partial(_load_tissue_fractions, job.visit, options.output_dir, t1w_status)
    diffusion = process_dwi(all_series, fieldmaps, load_tissues, options.distortion, options.denoise)
    main_scan = next(scan for scan in job.scans if scan.path.name == diffusion.fitted_series[0].name)
    return diffusion, main_scan, notes + fieldmap_notes


def _process_qsiprep_series(job: ScanJob, qsiprep_directory: Path) -> tuple[DiffusionResult, BidsScan, list[Message]]:
    """Fit the preprocessed series with the most directions. Return the result, a raw scan, and notes on the inputs."""
    b0_threshold = job.options.b0_threshold
    candidates = find_qsiprep_outputs(qsiprep_directory, job.visit.id)
    acquisitions, _ = select_valid_series([candidate.scan for candidate in candidates], b0_threshold)
    longest_scan = max(acquisitions, key=lambda scan: np.count_nonzero(acquisitions[scan].gradients.bvals))
    selected_outputs = next(candidate for candidate in candidates if candidate.scan == longest_scan)
    diffusion = process_preprocessed_dwi(*read_qsiprep_outputs(selected_outputs, b0_threshold))
    series_count = len(candidates)
    note = Message(
        "qsiprep_series_selected", t"Of {series_count} preprocessed series, the one with most directions was used."
    )
    return diffusion, job.scans[0], [note] if series_count > 1 else []


def run_dwi_stage(job: ScanJob, t1w_status: ProcessingStatus | None, temporary_directory: Path) -> StatusFields:
    """Write the outputs of `job` under `temporary_directory`, and return the status fields.

    `t1w_status` is that of the visit's T1w job, or None if this run has no such job.
    """
    options = job.options
    if options.derivatives:
        diffusion, main_scan, input_notes = _process_qsiprep_series(job, options.derivatives)
    else:
        diffusion, main_scan, input_notes = _process_raw_series(job, t1w_status)

    grid = diffusion.fitted_series[0].file_grid
    stem = build_common_stem([series.name for series in diffusion.fitted_series])
    writer = ScanOutputWriter(temporary_directory, job.relative_directory, stem, grid)
    figures, _ = run_concurrently(
        partial(render_dwi_figures, diffusion, options.qc_step_mm), partial(write_dwi_outputs, writer, diffusion)
    )
    if options.save_preprocessed and not options.derivatives:
        write_preprocessed_dwi(writer, diffusion)
    writer.write_figures(figures)

    protocol = {
        "bvals": diffusion.maps.tensor_bvals,
        "directions": sum(series.direction_count for series in diffusion.fitted_series),
        "distortion": diffusion.correction.method,
        "denoising": diffusion.denoising_method,
        "free_water": diffusion.maps.free_water_method,
    }
    return {
        "qc": diffusion.quality_metrics,
        "notes": input_notes + diffusion.collect_notes(),
        "outputs": writer.written_paths,
        **describe_acquisition(main_scan, grid, **protocol),
    }
