"""DataFrames as features tables, and `~` in paths."""

import tomllib

import pandas as pd
import pytest

import parkscan
from bids_app.dataset import files
from parkscan.data_frames import format_feature_table
from tests.api.test_validation import make_uniform_image
from tests.support.input_tables import simulate_input_tables

pytestmark = pytest.mark.usefixtures("disabled_rendering")


@pytest.fixture
def features(tmp_path, monkeypatch):
    """A features table with 17 digits, for the dataset `~/bids`."""
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    participants, features = simulate_input_tables()
    files.write_table(tmp_path / "bids/participants.tsv", participants)
    return features.assign(roi0=features["roi0"] / 7)


def run_group(**options):
    return parkscan.group("~/bids", "~/out", analyses=["compare"], nprocs=1, **options)


def assert_same_tables(actual, expected):
    assert actual.tables.keys() == expected.tables.keys() != set()
    for name, table in expected.tables.items():
        pd.testing.assert_frame_equal(actual.tables[name], table, check_exact=True)


def test_data_frame_gives_results_of_file_and_repeatable_settings(tmp_path, features):
    features.to_csv(tmp_path / "features.tsv", sep="\t", index=False)
    expected = run_group(features_table="~/features.tsv", analysis_name="file")
    assert_same_tables(run_group(features_table=features.set_index("participant_id")), expected)
    settings = tomllib.loads((tmp_path / "out/group/main/settings.toml").read_text())
    assert [path.startswith(str(tmp_path / "out")) for path in settings["features_table"]] == [True]
    assert_same_tables(run_group(config="~/out/group/main/settings.toml"), expected)

    options = {"model": "~/out/group/main/model", "participant_label": "001"}
    actual = parkscan.predict("~/bids", "~/new", features_table={"regions": features}, **options)
    expected = parkscan.predict("~/bids", "~/new_file", features_table="~/features.tsv", **options)
    pd.testing.assert_frame_equal(actual.predictions, expected.predictions)
    assert not (tmp_path / "~").exists()


@pytest.mark.parametrize(
    "set_index",
    [
        lambda table: table.set_axis([7, 3]),
        lambda table: table.set_axis(["x", "y"]),
        lambda table: table.set_index("participant_id", drop=False),
        lambda table: table.set_index("participant_id").rename_axis(None),
        lambda table: table.set_index(["participant_id", "session_id"]),
        lambda table: table.set_index(["participant_id", "session_id"]).rename_axis([None, None]),
    ],
)
def test_ids_may_be_in_columns_or_index(set_index):
    table = pd.DataFrame({"participant_id": ["sub-1", "sub-2"], "session_id": "ses-1", "pons": [1 / 3, None]})
    expected = b"participant_id\tsession_id\tpons\nsub-1\tses-1\t0.3333333333333333\nsub-2\tses-1\tn/a\n"
    assert format_feature_table("features", set_index(table), None) == expected


@pytest.mark.parametrize(
    ("build_argument", "expected_message"),
    [
        (lambda table: table.assign(roi1=table["roi1"].mask(table.index == 4, -999)), "missing value, for sub-005"),
        (lambda table: table.drop(columns="participant_id"), "has no participant_id column"),
        (lambda table: [table, table], "pass a dict"),
        (lambda table: {"../x": table}, "expected a name"),
        (lambda table: pd.concat({"left": table}, axis=1), "2 levels of columns"),
    ],
)
def test_invalid_data_frame_is_rejected_and_not_stored(tmp_path, features, build_argument, expected_message):
    with pytest.raises(parkscan.ParkscanError, match=expected_message):
        run_group(features_table=build_argument(features))
    assert not (tmp_path / "out").exists()


def test_dry_run_stores_no_data_frame(tmp_path, features):
    result = run_group(features_table=[features[1:]], dry_run=True)
    assert any("sub-001" in note for note in result.notes)
    assert not (tmp_path / "out").exists()


@pytest.mark.usefixtures("features")
def test_gradient_path_expands_home(tmp_path):
    with pytest.raises(parkscan.ParkscanError, match=f"{tmp_path}/dwi.bval does not exist"):
        parkscan.measure_dwi(make_uniform_image((20, 20, 20, 8)), "~/dwi.bval", "~/dwi.bvec")
