"""Validation of a T1w before and after registration: its extent, contrast, acquired resolution and template fit."""

from collections.abc import Mapping
from itertools import product
from typing import Any

import numpy as np

from bids_app.core.atlases import pack
from bids_app.core.errors import DataError
from bids_app.core.imaging.sampling import sample_volume
from bids_app.core.imaging.volume import Volume, apply_affine
from bids_app.participant.anat.intensity_encoding import compute_corner_means
from bids_app.participant.anat.registration import BRAIN_CENTRE

MAX_VOXEL_SIZE_MM = 2.0
MIN_EXTENT_MM = 100
MIN_BRAIN_COVERAGE = 0.85
MIN_HEAD_CORRELATION = 0.45
MIN_BRAIN_CORRELATION = 0.76  # valid scans exceed 0.82, and brains that are back to front stay under 0.7

_SLICE_THICKNESS_TOLERANCE = 1.08  # a thickness that is estimated from the image is accurate to a few per cent
_MAX_STRIPPED_VOLUME_MM3 = 2.3e6  # above any brain, and below any whole head
_MAX_BLANK_FRACTION = 0.05  # of the brain
_REGISTRATION_REMEDY = "check that it is a T1w, that no part of the head is missing, and that its header has it upright"

_CENTRAL_CUBE_HALF_WIDTH_MM = 36  # inside any brain, so unaffected by masking or defacing
_MIN_EIGENVALUE_RATIO = 12  # of eigenvalues two apart: below 4 in scans as acquired, above 50 in interpolated ones
_ANATOMICAL_EIGENVALUE_COUNT = 6  # leading eigenvalues, whose steep decay reflects the anatomy
# Valid scans with voxels of up to 2 mm exceed both limits in their least sharp direction.
_MIN_SHARPNESS = 0.17
_MIN_RELATIVE_SHARPNESS = 0.72  # relative to the sharpest direction
_LAGS_MM = np.array([-5, -1.5, 0, 1.5, 5], np.float32)


def _count_independent_slices(block: np.ndarray) -> int:
    """Return the number of linearly independent slices along the first axis of `block`.

    Noise makes every acquired slice independent. Any interpolation adds slices but not rank, so the eigenvalues of
    their covariance drop sharply at the acquired slice count.
    """
    slices = block.reshape(len(block), -1).astype(float)
    eigenvalues = np.linalg.eigvalsh(np.cov(slices))[::-1]
    eigenvalues = np.maximum(eigenvalues, 1e-9 * eigenvalues[0])
    ratios = eigenvalues[_ANATOMICAL_EIGENVALUE_COUNT:-2] / eigenvalues[_ANATOMICAL_EIGENVALUE_COUNT + 2 :]
    if not ratios.size or ratios.max() < _MIN_EIGENVALUE_RATIO:
        return len(block)
    gap_index = _ANATOMICAL_EIGENVALUE_COUNT + int(np.argmax(ratios))
    return (
        gap_index
        + int(np.argmax(eigenvalues[gap_index : gap_index + 2] / eigenvalues[gap_index + 1 : gap_index + 3]))
        + 1
    )


def estimate_acquired_voxel_size(scan: Volume, affine: np.ndarray) -> np.ndarray:
    """Return the voxel size in mm along each axis before any interpolation. `affine` maps the template to `scan`."""
    centre = apply_affine(affine, BRAIN_CENTRE[:, None])
    block = scan.crop(scan.grid.compute_bounding_box(centre, _CENTRAL_CUBE_HALF_WIDTH_MM)).data
    slice_counts = [_count_independent_slices(np.moveaxis(block, axis, 0)) for axis in range(3)]
    return scan.grid.zooms * (np.array(block.shape) - 1) / (np.array(slice_counts) - 1)


def has_anisotropic_blur(scan: Volume, affine: np.ndarray) -> bool:
    """Return whether `scan` is much less sharp in one direction than in another. `affine` maps the template to it.

    Sharpness is the ratio of the mean absolute second differences at a short and a long lag. This detects thick slices
    that were rotated during interpolation, which does not reduce the rank.
    """
    points = apply_affine(affine, BRAIN_CENTRE[:, None] + np.random.default_rng(0).uniform(-45, 45, (3, 6000)))
    sharpness = []
    # One of each pair of opposite directions to the 26 neighbours.
    for direction in np.array([offset for offset in product((-1, 0, 1), repeat=3) if offset > (0, 0, 0)]):
        offsets = np.outer(direction / np.linalg.norm(direction), _LAGS_MM)
        far_before, before, centre, after, far_after = sample_volume(scan, points[:, None] + offsets[:, :, None])
        sharpness.append(
            np.abs(before + after - 2 * centre).mean() / np.abs(far_before + far_after - 2 * centre).mean()
        )
    return bool(min(sharpness) < min(_MIN_SHARPNESS, _MIN_RELATIVE_SHARPNESS * max(sharpness)))


def trim_zero_padding(image: Volume) -> tuple[Volume, bool]:
    """Return `image` without zero padding, which is outside the field of view, and whether it is skull-stripped.

    A skull-stripped image is returned uncropped. Raise `DataError` if the voxels are too large, the image is constant,
    its background is bright, or its signal spans less than `MIN_EXTENT_MM`.
    """
    voxel_mm = image.grid.zooms.max()
    if voxel_mm > MAX_VOXEL_SIZE_MM * 1.02:
        raise DataError(f"its voxels are {voxel_mm:.2g} mm long; volumes need {MAX_VOXEL_SIZE_MM:g} mm or less")
    signal_mask = image.data > 0
    if not signal_mask.any() or image.data.min() == image.data.max():
        raise DataError("the image is blank")
    if np.percentile(compute_corner_means(image.data), 25) > 0.2 * np.percentile(image.data[::2, ::2, ::2], 95):
        raise DataError(
            "the air around the head is bright, as in pure noise or an MP2RAGE UNI image; give a T1w with a "
            "dark background (for MP2RAGE, the denoised UNI image)"
        )
    indices_by_axis = [np.flatnonzero(signal_mask.any(axis=other_axes)) for other_axes in ((1, 2), (0, 2), (0, 1))]
    box = tuple(slice(int(indices[0]), int(indices[-1]) + 1) for indices in indices_by_axis)
    trimmed = image.crop(box)
    extent_mm = (image.grid.zooms * trimmed.grid.shape).min()
    if extent_mm < MIN_EXTENT_MM:
        raise DataError(f"its signal spans only {extent_mm:.0f} mm along one axis, which cannot hold a whole brain")
    # A brain is tangent to the faces of its bounding box, whereas a truncated head fills part of one face.
    max_face_fraction = max((trimmed.data.swapaxes(0, axis)[end] > 0).mean() for axis in range(3) for end in (0, -1))
    is_skull_stripped = (
        signal_mask.sum() * image.grid.voxel_volume < _MAX_STRIPPED_VOLUME_MM3 and max_face_fraction < 0.15
    )
    return (image if is_skull_stripped else trimmed), bool(is_skull_stripped)


def check_head_registration(image: Volume, brain_points: np.ndarray, correlation: float) -> None:
    """Raise `DataError` if the affine fit's `correlation` is low, or too much of the brain is truncated or blank.

    `brain_points`, of shape (3, n), are the template's intracranial points under that affine.
    """
    if correlation < MIN_HEAD_CORRELATION:
        raise DataError(
            f"no head was found (correlation with the template {correlation:.2f}, expected {MIN_HEAD_CORRELATION} "
            f"or more); {_REGISTRATION_REMEDY}"
        )
    is_covered = image.grid.contains(brain_points)
    if is_covered.mean() < MIN_BRAIN_COVERAGE:
        raise DataError(f"only {is_covered.mean():.0%} of the brain is in the field of view; {_REGISTRATION_REMEDY}")
    blank_fraction = np.mean(sample_volume(image, brain_points[:, is_covered]) <= 0)
    if blank_fraction > _MAX_BLANK_FRACTION:
        raise DataError(f"{blank_fraction:.0%} of the brain is blank; check that the file was converted completely")


def check_slice_thickness(thickness_mm: float, message_prefix: str) -> None:
    """Raise `DataError` if the acquired `thickness_mm` is too large. `message_prefix` states that value's source."""
    if thickness_mm > MAX_VOXEL_SIZE_MM * _SLICE_THICKNESS_TOLERANCE:
        raise DataError(
            f"{message_prefix} slices of {thickness_mm:.2g} mm; "
            f"volumes need {MAX_VOXEL_SIZE_MM:g} mm or less as acquired"
        )


def validate_t1w_sidecar(sidecar: Mapping[str, Any]) -> None:
    """Raise `DataError` if `sidecar` describes a 2D acquisition with thick slices.

    The `SliceThickness` of a 3D acquisition is ignored, because it may be that of the whole slab.
    """
    thickness_mm = sidecar.get("SliceThickness")
    if sidecar.get("MRAcquisitionType") == "2D" and isinstance(thickness_mm, int | float):
        check_slice_thickness(thickness_mm, "its sidecar says that it was acquired as")


def check_resolution(image: Volume, affine: np.ndarray) -> float:
    """Return the longest side of the acquired voxel in mm, or raise `DataError` if the resolution is too low.

    `affine` maps the template to `image`.
    """
    acquired_voxel_mm = float(estimate_acquired_voxel_size(image, affine).max())
    check_slice_thickness(acquired_voxel_mm, "its voxels were interpolated from")
    if has_anisotropic_blur(image, affine):
        raise DataError(
            "it is blurred along one direction, as when thick slices are interpolated to finer voxels; volumes "
            f"need {MAX_VOXEL_SIZE_MM:g} mm or less as acquired"
        )
    return acquired_voxel_mm


def check_brain_registration(warped: np.ndarray, template: np.ndarray, field_of_view_mask: np.ndarray) -> float:
    """Return the intracranial correlation of `warped` with `template`, or raise `DataError` if it is too low."""
    mask = field_of_view_mask & pack.load_intracranial_mask().data
    correlation = float(np.corrcoef(warped[mask], template[mask])[0, 1])
    if not correlation >= MIN_BRAIN_CORRELATION:
        raise DataError(
            f"the registered brain does not match the template (correlation {correlation:.2f}, expected "
            f"{MIN_BRAIN_CORRELATION} or more); {_REGISTRATION_REMEDY}"
        )
    return correlation
