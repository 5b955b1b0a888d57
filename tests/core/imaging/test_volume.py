import numpy as np
from hypothesis import given

from bids_app.core.imaging.sampling import sample_volume
from tests.support.volumes import SEEDS, draw_random_volume

CROP_BOX = (slice(1, 4), slice(0, 3), slice(2, 5))


@given(SEEDS)
def test_as_ras_and_crop_preserve_world_coordinates(seed):
    volume = draw_random_volume(np.random.default_rng(seed))
    cropped = volume.as_ras().crop(CROP_BOX)
    np.testing.assert_allclose(sample_volume(volume, cropped.grid.compute_points()), cropped.data, atol=1e-3)


@given(SEEDS)
def test_embed_in_grid_undoes_as_ras_and_crop(seed):
    volume = draw_random_volume(np.random.default_rng(seed))
    embedded = volume.as_ras().crop(CROP_BOX).embed_in_grid(volume.grid).data
    assert np.count_nonzero(embedded) == 27
    np.testing.assert_array_equal(embedded[embedded > 0], volume.data[embedded > 0])
