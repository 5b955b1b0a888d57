"""Segmentation and filling of white-matter lesions, which are hypointense voxels where white matter is expected.

Filling raises lesions to the intensity of white matter. Unfilled lesions resemble grey matter, so registration would
expand the caudate over them and assign their rim to the ventricles. A voxel that mixes lesion with CSF or a nucleus
is raised only by its lesion fraction, because those structures would otherwise shrink.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy import ndimage
from scipy.special import expit

from bids_app.core.atlases import pack
from bids_app.core.imaging.filters import apply_ramp, compute_masked_local_mean, smooth_volume
from bids_app.core.imaging.morphology import dilate_mask
from bids_app.core.imaging.sampling import sample_on_grid, sample_volume
from bids_app.core.imaging.volume import Volume
from bids_app.participant.anat.tissues import TissueModel

_PROPAGATION_ITERATION_COUNT = 4
_ONE_VOXEL_MM = 2.1
# Seed density is the Gaussian-weighted fraction of seed voxels in a neighbourhood of the stated volume.
_MIN_SEED_DENSITY_2ML = 0.04  # reached by a lesion of 6 mm diameter
_MIN_SEED_DENSITY_16ML = 0.008
_HIGH_LOAD_SEED_DENSITY_50ML = 0.005

# These four are relative to the intensity of white matter.
_LESION_DARKENING_RANGE = (0.05, 0.14)  # the darkening at lesion fractions of 0 and 1
_MIN_INCREMENT = 0.005
_MIN_CONTACT_INCREMENT = 0.06
_NOISE_STD = 0.04
_LESION_FRACTION_VARIANCE = 0.1  # of a voxel's lesion fraction, given only that of its neighbours


@cache
def _load_lesion_priors() -> Volume:
    """Return five template maps.

    They are the prior evidence that a dark voxel is a lesion, which is negative in cortex; the deep white matter, where
    nothing else can be dark; and the proximity of white matter, of the deep nuclei and of the ventricles.
    """
    territories = pack.load_territory_fractions()
    proximities = smooth_volume(territories, 2).data
    near_white, near_nuclei, near_ventricles = proximities
    white = territories.data[0]
    cortex = np.clip(1 - proximities.sum(0), 0, 1)
    evidence = white * (1 - apply_ramp(cortex, 0.02, 0.25)) - apply_ramp(cortex, 0.1, 0.4) - 0.1 * territories.data[1]
    deep_white = white * (1 - apply_ramp(near_nuclei, 0, 0.07)) * (1 - apply_ramp(near_ventricles, 0.3, 0.5))
    return territories.with_data(np.stack([evidence, deep_white, near_white, near_nuclei, near_ventricles]))


@dataclass(frozen=True, eq=False)
class LesionSegmentation:
    """Lesions and the structures around them, as arrays on the grid of `image`."""

    image: Volume
    core_mask: np.ndarray  # voxels that are mainly lesion, unless they belong to a nucleus
    non_nucleus_probability: np.ndarray
    deep_white_mask: np.ndarray  # where only white matter is expected
    ventricle_rim_mask: np.ndarray  # the ventricles, with the partial-volume voxels of their walls


def _segment_ventricles(image: Volume, csf_threshold: float | np.ndarray, near_ventricles: np.ndarray) -> Volume:
    """Grow the ventricles through voxels below `csf_threshold`, to include horns that the template lacks."""
    csf_mask = image.data < csf_threshold
    return image.with_data(ndimage.binary_propagation(csf_mask & (near_ventricles > 0.05), mask=csf_mask))


def _is_near_temporal_horns(template_points: np.ndarray) -> np.ndarray:
    """Return the mask of the zone around the temporal horns, which are narrow enough to resemble lesions."""
    return (template_points[2] < -2) & (np.abs(template_points[0]) > 16)


def _propagate_within_mask(image: Volume, values: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Average `values` repeatedly between adjacent voxels of `mask`.

    Misregistered cortex or nucleus in the template's white matter remains connected to the rest of its structure, and
    so receives that structure's low evidence.
    """
    for _ in range(_PROPAGATION_ITERATION_COUNT):
        values = compute_masked_local_mean(image.with_data(values), mask, 1.5)
    return values


def _compute_nucleus_residual(
    image: Volume, tissue_mask: np.ndarray, nuclei_mask: np.ndarray, template_points: np.ndarray
) -> np.ndarray:
    """Return the squared intensity difference from the adjacent nucleus or the caudate head, whichever is smaller.

    The caudate body is too thin for a local estimate of its intensity, and the adjacent thalamus is brighter.
    """
    x, y, z = template_points
    caudate_head = tissue_mask & nuclei_mask & (np.abs(x) < 17) & (y > 6) & (z > 0)
    local_intensity = compute_masked_local_mean(image, tissue_mask & nuclei_mask, 4)
    caudate_intensity = np.median(image.data[caudate_head]) if caudate_head.any() else 0
    return np.minimum((image.data - local_intensity) ** 2, (image.data - caudate_intensity) ** 2)


def _estimate_non_nucleus_probability(
    residual_difference: np.ndarray, near_white: np.ndarray, near_nuclei: np.ndarray
) -> np.ndarray:
    """Separate lesions from adjacent nuclei, by intensity where it differs and otherwise by the template.

    `residual_difference` is the squared residual from the nucleus intensity minus that from the lesion intensity. The
    log odds are offset toward lesion, because registration expands a nucleus over any lesion that is not filled.
    """
    intensity_log_odds = np.clip(residual_difference / (2 * 0.065**2), -3, 4)
    prior_log_odds = np.log((near_white + 0.02) / (near_nuclei + 0.02))
    return expit(2 * (prior_log_odds + intensity_log_odds + 0.45))


def segment_lesions(
    image: Volume, model: TissueModel, template_points: np.ndarray, cavity_mask: np.ndarray
) -> LesionSegmentation:
    """Segment the lesions of a bias-corrected `image` with voxels of about 2 mm.

    `template_points`, of shape (3, *image_shape), holds the template coordinates of each voxel.
    No voxel of `cavity_mask` is a lesion.
    """
    prior_evidence, deep_white, near_white, near_nuclei, near_ventricles = sample_volume(
        _load_lesion_priors(), template_points
    )
    relative_intensity = (image.data - model.csf) / (model.grey - model.csf)  # 0 in CSF and 1 in grey matter
    lesion_threshold = model.white - np.clip(0.65 * (model.white - model.grey), 0.12 * model.white, 0.16 * model.white)
    csf_threshold = model.csf + 0.3 * (model.grey - model.csf)
    candidate_mask = (image.data < lesion_threshold) & ~dilate_mask(
        _segment_ventricles(image, csf_threshold, near_ventricles), _ONE_VOXEL_MM
    ).data
    candidate_mask &= ~cavity_mask
    evidence = _propagate_within_mask(image, prior_evidence, candidate_mask)

    # Seeds are unambiguous lesion voxels. They exclude ventricles that are too narrow to reach the intensity of CSF.
    narrow_ventricle_mask = dilate_mask(
        image.with_data((relative_intensity < 0.65) & (near_ventricles > 0.3)), _ONE_VOXEL_MM
    ).data
    seed_mask = candidate_mask & (image.data < lesion_threshold - 0.06 * model.white) & ~narrow_ventricle_mask
    seed_mask &= (
        (evidence > 0.4) & (deep_white > 0.5) & (_propagate_within_mask(image, deep_white, candidate_mask) > 0.55)
    )
    density_2ml, density_16ml, density_50ml = (
        smooth_volume(image.with_data(seed_mask), sigma_mm).data for sigma_mm in (5, 10, 15)
    )
    is_near_seeds = (density_2ml > _MIN_SEED_DENSITY_2ML) | (density_16ml > _MIN_SEED_DENSITY_16ML)
    has_high_load = density_50ml > _HIGH_LOAD_SEED_DENSITY_50ML
    seed_mask = seed_mask & is_near_seeds
    if not seed_mask.any():
        return LesionSegmentation(image, seed_mask, seed_mask, seed_mask, seed_mask)

    # A lesion extends further through dark voxels the denser its seeds are. The wall of a healthy ventricle is dark
    # too, so lesions extend along it only where the load is high.
    lesion_intensity = compute_masked_local_mean(image, seed_mask, 10)
    lesion_intensity = np.where(lesion_intensity > 0, lesion_intensity, model.grey)
    high_load_csf_threshold = model.csf + np.minimum(
        0.25 * (model.grey - model.csf), 0.45 * (lesion_intensity - model.csf)
    )
    ventricles = _segment_ventricles(
        image, np.where(has_high_load, high_load_csf_threshold, csf_threshold), near_ventricles
    )
    rim_mask, periventricular_mask = (dilate_mask(ventricles, radius_mm).data for radius_mm in (_ONE_VOXEL_MM, 6))
    rim_mask |= cavity_mask
    periventricular_mask &= has_high_load & (prior_evidence > -0.3) & ~_is_near_temporal_horns(template_points)
    nucleus_residual = _compute_nucleus_residual(
        image, ~rim_mask & (relative_intensity > 0.75), near_nuclei > 0.7, template_points
    )
    non_nucleus_probability = _estimate_non_nucleus_probability(
        nucleus_residual - (image.data - lesion_intensity) ** 2, near_white, near_nuclei
    )
    core_mask = (image.data < lesion_threshold) & ~rim_mask & (near_white > 0.1) & (non_nucleus_probability > 0.1)
    core_mask &= periventricular_mask | (is_near_seeds & (evidence > 0))
    return LesionSegmentation(image, core_mask, non_nucleus_probability, deep_white > 0.5, rim_mask)


@dataclass(frozen=True, eq=False)
class LesionFilling:
    """The intensity to add to each voxel of `image` to remove its lesions."""

    tissue_model: TissueModel
    image: Volume  # the image in which the lesions were segmented
    intensity_increment: np.ndarray

    @property
    def filled_mask(self) -> np.ndarray:
        return self.intensity_increment > _MIN_INCREMENT

    def find_nucleus_contacts(self, template_points: np.ndarray) -> Volume:
        """Return the mask of the lesions beside a deep nucleus, whose border there is only the filling's estimate."""
        near_nuclei = sample_volume(smooth_volume(pack.load_territory_fractions().get_channel(1), 3), template_points)
        return self.image.with_data((self.intensity_increment > _MIN_CONTACT_INCREMENT) & (near_nuclei > 0.05))

    def fill_image(self, image: Volume) -> Volume:
        """Fill the lesions of `image`, the same scan on any grid. On a finer grid, CSF voxels get no increment."""
        if not self.filled_mask.any():
            return image
        mask = sample_on_grid(self.image.with_data(self.filled_mask), image.grid) > 0
        points = image.with_data(mask).find_nonzero_points()
        values = image.data[mask]
        csf = self.tissue_model.csf
        increment, coarse_values = (
            sample_volume(self.image.with_data(data), points, "cubic")
            for data in (self.intensity_increment, self.image.data)
        )
        increment *= np.clip((values - csf) / np.maximum(coarse_values - csf, 0.05), 0, 1.5)
        filled = image.data.copy()
        filled[mask] = np.maximum(values, np.minimum(values + increment, 1.03 * self.tissue_model.white))
        return image.with_data(filled)


def _estimate_edge_increment(lesions: LesionSegmentation, edge_mask: np.ndarray, model: TissueModel) -> np.ndarray:
    """Return the increment of edge voxels, by unmixing each into lesion and the tissue outside the edge.

    Where the two have similar intensities, the lesion fraction tends to its spatial prior.
    """
    image = lesions.image
    lesion_intensity = compute_masked_local_mean(image, lesions.core_mask, 2)
    outside_intensity = compute_masked_local_mean(
        image, ~(lesions.core_mask | edge_mask | lesions.ventricle_rim_mask), 1.5
    )
    outside_intensity = np.where(outside_intensity > 0, outside_intensity, model.grey)
    contrast = outside_intensity - lesion_intensity
    prior_fraction = smooth_volume(image.with_data(lesions.core_mask), 1.2).data
    kalman_gain = contrast * _LESION_FRACTION_VARIANCE / (contrast**2 * _LESION_FRACTION_VARIANCE + _NOISE_STD**2)
    lesion_fraction = np.clip(
        prior_fraction + kalman_gain * (outside_intensity - prior_fraction * contrast - image.data), 0, 1
    )
    return lesion_fraction * (model.white - lesion_intensity)


def estimate_lesion_filling(lesions: LesionSegmentation, model: TissueModel) -> LesionFilling:
    """Estimate the intensity increment of the lesion cores, their edges and the adjacent ventricular walls."""
    image = lesions.image
    core_mask = lesions.core_mask
    rim_mask = lesions.ventricle_rim_mask
    if not core_mask.any():
        return LesionFilling(model, image, np.zeros_like(image.data))
    edge_mask = dilate_mask(image.with_data(core_mask), 3).data & ~core_mask
    # Outside deep white matter, a voxel darker than the surrounding lesion is a vein or a narrow ventricle. Limiting
    # its increment to the local mean preserves that contrast.
    local_increment = model.white - compute_masked_local_mean(
        image, core_mask & (lesions.non_nucleus_probability > 0.9), 4
    )
    max_increment = np.select(
        [core_mask & lesions.deep_white_mask, core_mask, edge_mask],
        [np.inf, local_increment, _estimate_edge_increment(lesions, edge_mask, model)],
    )
    increment = lesions.non_nucleus_probability * np.clip(np.minimum(max_increment, model.white - image.data), 0, None)

    # In a ventricular wall, the non-CSF fraction of a voxel takes the increment of its neighbours.
    neighbour_increment, neighbour_intensity = (
        compute_masked_local_mean(image.with_data(values), ~rim_mask, 1.2) for values in (increment, image.data)
    )
    tissue_fraction = np.clip((image.data - model.csf) / np.maximum(neighbour_intensity - model.csf, 0.05), 0, 1.1)
    return LesionFilling(
        model, image, np.where(rim_mask, neighbour_increment * tissue_fraction, increment).astype(np.float32)
    )


def compute_lesion_fraction(original: np.ndarray, filled: np.ndarray, model: TissueModel) -> np.ndarray:
    """Return the fraction of each voxel's white matter that is lesion, from its intensity before and after filling."""
    darkening = (filled - original) / np.maximum(filled - model.csf, 1e-3) * (1 - model.csf / model.white)
    return apply_ramp(darkening, *_LESION_DARKENING_RANGE)
