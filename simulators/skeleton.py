"""Simulated FA on a part of the template's white-matter skeleton, with or without a lesion."""

from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy import stats

from bids_app.core.atlases import pack
from bids_app.core.imaging.filters import smooth_volume
from bids_app.group.analyses.voxelwise.bootstrap import resample_within_sites
from bids_app.group.analyses.voxelwise.inference import run_tfce_test
from bids_app.group.features.clusters import ClusterFinder
from bids_app.group.features.skeleton import Skeleton, build_white_matter_skeleton
from bids_app.learn.model import BinaryClassifier
from bids_app.learn.search import HyperparameterGrid
from bids_app.stats.adjustment import DesignMatrix
from bids_app.stats.metrics import ALPHA

# The classifier of the paper that the skeleton-svm protocol follows.
PAPER_GRID = HyperparameterGrid.from_names("relieff", "rbf", inner_folds=10)

_LESION_EFFECT_SDS = np.float32(1.2)
_NOISE_POOL_SIZE = 1000  # cohorts sample their noise from a pool, since smoothing costs more than the test


def crop_skeleton(skeleton: Skeleton, centre: tuple[float, float, float], voxel_count: int) -> Skeleton:
    """Return the `voxel_count` voxels of `skeleton` that are nearest to `centre`, in world coordinates."""
    distances = np.linalg.norm(skeleton.mask.find_nonzero_points().T - centre, axis=1)
    keep_mask = np.argsort(np.argsort(distances)) < voxel_count
    return Skeleton(
        skeleton.mask.with_data(skeleton.to_volume(keep_mask).data > 0),
        skeleton.normal_indices[keep_mask],
        skeleton.search_step_counts[:, keep_mask],
    )


@cache
def crop_template_skeleton(centre: tuple[float, float, float], voxel_count: int) -> Skeleton:
    """Apply `crop_skeleton` to the skeleton of the FA template."""
    return crop_skeleton(build_white_matter_skeleton(pack.load_fa_template()), centre, voxel_count)


def draw_smooth_noise(skeleton: Skeleton, sample_count: int, rng: np.random.Generator) -> np.ndarray:
    """Draw noise of shape (sample, voxel) that has unit variance and is correlated over about 3 mm."""
    mask = skeleton.mask.crop(skeleton.mask.grid.compute_bounding_box(skeleton.mask.find_nonzero_points(), 3))
    fields = (mask.with_data(rng.standard_normal(mask.data.shape, np.float32)) for _ in range(sample_count))
    noise = np.array([smooth_volume(field, 1.3).data[mask.data] for field in fields])
    return noise / noise.std()


@dataclass(frozen=True)
class CohortScenario:
    """A cohort whose groups differ in age, which affects the values, and in mean only by `effect_sds`."""

    control_count: int
    patient_count: int
    sd_ratio: float = 1  # of the patients' noise to the controls'
    log_sd: float = 0  # of log-normal noise: 0.5 gives a skewness of 1.75, and 0 normal noise
    site_count: int = 1
    effect_sds: float = 0  # the patients' loss in the first tenth of the voxels

    def draw(self, noise_pool: np.ndarray, rng: np.random.Generator) -> tuple[DesignMatrix, np.ndarray, np.ndarray]:
        """Return a design, its patient mask and its sites. `noise_pool` has many rows from `draw_smooth_noise`."""
        is_patient = np.repeat([False, True], (self.control_count, self.patient_count))
        age = rng.standard_normal(len(is_patient)) + 0.7 * is_patient
        sites = rng.permutation(len(is_patient)) % self.site_count
        covariates = np.column_stack([age, age**2, np.eye(self.site_count)[sites, 1:]])
        noise = rng.choice(noise_pool, len(is_patient), replace=False)
        if self.log_sd:
            distribution = stats.lognorm(self.log_sd)
            noise = (np.exp(self.log_sd * noise) - distribution.mean()) / distribution.std()
        noise[is_patient] *= self.sd_ratio
        noise[is_patient, : noise.shape[1] // 10] -= self.effect_sds
        values = noise + covariates @ rng.choice(noise_pool, covariates.shape[1])
        return DesignMatrix(values.astype(np.float32), covariates), is_patient, sites


def measure_finding_rate(scenario: CohortScenario, cohort_count: int, voxel_count: int, seed: int) -> float:
    """Return the fraction of cohorts in which TBSS has a finding. With 20 resamples, the nominal rate is 1/21."""
    rng = np.random.default_rng(seed)
    skeleton = crop_template_skeleton((20, -20, 20), voxel_count)
    adjacency = skeleton.build_adjacency()
    noise_pool = draw_smooth_noise(skeleton, _NOISE_POOL_SIZE, rng)
    noise_pool -= noise_pool.mean(0)
    finding_count = 0
    for _ in range(cohort_count):
        design, is_patient, sites = scenario.draw(noise_pool, rng)
        contrast = run_tfce_test(design, is_patient, resample_within_sites(sites, 20, rng), adjacency)
        finding_count += bool(contrast.p_fwe.min() < ALPHA)
    return finding_count / cohort_count


def measure_lesion_detection(
    tract_name: str, seed: int, voxel_count: int = 200_000, permutation_count: int = 199
) -> dict[str, object]:
    """Lower FA by 1.2 SDs in one JHU tract of 25 of 50 participants, and locate the lesion by TBSS and by the SVM.

    Returns
    -------
    dict
        `tract` is `tract_name`. `sensitivity` is the fraction of the lesion that is significant, and
        `false_discovery_rate` the fraction of the significant voxels that lie outside it. `tbss_region` and
        `svm_region` name the first cluster of significant voxels and of selected voxels.
    """
    tract_mask = pack.load_atlas("JHU").make_mask(tract_name)
    rng = np.random.default_rng(seed)
    is_patient = np.repeat([False, True], 25)
    skeleton = crop_template_skeleton(tuple(tract_mask.compute_centroid()), voxel_count)
    lesion_mask = tract_mask.data[skeleton.mask.data]
    values = draw_smooth_noise(skeleton, 50, rng) - _LESION_EFFECT_SDS * np.outer(is_patient, lesion_mask)
    design = DesignMatrix(values, np.empty((50, 0)))

    finder = ClusterFinder(skeleton)
    resamples = resample_within_sites(np.zeros(50), permutation_count, rng)
    contrast = run_tfce_test(design, is_patient, resamples, finder.adjacency)
    is_significant = contrast.p_fwe < ALPHA
    selection_map = np.zeros(len(skeleton))
    selection_map[BinaryClassifier.fit(design, is_patient, rng, PAPER_GRID).get_selected_input_columns()] = 1
    return {
        "tract": tract_name,
        "sensitivity": is_significant[lesion_mask].mean(),
        "false_discovery_rate": 1 - lesion_mask[is_significant].mean(),
        "tbss_region": finder.build_table(-contrast.tfce_scores * is_significant)["region"].iloc[0],
        "svm_region": finder.build_table(selection_map, 20)["region"].iloc[0],
    }
