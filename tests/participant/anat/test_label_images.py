import numpy as np
import pytest
from scipy import ndimage

from bids_app.core.atlases.regions import LESION_REGION, MAIN_LABELS, MIDBRAIN_NUCLEI, NESTED_LABELS, SIDES
from tests.support.morphometry import get_volumes


def test_label_volumes_match_reported_volumes(anatomy):
    expected = get_volumes(anatomy)
    for label_image, label_ids in ((anatomy.main_labels, MAIN_LABELS), (anatomy.nested_labels, NESTED_LABELS)):
        actual = np.bincount(label_image.data.ravel(), minlength=256) * label_image.grid.voxel_volume
        for region in label_ids.keys() & (set(expected.index) - {LESION_REGION}):
            assert actual[label_ids[region]] == pytest.approx(expected[region], rel=0.07, abs=40), region


def test_each_structure_is_one_piece(anatomy):
    for region, label_id in MAIN_LABELS.items():
        if not region.startswith((LESION_REGION, "lateral_ventricle")):
            assert ndimage.label(anatomy.main_labels.data == label_id)[1] == 1, region


def test_midbrain_nuclei_have_labels_but_no_volumes(anatomy):
    for region in (f"{nucleus}_{side}" for nucleus in MIDBRAIN_NUCLEI for side in SIDES):
        assert NESTED_LABELS[region] in anatomy.nested_labels.data
    assert not get_volumes(anatomy).index.str.startswith(MIDBRAIN_NUCLEI).any()


def test_only_tiv_and_ventral_diencephalon_have_no_label(anatomy):
    labelled_regions = {name.removesuffix("_left").removesuffix("_right") for name in MAIN_LABELS | NESTED_LABELS}
    reported_regions = {name for name in get_volumes(anatomy).index if not name.endswith(SIDES)}
    assert reported_regions - labelled_regions == {"tiv", "ventral_dc"}
