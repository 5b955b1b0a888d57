import pytest

from bids_app.core.atlases import pack
from bids_app.core.imaging.sampling import resample_volume


@pytest.fixture(scope="package")
def brain():
    """The skull-stripped T1w template at 3 mm."""
    template = pack.load_t1w_template()
    stripped = template.with_data(template.data * pack.load_intracranial_mask().data)
    return resample_volume(stripped, template.grid.with_spacing(3))
