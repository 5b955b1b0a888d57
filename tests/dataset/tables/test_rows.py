import pytest

from bids_app.core.errors import DataError
from bids_app.dataset.tables.rows import build_id_column_patterns, parse_feature_columns, read_visit_rows

VALID_TSV = "participant_id\tsession_id\ta\tb\nsub-01\tses-1\t1.5\tn/a\nsub-1\tses-1\t2\t3\n"


def parse_table_text(directory, text):
    path = directory / "features.tsv"
    path.write_bytes(text.encode())
    rows = read_visit_rows(path, build_id_column_patterns(None, prefer_id_column=True))
    table, _, issues = parse_feature_columns(rows)
    return table, rows.issues + issues


@pytest.mark.parametrize(
    "text",
    [
        pytest.param("\ufeff" + VALID_TSV.replace("\n", "\r\n"), id="byte-order-mark-and-crlf"),
        pytest.param(VALID_TSV.replace("\n", "\t\t\n\n").replace("\t2", "\t 2 "), id="white-space"),
        pytest.param(VALID_TSV.replace("\t", ";").replace(".", ",").replace("n/a", "#NV"), id="german-csv"),
        pytest.param("My study, exported\n\n" + VALID_TSV.replace("\t", ",").replace("n/a", "."), id="title"),
        pytest.param(
            VALID_TSV.replace("sub-", "")
            .replace("ses-", "")
            .replace("participant_id", "Participant_ID")
            .replace("n/a", ""),
            id="ids-without-prefix",
        ),
        pytest.param(VALID_TSV + "SUB-1\tses-1\t2\t3\nTotal\t\t5.5\t6\n", id="duplicate-and-total-rows"),
        pytest.param(VALID_TSV.replace("\tb\n", "\tb\n\t\tmm3\tmm3\n").replace("\t2\t", "\t\uff12\t"), id="units-row"),
        pytest.param(
            VALID_TSV.replace("\tb\n", "\tb\tnote\n")
            .replace("n/a\n", 'n/a\t"fine,\nreally"\n')
            .replace("3\n", "3\tseen 2x\n"),
            id="multiline-text-column",
        ),
        pytest.param(
            "Measure:volume\ta\tb\nsub-1_ses-1.long.sub-1/\t2\t3\nsub-1\t7\t7\nsub-01_ses-1\t1.5\tnan\n",
            id="freesurfer",
        ),
        pytest.param("subject,a,b\nsub-1_ses-1_T1w,2,3\nsub-01_ses-1_run-1_T1w,1.5,#DIV/0!\n", id="synthseg"),
    ],
)
def test_format_variants_give_same_table(tmp_path, text):
    actual, issues = parse_table_text(tmp_path, text)
    expected = {("sub-01", "ses-1"): {"a": 1.5, "b": 0}, ("sub-1", "ses-1"): {"a": 2, "b": 3}}
    assert actual.fillna(0).to_dict("index") == expected
    assert not issues


@pytest.mark.parametrize(
    ("text", "expected_code", "expected_parameters"),
    [
        (VALID_TSV.replace("\t3", "\t1,307"), "ambiguous_decimal_separator", {"column_name": "b"}),
        (VALID_TSV.replace("1.5", "inf"), "cell_not_numeric", {"column_name": "a"}),
        (VALID_TSV + "sub-1\tses-1\t2\t4\n", "conflicting_duplicate_rows", {"column_names": ["b"]}),
        (VALID_TSV + "sub-2\tses-1\t1\t2\t3\n", "ragged_row", {"line_number": 4, "cell_count": 5}),
        (VALID_TSV + "sub-2\tses-1\t1\n", "ragged_row", {"line_number": 4, "cell_count": 3}),
    ],
)
def test_invalid_row_gives_issue(tmp_path, text, expected_code, expected_parameters):
    _, (issue,) = parse_table_text(tmp_path, text)
    assert issue.message.code == expected_code
    assert {name: issue.message.parameters[name] for name in expected_parameters} == expected_parameters


@pytest.mark.parametrize(
    ("text", "expected_error"),
    [
        (VALID_TSV.replace("\t", ";").replace("\n", "\tx\n"), "both tabs and"),
        (VALID_TSV.replace("\tb\n", "\tA\n"), "two columns"),
        (VALID_TSV.replace("participant_id", "who"), "--id-column"),
        (VALID_TSV.replace("n/a", '"').replace("3", '"'), "line 2: a quotation mark"),
    ],
)
def test_invalid_file_raises_data_error(tmp_path, text, expected_error):
    with pytest.raises(DataError, match=expected_error):
        parse_table_text(tmp_path, text)
