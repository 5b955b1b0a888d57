"""The saved tensor, principal direction and preprocessed series of a diffusion scan, and their gradient table."""

import shutil

import nibabel as nib
import numpy as np
import pytest
from dipy.core.gradients import gradient_table
from dipy.reconst.dti import TensorModel

from bids_app.dataset.images import read_volume, read_volumes
from bids_app.simulate.raw_dataset import write_raw_dataset_description, write_raw_dwi
from tests.support.scans import DWI_STEM, read_status_json, run_parkscan


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory, motionless_series):
    """A directory with the dataset `bids`, and its outputs under --save-preprocessed in `out`."""
    directory = tmp_path_factory.mktemp("dwi_orientation")
    write_raw_dataset_description(directory / "bids", "x")
    write_raw_dwi(directory / f"bids/{DWI_STEM}_dwi.nii.gz", motionless_series)
    assert run_parkscan(directory / "bids", directory / "out", "participant", "--save-preprocessed") == 0
    return directory


def get_map_path(run_directory, parameter):
    return run_directory / f"out/{DWI_STEM}_model-tensor_param-{parameter}_dwimap.nii.gz"


def read_map(run_directory, parameter):
    return nib.load(get_map_path(run_directory, parameter)).get_fdata()


def test_dipy_recovers_saved_directions_from_preprocessed_series(run_directory):
    stem = run_directory / f"out/{DWI_STEM}_desc-preproc_dwi"
    image = nib.load(f"{stem}.nii.gz")
    assert nib.aff2axcodes(image.affine) == ("R", "A", "S")  # for which a bvec file negates the first component
    gradients = gradient_table(np.loadtxt(f"{stem}.bval"), bvecs=np.loadtxt(f"{stem}.bvec").T * [-1, 1, 1])
    white_matter_mask = read_map(run_directory, "fa") > 0.6

    expected = TensorModel(gradients).fit(image.get_fdata()[white_matter_mask]).evecs[:, :, 0]
    actual = read_map(run_directory, "v1")[white_matter_mask]

    assert np.median(np.abs((expected * actual).sum(1))) > np.cos(np.radians(1))


def test_colour_fa_is_absolute_direction_times_fa(run_directory):
    expected = np.abs(read_map(run_directory, "v1")) * read_map(run_directory, "fa")[..., None]
    np.testing.assert_allclose(read_map(run_directory, "colorfa"), expected, atol=1e-3)


def test_mean_of_tensor_diagonal_is_md(run_directory):
    diagonal = read_volumes(get_map_path(run_directory, "diffusivity")).data[[0, 3, 5]]
    np.testing.assert_allclose(diagonal.mean(0), read_volume(get_map_path(run_directory, "md")).data, atol=1e-8)


def test_flipped_gradient_file_triggers_rerun_and_removes_tensor(run_directory, tmp_path):
    directory = shutil.copytree(run_directory, tmp_path / "copy")
    bvec_path = directory / f"bids/{DWI_STEM}_dwi.bvec"
    np.savetxt(bvec_path, np.loadtxt(bvec_path) * [[1], [-1], [1]])

    assert run_parkscan(directory / "bids", directory / "out", "participant") == 0

    assert "negate y" in read_status_json(directory / "out" / DWI_STEM)["notes"][0]
    assert not get_map_path(directory, "diffusivity").exists()
