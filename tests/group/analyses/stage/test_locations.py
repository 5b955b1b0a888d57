"""The anatomical locations of biomarkers, and the slices that show them."""

import pytest

from bids_app.core.atlases.regions import STAGING_REGIONS
from bids_app.core.imaging.sampling import sample_nearest
from bids_app.group.analyses.stage.locations import build_region_mask, locate_biomarker, select_region_slice
from bids_app.group.features.specs import FeatureSetParser, build_imaging_block_specs
from bids_app.report.brains import DEFAULT_SLICE_PLANES, build_slice_plane, compute_slice_points


def compute_visible_area_mm2(mask, planes):
    return sample_nearest(mask, compute_slice_points(planes)).sum()


@pytest.mark.parametrize("region", STAGING_REGIONS)
def test_staging_region_is_visible_on_selected_and_default_slices(region):
    mask = build_region_mask(build_imaging_block_specs({})["staging-volumes"], region, {})
    assert compute_visible_area_mm2(mask, [build_slice_plane(*select_region_slice(mask))]) > 50
    assert compute_visible_area_mm2(mask, DEFAULT_SLICE_PLANES) > 20


@pytest.mark.parametrize(
    ("set_name", "region"), [("volumes", "lateral_ventricle_left"), ("fw-roi", "substantia_nigra_posterior_left")]
)
def test_mask_of_left_region_has_negative_x(set_name, region):
    mask = build_region_mask(build_imaging_block_specs({})[set_name], region, {})
    assert mask.find_nonzero_points()[0].max() < 0


@pytest.mark.parametrize(
    ("column", "expected"),
    [("Midbrain", "midbrain"), ("putamen_left", "putamen_left"), ("f", None), ("pons_to_something", None)],
)
def test_locate_biomarker_matches_table_column_by_full_region_name(column, expected):
    (feature_set,) = FeatureSetParser(["user_table"], {}).parse_feature_sets("user_table")
    location = locate_biomarker(column, feature_set)
    assert (location and location[1]) == expected
