import pytest

from bids_app.core.errors import DataError
from bids_app.dataset.tables.cells import parse_numbers
from bids_app.dataset.tables.issues import raise_if_issues
from tests.support.input_tables import build_text_column


def test_raise_if_issues_lists_visits_of_equal_messages_on_one_line():
    _, issues = parse_numbers(build_text_column("dose", "low", "1", "high"))
    with pytest.raises(DataError, match=r"^column dose .* sub-000 \('low'\), sub-002 \('high'\);"):
        raise_if_issues(issues)


@pytest.mark.parametrize("column_name", ["{who}", "{LOCATIONS}", "<locations>"])
def test_raise_if_issues_does_not_substitute_in_user_text(column_name):
    _, issues = parse_numbers(build_text_column(column_name, "low"))
    with pytest.raises(DataError) as error_info:
        raise_if_issues(issues)
    assert f"column {column_name} " in str(error_info.value)
