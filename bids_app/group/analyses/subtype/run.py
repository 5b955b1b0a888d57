"""Entry points of the subtype analysis."""

from functools import partial
from pathlib import Path

from bids_app.core.runtime.jobs import run_jobs
from bids_app.group.analyses.subtype import figures, findings, tables
from bids_app.group.analyses.subtype.analysis import SubtypeOptions
from bids_app.group.analyses.subtype.component import SavedSubtypes, SubtypeComponent
from bids_app.group.analyses.subtype.fitting import fit_group_subtypes
from bids_app.group.contract import AnalysisPlan, AnalysisResult
from bids_app.group.progression.cohorts import ProgressionCohort
from bids_app.group.progression.planning import (
    ProgressionAnalysis,
    ProgressionJob,
    build_model_components,
    map_tables_to_paths,
    plan_progression_analysis,
    select_cohort_biomarkers,
)
from bids_app.group.study.study import Study
from bids_app.report.group_page import FigureFactory, ReportSection
from bids_app.staging.selection import (
    NO_SIGNIFICANT_BIOMARKER_MESSAGE,
    BiomarkerSelection,
    rank_significant_biomarkers,
    select_strongest_biomarkers,
)
from bids_app.staging.split import MAX_SUBTYPE_BIOMARKERS
from bids_app.subtypes.inference import get_subtyping_skip_reason


def run_subtype_analysis(jobs: list[ProgressionJob], options: SubtypeOptions) -> AnalysisResult:
    """Fit the subtype model of each of `jobs`, and collect the outputs."""
    results = list(run_jobs("Subtypes", partial(fit_group_subtypes, options=options), jobs, options.nprocs))
    figure_factories: dict[str, FigureFactory] = {}
    saved_models = {}
    for job, result in zip(jobs, results, strict=True):
        figure_factories |= {
            f"subtype_{name}_{result.group}": partial(plot_function, result)
            for name, plot_function in figures.SUBTYPE_PLOT_FUNCTIONS.items()
        }
        saved_models[result.group] = SavedSubtypes(
            **job.get_saved_biomarker_fields(),
            model=result.inference.model,
            top_biomarkers=result.list_top_biomarkers(),
        )
    context = {"results": results, "summary": findings.build_subtype_summary(results)}
    return AnalysisResult(
        tables=map_tables_to_paths("subtypes", {result.group: result.tables for result in results}),
        column_descriptions=tables.SUBTYPE_COLUMN_DESCRIPTIONS,
        figures=figure_factories,
        findings=[findings.build_subtype_finding(result) for result in results],
        section=ReportSection("subtypes", "Subtypes", Path(__file__).with_name("section.html"), context),
        methods=findings.describe_subtype_methods(jobs, results, options),
        references=findings.SUBTYPE_REFERENCES,
        notes=[note for result in results for note in findings.list_subtype_notes(result)],
        model_components=build_model_components(jobs, SubtypeComponent(saved_models)),
    )


def _select_subtype_biomarkers(cohort: ProgressionCohort, options: SubtypeOptions) -> BiomarkerSelection:
    """Select the staging biomarkers, limited to the `MAX_SUBTYPE_BIOMARKERS` with the smallest p-values."""
    selection = select_cohort_biomarkers(cohort, options)
    candidates = cohort.to_baseline_sample()
    if selection.skip_reason:
        return selection
    if not len(rank_significant_biomarkers(candidates, selection.column_indices)):
        return BiomarkerSelection(selection.column_indices, NO_SIGNIFICANT_BIOMARKER_MESSAGE)
    sample = candidates.select_columns(selection.column_indices)
    selected_indices = selection.column_indices[select_strongest_biomarkers(sample, MAX_SUBTYPE_BIOMARKERS)]
    return BiomarkerSelection(selected_indices, get_subtyping_skip_reason(candidates.select_columns(selected_indices)))


def plan_subtype_analysis(study: Study, options: SubtypeOptions) -> AnalysisPlan:
    """Plan the subtyping of each eligible patient group of `study`."""
    analysis = ProgressionAnalysis(
        "Subtyping",
        "subtyped",
        partial(_select_subtype_biomarkers, options=options),
        partial(run_subtype_analysis, options=options),
    )
    return plan_progression_analysis(analysis, study, options)
