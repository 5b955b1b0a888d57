"""Planning the participant-level jobs that measure new scans with the settings of a model's training study."""

from bids_app.core.errors import DataError, UsageError
from bids_app.core.formatting import format_truncated_list
from bids_app.core.measures import find_outdated_stages
from bids_app.core.options import Settings
from bids_app.dataset.layout import BidsVisit, has_scans
from bids_app.dataset.options import SelectionOptions
from bids_app.dataset.status import ProcessingStatus
from bids_app.group.prediction.model import RETRAIN_HINT, SavedModel, describe_changed_methods
from bids_app.participant.dwi.modality import DIFFUSION
from bids_app.participant.jobs import ScanJob, build_scan_jobs
from bids_app.participant.options import ScanOptions
from bids_app.participant.preflight import ParticipantJobs, find_pending_jobs

_INHERITED_DIFFUSION_SETTINGS = ("distortion", "denoise", "b0_threshold")


def apply_model_settings(settings: Settings, model: SavedModel) -> Settings:
    """Return `settings` with the training study's values for the options that the user did not set.

    Raises
    ------
    UsageError
        If the training study used preprocessed diffusion series, and the dataset has scans but no `--derivatives`.
    """
    diffusion_settings = model.processing_settings.get(DIFFUSION.name, {})
    if (
        "derivatives" in diffusion_settings
        and not settings.values["derivatives"]
        and has_scans(settings.get_options(SelectionOptions))
    ):
        raise UsageError("the model was trained on QSIPrep's series; give those of this dataset with --derivatives")
    defaults = {
        "group_column": model.group_column,
        "site_column": model.site_column,
        **{name: diffusion_settings[name] for name in _INHERITED_DIFFUSION_SETTINGS if name in diffusion_settings},
        "modalities": tuple(model.processing_settings),
    }
    return settings.with_defaults(defaults)


def _list_valid_jobs(pending: list[ParticipantJobs]) -> list[ScanJob]:
    """Return the jobs in `pending` that passed the preflight checks."""
    return [checked.job for participant_jobs in pending for checked in participant_jobs if not checked.errors]


def _check_no_training_overwrite(pending: list[ParticipantJobs], model: SavedModel) -> None:
    """Raise `UsageError` if a job in `pending` would overwrite a training scan's outputs with another scan's."""
    training_digests = set(model.training_digests)
    for job in _list_valid_jobs(pending):
        previous_status = job.read_last_successful_status() or ProcessingStatus()
        overwritten_digests = previous_status.compute_scan_digests() & training_digests
        if overwritten_digests and not overwritten_digests & job.build_expected_status().compute_scan_digests():
            raise UsageError(
                f"{job.options.output_dir} holds the training study's {job.visit.id}, which is a different scan; "
                "use a separate output directory for this dataset"
            )


def plan_prediction_jobs(
    model: SavedModel, visits: list[BidsVisit], options: ScanOptions
) -> tuple[list[ParticipantJobs], DataError | None]:
    """List the participant-level jobs that must run before `model` can score `visits`.

    If the model can use nothing that this release measures, no scan is measured: that would take long, and would mix
    two methods in one output directory. Existing outputs of the model's own methods can still be scored.

    Returns
    -------
    pending : list of ParticipantJobs
    deferred_error : DataError or None
        Names the scans that cannot be scored. The caller raises it after scoring the others.

    Raises
    ------
    UsageError
        If a job would overwrite the outputs of a training scan.
    DataError
        If no scan can be scored, or if an unscorable scan has replaced one whose outputs still exist.
    """
    pending = find_pending_jobs(visits, options, model.method_versions)
    _check_no_training_overwrite(pending, model)
    outdated_stages = find_outdated_stages(model.method_versions)
    if model.can_predict_without(outdated_stages):
        return pending, None
    unscorable_jobs = [job for job in _list_valid_jobs(pending) if not job.read_up_to_date_status()]
    if not unscorable_jobs:
        return pending, None

    scan_names = format_truncated_list(map(str, unscorable_jobs))
    error = DataError(f"{describe_changed_methods(outdated_stages)}, so it cannot score {scan_names}; {RETRAIN_HINT}")
    # The outputs of a scan that has since been replaced would be scored as if they were the new scan's.
    if any(job.read_last_successful_status() for job in unscorable_jobs):
        raise error
    jobs_by_participant = build_scan_jobs(visits, options, model.method_versions)
    if not any(job.read_up_to_date_status() for jobs in jobs_by_participant.values() for job in jobs):
        raise error
    remaining = (
        [checked for checked in participant_jobs if checked.job not in unscorable_jobs] for participant_jobs in pending
    )
    return [participant_jobs for participant_jobs in remaining if participant_jobs], error
