"""The T1w stage of one visit: average the runs of each protocol, select the best result, and write the outputs."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from bids_app.core.errors import DataError, ParkscanError
from bids_app.core.formatting import join_with_and
from bids_app.core.imaging.volume import Grid, Volume
from bids_app.core.messages import Message
from bids_app.core.runtime.threads import run_concurrently
from bids_app.dataset.images import read_volume
from bids_app.dataset.layout import BidsScan, is_contrast_enhanced
from bids_app.dataset.scan_outputs import ScanOutputWriter
from bids_app.participant.anat.averaging import average_runs
from bids_app.participant.anat.brain import preprocess_brain
from bids_app.participant.anat.checks import validate_t1w_sidecar
from bids_app.participant.anat.figures import render_t1w_figures
from bids_app.participant.anat.head import ValidatedHead, register_validated_head, validate_head
from bids_app.participant.anat.outputs import write_t1w_outputs
from bids_app.participant.anat.pipeline import AnatomyResult, measure_brain, process_t1w
from bids_app.participant.anat.preflight import group_by_protocol
from bids_app.participant.jobs import ScanJob, build_common_stem, describe_acquisition
from bids_app.participant.modality import StatusFields


@dataclass(frozen=True, eq=False)
class ProcessedT1wScan:
    """A T1w scan, or the average of several runs, with its measurements."""

    anatomy: AnatomyResult
    scan: BidsScan  # of an average, the reference run
    grid: Grid  # of the file of `scan`
    is_contrast_enhanced: bool
    file_names: Sequence[str]  # of the scans that were measured
    compared_count: int = 1  # the number of runs that were compared for the average, including those left out
    notes: Sequence[Message] = ()  # on the averaging


def _map_scans[T](
    function: Callable[[Volume], T], scans: Sequence[BidsScan], is_enhanced: bool, failures: list[Message]
) -> Iterator[tuple[BidsScan, Grid, T]]:
    """Apply `function` to those of `scans` whose use of a contrast agent is `is_enhanced`.

    Yield each scan with its grid and the result. Append each new error to `failures`.
    """
    for scan in scans:
        file_name = scan.path.name
        is_reading_image = False
        try:
            sidecar = scan.read_metadata()
            if is_contrast_enhanced(file_name, sidecar) != is_enhanced:
                continue
            validate_t1w_sidecar(sidecar)
            is_reading_image = True
            image = read_volume(scan.path)
            is_reading_image = False
            yield scan, image.grid, function(image)
        except ParkscanError as error:
            cause = str(error)
            if is_reading_image:  # the errors of read_volume already name the file
                failure = Message("t1w_scan_unreadable", t"{cause}")
            else:
                failure = Message("t1w_scan_rejected", t"{file_name}: {cause}")
            if failure not in failures:
                failures.append(failure)


def _process_separately(
    scans: Sequence[BidsScan], is_enhanced: bool, failures: list[Message]
) -> Iterator[ProcessedT1wScan]:
    for scan, grid, anatomy in _map_scans(lambda image: process_t1w(image, is_enhanced), scans, is_enhanced, failures):
        yield ProcessedT1wScan(anatomy, scan, grid, is_enhanced, [scan.path.name])


def _process_average(
    runs: Sequence[tuple[BidsScan, Grid, ValidatedHead]], is_enhanced: bool, failures: list[Message]
) -> Iterator[ProcessedT1wScan]:
    """Yield the processed average of `runs`. If it fails, yield each run that can be processed separately."""
    average = average_runs({scan.path.name: head for scan, _, head in runs})
    file_names = average.file_names
    try:
        anatomy = measure_brain(preprocess_brain(register_validated_head(average.head)), is_enhanced)
    except DataError as error:
        cause = str(error)
        remaining_scans = [scan for scan, _, _ in runs if [scan.path.name] != file_names]
        failures.append(Message("t1w_runs_rejected", t"{file_names:and}: {cause}"))
        yield from _process_separately(remaining_scans, is_enhanced, failures)
    else:
        scan, grid = next((scan, grid) for scan, grid, _ in runs if scan.path.name == file_names[0])
        yield ProcessedT1wScan(anatomy, scan, grid, is_enhanced, file_names, len(runs), average.notes)


def _process_scans(scans: Sequence[BidsScan], is_enhanced: bool, failures: list[Message]) -> Iterator[ProcessedT1wScan]:
    """Process each protocol of `scans` whose use of a contrast agent is `is_enhanced`. Append errors to `failures`."""
    for group in group_by_protocol(scans):
        if len(group) == 1:
            yield from _process_separately(group, is_enhanced, failures)
            continue
        runs = list(_map_scans(validate_head, group, is_enhanced, failures))
        for is_skull_stripped in (False, True):
            if similar_runs := [run for run in runs if run[2].is_skull_stripped == is_skull_stripped]:
                yield from _process_average(similar_runs, is_enhanced, failures)


def _score_scan(candidate: ProcessedT1wScan) -> tuple[int, float]:
    """Return a sort key that prefers fewer missing volumes, and then a higher contrast-to-noise ratio."""
    missing_count = sum(row.reason is not None for row in candidate.anatomy.measures if row.measure == "volume")
    return -missing_count, candidate.anatomy.quality_metrics["cnr"]


def select_best_t1w(scans: Sequence[BidsScan]) -> tuple[ProcessedT1wScan, list[Message]]:
    """Process a visit's T1w `scans`, and return the best, with notes on the selection and on each failure.

    The runs of one protocol are averaged, and count as one scan. Contrast-enhanced scans are processed only if no
    other scan is valid.

    Raises
    ------
    DataError
        If every scan fails.
    """
    failures: list[Message] = []
    best_scan = max(_process_scans(scans, is_enhanced=False, failures=failures), key=_score_scan, default=None)
    if best_scan is None:
        best_scan = max(_process_scans(scans, is_enhanced=True, failures=failures), key=_score_scan, default=None)
    if best_scan is None:
        raise DataError("; ".join(map(str, failures)))
    notes = [*failures, *best_scan.notes]
    if (scan_count := len(scans)) > best_scan.compared_count:
        file_names = sorted(best_scan.file_names)
        source = file_names[0] if len(file_names) == 1 else f"the average of {join_with_and(file_names)}"
        notes.append(
            Message(
                "t1w_selected_among_several",
                t"Of {scan_count} T1w scans, {source} was used. The choice goes to a scan without a contrast agent, "
                t"then to the one with the most volumes measured, then to the best contrast to noise.",
            )
        )
    return best_scan, notes


def run_t1w_stage(job: ScanJob, temporary_directory: Path) -> StatusFields:
    """Write the outputs of the best T1w of `job` under `temporary_directory`, and return the status fields."""
    best_scan, notes = select_best_t1w(job.scans)
    anatomy = best_scan.anatomy
    protocol = {"contrast_agent": True} if best_scan.is_contrast_enhanced else {}
    acquisition = describe_acquisition(best_scan.scan, best_scan.grid, **protocol)
    stem = build_common_stem(best_scan.file_names)
    writer = ScanOutputWriter(temporary_directory, job.relative_directory, stem, best_scan.grid)
    figures, _ = run_concurrently(partial(render_t1w_figures, anatomy), partial(write_t1w_outputs, writer, anatomy))
    writer.write_figures(figures)
    return {
        "qc": anatomy.quality_metrics,
        "notes": [*notes, *anatomy.notes],
        "outputs": writer.written_paths,
        **acquisition,
    }
