"""Validation of a visit's series."""

import pytest

from bids_app.core.errors import DataError
from bids_app.participant.dwi.screening import validate_visit_series
from bids_app.simulate.scanner import DwiProtocol
from tests.support.diffusion import (
    replace_gradient_vectors,
    simulate_motionless_series,
)


def test_shifted_table_of_six_directions_is_rejected(head, rng):
    """A tensor fits six directions in any order, so only fibre continuity detects the shift."""
    series = simulate_motionless_series(head, DwiProtocol(voxel_mm=4, direction_count=6), rng)
    assert validate_visit_series([series])[0].gradient_fix is None
    with pytest.raises(DataError, match="out of step"):
        validate_visit_series([replace_gradient_vectors(series, series.gradients.vectors[[0, 6, 1, 2, 3, 4, 5]])])
