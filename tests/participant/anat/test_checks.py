import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bids_app.core.errors import DataError
from bids_app.core.imaging.affine import make_rotation
from bids_app.participant.anat.checks import check_resolution, estimate_acquired_voxel_size, validate_t1w_sidecar
from simulators.artefacts import apply_head_motion
from simulators.t1w_damage import simulate_thick_slices


@given(st.integers(0, 2), st.floats(2.4, 6), st.sampled_from([0, 1, 3]))
def test_slice_thickness_is_recovered_after_any_interpolation(head, t1w, axis, thickness_mm, order):
    cropped = t1w.crop(t1w.grid.compute_bounding_box(np.zeros((3, 1)), 56))
    actual = estimate_acquired_voxel_size(
        simulate_thick_slices(cropped, axis, thickness_mm, order), head.template_to_scanner
    )
    assert actual == pytest.approx(np.where(np.arange(3) == axis, thickness_mm, 1.25), rel=0.2)


def test_check_resolution_returns_voxel_size_of_valid_scan(head, t1w):
    assert check_resolution(t1w, head.template_to_scanner) == pytest.approx(1.25)


def test_check_resolution_rejects_thick_slices_with_and_without_rotation(head, t1w):
    interpolated = simulate_thick_slices(t1w, 2, 6)
    for scan in (interpolated, apply_head_motion(interpolated, make_rotation((15, 0, 0), np.zeros(3)))):
        with pytest.raises(DataError, match="2 mm or less as acquired"):
            check_resolution(scan, head.template_to_scanner)


def test_sidecar_validation_ignores_slab_thickness_of_3d_scan():
    validate_t1w_sidecar({"MRAcquisitionType": "3D", "SliceThickness": 176})


def test_sidecar_validation_rejects_thick_2d_slices():
    with pytest.raises(DataError, match=r"slices of 5\.3 mm"):
        validate_t1w_sidecar({"MRAcquisitionType": "2D", "SliceThickness": 5.3})
