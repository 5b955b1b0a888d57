from itertools import product

import numpy as np
import pytest
from scipy import special, stats

from bids_app.staging import curves
from bids_app.staging.path_updates import update_shape_posterior


@pytest.mark.parametrize("path_count", [1, 2])
def test_shape_posterior_matches_quadrature(rng, path_count):
    dictionary = rng.random((2, 3, 4))
    family_weights = np.array([0.3, 0.7])
    state_precisions = rng.uniform(1, 5, 4 * path_count)
    residual_totals = rng.normal(3, 2, 4 * path_count)
    means = np.zeros(4 * path_count)
    variances = np.zeros(4 * path_count)
    family_counts = np.zeros(2)
    divergence = update_shape_posterior(
        dictionary,
        family_weights,
        1.0,
        0.5,
        residual_totals,
        state_precisions,
        means,
        variances,
        family_counts,
        np.zeros(2),
    )

    shapes = np.array([np.concatenate(pair) for family in dictionary for pair in product(family, repeat=path_count)])
    amplitudes = np.linspace(-6, 8, 4001)
    paths = amplitudes[:, None, None] * shapes
    prior = stats.norm.pdf(amplitudes, 1, np.sqrt(0.5))[:, None] * np.repeat(family_weights, len(shapes) // 2)
    posterior = prior * np.exp(paths @ residual_totals - 0.5 * paths**2 @ state_precisions)
    prior /= prior.sum()
    posterior /= posterior.sum()
    np.testing.assert_allclose(family_counts, posterior.sum(0).reshape(2, -1).sum(1))
    np.testing.assert_allclose(means, np.tensordot(posterior, paths))
    np.testing.assert_allclose(variances, np.tensordot(posterior, paths**2) - means**2)
    assert divergence == pytest.approx(special.rel_entr(posterior, prior).sum())


def test_smooth_path_recovers_a_curved_course(rng):
    times = rng.random((200, 1))
    expected = 4 * np.tile(times, 8)
    expected[:, :2] = 3 * np.sin(np.pi * times)
    scores = expected + rng.standard_normal(expected.shape)
    responsibilities = curves.initialise_responsibilities(scores, 24)
    smooth_fit = curves.fit_smooth_path(scores, np.eye(8), responsibilities)
    line_fit = curves.fit_progression_paths(scores, np.eye(8), curves.build_linear_shapes(24), responsibilities)
    assert np.std(smooth_fit.responsibilities @ smooth_fit.means - expected) < 0.5
    assert smooth_fit.log_evidence > line_fit.log_evidence
