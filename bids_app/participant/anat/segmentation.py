"""Tissue fractions and anatomical labels on any grid in native space."""

from dataclasses import dataclass
from functools import cache

import numpy as np

from bids_app.core.atlases import labels, pack
from bids_app.core.imaging.filters import apply_ramp, smooth_volume
from bids_app.core.imaging.sampling import sample_labels, sample_on_grid, sample_volume
from bids_app.core.imaging.volume import Volume, unmask_channels
from bids_app.participant.anat.brain import BrainImages, PreprocessedBrain
from bids_app.participant.anat.cortex_thresholds import equalise_cortex
from bids_app.participant.anat.lesions import compute_lesion_fraction
from bids_app.participant.anat.tissues import CSF, GREY, WHITE, load_tissue_support

_SURFACE_RANGE = (0.42, 0.58)  # the fractions between which a voxel is shared
# The typical intensity of the nuclei that line the ventricles, from 0 in cortex to 1 in white matter.
_WHITENESS_BY_LABEL_IDS = {labels.CAUDATE: 0.3, labels.THALAMUS: 0.8}


@dataclass(frozen=True, eq=False)
class Segmentation:
    """The tissues inside the intracranial `mask`."""

    mask: Volume
    tissue_fractions: Volume
    lesion_fraction: Volume  # included in the white matter of `tissue_fractions`
    grey_labels: np.ndarray  # the Neuromorphometrics label that each voxel would have if it were grey matter
    template_points: np.ndarray  # (3, n): template coordinates of the voxels in `mask`

    def sharpen_cortex(self) -> Volume:
        """Return the tissue fractions, with the cortex bounded by the surfaces at which they are one half.

        The blur of a scan does not narrow when the cortex thins, so a sum of partial volumes follows only 85% of a
        displacement of those surfaces.
        """
        cortex_mask = self.grey_labels >= labels.FIRST_CORTICAL_LABEL
        fractions = self.tissue_fractions.data.copy()
        csf, white = (apply_ramp(fractions[tissue][cortex_mask], *_SURFACE_RANGE) for tissue in (CSF, WHITE))
        for tissue, values in {CSF: csf, GREY: np.maximum(1 - csf - white, 0), WHITE: white}.items():
            fractions[tissue][cortex_mask] = values
        return self.tissue_fractions.with_data(fractions)

    def compute_anatomical_labels(self) -> Volume:
        """Return the Neuromorphometrics label of each voxel's dominant tissue. CSF needs a fraction above 0.5."""
        csf, grey, white = (fraction[self.mask.data] for fraction in self.tissue_fractions.data)
        dominant_tissues = np.select([csf > 0.5, white > grey], [CSF, WHITE], GREY)
        atlas_labels = pack.load_atlas("Neuromorphometrics").labels
        voxel_labels = np.empty(len(dominant_tissues), np.uint8)
        label_image = np.zeros(self.mask.data.shape, np.uint8)
        for tissue in (CSF, GREY, WHITE):
            is_dominant = dominant_tissues == tissue
            voxel_labels[is_dominant] = sample_labels(
                atlas_labels.get_channel(tissue), self.template_points.compress(is_dominant, axis=1)
            )
        label_image[self.mask.data] = np.where(voxel_labels == 0, labels.CSF, voxel_labels)
        return self.mask.with_data(label_image)


@cache
def _load_native_support() -> Volume:
    """Return `load_tissue_support()`, with the CSF border of each nucleus at the intensity that it has in a scan.

    The caudate and the thalamus are brighter than cortex, so the cortex's threshold lies inside the lateral
    ventricle. The thalamus is darker beside the third ventricle, so that wall keeps the cortex's threshold.
    """
    support = load_tissue_support()
    csf_labels, grey_labels, _ = pack.load_atlas("Neuromorphometrics").labels.data
    ventricles = support.with_data(np.isin(csf_labels, labels.LATERAL_VENTRICLES))
    proximity = apply_ramp(smooth_volume(ventricles, 1).data, 0.05, 0.3)
    channels = support.data.copy()
    for label_ids, whiteness in _WHITENESS_BY_LABEL_IDS.items():
        mask = np.isin(grey_labels, label_ids)
        channels[2][mask] = np.maximum(channels[2][mask], whiteness * proximity[mask])
    return support.with_data(channels)


def segment_tissues(brain: PreprocessedBrain, images: BrainImages) -> Segmentation:
    """Segment the intracranial voxels on the grid of `images`. Those outside the brain envelope are CSF."""
    image = images.inpainted
    model = brain.tissue_model
    mask_fractions = brain.intracranial_fraction.with_data(
        np.stack([brain.envelope.data, brain.intracranial_fraction.data])
    )
    in_envelope, in_cavity = sample_on_grid(mask_fractions, image.grid, extend_edges=True) > 0.5
    mask = image.with_data(in_envelope | in_cavity)
    points = mask.find_nonzero_points()
    template_points = sample_volume(brain.template_coordinates, points, extend_edges=True)
    support = sample_volume(_load_native_support(), template_points)
    support[0] *= in_envelope[mask.data]
    grey_labels = sample_labels(pack.load_atlas("Neuromorphometrics").labels.get_channel(GREY), template_points)
    intensity = image.data[mask.data]
    is_cortex = grey_labels >= labels.FIRST_CORTICAL_LABEL
    local_thresholds = sample_volume(brain.cortex_thresholds, points.compress(is_cortex, axis=1), extend_edges=True)
    intensity[is_cortex] = equalise_cortex(intensity[is_cortex], local_thresholds, model)
    voxel_fractions = model.compute_fractions(intensity, support)
    tissue_fractions = unmask_channels(voxel_fractions, mask.data)
    lesion_fraction = np.zeros(mask.data.shape, np.float32)
    is_filled = image.data > images.lead_inpainted.data
    lesion_fraction[is_filled] = (
        compute_lesion_fraction(images.lead_inpainted.data[is_filled], image.data[is_filled], model)
        * tissue_fractions[WHITE][is_filled]
    )
    return Segmentation(
        mask,
        mask.with_data(tissue_fractions),
        mask.with_data(lesion_fraction),
        unmask_channels(grey_labels[None], mask.data)[0],
        template_points,
    )
