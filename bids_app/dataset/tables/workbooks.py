"""Detection and size limit of .xlsx workbooks. The module has no heavy import, so a command can check them at once."""

import zipfile
from pathlib import Path

from bids_app.core.errors import DataError

MAX_UNPACKED_MB = 100
_ZIP_SIGNATURE = b"PK\x03\x04"


def is_workbook(path: Path) -> bool:
    """Return whether `path` has a ZIP signature. The extension is ignored, since users rename workbooks to .tsv."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(_ZIP_SIGNATURE)) == _ZIP_SIGNATURE


def check_workbook_size(path: Path) -> None:
    """Raise `DataError` if the workbook at `path` is corrupted, or unpacks to more than `MAX_UNPACKED_MB`.

    The sizes that its members declare suffice, since `zipfile` never unpacks more than those.
    """
    try:
        with zipfile.ZipFile(path) as archive:
            byte_count = sum(member.file_size for member in archive.infolist())
    except zipfile.BadZipFile as error:
        raise DataError(f"{path} is not a readable .xlsx workbook ({error}); save it again, or as CSV") from error
    if byte_count > MAX_UNPACKED_MB * 10**6:
        raise DataError(
            f"{path} unpacks to {byte_count / 1e6:,.0f} MB; the limit is {MAX_UNPACKED_MB} MB. Save it as CSV"
        )
