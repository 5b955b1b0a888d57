"""Planning of the analyses that fit one progression model per patient group."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

import numpy as np
import pandas as pd

from bids_app.core.messages import Message
from bids_app.group.component import ModelComponent
from bids_app.group.contract import AnalysisPlan, AnalysisResult, ModelComponents
from bids_app.group.outputs import escape_file_name
from bids_app.group.progression.cohorts import (
    ProgressionCohort,
    build_progression_cohorts,
    read_visit_values,
    resolve_biomarker_names,
    select_staging_features,
)
from bids_app.group.progression.options import BiomarkerOptions
from bids_app.group.study.measurements import StudyFeatures
from bids_app.group.study.study import Study
from bids_app.staging.selection import BiomarkerSelection, select_staging_biomarkers
from bids_app.staging.split import SplitAssessment
from bids_app.subtypes.split import evaluate_split


@dataclass(frozen=True, eq=False)
class ProgressionJob:
    """The cohort and the biomarkers of one model."""

    cohort: ProgressionCohort
    biomarker_indices: np.ndarray  # into the columns of `cohort.values`

    @property
    def biomarker_names(self) -> pd.Index:
        return self.cohort.values.columns[self.biomarker_indices]

    def evaluate_split(self, options: BiomarkerOptions) -> SplitAssessment:
        """Test for more than one pattern. The seed depends on no analysis, so that all get the same result."""
        rng = np.random.default_rng(options.derive_seed((self.cohort.group, "split")))
        return evaluate_split(self.cohort.to_baseline_sample().select_columns(self.biomarker_indices), rng)

    def get_saved_biomarker_fields(self) -> dict[str, Any]:
        """Return the fields of `SavedBiomarkers`, which specify how to read these biomarkers from a new visit."""
        return {
            "block_names": [block.name for block in self.cohort.features.blocks],
            "modalities": list(self.cohort.features.modalities),
            "column_indices": self.biomarker_indices,
            "coding": self.cohort.coding,
        }


@dataclass(frozen=True)
class ProgressionAnalysis:
    """An analysis that fits one model to each patient group and the controls."""

    name: str  # capitalised, as in "Staging was skipped"
    participle: str  # as in "PSP was not staged"
    select_biomarkers: Callable[[ProgressionCohort], BiomarkerSelection]
    run: Callable[[list[ProgressionJob]], AnalysisResult]


def select_cohort_biomarkers(cohort: ProgressionCohort, options: BiomarkerOptions) -> BiomarkerSelection:
    """Select `options.biomarkers` if given, and otherwise those that satisfy `options.biomarker_rule`."""
    requested_indices = (
        resolve_biomarker_names(options.biomarkers, cohort.values.columns) if options.biomarkers else None
    )
    return select_staging_biomarkers(cohort.to_baseline_sample(), options.biomarker_rule, requested_indices)


def _create_jobs(
    analysis: ProgressionAnalysis, cohorts: Iterable[ProgressionCohort]
) -> tuple[list[ProgressionJob], list[Message]]:
    """Return a job for each cohort that has enough biomarkers, and notes on the others."""
    jobs = []
    notes = []
    for cohort in cohorts:
        selection = analysis.select_biomarkers(cohort)
        if selection.skip_reason:
            notes.append(
                Message(
                    "progression_group_skipped",
                    t"{cohort.group} was not {analysis.participle}. {selection.skip_reason}",
                )
            )
        else:
            jobs.append(ProgressionJob(cohort, selection.column_indices))
    return jobs, notes


def _run_progression_analysis(
    analysis: ProgressionAnalysis, cohorts: list[ProgressionCohort], measurements: StudyFeatures
) -> AnalysisResult:
    # Read the values again, because a study template may have changed them since planning.
    values, covariates, notes = read_visit_values(measurements.study, cohorts[0])
    jobs, skip_notes = _create_jobs(
        analysis, (replace(cohort, values=values, covariates=covariates) for cohort in cohorts)
    )
    result = analysis.run(jobs) if jobs else AnalysisResult()
    return replace(result, notes=[*notes, *skip_notes, *result.notes])


def plan_progression_analysis(analysis: ProgressionAnalysis, study: Study, options: BiomarkerOptions) -> AnalysisPlan:
    """Plan `analysis` for each patient group that has enough participants and biomarkers."""
    features = select_staging_features(study, options.staging_features)
    if features is None:
        note = Message("progression_without_features", t"{analysis.name} was skipped: there are no regional features.")
        return AnalysisPlan(notes=[note])
    if study.control_group is None:
        note = Message(
            "progression_without_controls",
            t"{analysis.name} was skipped: no group is recognised as the controls (--control-label).",
        )
        return AnalysisPlan(notes=[note])

    cohorts, notes = build_progression_cohorts(study, features, study.control_group, analysis.participle)
    jobs, skip_notes = _create_jobs(analysis, cohorts)
    # If the values depend on a study template, biomarker selection is deferred until that template exists.
    if study.options.template == "mni" or not any(block.is_template_dependent for block in features.blocks):
        cohorts = [job.cohort for job in jobs]
        notes += skip_notes
    return AnalysisPlan(
        run=partial(_run_progression_analysis, analysis, cohorts) if cohorts else None,
        blocks=features.blocks,
        notes=notes,
        steps=[
            f"{cohort.group} is {analysis.participle} on {features.name}, in {len(cohort.training_visits)} people."
            for cohort in cohorts
        ],
    )


def map_tables_to_paths(directory: str, tables_by_group: dict[str, dict[str, pd.DataFrame]]) -> dict[str, pd.DataFrame]:
    """Key each non-empty table by its output path, `directory/GROUP/NAME`."""
    return {
        f"{directory}/{escape_file_name(group)}/{name}": table
        for group, tables in tables_by_group.items()
        for name, table in tables.items()
        if not table.empty
    }


def build_model_components(jobs: list[ProgressionJob], component: ModelComponent) -> ModelComponents:
    """Return the contribution to the saved model that holds `component`, which `jobs` fitted."""
    visits = reduce(pd.Index.union, (job.cohort.training_visits for job in jobs))
    return ModelComponents(training_visits=visits, required_blocks=jobs[0].cohort.features.blocks, component=component)
