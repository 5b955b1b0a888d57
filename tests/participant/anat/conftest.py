import pytest

from bids_app.core.atlases import pack
from bids_app.core.imaging.sampling import resample_volume


@pytest.fixture(scope="session")
def template_2mm():
    return resample_volume(pack.load_t1w_template(), pack.load_territory_fractions().grid)
