"""Skeletonisation of mean FA, and projection of individual maps onto the skeleton."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bids_app.core.atlases import pack
from bids_app.core.imaging.sampling import sample_volume
from bids_app.core.imaging.volume import Grid, Volume
from bids_app.core.imaging.warp import Warp
from bids_app.group.features.skeleton import (
    Skeleton,
    build_white_matter_skeleton,
    compute_mean_fa,
    project_to_skeleton,
    resample_fa_to_template,
)

GRID = Grid.from_bounds((-20,) * 3, (20,) * 3, 1.0)
IDENTITY_WARP = Warp.from_affine(np.eye(4))
MIN_COVERED_Z_MM = -20
X_NORMAL_INDEX = 8  # the value of `Skeleton.normal_indices` for a normal along x


def make_planar_tract(axis, centre_mm, peak_fa=0.7):
    """Return an FA map with a Gaussian profile along `axis`."""
    profile = np.exp(-0.5 * ((GRID.compute_points()[axis] - centre_mm) / 2.5) ** 2)
    return Volume(0.1 + (peak_fa - 0.1) * profile, GRID.affine)


def make_coverage_mask(fa, min_z_mm):
    return fa.with_data((fa.data > 0) & (fa.grid.compute_points()[2] > min_z_mm))


@given(st.integers(0, 2), st.integers(-5, 5), st.sampled_from([-2, 2]))
def test_projection_onto_planar_skeleton_recovers_shifted_peak(axis, centre_mm, shift_mm):
    skeleton = Skeleton.from_mean_fa(make_planar_tract(axis, centre_mm))
    assert set(skeleton.mask.find_nonzero_points()[axis]) == {centre_mm}
    assert len(skeleton) == 35 * 35
    shifted_fa = make_planar_tract(axis, centre_mm + shift_mm, peak_fa=0.6)
    points = skeleton.find_projection_points(shifted_fa.data)
    assert set(points[axis]) == {centre_mm + shift_mm}
    np.testing.assert_allclose(sample_volume(shifted_fa, points), 0.6, atol=1e-5)


def test_projection_search_excludes_adjacent_tract():
    mean_fa = Volume(np.maximum(make_planar_tract(0, -6).data, make_planar_tract(0, 6).data), GRID.affine)
    skeleton = Skeleton.from_mean_fa(mean_fa)
    lesioned_fa = np.maximum(make_planar_tract(0, -6, peak_fa=0.3).data, make_planar_tract(0, 6, peak_fa=0.9).data)
    np.testing.assert_array_equal(skeleton.find_projection_points(lesioned_fa), skeleton.mask.find_nonzero_points())


@pytest.fixture(scope="module")
def template_fa():
    return pack.load_fa_template()


@pytest.fixture(scope="module")
def complete_fa(template_fa):
    return resample_fa_to_template(template_fa, make_coverage_mask(template_fa, -99), IDENTITY_WARP)


@pytest.fixture(scope="module")
def cohort_skeleton(template_fa, complete_fa):
    """The skeleton of four complete scans and one that is truncated below `MIN_COVERED_Z_MM`."""
    truncated_fa = resample_fa_to_template(
        template_fa, make_coverage_mask(template_fa, MIN_COVERED_Z_MM), IDENTITY_WARP
    )
    return build_white_matter_skeleton(compute_mean_fa([complete_fa] * 4 + [truncated_fa]))


@pytest.fixture(scope="module")
def shifted_fa(template_fa):
    return np.roll(template_fa.data, 2, axis=0)


@pytest.fixture(scope="module")
def projected_values(template_fa, shifted_fa, cohort_skeleton):
    """The projections of FA and of 1 - FA, for a truncated scan that is misregistered along x."""
    metrics = template_fa.with_data(np.stack([shifted_fa, 1 - shifted_fa]))
    return project_to_skeleton(
        cohort_skeleton, metrics, make_coverage_mask(template_fa, MIN_COVERED_Z_MM), IDENTITY_WARP
    )


def test_truncated_scan_does_not_shrink_cohort_skeleton(template_fa, complete_fa, cohort_skeleton):
    expected = len(build_white_matter_skeleton(template_fa.with_data(complete_fa)))
    assert len(cohort_skeleton) == pytest.approx(expected, rel=0.005)
    assert 90_000 < len(cohort_skeleton) < 180_000


def test_projection_is_nan_outside_coverage(cohort_skeleton, projected_values):
    z_mm = cohort_skeleton.mask.find_nonzero_points()[2]
    assert np.isnan(projected_values[:, z_mm < MIN_COVERED_Z_MM]).all()


def test_projection_reduces_misregistration_error(template_fa, shifted_fa, cohort_skeleton, projected_values):
    expected = template_fa.data[cohort_skeleton.mask.data]
    is_normal_along_shift = cohort_skeleton.normal_indices == X_NORMAL_INDEX
    unprojected_error = np.nanmean(np.abs(shifted_fa[cohort_skeleton.mask.data] - expected)[is_normal_along_shift])
    projected_error = np.nanmean(np.abs(projected_values[0] - expected)[is_normal_along_shift])
    assert projected_error < 0.6 * unprojected_error


def test_other_metrics_are_sampled_at_fa_projection_points(projected_values):
    np.testing.assert_allclose(projected_values.sum(0)[~np.isnan(projected_values[0])], 1, atol=1e-5)
