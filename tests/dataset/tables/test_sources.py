"""Metadata tables and their sidecars."""

import pytest

from bids_app.dataset import files
from bids_app.dataset.tables.rows import read_visit_rows
from bids_app.dataset.tables.sources import MetadataSource, read_column_descriptions


@pytest.mark.parametrize(
    ("units", "expected_years"), [("years (days / 365.25)", 66), ("months, not years", 5.5), ("", 66)]
)
def test_age_is_converted_from_first_unit_in_sidecar(tmp_path, units, expected_years):
    files.write_text(tmp_path / "participants.tsv", "participant_id\tage\nsub-1\t66\n")
    files.write_json(tmp_path / "participants.json", {"age": {"Units": units}})
    rows = read_visit_rows(tmp_path / "participants.tsv")
    descriptions = read_column_descriptions(tmp_path / "participants.json")
    table, _ = MetadataSource("participants.tsv", [(rows, descriptions)]).build_table()
    assert table["age"].item() == pytest.approx(expected_years)
