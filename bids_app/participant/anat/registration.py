"""Registration of a T1w to the template: first the whole head, then the brain alone.

Every affine and warp maps template coordinates to the scan's world coordinates, in mm.
"""

from collections.abc import Iterator
from functools import cache
from itertools import product

import numpy as np

from bids_app.core.atlases import labels, pack
from bids_app.core.imaging.affine import (
    SIMILARITY_GENERATORS,
    PointSamples,
    convert_cost_to_correlation,
    fit_affine,
    fit_affine_multistart,
    make_rotation,
    sample_mask_points,
)
from bids_app.core.imaging.cosine_warp import CosineLevel, refine_warp
from bids_app.core.imaging.deformable import RegistrationLevel, find_valid_points, fit_warp
from bids_app.core.imaging.filters import apply_ramp, normalise_by_local_mean, smooth_to_resolution, smooth_volume
from bids_app.core.imaging.morphology import compute_otsu_threshold, dilate_mask, erode_mask
from bids_app.core.imaging.sampling import resample_volume, sample_on_grid, sample_volume
from bids_app.core.imaging.volume import Volume, apply_affine, make_translation
from bids_app.core.imaging.warp import Warp
from bids_app.participant.anat.growth import add_unobserved_growth
from bids_app.participant.anat.tissues import GREY, load_standardised_template

HEAD_LEVELS = [RegistrationLevel(5, 20, 2, 0.9), RegistrationLevel(3, 25, 2.5, 1.1)]
LESION_ROBUST_LEVELS = [
    RegistrationLevel(6, 20, 1.5, 0.6),
    RegistrationLevel(4, 25, 2, 0.7),
    RegistrationLevel(3, 12, 2, 0.6, 1),
]
COARSE_BRAIN_LEVELS = [
    RegistrationLevel(6, 20, 1.5, 0.6, noise_fraction=0.03),
    RegistrationLevel(4, 30, 2, 0.6, noise_fraction=0.04),
]
FINE_BRAIN_LEVEL = RegistrationLevel(2.5, 20, 2.5, 0.5, 1, noise_fraction=0.06)
REFINEMENT_LEVELS = [
    CosineLevel(2.5, 4, min_wavelength_mm=11, stiffness=40, edge_sigma_mm=2.8, min_contrast=0.09),
    CosineLevel(1.5, 7, min_wavelength_mm=9, stiffness=20, edge_sigma_mm=2, min_contrast=0.09),
]
BRAIN_CENTRE = np.array([0.0, -22.0, 10.0])  # template coordinates

_CORTICAL_SMOOTHING_MM = 3
_DEEP_SMOOTHING_MM = 4
_BRAINSTEM_LABEL_IDS = (labels.BRAINSTEM, *labels.VENTRAL_DC)  # the latter includes the anterior midbrain
_DEEP_LABEL_IDS = (*_BRAINSTEM_LABEL_IDS, *labels.THALAMUS, *labels.CAUDATE, *labels.PUTAMEN)
_STANDARDISED_WHITE = 2  # see `TissueModel.standardise_intensity`
_PONS_INTERIOR_DEPTH_MM = 2.5
_RESOLUTION_PER_VOXEL = 1.2  # a scan's effective resolution is slightly coarser than its voxel size
_NORMALISATION_SIGMA_MM = 20
_PERIVENTRICULAR_RADIUS_MM = 20
_AFFINE_SAMPLE_COUNT = 30_000
# The weight of the edges near a filled lesion. At 1 a nucleus follows the errors of the filling; at 0 it loses its
# ventricular wall too, and stays where the coarse levels left it. The two errors are nearly independent.
_LESION_WEIGHT = 0.1
_LESION_PROXIMITY_SIGMA_MM = 2
_LESION_PROXIMITY_RANGE = (0.03, 0.2)  # of the smoothed mask, across which the weight falls


@cache
def _load_head_template_and_weight(is_skull_stripped: bool) -> tuple[Volume, Volume]:
    """Return the head template at 2 mm, and a weight that is 1 inside the skull and decays across the scalp."""
    head = resample_volume(pack.load_head_template(), pack.load_head_template().grid.with_spacing(2))
    cavity = resample_volume(pack.load_intracranial_mask(), head.grid)
    weight = head.with_data(np.minimum(smooth_volume(cavity, 7).data / 0.08, 1))
    return (head.with_data(head.data * cavity.data) if is_skull_stripped else head), weight


def _generate_initial_affines(image: Volume) -> Iterator[np.ndarray]:
    """Yield affines that put the template's brain below the vertex, however much neck `image` includes."""
    head_points = image.with_data(image.data > compute_otsu_threshold(image.data) / 2).find_nonzero_points()
    vertex_z = np.percentile(head_points[2], 99.8)
    centres = [np.append(head_points[:2, head_points[2] > vertex_z - 110].mean(1), vertex_z - 75), head_points.mean(1)]
    pitches = [(pitch, 0, 0) for pitch in (0, -25, 25, -50, 50)]
    rotations_degrees = [*pitches, (0, 30, 0), (0, -30, 0), (0, 0, 30), (0, 0, -30)]
    centre_and_scale = np.diag([pack.TYPICAL_HEAD_SCALE] * 3 + [1.0]) @ make_translation(-BRAIN_CENTRE)
    for centre, angles in product(centres, rotations_degrees):
        yield make_translation(centre) @ make_rotation(angles, np.zeros(3)) @ centre_and_scale


def fit_head_affine(image: Volume, is_skull_stripped: bool) -> tuple[np.ndarray, float]:
    """Return the affine from the template to `image`, which has voxels of about 2 mm, and its correlation."""
    template, weight = _load_head_template_and_weight(is_skull_stripped)
    fixed = normalise_by_local_mean(template, _NORMALISATION_SIGMA_MM)
    moving = normalise_by_local_mean(image, _NORMALISATION_SIGMA_MM)

    def sample_template(point_count: int, resolution_mm: float) -> PointSamples:
        points = sample_mask_points(weight.with_data(weight.data > 0.5), point_count)
        return PointSamples(points, sample_volume(smooth_to_resolution(fixed, resolution_mm), points))

    matrix = fit_affine_multistart(
        sample_template(3000, 10),
        smooth_to_resolution(moving, 10),
        _generate_initial_affines(image),
        SIMILARITY_GENERATORS,
    ).matrix
    for resolution_mm in (8, 4):
        fit = fit_affine(
            sample_template(_AFFINE_SAMPLE_COUNT, resolution_mm), smooth_to_resolution(moving, resolution_mm), matrix
        )
        matrix = fit.matrix
    return matrix, convert_cost_to_correlation(fit.cost)


def refit_affine_excluding_void(image: Volume, affine: np.ndarray, void_mask: Volume) -> np.ndarray:
    """Refine `affine` without the samples near `void_mask`, because a missing part of the head biases the fit."""
    template, weight = _load_head_template_and_weight(False)
    points = sample_mask_points(weight.with_data(weight.data > 0.5), _AFFINE_SAMPLE_COUNT)
    points = points[:, sample_volume(dilate_mask(void_mask, 8), apply_affine(affine, points)) == 0]
    fixed = smooth_to_resolution(normalise_by_local_mean(template, _NORMALISATION_SIGMA_MM), 4)
    # Inpaint the void from the template, so that it does not lower the local mean around it.
    expected = sample_volume(template, apply_affine(np.linalg.inv(affine), image.grid.compute_points()))
    gain = np.median(sample_volume(image, apply_affine(affine, points))) / np.median(sample_volume(template, points))
    inpainted = image.with_data(np.where(void_mask.data, gain * expected, image.data))
    moving = smooth_to_resolution(normalise_by_local_mean(inpainted, _NORMALISATION_SIGMA_MM), 4)
    return fit_affine(PointSamples(points, sample_volume(fixed, points)), moving, affine).matrix


def fit_head_warp(image: Volume, affine: np.ndarray, is_skull_stripped: bool, void_mask: Volume | None) -> Warp:
    """Fit a strongly regularised warp that aligns the skull as well as the brain, for brain extraction."""
    template, weight = _load_head_template_and_weight(is_skull_stripped)
    return fit_warp(template, image, Warp.from_affine(affine), HEAD_LEVELS, weight, void_mask)


def _split_edge_channels(brain: Volume) -> Volume:
    """Split a standardised `brain` into two channels: CSF edges, which lesions do not move, and white-matter edges."""
    return brain.with_data(np.stack([apply_ramp(brain.data, 0.05, 0.45), np.maximum(brain.data - 1, 0)]))


@cache
def _load_lesion_robust_template() -> tuple[Volume, Volume]:
    """Return the template's edge channels, and their weights, which exclude periventricular white matter."""
    ventricles = pack.load_territory_fractions().get_channel(2)
    _, y, z = ventricles.grid.compute_points()
    # Lesions spare the internal capsule, which constrains the lateral edge of the caudate.
    internal_capsule = (y > -25) & (y < 17) & (z < 16)
    periventricular = dilate_mask(ventricles.with_data(ventricles.data > 0.3), _PERIVENTRICULAR_RADIUS_MM)
    lesion_prior = smooth_volume(periventricular.with_data(periventricular.data & ~internal_capsule), 2).data
    template = _split_edge_channels(resample_volume(load_standardised_template(), ventricles.grid))
    return template, template.with_data(np.stack([np.ones_like(lesion_prior), 1 - lesion_prior]))


def fit_lesion_robust_warp(brain: Volume, affine: np.ndarray, missing_mask: Volume) -> Warp:
    """Fit a coarse warp that aligns only the ventricular walls in the periventricular zone, where lesions occur.

    `brain` is standardised and masked like `load_standardised_template`, and has voxels of about 2 mm.
    """
    template, weights = _load_lesion_robust_template()
    return fit_warp(
        template, _split_edge_channels(brain), Warp.from_affine(affine), LESION_ROBUST_LEVELS, weights, missing_mask
    )


@cache
def _load_brain_weight() -> Volume:
    """Return a weight that excludes the interior of the lower brainstem, across which arteries cast ghosts."""
    template = load_standardised_template()
    region_mask = pack.load_atlas("Infratentorial").make_mask("pons", "medulla", "mcp").data
    interior_mask = erode_mask(template.with_data(template.data > 0.9), _PONS_INTERIOR_DEPTH_MM).data
    return smooth_volume(template.with_data(~(region_mask & interior_mask)), 1)


def _fit_brain_affine(template: Volume, brain: Volume, affine: np.ndarray, missing_mask: Volume) -> Warp:
    """Refit `affine` to the brain alone, and return the difference as the field of a warp that keeps `affine`.

    Which sulci a warp matches depends on where it starts, and the whole head's affine depends on the face and the neck.
    """
    grid = template.grid.with_spacing(3)
    fixed = smooth_to_resolution(resample_volume(template, grid), 6)
    moving = smooth_to_resolution(resample_volume(brain, brain.grid.with_spacing(2)), 6)
    points = sample_mask_points(fixed.with_data(fixed.data > 0.02), _AFFINE_SAMPLE_COUNT)
    points = points[:, find_valid_points(moving, apply_affine(affine, points), missing_mask, 4)]
    brain_affine = fit_affine(PointSamples(points, sample_volume(fixed, points)), moving, affine).matrix
    return Warp.from_mapped_points(grid, apply_affine(brain_affine, grid.compute_points()), affine)


@cache
def _load_proximity_map(label_ids: tuple[int, ...]) -> Volume:
    """Return a template map that is 1 in and around the Neuromorphometrics `label_ids`, and 0 from about 8 mm away."""
    grey_labels = pack.load_atlas("Neuromorphometrics").labels.get_channel(GREY)
    mask = resample_volume(
        grey_labels.with_data(np.isin(grey_labels.data, label_ids)), grey_labels.grid.with_spacing(2)
    )
    return mask.with_data(apply_ramp(smooth_volume(mask, 4).data, 0.02, 0.15))


def _clip_near_brainstem(image: Volume, warp: Warp) -> Volume:
    """Limit a standardised `image` to white matter's intensity near the brainstem, where arteries and their ghosts lie.

    `warp` maps the template to `image`.
    """
    grid = image.grid.with_spacing(4)
    proximity = sample_volume(_load_proximity_map(_BRAINSTEM_LABEL_IDS), warp.map_backward(grid.compute_points()))
    excess = np.maximum(image.data - _STANDARDISED_WHITE, 0)
    return image.with_data(image.data - excess * sample_on_grid(Volume(proximity, grid.affine), image.grid))


def _remove_fine_detail(warp: Warp) -> Warp:
    """Smooth the field of `warp`, least in the cortex, whose folds need the finest displacements."""
    cortical, deep = (smooth_volume(warp.field, sigma).data for sigma in (_CORTICAL_SMOOTHING_MM, _DEEP_SMOOTHING_MM))
    proximity = sample_on_grid(_load_proximity_map(_DEEP_LABEL_IDS), warp.field.grid)
    return Warp(warp.field.with_data(cortical + proximity * (deep - cortical)), warp.affine)


def _reduce_weight_near_lesions(weight: Volume, lesion_mask: Volume, warp: Warp) -> Volume:
    """Scale `weight` by `_LESION_WEIGHT` at the template points that `warp` maps near `lesion_mask`."""
    if not lesion_mask.data.any():
        return weight
    proximity = sample_volume(
        smooth_volume(lesion_mask, _LESION_PROXIMITY_SIGMA_MM), warp.map_forward(weight.grid.compute_points())
    )
    return weight.with_data(weight.data * (1 - (1 - _LESION_WEIGHT) * apply_ramp(proximity, *_LESION_PROXIMITY_RANGE)))


def fit_brain_warp(
    brain: Volume, affine: np.ndarray, enlargement: Warp, voxel_mm: float, missing_mask: Volume, lesion_mask: Volume
) -> Warp:
    """Register the template to `brain`, which is standardised and masked like `load_standardised_template`.

    `enlargement` is the result of `fit_ventricle_enlargement`. The template is smoothed to the resolution of a scan
    with voxels of `voxel_mm`; otherwise the warp would compress the scan's blurred edges to sharpen them. No level uses
    `missing_mask`, and the fine ones give little weight to the surroundings of `lesion_mask`.
    """
    template = load_standardised_template()
    source_points = enlargement.map_forward(template.grid.compute_points())
    template = template.with_data(sample_volume(template, source_points))
    template = smooth_to_resolution(template, _RESOLUTION_PER_VOXEL * voxel_mm / pack.TYPICAL_HEAD_SCALE)
    weight = template.with_data(sample_volume(_load_brain_weight(), source_points, extend_edges=True))
    warp = _fit_brain_affine(template, brain, affine, missing_mask)
    warp = fit_warp(template, brain, warp, COARSE_BRAIN_LEVELS, weight, missing_mask)
    weight = _reduce_weight_near_lesions(weight, lesion_mask, warp)
    template = _clip_near_brainstem(template, Warp.from_affine(np.eye(4)))
    brain = _clip_near_brainstem(brain, warp)
    warp = fit_warp(template, brain, warp, [FINE_BRAIN_LEVEL], weight, missing_mask)
    # Those levels capture large displacements, but their fine detail follows the noise.
    warp = _remove_fine_detail(warp)
    for level in REFINEMENT_LEVELS:
        warp = refine_warp(template, brain, warp, level, weight, missing_mask)
    return add_unobserved_growth(warp, enlargement, REFINEMENT_LEVELS[-1])
