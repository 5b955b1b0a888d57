"""The diffusion pipeline, from a visit's series to its maps, measures and notes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from bids_app.core.imaging.morphology import erode_mask
from bids_app.core.imaging.sampling import sample_volume
from bids_app.core.imaging.volume import Volume
from bids_app.core.messages import Message
from bids_app.participant.dwi import timeseries
from bids_app.participant.dwi.b0 import drop_mislabelled_b0
from bids_app.participant.dwi.combine import CorrectedSeries, select_series_to_fit
from bids_app.participant.dwi.correction import DistortionCorrection, TissueLoader, select_distortion_correction
from bids_app.participant.dwi.encoding import resolve_phase_encodings
from bids_app.participant.dwi.fieldmap import FieldMap
from bids_app.participant.dwi.gradient_check import find_gradient_fix
from bids_app.participant.dwi.gradient_residuals import (
    CORE_EROSION_MM,
    build_excluded_volume_notes,
    validate_gradient_table,
)
from bids_app.participant.dwi.gradients import GradientTable, compute_bvec_axes, require_tensor_directions
from bids_app.participant.dwi.mask import find_signal_voids
from bids_app.participant.dwi.measures import TensorMaps, compute_tensor_maps
from bids_app.participant.dwi.screening import validate_visit_series
from bids_app.participant.dwi.series import DwiSeries


@dataclass(frozen=True, eq=False)
class DiffusionResult:
    """The maps of one visit, with the corrections and quality measures that led to them."""

    fitted_series: list[DwiSeries]  # the first is the main series, on whose grid the maps lie
    series_corrections: list[CorrectedSeries]  # one per fitted series; empty if another pipeline corrected them
    maps: TensorMaps
    b0_reference: Volume  # the corrected b=0 image, on the grid of the maps
    correction: DistortionCorrection
    denoising_method: str  # mppca or none
    unexplained_fraction: float  # of the main series' contrast between directions; see `gradient_residuals`
    motion_table: pd.DataFrame
    gradient_fixes: dict[str, Message]  # by series name, for each bvec file that appears to be wrong
    notes: list[Message]

    @property
    def outlier_masks(self) -> list[np.ndarray]:
        """The (volume, slice) mask of each series in `series_corrections`."""
        return [corrected.aligned.outlier_mask for corrected in self.series_corrections]

    @property
    def quality_metrics(self) -> dict[str, float]:
        return (
            timeseries.summarise_motion(self.motion_table)
            | self.maps.quality_metrics
            | {"tensor_misfit": self.unexplained_fraction}
        )

    @property
    def has_valid_directions(self) -> bool:
        return self.fitted_series[0].name not in self.gradient_fixes

    def build_preprocessed_series(self) -> DwiSeries:
        """Return every fitted volume, corrected, on the grid of the maps. Outlier slices hold their predictions."""
        grid = self.b0_reference.grid
        points = grid.compute_points().reshape(3, -1)
        selections = [(corrected, ~corrected.aligned.outlier_mask.all(1)) for corrected in self.series_corrections]
        signal = np.concatenate(
            [
                corrected.resample_signal(points, volume_mask, mask_invalid=False)
                for corrected, volume_mask in selections
            ]
        )
        image = self.b0_reference.with_data(np.maximum(signal, 0, out=signal).reshape(-1, *grid.shape))
        gradients = GradientTable.concatenate(
            [corrected.gradients[volume_mask] for corrected, volume_mask in selections]
        )
        return replace(self.fitted_series[0], image=image, gradients=gradients)

    def collect_notes(self) -> list[Message]:
        """Return all notes in display order: input problems, the fitted series and models, and the correction."""
        gradient_notes = [
            Message(
                "gradient_table_suspect",
                t"The gradient table of {series_name} looks wrong. Likely fix in its bvec file: {fix}.",
            )
            for series_name, fix in self.gradient_fixes.items()
        ]
        if not self.has_valid_directions:
            gradient_notes.append(
                Message(
                    "dwi_directions_withheld",
                    t"FA, diffusivities and free water do not depend on that, and remain valid; directions are "
                    t"withheld.",
                )
            )
        series_names = [series.name for series in self.fitted_series]
        bvals = self.maps.tensor_bvals
        method = self.correction.method
        reason = self.correction.reason
        return [
            *gradient_notes,
            *self.notes,
            *self.correction.notes,
            Message("dwi_series_fitted", t"Fitted: {series_names:list100}, at b = {bvals:list100}."),
            *self.maps.notes,
            Message("distortion_correction_method", t"Distortion correction: {method} ({reason})."),
        ]


def _describe_denoising(series_name: str, skip_reason: Message | None) -> Message:
    if skip_reason:
        return Message("series_not_denoised", t"{series_name} was not denoised: {skip_reason}.")
    return Message("series_denoised", t"{series_name} was denoised by MP-PCA.")


def _denoise_series(corrected_series: list[CorrectedSeries]) -> tuple[list[CorrectedSeries], str, list[Message]]:
    """Denoise each series where that is valid. Return the series, the method applied to the main one, and notes."""
    results = [corrected.denoise_signal() for corrected in corrected_series]
    notes = [_describe_denoising(denoised.aligned.series.name, skip_reason) for denoised, skip_reason in results]
    _, main_skip_reason = results[0]
    return [denoised for denoised, _ in results], "none" if main_skip_reason else "mppca", notes


def _resample_model_volumes(
    corrected_series: list[CorrectedSeries], brain_mask: Volume
) -> tuple[np.ndarray, GradientTable]:
    """Return the (volume, voxel) signal in `brain_mask` of the volumes that any model uses, and their gradients."""
    gradients = GradientTable.concatenate([corrected.gradients for corrected in corrected_series])
    is_used = gradients.select_model_volumes()
    points = brain_mask.find_nonzero_points()
    volume_counts = [len(corrected.aligned.transforms) for corrected in corrected_series]
    volume_masks = np.split(is_used, np.cumsum(volume_counts)[:-1])
    signals = [
        corrected.resample_signal(points, volume_mask)
        for corrected, volume_mask in zip(corrected_series, volume_masks, strict=True)
    ]
    return np.concatenate(signals), gradients[is_used]


def process_dwi(
    candidates: list[DwiSeries],
    fieldmaps: Sequence[DwiSeries | FieldMap],
    load_tissues: TissueLoader = lambda: None,
    distortion: str = "auto",
    denoise: str = "mppca",
) -> DiffusionResult:
    """Validate, correct and fit the diffusion series of one visit.

    Parameters
    ----------
    candidates : list of DwiSeries
        The visit's series, as acquired.
    fieldmaps : sequence of DwiSeries or FieldMap
        EPI references and measured field maps, used only for distortion correction.
    load_tissues : TissueLoader
        Source of the T1w's tissue fractions, used only for distortion correction.
    distortion : {"auto", "reverse", "fieldmap", "t1w", "none"}
        The method of distortion correction.
    denoise : {"mppca", "none"}
        The method of denoising.

    Raises
    ------
    DataError
        If the main series cannot be fitted, or the data do not allow the method in `distortion`.
    """
    main, others, validation_notes = validate_visit_series(candidates)
    aligned, secondary_series, encoding_notes = resolve_phase_encodings(
        main.aligned, [other.aligned for other in others]
    )
    main = replace(main, aligned=aligned)
    correction = select_distortion_correction(aligned, secondary_series, fieldmaps, load_tissues, distortion)

    brain_mask = aligned.mask
    b0_reference = aligned.shell_means.get_channel(0)
    if correction.distortion is not None:
        b0_reference = correction.distortion.correct_image(b0_reference)
        distorted_points, _ = correction.distortion.displace_points(brain_mask.grid.compute_points())
        brain_mask = brain_mask.with_data(sample_volume(brain_mask, distorted_points, extend_edges=True) > 0.5)
    corrected_series, selection_notes = select_series_to_fit(main, others, secondary_series, correction, brain_mask)
    corrected_series, denoising_method, denoising_notes = (
        _denoise_series(corrected_series) if denoise == "mppca" else (corrected_series, "none", [])
    )
    removed_variance = np.mean((corrected_series[0].aligned.cleaned.data - aligned.cleaned.data) ** 2, axis=0)

    return DiffusionResult(
        fitted_series=[corrected.aligned.series for corrected in corrected_series],
        series_corrections=corrected_series,
        maps=compute_tensor_maps(*_resample_model_volumes(corrected_series, brain_mask), brain_mask, removed_variance),
        b0_reference=b0_reference,
        correction=correction,
        denoising_method=denoising_method,
        unexplained_fraction=main.unexplained_fraction,
        motion_table=pd.concat(
            [timeseries.build_series_qc_table(corrected.aligned) for corrected in corrected_series], ignore_index=True
        ),
        gradient_fixes={
            validated.series.name: validated.gradient_fix for validated in (main, *others) if validated.gradient_fix
        },
        notes=[*validation_notes, *encoding_notes, *selection_notes, *denoising_notes],
    )


def process_preprocessed_dwi(series: DwiSeries, mask: Volume, motion_table: pd.DataFrame) -> DiffusionResult:
    """Validate and fit a `series` that QSIPrep has corrected. `mask` is its brain mask, on the same grid."""
    require_tensor_directions({series.name: series.gradients})
    series, notes = drop_mislabelled_b0(series, mask)
    unexplained_fraction, is_excluded = validate_gradient_table(
        series.name, series.image.data[:, erode_mask(mask, CORE_EROSION_MM).data], series.gradients
    )
    is_used = series.gradients.select_model_volumes() & ~is_excluded
    void_mask = find_signal_voids(series.image, series.gradients, mask.data)
    signal = np.where(void_mask[:, mask.data][is_used], np.float32(np.nan), series.image.data[:, mask.data][is_used])
    maps = compute_tensor_maps(signal, series.gradients[is_used], mask)
    core_mask = erode_mask(mask, 6)
    fa = maps.native_maps["fa"].data[core_mask.data]
    directions = maps.principal_direction.data[:, core_mask.data].T
    fix = find_gradient_fix(core_mask, fa, directions, compute_bvec_axes(series.file_grid.affine), void_mask.all(0))
    return DiffusionResult(
        fitted_series=[series],
        series_corrections=[],
        maps=maps,
        b0_reference=series.image.get_channel(series.gradients.group_by_shell()[0][0]),
        correction=DistortionCorrection("qsiprep", Message("distortion_corrected_by_qsiprep", t"left to QSIPrep")),
        denoising_method="none",
        unexplained_fraction=unexplained_fraction,
        motion_table=motion_table,
        gradient_fixes={series.name: fix} if fix else {},
        notes=notes + build_excluded_volume_notes(series.name, is_excluded),
    )
