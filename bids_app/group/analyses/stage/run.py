"""Entry points of the stage analysis."""

from functools import partial
from pathlib import Path

from bids_app.core.runtime.jobs import run_jobs
from bids_app.group.analyses.stage import figures, findings, locations, methods, report_tables, tables
from bids_app.group.analyses.stage.analysis import StagingOptions
from bids_app.group.analyses.stage.component import SavedStaging, StagingComponent
from bids_app.group.analyses.stage.fitting import fit_group_staging
from bids_app.group.analyses.stage.results import GroupStagingResult
from bids_app.group.contract import AnalysisPlan, AnalysisResult
from bids_app.group.outputs import escape_file_name
from bids_app.group.progression.planning import (
    ProgressionAnalysis,
    ProgressionJob,
    build_model_components,
    map_tables_to_paths,
    plan_progression_analysis,
    select_cohort_biomarkers,
)
from bids_app.group.study.study import Study
from bids_app.report.canvas import assign_group_colours
from bids_app.report.group_page import FigureFactory, ReportSection
from bids_app.staging.split import MIN_PATIENTS_PER_PATH


def _build_saved_staging(job: ProgressionJob, staging: GroupStagingResult) -> SavedStaging:
    events = staging.tables["sequence"]["biomarker"].tolist()
    return SavedStaging(
        **job.get_saved_biomarker_fields(), events=events, model=staging.model, verdict=staging.assessment.verdict
    )


def run_staging_analysis(jobs: list[ProgressionJob], options: StagingOptions, study: Study) -> AnalysisResult:
    """Fit the event-based model of each of `jobs`, and collect the outputs."""
    fit_group = partial(fit_group_staging, options=options, demographic_tests=study.options.demographic_tests)
    stagings = list(run_jobs("Staging", fit_group, jobs, options.nprocs))
    saved_models = {
        staging.group: _build_saved_staging(job, staging) for job, staging in zip(jobs, stagings, strict=True)
    }
    figure_factories: dict[str, FigureFactory] = {}
    views = [report_tables.StagingReportView(staging, number, study) for number, staging in enumerate(stagings, 1)]
    colours = assign_group_colours(study.groups)
    for view in views:
        group = view.staging.group
        figure_factories[f"variance_{group}"] = partial(figures.plot_positional_variance, view.staging)
        figure_factories[f"stages_{group}"] = partial(figures.plot_stage_distribution, view.staging, colours)
        figure_factories[f"mixtures_{group}"] = partial(figures.plot_biomarker_mixtures, view.staging, colours)
        for name, events in view.split_events_by_figure().items():
            figure_factories[name] = partial(locations.plot_event_regions, events, view.staging.features, study.atlases)
    context = {
        "views": views,
        "summary": report_tables.build_staging_summary(stagings),
        "min_patient_count": MIN_PATIENTS_PER_PATH,
        "max_mixture_panels": figures.MAX_MIXTURE_PANELS,
    }
    return AnalysisResult(
        tables=map_tables_to_paths("staging", {staging.group: staging.tables for staging in stagings}),
        column_descriptions=tables.STAGING_COLUMN_DESCRIPTIONS,
        documents={
            f"staging/{escape_file_name(staging.group)}/verdict": staging.assessment.to_dict() for staging in stagings
        },
        figures=figure_factories,
        findings=[finding for view in views for finding in findings.build_staging_findings(view.staging, view.anchor)],
        section=ReportSection(
            "staging", "Stage", Path(__file__).with_name("section.html"), context, findings.STAGING_INTRODUCTION
        ),
        methods=methods.describe_staging_methods(jobs, stagings, options),
        references=methods.STAGING_REFERENCES,
        atlases=locations.EVENT_FIGURE_ATLASES if any(view.split_events_by_figure() for view in views) else (),
        model_components=build_model_components(jobs, StagingComponent(saved_models)),
    )


def plan_staging_analysis(study: Study, options: StagingOptions) -> AnalysisPlan:
    """Plan the staging of each eligible patient group of `study`."""
    run = partial(run_staging_analysis, options=options, study=study)
    analysis = ProgressionAnalysis("Staging", "staged", partial(select_cohort_biomarkers, options=options), run)
    return plan_progression_analysis(analysis, study, options)
