"""Sensitivity, false-positive rate and speed of VBM, on real maps.

The first 20 young and 20 older participants of IXI are processed into SCRATCH/ixi, unless they are already there.
"""

from dataclasses import dataclass
from functools import cache
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
from scipy import stats

from benchmarks.common import measure_cpu_time, print_speedup, read_tsv, run_checks, run_parkscan
from bids_app.core.atlases import pack
from bids_app.core.atlases.regions import make_template_region_mask
from bids_app.core.imaging.sampling import sample_nearest
from bids_app.core.imaging.volume import Volume
from bids_app.dataset.participant_derivatives import ParticipantDerivatives
from bids_app.group.analyses.voxelwise.bootstrap import resample_within_sites
from bids_app.group.analyses.voxelwise.inference import VOLUME_EXTENT_EXPONENT, VoxelwiseContrast, run_tfce_test
from bids_app.group.features import smoothed
from bids_app.group.features.clusters import GREY_MATTER_ATLASES, ClusterFinder
from bids_app.group.features.voxel_set import VoxelSet
from bids_app.stats.adjustment import DesignMatrix
from bids_app.stats.least_squares import compute_covariate_basis
from bids_app.stats.metrics import ALPHA
from bids_app.stats.variables import add_age_squared, encode_variables

_FWHM_MM = 8
_NULL_COHORT_COUNT = 600
_NULL_RESAMPLE_COUNT = 20  # the nominal rate is then 1/21, and cohorts add more precision than resamples do


@dataclass(frozen=True, eq=False)
class _IxiCohort:
    participants: pd.DataFrame  # indexed by visit
    derivatives: ParticipantDerivatives

    @property
    def covariates(self) -> np.ndarray:
        return encode_variables(add_age_squared(self.participants[["age", "sex", "tiv"]])).to_numpy()

    def load_maps(self, measure: str, factors: list[np.ndarray | float] | None = None) -> tuple[np.ndarray, VoxelSet]:
        """Multiply each participant's map by its entry in `factors`, and smooth and mask the maps as VBM does."""
        images = self.derivatives.iter_standard_maps("anat", measure, self.participants.index)
        pairs = zip(images, factors or [1] * len(self.participants), strict=True)
        values = np.array(
            [smoothed.compute_smoothed_vector(image * factor, measure, _FWHM_MM) for image, factor in pairs]
        )
        is_testable = smoothed.select_testable_voxels(values, measure)
        voxels = VoxelSet(smoothed.get_downsampled_brain_mask()).select_subset(is_testable)
        return values[:, is_testable].astype(np.float32), voxels


@cache
def _load_cohort(data_directory: Path, scratch_directory: Path) -> _IxiCohort:
    output_directory = scratch_directory / "ixi"
    participants = read_tsv(data_directory / "ixi/participants.tsv").dropna(subset=["group", "age"])
    participants = participants.groupby("group").head(20)
    labels = tuple(participants["participant_id"].str.removeprefix("sub-"))
    if not all((output_directory / f"sub-{label}.html").exists() for label in labels):
        run_parkscan(data_directory / "ixi", output_directory, "participant", "--participant-label", *labels)
    derivatives = ParticipantDerivatives.from_directory(output_directory, labels, ())
    participants = participants.assign(session_id="").set_index(["participant_id", "session_id"])
    tiv = derivatives.read_measure_table("anat", participants.index)["parkscan", "volume", "tiv"]
    return _IxiCohort(participants.assign(tiv=tiv), derivatives)


def _run_vbm(
    values: np.ndarray, covariates: np.ndarray, is_patient: np.ndarray, voxels: VoxelSet, permutation_count: int
) -> VoxelwiseContrast:
    rng = np.random.default_rng(is_patient.astype(int))
    resamples = resample_within_sites(np.zeros(len(values)), permutation_count, rng)
    design = DesignMatrix(values, covariates)
    return run_tfce_test(design, is_patient, resamples, voxels.build_adjacency(), VOLUME_EXTENT_EXPONENT)


def check_ageing(data_directory: Path, scratch_directory: Path) -> None:
    """Run VBM of young against older participants through the command."""
    participant_ids = _load_cohort(data_directory, scratch_directory).participants.index.unique(0)
    options = ["--analyses", "vbm", "--groups", "young", "older", "--covariates", "sex", "tiv"]
    options += ["--participant-label", *participant_ids]
    run_parkscan(data_directory / "ixi", scratch_directory / "ixi", "group", *options)
    print(read_tsv(scratch_directory / "ixi/group/main/vbm/summary.tsv").to_string())


def check_simulated_atrophy(data_directory: Path, scratch_directory: Path) -> None:
    """Remove a quarter of the grey matter or thickness of one left region in a random half, and locate the loss."""
    cohort = _load_cohort(data_directory, scratch_directory)
    rng = np.random.default_rng(0)
    grid_points = pack.OUTPUT_GRID.compute_points()
    for measure, region in (("gm", "thalamus"), ("gm", "hippocampus"), ("gm", "putamen"), ("thickness", "precentral")):
        template_mask = pack.load_t1w_template().with_data(make_template_region_mask(region))
        region_mask = sample_nearest(template_mask, grid_points) & (grid_points[0] < 0)
        is_patient = rng.permutation(len(cohort.participants)) % 2 == 1
        factors = [1 - 0.25 * region_mask if has_atrophy else 1 for has_atrophy in is_patient]
        values, voxels = cohort.load_maps(measure, factors)
        contrast = _run_vbm(values, cohort.covariates, is_patient, voxels, 199)
        is_significant = contrast.p_fwe < ALPHA
        points = voxels.mask.find_nonzero_points()
        is_in_region = sample_nearest(Volume(region_mask, pack.OUTPUT_GRID.affine), points)
        finder = ClusterFinder(voxels, bundled_atlas_names=GREY_MATTER_ATLASES)
        clusters = finder.build_table(-contrast.tfce_scores * is_significant)
        distances_mm = np.linalg.norm(points.T[is_significant, None] - points.T[is_in_region], axis=2).min(1)
        print(
            f"{measure}, left {region}: {is_significant[is_in_region].mean():.0%} of the region is significant; "
            f"{np.mean(distances_mm <= _FWHM_MM):.0%} of the significant voxels are within {_FWHM_MM} mm of it; "
            f"peak inside: {is_in_region[clusters.index[:1]]}; first cluster:",
            *clusters["region"][:1],
        )


def check_nulls(data_directory: Path, scratch_directory: Path) -> None:
    """Report the family-wise error rate on 4,000 adjacent voxels, for labels that are confounded with age."""
    cohort = _load_cohort(data_directory, scratch_directory)
    rng = np.random.default_rng(0)
    values, voxels = cohort.load_maps("gm")
    distances_mm = np.linalg.norm(voxels.mask.find_nonzero_points().T - (30, -10, 0), axis=1)
    keep_mask = stats.rankdata(distances_mm, "ordinal") <= 4000
    values = values[:, keep_mask]
    voxels = voxels.select_subset(keep_mask)
    covariates = cohort.covariates
    basis = compute_covariate_basis(covariates)
    propensity = 0.5 * stats.zscore(cohort.participants["age"].to_numpy())
    residuals = (values - basis @ (basis.T @ values)).astype(np.float32)
    for patient_count, sd_ratio in ((20, 1.0), (12, 1.0), (12, 2.0), (28, 2.0)):
        findings = []
        for _ in range(_NULL_COHORT_COUNT):
            is_patient = stats.rankdata(-propensity - rng.standard_normal(len(propensity))) <= patient_count
            inflated_values = values + np.float32(sd_ratio - 1) * residuals * is_patient[:, None]
            contrast = _run_vbm(inflated_values, covariates, is_patient, voxels, _NULL_RESAMPLE_COUNT)
            findings.append(contrast.p_fwe.min() < ALPHA)
        print(
            f"{patient_count} patients of {len(values)}, with {sd_ratio} times the SD: "
            f"{np.mean(findings):.1%} of {len(findings)} cohorts have a cluster"
        )


def check_speed(data_directory: Path, scratch_directory: Path) -> None:
    """Time a two-sided permutation against nilearn's, on the same maps and covariates, excluding nilearn's start-up."""
    from nilearn.maskers import NiftiMasker
    from nilearn.mass_univariate import permuted_ols

    cohort = _load_cohort(data_directory, scratch_directory)
    values, voxels = cohort.load_maps("gm")
    is_older = (cohort.participants["group"] == "older").to_numpy()
    covariates = stats.zscore(cohort.covariates[:, 1:3])
    masker = NiftiMasker(nib.Nifti1Image(voxels.mask.data.astype(np.uint8), voxels.mask.affine)).fit()

    def run_nilearn(permutation_count: int) -> dict:
        options = {"n_perm": permutation_count, "random_state": 0, "masker": masker, "tfce": True}
        return permuted_ols(is_older[:, None].astype(float), np.nan_to_num(values), covariates, **options)

    _run_vbm(values, covariates, is_older, voxels, 1)
    run_nilearn(1)
    seconds, contrast = measure_cpu_time(lambda: _run_vbm(values, covariates, is_older, voxels, 99))
    short_run_seconds, _ = measure_cpu_time(lambda: run_nilearn(2))
    long_run_seconds, expected = measure_cpu_time(lambda: run_nilearn(22))
    peer_seconds = (long_run_seconds - short_run_seconds) / 20
    print_speedup(f"VBM of {values.shape[1]:,} voxels, per permutation", seconds / 100, "permuted_ols", peer_seconds)
    for name, actual in (("t", contrast.t_values), ("tfce", contrast.tfce_scores)):
        print(f"correlation of the {name} maps {np.corrcoef(expected[name][0], actual)[0, 1]:.4f}")


CHECKS = {
    "ageing": check_ageing,
    "simulated_atrophy": check_simulated_atrophy,
    "nulls": check_nulls,
    "speed": check_speed,
}

if __name__ == "__main__":
    run_checks(__doc__)
