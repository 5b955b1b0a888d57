"""The whole T1w pipeline on a healthy simulated head, and on inputs that it must reject."""

import numpy as np
import pytest

from bids_app.core.atlases import pack
from bids_app.core.atlases.regions import STAGING_REGIONS, make_template_region_mask
from bids_app.core.errors import DataError
from bids_app.core.imaging.morphology import dilate_mask
from bids_app.core.imaging.sampling import sample_volume
from bids_app.core.imaging.volume import Volume
from bids_app.participant.anat.pipeline import process_t1w
from bids_app.simulate.artefacts import add_rician_noise
from tests.support.morphometry import get_missing_reasons, get_volumes


@pytest.mark.parametrize(("region", "label_ids"), [("thalamus", (59, 60)), ("pallidum", (55, 56))])
def test_labels_of_scaled_template_match_atlas(head, anatomy, region, label_ids):
    template_points = head.map_to_template(anatomy.anatomical_labels.grid.compute_points())
    expected = (
        sample_volume(pack.load_t1w_template().with_data(make_template_region_mask(region)), template_points) > 0.5
    )
    actual = np.isin(anatomy.anatomical_labels.data, label_ids)
    dice = 2 * (expected & actual).sum() / (expected.sum() + actual.sum())
    assert dice > 0.88


def test_tissue_fractions_sum_to_intracranial_mask(anatomy):
    np.testing.assert_allclose(anatomy.tissue_fractions.data.sum(0), anatomy.intracranial_mask.data, atol=1e-5)


def test_staging_regions_have_positive_volumes(anatomy):
    assert get_volumes(anatomy)[list(STAGING_REGIONS)].gt(0).all()


def test_modulation_conserves_grey_matter_volume(anatomy):
    native = anatomy.tissue_fractions.get_channel(1)
    modulated = anatomy.standard_maps["modulated_GM"]
    assert modulated.data.sum() * 1.5**3 == pytest.approx(native.data.sum() * native.grid.voxel_volume, rel=0.02)


def test_tiv_is_bounded_by_thin_inner_table_under_bright_marrow(head, t1w, anatomy):
    # The template is an average, whose skull is too blurred to have an inner table, so the test adds one.
    points = t1w.grid.compute_points()
    cavity = t1w.with_data(sample_volume(pack.load_intracranial_mask(), head.map_to_template(points)) > 0.5)
    bone_mask = dilate_mask(cavity, 2.6).data & ~cavity.data
    marrow_mask = dilate_mask(cavity, 8).data & ~cavity.data & (points[2] > 15)
    scan = t1w.with_data(np.select([bone_mask, marrow_mask], [np.float32(15), np.float32(450)], t1w.data))

    actual = get_volumes(process_t1w(scan))

    assert actual["tiv"] == pytest.approx(cavity.data.sum() * t1w.grid.voxel_volume, rel=0.03)
    assert (actual / get_volumes(anatomy))[["frontal", "parietal"]].tolist() == pytest.approx([1, 1], abs=0.03)


@pytest.fixture(scope="module")
def stripped_anatomy(t1w, anatomy):
    """The result for a skull-stripped scan whose lowest eight slices of brain are outside the field of view."""
    brain = t1w.with_data(t1w.data * anatomy.intracranial_mask.embed_in_grid(t1w.grid).data)
    first_slice = np.flatnonzero(brain.data.any((0, 1)))[0] + 8
    shape = t1w.data.shape
    return process_t1w(brain.crop(np.s_[0 : shape[0], 0 : shape[1], first_slice : shape[2]]))


@pytest.mark.parametrize(
    ("region", "expected_code"), [("tiv", "tiv_skull_stripped"), ("medulla", "region_coverage_low")]
)
def test_stripped_truncated_scan_has_missing_volumes(stripped_anatomy, region, expected_code):
    assert np.isnan(get_volumes(stripped_anatomy)[region])
    assert get_missing_reasons(stripped_anatomy)[region, "volume"].code == expected_code


def test_stripped_scan_has_no_bone_smoothness(stripped_anatomy):
    assert np.isnan(stripped_anatomy.quality_metrics["smoothness_bone"])


def test_skull_stripping_preserves_thalamus_volume(stripped_anatomy, anatomy):
    assert get_volumes(stripped_anatomy)["thalamus"] == pytest.approx(get_volumes(anatomy)["thalamus"], rel=0.02)


@pytest.mark.parametrize(
    ("corrupt_scan", "expected_error"),
    [
        (lambda scan, rng: Volume(scan.data, np.diag([1, 1, -1, 1]) @ scan.affine), "upright"),
        (lambda scan, rng: scan.with_data(add_rician_noise(0 * scan.data, 1, rng)), "noise"),
        (lambda scan, rng: scan.with_data(scan.data * (scan.grid.compute_points()[0] > -15)), "field of view|missing"),
        (lambda scan, rng: scan.with_data(0 * scan.data), "blank"),
        (lambda scan, rng: Volume(scan.data, scan.affine @ np.diag([1, 1, 4, 1])), "voxels are 5 mm"),
    ],
    ids=["inverted", "noise", "truncated", "blank", "thick_slices"],
)
def test_process_t1w_rejects_invalid_scan(t1w, rng, corrupt_scan, expected_error):
    with pytest.raises(DataError, match=expected_error):
        process_t1w(corrupt_scan(t1w, rng))
