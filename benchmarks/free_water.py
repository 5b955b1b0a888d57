"""Free water compared with DIPY, and denoising compared with MRtrix. Times are CPU seconds on one core."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
from dipy.core.gradients import gradient_table
from dipy.reconst.fwdti import FreeWaterTensorModel

from benchmarks.common import measure_cpu_time, print_speedup, run_checks, run_mrtrix
from benchmarks.datasets import VALID_SERIES_NAMES, read_scanner_series
from benchmarks.diffusion import get_regional_means
from bids_app.core.atlases import pack
from bids_app.core.atlases.regional import average_by_label
from bids_app.core.imaging.filters import smooth_to_resolution, smooth_volume
from bids_app.core.imaging.morphology import erode_mask
from bids_app.core.imaging.sampling import sample_volume
from bids_app.core.imaging.volume import Volume
from bids_app.dataset.images import read_volumes, write_image
from bids_app.participant.dwi import free_water
from bids_app.participant.dwi.denoise import denoise_if_valid, denoise_mppca
from bids_app.participant.dwi.gradients import GradientTable
from bids_app.participant.dwi.mask import compute_brain_mask
from bids_app.participant.dwi.pipeline import process_dwi
from bids_app.participant.dwi.tensor import fit_tensors
from bids_app.simulate.anatomy import SimulatedHead
from bids_app.simulate.scanner import DwiProtocol, simulate_dwi

_ADDED_FRACTIONS = (0.05, 0.1, 0.2)
_WHITE_MATTER_MIN_FA = 0.3


def _read_multishell(data_directory: Path) -> tuple[np.ndarray, GradientTable, np.ndarray]:
    """Return the brain's signal as (volume, voxel), the gradients, and a white-matter mask over the voxels."""
    image = nib.load(data_directory / "multishell/dwi.nii.gz").get_fdata(dtype=np.float32)
    bvals = np.loadtxt(data_directory / "multishell/dwi.bval")
    vectors = np.loadtxt(data_directory / "multishell/dwi.bvec").T
    is_weighted = bvals > 50
    gradients = GradientTable(bvals * is_weighted, vectors * is_weighted[:, None])
    signal = image[image[..., gradients.bvals == 0].min(-1) > 0].T.copy()
    tensor_volumes = gradients.select_tensor_volumes()
    fa = fit_tensors(signal[tensor_volumes], gradients[tensor_volumes]).get_metric("fa")
    return signal, gradients, fa > _WHITE_MATTER_MIN_FA


def _fit_free_water(signal: np.ndarray, gradients: GradientTable, shell_count: int) -> free_water.FreeWaterFit:
    tensor_volumes = gradients.select_tensor_volumes()
    tensors = fit_tensors(signal[tensor_volumes], gradients[tensor_volumes])
    if shell_count == 2:
        return free_water.fit_free_water_two_shells(signal, gradients, tensors)
    return free_water.fit_free_water_one_shell(signal, gradients, tensors)


def _add_free_water(signal: np.ndarray, gradients: GradientTable, b0_signal: np.ndarray, fraction: float) -> np.ndarray:
    water_signal = np.multiply.outer(np.exp(-gradients.bvals * free_water.FREE_WATER_DIFFUSIVITY), b0_signal)
    return ((1 - fraction) * signal + fraction * water_signal).astype(np.float32)


def check_against_dipy(data_directory: Path, _scratch_directory: Path) -> None:
    """Compare both fits with DIPY's two-shell fit. parkscan's time includes the tensor fit that initialises it."""
    signal, gradients, white_matter_mask = _read_multishell(data_directory)
    _fit_free_water(signal[:, :100], gradients, 2)  # load the kernels before timing
    seconds, actual = measure_cpu_time(lambda: _fit_free_water(signal, gradients, 2))
    model = FreeWaterTensorModel(gradient_table(gradients.bvals, bvecs=gradients.vectors))
    peer_seconds, expected = measure_cpu_time(lambda: model.fit(signal.T.astype(float)))
    print_speedup(f"two shells, {signal.shape[1]} voxels", seconds, "DIPY", peer_seconds)
    differences = {"fraction": actual.fraction - expected.f, "tissue FA": actual.tissue_fa - expected.fa}
    for name, difference in differences.items():
        median, p95 = np.percentile(np.abs(difference), [50, 95])
        print(f"{name} differs by a median of {median:.1g}, and by {p95:.1g} at the 95th centile")
    one_shell_fraction = _fit_free_water(signal, gradients, 1).fraction[white_matter_mask]
    expected_fraction = expected.f[white_matter_mask]
    print(
        f"one shell, where FA exceeds {_WHITE_MATTER_MIN_FA}: "
        f"r = {np.corrcoef(one_shell_fraction, expected_fraction)[0, 1]:.3f}; "
        f"bias {np.mean(one_shell_fraction - expected_fraction):+.3f}"
    )


def check_added_water(data_directory: Path, _scratch_directory: Path) -> None:
    """Report the slope of the measured against the true increase, which is s (1 - f) for a fraction s added to f."""
    signal, gradients, white_matter_mask = _read_multishell(data_directory)
    signal = signal[:, white_matter_mask]
    b0_signal = signal[gradients.bvals == 0].mean(0)
    for shell_count in (1, 2):
        before = _fit_free_water(signal, gradients, shell_count).fraction.mean()
        mixed_signals = (_add_free_water(signal, gradients, b0_signal, fraction) for fraction in _ADDED_FRACTIONS)
        after = [_fit_free_water(mixed, gradients, shell_count).fraction.mean() for mixed in mixed_signals]
        slope = np.polyfit(_ADDED_FRACTIONS, after, 1)[0] / (1 - before)
        print(f"multishell, {shell_count} shell(s): slope {slope:.2f}")
    for name in ("philips", "angles_ses-ortho", "canon_dir-PA"):
        series = read_scanner_series(data_directory, name)
        regional_means = []
        for fraction in (0, *_ADDED_FRACTIONS):
            mixed_signal = _add_free_water(series.image.data, series.gradients, series.image.data[0], fraction)
            result = process_dwi([replace(series, image=series.image.with_data(mixed_signal))], [])
            regional_means.append(get_regional_means(result, "fw").dropna())
        slopes = np.polyfit((0, *_ADDED_FRACTIONS), regional_means, 1)[0] / (1 - regional_means[0])
        print(f"{name}, whole stage, JHU: median slope {slopes.median():.2f}, {slopes.min():.2f} to {slopes.max():.2f}")


def check_nuclei(data_directory: Path, _scratch_directory: Path) -> None:
    """Add water to four left regions of a motion-corrected series, and report the recovered fraction by region."""
    added_fraction = 0.1
    raw_series = read_scanner_series(data_directory, "philips")
    series = process_dwi([raw_series], [], denoise="none").build_preprocessed_series()
    atlas = pack.load_atlas("Parkinsonism")
    baseline = process_dwi([series], [])
    regions = ("substantia_nigra_posterior", "putamen", "dentate", "middle_cerebellar_peduncle")
    target_mask = sum(atlas.make_mask(f"{region}_left").data for region in regions).astype(np.float32)
    target_weights = sample_volume(
        smooth_to_resolution(atlas.labels.with_data(target_mask), series.image.grid.zooms.mean()),
        baseline.maps.warp.map_backward(series.image.grid.compute_points()),
    )
    mixed_signal = _add_free_water(series.image.data, series.gradients, series.image.data[0], added_fraction)
    image = series.image.with_data(series.image.data + target_weights * (mixed_signal - series.image.data))
    before = get_regional_means(baseline, "fw", atlas.name)
    after = get_regional_means(process_dwi([replace(series, image=image)], []), "fw", atlas.name)
    table = pd.DataFrame({"before": before, "recovered": (after - before) / (added_fraction * (1 - before))})
    atlas_points = baseline.maps.warp.map_forward(atlas.labels.find_nonzero_points())
    atlas_weights = sample_volume(series.image.with_data(target_weights), atlas_points)
    table["partial-volume limit"] = average_by_label(atlas.labels.data[atlas.labels.data > 0], atlas_weights)[1:]
    print(table.round(2).to_string())


def _run_dwidenoise(image: Volume, scratch_directory: Path) -> tuple[float, Volume]:
    """Denoise `image` with MRtrix, and return the CPU seconds and the result."""
    write_image(scratch_directory / "noisy.nii", image)
    seconds = run_mrtrix("dwidenoise noisy.nii denoised.nii", scratch_directory)
    return seconds, read_volumes(scratch_directory / "denoised.nii")


def _measure_residuals(image: Volume, denoised: Volume, mask: np.ndarray) -> tuple[float, float]:
    """Return the variance that denoising removed inside `mask`, and its correlation with the remaining fine detail."""
    residuals = (image.data - denoised.data)[:, mask]
    detail = (denoised.data - smooth_volume(denoised, 4).data)[:, mask]
    return residuals.var(), float(np.corrcoef(residuals.ravel(), detail.ravel())[0, 1])


def check_denoising(data_directory: Path, scratch_directory: Path) -> None:
    """Compare the speed and the residuals of MP-PCA with those of dwidenoise, on real series."""
    for name in VALID_SERIES_NAMES:
        series = read_scanner_series(data_directory, name)
        brain_mask = compute_brain_mask(series)
        if skip_reason := denoise_if_valid(series.image, brain_mask)[1]:
            print(f"{name}: skipped, since {skip_reason}")
            continue
        seconds, result = measure_cpu_time(partial(denoise_mppca, series.image, brain_mask))
        peer_seconds, peer_image = _run_dwidenoise(series.image, scratch_directory)
        print_speedup(name, seconds, "dwidenoise", peer_seconds)
        interior_mask = erode_mask(brain_mask, 4).data
        variance, correlation = _measure_residuals(series.image, result.image, interior_mask)
        peer_variance, peer_correlation = _measure_residuals(series.image, peer_image.as_ras(), interior_mask)
        print(
            f"  variance removed: {variance / peer_variance:.0%} of dwidenoise's; "
            f"correlation with the anatomy {correlation:.3f}, against {peer_correlation:.3f}"
        )


def _print_denoising_errors(direction_count: int, scratch_directory: Path) -> None:
    protocol = DwiProtocol(voxel_mm=3, direction_count=direction_count)
    gradients = protocol.draw_gradients(np.random.default_rng(0))
    head = SimulatedHead.from_template()
    poses = np.tile(np.eye(4), (len(gradients), 1, 1))
    series, ground_truth = (
        simulate_dwi(head, replace(protocol, snr=snr), gradients, poses, np.random.default_rng(1)) for snr in (20, 1e6)
    )
    brain_mask = compute_brain_mask(series)
    interior_mask = erode_mask(brain_mask, 6).data
    true_signal = ground_truth.image.data[:, interior_mask]
    true_fa = fit_tensors(true_signal, gradients).get_metric("fa")
    noise_variance = np.mean((series.image.data[:, interior_mask] - true_signal) ** 2)
    is_white_matter = true_fa > _WHITE_MATTER_MIN_FA
    images = {
        "noisy": series.image,
        "parkscan": denoise_mppca(series.image, brain_mask).image,
        "dwidenoise": _run_dwidenoise(series.image, scratch_directory)[1],
    }
    for name, image in images.items():
        signal = image.data[:, interior_mask]
        fa = fit_tensors(signal[:, is_white_matter], gradients).get_metric("fa")
        fa_bias = fa.mean() / true_fa[is_white_matter].mean() - 1
        relative_mse = np.mean((signal - true_signal) ** 2) / noise_variance
        print(f"{direction_count} directions, {name}: {relative_mse:.0%} of the MSE remains; FA bias {fa_bias:+.1%}")


def check_denoising_error(_data_directory: Path, scratch_directory: Path) -> None:
    """Report the error against a simulated ground truth, which reveals any signal that denoising removes."""
    for direction_count in (12, 30):
        _print_denoising_errors(direction_count, scratch_directory)


CHECKS = {
    "against_dipy": check_against_dipy,
    "added_water": check_added_water,
    "nuclei": check_nuclei,
    "denoising": check_denoising,
    "denoising_error": check_denoising_error,
}

if __name__ == "__main__":
    run_checks(__doc__)
