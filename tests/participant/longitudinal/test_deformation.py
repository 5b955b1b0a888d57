import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bids_app.participant.longitudinal.regional_change import measure_visit_volumes
from bids_app.participant.longitudinal.template import ParticipantTemplate
from tests.support.visit_phantoms import simulate_ball_visit, simulate_fissure_visit, simulate_folded_visit


def measure_change(visits, region, index=1):
    """Return the change in the log volume of `region` from the first of `visits`, and its standard error."""
    volumes = measure_visit_volumes(ParticipantTemplate.from_visits(visits, [np.eye(4)] * len(visits)))
    return volumes.compare_regions(index, 0).loc["parkscan", region].tolist()


@settings(max_examples=6)
@given(st.lists(st.integers(-10, 10), min_size=2, max_size=4))
def test_volume_change_is_recovered_between_any_number_of_visits(percents):
    rng = np.random.default_rng(0)
    log_volumes = np.array(percents) / 100
    actual, _ = measure_change([simulate_ball_visit(log_volume, rng) for log_volume in log_volumes], "pons", -1)
    assert actual == pytest.approx(log_volumes[-1] - log_volumes[0], rel=0.1, abs=0.003)


def test_displacement_of_two_voxels_is_recovered(rng):
    actual, _ = measure_change([simulate_ball_visit(log_volume, rng) for log_volume in (0.25, -0.25)], "pons")
    assert actual == pytest.approx(-0.5, rel=0.1)


@pytest.mark.parametrize(("thinning_mm", "blur_mm"), [(0, 0.8), (0.1, 0.6), (0.1, 0.8)])
def test_cortical_thinning_is_recovered_despite_blur(thinning_mm, blur_mm, rng):
    baseline, baseline_volume = simulate_folded_visit(0, 0.6, rng)
    follow_up, follow_up_volume = simulate_folded_visit(thinning_mm, blur_mm, rng)
    actual, _ = measure_change([baseline, follow_up], "frontal")
    # Most sulci of this phantom are closed, and the surface within those is underestimated.
    assert actual == pytest.approx(np.log(follow_up_volume / baseline_volume), rel=0.2, abs=0.003)


def test_widening_fissure_is_not_measured_as_growth_of_its_walls(rng):
    actual, _ = measure_change([simulate_fissure_visit(0.4, rng), simulate_fissure_visit(0.9, rng)], "insula")
    uncorrected_change = 0.25 / 4  # half of the widening, over the thickness of a wall
    assert abs(actual) < uncorrected_change / 4


def test_standard_error_is_within_a_factor_of_three_of_the_error(rng):
    pairs = [[simulate_ball_visit(0, rng) for _ in range(2)] for _ in range(8)]
    values, standard_errors = np.transpose([measure_change(pair, "pons") for pair in pairs])
    # The fit absorbs more of the noise at an isolated border than in a brain, on which the errors are calibrated.
    assert 1 / 3 < np.sqrt(np.mean((values / standard_errors) ** 2)) < 3


def test_identical_visits_have_no_change(rng):
    visit = simulate_ball_visit(0, rng)
    assert measure_change([visit, visit], "pons") == pytest.approx([0, 0], abs=1e-6)
