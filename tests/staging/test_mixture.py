import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from bids_app.staging.mixture import BiomarkerMixtures

SEEDS = st.integers(0, 2**32 - 1)


def fit_heavy_tailed_mixtures(seed, use_kde):
    rng = np.random.default_rng(seed)
    event_probabilities = rng.random((60, 4)) ** 3
    return BiomarkerMixtures.fit(rng.standard_t(3, (60, 4)) + 2 * event_probabilities, event_probabilities, use_kde)


@given(SEEDS, st.booleans())
def test_log_ratios_are_non_decreasing(seed, use_kde):
    log_ratios = fit_heavy_tailed_mixtures(seed, use_kde).compute_log_ratios(np.linspace([-30] * 4, [30] * 4, 200))
    assert (np.diff(log_ratios, axis=0) >= -1e-12).all()


@given(SEEDS, st.booleans())
def test_log_ratio_of_missing_value_is_zero(seed, use_kde):
    assert not fit_heavy_tailed_mixtures(seed, use_kde).compute_log_ratios(np.full((1, 4), np.nan)).any()


@given(SEEDS)
def test_log_ratios_match_numpy_interpolation(seed):
    rng = np.random.default_rng(seed)
    event_probabilities = rng.random((60, 4))
    mixtures = BiomarkerMixtures.fit(rng.standard_normal((60, 4)) + 2 * event_probabilities, event_probabilities)
    values = np.vstack([rng.normal(0, 5, (40, 4)), mixtures.grid.T])
    expected = [np.interp(*arguments) for arguments in zip(values.T, mixtures.grid, mixtures.log_ratio, strict=True)]
    np.testing.assert_allclose(mixtures.compute_log_ratios(values).T, expected, atol=1e-12)


def test_all_missing_biomarker_does_not_affect_others(rng):
    event_probabilities = rng.random((60, 4))
    values = rng.standard_normal((60, 4)) + 3 * event_probabilities
    actual = BiomarkerMixtures.fit(
        np.column_stack([values, np.full(60, np.nan)]), event_probabilities[:, [0, 1, 2, 3, 0]]
    )
    expected = BiomarkerMixtures.fit(values, event_probabilities)
    assert np.isfinite(actual.log_ratio).all()
    np.testing.assert_allclose(actual.log_ratio[:4], expected.log_ratio, atol=1e-5)
