"""Fixtures that the tests of the diffusion pipeline share."""

import pytest

from bids_app.participant.dwi.align import align_series
from tests.support.diffusion import downsample_series


@pytest.fixture(scope="session")
def coarse_series(motionless_series):
    return downsample_series(motionless_series)


@pytest.fixture(scope="session")
def aligned_series(motionless_series):
    return align_series(motionless_series)
