"""The bundled atlases, against anatomical landmarks, their mirror images, and one another."""

import re
from collections import defaultdict
from functools import cache
from itertools import combinations

import numpy as np
import pytest

from bids_app.core.atlases import pack
from bids_app.core.imaging.sampling import resample_volume, sample_labels
from bids_app.core.imaging.volume import apply_affine
from bids_app.participant.anat.tissues import TEMPLATE_TISSUE_MODEL, fit_tissue_model

ATLASES = ["Neuromorphometrics", "HarvardOxford", "Eve", "JHU", "Nuclei", "Parkinsonism", "Infratentorial"]
# Patterns of each atlas's spelling, and their canonical names.
SYNONYMS = {
    r"^(caudate|thalamus|accumbens)_(nucleus|proper|area)$": r"\1",
    r"^globus_pallidus$": "pallidum",
    r"^substantia_nigra_.*": "substantia_nigra",
    r"^corpus_callosum_(.*)": r"\1_of_corpus_callosum",
    r"^cingulum_cingulate$": "cingulum_cingulate_gyrus",
    r"^fornix_stria": "fornix_cres_stria",
    r"^fornix_column_and_body$": "fornix",
    r"^scp$": "superior_cerebellar_peduncle",
}
NUCLEI = {"substantia_nigra", "red_nucleus", "subthalamic_nucleus", "dentate", "putamen", "pallidum", "caudate"}
NUCLEI |= {"thalamus", "accumbens", "amygdala", "hippocampus"}


def load_label_image(name):
    """Load an atlas's labels; for Neuromorphometrics, those of grey matter."""
    labels = pack.load_atlas(name).labels
    return labels.get_channel(1) if labels.data.ndim == 4 else labels


@cache
def find_region_voxels(name):
    """Find the flat voxel indices of each non-empty region of the atlas `name`."""
    atlas = pack.load_atlas(name)
    labels = load_label_image(name).data.ravel()
    labelled_indices = np.flatnonzero(labels)
    indices_by_region = {
        region: labelled_indices[labels[labelled_indices] == label_id]
        for label_id, region in atlas.region_names.items()
    }
    return {region: voxel_indices for region, voxel_indices in indices_by_region.items() if len(voxel_indices)}


def compute_mirrored_centroid(voxel_indices):
    """Compute the centroid after mirroring the left hemisphere onto the right."""
    grid = pack.load_fa_template().grid
    x, y, z = apply_affine(grid.affine, np.array(np.unravel_index(voxel_indices, grid.shape), float))
    return np.array([np.abs(x).mean(), y.mean(), z.mean()])


def get_structure_name(region):
    """Return the canonical name of `region`, without its side."""
    name = re.sub(r"_(left|right)$", "", region)
    for pattern, replacement in SYNONYMS.items():
        name = re.sub(pattern, replacement, name)
    return name


@cache
def find_structure_voxels(name):
    parts = defaultdict(list)
    for region, voxel_indices in find_region_voxels(name).items():
        parts[get_structure_name(region)].append(voxel_indices)
    return {structure_name: np.concatenate(voxel_indices) for structure_name, voxel_indices in parts.items()}


def iter_shared_structures():
    """Yield each structure that two atlases share, as (name, atlas, atlas), with its voxel indices in both."""
    for first, second in combinations(ATLASES, 2):
        for structure_name in find_structure_voxels(first).keys() & find_structure_voxels(second).keys():
            yield (
                (structure_name, first, second),
                find_structure_voxels(first)[structure_name],
                find_structure_voxels(second)[structure_name],
            )


def is_gyrus(structure_name):
    return structure_name.endswith(
        ("_gyrus", "_lobule", "_pole", "_cortex", "_area", "_rectus")
    ) and not structure_name.startswith("cingulum")


def compute_overlap_coefficient(first_indices, second_indices):
    """Compute the fraction of the smaller set of voxels that lies in the larger."""
    return len(np.intersect1d(first_indices, second_indices, assume_unique=True)) / min(
        len(first_indices), len(second_indices)
    )


@pytest.mark.parametrize("name", ATLASES)
def test_lateralised_regions_lie_in_their_hemisphere(name):
    labels = load_label_image(name)
    atlas = pack.load_atlas(name)
    x_sums = np.bincount(labels.data.ravel(), labels.grid.compute_points()[0].ravel(), 256)
    lateralised_regions = {
        label_id: region
        for label_id, region in atlas.region_names.items()
        if region.endswith(("_left", "_right")) and x_sums[label_id]
    }
    assert len(lateralised_regions) >= 10
    assert [
        region for label_id, region in lateralised_regions.items() if (x_sums[label_id] < 0) != region.endswith("_left")
    ] == []


@pytest.mark.parametrize(
    ("name", "point", "region"),
    [
        ("Neuromorphometrics", (-25, 2, 0), "putamen_left"),
        ("Neuromorphometrics", (27, -20, -15), "hippocampus_right"),
        ("HarvardOxford", (-11, -19, 7), "thalamus_left"),
        ("HarvardOxford", (40, -10, 55), "precentral_gyrus"),
        ("JHU", (0, -37, 15), "splenium_of_corpus_callosum"),
        ("JHU", (22, -14, 8), "posterior_limb_of_internal_capsule_right"),
        ("Eve", (-4, -37, 15), "corpus_callosum_splenium_left"),
        ("Eve", (22, -14, 8), "posterior_limb_of_internal_capsule_right"),
        ("Nuclei", (-5, -20, -9), "red_nucleus_left"),
        ("Infratentorial", (3, -25, -12), "midbrain_right"),
        ("Infratentorial", (-3, -24, -35), "pons_left"),
        ("Infratentorial", (3, -40, -56), "medulla_right"),
        ("Infratentorial", (-7, -42, -27), "scp_left"),
    ],
)
def test_landmark_has_expected_region_name(name, point, region):
    label = sample_labels(load_label_image(name), np.array(point, float)[:, None])[0]
    assert pack.load_atlas(name).region_names[label] == region


def test_corpus_callosum_has_high_template_fa():
    for name, prefixes in (("JHU", ("genu", "body_of", "splenium")), ("Eve", ("corpus_callosum",))):
        assert pack.load_fa_template().data[pack.load_atlas(name).make_mask(*prefixes).data].mean() > 0.6


def test_pack_is_under_25_mb():
    assert sum(path.stat().st_size for path in pack.ATLAS_DIRECTORY.iterdir()) < 25e6


def test_every_image_has_a_source():
    image_names = {path.name.removesuffix(".nii.gz") for path in pack.ATLAS_DIRECTORY.glob("*.nii.gz")}
    assert image_names == set(pack.load_atlas_sources())


def test_harvard_oxford_has_63_regions():
    assert len(pack.load_region_names("HarvardOxford")) == 63


def test_template_intensities_match_stored_tissue_model():
    template = resample_volume(pack.load_t1w_template(), pack.load_t1w_template().grid.with_spacing(2))
    actual = fit_tissue_model(template, template.grid.compute_points())
    assert vars(actual) == pytest.approx(vars(TEMPLATE_TISSUE_MODEL), abs=0.1)


@pytest.mark.parametrize("name", ATLASES)
def test_bilateral_regions_are_symmetric_in_size_and_position(name):
    """The template is asymmetric, especially in the cortex, so only the nuclei have tight bounds."""
    asymmetric_regions = {}
    for region, left in find_region_voxels(name).items():
        if region.endswith("_left") and len(left) > 50:
            right = find_region_voxels(name)[region.removesuffix("left") + "right"]
            ratio = max(len(left), len(right)) / min(len(left), len(right))
            distance = np.linalg.norm(compute_mirrored_centroid(left) - compute_mirrored_centroid(right))
            max_ratio, max_distance_mm = (1.3, 2.5) if get_structure_name(region) in NUCLEI else (2, 10)
            if ratio > max_ratio or distance > max_distance_mm:
                asymmetric_regions[region] = ratio, distance
    assert asymmetric_regions == {}


def test_nuclei_and_tracts_overlap_between_atlases():
    """Some atlases label only a core or a shorter segment, so the smaller label must lie in the larger."""
    overlaps = {
        key: compute_overlap_coefficient(first_indices, second_indices)
        for key, first_indices, second_indices in iter_shared_structures()
        if not is_gyrus(key[0])
    }
    assert {name for name, *_ in overlaps} >= NUCLEI
    assert {key: overlap for key, overlap in overlaps.items() if overlap < (0.7 if key[0] in NUCLEI else 0.5)} == {}


def test_gyri_are_adjacent_between_atlases():
    """Eve labels a gyrus's white matter and the others its cortex, so centroids are compared instead of overlap."""
    distances = {
        key: np.linalg.norm(compute_mirrored_centroid(first_indices) - compute_mirrored_centroid(second_indices))
        for key, first_indices, second_indices in iter_shared_structures()
        if is_gyrus(key[0])
    }
    assert len(distances) > 30
    distant_pairs = {key for key, distance_mm in distances.items() if distance_mm > 20}
    # Harvard-Oxford's frontal pole takes in the front of the superior and middle frontal gyri.
    assert {key for key in distant_pairs if not ("frontal" in key[0] and "HarvardOxford" in key)} == set()


def test_different_nuclei_do_not_overlap_between_atlases():
    overlaps = {}
    for first_atlas, second_atlas in combinations(ATLASES, 2):
        first_voxels = find_structure_voxels(first_atlas)
        second_voxels = find_structure_voxels(second_atlas)
        for first_nucleus in NUCLEI & first_voxels.keys():
            for second_nucleus in (NUCLEI & second_voxels.keys()) - {first_nucleus}:
                overlap = compute_overlap_coefficient(first_voxels[first_nucleus], second_voxels[second_nucleus])
                overlaps[first_atlas, first_nucleus, second_atlas, second_nucleus] = overlap
    assert {key: overlap for key, overlap in overlaps.items() if overlap > 0.2} == {}
