"""Measurement of one T1w in memory, by the participant level's pipeline."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import nibabel as nib
import pandas as pd

from bids_app.core.atlases.regional import build_measure_table
from bids_app.core.atlases.regions import MAIN_LABELS
from bids_app.core.runtime.threads import limit_threads
from bids_app.dataset import images
from bids_app.dataset.layout import is_contrast_enhanced
from bids_app.participant.anat.checks import validate_t1w_sidecar
from bids_app.participant.anat.pipeline import AnatomyResult, process_t1w
from bids_app.participant.anat.tissues import TISSUE_NAMES
from parkscan.arguments import resolve_sidecar, to_nifti_on_grid, validate_image_argument, validate_option_arguments


@dataclass(frozen=True, eq=False)
class T1wResult:
    """The result of `measure_t1w`. Every image lies on the input's grid.

    Attributes
    ----------
    measures : pandas.DataFrame
        The regional table, with the columns ``atlas, region, measure, value, reason``. Where a measure is not valid,
        ``value`` is NaN and ``reason`` gives the cause.
    brain : nibabel.Nifti1Image
        The bias-corrected scan inside `mask`, scaled so that white matter is near 1.
    mask : nibabel.Nifti1Image
        The intracranial cavity.
    gm, wm, csf : nibabel.Nifti1Image
        The fraction of grey matter, white matter and cerebrospinal fluid in each voxel.
    lesions : nibabel.Nifti1Image
        The fraction of each voxel that is a white-matter lesion; `wm` includes it.
    regions : nibabel.Nifti1Image
        Neuromorphometrics labels.
    reported : nibabel.Nifti1Image
        The labels of the regions whose volumes `measures` gives under the atlas ``parkscan``.
    reported_names : dict of {int: str}
        The region name of each label in `reported`.
    thickness : nibabel.Nifti1Image
        Cortical thickness in mm.
    quality : dict of {str: float}
        The quality-control metrics, by name.
    notes : list of str
        Corrections that were applied to the scan, and warnings about it.
    """

    measures: pd.DataFrame
    brain: nib.Nifti1Image
    mask: nib.Nifti1Image
    gm: nib.Nifti1Image
    wm: nib.Nifti1Image
    csf: nib.Nifti1Image
    lesions: nib.Nifti1Image
    regions: nib.Nifti1Image
    reported: nib.Nifti1Image
    reported_names: dict[int, str]
    thickness: nib.Nifti1Image
    quality: dict[str, float]
    notes: list[str]


def process_t1w_image(
    image: nib.Nifti1Image, sidecar: Mapping[str, Any] | None = None
) -> tuple[AnatomyResult, images.ImageHeader]:
    """Validate `image` and its `sidecar`, run the T1w pipeline, and return its result with the image's header."""
    name, header = validate_image_argument(image, "the T1w")
    images.require_single_volume(name, header.volume_count)
    metadata = resolve_sidecar(image, sidecar)
    validate_t1w_sidecar(metadata)
    return process_t1w(images.extract_volumes(image).get_channel(0), is_contrast_enhanced(name, metadata)), header


def measure_t1w(
    image: nib.Nifti1Image, sidecar: Mapping[str, Any] | None = None, *, nprocs: int | None = None
) -> T1wResult:
    """Measure tissues, regional volumes, cortical thickness and planimetry in a T1w.

    Parameters
    ----------
    image : nibabel.Nifti1Image
        A whole head with voxels of 2 mm or less, in any storage order. It is not modified.
    sidecar : dict, optional
        The scan's BIDS metadata, of which the slice thickness and any contrast agent are used. By default it is read
        from the JSON file beside the image's own file, if there is one.
    nprocs : int, optional
        The number of cores to use; by default, all that are available. The results do not depend on it.

    Returns
    -------
    T1wResult
        The regional table, images and quality-control metrics. No file is written.

    Raises
    ------
    ParkscanError
        If the participant level would reject the scan. The message is the same.

    See Also
    --------
    participant : Measure every scan of a BIDS dataset, and write the results.
    """
    run_options, _ = validate_option_arguments(nprocs=nprocs)
    with limit_threads(run_options.nprocs):
        anatomy, header = process_t1w_image(image, sidecar)
    to_nifti = partial(to_nifti_on_grid, grid=header.grid)
    tissue_images = {
        tissue.lower(): to_nifti(anatomy.tissue_fractions.get_channel(index))
        for index, tissue in enumerate(TISSUE_NAMES)
    }
    return T1wResult(
        measures=build_measure_table(anatomy.measures),
        brain=to_nifti(anatomy.brain),
        mask=to_nifti(anatomy.intracranial_mask),
        **tissue_images,
        lesions=to_nifti(anatomy.lesion_fraction),
        regions=to_nifti(anatomy.anatomical_labels),
        reported=to_nifti(anatomy.main_labels),
        reported_names={label_id: name for name, label_id in MAIN_LABELS.items()},
        thickness=to_nifti(anatomy.thickness),
        quality=anatomy.quality_metrics,
        notes=[str(note) for note in (*anatomy.notes, header.warning) if note],
    )
