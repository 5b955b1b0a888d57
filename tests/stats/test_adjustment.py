import numpy as np
import pytest
import statsmodels.api as sm
from hypothesis import given
from hypothesis import strategies as st

from bids_app.stats.adjustment import CovariateAdjustment, DesignMatrix
from tests.support.designs import SEEDS


@given(SEEDS, st.sampled_from([0, 0.3]), st.sampled_from([5, 600]))
def test_adjustment_matches_ols_with_group_term_on_observed_rows(seed, missing_fraction, feature_count):
    rng = np.random.default_rng(seed)
    groups = np.repeat([0, 1, 2], 15)
    covariates = rng.normal(60, 8, (45, 2)) + 5 * groups[:, None]
    noise = rng.standard_normal((45, feature_count))
    values = 1e4 + noise + covariates @ rng.standard_normal((2, feature_count)) + groups[:, None]
    values[rng.random(values.shape) < missing_fraction] = np.nan
    design = DesignMatrix(values, covariates, groups=groups)
    adjustment = CovariateAdjustment.fit(design)
    for column in (0, feature_count - 1):
        expected = sm.OLS(values[:, column], np.column_stack([covariates, np.eye(3)[groups]]), missing="drop").fit()
        np.testing.assert_allclose(adjustment.slopes[:, column], expected.params[:2], atol=1e-6)
    adjusted = adjustment.apply(design, adjustment.scale)
    assert (adjusted[np.isnan(values)] == 0).all()
    np.testing.assert_allclose(np.nanstd(np.where(np.isnan(values), np.nan, adjusted), axis=0), 1)
    np.testing.assert_allclose(adjusted.sum(0), 0, atol=1e-6)


def test_feature_determined_by_covariates_has_zero_scale(rng):
    age = rng.normal(60, 8, 30)
    design = DesignMatrix(np.column_stack([2 * age + 1, np.full(30, 7.0)]), np.column_stack([age, age**2]))
    assert CovariateAdjustment.fit(design).scale.tolist() == [0, 0]


@pytest.fixture
def three_site_design(rng):
    """Two large sites that differ in location and scale, and a site of three rows at their average location."""
    sites = np.repeat([0, 1, 2], [200, 200, 3])
    shifts = rng.standard_normal(80)
    values = rng.standard_normal((403, 80)) * np.where(sites == 1, 1.6, 1)[:, None] + np.outer(sites == 1, shifts)
    values[sites == 2] += shifts / 2
    return DesignMatrix(values, values[:, :0], sites=sites, site_count=3)


def test_adjustment_removes_location_and_scale_of_large_sites(three_site_design):
    adjusted = CovariateAdjustment.fit(three_site_design).apply(three_site_design)
    first_site, second_site = (adjusted[three_site_design.sites == site] for site in (0, 1))
    assert np.abs(first_site.mean(0) - second_site.mean(0)).max() < 0.15
    assert second_site.std() / first_site.std() == pytest.approx(1, abs=0.08)


def test_adjustment_shrinks_location_of_small_site(three_site_design):
    raw_shifts = three_site_design.table[three_site_design.sites == 2].mean(0)
    assert CovariateAdjustment.fit(three_site_design).site_shifts[2].std() < 0.2 * raw_shifts.std()
