"""The layers of the package, and the cost of importing its commands."""

import subprocess
import sys
from pathlib import Path

import bids_app

REPOSITORY = Path(bids_app.__file__).parents[1]


def test_imports_satisfy_contracts():
    command = [Path(sys.executable).with_name("lint-imports"), "--no-cache"]
    process = subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True, check=False)
    assert process.returncode == 0, process.stdout


def test_help_and_api_import_no_numerical_library():
    code = (
        "import sys, parkscan, bids_app.cli.main, bids_app.cli.demo.main, bids_app.cli.scan, bids_app.cli.slurm.main;"
        "bids_app.cli.main.build_parser();"
        "print({'numpy', 'pandas', 'pydantic'} & set(sys.modules))"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "set()\n"
