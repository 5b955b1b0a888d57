"""The dataset to score, and the extraction of its features by the methods of the model's training study."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import combinations
from pathlib import Path

import numpy as np
import pandas as pd

from bids_app.core.errors import DataError, MissingInputError
from bids_app.core.formatting import format_truncated_list
from bids_app.core.measures import (
    FREE_WATER_MEASURES,
    PROCESSING_STAGES,
    STAGE_BY_COVARIATE,
    BlockSpec,
    find_changed_stages,
    get_qc_metric_stage,
)
from bids_app.core.messages import Message
from bids_app.dataset.layout import VisitId
from bids_app.dataset.overrides import apply_qc_overrides
from bids_app.dataset.participant_derivatives import ParticipantDerivatives
from bids_app.dataset.quality import QcRule, apply_qc_rules
from bids_app.dataset.reviews import save_review
from bids_app.dataset.tables.columns import normalise_levels
from bids_app.group.component import PredictionInput
from bids_app.group.prediction.model import RETRAIN_HINT, SavedModel, describe_changed_methods
from bids_app.group.prediction.validation import PredictionTables
from bids_app.group.prediction.visit_warnings import iter_scan_warnings
from bids_app.group.study import measurements
from bids_app.group.study.feature_store import compute_regional_values, select_visits_for_block
from bids_app.group.study.loading import find_participant_derivatives
from bids_app.group.study.options import TableOptions
from bids_app.group.study.records import VisitRecords
from bids_app.group.study.templates import measure_with_template
from bids_app.group.study.validation.checks import filter_selected_visits
from bids_app.participant.registry import MODALITIES

_MIXED_SETTINGS_HINT = (
    "a model scores only outputs that were made with the settings of its training study. Select those with "
    f"--participant-label, or run the participant level on all participants and {RETRAIN_HINT}"
)
# Each combination is sorted, as a saved model stores the modalities of a feature set.
_MODALITY_COMBINATIONS = [
    names for count in range(len(MODALITIES) + 1) for names in combinations(sorted(MODALITIES), count)
]


@dataclass(frozen=True, eq=False)
class PredictionDataset:
    """The visits to score, with their QC status under the model's rules."""

    records: VisitRecords  # every successfully measured scan is usable here, whatever its QC status
    scans: pd.DataFrame  # the scan table, with the result of `qc_rules`
    qc_rules: list[QcRule]  # the model's rules, except those on a metric of `changed_stages`
    changed_stages: frozenset[str]  # the processing stages whose method version differs from the training study's
    diagnosis_labels: pd.Series  # of each visit, as the dataset spells it
    sites: pd.Series  # of each visit: the dataset's site column if it has one, and otherwise the scanner


@dataclass(frozen=True, eq=False)
class _BlockValues:
    """One feature block of several visits. It is not concatenated, because its arrays may be memory-mapped."""

    visits: pd.Index
    arrays: list[np.ndarray]  # each has shape (visit, feature)

    def get_row(self, visit: tuple[str, str]) -> np.ndarray:
        return np.concatenate([array[self.visits.get_loc(visit)] for array in self.arrays])


def _require_same_settings(model: SavedModel, derivatives: ParticipantDerivatives) -> None:
    for modality, expected in model.processing_settings.items():
        actual = derivatives.get_processing_settings(modality)
        if actual is not None and actual != expected:
            raise DataError(
                f"the model's {modality} features were measured with {expected}, but these with {actual}; "
                "run the participant level again with the model's settings"
            )


def load_prediction_dataset(model: SavedModel, tables: PredictionTables, options: TableOptions) -> PredictionDataset:
    """Join `tables` to the participant level's outputs, and apply the QC rules of `model`.

    The rows of `options.qc_overrides` are stored in the output directory once they have been validated.

    Raises
    ------
    DataError
        If the outputs were made with other settings than the model's, or by methods that leave it no feature.
    MissingInputError
        If no visit of the dataset has outputs or a row of features.
    """
    input_tables = tables.input_tables
    derivatives, measured_visits = find_participant_derivatives(
        options, input_tables, tables.feature_tables, _MIXED_SETTINGS_HINT
    )
    _require_same_settings(model, derivatives)
    changed_stages = frozenset(find_changed_stages(model.method_versions, derivatives.get_method_versions()))
    if not model.can_predict_without(changed_stages):
        raise DataError(
            f"{describe_changed_methods(changed_stages)}, so the model cannot score these participants; {RETRAIN_HINT}"
        )

    # The output directory may also hold participants of another dataset, such as the training study.
    metadata_table = tables.metadata_table[tables.metadata_table.index.isin(measured_visits)]
    visit_index = metadata_table.index
    if visit_index.empty:
        measured_ids = format_truncated_list(measured_visits.unique(0), 3)
        raise MissingInputError(f"no participant with results ({measured_ids}) is in {options.bids_dir}")
    statuses = {key: status for key, status in derivatives.statuses.items() if key[:2] in visit_index}
    derivatives = replace(derivatives, statuses=statuses)
    visits = input_tables.metadata.build_timeline_table(visit_index).assign(group=tables.groups)

    qc_rules = [rule for rule in model.qc_rules if get_qc_metric_stage(rule.metric) not in changed_stages]
    scans = apply_qc_rules(derivatives.build_scan_table(), qc_rules)
    if input_tables.overrides is not None:
        overrides = filter_selected_visits(input_tables.overrides, options, keep_sessionless=True)
        scans = apply_qc_overrides(scans, overrides[overrides.index.isin(tables.participant_ids, level=0)])
    save_review(options.output_dir, input_tables.review, visit_index.unique(0))

    measured_scans = scans[scans["failure"].isna()]
    records = VisitRecords(
        derivatives, tables.feature_tables, metadata_table, visits, measured_scans, options.site_column
    )
    sites = normalise_levels(records.get_sites(records.modalities))
    # A column never replaces a variable that the training study measured, nor the reverse: their units may differ.
    columns = [records.get_column_name(name) for name in model.dataset_variables]
    records = replace(
        records, metadata_table=metadata_table.reindex(columns=columns), free_water_fit=model.free_water_fit
    )
    return PredictionDataset(records, scans, qc_rules, changed_stages, tables.diagnosis_labels[visit_index], sites)


def _compute_regional_block(model: SavedModel, records: VisitRecords, spec: BlockSpec) -> _BlockValues:
    """Return the values of the block `spec`, in the column order of `model`."""
    table = compute_regional_values(records, model.references.atlases, spec)[0]
    columns = model.blocks[spec.name].columns
    if len(table) and len(missing := pd.Index(columns).difference(table.columns)):
        raise DataError(f"the model needs features that {spec.name} does not have: {format_truncated_list(missing)}")
    return _BlockValues(table.index, [table.reindex(columns=columns).to_numpy(float)])


def _compute_blocks(
    model: SavedModel, records: VisitRecords, specs: list[BlockSpec], scratch_directory: Path, nprocs: int
) -> dict[str, _BlockValues]:
    """Return the values of `specs` by name and in their order, omitting a voxelwise block that no visit has."""
    blocks = {spec.name: _compute_regional_block(model, records, spec) for spec in specs if not spec.is_voxelwise}
    skeleton_stacks: dict[str, np.ndarray] = {}  # shared by all skeleton blocks
    for spec in specs:
        if not spec.is_voxelwise or (visits := select_visits_for_block(records, spec)).empty:
            continue
        scans = {visit: records.derivatives.get_scan(str(spec.modality), visit) for visit in visits}
        if spec.kind == "pca":
            mask = model.references.masks[spec.name]
            stacks = measurements.stack_standard_maps(
                list(scans.values()), spec.measures, mask, scratch_directory, nprocs
            )
        else:
            assert model.references.skeleton is not None
            skeleton_stacks = skeleton_stacks or measurements.stack_skeleton_projections(
                scans, model.references.skeleton, scratch_directory, nprocs
            )
            stacks = skeleton_stacks
        blocks[spec.name] = _BlockValues(visits, [stacks[measure] for measure in spec.measures])
    return {spec.name: blocks[spec.name] for spec in specs if spec.name in blocks}


def _collect_covariates(model: SavedModel, dataset: PredictionDataset, modalities: tuple[str, ...]) -> dict:
    """Return the covariates by visit and name, omitting any that one of `dataset.changed_stages` measures."""
    table = dataset.records.get_variable_table(model.variable_names, modalities)
    measured_names = table.columns.difference(model.dataset_variables)
    unusable_names = [name for name in measured_names if STAGE_BY_COVARIATE.get(name) in dataset.changed_stages]
    return table.drop(columns=unusable_names).to_dict("index")


def _measure_with_model_templates(
    model: SavedModel, records: VisitRecords, scratch_directory: Path, nprocs: int
) -> VisitRecords:
    """Return `records` with the scans measured again through each study template of `model`."""
    if not model.references.templates:
        return records
    derivatives = records.derivatives
    for modality, template in model.references.templates.items():
        visits = records.get_scans(modality).index
        derivatives = measure_with_template(derivatives, modality, visits, template, scratch_directory, nprocs)
    return replace(records, derivatives=derivatives)


def iter_prediction_inputs(
    model: SavedModel, dataset: PredictionDataset, scratch_directory: Path, nprocs: int
) -> Iterator[tuple[VisitId, PredictionInput]]:
    """Yield each visit of `dataset` with its features, covariates and warnings.

    `scratch_directory` receives the voxelwise features, and must exist until the iterator is exhausted.
    """
    records = _measure_with_model_templates(model, dataset.records, scratch_directory, nprocs)
    specs = [spec for spec in model.get_block_specs() if not spec.processing_stages & dataset.changed_stages]
    blocks = _compute_blocks(model, records, specs, scratch_directory, nprocs)
    covariates = {modalities: _collect_covariates(model, dataset, modalities) for modalities in _MODALITY_COMBINATIONS}

    scans_by_visit = defaultdict(list)
    for scan in dataset.scans[dataset.scans["modality"].isin(model.processing_settings)].to_dict("records"):
        scans_by_visit[scan["participant_id"], scan["session_id"]].append(scan)
    uses_free_water = any(spec.measures == FREE_WATER_MEASURES for spec in specs)
    free_water_mismatches = records.find_free_water_mismatches() if uses_free_water else ()

    for visit in records.visits.index:
        scans = scans_by_visit[visit]
        warnings = [
            warning for scan in scans for warning in iter_scan_warnings(scan, dataset.qc_rules, model.protocols)
        ]
        unused_stages = {
            stage
            for stage in dataset.changed_stages
            if (*visit, PROCESSING_STAGES[stage].modality) in records.derivatives.statuses
        }
        if unused_stages:
            cause = describe_changed_methods(unused_stages)
            warnings.append(
                Message("measurement_method_changed", t"{cause}, so those measures were not used; {RETRAIN_HINT}")
            )
        if visit in free_water_mismatches:
            warnings.append(
                Message(
                    "free_water_fit_differs",
                    t"the study's free water is a {model.free_water_fit} fit and this is not, so it was not used",
                )
            )
        visit_input = PredictionInput(
            values={name: block.get_row(visit) for name, block in blocks.items() if visit in block.visits},
            variables={modalities: by_visit.get(visit, {}) for modalities, by_visit in covariates.items()},
            failed_modalities={scan["modality"] for scan in scans if scan["qc"] == "excluded"},
            warnings=warnings,
        )
        yield VisitId(*visit), visit_input
