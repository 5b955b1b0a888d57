import nibabel as nib
import numpy as np
import pytest

from bids_app.core.atlases import pack
from bids_app.group.features.user_atlas import _read_lookup_table, read_user_atlas


@pytest.mark.parametrize(
    "text",
    [
        "index\tcolor\tname\n7\t#ff0000\tred nucleus\n",
        "Name,Index\r\nred nucleus,7\r\n",
        "\tindex\tlabel\n0\t7\tred nucleus\n",
        "7\tred nucleus\n",
        '# IDX -R- -G- -B- -A-- VIS MSH LABEL\n    7   255 0 0   1.00 1 1   "red nucleus"\n',
    ],
)
def test_lookup_table_formats_give_same_region_names(tmp_path, text):
    (tmp_path / "atlas.tsv").write_text(text)
    assert _read_lookup_table(tmp_path / "atlas.tsv") == {7: "red nucleus"}


@pytest.fixture(scope="module")
def atlas_directory(tmp_path_factory):
    """One atlas as ras.nii in float32, and as pir.nii in scaled uint8. Its label 33 is one voxel thick."""
    directory = tmp_path_factory.mktemp("atlases")
    labels = np.zeros((21, 20, 20), np.float32)
    labels[2:9] = 7
    labels[9:18] = 100
    labels[19] = 33  # at x = 10 mm, between the output grid's planes at 9 and 11 mm
    image = nib.Nifti1Image(labels, nib.affines.from_matvec(np.eye(3), [-9, -20, 0]))
    image.to_filename(directory / "ras.nii")
    reoriented_image = image.as_reoriented(nib.orientations.axcodes2ornt("PIR"))
    reoriented_image.set_data_dtype(np.uint8)
    reoriented_image.to_filename(directory / "pir.nii")
    return directory


@pytest.fixture(scope="module")
def reoriented_result(atlas_directory):
    return read_user_atlas(atlas_directory / "pir.nii")


def test_read_user_atlas_is_independent_of_orientation_and_dtype(atlas_directory, reoriented_result):
    actual, _ = reoriented_result
    expected, _ = read_user_atlas(atlas_directory / "ras.nii")
    np.testing.assert_array_equal(actual.labels.data, expected.labels.data)
    assert actual.labels.data.shape == pack.OUTPUT_GRID.shape


def test_read_user_atlas_reports_region_lost_in_resampling(reoriented_result):
    atlas, notes = reoriented_result
    assert atlas.region_names == {1: "label_7", 2: "label_100"}
    assert notes[0].code == "atlas_regions_not_measured"
    assert notes[0].parameters["unmeasured_regions"] == ["label_33"]


@pytest.mark.parametrize("image_class", [nib.Nifti1Image, nib.Nifti2Image])
def test_read_user_atlas_distinguishes_labels_that_are_equal_in_float32(tmp_path, image_class):
    labels = np.zeros((20, 20, 20), np.int32)
    labels[2:9] = 146_034_852
    labels[9:18] = 146_034_855
    image_class(labels, nib.affines.from_matvec(np.eye(3), [-9, -20, 0])).to_filename(tmp_path / "atlas.nii.gz")
    (tmp_path / "atlas.tsv").write_text("index\tname\n146034852\tleft\n146034855\tright\n")
    atlas, notes = read_user_atlas(tmp_path / "atlas.nii.gz")
    assert atlas.region_names == {1: "left_146034852", 2: "right_146034855"}
    assert notes == []
