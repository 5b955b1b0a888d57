import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bids_app.core.errors import DataError
from bids_app.dataset import files
from tests.support.input_tables import load_table_study, simulate_input_tables

WORKBOOK = "xlsx"  # drawn in place of a delimiter
ID_FORMATTERS = [str, lambda full_id: full_id.removeprefix("sub-"), str.upper, lambda full_id: f"{full_id}_T1w"]


def to_unpadded_integer(participant_id):
    return int(participant_id.removeprefix("sub-"))


def join_study_tables(study):
    records = study.records
    variables = records.get_variable_table(["age", "sex"], ())
    return pd.concat([records.visits, variables, records.feature_tables["features"].sort_index(axis=1)], axis=1)


def write_in_random_format(path, table, draw):
    """Write `table` in a drawn format, and return whether its rows have a valid number of cells."""
    delimiter = draw(st.sampled_from(["\t", ",", ";", WORKBOOK]))
    decimal_separator = draw(st.sampled_from(".,"))
    if delimiter == WORKBOOK:
        with path.open("wb") as file:
            table.to_excel(file, index=False, engine="openpyxl")
        return True
    encoding = draw(st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]))
    line_terminator = draw(st.sampled_from(["\n", "\r\n"]))
    text = table.to_csv(sep=delimiter, decimal=decimal_separator, index=False, lineterminator=line_terminator)
    omits_quotes = delimiter == decimal_separator and draw(st.booleans())
    path.write_bytes((text.replace('"', "") if omits_quotes else text).encode(encoding))
    return not omits_quotes


@given(st.data())
def test_any_file_format_gives_same_study_or_data_error(tmp_path_factory, data):
    bids_directory = tmp_path_factory.mktemp("formats")
    participants, features = simulate_input_tables()
    id_formatters = [*ID_FORMATTERS, to_unpadded_integer]
    is_valid = True
    for name, table in (("participants", participants), ("features", features)):
        format_id = data.draw(st.sampled_from(id_formatters))
        if format_id is to_unpadded_integer:
            id_formatters = ID_FORMATTERS  # one table must keep the leading zeros
        table = table.assign(participant_id=table["participant_id"].map(format_id), remark="früh")
        table = table.loc[data.draw(st.permutations(range(24))), data.draw(st.permutations(list(table)))]
        is_valid &= write_in_random_format(bids_directory / f"{name}.tsv", table, data.draw)

    if not is_valid:
        with pytest.raises(DataError, match="cells under a header"):
            load_table_study(bids_directory)
        return
    actual = join_study_tables(load_table_study(bids_directory)).droplevel(1)
    expected = participants.merge(features).set_index("participant_id")
    pd.testing.assert_frame_equal(actual[expected.columns], expected, check_exact=True)


def simulate_redcap_export():
    """Return long-format participants and features tables with two sessions, two years apart."""
    participants, features = simulate_input_tables()
    baseline = participants.assign(redcap_event_name="initial_arm_1", acq_time="14.03.2020", updrs=range(10, 34))
    follow_up = participants[["participant_id"]].assign(redcap_event_name="followup_arm_1", acq_time="14.03.2022")
    return (
        pd.concat([follow_up, baseline]).rename(columns={"participant_id": "record_id"}),
        pd.concat([features.assign(session_id="initial"), features.assign(session_id="FollowUp")]),
    )


@pytest.fixture(scope="module")
def redcap_records(tmp_path_factory):
    bids_directory = tmp_path_factory.mktemp("redcap")
    files.write_table(bids_directory / "sessionless.tsv", simulate_input_tables()[1])
    paths = [bids_directory / "features.tsv", bids_directory / "sessionless.tsv"]
    return load_table_study(
        bids_directory, *simulate_redcap_export(), clinical_scores=["updrs"], features_table=paths
    ).records


@pytest.fixture(scope="module")
def patient_visits(redcap_records):
    variables = redcap_records.get_variable_table(["sex", "age", "updrs"], ())
    return redcap_records.visits.join(variables).loc["sub-013"].sort_values("order")


def test_constant_columns_fill_follow_up_visit(patient_visits):
    assert patient_visits[["group", "sex"]].to_numpy().tolist() == [["PD", "F"]] * 2


def test_age_advances_with_acquisition_time(patient_visits):
    assert patient_visits["years"].iloc[1] == pytest.approx(2, abs=0.01)
    assert patient_visits["age"].diff().iloc[1] == pytest.approx(2, abs=0.01)


def test_clinical_score_does_not_fill_follow_up_visit(patient_visits):
    assert patient_visits["updrs"].fillna(0).tolist() == [22, 0]


def test_features_without_session_belong_to_baseline(redcap_records):
    assert set(redcap_records.feature_tables["sessionless"].index.get_level_values(1)) == {"ses-initial"}


def test_ambiguous_session_order_is_rejected(tmp_path):
    participants, features = simulate_redcap_export()
    with pytest.raises(DataError, match="cannot determine the order of the sessions"):
        load_table_study(tmp_path, participants.drop(columns="acq_time"), features)


def test_sessions_and_scans_tables_give_times_and_ages(tmp_path):
    participants, features = simulate_input_tables()
    files.write_text(tmp_path / "sub-001/sub-001_sessions.tsv", "session_id\tage\nses-x\t62\nses-y\t60.5\n")
    for label, acquisition_time in (("x", "2021-01-01T09:00:00"), ("y", "2020-01-01T17:00:00")):
        text = f"filename\tacq_time\nanat/sub-002_ses-{label}_T1w.nii.gz\t{acquisition_time}\n"
        files.write_text(tmp_path / f"sub-002/ses-{label}/sub-002_ses-{label}_scans.tsv", text)
    features = pd.concat([features[:2].assign(session_id="x"), features.assign(session_id="y")])

    actual = join_study_tables(load_table_study(tmp_path, participants.assign(age=70), features))[:4]

    expected = [[1, 1.5, 62], [0, 0, 60.5], [1, 1, 71], [0, 0, 70]]
    np.testing.assert_allclose(actual[["order", "years", "age"]], expected, atol=0.01)
