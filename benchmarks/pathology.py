"""Accuracy of the T1w stage on real heads with simulated atrophy, lesions, implants and image damage."""

from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.anatomy import get_region_values, measure_regions
from benchmarks.common import map_parallel, run_checks, starmap_parallel
from benchmarks.datasets import find_t1w_paths, list_ixi_scans, read_reference_labels
from bids_app.core.atlases import labels
from bids_app.core.atlases.regions import LESION_REGION, MAIN_LABELS, SIDES, STAGING_REGIONS
from bids_app.core.errors import DataError
from bids_app.core.imaging.affine import make_rotation
from bids_app.core.imaging.morphology import dilate_mask, erode_mask
from bids_app.core.imaging.volume import Volume
from bids_app.dataset.images import read_volume
from bids_app.participant.anat.pipeline import AnatomyResult, process_t1w
from bids_app.participant.anat.tissues import CSF, WHITE
from simulators import t1w_damage
from simulators.artefacts import apply_head_motion
from simulators.volume_change import simulate_volume_change

_NUCLEI = ["thalamus", "pallidum", "striatum", "putamen", "caudate", "ventral_dc"]
_WHITE_MATTER_LABEL_IDS = [*labels.CEREBRAL_WHITE, *range(81, 89)]  # IXI's reference labels divide it by lobe
_IXI_CSF_LABEL_ID = 1


def _measure_ixi_tiv_change(data_directory: Path, scan_path: Path) -> dict[float, float]:
    """Shrink the brain inside the reference labels, and return the relative change in TIV by fraction lost."""
    scan = read_volume(scan_path)
    reference_labels = read_reference_labels(data_directory, scan_path)
    csf_intensity = np.percentile(scan.data[reference_labels == _IXI_CSF_LABEL_ID], 35)
    csf_image = csf_intensity * np.random.default_rng(0).normal(1, 0.1, reference_labels.shape)
    centre = scan.with_data(reference_labels == labels.BRAINSTEM).compute_centroid()
    baseline_tiv = measure_regions(scan)["tiv"]
    changes = {}
    for loss in (0.05, 0.12):
        atrophied_scan = t1w_damage.simulate_global_atrophy(scan, reference_labels > 0, csf_image, centre, 1 - loss)
        changes[loss] = measure_regions(atrophied_scan)["tiv"] / baseline_tiv - 1
    return changes


def _measure_unlabelled_tiv_change(scan_path: Path) -> float:
    """Shrink the brain inside parkscan's own mask by 12%, leaving the dura, and return the relative change in TIV."""
    scan = read_volume(scan_path)
    baseline = process_t1w(scan)
    tissue_fractions = baseline.tissue_fractions.embed_in_grid(scan.grid).data
    label_ids = baseline.anatomical_labels.embed_in_grid(scan.grid).data
    csf_intensity = np.median(scan.data[np.isin(label_ids, labels.LATERAL_VENTRICLES)])
    csf_image = csf_intensity * np.random.default_rng(0).normal(1, 0.1, label_ids.shape)
    brain_mask = erode_mask(dilate_mask(scan.with_data(tissue_fractions[1:].sum(0) > 0.5), 5), 4.5).data
    centre = scan.with_data(label_ids == labels.BRAINSTEM).compute_centroid()
    atrophied_scan = t1w_damage.simulate_global_atrophy(scan, brain_mask, csf_image, centre, 0.88)
    return measure_regions(atrophied_scan)["tiv"] / get_region_values(baseline)["tiv"] - 1


def check_skull(data_directory: Path, _scratch_directory: Path) -> None:
    """Report how much TIV changes when the brain shrinks inside an unchanged skull."""
    jobs = [(data_directory, path) for path in list_ixi_scans(data_directory)]
    change = 100 * pd.DataFrame(starmap_parallel(_measure_ixi_tiv_change, jobs))
    print("change in TIV in %, by fraction of the brain lost\n", change.agg(["mean", "min", "max"]).round(2))
    participant_labels = ("aomic", "artery", "mprage", "forrest")
    changes = map_parallel(_measure_unlabelled_tiv_change, find_t1w_paths(data_directory, *participant_labels))
    print(dict(zip(participant_labels, np.round(changes, 3).tolist(), strict=True)))


def _measure_lesion_effect(data_directory: Path, scan_path: Path, radius_mm: float, signal_loss: float) -> pd.Series:
    scan = read_volume(scan_path)
    reference_labels = read_reference_labels(data_directory, scan_path)
    lesion_mask = t1w_damage.make_periventricular_mask(
        scan.with_data(np.isin(reference_labels, labels.LATERAL_VENTRICLES)),
        np.isin(reference_labels, _WHITE_MATTER_LABEL_IDS),
        reference_labels >= labels.FIRST_CORTICAL_LABEL,
        radius_mm,
    )
    before = measure_regions(scan)
    after = measure_regions(t1w_damage.add_lesions(scan, lesion_mask, signal_loss))
    simulated_volume = lesion_mask.sum() * scan.grid.voxel_volume
    lesion_load = {
        "simulated mL": simulated_volume / 1e3,
        "baseline mL": before[LESION_REGION] / 1e3,
        "measured / simulated": (after - before)[LESION_REGION] / simulated_volume,
    }
    change = (after / before - 1)[[*_NUCLEI, "lateral_ventricle", "hippocampus", "cingulate", "frontal"]] * 100
    return pd.concat([pd.Series(lesion_load), change])


def check_lesions(data_directory: Path, _scratch_directory: Path) -> None:
    """Report the recovered volume of simulated periventricular lesions, and their effect on other volumes in %."""
    severities = [(4.9, 0.25), (6.9, 0.32), (8.9, 0.22), (4.9, 0.3)] * 2 + [(3, 0.3), (4.9, 0.4)]
    cases = [
        *zip(list_ixi_scans(data_directory, start=6), severities, strict=True),
        *zip(find_t1w_paths(data_directory, "1002", "1113", "1125"), severities[:3], strict=True),
    ]
    jobs = [(data_directory, path, *severity) for path, severity in cases]
    print(pd.DataFrame(starmap_parallel(_measure_lesion_effect, jobs)).round(2).to_string())


def _measure_regional_atrophy(scan_path: Path, loss_by_region: dict[str, float]) -> list[dict[str, object]]:
    scan = read_volume(scan_path)
    baseline = process_t1w(scan)
    baseline_values = get_region_values(baseline)
    main_labels = baseline.main_labels
    rows = []
    for region, loss in loss_by_region.items():
        region_mask = np.isin(main_labels.data, [MAIN_LABELS[f"{region}_{side}"] for side in SIDES])
        box = main_labels.grid.compute_bounding_box(main_labels.with_data(region_mask).find_nonzero_points(), 30)
        region_fraction = main_labels.with_data(region_mask.astype(np.float32)).crop(box)
        surrounding_csf = baseline.tissue_fractions.data[CSF][box] * (1 - region_fraction.data)
        atrophied_scan, volume_ratio = simulate_volume_change(scan, region_fraction, surrounding_csf, 1 - loss)
        change = measure_regions(atrophied_scan) / baseline_values - 1
        other_changes = change[list(STAGING_REGIONS)].drop([region, "striatum", "ventral_dc"], errors="ignore").abs()
        rows.append(
            {
                "region": region,
                "true_loss": 1 - volume_ratio,
                "measured_loss": -change[region],
                "other_change": other_changes.median(),
                "thalamus_change": abs(change["thalamus"]),
            }
        )
    return rows


def _print_recovery_slopes(jobs: list[tuple[Path, dict[str, float]]]) -> None:
    """Print, by region, the slope through the origin of measured against simulated loss."""
    table = pd.DataFrame([row for rows in starmap_parallel(_measure_regional_atrophy, jobs) for row in rows])
    for region, rows in table.groupby("region"):
        true_loss = rows["true_loss"]
        recovery = rows["measured_loss"] / true_loss
        print(
            f"{region}: slope {true_loss @ rows['measured_loss'] / (true_loss @ true_loss):.3f}, "
            f"from {recovery.min():.2f} to {recovery.max():.2f}; other volumes change by a median of "
            f"{rows['other_change'].median():.2%}, the thalamus by {rows['thalamus_change'].median():.2%}"
        )


def check_atrophy(data_directory: Path, _scratch_directory: Path) -> None:
    """Report the recovery of subcortical atrophy. The sizes of the losses rotate from head to head."""
    participant_labels = ("aomic", "artery", "1116", "1125", "0013", "0033")
    regions = ("midbrain", "pons", "thalamus", "putamen", "scp")
    jobs = [
        (path, dict(zip(regions, np.roll([0.1, 0.2, 0.3, 0.4] * 2, index).tolist(), strict=False)))
        for index, path in enumerate(find_t1w_paths(data_directory, *participant_labels))
    ]
    _print_recovery_slopes(jobs)


def check_cortex(data_directory: Path, _scratch_directory: Path) -> None:
    """Report the recovery of a loss of frontal or parietal cortex."""
    paths = find_t1w_paths(data_directory, "aomic", "1125", "0013", "0033")
    losses = (0.1, 0.2, 0.3, 0.4)
    _print_recovery_slopes(
        [(path, {"frontal": losses[index], "parietal": losses[index - 2]}) for index, path in enumerate(paths)]
    )


def _measure_ventricle_enlargement(scan_path: Path) -> dict[str, float]:
    scan = read_volume(scan_path)
    baseline = process_t1w(scan)
    ventricle_mask = np.isin(baseline.anatomical_labels.data, labels.LATERAL_VENTRICLES)
    ventricles = baseline.anatomical_labels.with_data(ventricle_mask.astype(np.float32))
    white_fraction = baseline.tissue_fractions.data[WHITE]
    enlarged_scan, true_ratio = simulate_volume_change(scan, ventricles, white_fraction, 3, radius_mm=20)
    ratios = measure_regions(enlarged_scan) / get_region_values(baseline)
    return {
        "true ratio": true_ratio,
        "measured ratio": ratios["lateral_ventricle"],
        "TIV ratio": ratios["tiv"],
        "other change": (ratios[list(STAGING_REGIONS)] - 1).abs().median(),
    }


def check_ventricles(data_directory: Path, _scratch_directory: Path) -> None:
    """Report the recovery of a threefold enlargement of the lateral ventricles."""
    table = pd.DataFrame(map_parallel(_measure_ventricle_enlargement, list_ixi_scans(data_directory)))
    print(table.agg(["mean", "min", "max"]).round(3))


def _make_damaged_scans(scan: Volume, baseline: AnatomyResult) -> dict[str, Volume]:
    brain_mask = baseline.tissue_fractions.embed_in_grid(scan.grid).data[1:].sum(0) > 0.5
    brain_p90 = float(np.percentile(scan.data[brain_mask], 90))

    def add_leads(x: float, y: float, z: float) -> Volume:
        """Add a DBS lead on each side, with its tip at the template coordinates (±x, y, z)."""
        image = scan
        for sign in (-1, 1):
            end_points = np.array([[sign * x, sign * (x + 28)], [y, y + 42], [z, z + 72]], np.float32)
            image = t1w_damage.add_lead(image, *baseline.warp.map_forward(end_points).T)
        return image

    thick_slice_scan = t1w_damage.simulate_thick_slices(scan, 2, 5)
    rotation = make_rotation((15, 5, 0), baseline.intracranial_mask.compute_centroid())
    return {
        "overflow": t1w_damage.simulate_integer_overflow(scan, brain_p90),
        "unsigned overflow": scan.with_data(np.rint(scan.data * 256 / brain_p90) % 256),
        "clipped": scan.with_data(np.minimum(scan.data, 0.9 * brain_p90)),
        "z-scored": scan.with_data((scan.data - scan.data.mean()) / scan.data.std()),
        "defaced to 0.5% of the brain": t1w_damage.zero_beyond_plane(scan, brain_mask, (0, 1, -0.7), 0.005),
        "defaced to 3%": t1w_damage.zero_beyond_plane(scan, brain_mask, (0, 1, -0.7), 0.03),
        "an ear and 1% removed": t1w_damage.zero_beyond_plane(scan, brain_mask, (1, 0, -0.8), 0.01),
        "leads in the subthalamic nuclei": add_leads(11, -14, -9),
        "leads in the pallidum": add_leads(20, -6, -5),
        "3 mm slices": t1w_damage.simulate_thick_slices(scan, 1, 3, order=3),
        "5 mm slices": thick_slice_scan,
        "5 mm slices, rotated": apply_head_motion(thick_slice_scan, rotation),
    }


def _describe_outcome(scan: Volume, baseline_values: pd.Series) -> str:
    try:
        values = measure_regions(scan)
    except DataError as error:
        return f"failed: {error}"
    change = (values / baseline_values - 1).abs().drop(LESION_REGION).filter(regex="(?<!_left)(?<!_right)$")
    missing_regions = ", ".join(change.index[change.isna()]) or "none"
    return f"change median {change.median():.1%}, max {change.max():.1%} ({change.idxmax()}); n/a: {missing_regions}"


def check_damaged_scans(data_directory: Path, _scratch_directory: Path) -> None:
    """Report whether each damaged scan is rejected and, if not, how much its bilateral measures change."""
    for path in (list_ixi_scans(data_directory)[1], *find_t1w_paths(data_directory, "artery")):
        scan = read_volume(path).as_ras()
        baseline = process_t1w(scan)
        cases = _make_damaged_scans(scan, baseline)
        outcomes = starmap_parallel(_describe_outcome, [(case, get_region_values(baseline)) for case in cases.values()])
        for name, outcome in zip(cases, outcomes, strict=True):
            print(f"{path.name} {name}: {outcome}")


CHECKS = {
    "skull": check_skull,
    "lesions": check_lesions,
    "atrophy": check_atrophy,
    "cortex": check_cortex,
    "ventricles": check_ventricles,
    "damaged_scans": check_damaged_scans,
}

if __name__ == "__main__":
    run_checks(__doc__)
