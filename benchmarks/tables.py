"""False-alarm rate, sensitivity and speed of the validation of input tables."""

import os
import resource
import subprocess
import time
import zipfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.cohorts import CohortTables, build_cohort_tables, write_cohort_tables
from benchmarks.common import get_program_path, measure_cpu_time, read_tsv, run_checks
from bids_app.cli.configure import resolve_settings
from bids_app.core.errors import DataError
from bids_app.dataset.tables.rows import build_visit_index
from bids_app.group.prediction.model import SavedBlock
from bids_app.group.prediction.out_of_distribution import FeatureDistribution
from bids_app.group.prediction.validation import get_training_feature_range
from bids_app.group.study.loading import load_study
from bids_app.group.study.options import StudyOptions
from bids_app.group.study.validation.feature_columns import validate_feature_values
from simulators.skewed_study import simulate_skewed_study

_ALARM_NOTE_CODES = {"columns_excluded", "duplicate_participants_excluded", "failed_measurements_masked"}
_FALSE_ALARM_SEEDS = range(2500, 3000)  # the validation's thresholds were tuned on the first 2,500 seeds
_FAULT_TRIAL_COUNT = 50
_MAX_ADDRESS_SPACE_BYTES = 2 * 10**9


def _collect_alarms(options: dict[str, Any]) -> str | None:
    """Load a study, and return its error or its notes on excluded and masked data, or None if there are none."""
    try:
        study = load_study(resolve_settings(options).get_options(StudyOptions))
    except DataError as error:
        return str(error)
    return " ".join(str(note) for note in study.notes if note.code in _ALARM_NOTE_CODES) or None


def check_real_tables(data_directory: Path, scratch_directory: Path) -> None:
    """Report the alarms for every feature table in the data directory."""
    for path in sorted([*data_directory.rglob("features.tsv"), *data_directory.rglob("tract_means.tsv")]):
        columns = read_tsv(path.with_name("participants.tsv")).columns
        clinical_scores = [name for name in columns if name.startswith(("alsfrs", "disease", "true"))]
        if path.parent.name == "ms":
            clinical_scores.append("pasat")
        options = {
            "bids_dir": path.parent,
            "output_dir": scratch_directory,
            "features_table": [path],
            "clinical_scores": clinical_scores,
        }
        print(f"{path.relative_to(data_directory)}: {_collect_alarms(options) or 'no alarm'}")


def check_false_alarms(_data_directory: Path, scratch_directory: Path) -> None:
    """Report the alarms for valid simulated studies with skewed features."""
    alarm_count = 0
    for seed in _FALSE_ALARM_SEEDS:
        tables = build_cohort_tables(*simulate_skewed_study(np.random.default_rng(seed)))
        if alarms := _collect_alarms(write_cohort_tables(scratch_directory / "skewed", tables)):
            alarm_count += 1
            print(seed, alarms[:300])
    print(f"{alarm_count} of {len(_FALSE_ALARM_SEEDS)} valid studies raised an alarm")


def _count_rejected_rows(values: np.ndarray) -> int:
    """Count the odd rows of `values` that are implausible for a model that was trained on the even rows."""
    block = SavedBlock(None, None, FeatureDistribution.from_columns(values, np.arange(0, len(values), 2)), None)
    visits = build_visit_index([(f"sub-{index}", "") for index in range(len(values) // 2)])
    _, _, issues = validate_feature_values(pd.DataFrame(values[1::2], visits), "", get_training_feature_range(block))
    return len({issue.visit for issue in issues})


def check_prediction_inputs(data_directory: Path, _scratch_directory: Path) -> None:
    """Report how many valid participants the predict level's plausibility check rejects."""
    for path in sorted(data_directory.rglob("features.tsv")):
        rejected_count = _count_rejected_rows(read_tsv(path).select_dtypes(float).to_numpy())
        print(f"{path.relative_to(data_directory)}: {rejected_count} participants rejected")
    tables = [simulate_skewed_study(np.random.default_rng(seed))[1] for seed in range(1000)]
    tables = [values for values in tables if len(values) >= 40]
    rejected_counts = np.array([_count_rejected_rows(values) for values in tables])
    print(
        f"{rejected_counts.sum()} of {sum(len(values) // 2 for values in tables)} participants were rejected, "
        f"in {np.count_nonzero(rejected_counts)} of {len(tables)} batches"
    )


def _make_faulty_tables(tables: CohortTables, rng: np.random.Generator) -> dict[str, pd.DataFrame]:
    """Return copies of the feature table that have one fault each, by the name of the fault."""
    participants, features = tables

    def modify_random_row(columns: slice | int, transform: Callable[[Any], Any]) -> pd.DataFrame:
        table = features.copy()
        row_index = rng.integers(1, len(table))
        table.iloc[row_index, columns] = transform(table.iloc[row_index, columns])
        return table

    all_columns = slice(1, None)
    column_index = int(rng.integers(1, 9))
    first_row = features.iloc[0, all_columns]
    return {
        "a row multiplied by 1,000": modify_random_row(all_columns, lambda row: row * 1000),
        "a row divided by 1,000": modify_random_row(all_columns, lambda row: row / 1000),
        "a row multiplied by 10": modify_random_row(all_columns, lambda row: row * 10),
        "a cell multiplied by 1,000": modify_random_row(column_index, lambda cell: cell * 1000),
        "a cell divided by 1,000": modify_random_row(column_index, lambda cell: cell / 1000),
        "a cell multiplied by 10": modify_random_row(column_index, lambda cell: cell * 10),
        "-999": modify_random_row(column_index, lambda _: -999),
        "a row copied": modify_random_row(all_columns, lambda _: first_row),
        "a row copied, with errors of 0.1%": modify_random_row(
            all_columns, lambda row: first_row * rng.normal(1, 0.001, len(row))
        ),
        "the diagnosis as a feature": features.assign(f=participants["group"].factorize()[0]),
        "an index as a feature": features.assign(f=rng.permutation(len(features))),
        "age in months as a feature": features.assign(f=(12 * participants["age"]).round()),
    }


def check_faults(data_directory: Path, scratch_directory: Path) -> None:
    """Report the detection of one fault at a time, in 20 thicknesses and volumes of 40 real participants."""
    participants = read_tsv(data_directory / "tables/fcon1000/participants.tsv")
    features = read_tsv(data_directory / "tables/fcon1000/features.tsv")
    alarm_counts = Counter[str]()
    for seed in range(_FAULT_TRIAL_COUNT):
        rng = np.random.default_rng(seed)
        rows = np.sort(rng.choice(len(participants), 40, replace=False))
        columns = [0, *rng.choice(np.arange(1, features.shape[1]), 20, replace=False)]
        groups = rng.permutation(["control", "PD"] * 20)
        tables = CohortTables(participants.iloc[rows].assign(group=groups), features.iloc[rows, columns])
        for name, feature_table in (_make_faulty_tables(tables, rng) | {"no fault": tables.features}).items():
            options = write_cohort_tables(scratch_directory / "faults", tables._replace(features=feature_table))
            alarm_counts[name] += bool(_collect_alarms(options))
    for name, alarm_count in alarm_counts.items():
        print(f"{name}: an alarm in {alarm_count} of {_FAULT_TRIAL_COUNT}")


def _get_child_cpu_seconds() -> float:
    times = os.times()
    return times.children_user + times.children_system


def _time_dry_run(label: str, paths: dict[str, Any], max_bytes: int = resource.RLIM_INFINITY) -> None:
    """Time a dry run of the group level in a subprocess whose address space is limited to `max_bytes`."""
    options = ["--features-table", *paths["features_table"], "--dry-run", "--nprocs", "1"]
    start_time = time.perf_counter()
    start_cpu_seconds = _get_child_cpu_seconds()
    result = subprocess.run(
        [get_program_path(), paths["bids_dir"], paths["output_dir"], "group", *options],
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (max_bytes, max_bytes)),
    )
    duration = f"{time.perf_counter() - start_time:.1f} s ({_get_child_cpu_seconds() - start_cpu_seconds:.1f} CPU s)"
    print(f"{label}: {duration}, exit code {result.returncode}: {result.stderr.splitlines()[-1]}")


def check_speed(_data_directory: Path, scratch_directory: Path) -> None:
    """Time the validation of 20,000 rows by 1,000 features, and the rejection of an oversized workbook."""
    rng = np.random.default_rng(0)
    row_count = 20_000
    participants = pd.DataFrame(
        {
            "group": rng.choice(["control", "PD"], row_count),
            "age": rng.uniform(50, 80, row_count).round(1),
            "sex": rng.choice(["F", "M"], row_count),
        }
    )
    paths = write_cohort_tables(
        scratch_directory / "large", build_cohort_tables(participants, np.empty((row_count, 0)))
    )
    (table_path,) = paths["features_table"]
    for name, mean, sd in (("z-scores", 0, 1), ("volumes", 3000, 300)):
        values = rng.normal(mean, sd, (row_count, 1000))
        values[rng.random(values.shape) < 0.01] = np.nan
        features = build_cohort_tables(participants, values).features
        features.to_csv(table_path, sep="\t", index=False, na_rep="n/a", float_format="%.7g")
        seconds, alarms = measure_cpu_time(lambda: _collect_alarms(paths))
        size_mb = table_path.stat().st_size / 1e6
        print(f"{name}, {size_mb:.0f} MB: read and validated in {seconds:.1f} CPU s; alarms: {alarms}")
        _time_dry_run("the whole dry run, which also plans each analysis", paths)

    workbook_path = scratch_directory / "oversized.xlsx"
    with (
        zipfile.ZipFile(workbook_path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
        archive.open("xl/worksheets/sheet1.xml", "w", force_zip64=True) as sheet_file,
    ):
        for _ in range(3000):
            sheet_file.write(b" " * 10**6)
    small_paths = write_cohort_tables(scratch_directory / "small", build_cohort_tables(participants[:9], values[:9]))
    small_paths["features_table"] = [workbook_path]
    _time_dry_run("a workbook that decompresses to 3 GB", small_paths, _MAX_ADDRESS_SPACE_BYTES)


CHECKS = {
    "real": check_real_tables,
    "false_alarms": check_false_alarms,
    "prediction_inputs": check_prediction_inputs,
    "faults": check_faults,
    "speed": check_speed,
}

if __name__ == "__main__":
    run_checks(__doc__)
