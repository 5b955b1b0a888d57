import pytest

from bids_app.dataset.tables.timeline import SessionTimeline


@pytest.mark.parametrize(
    "labels", [["screening", "bl", "w6", "m6", "y1"], ["pre", "post"], ["test", "retest"], ["2", "10"]]
)
def test_sessions_are_ordered_by_phase_and_number(labels):
    timeline = SessionTimeline.from_sessions(labels[::-1], labels, {})
    assert timeline.sessions == labels
    assert timeline.is_order_certain


@pytest.mark.parametrize("labels", [["a", "b"], ["mri1", "pet2"]])
def test_order_of_unrelated_labels_is_uncertain(labels):
    assert not SessionTimeline.from_sessions(labels, labels, {}).is_order_certain
