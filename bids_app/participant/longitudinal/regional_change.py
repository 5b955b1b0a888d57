"""The volume change of each reported region, from the fitted displacement and surface shifts."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain

import numpy as np
import pandas as pd
from scipy import sparse

from bids_app.core.atlases import labels, pack
from bids_app.core.atlases.regions import (
    ALL_VENTRICLES,
    INFRATENTORIAL_REGIONS,
    MAIN_LABELS,
    MIDLINE_REGIONS,
    NEUROMORPHOMETRICS_REGIONS,
    SIDES,
    WHOLE_BRAIN,
    get_neuromorphometrics_label_ids,
)
from bids_app.core.imaging.filters import compute_gradient_magnitude
from bids_app.participant.longitudinal.bootstrap import draw_error_replicates, estimate_variances
from bids_app.participant.longitudinal.cells import average_over_cells
from bids_app.participant.longitudinal.deformation import VisitDeformation, VolumeChange, fit_deformations
from bids_app.participant.longitudinal.partition import WHITE_MATTER_LABEL, TemplatePartition
from bids_app.participant.longitudinal.surface import CORTEX_LABELS, SurfaceModel
from bids_app.participant.longitudinal.template import ParticipantTemplate

# These regions have no row in the table of volumes, so their change is n/a if the volume of any part is.
COMPOSITE_REGION_PARTS = {
    WHOLE_BRAIN: ("frontal", "temporal", "parietal", "occipital", "cerebellar_cortex", "pons"),
    ALL_VENTRICLES: ("lateral_ventricle", *MIDLINE_REGIONS),
}
# The lattice rounds off the displacement at a region's border, so the mean divergence over a small region is too low.
# The region's fitted strain is too high by about as much, since it is that of the region's core.
_REGION_STRAIN_WEIGHT = 0.4


def iter_change_regions() -> Iterator[tuple[str, str, str, list[int]]]:
    """Yield, for each row of the change table, its atlas, region, the key of its label image, and its label ids."""
    yield "parkscan", WHOLE_BRAIN, "whole_brain", [1]
    yield "parkscan", ALL_VENTRICLES, "anatomical", list(labels.VENTRICLES)
    for name in (*INFRATENTORIAL_REGIONS, *NEUROMORPHOMETRICS_REGIONS):
        if name in NEUROMORPHOMETRICS_REGIONS:
            image_key = "anatomical"
            (left, right) = get_neuromorphometrics_label_ids(name)
        else:
            image_key = "main"
            left, right = ([MAIN_LABELS[f"{name}_{side}"]] for side in SIDES)
        for region, label_ids in {name: left + right, f"{name}_left": left, f"{name}_right": right}.items():
            yield "parkscan", region, image_key, label_ids
    yield from (("parkscan", name, "anatomical", [label]) for name, label in MIDLINE_REGIONS.items())
    for label, name in pack.load_region_names("Neuromorphometrics").items():
        if label != labels.CSF:
            yield "Neuromorphometrics", name, "anatomical", [label]


def _build_region_matrix(partition: TemplatePartition) -> tuple[list[tuple[str, str]], np.ndarray]:
    """Return the (atlas, region) of each region that has a volume, and its (region, compartment) membership."""
    is_tissue = ~np.isin(partition.anatomical_labels, labels.VENTRICLES)
    compartment_labels = {
        "anatomical": partition.anatomical_labels,
        "main": partition.main_labels,
        "whole_brain": is_tissue.astype(int),
    }
    rows = {
        (atlas, region): np.isin(compartment_labels[image_key], label_ids)
        for atlas, region, image_key, label_ids in iter_change_regions()
    }
    keys = [key for key, is_member in rows.items() if is_member.any()]
    return keys, np.array([rows[key] for key in keys], float)


@dataclass(frozen=True, eq=False)
class RegionalChangeAggregator:
    """The linear map from a deformation to the log volume ratio of each region."""

    region_keys: list[tuple[str, str]]  # (atlas, region); a region with no voxels is omitted
    region_fractions: sparse.csr_array  # (main label, cell)
    cell_fractions: sparse.csr_array  # (compartment, cell)
    compartment_weights: np.ndarray  # (region, compartment): 1 over the region's volume, for its compartments
    strain_weights: np.ndarray  # (region, main label)
    surface_weights: np.ndarray  # (region, parcel): the parcel's area in the region, over the region's volume

    @classmethod
    def from_partition(cls, partition: TemplatePartition, surface: SurfaceModel) -> RegionalChangeAggregator:
        region_keys, membership = _build_region_matrix(partition)
        volumes = partition.volumes
        compartment_weights = membership / (membership @ volumes)[:, None]
        parcel_areas = surface.sum_by_parcel(surface.area_density[surface.mask]) / 8  # in cells per mm
        is_in_parcel = partition.anatomical_labels[:, None] == np.arange(len(parcel_areas))
        parcel_fractions = is_in_parcel * volumes[:, None] / np.maximum(volumes @ is_in_parcel, 1e-9)
        has_core = ~np.isin(partition.anatomical_labels, (*labels.VENTRICLES, *CORTEX_LABELS))
        has_core &= partition.main_labels != WHITE_MATTER_LABEL
        strain_weights = (compartment_weights * volumes * has_core) @ partition.build_membership_matrix().T
        return cls(
            region_keys,
            partition.region_fractions,
            partition.cell_fractions,
            compartment_weights,
            _REGION_STRAIN_WEIGHT * strain_weights,
            compartment_weights @ parcel_fractions * parcel_areas,
        )

    def average_by_region(self, cell_values: np.ndarray) -> np.ndarray:
        return self.compartment_weights @ (self.cell_fractions @ cell_values.ravel())

    def compute_regional_change(self, change: VolumeChange) -> np.ndarray:
        """Compute the log volume ratio of each region of `region_keys`."""
        divergence = change.divergence.ravel()
        mean_divergences = self.region_fractions @ divergence / np.maximum(self.region_fractions.sum(1), 1e-9)
        return (
            self.average_by_region(divergence)
            + self.strain_weights @ (change.region_strains - mean_divergences)
            + self.surface_weights @ change.surface_shifts_mm
        )


@dataclass(frozen=True, eq=False)
class VisitVolumes:
    """Each visit's volumes relative to the template. The first axis of the arrays is the visit."""

    region_index: pd.MultiIndex
    surface: SurfaceModel
    border_densities: np.ndarray  # (region,): the mean gradient of the tissue fraction
    log_ratios: np.ndarray  # (visit, sample, region): sample 0 is the estimate, and the others replicate its error
    divergences: np.ndarray
    surface_shifts_mm: np.ndarray

    def compare_regions(self, index: int, reference_index: int) -> pd.DataFrame:
        """Return the log ratio `value` between two visits and its `se`, by atlas and region."""
        samples = self.log_ratios[index] - self.log_ratios[reference_index]
        standard_errors = np.sqrt(estimate_variances(samples[1:], self.border_densities))
        return pd.DataFrame({"value": samples[0], "se": standard_errors}, self.region_index)

    def compute_surface_change(self, index: int, reference_index: int) -> np.ndarray:
        """Compute the change in each voxel's tissue fraction between two visits that is due to the surface shifts."""
        shifts_mm = self.surface_shifts_mm[index] - self.surface_shifts_mm[reference_index]
        return self.surface.area_density * self.surface.make_shift_image(shifts_mm)


def _append_last_visit(arrays: Iterable[np.ndarray]) -> np.ndarray:
    """Stack the `arrays` of all visits except the last, and append the one that makes their sum zero."""
    stacked = np.stack(list(arrays))
    return np.concatenate([stacked, -stacked.sum(0, keepdims=True)])


def measure_visit_volumes(template: ParticipantTemplate) -> VisitVolumes:
    """Measure the regional volumes of the visits of `template`, as their poses scale them, relative to their mean."""
    partition = TemplatePartition.from_template(template)
    fit = fit_deformations(template, partition)
    aggregator = RegionalChangeAggregator.from_partition(partition, fit.surface.model)

    def compute_samples(deformation: VisitDeformation) -> np.ndarray:
        changes = chain([deformation.change], draw_error_replicates(fit, deformation))
        return np.stack([aggregator.compute_regional_change(change) for change in changes])

    return VisitVolumes(
        pd.MultiIndex.from_tuples(aggregator.region_keys),
        fit.surface.model,
        aggregator.average_by_region(average_over_cells(compute_gradient_magnitude(template.tissue_fraction))),
        _append_last_visit(map(compute_samples, fit.deformations)),
        _append_last_visit(deformation.change.divergence for deformation in fit.deformations),
        _append_last_visit(deformation.change.surface_shifts_mm for deformation in fit.deformations),
    )
