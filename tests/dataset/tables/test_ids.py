import pytest

from bids_app.dataset.tables.ids import parse_visit_key, resolve_canonical_ids


@pytest.mark.parametrize("cell", ["data/sub-07/ses-2/", "07_ses-2_T1w.nii.gz"])
def test_parse_visit_key_accepts_paths(cell):
    assert parse_visit_key(cell) == ("sub-07", "ses-2")


def test_resolve_canonical_ids_prefers_zero_padding():
    canonical_visits, issues = resolve_canonical_ids([[], [("sub-1", "ses-1")], [("sub-001", "ses-01")]])
    assert set(canonical_visits.values()) == {("sub-001", "ses-01")}
    assert not issues


def test_resolve_canonical_ids_accepts_exact_match_among_similar_ids():
    _, issues = resolve_canonical_ids([[], [("sub-1", ""), ("sub-01", "")], [("sub-1", "")]])
    assert not issues


def test_resolve_canonical_ids_reports_ambiguous_match():
    _, issues = resolve_canonical_ids([[], [("sub-1", ""), ("sub-01", "")], [("sub-001", "")]])
    assert {issue.message.code for issue in issues} == {"ambiguous_id_match"}
