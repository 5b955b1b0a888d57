"""A filter that whitens the differences between visits, which turns least squares into generalised least squares.

Those differences are far from white noise. Motion adds ghosts that run in one direction, and pulsation and shading
dominate the low frequencies.
"""

from dataclasses import dataclass

import numpy as np
from scipy import fft, ndimage

from bids_app.core.imaging.filters import smooth_volume
from bids_app.participant.longitudinal.cells import compute_wide_local_mean
from bids_app.participant.longitudinal.template import TEMPLATE_VOXEL_MM, ParticipantTemplate, VisitComparison

_SPECTRUM_SIGMA_BINS = 1.5
_TAPER_SIGMA_MM = 2
# Above this fraction of a scan's Nyquist frequency, its spectrum is mostly that of the interpolation.
_MAX_NYQUIST_FRACTION = 0.9
_MIN_NOISE_FRACTION = 0.1  # of the median power, which limits the gain


@dataclass(frozen=True, eq=False)
class SpectralFilter:
    """A zero-phase filter on the template's grid."""

    gains: np.ndarray  # in the layout of `rfftn`

    def apply(self, image: np.ndarray) -> np.ndarray:
        return fft.irfftn(fft.rfftn(image) * self.gains, image.shape)


def _compute_squared_frequencies(shape: tuple[int, ...]) -> np.ndarray:
    """Compute the squared magnitude of each frequency of `rfftn`, in cycles per mm."""
    axes = fft.fftfreq(shape[0]), fft.fftfreq(shape[1]), fft.rfftfreq(shape[2])
    x, y, z = np.ix_(*(np.square(axis / TEMPLATE_VOXEL_MM, dtype=np.float32) for axis in axes))
    return x + y + z


def _estimate_power_spectrum(images: list[np.ndarray], taper: np.ndarray) -> np.ndarray:
    power = sum(np.abs(fft.rfftn(image * taper)) ** 2 for image in images)
    return ndimage.gaussian_filter(power, _SPECTRUM_SIGMA_BINS, mode=("wrap", "wrap", "reflect"), truncate=2.5)


def fit_whitening_filter(template: ParticipantTemplate, comparison: VisitComparison) -> SpectralFilter:
    """Fit the filter that whitens the residuals of `comparison`, at the frequencies where its mean image has signal.

    The filter preserves the energy of that signal's gradient, so that a penalty on the displacement has the same
    effect at any level of noise.
    """
    mean_image = comparison.mean_image
    visit_count = len(template.visits)
    taper = smooth_volume(mean_image.with_data(template.comparable_mask), _TAPER_SIGMA_MM).data ** 4
    image_power = _estimate_power_spectrum([mean_image.data - compute_wide_local_mean(mean_image, taper, 8)], taper)
    noise_power = _estimate_power_spectrum(comparison.residuals, taper) / (visit_count - 1)
    squared_frequencies = _compute_squared_frequencies(taper.shape)
    scan_voxel_mm = max(visit.voxel_mm for visit in template.visits)
    is_in_band = squared_frequencies < (_MAX_NYQUIST_FRACTION / 2 / scan_voxel_mm) ** 2
    signal_power = np.maximum(image_power - noise_power / visit_count, 0)
    noise_floor = _MIN_NOISE_FRACTION * np.median(noise_power[is_in_band]) + 1e-6 * np.median(image_power)
    squared_gains = is_in_band * signal_power / image_power / (noise_power + noise_floor)
    gradient_power = squared_frequencies * signal_power
    return SpectralFilter(np.sqrt(squared_gains / np.average(squared_gains, weights=gradient_power), dtype=np.float32))
