import zipfile

import pytest

from bids_app.core.errors import DataError
from bids_app.dataset.tables import workbooks
from bids_app.dataset.tables.rows import read_visit_rows


@pytest.fixture
def corrupted_workbook(tmp_path):
    """A ZIP archive that unpacks to 2 MB of spaces."""
    path = tmp_path / "table.xlsx"
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/worksheets/sheet1.xml", b" " * 2 * 10**6)
    return path


def test_corrupted_workbook_is_rejected(corrupted_workbook):
    with pytest.raises(DataError, match="not a readable"):
        read_visit_rows(corrupted_workbook)


def test_oversized_workbook_is_rejected_before_parsing(corrupted_workbook, monkeypatch):
    monkeypatch.setattr(workbooks, "MAX_UNPACKED_MB", 1)
    with pytest.raises(DataError, match="unpacks to 2 MB"):
        read_visit_rows(corrupted_workbook)
