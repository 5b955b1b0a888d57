import numpy as np
import pytest
from scipy import ndimage

from bids_app.participant.anat.sheet_model import fit_sheet

OFFSETS_MM = np.arange(-5.5, 7.1, 0.5)
SQUARE_POINTS = np.mgrid[-1:1:9j, -1:1:9j]
U, V = SQUARE_POINTS[:, np.hypot(*SQUARE_POINTS) <= 1]
GREY = 0.7


def simulate_profiles(rng, thickness_mm, cleft_mm, voxel_mm):
    """Return noisy profiles through a tilted sheet, averaged over voxels of `voxel_mm` and slightly smoothed."""
    step_mm = 0.01
    depths_mm = np.arange(-550, 701) * step_mm - (0.6 * U - 0.3 * V - thickness_mm / 2 + 0.4)[:, None]
    layers = np.select([depths_mm < 0, depths_mm < thickness_mm, depths_mm < thickness_mm + cleft_mm], [0, 1, 0], GREY)
    blurred = ndimage.gaussian_filter1d(ndimage.uniform_filter1d(layers, round(voxel_mm / step_mm)), 0.55 / step_mm)
    profiles = blurred[:, ::50]
    return profiles + rng.normal(0, 0.04, profiles.shape)


@pytest.mark.parametrize(
    ("thickness_mm", "cleft_mm", "voxel_mm"), [(4.2, 0.3, 1.0), (3.2, 0.6, 1.25), (2.0, 1.0, 1.0), (1.5, 1.5, 1.25)]
)
def test_thickness_is_recovered(rng, thickness_mm, cleft_mm, voxel_mm):
    profiles = simulate_profiles(rng, thickness_mm, cleft_mm, voxel_mm)

    fit = fit_sheet(profiles, OFFSETS_MM, U, V, GREY, np.hypot(0.4, 0.45 * voxel_mm))

    assert fit.mean_thickness_mm == pytest.approx(thickness_mm, abs=0.1)
    assert fit.midsurface_gradient == pytest.approx([0.6, -0.3], abs=0.1)


def test_thickness_ignores_bright_artefact_over_part_of_the_cleft(rng):
    profiles = simulate_profiles(rng, 3.2, 0.6, 1.0)
    profiles[V < -0.2] += 0.9 * np.exp(-0.5 * (OFFSETS_MM - 3) ** 2)

    assert fit_sheet(profiles, OFFSETS_MM, U, V, GREY, 0.6).mean_thickness_mm == pytest.approx(3.2, abs=0.15)
