"""The error rates of the TFCE test."""

import numpy as np
import pytest

from bids_app.group.analyses.voxelwise.bootstrap import resample_within_sites
from bids_app.group.analyses.voxelwise.inference import run_tfce_test
from bids_app.stats.adjustment import DesignMatrix
from simulators.skeleton import (
    CohortScenario,
    crop_template_skeleton,
    draw_smooth_noise,
    measure_finding_rate,
    measure_lesion_detection,
)

LESIONED_TRACT = "posterior_limb_of_internal_capsule_left"


@pytest.mark.parametrize(
    "scenario",
    [CohortScenario(34, 6, sd_ratio=2), CohortScenario(28, 12, sd_ratio=2, log_sd=0.5)],
    ids=["normal", "skewed"],
)
def test_small_variable_group_keeps_family_wise_error_rate(scenario):
    assert measure_finding_rate(scenario, cohort_count=200, voxel_count=500, seed=0) < 0.1


def test_corrected_p_values_are_uniform_under_confounded_null(rng):
    skeleton = crop_template_skeleton((20, -20, 20), 500)
    adjacency = skeleton.build_adjacency()
    is_group_b = np.repeat([False, True], 10)
    min_p_values = []
    for _ in range(60):
        age = (rng.standard_normal(20) + is_group_b)[:, None]
        design = DesignMatrix(draw_smooth_noise(skeleton, 20, rng) + age, age)
        resamples = resample_within_sites(np.zeros(20), 39, rng)
        min_p_values.append(run_tfce_test(design, is_group_b, resamples, adjacency).p_fwe.min())
    assert np.mean(np.array(min_p_values) <= 0.1) <= 0.2
    assert 0.4 < np.mean(min_p_values) < 0.65


@pytest.fixture(scope="module")
def lesion_detection():
    return measure_lesion_detection(LESIONED_TRACT, 0, voxel_count=12_000, permutation_count=39)


def test_tbss_and_svm_name_lesioned_tract(lesion_detection):
    assert lesion_detection["tbss_region"] == lesion_detection["svm_region"] == LESIONED_TRACT


def test_simulated_lesion_is_detected_with_few_false_positives(lesion_detection):
    assert lesion_detection["sensitivity"] > 0.8
    assert lesion_detection["false_discovery_rate"] < 0.2
