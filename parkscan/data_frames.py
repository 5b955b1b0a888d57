"""DataFrames as features tables. Each is written to a file, so that it is read and validated as any other table."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import pandas as pd

from bids_app.core.errors import CannotCreateError, UsageError
from bids_app.dataset import files
from bids_app.dataset.tables.rows import VISIT_COLUMNS, has_participant_column

_DEFAULT_TABLE_NAME = "features"
_TABLE_NAME = re.compile(r"\w[\w.-]*")


def split_feature_tables(tables: Any) -> tuple[Any, dict[str, pd.DataFrame]]:
    """Return the paths in `tables`, the argument `features_table`, and its DataFrames by name.

    Raises
    ------
    UsageError
        If several DataFrames have no names, or a mapping has an invalid name or a value that is not a DataFrame.
    """
    if isinstance(tables, Mapping):
        for name, table in tables.items():
            if not (isinstance(name, str) and _TABLE_NAME.fullmatch(name) and isinstance(table, pd.DataFrame)):
                raise UsageError(
                    f"features_table maps {name!r} to a {type(table).__name__}; expected a name of letters, digits, "
                    "hyphens and underscores, and a DataFrame"
                )
        return [], dict(tables)
    if not isinstance(tables, list | tuple):
        return ([], {_DEFAULT_TABLE_NAME: tables}) if isinstance(tables, pd.DataFrame) else (tables, {})
    data_frames = [table for table in tables if isinstance(table, pd.DataFrame)]
    if len(data_frames) > 1:
        raise UsageError(f"features_table has {len(data_frames)} DataFrames; pass a dict, which gives each a name")
    paths = [table for table in tables if not isinstance(table, pd.DataFrame)]
    return paths, {_DEFAULT_TABLE_NAME: data_frames[0]} if data_frames else {}


def _move_ids_to_columns(table: pd.DataFrame, id_column: str | None) -> pd.DataFrame:
    """Return `table` with the named levels of its index as columns.

    An unnamed index holds the ids only if no column does, and if it is not numeric, as row numbers are.
    """
    index_table = table.index.to_frame(index=False)
    if any(table.index.names):
        index_table = index_table[[name for name in table.index.names if name and name not in table]]
    elif has_participant_column(list(map(str, table.columns)), id_column) or index_table[0].dtype.kind in "iuf":
        return table
    else:
        index_table = index_table.rename(columns=dict(enumerate(VISIT_COLUMNS)))
    return pd.concat([index_table, table.reset_index(drop=True)], axis=1)


def format_feature_table(name: str, table: pd.DataFrame, id_column: str | None) -> bytes:
    """Return `table` as TSV, with every digit. Raise `UsageError` if its columns have several levels."""
    if table.columns.nlevels > 1:
        raise UsageError(f"the features table {name} has {table.columns.nlevels} levels of columns; expected one")
    return (
        _move_ids_to_columns(table, id_column).to_csv(sep="\t", na_rep="n/a", index=False, lineterminator="\n").encode()
    )


@contextmanager
def store_feature_table(directory: Path, name: str, content: bytes) -> Iterator[Path]:
    """Write `content` under `directory` and yield its path. A new file is removed if the block raises.

    The path contains a digest of `content`, so that no later table replaces one that saved settings refer to.
    """
    path = directory / files.compute_short_digest(content) / f"{name}.tsv"
    new_directories = [parent for parent in path.parents if not parent.exists()]
    is_new = not path.exists()
    if is_new or path.read_bytes() != content:
        try:
            files.write_bytes(path, content)
        except OSError as error:
            raise CannotCreateError(f"cannot write to {directory}: {error.strerror}") from error
    try:
        yield path
    except BaseException:
        if is_new:
            with suppress(OSError):  # the run may have written other files to these directories
                path.unlink()
                for new_directory in new_directories:
                    new_directory.rmdir()
        raise
