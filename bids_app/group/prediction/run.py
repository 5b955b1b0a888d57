"""The predict level, which applies a saved model to a new dataset.

Several jobs may share one output directory. Each writes its own participants' files, and then merges all predictions.
"""

import logging
from dataclasses import replace
from datetime import date
from itertools import groupby, starmap
from pathlib import Path
from typing import Any

import pandas as pd

from bids_app.core.formatting import format_truncated_list
from bids_app.core.messages import Message
from bids_app.core.options import Settings
from bids_app.core.runtime.threads import limit_threads
from bids_app.dataset.derivatives import create_derivative_dataset
from bids_app.dataset.layout import VisitId, is_simulated_dataset, require_labels
from bids_app.dataset.locks import lock_participant, lock_path
from bids_app.dataset.scratch import open_scratch_directory
from bids_app.dataset.tables.rows import VISIT_COLUMNS
from bids_app.group.component import ComponentOverview, PredictionInput
from bids_app.group.prediction import outputs
from bids_app.group.prediction.dataset import PredictionDataset, iter_prediction_inputs, load_prediction_dataset
from bids_app.group.prediction.local_controls import correct_site_offsets
from bids_app.group.prediction.model import SavedModel, get_table_columns
from bids_app.group.prediction.overview import render_predictions_report
from bids_app.group.prediction.preparation import PredictionPlan, PredictionSetup, plan_prediction
from bids_app.group.prediction.scoring import predict_visit
from bids_app.group.prediction.sheet import (
    PredictionHeader,
    VisitPredictionView,
    render_prediction_fragments,
    render_prediction_links,
    summarise_model_qc,
)
from bids_app.group.prediction.storage import get_model_name
from bids_app.group.prediction.validation import PredictionTables, validate_prediction_tables
from bids_app.group.study.options import PredictOptions
from bids_app.participant.execution import process_participants, raise_if_jobs_failed
from bids_app.participant.options import ScanOptions
from bids_app.participant.page import update_report_fragment, write_participant_report
from bids_app.participant.preflight import log_pending_jobs
from bids_app.report.qc_status import find_adjacent_participants

log = logging.getLogger(__name__)

_TRAINING_VISIT_WARNING = Message("visit_in_training", t"the model was trained on this visit")


def _find_training_visits(model: SavedModel, dataset: PredictionDataset) -> set[tuple[str, str]]:
    """Return the visits of `dataset` that have a scan or a table row on which `model` was trained."""
    records = dataset.records
    training_digests = set(model.training_digests)
    # The digest of a row covers the model's columns or, in a model of format 1, all columns of the table.
    all_columns = {name: table.columns.tolist() for name, table in records.feature_tables.items()}
    return {
        visit
        for columns in (get_table_columns(model.blocks), all_columns)
        for visit, digests in records.compute_digests(columns).items()
        if digests & training_digests
    }


def _build_header(
    visit: VisitId, visit_input: PredictionInput, tables: PredictionTables, model_name: str
) -> PredictionHeader:
    """Build the header of a sheet. Its age is the one that the model used, or else the text in `tables`."""
    metadata = tables.metadata_table.loc[tuple(visit)].dropna().to_dict()
    age = visit_input.variables[()].get("age")
    return PredictionHeader(
        session=visit.session,
        age=f"{age:.0f} years" if isinstance(age, float) and pd.notna(age) else str(metadata.get("age", "unknown")),
        sex=str(metadata.get("sex", "")),
        scan_date=tables.input_tables.metadata.get_visit_date(visit),
        prediction_date=date.today().isoformat(),
        model_name=model_name,
    )


class _VisitScorer:
    """Scores one visit at a time, and formats the result for the participant's table and page."""

    def __init__(self, setup: PredictionSetup, dataset: PredictionDataset, tables: PredictionTables) -> None:
        self._model = setup.model
        self._fingerprint = setup.fingerprint
        self._model_name = f"{get_model_name(setup.settings.get_options(PredictOptions).model)} ({setup.fingerprint})"
        self._dataset = dataset
        self._tables = tables
        self._training_visits = _find_training_visits(setup.model, dataset)
        self._scans_by_visit = dict(list(dataset.scans.groupby(VISIT_COLUMNS)))

    def score_visit(self, visit: VisitId, visit_input: PredictionInput) -> tuple[dict[str, Any], VisitPredictionView]:
        """Return the row of predictions.tsv for `visit`, and the content of its sheet."""
        is_training_visit = visit in self._training_visits
        if is_training_visit:
            visit_input = replace(visit_input, warnings=[*visit_input.warnings, _TRAINING_VISIT_WARNING])
        result = predict_visit(self._model, visit_input)

        group, order = self._dataset.records.visits.loc[tuple(visit), ["group", "order"]]
        metadata = {"group": group, "in_training": int(is_training_visit), "order": order, "model": self._fingerprint}
        row = outputs.build_prediction_row(self._model, visit, result, metadata)

        scans = self._scans_by_visit.get(visit)
        qc_summaries = [] if scans is None else summarise_model_qc(scans, self._dataset.qc_rules, result.diagnosis)
        header = _build_header(visit, visit_input, self._tables, self._model_name)
        return row, VisitPredictionView(header, result, self._model, qc_summaries)


def _score_participants(setup: PredictionSetup, dataset: PredictionDataset, tables: PredictionTables) -> set[str]:
    """Write the table and the page of each selected participant, and return their ids."""
    model = setup.model
    options = setup.settings.get_options(ScanOptions)
    output_directory = options.output_dir
    control_label = setup.settings.get_options(PredictOptions).local_controls
    visit_index = dataset.records.visits.index
    require_labels("sub", options.participant_label, set(visit_index.unique(0)), options.bids_dir)
    selected_ids = {f"sub-{label}" for label in options.participant_label}
    is_simulated = is_simulated_dataset(options.bids_dir)
    scorer = _VisitScorer(setup, dataset, tables)

    scored_ids = set()
    job_path = output_directory / visit_index[0][0] / "predict"  # The first participant identifies this job.
    with (
        lock_path(job_path),
        open_scratch_directory(job_path, options.work_dir) as scratch_directory,
        limit_threads(options.nprocs),
    ):
        inputs = iter_prediction_inputs(model, dataset, scratch_directory, options.nprocs)
        if control_label:
            inputs = correct_site_offsets(model, dataset, inputs, control_label)
        for participant_id, participant_inputs in groupby(inputs, lambda item: item[0].participant):
            if selected_ids and participant_id not in selected_ids:
                continue
            scored_visits = list(starmap(scorer.score_visit, participant_inputs))
            rows = [row for row, _ in scored_visits]
            views = [view for _, view in scored_visits]
            warnings = {view.header.session: view.prediction.warnings for view in views}
            fragments = render_prediction_fragments(participant_id, views, is_simulated)
            input_digest = tables.input_digests[participant_id]
            with lock_participant(output_directory, participant_id):
                outputs.write_participant_predictions(output_directory, model, rows, warnings, input_digest)
                write_participant_report(participant_id, options, fragments)
            log.info("%s: %s", participant_id, "; ".join(view.headline for view in views))
            scored_ids.add(participant_id)
    return scored_ids


def _update_page_links(output_directory: Path, participant_ids: pd.Series, scored_ids: set[str]) -> None:
    """Update the links in the pages of `scored_ids` and in the adjacent pages, which other jobs may have written."""
    ids_with_page = (
        participant_id
        for participant_id in participant_ids.unique()
        if (output_directory / f"{participant_id}.html").is_file()
    )
    for participant_id, adjacent_ids in find_adjacent_participants(ids_with_page).items():
        if scored_ids & {participant_id, *adjacent_ids}:
            links = render_prediction_links(*adjacent_ids)
            with lock_participant(output_directory, participant_id):
                update_report_fragment(output_directory, participant_id, "scored", links)


def _collect_tables(overviews: list[ComponentOverview]) -> dict[str, pd.DataFrame]:
    return {name: table for overview in overviews for name, table in overview.tables.items()}


def _write_overview(
    setup: PredictionSetup, tables: PredictionTables, options: PredictOptions, scored_ids: set[str]
) -> list[ComponentOverview]:
    """Merge the predictions of all jobs so far, write predictions.html, and log its findings."""
    model = setup.model
    output_directory = options.output_dir
    with lock_path(output_directory / "predictions.tsv"):
        other_model_ids, other_dataset_ids = outputs.merge_predictions(
            output_directory, model, setup.fingerprint, tables.participant_ids
        )
        predictions = outputs.read_merged_predictions(output_directory)
        overviews = [component.build_overview(predictions, model.context) for component in model.components.values()]
        warnings = outputs.read_display_warnings(output_directory, predictions)
        is_simulated = is_simulated_dataset(options.bids_dir)
        page = render_predictions_report(model, predictions, overviews, warnings, is_simulated)
        outputs.write_prediction_summary(output_directory, page, _collect_tables(overviews))
        _update_page_links(output_directory, predictions["participant_id"], scored_ids)

    if other_model_ids:
        log.info("Not in predictions.tsv, since another model scored them: %s.", format_truncated_list(other_model_ids))
    if other_dataset_ids:
        log.info(
            "Not in predictions.tsv, since they are not in this dataset: %s.", format_truncated_list(other_dataset_ids)
        )
    if warned_count := predictions["warnings"].count():
        log.warning("%d of %d visits have warnings; read them before the numbers", warned_count, len(predictions))
    for overview in overviews:
        for finding in overview.findings:
            log.info("%s", finding)
        for warning in overview.warnings:
            log.warning("%s", warning)
    return overviews


def _log_dry_run(model: SavedModel, plan: PredictionPlan) -> None:
    for summary in plan.tables.column_summaries:
        log.info("%s", summary)
    log_pending_jobs(plan.pending_jobs)
    scopes = [component.build_description(model.context).scope for component in model.components.values()]
    log.info("The model is from parkscan %s. %s", model.version, " ".join(scopes) or "It holds only norms.")


def run_prediction(setup: PredictionSetup) -> dict[str, pd.DataFrame]:
    """Measure and score the selected participants with the model of `setup`, and merge all predictions.

    Returns
    -------
    dict of str to pandas.DataFrame
        The components' summary tables, such as those of the external validation if any diagnosis is known.
    """
    model = setup.model
    options = setup.get_input_options(PredictOptions)
    plan = plan_prediction(setup)
    for caveat in model.list_caveats():
        log.warning("%s", caveat)
    if plan.deferred_error:
        log.warning("%s", plan.deferred_error)
    if options.dry_run:
        _log_dry_run(model, plan)
        if plan.deferred_error:
            raise plan.deferred_error
        return {}

    create_derivative_dataset(options.output_dir)
    outcomes = process_participants(plan.pending_jobs, options.nprocs)
    # A scan's session comes from its file name, so measuring it can add a session that has no directory.
    tables = validate_prediction_tables(model, options) if outcomes else plan.tables
    dataset = load_prediction_dataset(model, tables, options)
    scored_ids = _score_participants(setup, dataset, tables)
    overviews = _write_overview(setup, tables, options, scored_ids)
    assumptions = "".join(f"{overview.assumption} " for overview in overviews if overview.assumption)
    log.info("%sSee %s", assumptions, options.output_dir / "predictions.html")
    raise_if_jobs_failed(outcomes)
    if plan.deferred_error:
        raise plan.deferred_error
    return _collect_tables(overviews)


def run_predict_level(settings: Settings) -> dict[str, pd.DataFrame]:
    """Read the model that `settings` names, and return the result of `run_prediction` with it."""
    return run_prediction(PredictionSetup.from_settings(settings))
