"""The steps before anything is measured or scored, which the predict level and the commands that wrap it share."""

import logging
from dataclasses import dataclass, replace

from bids_app.core.errors import DataError
from bids_app.core.options import Settings
from bids_app.dataset.files import compute_short_digest
from bids_app.dataset.layout import BidsVisit, has_scans
from bids_app.group.prediction.local_controls import require_norms
from bids_app.group.prediction.model import SavedModel
from bids_app.group.prediction.scans import apply_model_settings, plan_prediction_jobs
from bids_app.group.prediction.storage import read_model
from bids_app.group.prediction.validation import PredictionTables, validate_prediction_tables
from bids_app.group.study.options import PredictOptions
from bids_app.participant.options import ScanOptions
from bids_app.participant.preflight import ParticipantJobs, select_visits

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class PredictionSetup:
    """A saved model, and the settings to score with."""

    model: SavedModel
    fingerprint: str  # identifies the model, and any correction by local controls, in the predictions
    settings: Settings  # with the model's values wherever the user gave none

    @classmethod
    def from_settings(cls, settings: Settings) -> PredictionSetup:
        """Read and verify the model that `settings` names."""
        options = settings.get_options(PredictOptions)
        model, fingerprint = read_model(options.model)
        settings = apply_model_settings(settings, model)
        if label := options.local_controls:
            require_norms(model)
            fingerprint = compute_short_digest(f"{fingerprint} {label.casefold()}".encode())[: len(fingerprint)]
        return cls(model, fingerprint, settings)

    def get_input_options[Selection: (PredictOptions, ScanOptions)](self, options_class: type[Selection]) -> Selection:
        """Return the options that select the participants to read.

        With local controls all are read, so that a result does not depend on `--participant-label`.
        """
        options = self.settings.get_options(options_class)
        has_local_controls = self.settings.get_options(PredictOptions).local_controls
        return replace(options, participant_label=()) if has_local_controls else options


@dataclass(frozen=True, eq=False)
class PredictionPlan:
    """The validated inputs of a predict run, and the scans that it must measure."""

    tables: PredictionTables
    visits: list[BidsVisit]  # those with scans
    pending_jobs: list[ParticipantJobs]
    deferred_error: DataError | None  # names scans that the model cannot score; raised after the others are scored


def plan_prediction(setup: PredictionSetup) -> PredictionPlan:
    """Validate the dataset's tables against the model of `setup`, log their notes, and list the pending jobs."""
    options = setup.get_input_options(PredictOptions)
    scan_options = setup.get_input_options(ScanOptions)
    tables = validate_prediction_tables(setup.model, options)
    for note in tables.notes:
        log.info("%s", note)
    visits = select_visits(scan_options) if setup.model.processing_settings and has_scans(options) else []
    visits = [visit for visit in visits if visit.id.participant in tables.participant_ids]
    return PredictionPlan(tables, visits, *plan_prediction_jobs(setup.model, visits, scan_options))
