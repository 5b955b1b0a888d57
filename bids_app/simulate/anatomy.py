"""A simulated head: the template, with one participant's shape, atrophy and FA changes."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache

import numpy as np

from bids_app.core.atlases import pack
from bids_app.core.atlases.regions import make_template_region_mask
from bids_app.core.imaging.filters import smooth_volume
from bids_app.core.imaging.poisson import build_volume_change_deformation, compute_compensating_change
from bids_app.core.imaging.sampling import resample_volume, sample_volume
from bids_app.core.imaging.volume import BoundingBox, Volume, apply_affine, make_translation
from bids_app.participant.anat.tissues import load_template_fractions
from bids_app.simulate.artefacts import draw_random_pose
from bids_app.simulate.deform import compute_source_points, draw_random_deformation
from bids_app.simulate.disease import SimulatedParticipant

_SPACING_MM = 1.5
_MAX_DISPLACEMENT_MM = 10  # that atrophy can cause
# These regions line fissures. Unconstrained, they would expand with the CSF that compensates for atrophy elsewhere.
_VOLUME_PRESERVED_REGIONS = ("insula", "cingulate")
_OVERRELAXATION_FACTOR = 1.3
_SHAPE_DEFORMATIONS_MM = ((2.0, 22), (0.5, 8))  # RMS displacement and smoothness of a coarse and a fine field

type _RegionSide = tuple[str, int]  # a region's name, and 0 for left or 1 for right


def _downsample_volume(volume: Volume) -> Volume:
    return resample_volume(volume, pack.load_t1w_template().grid.with_spacing(_SPACING_MM))


@cache
def load_template_tissue_fractions() -> Volume:
    """Return the template's fractions of CSF, grey matter and white matter, as three channels at 1.5 mm."""
    fractions = load_template_fractions().data * pack.load_intracranial_mask().data
    return _downsample_volume(pack.load_t1w_template().with_data(fractions))


@cache
def load_region_fraction(region: str) -> Volume:
    """Return the fraction of each voxel that lies in `region`, on the grid of `load_template_tissue_fractions`."""
    return _downsample_volume(pack.load_t1w_template().with_data(make_template_region_mask(region)))


@cache
def _load_region_tissue(region: str) -> tuple[Volume, BoundingBox]:
    """Return the non-CSF fraction of `region` in each voxel, and a box that still contains it after any atrophy."""
    fraction = load_region_fraction(region).with_data(
        load_region_fraction(region).data * (1 - load_template_tissue_fractions().data[0])
    )
    return fraction, fraction.grid.compute_bounding_box(fraction.find_nonzero_points(), _MAX_DISPLACEMENT_MM)


@cache
def _find_side_voxels(region: str, side: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the flat voxel indices of the left (0) or right (1) `side` of `region`, and its fraction of each."""
    is_right = load_template_tissue_fractions().grid.compute_points()[0] >= 0
    fractions = (load_region_fraction(region).data * (is_right == side)).ravel()
    return np.flatnonzero(fractions), fractions[fractions != 0]


def _compute_log_ratios(ratios: dict[str, tuple[float, float]]) -> dict[_RegionSide, float]:
    return {
        (region, side): float(np.log(ratio))
        for region, side_ratios in ratios.items()
        for side, ratio in enumerate(side_ratios)
    }


def _rasterise_regions(values: dict[_RegionSide, float]) -> np.ndarray:
    """Return an image of the regions' `values`, each weighted by the region's fraction of the voxel."""
    image = np.zeros(load_template_tissue_fractions().grid.shape, np.float32)
    for region_side, value in values.items():
        voxel_indices, fractions = _find_side_voxels(*region_side)
        image.flat[voxel_indices] += value * fractions
    return image


def _calibrate_log_ratio(volume_ratios: dict[str, tuple[float, float]]) -> np.ndarray:
    """Return the image of log volume ratios that scales each region's tissue by its (left, right) `volume_ratios`.

    Partial volume at a region's edge, and the CSF within it, absorb part of the change, so the applied log ratios are
    corrected iteratively.
    """
    tissues = load_template_tissue_fractions()
    target_log_ratios = _compute_log_ratios(dict.fromkeys(_VOLUME_PRESERVED_REGIONS, (1.0, 1.0)) | volume_ratios)
    csf_fraction = tissues.data[0]
    applied_log_ratios = dict(target_log_ratios)
    for _ in range(2):
        change = tissues.with_data(_rasterise_regions(applied_log_ratios) * (1 - csf_fraction))
        net_change = change.data - compute_compensating_change(csf_fraction, change)
        for region_side, target in target_log_ratios.items():
            voxel_indices, fractions = _find_side_voxels(*region_side)
            actual = np.average(
                net_change.flat[voxel_indices], weights=fractions * (1 - csf_fraction.flat[voxel_indices])
            )
            applied_log_ratios[region_side] += _OVERRELAXATION_FACTOR * (target - actual)
    return _rasterise_regions(applied_log_ratios) * (1 - csf_fraction)


def _build_atrophy(participant: SimulatedParticipant, visit_index: int) -> tuple[Volume, Volume]:
    """Return the deformation at a visit, and the factor on each voxel's tissue fraction since the baseline.

    A voxel whose CSF expands must darken, or its tissue would grow with it. Beside a fissure, that growth would be as
    large as a year's atrophy.
    """
    tissues = load_template_tissue_fractions()
    csf_fraction = tissues.data[0]
    baseline_ratios = participant.visits[0].volume_ratios
    baseline, current = map(_compute_log_ratios, (baseline_ratios, participant.visits[visit_index].volume_ratios))
    tissue_change = _rasterise_regions({key: value - baseline[key] for key, value in current.items()})
    voxel_change = tissues.with_data(tissue_change * (1 - csf_fraction))
    net_change = voxel_change.data - compute_compensating_change(csf_fraction, voxel_change)
    log_ratio = tissues.with_data(_calibrate_log_ratio(baseline_ratios) + voxel_change.data)
    return build_volume_change_deformation(log_ratio, csf_fraction), tissues.with_data(
        np.exp(tissue_change - net_change)
    )


def _make_centring_affine(scales: np.ndarray) -> np.ndarray:
    """Return the matrix that moves the centre of the template's head to the origin and then applies `scales`."""
    return np.diag([*scales, 1.0]) @ make_translation(np.array([0, 18, -5]))


@dataclass(frozen=True, eq=False)
class SimulatedHead:
    """The mapping from scanner space to the template for one visit, with its FA changes."""

    template_to_scanner: np.ndarray  # 4x4, from the deformed template to scanner coordinates in mm
    deformations: tuple[Volume, ...]  # applied in turn by `map_to_template`; atrophy is the last
    fa_ratio: Volume  # in template space
    tissue_density: Volume  # the factor on the tissue fraction, in template space

    @classmethod
    def from_template(cls) -> SimulatedHead:
        """Return a head of typical size with the template's shape."""
        tissues = load_template_tissue_fractions()
        ones = tissues.with_data(np.ones(tissues.grid.shape, np.float32))
        return cls(_make_centring_affine(np.full(3, pack.TYPICAL_HEAD_SCALE)), (), ones, ones)

    @classmethod
    def from_participant(cls, participant: SimulatedParticipant, visit_index: int, seed: list[int]) -> SimulatedHead:
        """Return the head at one visit. The shape depends only on `seed`, and the pose also on `visit_index`."""
        visit = participant.visits[visit_index]
        tissues = load_template_tissue_fractions()
        shape_rng = np.random.default_rng(seed)
        pose_rng = np.random.default_rng([*seed, visit_index + 1])
        atrophy, tissue_density = _build_atrophy(participant, visit_index)
        shape_deformations = [
            draw_random_deformation(pack.load_head_template().grid, shape_rng, rms_mm, smoothness_mm)
            for rms_mm, smoothness_mm in _SHAPE_DEFORMATIONS_MM
        ]
        pose = draw_random_pose(pose_rng, pose_rng.uniform(0, 10), pose_rng.uniform(0, 6), np.zeros(3))
        fa_ratio = smooth_volume(
            tissues.with_data(np.exp(_rasterise_regions(_compute_log_ratios(visit.fa_ratios)))), 1.0
        )
        scales = participant.head_scale * shape_rng.normal(1, 0.02, 3)
        return cls(pose @ _make_centring_affine(scales), (*shape_deformations, atrophy), fa_ratio, tissue_density)

    def compute_region_volumes(self, regions: Iterable[str]) -> dict[str, float]:
        """Return each region's tissue volume after atrophy, in mm³ at the template's size.

        These are the true volumes, which differ slightly from those that the requested ratios imply.
        """
        atrophy = self.deformations[-1]
        volumes = {}
        source_points = atrophy.with_data(atrophy.grid.compute_points() + atrophy.data)
        for region in regions:
            fraction, box = _load_region_tissue(region)
            fraction = fraction.with_data(fraction.data * self.tissue_density.data)
            voxel_count = float(sample_volume(fraction, source_points.crop(box).data).sum(dtype=float))
            volumes[region] = voxel_count * fraction.grid.voxel_volume
        return volumes

    def map_to_template(self, points: np.ndarray) -> np.ndarray:
        """Map `points`, which are (3, ...) scanner coordinates in mm, to template coordinates."""
        points = apply_affine(np.linalg.inv(self.template_to_scanner), points)
        for deformation in self.deformations:
            points = compute_source_points(deformation, points)
        return points
