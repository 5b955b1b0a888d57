"""Common faults, simulated in a real series of each vendor and compared with the result for the valid series."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np

from benchmarks.common import read_tsv, run_checks, run_parkscan
from benchmarks.datasets import read_scanner_series
from benchmarks.diffusion import get_regional_means
from bids_app.core.atlases import pack
from bids_app.core.errors import DataError
from bids_app.core.imaging.affine import make_rotation
from bids_app.participant.dwi.gradients import GradientTable
from bids_app.participant.dwi.mask import compute_brain_mask
from bids_app.participant.dwi.pipeline import DiffusionResult, process_dwi
from bids_app.participant.dwi.series import DwiSeries, PhaseEncoding
from bids_app.simulate.artefacts import add_rician_noise
from bids_app.simulate.raw_dataset import write_raw_dataset_description, write_raw_dwi

_SERIES_NAMES = ("angles_ses-ortho", "canon_dir-PA", "philips")  # one per vendor
_ROUTINE_NOTE_CODES = {
    "dwi_series_fitted",
    "free_water_one_shell",
    "free_water_two_shells",
    "distortion_correction_method",
    "dwi_directions_withheld",
}
_B0_GRADIENT = GradientTable(np.zeros(1), np.zeros((1, 3)))

type FaultCase = tuple[str, list[DwiSeries]]  # a description, and the series of one visit


@cache
def _process_valid_series(data_directory: Path, name: str) -> tuple[DwiSeries, DiffusionResult]:
    series = read_scanner_series(data_directory, name)
    return series, process_dwi([series], [])


def _print_fault_effects(series_name: str, baseline: DiffusionResult, cases: Iterable[FaultCase]) -> None:
    """Process each case, and print its error, or its differences from `baseline` and its additional notes."""
    baseline_notes = {str(note) for note in baseline.collect_notes()}
    for description, visit_series in cases:
        try:
            result = process_dwi(visit_series, [])
        except DataError as error:
            print(f"{series_name}, {description}: failed: {error}", flush=True)
            continue
        summaries = []
        for metric in ("fa", "md"):
            change = (get_regional_means(result, metric) / get_regional_means(baseline, metric) - 1).abs()
            summaries.append(f"{metric} median {change.median():.1%}, maximum {change.max():.1%}")
        summaries += [
            f"{get_regional_means(baseline).count() - get_regional_means(result).count()} more regions n/a",
            f"misfit {result.unexplained_fraction:.3f}",
            f"distortion {result.correction.method}",
        ]
        notes = [note for note in result.collect_notes() if note.code not in _ROUTINE_NOTE_CODES]
        new_notes = [note for note in notes if str(note) not in baseline_notes]
        print(f"{series_name}, {description}: {'; '.join(summaries)}", *new_notes, sep="\n    ", flush=True)


def _replace_data(
    series: DwiSeries, data: np.ndarray, gradients: GradientTable | None = None, name: str = ""
) -> DwiSeries:
    """Return `series` with new voxel `data` and, if given, new `gradients` and a new `name`."""
    image = series.image.with_data(data.astype(np.float32))
    return replace(series, name=name or series.name, image=image, gradients=gradients or series.gradients)


def _concatenate_series(*parts: DwiSeries) -> DwiSeries:
    data = np.concatenate([part.image.data for part in parts])
    return _replace_data(parts[0], data, GradientTable.concatenate([part.gradients for part in parts]))


def _reverse_encoding(phase_encoding: PhaseEncoding) -> PhaseEncoding:
    return replace(phase_encoding, direction=-phase_encoding.direction)


def _make_trace(series: DwiSeries, gradients: GradientTable = _B0_GRADIENT) -> DwiSeries:
    """Return the geometric mean of the diffusion-weighted volumes, labelled with `gradients`."""
    log_signal = np.log(np.maximum(series.image.data[series.gradients.bvals > 0], 1))
    return _replace_data(series, np.exp(log_signal.mean(0, keepdims=True)), gradients, "trace")


def _make_adc_map(series: DwiSeries) -> DwiSeries:
    """Return an ADC map with the median intensity of the b=0 volume, which is the hardest to distinguish from it."""
    b0_data = series.image.data[0]
    brain_mask = compute_brain_mask(series).data
    adc = np.maximum(np.log(np.maximum(b0_data, 1) / _make_trace(series).image.data), 0) * brain_mask
    scaled_adc = adc * np.median(b0_data[brain_mask]) / np.median(adc[0][brain_mask])
    return _replace_data(series, scaled_adc, _B0_GRADIENT, "ADC")


def _iter_gradient_faults(series: DwiSeries) -> Iterator[FaultCase]:
    bvals = series.gradients.bvals
    vectors = series.gradients.vectors
    weighted_indices = np.flatnonzero(bvals)
    midpoint = series.direction_count // 2
    orders = {
        "directions shifted by one": np.roll(weighted_indices, 1),
        "second half shifted by one": np.r_[weighted_indices[:midpoint], np.roll(weighted_indices[midpoint:], 1)],
        "two directions swapped": weighted_indices[[1, 0, *range(2, len(weighted_indices))]],
    }
    for description, order in orders.items():
        permuted_vectors = vectors.copy()
        permuted_vectors[weighted_indices] = vectors[order]
        yield description, [replace(series, gradients=GradientTable(bvals, permuted_vectors))]
    shifted_gradients = series.gradients[np.roll(np.arange(len(bvals)), 1)]
    yield "directions and b-values shifted by one", [replace(series, gradients=shifted_gradients)]
    rotated_gradients = GradientTable(bvals, vectors @ make_rotation((15, 0, 0), np.zeros(3))[:3, :3].T)
    yield "directions rotated by 15°", [replace(series, gradients=rotated_gradients)]
    readout_axis = 3 - series.slice_axis - series.image.grid.find_closest_axis(series.phase_encoding.direction)
    wrong_encoding = PhaseEncoding.from_axis(series.image.grid, readout_axis, series.phase_encoding)
    yield "wrong phase-encoding axis", [replace(series, phase_encoding=wrong_encoding)]


def check_gradient_tables(data_directory: Path, _scratch_directory: Path) -> None:
    """Report the effect of gradient tables that do not match the volumes."""
    for name in _SERIES_NAMES:
        series, baseline = _process_valid_series(data_directory, name)
        _print_fault_effects(name, baseline, _iter_gradient_faults(series))


def _iter_derived_volume_faults(series: DwiSeries) -> Iterator[FaultCase]:
    bvals = series.gradients.bvals
    trace = _make_trace(series)
    adc_map = _make_adc_map(series)
    yield "a trace labelled b=0", [_concatenate_series(series, trace)]
    yield "an ADC map labelled b=0, first", [_concatenate_series(adc_map, series)]
    directed_trace = _make_trace(series, GradientTable(bvals[-1:], np.eye(3)[:1]))
    yield "a trace with a direction", [_concatenate_series(series, directed_trace)]
    b0_series = replace(series.select_volumes(bvals == 0), name="b0")
    yield "b=0 and a trace in separate files", [trace, b0_series, series.select_volumes(bvals > 0)]
    reverse_encoding = _reverse_encoding(series.phase_encoding)
    reverse_series = [replace(derived, phase_encoding=reverse_encoding) for derived in (trace, adc_map)]
    yield "a trace and an ADC map as reverse b=0", [series, *reverse_series]


def check_derived_volumes(data_directory: Path, _scratch_directory: Path) -> None:
    """Report the effect of trace and ADC images that are labelled as acquired volumes."""
    for name in _SERIES_NAMES:
        series, baseline = _process_valid_series(data_directory, name)
        _print_fault_effects(name, baseline, _iter_derived_volume_faults(series))


def _iter_encoding_faults(forward: DwiSeries, reverse: DwiSeries) -> Iterator[FaultCase]:
    yield "no phase encoding", [replace(series, phase_encoding=None) for series in (forward, reverse)]
    yield "the same sign for both", [forward, replace(reverse, phase_encoding=forward.phase_encoding)]
    wrong_encoding = PhaseEncoding(forward.image.affine[:3, 0] / forward.image.grid.zooms[0], is_sign_known=True)
    wrong_reverse = replace(reverse, phase_encoding=_reverse_encoding(wrong_encoding))
    yield "wrong phase-encoding axis", [replace(forward, phase_encoding=wrong_encoding), wrong_reverse]
    reverse_b0 = replace(reverse.select_volumes(np.arange(1)), phase_encoding=None)
    yield "only the reverse b=0, with no encoding", [forward, reverse_b0]


def check_encodings(data_directory: Path, _scratch_directory: Path) -> None:
    """Report the effect of missing or wrong phase-encoding directions."""
    for name in ("siemens", "canon"):
        forward = read_scanner_series(data_directory, f"{name}_dir-PA")
        reverse = read_scanner_series(data_directory, f"{name}_dir-AP")
        _print_fault_effects(name, process_dwi([forward, reverse], []), _iter_encoding_faults(forward, reverse))
    for name in _SERIES_NAMES:
        series, baseline = _process_valid_series(data_directory, name)
        series = replace(series, phase_encoding=replace(series.phase_encoding, is_sign_known=True))
        b0_series = series.select_volumes(np.arange(1))
        b0_data = b0_series.image.data
        noisy_data = add_rician_noise(b0_data, 0.02 * b0_data.mean(), np.random.default_rng(0))
        repeat = _replace_data(b0_series, noisy_data, name="repeat")
        mislabelled = replace(repeat, phase_encoding=_reverse_encoding(series.phase_encoding))
        _print_fault_effects(name, baseline, [("a forward b=0 labelled as reverse", [series, mislabelled])])


def check_shells(data_directory: Path, _scratch_directory: Path) -> None:
    """Synthesise a second shell, and compare it in a separate file with another gain against one combined file."""
    cases = (("siemens_dir-AP", 1000, 16), ("canon_dir-PA", 2500, 13), ("philips", 2500, 33))
    for name, bval, volume_count in cases:
        series = read_scanner_series(data_directory, name)
        subset = series.select_volumes(np.arange(volume_count))
        b0_data = np.maximum(subset.image.data[:1], 1)
        exponent = (bval / subset.gradients.bvals.max()) ** 0.7
        signal = b0_data * np.clip(subset.image.data / b0_data, 0, 1) ** np.float32(exponent)
        signal = add_rician_noise(signal, 0.02 * b0_data.mean(), np.random.default_rng(0))
        gradients = GradientTable(bval * np.sign(subset.gradients.bvals), subset.gradients.vectors)
        baseline = process_dwi([_concatenate_series(series, _replace_data(subset, signal, gradients))], [])
        second_shell = _replace_data(subset, 1.5 * signal, gradients, "other")
        _print_fault_effects(name, baseline, [("two files", [series, second_shell])])


def _iter_signal_voids(series: DwiSeries, baseline: DiffusionResult) -> Iterator[FaultCase]:
    """Yield voids centred in the left superior corona radiata. The spheres have a radius of 8 mm."""
    template_centre = pack.load_atlas("JHU").make_mask("superior_corona_radiata_left").compute_centroid()
    centre = baseline.maps.warp.map_forward(template_centre[:, None].astype(np.float32))
    offsets = series.image.grid.compute_points() - centre[..., None, None]
    data = series.image.data
    sphere_mask = np.linalg.norm(offsets, axis=0) <= 8
    b0_intensity = np.median(baseline.b0_reference.data[baseline.maps.mask.data])
    noise = add_rician_noise(0 * data, 0.03 * b0_intensity, np.random.default_rng(0))
    yield "a sphere of zeros", [_replace_data(series, data * ~sphere_mask)]
    yield "a sphere of noise", [_replace_data(series, np.where(sphere_mask, noise, data))]
    b0_sphere_mask = np.multiply.outer(series.gradients.bvals == 0, sphere_mask)
    yield "a sphere of zeros at b=0", [_replace_data(series, data * ~b0_sphere_mask)]
    slice_mask = np.abs(np.tensordot(series.slice_normal, offsets, 1)) < series.image.grid.zooms[series.slice_axis] / 2
    yield "a blank slice", [_replace_data(series, data * ~slice_mask)]


def check_signal_voids(data_directory: Path, _scratch_directory: Path) -> None:
    """Report the effect of regions without signal inside the brain."""
    for name in _SERIES_NAMES:
        series, baseline = _process_valid_series(data_directory, name)
        _print_fault_effects(name, baseline, _iter_signal_voids(series, baseline))


def check_extra_files(data_directory: Path, scratch_directory: Path) -> None:
    """Report whether derived, aborted and truncated files beside a valid series change its measures."""
    for name in ("angles_ses-ortho", "canon_dir-PA", "slab"):
        series = read_scanner_series(data_directory, name)
        bids_directory = scratch_directory / f"extra-{name}"
        write_raw_dataset_description(bids_directory, "Extra files")
        for label in ("base", "extra"):
            write_raw_dwi(bids_directory / f"sub-{label}/dwi/sub-{label}_acq-main_dwi.nii.gz", series)
        extra_series = {
            "trace": _make_trace(series, GradientTable(np.array([1000]), np.zeros((1, 3)))),
            "ADC": _make_adc_map(series),
            "b0": series.select_volumes(np.arange(1)),
            "withtrace": _concatenate_series(series, _make_trace(series)),
            "aborted": series.select_volumes(np.arange(4)),
            "truncated": series,
        }
        stem = bids_directory / "sub-extra/dwi/sub-extra_acq"
        for label, extra in extra_series.items():
            write_raw_dwi(Path(f"{stem}-{label}_dwi.nii.gz"), extra)
        for label in ("ADC", "b0", "withtrace"):
            Path(f"{stem}-{label}_dwi.bval").unlink()
        Path(f"{stem}-trace_dwi.json").write_text("{")
        truncated_path = Path(f"{stem}-truncated_dwi.nii.gz")
        truncated_path.write_bytes(truncated_path.read_bytes()[:500_000])
        output_directory = bids_directory / "derivatives/out"
        run_parkscan(bids_directory, output_directory, "participant", "--nprocs", "1")
        expected, actual = (read_tsv(path)["value"] for path in sorted(output_directory.glob("*/dwi/*_stats.tsv")))
        print(f"{name}: the measures {'equal' if expected.equals(actual) else 'differ from'} those of the series alone")


CHECKS = {
    "tables": check_gradient_tables,
    "derived_volumes": check_derived_volumes,
    "encodings": check_encodings,
    "shells": check_shells,
    "signal_voids": check_signal_voids,
    "extra_files": check_extra_files,
}

if __name__ == "__main__":
    run_checks(__doc__)
