"""Accuracy of the T1w stage: against reference labels, on rescans and phantoms, and on corrupted scans."""

from pathlib import Path

import numpy as np
import pandas as pd
from scipy import stats

from benchmarks.common import map_parallel, read_tsv, run_checks, run_parkscan, starmap_parallel
from benchmarks.datasets import SIEMENS_T1W, list_ixi_scans, read_reference_labels
from bids_app.core.atlases import pack
from bids_app.core.atlases.regions import LESION_REGION, STAGING_REGIONS
from bids_app.core.errors import DataError
from bids_app.core.imaging.affine import make_rotation
from bids_app.core.imaging.volume import Volume, make_translation
from bids_app.dataset.images import read_volume
from bids_app.participant.anat.pipeline import AnatomyResult, process_t1w
from bids_app.participant.anat.thickness import cast_thickness_rays
from bids_app.participant.anat.tissues import WHITE, TissueModel
from bids_app.simulate.artefacts import add_rician_noise, draw_random_pose, simulate_bias_field
from simulators.artefacts import add_motion_blur, apply_head_motion
from simulators.phantoms import make_cortex_phantom

# Neuromorphometrics label IDs.
STRUCTURE_LABEL_IDS = {
    "brainstem": (35,),
    "ventral DC": (61, 62),
    "thalamus": (59, 60),
    "caudate": (36, 37),
    "putamen": (57, 58),
    "pallidum": (55, 56),
    "hippocampus": (47, 48),
    "amygdala": (31, 32),
    "lateral ventricle": (51, 52),
    "cerebellar cortex": (38, 39),
}


def get_region_values(anatomy: AnatomyResult) -> pd.Series:
    """Return the measures of the `parkscan` atlas, by region."""
    return pd.Series({measure.region: measure.value for measure in anatomy.measures if measure.atlas == "parkscan"})


def measure_regions(scan: Volume) -> pd.Series:
    """Run the T1w stage on `scan`, and return the measures of the `parkscan` atlas by region."""
    return get_region_values(process_t1w(scan))


def compute_tissue_intensity(scan: Volume, anatomy: AnatomyResult, tissue: int) -> float:
    """Return the median of `scan` over the voxels whose fraction of the tissue class `tissue` exceeds 0.99."""
    return np.median(scan.data[anatomy.tissue_fractions.embed_in_grid(scan.grid).data[tissue] > 0.99])


def compute_dice(first_mask: np.ndarray, second_mask: np.ndarray) -> float:
    return 2 * (first_mask & second_mask).sum() / (first_mask.sum() + second_mask.sum())


def _summarise_agreement(rows: pd.DataFrame) -> pd.Series:
    return pd.Series(
        {
            "dice": rows["dice"].mean(),
            "volume r": rows["volume"].corr(rows["reference_volume"]),
            "volume error": rows["volume"].sum() / rows["reference_volume"].sum() - 1,
        }
    )


def _compare_with_reference_labels(data_directory: Path, scratch_directory: Path, dataset_name: str) -> pd.DataFrame:
    """Process a dataset, print the agreement with its reference labels, and return the measures of each scan."""
    run_parkscan(data_directory / dataset_name, scratch_directory / dataset_name, "participant")
    region_names = pack.load_atlas("Neuromorphometrics").region_names
    rows = []
    measures_by_scan = {}
    for scan_path in sorted((data_directory / dataset_name).rglob("*_T1w.nii.gz")):
        stem = str(scratch_directory / scan_path.relative_to(data_directory)).removesuffix("_T1w.nii.gz")
        labels = read_volume(Path(f"{stem}_atlas-Neuromorphometrics_dseg.nii.gz"))
        reference_labels = read_reference_labels(data_directory, scan_path)
        voxel_volume = labels.grid.voxel_volume
        measures = read_tsv(Path(f"{stem}_desc-morphometry_stats.tsv"))
        volumes = measures.query("atlas == 'Neuromorphometrics'").set_index("region")["value"]
        main_measures = measures.query("atlas == 'parkscan' or region == 'mrpi'").set_index("region")["value"]
        reference_tiv = np.count_nonzero(reference_labels) * voxel_volume
        measures_by_scan[Path(stem).name] = dict(main_measures, reference_tiv=reference_tiv)
        for structure, label_ids in STRUCTURE_LABEL_IDS.items():
            reference_mask = np.isin(reference_labels, label_ids)
            dice = compute_dice(np.isin(labels.data, label_ids), reference_mask)
            volume = sum(volumes[region_names[label_id]] for label_id in label_ids)
            rows.append((stem, structure, dice, volume, reference_mask.sum() * voxel_volume))
    table = pd.DataFrame(rows, columns=["scan", "structure", "dice", "volume", "reference_volume"])
    summary = table.groupby("structure", sort=False).apply(_summarise_agreement)
    summary.loc["mean"] = summary.mean()
    print(summary.round(4), f"\nlowest mean Dice of a scan {table.groupby('scan')['dice'].mean().min():.3f}")
    return pd.DataFrame(measures_by_scan).T


def check_ixi(data_directory: Path, scratch_directory: Path) -> None:
    """Compare with the DLMUSE labels of IXI, and report how TIV error, thickness and lesions vary with age."""
    participants = read_tsv(data_directory / "ixi/participants.tsv").set_index("participant_id")
    table = _compare_with_reference_labels(data_directory, scratch_directory, "ixi").join(participants)
    table["error"] = 100 * (table["tiv"] / table["reference_tiv"] - 1)
    complete_rows = table.dropna(subset=["age", "error"])
    trend = stats.linregress(complete_rows["age"] / 10, complete_rows["error"])
    print(f"TIV r {table['tiv'].corr(table['reference_tiv']):.3f}, error {table['error'].mean():+.1f}%")
    print(f"trend {trend.slope:+.2f} ± {trend.stderr:.2f}% per decade (r {trend.rvalue:.2f}, p {trend.pvalue:.2f})")
    print(f"thickness {table['cortex'].mean():.2f} mm, r with age {table['cortex'].corr(table['age']):.2f}")
    print("lesions in mm³\n", table.groupby("group")[LESION_REGION].describe().round())
    missing_counts = table[["tiv", *STAGING_REGIONS]].isna().sum()
    print("n/a:", missing_counts[missing_counts > 0].to_dict())


def check_raters(data_directory: Path, scratch_directory: Path) -> None:
    """Compare with the labels of human raters, and report the differences between real rescans."""
    scans = _compare_with_reference_labels(data_directory, scratch_directory, "manual")
    print(f"midbrain {scans['midbrain'].mean():.0f} mm³, MRPI {scans['mrpi'].mean():.1f}")
    print("lesions in mm³", scans[LESION_REGION].round().tolist())
    for rescan_name in scans.index[scans.index.str.endswith("ses-2")]:
        change = (scans.loc[rescan_name] / scans.loc[rescan_name.replace("ses-2", "ses-1")] - 1).abs()
        volume_change = change[list(STAGING_REGIONS)]
        largest = volume_change.nlargest(3).round(3).to_dict()
        print(f"{rescan_name}: median {volume_change.median():.2%}, largest {largest}; MRPI {change['mrpi']:.1%}")


def check_oasis(data_directory: Path, scratch_directory: Path) -> None:
    """Report the differences in % between two real scans of one sitting, in elderly participants."""
    run_parkscan(data_directory / "oasis", scratch_directory / "oasis", "participant")
    differences = {}
    for rescan_path in sorted(scratch_directory.glob("oasis/sub-*/ses-2/anat/*_desc-morphometry_stats.tsv")):
        first, second = (
            read_tsv(Path(str(rescan_path).replace("ses-2", session)))
            .query("atlas in ('parkscan', 'planimetry') and not region.str.contains('_left|_right')")
            .set_index(["measure", "region"])["value"]
            for session in ("ses-1", "ses-2")
        )
        differences[rescan_path.parts[-4]] = 200 * (second - first) / (second + first)
    table = pd.DataFrame(differences)
    print(table.assign(rms=np.sqrt((table**2).mean(axis=1, skipna=False))).round(2).to_string())
    staging_differences = table.loc["volume"].loc[list(STAGING_REGIONS)].abs()
    print(f"median absolute difference of the staging volumes {np.median(staging_differences):.2f}%")


def _measure_retest_change(scan_path: Path) -> pd.Series:
    scan = read_volume(scan_path)
    rng = np.random.default_rng(list(scan_path.name.encode()))
    baseline = process_t1w(scan)
    noise_sd = 0.025 * compute_tissue_intensity(scan, baseline, WHITE)
    moved_scan = apply_head_motion(scan, draw_random_pose(rng, 15, 3, baseline.intracranial_mask.compute_centroid()))
    biased_data = moved_scan.data * simulate_bias_field(scan.grid, rng, 0.12)
    rescan = scan.with_data(add_rician_noise(biased_data, noise_sd, rng))
    return (measure_regions(rescan) / get_region_values(baseline) - 1)[list(STAGING_REGIONS)]


def check_retest(data_directory: Path, _scratch_directory: Path) -> None:
    """Report the change in volumes after a simulated rescan with a new pose, bias field and noise."""
    change = pd.DataFrame(map_parallel(_measure_retest_change, list_ixi_scans(data_directory))).abs() * 100
    print(change.median().round(2).to_dict())
    print(f"median change {np.median(change):.2f}%; largest median of a scan {change.median(axis=1).max():.2f}%")


def check_thickness_phantoms(_data_directory: Path, _scratch_directory: Path) -> None:
    """Report the error of cortical thickness on noisy phantoms of known thickness."""
    rng = np.random.default_rng(0)
    intensities = (0.25, 0.65, 1.0)  # CSF, grey matter, white matter
    model = TissueModel(*intensities)
    mean_errors = []
    for thickness_mm in (1.5, 2, 2.5, 3, 3.5, 4):
        phantom = make_cortex_phantom(thickness_mm, (0, 1, 0, 2), tuple(rng.uniform(-40, 40, 3)))
        image = add_rician_noise(np.tensordot(np.float32(intensities), phantom.data, 1), 0.03, rng)
        _, grey, white = model.compute_fractions(image, np.float32([1, 1, 0])[:, None].repeat(image.size, 1))
        rays = cast_thickness_rays(phantom.with_data(white), grey + white, np.ones(image.shape, bool))
        errors = rays.to_volume(phantom).data[phantom.data[1] > 0.5] - thickness_mm
        mean_errors.append(np.abs(errors).mean())
        print(f"{thickness_mm} mm: bias {errors.mean():+.3f}, mean absolute error {mean_errors[-1]:.3f}")
    print(f"mean absolute error {np.mean(mean_errors):.3f} mm")


def _measure_quality_with_motion(scan_path: Path, motion_mm: float) -> dict[str, object]:
    scan = read_volume(scan_path)
    if motion_mm:
        scan = add_motion_blur(scan, np.random.default_rng(0), motion_mm)
    return {"scan": scan_path.name, "mm": motion_mm} | process_t1w(scan).quality_metrics


def check_smoothness(data_directory: Path, _scratch_directory: Path) -> None:
    """Report the QC metrics of two scans under increasing simulated motion."""
    jobs = [(path, motion_mm) for path in list_ixi_scans(data_directory)[:2] for motion_mm in (0, 0.5, 1, 2, 3)]
    print(pd.DataFrame(starmap_parallel(_measure_quality_with_motion, jobs)).round(2).to_string())


def _make_corrupted_scans(scan: Volume, baseline: AnatomyResult) -> dict[str, Volume]:
    """Return copies of the RAS-oriented `scan` with a wrong header, missing parts or wrong intensities, by name."""
    rng = np.random.default_rng(0)
    centre = baseline.intracranial_mask.compute_centroid()
    x, _, z = scan.grid.compute_points()
    brain_mask = baseline.intracranial_mask.embed_in_grid(scan.grid).data
    z_flip = make_translation(centre) @ np.diag([1, 1, -1, 1]) @ make_translation(-centre)
    half_turn = make_rotation((0, 0, 180), centre)
    distant_tilt = make_translation(np.full(3, 300.0)) @ make_rotation((20, 20, 20), centre)
    first_slice = int(np.flatnonzero(brain_mask.any((0, 1)))[0]) + int(25 / scan.grid.zooms[2])
    stripped_data = scan.data * brain_mask
    inverted_data = 1.5 * np.median(scan.data[brain_mask]) - scan.data
    background_mask = scan.data < 0.04 * scan.data.max()
    brain_p95 = np.percentile(scan.data[brain_mask], 95)
    return {
        "header flipped in z": Volume(scan.data, z_flip @ scan.affine),
        "header rotated 180° about y": Volume(scan.data, make_rotation((0, 180, 0), centre) @ scan.affine),
        "header rotated 180° about z": Volume(scan.data, half_turn @ scan.affine),
        "header rotated 90° about x": Volume(scan.data, make_rotation((90, 0, 0), centre) @ scan.affine),
        "tilted 35°, distant origin": Volume(scan.data, distant_tilt @ scan.affine),
        "noise": scan.with_data(add_rician_noise(np.zeros_like(scan.data), 100, rng)),
        "left half empty": scan.with_data(scan.data * (x > centre[0])),
        "top half empty": scan.with_data(scan.data * (z < centre[2])),
        "oblique half empty": scan.with_data(scan.data * (x + z < centre[0] + centre[2] + 20)),
        "left half noise": scan.with_data(np.where(x > centre[0], scan.data, add_rician_noise(0 * x, 3, rng))),
        "lowest 25 mm cropped": scan.crop((slice(0, x.shape[0]), slice(0, x.shape[1]), slice(first_slice, x.shape[2]))),
        "inverted contrast": scan.with_data(np.where(brain_mask, inverted_data, scan.data)),
        "skull-stripped": scan.with_data(stripped_data),
        "stripped, flipped in z": Volume(stripped_data, z_flip @ scan.affine),
        "stripped, rotated 180° about z": Volume(stripped_data, half_turn @ scan.affine),
        "stripped, inverted": scan.with_data(brain_mask * inverted_data),
        "strong bias field": scan.with_data(scan.data * simulate_bias_field(scan.grid, rng, 0.35)),
        "noisy background": scan.with_data(np.where(background_mask, rng.random(x.shape, "f4") * brain_p95, scan.data)),
    }


def _describe_outcome(scan: Volume, baseline_values: pd.Series) -> str:
    try:
        anatomy = process_t1w(scan)
    except DataError as error:
        return f"failed: {error}"
    change = (get_region_values(anatomy) / baseline_values - 1).abs()[["tiv", *STAGING_REGIONS]]
    return (
        f"fits {anatomy.quality_metrics['head_fit']:.2f} {anatomy.quality_metrics['template_fit']:.2f}; "
        f"change median {change.median():.1%}, maximum {change.max():.1%}; n/a {list(change.index[change.isna()])}"
    )


def check_bad_scans(data_directory: Path, _scratch_directory: Path) -> None:
    """Report whether each corrupted scan is rejected and, if not, how much its volumes change."""
    for path in (list_ixi_scans(data_directory)[0], data_directory / SIEMENS_T1W):
        scan = read_volume(path).as_ras()
        baseline = process_t1w(scan)
        cases = _make_corrupted_scans(scan, baseline)
        outcomes = starmap_parallel(_describe_outcome, [(case, get_region_values(baseline)) for case in cases.values()])
        for name, outcome in zip(cases, outcomes, strict=True):
            print(f"{path.name} {name}: {outcome}")


CHECKS = {
    "ixi": check_ixi,
    "raters": check_raters,
    "oasis": check_oasis,
    "retest": check_retest,
    "thickness_phantoms": check_thickness_phantoms,
    "smoothness": check_smoothness,
    "bad_scans": check_bad_scans,
}

if __name__ == "__main__":
    run_checks(__doc__)
