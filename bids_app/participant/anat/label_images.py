"""Native-space label images of the regions whose volumes are reported, and of the midbrain's nuclei."""

import numpy as np
from scipy import ndimage

from bids_app.core.atlases import labels, pack
from bids_app.core.atlases.regions import (
    LABEL_NAME_OVERRIDES,
    LESION_REGION,
    MAIN_LABELS,
    MIDBRAIN_NUCLEI,
    MIDLINE_REGIONS,
    NESTED_LABELS,
    NEUROMORPHOMETRICS_REGIONS,
    SIDES,
    get_bilateral_label_ids,
    get_neuromorphometrics_label_ids,
)
from bids_app.core.imaging.sampling import sample_labels, sample_on_grid
from bids_app.core.imaging.volume import Volume, unmask_channels
from bids_app.participant.anat.brainstem import BRAINSTEM_PARTS, BrainstemSegmentation
from bids_app.participant.anat.segmentation import Segmentation
from bids_app.participant.anat.tissues import CSF

type BilateralLabelIds = dict[str, tuple[list[int], list[int]]]  # the left and right atlas label IDs of each region

_MAX_DEEP_ATLAS_Z_MM = 8  # the Nuclei and Infratentorial atlases have no label above this template coordinate
# These regions can have separate parts, such as a temporal horn.
_DISCONNECTED_REGIONS = (LESION_REGION, "lateral_ventricle", "striatum")
# Thin cortex can be interrupted at the scale of a voxel, so these keep each part of at least this fraction.
_CORTICAL_REGIONS = tuple(
    name for name, ids in NEUROMORPHOMETRICS_REGIONS.items() if ids[0] >= labels.FIRST_CORTICAL_LABEL
)
_MIN_CORTICAL_PART_FRACTION = 0.01


def _remap_labels(atlas_labels: np.ndarray, atlas_ids: BilateralLabelIds, output_ids: dict[str, int]) -> np.ndarray:
    """Map `atlas_labels` from `atlas_ids` to `output_ids`. A region that `output_ids` lacks becomes zero."""
    lookup = np.zeros(256, np.uint8)
    for region, ids_by_side in atlas_ids.items():
        for side, label_ids in zip(SIDES, ids_by_side, strict=True):
            if output_id := output_ids.get(f"{LABEL_NAME_OVERRIDES.get(region, region)}_{side}"):
                lookup[label_ids] = output_id
    return lookup[atlas_labels]


def _paint_brainstem(main_labels: Volume, brainstem: BrainstemSegmentation) -> None:
    """Write the `MAIN_LABELS` ID of the dominant part into each voxel that is mainly brainstem."""
    box = main_labels.grid.compute_bounding_box(brainstem.fractions.grid.compute_corners())
    fractions = sample_on_grid(brainstem.fractions, main_labels.grid.crop(box))
    label_ids = np.array([MAIN_LABELS[f"{part}_{side}"] for part in BRAINSTEM_PARTS for side in SIDES], np.uint8)
    np.copyto(main_labels.data[box], label_ids[fractions.argmax(0)], where=fractions.sum(0) > 0.5)


def _remove_fragments(label_image: np.ndarray, label_ids: dict[str, int]) -> None:
    """Set to zero, in place, the voxels that are not face-connected to the largest part of their region."""
    boxes = ndimage.find_objects(label_image, max(label_ids.values()))
    for name, label_id in label_ids.items():
        if (box := boxes[label_id - 1]) is not None and not name.startswith(_DISCONNECTED_REGIONS):
            region_mask = label_image[box] == label_id
            components, _ = ndimage.label(region_mask)
            sizes = np.bincount(components[region_mask])
            min_size = _MIN_CORTICAL_PART_FRACTION * sizes.sum() if name.startswith(_CORTICAL_REGIONS) else np.inf
            keep_mask = (sizes >= min_size) | (np.arange(len(sizes)) == sizes.argmax())
            label_image[box][region_mask & ~keep_mask[components]] = 0


def build_label_images(
    segmentation: Segmentation, brainstem: BrainstemSegmentation, anatomical_labels: Volume
) -> tuple[Volume, Volume]:
    """Return the label images of `MAIN_LABELS` and `NESTED_LABELS`.

    `anatomical_labels` is the result of `segmentation.compute_anatomical_labels()`.
    """
    mask = segmentation.mask.data
    nuclei_atlas = pack.load_atlas("Nuclei")
    infratentorial_atlas = pack.load_atlas("Infratentorial")
    voxel_labels = anatomical_labels.data[mask]
    is_deep_tissue = (segmentation.template_points[2] < _MAX_DEEP_ATLAS_Z_MM) & (
        segmentation.tissue_fractions.data[CSF][mask] <= 0.5
    )
    nuclei_labels, infratentorial_labels = np.zeros((2, len(voxel_labels)), np.uint8)
    points = segmentation.template_points.compress(is_deep_tissue, axis=1)
    nuclei_labels[is_deep_tissue] = sample_labels(nuclei_atlas.labels, points)
    infratentorial_labels[is_deep_tissue] = sample_labels(infratentorial_atlas.labels, points)
    # A later layer overwrites an earlier one.
    layers: list[tuple[np.ndarray, BilateralLabelIds]] = [
        (voxel_labels, {name: get_neuromorphometrics_label_ids(name) for name in NEUROMORPHOMETRICS_REGIONS}),
        (
            infratentorial_labels,
            {name: get_bilateral_label_ids(infratentorial_atlas, name) for name in ("vermis", "mcp", "deep_nuclei")},
        ),
        (nuclei_labels, {name: get_bilateral_label_ids(nuclei_atlas, name) for name in MIDBRAIN_NUCLEI}),
    ]

    def merge_layers(output_ids: dict[str, int]) -> np.ndarray:
        merged = np.zeros(len(voxel_labels), np.uint8)
        for atlas_labels, atlas_ids in layers:
            layer = _remap_labels(atlas_labels, atlas_ids, output_ids)
            merged = layer + merged * (layer == 0)
        return merged

    main_labels = merge_layers(MAIN_LABELS)
    for name, label_id in MIDLINE_REGIONS.items():
        main_labels[voxel_labels == label_id] = MAIN_LABELS[name]
    main_labels[segmentation.lesion_fraction.data[mask] > 0.5] = MAIN_LABELS[LESION_REGION]
    main_image, nested_image = map(
        anatomical_labels.with_data, unmask_channels(np.stack([main_labels, merge_layers(NESTED_LABELS)]), mask)
    )
    _paint_brainstem(main_image, brainstem)
    _remove_fragments(main_image.data, MAIN_LABELS)
    _remove_fragments(nested_image.data, NESTED_LABELS)
    return main_image, nested_image
