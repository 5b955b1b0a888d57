import numpy as np
import pytest

from bids_app.core.atlases import pack
from bids_app.core.atlases.regions import make_template_region_mask
from bids_app.core.imaging.sampling import sample_volume
from bids_app.participant.anat.tissues import TEMPLATE_TISSUE_MODEL
from bids_app.participant.anat.ventricles import fit_ventricle_enlargement


@pytest.mark.parametrize("expected_ratio", [1, 3])
def test_enlargement_scales_ventricles_and_preserves_nuclei(template_2mm, expected_ratio):
    """Under an affine of this determinant, the template's own ventricles are `expected_ratio` times too large."""
    affine = np.diag([1 / expected_ratio, 1, 1, 1])
    points = template_2mm.grid.compute_points()

    enlargement = fit_ventricle_enlargement(template_2mm, TEMPLATE_TISSUE_MODEL, points, affine)

    def compute_ratio(region):
        mask = pack.load_t1w_template().with_data(make_template_region_mask(region))
        return sample_volume(mask, enlargement.map_forward(points)).sum() / sample_volume(mask, points).sum()

    assert 0.75 < compute_ratio("lateral_ventricle") / expected_ratio < 1.1  # registration does the rest
    assert [compute_ratio("thalamus"), compute_ratio("putamen")] == pytest.approx([1, 1], abs=0.06)
