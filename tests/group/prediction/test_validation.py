import pytest

from bids_app.group.prediction.validation import _is_different_coding


@pytest.mark.parametrize(
    ("variable", "levels", "training_levels", "expected"),
    [
        ("sex", {"1", "2"}, {"0", "1"}, True),
        ("sex", {"f", "m"}, {"0", "1"}, True),
        ("sex", {"f", "x"}, {"f", "m"}, False),
        ("coil", {"2", "3"}, {"1", "2"}, True),
        ("coil", {"1", "2", "3"}, {"1", "2"}, False),
        ("hand", {"l", "r"}, {"left", "right"}, True),
        ("maker", {"philips"}, {"ge", "siemens"}, False),
        ("site", {"3", "4"}, {"1", "2"}, False),
    ],
)
def test_different_coding_is_distinguished_from_new_level(variable, levels, training_levels, expected):
    assert _is_different_coding(variable, levels, training_levels) == expected
