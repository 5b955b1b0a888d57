"""The outputs and exit codes of the participant level, on raw simulated scans."""

import json
import subprocess
import sys
from pathlib import Path

import nibabel as nib
import nitransforms
import numpy as np
import pytest

from bids_app.core.atlases import pack
from bids_app.core.imaging.sampling import sample_volume
from bids_app.dataset import files
from bids_app.dataset.images import read_volume
from bids_app.simulate.cohort import GROUND_TRUTH_DIRECTORY
from tests.conftest import read_tsv
from tests.support.scans import (
    ANAT_STEM,
    DWI_STEM,
    collect_file_mtimes,
    copy_first_participant,
    read_status_json,
    run_parkscan,
)


@pytest.fixture(scope="module")
def bids_directory(participant_run):
    return participant_run[0]


@pytest.fixture(scope="module")
def output_directory(participant_run):
    return participant_run[1]


@pytest.fixture(scope="module")
def template_points():
    """Intracranial points in standard space, with shape (3, point)."""
    return pack.load_intracranial_points()[:, ::50].astype(float)


@pytest.fixture(scope="module")
def native_points(output_directory, template_points):
    """`template_points` mapped to the T1w by nitransforms, with shape (point, 3)."""
    return load_transform(output_directory, "T1w", pack.TEMPLATE_SPACE).map(template_points.T)


def load_transform(output_directory, source_space, target_space):
    """Load the transform that resamples images to `target_space`, and so maps points from it to `source_space`."""
    path = output_directory / f"{ANAT_STEM}_from-{source_space}_to-{target_space}_mode-image_xfm.nii.gz"
    return nitransforms.nonlinear.load(path, fmt="itk")


def assert_valid_bids(directory):
    validator_path = Path(sys.executable).with_name("bids-validator-deno")
    process = subprocess.run([validator_path, directory, "--json"], capture_output=True, check=False)
    issues = json.loads(process.stdout)["issues"]["issues"]
    assert [issue for issue in issues if issue["severity"] == "error"] == []
    assert "UNKNOWN_BIDS_VERSION" not in process.stdout.decode()


def test_valid_scans_succeed_despite_another_failure(output_directory):
    assert [read_status_json(output_directory / stem)["status"] for stem in (ANAT_STEM, DWI_STEM)] == ["ok", "ok"]


def test_failure_reason_is_in_status_and_page(output_directory):
    assert "cut short" in read_status_json(output_directory / ANAT_STEM.replace("001", "002"))["reason"]
    assert "cut short" in (output_directory / "sub-002.html").read_text()


@pytest.mark.parametrize("expected", ["Simulated data", "Distortion correction: t1w"])
def test_page_describes_data_and_processing(output_directory, expected):
    assert expected in (output_directory / "sub-001.html").read_text()


@pytest.mark.parametrize(
    ("input_stem", "output_stem"),
    [
        (f"{ANAT_STEM}_T1w", f"{ANAT_STEM}_label-GM_probseg"),
        (f"{DWI_STEM}_dwi", f"{DWI_STEM}_model-tensor_param-fa_dwimap"),
    ],
    ids=["anat", "dwi"],
)
def test_native_outputs_lie_on_input_grid(bids_directory, output_directory, input_stem, output_stem):
    input_image = nib.load(bids_directory / f"{input_stem}.nii.gz")
    output_image = nib.load(output_directory / f"{output_stem}.nii.gz")
    assert output_image.shape == input_image.shape[:3]
    np.testing.assert_allclose(output_image.affine, input_image.affine)


def test_motion_table_recovers_simulated_translations(bids_directory, output_directory):
    expected = read_tsv(bids_directory / GROUND_TRUTH_DIRECTORY / "sub-001_motion.tsv")
    actual = read_tsv(output_directory / f"{DWI_STEM}_desc-motion_timeseries.tsv")[expected.columns]
    translation_errors_mm = (actual - expected).abs().filter(regex="3$")  # the last column of each affine matrix
    assert translation_errors_mm.mean().max() < 0.3


def test_nitransforms_reproduces_standard_space_map(output_directory, template_points, native_points):
    standard_map = read_volume(output_directory / f"{ANAT_STEM}_space-{pack.TEMPLATE_SPACE}_label-WM_probseg.nii.gz")
    native_map = read_volume(output_directory / f"{ANAT_STEM}_label-WM_probseg.nii.gz")
    expected = sample_volume(standard_map, template_points)
    actual = sample_volume(native_map, native_points.T)
    assert np.corrcoef(actual, expected)[0, 1] > 0.98


def test_saved_transforms_are_inverses(output_directory, template_points, native_points):
    actual = load_transform(output_directory, pack.TEMPLATE_SPACE, "T1w").map(native_points)
    assert np.linalg.norm(actual - template_points.T, axis=1).mean() < 0.1


def test_simulated_dataset_is_valid_bids(bids_directory, tmp_path):
    directory = copy_first_participant(bids_directory, tmp_path / "copy")
    files.write_table(directory / "participants.tsv", read_tsv(directory / "participants.tsv")[:1])
    assert_valid_bids(directory)


def test_outputs_are_valid_bids(output_directory, tmp_path):
    assert_valid_bids(copy_first_participant(output_directory, tmp_path / "copy"))


def test_outputs_declare_bids_version_with_atlas_entity(output_directory):
    assert files.read_json(output_directory / "dataset_description.json")["BIDSVersion"] == "1.11.0"


def test_second_run_reuses_outputs(bids_directory, output_directory):
    expected_mtimes = collect_file_mtimes(output_directory / "sub-001")
    assert run_parkscan(bids_directory, output_directory, "participant", "--participant_label", "001") == 0
    assert collect_file_mtimes(output_directory / "sub-001") == expected_mtimes


def test_diffusion_measures_do_not_depend_on_core_count_or_modalities(
    bids_directory, output_directory, tmp_path, monkeypatch, process_t1w_once
):
    monkeypatch.setattr("bids_app.participant.anat.stage.process_t1w", process_t1w_once)
    options = ["--participant-label", "sub-001", "--modalities", "dwi", "--n_cpus", 2]

    assert run_parkscan(bids_directory, tmp_path, "participant", *options) == 0

    assert not (tmp_path / "sub-001/ses-1/anat").exists()
    table_name = f"{DWI_STEM}_desc-diffusion_stats.tsv"
    assert (tmp_path / table_name).read_text() == (output_directory / table_name).read_text()


@pytest.mark.parametrize(
    ("command_line", "expected_code"),
    [
        ("{bids} {tmp} session", 17),
        ("{bids} {tmp} participant --no-such-flag", 64),
        ("{bids} {tmp} participant --nprocs 0", 64),
        ("{bids} {bids} participant", 64),
        ("{bids} {tmp} participant -w {bids}/work", 64),
        ("{bids} {tmp} predict", 64),
        ("{bids}/missing {tmp} participant", 66),
        ("{bids}/sub-001 {tmp} participant", 16),
        ("{bids} {tmp} participant --session-id 7", 18),
        ("{bids} {output}/sub-001.html/x participant", 73),
        ("{bids} {tmp} group", 66),
        ("{bids} {tmp} participant --participant-label 001 --dry-run", 0),
    ],
)
def test_exit_code_without_traceback_or_output(
    bids_directory, output_directory, tmp_path, capsys, command_line, expected_code
):
    paths = {"bids": bids_directory, "output": output_directory, "tmp": tmp_path}
    assert run_parkscan(*(argument.format(**paths) for argument in command_line.split())) == expected_code
    assert "Traceback" not in capsys.readouterr().err
    assert not any(tmp_path.iterdir())
