"""Loading of all the tables of a run, joined by visit. Their issues are collected here, and raised by the validator."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from bids_app.core.errors import UsageError
from bids_app.core.messages import Message
from bids_app.dataset.files import require_file
from bids_app.dataset.layout import VisitId
from bids_app.dataset.orphaned_scans import find_deleted_visits, find_orphaned_scans
from bids_app.dataset.overrides import build_overrides_table, parse_qc_overrides
from bids_app.dataset.reviews import Review, load_review
from bids_app.dataset.status import ScanKey, find_status_paths
from bids_app.dataset.tables import sources
from bids_app.dataset.tables.columns import EMPTY_COLUMN_DESCRIPTION, ColumnDescription
from bids_app.dataset.tables.ids import parse_visit_key, resolve_canonical_ids
from bids_app.dataset.tables.issues import LOCATIONS, ValidationIssue, filter_issues, raise_if_issues
from bids_app.dataset.tables.metadata import DatasetMetadata, find_group_conflicts, group_sessions_by_participant
from bids_app.dataset.tables.reader import TableFileReader, read_scan_time_tables
from bids_app.dataset.tables.rows import VisitRows, build_visit_index, parse_feature_columns
from bids_app.dataset.tables.sources import MetadataSource
from bids_app.group.study.options import TableOptions
from bids_app.group.study.validation.feature_columns import find_fallback_covariates
from bids_app.participant.registry import MODALITIES


@dataclass(frozen=True, eq=False)
class FeatureTable:
    """One file of --features-table."""

    file_name: str
    values: pd.DataFrame  # the numeric columns, indexed by visit
    text_columns: list[str]
    issues: list[ValidationIssue]

    def select_issues(self, visits: pd.Index, feature_names: Collection[str]) -> list[ValidationIssue]:
        """Return the issues of the participants of `visits`, in `feature_names` or in a fallback covariate."""
        covariate_names = [str(column.name) for column in find_fallback_covariates([self.values]).values()]
        return filter_issues(self.issues, visits, {*feature_names, *covariate_names})


@dataclass(frozen=True, eq=False)
class InputTables:
    """The tables of all participants, selected or not, so that a selection cannot change how a table is parsed."""

    feature_tables: dict[str, FeatureTable]  # by file stem
    metadata: DatasetMetadata
    column_descriptions: dict[str, ColumnDescription]  # of the metadata columns
    listed_participants: pd.Index | None  # the ids in participants.tsv, if it exists
    scanned_visits: set[VisitId]  # the visits that have scans in the dataset
    output_scans: set[ScanKey]  # every scan that has a status file in the output directory
    orphaned_scans: set[ScanKey]  # the output_scans that are no longer in the dataset
    ignored_scans: set[ScanKey]  # the orphaned_scans, and the output_scans of anyone who is not in participants.tsv
    deleted_visits: set[VisitId]  # the visits that have only orphaned_scans
    sessionless_participants: set[str]  # those who have a scan or a row of features without a session
    review: Review
    overrides: pd.DataFrame | None  # the rows of the review, indexed by visit
    notes: list[Message]
    issues: list[ValidationIssue]  # of the metadata, and of the structure of any file

    def get_column_description(self, column_name: str) -> ColumnDescription:
        """Return the sidecar entry of the metadata column `column_name`, or an empty one."""
        return self.column_descriptions.get(column_name, EMPTY_COLUMN_DESCRIPTION)


def _read_id_aliases(participants: MetadataSource, id_column: str) -> dict[str, str]:
    """Map each id in the `id_column` of `participants`, if it has one beside participant_id, to the participant id.

    Raises
    ------
    DataError
        If several participants have the same alias.
    """
    participants_by_alias = defaultdict(set)
    for rows, _ in participants.parts:
        for visit, record in zip(rows.visits, rows.to_records(), strict=True):
            if cell := record.get(id_column):
                participants_by_alias[parse_visit_key(cell).participant].add(visit.participant)
    raise_if_issues(
        ValidationIssue(
            Message(
                "duplicate_id_alias",
                t"participants.tsv gives one {id_column} to {participant_ids:list}; give each participant a unique one",
            )
        )
        for participant_ids in map(sorted, participants_by_alias.values())
        if len(participant_ids) > 1
    )
    return {alias: participant_id for alias, (participant_id,) in participants_by_alias.items()}


def _apply_id_aliases(rows: VisitRows, aliases: Mapping[str, str], id_column: str) -> VisitRows:
    if not aliases or not rows.has_id_column(id_column):
        return rows
    return rows.rename_visits(
        {visit: VisitId(aliases.get(visit.participant, visit.participant), visit.session) for visit in rows.visits}
    )


def _find_missing_session_ids(rows: VisitRows) -> Iterator[ValidationIssue]:
    """Yield an issue for each row without a session whose participant also has a row with one."""
    sessions = group_sessions_by_participant(rows.visits)
    file_name = rows.raw_table.path.name
    message = Message(
        "rows_with_and_without_session",
        t"{file_name} has rows both with and without a session for {LOCATIONS}; give each its session_id",
    )
    for visit in rows.visits:
        if not visit.session and visit.participant in sessions:
            yield ValidationIssue(message, visit)


def _align_baseline_sessions(
    rows: VisitRows, metadata: DatasetMetadata, sessionless_scan_ids: Collection[str]
) -> VisitRows:
    """Give each baseline row the session id under which the participant's scans or other features are stored.

    That id is empty for the participants in `sessionless_scan_ids`, whose scans have no session.
    """
    new_visits = {}
    for visit in rows.visits:
        if not metadata.sessions_with_data.get(visit.participant):
            continue
        baseline_session = metadata.get_baseline_session(visit.participant)
        if visit.session in ("", baseline_session):
            session_id = "" if visit.participant in sessionless_scan_ids else baseline_session
            new_visits[visit] = VisitId(visit.participant, session_id)
    return rows.rename_visits(new_visits)


def _build_feature_table(
    rows: VisitRows, metadata: DatasetMetadata, sessionless_scan_ids: Collection[str]
) -> FeatureTable:
    aligned_rows = _align_baseline_sessions(rows, metadata, sessionless_scan_ids)
    values, text_columns, issues = parse_feature_columns(aligned_rows)
    return FeatureTable(rows.raw_table.path.name, values, text_columns, [*_find_missing_session_ids(rows), *issues])


def _check_feature_table_names(paths: Sequence[Path]) -> None:
    """Raise `UsageError` if the stem of any of `paths` is that of another, or the name of a modality."""
    used_names = set(MODALITIES)
    for path in paths:
        if path.stem in used_names:
            raise UsageError(f"a features table takes its file's name, and {path.stem} is in use; rename {path}")
        used_names.add(path.stem)


def read_input_tables(options: TableOptions, needs_participants: bool) -> InputTables:
    """Read the metadata, features tables and QC overrides that `options` names, and give each visit one id.

    Issues in rows and cells are returned, since they matter only for the participants and columns in use.

    Raises
    ------
    MissingInputError
        If `needs_participants`, and the dataset has no participants file.
    DataError
        If a file is unreadable.
    """
    _check_feature_table_names(options.features_table)
    reader = TableFileReader(options.bids_dir, options.id_column)
    feature_rows = reader.read_files(options.features_table, prefer_id_column=True)
    override_rows = reader.read_files([options.qc_overrides] if options.qc_overrides else [])
    participants_path = sources.find_participants_file(options.bids_dir)
    if needs_participants:
        require_file(participants_path)
    has_participants = participants_path.exists(follow_symlinks=False)
    metadata_sources = reader.read_metadata_sources()
    if reader.has_unreadable_file:
        raise_if_issues(reader.issues)
    if options.id_column:
        aliases = _read_id_aliases(metadata_sources[0], options.id_column)
        feature_rows = [_apply_id_aliases(rows, aliases, options.id_column) for rows in feature_rows]

    output_scans = set(find_status_paths(options.output_dir))
    orphaned_scans = find_orphaned_scans(options.bids_dir, options.output_dir)
    deleted_visits = find_deleted_visits(options.bids_dir, output_scans, orphaned_scans)
    scanned_visits = sources.find_visit_directories(options.bids_dir) - deleted_visits
    directory_visits = scanned_visits | (sources.find_visit_directories(options.output_dir) - deleted_visits)

    canonical_visits, id_issues = resolve_canonical_ids(
        [
            directory_visits,
            *(source.visits for source in metadata_sources),
            *(rows.visits for rows in feature_rows + override_rows),
        ]
    )
    metadata_sources = [source.rename_visits(canonical_visits) for source in metadata_sources]
    feature_rows = [rows.rename_visits(canonical_visits) for rows in feature_rows]
    override_rows = [rows.rename_visits(canonical_visits) for rows in override_rows]

    issues = list(reader.issues)
    metadata_tables = {}
    for source in metadata_sources:
        metadata_tables[source.name], source_issues = source.build_table()
        issues += source_issues
    visits_with_data = directory_visits.union(*(rows.visits for rows in feature_rows))
    all_visits = visits_with_data.union(*(source.visits for source in metadata_sources))
    scan_time_tables = read_scan_time_tables(options.bids_dir, all_visits)
    metadata = DatasetMetadata.from_tables(
        [*metadata_tables.values(), *scan_time_tables], visits_with_data, feature_rows, options.accept
    )
    issues += [*id_issues, *find_group_conflicts(metadata_tables, options.group_column), *metadata.visit_times.issues]
    notes = list(reader.notes)
    if any(source.has_capped_age() for source in metadata_sources):
        notes.append(Message("capped_ages", t"Ages written like 89+ were taken as that number."))

    listed_participants = metadata_tables[participants_path.name].index.unique(0) if has_participants else None
    ignored_scans = set(orphaned_scans)
    if listed_participants is not None:
        ignored_scans |= {key for key in output_scans if key[0] not in listed_participants}
    override_tables = (
        pd.DataFrame(rows.to_records(), build_visit_index(rows.visits), dtype="str") for rows in override_rows
    )
    review = load_review(options.output_dir, parse_qc_overrides(next(override_tables, None)), ignored_scans)

    sessionless_scan_ids = {visit.participant for visit in directory_visits}
    sessionless_scan_ids -= group_sessions_by_participant(directory_visits).keys()
    return InputTables(
        feature_tables={
            rows.raw_table.path.stem: _build_feature_table(rows, metadata, sessionless_scan_ids)
            for rows in feature_rows
        },
        metadata=metadata,
        column_descriptions={
            name: description
            for source in metadata_sources
            for _, descriptions in source.parts
            for name, description in descriptions.items()
            if name in metadata_tables[source.name]
        },
        listed_participants=listed_participants,
        scanned_visits=scanned_visits,
        output_scans=output_scans,
        orphaned_scans=orphaned_scans,
        ignored_scans=ignored_scans,
        deleted_visits=deleted_visits,
        sessionless_participants={visit.participant for visit in visits_with_data if not visit.session},
        review=review,
        overrides=build_overrides_table(review.overrides),
        notes=notes,
        issues=issues,
    )
