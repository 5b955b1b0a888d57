"""Accuracy of within-participant change, on real rescans with and without simulated atrophy."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import ndimage

from benchmarks.anatomy import compute_tissue_intensity
from benchmarks.common import (
    map_parallel,
    measure_cpu_time,
    read_tsv,
    remove_directory,
    run_checks,
    starmap_parallel,
    time_command,
)
from benchmarks.datasets import find_t1w_paths
from bids_app.core.atlases import labels
from bids_app.core.atlases.regions import STAGING_REGIONS, WHOLE_BRAIN
from bids_app.core.imaging.poisson import build_volume_change_deformation
from bids_app.core.imaging.sampling import sample_volume
from bids_app.core.imaging.volume import Volume, make_translation
from bids_app.dataset.images import read_volume, write_image
from bids_app.participant.anat.pipeline import AnatomyResult, process_t1w
from bids_app.participant.anat.tissues import CSF, GREY, WHITE
from bids_app.participant.longitudinal.alignment import AlignmentFeatures, register_brains
from bids_app.participant.longitudinal.inputs import VisitImages
from bids_app.participant.longitudinal.jobs import remove_change_outputs, update_change_outputs
from bids_app.participant.longitudinal.pipeline import measure_change
from bids_app.participant.longitudinal.regional_change import iter_change_regions
from bids_app.simulate.artefacts import add_rician_noise, draw_random_pose, simulate_bias_field
from bids_app.simulate.deform import compute_source_points
from bids_app.simulate.raw_dataset import write_raw_dataset_description
from simulators import t1w_damage
from simulators.artefacts import apply_head_motion
from simulators.cortical_thinning import compute_erosion_loss, compute_isosurface_loss

_RESCANNED_LABELS = ("1003", "1005")  # the participants of `manual` who have two sessions
_NUCLEUS_SETS = (("midbrain", "putamen"), ("pons", "thalamus"), ("pallidum", "caudate", "medulla"))
_LOBE_SETS = (("frontal", "insula", "occipital"), ("temporal", "parietal", "cingulate"))
_REGION_LABELS = {region: entry for atlas, region, *entry in iter_change_regions() if atlas == "parkscan"}
_REPORTED_REGIONS = list(dict.fromkeys([WHOLE_BRAIN, *STAGING_REGIONS, "putamen", "caudate"]))

type _SimulatedCase = tuple[Volume, pd.Series]  # a scan, and each region's true change in per cent


def _build_alignment_features(anatomy: AnatomyResult) -> AlignmentFeatures:
    images = VisitImages(
        brain=anatomy.brain,
        tissue_fraction=anatomy.tissue_fractions.with_data(anatomy.tissue_fractions.data[1:].sum(0)),
        main_labels=anatomy.main_labels,
        anatomical_labels=anatomy.anatomical_labels,
        skull=anatomy.skull,
        warp=anatomy.warp,
        volumes={(row.atlas, row.region): row.value for row in anatomy.measures if row.measure == "volume"},
        missing_reasons={},
    )
    return AlignmentFeatures(images)


def _measure_percent_change(*visits: AnatomyResult) -> pd.DataFrame:
    """Return `value` and `se` from the first to the last of `visits` in per cent, by region of the `parkscan` atlas."""
    features = {str(index): _build_alignment_features(visit) for index, visit in enumerate(visits)}
    table = measure_change(features, "0").session_changes[str(len(visits) - 1)].table
    return 100 * table.query("atlas == 'parkscan'").set_index("region")[["value", "se"]]


def _read_sessions(data_directory: Path, participant_label: str, dataset_name: str = "manual") -> list[Volume]:
    paths = sorted(data_directory.glob(f"{dataset_name}/sub-{participant_label}/*/anat/*_T1w.nii.gz"))
    return [read_volume(path).as_ras() for path in paths]


def _make_scaling(centre: np.ndarray, volume_ratio: float) -> np.ndarray:
    """Return the isotropic scaling about `centre` that multiplies volumes by `volume_ratio`."""
    return make_translation(centre) @ np.diag([np.cbrt(volume_ratio)] * 3 + [1]) @ make_translation(-centre)


def _get_region_fraction(anatomy: AnatomyResult, region: str) -> np.ndarray:
    image_key, label_ids = _REGION_LABELS[region]
    if region == WHOLE_BRAIN:
        return anatomy.tissue_fractions.data[1:].sum(0)
    label_image = anatomy.main_labels if image_key == "main" else anatomy.anatomical_labels
    return np.isin(label_image.data, label_ids).astype(np.float32)


def _simulate_shrinkage(scan: Volume, anatomy: AnatomyResult, regions: tuple[str, ...], loss: float) -> _SimulatedCase:
    """Shrink `regions` by about the fraction `loss`, while the CSF nearby expands."""
    fraction = np.max([_get_region_fraction(anatomy, region) for region in regions], 0)
    csf_fraction = 1 - _get_region_fraction(anatomy, WHOLE_BRAIN)
    if WHOLE_BRAIN not in regions:
        csf_fraction *= 1 - fraction
    deformation = build_volume_change_deformation(anatomy.brain.with_data(-loss * fraction), csf_fraction)
    source_points = deformation.grid.compute_points() + deformation.data
    ratios = {}
    for region in _REPORTED_REGIONS:
        region_fraction = anatomy.brain.with_data(_get_region_fraction(anatomy, region))
        volume = sample_volume(region_fraction, source_points).sum(dtype=float)
        ratios[region] = volume / region_fraction.data.sum(dtype=float)
    data = sample_volume(scan, compute_source_points(deformation, scan.grid.compute_points()), "cubic", True)
    return scan.with_data(np.maximum(data, 0)), 100 * np.log(pd.Series(ratios))


def _simulate_thinning(
    scan: Volume,
    anatomy: AnatomyResult,
    regions: tuple[str, ...],
    depth_mm: float,
    compute_loss: Callable[[Volume], np.ndarray],
) -> _SimulatedCase:
    """Move the pial surface of `regions` inwards by `depth_mm`."""
    label_image = anatomy.anatomical_labels.data
    is_grey_or_ventricle = ~np.isin(label_image, (0, labels.CSF, *labels.CEREBRAL_WHITE))
    indices = ndimage.distance_transform_edt(~is_grey_or_ventricle, return_distances=False, return_indices=True)
    nearest_labels = label_image[*indices] * anatomy.intracranial_mask.data
    loss = depth_mm * compute_loss(anatomy.brain.with_data(_get_region_fraction(anatomy, WHOLE_BRAIN)))
    losses = {region: loss * np.isin(nearest_labels, _REGION_LABELS[region][1]) for region in regions}
    losses[WHOLE_BRAIN] = np.sum(list(losses.values()), 0)
    fractions = pd.Series(
        {name: lost.sum() / _get_region_fraction(anatomy, name).sum() for name, lost in losses.items()}
    )
    corrected = anatomy.bias_corrected
    cortex_mask = (anatomy.tissue_fractions.data[GREY] > 0.9) & (label_image >= labels.FIRST_CORTICAL_LABEL)
    contrast = np.median(corrected.data[cortex_mask]) - np.median(
        corrected.data[anatomy.tissue_fractions.data[CSF] > 0.95]
    )
    darkening = corrected.with_data(np.minimum(contrast * losses[WHOLE_BRAIN] / np.maximum(corrected.data, 0.01), 1))
    thinned_scan = scan.with_data(scan.data * (1 - darkening.embed_in_grid(scan.grid).data))
    return thinned_scan, 100 * np.log1p(-fractions).reindex(_REPORTED_REGIONS, fill_value=0)


def _iter_simulated_cases(scan: Volume, anatomy: AnatomyResult, index: int) -> Iterator[tuple[str, _SimulatedCase]]:
    """Yield three kinds of loss, whose regions and sizes rotate with `index`."""
    loss = (0.03, 0.06)[index % 2]
    yield "nucleus", _simulate_shrinkage(scan, anatomy, _NUCLEUS_SETS[index % 3], loss)
    yield "brain", _simulate_shrinkage(scan, anatomy, (WHOLE_BRAIN,), loss / 2)
    name, compute_loss = (("isosurface", compute_isosurface_loss), ("erosion", compute_erosion_loss))[index // 2 % 2]
    yield name, _simulate_thinning(scan, anatomy, _LOBE_SETS[index % 2], 2 * loss, compute_loss)


def _evaluate_pair(data_directory: Path, dataset_name: str, label: str, index: int | None) -> pd.DataFrame:
    """Tabulate the change in a real pair and, unless `index` is None, the further change that is simulated in it."""
    first_scan, second_scan = _read_sessions(data_directory, label, dataset_name)
    first, second = process_t1w(first_scan), process_t1w(second_scan)
    null_change = _measure_percent_change(first, second)
    tables = {"none": null_change}
    if index is not None:
        for kind, (scan, true_change) in _iter_simulated_cases(second_scan, second, index):
            change = _measure_percent_change(first, process_t1w(scan))
            tables[kind] = pd.DataFrame({"value": change["value"] - null_change["value"], "true": true_change}).dropna()
    return pd.concat(tables, names=["kind", "region"]).assign(label=label).reset_index()


def _print_null_change(table: pd.DataFrame) -> None:
    null_rows = table.query("kind == 'none'")
    values = null_rows.pivot_table("value", "region", "label").loc[_REPORTED_REGIONS]
    print(values.assign(rms=np.sqrt((values**2).mean(axis=1))).round(2))
    is_covered = null_rows["value"].abs() < 1.96 * null_rows["se"]
    is_staging = null_rows["region"].isin(STAGING_REGIONS)
    for name, mask in {"staging volumes": is_staging, "all rows": null_rows["value"].notna()}.items():
        median = null_rows.loc[mask, "value"].abs().median()
        print(f"{name}: median {median:.2f}%; {is_covered[mask].mean():.1%} within 1.96 se")


def _print_recovery(table: pd.DataFrame) -> None:
    """Print each slope through the origin, and the error of the regions that lose less than 0.3%."""
    for kind, rows in table.dropna(subset="true").groupby("kind"):
        affected = rows[(rows["true"] < -1) | ((rows["region"] == WHOLE_BRAIN) & (rows["true"] < -0.3))]
        slopes = (affected["value"] * affected["true"]).groupby(affected["region"]).sum()
        print(kind, (slopes / (affected["true"] ** 2).groupby(affected["region"]).sum()).round(2).to_dict())
        spared = rows[rows["true"].abs() < 0.3]
        errors = (spared["value"] - spared["true"]).abs()
        worst = errors.groupby(spared["region"]).max()
        print(
            f"  spared: {(errors < 0.3).sum()} of {len(errors)} within 0.3%; {worst[worst >= 0.3].round(2).to_dict()}"
        )


def check_oasis(data_directory: Path, _scratch_directory: Path) -> None:
    """Report the change between the rescans of `oasis`, and the recovery of losses simulated in each second scan."""
    participant_labels = [path.parent.name[4:] for path in sorted(data_directory.glob("oasis/sub-*/ses-2"))]
    jobs = [(data_directory, "oasis", label, index) for index, label in enumerate(participant_labels)]
    table = pd.concat(starmap_parallel(_evaluate_pair, jobs), ignore_index=True)
    _print_null_change(table)
    _print_recovery(table)


def check_rescans(data_directory: Path, _scratch_directory: Path) -> None:
    """Report the change between the skull-stripped rescans of `manual`."""
    jobs = [(data_directory, "manual", label, None) for label in _RESCANNED_LABELS]
    _print_null_change(pd.concat(starmap_parallel(_evaluate_pair, jobs), ignore_index=True))


def _simulate_rescan(scan: Volume, anatomy: AnatomyResult, rng: np.random.Generator, volume_ratio: float) -> Volume:
    """Return `scan` with new noise, bias field and pose, from a scanner that multiplies volumes by `volume_ratio`."""
    noise_sd = 0.025 * compute_tissue_intensity(scan, anatomy, WHITE)
    centre = anatomy.intracranial_mask.compute_centroid()
    moved_scan = apply_head_motion(scan, draw_random_pose(rng, 5, 3, centre) @ _make_scaling(centre, volume_ratio))
    return scan.with_data(add_rician_noise(moved_scan.data * simulate_bias_field(scan.grid, rng, 0.08), noise_sd, rng))


def _evaluate_scale(scan_path: Path) -> tuple[AnatomyResult, str]:
    scan = read_volume(scan_path).as_ras()
    rng = np.random.default_rng(0)
    baseline = process_t1w(scan)
    centre = baseline.intracranial_mask.compute_centroid()
    intracranial_mask = baseline.intracranial_mask.embed_in_grid(scan.grid).data
    csf_image = np.full_like(scan.data, compute_tissue_intensity(scan, baseline, CSF))
    atrophied_scan = t1w_damage.simulate_global_atrophy(scan, intracranial_mask, csf_image, centre, 0.97)
    cases = {"1% wider in each direction": (scan, 1.01**3), "3% lost inside the skull": (atrophied_scan, 1)}
    lines = []
    for name, (case_scan, volume_ratio) in cases.items():
        rescan = _simulate_rescan(case_scan, baseline, rng, volume_ratio)
        change = _measure_percent_change(baseline, process_t1w(rescan))["value"]
        lines.append(f"{name}: brain {change[WHOLE_BRAIN]:.2f}%, median {change[list(STAGING_REGIONS)].median():.2f}%")
    return baseline, f"{scan_path.name} " + "; ".join(lines)


def check_scale(data_directory: Path, _scratch_directory: Path) -> None:
    """Report whether the skull separates scanner drift from atrophy, and how well different heads correlate."""
    paths = find_t1w_paths(data_directory, "aomic", "artery", "mprage")
    anatomies, lines = zip(*map_parallel(_evaluate_scale, paths), strict=True)
    print(*lines, sep="\n")
    features = [_build_alignment_features(anatomy) for anatomy in anatomies]
    correlations = [round(register_brains(features[i - 1], features[i])[1], 2) for i in range(len(features))]
    print("correlations between different heads", correlations)


def check_sessions(data_directory: Path, scratch_directory: Path) -> None:
    """Add sessions one by one through the command: a real pair, the second scan with atrophy, and another head."""
    bids_directory = remove_directory(scratch_directory / "sessions")
    output_directory = remove_directory(scratch_directory / "sessions-out")
    first_scan, second_scan = _read_sessions(data_directory, _RESCANNED_LABELS[0])
    third_scan, true_change = _simulate_shrinkage(second_scan, process_t1w(second_scan), ("midbrain",), 0.03)
    other_head = _read_sessions(data_directory, _RESCANNED_LABELS[1])[0]
    write_raw_dataset_description(bids_directory, "Rescans")
    for session, scan in enumerate((first_scan, second_scan, third_scan, other_head), 1):
        write_image(bids_directory / f"sub-1/ses-{session}/anat/sub-1_ses-{session}_T1w.nii.gz", scan)
        options = ["--session-label", session, "--nprocs", 1]
        time_command(f"session {session}", bids_directory, output_directory, "participant", *options)
        if session > 1:
            remove_change_outputs(output_directory, "sub-1")
            temporary_directory = remove_directory(scratch_directory / "sessions-temporary")
            seconds, _ = measure_cpu_time(
                partial(update_change_outputs, output_directory, "sub-1", temporary_directory)
            )
            print(f"change over {session} visits: {seconds:.1f} CPU s, including reading, figures and writing")
    table = read_tsv(output_directory / "sub-1/sub-1_desc-change_stats.tsv").query("region == 'midbrain'")
    print(f"simulated change in session 3: {true_change['midbrain']:.2f}%")
    print(table[["session_id", "value", "se", "reason"]])


CHECKS = {"oasis": check_oasis, "rescans": check_rescans, "scale": check_scale, "sessions": check_sessions}

if __name__ == "__main__":
    run_checks(__doc__)
