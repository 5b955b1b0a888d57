"""The preflight: selection of the scans to measure, and validation of their headers and sidecars."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain

from bids_app.core.errors import DataError, MissingInputError, ParkscanError
from bids_app.core.messages import Message
from bids_app.dataset.layout import BidsVisit, find_visits
from bids_app.participant.jobs import ScanJob, build_scan_jobs, is_participant_complete
from bids_app.participant.modality import InputCheck
from bids_app.participant.options import ScanOptions
from bids_app.participant.registry import MODALITIES

log = logging.getLogger(__name__)

type ParticipantJobs = list[PreflightResult]  # all the jobs of one participant


@dataclass(frozen=True)
class PreflightResult:
    """A job, and the result of checking its inputs."""

    job: ScanJob
    input_check: InputCheck = field(default_factory=InputCheck)

    @property
    def errors(self) -> Sequence[str]:
        return self.input_check.errors

    @property
    def warnings(self) -> list[Message]:
        header_warnings = (header.warning for header in self.input_check.headers if header.warning)
        return [*self.input_check.skipped_file_notes, *header_warnings]

    @property
    def can_run(self) -> bool:
        """Whether the job has no errors, or has a usable image despite them."""
        return not self.errors or bool(self.input_check.headers)


def run_preflight_checks(job: ScanJob) -> PreflightResult:
    """Check the inputs of `job` without reading their voxels. An error is returned in the result, and not raised."""
    try:
        return PreflightResult(job, job.modality.check_inputs(job))
    except ParkscanError as error:
        return PreflightResult(job, InputCheck(errors=[str(error)]))


def select_visits(options: ScanOptions) -> list[BidsVisit]:
    """Return the selected visits that have a scan of `options.modalities`, and log those that lack one of these."""
    modalities = [modality for name, modality in MODALITIES.items() if name in options.modalities]
    queries = [modality.query for modality in modalities]
    visits = find_visits(options, queries, [query for modality in modalities for query in modality.auxiliary_queries])
    if options.derivatives and not options.derivatives.is_dir():
        raise MissingInputError(f"the --derivatives directory {options.derivatives} does not exist")
    for query in queries:
        incomplete_visits = [str(visit.id) for visit in visits if not visit.get_scans(query)]
        if 0 < len(incomplete_visits) < len(visits):
            log.info("No %s for: %s", query.label, ", ".join(incomplete_visits))
    return visits


def find_pending_jobs(
    visits: list[BidsVisit], options: ScanOptions, reusable_method_versions: Mapping[str, int] | None = None
) -> list[ParticipantJobs]:
    """Check the inputs of each participant who is not complete, and log every error and warning.

    Parameters
    ----------
    visits : list of BidsVisit
    options : ScanOptions
    reusable_method_versions : mapping, optional
        Earlier method versions, by stage, whose outputs count as up to date.

    Returns
    -------
    list of ParticipantJobs
        All the jobs of each such participant, including those that are up to date.
    """
    jobs_by_participant = build_scan_jobs(visits, options, reusable_method_versions)
    pending_jobs = [
        [run_preflight_checks(job) for job in jobs]
        for jobs in jobs_by_participant.values()
        if not is_participant_complete(jobs)
    ]
    if complete_count := len(jobs_by_participant) - len(pending_jobs):
        log.info("%d of %d participants are already done.", complete_count, len(jobs_by_participant))
    for preflight in chain.from_iterable(pending_jobs):
        for issue in (*preflight.errors, *preflight.warnings):
            log.warning("%s: %s", preflight.job, issue)
    return pending_jobs


def estimate_peak_bytes(pending_jobs: list[ParticipantJobs]) -> float:
    """Return the memory that the largest of `pending_jobs` needs, beyond a worker's baseline."""
    return max((preflight.input_check.peak_bytes for preflight in chain.from_iterable(pending_jobs)), default=0)


def log_pending_jobs(pending_jobs: list[ParticipantJobs]) -> None:
    """Log the plan of a dry run, and raise `DataError` if any of `pending_jobs` has a preflight error."""
    preflights = list(chain.from_iterable(pending_jobs))
    for preflight in preflights:
        job = preflight.job
        action = "already done," if job.read_up_to_date_status() else "would measure"
        log.info("%s: %s %s", job, action, ", ".join(scan.path.name for scan in job.scans))
    if invalid_count := sum(bool(preflight.errors) for preflight in preflights):
        raise DataError(f"{invalid_count} of {len(preflights)} scans have the problems listed above")
