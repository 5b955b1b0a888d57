"""Reading of a delimited text file or a workbook as a header and rows of unparsed text."""

import codecs
import csv
import io
import re
import unicodedata
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import chain, islice, product
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from bids_app.core.errors import DataError
from bids_app.core.messages import Message
from bids_app.dataset.files import require_file
from bids_app.dataset.tables.cells import detect_decimal_separator
from bids_app.dataset.tables.workbooks import check_workbook_size, is_workbook

MAX_TEXT_FILE_MB = 400
MAX_ROWS = 200_000
MAX_CELLS = 50_000_000
_HEADER_SEARCH_LINES = 20  # a title and notes may precede the header
_DECIMAL_SAMPLE_CELLS = 20_000  # from which the decimal separator is inferred
_DELIMITERS = "\t,; "  # in order of preference
_MISSING_VALUE_MARKERS = frozenset(  # in every combination of upper and lower case
    "".join(letters)
    for marker in ("", ".", "n/a", "n.a.", "na", "nan", "#n/a", "null")
    for letters in product(*({letter, letter.upper()} for letter in marker))
)
_SPREADSHEET_ERROR = re.compile(r"#[^\W\d_][\w/]+[!?]?")  # such as #DIV/0!, or the German #NV

# Ranks the cells of a line as a header: 0 is best, and None means that the line cannot be the header.
type HeaderRanker = Callable[[list[str]], int | None]


def normalise_cell(text: str) -> str | None:
    """Return `text` in Unicode NFKC form without surrounding white space, or None if it denotes a missing value."""
    text = unicodedata.normalize("NFKC", text).strip()
    is_missing = text in _MISSING_VALUE_MARKERS or (text.isupper() and _SPREADSHEET_ERROR.fullmatch(text))
    return None if is_missing else text


@dataclass(frozen=True, eq=False)
class RawTable:
    """The header and the unparsed rows of a file, whatever its format."""

    path: Path
    header: list[str]
    rows: dict[int, str]  # tab-delimited, by line number from 1; without blank rows
    default_decimal_separator: str = "."  # applies unless the numbers imply the other
    notes: tuple[Message, ...] = ()

    def select_lines(self, line_numbers: Iterable[int]) -> RawTable:
        return replace(self, rows={line_number: self.rows[line_number] for line_number in line_numbers})

    def get_row(self, line_number: int) -> list[str | None]:
        return [normalise_cell(text) for text in self.rows[line_number].split("\t")]

    def get_column(self, column_index: int) -> list[str | None]:
        return [normalise_cell(row.split("\t", column_index + 1)[column_index]) for row in self.rows.values()]

    def infer_decimal_separator(self) -> str:
        """Return the decimal separator that the first rows imply."""
        cells = chain.from_iterable(row.split("\t") for row in self.rows.values())
        return detect_decimal_separator(islice(cells, _DECIMAL_SAMPLE_CELLS), self.default_decimal_separator)

    def to_dataframe(self, column_indices: Sequence[int], as_text: bool = False) -> pd.DataFrame:
        """Return the columns at `column_indices`, labelled by index. Numeric columns are parsed, unless `as_text`."""
        with io.BytesIO() as buffer:
            buffer.writelines(f"{row}\n".encode() for row in self.rows.values())
            buffer.seek(0)
            return pd.read_csv(
                buffer,
                sep="\t",
                header=None,
                usecols=column_indices,
                dtype="str" if as_text else None,
                decimal=self.infer_decimal_separator(),
                quoting=csv.QUOTE_NONE,
                na_values=list(_MISSING_VALUE_MARKERS),
                keep_default_na=False,
                low_memory=False,  # otherwise a table of voxels is read in chunks of four rows, which is slow
            )


def _join_cells(cells: Iterable[object]) -> str:
    return "\t".join("" if cell is None else re.sub(r"[\t\r\n]", " ", str(cell)) for cell in cells)


def _split_header(row: str) -> list[str]:
    return [name.strip() for name in row.rstrip().split("\t")]


def _collect_rows(path: Path, numbered_rows: Iterable[tuple[int, str]], column_count: int) -> dict[int, str]:
    """Return the non-blank `numbered_rows`. Raise `DataError` as soon as they exceed `MAX_ROWS` or `MAX_CELLS`."""
    rows = {}
    for line_number, row in numbered_rows:
        if row and not row.isspace():
            rows[line_number] = row
        if len(rows) > MAX_ROWS or len(rows) * column_count > MAX_CELLS:
            raise DataError(f"{path} is over the limit of {MAX_ROWS:,} rows or {MAX_CELLS:,} cells")
    return rows


def _iter_text_rows(
    path: Path, lines: Iterator[str], first_line_number: int, delimiter: str, column_count: int
) -> Iterator[tuple[int, str]]:
    """Yield the number of each record's first line, and the record as a tab-delimited row."""
    line_number = first_line_number
    for line in lines:
        if '"' not in line:
            row = line.rstrip("\r\n").replace("\0", "")
            yield line_number, row if delimiter == "\t" else row.replace("\t", " ").replace(delimiter, "\t")
            line_number += 1
            continue
        unpaired_quote_error = DataError(
            f"{path}, line {line_number}: a quotation mark is unpaired; remove it, or write the value in full"
        )
        reader = csv.reader(chain([line], lines), delimiter=delimiter, skipinitialspace=True, strict=True)
        try:
            cells = next(reader)
        except csv.Error as error:
            raise unpaired_quote_error from error
        # Two ditto marks are parsed as a pair of quotes, which merges the rows between them into one cell.
        multiline_cells = (cell for cell in cells if re.search(r"[\r\n]", cell))
        if any(max(cell.count(delimiter), cell.count("\t")) >= column_count - 1 for cell in multiline_cells):
            raise unpaired_quote_error
        yield line_number, _join_cells(cells).replace("\0", "")
        line_number += reader.line_num


def open_text_table(path: Path) -> io.TextIOWrapper:
    """Open `path` as UTF-8, or as UTF-16 if it has that byte-order mark.

    Invalid bytes become `REPLACEMENT_CHARACTER`, so that they are rejected only in cells that are used.
    """
    if require_file(path).stat().st_size > MAX_TEXT_FILE_MB * 10**6:
        raise DataError(f"{path} is over the limit of {MAX_TEXT_FILE_MB} MB")
    with path.open("rb") as file:
        is_utf16 = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    return path.open(encoding="utf-16" if is_utf16 else "utf-8-sig", errors="replace", newline="")


class _HeaderCandidate(NamedTuple):
    """A line and a delimiter that could give the header. The smallest tuple is the best."""

    rank: int
    is_single_column: bool
    line_index: int
    delimiter_index: int
    column_count: int


def _find_text_header(lines: Sequence[str], rank_header: HeaderRanker) -> _HeaderCandidate | None:
    candidates = []
    for (line_index, line), (delimiter_index, delimiter) in product(enumerate(lines), enumerate(_DELIMITERS)):
        names = [name.strip().strip('"') for name in line.split(delimiter)]
        rank = rank_header(names)
        # Only FreeSurfer delimits by spaces; any other line with spaces may be a title.
        if rank is not None and (delimiter != " " or re.match(r"\w+[:.]\w", line)):
            candidates.append(_HeaderCandidate(rank, len(names) == 1, line_index, delimiter_index, len(names)))
            if rank == 0 and len(names) > 1:  # no later candidate can be better
                break
    return min(candidates, default=None)


def _read_text_table(path: Path, rank_header: HeaderRanker) -> RawTable | None:
    with open_text_table(path) as file:
        first_lines = list(islice(file, _HEADER_SEARCH_LINES))
        candidate = _find_text_header(first_lines, rank_header)
        if candidate is None:
            return None
        delimiter = _DELIMITERS[candidate.delimiter_index]
        line_number = candidate.line_index + 1
        if delimiter != "\t" and "\t" in first_lines[candidate.line_index].strip():
            raise DataError(f"{path}, line {line_number}: the header has both tabs and {delimiter!r}; use only one")
        lines = chain(first_lines[candidate.line_index :], file)
        numbered_rows = _iter_text_rows(path, lines, line_number, delimiter, candidate.column_count)
        _, header_row = next(numbered_rows)
        rows = _collect_rows(path, numbered_rows, candidate.column_count)
        return RawTable(path, _split_header(header_row), rows, "," if delimiter == ";" else ".")


def _read_workbook(path: Path, rank_header: HeaderRanker) -> RawTable | None:
    """Read the first worksheet that has a header."""
    check_workbook_size(path)
    import openpyxl  # slow to import

    with path.open("rb") as file, closing(openpyxl.load_workbook(file, read_only=True, data_only=True)) as workbook:
        for worksheet in workbook.worksheets:
            worksheet.reset_dimensions()  # some programs declare a wrong size
            numbered_rows = enumerate(map(_join_cells, worksheet.iter_rows(values_only=True)), 1)
            first_rows = list(islice(numbered_rows, _HEADER_SEARCH_LINES))
            candidates = [
                (rank, line_number, row)
                for line_number, row in first_rows
                if (rank := rank_header(_split_header(row))) is not None
            ]
            if not candidates:
                continue
            _, header_line_number, header_row = min(candidates)
            header = _split_header(header_row)
            padded_rows = (  # a workbook omits the empty cells at the end of a row
                (line_number, row + "\t" * (len(header) - 1 - row.count("\t")))
                for line_number, row in chain(first_rows[header_line_number:], numbered_rows)
            )
            note = Message("single_worksheet_read", t"{path.name}: only its sheet {worksheet.title} was read.")
            notes = (note,) if len(workbook.worksheets) > 1 else ()
            return RawTable(path, header, _collect_rows(path, padded_rows, len(header)), notes=notes)
    return None


def read_raw_table(path: Path, rank_header: HeaderRanker) -> RawTable | None:
    """Read the table at `path` from its header on, or return None if `rank_header` rejects all of its first lines.

    Raises
    ------
    DataError
        If the file is malformed, or exceeds a size limit.
    """
    if not is_workbook(path):
        return _read_text_table(path, rank_header)
    try:
        with warnings.catch_warnings(action="ignore"):  # about styles and extensions, which are not read
            return _read_workbook(path, rank_header)
    except DataError, MemoryError:
        raise
    except Exception as error:  # a corrupted workbook can fail in zipfile, in the XML parser or anywhere in openpyxl
        raise DataError(f"{path} is not a readable .xlsx workbook ({error}); save it again, or as CSV") from error
