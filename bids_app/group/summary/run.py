"""The cohort section of the group report, with its tables and figures."""

from functools import partial
from pathlib import Path

import pandas as pd

from bids_app.core.formatting import join_with_and
from bids_app.core.messages import Message
from bids_app.dataset.quality import QcRule, add_outer_smoothness, compute_exclusion_rates
from bids_app.dataset.tables.rows import VISIT_COLUMNS
from bids_app.group.contract import AnalysisResult
from bids_app.group.features.sets import FeatureBlock
from bids_app.group.study.measurements import StudyFeatures
from bids_app.group.study.study import DEFAULT_COVARIATES, Study
from bids_app.group.study.templates import get_template_support
from bids_app.group.summary import figures, methods
from bids_app.group.summary.measures import build_measures_table
from bids_app.group.summary.table_one import build_table_one
from bids_app.participant.registry import MODALITIES
from bids_app.report.display_names import (
    format_feature_phrase,
    format_feature_set_name,
    format_modality,
    index_specs_by_name,
    to_upper_first,
)
from bids_app.report.group_page import FigureFactory, ReportSection
from bids_app.report.qc_status import QC_STATUS_LABELS, QC_STATUS_STYLES, describe_violated_rules
from bids_app.stats.demographics import summarise_demographics

_COLUMN_DESCRIPTIONS = {
    "qc": "ok, flagged (used, but worth a look) or excluded",
    "p_value": "Not corrected for multiple comparisons",
}


def _build_cohort_table(cohort: pd.DataFrame) -> pd.DataFrame:
    """Return the content of `cohort.tsv`, which omits the internal columns of `cohort`."""
    leading_columns = [*VISIT_COLUMNS, "modality", "group", "qc", "reason"]
    return cohort[leading_columns].join(cohort.drop(columns=[*leading_columns, "failure", "protocol", "is_overridden"]))


def _format_reason(row: dict, rules: list[QcRule]) -> str:
    """Describe the `rules` that a cohort `row` violates as a participant's page does, or return its stored reason."""
    if pd.notna(row["failure"]) or row["is_overridden"]:
        return row["reason"]
    return " ".join(describe_violated_rules(row, row["protocol"], rules)) or row["reason"]


def _build_exclusion_rate_table(study: Study, exclusion_rates: pd.DataFrame) -> pd.DataFrame:
    """Return the rows of `exclusion_rates` that count scans, sorted by modality and then in the study's group order."""
    rates = exclusion_rates[exclusion_rates["modality"].isin(list(MODALITIES))]
    rates = rates.sort_values("group", key=pd.Index(study.groups).get_indexer).sort_values("modality", kind="stable")
    return rates.assign(modality_name=rates["modality"].map(format_modality))


def _build_qc_issue_table(study: Study) -> pd.DataFrame:
    """Return the cohort rows that have a reason, with the display columns of section.html."""
    rows = add_outer_smoothness(study.cohort.dropna(subset="reason"))
    styles = QC_STATUS_STYLES | {"ok": "neutral"}  # a row that passed is listed only because it needs checking
    return rows.assign(
        verdict=rows["qc"].map(QC_STATUS_LABELS),
        tone=rows["qc"].map(styles),
        reason_text=[_format_reason(row, study.qc_rules.select_for_scan(row)) for row in rows.to_dict("records")],
        modality_name=rows["modality"].map(format_modality),
    )


def _list_demographic_variables(study: Study) -> list[str]:
    options = study.options
    names = dict.fromkeys((*DEFAULT_COVARIATES, *options.match_on, *options.covariates, *options.clinical_scores))
    return [name for name in names if name not in ("none", options.group_column)]


def describe_block_exclusions(block: FeatureBlock) -> list[Message]:
    """Return a note for each exclusion of columns or visits from `block`, with display names."""
    specs_by_name = index_specs_by_name([block.spec])
    set_name = to_upper_first(format_feature_set_name(block.name, specs_by_name)) if block.spec.modality else block.name
    notes = []
    for exclusion in block.exclusions:
        reason = exclusion.reason
        column_phrases = [format_feature_phrase(column, block.name, specs_by_name) for column in exclusion.columns]
        excluded_items = [*column_phrases, *exclusion.visits]
        notes.append(Message("block_items_excluded", t"{set_name}: {reason}: {excluded_items:list}."))
    return notes


def _get_baseline_groups(study: Study) -> pd.Series:
    """Return each participant's group, indexed by their first visit that QC did not exclude."""
    usable_visits = pd.MultiIndex.from_frame(study.cohort.loc[study.cohort["qc"] != "excluded", VISIT_COLUMNS])
    return study.records.get_baseline_groups(usable_visits)


def format_participant_counts(study: Study) -> str:
    """Format the participant counts of Table 1, as in `16 people (8 control and 8 PSP)`."""
    counts = _get_baseline_groups(study).value_counts()
    group_counts = join_with_and(f"{counts[group]:,} {group}" for group in study.groups if group in counts)
    return f"{counts.sum():,} people ({group_counts})"


def describe_study(study_features: StudyFeatures, results: list[AnalysisResult]) -> AnalysisResult:
    """Build the cohort section, with a Table 1 for all participants and one for each sample in `results`."""
    study = study_features.study
    references = study_features.references
    samples = {"everyone": _get_baseline_groups(study)}
    samples |= {name: groups for result in results for name, groups in result.samples.items() if len(groups)}
    variable_names = _list_demographic_variables(study)
    variables = study.records.get_variable_table(variable_names, study.records.modalities)
    measures, data_dictionary = build_measures_table(study_features, variable_names)

    figure_factories: dict[str, FigureFactory] = {
        "quality": partial(figures.plot_scan_quality, study.cohort, study.groups)
    }
    demographics = {}
    table_ones = {}
    for name, groups in samples.items():
        sample_variables = variables.loc[groups.index]
        demographics[name] = summarise_demographics(sample_variables, groups, study.options.demographic_tests)
        table_ones[name] = build_table_one(
            sample_variables, groups, demographics[name], study.groups, study.records.metadata_table.columns
        )
        figure_factories[f"qq_{name}"] = partial(figures.plot_normal_quantiles, sample_variables, groups)
    template_captions = {}
    for modality, template in references.templates.items():
        figure_factories[f"template_{modality}"] = partial(figures.plot_template_slices, template, modality)
        template_captions[f"template_{modality}"] = get_template_support(modality).caption
    if references.skeleton:
        figure_factories["skeleton"] = partial(figures.plot_skeleton_slices, references.skeleton)

    tables = {
        "measures": measures,
        "cohort": _build_cohort_table(study.cohort),
        "exclusions": compute_exclusion_rates(study.cohort),
        "demographics": pd.concat(demographics, names=["sample"]).reset_index(level=0),
    }
    context = {
        "table_ones": table_ones,
        "template_captions": template_captions,
        "exclusion_rates": _build_exclusion_rate_table(study, tables["exclusions"]),
        "qc_issues": _build_qc_issue_table(study),
    }
    blocks = map(study_features.get_block, study_features.block_specs)
    exclusion_notes = [note for block in blocks for note in describe_block_exclusions(block)]
    return AnalysisResult(
        tables=tables,
        column_descriptions=_COLUMN_DESCRIPTIONS,
        documents={"measures": data_dictionary},
        figures=figure_factories,
        section=ReportSection("cohort", "Who was studied", Path(__file__).with_name("section.html"), context),
        methods=list(methods.describe_processing_methods(study_features)),
        references=methods.PROCESSING_REFERENCES,
        notes=[*study_features.notes, *exclusion_notes],
    )
