"""The regions whose volumes parkscan reports: their source labels, and their ids in the output label images."""

import numpy as np

from bids_app.core.atlases import labels, pack

SIDES = ("left", "right")

# Neuromorphometrics label ids of the right hemisphere. Each id of the left hemisphere is greater by 1.
NEUROMORPHOMETRICS_REGIONS = {
    "cerebellar_cortex": (38,),
    "thalamus": (59,),
    "pallidum": (55,),
    "striatum": (36, 57),
    "putamen": (57,),
    "caudate": (36,),
    "ventral_dc": (61,),
    "hippocampus": (47,),
    "amygdala": (31,),
    "frontal": (104, 112, 118, 120, 124, 136, 140, 142, 146, 150, 152, 162, 164, 178, 182, 186, 190, 192, 204),
    "insula": (102, 172),
    "temporal": (116, 122, 132, 154, 170, 180, 184, 200, 202, 206),
    "parietal": (106, 148, 168, 174, 176, 194, 198),
    "occipital": (108, 114, 128, 134, 144, 156, 160, 196),
    "cingulate": (100, 138, 166),
    "precentral": (150, 182),
    "postcentral": (148, 176),
    "superior_parietal": (198,),
    "lateral_ventricle": (49, 51),
}
INFRATENTORIAL_REGIONS = ("medulla", "pons", "scp", "midbrain", "vermis", "mcp", "deep_nuclei")
# A T1w does not show the borders of these nuclei, so they have labels but no volumes.
MIDBRAIN_NUCLEI = ("substantia_nigra", "red_nucleus", "subthalamic_nucleus")
MIDLINE_REGIONS = {"third_ventricle": labels.THIRD_VENTRICLE, "fourth_ventricle": labels.FOURTH_VENTRICLE}
LESION_REGION = "white_matter_lesions"
# For these two, only the longitudinal change is measured.
WHOLE_BRAIN = "whole_brain"
ALL_VENTRICLES = "ventricles"

STAGING_REGIONS = (
    *("medulla", "pons", "scp", "midbrain", "cerebellar_cortex", "deep_nuclei", "vermis", "thalamus", "pallidum"),
    *("striatum", "ventral_dc", "hippocampus", "amygdala", "frontal", "insula", "temporal", "parietal"),
    *("occipital", "cingulate"),
)

# These overlap other regions, so they have a label image of their own.
_NESTED_REGIONS = ("striatum", "precentral", "postcentral", "superior_parietal", *MIDBRAIN_NUCLEI)
# The raters' ventral diencephalon includes the front of the midbrain, and a voxel can have only one label.
LABEL_NAME_OVERRIDES = {"ventral_dc": "ventral_dc_outside_midbrain"}
_BILATERAL_REGIONS = (
    "midbrain",
    "pons",
    "medulla",
    "scp",
    "mcp",
    "vermis",
    "deep_nuclei",
    *NEUROMORPHOMETRICS_REGIONS,
)


def split_side(region: str) -> tuple[str, str]:
    """Split an atlas's name for a region into its stem and its side, which is empty if it has none."""
    stem, _, side = region.rpartition("_")
    return (stem, side) if side in SIDES else (region, "")


def _assign_label_ids(bilateral_regions: list[str], *unpaired_regions: str) -> dict[str, int]:
    names = [f"{LABEL_NAME_OVERRIDES.get(name, name)}_{side}" for name in bilateral_regions for side in SIDES]
    return {name: label_id for label_id, name in enumerate([*names, *unpaired_regions], 1)}


MAIN_LABELS = _assign_label_ids(
    [name for name in _BILATERAL_REGIONS if name not in _NESTED_REGIONS], *MIDLINE_REGIONS, LESION_REGION
)
NESTED_LABELS = _assign_label_ids(list(_NESTED_REGIONS))


def get_neuromorphometrics_label_ids(name: str) -> tuple[list[int], list[int]]:
    """Return the left and the right label ids of the region `name` of `NEUROMORPHOMETRICS_REGIONS`."""
    return [label + 1 for label in NEUROMORPHOMETRICS_REGIONS[name]], list(NEUROMORPHOMETRICS_REGIONS[name])


def get_bilateral_label_ids(atlas: pack.Atlas, *regions: str) -> tuple[list[int], list[int]]:
    """Return the left and the right label ids of the bilateral `regions` of `atlas`."""
    left, right = (atlas.find_label_ids(*(f"{region}_{side}" for region in regions)) for side in SIDES)
    return left, right


def make_template_region_mask(name: str) -> np.ndarray:
    """Make a bilateral mask on the template's grid. `name` is a reported region, or a prefix of atlas regions."""
    neuromorphometrics = pack.load_atlas("Neuromorphometrics")
    if right_label_ids := NEUROMORPHOMETRICS_REGIONS.get(name, neuromorphometrics.find_label_ids(f"{name}_right")):
        return np.isin(neuromorphometrics.labels.data[1], [*right_label_ids, *np.add(right_label_ids, 1)])
    return np.any(
        [pack.load_atlas(atlas).make_mask(name).data for atlas in ("Infratentorial", "JHU", "Nuclei")], axis=0
    )
