"""Files that a user wrote or edited in the output directory survive; parkscan's own are replaced without backups."""

from itertools import count

import nibabel as nib
import numpy as np
import pytest

from bids_app.cli import scan
from bids_app.dataset import files
from bids_app.participant import execution, preflight
from tests.compatibility.archives import FORMAT_1_ARCHIVE, extract_archive
from tests.conftest import read_tsv
from tests.support.scans import run_parkscan
from tests.support.user_files import USER_TEXT, append_user_text, read_backups, remove_checksums

STATS_PATH = "sub-01/anat/sub-01_desc-test_stats.tsv"

pytestmark = pytest.mark.usefixtures("disabled_rendering", "reduced_resampling")


@pytest.fixture(params=["current", "0.2.0"])
def convert_outputs(request):
    """A function that converts a directory in place to the outputs of the release in the parameter."""
    return remove_checksums if request.param == "0.2.0" else lambda directory: None


@pytest.fixture
def archive_directory(tmp_path):
    """The table study of 0.1.0, with its outputs."""
    extract_archive(FORMAT_1_ARCHIVE, tmp_path)
    return tmp_path / "tables"


def run_predict(archive_directory, output_directory, model_name="default"):
    options = [
        "--model",
        archive_directory / "out/group" / model_name / "model",
        "--features-table",
        archive_directory / "new/complete.tsv",
    ]
    assert run_parkscan(archive_directory / "new", output_directory, "predict", *options, "--nprocs", 1) == 0


def run_group(archive_directory, name):
    options = [
        "--features-table",
        archive_directory / "study/complete.tsv",
        "--analyses",
        "compare",
        "--analysis-name",
        name,
    ]
    assert run_parkscan(archive_directory / "study", archive_directory / "out", "group", *options, "--nprocs", 1) == 0
    return archive_directory / "out/group" / name


def remove_diagnoses(archive_directory):
    path = archive_directory / "new/participants.tsv"
    files.write_table(path, read_tsv(path).drop(columns="group"))


@pytest.fixture
def measure_image(tmp_path, monkeypatch):
    """A function that measures a new T1w with a stub of the image pipeline, and returns the output directory."""
    versions = count(1)

    def run_stage(job, visit_statuses, warnings, temporary_directory):
        name = STATS_PATH.replace("sub-01", job.visit.id.participant)
        text = f"atlas\tregion\tmeasure\tvalue\treason\nparkscan\tpons\tvolume\t{next(versions)}\tn/a\n"
        files.write_text(temporary_directory / name, text)
        return {"outputs": {"desc-test_stats.tsv": name}}

    def measure_new_image(is_single_scan=False):
        image_path = tmp_path / "bids/sub-01/anat/sub-01_T1w.nii.gz"
        if not (is_single_scan and image_path.exists()):  # parkscan-scan rejects a second image
            files.write_json(tmp_path / "bids/dataset_description.json", {"Name": "test", "BIDSVersion": "1.11.0"})
            image_path.parent.mkdir(parents=True, exist_ok=True)
            nib.save(nib.Nifti1Image(np.full((8, 8, 8), next(versions), np.int16), np.eye(4)), image_path)
        if is_single_scan:
            assert scan.main([str(image_path), str(tmp_path / "out"), "--nprocs", "1"]) == 0
        else:
            assert run_parkscan(tmp_path / "bids", tmp_path / "out", "participant", "--nprocs", 1) == 0
        return tmp_path / "out"

    monkeypatch.setattr(execution, "run_scan_stage", run_stage)
    monkeypatch.setattr(preflight, "run_preflight_checks", preflight.PreflightResult)
    return measure_new_image


def test_participant_level_replaces_unedited_files(measure_image, convert_outputs):
    output_directory = measure_image()
    convert_outputs(output_directory)
    previous_text = (output_directory / STATS_PATH).read_text()
    measure_image()
    assert (output_directory / STATS_PATH).read_text() != previous_text
    assert read_backups(output_directory) == {}


def test_participant_level_keeps_edited_files(measure_image, convert_outputs):
    output_directory = measure_image()
    convert_outputs(output_directory)
    expected = {
        "kept-1_sub-01.html": append_user_text(output_directory / "sub-01.html"),
        "sub-01/anat/kept-1_sub-01_desc-test_stats.tsv": append_user_text(output_directory / STATS_PATH),
    }
    assert read_backups(measure_image()) == expected


def test_participant_level_keeps_user_page(measure_image, tmp_path):
    files.write_text(tmp_path / "out/sub-01.html", USER_TEXT)
    assert read_backups(measure_image()) == {"kept-1_sub-01.html": USER_TEXT}


def test_scan_command_keeps_edited_measures(measure_image, convert_outputs):
    output_directory = measure_image(is_single_scan=True)
    convert_outputs(output_directory)
    expected = {"kept-1_measures.tsv": append_user_text(output_directory / "measures.tsv")}
    assert read_backups(measure_image(is_single_scan=True)) == expected


def test_predict_keeps_user_files_with_output_names(archive_directory, tmp_path):
    names = ["predictions.tsv", "predictions.json", "predictions.html", "predictions_validation.tsv", "sub-new000.html"]
    for name in names:
        files.write_text(tmp_path / "scored" / name, USER_TEXT)
    run_predict(archive_directory, tmp_path / "scored")
    assert read_backups(tmp_path / "scored") == {f"kept-1_{name}": USER_TEXT for name in names}


def test_predict_removes_only_its_own_stale_tables(archive_directory):
    output_directory = archive_directory / "scored/default"
    (output_directory / "predictions_validation.tsv").write_text(USER_TEXT)
    remove_diagnoses(archive_directory)
    run_predict(archive_directory, output_directory)
    assert (output_directory / "predictions_validation.tsv").read_text() == USER_TEXT
    assert not (output_directory / "predictions_confusion.tsv").exists()


def test_predict_replaces_unedited_files_of_0_1_0(archive_directory):
    run_predict(archive_directory, archive_directory / "scored/default", "matched-svm")
    assert read_backups(archive_directory) == {}


def test_predict_keeps_only_edited_files(archive_directory, tmp_path, convert_outputs):
    output_directory = tmp_path / "scored"
    run_predict(archive_directory, output_directory)
    convert_outputs(output_directory)
    expected = {"kept-1_predictions.tsv": append_user_text(output_directory / "predictions.tsv")}
    run_predict(archive_directory, output_directory, "matched-svm")
    assert read_backups(output_directory) == expected


def test_group_level_keeps_only_edited_files(archive_directory, convert_outputs):
    directory = run_group(archive_directory, "main")
    convert_outputs(directory)
    expected = {f"kept-1_{name}": append_user_text(directory / name) for name in ("methods.txt", "cohort.tsv")}
    run_group(archive_directory, "main")
    assert read_backups(directory) == expected
    assert USER_TEXT not in (directory / "methods.txt").read_text()


def test_group_level_keeps_only_edited_files_of_0_1_0(archive_directory):
    expected = {"kept-1_methods.txt": append_user_text(archive_directory / "out/group/default/methods.txt")}
    directory = run_group(archive_directory, "default")
    assert read_backups(directory) == expected
    assert not (directory / "classification").exists()
