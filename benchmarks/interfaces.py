"""Wall time of each function of the Python API, on a small and on a large input."""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import nibabel as nib
import numpy as np

import parkscan
from benchmarks.common import remove_directory, run_checks, time_command
from benchmarks.datasets import FORREST_T1W, find_series_path
from bids_app.simulate.table_study import VOLUMES_FILENAME, write_table_study
from bids_app.simulate.tables import Disease, EventProgressionSimulator

_SMALL_GROUP_SIZE = 60
_LARGE_GROUP_SIZE = 600


def _time_call[T](label: str, function: Callable[[], T]) -> T:
    """Call `function`, print its wall time, and return its result."""
    start_time = time.perf_counter()
    result = function()
    print(f"{label}: {time.perf_counter() - start_time:.2f} s", flush=True)
    return result


def check_one_scan(data_directory: Path, scratch_directory: Path) -> None:
    """Time the functions that measure scans. The small inputs run twice, because the first call loads the atlases."""
    small_path = next(data_directory.glob("ixi/sub-IXI033/anat/*_T1w.nii.gz"))
    large_path = data_directory / FORREST_T1W
    for path in (small_path, small_path, large_path):
        image = nib.load(path)
        _time_call(f"measure_t1w, {image.shape}", partial(parkscan.measure_t1w, image))
    output_directory = remove_directory(scratch_directory / "timed")
    time_command(f"parkscan-scan, {image.shape}", large_path, output_directory, program="parkscan-scan")
    for name in ("siemens_dir-AP", "siemens_dir-AP", "philips"):
        stem = str(find_series_path(data_directory, name)).removesuffix(".nii.gz")
        image = nib.load(f"{stem}.nii.gz")
        _time_call(f"measure_dwi, {image.shape}", partial(parkscan.measure_dwi, image, f"{stem}.bval", f"{stem}.bvec"))
    remove_directory(output_directory)
    run = partial(parkscan.participant, data_directory / "scanners", output_directory, participant_label=["siemens"])
    _time_call("participant", run)
    _time_call("read_measures", partial(parkscan.read_measures, output_directory))


def check_table_studies(_data_directory: Path, scratch_directory: Path) -> None:
    """Time each regional analysis as a command, and then `group` and `predict` with default options from Python."""
    for group_size in (_SMALL_GROUP_SIZE, _LARGE_GROUP_SIZE):
        run_directory = remove_directory(scratch_directory / "table-study")
        study_directory = run_directory / "study"
        clinic_directory = run_directory / "clinic"
        output_directory = run_directory / "out"
        write_table_study(study_directory, group_size, seed=11)
        write_table_study(clinic_directory, group_size, seed=11, prefix="new", follow_up=False)
        size_label = f"{3 * group_size} participants"
        table_path = study_directory / VOLUMES_FILENAME
        for analysis in ("compare", "classify", "stage", "subtype", "change"):
            options = ["--features-table", table_path, "--analyses", analysis]
            time_command(f"{analysis}, {size_label}", study_directory, output_directory, "group", *options)
        run_group = partial(parkscan.group, study_directory, output_directory, features_table=[table_path])
        run_predict = partial(
            parkscan.predict,
            clinic_directory,
            run_directory / "scores",
            model=_time_call(f"group, {size_label}", run_group).model,
            features_table=[clinic_directory / VOLUMES_FILENAME],
        )
        _time_call(f"predict, {size_label}", run_predict)


def check_estimators(_data_directory: Path, _scratch_directory: Path) -> None:
    """Time the fit of each estimator. The small inputs run twice, because the first call loads the kernels."""
    rng = np.random.default_rng(11)
    for group_size in (_SMALL_GROUP_SIZE, _SMALL_GROUP_SIZE, _LARGE_GROUP_SIZE):
        event_sample = EventProgressionSimulator(patients=group_size, controls=group_size).draw(rng)[0]
        subtype_sample = Disease("z-scores", group_size, group_size, biomarkers=10, shares=(0.5, 0.5)).draw(rng)[0]
        for estimator, sample in (
            (parkscan.FisherRanker(), event_sample),
            (parkscan.RankedSVM(), event_sample),
            (parkscan.EventBasedModel(), event_sample),
            (parkscan.SubtypeStageModel(), subtype_sample),
        ):
            fit = partial(estimator.fit, sample.values, sample.is_patient.astype(int))
            _time_call(f"{type(estimator).__name__}, {sample.values.shape}", fit)


CHECKS = {"one_scan": check_one_scan, "table_studies": check_table_studies, "estimators": check_estimators}

if __name__ == "__main__":
    run_checks(__doc__)
