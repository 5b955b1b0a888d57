"""The voxels to fit: an initial brain mask from the diffusion images alone, and the signal voids within it."""

import numpy as np
from scipy import ndimage

from bids_app.core.errors import DataError
from bids_app.core.imaging.filters import smooth_to_resolution, smooth_volume
from bids_app.core.imaging.morphology import compute_otsu_threshold, dilate_mask, erode_mask, find_largest_component
from bids_app.core.imaging.sampling import resample_volume, sample_on_grid
from bids_app.core.imaging.volume import Volume
from bids_app.participant.dwi.gradients import GradientTable
from bids_app.participant.dwi.series import DwiSeries

_MIN_BRAIN_VOLUME_MM3 = 1e5
_EROSION_MM = 6  # disconnects the brain from the eyes and the scalp
_BIAS_VOXEL_MM = 3
_BIAS_SIGMA_MM = 12
_BIAS_ITERATIONS = 4

# A void is both dark and unattenuated. Iron also darkens the pallidum and the midbrain nuclei, but their signal still
# falls with diffusion weighting.
_MAX_VOID_INTENSITY = 0.2  # as a fraction of the brain's median at b=0
_MAX_VOID_ATTENUATION = 1.25  # the b=0 mean over the weighted mean
_MIN_MEAN_FOR_INVALID_ZERO = 0.5  # of a shell's median; where the voxel's mean exceeds this, noise cannot give a zero
_NOISE_WINDOW_VOXELS = 5  # the width of the box over which a void's noise level is extended
_MAX_NOISE_FACTORS = np.array([2.5, 1.5])  # times that level, at b=0 and in a weighted mean; 99% of noise is under


def _extract_brain_core(image: Volume) -> Volume:
    """Return an eroded brain mask of the bias-corrected `image`."""
    foreground = image.with_data(image.data > 0.9 * compute_otsu_threshold(image.data))
    eroded = erode_mask(foreground, _EROSION_MM).data
    return image.with_data(eroded & find_largest_component(eroded))


def _estimate_bias_field(image: Volume) -> Volume:
    """Estimate the local geometric mean of the brain's intensity.

    Receive coils can leave the brainstem below any global threshold. Each iteration therefore estimates the field
    within the mask of the previous one, which extends further into dim tissue.
    """
    log_image = np.log(np.maximum(image.data, 1e-30))
    mask = image.data > compute_otsu_threshold(image.data)
    log_median = np.median(log_image[mask])
    for _ in range(_BIAS_ITERATIONS):
        weighted_sum, weight = smooth_volume(image.with_data(np.stack([log_image * mask, mask])), _BIAS_SIGMA_MM).data
        bias_field = np.exp((weighted_sum + 0.01 * log_median) / (weight + 0.01))
        mask = dilate_mask(_extract_brain_core(image.with_data(image.data / bias_field)), _EROSION_MM).data
    return image.with_data(bias_field)


def _fill_blank_slices(data: np.ndarray, axis: int) -> np.ndarray:
    """Replace each blank interior slice along `axis`, which would split the brain, by the next one with signal."""
    nonblank_indices = np.flatnonzero(np.moveaxis(data, axis, 0).any((1, 2)))
    source_indices = np.arange(data.shape[axis])
    if len(nonblank_indices):
        interior = slice(nonblank_indices[0], nonblank_indices[-1])
        source_indices[interior] = nonblank_indices[np.searchsorted(nonblank_indices, source_indices[interior])]
    return data.take(source_indices, axis)


def compute_brain_mask(series: DwiSeries) -> Volume:
    """Threshold the geometric mean of the first two shells, or raise `DataError` if `series` shows no brain.

    Both shells are used because scalp is dark in weighted volumes, and CSF is bright in b=0 volumes.
    """
    shell_means = [series.image.average_channels(shell) for shell in series.gradients.group_by_shell()[:2]]
    geometric_mean = _fill_blank_slices(np.sqrt(shell_means[0] * shell_means[-1]), series.slice_axis)
    image = smooth_to_resolution(series.image.with_data(geometric_mean), 4)
    if not image.data.min() < np.percentile(image.data, 99):
        raise DataError(f"{series.name} is blank")
    bias_field = _estimate_bias_field(
        resample_volume(image, image.grid.with_spacing(_BIAS_VOXEL_MM), extend_edges=True)
    )
    core = _extract_brain_core(image.with_data(image.data / sample_on_grid(bias_field, image.grid, extend_edges=True)))
    if core.data.sum() * image.grid.voxel_volume < _MIN_BRAIN_VOLUME_MM3:
        raise DataError(f"no brain was found in {series.name}")
    mask = erode_mask(dilate_mask(core, 2 * _EROSION_MM), _EROSION_MM - 1).data
    # Holes are filled within each slice, since a partial field of view leaves the ventricles open in 3D.
    in_plane_structure = np.indices((3, 3, 3))[series.slice_axis] == 1
    return image.with_data(ndimage.binary_fill_holes(mask, in_plane_structure))


def _find_noise_voxels(shell_means: Volume, brain_mask: np.ndarray) -> np.ndarray:
    """Return the voxels where both channels of `shell_means`, b=0 and weighted, hold only noise.

    Single voxels are too noisy to classify. Smoothed images therefore give the seed of each void, and the adjacent
    voxels that are no brighter are added to it.
    """
    b0_mean, weighted_mean = smooth_volume(shell_means, shell_means.grid.zooms / 2).data
    is_dark = b0_mean < _MAX_VOID_INTENSITY * np.median(b0_mean[brain_mask])
    seed_mask = brain_mask & is_dark & (b0_mean < _MAX_VOID_ATTENUATION * weighted_mean)
    noise_level = ndimage.maximum_filter(np.minimum(shell_means.data[1], b0_mean) * seed_mask, _NOISE_WINDOW_VOXELS)
    return seed_mask | (shell_means.data < np.multiply.outer(_MAX_NOISE_FACTORS, noise_level)).all(0)


def find_signal_voids(image: Volume, gradients: GradientTable, brain_mask: np.ndarray) -> np.ndarray:
    """Return a (volume, i, j, k) mask of the brain voxels that are zeroed in a volume, or are noise in all volumes.

    They are treated as missing, and no model is fitted to them.
    """
    void_mask = np.zeros(image.data.shape, bool)
    shell_means = []
    for shell in gradients.group_by_shell():
        mean = image.average_channels(shell)
        shell_means.append(mean)
        is_bright = mean > _MIN_MEAN_FOR_INVALID_ZERO * np.median(mean[brain_mask])
        void_mask[shell] = (image.data[shell] <= 0) & ((mean <= 0) | is_bright)
    if len(shell_means) > 1:
        void_mask |= _find_noise_voxels(image.with_data(np.stack([shell_means[0], shell_means[-1]])), brain_mask)
    return void_mask & brain_mask
