"""Parallel execution of scan jobs. A worker reads and writes one participant's files only, so it can run anywhere."""

import logging
import traceback
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from bids_app.core.errors import OUT_OF_MEMORY_MESSAGE, DataError, MissingInputError, ParkscanError
from bids_app.core.measures import PROCESSING_STAGES
from bids_app.core.messages import Message
from bids_app.core.runtime.jobs import run_jobs
from bids_app.dataset.layout import VisitId
from bids_app.dataset.locks import lock_participant
from bids_app.dataset.scratch import open_scratch_directory
from bids_app.dataset.status import ProcessingStatus
from bids_app.participant.jobs import ScanJob
from bids_app.participant.longitudinal.jobs import is_change_complete, update_change_outputs
from bids_app.participant.longitudinal.outputs import read_up_to_date_change_status
from bids_app.participant.modality import StatusesByModality, StatusFields
from bids_app.participant.page import update_orphan_record, write_participant_report
from bids_app.participant.preflight import ParticipantJobs, PreflightResult, estimate_peak_bytes

log = logging.getLogger(__name__)

_UNFINISHED_REASON = Message("job_unfinished", t"its run did not finish; run the participant level again")
_WORKER_CRASH_REASON = Message("job_worker_crashed", t"{OUT_OF_MEMORY_MESSAGE}")


@dataclass(frozen=True)
class JobResult:
    """The outcome of measuring one scan, or one participant's change between visits."""

    label: str  # names the job in the log
    status: ProcessingStatus
    traceback_text: str = ""


def _describe_error(error: Exception) -> Message:
    cause = str(error)
    if isinstance(error, ParkscanError):
        return Message("job_failed", t"{cause}")
    error_type = type(error).__name__
    return Message("job_failed_unexpectedly", t"unexpected {error_type}: {cause} (-v shows where)")


def _build_failed_status(reason: Message) -> ProcessingStatus:
    return ProcessingStatus(status="failed", reason=str(reason))


def _format_change_label(participant_id: str) -> str:
    return f"{participant_id} change"


def run_scan_stage(
    job: ScanJob, visit_statuses: StatusesByModality, warnings: Sequence[Message], temporary_directory: Path
) -> StatusFields:
    """Write the outputs of `job` under `temporary_directory`, and return its status fields with `warnings` as notes."""
    fields = job.modality.run(job, visit_statuses, temporary_directory)
    # The predict level reuses outputs of its model's versions, so a borrowed stage need not be this release's.
    borrowed_versions = {
        stage: status.methods[stage]
        for stage in job.modality.list_borrowed_stages(fields.get("protocol", {}))
        for name, status in visit_statuses.items()
        if name == PROCESSING_STAGES[stage].modality and stage in status.methods
    }
    return fields | {"notes": [*fields.get("notes", ()), *warnings], "methods": borrowed_versions}


def _run_scan_job(
    preflight: PreflightResult, visit_statuses: StatusesByModality, temporary_directory: Path
) -> JobResult:
    """Run one job. Any error but `OSError` and `MemoryError` is returned as a failure, so that other scans proceed."""
    job = preflight.job
    if status := job.read_up_to_date_status():  # another process may have finished it since the preflight
        return JobResult(str(job), status)
    try:
        if not preflight.can_run:
            job.require_inputs()  # raises MissingInputError, which is handled separately below
            raise DataError("; ".join(preflight.errors))
        write_outputs = partial(run_scan_stage, job, visit_statuses, preflight.warnings)
        return JobResult(str(job), job.run_and_commit(write_outputs, temporary_directory))
    except OSError, MemoryError:
        raise
    except Exception as error:
        reason = _describe_error(error)
        # A scan that has only been dropped from a DataLad dataset has not changed, so its stored status stays valid.
        if isinstance(error, MissingInputError) and job.read_last_successful_status():
            status = _build_failed_status(reason)
        else:
            status = job.record_failure(reason)
        return JobResult(str(job), status, traceback.format_exc())


def _run_change_job(
    output_directory: Path, participant_id: str, temporary_directory: Path, session_order: Sequence[str]
) -> JobResult | None:
    """Measure the change between visits, or return None if fewer than two have a processed T1w."""
    label = _format_change_label(participant_id)
    try:
        status = update_change_outputs(output_directory, participant_id, temporary_directory, session_order)
    except OSError, MemoryError:
        raise
    except Exception as error:
        return JobResult(label, _build_failed_status(_describe_error(error)), traceback.format_exc())
    return JobResult(label, status) if status else None


def _process_participant(participant_jobs: ParticipantJobs) -> list[JobResult]:
    """Measure one participant's scans and their change between visits, and write the participant's page."""
    jobs = [preflight.job for preflight in participant_jobs]
    options = jobs[0].options
    participant_id = jobs[0].visit.id.participant
    results = []
    statuses_by_visit: dict[VisitId, dict[str, ProcessingStatus]] = defaultdict(dict)
    with (
        lock_participant(options.output_dir, participant_id) as lock,
        open_scratch_directory(lock) as temporary_directory,
    ):
        update_orphan_record(participant_id, options)
        # A provisional failure lets the group level name a scan whose job was killed.
        for job in jobs:
            if job.read_previous_status() is None:
                job.record_failure(_UNFINISHED_REASON)
        for preflight in participant_jobs:
            visit_statuses = statuses_by_visit[preflight.job.visit.id]
            result = _run_scan_job(preflight, visit_statuses, temporary_directory)
            visit_statuses[preflight.job.modality.name] = result.status
            results.append(result)
        change_result = _run_change_job(options.output_dir, participant_id, temporary_directory, jobs[0].session_order)
        if change_result:
            results.append(change_result)
        write_participant_report(participant_id, options)
    return results


def _handle_worker_crash(participant_jobs: ParticipantJobs) -> list[JobResult]:
    """Record a failure for each job that a killed worker left unfinished, and write the participant's page."""
    jobs = [preflight.job for preflight in participant_jobs]
    options = jobs[0].options
    participant_id = jobs[0].visit.id.participant
    change_label = _format_change_label(participant_id)
    with lock_participant(options.output_dir, participant_id):
        results = [
            JobResult(str(job), job.read_up_to_date_status() or job.record_failure(_WORKER_CRASH_REASON))
            for job in jobs
        ]
        if status := read_up_to_date_change_status(options.output_dir, participant_id):
            results.append(JobResult(change_label, status))
        elif not is_change_complete(options.output_dir, participant_id, jobs[0].session_order):
            results.append(JobResult(change_label, _build_failed_status(_WORKER_CRASH_REASON)))
        write_participant_report(participant_id, options)
    return results


def _log_result(result: JobResult) -> None:
    log.info("%s: %s", result.label, "failed" if result.status.reason else "ok")
    for note in result.status.notes:
        log.info("  %s", note)
    if result.traceback_text:
        log.debug("%s", result.traceback_text)


def process_participants(pending_jobs: list[ParticipantJobs], nprocs: int) -> list[JobResult]:
    """Run `pending_jobs` on up to `nprocs` cores, and log each result. A failed scan is returned, and not raised."""
    results = []
    peak_bytes = estimate_peak_bytes(pending_jobs)
    for participant_results in run_jobs(
        "Participants", _process_participant, pending_jobs, nprocs, peak_bytes, _handle_worker_crash
    ):
        results += participant_results
        for result in participant_results:
            _log_result(result)
    return results


def raise_if_jobs_failed(results: list[JobResult]) -> None:
    """Raise a `DataError` that lists each failure in `results`, if there is any."""
    if failures := [f"  {result.label}: {result.status.reason}" for result in results if result.status.reason]:
        raise DataError(
            f"{len(failures)} of {len(results)} scans failed; the others are finished.\n" + "\n".join(failures)
        )
