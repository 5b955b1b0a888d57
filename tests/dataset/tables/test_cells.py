import pytest

from bids_app.dataset.tables.cells import parse_dates, parse_numbers
from tests.support.input_tables import build_text_column


def test_parse_numbers_infers_decimal_separator_from_column():
    actual, _ = parse_numbers(build_text_column("a", "1.306,5", "2.424", "857,5", "1 200"))
    assert actual.tolist() == [1306.5, 2424, 857.5, 1200]


def test_parse_numbers_accepts_capped_age():
    actual, _ = parse_numbers(build_text_column("age", "89+", "2.297", "-"))
    assert actual.tolist()[:2] == [89, 2.297]


@pytest.mark.parametrize(
    "cells",
    [["2020-03-04", "2020/03/14"], ["4.3.2020", "14.03.20"], ["3/4/2020", "3/14/2020"], ["4 Mar 2020", "43904"]],
)
def test_parse_dates_accepts_unambiguous_formats(cells):
    actual, _ = parse_dates(build_text_column("acq_time", *cells))
    assert actual.tolist() == [18325, 18335]


def test_parse_dates_reports_ambiguous_and_invalid_dates():
    _, issues = parse_dates(build_text_column("acq_time", "03/04/2020", "March", "2020-03-04"))
    assert [issue.message.code for issue in issues] == ["ambiguous_date", "cell_not_date"]
