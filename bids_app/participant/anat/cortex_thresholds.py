"""Local intensities at the outer and inner surfaces of the cerebral cortex.

Myelin, ghosting and residual bias change the contrast from lobe to lobe, and an error of 1% in the intensity at the
inner surface changes a lobe's volume by about 3%.
"""

import numpy as np

from bids_app.core.atlases import labels, pack
from bids_app.core.imaging.filters import apply_ramp, compute_masked_local_mean
from bids_app.core.imaging.sampling import sample_labels, sample_on_grid, sample_volume
from bids_app.core.imaging.volume import Volume
from bids_app.participant.anat.tissues import GREY, TissueModel, load_tissue_support

_WINDOW_SIGMA_MM = 12
_ITERATION_COUNT = 3
_TRANSITION_WIDTH = 0.25  # between two classes, as a fraction of the contrast of grey and white matter
# Where each surface lies between the means of the classes on its two sides. Both are above one half, because partial
# volume makes thin cortex and gyral white matter darker than the pure tissues.
_OUTER_FRACTION = 0.54
_INNER_FRACTION = 0.66
_PRIOR_WEIGHT = 1e-3  # of the global intensities, which prevail where the window holds no cortex


def _compute_global_thresholds(model: TissueModel) -> tuple[float, float]:
    return (model.csf + model.grey) / 2, (model.grey + model.white) / 2


def estimate_cortex_thresholds(
    image: Volume, model: TissueModel, envelope: Volume, template_coordinates: Volume
) -> Volume:
    """Return the intensities at the cortex's outer and inner surfaces around each point, as two channels at 2 mm.

    They follow from the local class means, iterated as by Ridler and Calvard (1978). `image` is on a 1 mm grid.
    """
    samples = Volume(image.data[::2, ::2, ::2].copy(), image.affine @ np.diag([2, 2, 2, 1]))
    template_points = sample_on_grid(template_coordinates, samples.grid, extend_edges=True)
    grey_labels = sample_labels(pack.load_atlas("Neuromorphometrics").labels.get_channel(GREY), template_points)
    weights = sample_volume(load_tissue_support().get_channel(0), template_points) * sample_on_grid(
        envelope, samples.grid
    )
    weights *= grey_labels >= labels.FIRST_CORTICAL_LABEL
    half_width = _TRANSITION_WIDTH * (model.white - model.grey) / 2

    def compute_class_mean(class_weights: np.ndarray, global_intensity: float) -> np.ndarray:
        total_weights = class_weights + np.float32(_PRIOR_WEIGHT)
        values = global_intensity + (samples.data - global_intensity) * class_weights / total_weights
        return compute_masked_local_mean(samples.with_data(values), total_weights, _WINDOW_SIGMA_MM)

    thresholds = [np.full_like(samples.data, threshold) for threshold in _compute_global_thresholds(model)]
    for _ in range(_ITERATION_COUNT):
        tissue_weights, white_weights = (
            weights * apply_ramp(samples.data - threshold, -half_width, half_width) for threshold in thresholds
        )
        grey = compute_class_mean(np.maximum(tissue_weights - white_weights, 0), model.grey)
        white = compute_class_mean(white_weights, model.white)
        thresholds = [model.csf + _OUTER_FRACTION * (grey - model.csf), grey + _INNER_FRACTION * (white - grey)]
    return samples.with_data(np.stack(thresholds))


def equalise_cortex(intensity: np.ndarray, local_thresholds: np.ndarray, model: TissueModel) -> np.ndarray:
    """Map `intensity` linearly, so that the outer and inner `local_thresholds` lie midway between `model`'s tissues."""
    local_outer, local_inner = local_thresholds
    outer, inner = _compute_global_thresholds(model)
    return outer + (intensity - local_outer) * (inner - outer) / (local_inner - local_outer)
