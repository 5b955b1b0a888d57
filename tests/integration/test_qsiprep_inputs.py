"""The participant level with --derivatives, on simulated outputs of QSIPrep."""

import numpy as np
import pandas as pd
import pytest

from bids_app.dataset import files
from bids_app.dataset.images import write_image
from bids_app.dataset.layout import VisitId
from bids_app.participant.dwi.qsiprep import find_qsiprep_outputs, read_qsiprep_outputs
from bids_app.simulate.raw_dataset import write_raw_dataset_description, write_raw_dwi, write_raw_t1w
from tests.conftest import read_tsv
from tests.support.scans import DWI_STEM, run_parkscan

OUTPUT_STEM = f"{DWI_STEM}_space-ACPC"
ROTATION_DISPLACEMENT_MM = 0.883  # RMS over an 80 mm ball, of a rotation by 1 degree


def write_preprocessed_series(qsiprep_directory, series):
    """Write `series` in LPS order, as QSIPrep does, with a brain mask and an MRtrix gradient table."""
    image = series.image.reorient_to(np.diag([-1, -1, 1, 1.0]))
    write_raw_t1w(qsiprep_directory / f"{OUTPUT_STEM}_desc-preproc_dwi.nii.gz", image)
    write_image(qsiprep_directory / f"{OUTPUT_STEM}_desc-brain_mask.nii.gz", image.with_data(image.data[0] > 200))
    gradient_rows = np.column_stack([series.gradients.vectors, series.gradients.bvals])
    np.savetxt(qsiprep_directory / f"{OUTPUT_STEM}_desc-preproc_dwi.b", gradient_rows)


@pytest.fixture(scope="module")
def confounds(motionless_series):
    """Motion parameters with a translation by 2 mm at volume 5, and a rotation by 1 degree at volume 10."""
    columns = ["trans_x", "trans_y", "trans_z", "rot_x", "rot_y", "rot_z"]
    table = pd.DataFrame(0.0, range(len(motionless_series.gradients)), columns)
    table.loc[5:, "trans_y"] = 2
    table.loc[10:, "rot_z"] = np.radians(1)
    return table


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory, motionless_series, confounds):
    directory = tmp_path_factory.mktemp("qsiprep_inputs")
    write_raw_dataset_description(directory / "bids", "x")
    write_raw_dwi(directory / f"bids/{DWI_STEM}_dwi.nii.gz", motionless_series)
    qsiprep_directory = directory / "qsiprep"
    write_preprocessed_series(qsiprep_directory, motionless_series)
    files.write_table(qsiprep_directory / f"{DWI_STEM}_desc-confounds_timeseries.tsv", confounds)
    assert run_parkscan(directory / "bids", directory / "out", "participant", "--derivatives", qsiprep_directory) == 0
    return directory / "out"


def test_motion_table_comes_from_confounds(output_directory):
    actual = read_tsv(output_directory / f"{OUTPUT_STEM}_desc-motion_timeseries.tsv")["relative_displacement"]
    assert actual[[4, 5, 10]].tolist() == pytest.approx([0, 2, ROTATION_DISPLACEMENT_MM], abs=0.02)


def test_tensor_is_written(output_directory):
    assert (output_directory / f"{OUTPUT_STEM}_model-tensor_param-diffusivity_dwimap.nii.gz").exists()


def test_splenium_has_high_fa(output_directory):
    measures = read_tsv(output_directory / f"{OUTPUT_STEM}_desc-diffusion_stats.tsv").set_index(["region", "measure"])
    assert measures["value"]["splenium_of_corpus_callosum", "fa"] > 0.5


def test_merged_series_uses_confounds_of_each_distortion_group(tmp_path, motionless_series, confounds):
    write_preprocessed_series(tmp_path, motionless_series)
    for direction, rows in (("AP", confounds[:8]), ("PA", confounds[8:])):
        files.write_table(tmp_path / f"{DWI_STEM}_dir-{direction}_desc-confounds_timeseries.tsv", rows)

    (outputs,) = find_qsiprep_outputs(tmp_path, VisitId("sub-001", "ses-1"))
    _, _, motion_table = read_qsiprep_outputs(outputs, 50)

    actual = motion_table["relative_displacement"][[4, 5, 8, 10]].tolist()
    assert actual == pytest.approx([0, 2, np.nan, ROTATION_DISPLACEMENT_MM], abs=0.02, nan_ok=True)
