import pytest

from bids_app.dataset import files
from bids_app.dataset.layout import VisitId
from bids_app.dataset.session_order import read_session_orders

LABEL_ORDER = ("ses-a", "ses-b")


def read_order(directory, text_by_path):
    """Write a dataset with the sessions `LABEL_ORDER`, and return their order in a run that selects only the first."""
    for session_id in LABEL_ORDER:
        files.write_text(directory / f"bids/sub-01/{session_id}/anat/sub-01_{session_id}_T1w.nii.gz", session_id)
    for path, text in ({"participants.tsv": "participant_id\nsub-01\n"} | text_by_path).items():
        files.write_text(directory / "bids" / path, text)
    orders = read_session_orders(directory / "bids", directory / "out", [VisitId("sub-01", "ses-a")])
    return orders.get("sub-01", LABEL_ORDER)


@pytest.mark.parametrize(
    "text_by_path",
    [
        {"sub-01/sub-01_sessions.tsv": "session_id\tacq_time\nses-a\t2021-01-05\nses-b\t2020-01-05\n"},
        {"sub-01/sub-01_sessions.tsv": "session_id\tage\nses-a\t61.5\nses-b\t60.2\n"},
        {"sub-01/sub-01_sessions.tsv": "session_id\tage\tdays_from_baseline\nses-a\t61.5\t0\nses-b\t60.2\t1\n"},
        {"phenotype/visits.tsv": "participant_id\tsession_id\tdays_from_baseline\n1\ta\t400\n1\tb\t0\n"},
        {
            f"sub-01/{name}/sub-01_{name}_scans.tsv": f"filename\tacq_time\nanat/sub-01_{name}_T1w.nii.gz\t{date}\n"
            for name, date in (("ses-a", "2021-01-05T10:00:00"), ("ses-b", "2020-01-05T10:00:00"))
        },
    ],
)
def test_times_overrule_labels(tmp_path, text_by_path):
    assert read_order(tmp_path, text_by_path) == ("ses-b", "ses-a")


@pytest.mark.parametrize(
    "text_by_path",
    [
        {},
        {"sub-01/sub-01_sessions.tsv": "session_id\tacq_time\nses-a\tn/a\nses-b\t2020-01-05\n"},
        {"sub-01/sub-01_sessions.tsv": "session_id\tacq_time\nses-a\tlast spring\nses-b\t2020-01-05\n"},
        {"sub-01/sub-01_sessions.tsv": "session_id\tacq_time\nses-a\t2020-01-05\nses-b\t1900-01-01\n"},
        {"phenotype/visits.tsv": ""},
        {"participants.json": "{"},
    ],
)
def test_labels_give_order_without_valid_times(tmp_path, text_by_path):
    assert read_order(tmp_path, text_by_path) == LABEL_ORDER


def test_other_participants_labels_resolve_day_and_month(tmp_path):
    expected = ("ses-05032020", "ses-01022021")
    for participant_id, session_ids in {"sub-01": expected, "sub-02": ("ses-25032020", "ses-25032021")}.items():
        for session_id in session_ids:
            (tmp_path / "bids" / participant_id / session_id / "anat").mkdir(parents=True)
    orders = read_session_orders(tmp_path / "bids", tmp_path / "out", [VisitId("sub-01", expected[0])])
    assert orders == {"sub-01": expected}
