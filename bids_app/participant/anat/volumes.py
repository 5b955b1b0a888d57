"""Regional volumes: the scan's own tissue fractions, summed over the regions that the warp assigns them to.

Fractions are modulated by the Jacobian determinant and summed on the template, which gives each region a subvoxel
border. The brainstem parts and the lesions are summed in native space.
"""

import numpy as np

from bids_app.core.atlases import labels, pack
from bids_app.core.atlases.regional import RegionalMeasure, average_by_label, sum_by_label
from bids_app.core.atlases.regions import (
    INFRATENTORIAL_REGIONS,
    LESION_REGION,
    MIDLINE_REGIONS,
    NEUROMORPHOMETRICS_REGIONS,
    get_bilateral_label_ids,
    get_neuromorphometrics_label_ids,
)
from bids_app.core.imaging.volume import Volume
from bids_app.core.messages import Message
from bids_app.participant.anat.brainstem import BRAINSTEM_PARTS, BrainstemSegmentation
from bids_app.participant.anat.coverage import RegionCoverage, ScanCoverage
from bids_app.participant.anat.tissues import GREY, WHITE

_MISSING_BORDERS_REASON = Message("volume_borders_not_found", t"its borders could not be found")


class _AtlasVolumes:
    """The volumes of one atlas's regions in mm³, indexed by label ID, with their coverage."""

    def __init__(self, volumes: np.ndarray, label_image: np.ndarray, coverage: ScanCoverage) -> None:
        self.volumes = volumes
        self.coverage = RegionCoverage(coverage, label_image, len(volumes) - 1)

    def build_measure(self, region: str, *subregions: list[int], atlas: str = "parkscan") -> RegionalMeasure:
        """Return the total volume of `subregions`."""
        # Extrapolate to the small fraction outside the field of view, which would otherwise appear as atrophy.
        volume = sum(
            self.volumes[label_ids].sum() / max(self.coverage.compute_covered_fraction(label_ids), 0.5)
            for label_ids in subregions
        )
        reason = _MISSING_BORDERS_REASON if np.isnan(volume) else None
        return RegionalMeasure.from_value_or_reason(
            self.coverage.get_missing_reason(subregions) or reason, atlas, region, "volume", volume
        )

    def build_bilateral_measures(self, region: str, left_ids: list[int], right_ids: list[int]) -> list[RegionalMeasure]:
        """Return the total, left and right volumes of `region`."""
        subregions_by_name = {
            region: (left_ids, right_ids),
            f"{region}_left": (left_ids,),
            f"{region}_right": (right_ids,),
        }
        return [self.build_measure(name, *subregions) for name, subregions in subregions_by_name.items()]


def _compute_infratentorial_volumes(
    modulated_tissue: np.ndarray, brainstem: BrainstemSegmentation, coverage: ScanCoverage
) -> list[RegionalMeasure]:
    atlas = pack.load_atlas("Infratentorial")
    volumes = sum_by_label(atlas.labels.data, modulated_tissue, atlas.max_label)
    volumes[np.ravel([get_bilateral_label_ids(atlas, part) for part in BRAINSTEM_PARTS])] = brainstem.volumes_mm3
    atlas_volumes = _AtlasVolumes(volumes, atlas.labels.data, coverage)
    return [
        measure
        for region in INFRATENTORIAL_REGIONS
        for measure in atlas_volumes.build_bilateral_measures(region, *get_bilateral_label_ids(atlas, region))
    ]


def compute_regional_volumes(
    modulated: np.ndarray, brainstem: BrainstemSegmentation, lesion_fraction: Volume, coverage: ScanCoverage
) -> list[RegionalMeasure]:
    """Return every regional volume but TIV, in mm³.

    `modulated`, of shape (3, *template_shape), holds the native volumes of CSF, grey and white matter that map to
    each voxel of the 1 mm template.
    """
    anatomical_atlas = pack.load_atlas("Neuromorphometrics")
    measures = _compute_infratentorial_volumes(modulated[GREY] + modulated[WHITE], brainstem, coverage)

    # This atlas has one label image for each tissue.
    volumes = sum(
        sum_by_label(label_image, tissue_volumes, anatomical_atlas.max_label)
        for label_image, tissue_volumes in zip(anatomical_atlas.labels.data, modulated, strict=True)
    )
    anatomical_volumes = _AtlasVolumes(np.asarray(volumes), anatomical_atlas.labels.data[GREY], coverage)
    for region in NEUROMORPHOMETRICS_REGIONS:
        measures += anatomical_volumes.build_bilateral_measures(region, *get_neuromorphometrics_label_ids(region))
    measures += [anatomical_volumes.build_measure(region, [label_id]) for region, label_id in MIDLINE_REGIONS.items()]

    lesion_volume = lesion_fraction.data.sum(dtype=float) * lesion_fraction.grid.voxel_volume
    lesion_reason = anatomical_volumes.coverage.get_missing_reason([list(labels.CEREBRAL_WHITE)])
    measures.append(
        RegionalMeasure.from_value_or_reason(lesion_reason, "parkscan", LESION_REGION, "volume", lesion_volume)
    )

    return measures + [
        anatomical_volumes.build_measure(region, [label_id], atlas=anatomical_atlas.name)
        for label_id, region in anatomical_atlas.region_names.items()
        if anatomical_volumes.coverage.voxel_counts[label_id] and label_id != labels.CSF
    ]


def compute_grey_matter_means(modulated_grey: np.ndarray, coverage: ScanCoverage) -> list[RegionalMeasure]:
    """Average `modulated_grey`, an array on the template grid, over each Harvard-Oxford region."""
    atlas = pack.load_atlas("HarvardOxford")
    means = average_by_label(atlas.labels.data, modulated_grey, coverage.field_of_view_mask)
    return RegionCoverage(coverage, atlas.labels.data, atlas.max_label).build_measures(
        atlas, "gm", means, atlas.region_names
    )
