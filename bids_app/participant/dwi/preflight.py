"""The input files of a diffusion job, and the checks that need only their headers, sidecars and gradient tables."""

from pathlib import Path

from bids_app.core.errors import ParkscanError
from bids_app.dataset.layout import BidsScan
from bids_app.participant.anat.modality import T1W
from bids_app.participant.dwi.fieldmap_inputs import select_fieldmaps
from bids_app.participant.dwi.gradients import GradientTable, require_tensor_directions
from bids_app.participant.dwi.inputs import select_valid_series
from bids_app.participant.dwi.modality import FIELDMAP_QUERY
from bids_app.participant.jobs import ScanJob
from bids_app.participant.modality import InputCheck

# Peak memory beyond a worker's baseline, as measured in docs/performance.md.
_FIXED_BYTES = 400e6
_BYTES_PER_VOXEL = 22


def list_fieldmaps(job: ScanJob) -> list[BidsScan]:
    """Return the field maps that `job.options.distortion` may use for the series of `job`."""
    return select_fieldmaps(job.scans, job.visit.get_scans(FIELDMAP_QUERY), job.options.distortion)


def list_dwi_input_files(job: ScanJob) -> list[Path]:
    """Return QSIPrep's files for `job`, or else its raw series and the scans that may correct their distortion."""
    if job.options.derivatives:
        from bids_app.participant.dwi.qsiprep import find_qsiprep_outputs  # which imports the pipeline

        qsiprep_outputs = find_qsiprep_outputs(job.options.derivatives, job.visit.id)
        return [path for series in qsiprep_outputs for path in series.file_paths]
    paths = [path for scan in (*job.scans, *list_fieldmaps(job)) for path in scan.file_paths]
    if job.options.distortion in ("auto", "t1w"):
        paths += [path for scan in job.visit.get_scans(T1W.query) for path in scan.file_paths if path.exists()]
    return paths


def check_dwi_inputs(job: ScanJob) -> InputCheck:
    """Check the series of `job`, which are fitted together, and so are accepted or rejected together."""
    scans = list(job.scans)
    if job.options.derivatives:
        from bids_app.participant.dwi.qsiprep import find_qsiprep_outputs  # which imports the pipeline

        scans = [series.scan for series in find_qsiprep_outputs(job.options.derivatives, job.visit.id)]
    job.require_inputs()
    acquisitions, skipped_file_notes = select_valid_series(scans, job.options.b0_threshold)
    tables = {acquisition.name: acquisition.gradients for acquisition in acquisitions.values()}
    try:
        # One file may hold the b=0 volumes of another.
        if not GradientTable.concatenate(list(tables.values())).can_fit_tensor():
            require_tensor_directions(tables)
    except ParkscanError as error:
        return InputCheck(errors=[str(error)], skipped_file_notes=skipped_file_notes)
    headers = [acquisition.header for acquisition in acquisitions.values()]
    peak_bytes = _FIXED_BYTES + _BYTES_PER_VOXEL * sum(header.voxel_count for header in headers)
    return InputCheck(headers, skipped_file_notes=skipped_file_notes, peak_bytes=peak_bytes)
