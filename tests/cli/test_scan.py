"""`parkscan-scan`, on NIfTI files and on DICOM directories."""

import io
import json
from contextlib import redirect_stderr
from dataclasses import dataclass
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
import pytest

from bids_app.cli.scan import main
from bids_app.core.imaging.volume import Volume
from bids_app.dataset import files
from bids_app.dataset.images import write_image
from bids_app.participant.anat import stage
from simulators.dicom import PATIENT_NAME, write_dicom_series
from tests.conftest import get_region_values, read_tsv
from tests.support.scans import run_parkscan
from tests.support.shortcuts import patch_figure_rendering

CUBE = Volume(np.arange(12**3, dtype=np.int16).reshape(12, 12, 12), np.diag([10.0, 10, 10, 1]))


@dataclass(frozen=True)
class DicomRun:
    output_directory: Path
    source_image: Volume
    pipeline_inputs: list[Volume]
    measures: pd.DataFrame  # from the run without a model
    stderr: str


def run_scan(*arguments):
    return main([*map(str, arguments), "--nprocs", "1"])


def train_model_on_copies(scan_output_directory, directory):
    """Train on eight controls whose measures are those of the scan, enlarged by 20% and with 2% noise."""
    rng = np.random.default_rng(0)
    participant_ids = [f"sub-{index}" for index in range(8)]
    participants = pd.DataFrame({"participant_id": participant_ids, "group": "HC", "age": np.arange(60, 68)})
    files.write_table(directory / "bids/participants.tsv", participants)
    status_path = next(scan_output_directory.glob("sub-scan/anat/*_status.json"))
    table_path = next(scan_output_directory.glob("sub-scan/anat/*_stats.tsv"))
    for participant_id in participant_ids:
        anat_directory = directory / "out" / participant_id / "anat"
        status = json.loads(status_path.read_text().replace("sub-scan", participant_id)) | {"inputs": {}}
        files.write_json(anat_directory / status_path.name.replace("sub-scan", participant_id), status)
        table = read_tsv(table_path)
        table["value"] *= rng.normal(1.2, 0.02, len(table))
        files.write_table(anat_directory / table_path.name.replace("sub-scan", participant_id), table)
    options = ["--covariates", "age", "--features", "volumes", "--nprocs", 1]
    assert run_parkscan(directory / "bids", directory / "out", "group", *options) == 0
    return directory / "out/group/main/model"


@pytest.fixture(scope="module")
def dicom_run(tmp_path_factory, t1w, anatomy):
    """Two runs on a DICOM directory with a T1w and a T2w: the first without a model, and the second with one.

    A stub replaces the T1w pipeline. It records its input, and returns the cached result for `t1w`.
    """
    directory = tmp_path_factory.mktemp("scan")
    dicom_directory = directory / PATIENT_NAME
    output_directory = directory / "out"
    source_image = t1w.with_data(np.rint(t1w.data))
    write_dicom_series(dicom_directory, source_image, 5, "t1_mprage")
    write_dicom_series(dicom_directory / "more", CUBE, 6, "t2_space", EchoTime=400)
    pipeline_inputs = []

    def record_input(image, _):
        pipeline_inputs.append(image)
        return anatomy

    with pytest.MonkeyPatch.context() as patch, redirect_stderr(io.StringIO()) as stderr:
        patch_figure_rendering(patch)
        patch.setattr(stage, "process_t1w", record_input)
        patch.setattr(stage, "render_t1w_figures", lambda _: {})
        assert run_scan(dicom_directory, output_directory) == 0, stderr.getvalue()
        measures = read_tsv(output_directory / "measures.tsv")
        model_directory = train_model_on_copies(output_directory, directory / "study")
        assert run_scan(dicom_directory, output_directory, "--model", model_directory, "--age", 64) == 0, (
            stderr.getvalue()
        )
    return DicomRun(output_directory, source_image, pipeline_inputs, measures, stderr.getvalue())


def test_dicom_conversion_preserves_image(dicom_run):
    actual = dicom_run.pipeline_inputs[0].as_ras()
    expected = dicom_run.source_image.as_ras()
    np.testing.assert_array_equal(actual.data, expected.data)
    np.testing.assert_array_equal(actual.round_affine().affine, expected.round_affine().affine)


def test_measures_table_has_pipeline_values(dicom_run, anatomy):
    expected = get_region_values(anatomy.measures, "parkscan", "volume")["midbrain"]
    assert dicom_run.measures["parkscan_midbrain_volume"].item() == pytest.approx(expected)


def test_second_run_reuses_measurements(dicom_run):
    assert len(dicom_run.pipeline_inputs) == 1


def test_model_detects_small_midbrain(dicom_run):
    assert read_tsv(dicom_run.output_directory / "predictions.tsv")["z_staging-volumes_midbrain"].item() < -2


@pytest.mark.parametrize(
    "expected", ["Of 2 DICOM series, series 5", "midbrain: volume (mm³): z = -", "smaller</strong> than expected"]
)
def test_page_reports_series_and_z_scores(dicom_run, expected):
    assert expected in (dicom_run.output_directory / "sub-scan.html").read_text()


def test_outputs_and_log_omit_patient_name(dicom_run):
    contents = [dicom_run.stderr.encode()]
    for path in filter(Path.is_file, dicom_run.output_directory.rglob("*")):
        contents.append(path.name.encode())
        contents.append(nib.load(path).header.binaryblock if path.suffix == ".gz" else path.read_bytes())
    assert not any(name.encode() in content for name in PATIENT_NAME.split("^") for content in contents)


def test_scan_rejects_output_directory_of_other_scan(dicom_run, tmp_path, capsys):
    write_image(tmp_path / "next.nii.gz", CUBE)
    assert run_scan(tmp_path / "next.nii.gz", dicom_run.output_directory) == 64
    assert "separate output directory" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("source", "options", "exit_code", "expected_error"),
    [
        ("absent.nii", [], 66, "does not exist"),
        ("empty", [], 65, "no MR images in DICOM"),
        ("cube.nii.gz", [], 65, "could not be measured"),
        ("cube.nii.gz", ["--age", 700], 64, "--age is in years"),
        ("cube.nii.gz", ["--model", "absent"], 66, "lacks model.json"),
    ],
)
def test_invalid_input_gives_error_and_no_table(tmp_path, capsys, source, options, exit_code, expected_error):
    (tmp_path / "empty").mkdir()
    write_image(tmp_path / "cube.nii.gz", CUBE)
    assert run_scan(tmp_path / source, tmp_path / "out", *options) == exit_code
    assert expected_error in capsys.readouterr().err
    assert not (tmp_path / "out/measures.tsv").exists()
