import numpy as np
import pytest

from bids_app.core.atlases import pack
from bids_app.core.imaging.sampling import resample_volume
from bids_app.participant.anat.bias import compute_local_variation, estimate_bias_field
from bids_app.simulate.artefacts import simulate_bias_field


def estimate_log_gain(image, priors, stiffness):
    variation = compute_local_variation(image, image.grid)
    return estimate_bias_field(image, variation, priors, stiffness, 12).compute_log_gain(image.grid)


@pytest.fixture(scope="module")
def priors(template_2mm):
    return resample_volume(pack.load_tissue_priors(), template_2mm.grid).data


def test_estimate_bias_field_recovers_simulated_field(rng, template_2mm, priors):
    gain = simulate_bias_field(template_2mm.grid, rng, 0.25)

    biased_log_gain = estimate_log_gain(template_2mm.with_data(template_2mm.data * gain), priors, 1e-5)

    error = biased_log_gain - estimate_log_gain(template_2mm, priors, 1e-5) - np.log(gain)
    assert np.std(error[priors.sum(0) > 0.5]) < 0.01


def test_stiff_bias_field_does_not_absorb_cavity(template_2mm, priors):
    x, y, z = template_2mm.grid.compute_points()
    cavity_mask = (x + 40) ** 2 + (y + 15) ** 2 + (z - 30) ** 2 < 25**2
    image = template_2mm.with_data(np.where(cavity_mask, np.float32(25), template_2mm.data))

    error = estimate_log_gain(image, priors, 2e-4) - estimate_log_gain(template_2mm, priors, 2e-4)

    assert np.abs(error[cavity_mask]).max() < 0.1  # the cavity's log intensity is 1.2 lower
