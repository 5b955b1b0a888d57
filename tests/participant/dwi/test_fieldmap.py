"""Phase unwrapping."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from bids_app.core.imaging.filters import smooth_volume
from bids_app.core.imaging.volume import Volume
from bids_app.participant.dwi.fieldmap import unwrap_phase


@given(st.integers(0, 2**32 - 1))
def test_unwrap_phase_recovers_smooth_phase_exactly(seed):
    expected = smooth_volume(Volume(np.random.default_rng(seed).standard_normal((12, 12, 12)), np.eye(4)), 3).data
    expected *= 3 / max(np.abs(np.diff(expected, axis=axis)).max() for axis in range(3))
    expected -= np.median(expected)
    actual = unwrap_phase(np.angle(np.exp(1j * expected)), np.ones(expected.shape, bool))
    np.testing.assert_allclose(actual, expected, atol=1e-4)
