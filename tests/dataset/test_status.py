"""Status files and records of orphaned scans."""

import pytest

from bids_app.core.errors import DataError
from bids_app.core.messages import Message
from bids_app.dataset import files
from bids_app.dataset.status import ProcessingStatus, read_orphan_record, read_status, write_orphan_record, write_status

BASELINE = ProcessingStatus(
    scanner={"Manufacturer": "SIEMENS", "DeviceSerialNumber": 7}, protocol={"EchoTime": 0.00298}
)


def test_acquisition_differences_ignore_case_rounding_and_missing_fields():
    follow_up = ProcessingStatus(scanner={"Manufacturer": "Siemens"}, protocol={"EchoTime": 0.003})
    assert not BASELINE.list_acquisition_differences(follow_up)


def test_acquisition_differences_list_changed_fields():
    follow_up = ProcessingStatus(
        scanner={"DeviceSerialNumber": 8}, protocol={"EchoTime": 0.004, "contrast_agent": True}
    )
    assert BASELINE.list_acquisition_differences(follow_up) == ["DeviceSerialNumber", "contrast_agent", "EchoTime"]


STATUS_DOCUMENT = {
    "format_version": 2,
    "version": "0.2.0",
    "status": "ok",
    "reason": None,
    "notes": ["A note."],
    "reason_codes": {"ses-2": "change_scan_is_duplicate"},
    "qc": {"smoothness_bone": 3.0},
    "scanner": {"Manufacturer": "Siemens"},
    "protocol": {"EchoTime": 0.003},
    "corrections": {"intensity_normalisation": "NORM"},
    "inputs": {"sub-01_T1w.nii": "0123"},
    "stamps": {"sub-01_T1w.nii": "1 2 3"},
    "settings": {"b0_threshold": 50},
    "methods": {"tissues": 1},
    "outputs": {"dseg.nii.gz": "sub-01/anat/sub-01_dseg.nii.gz"},
    "last_good": None,
}


def test_status_file_round_trips_under_released_keys(tmp_path):
    expected = STATUS_DOCUMENT | {"status": "failed", "reason": "no brain", "last_good": STATUS_DOCUMENT}
    files.write_json(tmp_path / "source.json", expected)
    write_status(tmp_path / "copy.json", read_status(tmp_path / "source.json"))
    assert files.read_json(tmp_path / "copy.json") == expected


def test_read_status_rejects_later_format(tmp_path):
    files.write_json(tmp_path / "status.json", STATUS_DOCUMENT | {"format_version": 3})
    with pytest.raises(DataError, match="has format 3"):
        read_status(tmp_path / "status.json")


def test_write_status_stores_messages_as_text(tmp_path):
    message = Message("example", t"{2} volumes")
    write_status(tmp_path / "status.json", ProcessingStatus(reason=message).model_copy(update={"notes": [message]}))
    actual = read_status(tmp_path / "status.json")
    assert actual.reason == "2 volumes"
    assert actual.notes == ["2 volumes"]


def test_orphan_record_round_trips_under_explicit_keys(tmp_path):
    orphaned_scans = {("sub-01", "ses-1", "dwi")}
    write_orphan_record(tmp_path, "sub-01", orphaned_scans)
    expected = {"format_version": 1, "scans": [{"session_id": "ses-1", "modality": "dwi"}]}
    assert files.read_json(tmp_path / "sub-01/sub-01_desc-orphaned_status.json") == expected
    assert read_orphan_record(tmp_path, ["sub-*"]) == orphaned_scans
