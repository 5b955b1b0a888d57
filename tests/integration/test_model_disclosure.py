"""Reconstructions that recover a participant from a model of 0.2.0 must fail on a model saved now."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import linalg

from bids_app.group.prediction.model import SavedModel
from bids_app.group.prediction.storage import read_model
from bids_app.stats.norms.model import ControlNorms
from tests.support.scans import run_parkscan

GROUP_SIZE = 40
CONTROL_ID = "sub-003"
OTHER_CONTROL_ID = "sub-004"
PATIENT_ID = "sub-050"
RELATIVE_SD = 0.07


@pytest.fixture
def participants() -> pd.DataFrame:
    generator = np.random.default_rng(0)
    index = pd.Index([f"sub-{number:03}" for number in range(2 * GROUP_SIZE)], name="participant_id")
    columns = {
        "group": np.repeat(["control", "PSP"], GROUP_SIZE),
        "age": generator.normal(67, 6, len(index)).round(1),
        "sex": generator.choice(["F", "M"], len(index)),
        "site": np.tile(["north", "south"], GROUP_SIZE),
    }
    return pd.DataFrame(columns, index)


@pytest.fixture
def features(participants: pd.DataFrame) -> pd.DataFrame:
    generator = np.random.default_rng(1)
    severity = np.where(participants["group"] == "PSP", generator.uniform(0.1, 0.3, len(participants)), 0)
    values = 1000 * (generator.normal(1, RELATIVE_SD, (len(participants), 6)) - severity[:, None])
    return pd.DataFrame(values.round(3), participants.index, list("abcdef"))


def train_model(
    directory: Path, participants: pd.DataFrame, tables: dict[str, pd.DataFrame], *options: str
) -> SavedModel:
    (directory / "study").mkdir()
    (directory / "study/dataset_description.json").write_text('{"Name": "simulated", "BIDSVersion": "1.10.0"}')
    for name, table in {"participants": participants, **tables}.items():
        table.to_csv(directory / f"study/{name}.tsv", sep="\t", na_rep="n/a")
    paths = [directory / f"study/{name}.tsv" for name in tables]
    arguments = ["--features-table", *paths, "--analyses", "compare", "--permutations", 0, "--nprocs", 1, *options]
    assert run_parkscan(directory / "study", directory / "results", "group", *arguments) == 0
    return read_model(directory / "results/group/main/model")[0]


def predict_participant(directory: Path, participant_id: str) -> pd.Series:
    arguments = [
        "--model",
        directory / "results/group/main/model",
        "--features-table",
        directory / "study/features.tsv",
    ]
    arguments += ["--participant-label", participant_id]
    assert run_parkscan(directory / "study", directory / "scores", "predict", *arguments) == 0
    return pd.read_csv(directory / "scores/predictions.tsv", sep="\t", index_col=0).loc[participant_id]


def get_norms(model: SavedModel, name: str = "features") -> ControlNorms:
    norms = model.blocks[name].norms
    assert norms is not None
    return norms


def compute_gram_matrix(norms: ControlNorms, feature_index: int) -> np.ndarray:
    inverse = norms.inverse_gram_matrices[norms.pattern_indices[feature_index]]
    is_site = np.zeros(len(inverse))
    if len(norms.coding.levels.get("site", [])) > 2:  # the centred columns of the sites then sum to zero
        is_site[1 : len(norms.coding.column_names) + 1] = [
            name.startswith("site: ") for name in norms.coding.column_names
        ]
    basis = linalg.null_space(is_site[None])
    return basis @ np.linalg.pinv(basis.T @ inverse @ basis, rtol=1e-13, hermitian=True) @ basis.T


def reconstruct_weighted_means(norms: ControlNorms) -> np.ndarray:
    """Return (term, feature): the controls' means, weighted by each uncentred term and then by its complement."""
    columns = []
    for index, coefficients in enumerate(norms.coefficients):
        gram = compute_gram_matrix(norms, index)
        uncentred = np.column_stack([norms.covariate_means, np.eye(len(gram) - 1)])
        weights = np.vstack([uncentred, np.eye(len(gram))[0] - uncentred]) @ gram
        with np.errstate(divide="ignore", invalid="ignore"):
            columns.append(weights @ coefficients / weights[:, 0])
    return np.column_stack(columns)


def is_recovered(candidates: np.ndarray, expected: pd.Series) -> bool:
    return bool(np.isclose(np.atleast_2d(candidates), expected.to_numpy(float), rtol=1e-4).all(axis=1).any())


@pytest.mark.parametrize("rare_ids", [[CONTROL_ID], [CONTROL_ID, OTHER_CONTROL_ID]])
@pytest.mark.parametrize(("common", "rare"), [("right", "ambidextrous"), (0.0, 37.5)])
def test_norms_hide_controls_with_rare_covariate_value(tmp_path, participants, features, rare_ids, common, rare):
    participants["exposure"] = common
    participants.loc[rare_ids, "exposure"] = rare
    participants.loc[participants.index[-10:], "exposure"] = rare
    model = train_model(tmp_path, participants, {"features": features}, "--covariates", "age", "sex", "exposure")
    assert not is_recovered(reconstruct_weighted_means(get_norms(model)), features.loc[rare_ids].mean())


def test_norms_hide_control_with_only_nonzero_dose(tmp_path, participants, features):
    participants["dose"] = 0.0
    participants.loc[participants.index[-10:], "dose"] = np.linspace(5.5, 80, 10)
    participants.loc[CONTROL_ID, "dose"] = 37.5
    model = train_model(tmp_path, participants, {"features": features}, "--covariates", "age", "dose")
    assert not is_recovered(reconstruct_weighted_means(get_norms(model)), features.loc[CONTROL_ID])


def test_norms_hide_age_of_only_control_at_site(tmp_path, participants, features):
    participants.loc[[CONTROL_ID, *participants.index[-10:]], "site"] = "west"
    norms = get_norms(train_model(tmp_path, participants, {"features": features}))
    gram = compute_gram_matrix(norms, 0)
    age_index = norms.coding.column_names.index("age")
    sums = gram[1:, age_index + 1] + norms.covariate_means[age_index] * GROUP_SIZE * norms.covariate_means
    assert not np.isclose(sums, participants.loc[CONTROL_ID, "age"], atol=0.01).any()


def test_predict_scores_only_control_at_site(tmp_path, participants, features):
    participants.loc[CONTROL_ID, "site"] = "west"
    train_model(tmp_path, participants, {"features": features}, "--analyses", "classify")
    prediction = predict_participant(tmp_path, CONTROL_ID)
    expected = (features.loc[CONTROL_ID] / 1000 - 1) / RELATIVE_SD
    np.testing.assert_allclose(prediction.filter(like="z_").to_numpy(float), expected, atol=0.7)
    assert prediction["predicted_group"] == "control"


@pytest.mark.parametrize("control_count", [0, 10])
def test_classifier_has_no_shift_for_site_with_one_patient(tmp_path, participants, features, control_count):
    participants.loc[[PATIENT_ID, *participants.index[:control_count]], "site"] = "west"
    features.loc[PATIENT_ID] -= 300
    model = train_model(tmp_path, participants, {"features": features}, "--analyses", "classify")
    (classifier,) = model.components["classify"].classifiers
    for adjustment in (
        classifier.members[0].pair_models[0].adjustment,
        classifier.novelty_detector.distance_model.adjustment,
    ):
        assert np.abs(adjustment.site_shifts.mean(axis=1)).max() < 20


def test_gram_matrices_hide_only_control_with_missing_value(tmp_path, participants, features):
    features.loc[CONTROL_ID, "b"] = np.nan
    norms = get_norms(train_model(tmp_path, participants, {"features": features}))
    terms = (compute_gram_matrix(norms, 0) - compute_gram_matrix(norms, 1))[0, 1:] + norms.covariate_means
    assert terms[norms.coding.column_names.index("age")] != pytest.approx(participants.loc[CONTROL_ID, "age"], abs=0.05)


def test_pooled_gram_matrix_preserves_z_scores(tmp_path, participants, features):
    features.loc[CONTROL_ID, "b"] = np.nan
    train_model(tmp_path, participants, {"features": features})
    expected = pd.read_csv(tmp_path / "results/group/main/norms/z_scores.tsv", sep="\t", index_col=0).filter(like="z_")
    actual = predict_participant(tmp_path, PATIENT_ID)[expected.columns]
    np.testing.assert_allclose(actual.to_numpy(float), expected.loc[PATIENT_ID], rtol=0.01)


def test_norms_hide_value_observed_in_one_control(tmp_path, participants, features):
    features.loc[features.index[:GROUP_SIZE].drop(CONTROL_ID), "b"] = np.nan
    norms = get_norms(train_model(tmp_path, participants, {"features": features}))
    assert norms.coefficients[1, 0] != pytest.approx(features.loc[CONTROL_ID, "b"], rel=0.01)


def test_norms_hide_value_observed_in_one_control_of_level(tmp_path, participants, features):
    participants["handedness"] = np.tile(["right"] * 3 + ["left"] + ["right"] * 4, 10)
    features.loc[features.index[11:GROUP_SIZE:8], "b"] = np.nan
    model = train_model(tmp_path, participants, {"features": features}, "--covariates", "handedness")
    centres = get_norms(model).predict_distribution([{"handedness": "left"}]).centres
    assert not is_recovered(centres[0, 1], features.loc[CONTROL_ID, ["b"]])


def test_means_hide_value_that_norms_omit_as_outlier(tmp_path, participants, features):
    features.loc[CONTROL_ID, "b"] *= 0.3
    model = train_model(
        tmp_path, participants[:GROUP_SIZE], {"features": features[:GROUP_SIZE]}, "--covariates", "none"
    )
    total = GROUP_SIZE * model.blocks["features"].distribution.centre[1]
    actual = total - (GROUP_SIZE - 1) * get_norms(model).coefficients[1, 0]
    assert not is_recovered(actual, features.loc[CONTROL_ID, ["b"]])
    assert get_norms(model).sds[1] == pytest.approx(1000 * RELATIVE_SD, rel=0.3)


def test_norms_hide_only_nonzero_value(tmp_path, participants, features):
    features.loc[features.index[:GROUP_SIZE].drop(CONTROL_ID), "b"] = 0
    norms = get_norms(train_model(tmp_path, participants, {"features": features}))
    candidates = [norms.log_offsets[1], norms.to_measurement_scale(norms.coefficients[:, 0])[1]]
    assert not is_recovered(np.array(candidates)[:, None], features.loc[CONTROL_ID, ["b"]])


def test_means_hide_only_participant_of_group(tmp_path, participants, features):
    participants.loc[PATIENT_ID, "group"] = "MSA"
    model = train_model(tmp_path, participants, {"features": features}, "--covariates", "age", "--analyses", "classify")
    classifier_means = model.components["classify"].classifiers[0].members[0].pair_models[0].adjustment.feature_means
    difference = len(features) * model.blocks["features"].distribution.centre - (len(features) - 1) * classifier_means
    assert not is_recovered(difference, features.loc[PATIENT_ID])


def test_means_hide_only_control_without_second_table(tmp_path, participants, features):
    second = (features + np.random.default_rng(2).normal(0, 70, features.shape)).add_prefix("second_").drop(CONTROL_ID)
    model = train_model(tmp_path, participants, {"features": features, "second": second})
    first_age, second_age = (get_norms(model, name).covariate_means[0] for name in ("features", "second"))
    age = GROUP_SIZE * first_age - (GROUP_SIZE - 1) * second_age
    assert age != pytest.approx(participants.loc[CONTROL_ID, "age"], abs=0.05)


def test_ranges_hide_extreme_covariate_values(tmp_path, participants, features):
    participants["tiv"] = np.random.default_rng(2).normal(1500, 120, len(participants)).round(2)
    low, high = train_model(tmp_path, participants, {"features": features}).variable_ranges["tiv"]
    extremes = np.array([3 * low + high, 3 * high + low]) / 4
    assert not np.isin(extremes.round(2), participants["tiv"]).any()
    assert low < participants["tiv"].min() < participants["tiv"].max() < high


@pytest.mark.parametrize("analysis", ["stage", "subtype --max-subtypes 1"])
def test_progression_norms_hide_only_control_at_site(tmp_path, participants, features, analysis):
    participants.loc[[CONTROL_ID, *participants.index[-10:]], "site"] = "west"
    model = train_model(
        tmp_path, participants, {"features": features}, "--covariates", "site", "--analyses", *analysis.split()
    )
    (component,) = model.components.values()
    saved = component.models["PSP"]
    adjustment = saved.model.scaler.adjustment
    terms = saved.coding.encode_row({"site": "west"}) - adjustment.covariate_means
    expected = features.loc[CONTROL_ID].iloc[saved.column_indices]
    assert not is_recovered(adjustment.feature_means + terms @ adjustment.slopes, expected)


def test_staging_grid_hides_extreme_values(tmp_path, participants, features):
    model = train_model(tmp_path, participants, {"features": features}, "--covariates", "none", "--analyses", "stage")
    staging = model.components["stage"].models["PSP"].model
    extremes = (staging.mixtures.grid[:, -1] - 1) / staging.scaler.scale + staging.scaler.adjustment.feature_means
    assert not is_recovered(extremes, features.min().iloc[model.components["stage"].models["PSP"].column_indices])
