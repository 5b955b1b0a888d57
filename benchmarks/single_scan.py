"""Agreement of `parkscan-scan` with the BIDS run, from NIfTI and from DICOM, and its speed."""

import gzip
import resource
from pathlib import Path

import numpy as np
import pandas as pd

import parkscan
from benchmarks.common import read_tsv, remove_directory, run_checks, time_command
from bids_app.dataset.images import read_volume, write_image
from simulators.dicom import PATIENT_NAME, write_dicom_series


def _get_measure_values(table: pd.DataFrame) -> np.ndarray:
    """Return the first row of a wide table of measures, without its two ID columns."""
    return table.iloc[0, 2:].to_numpy(float)


def _measure_scan(label: str, input_path: Path, output_directory: Path) -> np.ndarray:
    """Run `parkscan-scan`, print its wall and CPU time, and return its measures."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    time_command(label, input_path, remove_directory(output_directory), program="parkscan-scan")
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    print(f"  {after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime:.1f} CPU s")
    return _get_measure_values(read_tsv(output_directory / "measures.tsv"))


def _print_differences(label: str, actual: np.ndarray, expected: np.ndarray) -> None:
    errors = np.abs(actual - expected) / np.where(expected == 0, 1, expected)
    print(
        f"{label}: median relative difference {np.nanmedian(errors):.2g}, maximum {np.nanmax(errors):.2g}; "
        f"the same measures are n/a: {(np.isnan(actual) == np.isnan(expected)).all()}"
    )


def check_one_head(data_directory: Path, scratch_directory: Path) -> None:
    """Measure a real whole head at 1 mm from BIDS, NIfTI and DICOM, and search the outputs for the patient's name."""
    scan_path = data_directory / "heads/sub-aomic/anat/sub-aomic_T1w.nii.gz"
    run_directory = scratch_directory / "single"
    bids_result = parkscan.participant(data_directory / "heads", run_directory / "bids", participant_label=["aomic"])
    nifti_values = _measure_scan("NIfTI", scan_path, run_directory / "nifti")
    _print_differences("NIfTI against BIDS", nifti_values, _get_measure_values(bids_result.measures))

    image = read_volume(scan_path)
    if not np.array_equal(image.data, image.data.astype(np.int16)):  # DICOM stores integers
        image = image.with_data(np.rint(image.data * (4095 / image.data.max())).astype(np.int16))
        write_image(run_directory / "integer.nii.gz", image)
        nifti_values = _measure_scan("integer NIfTI", run_directory / "integer.nii.gz", run_directory / "nifti")
    dicom_directory = remove_directory(run_directory / PATIENT_NAME)
    write_dicom_series(dicom_directory, image, 5, "t1_mprage")
    dicom_values = _measure_scan("DICOM", dicom_directory, run_directory / "dicom")
    _print_differences("DICOM against NIfTI", dicom_values, nifti_values)

    paths = [path for path in (run_directory / "dicom").rglob("*") if path.is_file()]
    contents = [gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes() for path in paths]
    leak_count = sum(any(part.encode() in content for part in PATIENT_NAME.split("^")) for content in contents)
    print(f"the patient's name is in {leak_count} of {len(paths)} files")


CHECKS = {"one_head": check_one_head}

if __name__ == "__main__":
    run_checks(__doc__)
