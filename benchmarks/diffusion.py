"""Accuracy of the diffusion stage, on real and simulated series."""

from dataclasses import replace
from itertools import combinations, product
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.common import run_checks, starmap_parallel
from benchmarks.datasets import ANGLE_SERIES_NAMES, SIEMENS_T1W, VALID_SERIES_NAMES, read_scanner_series
from bids_app.core.atlases import pack
from bids_app.core.imaging.morphology import erode_mask
from bids_app.core.imaging.sampling import sample_volume
from bids_app.core.imaging.volume import Volume, apply_affine
from bids_app.core.imaging.warp import compute_principal_directions
from bids_app.dataset.images import read_volume
from bids_app.participant.anat.pipeline import process_t1w
from bids_app.participant.dwi.align import AlignedSeries, align_series
from bids_app.participant.dwi.combine import CorrectedSeries
from bids_app.participant.dwi.distortion import (
    DistortionField,
    estimate_distortion_from_reverse,
    estimate_distortion_from_t1w,
    register_rigid,
)
from bids_app.participant.dwi.gradient_check import check_gradient_orientation
from bids_app.participant.dwi.gradients import GradientTable, compute_bvec_axes
from bids_app.participant.dwi.pipeline import DiffusionResult, process_dwi
from bids_app.participant.dwi.series import DwiSeries
from bids_app.participant.dwi.tensor import build_tensor_model, fit_tensors
from bids_app.participant.dwi.timeseries import build_series_qc_table, compute_rms_displacement
from bids_app.simulate.anatomy import SimulatedHead
from bids_app.simulate.artefacts import draw_random_pose
from bids_app.simulate.disease import draw_participant
from bids_app.simulate.scanner import DwiProtocol, simulate_dwi, simulate_eddy_currents
from simulators.artefacts import apply_head_motion, scale_slices


def get_regional_means(result: DiffusionResult, metric: str = "fa", atlas_name: str = "JHU") -> pd.Series:
    """Return the values of `metric` in the regions of one atlas, by region."""
    measures = (measure for measure in result.maps.measures if (measure.atlas, measure.measure) == (atlas_name, metric))
    return pd.Series({measure.region: measure.value for measure in measures})


def compute_axis_angles(first_vectors: np.ndarray, second_vectors: np.ndarray) -> np.ndarray:
    """Return the angles in degrees between unit vectors of shape (3, n), ignoring their signs."""
    cosines = np.abs((first_vectors * second_vectors).sum(0))
    return np.degrees(np.arccos(np.minimum(cosines, 1)))


def draw_poses(max_size: float, pose_count: int, rng: np.random.Generator, centre: np.ndarray) -> np.ndarray:
    """Draw rigid poses about `centre` of up to `max_size` degrees and mm. The first is the identity."""
    poses = [draw_random_pose(rng, *rng.uniform(0, max_size, 2), centre) for _ in range(pose_count - 1)]
    return np.array([np.eye(4), *poses])


def apply_poses(image: Volume, poses: np.ndarray) -> Volume:
    """Move each volume of `image` by the corresponding pose."""
    volumes = [apply_head_motion(image.get_channel(index), pose).data for index, pose in enumerate(poses)]
    return image.with_data(np.stack(volumes))


def check_philips(data_directory: Path, _scratch_directory: Path) -> None:
    """Report known anatomy, the effect of motion correction on the brain's rim, and the agreement with DIPY."""
    series = read_scanner_series(data_directory, "philips")
    result = process_dwi([series], [])
    maps = result.maps
    print(f"splenium FA {get_regional_means(result)['splenium_of_corpus_callosum']:.3f}")
    absolute_directions = maps.mask.with_data(np.abs(maps.principal_direction.data))
    for region in ("genu", "body_of", "splenium", "posterior_limb"):
        points = pack.load_atlas("JHU").make_mask(region).find_nonzero_points()
        if region != "posterior_limb":
            points = points[:, np.abs(points[0]) < 6]  # callosal fibres run along x only near the midline
        components = sample_volume(absolute_directions, maps.warp.map_forward(points))
        print(f"{region}: mean |x|, |y|, |z| of the principal direction {components.mean(1).round(2)}")

    box = series.image.grid.compute_bounding_box(maps.mask.grid.compute_corners())
    raw_signal = series.image.crop(box).data[:, maps.mask.data]
    uncorrected_fa = fit_tensors(raw_signal, series.gradients).get_metric("fa")
    corrected_fa = maps.native_maps["fa"].data[maps.mask.data]
    is_rim = ~erode_mask(maps.mask, 4).data[maps.mask.data]
    for name, fa in (("uncorrected", uncorrected_fa[is_rim]), ("corrected", corrected_fa[is_rim])):
        print(f"outer 4 mm, {name}: mean FA {fa.mean():.3f}, {np.mean(fa > 0.4):.1%} over 0.4")
    reference_fa = build_tensor_model(series.gradients, fit_method="NLLS").fit(raw_signal[:, ::5].T.astype(float)).fa
    difference = np.abs(uncorrected_fa[::5] - reference_fa)
    print(f"FA against DIPY's NLLS: median {np.median(difference):.1e}, P99 {np.percentile(difference, 99):.1e}")


def _measure_simulated_motion_error(bval: int, max_size: float, seed: int) -> dict[str, float]:
    rng = np.random.default_rng([seed, bval])
    protocol = DwiProtocol(2, (192, 192, 140), 63, bval, snr=20)
    gradients = protocol.draw_gradients(rng)
    eddy_strength = 0.01 if max_size else 0
    poses = draw_poses(max_size, len(gradients), rng, np.zeros(3))
    head = SimulatedHead.from_participant(draw_participant("control", 67, "F", rng), 0, [seed])
    series = simulate_dwi(head, protocol, gradients, poses, rng, eddy_strength)
    true_transforms = simulate_eddy_currents(gradients, eddy_strength) @ poses
    centre = series.image.get_channel(0).compute_centroid()
    errors = compute_rms_displacement(align_series(series).transforms, true_transforms, centre)
    return {"b": bval, "mm and degrees": max_size, "error": errors.mean()}


def _describe_added_motion_error(data_directory: Path, series_name: str) -> str:
    series = read_scanner_series(data_directory, series_name)
    centre = series.image.get_channel(0).compute_centroid()
    poses = draw_poses(5, len(series.gradients), np.random.default_rng(0), centre)
    transforms = align_series(replace(series, image=apply_poses(series.image, poses))).transforms
    errors = compute_rms_displacement(transforms, poses @ align_series(series).transforms, centre)
    return f"{series_name}: {errors.mean():.3f} mm"


def check_motion(data_directory: Path, _scratch_directory: Path) -> None:
    """Report the error of motion correction in mm, on simulated series and on real series with added motion."""
    table = pd.DataFrame(starmap_parallel(_measure_simulated_motion_error, product((1000, 2500), (0, 5), range(3))))
    print(table.groupby(["b", "mm and degrees"])["error"].agg(["mean", "max"]).round(3))
    lines = starmap_parallel(_describe_added_motion_error, [(data_directory, name) for name in VALID_SERIES_NAMES[:3]])
    print("motion added to a real series:", *lines, sep="\n  ")


def _measure_artefact_detection(data_directory: Path, series_name: str) -> dict[str, object]:
    series = read_scanner_series(data_directory, series_name)
    rng = np.random.default_rng(list(series_name.encode()))
    baseline = align_series(series)
    weighted_indices = np.flatnonzero(series.gradients.bvals)
    slice_areas = baseline.mask.data.sum(tuple(axis for axis in range(3) if axis != series.slice_axis))

    striped_image = series.image.with_data(series.image.data.copy())
    striped_indices = rng.choice(weighted_indices, len(weighted_indices) // 4, replace=False)
    for index in striped_indices:
        scale_slices(striped_image, index, series.slice_axis, slice(rng.integers(2), None, 2), rng.uniform(0.7, 0.9))
    is_flagged = build_series_qc_table(align_series(replace(series, image=striped_image)))["striped"].to_numpy(bool)

    dropout_image = series.image.with_data(series.image.data.copy())
    dropout_mask = (rng.random(baseline.outlier_mask.shape) < 0.05) & (slice_areas > 0.05 * slice_areas.max())
    dropout_mask[series.gradients.bvals == 0] = False
    for volume_index, slice_index in np.argwhere(dropout_mask):
        scale_slices(dropout_image, volume_index, series.slice_axis, slice_index, rng.uniform(0.1, 0.7))
    result = process_dwi([replace(series, image=dropout_image)], [])
    fa_change = (get_regional_means(result) / get_regional_means(process_dwi([series], [])) - 1).abs() * 100
    return {
        "scan": series_name,
        "weighted volumes": len(weighted_indices),
        "striped volumes": len(striped_indices),
        "stripes detected": is_flagged[striped_indices].sum(),
        "false stripes": np.delete(is_flagged, striped_indices).sum(),
        "unmodified: stripes": build_series_qc_table(baseline)["striped"].sum(),
        "unmodified: volumes with outliers": baseline.outlier_mask.any(1).sum(),
        "unmodified: outlier slices": baseline.outlier_mask.sum(),
        "slices": baseline.outlier_mask[weighted_indices][:, slice_areas > 0].size,
        "dropouts": dropout_mask.sum(),
        "dropouts detected": result.outlier_masks[0][dropout_mask].sum(),
        "false dropouts": result.outlier_masks[0][~dropout_mask].sum(),
        "FA median %": fa_change.median(),
        "FA maximum %": fa_change.max(),
    }


def check_artefacts(data_directory: Path, _scratch_directory: Path) -> None:
    """Report the detection of simulated stripes and slice dropouts, by series and in total."""
    jobs = [(data_directory, name) for name in VALID_SERIES_NAMES]
    table = pd.DataFrame(starmap_parallel(_measure_artefact_detection, jobs)).set_index("scan")
    totals = table.drop(columns=["FA median %", "FA maximum %"]).sum()
    print(table.T.round(1).to_string(), totals.to_string(), sep="\n")


def _select_directions(series: DwiSeries, direction_count: int) -> DwiSeries:
    """Keep the b=0 volumes and `direction_count` directions, by greedy D-optimal backward elimination."""
    design = series.gradients.build_design_matrix()
    selected_indices = np.flatnonzero(series.gradients.bvals)
    while len(selected_indices) > direction_count:
        subsets = [np.delete(selected_indices, index) for index in range(len(selected_indices))]
        selected_indices = max(subsets, key=lambda subset: np.linalg.slogdet(design[subset].T @ design[subset])[1])
    return series.select_volumes(np.union1d(np.flatnonzero(series.gradients.bvals == 0), selected_indices))


def _print_pairwise_differences(results: list[DiffusionResult]) -> None:
    """Print, by atlas, the median difference over all regions and pairs of `results`, and that of each pair."""
    for atlas_name in ("JHU", "Eve", "Parkinsonism"):
        fa_means = [get_regional_means(result, "fa", atlas_name) for result in results]
        fw_means = [get_regional_means(result, "fw", atlas_name) for result in results]
        fa_differences = [(second / first - 1).abs() for first, second in combinations(fa_means, 2)]
        fw_differences = [(second - first).abs() for first, second in combinations(fw_means, 2)]
        fa_by_pair = ", ".join(f"{difference.median():.2%}" for difference in fa_differences)
        fw_by_pair = ", ".join(f"{difference.median():.4f}" for difference in fw_differences)
        print(
            f"  {atlas_name}: FA {pd.concat(fa_differences).median():.2%} ({fa_by_pair}); "
            f"free water {pd.concat(fw_differences).median():.4f} ({fw_by_pair})"
        )


def check_repeatability(data_directory: Path, _scratch_directory: Path) -> None:
    """Report the differences between repeated series of one head."""
    sessions = [read_scanner_series(data_directory, name) for name in ANGLE_SERIES_NAMES]
    print("all 20 directions")
    results = [process_dwi([series], []) for series in sessions]
    _print_pairwise_differences(results)
    first, *other_results = results
    is_anisotropic = first.maps.native_maps["fa"].data > 0.4
    white_matter = first.maps.mask.with_data(erode_mask(first.maps.mask, 6).data & is_anisotropic)
    first_directions = first.maps.principal_direction.data[:, white_matter.data]
    for result in other_results:
        pose = register_rigid(first.b0_reference, first.maps.mask, result.b0_reference, np.eye(4))
        elements = sample_volume(result.maps.tensor_elements, apply_affine(pose, white_matter.find_nonzero_points()))
        angles = compute_axis_angles(first_directions, compute_principal_directions(elements))
        print(f"  directions differ by a median of {np.median(angles[elements[0] > 0]):.1f}°")
    print("12 of the 20 directions")
    _print_pairwise_differences([process_dwi([_select_directions(series, 12)], []) for series in sessions])
    print("Canon, 12 directions, AP against PA, each corrected with the other's b=0")
    forward, reverse = (read_scanner_series(data_directory, f"canon_dir-{direction}") for direction in ("AP", "PA"))
    _print_pairwise_differences([process_dwi([forward], [reverse]), process_dwi([reverse], [forward])])


def _compute_corrected_fa(
    aligned: AlignedSeries, pose: np.ndarray, distortion: DistortionField | None, points: np.ndarray
) -> np.ndarray:
    """Return FA at `points` after correction, or NaN where 10% or more of the volumes have no sample."""
    polarity = 1 if distortion is None else distortion.phase_encoding.compare_polarity(aligned.series.phase_encoding)
    corrected = CorrectedSeries(aligned, pose, distortion, polarity)
    signal = corrected.resample_signal(points)
    fa = fit_tensors(np.nan_to_num(signal), corrected.gradients).get_metric("fa")
    return np.where(np.isfinite(signal).mean(0) > 0.9, fa, np.nan)


def _print_t1w_correction_error(label: str, aligned: AlignedSeries, opposite: AlignedSeries, tissues: Volume) -> None:
    """Print the error without and with the T1w-based field, taking the field from `opposite` as the reference."""
    reference_field = estimate_distortion_from_reverse(aligned, opposite)[0]
    reference_mm = reference_field.displacement_mm.data
    t1w_field = estimate_distortion_from_t1w(aligned, tissues)[0]
    brain_mask = reference_field.correct_image(aligned.mask).data > 0.5
    for region, mask in (("brain", brain_mask), ("over a voxel", brain_mask & (np.abs(reference_mm) > 3))):
        points = aligned.mask.with_data(mask).find_nonzero_points()
        reference_fa = _compute_corrected_fa(aligned, np.eye(4), reference_field, points)
        fa_msds = []
        rms_errors = []
        for displacement_mm in (0 * t1w_field.displacement_mm.data, t1w_field.displacement_mm.data):
            # A translation of the whole brain is not a distortion, and a T1w cannot reveal it.
            centred_mm = displacement_mm + np.mean((reference_mm - displacement_mm)[brain_mask])
            field = replace(t1w_field, displacement_mm=t1w_field.displacement_mm.with_data(centred_mm))
            fa_msds.append(np.nanmean((_compute_corrected_fa(aligned, np.eye(4), field, points) - reference_fa) ** 2))
            rms_errors.append(np.sqrt(np.mean((reference_mm - centred_mm)[mask] ** 2)))
        print(
            f"t1w, {label}, {region}: RMS error {rms_errors[0]:.2f} -> {rms_errors[1]:.2f} mm, "
            f"FA MSD {fa_msds[0]:.4f} -> {fa_msds[1]:.4f}"
        )


def check_distortion(data_directory: Path, _scratch_directory: Path) -> None:
    """Report the mean squared difference (MSD) in FA between AP and PA series, before and after correction."""
    forward = align_series(read_scanner_series(data_directory, "siemens_dir-AP"))
    reverse = align_series(read_scanner_series(data_directory, "siemens_dir-PA"))
    field, pose = estimate_distortion_from_reverse(forward, reverse)
    brain_mask = field.correct_image(forward.mask).data > 0.5
    distorted_mask = brain_mask & (np.abs(field.displacement_mm.data) > forward.mask.grid.zooms[1])
    points = forward.mask.with_data(distorted_mask).find_nonzero_points()

    def compute_fa_msd(distortion: DistortionField | None) -> float:
        forward_fa = _compute_corrected_fa(forward, np.eye(4), distortion, points)
        return np.nanmean((forward_fa - _compute_corrected_fa(reverse, pose, distortion, points)) ** 2)

    before = compute_fa_msd(None)
    after = compute_fa_msd(field)
    print(
        f"{distorted_mask.sum()} voxels are displaced by over a voxel; "
        f"FA MSD {before:.4f} -> {after:.4f} ({1 - after / before:.0%} less)"
    )
    tissues = process_t1w(read_volume(data_directory / SIEMENS_T1W)).tissue_fractions
    _print_t1w_correction_error("AP", forward, reverse, tissues)
    _print_t1w_correction_error("PA", reverse, forward, tissues)


def check_gradient_errors(data_directory: Path, _scratch_directory: Path) -> None:
    """Report the fix that is suggested for each real series after each flip or swap of its bvec axes."""
    flips = {f"-{axis}": np.diag(1 - 2.0 * np.eye(3)[index]) for index, axis in enumerate("xyz")}
    transforms = {"unmodified": np.eye(3)} | flips | {"x<>y": np.eye(3)[[1, 0, 2]]}
    for name in (*VALID_SERIES_NAMES, "canon_dir-AP"):
        aligned = align_series(read_scanner_series(data_directory, name))
        series = aligned.series
        axes = compute_bvec_axes(series.file_grid.affine)
        fixes = {}
        for label, transform in transforms.items():
            gradients = GradientTable(series.gradients.bvals, series.gradients.vectors @ axes @ transform @ axes.T)
            fix = check_gradient_orientation(replace(aligned, series=replace(series, gradients=gradients)))
            fixes[label] = str(fix)
        print(name, fixes)


CHECKS = {
    "philips": check_philips,
    "motion": check_motion,
    "artefacts": check_artefacts,
    "repeatability": check_repeatability,
    "distortion": check_distortion,
    "gradient_check": check_gradient_errors,
}

if __name__ == "__main__":
    run_checks(__doc__)
