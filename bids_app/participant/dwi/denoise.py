"""Denoising by Marchenko-Pastur principal component analysis (MP-PCA; Veraart 2016).

Random matrix theory separates the components of each patch into signal and noise. Patches overlap, and each voxel takes
the mean of their estimates, weighted by its proximity to each patch's centre.
"""

from dataclasses import dataclass
from itertools import count

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from bids_app.core.imaging.morphology import dilate_mask, erode_mask
from bids_app.core.imaging.volume import Volume, copy_to_c_order
from bids_app.core.messages import Message
from bids_app.core.runtime.kernels import kernel
from bids_app.core.runtime.threads import iter_in_threads

_MIN_VOLUMES = 10  # a tensor's signal alone takes seven components
_MIN_PATCH_WIDTH = 5  # voxels
_MIN_PATCH_VOXELS_PER_VOLUME = 1.5
_TAPER_STD = 0.14  # of the Gaussian weights within a patch, as a fraction of its width
_PATCHES_PER_BATCH = 32
_MARGIN_MM = 6  # around the brain, for signal that motion and distortion correction move into it
_MAX_NOISE_CORRELATION = 0.4  # raw series measure up to 0.3, and those zero-filled to twice their size 0.4 or more
# Of a patch's components. Raw series have over 0.3 in the noise distribution, and denoised series have fewer.
_MIN_NOISE_COMPONENT_FRACTION = 0.3


@dataclass(frozen=True, eq=False)
class DenoisingResult:
    """A denoised series, with the statistics that test the assumptions of MP-PCA."""

    image: Volume
    noise_correlation: float  # of the removed noise between adjacent voxels; the maximum over the three axes
    noise_component_fraction: float  # the mean over the patches inside the brain


@kernel
def _extract_patches(voxels: np.ndarray, corners: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Return (patch, voxel, volume) from (voxel, volume) `voxels`. `corners` and `offsets` are flat indices."""
    patches = np.empty((len(corners), len(offsets), voxels.shape[1]), np.float32)
    for p in range(len(corners)):
        for n in range(len(offsets)):
            voxel_index = np.uintp(corners[p] + offsets[n])
            for v in range(voxels.shape[1]):
                patches[p, n, v] = voxels[voxel_index, v]
    return patches


@kernel
def _accumulate_patches(
    patches: np.ndarray, corners: np.ndarray, offsets: np.ndarray, taper: np.ndarray, sums: np.ndarray
) -> None:
    """Add `patches`, weighted by `taper`, to (voxel, volume + 1) `sums`, whose last column sums the weights."""
    for p in range(len(corners)):
        for n in range(len(offsets)):
            voxel_index = np.uintp(corners[p] + offsets[n])
            weight = taper[n]
            sums[voxel_index, -1] += weight
            for v in range(patches.shape[2]):
                sums[voxel_index, v] += weight * patches[p, n, v]


def _estimate_noise_variance(
    eigenvalues: np.ndarray, sample_counts: np.ndarray, volume_counts: np.ndarray
) -> np.ndarray:
    """Estimate each patch's noise variance from the ascending `eigenvalues` of its scatter matrix.

    Only the last `volume_counts` eigenvalues of each row are valid. The noise is the largest set of low components
    that stays under the Marchenko-Pastur upper edge for its mean. The lower edge is not used, since a single averaged
    or duplicated volume would fall under it.
    """
    signal_counts = np.arange(eigenvalues.shape[1])[::-1]
    noise_counts = np.maximum(volume_counts[:, None] - signal_counts, 1)
    degrees_of_freedom = np.maximum(sample_counts[:, None] - signal_counts, 1)
    means = np.cumsum(eigenvalues, axis=1) / noise_counts
    is_under_edge = eigenvalues <= (1 + np.sqrt(noise_counts / degrees_of_freedom)) ** 2 * means
    cutoffs = (is_under_edge * noise_counts).argmax(1)
    return np.take_along_axis(means / degrees_of_freedom, cutoffs[:, None], axis=1)[:, 0]


def _compute_optimal_threshold(aspect_ratio: np.ndarray) -> np.ndarray:
    """Return the eigenvalue, in noise variances, under which a component adds more error than it removes.

    It lies slightly above the upper edge of the noise distribution (Gavish and Donoho 2014).
    """
    return 2 * (aspect_ratio + 1) + 8 * aspect_ratio / (
        aspect_ratio + 1 + np.sqrt(aspect_ratio**2 + 14 * aspect_ratio + 1)
    )


def _remove_noise_components(patches: np.ndarray, is_valid: np.ndarray) -> np.ndarray:
    """Denoise `patches` in place where (patch, volume) `is_valid`, and return their fractions of noise components."""
    is_valid = is_valid[:, None]
    has_signal = patches.any(axis=2, keepdims=True)  # voxels that the scanner has zeroed hold no noise
    sample_counts = np.maximum(has_signal.sum((1, 2)) - 1, 1)
    volume_counts = np.maximum(is_valid.sum((1, 2)), 1)
    means = patches.sum(1, keepdims=True) / np.maximum(has_signal.sum(1, keepdims=True), 1).astype(np.float32)
    centred = (patches - means) * (has_signal & is_valid)
    eigenvalues, eigenvectors = np.linalg.eigh(centred.mT @ centred)
    noise_scale = _estimate_noise_variance(eigenvalues, sample_counts, volume_counts) * sample_counts
    aspect_ratio = volume_counts / sample_counts
    threshold = noise_scale * _compute_optimal_threshold(aspect_ratio)
    noise_basis = eigenvectors * (eigenvalues <= threshold[:, None])[:, None]
    patches -= centred @ (noise_basis @ noise_basis.mT)
    upper_edge = noise_scale * (1 + np.sqrt(aspect_ratio)) ** 2
    return 1 - (eigenvalues > upper_edge[:, None]).sum(1) / volume_counts


def _find_patch_corners(mask: np.ndarray, patch_shape: np.ndarray) -> np.ndarray:
    """Return the flat index of the first voxel of each patch whose centre is in `mask`."""
    last_starts = np.array(mask.shape) - patch_shape
    starts = [
        np.append(np.arange(0, last_start, width // 2 + 1), last_start)
        for last_start, width in zip(last_starts, patch_shape, strict=True)
    ]
    is_in_mask = mask[np.ix_(*(start + width // 2 for start, width in zip(starts, patch_shape, strict=True)))]
    return np.asarray(np.ravel_multi_index(np.ix_(*starts), mask.shape))[is_in_mask]


def _compute_neighbour_correlation(noise: np.ndarray, mask: np.ndarray) -> float:
    """Return the correlation of (volume, i, j, k) `noise` between adjacent voxels of `mask`, on its highest axis."""
    correlations = []
    for axis in range(3):
        values = np.moveaxis(noise, axis + 1, 1)
        is_inside = np.moveaxis(mask, axis, 0)
        is_pair_inside = is_inside[1:] & is_inside[:-1]
        first = values[:, 1:][:, is_pair_inside]
        second = values[:, :-1][:, is_pair_inside]
        sum_of_squares = np.sum(first**2 + second**2, dtype=float) + 1e-30
        correlations.append(2 * np.sum(first * second, dtype=float) / sum_of_squares)
    return float(max(correlations))


def _find_valid_patches(
    outlier_mask: np.ndarray, corners: np.ndarray, patch_shape: np.ndarray, grid_shape: tuple[int, ...]
) -> np.ndarray:
    """Return a (patch, volume) mask that is true where the patch contains no outlier slice of the volume."""
    window = np.minimum(patch_shape, outlier_mask.shape[1:])
    has_outlier = sliding_window_view(outlier_mask, tuple(window), axis=(1, 2, 3)).any((4, 5, 6))
    indices = np.minimum(np.unravel_index(corners, grid_shape), np.array(has_outlier.shape[1:])[:, None] - 1)
    return ~has_outlier[:, *indices].T


def denoise_mppca(image: Volume, brain_mask: Volume, outlier_mask: np.ndarray | None = None) -> DenoisingResult:
    """Denoise `image` in and around `brain_mask`, without checking the assumptions of MP-PCA.

    `outlier_mask` broadcasts against `image.data`, and marks slices that must not affect other volumes.
    """
    volume_count = len(image.data)
    grid_shape = image.grid.shape
    min_voxel_count = _MIN_PATCH_VOXELS_PER_VOLUME * volume_count
    patch_width = next(width for width in count(_MIN_PATCH_WIDTH, 2) if width**3 > min_voxel_count)
    patch_shape = np.minimum(patch_width, grid_shape)
    patch_indices = np.indices(tuple(patch_shape)).reshape(3, -1)
    offsets = np.ravel_multi_index(tuple(patch_indices), grid_shape)
    distances = (patch_indices.T - patch_shape // 2) / (_TAPER_STD * patch_width)
    taper = np.exp(-0.5 * (distances**2).sum(1)).astype(np.float32)
    corners = _find_patch_corners(dilate_mask(brain_mask, _MARGIN_MM).data, patch_shape)
    if outlier_mask is None:
        outlier_mask = np.zeros((volume_count, 1, 1, 1), bool)
    is_valid = _find_valid_patches(outlier_mask, corners, patch_shape, grid_shape)

    voxels = copy_to_c_order(np.asarray(image.data, np.float32).reshape(volume_count, -1).T)
    sums = np.zeros((len(voxels), volume_count + 1), np.float32)
    noise_fractions = np.empty(len(corners))

    def denoise_batch(batch: slice) -> np.ndarray:
        patches = _extract_patches(voxels, corners[batch], offsets)
        noise_fractions[batch] = _remove_noise_components(patches, is_valid[batch])
        return patches

    batches = [slice(start, start + _PATCHES_PER_BATCH) for start in range(0, len(corners), _PATCHES_PER_BATCH)]
    for batch, patches in zip(batches, iter_in_threads(denoise_batch, batches), strict=True):
        _accumulate_patches(patches, corners[batch], offsets, taper, sums)
    np.maximum(sums, 0, out=sums)
    np.divide(sums[:, :-1], sums[:, -1:], out=voxels, where=sums[:, -1:] > 0)
    denoised = copy_to_c_order(voxels.T).reshape(image.data.shape)

    core_mask = erode_mask(brain_mask, _MARGIN_MM).data
    sampled_volumes = slice(1, None, max(volume_count // 6, 1))
    removed_noise = image.data[sampled_volumes] - denoised[sampled_volumes]
    patch_centres = corners + offsets[taper.argmax()]
    return DenoisingResult(
        image=image.with_data(denoised),
        noise_correlation=_compute_neighbour_correlation(removed_noise, core_mask),
        noise_component_fraction=float(noise_fractions[core_mask.flat[patch_centres]].mean()),
    )


def denoise_if_valid(
    image: Volume, brain_mask: Volume, outlier_mask: np.ndarray | None = None
) -> tuple[Volume, Message | None]:
    """Return the denoised `image` and None or, if MP-PCA is not valid, `image` itself and the reason.

    MP-PCA assumes noise that is independent between voxels and has not been removed before. The parameters are those
    of `denoise_mppca`.
    """
    volume_count = len(image.data)
    if volume_count < _MIN_VOLUMES:
        return image, Message(
            "denoising_too_few_volumes", t"it has {volume_count} volumes, and MP-PCA needs {_MIN_VOLUMES}"
        )
    result = denoise_mppca(image, brain_mask, outlier_mask)
    if result.noise_correlation > _MAX_NOISE_CORRELATION:
        return image, Message(
            "denoising_noise_correlated",
            t"the noise of neighbouring voxels correlates {result.noise_correlation:.2f}, so it was zero-filled, "
            t"interpolated or filtered",
        )
    if result.noise_component_fraction < _MIN_NOISE_COMPONENT_FRACTION:
        return image, Message(
            "denoising_already_applied",
            t"only {result.noise_component_fraction:.0%} of its components look like noise, so it may be denoised "
            t"already",
        )
    return result.image, None
