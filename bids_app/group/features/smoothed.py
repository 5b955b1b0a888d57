"""Smoothed maps of grey matter and thickness, for voxel-based morphometry.

A map that is smoothed by several millimetres has no finer detail, so it is downsampled by 2 on each axis. That makes
the permutation tests eight times faster.
"""

import numpy as np

from bids_app.core.atlases import pack
from bids_app.core.atlases.regional import MIN_COVERAGE
from bids_app.core.imaging.filters import smooth_volume
from bids_app.core.imaging.sampling import sample_volume
from bids_app.core.imaging.volume import Volume
from bids_app.core.measures import MEASURE_DEFINITIONS
from bids_app.group.features.voxels import get_template_brain_mask

_STRIDE = 2
_FWHM_PER_SIGMA = np.sqrt(8 * np.log(2))
_MIN_KERNEL_WEIGHT = 0.25  # the fraction of the smoothing kernel that must lie on observed voxels
_MIN_MEAN_GREY_MATTER = 0.1  # in the cohort's mean map
_MIN_GREY_MATTER_PRIOR = 0.3  # the template's probability of grey matter, for a cortical measure
SMOOTHED_SPACING_MM = _STRIDE * float(pack.OUTPUT_GRID.zooms[0])


def _downsample_array(data: np.ndarray) -> np.ndarray:
    return data[..., ::_STRIDE, ::_STRIDE, ::_STRIDE]


def get_downsampled_brain_mask() -> Volume:
    """Return the template's brain mask on the grid of the smoothed maps."""
    affine = pack.OUTPUT_GRID.affine @ np.diag([_STRIDE] * 3 + [1])
    return Volume(_downsample_array(get_template_brain_mask()).copy(), affine)


def compute_smoothed_vector(image: np.ndarray, measure: str, fwhm_mm: float) -> np.ndarray:
    """Smooth `image`, and return its values within `get_downsampled_brain_mask`.

    `image` is on the output grid, and is NaN outside its scan's field of view. Only observed voxels are averaged
    (normalised convolution), so missing data do not resemble atrophy, and thickness does not depend on the amount of
    cortex nearby.
    """
    is_observed = image > 0 if MEASURE_DEFINITIONS[measure].is_cortical else np.isfinite(image)
    channels = np.stack([np.where(is_observed, image, 0), is_observed], dtype=np.float32)
    smoothed = smooth_volume(Volume(channels, pack.OUTPUT_GRID.affine), fwhm_mm / _FWHM_PER_SIGMA)
    weighted_sums, weights = _downsample_array(smoothed.data)
    is_valid = (weights >= _MIN_KERNEL_WEIGHT) & _downsample_array(np.isfinite(image))
    means = np.where(is_valid, weighted_sums / np.maximum(weights, _MIN_KERNEL_WEIGHT), np.nan)
    return means[_downsample_array(get_template_brain_mask())]


def select_testable_voxels(stack: np.ndarray, measure: str) -> np.ndarray:
    """Return a mask of the columns of `stack`, (participant, voxel), that are in grey matter and rarely missing."""
    observed_counts = np.isfinite(stack).sum(0)
    is_covered = observed_counts >= max(min(len(stack) - 1, MIN_COVERAGE * len(stack)), 1)
    if MEASURE_DEFINITIONS[measure].is_cortical:
        # Smoothing extends thickness into the white matter, where it is undefined.
        points = get_downsampled_brain_mask().find_nonzero_points()
        grey_matter_prior = sample_volume(pack.load_tissue_priors().get_channel(0), points)
        return is_covered & (grey_matter_prior >= _MIN_GREY_MATTER_PRIOR)
    return is_covered & (np.nansum(stack, axis=0) >= _MIN_MEAN_GREY_MATTER * observed_counts)
