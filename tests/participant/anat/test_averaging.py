"""The average of T1w runs, on simulated scans at 2 mm."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from bids_app.core.atlases import pack
from bids_app.core.imaging.affine import make_rotation
from bids_app.core.imaging.filters import smooth_volume
from bids_app.core.imaging.sampling import sample_nearest, sample_volume
from bids_app.core.imaging.volume import apply_affine, make_translation
from bids_app.core.imaging.warp import Warp
from bids_app.participant.anat.averaging import average_runs, measure_mean_smoothness
from bids_app.participant.anat.head import downsample_to_2mm, validate_head
from bids_app.participant.anat.quality import measure_smoothness
from bids_app.simulate.artefacts import add_rician_noise, simulate_bias_field
from bids_app.simulate.scanner import simulate_t1w
from simulators.artefacts import add_motion_blur

NOISE_STD = 25  # white matter is about 400
POSE = make_translation(np.array([3.0, -4.6, 2.5])) @ make_rotation((6, -3, 4), np.zeros(3))


@pytest.fixture(scope="module")
def truth(head):
    return simulate_t1w(head, np.random.default_rng(0), voxel_mm=2, snr=1e4)


@pytest.fixture(scope="module")
def first_run(truth):
    return validate_head(truth.with_data(add_rician_noise(truth.data, NOISE_STD, np.random.default_rng(1))))


@pytest.fixture(scope="module")
def brain_points(first_run):
    return apply_affine(first_run.affine, pack.load_intracranial_points())


def replace_image(run, image):
    return replace(run, image=image, image_2mm=downsample_to_2mm(image), weighted_runs=[(image, 1.0)])


@pytest.fixture(scope="module")
def simulate_run(first_run):
    """A function that rescans `signal` after the motion `POSE`, with another gain and bias field."""

    def simulate(signal, noise_std=NOISE_STD, seed=2):
        rng = np.random.default_rng(seed)
        moved = sample_volume(signal, apply_affine(np.linalg.inv(POSE), signal.grid.compute_points()), "cubic", True)
        data = 3 * simulate_bias_field(signal.grid, rng, 0.04) * add_rician_noise(moved, noise_std, rng)
        # The affine is inexact, as that of a separate fit to the template would be.
        affine = POSE @ first_run.affine @ make_rotation((1, 1, -1), np.full(3, 40.0))
        run = replace_image(first_run, signal.with_data(data))
        return replace(run, affine=affine, template_correlation=run.template_correlation + rng.normal(0, 0.01))

    return simulate


@pytest.fixture(scope="module")
def second_run(simulate_run, truth):
    return simulate_run(truth, 1.1 * NOISE_STD)


@pytest.fixture(scope="module")
def average(first_run, second_run):
    return average_runs({"run-1": first_run, "run-2": second_run})


def compute_error(image, truth, points):
    return sample_nearest(image, points) - sample_nearest(truth, points)


def test_average_has_less_error_than_reference_run(average, first_run, truth, brain_points):
    assert average.file_names == ["run-1", "run-2"]
    assert [note.code for note in average.notes] == ["t1w_runs_averaged"]
    np.testing.assert_array_equal(average.head.image.affine, first_run.image.affine)
    average_error, single_error = (compute_error(run.image, truth, brain_points) for run in (average.head, first_run))
    assert average_error.std() < 0.75 * single_error.std()
    assert abs(average_error.mean() - single_error.mean()) < 1


def test_motion_between_runs_is_recovered(average, second_run, brain_points):
    aligned_image, _ = average.head.weighted_runs[1]
    estimated_pose = second_run.image.affine @ np.linalg.inv(aligned_image.affine)
    errors_mm = np.linalg.norm(apply_affine(estimated_pose, brain_points) - apply_affine(POSE, brain_points), axis=0)
    assert errors_mm.max() < 0.2


def test_average_does_not_depend_on_file_names(average, first_run, second_run):
    swapped = average_runs({"run-1": second_run, "run-2": first_run})
    assert swapped.file_names == ["run-2", "run-1"]
    np.testing.assert_array_equal(swapped.head.image.data, average.head.image.data)


def test_smoothness_is_that_of_unresampled_runs(average, first_run, second_run, brain_points):
    head = SimpleNamespace(weighted_runs=average.head.weighted_runs, warp=Warp.from_affine(first_run.affine))
    first = measure_smoothness(first_run.image, head.warp, brain_points)
    second = measure_smoothness(
        second_run.image, Warp.from_affine(POSE @ first_run.affine), apply_affine(POSE, brain_points)
    )
    (_, first_weight), (_, second_weight) = head.weighted_runs
    expected = {name: first_weight * first[name] + second_weight * second[name] for name in first}
    assert measure_mean_smoothness(head, brain_points) == pytest.approx(expected, rel=0.005)


def test_defacing_and_truncation_leave_no_seam(first_run, second_run, truth, brain_points):
    _, y, z = truth.grid.compute_points()
    defaced = replace_image(first_run, first_run.image.with_data(first_run.image.data * (y - z < 55)))
    truncated = replace_image(second_run, second_run.image.crop(np.s_[0:93, 0:113, 0:72]))

    result = average_runs({"run-1": defaced, "run-2": truncated})

    assert result.file_names == ["run-1", "run-2"]
    points = brain_points[:, sample_nearest(truth, brain_points) > 200]
    assert (sample_nearest(defaced.image, points) == 0).sum() > 500
    assert (~truncated.image.grid.contains(apply_affine(POSE, points))).sum() > 500
    relative_errors = compute_error(result.head.image, truth, points) / sample_nearest(truth, points)
    assert relative_errors.min() > -0.5
    for height_mm in (points[1] - points[2], points[2]):
        slab_indices = np.unique(height_mm // 3, return_inverse=True)[1]
        point_counts = np.bincount(slab_indices)
        assert np.abs(np.bincount(slab_indices, relative_errors) / point_counts)[point_counts > 100].max() < 0.03


def test_reference_is_run_that_covers_whole_brain(first_run, second_run):
    truncated = replace_image(first_run, first_run.image.crop(np.s_[0:93, 0:113, 0:72]))
    assert average_runs({"run-1": truncated, "run-2": second_run}).file_names == ["run-2", "run-1"]


def simulate_other_head(truth):
    """Displace the gyri of `truth` by a smooth random field."""
    noise = np.random.default_rng(3).standard_normal((3, *truth.grid.shape), np.float32)
    field = smooth_volume(truth.with_data(noise), 10).data
    return truth.with_data(sample_volume(truth, truth.grid.compute_points() + 4 * field / np.median(np.abs(field))))


@pytest.mark.parametrize(
    ("simulate_fault", "noise_factor", "expected_code"),
    [
        (lambda truth: truth, 3, "t1w_run_low_quality"),
        (lambda truth: add_motion_blur(truth, np.random.default_rng(3), 4, 3), 0.7, "t1w_run_low_quality"),
        (simulate_other_head, 1, "t1w_run_identity_mismatch"),
    ],
    ids=["noise", "motion", "other_head"],
)
def test_faulty_run_is_left_out(
    first_run, simulate_run, truth, average, second_run, simulate_fault, noise_factor, expected_code
):
    faulty_run = simulate_run(simulate_fault(truth), noise_factor * NOISE_STD, seed=4)
    result = average_runs({"run-0": faulty_run, "run-1": first_run, "run-2": second_run})
    assert result.file_names == average.file_names
    assert [(note.code, note.parameters["file_name"]) for note in result.notes[1:]] == [(expected_code, "run-0")]


@pytest.mark.parametrize(("blur_mm", "noise_factor"), [(4, 1), (0, 6)], ids=["blur", "noise"])
def test_better_of_two_unmatched_runs_is_used(first_run, simulate_run, truth, blur_mm, noise_factor):
    faulty_run = simulate_run(smooth_volume(truth, blur_mm), noise_factor * NOISE_STD)
    result = average_runs({"run-1": replace(faulty_run, template_correlation=1), "run-2": first_run})
    assert result.head is first_run
    assert [note.code for note in result.notes] == ["t1w_run_identity_mismatch"]


def test_rescaled_copy_is_left_out(first_run):
    copy = replace_image(first_run, first_run.image.with_data(np.rint(4 * first_run.image.data)))
    result = average_runs({"run-1": first_run, "run-2": copy})
    assert result.head is first_run
    assert [note.code for note in result.notes] == ["t1w_run_is_duplicate"]
