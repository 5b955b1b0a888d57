"""Validation of a study's tables, with types and plausible ranges that are inferred from the study itself."""

from collections import defaultdict
from collections.abc import Container, Iterator
from dataclasses import dataclass

import pandas as pd

from bids_app.core.formatting import MAX_LISTED_PARTICIPANTS, format_index_label
from bids_app.core.messages import Message
from bids_app.dataset.orphaned_scans import describe_orphaned_scans
from bids_app.dataset.overrides import parse_qc_overrides
from bids_app.dataset.tables import columns
from bids_app.dataset.tables.issues import LOCATIONS, ValidationIssue, raise_if_issues
from bids_app.group.study.options import StudyOptions, TableOptions
from bids_app.group.study.records import VisitRecords
from bids_app.group.study.table_loading import FeatureTable, InputTables
from bids_app.group.study.validation import feature_columns
from bids_app.group.study.validation.plausibility import PlausibleRange, find_implausible_values
from bids_app.group.study.validation.roles import ColumnRole, RolesByColumn, assign_column_roles, list_confound_columns
from bids_app.group.study.validation.validator import ParsedVariable, TableValidator
from bids_app.participant.anat.modality import T1W
from bids_app.report.display_names import format_modality
from bids_app.stats.variables import is_numeric_column

_ROLE_REASON = Message("type_from_role", t"by its role")


def filter_selected_visits(table: pd.DataFrame, options: TableOptions, keep_sessionless: bool = False) -> pd.DataFrame:
    """Return the rows of `table`, which is indexed by visit, that --participant-label and --session-label select.

    With `keep_sessionless`, rows without a session match any --session-label.
    """
    session_labels = options.session_label
    if session_labels and keep_sessionless:
        session_labels = (*session_labels, "")
    for level, (prefix, labels) in enumerate((("sub-", options.participant_label), ("ses-", session_labels))):
        if labels:
            table = table[table.index.get_level_values(level).str.removeprefix(prefix).isin(labels)]
    return table


def describe_ignored_outputs(
    input_tables: InputTables, options: TableOptions, participant_ids: Container[str]
) -> list[Message]:
    """Return a note that lists the orphaned scans of those `participant_ids` that `options` selects, if any."""
    selected_ids = {f"sub-{label}" for label in options.participant_label}
    keys = [key for key in input_tables.orphaned_scans if key[0] in participant_ids]
    return describe_orphaned_scans([key for key in keys if not selected_ids or key[0] in selected_ids])


def describe_review(input_tables: InputTables, options: TableOptions) -> list[Message]:
    """Return a note that lists the stored review's decisions on the scans that `options` selects, if any."""
    if input_tables.overrides is None:
        return []
    listed_participants = input_tables.listed_participants
    overrides = parse_qc_overrides(filter_selected_visits(input_tables.overrides, options, keep_sessionless=True))
    decisions = []
    for override in overrides:
        participant_id, session_id, modality = override.key
        if override.qc_status and (listed_participants is None or participant_id in listed_participants):
            scan_label = format_index_label((participant_id, session_id, format_modality(modality)))
            decisions.append(f"{scan_label} ({override.qc_status})")
    if not decisions:
        return []
    return [
        Message(
            "stored_review_applied",
            t"This run applies the review that the output directory keeps; --qc-overrides changes its decisions: "
            t"{decisions:list{MAX_LISTED_PARTICIPANTS}}.",
        )
    ]


@dataclass(frozen=True, eq=False)
class ValidatedTables:
    metadata_table: pd.DataFrame  # the columns in use are numbers or levels
    feature_tables: dict[str, pd.DataFrame]  # only the feature columns
    notes: list[Message]
    column_summaries: list[str]  # lines for --dry-run


@dataclass(frozen=True, eq=False)
class _InferredSchema:
    """A `VariableSchema` that infers types from each participant's first value, and ranges from all visits."""

    records: VisitRecords
    roles: RolesByColumn
    options: StudyOptions

    @property
    def column_names(self) -> list[str]:
        return [name for name in self.roles if name != self.options.group_column]

    def parse_variable(self, cells: pd.Series, description: columns.ColumnDescription) -> ParsedVariable:
        if is_numeric_column(cells):
            return ParsedVariable(cells)
        column_name = str(cells.name)
        selected_cells = cells[self.records.visits.index]
        column_type: columns.ColumnType = "levels"
        reason = _ROLE_REASON
        if column_name not in (self.options.site_column, self.options.split_column):
            is_confound = column_name in list_confound_columns(self.roles)
            baseline_cells = cells[self.records.get_baseline_groups(selected_cells.dropna().index).index]
            column_type, reason = columns.infer_column_type(baseline_cells, description, is_confound)
        selected_values, issues = columns.parse_column(selected_cells, column_type, description)

        notes = []
        if reason.code == columns.INTEGER_CODES_REASON.code and selected_values.nunique() > 2:
            notes.append(
                Message(
                    "integer_codes_as_levels",
                    t"Column {column_name} has few distinct integers, so they are levels. To fit a slope, give it "
                    t"Units in its table's JSON sidecar.",
                )
            )
        elif column_type == "levels" and ColumnRole.CLINICAL_SCORE in self.roles[column_name]:
            notes.append(
                Message(
                    "categorical_score",
                    t"The score {column_name} has levels {reason}, so it is summarised but not used in correlations.",
                )
            )
        all_values, _ = columns.parse_column(cells, column_type, description)
        return ParsedVariable(all_values, reason, issues, notes=notes)

    def find_implausible_values(self, values: pd.Series) -> Iterator[ValidationIssue]:
        table = values.to_frame()
        groups: pd.Series | None = self.records.visits["group"]
        if values.name == "tiv":  # unlike a score, it cannot be 0, or many times larger in one group
            table = table.where(table > 0)
            groups = None
        return find_implausible_values(table, "", PlausibleRange.from_values(table.to_numpy()), groups, is_score=True)


def _find_duplicate_scans(records: VisitRecords) -> Iterator[ValidationIssue]:
    """Yield an issue for each visit in use that has the same image as an earlier participant."""
    visits_by_digest = defaultdict(list)
    for visit, digests in sorted(records.compute_digests({}).items()):
        if visit in records.visits.index:
            for digest in digests:
                visits_by_digest[digest].append(visit)
    message = Message(
        "duplicate_scan_ids",
        t"one participant is in the study twice, since two ids have the same scan: {LOCATIONS}; keep one of each pair",
    )
    for first_visit, *later_visits in visits_by_digest.values():
        for visit in later_visits:
            if visit[0] != first_visit[0]:
                yield ValidationIssue(message, visit, value=f"as {format_index_label(first_visit)}")


def _find_non_positive_tivs(metadata_table: pd.DataFrame) -> Iterator[ValidationIssue]:
    message = Message("invalid_tiv", t"column tiv cannot be a volume for {LOCATIONS}; write n/a where it is unknown")
    for visit, tiv in metadata_table.select_dtypes(float).get("tiv", {}).items():
        if tiv <= 0:
            yield ValidationIssue(message, visit, "tiv", f"{tiv:g}")


def _describe_missing_confounds(confounds: pd.DataFrame) -> Iterator[Message]:
    """Yield a note for each of `confounds` that is missing at some visits, but not at all."""
    for column_name, column in confounds.items():
        if 0 < column.count() < len(column):
            visits = column.index[column.isna()].tolist()
            yield Message("confound_missing", t"No {column_name} is given for: {visits:list{MAX_LISTED_PARTICIPANTS}}.")


def _validate_study_metadata(
    validator: TableValidator, records: VisitRecords, roles: RolesByColumn, options: StudyOptions
) -> pd.DataFrame:
    """Return the metadata of `records`, with the columns in `roles` as numbers or levels."""
    groups = records.visits["group"]
    fallback_covariates = feature_columns.find_fallback_covariates(records.feature_tables.values())
    if T1W.name in records.modalities:  # the TIV measured from the scans has one method for all participants
        fallback_covariates.pop("tiv", None)
    schema = _InferredSchema(records, roles, options)
    metadata_table = validator.validate_metadata(records.metadata_table, fallback_covariates, schema)

    selected_table = metadata_table.loc[groups.index]
    if options.group_column in selected_table:
        validator.add_issues(columns.find_unreadable_values(selected_table[options.group_column].astype("str")))
    validator.add_issues(_find_non_positive_tivs(selected_table))
    confound_columns = selected_table.columns.intersection(list_confound_columns(roles))
    validator.notes += _describe_missing_confounds(selected_table[confound_columns])
    validator.summarise_metadata(selected_table.assign(**{options.group_column: groups}))
    return metadata_table


def _find_non_feature_columns(
    validator: TableValidator,
    feature_table: FeatureTable,
    baseline_groups: pd.Series,
    confounds: pd.DataFrame,
    reserved_names: dict[str, Message],
) -> dict[str, Message]:
    """Return the reason for each numeric column that is not a feature, and add the label leaks to `validator`."""
    reasons = feature_columns.find_non_features_by_name(feature_table.values.columns, reserved_names)
    candidates = feature_table.values.drop(columns=list(reasons))
    if baseline_groups.empty or candidates.empty:
        return reasons
    value_reasons, leak_issues = feature_columns.find_non_features_by_value(
        candidates, feature_table.file_name, baseline_groups, confounds
    )
    validator.add_overridable_issues(leak_issues)
    return reasons | {name: reason for name, reason in value_reasons.items() if not validator.is_column_accepted(name)}


def _build_reserved_names(roles: RolesByColumn, options: StudyOptions) -> dict[str, Message]:
    """Return the reason for each metadata column whose name cannot be that of a feature."""
    reasons = dict.fromkeys(list_confound_columns(roles), feature_columns.COVARIATE_REASON)
    reasons[options.group_column] = feature_columns.DIAGNOSIS_REASON
    if options.split_column:
        reasons[options.split_column] = feature_columns.SPLIT_REASON
    if options.id_column:
        reasons[options.id_column] = feature_columns.INDEX_REASON
    return reasons


def _validate_study_features(
    validator: TableValidator,
    feature_table: FeatureTable,
    selected_table: pd.DataFrame,
    records: VisitRecords,
    numeric_exclusions: dict[str, Message],
) -> pd.DataFrame:
    """Return `selected_table`, the selected rows of `feature_table`, without `numeric_exclusions` or rare errors.

    Only the visits of `records` are validated.
    """
    groups = records.visits["group"]
    file_name = feature_table.file_name
    visits = selected_table.index.intersection(groups.index)
    table = selected_table.drop(columns=list(numeric_exclusions))
    reasons = numeric_exclusions | dict.fromkeys(feature_table.text_columns, feature_columns.TEXT_REASON)
    validator.notes += feature_columns.describe_excluded_columns(file_name, reasons)
    if table.columns.empty:
        column_names = list(reasons)
        message = Message("table_without_features", t"{file_name} has no feature, but only {column_names:list}")
        validator.add_issues([ValidationIssue(message)])
    if participant_ids := groups.index.unique(0).difference(visits.unique(0)).tolist():
        validator.notes.append(
            Message(
                "participants_without_row",
                t"{file_name} has no row for: {participant_ids:list{MAX_LISTED_PARTICIPANTS}}.",
            )
        )
    features = table.loc[visits]
    is_baseline = visits.isin(records.get_baseline_groups(visits).index)
    corrected = validator.validate_features(
        feature_table, features, visits, reasons, groups=groups.loc[visits], is_baseline=is_baseline
    )
    return table if corrected is features else pd.concat([corrected, table.drop(visits)]).sort_index()


def validate_study_tables(input_tables: InputTables, records: VisitRecords, options: StudyOptions) -> ValidatedTables:
    """Parse and validate the tables of a study. Only the participants in `records` and the columns in use are checked.

    Raises
    ------
    DataError
        With a list of all issues, if there are any.
    """
    roles = assign_column_roles(options)
    groups = records.visits["group"]
    validator = TableValidator(input_tables, groups.index, roles, options)
    validator.add_overridable_issues(_find_duplicate_scans(records))
    metadata_table = _validate_study_metadata(validator, records, roles, options)

    confounds = metadata_table.filter(items=list_confound_columns(roles))
    reserved_names = _build_reserved_names(roles, options)
    feature_tables = {}
    for name, feature_table in input_tables.feature_tables.items():
        selected_table = records.feature_tables[name]
        baseline_groups = records.get_baseline_groups(selected_table.index)
        exclusions = _find_non_feature_columns(validator, feature_table, baseline_groups, confounds, reserved_names)
        feature_tables[name] = _validate_study_features(validator, feature_table, selected_table, records, exclusions)
    raise_if_issues(validator.issues)
    return ValidatedTables(metadata_table, feature_tables, validator.notes, validator.column_summaries)
