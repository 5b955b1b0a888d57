"""Correction of a simulated field, from BIDS files to the estimated displacement."""

from dataclasses import replace
from functools import cache
from itertools import cycle

import numpy as np
import pytest

from bids_app.dataset.layout import find_visits
from bids_app.dataset.options import SelectionOptions
from bids_app.participant.dwi.align import align_series
from bids_app.participant.dwi.correction import select_distortion_correction
from bids_app.participant.dwi.fieldmap_inputs import read_fieldmaps, select_fieldmaps
from bids_app.participant.dwi.inputs import read_dwi_series
from bids_app.participant.dwi.modality import DIFFUSION, FIELDMAP_QUERY
from bids_app.simulate.raw_dataset import write_raw_dataset_description
from simulators.field_maps import (
    FIELDMAP_KINDS,
    READOUT_TIME,
    compute_field_hz,
    write_distorted_visit,
)
from tests.support.diffusion import (
    downsample_series,
    replace_phase_encoding,
)

BRAIN_CENTRE = np.zeros(3)
VOXEL_MM = 4


@pytest.fixture(scope="module")
def load_distorted_visit(motionless_series, tmp_path_factory):
    """A function that writes a visit in LPS storage order, and returns its aligned series and its field maps."""
    series = downsample_series(motionless_series.select_volumes(np.arange(4)), VOXEL_MM)
    series = replace(series, file_grid=series.image.reorient_to(np.diag([-1, -1, 1, 1.0])).grid)

    @cache
    def load_visit(kind, direction_code):
        bids_directory = tmp_path_factory.mktemp("field")
        write_raw_dataset_description(bids_directory, "x")
        write_distorted_visit(bids_directory / "sub-1", kind, series, BRAIN_CENTRE, direction_code)
        selection = SelectionOptions(bids_dir=bids_directory, output_dir=bids_directory)
        (visit,) = find_visits(selection, [DIFFUSION.query], DIFFUSION.auxiliary_queries)
        scans = visit.get_scans(DIFFUSION.query)
        fieldmaps, _ = read_fieldmaps(select_fieldmaps(scans, visit.get_scans(FIELDMAP_QUERY)), 50)
        return align_series(read_dwi_series(scans[0], 50)[0]), fieldmaps

    return load_visit


def select_correction(aligned, fieldmaps):
    return select_distortion_correction(aligned, [], fieldmaps, lambda: None, "auto")


def compute_error_voxels(correction, aligned):
    """Return the mean error in voxels, over the brain voxels that the field displaces by more than one voxel."""
    points = aligned.mask.find_nonzero_points()
    expected = np.outer(aligned.series.phase_encoding.direction, READOUT_TIME * compute_field_hz(points, BRAIN_CENTRE))
    actual = (correction.distortion.displace_points(points)[0] - points) / VOXEL_MM
    return np.linalg.norm(actual - expected, axis=0)[np.linalg.norm(expected, axis=0) > 1].mean()


@pytest.mark.parametrize(
    ("kind", "direction_code"), list(zip(FIELDMAP_KINDS, cycle(["j-", "i", "j", "i-", "k", "k-"])))
)
def test_every_fieldmap_kind_recovers_displacement(load_distorted_visit, kind, direction_code):
    aligned, fieldmaps = load_distorted_visit(kind, direction_code)
    correction = select_correction(aligned, fieldmaps)
    assert correction.notes == []
    assert compute_error_voxels(correction, aligned) < 0.3


def test_wrong_sidecar_polarity_is_overridden(load_distorted_visit):
    aligned, (fieldmap,) = load_distorted_visit("phasediff", "i-")
    wrong_encoding = replace(aligned.series.phase_encoding, direction=-aligned.series.phase_encoding.direction)
    correction = select_correction(replace_phase_encoding(aligned, wrong_encoding), [fieldmap])
    assert correction.notes[0].code == "phase_direction_overridden_by_fieldmap"
    assert compute_error_voxels(correction, aligned) < 0.3


def test_fieldmap_in_wrong_units_is_rejected(load_distorted_visit):
    aligned, (fieldmap,) = load_distorted_visit("phasediff", "i-")
    radians_per_second = fieldmap.field_hz.with_data(2 * np.pi * fieldmap.field_hz.data)
    correction = select_correction(aligned, [replace(fieldmap, field_hz=radians_per_second)])
    assert correction.method == "none"
    assert correction.notes[0].code == "fieldmap_scale_mismatch"
