"""The T1w pipeline on scans with lesions, a lead, a cavity, integer overflow, defacing or a contrast agent."""

import numpy as np
import pytest

from bids_app.core.atlases import labels
from bids_app.core.atlases.regions import LESION_REGION, MAIN_LABELS
from bids_app.core.imaging.morphology import erode_mask
from bids_app.core.imaging.volume import apply_affine
from bids_app.participant.anat.brain import preprocess_brain
from bids_app.participant.anat.head import register_head
from bids_app.participant.anat.pipeline import measure_brain, process_t1w
from simulators import t1w_damage
from tests.support.morphometry import get_missing_reasons, get_volumes, make_tissue_mask


@pytest.fixture(scope="module")
def lesion_mask(t1w, anatomy):
    label_image = anatomy.anatomical_labels.embed_in_grid(t1w.grid).data
    x, _, z = t1w.grid.compute_points()
    white_mask = np.isin(label_image, labels.CEREBRAL_WHITE) & (np.abs(x) > 10) & (z > 8)
    ventricle_mask = t1w.with_data(np.isin(label_image, labels.LATERAL_VENTRICLES))
    return t1w_damage.make_periventricular_mask(
        ventricle_mask, white_mask, label_image >= labels.FIRST_CORTICAL_LABEL, 7
    )


@pytest.fixture(scope="module")
def corrupted_anatomy(head, t1w, lesion_mask):
    """The result for a scan with lesions, a lead in the right pallidum, and integer overflow."""
    tip, entry = apply_affine(head.template_to_scanner, np.array([[20.0, 48], [-6, 36], [-5, 67]])).T
    scan = t1w_damage.add_lesions(t1w, lesion_mask, 0.28)
    scan = t1w_damage.add_lead(scan, tip, entry)
    return process_t1w(t1w_damage.simulate_integer_overflow(scan, 400))


def test_lesion_volume_is_recovered(t1w, lesion_mask, corrupted_anatomy):
    expected = lesion_mask.sum() * t1w.grid.voxel_volume
    assert get_volumes(corrupted_anatomy)[LESION_REGION] == pytest.approx(expected, rel=0.25)


def test_lesion_label_matches_reported_volume(t1w, corrupted_anatomy):
    actual = (corrupted_anatomy.main_labels.data == MAIN_LABELS[LESION_REGION]).sum() * t1w.grid.voxel_volume
    assert actual == pytest.approx(get_volumes(corrupted_anatomy)[LESION_REGION], rel=0.07)


def test_lesions_and_lead_preserve_other_volumes(anatomy, corrupted_anatomy):
    ratios = get_volumes(corrupted_anatomy) / get_volumes(anatomy)
    assert ratios[["thalamus", "putamen_left", "caudate", "midbrain", "pallidum_left"]].sub(1).abs().max() < 0.04
    assert ratios["lateral_ventricle"] == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize("region", ["pallidum_right", "pallidum"])
def test_region_with_lead_is_not_measured(corrupted_anatomy, region):
    assert get_missing_reasons(corrupted_anatomy)[region, "volume"].code == "lead_in_region"


def test_overflow_repair_is_noted(corrupted_anatomy):
    assert corrupted_anatomy.notes[0].code == "t1w_overflow_repaired"


def test_cavity_remains_csf_and_invalidates_only_regions_that_it_reaches(head, t1w, anatomy):
    centre = apply_affine(head.template_to_scanner, np.array([-52.0, -15, 30]))
    label_image = anatomy.anatomical_labels.embed_in_grid(t1w.grid).data
    csf_intensity = np.median(t1w.data[np.isin(label_image, labels.LATERAL_VENTRICLES)])
    scan, cavity_mask = t1w_damage.add_cavity(t1w, label_image > 0, centre, (17, 26, 20), csf_intensity)

    actual = process_t1w(scan)

    assert actual.tissue_fractions.embed_in_grid(t1w.grid).data[0][erode_mask(cavity_mask, 2).data].mean() > 0.95
    assert get_missing_reasons(actual)["precentral_left", "volume"].code == "cavity_in_region"
    ratios = get_volumes(actual) / get_volumes(anatomy)
    assert not ratios[["precentral_right", "thalamus", "caudate", "occipital", "midbrain", "tiv"]].isna().any()
    assert ratios.drop(LESION_REGION).sub(1).abs().max() < 0.05


@pytest.fixture(scope="module")
def defaced_brain(t1w, anatomy):
    """A preprocessed scan from which defacing has removed 2% of the brain."""
    scan = t1w_damage.zero_beyond_plane(t1w, make_tissue_mask(anatomy, t1w), (0, 1, -0.6), 0.02)
    return preprocess_brain(register_head(scan))


@pytest.fixture(scope="module")
def defaced_anatomy(defaced_brain):
    return measure_brain(defaced_brain)


def test_defaced_regions_are_not_measured(defaced_anatomy):
    actual = {region for region, _ in get_missing_reasons(defaced_anatomy)}
    frontal_regions = {name + side for name in ("frontal", "precentral") for side in ("", "_left", "_right")}
    assert actual == {"tiv", "cortex", *frontal_regions}


def test_defacing_preserves_distant_volumes(anatomy, defaced_anatomy):
    ratios = get_volumes(defaced_anatomy) / get_volumes(anatomy)
    assert ratios[["occipital", "thalamus", "pons"]].sub(1).abs().max() < 0.02


def test_defacing_reduces_coverage_map(anatomy, defaced_anatomy):
    assert defaced_anatomy.standard_maps["coverage"].data.sum() < 0.99 * anatomy.standard_maps["coverage"].data.sum()


def test_contrast_agent_invalidates_cortex_but_not_deep_structures(defaced_brain):
    reasons = get_missing_reasons(measure_brain(defaced_brain, is_contrast_enhanced=True))
    for region in ("occipital", "cerebellar_cortex"):
        assert reasons[region, "volume"].code == "contrast_agent_in_region"
    assert not {("thalamus", "volume"), ("midbrain", "volume")} & reasons.keys()
