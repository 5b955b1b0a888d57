"""The metadata files of a BIDS dataset: participants, phenotypes, sessions and scans."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

import pandas as pd

from bids_app.core.errors import ParkscanError
from bids_app.core.measures import MODALITY_DEFINITIONS
from bids_app.dataset.files import read_json
from bids_app.dataset.layout import VisitId
from bids_app.dataset.tables.cells import DAYS_PER_YEAR, parse_numbers
from bids_app.dataset.tables.columns import EMPTY_COLUMN_DESCRIPTION, ColumnDescription, mask_invalid_ages
from bids_app.dataset.tables.ids import parse_visit_key
from bids_app.dataset.tables.issues import ValidationIssue
from bids_app.dataset.tables.rows import VisitRows, build_visit_index, merge_duplicate_rows, normalise_column_name
from bids_app.dataset.tables.sheets import read_raw_table

_SESSION_GLOBS = ("", "ses-*/")  # the session level is optional
_YEARS_PER_UNIT = {
    **dict.fromkeys(("year", "yr", "y"), 1.0),
    **dict.fromkeys(("month", "mo"), 1 / 12),
    **dict.fromkeys(("week", "wk"), 7 / DAYS_PER_YEAR),
    **dict.fromkeys(("day", "d"), 1 / DAYS_PER_YEAR),
}


def find_visit_directories(directory: Path, participant_patterns: Iterable[str] = ("sub-*",)) -> set[VisitId]:
    """Return the visits in the dataset or output `directory` that have a subdirectory for any modality.

    `participant_patterns` holds ids or globs.
    """
    datatypes = {definition.datatype for definition in MODALITY_DEFINITIONS.values()}
    visits = set()
    for pattern, session_glob, datatype in product(participant_patterns, _SESSION_GLOBS, datatypes):
        for path in directory.glob(f"{pattern}/{session_glob}{datatype}"):
            parts = path.relative_to(directory).parts
            visits.add(VisitId(parts[0], parts[1] if session_glob else ""))
    return visits


def find_participants_file(bids_dir: Path) -> Path:
    """Return the path of participants.tsv or, if only that exists, of participants.xlsx or participants.csv."""
    paths = [bids_dir / f"participants.{extension}" for extension in ("tsv", "xlsx", "csv")]
    return next((path for path in paths if path.exists(follow_symlinks=False)), paths[0])


def find_phenotype_files(bids_dir: Path) -> list[Path]:
    return sorted(bids_dir.glob("phenotype/[!.]*.tsv"))


def find_session_files(bids_dir: Path, participant_patterns: Iterable[str]) -> dict[str, Path]:
    """Return the path of each sessions.tsv, by participant id. `participant_patterns` holds ids or globs."""
    paths = sorted(path for pattern in participant_patterns for path in bids_dir.glob(f"{pattern}/sub-*_sessions.tsv"))
    return {path.parent.name: path for path in paths if path.name == f"{path.parent.name}_sessions.tsv"}


def read_column_descriptions(*sidecar_paths: Path) -> dict[str, ColumnDescription]:
    """Read the existing `sidecar_paths`, by normalised column name. A later sidecar overrides an earlier one."""
    entries = (entry for path in sidecar_paths if path.is_file() for entry in read_json(path).items())
    return {normalise_column_name(name): ColumnDescription.from_sidecar_entry(entry) for name, entry in entries}


def _read_acquisition_times(path: Path) -> dict[str, str]:
    """Return acq_time by filename from a scans.tsv. An unreadable file gives none, since the times are optional."""
    try:
        raw_table = read_raw_table(path, lambda header: 0 if "filename" in map(normalise_column_name, header) else None)
    except ParkscanError:
        return {}
    if raw_table is None:
        return {}
    column_names = [normalise_column_name(name) for name in raw_table.header]
    records = (dict(zip(column_names, raw_table.get_row(line), strict=False)) for line in raw_table.rows)
    return {name: time for record in records if (name := record.get("filename")) and (time := record.get("acq_time"))}


def iter_scan_times(bids_dir: Path, participant_ids: Collection[str]) -> Iterator[tuple[VisitId, str]]:
    """Yield the visit and acq_time of each file with a session in the scans.tsv files of `participant_ids`.

    The scans of a registered modality come last in each table, so that their times prevail in a dict.
    """
    suffixes = [definition.suffix for definition in MODALITY_DEFINITIONS.values()]

    def get_sort_key(file_name: str) -> tuple[bool, str]:
        return any(f"_{suffix}." in file_name for suffix in suffixes), file_name

    for participant_id, session_glob in product(sorted(participant_ids), _SESSION_GLOBS):
        for path in sorted((bids_dir / participant_id).glob(f"{session_glob}sub-*_scans.tsv")):
            times = _read_acquisition_times(path)
            for file_name in sorted(times, key=get_sort_key):
                if session_id := parse_visit_key(path.name).session or parse_visit_key(file_name).session:
                    yield VisitId(participant_id, session_id), times[file_name]


def _parse_years_per_unit(description: ColumnDescription) -> float:
    """Return the first time unit in the Units of `description` in years, so that "years (days / 365.25)" gives 1."""
    tokens = re.findall(r"[a-z]+", (description.units or "").casefold())
    return next((_YEARS_PER_UNIT[unit] for token in tokens if (unit := token.removesuffix("s")) in _YEARS_PER_UNIT), 1)


@dataclass(frozen=True, eq=False)
class MetadataSource:
    """One metadata table of the dataset, or the sessions tables of all participants."""

    name: str
    parts: list[tuple[VisitRows, dict[str, ColumnDescription]]]  # the rows and column descriptions of each file

    @property
    def visits(self) -> list[VisitId]:
        return [visit for rows, _ in self.parts for visit in rows.visits]

    def rename_visits(self, new_visits: Mapping[VisitId, VisitId]) -> MetadataSource:
        parts = [(rows.rename_visits(new_visits), descriptions) for rows, descriptions in self.parts]
        return replace(self, parts=parts)

    def _parse_ages(self, cells: pd.Series) -> tuple[pd.Series, list[ValidationIssue]]:
        """Parse `cells`, one for each of `visits`, and convert them from the units of their files to years."""
        ages, parse_issues = parse_numbers(cells, f"{self.name}: ")
        ages *= [
            _parse_years_per_unit(descriptions.get("age", EMPTY_COLUMN_DESCRIPTION))
            for rows, descriptions in self.parts
            for _ in rows.visits
        ]
        ages, range_issues = mask_invalid_ages(ages, self.name)
        return ages, parse_issues + range_issues

    def build_table(self) -> tuple[pd.DataFrame, list[ValidationIssue]]:
        """Return a table with one row for each visit, and its issues. `age` is in years; other columns are text."""
        records = [record for rows, _ in self.parts for record in rows.to_records()]
        table = pd.DataFrame(records, build_visit_index(self.visits), dtype="str")
        age_issues: list[ValidationIssue] = []
        if "age" in table:
            table["age"], age_issues = self._parse_ages(table["age"])
        table, conflict_issues = merge_duplicate_rows(table, self.name)
        return table, age_issues + conflict_issues

    def has_capped_age(self) -> bool:
        """Return whether any age is written like ``89+``."""
        return any(str(record.get("age")).endswith("+") for rows, _ in self.parts for record in rows.to_records())
