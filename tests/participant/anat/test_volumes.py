from bids_app.core.atlases.regions import LESION_REGION
from tests.support.morphometry import get_volumes


def test_healthy_brain_has_negligible_lesion_volume(anatomy):
    assert get_volumes(anatomy)[LESION_REGION] < 500


def test_healthy_midbrain_volume_is_in_normal_range(anatomy):
    assert 5500 < get_volumes(anatomy)["midbrain"] < 7500
