"""Displacement fields with a prescribed local change in volume, from Poisson's equation."""

import numpy as np
from scipy import fft

from bids_app.core.imaging.filters import smooth_volume
from bids_app.core.imaging.sampling import sample_volume
from bids_app.core.imaging.volume import Volume


def solve_displacement_from_divergence(divergence: Volume) -> np.ndarray:
    """Solve by FFT for the curl-free displacement with the given `divergence`, as (3, i, j, k) in world mm."""
    grid = divergence.grid
    padded_shape = [fft.next_fast_len(n + 8, real=True) for n in grid.shape]
    frequencies = [fft.fftfreq(padded_shape[0]), fft.fftfreq(padded_shape[1]), fft.rfftfreq(padded_shape[2])]
    wavenumbers = np.ix_(
        *[(2 * np.pi * f / zoom).astype("f4") for f, zoom in zip(frequencies, grid.zooms, strict=True)]
    )
    potential = fft.rfftn(divergence.data, padded_shape) / -np.maximum(sum(k * k for k in wavenumbers), 1e-12)
    box = tuple(slice(n) for n in grid.shape)
    axis_displacements = np.stack([fft.irfftn(1j * k * potential, padded_shape)[box] for k in wavenumbers])
    return np.tensordot((grid.affine[:3, :3] / grid.zooms).astype("f4"), axis_displacements, 1)


def compute_compensating_change(compliant_fraction: np.ndarray, log_ratio: Volume, sigma_mm: float = 6.0) -> np.ndarray:
    """Redistribute the volume change `log_ratio` to nearby compliant voxels, such as CSF.

    Subtracting the result from `log_ratio` conserves the total volume. `compliant_fraction` is the fraction of each
    voxel that can absorb a change, and `sigma_mm` the width of the Gaussian neighbourhood.
    """
    local_capacity = smooth_volume(log_ratio.with_data(compliant_fraction), sigma_mm).data + 1e-3
    return compliant_fraction * smooth_volume(log_ratio.with_data(log_ratio.data / local_capacity), sigma_mm).data


def build_volume_change_deformation(
    log_ratio: Volume, compensating_fraction: np.ndarray, radius_mm: float = 6.0, max_log_step: float = 0.1
) -> Volume:
    """Return a deformation that multiplies the local volume by `exp(log_ratio)`.

    The deformation holds, at each point of the deformed image, the displacement in mm to its source in the original.

    Parameters
    ----------
    log_ratio : Volume
    compensating_fraction : ndarray
        On the grid of `log_ratio`, the fraction of the tissue that takes the opposite change (CSF, for atrophy). All
        other tissue may be displaced, but its volume is preserved.
    radius_mm : float
        Approximate distance within which a change is compensated.
    max_log_step : float
        The largest log ratio that one step of the integration applies.
    """
    compensation = compute_compensating_change(compensating_fraction, log_ratio, radius_mm)
    fields = log_ratio.with_data(np.stack([log_ratio.data, compensation]))
    points = log_ratio.grid.compute_points()
    step_count = int(np.abs(log_ratio.data).max() / max_log_step) + 1
    deformation = log_ratio.with_data(np.zeros_like(points))
    for step in range(step_count):
        change, offset = (sample_volume(fields, points + deformation.data) if step else fields.data) / step_count
        change -= offset
        change -= np.abs(offset) * (change.sum() / (np.abs(offset).sum() + 1e-12))  # conserves the total volume
        displacement = solve_displacement_from_divergence(log_ratio.with_data(-change))
        if step:
            displacement += sample_volume(deformation, points + displacement, extend_edges=True)
        deformation = log_ratio.with_data(displacement)
    return deformation
