"""`measures.tsv`: one row per visit, with its covariates, QC statuses and every measure."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

import pandas as pd

from bids_app.core.feature_columns import get_column_measure
from bids_app.core.measures import BlockSpec
from bids_app.dataset.participant_derivatives import (
    DataDictionary,
    ParticipantDerivatives,
    describe_measure,
)
from bids_app.dataset.tables.rows import VISIT_COLUMNS
from bids_app.group.study.measurements import StudyFeatures
from bids_app.group.study.records import VisitRecords
from bids_app.group.study.study import Study
from bids_app.participant.registry import MODALITIES

type DescribedTable = tuple[pd.DataFrame, DataDictionary]

_VISIT_COLUMN_DESCRIPTIONS: DataDictionary = {
    "group": {"Description": "The diagnosis. Visits that no analysis used are in the table too"},
    "visit_order": {"Description": "Of the visit within its person, from 0; n/a if no analysis used it"},
    "visit_years": {"Description": "Since the person's first visit", "Units": "years"},
    "age": {"Description": "At the visit", "Units": "years"},
    "site": {"Description": "From the dataset's column, or else the scanner"},
    **{
        f"motion_{name}": {"Description": motion.description, "Units": motion.unit}
        for name, modality in MODALITIES.items()
        if (motion := modality.definition.motion)
    },
}


def _build_covariate_table(records: VisitRecords, names: Iterable[str], visits: pd.Index) -> pd.DataFrame:
    """Return the covariates `names` of all `visits`. In a visit that no analysis used, an unreadable cell is NaN."""
    scans = records.derivatives.build_scan_table()
    all_records = replace(records, visits=pd.DataFrame(index=visits), usable_scans=scans[scans["failure"].isna()])
    table = all_records.get_variable_table(names, all_records.modalities)
    return table.rename(
        columns={modality.definition.motion_variable: f"motion_{name}" for name, modality in MODALITIES.items()}
    )


def _build_visit_columns(study: Study, covariate_names: Iterable[str]) -> DescribedTable:
    """Return the group, timing and covariates of every visit in the cohort."""
    records = study.records
    groups = study.cohort.drop_duplicates(VISIT_COLUMNS).set_index(VISIT_COLUMNS)[["group"]].sort_index()
    timeline = records.visits[["order", "years"]].add_prefix("visit_")
    covariates = _build_covariate_table(records, covariate_names, groups.index)
    table = groups.join(timeline).join(covariates, suffixes=("", "_column"))
    dictionary = {
        name: _VISIT_COLUMN_DESCRIPTIONS.get(name, {"Description": "From the dataset's tables"}) for name in table
    }
    if "tiv" in table and "tiv" not in records.metadata_table:
        dictionary["tiv"] = describe_measure("volume", "intracranial cavity")
    return table, dictionary


def _build_qc_columns(cohort: pd.DataFrame) -> DescribedTable:
    columns: dict[str, pd.Series] = {}
    dictionary: DataDictionary = {}
    all_scans = cohort[cohort["modality"].isin(list(MODALITIES))].set_index(VISIT_COLUMNS)
    for modality, scans in all_scans.groupby("modality"):
        name = f"qc_{modality}"
        columns[name] = scans["qc"]
        columns[f"{name}_reason"] = scans["reason"]
        dictionary[name] = {"Description": "ok, flagged or excluded. An excluded scan keeps its values here"}
        dictionary[f"{name}_reason"] = {"Description": "Why the scan was flagged or excluded"}
    return pd.DataFrame(columns), dictionary


def _build_scan_columns(derivatives: ParticipantDerivatives) -> DescribedTable:
    table, dictionary = derivatives.build_wide_table()
    return table.fillna({"session_id": ""}).set_index(VISIT_COLUMNS), dictionary


def _build_user_atlas_columns(spec: BlockSpec, table: pd.DataFrame) -> DescribedTable:
    dictionary = {
        f"{spec.name}_{name}": describe_measure(str(get_column_measure(spec, name)), f"{name} ({spec.atlas})")
        for name in table
    }
    return table.add_prefix(f"{spec.name}_"), dictionary


def _build_feature_table_columns(
    tables: Mapping[str, pd.DataFrame], existing_columns: list[str]
) -> Iterable[DescribedTable]:
    """Yield each of `tables`. A column whose name is not unique gets its table's name as a prefix."""
    all_columns = pd.Index([*existing_columns, *(column for table in tables.values() for column in table)])
    duplicate_columns = set(all_columns[all_columns.duplicated()])
    for name, table in tables.items():
        table = table.rename(columns={column: f"{name}_{column}" for column in duplicate_columns})
        yield table, {column: {"Description": f"From the features table {name}, in its own unit"} for column in table}


def build_measures_table(study_features: StudyFeatures, covariate_names: list[str]) -> DescribedTable:
    """Return the content of `measures.tsv` and its data dictionary, including visits that no analysis used."""
    study = study_features.study
    derivatives = study.records.derivatives
    visit_table, visit_dictionary = _build_visit_columns(study, covariate_names)
    parts = [(visit_table, visit_dictionary)]
    if derivatives.statuses:
        parts += [_build_qc_columns(study.cohort), _build_scan_columns(derivatives)]
    for spec in study_features.block_specs:
        if spec.kind == "atlas":
            parts.append(_build_user_atlas_columns(spec, study_features.get_block(spec).table))
    existing_columns = [column for table, _ in parts for column in table]
    parts += _build_feature_table_columns(study.records.feature_tables, existing_columns)
    measures = pd.concat([table.reindex(visit_table.index) for table, _ in parts], axis=1)
    return measures.reset_index(), {name: entry for _, dictionary in parts for name, entry in dictionary.items()}
