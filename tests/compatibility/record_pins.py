"""Record pinned tables again, after a change that is meant to alter them.

    python -m tests.compatibility.record_pins default --tables 'staging/*'

A table that still matches is not rewritten. Each difference is printed, including those that `--tables` leaves out.

The run `participant` is recorded for the platform in use. On a processor with AVX-512, `OPENBLAS_CORETYPE=Haswell`
selects the BLAS kernels of one without, and `NPY_DISABLE_CPU_FEATURES=X86_V4` does the same for numpy.
"""

import argparse
import lzma
import tempfile
from fnmatch import fnmatchcase
from pathlib import Path

from tests.compatibility.pins import (
    RUNS,
    compute_tables,
    get_expected_directory,
    read_expected_tables,
    read_pinned_cells,
)
from tests.compatibility.tables import describe_difference


def record_run(run_name, patterns, work_directory):
    """Add, replace or delete the expected tables of `run_name` that differ and whose names match any of `patterns`."""
    paths = compute_tables(run_name, work_directory)
    expected_directory = get_expected_directory(run_name)
    expected = read_expected_tables(expected_directory)
    for name in sorted(paths.keys() | expected.keys()):
        if name not in paths:
            difference = "no longer written"
        elif name not in expected:
            difference = "new table"
        else:
            difference = describe_difference(read_pinned_cells(paths[name]), expected[name])
        if difference is None:
            continue
        is_selected = any(fnmatchcase(name, pattern) for pattern in patterns)
        print(f"{'recorded' if is_selected else 'NOT recorded'} {run_name}/{name}: {difference}")
        expected_path = expected_directory / f"{name}.xz"
        if is_selected and name in paths:
            expected_path.parent.mkdir(parents=True, exist_ok=True)
            expected_path.write_bytes(lzma.compress(paths[name].read_bytes()))
        elif is_selected:
            expected_path.unlink()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", nargs="+", choices=RUNS)
    parser.add_argument("--tables", nargs="+", default=["*"], metavar="PATTERN", help="default: every table")
    arguments = parser.parse_args()
    for run_name in arguments.runs:
        with tempfile.TemporaryDirectory() as work_directory:
            record_run(run_name, arguments.tables, Path(work_directory))


if __name__ == "__main__":
    main()
