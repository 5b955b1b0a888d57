"""A TIV that is less than a tissue's volume is rejected."""

import numpy as np
import pytest

from bids_app.core.errors import DataError
from bids_app.group.study.validation.head_size import find_undersized_tivs
from tests.support.input_tables import build_text_column, load_table_study, simulate_input_tables


def simulate_tables(tiv_unit_mm3=1):
    """Return participants with `tiv`, features, and grey matter volumes in mm³. The TIV of sub-003 is too small."""
    rng = np.random.default_rng(2)
    participants, features = simulate_input_tables()
    tivs = rng.normal(1.5e6, 1.5e5, len(participants))
    volumes = tivs * rng.normal(0.45, 0.03, len(tivs))
    tivs[2] = 0.95 * volumes[2]
    return participants.assign(tiv=tivs / tiv_unit_mm3), features, volumes


@pytest.mark.parametrize(
    ("column_name", "tiv_unit_mm3", "volume_unit_mm3"),
    [("TotalGrayVol", 1, 1), ("GM volume (ml)", 1, 1000), ("grey_matter", 1000, 1), ("Graue Substanz", 1, 1)],
)
def test_tiv_less_than_tissue_volume_is_rejected_by_name(tmp_path, column_name, tiv_unit_mm3, volume_unit_mm3):
    participants, features, volumes = simulate_tables(tiv_unit_mm3)
    with pytest.raises(DataError, match=r"part of the brain for sub-003 \([^:]*\d\), so") as error_info:
        load_table_study(tmp_path, participants, features.assign(**{column_name: volumes / volume_unit_mm3}))
    assert str(error_info.value).count("sub-") == 1


def test_volume_in_metadata_is_compared_with_tiv_in_features(tmp_path):
    participants, features, volumes = simulate_tables()
    features = features.assign(eTIV=participants.pop("tiv"))
    with pytest.raises(DataError, match="part of the brain for sub-003"):
        load_table_study(tmp_path, participants.assign(gm=volumes), features)


@pytest.mark.parametrize("name", ["tiv", "sub-003"])
def test_accept_keeps_small_tiv(tmp_path, name):
    participants, features, volumes = simulate_tables()
    study = load_table_study(tmp_path, participants, features.assign(TotalGrayVol=volumes), accept=[name])
    assert study.records.metadata_table["tiv"].count() == len(participants)


def test_regions_in_smaller_units_than_tiv_are_not_rejected(tmp_path):
    participants, features, _ = simulate_tables(1000)
    assert (features["roi0"] > participants["tiv"]).any()
    assert load_table_study(tmp_path, participants, features).records.feature_tables["features"].shape == (24, 8)


@pytest.mark.parametrize(("tiv", "expected_count"), [("6e5", 1), ("1.5e6", 0), ("1500", 0)])
def test_single_visit_is_judged_if_units_are_equal(tiv, expected_count):
    volumes = build_text_column("TotalGrayVol", "6.5e5").astype(float).to_frame()
    assert len(list(find_undersized_tivs(build_text_column("tiv", tiv).astype(float), volumes))) == expected_count
