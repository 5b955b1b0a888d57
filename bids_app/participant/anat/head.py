"""The first step of T1w processing: head registration, input validation, void detection and brain extraction."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from bids_app.core.atlases import pack
from bids_app.core.imaging.morphology import dilate_mask, erode_mask
from bids_app.core.imaging.sampling import resample_volume, sample_volume
from bids_app.core.imaging.volume import Volume, apply_affine
from bids_app.core.imaging.warp import Warp
from bids_app.core.messages import Message
from bids_app.participant.anat import checks, registration
from bids_app.participant.anat.envelope import estimate_brain_envelope
from bids_app.participant.anat.intensity_encoding import check_intensity_range, repair_intensities

_MIN_VOID_RADIUS_MM = 4.0  # layers of bone and CSF are thinner than twice this
_MIN_EXPOSED_BRAIN_MM3 = 400  # the volume of the one-voxel layer of brain that borders a void
_MAX_VOID_EXTENT_MM = 40.0  # from the exposed brain


def find_head_void(head: Volume, affine: np.ndarray) -> Volume | None:
    """Return the mask of a signal void that touches the brain, or None if there is none.

    In an intact head, skull and scalp separate the brain from air; defacing or an implant's artefact can remove them.
    `head` has voxels of about 2 mm, and `affine` maps the template to it.
    """
    brain_intensity = np.median(sample_volume(head, apply_affine(affine, pack.load_intracranial_points())))
    components, _ = ndimage.label(
        erode_mask(head.with_data(head.data < 0.07 * brain_intensity), _MIN_VOID_RADIUS_MM).data
    )
    brain_mask = (
        sample_volume(pack.load_intracranial_mask(), apply_affine(np.linalg.inv(affine), head.grid.compute_points()))
        > 0.5
    )
    is_far_from_brain = ~dilate_mask(head.with_data(brain_mask), 20).data
    air_mask = np.isin(components, np.unique(components[is_far_from_brain & (components > 0)]))
    void_mask = dilate_mask(head.with_data(air_mask), _MIN_VOID_RADIUS_MM + 1).data & (
        head.data < 0.3 * brain_intensity
    )
    exposed_mask = dilate_mask(head.with_data(void_mask), 2.5).data & brain_mask & (head.data > 0.6 * brain_intensity)
    if exposed_mask.sum() * head.grid.voxel_volume < _MIN_EXPOSED_BRAIN_MM3:
        return None
    return head.with_data(void_mask & dilate_mask(head.with_data(exposed_mask), _MAX_VOID_EXTENT_MM).data)


@dataclass(frozen=True, eq=False)
class ValidatedHead:
    """A T1w that is suitable for morphometry, with its affine registration."""

    image: Volume  # in RAS voxel order, without zero padding
    image_2mm: Volume
    is_skull_stripped: bool
    acquired_voxel_mm: float  # the longest side of a voxel, before any interpolation
    affine: np.ndarray  # from the template to the scan
    template_correlation: float
    # The runs that `image` is the mean of, with weights that sum to 1. They are aligned with it, but not resampled.
    weighted_runs: list[tuple[Volume, float]]
    notes: list[Message]


@dataclass(frozen=True, eq=False)
class RegisteredHead:
    """A validated T1w with its whole-head registration."""

    image: Volume  # in RAS voxel order, without zero padding
    is_skull_stripped: bool
    acquired_voxel_mm: float  # the longest side of a voxel, before any interpolation
    warp: Warp  # strongly regularised; from the template to the scan
    template_correlation: float  # after affine registration
    envelope: Volume  # the fraction of each voxel inside the brain envelope, at about 2 mm
    void_mask: Volume | None  # see `find_head_void`
    weighted_runs: list[tuple[Volume, float]]  # see `ValidatedHead`
    notes: list[Message]


def downsample_to_2mm(image: Volume) -> Volume:
    """Return `image` on a 2 mm grid, or unchanged if its voxels are already about that large."""
    return (
        image if image.grid.zooms.min() > 1.9 else resample_volume(image, image.grid.with_spacing(2), extend_edges=True)
    )


def validate_head(scan: Volume) -> ValidatedHead:
    """Repair the intensities of `scan` and fit its affine. Raise `DataError` if it is unsuitable for morphometry."""
    repaired, notes = repair_intensities(scan.as_ras().round_affine())
    image, is_skull_stripped = checks.trim_zero_padding(repaired)
    image_2mm = downsample_to_2mm(image)
    affine, correlation = registration.fit_head_affine(image_2mm, is_skull_stripped)
    brain_points = apply_affine(affine, pack.load_intracranial_points())
    check_intensity_range(image, brain_points)
    checks.check_head_registration(image, brain_points, correlation)
    acquired_voxel_mm = checks.check_resolution(image, affine)
    return ValidatedHead(
        image, image_2mm, is_skull_stripped, acquired_voxel_mm, affine, correlation, [(image, 1.0)], notes
    )


def register_validated_head(head: ValidatedHead) -> RegisteredHead:
    """Fit the warp from the template to the whole `head`, and extract its brain."""
    image_2mm = head.image_2mm
    affine = head.affine
    void_mask = None if head.is_skull_stripped else find_head_void(image_2mm, affine)
    if void_mask is not None:
        affine = registration.refit_affine_excluding_void(image_2mm, affine, void_mask)
    warp = registration.fit_head_warp(image_2mm, affine, head.is_skull_stripped, void_mask)
    return RegisteredHead(
        image=head.image,
        is_skull_stripped=head.is_skull_stripped,
        acquired_voxel_mm=head.acquired_voxel_mm,
        warp=warp,
        template_correlation=head.template_correlation,
        envelope=estimate_brain_envelope(image_2mm, warp, head.is_skull_stripped),
        void_mask=void_mask,
        weighted_runs=head.weighted_runs,
        notes=head.notes,
    )


def register_head(scan: Volume) -> RegisteredHead:
    """Register the whole head to the template. Raise `DataError` if `scan` is unsuitable for morphometry."""
    return register_validated_head(validate_head(scan))
