"""The preparation of the brain warp's refinement."""

import numpy as np
import pytest

from bids_app.core.imaging.sampling import sample_volume
from bids_app.core.imaging.volume import make_translation
from bids_app.core.imaging.warp import Warp
from bids_app.participant.anat.registration import (
    _clip_near_brainstem,
    _reduce_weight_near_lesions,
    _remove_fine_detail,
)

_PONS_AND_CORTEX = np.array([[0, -28, -34], [45, -20, 50]], np.float32).T  # template coordinates
_OFFSET_MM = np.array([0, 20, 0], np.float32)
_TRANSLATION = Warp.from_affine(make_translation(_OFFSET_MM))


def test_weight_near_lesion_is_small_but_positive(template_2mm):
    lesion_centre = _PONS_AND_CORTEX[:, 0] + _OFFSET_MM
    distance = np.linalg.norm(template_2mm.grid.compute_points() - lesion_centre[:, None, None, None], axis=0)
    weight = template_2mm.with_data(np.ones_like(template_2mm.data))

    actual = _reduce_weight_near_lesions(weight, template_2mm.with_data(distance < 6), _TRANSLATION)

    lesion_weight, distant_weight = sample_volume(actual, _PONS_AND_CORTEX)
    assert 0.05 < lesion_weight < 0.3
    assert distant_weight == pytest.approx(1)


def test_bright_voxels_are_clipped_only_near_brainstem(template_2mm):
    image = template_2mm.with_data(np.full_like(template_2mm.data, 2.4))

    actual = _clip_near_brainstem(image, _TRANSLATION)

    assert sample_volume(actual, _PONS_AND_CORTEX + _OFFSET_MM[:, None]) == pytest.approx([2, 2.4])


def test_fine_displacements_are_smoothed_more_in_brainstem_than_in_cortex(template_2mm):
    points = template_2mm.grid.compute_points()
    field = np.cos(points * np.float32(2 * np.pi / 15))

    actual = _remove_fine_detail(Warp(template_2mm.with_data(field), np.eye(4)))

    original = sample_volume(template_2mm.with_data(field), _PONS_AND_CORTEX)
    pons_gain, cortex_gain = (actual.compute_displacement(_PONS_AND_CORTEX) / original)[1]
    assert 0 < pons_gain < 0.7 * cortex_gain
