"""Sensitivity and false-positive rate of TBSS and of classification on the skeleton, in simulations."""

from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.common import map_parallel, run_checks, starmap_parallel
from bids_app.core.atlases import pack
from bids_app.group.analyses.voxelwise.bootstrap import resample_within_sites
from bids_app.group.analyses.voxelwise.inference import run_tfce_test
from bids_app.group.features.skeleton import Skeleton, build_white_matter_skeleton
from bids_app.learn import validation
from bids_app.stats import folds
from bids_app.stats.adjustment import DesignMatrix
from bids_app.stats.metrics import ALPHA
from simulators.skeleton import (
    PAPER_GRID,
    CohortScenario,
    crop_template_skeleton,
    draw_smooth_noise,
    measure_finding_rate,
    measure_lesion_detection,
)

# The study that the skeleton-svm protocol follows.
PAPER_GROUP_SIZES = (48, 44)
PAPER_PARTICIPANT_COUNT = sum(PAPER_GROUP_SIZES)
PAPER_VOXEL_COUNT = 157_502


def check_template(_data_directory: Path, _scratch_directory: Path) -> None:
    """Report the size of the FA template's skeleton."""
    template = pack.load_fa_template()
    voxel_count = len(build_white_matter_skeleton(template))
    print(f"{voxel_count:,} voxels; {len(Skeleton.from_mean_fa(template)):,} with the rim of the brain")


def _test_null_cohort(seed: int) -> dict[str, object]:
    """Run TBSS on a cohort without disease. If `seed` is odd, the groups differ in age and site, which affect FA."""
    rng = np.random.default_rng(seed)
    skeleton = crop_template_skeleton((20, -20, 20), 5000)
    is_patient = np.repeat([False, True], (22, 18))
    group_shift = is_patient * (seed % 2)
    age = rng.standard_normal(40) + group_shift
    site = rng.random(40) < 0.3 + 0.4 * group_shift
    covariates = np.column_stack([age, site])
    values = draw_smooth_noise(skeleton, 40, rng) + covariates @ draw_smooth_noise(skeleton, 2, rng)
    design = DesignMatrix(values.astype(np.float32), covariates)
    resamples = resample_within_sites(site, 199, rng)
    contrast = run_tfce_test(design, is_patient, resamples, skeleton.build_adjacency())
    return {"confounded": bool(seed % 2), "any finding": contrast.p_fwe.min() < ALPHA}


def check_nulls(_data_directory: Path, _scratch_directory: Path) -> None:
    """Report the family-wise error rate of TBSS."""
    table = pd.DataFrame(map_parallel(_test_null_cohort, range(200)))
    print(f"{table['any finding'].mean():.1%} of {len(table)} cohorts have a finding")
    print(table.groupby("confounded").mean())


def check_variances(_data_directory: Path, _scratch_directory: Path) -> None:
    """Report the family-wise error rate of TBSS with unequal variances and skewed values, and then its power."""
    scenarios = [
        CohortScenario(28, 12),
        CohortScenario(28, 12, sd_ratio=2),
        CohortScenario(28, 12, sd_ratio=0.5),
        CohortScenario(28, 12, log_sd=0.5),
        CohortScenario(28, 12, sd_ratio=2, log_sd=0.5),
        CohortScenario(28, 12, sd_ratio=0.5, log_sd=0.5),
        CohortScenario(20, 20, sd_ratio=2, log_sd=0.5),
        CohortScenario(55, 5, sd_ratio=2),
        CohortScenario(6, 6),
        CohortScenario(28, 12, sd_ratio=2, site_count=3),
        CohortScenario(28, 12, sd_ratio=2, site_count=10),
        CohortScenario(20, 20, effect_sds=0.7),
        CohortScenario(28, 12, effect_sds=0.8),
    ]
    jobs = [(scenario, 600, 1000, seed) for seed, scenario in enumerate(scenarios)]
    rates = starmap_parallel(measure_finding_rate, jobs)
    print(pd.DataFrame(scenarios).assign(finding_rate=rates).round(3).to_string())


def check_lesions(_data_directory: Path, _scratch_directory: Path) -> None:
    """Report the detection of a simulated lesion in each of four tracts."""
    tract_names = [
        "splenium_of_corpus_callosum",
        "posterior_limb_of_internal_capsule_left",
        "cingulum_cingulate_gyrus_right",
        "superior_cerebellar_peduncle_left",
    ]
    jobs = [(tract_name, seed) for seed, tract_name in enumerate(tract_names)]
    print(pd.DataFrame(starmap_parallel(measure_lesion_detection, jobs)).round(2).to_string())


def _measure_noise_accuracy(seed: int) -> float:
    rng = np.random.default_rng(seed)
    is_patient = np.repeat([False, True], PAPER_GROUP_SIZES)
    values = rng.standard_normal((PAPER_PARTICIPANT_COUNT, PAPER_VOXEL_COUNT), np.float32)
    design = DesignMatrix(values, rng.standard_normal((PAPER_PARTICIPANT_COUNT, 2)))
    outer_folds = folds.make_stratified_folds(is_patient, 10, rng)
    predictions = validation.cross_validate_svm(design, is_patient, outer_folds, seed, PAPER_GRID)
    return predictions.compute_metrics().balanced_accuracy


def check_noise(_data_directory: Path, _scratch_directory: Path) -> None:
    """Report the nested cross-validated accuracy on pure noise, which is 0.5 unless information leaks."""
    accuracies = map_parallel(_measure_noise_accuracy, range(12))
    print(f"12 cohorts of pure noise: {np.mean(accuracies):.3f} ({min(accuracies):.2f} to {max(accuracies):.2f})")


CHECKS = {
    "template": check_template,
    "nulls": check_nulls,
    "variances": check_variances,
    "lesions": check_lesions,
    "noise": check_noise,
}

if __name__ == "__main__":
    run_checks(__doc__)
