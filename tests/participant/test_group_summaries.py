"""The stored format of `group/<name>/people/<participant_id>.json`."""

import pytest

from bids_app.dataset import files
from bids_app.participant.group_summaries import read_participant_summaries, write_participant_summaries
from bids_app.report.group_summary import ParticipantGroupSummary, ReferenceRangeRow
from bids_app.report.qc_status import ScanQcSummary

SUMMARY = ParticipantGroupSummary(
    input_digest="0123",
    qc_summaries=[
        ScanQcSummary(
            session="ses-1", modality="anat", qc_status="flagged", usage_text="It was used.", reasons=["Blurred."]
        )
    ],
    reference_rows={
        "ses-1": [
            ReferenceRangeRow(
                name="pons (mm³)",
                phrase="the pons",
                unit="mm³",
                value="9",
                reference_range="12 to 16",
                z_score=-4.5,
                deviation_text="smaller",
            )
        ]
    },
    has_controls=True,
    previous_participant=None,
    next_participant="sub-02",
)
UNVERSIONED_CONTENT = {  # as parkscan 0.2.0 wrote it
    "made_from": "0123",
    "verdicts": [
        {"session": "ses-1", "modality": "anat", "outcome": "flagged", "use": "It was used.", "reasons": ["Blurred."]}
    ],
    "readings": {
        "ses-1": [
            {
                "name": "pons (mm³)",
                "phrase": "the pons",
                "unit": "mm³",
                "value": "9",
                "usual": "12 to 16",
                "z": -4.5,
                "departure": "smaller",
            }
        ]
    },
    "has_controls": True,
    "previous": None,
    "following": "sub-02",
}
RELATIVE_PATH = "group/main/people/sub-01.json"


def test_write_summaries_stores_explicit_keys_and_version(tmp_path):
    write_participant_summaries(tmp_path / "group/main", {"sub-01": SUMMARY})
    assert files.read_json(tmp_path / RELATIVE_PATH) == UNVERSIONED_CONTENT | {
        "format_version": 2,
        "change_digest": None,
    }


@pytest.mark.parametrize("version_field", [{}, {"format_version": 2}])
def test_read_summaries_accepts_format_2(tmp_path, version_field):
    files.write_json(tmp_path / RELATIVE_PATH, UNVERSIONED_CONTENT | version_field)
    assert read_participant_summaries(tmp_path, "sub-01") == {"main": SUMMARY}


@pytest.mark.parametrize(
    "invalid_fields", [{"format_version": 3}, {"verdicts": [{}]}, {"readings": 1}, {"made_from": 1}]
)
def test_read_summaries_skips_unknown_or_damaged_file(tmp_path, invalid_fields):
    files.write_json(tmp_path / RELATIVE_PATH, UNVERSIONED_CONTENT | invalid_fields)
    assert read_participant_summaries(tmp_path, "sub-01") == {}
