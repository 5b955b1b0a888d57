"""Assignment of a table's rows to visits, for participants, sessions, phenotypes, features and QC overrides."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from bids_app.core.errors import DataError
from bids_app.core.messages import Message
from bids_app.dataset.layout import VisitId
from bids_app.dataset.tables.cells import REPLACEMENT_CHARACTER, is_numeric_text, parse_numbers
from bids_app.dataset.tables.ids import (
    FREESURFER_LONGITUDINAL_MARKER,
    normalise_session_id,
    parse_row_numbers,
    parse_visit_key,
)
from bids_app.dataset.tables.issues import LOCATIONS, ValidationIssue
from bids_app.dataset.tables.sheets import RawTable, normalise_cell, read_raw_table
from bids_app.dataset.tables.timeline import TIME_COLUMNS

VISIT_COLUMNS = ["participant_id", "session_id"]  # session_id is empty for a visit without a session

# Patterns of column names in snake case.
_PARTICIPANT_ID_PATTERN = "participant_?id"
_FREESURFER_ID_PATTERN = r"measure:\w+|[lr]h\.[\w.]+\.\w+"  # asegstats2table and aparcstats2table name the measure
_OTHER_ID_PATTERNS = (_FREESURFER_ID_PATTERN, "subject(_?id)?", "record_id")  # FreeSurfer, SynthSeg and REDCap
_SESSION_ID_PATTERN = "session_?id|redcap_event_name"
_FALLBACK_SESSION_PATTERN = "session|ses|visit(_?id)?|time_?point|event(_name)?"  # only in a table whose ids repeat

_SUMMARY_ROW_LABEL = re.compile(
    r"(grand )?(totals?|sum|mean|average|median|std?\.? ?(dev)?|sd|min|max|count)\W*", re.IGNORECASE
)
_UNITS_ROW_LABEL = re.compile(r"\W*(units?|-|text|(\w+ )?id)\W*", re.IGNORECASE)
_ID_PREFIX = re.compile(r"\s*(sub-|ses-|\d)", re.IGNORECASE)


def _to_snake_case(name: str) -> str:
    return "_".join(name.casefold().replace("-", " ").split())


def normalise_column_name(name: str) -> str:
    """Return the name by which flags refer to the column `name`.

    >>> normalise_column_name("Acq Time"), normalise_column_name("UPDRS III")
    ('acq_time', 'updrs iii')
    """
    snake_case_name = _to_snake_case(name)
    return snake_case_name if snake_case_name in TIME_COLUMNS else name.strip().casefold()


def build_visit_index(visits: Sequence[tuple[str, str]]) -> pd.MultiIndex:
    return pd.MultiIndex.from_frame(pd.DataFrame(visits, columns=VISIT_COLUMNS, dtype="str"))


@dataclass(frozen=True, eq=False)
class VisitRows:
    """The data rows of one file, with the visit of each."""

    raw_table: RawTable
    visits: list[VisitId]  # one for each row
    column_names: dict[int, str]  # by column index, without the id columns
    notes: list[Message]
    issues: list[ValidationIssue]

    def rename_visits(self, new_visits: Mapping[VisitId, VisitId]) -> VisitRows:
        return replace(self, visits=[new_visits.get(visit, visit) for visit in self.visits])

    def has_id_column(self, column_name: str) -> bool:
        return _to_snake_case(column_name) in map(_to_snake_case, self.raw_table.header)

    def to_records(self) -> list[dict[str, str | None]]:
        """Return the cells of each row, by normalised column name."""
        names = {index: normalise_column_name(name) for index, name in self.column_names.items()}
        rows = map(self.raw_table.get_row, self.raw_table.rows)
        return [{name: cells[index] for index, name in names.items()} for cells in rows]


class _ColumnMatch(NamedTuple):
    pattern_rank: int
    column_index: int


def _find_column(header: Sequence[str], patterns: Sequence[str]) -> _ColumnMatch | None:
    """Find the first of `patterns` that matches a name in `header`, and the first column that it matches."""
    names = [_to_snake_case(name) for name in header]
    for rank, pattern in enumerate(map(re.compile, patterns)):
        for name in filter(pattern.fullmatch, names):
            return _ColumnMatch(rank, names.index(name))
    if _PARTICIPANT_ID_PATTERN in patterns and names[:2] == ["", "total_intracranial"]:
        return _ColumnMatch(len(patterns), 0)  # SynthSeg does not name the id column for a single scan
    return None


def _drop_ragged_rows(raw_table: RawTable) -> tuple[RawTable, list[int], list[ValidationIssue]]:
    """Return the rows with one cell for each column, the line numbers of comments, and an issue for each other row."""
    column_count = len(raw_table.header)
    complete_rows = {}
    comment_lines = []
    issues = []
    for line_number, row in raw_table.rows.items():
        cell_count = row.count("\t") + 1
        if cell_count == column_count:
            complete_rows[line_number] = row
        elif cell_count > column_count and not "".join(row.split("\t")[column_count:]).strip():
            complete_rows[line_number] = "\t".join(row.split("\t")[:column_count])
        elif cell_count == 1 and not _ID_PREFIX.match(row):
            comment_lines.append(line_number)
        else:
            message = Message(
                "ragged_row",
                t"{raw_table.path}, line {line_number}: {cell_count} cells under a header of {column_count}, so its "
                t"values may be in the wrong columns; give each column one cell, with n/a where it is empty",
            )
            issues.append(ValidationIssue(message))
    return replace(raw_table, rows=complete_rows), comment_lines, issues


def _is_units_or_summary_row(raw_table: RawTable, line_number: int, row_index: int, id_cell: str | None) -> bool:
    if id_cell and re.search(r"\d", id_cell):
        return False
    if id_cell:
        return bool(_SUMMARY_ROW_LABEL.fullmatch(id_cell) or (row_index == 0 and _UNITS_ROW_LABEL.fullmatch(id_cell)))
    cells = [cell for cell in raw_table.get_row(line_number) if cell]
    is_last_row = row_index == len(raw_table.rows) - 1
    return any(map(_SUMMARY_ROW_LABEL.fullmatch, cells)) or is_last_row or not any(map(is_numeric_text, cells))


def _read_id_cells(raw_table: RawTable, column_index: int) -> tuple[dict[int, str], list[int], list[ValidationIssue]]:
    """Return the valid ids by line number, the line numbers of units and summaries, and an issue for each other row."""
    path = raw_table.path
    column_name = raw_table.header[column_index]
    undecodable_message = Message(
        "id_not_utf8", t"{path}, line {LOCATIONS}: the {column_name} is not UTF-8 text; save the file as UTF-8"
    )
    empty_message = Message("empty_id", t"{path}, line {LOCATIONS}: the {column_name} is empty")
    id_cells = {}
    skipped_lines = []
    issues = []
    for row_index, (line_number, cell) in enumerate(
        zip(raw_table.rows, raw_table.get_column(column_index), strict=True)
    ):
        if _is_units_or_summary_row(raw_table, line_number, row_index, cell):
            skipped_lines.append(line_number)
        elif cell and REPLACEMENT_CHARACTER not in cell:
            id_cells[line_number] = cell
        else:
            issues.append(ValidationIssue(undecodable_message if cell else empty_message, value=str(line_number)))
    return id_cells, skipped_lines, issues


def _find_superseded_lines(id_cells: Mapping[int, str], visits: Mapping[int, VisitId]) -> list[int]:
    """Return the line numbers of the FreeSurfer templates and cross-sectional runs that a longitudinal run replaces.

    `id_cells` and `visits` are by line number.
    """
    longitudinal_ids = {line: cell for line, cell in id_cells.items() if FREESURFER_LONGITUDINAL_MARKER in cell}
    input_names = {
        name for cell in longitudinal_ids.values() for name in cell.rstrip("/").split(FREESURFER_LONGITUDINAL_MARKER)
    }
    superseded_visits = {visits[line] for line in longitudinal_ids}
    superseded_visits |= {VisitId(participant_id) for participant_id, _ in superseded_visits}
    return [
        line
        for line, cell in id_cells.items()
        if line not in longitudinal_ids and (cell.rstrip("/") in input_names or visits[line] in superseded_visits)
    ]


def _get_data_column_names(raw_table: RawTable, id_column_indices: Collection[int]) -> dict[int, str]:
    """Return the non-empty column names by index, without the ids. Raise `DataError` if any name is duplicated."""
    names = pd.Index([name for name in raw_table.header if name], dtype="str")
    if (duplicate_names := names[names.str.casefold().duplicated()]).size:
        raise DataError(f"{raw_table.path} has two columns named {duplicate_names[0]}")
    return {index: name for index, name in enumerate(raw_table.header) if name and index not in id_column_indices}


def _check_freesurfer_ids(path: Path, column_name: str, labels: Collection[str]) -> None:
    """Raise `DataError` if `labels`, the ids under `column_name` in `path`, are FreeSurfer's row numbers from 0."""
    numbers = parse_row_numbers(labels)
    if re.fullmatch(_FREESURFER_ID_PATTERN, _to_snake_case(column_name)) and {0} < numbers:
        raise DataError(
            f"{path}: the ids under {column_name} are row numbers (0 to {max(numbers)}), as FreeSurfer writes "
            "them with --inputs. Write the table with --subjects, or give each row its participant_id"
        )


def build_id_column_patterns(id_column: str | None, prefer_id_column: bool) -> list[str]:
    """Return the patterns of an id column's name, in order of precedence.

    `id_column` is the value of --id-column. It precedes participant_id only if `prefer_id_column`.
    """
    user_patterns = [re.escape(_to_snake_case(id_column))] if id_column else []
    if prefer_id_column:
        return [*user_patterns, _PARTICIPANT_ID_PATTERN, *_OTHER_ID_PATTERNS]
    return [_PARTICIPANT_ID_PATTERN, *user_patterns, *_OTHER_ID_PATTERNS]


def has_participant_column(column_names: Sequence[str], id_column: str | None) -> bool:
    """Return whether any of `column_names` heads participant ids. `id_column` is the value of --id-column."""
    return _find_column(column_names, build_id_column_patterns(id_column, prefer_id_column=True)) is not None


def _read_table_with_id_column(path: Path, patterns: Sequence[str], expected_column: str) -> tuple[RawTable, int]:
    """Return the table at `path`, and the index of the column that best matches `patterns`."""
    raw_table = read_raw_table(
        path, lambda header: match.pattern_rank if (match := _find_column(header, patterns)) else None
    )
    if raw_table is None or (id_column := _find_column(raw_table.header, patterns)) is None:
        raise DataError(
            f"{path} has no {expected_column}. A table must be .xlsx, or text with tabs, commas or semicolons"
        )
    return raw_table, id_column.column_index


def read_visit_rows(
    path: Path, id_patterns: Sequence[str] = (_PARTICIPANT_ID_PATTERN,), participant_id: str | None = None
) -> VisitRows:
    """Read a table, and assign each data row to a visit.

    Parameters
    ----------
    path : Path
        A delimited text file or an .xlsx workbook.
    id_patterns : sequence of str
        The patterns of the id column's name, from `build_id_column_patterns`.
    participant_id : str, optional
        If given, `path` is this participant's sessions table, and its id column holds sessions.

    Raises
    ------
    DataError
        If the file as a whole is invalid. Invalid rows are omitted, and reported in `VisitRows.issues`.
    """
    if participant_id:
        raw_table, id_index = _read_table_with_id_column(path, [_SESSION_ID_PATTERN], "session_id column")
    else:
        expected_column = "participant_id column (name another with --id-column)"
        raw_table, id_index = _read_table_with_id_column(path, id_patterns, expected_column)
    raw_table, comment_lines, row_issues = _drop_ragged_rows(raw_table)
    id_cells, summary_lines, id_issues = _read_id_cells(raw_table, id_index)
    _check_freesurfer_ids(path, raw_table.header[id_index], id_cells.values())
    notes = list(raw_table.notes)
    if skipped_lines := sorted(comment_lines + summary_lines):
        notes.append(
            Message(
                "non_data_rows_skipped",
                t"{path.name}: skipped as units, totals or a comment: line {skipped_lines:list}.",
            )
        )

    visits = {
        line: VisitId(participant_id, normalise_session_id(cell)) if participant_id else parse_visit_key(cell)
        for line, cell in id_cells.items()
    }
    id_column_indices = [id_index]
    session_patterns = [_SESSION_ID_PATTERN]
    if len(set(visits.values())) < len(visits):
        session_patterns.append(_FALLBACK_SESSION_PATTERN)
    if session_column := _find_column(raw_table.header, session_patterns):
        id_column_indices.append(session_column.column_index)
        session_cells = raw_table.select_lines(visits).get_column(session_column.column_index)
        visits = {
            line: VisitId(visit.participant, normalise_session_id(cell) or visit.session)
            for (line, visit), cell in zip(visits.items(), session_cells, strict=True)
        }

    if superseded_lines := _find_superseded_lines(id_cells, visits):
        superseded_ids = [id_cells[line] for line in superseded_lines]
        notes.append(
            Message(
                "freesurfer_rows_superseded",
                t"{path.name}: skipped as FreeSurfer's within-subject templates or cross-sectional runs: "
                t"{superseded_ids:list}.",
            )
        )
        for line in superseded_lines:
            del visits[line]
    column_names = _get_data_column_names(raw_table, id_column_indices)
    return VisitRows(raw_table.select_lines(visits), list(visits.values()), column_names, notes, row_issues + id_issues)


def merge_duplicate_rows(table: pd.DataFrame, source_name: str) -> tuple[pd.DataFrame, list[ValidationIssue]]:
    """Return `table` with one row for each visit, sorted, and an issue for each column in which duplicates conflict."""
    if not table.index.has_duplicates:
        return table.sort_index(), []
    has_conflict = table[table.index.duplicated(keep=False)].groupby(level=VISIT_COLUMNS).nunique() > 1
    issues = []
    for visit, column_mask in has_conflict[has_conflict.any(axis=1)].iterrows():
        column_names = table.columns[column_mask.to_numpy()].tolist()
        message = Message(
            "conflicting_duplicate_rows",
            t"{source_name} has several rows for {LOCATIONS}, which disagree in column {column_names:list}; keep one "
            t"for each visit",
        )
        issues += [ValidationIssue(message, visit, name) for name in column_names]
    return table.groupby(level=VISIT_COLUMNS).first(), issues


def _iter_text_columns(rows: VisitRows, column_indices: Sequence[int]) -> Iterator[tuple[int, pd.Series]]:
    """Yield each of `column_indices` with its normalised cells, indexed by visit."""
    if not column_indices:
        return
    visit_index = build_visit_index(rows.visits)
    for column_index, raw_cells in rows.raw_table.to_dataframe(column_indices, as_text=True).items():
        cells = raw_cells.map(normalise_cell, na_action="ignore").astype("str")
        yield column_index, cells.set_axis(visit_index).rename(rows.column_names[column_index])


def _is_text_column(cells: pd.Series, invalid_count: int) -> bool:
    """Return whether `cells` are mainly words or dates, as opposed to numbers with `invalid_count` errors."""
    numeric_count = sum(map(is_numeric_text, cells.dropna()))
    return invalid_count > max(numeric_count, 1) or (invalid_count > 0 and numeric_count == 0 and len(cells) > 2)


def parse_feature_columns(rows: VisitRows) -> tuple[pd.DataFrame, list[str], list[ValidationIssue]]:
    """Parse the columns of a features table as numbers.

    Returns
    -------
    table : DataFrame
        The numeric columns, with one row for each visit.
    text_columns : list of str
        The names of the other columns.
    issues : list of ValidationIssue
        Invalid cells in numeric columns, undecodable column names, and conflicting duplicate rows.

    Raises
    ------
    DataError
        If `rows` has no rows, or no columns other than the ids.
    """
    path = rows.raw_table.path
    if not (rows.visits and rows.column_names):
        raise DataError(f"{path} has no {'rows' if rows.column_names else 'feature columns'}")
    # pandas parses the well-formed columns quickly; only the others need `parse_numbers`.
    parsed_table = rows.raw_table.to_dataframe(list(rows.column_names))
    values = np.full(parsed_table.shape, np.nan, order="F")
    is_parsed = np.array([dtype.kind in "fiu" for dtype in parsed_table.dtypes])
    values[:, is_parsed] = parsed_table.loc[:, is_parsed].to_numpy(float)
    is_parsed &= ~np.isinf(values).any(axis=0)

    text_columns = []
    issues = []
    decimal_separator = rows.raw_table.infer_decimal_separator()
    for column_index, cells in _iter_text_columns(rows, parsed_table.columns[~is_parsed].tolist()):
        numbers, cell_issues = parse_numbers(cells, f"{path.name}: ", decimal_separator)
        if _is_text_column(cells, len(cell_issues)):
            text_columns.append(rows.column_names[column_index])
        else:
            values[:, parsed_table.columns.get_loc(column_index)] = numbers
            issues += cell_issues
    table = pd.DataFrame(values, build_visit_index(rows.visits), list(rows.column_names.values()), copy=False)
    table = table.drop(columns=text_columns)
    if undecodable_names := [name for name in table if REPLACEMENT_CHARACTER in name]:
        message = Message(
            "column_name_not_utf8",
            t"{path.name}: the column name {undecodable_names:list} is not UTF-8 text; save the file as UTF-8",
        )
        issues.append(ValidationIssue(message))
    table, conflict_issues = merge_duplicate_rows(table, path.name)
    return table, text_columns, issues + conflict_issues
