"""The initial brain mask, and signal voids."""

from dataclasses import replace

import numpy as np

from bids_app.core.atlases import pack
from bids_app.core.imaging.sampling import sample_volume
from bids_app.participant.dwi.mask import compute_brain_mask, find_signal_voids
from bids_app.simulate.artefacts import add_rician_noise


def test_brain_mask_includes_brainstem_under_strong_bias_field(coarse_series, head):
    points = coarse_series.image.grid.compute_points()
    brainstem_mask = sample_volume(pack.load_atlas("JHU").make_mask("pontine"), head.map_to_template(points)) > 0.5
    distance_mm = np.linalg.norm(points.T - points[:, brainstem_mask].mean(1), axis=-1).T
    bias_field = np.float32(0.15 + (distance_mm / 80).clip(max=1) ** 2)
    image = coarse_series.image.with_data(coarse_series.image.data * bias_field)
    assert compute_brain_mask(replace(coarse_series, image=image)).data[brainstem_mask].all()


def test_blank_slice_and_noise_sphere_are_voids_within_brain_mask(coarse_series, rng):
    image = coarse_series.image.with_data(coarse_series.image.data.copy())
    expected_mask = compute_brain_mask(coarse_series)
    offsets_mm = image.grid.compute_points().T - expected_mask.compute_centroid() - [25, 0, 25]
    sphere_mask = np.linalg.norm(offsets_mm, axis=-1).T < 11
    image.data[:, sphere_mask] = add_rician_noise(0 * image.data[:, sphere_mask], 12, rng)
    blank_index = image.data.shape[-1] // 2 - 2
    image.data[..., blank_index] = 0

    brain_mask = compute_brain_mask(replace(coarse_series, image=image)).data
    void_mask = find_signal_voids(image, coarse_series.gradients, brain_mask).all(0)

    assert np.mean(brain_mask[expected_mask.data]) > 0.99
    assert void_mask[sphere_mask].mean() > 0.95
    assert void_mask[..., blank_index][brain_mask[..., blank_index]].all()
