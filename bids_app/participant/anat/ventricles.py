"""Enlargement of the template's lateral ventricles to the size of the scan's, before the two are registered.

A registration that must itself enlarge them several times drags the caudate and the thalamus along their walls. Here
the walls move as in an incompressible medium, at the expense of white matter, and little remains to be registered.
"""

import numpy as np

from bids_app.core.atlases import pack
from bids_app.core.atlases.regions import get_neuromorphometrics_label_ids
from bids_app.core.imaging.poisson import build_volume_change_deformation
from bids_app.core.imaging.sampling import resample_volume, sample_volume
from bids_app.core.imaging.volume import Volume
from bids_app.core.imaging.warp import Warp
from bids_app.participant.anat.tissues import CSF, TissueModel, load_template_fractions, load_tissue_support

_COMPENSATION_RADIUS_MM = 20
_MAX_LOG_CHANGE_PER_STEP = 0.2


def fit_ventricle_enlargement(
    image: Volume, model: TissueModel, template_points: np.ndarray, affine: np.ndarray
) -> Warp:
    """Return the warp from a template with about the ventricular volumes of `image` back to the original.

    `template_points` are the template coordinates of the voxels of `image`, under a warp that aligns the ventricles
    roughly. `affine` is that warp's linear part.
    """
    territories = pack.load_territory_fractions()
    csf_labels = pack.load_atlas("Neuromorphometrics").labels.get_channel(CSF)
    csf_fraction = model.compute_fractions(image.data, sample_volume(load_tissue_support(), template_points))[CSF]
    log_ratios = np.zeros(csf_labels.grid.shape, np.float32)
    for label_ids in get_neuromorphometrics_label_ids("lateral_ventricle"):
        mask = np.isin(csf_labels.data, label_ids)
        template_fraction = mask * load_template_fractions().data[CSF]
        volume_mm3 = (
            sample_volume(csf_labels.with_data(mask), template_points) * csf_fraction
        ).sum() * image.grid.voxel_volume
        ratio = volume_mm3 / np.linalg.det(affine) / template_fraction.sum()
        log_ratios += np.float32(np.log(max(ratio, 1))) * template_fraction
    deformation = build_volume_change_deformation(
        resample_volume(csf_labels.with_data(log_ratios), territories.grid),
        territories.data[0],
        _COMPENSATION_RADIUS_MM,
        _MAX_LOG_CHANGE_PER_STEP,
    )
    return Warp.from_mapped_points(deformation.grid, deformation.grid.compute_points() + deformation.data, np.eye(4))
