from bids_app.dataset.tables.columns import normalise_levels
from tests.support.input_tables import build_text_column


def test_normalise_levels_maps_sex_to_initials():
    actual = normalise_levels(build_text_column("sex", "M", "m", "male", "Female"))
    assert actual.tolist() == ["M", "M", "M", "F"]


def test_normalise_levels_merges_case_and_zero_decimals():
    actual = normalise_levels(build_text_column("group", "PSP", "psp", "PSP", "1", "1.0"))
    assert actual.tolist() == ["PSP"] * 3 + ["1"] * 2
