"""Recovery of a field that is simulated in a real series, by kind of field map and phase-encoding direction."""

from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.common import run_checks
from benchmarks.datasets import read_scanner_series
from bids_app.dataset.layout import find_visits
from bids_app.dataset.options import SelectionOptions
from bids_app.participant.dwi.align import align_series
from bids_app.participant.dwi.correction import select_distortion_correction
from bids_app.participant.dwi.fieldmap_inputs import read_fieldmaps, select_fieldmaps
from bids_app.participant.dwi.inputs import read_dwi_series
from bids_app.participant.dwi.mask import compute_brain_mask
from bids_app.participant.dwi.modality import DIFFUSION, FIELDMAP_QUERY
from bids_app.participant.dwi.series import DwiSeries
from bids_app.simulate.raw_dataset import write_raw_dataset_description
from simulators.field_maps import FIELDMAP_KINDS, READOUT_TIME, compute_field_hz, write_distorted_visit

_B0_THRESHOLD = 50


def _print_field_errors(
    series: DwiSeries, bids_directory: Path, fieldmap_kinds: tuple[str, ...], encoding_codes: tuple[str, ...]
) -> None:
    """Distort `series` along each BIDS `PhaseEncodingDirection`, correct it, and print the errors in voxels."""
    brain_mask = compute_brain_mask(series)
    centre = brain_mask.compute_centroid()
    points = brain_mask.find_nonzero_points()
    write_raw_dataset_description(bids_directory, "A simulated field")
    aligned_by_code = {}
    rows = []
    for index, (code, kind) in enumerate(product(encoding_codes, fieldmap_kinds)):
        write_distorted_visit(bids_directory / f"sub-{index}", kind, series, centre, code)
        selection = SelectionOptions(
            bids_dir=bids_directory, output_dir=bids_directory, participant_label=(str(index),)
        )
        (visit,) = find_visits(selection, [DIFFUSION.query], DIFFUSION.auxiliary_queries)
        dwi_scans = visit.get_scans(DIFFUSION.query)
        distorted_series, _ = read_dwi_series(dwi_scans[0], _B0_THRESHOLD)
        if code not in aligned_by_code:
            aligned_by_code[code] = align_series(distorted_series)
        fieldmaps, _ = read_fieldmaps(select_fieldmaps(dwi_scans, visit.get_scans(FIELDMAP_QUERY)), _B0_THRESHOLD)
        correction = select_distortion_correction(aligned_by_code[code], [], fieldmaps, lambda: None, "auto")

        voxel_mm = series.file_grid.zooms["ijk".index(code[0])]
        expected = np.outer(distorted_series.phase_encoding.direction, READOUT_TIME * compute_field_hz(points, centre))
        actual = (correction.distortion.displace_points(points)[0] - points) / voxel_mm if correction.distortion else 0
        errors = np.linalg.norm(actual - expected, axis=0)
        is_over_one_voxel = np.linalg.norm(expected, axis=0) > 1
        error_summary = (errors[is_over_one_voxel].mean(), np.percentile(errors, 99), errors.max())
        rows.append((kind, *error_summary))
        print(kind, code, correction.method, np.round(error_summary, 2), *correction.notes, flush=True)
    table = pd.DataFrame(rows, columns=["kind", "mean where over a voxel", "P99 of the brain", "maximum"])
    print(f"Largest error over the phase-encoding directions, in voxels:\n{table.groupby('kind').max().round(2)}")


def check_siemens(data_directory: Path, scratch_directory: Path) -> None:
    """Test every kind of field map in all six directions."""
    series = read_scanner_series(data_directory, "angles_ses-pitch")
    _print_field_errors(series, scratch_directory / "field-siemens", FIELDMAP_KINDS, ("i", "i-", "j", "j-", "k", "k-"))


def check_philips(data_directory: Path, scratch_directory: Path) -> None:
    """Test three kinds of field map in two directions."""
    series = read_scanner_series(data_directory, "philips")
    _print_field_errors(series, scratch_directory / "field-philips", ("epi", "sbref-pair", "phasediff"), ("i-", "j"))


CHECKS = {"siemens": check_siemens, "philips": check_philips}

if __name__ == "__main__":
    run_checks(__doc__)
