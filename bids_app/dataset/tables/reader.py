"""Reading of a dataset's table files, with their notes and issues."""

from collections.abc import Collection, Sequence
from pathlib import Path

import pandas as pd

from bids_app.core.errors import DataError, ParkscanError
from bids_app.core.messages import Message
from bids_app.dataset.layout import VisitId
from bids_app.dataset.tables import sources
from bids_app.dataset.tables.issues import ValidationIssue, bind_locations
from bids_app.dataset.tables.metadata import group_sessions_by_participant
from bids_app.dataset.tables.rows import VisitRows, build_id_column_patterns, build_visit_index, read_visit_rows
from bids_app.dataset.tables.sources import MetadataSource
from bids_app.dataset.tables.timeline import SCAN_TIME_COLUMN


class TableFileReader:
    """Reads table files and collects their errors, so that one unreadable file does not hide the next."""

    def __init__(self, bids_dir: Path, id_column: str | None) -> None:
        self._bids_dir = bids_dir
        self._id_column = id_column
        self.notes: list[Message] = []
        self.issues: list[ValidationIssue] = []
        self.has_unreadable_file = False

    def read_files(self, paths: Sequence[Path], prefer_id_column: bool = False) -> list[VisitRows]:
        """Return the rows of each of `paths` that is readable."""
        id_patterns = build_id_column_patterns(self._id_column, prefer_id_column)
        tables = []
        for path in paths:
            try:
                rows = read_visit_rows(path, id_patterns)
            except DataError as error:
                self.issues.append(ValidationIssue.from_error(error))
                self.has_unreadable_file = True
                continue
            self.notes += rows.notes
            self.issues += rows.issues
            self.has_unreadable_file |= bool(rows.issues and not rows.visits)
            tables.append(rows)
        return tables

    def _read_metadata_file(self, path: Path) -> MetadataSource:
        sidecar_path = path.with_suffix(".json")
        parts = [(rows, sources.read_column_descriptions(sidecar_path)) for rows in self.read_files([path])]
        return MetadataSource(path.name, parts)

    def _read_session_files(self, participant_patterns: Sequence[str]) -> MetadataSource:
        """Read each participant's sessions.tsv. Any error in such a file is an issue of that participant alone."""
        inherited_descriptions = sources.read_column_descriptions(self._bids_dir / "sessions.json")
        parts = []
        for participant_id, path in sources.find_session_files(self._bids_dir, participant_patterns).items():
            try:
                rows = read_visit_rows(path, participant_id=participant_id)
                descriptions = sources.read_column_descriptions(path.with_suffix(".json"))
            except ParkscanError as error:
                self.issues.append(ValidationIssue.from_error(error, VisitId(participant_id)))
                continue
            parts.append((rows, inherited_descriptions | descriptions))
            self.notes += rows.notes
            self.issues += [
                ValidationIssue(bind_locations(issue.message, [issue.location_label]), VisitId(participant_id))
                for issue in rows.issues
            ]
        return MetadataSource("sessions.tsv", parts)

    def read_metadata_sources(self, participant_patterns: Sequence[str] = ("sub-*",)) -> list[MetadataSource]:
        """Read the participants file and the phenotype files, if the former exists, and then the sessions files.

        `participant_patterns` holds the ids or globs of the participants whose sessions files are read.
        """
        participants_path = sources.find_participants_file(self._bids_dir)
        has_participants = participants_path.exists(follow_symlinks=False)
        paths = [participants_path, *sources.find_phenotype_files(self._bids_dir)] if has_participants else []
        return [*map(self._read_metadata_file, paths), self._read_session_files(participant_patterns)]


def read_scan_time_tables(bids_dir: Path, visits: Collection[VisitId]) -> list[pd.DataFrame]:
    """Return a table of the times in scans.tsv for the participants with several `visits`, if there are any."""
    sessions = group_sessions_by_participant(visits)
    participant_ids = [participant_id for participant_id in sessions if len(sessions[participant_id]) > 1]
    times = dict(sources.iter_scan_times(bids_dir, participant_ids))
    if not times:
        return []
    return [pd.DataFrame({SCAN_TIME_COLUMN: list(times.values())}, build_visit_index(list(times)), dtype="str")]
