"""A simulated off-resonance field: the distortion that it causes, and the scans that measure it, as BIDS files.

Signal is displaced along the file's voxel axes, as the sidecar specifies, independently of the code that corrects it.
"""

from dataclasses import replace
from pathlib import Path

import numpy as np

from bids_app.core.imaging.filters import smooth_to_resolution, smooth_volume
from bids_app.core.imaging.sampling import sample_volume
from bids_app.core.imaging.volume import Grid, Volume, apply_affine
from bids_app.dataset import files
from bids_app.dataset.images import write_image
from bids_app.participant.dwi.series import DwiSeries, PhaseEncoding
from bids_app.simulate.artefacts import add_rician_noise, draw_random_pose
from bids_app.simulate.raw_dataset import write_raw_dwi
from simulators.artefacts import apply_head_motion

FIELDMAP_KINDS = ("epi", "epi-pair", "sbref-pair", "phasediff", "phases", "Hz", "rad/s", "T")
READOUT_TIME = 0.02  # s
_ECHO_TIMES = 0.00492, 0.00984  # s; their phase difference wraps for a field beyond 102 Hz
_UNITS_PER_HERTZ = {"Hz": 1, "rad/s": 2 * np.pi, "T": 1 / 42.577e6}
# Above the frontal sinus and each ear: the offset from the brain's centre in mm, the peak in Hz, and the SD in mm.
_GAUSSIAN_SOURCES = (((0, 50, -10), 150, 22), ((50, -5, -25), -90, 18), ((-50, -5, -25), -90, 18))


def compute_field_hz(points: np.ndarray, centre: np.ndarray) -> np.ndarray:
    """Return the field in Hz at (3, ...) world `points`, for a brain at `centre`."""
    field_hz = np.zeros(points.shape[1:], np.float32)
    for offset_mm, peak_hz, sigma_mm in _GAUSSIAN_SOURCES:
        field_hz += peak_hz * np.exp(-0.5 * ((points.T - centre - offset_mm) ** 2).sum(-1).T / sigma_mm**2)
    return field_hz


def simulate_distortion(series: DwiSeries, centre: np.ndarray, direction_code: str) -> DwiSeries:
    """Return `series` as acquired with the PhaseEncodingDirection `direction_code`, such as "j-"."""
    image = series.image.reorient_to(series.file_grid.affine)
    axis = "ijk".index(direction_code[0])
    sign = -1 if "-" in direction_code else 1
    shifts = np.moveaxis(sign * READOUT_TIME * compute_field_hz(image.grid.compute_points(), centre), axis, -1)
    indices = np.arange(shifts.shape[-1])
    source_positions = np.apply_along_axis(lambda shift: np.interp(indices, indices + shift, indices), -1, shifts)
    voxels = np.indices(image.grid.shape, np.float32)
    voxels[axis] = np.moveaxis(source_positions, -1, axis)
    jacobian = np.gradient(voxels[axis], axis=axis)
    signal = np.maximum(sample_volume(image, apply_affine(image.affine, voxels), "cubic"), 0) * jacobian
    phase_encoding = PhaseEncoding(sign * image.affine[:3, axis] / image.grid.zooms[axis], True, READOUT_TIME)
    return replace(series, image=image.with_data(signal).as_ras(), phase_encoding=phase_encoding)


def _simulate_epi_references(
    kind: str, series: DwiSeries, centre: np.ndarray, direction_code: str, rng: np.random.Generator
) -> dict[str, DwiSeries]:
    """Return b=0 images by their `dir` label, after head motion. A pair also differs from `series` in contrast."""
    b0_series = series.select_volumes(np.arange(1))
    pose = draw_random_pose(rng, 1, 1, centre)
    signal = apply_head_motion(b0_series.image, pose).data / np.percentile(b0_series.image.data, 90)
    direction_codes = {"rev": direction_code[0] if "-" in direction_code else f"{direction_code}-"}
    if kind != "epi":
        direction_codes["fwd"] = direction_code
        signal = np.tanh(signal)
    moved_centre = apply_affine(pose, centre[:, None])[:, 0]
    references = {}
    for label, code in direction_codes.items():
        image = b0_series.image.with_data(1000 * add_rician_noise(signal, 0.02, rng))
        references[label] = simulate_distortion(replace(b0_series, image=image), moved_centre, code)
    return references


def _simulate_gradient_echo(
    kind: str, series: DwiSeries, centre: np.ndarray, rng: np.random.Generator
) -> dict[str, tuple]:
    """Return images and sidecars by suffix, on their own grid, after head motion and without bright CSF."""
    corners = series.image.grid.compute_corners()
    grid = Grid.from_bounds(tuple(corners.min(1)), tuple(corners.max(1)), 3.5)
    points = apply_affine(draw_random_pose(rng, 2, 2, centre), grid.compute_points())
    b0_mean, weighted_mean = (series.image.average_channels(shell) for shell in series.gradients.group_by_shell()[:2])
    density = smooth_to_resolution(series.image.with_data(np.sqrt(b0_mean * weighted_mean)), 3.5)
    magnitude = np.tanh(1.5 * sample_volume(density, points) / np.percentile(density.data, 90))
    coil_phase = 40 * smooth_volume(Volume(rng.standard_normal(grid.shape, np.float32), grid.affine), 20).data
    field_hz = compute_field_hz(points, centre)
    noise = 0.02 * rng.standard_normal((2, *grid.shape, 2)) @ [1, 1j]
    echoes = noise + [magnitude * np.exp(1j * (coil_phase + 2 * np.pi * field_hz * time)) for time in _ECHO_TIMES]
    phase_difference = np.angle(echoes[1] * echoes[0].conj())

    magnitude_suffix = "magnitude" if kind in _UNITS_PER_HERTZ else "magnitude1"
    images: dict[str, tuple] = {magnitude_suffix: (1000 * np.abs(echoes[0]), {})}
    if kind == "phasediff":
        sidecar = {"EchoTime1": _ECHO_TIMES[0], "EchoTime2": _ECHO_TIMES[1]}
        images["phasediff"] = np.rint(4096 * phase_difference / np.pi), sidecar
    elif kind == "phases":
        for number, (echo, time) in enumerate(zip(echoes, _ECHO_TIMES, strict=True), 1):
            images[f"phase{number}"] = np.rint(4095 * (np.angle(echo) / (2 * np.pi) + 0.5)), {"EchoTime": time}
    else:
        radians_per_hertz = 2 * np.pi * (_ECHO_TIMES[1] - _ECHO_TIMES[0])
        error_hz = np.angle(np.exp(1j * (phase_difference - radians_per_hertz * field_hz))) / radians_per_hertz
        images["fieldmap"] = (field_hz + error_hz) * _UNITS_PER_HERTZ[kind], {"Units": kind}
    return {suffix: (Volume(data.astype("f4"), grid.affine), sidecar) for suffix, (data, sidecar) in images.items()}


def write_distorted_visit(
    participant_directory: Path, kind: str, series: DwiSeries, centre: np.ndarray, direction_code: str
) -> None:
    """Write `series` with distortion, and a measurement of the field. `kind` is one of `FIELDMAP_KINDS`."""
    rng = np.random.default_rng(list(f"{kind}{direction_code}".encode()))
    participant_id = participant_directory.name
    dwi_path = f"dwi/{participant_id}_dwi.nii.gz"
    write_raw_dwi(participant_directory / dwi_path, simulate_distortion(series, centre, direction_code))
    if kind.startswith(("epi", "sbref")):
        datatype, suffix = ("fmap", "epi") if kind.startswith("epi") else ("dwi", "sbref")
        for label, reference in _simulate_epi_references(kind, series, centre, direction_code, rng).items():
            stem = participant_directory / datatype / f"{participant_id}_dir-{label}_{suffix}"
            write_raw_dwi(stem.with_suffix(".nii.gz"), reference)
            stem.with_suffix(".bval").unlink()
            stem.with_suffix(".bvec").unlink()
        return
    for suffix, (image, sidecar) in _simulate_gradient_echo(kind, series, centre, rng).items():
        stem = participant_directory / "fmap" / f"{participant_id}_{suffix}"
        write_image(stem.with_suffix(".nii.gz"), image)
        files.write_json(stem.with_suffix(".json"), sidecar | {"IntendedFor": dwi_path})
