"""Reading and validation of NIfTI files."""

import gzip

import nibabel as nib
import numpy as np
import pytest

from bids_app.core.errors import DataError, MissingInputError
from bids_app.core.imaging.volume import make_translation
from bids_app.dataset.images import extract_volumes, read_image_header, read_volume


@pytest.mark.parametrize(("unit", "scale"), [("meter", 1e-3), ("micron", 1e3), ("meter", 1), ("unknown", 1)])
def test_read_volume_converts_affine_to_millimetres(tmp_path, unit, scale):
    expected = make_translation(np.array([-90, -100, -70])) @ np.diag([20, 20, 20, 1])
    image = nib.Nifti1Image(np.ones((9, 10, 8), np.float32), np.diag([scale] * 3 + [1]) @ expected)
    image.header.set_xyzt_units(unit)
    image.to_filename(tmp_path / "scan.nii")
    np.testing.assert_allclose(read_volume(tmp_path / "scan.nii").affine, expected, atol=1e-3)


@pytest.fixture
def image_with_nan(rng):
    data = rng.random((20, 20, 20, 1), np.float32)
    data[0] = np.nan
    return nib.Nifti1Image(data, np.eye(4))


def test_read_volume_replaces_nan_with_zero(tmp_path, image_with_nan):
    image_with_nan.to_filename(tmp_path / "T1w.nii.gz")
    assert read_volume(tmp_path / "T1w.nii.gz").data[0].max() == 0


def test_read_volume_names_truncated_file(tmp_path, image_with_nan):
    path = tmp_path / "T1w.nii.gz"
    image_with_nan.to_filename(path)
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(DataError, match=r"T1w.nii.gz is damaged or cut short"):
        read_volume(path)


def test_read_volume_rejects_oversized_shape_before_reading_voxels(tmp_path, image_with_nan):
    header = image_with_nan.header
    header.set_data_shape((3000, 3000, 3000))
    (tmp_path / "oversized.nii").write_bytes(header.binaryblock + bytes(100))
    with pytest.raises(DataError, match="the limit is"):
        read_volume(tmp_path / "oversized.nii")


def test_read_volume_suggests_fetching_dangling_symlink(tmp_path):
    (tmp_path / "link.nii").symlink_to("missing.nii")
    with pytest.raises(MissingInputError, match="fetch it first"):
        read_volume(tmp_path / "link.nii")


@pytest.fixture(params=[(nib.Nifti1Image, "scan.nii"), (nib.Nifti2Image, "scan.nii.gz")], ids=["nifti1", "nifti2"])
def scaled_image(request, tmp_path, rng):
    """The path, values and sform of a file of scaled big-endian integers, whose qform differs from its sform."""
    image_class, file_name = request.param
    stored_values = rng.integers(0, 99, (6, 7, 8))
    sform = np.diag([2, 2, 2, 1.0])
    image = image_class(stored_values.astype(">i2"), sform)
    image.header.set_slope_inter(0.5, 3)
    image.set_qform(np.eye(4), "scanner")
    image.to_filename(tmp_path / file_name)
    return tmp_path / file_name, stored_values * 0.5 + 3, sform


def test_read_volume_applies_slope_and_intercept(scaled_image):
    path, expected, _ = scaled_image
    np.testing.assert_array_equal(read_volume(path).data, expected)


def test_sform_takes_precedence_over_qform_with_warning(scaled_image):
    path, _, sform = scaled_image
    np.testing.assert_array_equal(read_volume(path).affine, sform)
    warning = read_image_header(path).warning
    assert warning.code == "qform_sform_mismatch"
    assert warning.parameters == {"image_name": path.name}


@pytest.fixture
def nifti_bytes(rng):
    return nib.Nifti1Image(rng.random((30, 30, 30), np.float32), np.eye(4)).to_bytes()


def test_read_image_header_accepts_multi_member_gzip(tmp_path, nifti_bytes):
    path = tmp_path / "scan.nii.gz"
    path.write_bytes(gzip.compress(nifti_bytes[:9000]) + gzip.compress(nifti_bytes[9000:]))
    assert read_image_header(path).voxel_count == read_volume(path).data.size


@pytest.mark.parametrize(
    ("file_name", "truncate"),
    [
        pytest.param("scan.nii.gz", lambda content: gzip.compress(content)[:-999], id="after_compression"),
        pytest.param("scan.nii.gz", lambda content: gzip.compress(content[:-9]), id="before_compression"),
        pytest.param("scan.nii", lambda content: content[:-9], id="uncompressed"),
    ],
)
def test_read_image_header_rejects_truncated_file(tmp_path, nifti_bytes, file_name, truncate):
    (tmp_path / file_name).write_bytes(truncate(nifti_bytes))
    with pytest.raises(DataError, match="cut short"):
        read_image_header(tmp_path / file_name)


def test_read_volume_detects_flipped_bit(tmp_path, nifti_bytes):
    corrupted = bytearray(gzip.compress(nifti_bytes, compresslevel=0))
    corrupted[50_000] ^= 1
    (tmp_path / "scan.nii.gz").write_bytes(corrupted)
    with pytest.raises(DataError, match="damaged"):
        read_volume(tmp_path / "scan.nii.gz")


@pytest.mark.parametrize(
    ("shape", "voxel_mm", "expected_text"), [((9, 9, 9, 2001), 1, "2,001 volumes"), ((9, 9, 9), 1000, "9,000 mm")]
)
def test_read_image_header_rejects_size_over_limit(tmp_path, shape, voxel_mm, expected_text):
    nib.Nifti1Image(np.zeros(shape, np.uint8), np.diag([voxel_mm] * 3 + [1.0])).to_filename(tmp_path / "scan.nii")
    with pytest.raises(DataError, match=expected_text):
        read_image_header(tmp_path / "scan.nii")


def test_extract_volumes_reads_image_backed_by_mgz_file(tmp_path, rng):
    expected = rng.random((5, 6, 7), np.float32)
    nib.MGHImage(expected, np.eye(4)).to_filename(tmp_path / "orig.mgz")
    image = nib.Nifti1Image.from_image(nib.load(tmp_path / "orig.mgz"))
    np.testing.assert_array_equal(extract_volumes(image).get_channel(0).data, expected)
