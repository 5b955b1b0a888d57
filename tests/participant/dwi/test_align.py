"""Recovery of simulated motion and eddy currents."""

from dataclasses import replace

import numpy as np

from bids_app.participant.dwi.align import align_series
from bids_app.participant.dwi.motion import extract_head_rotations
from bids_app.participant.dwi.series import PhaseEncoding
from bids_app.participant.dwi.timeseries import compute_rms_displacement
from bids_app.simulate.artefacts import draw_random_pose
from bids_app.simulate.scanner import DwiProtocol, simulate_dwi, simulate_eddy_currents
from tests.conftest import PROTOCOL
from tests.support.diffusion import (
    simulate_motionless_series,
)


def test_align_series_recovers_motion_and_eddy_currents(head, rng):
    gradients = PROTOCOL.draw_gradients(rng)
    poses = np.array([np.eye(4)] + [draw_random_pose(rng, *rng.uniform(0, 5, 2), np.zeros(3)) for _ in range(20)])
    series = simulate_dwi(head, PROTOCOL, gradients, poses, rng, eddy_strength=0.015)

    actual_transforms = align_series(series).transforms

    expected_transforms = simulate_eddy_currents(gradients, 0.015) @ poses
    assert compute_rms_displacement(actual_transforms, expected_transforms, np.zeros(3)).mean() < 0.3
    rotations = extract_head_rotations(actual_transforms, series.phase_encoding)
    expected_vectors = [pose[:3, :3].T @ vector for pose, vector in zip(poses, gradients.vectors, strict=True)]
    np.testing.assert_allclose(gradients.rotate_to_head_frame(rotations).vectors, expected_vectors, atol=0.01)


def test_align_series_overrides_wrong_phase_axis_from_eddy_currents(head, rng):
    series = simulate_motionless_series(head, DwiProtocol(voxel_mm=4, direction_count=12), rng, eddy_strength=0.02)
    wrong_encoding = PhaseEncoding(np.array([1.0, 0, 0]), is_sign_known=True)
    aligned = align_series(replace(series, phase_encoding=wrong_encoding))
    assert abs(aligned.series.phase_encoding.direction[1]) == 1
