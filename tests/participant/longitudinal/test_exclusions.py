"""The reasons to omit a session's change from rates."""

import pytest

from bids_app.dataset.status import ProcessingStatus
from bids_app.participant.longitudinal.exclusions import DUPLICATE_SCAN_CODE, get_rate_exclusion_reason


def build_status(checksums):
    inputs = {f"run-{index}_T1w.nii.gz": checksum for index, checksum in enumerate(checksums)}
    return ProcessingStatus(inputs=inputs | {"T1w.json": "a sidecar that all sessions share"})


@pytest.mark.parametrize(
    ("checksums", "expected_code"),
    [
        (["a", "b"], DUPLICATE_SCAN_CODE),
        (["b"], DUPLICATE_SCAN_CODE),
        (["c", "a"], DUPLICATE_SCAN_CODE),
        (["c", "d"], None),
    ],
)
def test_session_with_any_copied_run_is_duplicate(checksums, expected_code):
    statuses = {"ses-1": build_status(["a", "b"]), "ses-2": build_status(checksums)}
    reason = get_rate_exclusion_reason("ses-2", "ses-1", statuses)
    assert (reason and reason.code) == expected_code
