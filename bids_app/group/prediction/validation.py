"""Validation of new participants' tables against a saved model, before any of their scans is measured.

Codings are checked on the whole dataset, and values for the selected participants alone.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from bids_app.core.errors import DataError, EmptySelectionError, UsageError
from bids_app.core.formatting import MAX_LISTED_PARTICIPANTS, format_truncated_list
from bids_app.core.group_labels import CONTROL_GROUP_ALIASES
from bids_app.core.messages import Message
from bids_app.dataset.files import compute_short_digest
from bids_app.dataset.layout import VisitId
from bids_app.dataset.tables import columns
from bids_app.dataset.tables.cells import is_numeric_text
from bids_app.dataset.tables.columns import ColumnDescription
from bids_app.dataset.tables.issues import LOCATIONS, ValidationIssue, raise_if_issues
from bids_app.dataset.tables.rows import build_visit_index
from bids_app.dataset.tables.sources import find_visit_directories
from bids_app.group.prediction.model import SavedBlock, SavedModel, get_table_columns
from bids_app.group.study.options import TableOptions
from bids_app.group.study.records import resolve_column_name
from bids_app.group.study.table_loading import FeatureTable, InputTables, read_input_tables
from bids_app.group.study.validation.checks import (
    describe_ignored_outputs,
    describe_review,
    filter_selected_visits,
)
from bids_app.group.study.validation.feature_columns import find_fallback_covariates
from bids_app.group.study.validation.plausibility import PlausibleRange, find_implausible_values
from bids_app.group.study.validation.roles import ColumnRole
from bids_app.group.study.validation.validator import ParsedVariable, TableValidator
from bids_app.stats.variables import is_numeric_column

_HALF_RANGE_SDS = 2.5
_MODEL_TYPE_REASON = Message("type_from_model", t"as in the model's study")
_UNUSED_COLUMN_REASON = Message("column_not_in_model", t"not a feature of the model")


@dataclass(frozen=True, eq=False)
class PredictionTables:
    """The validated tables of the predict level."""

    input_tables: InputTables
    participant_ids: set[str]  # all participants of the dataset, selected or not
    feature_tables: dict[str, pd.DataFrame]  # the selected rows, by the model's name for each table
    metadata_table: pd.DataFrame  # of the selected visits; the model's variables have their training types
    diagnosis_labels: pd.Series  # of each visit, as the dataset spells it
    groups: pd.Series  # the same, as the model spells it if it has that group
    input_digests: dict[str, str]  # of each selected participant's values in all tables
    notes: list[Message]
    column_summaries: list[str]  # lines for --dry-run


def get_training_feature_range(block: SavedBlock) -> PlausibleRange:
    half_range = _HALF_RANGE_SDS / block.distribution.inverse_std
    return PlausibleRange.from_bounds(block.distribution.centre - half_range, block.distribution.centre + half_range)


def get_training_variable_range(limits: list[float]) -> PlausibleRange:
    """Return a variable's range without the margins in its saved `limits`, which are half of that range each."""
    low, high = np.array(limits)[:, None]
    return PlausibleRange.from_bounds(low + (high - low) / 4, high - (high - low) / 4)


def _is_different_coding(variable: str, levels: set[str], training_levels: set[str]) -> bool:
    """Return whether `levels` are another coding of `variable` than `training_levels`; both are in lower case.

    A level that the training data merely lacked is no other coding, and only causes a warning later.
    """
    new_levels = levels - training_levels
    if variable in columns.SEX_COLUMNS:
        new_levels -= set(columns.OTHER_SEX_LEVELS)
        if training_levels & {"f", "m"}:
            new_levels -= {"f", "m"}
    if not new_levels or variable in columns.SITE_COLUMNS:
        return False
    has_all_training_levels = levels >= training_levels
    has_abbreviation = any(
        level.startswith(training_level) or training_level.startswith(level)
        for level in new_levels
        for training_level in training_levels
    )
    if has_abbreviation:  # though a new code 10 is no expansion of 1
        return not (has_all_training_levels and all(map(is_numeric_text, new_levels)))
    if has_all_training_levels:
        return False
    return (
        variable in columns.SEX_COLUMNS
        or any(map(is_numeric_text, new_levels | training_levels))
        or (len(new_levels) > 1 and new_levels == levels)
    )


def _find_coding_mismatches(
    variable: str, column: pd.Series, descriptions: Mapping[str, str], training_descriptions: Mapping[str, str]
) -> Iterator[ValidationIssue]:
    """Compare the levels of `column` with those of `variable` in training. Both mappings are by level."""
    column_name = str(column.name)
    levels = sorted(column.dropna().unique())
    training_levels = list(training_descriptions)
    if _is_different_coding(variable, set(map(str.casefold, levels)), set(map(str.casefold, training_levels))):
        message = Message(
            "levels_differ_from_training",
            t"column {column_name} is not coded as in the model's study: it has {levels:list}, and the study had "
            t"{training_levels:list}; recode it, with n/a for a level that the study lacked",
        )
        yield ValidationIssue(message, column=column_name)

    training_codes = {
        description.casefold(): code for code, description in training_descriptions.items() if description
    }
    if len(training_codes) < len(training_levels):  # some descriptions are missing or not unique
        return
    for code in levels:
        description = descriptions.get(code, "")
        training_code = training_codes.get(description.casefold(), code)
        if training_code != code:
            message = Message(
                "code_differs_from_training",
                t"column {column_name} is not coded as in the model's study: {description} is {code} here, and was "
                t"{training_code} there; recode it",
            )
            yield ValidationIssue(message, column=column_name)


def parse_with_training_coding(
    model: SavedModel, variable: str, cells: pd.Series, description: ColumnDescription
) -> tuple[pd.Series, list[ValidationIssue]]:
    """Parse `cells` as the type that `variable` had in the training data of `model`, whatever their values suggest."""
    if is_numeric_column(cells):
        return cells, []
    if variable in model.variable_ranges:
        return columns.parse_column(cells, "number")
    training_descriptions = model.variable_levels.get(variable, {})
    if variable in columns.SEX_COLUMNS and any(map(is_numeric_text, training_descriptions)):
        description = columns.EMPTY_COLUMN_DESCRIPTION  # the study kept its codes, so these must not become M and F
    levels, issues = columns.parse_categorical_column(cells, description)
    if training_descriptions:
        issues += _find_coding_mismatches(variable, levels, description.levels, training_descriptions)
    return levels, issues


class _TrainingSchema:
    """A `VariableSchema` with the types, codings and ranges of a saved model."""

    def __init__(self, model: SavedModel, site_column: str | None) -> None:
        self._model = model
        self._variable_by_column = {resolve_column_name(name, site_column): name for name in model.dataset_variables}

    @property
    def column_names(self) -> Collection[str]:
        return self._variable_by_column.keys()

    def parse_variable(self, cells: pd.Series, description: ColumnDescription) -> ParsedVariable:
        variable = self._variable_by_column[str(cells.name)]
        values, issues = parse_with_training_coding(self._model, variable, cells, description)
        return ParsedVariable(
            values,
            _MODEL_TYPE_REASON,
            issues=[issue for issue in issues if issue.visit],
            overridable_issues=[issue for issue in issues if not issue.visit],
        )

    def find_implausible_values(self, values: pd.Series) -> Iterator[ValidationIssue]:
        if values.name in self._model.variable_ranges:
            training_range = get_training_variable_range(self._model.variable_ranges[str(values.name)])
            yield from find_implausible_values(values.to_frame(), "", training_range, is_score=True)


def _match_feature_tables(model: SavedModel, feature_tables: Mapping[str, FeatureTable]) -> dict[str, FeatureTable]:
    """Return `feature_tables` by the names that `model` has for them. They are matched by columns, then by stem."""
    expected_columns = get_table_columns(model.blocks)
    matched_tables: dict[str, FeatureTable] = {}
    for stem, table in feature_tables.items():
        if not expected_columns:
            raise UsageError(f"the model uses no features table, but {stem} was given")
        match_scores = {
            name: (table.values.columns.isin(column_names).sum() / len(column_names), name == stem)
            for name, column_names in expected_columns.items()
        }
        name = max(match_scores, key=match_scores.__getitem__)
        if len(missing_columns := pd.Index(expected_columns[name]).difference(table.values.columns, sort=False)):
            verb = "has no numbers in" if missing_columns[0] in table.text_columns else "lacks"
            raise DataError(
                f"{stem} has other features than the model's table {name}: it {verb} "
                f"{format_truncated_list(missing_columns)}"
            )
        if name in matched_tables:
            raise UsageError(f"two of the tables given have the columns of {name}; join their rows in one file")
        matched_tables[name] = table
    if not matched_tables and not model.processing_settings:
        raise UsageError(
            f"the model was trained on {format_truncated_list(expected_columns)}; give the new participants' tables "
            "with --features-table"
        )
    return matched_tables


def _map_to_training_groups(labels: pd.Series, model: SavedModel, description: ColumnDescription) -> pd.Series:
    """Replace each of `labels` by the group of `model` that matches it or its sidecar description, if any."""
    group_by_alias = dict.fromkeys(CONTROL_GROUP_ALIASES if model.control_group else (), model.control_group)
    group_by_alias |= {group.casefold(): group for group in model.groups}
    described_groups = labels.map(description.levels).astype("str").str.casefold().map(group_by_alias)
    return labels.str.casefold().map(group_by_alias).fillna(described_groups).fillna(labels).astype("str")


def _find_dataset_visits(
    input_tables: InputTables, feature_tables: Collection[FeatureTable], options: TableOptions
) -> tuple[set[str], pd.Index, list[Message]]:
    """Return the dataset's participant ids, their visits with scans, outputs or features, and notes on the others.

    Raises
    ------
    EmptySelectionError
        If participants.tsv lacks a participant of --participant-label who has data.
    DataError
        If participants.tsv lacks all participants who have data.
    """
    input_visits = input_tables.scanned_visits.union(*(table.values.index for table in feature_tables))
    visits = input_visits | (find_visit_directories(options.output_dir) - input_tables.deleted_visits)
    ids_with_input = {participant_id for participant_id, _ in input_visits}
    ids_with_data = {participant_id for participant_id, _ in visits}
    if input_tables.listed_participants is None:
        dataset_ids = ids_with_input | {path.name for path in options.bids_dir.glob("sub-*")}
    else:
        dataset_ids = set(input_tables.listed_participants)
    requested_ids = {f"sub-{label}" for label in options.participant_label} or (ids_with_input | dataset_ids)

    notes = []
    if unlisted_ids := sorted((requested_ids & ids_with_input) - dataset_ids):
        if options.participant_label or ids_with_data.isdisjoint(dataset_ids):
            error_type = EmptySelectionError if options.participant_label else DataError
            raise error_type(
                f"participants.tsv decides who is scored, and it lacks {format_truncated_list(unlisted_ids)}; add them "
                "to it"
            )
        notes.append(
            Message(
                "unlisted_participants_not_scored",
                t"Not in participants.tsv, and so not scored: {unlisted_ids:list{MAX_LISTED_PARTICIPANTS}}.",
            )
        )
    ids_without_data = sorted((requested_ids & dataset_ids) - ids_with_data)
    if ids_without_data and input_tables.listed_participants is not None:
        notes.append(
            Message(
                "new_participants_without_data",
                t"In participants.tsv, but without data: {ids_without_data:list{MAX_LISTED_PARTICIPANTS}}.",
            )
        )
    notes += describe_ignored_outputs(input_tables, options, dataset_ids)
    # Otherwise the earlier predictions of a participant whose scans were all deleted would be collected again.
    dataset_ids -= {participant_id for participant_id, _ in input_tables.deleted_visits} - ids_with_data
    return dataset_ids, build_visit_index(sorted(visit for visit in visits if visit[0] in dataset_ids)), notes


def _find_invalid_ids(participant_ids: pd.Index) -> Iterator[ValidationIssue]:
    """Yield an issue for each of `participant_ids` that is unsafe in the name of an output file."""
    message = Message("id_invalid_in_path", t"the id {LOCATIONS} cannot name a file; use letters and digits")
    for participant_id in participant_ids[~participant_ids.str.fullmatch(r"[\w.+-]+")]:
        yield ValidationIssue(message, VisitId(participant_id))


def _validate_block_features(
    validator: TableValidator, feature_table: FeatureTable, block: SavedBlock, visits: pd.Index
) -> pd.DataFrame:
    """Return the rows of `visits` in `feature_table`, with the columns of `block` validated."""
    table = feature_table.values[feature_table.values.index.isin(visits)]
    features = table[block.columns]
    unused_columns = [*table.columns.difference(features.columns, sort=False), *feature_table.text_columns]
    corrected = validator.validate_features(
        feature_table,
        features,
        visits,
        dict.fromkeys(unused_columns, _UNUSED_COLUMN_REASON),
        training_range=get_training_feature_range(block),
    )
    return table if corrected is features else corrected.join(table.drop(columns=features.columns))


def _compute_participant_digests(tables: Sequence[pd.DataFrame], participant_ids: pd.Index) -> dict[str, str]:
    """Return a digest of the rows of each of `participant_ids` in all `tables`, which are indexed by visit."""
    hashes_by_table = [pd.util.hash_pandas_object(table).groupby(level=0).sum().to_dict() for table in tables]
    digests = {}
    for participant_id in participant_ids:
        participant_hashes = [hashes[participant_id] for hashes in hashes_by_table if participant_id in hashes]
        digests[participant_id] = compute_short_digest(repr(participant_hashes).encode())
    return digests


def validate_prediction_tables(model: SavedModel, options: TableOptions) -> PredictionTables:
    """Read the tables that `options` names, and validate them against the training data of `model`.

    Raises
    ------
    UsageError
        If the features tables do not correspond to those of `model`.
    DataError
        With a list of all issues, if there are any.
    """
    input_tables = read_input_tables(options, needs_participants=False)
    matched_tables = _match_feature_tables(model, input_tables.feature_tables)
    participant_ids, all_visits, selection_notes = _find_dataset_visits(input_tables, matched_tables.values(), options)
    visits = filter_selected_visits(pd.DataFrame(index=all_visits), options).index

    group_column = options.group_column
    schema = _TrainingSchema(model, options.site_column)
    roles = {name: [ColumnRole.COVARIATE] for name in schema.column_names} | {group_column: [ColumnRole.DIAGNOSIS]}
    validator = TableValidator(input_tables, visits, roles, options)
    validator.add_issues(_find_invalid_ids(visits.unique(0)))

    metadata, metadata_notes = input_tables.metadata.build_metadata_table(all_visits, advance_age=model.advances_age)
    fallback_covariates = find_fallback_covariates([table.values for table in matched_tables.values()])
    fallback_covariates = {
        name: column for name, column in fallback_covariates.items() if name in model.dataset_variables
    }
    metadata = validator.validate_metadata(metadata, fallback_covariates, schema)
    raw_labels = metadata.reindex(columns=[group_column]).astype("str")[group_column]
    metadata[group_column] = columns.normalise_levels(raw_labels)
    validator.add_issues(columns.find_unreadable_values(metadata[group_column]))
    metadata = metadata.loc[visits]
    validator.summarise_metadata(metadata)
    feature_tables = {
        name: _validate_block_features(validator, table, model.blocks[name], visits)
        for name, table in matched_tables.items()
    }
    raise_if_issues(validator.issues)

    groups = _map_to_training_groups(metadata[group_column], model, input_tables.get_column_description(group_column))
    variables = metadata.filter(items=[*schema.column_names, resolve_column_name("site", options.site_column)])
    visit_order = input_tables.metadata.build_timeline_table(visits)["order"]
    digest_tables = [variables.assign(diagnosis=groups, order=visit_order)]
    digest_tables += [table[model.blocks[name].columns] for name, table in feature_tables.items()]
    if input_tables.overrides is not None:
        digest_tables.append(input_tables.overrides.reindex(columns=["modality", "qc", "reason"]).astype("str"))
    return PredictionTables(
        input_tables=input_tables,
        participant_ids=participant_ids,
        feature_tables=feature_tables,
        metadata_table=metadata,
        diagnosis_labels=metadata[group_column],
        groups=groups,
        input_digests=_compute_participant_digests(digest_tables, visits.unique(0)),
        notes=[
            *input_tables.notes,
            *selection_notes,
            *describe_review(input_tables, options),
            *metadata_notes,
            *validator.notes,
        ],
        column_summaries=validator.column_summaries,
    )
