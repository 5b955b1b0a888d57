"""Displacement metrics and the per-volume QC table."""

import numpy as np
import pytest

from bids_app.core.imaging.affine import make_rotation
from bids_app.core.imaging.volume import make_translation
from bids_app.participant.dwi.timeseries import build_series_qc_table, compute_rms_displacement

CENTRE = np.array([10.0, -20, 30])


def test_rms_displacement_of_translation():
    assert compute_rms_displacement(make_translation(np.array([0, 1, 0])), np.eye(4), CENTRE) == pytest.approx(1)


def test_rms_displacement_of_rotation():
    actual = compute_rms_displacement(make_rotation((0, 0, 1), CENTRE), np.eye(4), CENTRE)
    assert actual == pytest.approx(0.883, abs=5e-4)


def test_qc_table_of_motionless_series_has_no_motion_or_artefacts(aligned_series):
    table = build_series_qc_table(aligned_series)
    assert table["absolute_displacement"].mean() < 0.25
    assert table[["striped", "outlier_slices"]].sum().tolist() == [0, 0]
