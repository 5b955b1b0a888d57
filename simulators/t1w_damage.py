"""Simulated effects of ageing, disease, surgery and file conversion on a T1w, with a known ground truth."""

import numpy as np
from scipy.interpolate import make_interp_spline

from bids_app.core.imaging.filters import apply_ramp, smooth_volume
from bids_app.core.imaging.morphology import dilate_mask
from bids_app.core.imaging.sampling import sample_volume
from bids_app.core.imaging.volume import Volume
from bids_app.participant.anat.leads import Lead


def simulate_global_atrophy(
    scan: Volume, cavity_mask: np.ndarray, csf_intensity: np.ndarray, centre: np.ndarray, volume_ratio: float
) -> Volume:
    """Scale the contents of `cavity_mask` by `volume_ratio` about `centre`, and fill the gap with `csf_intensity`."""
    points = scan.with_data(cavity_mask).find_nonzero_points()
    source_points = centre[:, None] + (points - centre[:, None]) / np.cbrt(volume_ratio)
    data = scan.data.copy()
    data[cavity_mask] = sample_volume(
        scan.with_data(np.where(cavity_mask, scan.data, csf_intensity)), source_points, extend_edges=True
    )
    return scan.with_data(data)


def make_periventricular_mask(
    ventricle_mask: Volume, white_mask: np.ndarray, cortex_mask: np.ndarray, radius_mm: float
) -> np.ndarray:
    """Return the white matter within `radius_mm` of the ventricles, without the U-fibres, which lesions spare."""
    return (
        white_mask
        & dilate_mask(ventricle_mask, radius_mm).data
        & ~dilate_mask(ventricle_mask.with_data(cortex_mask), 3).data
    )


def add_lesions(scan: Volume, lesion_mask: np.ndarray, signal_loss: float) -> Volume:
    """Reduce the intensity in `lesion_mask` by the fraction `signal_loss`, with smooth edges."""
    return scan.with_data(
        scan.data * (1 - np.float32(signal_loss) * smooth_volume(scan.with_data(lesion_mask), 1).data)
    )


def add_cavity(
    scan: Volume, brain_mask: np.ndarray, centre: np.ndarray, semi_axes_mm: tuple[float, float, float], intensity: float
) -> tuple[Volume, Volume]:
    """Fill the part of an ellipsoid that is in `brain_mask` with `intensity`, and return the scan and its mask."""
    offsets = np.moveaxis(scan.grid.compute_points(), 0, -1) - centre
    cavity_mask = scan.with_data(brain_mask & (np.linalg.norm(offsets / semi_axes_mm, axis=-1) < 1))
    fraction = smooth_volume(cavity_mask, 0.8).data
    return scan.with_data(scan.data * (1 - fraction) + np.float32(intensity) * fraction), cavity_mask


def add_lead(scan: Volume, tip: np.ndarray, entry: np.ndarray) -> Volume:
    """Remove 90% of the signal in a tube of about 4 mm diameter between the world points `tip` and `entry`."""
    distance = Lead(tip, entry).compute_distance(scan.grid.compute_points().reshape(3, -1)).reshape(scan.data.shape)
    return scan.with_data((scan.data * (0.1 + 0.9 * apply_ramp(distance, 1.5, 2.5))).astype(np.float32))


def zero_beyond_plane(
    scan: Volume, brain_mask: np.ndarray, normal: tuple[float, float, float], removed_fraction: float
) -> Volume:
    """Zero the voxels beyond the plane with this `normal` that removes `removed_fraction` of `brain_mask`."""
    height = np.tensordot(normal, scan.grid.compute_points(), 1)
    return scan.with_data(scan.data * (height <= np.quantile(height[brain_mask], 1 - removed_fraction)))


def simulate_thick_slices(scan: Volume, axis: int, thickness_mm: float, order: int = 1) -> Volume:
    """Average `scan` into slices of `thickness_mm` along `axis`, and interpolate back with a spline of `order`."""
    voxel_count = scan.data.shape[axis]
    voxels_per_slice = thickness_mm / scan.grid.zooms[axis]
    edges = np.arange(0, voxel_count, voxels_per_slice)
    cumulative_sums = np.cumulative_sum(scan.data, axis=axis, dtype=float, include_initial=True)
    slices = (
        np.diff(make_interp_spline(np.arange(voxel_count + 1), cumulative_sums, 1, axis=axis)(edges), axis=axis)
        / voxels_per_slice
    )
    centres = edges[:-1] + (voxels_per_slice - 1) / 2
    data = make_interp_spline(centres, slices, order, axis=axis)(np.clip(np.arange(voxel_count), *centres[[0, -1]]))
    return scan.with_data(np.ascontiguousarray(np.rint(data), np.float32))


def simulate_integer_overflow(scan: Volume, overflow_intensity: float) -> Volume:
    """Store `scan` as uint16 with `overflow_intensity` at half the range, and reinterpret the values as int16."""
    stored = np.clip(scan.data * (32768 / overflow_intensity), 0, 65535).astype(np.uint16)
    return scan.with_data(stored.view(np.int16).astype(np.float32))
