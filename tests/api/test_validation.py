"""The API rejects the same images and options as the commands, with the same messages."""

import nibabel as nib
import numpy as np
import pytest

import parkscan
from bids_app.simulate.raw_dataset import write_raw_dataset_description
from tests.support.scans import ANAT_STEM, read_status_json, run_parkscan


def make_uniform_image(shape=(20, 20, 20), voxel_mm=2.0, dtype=np.float32):
    return nib.Nifti1Image(np.ones(shape, dtype), np.diag([voxel_mm, voxel_mm, voxel_mm, 1]))


@pytest.mark.parametrize(
    "image",
    [
        pytest.param(make_uniform_image(), id="uniform"),
        pytest.param(make_uniform_image((20, 20, 20, 2)), id="two_volumes"),
        pytest.param(make_uniform_image((20, 20, 1)), id="one_slice"),
        pytest.param(make_uniform_image(voxel_mm=100), id="large_voxels"),
        pytest.param(make_uniform_image(dtype=np.complex64), id="complex"),
        pytest.param(nib.Nifti1Image(np.ones((20, 20, 20), np.float32), None), id="no_affine"),
    ],
)
def test_measure_t1w_rejects_image_with_reason_of_command(tmp_path, image):
    write_raw_dataset_description(tmp_path / "bids", "x")
    path = tmp_path / f"bids/{ANAT_STEM}_T1w.nii.gz"
    path.parent.mkdir(parents=True)
    image.to_filename(path)
    assert run_parkscan(tmp_path / "bids", tmp_path / "out", "participant", "--nprocs", 1) == 65

    with pytest.raises(parkscan.ParkscanError) as error_info:
        parkscan.measure_t1w(nib.load(path))

    assert str(error_info.value) in read_status_json(tmp_path / "out" / ANAT_STEM)["reason"]


def test_measure_t1w_rejects_truncated_file(participant_run):
    bids_directory, _ = participant_run
    with pytest.raises(parkscan.ParkscanError, match="cut short"):
        parkscan.measure_t1w(nib.load(bids_directory / f"{ANAT_STEM}_T1w.nii.gz".replace("001", "002")))


def test_measure_t1w_does_not_modify_image():
    image = make_uniform_image()
    image.dataobj[0, 0, :2] = [np.nan, -1]
    with pytest.raises(parkscan.ParkscanError):
        parkscan.measure_t1w(image)
    np.testing.assert_array_equal(image.dataobj[0, 0, :2], [np.nan, -1])


@pytest.mark.parametrize(
    ("bvals", "vector_length", "options", "expected_message"),
    [
        ([0] + [1000] * 6, 1, {}, "8 volumes, but bvals has 7"),
        ([0] + [1000] * 7, 0.5, {}, "length 0.50"),
        ([1000] * 8, 1, {}, "b=0"),
        ([0] + [-1] * 7, 1, {}, "0 or more"),
        (["zero"] * 8, 1, {}, "bvals must be an array of numbers"),
        ([0] + [1000] * 7, 1, {"distortion": "topup"}, "distortion: Input should be"),
        ([0] + [1000] * 7, 1, {"sidecar": {"PhaseEncodingDirection": "y"}}, "expected i, j or k"),
    ],
)
def test_measure_dwi_rejects_invalid_arguments(rng, bvals, vector_length, options, expected_message):
    vectors = rng.standard_normal((8, 3))
    vectors *= vector_length / np.linalg.norm(vectors, axis=1, keepdims=True)
    with pytest.raises(parkscan.ParkscanError, match=expected_message):
        parkscan.measure_dwi(make_uniform_image((20, 20, 20, 8)), bvals, vectors, **options)


def test_group_rejects_unknown_option(tmp_path):
    with pytest.raises(parkscan.ParkscanError, match="permutation is not a setting"):
        parkscan.group(tmp_path / "bids", tmp_path / "out", permutation=5)


def test_participant_rejects_output_directory_inside_dataset(tmp_path):
    with pytest.raises(parkscan.ParkscanError, match="output directory is in the input"):
        parkscan.participant(tmp_path, tmp_path / "out")
