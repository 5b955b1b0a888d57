"""Measurement of one visit's diffusion series in memory, by the participant level's pipeline."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from bids_app.cli.configure import expand_home
from bids_app.core.atlases.regional import build_measure_table
from bids_app.core.errors import DataError
from bids_app.core.imaging.volume import Volume
from bids_app.core.messages import Message
from bids_app.core.runtime.threads import limit_threads
from bids_app.dataset import images
from bids_app.participant.anat.outputs import round_and_crop_tissues
from bids_app.participant.dwi import inputs
from bids_app.participant.dwi.fieldmap import FieldMap
from bids_app.participant.dwi.fieldmap_inputs import build_fieldmap
from bids_app.participant.dwi.pipeline import DiffusionResult, process_dwi
from bids_app.participant.dwi.series import DwiSeries
from bids_app.participant.dwi.standard import DIFFUSION_METRICS
from parkscan.arguments import resolve_sidecar, to_nifti_on_grid, validate_image_argument, validate_option_arguments
from parkscan.t1w import process_t1w_image

type ArrayOrPath = ArrayLike | str | PathLike


@dataclass(frozen=True, eq=False)
class DwiResult:
    """The result of `measure_dwi`. Every image lies on the grid of the main series, which the notes name first.

    Attributes
    ----------
    measures : pandas.DataFrame
        The regional table, with the columns ``atlas, region, measure, value, reason``. Where a measure is not valid,
        ``value`` is NaN and ``reason`` gives the cause.
    fa, md, ad, rd : nibabel.Nifti1Image
        Fractional anisotropy (FA), and the mean, axial and radial diffusivities in mm²/s.
    fw, fa_t : nibabel.Nifti1Image
        The free-water fraction, and the FA of the tissue compartment.
    free_water_fit : {"one-shell", "two-shell"}
        The method that fitted `fw` and `fa_t`. Values from different methods are not comparable.
    tensor : nibabel.Nifti1Image or None
        The elements xx, xy, xz, yy, yz and zz in RAS+ world axes. None if the gradient table is suspect.
    v1, color_fa : nibabel.Nifti1Image or None
        The principal direction in the same axes, and its absolute value times FA. None whenever `tensor` is.
    mask : nibabel.Nifti1Image
        The voxels in which the tensor was fitted.
    motion : pandas.DataFrame
        A row for each volume, with its displacement, stripes and outlier slices.
    quality : dict of {str: float}
        The quality-control metrics, by name.
    notes : list of str
        The series and models that were fitted, the corrections that were applied, and any warnings.
    """

    measures: pd.DataFrame
    fa: nib.Nifti1Image
    md: nib.Nifti1Image
    ad: nib.Nifti1Image
    rd: nib.Nifti1Image
    fw: nib.Nifti1Image
    fa_t: nib.Nifti1Image
    free_water_fit: str
    tensor: nib.Nifti1Image | None
    v1: nib.Nifti1Image | None
    color_fa: nib.Nifti1Image | None
    mask: nib.Nifti1Image
    motion: pd.DataFrame
    quality: dict[str, float]
    notes: list[str]


def _load_matrix(source: ArrayOrPath, parameter_name: str) -> np.ndarray:
    if isinstance(source, str | PathLike):
        return inputs.read_numeric_matrix(expand_home(Path(source)))
    try:
        return np.array(source, float, ndmin=2)
    except (TypeError, ValueError) as error:
        raise DataError(f"{parameter_name} must be an array of numbers, or the path of a file: {error}") from error


def _load_series(
    default_name: str,
    b0_threshold: float,
    image: nib.Nifti1Image,
    bvals: ArrayOrPath,
    bvecs: ArrayOrPath,
    sidecar: Mapping[str, Any] | None = None,
) -> tuple[DwiSeries, list[Message]]:
    """Validate the arguments that describe one series, and return it with notes on its input."""
    name, header = validate_image_argument(image, default_name)
    table = inputs.build_gradient_table(name, header, _load_matrix(bvals, "bvals"), _load_matrix(bvecs, "bvecs"))
    acquisition = inputs.validate_acquisition(name, header, table, resolve_sidecar(image, sidecar), b0_threshold)
    series, notes = inputs.build_dwi_series(acquisition, images.extract_volumes(image))
    if header.warning:
        notes.append(header.warning)
    return series, notes


def _load_fieldmap(image: nib.Nifti1Image, magnitude: nib.Nifti1Image, sidecar: Mapping[str, Any]) -> FieldMap:
    name, _ = validate_image_argument(image, "the field map")
    validate_image_argument(magnitude, "the magnitude image")
    return build_fieldmap(
        name, images.extract_volumes(image).get_channel(0), images.extract_volumes(magnitude).get_channel(0), sidecar
    )


def _compute_tissue_fractions(t1w: nib.Nifti1Image | None) -> Volume | None:
    if t1w is None:
        return None
    anatomy, _ = process_t1w_image(t1w)
    return round_and_crop_tissues(anatomy.tissue_fractions)


def _build_result(diffusion: DiffusionResult, input_notes: list[Message]) -> DwiResult:
    maps = diffusion.maps
    to_nifti = partial(to_nifti_on_grid, grid=diffusion.fitted_series[0].file_grid)
    has_valid_directions = diffusion.has_valid_directions
    return DwiResult(
        measures=build_measure_table(maps.measures),
        **{metric: to_nifti(maps.native_maps[metric]) for metric in DIFFUSION_METRICS},
        free_water_fit=maps.free_water_method,
        tensor=to_nifti(maps.tensor_elements) if has_valid_directions else None,
        v1=to_nifti(maps.principal_direction) if has_valid_directions else None,
        color_fa=to_nifti(maps.colour_fa) if has_valid_directions else None,
        mask=to_nifti(maps.mask),
        motion=diffusion.motion_table,
        quality=diffusion.quality_metrics,
        notes=[str(note) for note in (*input_notes, *diffusion.collect_notes())],
    )


def measure_dwi(
    image: nib.Nifti1Image,
    bvals: ArrayOrPath,
    bvecs: ArrayOrPath,
    sidecar: Mapping[str, Any] | None = None,
    *,
    others: Sequence[tuple] = (),
    fieldmap: tuple[nib.Nifti1Image, nib.Nifti1Image, Mapping[str, Any]] | None = None,
    t1w: nib.Nifti1Image | None = None,
    distortion: str | None = None,
    denoise: str | None = None,
    b0_threshold: float | None = None,
    nprocs: int | None = None,
) -> DwiResult:
    """Correct a diffusion series, fit its tensors and free water, and compute their regional means.

    Parameters
    ----------
    image : nibabel.Nifti1Image
        A raw series with a b=0 volume and at least six directions. It is not modified.
    bvals, bvecs : array-like or path-like
        The b-values in s/mm² and the vectors, in rows or columns, exactly as in BIDS's bval and bvec files.
    sidecar : dict, optional
        The series' BIDS metadata, of which the phase and slice encoding are used. By default it is read from the
        JSON file beside the image's own file, if there is one.
    others : sequence of tuple, optional
        Further series of the same visit, such as one of opposite phase encoding. Each is ``(image, bvals, bvecs)``,
        with or without its sidecar as a fourth item.
    fieldmap : tuple, optional
        ``(image, magnitude, sidecar)``. The image is a field if the sidecar has ``Units`` of Hz, rad/s or T, and else
        a phase difference between its ``EchoTime1`` and ``EchoTime2``. It is used if no series has the opposite
        phase encoding.
    t1w : nibabel.Nifti1Image, optional
        The same visit's T1w, which corrects distortion if there is neither such a series nor a field map.
    distortion : {"auto", "reverse", "fieldmap", "t1w", "none"}, optional
        The method of susceptibility-distortion correction, as ``--distortion``. The default, "auto", takes the first
        that the inputs allow.
    denoise : {"mppca", "none"}, optional
        The denoising method, as ``--denoise``. The default, "mppca", is skipped with a note where it is not valid.
    b0_threshold : float, optional
        The largest b-value, in s/mm², that counts as 0, as ``--b0-threshold``. The default is 50.
    nprocs : int, optional
        The number of cores to use; by default, all that are available. The results do not depend on it.

    Returns
    -------
    DwiResult
        The regional table, maps, motion table and quality-control metrics. No file is written.

    Raises
    ------
    ParkscanError
        If an option is invalid, or the participant level would reject the series. The message is the same.

    See Also
    --------
    participant : Measure every scan of a BIDS dataset, and write the results.
    """
    run_options, options = validate_option_arguments(
        nprocs=nprocs, distortion=distortion, denoise=denoise, b0_threshold=b0_threshold
    )
    all_series = []
    input_notes = []
    for series_number, arguments in enumerate([(image, bvals, bvecs, sidecar), *others], start=1):
        series, series_notes = _load_series(f"series {series_number}", options.b0_threshold, *arguments)
        all_series.append(series)
        input_notes += series_notes
    with limit_threads(run_options.nprocs):
        fieldmaps = [_load_fieldmap(*fieldmap)] if fieldmap else []
        compute_tissues = partial(_compute_tissue_fractions, t1w)  # called only if the correction uses the T1w
        diffusion = process_dwi(all_series, fieldmaps, compute_tissues, options.distortion, options.denoise)
    return _build_result(diffusion, input_notes)
