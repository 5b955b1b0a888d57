"""Image quality metrics of a T1w: smoothness outside the brain, which increases with motion, and SNR and CNR."""

from functools import cache

import numpy as np
from scipy import ndimage, stats

from bids_app.core.atlases import pack
from bids_app.core.atlases.landmarks import is_in_cranial_vault
from bids_app.core.imaging.filters import smooth_volume
from bids_app.core.imaging.sampling import resample_volume, sample_nearest
from bids_app.core.imaging.volume import Volume
from bids_app.core.imaging.warp import Warp
from bids_app.participant.anat.tissues import TissueModel, load_tissue_core_labels

_TREND_SIGMA_MM = 12.0  # with a smaller value, the high-pass filter would limit the measurable smoothness
_MIN_VOXEL_COUNT = 500


@cache
def _load_extracranial_points() -> dict[str, np.ndarray]:
    """Return template points, of shape (3, n), in the skull and in the scalp."""
    cavity = resample_volume(pack.load_intracranial_mask(), pack.load_head_template().grid.with_spacing(2))
    distance_mm = ndimage.distance_transform_edt(cavity.data < 0.5, sampling=2)
    points = cavity.grid.compute_points()
    vault_mask = is_in_cranial_vault(points)
    return {
        "bone": points[:, vault_mask & (distance_mm > 1) & (distance_mm <= 6)],
        "soft_tissue": points[:, vault_mask & (distance_mm > 8) & (distance_mm <= 14)],
    }


def estimate_fwhm(residual: Volume, valid_mask: np.ndarray, points: np.ndarray) -> float:
    """Return the smoothness of `residual` at `points` (Kiebel 1999), as the geometric mean over axes of the FWHM in mm.

    The result is NaN if fewer than `_MIN_VOXEL_COUNT` of the voxels lie in `valid_mask` with their neighbours.
    """
    indices = residual.grid.to_voxel_indices(points)
    indices = indices[:, ((indices >= 0) & (indices < np.array(valid_mask.shape)[:, None] - 1)).all(0)]
    stencil = indices[:, None] + np.eye(3, 4, 1, dtype=int)[:, :, None]  # the voxel, then its successor on each axis
    values = residual.data[*stencil][:, valid_mask[*stencil].all(0)].astype(float)
    if values.shape[1] < _MIN_VOXEL_COUNT:
        return np.nan
    roughness = np.mean((values[1:] - values[0]) ** 2, axis=1) / values.var()
    return float(stats.gmean(np.sqrt(4 * np.log(2) / roughness) * residual.grid.zooms))


def measure_smoothness(image: Volume, head_warp: Warp, csf_points: np.ndarray) -> dict[str, float]:
    """Return the FWHM in CSF, bone and soft tissue. `image` must be as acquired, without resampling.

    The image minus its local mean substitutes for the residuals of a model.
    """
    points_by_tissue = {"csf": csf_points} | {
        tissue: head_warp.map_forward(points) for tissue, points in _load_extracranial_points().items()
    }
    image = image.crop(image.grid.compute_bounding_box(np.hstack(list(points_by_tissue.values())), 2))
    residual = image.with_data(image.data - smooth_volume(image, _TREND_SIGMA_MM).data)
    valid_mask = image.data > 0
    return {
        f"smoothness_{tissue}": estimate_fwhm(residual, valid_mask, points)
        for tissue, points in points_by_tissue.items()
    }


def measure_snr_and_cnr(corrected: Volume, model: TissueModel, warp: Warp) -> dict[str, float]:
    """Return the white-matter SNR and the grey-white CNR of the bias-corrected image `corrected`.

    Noise is the robust standard deviation in deep white matter, sampled without interpolation.
    """
    core_labels = load_tissue_core_labels()
    white_points = warp.map_forward(core_labels.with_data(core_labels.data == 3).find_nonzero_points()[:, ::7])
    values = sample_nearest(corrected, white_points[:, corrected.grid.contains(white_points, 0)])
    noise_std = max(float(stats.median_abs_deviation(values, scale="normal")), 1e-6)
    return {"snr": model.white / noise_std, "cnr": (model.white - model.grey) / noise_std}
