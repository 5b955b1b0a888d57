"""Coverage of template regions by a T1w: the field of view and the artefacts that invalidate a regional measure."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from bids_app.core.atlases import labels, pack
from bids_app.core.atlases.regional import MIN_COVERAGE, RegionalMeasure, get_low_coverage_reason, sum_by_label
from bids_app.core.atlases.regions import get_neuromorphometrics_label_ids, make_template_region_mask
from bids_app.core.imaging.morphology import dilate_mask
from bids_app.core.imaging.sampling import sample_volume
from bids_app.core.messages import Message
from bids_app.participant.anat.brain import PreprocessedBrain
from bids_app.participant.anat.leads import make_lead_mask

FULL_COVERAGE = 0.99  # required for TIV and planimetry, for which `MIN_COVERAGE` is too low
_MIN_VOID_VOXEL_COUNT = 500  # on the template; a smaller overlap with the brain is registration error
_MAX_LOBE_VOID_FRACTION = 0.04
_MAX_CAVITY_OVERLAP_FRACTION = 0.02
_CAVITY_MARGIN_MM = 12.1
_LEAD_DISTORTION_RADIUS_MM = 10  # a lead distorts the warp beyond its visible artefact

_CONTRAST_AGENT_REASON = Message(
    "contrast_agent_in_region", t"a contrast agent makes dura and vessels as bright as cortex"
)
_VOID_REASON = Message("void_in_region", t"part of the brain is blank there, as where defacing has cut into it")
_CAVITY_REASON = Message("cavity_in_region", t"a cavity lies there, as after an infarct or a resection")
_LEAD_REASON = Message("lead_in_region", t"an implanted lead lies there")


@dataclass(frozen=True, eq=False)
class ArtifactMask:
    """Template voxels that one artefact corrupts."""

    mask: np.ndarray
    max_overlap_fraction: float  # a region with a larger fraction of its voxels in `mask` is not measured
    reason: Message


@dataclass(frozen=True, eq=False)
class ScanCoverage:
    """The field of view and the artefacts of one scan, as masks on the template grid."""

    field_of_view_mask: np.ndarray
    artifact_masks: Sequence[ArtifactMask] = ()
    void_mask: np.ndarray | None = None  # the brain's voxels in a signal void, if it has one
    cavity_mask: np.ndarray | None = None  # the voxels in a large cavity, if there is one

    @property
    def valid_mask(self) -> np.ndarray:
        """Voxels that are in the field of view and free of artefacts."""
        return self.field_of_view_mask & ~np.any([artifact.mask for artifact in self.artifact_masks], axis=0)

    @property
    def comparable_mask(self) -> np.ndarray:
        """Voxels that should resemble the template: those in the field of view, outside any void or cavity."""
        masks = [mask for mask in (self.void_mask, self.cavity_mask) if mask is not None]
        return self.field_of_view_mask & ~np.any(masks, axis=0)

    @property
    def notes(self) -> list[Message]:
        """One note for each distinct artefact reason."""
        reasons = dict.fromkeys(artifact.reason for artifact in self.artifact_masks)
        return [
            Message("regions_not_measured", t"Some regions are not measured, because {reason}.") for reason in reasons
        ]

    @property
    def void_reason(self) -> Message | None:
        """The reason of the signal void in the brain, or None if the scan has none."""
        return None if self.void_mask is None else _VOID_REASON


def _find_truncated_lobes(void_mask: np.ndarray) -> np.ndarray:
    """Return the template mask of the lobes that lack so much that the warp can mistake one gyrus for the next."""
    atlas = pack.load_atlas("Neuromorphometrics")
    grey_labels = atlas.labels.data[1]
    voxel_counts = sum_by_label(grey_labels, max_label=atlas.max_label)
    void_counts = sum_by_label(grey_labels, void_mask, atlas.max_label)
    truncated_ids = [
        label_id
        for lobe in ("frontal", "temporal", "parietal", "occipital")
        for label_ids in get_neuromorphometrics_label_ids(lobe)
        if void_counts[label_ids].sum() > _MAX_LOBE_VOID_FRACTION * voxel_counts[label_ids].sum()
        for label_id in label_ids
    ]
    return np.isin(grey_labels, truncated_ids)


def compute_coverage(brain: PreprocessedBrain, scan_points: np.ndarray, is_contrast_enhanced: bool) -> ScanCoverage:
    """Map the field of view and the artefacts to the template.

    `scan_points`, of shape (3, *template_shape), holds the scan's world coordinates of each template voxel.
    """
    artifacts = []
    void_mask = cavity_mask = None
    if brain.head.void_mask is not None:
        is_void = sample_volume(brain.head.void_mask, scan_points) > 0.5
        brain_void = is_void & (pack.load_tissue_priors().data.sum(0) > 0.5)
        if brain_void.sum() > _MIN_VOID_VOXEL_COUNT:
            void_mask = brain_void
            artifacts.append(ArtifactMask(void_mask, 0.005, _VOID_REASON))
            artifacts.append(ArtifactMask(_find_truncated_lobes(void_mask), 0.3, _VOID_REASON))
    if brain.cavities.large_mask.data.any():
        cavity_mask = sample_volume(brain.cavities.large_mask, scan_points) > 0.5
        artifacts.append(ArtifactMask(cavity_mask, _MAX_CAVITY_OVERLAP_FRACTION, _CAVITY_REASON))
        # The lentiform nucleus is located by its lateral edge, which is not registered if it is near the cavity.
        near_cavity = sample_volume(dilate_mask(brain.cavities.large_mask, _CAVITY_MARGIN_MM), scan_points) > 0.5
        lentiform_mask = make_template_region_mask("putamen") | make_template_region_mask("pallidum")
        artifacts.append(ArtifactMask(lentiform_mask & near_cavity, _MAX_CAVITY_OVERLAP_FRACTION, _CAVITY_REASON))
    if brain.leads:
        image = brain.isotropic.inpainted
        in_lead = sample_volume(make_lead_mask(image, brain.leads), scan_points) > 0.5
        artifacts.append(ArtifactMask(in_lead, 0.15, _LEAD_REASON))
        # The pallidum has almost no edge contrast, so its volume depends on the warp alone.
        near_lead = sample_volume(make_lead_mask(image, brain.leads, _LEAD_DISTORTION_RADIUS_MM), scan_points) > 0.5
        artifacts.append(ArtifactMask(make_template_region_mask("pallidum") & near_lead, 0.25, _LEAD_REASON))
    if is_contrast_enhanced:
        grey_labels = pack.load_atlas("Neuromorphometrics").labels.data[1]
        cerebellar_cortex = np.isin(grey_labels, (*labels.CEREBELLAR_CORTEX, *labels.VERMIS))
        cortex = (grey_labels >= labels.FIRST_CORTICAL_LABEL) | cerebellar_cortex
        artifacts.append(ArtifactMask(cortex, 0.4, _CONTRAST_AGENT_REASON))
    return ScanCoverage(brain.head.image.grid.contains(scan_points), artifacts, void_mask, cavity_mask)


class RegionCoverage:
    """A `ScanCoverage` summed by label over `label_image`, an array on the template grid.

    The methods identify a region by the list of its label IDs, none of which may exceed `max_label`.
    """

    def __init__(self, coverage: ScanCoverage, label_image: np.ndarray, max_label: int) -> None:
        self.voxel_counts = sum_by_label(label_image, max_label=max_label)
        self._covered_counts = sum_by_label(label_image, coverage.field_of_view_mask, max_label)
        self._artifact_counts = [
            (artifact, sum_by_label(label_image, artifact.mask, max_label)) for artifact in coverage.artifact_masks
        ]

    def compute_covered_fraction(self, label_ids: list[int]) -> float:
        """Return the fraction of the region's voxels that are in the field of view."""
        return self._covered_counts[label_ids].sum() / self.voxel_counts[label_ids].sum()

    def get_missing_reason(self, subregions: Iterable[list[int]], min_coverage: float = MIN_COVERAGE) -> Message | None:
        """Return the reason why a region cannot be measured, or None if it can.

        Each of `subregions`, such as one side, must reach `min_coverage` and be within the artefacts' overlap limits.
        """
        for label_ids in subregions:
            if reason := get_low_coverage_reason(self.compute_covered_fraction(label_ids), min_coverage):
                return reason
            for artifact, overlap_counts in self._artifact_counts:
                if overlap_counts[label_ids].sum() > artifact.max_overlap_fraction * self.voxel_counts[label_ids].sum():
                    return artifact.reason
        return None

    def build_measures(
        self, atlas: pack.Atlas, measure: str, values: np.ndarray, label_ids: Iterable[int]
    ) -> list[RegionalMeasure]:
        """Return one measure for each of `label_ids`. `values` is indexed by label ID."""
        return [
            RegionalMeasure.from_value_or_reason(
                self.get_missing_reason([[label_id]]),
                atlas.name,
                atlas.region_names[label_id],
                measure,
                values[label_id],
            )
            for label_id in label_ids
        ]
