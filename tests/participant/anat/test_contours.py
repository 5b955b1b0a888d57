import numpy as np
import pytest

from bids_app.participant.anat.contours import OFFSETS_MM, compute_normals, estimate_offsets, rasterise_outline


def make_clockwise_circle(radius):
    angles = np.linspace(0, 2 * np.pi, 200, endpoint=False)
    return radius * np.stack([np.sin(angles), np.cos(angles)])


def test_rasterised_outline_has_the_enclosed_pixels_within_the_image():
    mask = rasterise_outline(make_clockwise_circle(20.3) + np.array([[25], [5]]), (50, 40))

    rows, columns = np.indices(mask.shape)
    np.testing.assert_array_equal(mask, np.hypot(rows - 25, columns - 5) < 20.3)


def test_normals_of_clockwise_curve_point_outward():
    np.testing.assert_allclose(
        compute_normals(make_clockwise_circle(15))[:, 20:-20], make_clockwise_circle(1)[:, 20:-20], atol=0.01
    )


def test_offsets_bridge_a_gap_and_ignore_a_short_stronger_edge():
    expected_offsets = np.linspace(-1, 0.5, 60)
    log_likelihoods = 5 * np.exp(-0.5 * ((OFFSETS_MM - expected_offsets[:, None]) / 0.6) ** 2)
    log_likelihoods[25:33] = 8 * np.exp(-0.5 * ((OFFSETS_MM - 3.5) / 0.6) ** 2)

    assert estimate_offsets(log_likelihoods) == pytest.approx(expected_offsets, abs=0.1)
