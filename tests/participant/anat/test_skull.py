from functools import cache

import numpy as np
import pytest
from scipy import ndimage

from bids_app.core.imaging.volume import Volume, make_translation
from bids_app.participant.anat.skull import estimate_intracranial_fraction
from bids_app.participant.anat.tissues import TissueModel

CAVITY_RADIUS_MM = 70
CENTRE = np.array([0, -20, 5.0])


@cache
def make_radius_image():
    image = Volume(np.zeros((180, 180, 180), np.float32), make_translation(CENTRE - 89.5))
    return image.with_data(np.linalg.norm(image.grid.compute_points() - CENTRE[:, None, None, None], axis=0))


def measure_cavity_radius(csf_thickness_mm, csf, bone, marrow, half_width_mm=90):
    """Simulate a noisy spherical head, and return the radius of the upper half of its estimated cavity."""
    radii = make_radius_image()
    brain_depth = -1.5 - csf_thickness_mm
    # White matter, cortex, CSF, dura, inner table, marrow, outer table, scalp and air.
    boundaries = CAVITY_RADIUS_MM + np.array([brain_depth - 3, brain_depth, -1.5, 0, 2, 6, 8, 14])
    intensities = np.float32([1, 0.7, csf, 0.5, bone, marrow, bone, 1.5, 0])
    signal = ndimage.gaussian_filter(intensities[np.digitize(radii.data, boundaries)], 0.6)
    noise = 0.08 * np.random.default_rng(0).standard_normal((2, *signal.shape), np.float32)
    head = radii.with_data(np.hypot(signal + noise[0], noise[1]))
    head = head.crop((slice(90 - half_width_mm, 90 + half_width_mm), slice(0, 180), slice(0, 180)))
    coarse_radii = Volume(radii.data[::2, ::2, ::2], radii.affine @ np.diag([2, 2, 2, 1]))
    envelope = coarse_radii.with_data(np.clip((CAVITY_RADIUS_MM + brain_depth + 2 - coarse_radii.data) / 2, 0, 1))
    log_gain = envelope.with_data(np.zeros_like(envelope.data))

    cavity = estimate_intracranial_fraction(head, log_gain, TissueModel(csf, 0.7, 1), envelope, np.eye(4))

    upper_volume = cavity.data[:, :, 45:].sum() * cavity.grid.voxel_volume
    return np.cbrt(upper_volume / (2 / 3 * np.pi))


@pytest.mark.parametrize("csf_thickness_mm", [1, 4, 8])
@pytest.mark.parametrize(("csf", "bone", "marrow"), [(0.12, 0.15, 0.9), (0.35, 0.03, 0.9)], ids=["dark", "bright"])
def test_cavity_ends_at_inner_table_for_any_csf_thickness(csf_thickness_mm, csf, bone, marrow):
    assert measure_cavity_radius(csf_thickness_mm, csf, bone, marrow) == pytest.approx(CAVITY_RADIUS_MM, abs=0.7)


def test_cavity_excludes_marrow_as_dark_as_dura():
    assert measure_cavity_radius(2, csf=0.12, bone=0.15, marrow=0.45) == pytest.approx(CAVITY_RADIUS_MM, abs=0.7)


def test_cavity_is_unchanged_if_field_of_view_ends_in_scalp():
    intensities = {"csf": 0.12, "bone": 0.15, "marrow": 0.9}
    actual = measure_cavity_radius(4, **intensities, half_width_mm=CAVITY_RADIUS_MM + 9)
    assert actual == pytest.approx(measure_cavity_radius(4, **intensities), abs=0.1)
