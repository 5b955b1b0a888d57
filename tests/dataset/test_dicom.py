"""The conversion and ranking of DICOM series."""

import numpy as np
import pytest

from bids_app.core.errors import DataError
from bids_app.core.imaging.volume import Volume
from bids_app.dataset.dicom import convert_and_rank_series
from simulators.dicom import write_dicom_series

CUBE = Volume(np.arange(12**3).reshape(12, 12, 12), np.diag([10.0, 10, 10, 1]))


@pytest.fixture(scope="module")
def conversion(tmp_path_factory):
    """The result for seven series, of which series 4 lacks a slice, and a file that is not DICOM."""
    directory = tmp_path_factory.mktemp("conversion") / "dicom"
    write_dicom_series(directory, CUBE.with_data(CUBE.data[:, :, :5]), 1, "t1_localizer")
    for number, description in enumerate(["MPRAGE", "MPRAGE repeat", "t1 truncated", "FLAIR", "T1 +C"], start=2):
        write_dicom_series(directory, CUBE, number, description)
    write_dicom_series(directory, CUBE, 7, "t1", ContrastBolusAgent="gadobutrol")
    next(directory.glob("*_4_005.dcm")).unlink()
    (directory / "notes.txt").write_text("not DICOM")
    return convert_and_rank_series(directory, directory.with_name("scratch"))


def test_latest_complete_t1w_without_contrast_agent_ranks_first(conversion):
    ranked_series, _, _ = conversion
    actual = [(series.number, series.is_contrast_enhanced) for series in ranked_series]
    assert actual == [(3, False), (2, False), (7, True), (6, True)]


def test_incomplete_series_is_counted_and_noted(conversion):
    _, series_count, (note,) = conversion
    assert series_count == 7
    assert note.code == "dicom_series_not_converted"
    assert str(note.parameters["series_number"]) == "4"


def test_conversion_rejects_series_of_two_patients(tmp_path):
    write_dicom_series(tmp_path / "dicom", CUBE, 2, "MPRAGE")
    write_dicom_series(tmp_path / "dicom", CUBE, 2, "MPRAGE", PatientName="Someone^Else")
    with pytest.raises(DataError, match="scans of 2 patients"):
        convert_and_rank_series(tmp_path / "dicom", tmp_path / "scratch")
