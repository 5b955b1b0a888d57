"""Detection of fluid-filled cavities where the template has brain, such as those of a chronic infarct or a resection.

A warp would stretch a sulcus over a cavity and move the surviving cortex into it, and lesion filling would turn it into
white matter. A cavity is therefore excluded from both, and remains CSF.
"""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from bids_app.core.atlases import pack
from bids_app.core.imaging.morphology import dilate_mask, erode_mask
from bids_app.core.imaging.sampling import sample_volume
from bids_app.core.imaging.volume import Volume
from bids_app.participant.anat.tissues import TissueModel

_MAX_RELATIVE_INTENSITY = 0.35  # from CSF to grey matter
_MIN_RADIUS_MM = 4.1  # of the ball that fits in a cavity, and in hardly any sulcus
_MIN_LARGE_RADIUS_MM = 8  # wider than the sulci of severe atrophy
_MIN_DEPTH_MM = 8  # below the template's intracranial surface, beyond the subarachnoid space of an atrophic brain
_MIN_WHITE_MATTER_MM3 = 400  # of the template, in a cavity's core
_VENTRICLE_CONTACT_MM = 4.1
_MAX_VENTRICLE_EXTENT_MM = 28  # from the template's ventricles, even in hydrocephalus
_RIM_MM = 2.1


@dataclass(frozen=True, eq=False)
class Cavities:
    """Masks that include the partial volume of the walls."""

    mask: Volume
    large_mask: Volume  # the cavities that are too large for the regions around them to be located


def find_cavities(image: Volume, model: TissueModel, template_points: np.ndarray, void_mask: np.ndarray) -> Cavities:
    """Find the cavities of a bias-corrected `image` with voxels of about 2 mm.

    `template_points` are the template coordinates of its voxels, under a transform too stiff to conform to a cavity.
    The voxels of `void_mask` are missing data.
    """
    intracranial = image.with_data(sample_volume(pack.load_intracranial_mask(), template_points) > 0.5)
    fluid = image.with_data(
        intracranial.data & ~void_mask & (image.data < model.csf + _MAX_RELATIVE_INTENSITY * (model.grey - model.csf))
    )
    white_fraction, _, ventricle_fraction = sample_volume(pack.load_territory_fractions(), template_points)
    ventricles = image.with_data(ventricle_fraction > 0.1)

    def select_components(mask: np.ndarray, weights: np.ndarray, min_total: float) -> np.ndarray:
        components, _ = ndimage.label(mask)
        return mask & (np.bincount(components.ravel(), weights.ravel()) >= min_total)[components]

    core_mask = erode_mask(fluid, _MIN_RADIUS_MM).data
    ventricle_core_mask = select_components(core_mask, dilate_mask(ventricles, _VENTRICLE_CONTACT_MM).data, 1)
    core_mask &= ~(ventricle_core_mask & dilate_mask(ventricles, _MAX_VENTRICLE_EXTENT_MM).data)
    deep_white_mm3 = white_fraction * erode_mask(intracranial, _MIN_DEPTH_MM).data * image.grid.voxel_volume
    core_mask = select_components(core_mask, deep_white_mm3, _MIN_WHITE_MATTER_MM3)
    large_core_mask = select_components(core_mask, erode_mask(fluid, _MIN_LARGE_RADIUS_MM).data, 1)
    return Cavities(
        *(dilate_mask(image.with_data(mask), _MIN_RADIUS_MM + _RIM_MM) for mask in (core_mask, large_core_mask))
    )
