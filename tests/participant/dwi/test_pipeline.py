"""The whole diffusion pipeline, on simulated series."""

from dataclasses import replace

import numpy as np
import pytest

from bids_app.core.atlases import pack
from bids_app.core.errors import DataError
from bids_app.core.imaging.filters import smooth_to_resolution
from bids_app.core.imaging.sampling import sample_volume
from bids_app.core.imaging.volume import make_translation
from bids_app.group.features.skeleton import build_white_matter_skeleton, project_to_skeleton
from bids_app.participant.dwi.pipeline import process_dwi
from bids_app.simulate.artefacts import add_rician_noise
from bids_app.simulate.scanner import DwiProtocol
from simulators.artefacts import apply_head_motion, scale_slices
from tests.conftest import get_region_values
from tests.support.diffusion import (
    simulate_frontal_distortion,
    simulate_motionless_series,
)


@pytest.fixture(scope="module")
def baseline_result(motionless_series):
    return process_dwi([motionless_series], [])


@pytest.fixture(scope="module")
def opposite_pair(motionless_series):
    """The forward series, the reverse series, and the true displacement of the forward one."""
    forward, true_displacement = simulate_frontal_distortion(motionless_series, 1)
    reverse, _ = simulate_frontal_distortion(motionless_series, -1)
    return forward, reverse, true_displacement


@pytest.fixture(scope="module")
def two_shell_result(head):
    """Two series with a void in the corona radiata. The higher shell has more directions and another gain."""
    rng = np.random.default_rng(0)
    void_centre = pack.load_atlas("JHU").make_mask("superior_corona_radiata_left").compute_centroid()
    candidates = []
    for bval, direction_count, gain in ((2500, 16, 1.6), (1000, 12, 1)):
        protocol = DwiProtocol(voxel_mm=3.5, direction_count=direction_count, bval=bval, snr=60)
        series = simulate_motionless_series(head, protocol, rng)
        template_points = head.map_to_template(series.image.grid.compute_points())
        is_outside_void = np.linalg.norm(template_points.T - void_centre, axis=-1).T > 9
        image = series.image.with_data(gain * series.image.data * is_outside_void)
        candidates.append(replace(series, name=f"b{bval}", image=image))
    return process_dwi(candidates, [])


def get_tract_values(result, measure):
    return get_region_values(result.maps.measures, "JHU", measure)


def compute_relative_fa_error(result, baseline_result):
    return (get_tract_values(result, "fa") / get_tract_values(baseline_result, "fa") - 1).abs()


def test_regional_fa_matches_simulation(baseline_result):
    atlas = pack.load_atlas("JHU")
    smoothed_fa = smooth_to_resolution(pack.load_fa_template(), 3 / pack.TYPICAL_HEAD_SCALE)
    expected = [smoothed_fa.data[atlas.labels.data == label].mean() for label in atlas.region_names]
    assert np.corrcoef(get_tract_values(baseline_result, "fa"), expected)[0, 1] > 0.9


@pytest.mark.parametrize(("template_point", "expected_axis"), [((0, -37, 15), 0), ((22, -14, 8), 2)])
def test_fibre_direction_matches_simulation(baseline_result, template_point, expected_axis):
    point = baseline_result.maps.warp.map_forward(np.array(template_point, np.float32)[:, None])
    diagonal = sample_volume(baseline_result.maps.tensor_elements, point)[[0, 3, 5]]
    assert diagonal.argmax() == expected_axis


def test_stripes_and_dropouts_are_excluded_along_slice_axis(motionless_series, baseline_result):
    image = motionless_series.image.with_data(motionless_series.image.data.copy())
    striped_volume = 6
    dropouts = [(3, 25), (3, 40), (9, 25), (14, 33)]
    scale_slices(image, striped_volume, 0, slice(0, None, 2), 0.8)
    for volume_index, slice_index in dropouts:
        scale_slices(image, volume_index, 0, slice_index, 0.4)

    result = process_dwi([replace(motionless_series, image=image, slice_normal=np.array([1.0, 0, 0]))], [])

    outliers = np.argwhere(result.outlier_masks[0]).tolist()
    assert {tuple(outlier) for outlier in outliers if outlier[0] != striped_volume} == set(dropouts)
    assert {striped_volume} <= set(np.flatnonzero(result.motion_table["striped"])) <= {3, 6, 9, 14}
    assert compute_relative_fa_error(result, baseline_result).max() < 0.02


def test_opposite_series_are_undistorted_and_fitted_together(opposite_pair, baseline_result):
    forward, reverse, true_displacement = opposite_pair

    result = process_dwi([forward, replace(reverse, image=reverse.image.with_data(1.7 * reverse.image.data))], [])

    assert result.correction.method == "reverse"
    assert len(result.fitted_series) == 2
    assert len(result.motion_table) == 42
    points = result.maps.mask.find_nonzero_points()
    actual = sample_volume(result.correction.distortion.displacement_mm, points)
    expected = sample_volume(true_displacement, points)
    assert np.abs(actual - expected)[expected > 3].mean() < 0.5
    assert compute_relative_fa_error(result, baseline_result).median() < 0.02


def test_uncorrected_opposite_series_are_not_fitted_together(opposite_pair):
    forward, reverse, _ = opposite_pair
    result = process_dwi([forward, reverse], [], distortion="none")
    assert len(result.fitted_series) == 1
    assert result.notes[0].code == "series_not_combined"
    assert result.notes[0].parameters["reason"].code == "series_distortion_differs"


def test_single_reverse_b0_after_motion_corrects_but_is_not_fitted(opposite_pair):
    forward, reverse, true_displacement = opposite_pair
    b0_image = reverse.image.with_data(0.6 * reverse.image.data[:1])
    b0_image = apply_head_motion(b0_image, make_translation(np.array([1.5, 0, -2])))

    result = process_dwi([forward, replace(reverse, image=b0_image, gradients=reverse.gradients[np.arange(1)])], [])

    assert result.correction.method == "reverse"
    assert [series.name for series in result.fitted_series] == [forward.name]
    points = result.maps.mask.find_nonzero_points()
    actual = sample_volume(result.correction.distortion.displacement_mm, points)
    assert np.abs(actual - sample_volume(true_displacement, points)).mean() < 0.3


def test_region_outside_field_of_view_has_no_value(motionless_series):
    shape = motionless_series.image.grid.shape
    slab = motionless_series.image.crop((slice(0, shape[0]), slice(0, shape[1]), slice(26, shape[2])))
    result = process_dwi([replace(motionless_series, image=slab, file_grid=slab.grid)], [])
    fa = get_tract_values(result, "fa")
    assert np.isnan(fa["middle_cerebellar_peduncle"])
    assert fa["body_of_corpus_callosum"] > 0.4
    assert (fa.isna() == (get_tract_values(result, "coverage") < 0.9)).all()


def test_too_few_directions_are_rejected(motionless_series):
    with pytest.raises(DataError, match="six well-spread directions"):
        process_dwi([replace(motionless_series, gradients=motionless_series.gradients[np.arange(5)])], [])


def test_wrongly_scaled_bvals_are_rejected(motionless_series):
    gradients = replace(motionless_series.gradients, bvals=motionless_series.gradients.bvals / 5)
    with pytest.raises(DataError, match="s/mm²"):
        process_dwi([replace(motionless_series, gradients=gradients)], [])


def test_pure_noise_is_rejected(motionless_series, rng):
    noise = motionless_series.image.with_data(add_rician_noise(0 * motionless_series.image.data, 1, rng))
    with pytest.raises(DataError, match=r"no brain|does not match|diffusivity"):
        process_dwi([replace(motionless_series, image=noise)], [])


def test_reverse_method_requires_opposite_series(motionless_series):
    with pytest.raises(DataError, match="opposite phase"):
        process_dwi([motionless_series], [], distortion="reverse")


def test_tensor_uses_low_shell_and_free_water_uses_both(two_shell_result):
    assert two_shell_result.maps.tensor_bvals == [0, 1000]
    assert two_shell_result.maps.free_water_bvals == [0, 1000, 2500]
    assert two_shell_result.maps.free_water_method == "two-shell"


def test_shells_in_separate_series_recover_md_and_free_water(two_shell_result):
    deep_tracts = ["posterior_limb_of_internal_capsule_left", "posterior_limb_of_internal_capsule_right"]
    assert get_tract_values(two_shell_result, "md")[deep_tracts].tolist() == pytest.approx([0.73e-3] * 2, rel=0.05)
    free_water_fractions = get_tract_values(two_shell_result, "fw")
    assert free_water_fractions[deep_tracts].max() < 0.06
    assert free_water_fractions["fornix"] > 0.3


def test_signal_void_is_missing_from_regional_mean(two_shell_result):
    tract = "superior_corona_radiata_left"
    assert np.isnan(get_tract_values(two_shell_result, "md")[tract])
    assert 0.5 < get_tract_values(two_shell_result, "coverage")[tract] < 0.85
    assert 1.5 < two_shell_result.quality_metrics["void_volume"] < 3


def test_signal_void_is_missing_from_skeleton(two_shell_result):
    maps = two_shell_result.maps
    skeleton = build_white_matter_skeleton(pack.load_fa_template())
    fa = maps.mask.with_data(maps.native_maps["fa"].data[None])
    (projected,) = project_to_skeleton(skeleton, fa, maps.mask, maps.warp)
    void_centre = pack.load_atlas("JHU").make_mask("superior_corona_radiata_left").compute_centroid()
    is_in_void = np.linalg.norm(skeleton.mask.find_nonzero_points().T - void_centre, axis=1) < 5
    assert is_in_void.sum() > 20
    assert np.isnan(projected[is_in_void]).all()
