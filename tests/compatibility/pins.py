"""The runs whose tables are pinned. Every path in a command is relative to the extracted `inputs.tar.xz`."""

from contextlib import chdir
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_info

from bids_app.cli.main import main
from tests.compatibility.archives import INPUTS_ARCHIVE, extract_archive
from tests.compatibility.cohort import write_cohort
from tests.compatibility.tables import list_tables, read_cells

EXPECTED_DIRECTORY = Path(__file__).with_name("expected")

_TABLE_GROUP = "tables/study out group --features-table tables/study/volumes.tsv"
_TABLE_PREDICT = "tables/new scored predict --model out/group/main/model --features-table tables/new/volumes.tsv"

TABLE_RUNS = {
    "default": [f"{_TABLE_GROUP} --clinical-scores rating", _TABLE_PREDICT],
    "subtype": [f"{_TABLE_GROUP} --analyses subtype --groups control CBS", _TABLE_PREDICT],
    "regional": ["cohort out group --clinical-scores rating --permutations 19"],
}
IMAGING_RUNS = {
    "participant": ["raw out participant"],
    "voxelwise": ["cohort out group --analyses tbss vbm"],
}
RUNS = TABLE_RUNS | IMAGING_RUNS


def run_command(command):
    """Run the parkscan command line `command` on one core, and assert that it succeeds."""
    exit_code = main([*command.split(), "--nprocs", "1"])
    assert exit_code == 0, f"parkscan {command} exited with code {exit_code}"


def compute_tables(run_name, work_directory):
    """Execute a run in the empty `work_directory`, and return the path of each table by its pinned name."""
    extract_archive(INPUTS_ARCHIVE, work_directory)
    output_directory = work_directory / "out"
    if RUNS[run_name][0].startswith("cohort "):
        with_maps = run_name in IMAGING_RUNS
        write_cohort(work_directory / "measured", work_directory / "cohort", output_directory, with_maps=with_maps)
    with chdir(work_directory):
        for command in RUNS[run_name]:
            run_command(command)
    table_directory = output_directory / ("sub-001" if run_name == "participant" else "group/main")
    paths = {name: table_directory / name for name in list_tables(table_directory)}
    return paths | {name: work_directory / name for name in list_tables(work_directory, "scored/*.tsv")}


def read_pinned_cells(path):
    """Read a table for comparison. Predictions lose `model`, a checksum of the model's files and not a result."""
    table = read_cells(path)
    return table.drop(columns="model") if path.match("scored/predictions.tsv*") else table


def get_platform_name():
    """Name the BLAS kernels and numpy's SIMD level in use, such as `SkylakeX-X86_V4`."""
    blas_kernels = next((library["architecture"] for library in threadpool_info() if "architecture" in library), "BLAS")
    extensions = np.show_config(mode="dicts")["SIMD Extensions"]
    return f"{blas_kernels}-{[*extensions['baseline'], *extensions.get('found', [])][-1]}"


def get_expected_directory(run_name):
    """Return the directory of the tables of `run_name`.

    Registration amplifies the single-precision rounding of BLAS and numpy beyond the tolerance, so the participant
    level has one set of tables for each platform.
    """
    directory = EXPECTED_DIRECTORY / run_name
    return directory / get_platform_name() if run_name == "participant" else directory


def read_expected_tables(directory):
    names = list_tables(directory, "**/*.tsv.xz")
    return {name.removesuffix(".xz"): read_pinned_cells(directory / name) for name in names}


def compute_actual_tables(run_name, work_directory):
    return {name: read_pinned_cells(path) for name, path in compute_tables(run_name, work_directory).items()}
