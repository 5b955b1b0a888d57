"""Tensor and free-water maps of a corrected signal, in native and standard space, and their regional means."""

from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy import ndimage

from bids_app.core.atlases import pack
from bids_app.core.atlases.regional import RegionalMeasure
from bids_app.core.errors import DataError
from bids_app.core.imaging.filters import smooth_volume
from bids_app.core.imaging.morphology import erode_mask
from bids_app.core.imaging.sampling import sample_volume
from bids_app.core.imaging.volume import Volume
from bids_app.core.imaging.warp import Warp
from bids_app.core.messages import Message
from bids_app.core.runtime.threads import run_concurrently
from bids_app.participant.dwi import free_water
from bids_app.participant.dwi.gradient_residuals import require_consistent_shells
from bids_app.participant.dwi.gradients import GradientTable, require_plausible_diffusivity
from bids_app.participant.dwi.registration import register_fa_to_template
from bids_app.participant.dwi.standard import DIFFUSION_METRICS, TENSOR_METRICS, measure_in_standard_space
from bids_app.participant.dwi.tensor import FittedTensors, fit_tensors

_MIN_REPORTED_VOID_MM3 = 200
_MIN_VOID_DEPTH_MM = 10  # nearer the skull than this, missing signal is bone or a venous sinus
_MIN_VALID_VOLUME_FRACTION = 0.6  # of the weighted volumes, for a voxel to be fitted
_NOISE_SMOOTHING_SIGMA_MM = 4


@dataclass(frozen=True, eq=False)
class TensorMaps:
    """The fitted maps of one visit. Native images lie on a cropped box of the main series' grid."""

    mask: Volume
    native_maps: dict[str, Volume]  # `DIFFUSION_METRICS`, S0, residual and snr
    tensor_elements: Volume  # xx, xy, xz, yy, yz, zz in world axes
    principal_direction: Volume
    standard_maps: dict[str, Volume]  # on `pack.OUTPUT_GRID`
    warp: Warp  # from template points to the scan's
    measures: list[RegionalMeasure]
    quality_metrics: dict[str, float]
    tensor_bvals: list[int]  # the shells that the tensor was fitted to
    free_water_method: str  # one-shell or two-shell
    free_water_bvals: list[int]
    notes: list[Message]

    @property
    def colour_fa(self) -> Volume:
        """Red, green and blue as the principal direction's components along world x, y and z, times FA."""
        return self.mask.with_data(np.abs(self.principal_direction.data) * self.native_maps["fa"].data)


def _has_enough_volumes(signal: np.ndarray, gradients: GradientTable) -> np.ndarray:
    """Mark the voxels of (volume, voxel) `signal` that have a finite b=0 value and enough finite weighted values."""
    is_finite = np.isfinite(signal)
    is_weighted = gradients.bvals > 0
    min_weighted_count = max(6, _MIN_VALID_VOLUME_FRACTION * is_weighted.sum())
    return is_finite[~is_weighted].any(0) & (is_finite[is_weighted].sum(0) >= min_weighted_count)


def _fit_free_water(
    signal: np.ndarray, gradients: GradientTable, tensors: FittedTensors
) -> tuple[free_water.FreeWaterFit, str, Message]:
    """Fit two shells if `gradients` allows it, and otherwise one. Return the fit, the method's name and a note."""
    if gradients.select_two_compartment_volumes() is not None:
        bvals = gradients.compute_shell_bvals()
        note = Message("free_water_two_shells", t"Free water: two compartments, at b = {bvals:list100}.")
        return free_water.fit_free_water_two_shells(signal, gradients, tensors), free_water.TWO_SHELLS, note
    tissue_md = free_water.compute_tissue_md(gradients.bvals.max())
    note = Message(
        "free_water_one_shell",
        t"Free water: from one shell, with the tissue's MD fixed at {tissue_md:.2g} mm²/s, so an increase in tissue "
        t"MD is measured as free water.",
    )
    return free_water.fit_free_water_one_shell(signal, gradients, tensors), free_water.ONE_SHELL, note


def _measure_void_volume(brain_mask: Volume, fitted_mask: np.ndarray, warp: Warp) -> float:
    """Return the volume in mL of the deep brain outside `fitted_mask`, or 0 if it is negligible.

    The two outermost voxels of the grid are ignored, so that a slice that moved out of view is not a void.
    """
    void_mask = np.pad((brain_mask.data & ~fitted_mask)[2:-2, 2:-2, 2:-2], 2)
    if not void_mask.any():
        return 0
    deep_mask = erode_mask(pack.load_intracranial_mask(), _MIN_VOID_DEPTH_MM)
    is_deep = sample_volume(deep_mask, warp.map_backward(brain_mask.with_data(void_mask).find_nonzero_points())) > 0.5
    volume_mm3 = float(is_deep.sum() * brain_mask.grid.voxel_volume)
    return volume_mm3 / 1000 if volume_mm3 >= _MIN_REPORTED_VOID_MM3 else 0


def _compute_snr(
    b0_signal: Volume, residual_std: Volume, removed_variance: np.ndarray | float, fitted_mask: np.ndarray
) -> Volume:
    """Divide `b0_signal` by the local noise SD, which includes the variance that denoising removed."""
    variance = residual_std.data**2 + removed_variance * fitted_mask
    stacked = b0_signal.with_data(np.stack([variance, fitted_mask]))
    smoothed_variance, weight = smooth_volume(stacked, _NOISE_SMOOTHING_SIGMA_MM).data
    noise_std = np.sqrt(smoothed_variance / np.maximum(weight, 1e-6))
    return b0_signal.with_data(np.divide(b0_signal.data, noise_std, out=np.zeros_like(noise_std), where=noise_std > 0))


def compute_tensor_maps(
    signal: np.ndarray, gradients: GradientTable, brain_mask: Volume, removed_variance: np.ndarray | float = 0
) -> TensorMaps:
    """Fit the tensor and free water, register to the template, and average the maps by region.

    Parameters
    ----------
    signal : ndarray, shape (volume, voxel)
        The corrected signal at the voxels of `brain_mask`, with NaN for excluded samples.
    gradients : GradientTable
        The table of `signal`, whose volumes are those of `GradientTable.select_model_volumes`.
    brain_mask : Volume
        The initial mask, from the images alone. The result's mask is limited to the template's intracranial volume.
    removed_variance : ndarray or float
        The variance that denoising removed from each voxel of the grid. It counts as noise in the SNR.

    Raises
    ------
    DataError
        If no voxel can be fitted, the diffusivities are implausible, or FA does not match the template.
    """
    tensor_volumes = gradients.select_tensor_volumes()
    tensor_gradients = gradients[tensor_volumes]
    is_usable = _has_enough_volumes(signal[tensor_volumes], tensor_gradients) & _has_enough_volumes(signal, gradients)
    if not is_usable.any():
        raise DataError("no voxel has enough intact volumes for a tensor")
    fitted_mask = brain_mask.data.copy()
    fitted_mask[brain_mask.data] = is_usable
    signal = signal.compress(is_usable, 1)
    require_consistent_shells(signal, gradients)
    tensors = fit_tensors(signal[tensor_volumes], tensor_gradients)

    def to_volume(values: np.ndarray) -> Volume:
        data = np.zeros(values.shape[1:] + fitted_mask.shape, np.float32)
        data[..., fitted_mask] = values.T
        return brain_mask.with_data(data)

    native_maps = {metric: to_volume(tensors.get_metric(metric)) for metric in TENSOR_METRICS}
    require_plausible_diffusivity(np.median(native_maps["md"].data[fitted_mask], keepdims=True), "the brain")
    # Unfitted voxels take their nearest neighbour's values, or registration would treat a gap as the brain's edge.
    nearest_indices = tuple(ndimage.distance_transform_edt(~fitted_mask, return_distances=False, return_indices=True))
    filled_fa = brain_mask.with_data(native_maps["fa"].data[nearest_indices])
    filled_md = native_maps["md"].data[nearest_indices]
    (warp, template_correlation), (water_fit, water_method, water_note) = run_concurrently(
        partial(register_fa_to_template, filled_fa, filled_md, brain_mask.data),
        partial(_fit_free_water, signal, gradients, tensors),
    )
    template_points = warp.map_backward(brain_mask.with_data(fitted_mask).find_nonzero_points())
    is_intracranial = np.zeros_like(fitted_mask)
    is_intracranial[fitted_mask] = sample_volume(pack.load_intracranial_mask(), template_points) > 0.5
    mask = brain_mask.with_data(is_intracranial)

    native_maps |= {"fw": to_volume(water_fit.fraction), "fa_t": to_volume(water_fit.tissue_fa)}
    native_maps |= {
        "S0": to_volume(tensors.dipy_fit.S0_hat),
        "residual": to_volume(np.nan_to_num(tensors.residual_std)),
    }
    native_maps["snr"] = _compute_snr(native_maps["S0"], native_maps["residual"], removed_variance, fitted_mask)
    native_maps = {name: volume.with_data(volume.data * is_intracranial) for name, volume in native_maps.items()}

    metrics = brain_mask.with_data(np.stack([native_maps[name].data for name in DIFFUSION_METRICS]))
    standard_result, void_volume_ml = run_concurrently(
        partial(measure_in_standard_space, metrics, mask, warp),
        partial(_measure_void_volume, brain_mask, fitted_mask, warp),
    )
    standard_maps, measures = standard_result
    void_note = Message(
        "dwi_signal_void",
        t"{void_volume_ml:.1f} mL inside the brain has no usable signal, and is missing from every map and mean.",
    )
    return TensorMaps(
        mask=mask,
        native_maps=native_maps,
        tensor_elements=brain_mask.with_data(to_volume(tensors.elements).data * is_intracranial),
        principal_direction=brain_mask.with_data(to_volume(tensors.principal_direction).data * is_intracranial),
        standard_maps=standard_maps,
        warp=warp,
        measures=measures,
        quality_metrics={
            "template_fit": template_correlation,
            "snr": float(np.median(native_maps["snr"].data[is_intracranial])) or np.nan,
            "void_volume": void_volume_ml,
        },
        tensor_bvals=tensor_gradients.compute_shell_bvals(),
        free_water_method=water_method,
        free_water_bvals=gradients.compute_shell_bvals(),
        notes=[void_note, water_note] if void_volume_ml else [water_note],
    )
