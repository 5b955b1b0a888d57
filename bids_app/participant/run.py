"""The participant level: measure every selected scan whose outputs are missing or out of date."""

import logging

from bids_app.core.measures import find_outdated_stages
from bids_app.core.options import Settings
from bids_app.dataset.derivatives import create_derivative_dataset
from bids_app.dataset.orphaned_scans import describe_orphaned_scans, find_orphaned_scans
from bids_app.participant.execution import process_participants, raise_if_jobs_failed
from bids_app.participant.options import ScanOptions
from bids_app.participant.preflight import ParticipantJobs, find_pending_jobs, log_pending_jobs, select_visits

log = logging.getLogger(__name__)


def _log_orphaned_scans(options: ScanOptions) -> None:
    participant_ids = [f"sub-{label}" for label in options.participant_label]
    for note in describe_orphaned_scans(find_orphaned_scans(options.bids_dir, options.output_dir, participant_ids)):
        log.info("%s", note)


def _warn_of_outdated_outputs(pending_jobs: list[ParticipantJobs]) -> None:
    statuses = [
        preflight.job.read_last_successful_status()
        for participant_jobs in pending_jobs
        for preflight in participant_jobs
    ]
    if outdated_count := sum(bool(status and find_outdated_stages(status.methods)) for status in statuses):
        log.warning(
            "The outputs of %d scans were made by an earlier method, and will be replaced. Retrain any saved model.",
            outdated_count,
        )


def run_participant_level(settings: Settings) -> None:
    """Measure the scans that `settings` selects, and raise `DataError` at the end if any of them failed."""
    options = settings.get_options(ScanOptions)
    pending_jobs = find_pending_jobs(select_visits(options), options)
    _log_orphaned_scans(options)
    _warn_of_outdated_outputs(pending_jobs)
    if options.dry_run:
        log_pending_jobs(pending_jobs)
        return
    create_derivative_dataset(options.output_dir)
    raise_if_jobs_failed(process_participants(pending_jobs, options.nprocs))
    log.info("Finished. Each participant's report is in %s", options.output_dir)
