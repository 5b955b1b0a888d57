"""Selecting and reading field map files."""

import numpy as np
import pytest

from bids_app.core.imaging.volume import Volume
from bids_app.dataset import files
from bids_app.dataset.layout import BidsScan
from bids_app.participant.dwi.fieldmap_inputs import convert_phase_to_radians, select_fieldmaps


@pytest.mark.parametrize(("min_value", "max_value"), [(-np.pi, np.pi), (-4096, 4095), (0, 4095), (-3141, 3141)])
def test_convert_phase_to_radians_accepts_common_scales(min_value, max_value):
    phase = Volume(np.linspace(min_value, max_value, 27).reshape(3, 3, 3), np.eye(4))
    np.testing.assert_allclose(convert_phase_to_radians(phase).data.ravel(), np.linspace(-np.pi, np.pi, 27), atol=0.01)


@pytest.mark.parametrize(
    ("sidecar", "is_selected"),
    [
        ({}, True),
        ({"B0FieldIdentifier": ["other", "dwi_field"]}, True),
        ({"B0FieldIdentifier": "other"}, False),
        ({"IntendedFor": ["bids::sub-1/dwi/sub-1_dwi.nii"]}, True),
        ({"IntendedFor": "func/sub-1_task-x_bold.nii"}, False),
    ],
)
def test_select_fieldmaps_follows_sidecar_links(tmp_path, sidecar, is_selected):
    def write_sidecar(suffix, metadata):
        files.write_json(tmp_path / f"{suffix}.json", metadata)
        return BidsScan(tmp_path / f"sub-1_{suffix}.nii", (tmp_path / f"{suffix}.json",))

    fieldmaps = [write_sidecar("phasediff", sidecar), write_sidecar("magnitude1", {})]
    actual = select_fieldmaps([write_sidecar("dwi", {"B0FieldSource": "dwi_field"})], fieldmaps)
    assert actual == (fieldmaps if is_selected else [])
