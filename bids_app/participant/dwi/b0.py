"""The b=0 volumes of a series, on which every diffusivity depends: attaching missing ones and dropping false ones."""

from dataclasses import replace

import numpy as np
from scipy import stats

from bids_app.core.imaging.filters import smooth_to_resolution
from bids_app.core.imaging.volume import Volume
from bids_app.core.messages import Message
from bids_app.participant.dwi.gradients import GradientTable, require_plausible_diffusivity
from bids_app.participant.dwi.series import DwiSeries

_RESOLUTION_MM = 10  # coarse enough that motion between two volumes is negligible
_MAX_LOG_DIFFERENCE = 0.2  # at the median voxel; a trace image at b = 1000 differs by 0.7
# Median absolute deviation of log(b=0 signal / diffusivity). T2 and the receive field give a true b=0 volume more.
_MIN_LOG_RATIO_MAD = 0.04


def _can_supply_b0(source: DwiSeries, series: DwiSeries) -> bool:
    """Return whether `source` has b=0 volumes with the grid, phase encoding and echo time of `series`."""
    has_same_encoding = (
        series.phase_encoding.compare_polarity(source.phase_encoding) > 0
        if series.phase_encoding and source.phase_encoding
        else True
    )
    source_grid = source.image.grid
    grid = series.image.grid
    has_same_grid = source_grid.shape == grid.shape and np.allclose(source_grid.affine, grid.affine, atol=0.01)
    return source.has_b0 and has_same_encoding and has_same_grid and series.has_same_echo_time(source)


def attach_missing_b0(candidates: list[DwiSeries]) -> tuple[list[DwiSeries], list[Message]]:
    """Prepend the b=0 volumes of a matching candidate to each series that has none, and return the series and notes.

    Candidates with only b=0 volumes are preferred, and are removed from the result once used. All of them are
    attached, since one may be a trace image.
    """
    completed_series = []
    consumed_series = []
    notes = []
    for series in candidates:
        sources = [] if series.has_b0 else [source for source in candidates if _can_supply_b0(source, series)]
        if sources:
            b0_only_sources = [source for source in sources if source.direction_count == 0]
            consumed_series += b0_only_sources
            b0_parts = [source.select_volumes(source.gradients.bvals == 0) for source in b0_only_sources or sources[:1]]
            image = series.image.with_data(np.concatenate([part.image.data for part in (*b0_parts, series)]))
            gradients = GradientTable.concatenate([part.gradients for part in (*b0_parts, series)])
            series = replace(series, image=image, gradients=gradients)
            source_names = [part.name for part in b0_parts]
            notes.append(
                Message("b0_attached", t"{series.name} has no b=0 volume, so it takes that of {source_names:and}.")
            )
        completed_series.append(series)
    return [series for series in completed_series if series not in consumed_series], notes


def _detect_adc_maps(b0_signal: np.ndarray, weighted_signal: np.ndarray) -> np.ndarray:
    """Mark the rows of (volume, voxel) `b0_signal` that are proportional to the diffusivity from another row.

    An ADC map is stored in arbitrary units, so its intensity alone does not distinguish it from a b=0 volume.
    """
    log_b0 = np.log(np.maximum(b0_signal, 1e-30))
    log_diffusivities = np.log(np.maximum(log_b0 - np.log(np.maximum(weighted_signal, 1e-30)).mean(0), 1e-3))
    is_reference = np.median(log_diffusivities, axis=1) > np.log(_MAX_LOG_DIFFERENCE)
    deviations = [stats.median_abs_deviation(volume - log_diffusivities[is_reference], axis=1) for volume in log_b0]
    is_adc_map = np.array([(deviation < _MIN_LOG_RATIO_MAD).any() for deviation in deviations])
    return is_adc_map & ~is_adc_map.all()


def drop_mislabelled_b0(series: DwiSeries, brain_mask: Volume) -> tuple[DwiSeries, list[Message]]:
    """Drop volumes that are wrongly labelled b=0, such as a trace image or an ADC map, with one note for each.

    True b=0 volumes agree with each other, and imply a plausible diffusivity within `brain_mask`.
    """
    if not series.gradients.can_fit_tensor():
        return series, []
    tensor_indices = np.flatnonzero(series.gradients.select_tensor_volumes())
    shells = series.gradients[tensor_indices].group_by_shell()
    b0_shell, *_, highest_shell = (tensor_indices[shell] for shell in shells)
    images = np.concatenate([series.image.data[b0_shell], [series.image.average_channels(highest_shell)]])
    voxel_indices = np.argwhere(brain_mask.data)[::20].T
    smoothed = smooth_to_resolution(series.image.with_data(images), _RESOLUTION_MM)
    log_signal = np.log(np.maximum(smoothed.data[:, *voxel_indices], 1e-30))
    log_b0 = log_signal[:-1]
    diffusivities = np.median(log_b0 - log_signal[-1], axis=1) / series.gradients.bvals[highest_shell].mean()
    is_plausible = require_plausible_diffusivity(diffusivities, series.name)
    signal = series.image.data[:, *voxel_indices]
    is_adc_map = _detect_adc_maps(signal[b0_shell], signal[highest_shell])

    agreement = np.array([np.median(np.abs(log_b0 - volume), axis=1) < _MAX_LOG_DIFFERENCE for volume in log_b0])
    reference_index = np.argmax(agreement.sum(1) * (is_plausible & ~is_adc_map))
    mislabelled_indices = b0_shell[is_adc_map | ~agreement[reference_index]]
    if not len(mislabelled_indices):
        return series, []
    notes = [
        Message(
            "b0_mislabelled",
            t"Volume {volume_number} of {series.name} is labelled b=0 but lacks b=0 contrast (it may be a trace image "
            t"or an ADC map), and was dropped.",
        )
        for volume_number in (mislabelled_indices + 1).tolist()
    ]
    return series.select_volumes(np.delete(np.arange(len(series.gradients)), mislabelled_indices)), notes
