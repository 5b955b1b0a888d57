"""Reading and selecting a visit's diffusion files."""

from dataclasses import replace

import nibabel as nib
import numpy as np
import pytest

from bids_app.core.errors import DataError
from bids_app.core.imaging.affine import make_rotation
from bids_app.core.imaging.volume import Volume
from bids_app.dataset.layout import BidsScan
from bids_app.participant.dwi.fieldmap_inputs import select_fieldmaps
from bids_app.participant.dwi.gradients import GradientTable
from bids_app.participant.dwi.inputs import read_acquisition, read_dwi_series, select_valid_series
from bids_app.participant.dwi.series import DwiSeries, PhaseEncoding
from bids_app.simulate.raw_dataset import write_raw_dwi
from bids_app.simulate.scanner import DwiProtocol


def write_scan(directory, name, series, *companion_extensions):
    """Write `series`, and return a scan that lists only the companion files with `companion_extensions`."""
    write_raw_dwi(directory / f"{name}.nii.gz", series)
    companion_paths = tuple(directory / f"{name}.{extension}" for extension in companion_extensions)
    return BidsScan(directory / f"{name}.nii.gz", companion_paths)


def test_readout_time_in_milliseconds_is_ignored(tmp_path, coarse_series):
    phase_encoding = replace(coarse_series.phase_encoding, readout_time=40)
    write_raw_dwi(tmp_path / "a.nii", replace(coarse_series, phase_encoding=phase_encoding))
    scan = BidsScan(tmp_path / "a.nii", tuple(tmp_path / f"a.{extension}" for extension in ("json", "bval", "bvec")))
    assert read_acquisition(scan, 50).phase_encoding.readout_time is None


@pytest.fixture(scope="module")
def valid_scan(tmp_path_factory, coarse_series):
    return write_scan(tmp_path_factory.mktemp("dwi"), "valid", coarse_series, "bval", "bvec")


def test_invalid_extra_files_are_excluded_with_notes(tmp_path, coarse_series, valid_scan):
    b0_series = coarse_series.select_volumes(np.arange(1))
    trace_series = replace(b0_series, gradients=GradientTable(np.array([1000.0]), np.zeros((1, 3))))
    aborted_scan = write_scan(tmp_path, "aborted", coarse_series.select_volumes(np.arange(4)))
    invalid_scans = [
        write_scan(tmp_path, "adc", b0_series),
        write_scan(tmp_path, "trace", trace_series, "bval", "bvec"),
        BidsScan(aborted_scan.path, valid_scan.companion_paths),
        write_scan(tmp_path, "copy", coarse_series.select_volumes(np.r_[:21, 0])),
        write_scan(tmp_path, "malformed", b0_series, "bval", "bvec", "json"),
    ]
    (tmp_path / "malformed.json").write_text("{")

    acquisitions, notes = select_valid_series([*invalid_scans, valid_scan], 50)

    assert list(acquisitions) == [valid_scan]
    assert [str(note).split()[0] for note in notes] == [scan.path.name for scan in invalid_scans]
    assert select_fieldmaps(invalid_scans, []) == []


def test_invalid_main_series_is_not_replaced_by_shorter_series(tmp_path, coarse_series, valid_scan):
    short_scan = write_scan(tmp_path, "short", coarse_series.select_volumes(np.arange(8)), "bval", "bvec")
    with pytest.raises(DataError, match=r"valid.nii.gz has no .bval"):
        select_valid_series([BidsScan(valid_scan.path), short_scan], 50)


@pytest.fixture
def oblique_series(rng):
    """A small series of random voxels on a rotated grid, with one b=0 volume and seven directions."""
    gradients = DwiProtocol(direction_count=7).draw_gradients(rng)
    affine = make_rotation((10, 5, -8), np.zeros(3)) @ np.diag([2, 2, 3, 1.0])
    image = Volume(rng.integers(0, 99, (8, 5, 6, 7)).astype(np.float32), affine)
    axes = image.affine[:3, :3] / image.grid.zooms
    return DwiSeries("dwi.nii.gz", image, gradients, image.grid, axes[:, 2], PhaseEncoding(-axes[:, 1], True, 0.05))


def write_complete_scan(directory, series):
    return write_scan(directory, "dwi", series, "json", "bval", "bvec")


@pytest.mark.parametrize("axes", [np.eye(3), np.diag([-1, 1, 1]), np.diag([-1, -1, 1]), -np.eye(3)[[2, 0, 1]]])
def test_read_dwi_series_is_independent_of_storage_order(tmp_path, oblique_series, axes):
    file_grid = oblique_series.image.reorient_to(nib.affines.from_matvec(axes)).grid
    actual, _ = read_dwi_series(write_complete_scan(tmp_path, replace(oblique_series, file_grid=file_grid)), 50)
    np.testing.assert_array_equal(actual.image.data, oblique_series.image.data)
    np.testing.assert_allclose(actual.gradients.vectors, oblique_series.gradients.vectors, atol=1e-5)
    np.testing.assert_allclose(actual.phase_encoding.direction, oblique_series.phase_encoding.direction, atol=1e-5)
    assert actual.slice_axis == 2


def test_read_dwi_series_accepts_transposed_and_unnormalised_gradient_files(tmp_path, oblique_series):
    scan = write_complete_scan(tmp_path, oblique_series)
    np.savetxt(tmp_path / "dwi.bvec", 1.02 * np.loadtxt(tmp_path / "dwi.bvec").T, delimiter=",", newline="\r\n")
    (tmp_path / "dwi.bval").write_text("\ufeff5\n" + "1000\n" * 7, encoding="utf-8")
    actual, notes = read_dwi_series(scan, 50)
    np.testing.assert_allclose(actual.gradients.vectors, oblique_series.gradients.vectors, atol=1e-5)
    assert actual.gradients.bvals[0] == 0
    assert notes == []


def test_read_dwi_series_drops_trace_volume(tmp_path, oblique_series):
    oblique_series.gradients.vectors[-1] = 0
    actual, notes = read_dwi_series(write_complete_scan(tmp_path, oblique_series), 50)
    assert len(actual.image.data) == 7
    assert notes[0].code == "dwi_trace_volume_dropped"
    assert notes[0].parameters["volume_number"] == 8


def test_read_dwi_series_reports_mismatched_counts(tmp_path, oblique_series):
    scan = write_complete_scan(tmp_path, oblique_series)
    (tmp_path / "dwi.bval").write_text("0 1000 1000")
    with pytest.raises(DataError, match=r"8 volumes, but dwi.bval has 3 b-values and dwi.bvec has 8"):
        read_dwi_series(scan, 50)


def test_read_dwi_series_groups_low_and_jittered_b_values_into_shells(tmp_path, oblique_series):
    gradients = oblique_series.gradients
    gradients.vectors[[0, 3]] = gradients.vectors[[3, 0]]
    gradients.bvals[:] = [995, 1005, 1000, 1.3, 1000, 998, 10, 1002]
    actual, notes = read_dwi_series(write_complete_scan(tmp_path, oblique_series), 50)
    assert [shell.tolist() for shell in actual.gradients.group_by_shell()] == [[3, 6], [0, 1, 2, 4, 5, 7]]
    assert notes == []
