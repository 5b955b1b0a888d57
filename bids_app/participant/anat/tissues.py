"""Partial-volume fractions of CSF, grey matter and white matter, estimated from intensity.

The atlas constrains only where a tissue can occur, not its fraction, so a thin cortex or an atrophic nucleus is not
biased toward the template.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np

from bids_app.core.atlases import labels, pack
from bids_app.core.errors import DataError
from bids_app.core.imaging.filters import apply_ramp, compute_gradient_magnitude, smooth_volume
from bids_app.core.imaging.sampling import sample_labels
from bids_app.core.imaging.volume import Volume
from bids_app.core.runtime.kernels import inline_kernel, kernel

TISSUE_NAMES = ("CSF", "GM", "WM")
CSF, GREY, WHITE = range(3)  # channel indices
# In the order of `TISSUE_NAMES`; see `fit_tissue_model`.
_INTENSITY_PERCENTILES = (25, 50, 50)
_MAX_GRADIENT_PERCENTILES = (30, 100, 30)
_MIN_CORE_VOXEL_COUNT = 50


@inline_kernel
def _unmix_two_tissues(intensity: float, dark: float, bright: float, margin: float) -> float:
    """Return the brighter tissue's fraction. Within `margin` of either end a voxel is pure, so noise adds no tissue."""
    return min(max(((intensity - dark) / (bright - dark) - margin) / (1 - 2 * margin), 0.0), 1.0)


@kernel
def _unmix_three_tissues(
    intensity: np.ndarray, support: np.ndarray, csf: float, grey: float, white: float
) -> np.ndarray:
    fractions = np.empty((3, intensity.size), np.float32)
    for n in range(intensity.size):
        brain_support = support[0, n]
        grey_support = support[1, n]
        csf_border = support[2, n]
        # Far from grey matter, as along the ventricles, an intermediate intensity is white matter mixed with CSF.
        white_beside_csf = (1 - grey_support) * _unmix_two_tissues(intensity[n], csf, white, 0.25)
        white_beside_grey = grey_support * _unmix_two_tissues(intensity[n], grey, white, 0.12)
        tissue = grey_support * _unmix_two_tissues(intensity[n], csf, grey + csf_border * (white - grey), 0.12)
        fractions[1, n] = brain_support * max(tissue - white_beside_grey, 0)
        fractions[2, n] = brain_support * (min(white_beside_grey, tissue) + white_beside_csf)
        fractions[0, n] = max(1 - fractions[1, n] - fractions[2, n], 0)
    return fractions


@dataclass(frozen=True)
class TissueModel:
    """The intensity of each pure tissue."""

    csf: float
    grey: float
    white: float

    def standardise_intensity(self, intensity: np.ndarray) -> np.ndarray:
        """Map `intensity` to a scanner-independent scale: 0 in CSF, 1 in grey matter and 2 in white matter."""
        above_grey = np.clip((intensity - self.grey) / (self.white - self.grey), 0, 1.4)
        return apply_ramp(intensity, self.csf, self.grey) + above_grey

    def compute_fractions(self, intensity: np.ndarray, support: np.ndarray) -> np.ndarray:
        """Return CSF, grey and white fractions that sum to 1, with shape (3, *intensity.shape).

        `support` is `load_tissue_support()` sampled at the same points as `intensity`.
        """
        fractions = _unmix_three_tissues(intensity.ravel(), support.reshape(3, -1), self.csf, self.grey, self.white)
        return fractions.reshape(3, *intensity.shape)


TEMPLATE_TISSUE_MODEL = TissueModel(24.1, 65.9, 87.4)  # the result of `fit_tissue_model` on the template


@cache
def load_tissue_support() -> Volume:
    """Return three template maps in [0, 1]: the support of brain, that of grey matter, and the CSF border map."""
    grey_prior, white_prior = smooth_volume(pack.load_tissue_priors(), 1.5).data
    brain_support = apply_ramp(grey_prior + white_prior, 0.05, 0.25) * pack.load_intracranial_mask().data
    return pack.load_tissue_priors().with_data(
        np.stack([brain_support, apply_ramp(grey_prior, 0.03, 0.15), pack.load_csf_border_map().data])
    )


@cache
def load_standardised_template() -> Volume:
    """Return the T1w template on the scale of `TissueModel.standardise_intensity`, with zero outside the skull."""
    return pack.load_t1w_template().with_data(
        TEMPLATE_TISSUE_MODEL.standardise_intensity(pack.load_t1w_template().data) * pack.load_intracranial_mask().data
    )


@cache
def load_template_fractions() -> Volume:
    """Return the template's own fractions of CSF, grey matter and white matter."""
    template = pack.load_t1w_template()
    return template.with_data(TEMPLATE_TISSUE_MODEL.compute_fractions(template.data, load_tissue_support().data))


@cache
def load_tissue_core_labels() -> Volume:
    """Return template labels of each tissue's most certain voxels: 1 ventricles, 2 cortex, 3 deep white matter."""
    grey_labels = pack.load_atlas("Neuromorphometrics").labels.data[1]
    grey_prior, white_prior = pack.load_tissue_priors().data
    core_masks = [
        np.isin(grey_labels, labels.VENTRICLES),
        (grey_labels >= labels.FIRST_CORTICAL_LABEL) & (grey_prior > 0.85),
        np.isin(grey_labels, labels.CEREBRAL_WHITE) & (white_prior > 0.95),
    ]
    return pack.load_tissue_priors().with_data(np.select(core_masks, [np.uint8(1), np.uint8(2), np.uint8(3)]))


def fit_tissue_model(image: Volume, template_points: np.ndarray, valid_mask: np.ndarray | bool = True) -> TissueModel:
    """Estimate the intensity of each pure tissue from the voxels in its core.

    CSF and white matter use only the voxels of lowest gradient, which have the least partial volume. Grey matter uses
    all voxels, because in a thin cortex those of low gradient are white matter, which would conceal the atrophy.

    Parameters
    ----------
    image : Volume
        Bias-corrected T1w.
    template_points : ndarray of shape (3, *image_shape)
        Template coordinates of each voxel.
    valid_mask : ndarray or bool
        Voxels to use; all by default.

    Raises
    ------
    DataError
        If a core has too few voxels, or the intensities do not increase from CSF to grey to white matter.
    """
    core_labels = sample_labels(load_tissue_core_labels(), template_points) * valid_mask
    gradient = compute_gradient_magnitude(image)
    intensities = []
    for label_id, (tissue, intensity_percentile, gradient_percentile) in enumerate(
        zip(TISSUE_NAMES, _INTENSITY_PERCENTILES, _MAX_GRADIENT_PERCENTILES, strict=True), 1
    ):
        core_mask = core_labels == label_id
        if core_mask.sum() < _MIN_CORE_VOXEL_COUNT:
            raise DataError(f"no {tissue} was found where the template has it; the scan must show a whole head")
        is_homogeneous = gradient[core_mask] <= np.percentile(gradient[core_mask], gradient_percentile)
        intensities.append(float(np.percentile(image.data[core_mask][is_homogeneous], intensity_percentile)))
    csf, grey, white = intensities
    # Around narrow ventricles, the voxels of lowest gradient can be lesions.
    csf = min(csf, float(np.percentile(image.data[core_labels == 1], 3)) + 0.06 * white)
    if not (csf < 0.85 * grey and grey < 0.97 * white):
        raise DataError(
            f"the intensities of CSF and grey matter are {csf / white:.2f} and {grey / white:.2f} of white matter's, "
            "expected CSF < grey < white in a T1w; check the scan's contrast and orientation"
        )
    return TissueModel(csf, grey, white)
