"""The intracranial cavity, bounded by the skull's inner table, which does not move when the brain atrophies.

The table is located along outward rays. The skull base has no distinct layers, so the brain envelope bounds the
cavity there.
"""

from functools import cache

import numpy as np
from scipy import ndimage

from bids_app.core.atlases import pack
from bids_app.core.atlases.landmarks import is_in_cranial_vault, is_under_calvaria
from bids_app.core.imaging.affine import make_rotation
from bids_app.core.imaging.filters import apply_ramp
from bids_app.core.imaging.morphology import dilate_mask, erode_mask
from bids_app.core.imaging.sampling import sample_on_grid, sample_volume
from bids_app.core.imaging.volume import Volume, apply_affine, make_translation
from bids_app.participant.anat.inner_table import DEPTHS_MM, find_optimal_surface, locate_dark_bone, score_dura_edge
from bids_app.participant.anat.tissues import TissueModel

# Rays start at the origin of their frame, whose pole is tilted posteriorly, away from the face.
_RAY_FRAME_TO_TEMPLATE = make_translation(np.array([0, -20, 5.0])) @ make_rotation((20, 0, 0), np.zeros(3))
# Both axes of an azimuthal equidistant projection: a ray's distance from the centre is its angle from the pole.
_PROJECTION_AXIS = np.radians(np.linspace(-130, 130, 91))
# The intensity of bone relative to CSF. Across this range the result changes gradually from one method to the other.
_BONE_RATIO_RANGE = (0.7, 1.0)


@cache
def _make_ray_directions() -> tuple[np.ndarray, np.ndarray]:
    """Return unit directions of shape (3, u, v, 1) in the ray frame, and a mask of the rays that hit the calvaria."""
    u, v = np.meshgrid(_PROJECTION_AXIS, _PROJECTION_AXIS, indexing="ij")
    polar_angle = np.hypot(u, v)
    sinc = np.sinc(polar_angle / np.pi)
    directions = np.array([u * sinc, v * sinc, np.cos(polar_angle)], np.float32)[..., None]
    lengths = _measure_ray_lengths(pack.load_intracranial_mask(), _RAY_FRAME_TO_TEMPLATE, directions)
    exit_points = apply_affine(_RAY_FRAME_TO_TEMPLATE, directions * lengths[..., None])[..., 0]
    return directions, is_under_calvaria(exit_points) & (polar_angle <= _PROJECTION_AXIS[-1])


def _measure_ray_lengths(mask: Volume, frame_to_world: np.ndarray, directions: np.ndarray) -> np.ndarray:
    """Return the length of each ray inside `mask`, in the units of the ray frame."""
    return 2 * sample_volume(
        mask, apply_affine(frame_to_world, directions * np.arange(1, 130, 2, dtype=np.float32))
    ).sum(-1)


def _smooth_weighted(values: np.ndarray, weights: np.ndarray, sigma: float) -> np.ndarray:
    weighted_sum = ndimage.gaussian_filter(values * weights, sigma)
    weight_sum = ndimage.gaussian_filter(weights.astype(float), sigma)
    return weighted_sum / (weight_sum + 1e-9)


def _fit_dark_bone_surface(profiles: np.ndarray, model: TissueModel, voxel_mm: float) -> tuple[np.ndarray, float]:
    """Return the depths in mm at which CSF borders darker bone, and the intensity of bone relative to that of CSF."""
    _, calvaria_mask = _make_ray_directions()
    depths, confidence = np.zeros((2, *calvaria_mask.shape))
    depths[calvaria_mask], confidence[calvaria_mask], bone = locate_dark_bone(profiles[calvaria_mask], model, voxel_mm)
    # Extend a ray that a sinus or a vein terminated early to the depth of its neighbours.
    neighbour_depths = _smooth_weighted(depths, confidence + 0.01 * calvaria_mask, 3)
    depths += calvaria_mask * (1 - confidence) * np.maximum(neighbour_depths - depths, 0)
    bone_ratio = bone / max(model.csf / model.white, 0.01)
    return _smooth_weighted(ndimage.median_filter(depths, 7), calvaria_mask, 1), bone_ratio


def _sample_averaged_profiles(head: Volume, frame_to_scan: np.ndarray, radii: np.ndarray, sigma: float) -> np.ndarray:
    """Sample `head` at `DEPTHS_MM` from `radii`, on rays of twice the density, and average those to reduce the noise.

    `sigma` is the SD of the averaging kernel, in intervals of the dense rays.
    """
    directions, _ = _make_ray_directions()
    zoom = 2 - 1 / len(radii)
    dense_directions = np.array([ndimage.zoom(component, zoom, order=1) for component in directions[..., 0]])[..., None]
    dense_radii = ndimage.zoom(radii, zoom, np.float32, order=1)[..., None]
    head_in_frame = Volume(head.data, np.linalg.inv(frame_to_scan) @ head.affine)
    # The end of the field of view is not the skin, so extend the edges.
    profiles = sample_volume(head_in_frame, dense_directions * (dense_radii + DEPTHS_MM), extend_edges=True)
    kernel = ndimage.gaussian_filter1d(np.eye(len(profiles), dtype=np.float32), sigma, 0, mode="nearest")[::2]
    return kernel @ np.tensordot(kernel, profiles, 1)


def _fit_dura_surface(
    head: Volume, frame_to_scan: np.ndarray, envelope_radii: np.ndarray, gain: np.ndarray, model: TissueModel
) -> np.ndarray:
    """Return the depths in mm of the dura's outer surface. `gain` is the intensity of white matter on each ray."""
    _, calvaria_mask = _make_ray_directions()
    depths = np.zeros_like(envelope_radii)
    # The second iteration averages along the surface from the first, so it can use a wider kernel.
    for sigma in (1, 1.6):
        profiles = _sample_averaged_profiles(head, frame_to_scan, envelope_radii + depths, sigma) / gain[..., None]
        scores = np.zeros_like(profiles)
        scores[calvaria_mask] = score_dura_edge(profiles[calvaria_mask], model, depths[calvaria_mask])
        depths = _smooth_weighted(depths + find_optimal_surface(scores), calvaria_mask, 1).astype(np.float32)
    return depths


def estimate_intracranial_fraction(
    head: Volume, log_gain: Volume, model: TissueModel, envelope: Volume, affine: np.ndarray
) -> Volume:
    """Return the intracranial fraction of each voxel on the grid of the brain `envelope`.

    `head` is the uncorrected T1w, `log_gain` is its bias field, and `affine` maps the template to the scan.
    """
    directions, calvaria_mask = _make_ray_directions()
    frame_to_scan = affine @ _RAY_FRAME_TO_TEMPLATE
    envelope_radii = ndimage.gaussian_filter(
        _measure_ray_lengths(envelope, frame_to_scan, directions), 1.5, mode="nearest"
    )
    points = apply_affine(frame_to_scan, directions * (envelope_radii[..., None] + DEPTHS_MM))
    surface_points = points[..., np.searchsorted(DEPTHS_MM, 0)]
    gain = model.white * np.exp(sample_volume(log_gain, surface_points, extend_edges=True))
    profiles = ndimage.gaussian_filter(sample_volume(head, points) / gain[..., None], (0.8, 0.8, 0), mode="nearest")
    depths, bone_ratio = _fit_dark_bone_surface(profiles, model, float(np.cbrt(head.grid.voxel_volume)))
    dura_weight = np.interp(bone_ratio, _BONE_RATIO_RANGE, (0, 1))
    if dura_weight > 0:
        depths += dura_weight * (_fit_dura_surface(head, frame_to_scan, envelope_radii, gain, model) - depths)
    table_radii = envelope_radii + depths

    offsets = apply_affine(np.linalg.inv(frame_to_scan), envelope.grid.compute_points())
    voxel_radii = np.linalg.norm(offsets, axis=0)
    axis_distance = np.hypot(*offsets[:2])
    projected = offsets[:2] * np.arctan2(axis_distance, offsets[2]) / (axis_distance + 1e-6)
    ray_indices = (projected - _PROJECTION_AXIS[0]) / (_PROJECTION_AXIS[1] - _PROJECTION_AXIS[0])
    table_radius, table_weight = (
        ndimage.map_coordinates(values, ray_indices, order=1)
        for values in (table_radii, apply_ramp(ndimage.gaussian_filter(calvaria_mask.astype(np.float32), 1), 0.5, 1))
    )
    cavity = envelope.data + table_weight * (apply_ramp(table_radius - voxel_radii, -1, 1) - envelope.data)
    return envelope.with_data(cavity.astype(np.float32))


def extract_calvaria(head: Volume, cavity: Volume, affine: np.ndarray) -> Volume:
    """Mask `head` to a shell from 4 mm inside the surface of `cavity` to 14 mm outside it, above the eyes and ears.

    `affine` maps the template to the scan.
    """
    cropped = head.crop(head.grid.compute_bounding_box(cavity.with_data(cavity.data > 0.5).find_nonzero_points(), 14))
    grid = cropped.grid.with_spacing(2)
    cavity_mask = Volume(sample_on_grid(cavity, grid) > 0.5, grid.affine)
    shell_mask = (
        dilate_mask(cavity_mask, 14).data
        & ~erode_mask(cavity_mask, 4).data
        & is_in_cranial_vault(apply_affine(np.linalg.inv(affine), grid.compute_points()))
    )
    return cropped.with_data(cropped.data * (sample_on_grid(cavity_mask.with_data(shell_mask), cropped.grid) > 0.5))
