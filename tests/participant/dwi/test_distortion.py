"""Estimation of distortion against a T1w."""

import numpy as np

from bids_app.core.imaging.sampling import sample_volume
from bids_app.participant.dwi.align import align_series
from bids_app.participant.dwi.distortion import estimate_distortion_from_t1w
from tests.support.diffusion import simulate_frontal_distortion


def test_t1w_estimate_reduces_simulated_distortion(motionless_series, aligned_series, anatomy):
    series, true_displacement = simulate_frontal_distortion(motionless_series, 1)
    distortion, _ = estimate_distortion_from_t1w(align_series(series), anatomy.tissue_fractions)
    points = aligned_series.mask.find_nonzero_points()
    actual = sample_volume(distortion.displacement_mm, points)
    expected = sample_volume(true_displacement, points)
    assert np.std(actual - expected) < 0.7 * np.std(expected)


def test_t1w_estimate_is_small_without_distortion(aligned_series, anatomy):
    distortion, _ = estimate_distortion_from_t1w(aligned_series, anatomy.tissue_fractions)
    assert np.std(sample_volume(distortion.displacement_mm, aligned_series.mask.find_nonzero_points())) < 0.5
