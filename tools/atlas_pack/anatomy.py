"""Images that no source provides, derived on the 1 mm template: masks, labels by tissue and the brainstem's parts."""

from itertools import product
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from bids_app.core.atlases import labels as nmm
from bids_app.core.atlases.landmarks import FORAMEN_MAGNUM_Z_MM
from bids_app.core.imaging.filters import apply_ramp, smooth_volume
from bids_app.core.imaging.morphology import dilate_mask, erode_mask, find_largest_component
from bids_app.core.imaging.sampling import resample_volume
from bids_app.core.imaging.volume import Volume
from bids_app.participant.anat.brainstem import compute_plane_fractions, make_brainstem_template_mask
from bids_app.participant.anat.tissues import CSF, GREY, WHITE

# The template's T1w is about 25 in CSF, 68 in grey matter and 86 in white matter.
_MAX_CSF_INTENSITY = 48
_MIN_WHITE_INTENSITY = 72
_CORTEX = tuple(range(nmm.FIRST_CORTICAL_LABEL, 208))
# Fusing many participants' labels shrinks small structures, and blurs the relation between tissue class and label.
# Each row: (labels that grow, labels that they replace, tissue channels, minimum fraction of the neighbourhood).
_BORDER_ADJUSTMENTS = [
    (nmm.PUTAMEN, nmm.CEREBRAL_WHITE, (GREY,), 0.25),
    (nmm.PUTAMEN, nmm.CEREBRAL_WHITE, (WHITE,), 0.37),
    (nmm.PALLIDUM, nmm.CEREBRAL_WHITE, (GREY, WHITE), 0.27),
    (nmm.CAUDATE, nmm.CEREBRAL_WHITE, (GREY,), 0.25),
    (nmm.AMYGDALA, _CORTEX, (GREY, WHITE), 0.2),
    (nmm.HIPPOCAMPUS, _CORTEX, (GREY,), 0.25),
    (nmm.HIPPOCAMPUS, nmm.CEREBRAL_WHITE, (GREY,), 0.35),
    (nmm.THALAMUS, nmm.CEREBRAL_WHITE, (GREY,), 0.25),
    (nmm.CEREBRAL_WHITE, nmm.HIPPOCAMPUS + nmm.AMYGDALA, (WHITE,), 0.25),
    (nmm.THALAMUS, nmm.VENTRAL_DC, (GREY, WHITE), 0.25),
    (nmm.VENTRAL_DC, (nmm.BRAINSTEM,), (GREY, WHITE), 0.35),
]
# Intensity on a scale from 0 in grey matter to 1 in white matter, by label IDs.
_WHITENESS = {nmm.CEREBRAL_WHITE: 1.0, (nmm.BRAINSTEM,): 0.9, nmm.VENTRAL_DC: 0.6, nmm.THALAMUS: 0.4}


class LabelledImage(NamedTuple):
    """An atlas under construction."""

    labels: Volume
    region_names: dict[int, str]  # by label ID

    def make_mask(self, name_prefix: str) -> np.ndarray:
        """Return the union of the regions whose names start with `name_prefix`."""
        label_ids = [label_id for label_id, name in self.region_names.items() if name.startswith(name_prefix)]
        return np.isin(self.labels.data, label_ids)


def make_intracranial_mask(brain_mask: Volume) -> Volume:
    """Close `brain_mask` over the basal cisterns, and widen it by the CSF that lines the skull."""
    padded_mask = Volume(np.pad(brain_mask.data, 16), np.eye(4))
    closed_mask = erode_mask(dilate_mask(padded_mask, 12), 11).data[16:-16, 16:-16, 16:-16]
    smoothed_mask = smooth_volume(brain_mask.with_data(closed_mask), 1.0).data > 0.5
    z = brain_mask.grid.compute_points()[2]
    return brain_mask.with_data((smoothed_mask | brain_mask.data) & (z >= FORAMEN_MAGNUM_Z_MM))


def _find_nearest_labels(labels: np.ndarray, source_mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return, for every voxel, the label of the nearest voxel in `source_mask` and the distance to it in voxels."""
    distances, indices = ndimage.distance_transform_edt(~source_mask, return_indices=True)
    return labels[tuple(indices)], distances


def build_tissue_labels(labels: Volume, t1w: np.ndarray, intracranial_mask: np.ndarray) -> Volume:
    """Return three channels: the label of each point if a participant has CSF, grey matter or white matter there.

    Looking up a point in the channel of its own tissue corrects registration errors of 1 to 2 mm.
    """
    label_ids = labels.data
    ventricle_mask = np.isin(label_ids, nmm.VENTRICLES)
    csf_mask = t1w < _MAX_CSF_INTENSITY
    tissue_mask = (label_ids > 0) & (label_ids != nmm.CSF) & ~ventricle_mask & ~csf_mask

    # The source's labels extend into the cisterns. CSF there belongs to a ventricle only if it borders one.
    nearest_ventricle, ventricle_distance = _find_nearest_labels(label_ids, ventricle_mask)
    compartments = np.where(ventricle_distance <= 1.5, nearest_ventricle, nmm.CSF)
    nearest_csf, csf_distance = _find_nearest_labels(compartments, ventricle_mask | csf_mask | ~intracranial_mask)
    csf_labels = np.where(tissue_mask & (csf_distance > 6), label_ids, nearest_csf)

    nearest_tissue, tissue_distance = _find_nearest_labels(label_ids, tissue_mask)
    max_distance = np.where(ventricle_mask, 1.5, 3.0)  # apparent tissue deeper in a ventricle is choroid plexus
    tissue_labels = np.where(tissue_distance <= max_distance, nearest_tissue, nearest_csf)

    nearest_grey, grey_distance = _find_nearest_labels(label_ids, tissue_mask & ~np.isin(label_ids, nmm.CEREBRAL_WHITE))
    is_white = np.isin(tissue_labels, nmm.CEREBRAL_WHITE)
    is_near_cortex = (nearest_grey >= nmm.FIRST_CORTICAL_LABEL) & (grey_distance <= 4)
    grey_labels = np.where(is_white & is_near_cortex, nearest_grey, tissue_labels)
    ipsilateral_white = np.take(nmm.CEREBRAL_WHITE, tissue_labels % 2)  # odd cortical labels are on the left
    white_labels = np.where(tissue_labels >= nmm.FIRST_CORTICAL_LABEL, ipsilateral_white, tissue_labels)
    return labels.with_data(np.stack([csf_labels, grey_labels, white_labels]).astype(np.uint8))


def adjust_label_borders(tissue_labels: Volume, white_prior: np.ndarray) -> Volume:
    """Move the borders in `_BORDER_ADJUSTMENTS` by up to 1 mm, and label the occipital horns."""
    original = tissue_labels.data
    adjusted = original.copy()
    for growing_ids, replaced_ids, tissues, min_fraction in _BORDER_ADJUSTMENTS:
        for tissue, label_id in product(tissues, growing_ids):
            is_near = smooth_volume(tissue_labels.with_data(original[tissue] == label_id), 1).data > min_fraction
            adjusted[tissue][is_near & np.isin(original[tissue], replaced_ids)] = label_id
    # White matter in the cerebellar cortex, next to the cerebellum's white core, is a branch of that core.
    for cortex_id, core_id in zip(nmm.CEREBELLAR_CORTEX, nmm.CEREBELLAR_WHITE, strict=True):
        is_near = dilate_mask(tissue_labels.with_data(original[WHITE] == core_id), 1).data
        adjusted[WHITE][is_near & (original[WHITE] == cortex_id)] = core_id
    # The template's occipital horns are closed. Many participants' are open, and CSF there can only be ventricular.
    x, y, z = tissue_labels.grid.compute_points()
    horn_mask = (y < -45) & (np.abs(np.abs(x) - 24) < 13) & (np.abs(z - 3) < 14) & (white_prior > 0.7)
    adjusted[CSF][horn_mask] = np.take(nmm.LATERAL_VENTRICLES, x[horn_mask] < 0)
    return tissue_labels.with_data(adjusted)


def compute_wall_whiteness(tissue_labels: Volume) -> Volume:
    """Return the `_WHITENESS` of the tissue that borders the ventricles and the cisterns around the brainstem."""
    grey_labels = tissue_labels.data[GREY]
    whiteness = sum(value * np.isin(grey_labels, label_ids) for label_ids, value in _WHITENESS.items())
    is_tissue = ~np.isin(grey_labels, (0, nmm.CSF, *nmm.VENTRICLES))
    weighted_sum, weight = smooth_volume(tissue_labels.with_data(np.stack([whiteness, is_tissue])), 1.5).data
    mean_whiteness = np.where(weight > 1e-3, weighted_sum / (weight + 1e-6), 1)
    is_ventricle = np.isin(
        tissue_labels.data[CSF], (nmm.THIRD_VENTRICLE, nmm.FOURTH_VENTRICLE, *nmm.LATERAL_VENTRICLES)
    )
    is_brainstem = np.isin(grey_labels, (nmm.BRAINSTEM, *nmm.VENTRAL_DC))
    proximity = smooth_volume(tissue_labels.with_data(is_ventricle | is_brainstem), 1).data
    return tissue_labels.with_data(mean_whiteness * apply_ramp(proximity, 0.05, 0.3))


def compute_territory_fractions(tissue_labels: Volume, white_prior: np.ndarray) -> Volume:
    """Return three channels at 2 mm: the fractions of white matter searched for lesions, deep nuclei and ventricle."""
    white_labels = tissue_labels.data[WHITE]
    is_deep_white = np.isin(tissue_labels.data[GREY], nmm.CEREBRAL_WHITE)
    white_fraction = np.isin(white_labels, nmm.CEREBRAL_WHITE) * np.where(is_deep_white, 1, white_prior)
    ventricle_mask = np.isin(white_labels, nmm.VENTRICLES)
    x, y, z = tissue_labels.grid.compute_points()
    # The septum and the fornix, between the ventricles and under them, are hypointense without any lesion.
    is_between = np.maximum.accumulate(ventricle_mask, 0) & np.maximum.accumulate(ventricle_mask[::-1], 0)[::-1]
    is_midline = np.abs(x) < np.where((y > -6) & (y < 6) & (z < 8), 4, 10)  # narrower at the internal capsule's genu
    white_fraction[(y > -42) & (y < 22) & (z < 27) & (is_between | is_midline) & (np.abs(x) < 22)] = 0
    channels = np.stack([white_fraction, np.isin(white_labels, nmm.DEEP_GREY), ventricle_mask], dtype=np.float32)
    return resample_volume(tissue_labels.with_data(channels), tissue_labels.grid.with_spacing(2))


def _find_largest_per_side(mask: np.ndarray, x: np.ndarray) -> np.ndarray:
    return find_largest_component(mask & (x < 0)) | find_largest_component(mask & (x > 0))


def build_infratentorial(
    tissue_labels: Volume, t1w: np.ndarray, scp_tract_mask: np.ndarray, deep_nuclei_mask: np.ndarray
) -> LabelledImage:
    """Label the midbrain, pons, medulla, vermis, deep nuclei, and superior and middle peduncles (SCP, MCP)."""
    scp_id, vermis_id, mcp_id, nuclei_id = range(4, 8)
    labels = tissue_labels.get_channel(WHITE)
    points = tissue_labels.grid.compute_points()
    x, y, z = points
    level_fractions = compute_plane_fractions(points)
    brainstem_mask = make_brainstem_template_mask(labels).data & (level_fractions.sum(0) > 0.5)
    parts = ((level_fractions.argmax(0) + 1) * brainstem_mask).astype(np.uint8)

    # The SCP is labelled only where it is distinct, in the wall of the fourth ventricle.
    scp_box = (y >= -47) & (y <= -40) & (z >= -31) & (z <= -18) & (np.abs(x) >= 3)
    scp_core = _find_largest_per_side(
        scp_box & dilate_mask(labels.with_data(scp_tract_mask), 1).data & (t1w > _MIN_WHITE_INTENSITY), x
    )
    parts[scp_box & dilate_mask(labels.with_data(scp_core), 1).data] = scp_id
    parts[(parts == 0) & np.isin(tissue_labels.data[GREY], nmm.VERMIS)] = vermis_id

    # The MCP runs from the side of the pons to the level of the fourth ventricle's floor.
    mcp_mask = (y >= -45) & (z >= -48) & (z <= -24) & (np.abs(x) >= 9)
    mcp_mask &= (parts == 0) & np.isin(tissue_labels.data[GREY], nmm.CEREBELLAR_WHITE)
    mcp_mask &= dilate_mask(labels.with_data(t1w > _MIN_WHITE_INTENSITY), 2.5).data  # without the nerves in the cistern
    parts[_find_largest_per_side(mcp_mask, x)] = mcp_id

    # A T1w does not separate the dentate, interposed and fastigial nuclei, so each side's are closed into one piece.
    for side_mask in (x < 0, x > 0):
        closed_mask = erode_mask(dilate_mask(labels.with_data(deep_nuclei_mask & side_mask), 4), 3.9).data
        parts[find_largest_component(closed_mask & side_mask & (parts != scp_id))] = nuclei_id
    return split_by_hemisphere(
        labels.with_data(parts), ["midbrain", "pons", "medulla", "scp", "vermis", "mcp", "deep_nuclei"]
    )


def split_by_hemisphere(labels: Volume, region_names: list[str]) -> LabelledImage:
    """Split each label n at the midline into 2n - 1 (left) and 2n (right). `region_names[0]` names label 1."""
    x, y, z = labels.grid.compute_points()
    is_right = (x > 0) | ((x == 0) & ((y + z) % 2 == 0))  # midline voxels alternate between the sides
    data = np.where(labels.data > 0, 2 * labels.data - 1 + is_right, 0).astype(np.uint8)
    sided_names = [f"{name}_{side}" for name in region_names for side in ("left", "right")]
    return LabelledImage(labels.with_data(data), dict(enumerate(sided_names, 1)))
