import numpy as np
import pytest

from bids_app.core.errors import DataError
from bids_app.dataset import files
from tests.support.input_tables import load_table_study, simulate_input_tables

TIVS = np.random.default_rng(0).normal(1.5e6, 1e5, 24).round()


def test_one_error_lists_all_issues_by_participant_and_column(tmp_path):
    participants, features = simulate_input_tables()
    participants.loc[0, "age"] = 1954
    participants.loc[1, "age"] = 0
    participants.loc[2, "sex"] = "1"
    participants["tiv"] = [1.5e6] * 23 + [-999]
    features.iloc[3, 1:] *= 1000
    features.loc[4, "roi2"] = -999
    features.loc[5, "roi3"] /= 1000
    features.iloc[7, 1:] = features.iloc[6, 1:]
    features = features.assign(dx=participants["group"].eq("PD") * 1, record_id=range(24))
    features["score"] = 1 + features["dx"] + np.arange(24) / 1e4
    files.write_table(tmp_path / "phenotype/trial.tsv", participants[["participant_id"]][8:9].assign(group="placebo"))

    with pytest.raises(DataError) as error_info:
        load_table_study(tmp_path, participants, features)

    expected_terms = [
        ("age", "sub-001 (1954), sub-002 (0)"),
        ("sex", "sub-003"),
        ("other units", "sub-004"),
        ("roi2", "sub-005 (-999)"),
        ("roi3", "sub-006"),
        ("twice", "sub-008 (as sub-007)"),
        ("disagree", "sub-009"),
        ("tiv", "sub-024"),
        ("column dx", "diagnosis"),
        ("column score", "diagnosis"),
        ("record_id", "diagnosis"),
    ]
    lines = str(error_info.value).splitlines()[1:]
    match_counts = [sum(all(term in line for term in terms) for line in lines) for terms in expected_terms]
    assert match_counts == [1] * len(lines)


@pytest.fixture(scope="module")
def study_with_non_features(tmp_path_factory):
    """A study without sub-001 in participants.tsv and sub-024 in features.tsv, and with an accepted outlier."""
    bids_directory = tmp_path_factory.mktemp("non_features")
    rng = np.random.default_rng(0)
    participants, features = simulate_input_tables()
    features = features.rename(columns={"participant_id": "PTID"}).assign(
        eTIV=rng.normal(1.5e6, 1e5, 24).round(),
        SurfaceHoles=rng.poisson(40, 24),
        months=(12 * participants["age"]).round(),
        row=rng.permutation(24),
        male=[0, 1] * 12,
    )
    features.loc[20, "roi0"] *= 100
    files.write_table(bids_directory / "phenotype/clinic.tsv", participants[["participant_id", "group"]])
    return load_table_study(
        bids_directory, participants[1:], features[:-1], id_column="ptid", accept=["roi0"], dry_run=True
    )


def test_non_feature_columns_are_excluded(study_with_non_features):
    assert list(study_with_non_features.records.feature_tables["features"]) == [f"roi{index}" for index in range(8)]


def test_notes_give_reason_for_each_excluded_column(study_with_non_features):
    reasons = {
        name: note.parameters["reason"]
        for note in study_with_non_features.notes
        if getattr(note, "code", None) == "columns_excluded"
        for name in note.parameters["column_names"]
    }
    assert reasons["row"].code == "column_is_index"
    assert reasons["months"].code == "column_is_copy"
    assert reasons["months"].parameters == {"variable": "age"}


def test_tiv_column_of_features_table_becomes_covariate(study_with_non_features):
    actual = study_with_non_features.records.get_variable_table(["tiv"], ())["tiv"]
    assert actual.tolist() == TIVS[1:-1].tolist()


def test_omitted_participants_are_reported(study_with_non_features):
    assert study_with_non_features.unlisted_ids == ["sub-001"]
    assert any("without data: sub-024" in str(note) for note in study_with_non_features.notes)


def test_column_summary_gives_roles_levels_and_type_reason(study_with_non_features):
    expected = "sex: covariate, balanced, in Table 1; categorical, with levels F (11), M (11) (by its name); 0 of 22"
    assert any(expected in line for line in study_with_non_features.column_summaries)


def test_features_table_without_selected_participants_gives_note(tmp_path):
    participants, features = simulate_input_tables()
    files.write_table(tmp_path / "patients.tsv", features[12:])
    paths = [tmp_path / "features.tsv", tmp_path / "patients.tsv"]
    study = load_table_study(tmp_path, participants, features, features_table=paths, groups=["control"])
    assert "participants_without_row" in [getattr(note, "code", None) for note in study.notes]


def test_integer_codes_are_levels_unless_sidecar_gives_units(tmp_path):
    participants, features = simulate_input_tables()
    participants = participants.assign(coil=[1, 2, 3] * 8, dose=[1, 2, 3] * 8, rig=range(24), sex=[1, 2] * 12, age=780)
    sidecar = {
        "dose": {"Units": "mg"},
        "rig": {"Levels": dict.fromkeys(map(str, range(24)), "")},
        "sex": {"Levels": {"1": "female", "2": {"Description": "male"}}},
        "age": {"Units": "months"},
    }
    files.write_json(tmp_path / "participants.json", sidecar)
    covariates = ["coil", "dose", "rig", "sex", "age"]

    study = load_table_study(tmp_path, participants, features, covariates=covariates)

    assert study.records.get_variable_table(covariates, ()).iloc[1].tolist() == ["2", 2.0, "1", "M", 65.0]


def test_accepting_column_named_none_keeps_issues_without_column(tmp_path):
    participants, features = simulate_input_tables()
    features.iloc[7, 1:] = features.iloc[6, 1:]
    with pytest.raises(DataError, match="sub-008"):
        load_table_study(tmp_path, participants, features, accept=["none"])
