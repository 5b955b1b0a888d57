import pytest

from bids_app.core.feature_columns import get_column_measure, index_block_columns, list_asymmetry_columns
from bids_app.core.measures import BlockSpec

VOLUMES = BlockSpec("volumes", "volumes", ("volume",))
PLANIMETRY = BlockSpec("planimetry", "planimetry", ("area", "width", "ratio", "index"))
USER_ATLAS_BLOCK = BlockSpec("both-mine", "atlas", ("fa", "fa_t"), "mine", ("pons_asymmetry_1",))
USER_TABLE = BlockSpec("mine", "table")


@pytest.mark.parametrize(
    ("spec", "column_name", "expected"),
    [
        (VOLUMES, "scp_left", ("scp_left", "volume")),
        (VOLUMES, "scp_asymmetry", ("scp", "asymmetry")),
        (PLANIMETRY, "frontal_horns_width", ("frontal_horns", "width")),
        (PLANIMETRY, "midbrain_to_pons", ("midbrain_to_pons", "ratio")),
        (USER_ATLAS_BLOCK, "fa_t_pons_asymmetry_1", ("pons_asymmetry_1", "fa_t")),
    ],
)
def test_index_block_columns_gives_region_and_measure(spec, column_name, expected):
    assert index_block_columns(spec)[column_name] == expected


@pytest.mark.parametrize(
    ("spec", "column_name", "expected"),
    [(VOLUMES, "pons_left", "volume"), (VOLUMES, "pons_asymmetry", None), (USER_TABLE, "fa_pons_left", None)],
)
def test_get_column_measure_returns_only_defined_measures(spec, column_name, expected):
    assert get_column_measure(spec, column_name) == expected


@pytest.mark.parametrize(("spec", "expected"), [(VOLUMES, True), (PLANIMETRY, False), (USER_TABLE, False)])
def test_only_volumes_have_asymmetry_columns(spec, expected):
    assert ("pons_asymmetry" in list_asymmetry_columns(spec)) == expected
