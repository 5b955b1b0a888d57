"""Every bundled region and measured column has a display name, and a user's names are displayed unchanged."""

import re

import numpy as np
import pytest

from bids_app.core.atlases import pack
from bids_app.core.atlases.regions import MAIN_LABELS, NEUROMORPHOMETRICS_REGIONS, STAGING_REGIONS
from bids_app.core.imaging.volume import Volume
from bids_app.dataset.quality import build_absolute_qc_rules
from bids_app.group.features.specs import FeatureSetParser, build_imaging_block_specs
from bids_app.report import display_names
from bids_app.report.qc_status import format_qc_reason

USER_ATLAS = pack.Atlas("my_atlas", Volume(np.ones((1, 1, 1), int), np.eye(4)), {1: "my_Region"})
BLOCKS = FeatureSetParser(["my_table", "volumes-x+y"], {USER_ATLAS.name: USER_ATLAS}).block_specs
ABBREVIATION_PATTERN = re.compile(r"_|\b(scp|mcp|dc|tiv|csf|roi|pca|fw|gm|dti|vent)\b")


def find_abbreviated_names(names):
    return [name for name in names if ABBREVIATION_PATTERN.search(name)]


@pytest.fixture(params=[path.stem for path in sorted(pack.ATLAS_DIRECTORY.glob("*.tsv"))])
def atlas_display_names(request):
    """The display name of each region of a bundled atlas."""
    return {name: display_names.format_region_name(name) for name in pack.load_region_names(request.param).values()}


@pytest.fixture
def set_display_names():
    blocks = build_imaging_block_specs(())
    return [display_names.format_feature_set_name(name, blocks) for name in blocks]


def test_atlas_region_names_have_no_abbreviations(atlas_display_names):
    assert find_abbreviated_names(atlas_display_names.values()) == []


def test_atlas_region_names_are_unique(atlas_display_names):
    assert len(set(atlas_display_names.values())) == len(atlas_display_names)


def test_atlas_region_names_end_with_side(atlas_display_names):
    actual = [display_name.endswith(", left") for display_name in atlas_display_names.values()]
    expected = [name.endswith("_left") for name in atlas_display_names]
    assert actual == expected


def test_volume_region_names_have_no_abbreviations():
    regions = (*MAIN_LABELS, *STAGING_REGIONS, *NEUROMORPHOMETRICS_REGIONS)
    assert find_abbreviated_names(map(display_names.format_region_name, regions)) == []


def test_feature_set_names_have_no_abbreviations(set_display_names):
    assert find_abbreviated_names(set_display_names) == []


def test_feature_set_names_are_unique(set_display_names):
    assert len(set(set_display_names)) == len(set_display_names)


@pytest.mark.parametrize(
    ("set_name", "column", "expected"),
    [
        ("volumes", "scp_left", "superior cerebellar peduncle, left: volume (mm³)"),
        ("volumes", "frontal_asymmetry", "frontal cortex: volume asymmetry"),
        ("staging-volumes", "whole_brain", "whole brain: volume (mm³)"),
        ("planimetry", "midbrain_area", "midbrain: midsagittal area (mm²)"),
        ("planimetry", "mrpi_2", "MR parkinsonism index 2.0"),
        ("fw-roi", "fa_t_pons_right", "pons, right: tissue fractional anisotropy"),
        ("volumes+dti-roi", "md_pons_right", "pons, right: mean diffusivity (mm²/s)"),
        ("volumes+planimetry", "mrpi", "MR parkinsonism index"),
        ("mrpi+planimetry", "mrpi_2", "MR parkinsonism index 2.0"),
        ("staging-volumes+my_table", "putamen", "putamen"),
        ("dti-roi+dti-JHU", "dti-JHU_fa_fornix", "fornix: fractional anisotropy"),
        ("gm-my_atlas", "gm_my_Region", "my_Region: grey-matter amount"),
        ("gm-my_atlas+gm-roi", "gm_frontal_pole", "frontal pole: grey-matter amount"),
        ("my_table", "scp_left", "scp_left"),
        ("volumes+my_table", "nfl_Serum", "nfl_Serum"),
        ("volumes-x+y", "pons", "pons"),
    ],
)
def test_format_feature_name_uses_block_of_column(set_name, column, expected):
    assert display_names.format_feature_name(column, set_name, BLOCKS, include_unit=True) == expected


def test_format_feature_name_gives_atlas_of_added_nucleus():
    actual = display_names.format_feature_name("fw_dentate_left", "fw-roi", BLOCKS, include_source=True)
    assert actual.endswith("[Parkinsonism]")


def test_format_feature_phrase_puts_side_before_region():
    actual = display_names.format_feature_phrase("md_midbrain_left", "dti-roi", BLOCKS, include_source=True)
    assert actual == "the mean diffusivity of the left midbrain [Eve]"


@pytest.mark.parametrize(("name", "expected"), [("tiv", "intracranial volume"), ("my_Score", "my_Score")])
def test_format_variable_name_changes_only_recognised_variables(name, expected):
    assert display_names.format_variable_name(name) == expected


def test_format_qc_reason_uses_display_names_and_units():
    scan = {"failure": None, "is_overridden": False, "protocol": None}
    scan |= {"max_relative_displacement": 3.01, "striped_volumes": 12}
    expected = "largest displacement between volumes of 3.01 mm is over 3 mm; striped volumes (12) is over 10"
    assert format_qc_reason(scan, build_absolute_qc_rules(3, 10)) == expected


def test_joined_set_attributes_column_to_atlas_that_has_its_region():
    name = display_names.format_feature_name(
        "fa_body_of_corpus_callosum", "dti-roi+dti-JHU", BLOCKS, include_source=True
    )
    assert name.endswith("[JHU]")
