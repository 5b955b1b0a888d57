"""Whether study templates align participants better than the standard space does."""

from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.anatomy import STRUCTURE_LABEL_IDS, compute_dice
from benchmarks.common import map_parallel, run_checks, run_parkscan, starmap_parallel
from bids_app.core.atlases import pack
from bids_app.core.atlases.labels import FIRST_CORTICAL_LABEL
from bids_app.core.imaging.sampling import sample_labels
from bids_app.core.imaging.template import StudyTemplate
from bids_app.core.runtime.resources import count_available_cores
from bids_app.dataset.images import read_volume
from bids_app.dataset.participant_derivatives import ParticipantDerivatives
from bids_app.dataset.saved_scan import ScanDerivatives
from bids_app.group.study.templates import build_study_template, read_template_subject
from bids_app.participant.anat.template import T1W_TEMPLATE_LEVELS
from simulators.tensor_registration import measure_direction_errors


def _align_reference_labels(
    scan: ScanDerivatives, labels_path: Path, template: StudyTemplate
) -> tuple[np.ndarray, np.ndarray]:
    """Map a scan's reference labels to the standard space, both directly and through `template`.

    Returns
    -------
    label_ids : ndarray of shape (2, point)
        The labels by the direct warp, and by the warp through `template`.
    displacements : ndarray of shape (2, 3, point)
        The displacement from `template` to the scan, and the difference between the two warps, in mm.
    """
    subject = read_template_subject(scan)
    labels = read_volume(labels_path)
    template_warp = template.register_subject(subject, T1W_TEMPLATE_LEVELS)
    composed_warp = template.compose_subject_warp(template_warp)
    label_points = pack.load_intracranial_mask().find_nonzero_points()[:, ::7]
    label_ids = [sample_labels(labels, warp.map_forward(label_points)) for warp in (subject.warp, composed_warp)]
    points = pack.load_intracranial_points()
    warp_difference = composed_warp.compute_displacement(points) - subject.warp.compute_displacement(points)
    return np.array(label_ids), np.array([template_warp.compute_displacement(points), warp_difference])


def _compute_consensus_dice(labels: np.ndarray, structures: list[tuple[int, ...]]) -> float:
    """Return the mean Dice between each row of `labels` and the majority vote, over `structures` of label IDs."""
    structure_means = []
    for label_ids in structures:
        masks = np.isin(labels, label_ids)
        majority_mask = masks.mean(0) > 0.5
        if majority_mask.any():
            structure_means.append(np.mean([compute_dice(mask, majority_mask) for mask in masks]))
    return float(np.mean(structure_means))


def check_ixi(data_directory: Path, scratch_directory: Path) -> None:
    """Build a template from every second participant, and report the overlap of labels in both halves."""
    run_parkscan(data_directory / "ixi", scratch_directory / "ixi", "participant")
    derivatives = ParticipantDerivatives.from_directory(scratch_directory / "ixi", (), ())
    visits = pd.MultiIndex.from_tuples([key[:2] for key in derivatives.statuses])
    template, _ = build_study_template("study", derivatives, "anat", visits[::2], count_available_cores())
    jobs = [
        (derivatives.get_scan("anat", visit), data_directory / f"ixi-labels/{visit[0]}_dseg.nii.gz") for visit in visits
    ]
    results = starmap_parallel(partial(_align_reference_labels, template=template), jobs)
    labels, displacements = map(np.array, zip(*results, strict=True))
    gyri = [(label_id,) for label_id in np.unique(labels[0]) if label_id >= FIRST_CORTICAL_LABEL]
    for half_name, rows in (("in the template", slice(0, None, 2)), ("held out", slice(1, None, 2))):
        for name, structures in (("ten structures", list(STRUCTURE_LABEL_IDS.values())), ("gyri", gyri)):
            mni_dice, study_dice = (_compute_consensus_dice(labels[rows, space], structures) for space in range(2))
            print(f"{half_name}, {name}: Dice {study_dice:.4f} by the study template, {mni_dice:.4f} by MNI")
    template_bias_mm, atlas_shift_mm = np.linalg.norm(displacements[::2].mean(0), axis=-2).mean(-1)
    individual_mm = np.linalg.norm(displacements[::2, 0], axis=-2).mean(-1).mean()
    print(f"length of the mean displacement {template_bias_mm:.2f} mm; mean individual length {individual_mm:.2f} mm")
    print(f"the template shifts an atlas by {atlas_shift_mm:.2f} mm from its MNI position, averaged over participants")


def check_tensors(_data_directory: Path, _scratch_directory: Path) -> None:
    """Report the error in principal direction, in degrees, after registration by FA and by the full tensor."""
    print(pd.DataFrame(map_parallel(measure_direction_errors, range(1, 7))).agg(["mean", "min", "max"]).round(2))


CHECKS = {"ixi": check_ixi, "tensors": check_tensors}

if __name__ == "__main__":
    run_checks(__doc__)
