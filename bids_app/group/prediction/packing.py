"""Assembly of the saved model from the analyses' contributions, and its section of the report."""

from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from functools import reduce
from pathlib import Path

import pandas as pd

from bids_app import __version__
from bids_app.core.measures import BlockSpec, get_covariate_stages
from bids_app.core.messages import Message
from bids_app.dataset.tables.rows import VISIT_COLUMNS
from bids_app.group.component import ModelComponent
from bids_app.group.contract import AnalysisResult, ModelComponents
from bids_app.group.disclosure import ProtectedSample
from bids_app.group.features.references import SpatialReferences
from bids_app.group.prediction.model import SavedBlock, SavedModel, get_table_columns
from bids_app.group.prediction.out_of_distribution import FeatureDistribution, compute_variable_ranges
from bids_app.group.prediction.refitting import refit_control_norms
from bids_app.group.prediction.storage import load_component_classes, write_model
from bids_app.group.study.measurements import StudyFeatures
from bids_app.group.study.records import VisitRecords
from bids_app.group.study.study import DEFAULT_COVARIATES, Study
from bids_app.report.group_page import ReportSection
from bids_app.stats.disclosure import MIN_CELL_SIZE
from bids_app.stats.norms.model import ControlNorms
from bids_app.stats.variables import DummyCoding


def _build_saved_block(
    spec: BlockSpec, norms: ControlNorms | None, features: StudyFeatures, sample: ProtectedSample
) -> SavedBlock:
    block = sample.get_block(spec)
    rows = block.visits.get_indexer(sample.select_labels(block.visits).index)
    if spec.kind == "pca":
        centre = features.embeddings[spec.name].compute_mean_vector()
        return SavedBlock(spec.modality, None, FeatureDistribution.from_voxels(centre, block.values[rows]), None)
    columns = None if spec.is_voxelwise else block.columns.tolist()
    return SavedBlock(spec.modality, columns, FeatureDistribution.from_columns(block.values, rows), norms)


def _select_references(references: SpatialReferences, specs: Sequence[BlockSpec]) -> SpatialReferences:
    """Return the part of `references` that is needed to measure the blocks `specs`."""
    modalities = {spec.modality for spec in specs}
    return SpatialReferences(
        templates={modality: template for modality, template in references.templates.items() if modality in modalities},
        skeleton=references.skeleton if any(spec.kind == "skeleton" for spec in specs) else None,
        atlases={spec.atlas: references.atlases[spec.atlas] for spec in specs if spec.kind == "atlas" and spec.atlas},
        masks={spec.name: references.masks[spec.name] for spec in specs if spec.kind == "pca"},
    )


def _apply_disclosure_control(
    contributions: Sequence[ModelComponents], sample: ProtectedSample, specs: Sequence[BlockSpec]
) -> dict[str, ModelComponent]:
    """Return the components of `contributions` after disclosure control, by the name of their analysis."""
    names_by_class = {component_class: name for name, component_class in load_component_classes().items()}
    return {
        names_by_class[type(protected)]: protected
        for contribution in contributions
        if contribution.component and (protected := contribution.component.apply_disclosure_control(sample, specs))
    }


def _iter_personal_data(
    components: Iterable[ModelComponent], references: SpatialReferences, template_kind: str
) -> Iterator[str]:
    """Yield a description of any data of individual participants in `components` and `references`."""
    for component in components:
        yield from component.list_personal_data()
    if template_kind == "representative" and references.templates:
        yield "the representative template, which is one participant's brain"


def _describe_levels(study: Study, variables: pd.DataFrame) -> dict[str, dict[str, str]]:
    """Return the description of each level of each categorical column of `variables`, or "" if it has none."""
    descriptions_by_variable = {}
    for name, levels in DummyCoding.from_table(variables).levels.items():
        if levels:
            descriptions = study.level_descriptions.get(study.records.get_column_name(name), {})
            descriptions_by_variable[name] = {level: descriptions.get(level, "") for level in levels}
    return descriptions_by_variable


def _collect_training_digests(
    records: VisitRecords, blocks: Mapping[str, SavedBlock], participant_ids: Set[str]
) -> list[str]:
    """Return the sorted digests of the scans and table rows of all visits of `participant_ids`."""
    digests_by_visit = records.compute_digests(get_table_columns(blocks))
    return sorted(
        {digest for visit, digests in digests_by_visit.items() if visit[0] in participant_ids for digest in digests}
    )


def build_saved_model(
    features: StudyFeatures, sample: ProtectedSample, contributions: Sequence[ModelComponents]
) -> SavedModel:
    """Combine the analyses' `contributions` into one model, with its norms and components fitted on `sample`."""
    study = features.study
    options = study.options
    records = study.records

    norms = refit_control_norms(sample, [spec for contribution in contributions for spec in contribution.norms])
    required_specs = [spec for contribution in contributions for spec in contribution.required_blocks]
    specs = list(dict.fromkeys([*required_specs, *norms]))
    components = _apply_disclosure_control(contributions, sample, specs)
    specs = [spec for spec in specs if len(sample.select_labels(features.get_block(spec).visits))]
    blocks = {spec.name: _build_saved_block(spec, norms.get(spec), features, sample) for spec in specs}
    references = _select_references(features.references, specs)
    modalities = tuple(sorted({spec.modality for spec in specs if spec.modality}))

    training_visits = reduce(pd.Index.union, (contribution.training_visits for contribution in contributions))
    training_groups = set(records.visits.loc[training_visits, "group"])
    is_training_scan = pd.MultiIndex.from_frame(records.usable_scans[VISIT_COLUMNS]).isin(training_visits)

    covariate_names = dict.fromkeys(("age", *(options.covariates or DEFAULT_COVARIATES)))
    variable_names = [name for name in covariate_names if name not in ("none", options.group_column)]
    dataset_variables = [name for name in variable_names if records.get_column_name(name) in records.metadata_table]
    variables = records.get_variable_table(variable_names, modalities).loc[training_visits]
    variable_ranges = compute_variable_ranges(variables)

    method_versions = records.derivatives.get_method_versions()
    if modalities:
        processing_settings = {
            modality: records.derivatives.get_processing_settings(modality) or {} for modality in records.modalities
        }
    else:
        processing_settings = {}
        # A model of tables may still be adjusted for a measured covariate, such as the head size.
        stages = get_covariate_stages(variable_ranges.keys() - dataset_variables)
        method_versions = {stage: method_versions[stage] for stage in stages}

    return SavedModel(
        version=__version__,
        is_simulated=study.is_simulated,
        group_column=options.group_column,
        site_column=options.site_column,
        groups=[group for group in study.groups if group in training_groups],
        control_group=study.control_group,
        processing_settings=processing_settings,
        method_versions=method_versions,
        qc_rules=study.qc_rules.baseline,
        protocols=sorted(records.usable_scans[is_training_scan]["protocol"].dropna().unique()),
        free_water_fit=records.resolve_free_water_fit(),
        variable_names=variable_names,
        dataset_variables=dataset_variables,
        variable_ranges=variable_ranges,
        variable_levels=_describe_levels(study, variables.filter(items=dataset_variables)),
        advances_age=True,
        training_digests=_collect_training_digests(records, blocks, set(training_visits.unique(0))),
        references=references,
        blocks=blocks,
        components=components,
        personal_data=list(_iter_personal_data(components.values(), references, options.template)),
    )


def _list_disclosure_notes(model: SavedModel, sample: ProtectedSample) -> list[Message]:
    notes = [
        Message(
            "model_holds_personal_data",
            t"The saved model holds individuals' data: {description}. Share it only as you would their scans.",
        )
        for description in model.personal_data
    ]
    if excluded_count := len(sample.excluded_ids):
        notes.append(
            Message(
                "model_omits_participants",
                t"The saved model omits {excluded_count} of the participants: fewer than {MIN_CELL_SIZE} in their "
                t"group have the same feature sets, so it would disclose their values.",
            )
        )
    return notes


def save_model(features: StudyFeatures, results: list[AnalysisResult], results_directory: Path) -> AnalysisResult:
    """Write the saved model to `results_directory / "model"`, if any of `results` contributes to it.

    Returns
    -------
    AnalysisResult
        The model's findings, notes and section for the study's report. It is empty if nothing contributes.
    """
    contributions = [result.model_components for result in results if result.model_components]
    if not contributions:
        return AnalysisResult()
    sample = ProtectedSample(features)
    model = build_saved_model(features, sample, contributions)
    if model.is_norms_only and not any(block.norms for block in model.blocks.values()):
        note = Message(
            "model_not_saved", t"No model was saved: its norms would disclose the values of individual controls."
        )
        return AnalysisResult(notes=[note])

    write_model(results_directory / "model", model)
    descriptions = [component.build_description(model.context) for component in model.components.values()]
    content = {"model": model, "descriptions": descriptions}
    return AnalysisResult(
        findings=[finding for description in descriptions for finding in description.findings],
        section=ReportSection("model", "Saved model", Path(__file__).with_name("section.html"), content),
        notes=_list_disclosure_notes(model, sample),
    )
