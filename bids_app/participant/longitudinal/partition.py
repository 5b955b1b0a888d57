"""The division of a participant's template into compartments, of which every reported region is a union."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import ndimage, sparse

from bids_app.core.atlases import labels
from bids_app.core.atlases.regions import LESION_REGION, MAIN_LABELS
from bids_app.core.imaging.filters import apply_ramp
from bids_app.participant.longitudinal.cells import build_cell_fraction_matrix
from bids_app.participant.longitudinal.template import TEMPLATE_VOXEL_MM, ParticipantTemplate

WHITE_MATTER_LABEL = MAIN_LABELS[LESION_REGION]  # the main label of all tissue outside the regions
_BORDER_FRACTION_RANGE = (0.3, 0.7)  # of tissue; it keeps the noise in CSF from counting as tissue
_MAX_BORDER_DISTANCE_MM = 1.9


def propagate_labels(source_mask: np.ndarray, label_image: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each voxel's distance in mm from `source_mask`, and `label_image` at the nearest voxel of it."""
    distance_mm, indices = ndimage.distance_transform_edt(~source_mask, TEMPLATE_VOXEL_MM, return_indices=True)
    return distance_mm, label_image[*indices]


@dataclass(frozen=True, eq=False)
class TemplatePartition:
    """A compartment is the tissue, or the ventricular CSF, that has one pair of anatomical and main labels."""

    anatomical_image: np.ndarray  # Neuromorphometrics
    nearest_tissue_image: np.ndarray  # the anatomical label of the nearest tissue
    near_ventricle_mask: np.ndarray
    anatomical_labels: np.ndarray  # of each compartment
    main_labels: np.ndarray  # `MAIN_LABELS`
    cell_fractions: sparse.csr_array  # (compartment, cell)

    @classmethod
    def from_template(cls, template: ParticipantTemplate) -> TemplatePartition:
        anatomical_image = template.merge_labels(lambda visit: visit.anatomical_labels)
        main_image = template.merge_labels(lambda visit: visit.main_labels)
        ventricle_mask = np.isin(anatomical_image, labels.VENTRICLES)
        tissue_mask = ~np.isin(anatomical_image, (0, labels.CSF)) & ~ventricle_mask
        main_image[tissue_mask & (main_image == 0)] = WHITE_MATTER_LABEL
        label_pairs = 256 * anatomical_image.astype(np.uint16) + main_image
        distance_mm, tissue_pairs = propagate_labels(tissue_mask, label_pairs)
        ventricle_pairs = ndimage.maximum_filter(label_pairs * ventricle_mask, 3)
        ventricle_pairs[ventricle_mask] = label_pairs[ventricle_mask]

        tissue_fraction = apply_ramp(template.tissue_fraction.data, *_BORDER_FRACTION_RANGE)
        tissue_fraction *= distance_mm < _MAX_BORDER_DISTANCE_MM
        fractions = np.stack([tissue_fraction, (1 - tissue_fraction) * (ventricle_pairs > 0)])
        is_occupied = fractions > 0
        pairs, compartment_indices = np.unique_inverse(np.stack([tissue_pairs, ventricle_pairs])[is_occupied])
        cell_fractions = build_cell_fraction_matrix(
            compartment_indices, np.nonzero(is_occupied)[1:], fractions[is_occupied], tissue_mask.shape
        )
        nearest_tissue_image = (tissue_pairs // 256).astype(np.uint8)
        return cls(anatomical_image, nearest_tissue_image, ventricle_pairs > 0, *divmod(pairs, 256), cell_fractions)

    @property
    def volumes(self) -> np.ndarray:
        """The volume of each compartment, in cells."""
        return self.cell_fractions.sum(1)

    @cached_property
    def region_fractions(self) -> sparse.csr_array:
        """The fraction of each cell that has each main label, as (main label, cell)."""
        return self.build_membership_matrix() @ self.cell_fractions

    def build_membership_matrix(self) -> sparse.csr_array:
        """Build the (main label, compartment) matrix that sums the compartments of each main label."""
        count = len(self.main_labels)
        return sparse.csr_array((np.ones(count, np.float32), (self.main_labels, np.arange(count))))
