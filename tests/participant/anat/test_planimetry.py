import numpy as np
import pytest

from bids_app.core.atlases import pack
from bids_app.core.imaging.affine import make_rotation
from bids_app.core.imaging.sampling import sample_volume
from bids_app.core.imaging.volume import Volume, make_translation
from bids_app.core.imaging.warp import Warp
from bids_app.participant.anat.contours import compute_normals, interpolate_curve
from bids_app.participant.anat.landmarks import find_landmarks
from bids_app.participant.anat.planimetry import measure_planimetry
from bids_app.participant.anat.scp import measure_scp
from bids_app.participant.anat.tissues import TEMPLATE_TISSUE_MODEL
from simulators.vessels import add_artery


def run_planimetry(image, template_to_scan, voxel_mm=1.0):
    warp = Warp.from_affine(template_to_scan)
    landmarks = find_landmarks(image, TEMPLATE_TISSUE_MODEL, warp)
    scp_by_side = measure_scp(image, TEMPLATE_TISSUE_MODEL, warp, voxel_mm)
    return measure_planimetry(image, TEMPLATE_TISSUE_MODEL, warp, landmarks, voxel_mm, None, scp_by_side)


def index_measures_by_region(planimetry):
    return {measure.region: measure for measure in planimetry.measures}


@pytest.fixture(scope="module")
def baseline():
    return run_planimetry(pack.load_t1w_template(), np.eye(4))


@pytest.fixture(scope="module")
def corrupted():
    """Planimetry with a basilar artery that touches the pons, and without the aqueduct or the left lateral recess."""
    template = pack.load_t1w_template()
    x, y, z = template.grid.compute_points()
    csf_mask = template.data < 70
    artery = (np.hypot(x, y + 12.5 - 0.3 * (z + 33)) < 2.2) & (np.abs(z + 36) < 12) & (template.data < 50)
    aqueduct = (np.abs(x) < 3) & (y < -27) & (y > -38) & (z > -13) & (z < -3) & (y + 30 > 0.9 * (z + 3) - 2) & csf_mask
    recess = (x < -8) & (np.abs(y + 45) < 14) & (np.abs(z + 45) < 12)
    data = np.select(
        [artery, aqueduct, recess], [np.float32(100), np.maximum(template.data, 66), np.float32(86)], template.data
    )
    return run_planimetry(template.with_data(data), np.eye(4))


def test_pons_area_excludes_adjacent_artery(baseline, corrupted):
    assert corrupted.section.pons_mask.sum() == pytest.approx(baseline.section.pons_mask.sum(), rel=0.03)


@pytest.mark.parametrize("relative_intensity", [1.0, 1.8])
def test_pons_area_excludes_artery_with_no_csf_between(baseline, relative_intensity):
    ventral_border = interpolate_curve(
        np.array([[-13.4, -14.0, -16.3, -19.5, -23.5], [-27.5, -33.0, -39.5, -44.5, -48.4]])
    )
    centreline = np.insert(ventral_border + 1.7 * compute_normals(ventral_border), 0, 0, axis=0)
    image = add_artery(pack.load_t1w_template(), centreline, 2.0, relative_intensity * TEMPLATE_TISSUE_MODEL.white)

    pons_mask = run_planimetry(image, np.eye(4)).section.pons_mask

    assert pons_mask.sum() == pytest.approx(baseline.section.pons_mask.sum(), rel=0.03)  # the artery would add 15%


def test_areas_and_mcp_width_follow_atrophy_that_the_warp_underestimates(baseline):
    template = pack.load_t1w_template()
    points = template.grid.compute_points()
    offsets = points - np.array([0, -30, -28], np.float32)[:, None, None, None]
    scale = 0.88  # uniform within 30 mm of the centre
    source_points = points + offsets * (1 / scale - 1) * np.clip(3 - np.linalg.norm(offsets, axis=0) / 15, 0, 1)

    centre = np.array([0, -30, -28.0])
    template_to_scan = make_translation(centre) @ np.diag([0.9, 0.9, 0.9, 1]) @ make_translation(-centre)

    atrophied = run_planimetry(template.with_data(sample_volume(template, source_points)), template_to_scan)

    original, actual = index_measures_by_region(baseline), index_measures_by_region(atrophied)
    for region, exponent in {"midbrain": 2, "pons": 2, "mcp": 1}.items():
        assert actual[region].value / original[region].value == pytest.approx(scale**exponent, abs=0.03), region


def test_midbrain_area_excludes_adjacent_tectum(baseline, corrupted):
    assert corrupted.section.midbrain_mask.sum() == pytest.approx(baseline.section.midbrain_mask.sum(), rel=0.06)


def test_mcp_width_and_mrpi_require_both_borders(baseline, corrupted):
    assert baseline.widths.keys() - corrupted.widths.keys() == {"mcp_left"}
    assert np.isnan(index_measures_by_region(corrupted)["mrpi"].value)


def test_planimetry_scales_with_head_size_and_is_invariant_to_rotation(baseline):
    template = pack.load_t1w_template()
    template_to_scan = make_rotation((10, 15, -20), np.zeros(3)) @ np.diag([0.85, 0.85, 0.85, 1])

    transformed = run_planimetry(Volume(template.data, template_to_scan @ template.affine), template_to_scan)

    for original, actual in zip(baseline.measures, transformed.measures, strict=True):
        exponent = {"area": 2, "width": 1}.get(original.measure, 0)
        assert actual.value == pytest.approx(original.value * 0.85**exponent, rel=0.04), original.region


def test_2mm_voxels_give_area_ratio_but_no_scp_width_or_mrpi():
    measures = index_measures_by_region(run_planimetry(pack.load_t1w_template(), np.eye(4), voxel_mm=2.0))
    assert np.isnan([measures["scp"].value, measures["mrpi"].value]).all()
    assert measures["scp"].reason.code == "planimetry_voxels_too_large"
    assert measures["scp"].reason.parameters == {"max_voxel_mm": 1.3, "voxel_mm": 2.0}
    assert measures["midbrain_to_pons"].value == pytest.approx(0.28, abs=0.06)
