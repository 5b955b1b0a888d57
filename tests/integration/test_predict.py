"""The predict level with a model of a feature table, through the command line."""

import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from bids_app.cli.slurm import main as slurm_main
from bids_app.dataset import files
from bids_app.group.analyses.classify.component import NOVELTY_WARNING
from bids_app.group.prediction import preparation
from bids_app.group.prediction.storage import compute_content_checksum, read_model
from tests.conftest import read_tsv
from tests.support.feature_study import GROUPS, train_feature_model, write_feature_study
from tests.support.scans import run_parkscan


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    options = ["--analyses", "classify", "stage", "--biomarkers", "f1", "f2", "f3", "f4"]
    return train_feature_model(tmp_path_factory.mktemp("trained"), 40, *options)


def run_predict(model_directory, bids_directory, output_directory, *options):
    inputs = ["--model", model_directory, "--features-table", *bids_directory.glob("???.tsv")]
    return run_parkscan(bids_directory, output_directory, "predict", *inputs, *options)


def compute_predictions(model_directory, bids_directory, output_directory, *options):
    assert run_predict(model_directory, bids_directory, output_directory, *options) == 0
    return read_tsv(output_directory / "predictions.tsv")


def read_warning_codes(output_directory, participant_ids):
    """Return the codes of the warnings about the only visit of each of `participant_ids`."""
    paths = [output_directory / f"{label}/{label}_predictions.json" for label in participant_ids]
    return [{warning["code"] for warning in files.read_json(path)["Warnings"][""]} for path in paths]


@pytest.fixture(scope="module")
def output_directory(model_directory, tmp_path_factory):
    """The predictions for 20 participants per group from the training distribution, whose dataset is in `../bids`."""
    directory = tmp_path_factory.mktemp("scored")
    bids_directory = write_feature_study(directory / "bids", 1, 20, "new")
    assert run_predict(model_directory, bids_directory, directory / "out") == 0
    return directory / "out"


@pytest.fixture(scope="module")
def predictions(output_directory):
    return read_tsv(output_directory / "predictions.tsv")


def test_predictions_start_with_ids_and_probabilities(predictions):
    probability_columns = [f"probability_{group}" for group in GROUPS]
    assert list(predictions)[:6] == ["participant_id", "session_id", "predicted_group", *probability_columns]


def test_probabilities_sum_to_one(predictions):
    np.testing.assert_allclose(predictions.filter(like="probability_").sum(axis=1), 1, atol=1e-5)


def test_stages_separate_patients_from_controls(predictions):
    assert predictions["stage_PSP"][:20].mean() < 0.6 < 2 < predictions["stage_PSP"][40:].mean()


def test_z_scores_recover_simulated_effect(predictions):
    assert abs(predictions["z_old_f0"][:20].mean()) < 0.7 < 1.8 < predictions["z_old_f0"][20:40].mean()


def test_few_participants_from_training_distribution_have_warnings(output_directory, predictions):
    codes = read_warning_codes(output_directory, predictions["participant_id"])
    assert sum(bool(visit_codes - {NOVELTY_WARNING.code}) for visit_codes in codes) <= 4


def test_external_validation_reports_accuracy(output_directory, predictions):
    accuracy = read_tsv(output_directory / "predictions_validation.tsv").iloc[0]
    assert accuracy["value"] == pytest.approx(np.mean(predictions["predicted_group"] == predictions["group"]))
    assert accuracy["value"] > 0.75
    assert accuracy["n"] == 60


def test_sheet_states_equal_priors(output_directory):
    assert "equally common" in (output_directory / "sub-new000.html").read_text()


def test_separate_jobs_give_same_rows_as_one_job(model_directory, output_directory, tmp_path):
    for label in ("new041", "new007"):
        options = ["--participant-label", label]
        assert run_predict(model_directory, output_directory.with_name("bids"), tmp_path / "out", *options) == 0
    lines = (output_directory / "predictions.tsv").read_text().splitlines()
    assert (tmp_path / "out/predictions.tsv").read_text().splitlines() == [lines[0], lines[8], lines[42]]


@pytest.fixture(scope="module")
def outlier_output_directory(model_directory, tmp_path_factory):
    """The predictions for six participants without a diagnosis, of whom the first five each have one defect."""
    directory = tmp_path_factory.mktemp("outliers")
    bids_directory = write_feature_study(directory / "bids", 1, 2, "new")
    participants = read_tsv(bids_directory / "participants.tsv")
    participants.loc[0, "age"] = 20
    participants.loc[1, "age"] = np.nan
    participants.loc[2, "sex"] = "X"
    features = read_tsv(bids_directory / "new.tsv")
    features.iloc[3, 1:] *= 3
    features.iloc[4, 1:6] = np.nan
    files.write_table(bids_directory / "participants.tsv", participants.drop(columns="group"))
    files.write_table(bids_directory / "new.tsv", features)
    assert run_predict(model_directory, bids_directory, directory / "out") == 0
    return directory / "out"


@pytest.mark.parametrize(
    ("row", "expected"),
    list(
        enumerate(["age 20 is outside", "age is unknown", "sex X was not", "unlike the training data", "no classifier"])
    ),
)
def test_outlier_has_warning(outlier_output_directory, row, expected):
    assert expected in read_tsv(outlier_output_directory / "predictions.tsv")["warnings"][row]


def test_only_visit_with_too_few_features_is_unclassified(outlier_output_directory):
    predicted_groups = read_tsv(outlier_output_directory / "predictions.tsv")["predicted_group"]
    assert predicted_groups.isna().tolist() == [False] * 4 + [True, False]


def test_dataset_without_diagnoses_has_no_validation(outlier_output_directory):
    assert not (outlier_output_directory / "predictions_validation.tsv").exists()


def test_training_rows_with_extra_column_are_excluded_from_validation(model_directory, tmp_path):
    bids_directory = shutil.copytree(model_directory.parents[3] / "bids", tmp_path / "bids")
    files.write_table(bids_directory / "old.tsv", read_tsv(bids_directory / "old.tsv").assign(extra=1.5))
    options = ["--participant-label", "old000", "old050"]
    actual = compute_predictions(model_directory, bids_directory, tmp_path / "out", *options)
    assert actual["in_training"].tolist() == [1, 1]
    assert not (tmp_path / "out/predictions_validation.tsv").exists()


def test_predict_rejects_other_codings_and_units(model_directory, tmp_path, capsys):
    bids_directory = write_feature_study(tmp_path / "bids", 1, 1, "new")
    features = read_tsv(bids_directory / "new.tsv")
    features.iloc[0, 1:] *= 1000
    features.loc[1, "f6"] = -999
    files.write_table(bids_directory / "new.tsv", features)
    participants = read_tsv(bids_directory / "participants.tsv")
    files.write_table(bids_directory / "participants.tsv", participants.assign(sex=[1, 2, 1]))
    assert run_predict(model_directory, bids_directory, tmp_path / "out") == 65
    stderr = capsys.readouterr().err
    for expected in ("sex is not coded as", "sub-new000 (", "other units", "sub-new001 (-999)"):
        assert expected in stderr
    assert not (tmp_path / "out").exists()


@pytest.fixture(scope="module")
def small_run_directory(model_directory, tmp_path_factory):
    """A directory with a dataset of six participants in `bids`, and their predictions in `out`."""
    directory = tmp_path_factory.mktemp("small")
    bids_directory = write_feature_study(directory / "bids", 1, 2, "new")
    assert run_predict(model_directory, bids_directory, directory / "out") == 0
    return directory


@pytest.fixture
def edited_run_directory(small_run_directory, tmp_path):
    """A copy in which sub-new001 has another diagnosis, sub-new002 another value, and sub-new005 is removed."""
    directory = shutil.copytree(small_run_directory, tmp_path / "run")
    participants = read_tsv(directory / "bids/participants.tsv")
    participants.loc[1, "group"] = "Parkinson"
    files.write_table(directory / "bids/participants.tsv", participants[:-1])
    features = read_tsv(directory / "bids/new.tsv")
    features.loc[2, "f0"] = 7
    files.write_table(directory / "bids/new.tsv", features)
    return directory


def list_submitted_participants(capsys, model_directory, directory, *options):
    inputs = ["--model", model_directory, "--features-table", directory / "bids/new.tsv"]
    arguments = [directory / "bids", directory / "out", "predict", *inputs, "--dry-run", *options]
    assert slurm_main.main(list(map(str, arguments))) == 0
    return re.findall(r"sub-new\d+", capsys.readouterr().out)


def test_slurm_skips_up_to_date_predictions(model_directory, small_run_directory, capsys):
    assert list_submitted_participants(capsys, model_directory, small_run_directory) == []


def test_slurm_resubmits_participants_with_changed_inputs(model_directory, edited_run_directory, tmp_path, capsys):
    overrides_path = tmp_path / "qc.tsv"
    overrides_path.write_text("participant_id\tqc\nsub-new003\texcluded\n")
    actual = list_submitted_participants(
        capsys, model_directory, edited_run_directory, "--qc-overrides", overrides_path
    )
    assert actual == ["sub-new001", "sub-new002", "sub-new003"]


def test_rerun_merges_current_participants_and_diagnoses(model_directory, edited_run_directory, capsys):
    directories = (edited_run_directory / "bids", edited_run_directory / "out")
    actual = compute_predictions(model_directory, *directories, "--participant-label", "new001")
    assert actual["participant_id"].tolist() == [f"sub-new{index:03}" for index in range(5)]
    expected_warning = "Parkinson, is none of the model's (control, =PD, PSP): 1 of 5 people (sub-new001)"
    assert expected_warning in capsys.readouterr().err


def test_validation_omits_group_without_classifier(model_directory, tmp_path, monkeypatch):
    """A group that was too small to classify is in the model's groups, but in no classifier's."""
    model, fingerprint = read_model(model_directory)
    model_with_msa = replace(model, groups=[*model.groups, "MSA"])
    monkeypatch.setattr(preparation, "read_model", lambda _: (model_with_msa, fingerprint))
    bids_directory = write_feature_study(tmp_path / "bids", 1, 2, "new")
    participants = read_tsv(bids_directory / "participants.tsv")
    participants.loc[0, "group"] = "MSA"
    files.write_table(bids_directory / "participants.tsv", participants)
    assert run_predict(model_directory, bids_directory, tmp_path / "out") == 0
    sensitivities = read_tsv(tmp_path / "out/predictions_validation.tsv").query("measure == 'sensitivity'")
    assert sensitivities["n"].tolist() == [1, 2, 2]


def test_disorder_absent_from_training_gets_novelty_warning(model_directory, tmp_path):
    bids_directory = write_feature_study(tmp_path / "bids", 2, 20, "new")
    features = read_tsv(bids_directory / "new.tsv")
    features.loc[:19, ["f5", "f6"]] += [3, -3]
    files.write_table(bids_directory / "new.tsv", features)
    assert run_predict(model_directory, bids_directory, tmp_path / "out") == 0
    codes = read_warning_codes(tmp_path / "out", features["participant_id"])
    is_novel = np.array([NOVELTY_WARNING.code in visit_codes for visit_codes in codes])
    assert is_novel[20:].mean() <= 0.15 < 0.7 <= is_novel[:20].mean()


@pytest.fixture(scope="module")
def new_site_directory(tmp_path_factory):
    """A dataset of 15 participants per group, with a site offset in most features."""
    bids_directory = write_feature_study(tmp_path_factory.mktemp("new_site") / "bids", 3, 15, "new")
    features = read_tsv(bids_directory / "new.tsv")
    features.iloc[:, 1:] += [6, -3, 0, 2, -2, 1, 0, -1]
    files.write_table(bids_directory / "new.tsv", features)
    return bids_directory


@pytest.fixture(scope="module")
def corrected_predictions(model_directory, new_site_directory):
    output_directory = new_site_directory.with_name("corrected")
    return compute_predictions(model_directory, new_site_directory, output_directory, "--local-controls", "Control")


def test_local_controls_remove_site_offset(model_directory, new_site_directory, corrected_predictions, tmp_path):
    uncorrected = compute_predictions(model_directory, new_site_directory, tmp_path / "out")
    corrected = corrected_predictions
    assert (uncorrected["predicted_group"][:15] == "control").mean() < 0.2
    assert (corrected["predicted_group"][:15] == "control").mean() > 0.7
    assert np.mean(corrected["predicted_group"] == corrected["group"]) > 0.75
    assert abs(corrected["z_old_f0"][:15].mean()) < 0.4 < 2 < uncorrected["z_old_f0"][:15].mean()


def test_sheet_states_number_of_local_controls(corrected_predictions, new_site_directory):
    page = (new_site_directory.with_name("corrected") / "sub-new040.html").read_text()
    assert "by 15 local controls" in page


def test_local_controls_are_independent_of_participant_label(
    model_directory, new_site_directory, corrected_predictions, tmp_path
):
    options = ["--local-controls", "Control", "--participant-label", "new040"]
    actual = compute_predictions(model_directory, new_site_directory, tmp_path / "out", *options)
    expected = corrected_predictions[40:41].reset_index(drop=True)
    pd.testing.assert_frame_equal(actual.filter(regex="^(prob|z_)"), expected.filter(regex="^(prob|z_)"))


def test_local_controls_reject_unknown_label(model_directory, new_site_directory, tmp_path, capsys):
    assert run_predict(model_directory, new_site_directory, tmp_path / "out", "--local-controls", "HC") == 65
    assert "the dataset's groups are" in capsys.readouterr().err


def test_too_few_local_controls_give_warning(model_directory, tmp_path):
    bids_directory = write_feature_study(tmp_path / "bids", 3, 4, "new")
    actual = compute_predictions(model_directory, bids_directory, tmp_path / "out", "--local-controls", "control")
    assert actual["warnings"].str.contains("offsets were not set").all()


def update_model_document(model_directory, **changes):
    """Replace top-level keys of model.json, and update its checksum to match."""
    document = files.read_json(model_directory / "model.json") | changes
    files.write_json(model_directory / "model.json", document | {"content_sha256": compute_content_checksum(document)})


class UnpicklingMarker:
    """An object that creates the file `path` when it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def remove_arrays(model_directory):
    (model_directory / "arrays.npz").unlink()


def truncate_arrays(model_directory):
    (model_directory / "arrays.npz").write_bytes(b"PK")


def pickle_arrays(model_directory):
    arrays_path = model_directory / "arrays.npz"
    marker = UnpicklingMarker(model_directory / "unpickled")
    np.savez(arrays_path, **{f"a{index}": np.array([marker]) for index in range(200)})
    update_model_document(model_directory, arrays_sha256=files.hash_file(arrays_path))


def set_future_format(model_directory):
    update_model_document(model_directory, format_version=99)


def clear_classifier(model_directory):
    update_model_document(model_directory, components={"classify": {"classifiers": [{}]}})


def add_unknown_feature_set(model_directory):
    blocks = files.read_json(model_directory / "model.json")["blocks"]
    update_model_document(model_directory, blocks=blocks | {"iron-roi": blocks["old"] | {"modality": "anat"}})


@pytest.mark.parametrize(
    ("corrupt_model", "exit_code", "expected_error"),
    [
        (remove_arrays, 66, "lacks arrays.npz"),
        (truncate_arrays, 65, "damaged"),
        (pickle_arrays, 65, "damaged"),
        (set_future_format, 65, "format 99"),
        (clear_classifier, 65, "damaged"),
        (add_unknown_feature_set, 65, "needs the feature set iron-roi"),
    ],
)
def test_predict_rejects_invalid_model(model_directory, tmp_path, capsys, corrupt_model, exit_code, expected_error):
    bids_directory = write_feature_study(tmp_path / "bids", 1, 1, "new")
    model_copy = shutil.copytree(model_directory, tmp_path / "model")
    corrupt_model(model_copy)
    assert run_predict(model_copy, bids_directory, tmp_path / "out") == exit_code
    assert expected_error in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
    assert not (model_copy / "unpickled").exists()


def remove_feature_columns(bids_directory):
    files.write_text(bids_directory / "new.tsv", "participant_id\tf0\nsub-a\t1\n")


def insert_path_in_participant_id(bids_directory):
    for path in bids_directory.glob("*.tsv"):
        path.write_text(path.read_text().replace("new000", "/../x"))


@pytest.mark.parametrize(
    ("corrupt_dataset", "expected_error"),
    [(remove_feature_columns, "lacks f1"), (insert_path_in_participant_id, "cannot name a file")],
)
def test_predict_rejects_invalid_table(model_directory, tmp_path, capsys, corrupt_dataset, expected_error):
    bids_directory = write_feature_study(tmp_path / "bids", 1, 1, "new")
    corrupt_dataset(bids_directory)
    assert run_predict(model_directory, bids_directory, tmp_path / "out") == 65
    assert expected_error in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
