"""Resample each published atlas to the grid of the pack, and correct its known defects."""

import re

import numpy as np
import pandas as pd
from scipy import ndimage

from bids_app.core.atlases.labels import ACCUMBENS, CAUDATE, FIRST_CORTICAL_LABEL
from bids_app.core.imaging.affine import PointSamples, fit_affine, sample_mask_points
from bids_app.core.imaging.deformable import RegistrationLevel, fit_warp
from bids_app.core.imaging.filters import smooth_to_resolution, smooth_volume
from bids_app.core.imaging.morphology import erode_mask
from bids_app.core.imaging.sampling import sample_labels, sample_volume
from bids_app.core.imaging.volume import Grid, Volume
from bids_app.core.imaging.warp import Warp
from tools.atlas_pack.anatomy import LabelledImage, split_by_hemisphere
from tools.atlas_pack.sources import AtlasSources

# By left label ID, where the name in the source is corrupted or misleading.
_EVE_NAME_OVERRIDES = {
    9: "inferior frontal gyrus",
    17: "cuneus and precuneus",
    23: "parahippocampal gyrus",
    27: "inferior occipital gyrus",
    35: "inferior temporal gyrus",
    57: "inferior cerebellar peduncle",
    65: "anterior limb of internal capsule",
    67: "posterior limb of internal capsule",
    77: "cingulum cingulate",
    79: "cingulum hippocampus",
    83: "superior longitudinal fasciculus",
    85: "superior fronto-occipital fasciculus",
    87: "inferior fronto-occipital fasciculus",
    89: "sagittal stratum",
    91: "external capsule",
    93: "uncinate fasciculus",
    99: "fornix column and body",
    105: "corpus callosum splenium",
    107: "retrolenticular part of internal capsule",
    111: "substantia nigra",
    113: "tapetum",
}
# The label IDs of the same structure in another atlas, by left label ID in Eve.
_EVE_TO_JHU = {
    55: (7, 8),
    57: (11, 12),
    59: (9, 10),
    61: (13, 14),
    63: (15, 16),
    65: (17, 18),
    67: (19, 20),
    77: (35, 36),
    79: (37, 38),
    81: (39, 40),
    83: (41, 42),
    89: (31, 32),
    91: (33, 34),
    93: (45, 46),
    97: (1,),
    99: (6,),
    101: (3,),
    103: (4,),
    105: (5,),
    113: (47, 48),
}
_EVE_TO_NEUROMORPHOMETRICS = {
    49: (31, 32),
    51: (47, 48),
    115: (*ACCUMBENS, *CAUDATE),  # the source counts both as caudate
    117: (57, 58),
    119: (59, 60),
    121: (55, 56),
}
# These are too small to register, so they are copied from the Nuclei atlas.
_EVE_TO_NUCLEI = {109: "red_nucleus", 111: "substantia_nigra"}
_EVE_LABEL_COUNT = 128
_EVE_LEFT_LABEL_IDS = range(1, _EVE_LABEL_COUNT + 1, 2)
_EVE_PERIPHERAL_PAIR_IDS = (*range(1, 25), 27)  # the gyri and the cerebellum
_MIN_COMPONENT_FRACTION = 0.1  # of a region's largest connected component; smaller ones are mislabelled
_MIN_REGION_MM3 = 60
_CIT168_PUTAMEN = 1
_NIGRA_MIN_X_MM = 5  # nearer to the midline, CIT168's label of the pars compacta is the ventral tegmental area
_CRUS_MIN_FA = 0.75  # the cerebral peduncle's median in the template; above it, diffusion reflects the peduncle
_PONS_HALF_WIDTH_MM = 14  # nearer to the midline, JHU's middle peduncle is the transverse fibres of the pons
_PEDUNCLE_MIN_FA = 0.3  # in the template; below it, the labels have partial volume with CSF or grey matter


def _normalise_region_name(text: str) -> str:
    """Convert `text` to snake case with the side last: `Left Frontal Pole` -> `frontal_pole_left`."""
    tokens = re.findall(r"[a-z0-9]+", text.lower().replace("'", ""))
    if tokens[0] in ("left", "right"):
        tokens.append(tokens.pop(0))
    tokens[-1] = {"l": "left", "r": "right"}.get(tokens[-1], tokens[-1])
    return "_".join(tokens)


def _resample_from_nlin6(labels: Volume, sources: AtlasSources, grid: Grid) -> Volume:
    """Resample `labels` from MNI152NLin6Asym to `grid`, which is in MNI152NLin2009cAsym."""
    points = grid.compute_points()
    return Volume(sample_labels(labels, points + sample_volume(sources.read_image("to_nlin6"), points)), grid.affine)


def build_neuromorphometrics(sources: AtlasSources, grid: Grid) -> LabelledImage:
    table = pd.read_csv(sources.get_path("neuromorphometrics_names"), sep=";", index_col=0)
    region_names = {}
    for label_id, name in table["ROIname"].items():
        if label_id >= FIRST_CORTICAL_LABEL:
            name = re.sub(r" \w+", "", name, count=1)  # remove the abbreviation that follows the side
        region_names[label_id] = _normalise_region_name(name)
    labels = sample_labels(sources.read_image("neuromorphometrics"), grid.compute_points())
    return LabelledImage(Volume(labels, grid.affine), region_names)


def build_harvard_oxford(sources: AtlasSources, grid: Grid) -> LabelledImage:
    """Label 48 bilateral cortical regions and 15 subcortical regions by maximum probability, where it reaches 25%."""
    probability_maps = sources.read_image("harvard_oxford")
    names = pd.read_csv(sources.get_path("harvard_oxford_names"))["name"]
    channels = {_normalise_region_name(names[i].removeprefix("Left_")): [i, i + 1] for i in range(0, 96, 2)}
    channels |= {_normalise_region_name(names[i]): [i] for i in range(96, 113) if "Ventric" not in names[i]}
    percentages = np.stack([probability_maps.data[indices].sum(0) for indices in channels.values()])
    labels = probability_maps.with_data(np.where(percentages.max(0) >= 25, percentages.argmax(0) + 1, 0))
    return LabelledImage(_resample_from_nlin6(labels, sources, grid), dict(enumerate(channels, 1)))


def build_jhu(sources: AtlasSources, grid: Grid) -> LabelledImage:
    """Resample the JHU white-matter labels, replacing the source's affine, which swaps left and right."""
    corrected_affine = np.array([[-1.0, 0, 0, 90], [0, 1, 0, -126], [0, 0, 1, -72], [0, 0, 0, 1]])
    labels = Volume(sources.read_image("jhu").data, corrected_affine)
    names = pd.read_csv(sources.get_path("jhu_names"), sep="\t", header=None, index_col=0)[1].drop(0)
    # Remove remarks in parentheses, except those that distinguish the parts of the cingulum and of the fornix.
    region_names = {
        label_id: _normalise_region_name(re.sub(r"\((?!cing|hipp|cres).*?\)", "", name))
        for label_id, name in names.items()
    }
    return LabelledImage(_resample_from_nlin6(labels, sources, grid), region_names)


def build_talairach(sources: AtlasSources) -> LabelledImage:
    """Merge the Talairach labels to the level of gyri, without sides. They only name clusters, and stay at 2 mm."""
    full_names = sources.get_path("talairach_names").read_text(encoding="utf-8").split()[1:]
    gyri = [re.sub(r"^(Left|Right)_|_(Gray_Matter|White_Matter|Cerebro-Spinal).*", "", name) for name in full_names]
    codes, names = pd.factorize(pd.Series([_normalise_region_name(name.removeprefix("Cerebrum_")) for name in gyri]))
    source = sources.read_image("talairach")
    labels = source.with_data(np.append(0, codes + 1)[np.rint(source.data).astype(int)])
    return LabelledImage(labels, dict(enumerate(names, 1)))


def _to_pair_id[T: (int, np.ndarray)](eve_label_id: T) -> T:
    """Return the ID that the left and right labels of one Eve structure share: 1 for 1 and 2, 2 for 3 and 4, ..."""
    return (eve_label_id + 1) // 2


def _register_eve(pair_labels: Volume, jhu_labels: Volume, anatomical_labels: Volume) -> Volume:
    """Warp Eve, whose source lies about 3 mm too low, onto the structures that it shares with the other atlases."""
    fixed_masks = [np.isin(jhu_labels.data, label_ids) for label_ids in _EVE_TO_JHU.values()]
    fixed_masks += [np.isin(anatomical_labels.data, label_ids) for label_ids in _EVE_TO_NEUROMORPHOMETRICS.values()]
    moving_masks = [pair_labels.data == _to_pair_id(left_id) for left_id in _EVE_TO_JHU | _EVE_TO_NEUROMORPHOMETRICS]
    fixed = smooth_volume(pair_labels.with_data(np.stack(fixed_masks)), 1.5)
    moving = smooth_volume(pair_labels.with_data(np.stack(moving_masks)), 1.5)
    weights = pair_labels.with_data(np.ones(pair_labels.data.shape))
    warp = fit_warp(fixed, moving, Warp.from_affine(np.eye(4)), [RegistrationLevel(3, 40, 3, 1.2, 4)], weights)
    return pair_labels.with_data(sample_labels(pair_labels, warp.map_forward(pair_labels.grid.compute_points())))


def build_eve(
    sources: AtlasSources,
    fa: Volume,
    priors: Volume,
    jhu_labels: Volume,
    anatomical_labels: Volume,
    nuclei: LabelledImage,
) -> LabelledImage:
    """Keep Eve's deep labels whole, and its peripheral labels in white matter with an FA of 0.2 or more.

    The source gives some voxels the label of the other hemisphere, so pairs are merged and split again at the midline.
    It also has small components far from their regions, which are removed. The red nucleus and the substantia nigra
    are those of `nuclei`. The subthalamic nucleus and the accumbens belong to no region.
    """
    source_names = pd.read_csv(sources.get_path("eve_names"), sep=";", index_col=0)["ROIname"]
    pair_names = [
        _normalise_region_name(_EVE_NAME_OVERRIDES.get(left_id, source_names[left_id].removeprefix("Left ")))
        for left_id in _EVE_LEFT_LABEL_IDS
    ]
    pair_ids = _to_pair_id(sample_labels(sources.read_image("eve"), fa.grid.compute_points()))
    pair_ids = _register_eve(fa.with_data(pair_ids), jhu_labels, anatomical_labels).data * (fa.data > 0)
    pair_ids[nuclei.make_mask("subthalamic_nucleus") | np.isin(anatomical_labels.data, ACCUMBENS)] = 0
    for left_id, name in _EVE_TO_NUCLEI.items():
        pair_ids[pair_ids == _to_pair_id(left_id)] = 0
        pair_ids[nuclei.make_mask(name)] = _to_pair_id(left_id)
    labels, region_names = split_by_hemisphere(fa.with_data(pair_ids), pair_names)
    for label_id in region_names:
        components, _ = ndimage.label(labels.data == label_id, np.ones((3, 3, 3)))
        sizes = np.bincount(components.ravel(), minlength=2)
        labels.data[(components > 0) & (sizes[components] < _MIN_COMPONENT_FRACTION * sizes[1:].max())] = 0
    labels.data[np.isin(pair_ids, _EVE_PERIPHERAL_PAIR_IDS) & ((fa.data < 0.2) | (priors.data[1] < 0.2))] = 0
    region_sizes = np.bincount(labels.data.ravel(), minlength=_EVE_LABEL_COUNT + 1)
    for left_id in _EVE_LEFT_LABEL_IDS:
        if region_sizes[left_id : left_id + 2].min() < _MIN_REGION_MM3:
            labels.data[pair_ids == _to_pair_id(left_id)] = 0
            del region_names[left_id], region_names[left_id + 1]
    return LabelledImage(labels, region_names)


def _combine_masks(masks: dict[str, np.ndarray], grid: Grid) -> LabelledImage:
    """Label each of the bilateral `masks` by side. Where they overlap, the first takes precedence."""
    labels = np.select(list(masks.values()), range(1, len(masks) + 1))
    return split_by_hemisphere(Volume(labels, grid.affine), list(masks))


def _sample_cit168(sources: AtlasSources, grid: Grid) -> np.ndarray:
    """Return the CIT168 label IDs on `grid`, with the two sides merged."""
    return sample_labels(sources.read_image("cit168"), grid.compute_points()) % 100


def build_nuclei(sources: AtlasSources, grid: Grid) -> LabelledImage:
    """Combine the midbrain nuclei of CIT168 with the cerebellar nuclei of SUIT."""
    cit168_ids = _sample_cit168(sources, grid)
    suit_ids = sample_labels(sources.read_image("suit"), grid.compute_points())
    masks = {
        "substantia_nigra": np.isin(cit168_ids, (7, 9)),
        "red_nucleus": cit168_ids == 8,
        "subthalamic_nucleus": cit168_ids == 16,
        "dentate": np.isin(suit_ids, (29, 30)),
        "interposed_and_fastigial": suit_ids >= 31,
    }
    return _combine_masks(masks, grid)


def build_parkinsonism(sources: AtlasSources, fa: Volume, nuclei: LabelledImage, jhu: LabelledImage) -> LabelledImage:
    """Label the regions that parkinsonian disorders affect, trimmed to avoid CSF and neighbouring structures."""
    x, y, _ = fa.grid.compute_points()
    is_outside_crus = fa.data < _CRUS_MIN_FA
    nigra_mask = nuclei.make_mask("substantia_nigra") & (np.abs(x) >= _NIGRA_MIN_X_MM) & is_outside_crus
    is_anterior = y > np.median(y[nigra_mask])
    putamen_mask = fa.with_data(_sample_cit168(sources, fa.grid) == _CIT168_PUTAMEN)
    is_anisotropic = fa.data >= _PEDUNCLE_MIN_FA
    is_outside_pons = np.abs(x) > _PONS_HALF_WIDTH_MM
    masks = {
        "substantia_nigra_anterior": nigra_mask & is_anterior,
        "substantia_nigra_posterior": nigra_mask & ~is_anterior,
        "red_nucleus": nuclei.make_mask("red_nucleus"),
        "subthalamic_nucleus": nuclei.make_mask("subthalamic_nucleus") & is_outside_crus,
        "dentate": nuclei.make_mask("dentate"),
        "putamen": erode_mask(putamen_mask, 1).data,
        "superior_cerebellar_peduncle": jhu.make_mask("superior_cerebellar") & is_anisotropic,
        "middle_cerebellar_peduncle": jhu.make_mask("middle_cerebellar") & is_anisotropic & is_outside_pons,
    }
    return _combine_masks(masks, fa.grid)


def build_fa_template(sources: AtlasSources, priors: Volume, jhu_labels: Volume, intracranial_mask: Volume) -> Volume:
    """Register the source's FA, which is smaller than the standard brain, to the FA that the tissue priors predict."""
    source = sources.read_image("fa")
    grey_prior, white_prior = priors.data
    tract_fraction = smooth_volume(jhu_labels.with_data(jhu_labels.data > 0), 1.5).data
    predicted_fa = priors.with_data(0.12 * grey_prior + white_prior * (0.35 + 0.25 * tract_fraction))
    points = sample_mask_points(intracranial_mask, 50_000)
    matrix = np.eye(4)
    for resolution_mm in (12, 6, 3):
        fixed = PointSamples(points, sample_volume(smooth_to_resolution(predicted_fa, resolution_mm), points))
        matrix = fit_affine(fixed, smooth_to_resolution(source, resolution_mm), matrix).matrix
    levels = [RegistrationLevel(4, 40, 2, 0.9, 3), RegistrationLevel(2, 40, 2.5, 1.0, 4)]
    warp = fit_warp(predicted_fa, source, Warp.from_affine(matrix), levels, intracranial_mask)
    fa = np.clip(sample_volume(source, warp.map_forward(priors.grid.compute_points()), "cubic"), 0, 1)
    return priors.with_data(fa * intracranial_mask.data)
