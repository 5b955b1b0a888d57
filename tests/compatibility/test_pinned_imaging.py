"""The T1w, diffusion and change stages, TBSS and VBM give the pinned tables. `record_pins` records a change."""

from tests.compatibility.pins import EXPECTED_DIRECTORY, compute_actual_tables, get_platform_name, read_expected_tables
from tests.compatibility.tables import assert_tables_match, list_differences


def test_participant_level_gives_pinned_tables_of_one_platform(tmp_path):
    """Processors that differ in name can share their kernels, so any recorded platform counts, but only as a whole."""
    actual = compute_actual_tables("participant", tmp_path)
    differences = {
        directory.name: list_differences(actual, read_expected_tables(directory))
        for directory in (EXPECTED_DIRECTORY / "participant").iterdir()
    }
    assert [] in differences.values(), f"this platform is {get_platform_name()}; differences: {differences}"


def test_voxelwise_analyses_give_pinned_tables(tmp_path):
    expected = read_expected_tables(EXPECTED_DIRECTORY / "voxelwise")
    assert_tables_match(compute_actual_tables("voxelwise", tmp_path), expected)
