import numpy as np
import pytest

from bids_app.core.atlases import pack
from bids_app.core.imaging.morphology import dilate_mask
from bids_app.participant.anat.cavities import find_cavities
from bids_app.participant.anat.tissues import TEMPLATE_TISSUE_MODEL


def find_cavities_after_filling(image, csf_mask):
    filled = image.with_data(np.where(csf_mask, np.float32(TEMPLATE_TISSUE_MODEL.csf), image.data))
    return find_cavities(filled, TEMPLATE_TISSUE_MODEL, image.grid.compute_points(), np.zeros_like(csf_mask))


def make_cylinder(image, radius_mm):
    """Return the mask of a cylinder, 36 mm long, in the left frontoparietal white matter."""
    x, y, z = image.grid.compute_points()
    return (np.hypot(x + 38, z - 40) < radius_mm) & (np.abs(y + 15) < 18)


@pytest.mark.parametrize("enlargement_mm", [0.1, 12])
def test_ventricles_of_any_size_are_no_cavity(template_2mm, enlargement_mm):
    ventricles = template_2mm.with_data(pack.load_territory_fractions().data[2] > 0.5)
    assert not find_cavities_after_filling(template_2mm, dilate_mask(ventricles, enlargement_mm).data).mask.data.any()


@pytest.mark.parametrize(("radius_mm", "is_large"), [(6.9, False), (13, True)])
def test_cavity_is_detected_and_classified_by_size(template_2mm, radius_mm, is_large):
    expected = make_cylinder(template_2mm, radius_mm)

    cavities = find_cavities_after_filling(template_2mm, expected)

    assert cavities.mask.data[expected].mean() > 0.95
    assert not cavities.mask.data[~dilate_mask(template_2mm.with_data(expected), 6).data].any()
    assert cavities.large_mask.data.any() == is_large
