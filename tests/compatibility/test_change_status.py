"""A change status of 0.2.0, which has no `reason_codes`, still marks a duplicate scan."""

from bids_app.dataset import files
from bids_app.dataset.status import read_status
from bids_app.participant.longitudinal.exclusions import DUPLICATE_SCAN_CODE

FORMAT_2_NOTES = [
    "From ses-1 to ses-2, the T1w is a copy of that of ses-1, so this is left out of rates.",
    "From ses-1 to ses-3, the scanner or protocol changed (EchoTime), so this is left out of rates.",
]


def test_read_status_derives_duplicate_code_from_format_2_note(tmp_path):
    files.write_json(tmp_path / "status.json", {"format_version": 2, "notes": FORMAT_2_NOTES})
    assert read_status(tmp_path / "status.json").reason_codes == {"ses-2": DUPLICATE_SCAN_CODE}


def test_read_status_prefers_stored_codes_to_notes(tmp_path):
    files.write_json(tmp_path / "status.json", {"format_version": 2, "notes": FORMAT_2_NOTES, "reason_codes": {}})
    assert read_status(tmp_path / "status.json").reason_codes == {}
