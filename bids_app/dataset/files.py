"""Reading, hashing and atomic writing of text, JSON and TSV files."""

import hashlib
import json
import math
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from bids_app.core.errors import DataError, MissingInputError

_FORMULA_PREFIX = re.compile(r"[=@\t\r]|[+-](?![\d.]+$).")  # a spreadsheet evaluates a cell that starts with this


@contextmanager
def replace_file_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path with the extension of `path`, and rename it to `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{uuid.uuid4().hex[:8]}-{path.name}")
    try:
        yield temporary_path
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    """Write `text` to `path` atomically as UTF-8, creating any missing directories."""
    with replace_file_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")


def write_bytes(path: Path, content: bytes) -> None:
    """Write `content` to `path` atomically, creating any missing directories."""
    with replace_file_atomically(path) as temporary_path:
        temporary_path.write_bytes(content)


def _replace_non_finite(value: Any) -> Any:
    """Return the JSON `value` with None in place of each NaN and infinity."""
    if isinstance(value, dict):
        return {key: _replace_non_finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_replace_non_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def format_json(content: dict[str, Any]) -> str:
    """Return `content` as indented JSON, with null for each number that is not finite."""
    return json.dumps(_replace_non_finite(content), indent=2, allow_nan=False) + "\n"


def write_json(path: Path, content: dict[str, Any]) -> None:
    """Write `content` to `path` atomically, in the format of `format_json`."""
    write_text(path, format_json(content))


def escape_formula(cell: Any) -> Any:
    """Prefix `cell` with an apostrophe if it is a string that a spreadsheet would evaluate as a formula."""
    return f"'{cell}" if isinstance(cell, str) and _FORMULA_PREFIX.match(cell) else cell


def unescape_formula(cell: str) -> str:
    """Remove the apostrophe that `escape_formula` added to `cell`, if any."""
    return cell[1:] if escape_formula(cell[1:]) == cell else cell


def format_table(table: pd.DataFrame) -> str:
    """Return `table` as TSV, with `n/a` for missing values and with spreadsheet formulas escaped."""
    escaped = table.rename(columns=escape_formula)
    for index in np.flatnonzero([dtype.kind == "O" for dtype in table.dtypes]):
        escaped.isetitem(index, escaped.iloc[:, index].map(escape_formula, na_action="ignore"))
    return escaped.to_csv(sep="\t", na_rep="n/a", index=False, float_format="%.7g", lineterminator="\n")


def write_table(path: Path, table: pd.DataFrame, sidecar: dict[str, Any] | None = None) -> None:
    """Write `table` to `path` in the format of `format_table`, and any `sidecar` to the JSON file of the same stem."""
    write_text(path, format_table(table))
    if sidecar is not None:
        write_json(path.with_suffix(".json"), sidecar)


def require_file(path: Path) -> Path:
    """Return `path`, or raise `MissingInputError` if it is not a file or a symlink to one."""
    if path.is_symlink() and not path.exists():
        raise MissingInputError(f"{path} is a link to a file that is not there; fetch it first (datalad get)")
    if not path.is_file():
        raise MissingInputError(f"{path} is not a file" if path.exists() else f"{path} does not exist")
    return path


def read_text(path: Path, max_size_mb: int = 10) -> str:
    """Read the UTF-8 file at `path`, without any byte order mark.

    Raises
    ------
    MissingInputError
        If `path` is not a file.
    DataError
        If the file is larger than `max_size_mb`, or is not UTF-8.
    """
    if require_file(path).stat().st_size > max_size_mb * 10**6:
        raise DataError(f"{path} is over the limit of {max_size_mb} MB")
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise DataError(f"{path} is not UTF-8 text (at byte {error.start}); save it as UTF-8") from error


def read_json(path: Path, max_size_mb: int = 10) -> dict[str, Any]:
    """Read the JSON object at `path`. Raise as `read_text` does, or `DataError` if the text is not such an object."""
    try:
        content = json.loads(read_text(path, max_size_mb))
    except json.JSONDecodeError as error:
        raise DataError(f"{path} is not valid JSON: {error.msg} at line {error.lineno}") from error
    if not isinstance(content, dict):
        raise DataError(f"{path} must hold a JSON object, in braces")
    return content


def has_prefix(path: Path, prefix: str) -> bool:
    """Return whether `path` is a file whose content starts with `prefix`."""
    return path.is_file() and path.read_bytes().startswith(prefix.encode())


def list_relative_paths(directory: Path) -> set[str]:
    """Return the POSIX path, relative to `directory`, of every file and symlink below it."""
    return {
        (parent / name).relative_to(directory).as_posix()
        for parent, _, file_names in directory.walk()
        for name in file_names
    }


def hash_file(path: Path) -> str:
    """Return the hexadecimal SHA-256 checksum of the file at `path`, or raise `MissingInputError` if unreadable."""
    try:
        with require_file(path).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise MissingInputError(f"{path} cannot be read: {error.strerror}") from error


def compute_short_digest(content: bytes) -> str:
    """Return 16 hexadecimal digits of the SHA-256 of `content`. They match a scan or row without naming its owner."""
    return hashlib.sha256(content).hexdigest()[:16]
