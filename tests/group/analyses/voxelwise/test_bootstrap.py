"""The voxelwise t statistic and its bootstrap, against SciPy and refits by statsmodels."""

import numpy as np
import pytest
import statsmodels.api as sm
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse, stats

from bids_app.core.errors import DataError
from bids_app.group.analyses.voxelwise.bootstrap import VoxelwiseModel, resample_within_sites
from bids_app.stats.adjustment import DesignMatrix

SEEDS = st.integers(0, 2**32 - 1)
IS_GROUP_B = np.repeat([False, True], (14, 8))
NO_NEIGHBOURS = sparse.csr_array((4, 4), dtype=bool)
CHAIN = sparse.csr_array(np.eye(4, k=1) + np.eye(4, k=-1), dtype=bool)


def draw_heteroscedastic_sample(rng):
    """Return the values of four voxels, with three times the SD in group B, and two confounded covariates."""
    covariates = rng.standard_normal((22, 2)) * [1, 1e5] + IS_GROUP_B[:, None]
    return rng.standard_normal((22, 4)) * (1 + 2 * IS_GROUP_B[:, None]) + covariates[:, :1], covariates


def refit_t_values(values, covariates):
    """Return the t values and the variance ratios of voxels that form `CHAIN`, from one regression for each."""
    fits = [sm.OLS(column, np.column_stack([IS_GROUP_B, sm.add_constant(covariates)])).fit() for column in values.T]
    group_masks = np.array([~IS_GROUP_B, IS_GROUP_B])
    df_a, df_b = group_masks @ (1 - fits[0].get_influence().hat_matrix_diag)
    weight_a, weight_b = group_masks @ np.linalg.pinv(fits[0].model.exog)[0] ** 2
    ss_a, ss_b = group_masks @ np.column_stack([fit.resid**2 for fit in fits])
    neighbourhoods = CHAIN.toarray() + np.eye(4)
    smoother = np.linalg.matrix_power(neighbourhoods / neighbourhoods.sum(1, keepdims=True), 3)
    ratios = (smoother @ ss_b / df_b) / (smoother @ ss_a / df_a)
    variances = (ss_a + ss_b / ratios) / (df_a + df_b) * (weight_a + weight_b * ratios)
    return np.array([fit.params[0] for fit in fits]) / np.sqrt(variances), ratios


def residualise(values, covariates):
    return np.column_stack([sm.OLS(column, sm.add_constant(covariates)).fit().resid for column in values.T])


@given(SEEDS)
def test_t_without_covariates_or_neighbours_is_welch(seed):
    values, covariates = draw_heteroscedastic_sample(np.random.default_rng(seed))
    model = VoxelwiseModel.from_design(DesignMatrix(values, covariates[:, :0]), IS_GROUP_B, NO_NEIGHBOURS)
    ((actual,),) = model.iter_t_values(np.empty((0, 22), int))
    expected = stats.ttest_ind(values[IS_GROUP_B], values[~IS_GROUP_B], equal_var=False).statistic
    np.testing.assert_allclose(actual, expected, atol=1e-3)


@given(SEEDS)
def test_observed_and_resampled_t_match_refit(seed):
    rng = np.random.default_rng(seed)
    values, covariates = draw_heteroscedastic_sample(rng)
    indices = resample_within_sites(np.zeros(22), 2, rng)
    model = VoxelwiseModel.from_design(DesignMatrix(values, covariates), IS_GROUP_B, CHAIN)
    actual = np.vstack(list(model.iter_t_values(indices)))

    residuals = stats.zscore(residualise(values, covariates))
    observed, ratios = refit_t_values(residuals, covariates)
    sds = np.where(IS_GROUP_B[:, None], np.sqrt(ratios), 1)
    errors = residualise(residuals / sds, covariates)
    expected = [observed, *(refit_t_values(errors[index] * sds, covariates)[0] for index in indices)]
    np.testing.assert_allclose(actual, expected, atol=1e-3)


def test_t_is_finite_at_constant_and_missing_values(rng):
    values, covariates = draw_heteroscedastic_sample(rng)
    values[:, 0] = 1
    values[IS_GROUP_B, 1] = 0
    values[:3, 2] = np.nan
    model = VoxelwiseModel.from_design(DesignMatrix(values, covariates[:, :0]), IS_GROUP_B, NO_NEIGHBOURS)
    actual = np.vstack(list(model.iter_t_values(resample_within_sites(np.zeros(22), 20, rng))))
    assert np.isfinite(actual).all()
    assert not actual[:, 0].any()


def test_covariate_that_determines_group_raises_data_error(rng):
    design = DesignMatrix(draw_heteroscedastic_sample(rng)[0], IS_GROUP_B[:, None].astype(float))
    with pytest.raises(DataError, match="22 participants and 1 covariate"):
        VoxelwiseModel.from_design(design, IS_GROUP_B, CHAIN)


def test_large_site_is_bootstrapped_and_small_site_is_permuted(rng):
    sites = np.repeat(["large", "small"], (12, 4))
    indices = resample_within_sites(sites, 50, rng)
    assert (sites[indices] == sites).all()
    assert any(len(set(row)) < 12 for row in indices[:, :12])
    assert (np.sort(indices[:, 12:]) == np.arange(12, 16)).all()
