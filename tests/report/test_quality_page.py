"""The rows that the review page exports when a reviewer undoes a decision."""

import pytest

from bids_app.report.qc_status import ScanQcSummary
from bids_app.report.quality_page import ReviewDecision, ScanReviewEntry, render_qc_review_page
from tests.support.reports import download_override_rows
from tools.browser import open_monitored_page

UNDECIDED = ReviewDecision("", "")
EXCLUDED = ReviewDecision("excluded", "")
SCAN_IDS = {"participant_id": "sub-01", "session_id": "ses-1", "modality": "anat"}
PARTICIPANT_IDS = SCAN_IDS | {"session_id": "", "modality": ""}
WITHDRAWAL_ROW = ["sub-01", "ses-1", "anat", "flagged", "n/a"]
PARTICIPANT_ROW = ["sub-01", "n/a", "n/a", "excluded", "n/a"]


def export_rows_after_undo(browser, directory, override_rows, applied_decision, inherited_decision):
    """Render a review page of one scan, undo its decision, and return the rows of the saved file."""
    entry = ScanReviewEntry(
        participant="sub-01",
        has_page=False,
        qc_summary=ScanQcSummary("ses-1", "anat", applied_decision.qc, "", []),
        input_digest="digest",
        images=[],
        metric_rows=[],
        notes=[],
        applied_decision=applied_decision,
        inherited_decision=inherited_decision,
    )
    page_path = directory / "quality.html"
    page_path.write_text(render_qc_review_page("main", [entry], override_rows, False, {"anat": ""}), encoding="utf-8")
    with open_monitored_page(browser) as (page, errors):
        page.goto(page_path.as_uri())
        page.keyboard.press("u")
        rows = download_override_rows(page, directory / "saved.tsv")
        assert errors == []
    return rows


@pytest.mark.parametrize("qc_status", ["ok", "excluded"])
def test_undo_of_stored_row_without_comment_exports_withdrawal(browser, tmp_path, qc_status):
    override_rows = [SCAN_IDS | {"qc": qc_status}]
    actual = export_rows_after_undo(browser, tmp_path, override_rows, ReviewDecision(qc_status, ""), UNDECIDED)
    assert actual == [WITHDRAWAL_ROW]


def test_withdrawal_does_not_copy_inherited_status(browser, tmp_path):
    override_rows = [PARTICIPANT_IDS | {"qc": "excluded"}, SCAN_IDS | {"qc": "ok"}]
    actual = export_rows_after_undo(browser, tmp_path, override_rows, ReviewDecision("ok", ""), EXCLUDED)
    assert actual == [PARTICIPANT_ROW, WITHDRAWAL_ROW]


def test_undo_of_inherited_decision_exports_no_new_row(browser, tmp_path):
    actual = export_rows_after_undo(browser, tmp_path, [PARTICIPANT_IDS | {"qc": "excluded"}], EXCLUDED, EXCLUDED)
    assert actual == [PARTICIPANT_ROW]
