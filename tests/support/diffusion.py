"""Simulated signals and series for the tests of the diffusion pipeline."""

from dataclasses import replace

import numpy as np

from bids_app.core.imaging.sampling import resample_volume, sample_volume
from bids_app.participant.dwi.distortion import DistortionField
from bids_app.participant.dwi.gradients import GradientTable
from bids_app.simulate.artefacts import add_rician_noise
from bids_app.simulate.scanner import DwiProtocol, simulate_dwi


def generate_random_tensors(rng, count):
    """Return (count, 3, 3) tensors with random eigenvectors, and eigenvalues of 0.2e-3 to 1.8e-3 mm²/s."""
    eigenvectors = np.linalg.qr(rng.standard_normal((count, 3, 3)))[0]
    return eigenvectors * rng.uniform(0.2e-3, 1.8e-3, (count, 1, 3)) @ eigenvectors.transpose(0, 2, 1)


def draw_shells(rng, *bvals, direction_count=20):
    """Return a gradient table with one b=0 volume and `direction_count` directions for each of `bvals`."""
    return GradientTable.concatenate(
        [DwiProtocol(direction_count=direction_count, bval=bval).draw_gradients(rng) for bval in bvals]
    )


def simulate_tensor_signal(tensors, gradients):
    """Return the noise-free (volume, voxel) signal of `tensors`, with S0 = 500."""
    exponent = np.einsum("v,vi,nij,vj->vn", gradients.bvals, gradients.vectors, tensors, gradients.vectors)
    return (500 * np.exp(-exponent)).astype(np.float32)


def simulate_motionless_series(head, protocol, rng, **options):
    """Call `simulate_dwi` with `options`, newly drawn gradients and the identity as every pose."""
    gradients = protocol.draw_gradients(rng)
    return simulate_dwi(head, protocol, gradients, np.tile(np.eye(4), (len(gradients), 1, 1)), rng, **options)


def simulate_frontal_distortion(series, polarity):
    """Displace the frontal lobe by up to 6 mm. Return the series with this `polarity`, and the true displacement."""
    points = series.image.grid.compute_points()
    displacement_mm = 6 * np.exp(-((points - np.array([0, 45, 0], np.float32)[:, None, None, None]) ** 2).sum(0) / 1200)
    phase_encoding = replace(series.phase_encoding, direction=polarity * series.phase_encoding.direction)
    field = DistortionField(series.image.with_data(displacement_mm), phase_encoding)
    source_points = points
    for _ in range(15):  # fixed-point iteration for the inverse of the field
        displaced_points, jacobian = field.displace_points(source_points)
        source_points = source_points + points - displaced_points
    image = series.image.with_data(np.maximum(sample_volume(series.image, source_points, "cubic"), 0) / jacobian)
    distorted = replace(series, name=f"polarity{polarity}", image=image, phase_encoding=phase_encoding)
    return distorted, field.displacement_mm


def downsample_series(series, voxel_mm=4):
    """Resample `series` to `voxel_mm`, and add new noise."""
    image = resample_volume(series.image, series.image.grid.with_spacing(voxel_mm))
    noisy_image = image.with_data(add_rician_noise(image.data, 10, np.random.default_rng(0)))
    return replace(series, image=noisy_image, file_grid=image.grid)


def replace_gradient_vectors(series, vectors):
    return replace(series, gradients=GradientTable(series.gradients.bvals, vectors))


def replace_phase_encoding(aligned, phase_encoding):
    return replace(aligned, series=replace(aligned.series, phase_encoding=phase_encoding))
