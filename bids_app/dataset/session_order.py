"""The chronological order of participants' sessions, for the participant level, which validates no table."""

import logging
from collections.abc import Collection, Mapping
from pathlib import Path

from bids_app.core.errors import ParkscanError
from bids_app.dataset.layout import VisitId
from bids_app.dataset.orphaned_scans import find_deleted_visits, find_orphaned_scans
from bids_app.dataset.status import find_status_paths
from bids_app.dataset.tables.ids import resolve_canonical_ids
from bids_app.dataset.tables.metadata import DatasetMetadata, group_sessions_by_participant
from bids_app.dataset.tables.reader import TableFileReader, read_scan_time_tables
from bids_app.dataset.tables.sources import find_visit_directories
from bids_app.dataset.tables.timeline import SessionTimeline

log = logging.getLogger(__name__)


def _find_scanned_visits(bids_dir: Path, output_directory: Path, participant_ids: list[str]) -> set[VisitId]:
    """Return the visits of `participant_ids` that have a scan in `bids_dir`, or outputs that still count."""
    output_scans = find_status_paths(output_directory, participant_ids)
    orphaned_scans = find_orphaned_scans(bids_dir, output_directory, participant_ids)
    visits = find_visit_directories(bids_dir, participant_ids) | {VisitId(*key[:2]) for key in output_scans}
    return visits - find_deleted_visits(bids_dir, output_scans, orphaned_scans)


def _read_metadata(bids_dir: Path, visits: Collection[VisitId]) -> DatasetMetadata:
    """Join the metadata of the participants of `visits`. An unreadable table or an invalid time is left out."""
    reader = TableFileReader(bids_dir, id_column=None)
    metadata_sources = reader.read_metadata_sources(sorted({visit.participant for visit in visits}))
    canonical_visits, _ = resolve_canonical_ids([visits, *(source.visits for source in metadata_sources)])
    tables = [source.rename_visits(canonical_visits).build_table()[0] for source in metadata_sources]
    return DatasetMetadata.from_tables([*tables, *read_scan_time_tables(bids_dir, visits)], visits)


def _read_timelines(bids_dir: Path, visits: set[VisitId]) -> Mapping[str, SessionTimeline]:
    """Return the timelines of the participants of `visits`.

    The other participants' tables are read only if a time is in doubt. They then show which field of a date is the
    day, and whether a whole column is wrong, as they do at the group level.
    """
    visit_times = _read_metadata(bids_dir, visits).visit_times
    if visit_times.has_doubtful_times:
        participant_ids = {visit.participant for visit in visits}
        other_visits = {visit for visit in find_visit_directories(bids_dir) if visit.participant not in participant_ids}
        visit_times = _read_metadata(bids_dir, visits | other_visits).visit_times
    return visit_times.timelines


def read_session_orders(
    bids_dir: Path, output_directory: Path, selected_visits: Collection[VisitId]
) -> dict[str, tuple[str, ...]]:
    """Return the session ids of each selected participant who has several, in the order that the group level uses.

    Parameters
    ----------
    bids_dir : Path
        The dataset, whose tables give the times.
    output_directory : Path
        The directory that holds the participants' outputs.
    selected_visits : collection of VisitId
        The visits that the run measures. The order also covers their participants' other sessions.
    """
    participant_ids = sorted(group_sessions_by_participant(selected_visits))
    if not participant_ids:
        return {}
    all_visits = _find_scanned_visits(bids_dir, output_directory, participant_ids).union(selected_visits)
    sessions = group_sessions_by_participant(all_visits)
    visits = {visit for visit in all_visits if len(sessions[visit.participant]) > 1}
    if not visits:
        return {}
    try:
        timelines = _read_timelines(bids_dir, visits)
    except ParkscanError as error:
        log.warning("The times of the visits could not be read, so their labels give their order: %s", error)
        return {}
    return {visit.participant: tuple(timelines[visit.participant].sessions) for visit in visits}
