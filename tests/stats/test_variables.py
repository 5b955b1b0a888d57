import pytest

from bids_app.stats.variables import DummyCoding


@pytest.mark.parametrize(
    ("name", "expected"), [("age", {}), ("sex", {"M": 1}), ("site", {"A": 2, "B": 3, "C": 4}), ("absent", {})]
)
def test_get_level_columns_returns_indices_of_coded_levels(name, expected):
    coding = DummyCoding({"age": [], "sex": ["F", "M"], "site": ["A", "B", "C"], "site: distance": []})
    assert coding.get_level_columns(name) == expected
