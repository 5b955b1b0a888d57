"""Detection and repair of faults in the stored intensities of a scan: overflow, offset and clipping."""

from itertools import product

import numpy as np

from bids_app.core.errors import DataError
from bids_app.core.imaging.sampling import sample_nearest
from bids_app.core.imaging.volume import Volume
from bids_app.core.messages import Message

_MAX_CLIPPED_FRACTION = 0.05  # of brain voxels
_MAX_WRAPAROUND_FRACTION = 5e-4  # of pairs of adjacent brain voxels


def compute_corner_means(data: np.ndarray) -> list[float]:
    """Return the mean intensity in each of the eight corners of `data`, most of which contain only air."""
    return [float(data[i, j, k].mean()) for i, j, k in product((slice(6), slice(-6, None)), repeat=3)]


def _has_signed_overflow(data: np.ndarray) -> bool:
    """Return whether the most negative voxels adjoin the brightest, as when unsigned values are stored as signed."""
    max_value = data.max()
    threshold = -0.5 * max_value
    if not data.min() < threshold < 0:
        return False
    previous = data[:-1]
    following = data[1:]
    neighbour_values = np.concatenate(
        [following[(previous < threshold) & (following > 0)], previous[(following < threshold) & (previous > 0)]]
    )
    return bool(neighbour_values.size and np.median(neighbour_values) > 0.3 * max_value)


def repair_intensities(scan: Volume) -> tuple[Volume, list[Message]]:
    """Return `scan` with a background of zero and no negative values, and a note for any repair."""
    data = scan.data
    if _has_signed_overflow(data):
        # Wrapped values reach both limits of the integer type, so its range is twice the largest magnitude.
        unwrapped = np.where(data < 0, data + 2 * max(data.max(), -data.min()), data)
        note = Message(
            "t1w_overflow_repaired", t"Its brightest values had overflowed into negative numbers, and were restored."
        )
        return scan.with_data(unwrapped), [note]
    background = float(np.median(compute_corner_means(data)))
    if background < -0.02 * data.max():
        note = Message("t1w_offset_removed", t"Its background was negative, and was moved to zero.")
        return scan.with_data(np.maximum(data - background, 0)), [note]
    # Interpolation leaves ringing in a zero background, which would prevent the detection of skull stripping.
    return scan.with_data(data * (data > 1e-3 * np.percentile(data[::3, ::3, ::3], 99.9))), []


def check_intensity_range(image: Volume, brain_points: np.ndarray) -> None:
    """Raise `DataError` if the intensities at `brain_points` were irreversibly clipped or wrapped around."""
    max_value = image.data.max()
    values, neighbour_values = (sample_nearest(image, brain_points + step * image.affine[:3, :1]) for step in (0, 1))
    clipped_fraction = np.mean(values >= max_value)
    if clipped_fraction > _MAX_CLIPPED_FRACTION:
        raise DataError(
            f"{clipped_fraction:.0%} of the brain is clipped at the highest stored value, so white matter cannot be "
            "measured; convert the scan again, with more bits"
        )
    is_wraparound = (np.abs(values - neighbour_values) > 0.8 * max_value) & (values * neighbour_values > 0)
    if np.mean(is_wraparound) > _MAX_WRAPAROUND_FRACTION:
        raise DataError(
            "the brain's brightest values have overflowed and wrapped around to zero; convert the scan again, "
            "with more bits"
        )
