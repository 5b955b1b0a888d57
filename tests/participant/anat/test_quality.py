import numpy as np
import pytest

from bids_app.core.imaging.filters import smooth_volume
from bids_app.core.imaging.volume import Grid, Volume
from bids_app.participant.anat.quality import estimate_fwhm

FWHM_PER_SIGMA = 2.355


@pytest.mark.parametrize("sigma_mm", [1.5, 2.5])
def test_estimate_fwhm_recovers_width_of_gaussian_kernel(rng, sigma_mm):
    grid = Grid.from_bounds((0, 0, 0), (70, 70, 70), 1)
    field = smooth_volume(Volume(rng.standard_normal(grid.shape), grid.affine), sigma_mm)
    points = grid.compute_points()[:, 8:-8, 8:-8, 8:-8].reshape(3, -1)
    assert estimate_fwhm(field, np.ones(grid.shape, bool), points) == pytest.approx(FWHM_PER_SIGMA * sigma_mm, rel=0.08)
