from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bids_app.participant.longitudinal.alignment import AlignmentFeatures
from bids_app.participant.longitudinal.inputs import read_visit_anatomy
from bids_app.participant.longitudinal.outputs import find_processed_t1w_sessions
from bids_app.participant.longitudinal.scale import SkullScales, estimate_skull_scales


def compute_pair_scale(log_ratio, standard_error):
    halves = np.array([-0.5, 0.5])
    return SkullScales([0, 1], log_ratio * halves, standard_error * halves[:, None], 1e-6).compute_scale(1, 0)


def test_scale_is_applied_as_far_as_its_error_allows():
    assert compute_pair_scale(0.02, 0.001).applied == pytest.approx(0.02, rel=0.02)
    assert abs(compute_pair_scale(0.005, 0.005).applied) < 0.001


@given(st.floats(-0.05, 0.05), st.floats(0, 0.02))
def test_applied_scale_lies_between_zero_and_the_measured_one(log_ratio, standard_error):
    scale = compute_pair_scale(log_ratio, standard_error)
    assert min(log_ratio, 0) <= scale.applied <= max(log_ratio, 0)
    assert scale.applied == pytest.approx(-compute_pair_scale(-log_ratio, standard_error).applied)


@given(st.lists(st.floats(-0.02, 0.02), min_size=3, max_size=3))
def test_applied_scales_add_up(log_volumes):
    scales = SkullScales([0, 1, 2], log_volumes - np.mean(log_volumes), np.array([[0.001], [-0.003], [0.002]]), 1e-6)
    first_step, second_step, whole = (scales.compute_scale(*pair).applied for pair in ((1, 0), (2, 1), (2, 0)))
    assert first_step + second_step == pytest.approx(whole, abs=1e-12)


def test_unmatched_skull_does_not_affect_the_other_visits(participant_run, rng):
    _, output_directory = participant_run
    visit = read_visit_anatomy(output_directory, find_processed_t1w_sessions(output_directory, "sub-001")["ses-1"])
    skull = visit.skull
    noise = skull.with_data((skull.data > 0) * rng.uniform(1, 2, skull.data.shape).astype(np.float32))
    larger = skull.apply_inverse_affine(np.diag([1 / 1.01] * 3 + [1]))
    features = [AlignmentFeatures(replace(visit, skull=image)) for image in (skull, noise, larger, None)]
    scales = estimate_skull_scales(features, [np.eye(4), np.eye(4), np.diag([1.01] * 3 + [1]), np.eye(4)])
    assert scales.compute_scale(1, 0) is None
    assert scales.compute_scale(3, 0) is None
    assert scales.compute_scale(2, 0).measured == pytest.approx(3 * np.log(1.01), abs=0.001)
