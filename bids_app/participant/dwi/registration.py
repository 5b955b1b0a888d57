"""Registration of tensor maps to the template.

It uses only FA and MD, so that a participant's measures do not depend on whether a T1w is available.
"""

from functools import cache
from itertools import product

import numpy as np

from bids_app.core.atlases import pack
from bids_app.core.errors import DataError
from bids_app.core.imaging.affine import (
    SIMILARITY_GENERATORS,
    PointSamples,
    fit_affine,
    fit_affine_multistart,
    make_rotation,
    sample_mask_points,
)
from bids_app.core.imaging.deformable import RegistrationLevel, fit_warp
from bids_app.core.imaging.filters import apply_ramp, smooth_to_resolution, smooth_volume
from bids_app.core.imaging.sampling import resample_volume, sample_volume
from bids_app.core.imaging.volume import Volume, make_translation
from bids_app.core.imaging.warp import Warp

# A narrower window would span only three voxels of a 3 mm scan, and would fit their noise.
DWI_REGISTRATION_LEVELS = [
    RegistrationLevel(6, 20, 1.7, 0.7, 4),
    RegistrationLevel(4, 25, 2, 0.8, 4),
    RegistrationLevel(2.5, 20, 2, 0.9, 4),
    RegistrationLevel(2, 8, 2.2, 0.9, 4),
]
MIN_FA_CORRELATION = 0.6
# The plausible size of a brain along any axis, relative to the template.
_MIN_SCALE = 0.6
_MAX_SCALE = 1.3


@cache
def _load_template_channels() -> Volume:
    """Return the template's FA and its tissue fraction (brain as opposed to CSF) as two channels, at 1.5 mm."""
    fa = pack.load_fa_template()
    channels = np.stack([fa.data, pack.load_tissue_priors().data.sum(0)])
    channels[0] *= apply_ramp(channels[1], 0.1, 0.6)
    return resample_volume(fa.with_data(channels), fa.grid.with_spacing(1.5))


def build_registration_channels(fa: Volume, md: np.ndarray, mask: np.ndarray) -> Volume:
    """Return FA within tissue, and a tissue fraction estimated from `md`, as two channels.

    `md` is divided by its median in `mask`, since it falls as the b-value rises.
    """
    relative_md = md / np.median(md[mask])
    tissue_fraction = mask * (1 - apply_ramp(relative_md, 1.25, 2.6)) * apply_ramp(relative_md, 0.2, 0.5)
    tissue_fa = fa.data * apply_ramp(tissue_fraction, 0.1, 0.6)
    return fa.with_data(np.stack([tissue_fa, tissue_fraction]).astype(np.float32))


def _fit_template_affine(subject: Volume) -> np.ndarray:
    """Return the affine from template points to those of `subject`, which has the registration channels."""
    template = _load_template_channels()
    fixed, moving = (image.with_data(image.data[0] + 0.3 * image.data[1]) for image in (template, subject))
    dilated_mask = fixed.with_data(smooth_volume(template.get_channel(1), 5).data > 0.05)

    def sample_template(point_count: int, resolution_mm: float) -> PointSamples:
        points = sample_mask_points(dilated_mask, point_count)
        return PointSamples(points, sample_volume(smooth_to_resolution(fixed, resolution_mm), points))

    scaling = np.diag([pack.TYPICAL_HEAD_SCALE] * 3 + [1.0]) @ make_translation(-fixed.compute_centroid())
    # A partial field of view may show the top, the middle or the bottom of the brain.
    z_offsets_mm = (0, -25, 25)
    rotations_degrees = [(0, 0, 0), (25, 0, 0), (-25, 0, 0), (0, 25, 0), (0, -25, 0), (0, 0, 25), (0, 0, -25)]
    initial_matrices = [
        make_translation(moving.compute_centroid() + np.array([0, 0, z_offset]))
        @ make_rotation(angles, np.zeros(3))
        @ scaling
        for z_offset, angles in product(z_offsets_mm, rotations_degrees)
    ]
    matrix = fit_affine_multistart(
        sample_template(4000, 9), smooth_to_resolution(moving, 9), initial_matrices, SIMILARITY_GENERATORS
    ).matrix
    for resolution_mm in (8, 5):
        target = sample_template(30_000, resolution_mm)
        matrix = fit_affine(target, smooth_to_resolution(moving, resolution_mm), matrix).matrix
    return matrix


def register_fa_to_template(fa: Volume, md: np.ndarray, mask: np.ndarray) -> tuple[Warp, float]:
    """Return the warp from template points to the scan's, and the correlation of the two FA maps under it.

    Raises
    ------
    DataError
        If the correlation is under `MIN_FA_CORRELATION`, or the size of the brain is implausible.
    """
    template = _load_template_channels()
    subject = build_registration_channels(fa, md, mask)
    affine = _fit_template_affine(subject)
    weights = template.with_data(np.ones_like(template.data) * np.array([1, 0.5], np.float32)[:, None, None, None])
    warp = fit_warp(template, subject, Warp.from_affine(affine), DWI_REGISTRATION_LEVELS, weights)

    tissue_mask = template.data[1] > 0.5
    points = warp.map_forward(template.with_data(tissue_mask).find_nonzero_points())
    is_in_view = subject.grid.contains(points, margin_voxels=0)
    warped_fa = sample_volume(subject.get_channel(0), points)
    correlation = float(np.corrcoef(warped_fa[is_in_view], template.data[0][tissue_mask][is_in_view])[0, 1])
    scales = np.linalg.svd(affine[:3, :3], compute_uv=False)
    if not (correlation >= MIN_FA_CORRELATION and scales.min() > _MIN_SCALE and scales.max() < _MAX_SCALE):
        raise DataError(
            f"its FA does not match the template (correlation {correlation:.2f}, expected {MIN_FA_CORRELATION} or "
            f"more; size {scales.min():.2f} to {scales.max():.2f} of it); check the header's orientation and voxel "
            "size, and that the bval and bvec files belong to this scan"
        )
    return warp, correlation
