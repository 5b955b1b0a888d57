import numpy as np
import pytest

from bids_app.core.atlases import pack
from bids_app.core.atlases.landmarks import BRAINSTEM_LANDMARKS
from bids_app.core.imaging.affine import make_rotation
from bids_app.core.imaging.volume import Volume, apply_affine
from bids_app.core.imaging.warp import Warp
from bids_app.participant.anat.landmarks import find_landmarks
from bids_app.participant.anat.tissues import TEMPLATE_TISSUE_MODEL


def test_landmarks_lie_in_midsagittal_plane_of_rotated_scan():
    template = pack.load_t1w_template()
    rotation = make_rotation((10, 15, -20), np.zeros(3))

    landmarks = find_landmarks(
        Volume(template.data, rotation @ template.affine), TEMPLATE_TISSUE_MODEL, Warp.from_affine(rotation)
    )

    assert not landmarks.missing_names
    for name, coordinates in landmarks.coordinates.items():
        actual = apply_affine(landmarks.frame_to_scan, np.insert(coordinates, 0, 0))
        assert actual == pytest.approx(apply_affine(rotation, np.array([0, *BRAINSTEM_LANDMARKS[name]])), abs=0.01)


def test_find_landmarks_reports_missing_landmark_in_noise(rng):
    template = pack.load_t1w_template()
    noise = template.with_data(rng.uniform(20, 90, template.data.shape).astype(np.float32))

    reason = find_landmarks(noise, TEMPLATE_TISSUE_MODEL, Warp.from_affine(np.eye(4))).get_missing_reason("upper_notch")

    assert reason is not None
    assert reason.code == "brainstem_landmark_not_found"
    assert reason.parameters == {"landmark": "upper notch"}
