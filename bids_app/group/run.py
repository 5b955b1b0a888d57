"""The group level. It needs the participants' outputs and the dataset's tables, never the raw scans."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from bids_app.core.errors import DataError
from bids_app.core.formatting import MAX_LISTED_PARTICIPANTS, format_index_label, format_truncated_list
from bids_app.core.messages import Message
from bids_app.core.options import Settings
from bids_app.core.runtime.threads import limit_threads
from bids_app.dataset.derivatives import create_derivative_dataset
from bids_app.dataset.reviews import save_review
from bids_app.group.analyses.compare.analysis import COMPARE
from bids_app.group.contract import AnalysisPlan, AnalysisResult
from bids_app.group.norms.run import run_normative_analysis
from bids_app.group.outputs import get_analysis_directory, open_analysis_workspace
from bids_app.group.prediction.packing import save_model
from bids_app.group.publishing import write_group_outputs
from bids_app.group.registry import GroupOptions
from bids_app.group.study.loading import load_study
from bids_app.group.study.measurements import extract_study_features
from bids_app.group.study.options import StudyOptions
from bids_app.group.study.study import Study
from bids_app.group.summary.review import write_qc_review
from bids_app.group.summary.run import describe_block_exclusions, describe_study
from bids_app.participant.group_summaries import list_summarised_participants
from bids_app.participant.options import ScanOptions
from bids_app.participant.page import update_group_summaries
from bids_app.stats.matching import MIN_GROUP_SIZE

log = logging.getLogger(__name__)

_MAX_ERROR_NOTES_PER_PLAN = 3


@dataclass(frozen=True, eq=False)
class GroupRunResult:
    """The results of a run of the group level."""

    output_directory: Path
    results: list[AnalysisResult]  # empty after a dry run
    notes: list[str]  # as the log and the report show them

    @property
    def tables(self) -> dict[str, pd.DataFrame]:
        """All of the run's tables, by their paths without the extension."""
        return {name: table for result in self.results for name, table in result.tables.items()}


def _plan_analyses(study: Study, settings: Settings) -> list[AnalysisPlan]:
    """Plan the selected analyses. Raise `DataError`, with the last notes of each plan, if none can run."""
    analyses = settings.get_options(GroupOptions).selected_analyses
    plans = [analysis.build_plan(study, settings) for analysis in analyses]
    # A study with no two groups to compare still gets its measures and norms, if compare is selected.
    group_sizes = study.records.get_baseline_groups(study.records.visits.index).value_counts()
    is_descriptive_run = COMPARE in analyses and (group_sizes >= MIN_GROUP_SIZE).sum() < 2
    if not (is_descriptive_run or any(plan.run for plan in plans)):
        reasons = [f"Everyone is in one group, {study.groups[0]}."] if len(study.groups) < 2 else []
        reasons += [str(note) for plan in plans for note in plan.notes[-_MAX_ERROR_NOTES_PER_PLAN:]]
        raise DataError("nothing could be analysed. " + " ".join(reasons))
    return plans


def _format_distinct_notes(notes: Iterable[Message]) -> list[str]:
    return list(dict.fromkeys(map(str, notes)))


def _log_plans(study: Study, plans: list[AnalysisPlan]) -> list[str]:
    """Log the excluded scans, the notes and the planned steps. Return the text of the notes."""
    if study.options.dry_run:
        for column_summary in study.column_summaries:
            log.info("%s", column_summary)
    for scan in study.cohort[study.cohort["qc"] == "excluded"].itertuples():
        scan_label = format_index_label((scan.participant_id, scan.session_id, scan.modality))
        log.info("Excluded %s: %s", scan_label, scan.reason)
    regional_blocks = [
        study.feature_store.get_block(spec) for plan in plans for spec in plan.blocks if not spec.is_voxelwise
    ]
    notes = [*study.notes, *(note for block in regional_blocks for note in describe_block_exclusions(block))]
    texts = _format_distinct_notes([*notes, *(note for plan in plans for note in plan.notes)])
    for note in texts:
        log.info("%s", note)
    for step in (step for plan in plans for step in plan.steps):
        log.log(logging.INFO if study.options.dry_run else logging.DEBUG, "%s", step)
    return texts


def run_group_level(settings: Settings) -> GroupRunResult:
    """Run the analyses that `settings` selects, and write their outputs, the saved model and the report."""
    options = settings.get_options(StudyOptions)
    analysis_directory = get_analysis_directory(options.output_dir, settings.get_options(GroupOptions).analysis_name)
    with limit_threads(options.nprocs):
        study = load_study(options)
        if study.unlisted_ids:
            log.info("Not in participants.tsv: %s.", format_truncated_list(study.unlisted_ids, MAX_LISTED_PARTICIPANTS))
        plans = _plan_analyses(study, settings)
        planning_notes = _log_plans(study, plans)
        if options.dry_run:
            return GroupRunResult(analysis_directory, [], planning_notes)

        create_derivative_dataset(options.output_dir)
        save_review(options.output_dir, study.review, study.listed_ids)
        previously_summarised_ids = list_summarised_participants(analysis_directory) & study.listed_ids
        saved_settings = {**settings.values, "participant_label": study.options.participant_label}
        with open_analysis_workspace(analysis_directory, saved_settings, options.work_dir) as workspace:
            specs = list(dict.fromkeys(spec for plan in plans for spec in plan.blocks))
            validation_ids = {participant_id for plan in plans for participant_id in plan.validation_participants}
            measurements = extract_study_features(study, specs, validation_ids, workspace)
            results = [plan.run(measurements) for plan in plans if plan.run]
            results.append(run_normative_analysis(measurements, results))
            results = [
                describe_study(measurements, results),
                *results,
                save_model(measurements, results, workspace.results_directory),
            ]
            result_notes = _format_distinct_notes(note for result in results for note in result.notes)
            notes = planning_notes + [note for note in result_notes if note not in planning_notes]
            write_qc_review(workspace.results_directory, analysis_directory.name, measurements, results)
            write_group_outputs(workspace.results_directory, analysis_directory.name, measurements, results, notes)
        update_group_summaries(
            previously_summarised_ids | list_summarised_participants(analysis_directory),
            settings.get_options(ScanOptions),
        )

    for line in (*notes[len(planning_notes) :], *(finding.text for result in results for finding in result.findings)):
        log.info("%s", line)
    log.info("Finished. The report is %s", analysis_directory / "report.html")
    return GroupRunResult(analysis_directory, results, notes)
