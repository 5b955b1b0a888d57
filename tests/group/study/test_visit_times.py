"""The times of visits from each source, and their plausibility check."""

import numpy as np
import pandas as pd
import pytest

import parkscan
from bids_app.core.errors import DataError
from bids_app.dataset import files
from tests.support.input_tables import load_table_study, simulate_input_tables

VISIT_COLUMNS = ["participant_id", "session_id"]
YEARLY_LOG_CHANGE = -0.02
REJECTION_CODES = {"visit_times_replaced", "visit_times_unusable"}


def simulate_visits(days=(0, 365, 730)):
    """Return a row for each visit of 24 participants, with its true `days`, `true_date`, `true_age` and features."""
    rng = np.random.default_rng(1)
    participants, features = simulate_input_tables()
    start_dates = pd.Timestamp("2015-01-01") + pd.to_timedelta(rng.integers(900, size=len(participants)), "D")
    schedule = pd.DataFrame({"number": range(len(days)), "days": days})
    visits = participants.merge(features).assign(start_date=start_dates).merge(schedule, "cross")
    years = visits["days"] / 365.25
    values = visits.filter(like="roi")
    visits[values.columns] = values * np.exp(
        rng.normal(YEARLY_LOG_CHANGE * years.to_numpy()[:, None], 0.003, values.shape)
    )
    return visits.assign(
        session_id="ses-" + (visits["number"] + 1).astype(str),
        true_date=visits["start_date"] + pd.to_timedelta(visits["days"], "D"),
        true_age=(visits["age"] + years).round(2),
    )


def write_study(directory, visits, feature_columns=None, **session_columns):
    """Write `visits` as a dataset, with `session_columns` in phenotype/ and `feature_columns` in features.tsv."""
    files.write_table(directory / "participants.tsv", visits[["participant_id", "group", "sex"]].drop_duplicates())
    files.write_table(directory / "phenotype/visits.tsv", visits[VISIT_COLUMNS].assign(**session_columns))
    features = visits[VISIT_COLUMNS].join(visits.filter(like="roi")).assign(**feature_columns or {})
    files.write_table(directory / "features.tsv", features)
    return directory


def run_group(directory, *analyses, **options):
    options |= {"features_table": directory / "features.tsv", "analyses": analyses, "nprocs": 1}
    return parkscan.group(directory, directory / "derivatives/out", **options)


def get_years(study, visits):
    return study.records.visits.loc[pd.MultiIndex.from_frame(visits[VISIT_COLUMNS]), "years"].to_numpy()


def list_rejections(study):
    return [note for note in study.notes if note.code in REJECTION_CODES]


def assert_true_times(study, visits, tolerance=0.011):
    np.testing.assert_allclose(get_years(study, visits), visits["days"] / 365.25, atol=tolerance)


def format_constant_dates(visits):
    return [f"1925-01-01T{hour:02}:00:00" for hour in np.random.default_rng(0).integers(8, 18, len(visits))]


WRONG_TIMES = {
    "constant_date": lambda visits: {"acq_time": format_constant_dates(visits)},
    "visit_numbers": lambda visits: {"days_from_baseline": visits["number"]},
    "months": lambda visits: {"days_from_baseline": visits["days"] / 30.44},
    "hours": lambda visits: {"days_from_baseline": visits["days"] * 24},
    "age_in_days": lambda visits: {"days_from_baseline": visits["true_age"] * 365.25},
    "epoch": lambda visits: {"date": visits["true_date"].mask(visits["number"] == 1, pd.Timestamp("1970-01-01"))},
    "weeks": lambda visits: {"days_from_baseline": visits["days"] / 7},
}


@pytest.mark.parametrize("is_in_features", [False, True])
@pytest.mark.parametrize("fault", WRONG_TIMES)
def test_ages_replace_implausible_times(tmp_path, fault, is_in_features):
    visits = simulate_visits()
    columns = WRONG_TIMES[fault](visits) | {"age": visits["true_age"]}
    write_study(tmp_path, visits, **{"feature_columns": columns} if is_in_features else columns)
    study = load_table_study(tmp_path)
    assert_true_times(study, visits)
    (note,) = list_rejections(study)
    assert (note.code, len(note.parameters["locations"])) == ("visit_times_replaced", 24)


def test_whole_ages_replace_visit_numbers(tmp_path):
    """Any one participant could have had a birthday between the two days, but not all of them."""
    visits = simulate_visits((0, 365))
    write_study(tmp_path, visits, days_from_baseline=visits["number"], age=visits["age"] // 1 + visits["number"])
    assert_true_times(load_table_study(tmp_path), visits)


def test_ages_replace_one_mistyped_date(tmp_path):
    visits = simulate_visits()
    dates = visits["true_date"].mask(visits.index == 4, visits["true_date"] + pd.DateOffset(years=4))
    study = load_table_study(write_study(tmp_path, visits, acq_time=dates, age=visits["true_age"]))
    assert_true_times(study, visits)
    assert [len(note.parameters["locations"]) for note in list_rejections(study)] == [1]


@pytest.mark.parametrize("error_years", [-9, 4])
def test_dates_outweigh_one_mistyped_age(tmp_path, error_years):
    visits = simulate_visits()
    ages = visits["true_age"] + error_years * (visits.index == 5)
    study = load_table_study(write_study(tmp_path, visits, acq_time=visits["true_date"], age=ages))
    assert_true_times(study, visits)
    assert [note.parameters["reason"].code for note in list_rejections(study)] == ["visit_ages_contradict_times"]


@pytest.mark.parametrize(
    "compute_ages",
    [
        pytest.param(lambda visits: visits["true_age"] // 1, id="whole"),
        pytest.param(lambda visits: visits["true_age"].mask(visits.index < 24, visits["true_age"] // 1), id="mixed"),
        pytest.param(lambda visits: visits["true_age"] // 5 * 5 + 2.5, id="binned"),
        pytest.param(lambda visits: (visits["true_age"] + 22).clip(upper=89), id="capped"),
        pytest.param(lambda visits: visits["age"], id="copied"),
    ],
)
def test_imprecise_ages_do_not_replace_true_dates(tmp_path, compute_ages):
    visits = simulate_visits((0, 100, 1200))
    study = load_table_study(write_study(tmp_path, visits, acq_time=visits["true_date"], age=compute_ages(visits)))
    assert_true_times(study, visits, 1e-9)
    assert list_rejections(study) == []


@pytest.mark.parametrize(
    ("fault", "expected"), [("constant_date", "sub-001 ("), ("visit_numbers", "(1, 1 days)"), ("months", "11.99 days")]
)
def test_short_intervals_without_ages_give_no_rates(tmp_path, fault, expected):
    visits = simulate_visits()
    write_study(tmp_path, visits, **WRONG_TIMES[fault](visits))
    assert np.isnan(get_years(load_table_study(tmp_path), visits)[visits["number"] > 0]).all()
    with pytest.raises(DataError) as error_info:
        run_group(tmp_path, "change")
    assert expected in str(error_info.value)


def test_months_of_long_study_are_not_taken_for_days(tmp_path):
    visits = simulate_visits(range(0, 3000, 730))
    study = load_table_study(write_study(tmp_path, visits, **WRONG_TIMES["months"](visits)))
    assert not study.records.visits["years"].any()


@pytest.mark.parametrize("fault", ["epoch", "age_in_days"])
def test_impossible_intervals_without_ages_are_rejected(tmp_path, fault):
    visits = simulate_visits()
    with pytest.raises(DataError, match=r"implausibly long for sub-001 \(.* days\)"):
        load_table_study(write_study(tmp_path, visits, **WRONG_TIMES[fault](visits)))


def test_whole_ages_do_not_time_half_year_intervals(tmp_path):
    visits = simulate_visits((0, 183))
    study = load_table_study(write_study(tmp_path, visits, age=visits["true_age"] // 1))
    assert not study.records.visits["years"].any()
    assert [note.parameters["reason"].code for note in list_rejections(study)] == ["visit_ages_too_coarse"]


@pytest.mark.usefixtures("disabled_rendering")
def test_retest_study_runs_other_analyses(tmp_path):
    visits = simulate_visits((0, 60))
    ages = visits["age"] // 1 + visits["number"] * (visits.index < 8)  # four have a birthday between the visits
    result = run_group(write_study(tmp_path, visits, acq_time=visits["true_date"], age=ages), "compare", "change")
    assert {name.partition("/")[0] for name in result.tables} & {"comparison", "change"} == {"comparison"}
    assert any("sub-001 (60 days)" in note for note in result.notes)


def test_accept_keeps_short_intervals(tmp_path):
    visits = simulate_visits((0, 42))
    write_study(tmp_path, visits, days_from_baseline=visits["days"])
    assert_true_times(load_table_study(tmp_path, accept=["days_from_baseline"]), visits, 1e-9)
    result = run_group(tmp_path, "change", accept=["days_from_baseline"], dry_run=True)
    assert not any("days" in note for note in result.notes)


def test_change_of_site_leaves_no_rate_from_retest_visits(tmp_path):
    visits = simulate_visits((0, 1, 365))
    write_study(tmp_path, visits, days_from_baseline=visits["days"], site=np.where(visits["days"] > 1, "new", "old"))
    with pytest.raises(DataError, match="no follow-up that can be used"):
        run_group(tmp_path, "change")


@pytest.mark.usefixtures("disabled_rendering")
def test_visits_on_one_day_count_at_one_time(tmp_path):
    visits = simulate_visits((0, 0, 365)).assign(session_id=lambda table: np.take(list("abc"), table["number"]))
    visits["session_id"] = "ses-" + visits["session_id"]
    times = visits["true_date"] + pd.to_timedelta(3 * (visits.index == 1), "h")
    write_study(tmp_path, visits, acq_time=times)
    assert_true_times(load_table_study(tmp_path), visits, 1e-9)
    rates = run_group(tmp_path, "change").tables["change/rates"]
    assert (rates["n"] == 12).all()
    assert rates["rate"].mean() == pytest.approx(np.expm1(YEARLY_LOG_CHANGE), abs=0.001)


def test_participant_with_only_same_day_visits_keeps_both(tmp_path):
    visits = simulate_visits((0, 365))
    visits.loc[:1, ["days", "session_id"]] = [[0, "ses-a"], [0, "ses-b"]]
    assert_true_times(load_table_study(write_study(tmp_path, visits, days_from_baseline=visits["days"])), visits)


@pytest.mark.parametrize(
    "date_format", ["%Y%m%d", "%Y-%m-%d", "MR%Y%m%dT0930", "%Y%m%d093000", "%d%m%Y", "%m%d%Y", "%d%b%Y", "%Y%B%d"]
)
def test_session_labels_give_dates(tmp_path, date_format):
    visits = simulate_visits()
    visits["session_id"] = "ses-" + visits["true_date"].dt.strftime(date_format)
    assert_true_times(load_table_study(write_study(tmp_path, visits)), visits, 1e-9)


def test_labels_with_ambiguous_day_and_month_need_other_times(tmp_path):
    visits = simulate_visits((0, 365))
    visits["session_id"] = np.take(["ses-03042016", "ses-02052017"], visits["number"])
    with pytest.raises(DataError, match="which is the day and which the month"):
        load_table_study(write_study(tmp_path, visits))
    assert_true_times(load_table_study(write_study(tmp_path, visits, age=visits["true_age"])), visits)


def test_labels_with_two_digit_years_give_no_dates(tmp_path):
    visits = simulate_visits()
    visits["session_id"] = "ses-" + visits["true_date"].dt.strftime("%y%m%d")
    assert load_table_study(write_study(tmp_path, visits)).records.visits["years"].isna().all()


def test_features_table_gives_dates(tmp_path):
    visits = simulate_visits()
    assert_true_times(load_table_study(write_study(tmp_path, visits, {"Scan Date": visits["true_date"]})), visits, 1e-9)


@pytest.mark.usefixtures("disabled_rendering")
def test_predict_level_orders_visits_by_ages_if_dates_are_constant(tmp_path):
    visits = simulate_visits()
    visits["session_id"] = np.take(["ses-c", "ses-b", "ses-a"], visits["number"])
    write_study(tmp_path, visits, acq_time=format_constant_dates(visits), age=visits["true_age"])
    model = run_group(tmp_path, "compare").model
    result = parkscan.predict(
        tmp_path,
        tmp_path / "derivatives/new",
        model=model,
        features_table=tmp_path / "features.tsv",
        participant_label="001",
    )
    assert result.predictions.sort_values("order")["session_id"].tolist() == ["ses-c", "ses-b", "ses-a"]
