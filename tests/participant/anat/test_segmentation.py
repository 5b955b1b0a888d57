import numpy as np
import pytest

from bids_app.core.atlases import labels, pack
from bids_app.participant.anat.segmentation import _load_native_support
from bids_app.participant.anat.tissues import CSF, GREY, TissueModel


def test_half_filled_voxel_at_caudate_wall_is_half_csf():
    model = TissueModel(0.3, 0.7, 1)
    caudate_intensity = 0.79
    atlas_labels = pack.load_atlas("Neuromorphometrics").labels.data
    wall_mask = np.isin(atlas_labels[GREY], labels.CAUDATE) & np.isin(atlas_labels[CSF], labels.LATERAL_VENTRICLES)
    intensity = np.full(wall_mask.sum(), (model.csf + caudate_intensity) / 2, np.float32)

    fractions = model.compute_fractions(intensity, _load_native_support().data[:, wall_mask].copy())

    assert np.median(fractions[CSF]) == pytest.approx(0.5, abs=0.02)
