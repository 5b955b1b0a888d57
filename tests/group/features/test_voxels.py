import numpy as np
import pandas as pd
import pytest

from bids_app.core.atlases import pack
from bids_app.group.features.voxels import embed_maps, get_template_brain_mask


@pytest.fixture(scope="module")
def embedded_maps():
    """Eleven maps, of which the last lacks much of the brain, with their table and embedding."""
    rng = np.random.default_rng(0)
    maps = [0.5 + 0.1 * rng.standard_normal(pack.OUTPUT_GRID.shape, np.float32) for _ in range(11)]
    maps[10][:, :, 50:] = np.nan
    voxels = np.array([image[get_template_brain_mask()] for image in maps])
    return maps, *embed_maps({"gm": voxels}, ("gm",), pd.RangeIndex(11))


def test_embed_maps_excludes_incomplete_map(embedded_maps):
    _, table, _ = embedded_maps
    assert list(table.index) == list(range(10))


def test_embedding_preserves_differences_and_distances(embedded_maps):
    maps, table, embedding = embedded_maps
    embedded_difference = table.loc[0] - table.loc[1]
    weight_map = embedding.build_weight_maps(embedded_difference)["gm"].data
    expected = (maps[0] - maps[1])[weight_map != 0]
    np.testing.assert_allclose(weight_map[weight_map != 0], expected, atol=1e-4)
    assert np.linalg.norm(embedded_difference) == pytest.approx(np.linalg.norm(expected), rel=1e-4)
