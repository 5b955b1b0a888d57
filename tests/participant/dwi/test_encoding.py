"""Inference of phase encodings from the images."""

from dataclasses import replace

import numpy as np
import pytest

from bids_app.participant.dwi.align import align_series
from bids_app.participant.dwi.encoding import resolve_phase_encodings
from bids_app.participant.dwi.series import PhaseEncoding
from bids_app.simulate.artefacts import add_rician_noise
from simulators.field_maps import (
    simulate_distortion,
)
from tests.support.diffusion import (
    replace_phase_encoding,
)


@pytest.fixture(scope="module")
def b0_images(coarse_series):
    """The aligned b=0 volume, encoded along j, along j-, and along j again with other noise."""
    series = coarse_series.select_volumes(np.arange(1))
    centre = coarse_series.image.get_channel(0).compute_centroid()
    noisy_image = series.image.with_data(add_rician_noise(series.image.data, 10, np.random.default_rng(1)))
    return {
        "forward": align_series(simulate_distortion(series, centre, "j")),
        "reverse": align_series(simulate_distortion(series, centre, "j-")),
        "repeat": align_series(simulate_distortion(replace(series, image=noisy_image), centre, "j")),
    }


def replace_sidecar_direction(aligned, direction):
    phase_encoding = None if direction is None else PhaseEncoding(np.array(direction, float), is_sign_known=True)
    return replace_phase_encoding(aligned, phase_encoding)


@pytest.mark.parametrize(
    ("forward_direction", "reverse_direction"), [(None, None), ((0, 1, 0), (0, 1, 0)), ((1, 0, 0), (-1, 0, 0))]
)
def test_opposite_pair_is_detected_despite_wrong_sidecars(b0_images, forward_direction, reverse_direction):
    forward = replace_sidecar_direction(b0_images["forward"], forward_direction)
    reverse = replace_sidecar_direction(b0_images["reverse"], reverse_direction)

    main, (secondary,), (note,) = resolve_phase_encodings(forward, [reverse])

    assert secondary.encoding_relation == "opposite"
    assert abs(main.series.phase_encoding.direction[1]) == 1
    assert main.series.phase_encoding.direction @ secondary.aligned.series.phase_encoding.direction == -1
    assert note.code == "opposite_encoding_not_in_sidecars"
    assert note.parameters["axis_letter"] == "j"


def test_repeat_labelled_as_reverse_is_not_treated_as_opposite(b0_images):
    mislabelled = replace_sidecar_direction(b0_images["repeat"], (0, -1, 0))
    _, (secondary,), (note,) = resolve_phase_encodings(b0_images["forward"], [mislabelled])
    assert secondary.encoding_relation == "alike"
    assert note.code == "opposite_encoding_not_in_images"
