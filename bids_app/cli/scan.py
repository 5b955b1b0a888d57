"""The `parkscan-scan` command."""

import argparse
import logging
import tempfile
from pathlib import Path
from typing import Any

from bids_app import __version__
from bids_app.cli.console import log, run_with_exit_code
from bids_app.cli.parser import CommandParser
from bids_app.core.errors import UsageError

_MAX_AGE_YEARS = 120


def _parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = CommandParser(
        "parkscan-scan", description="Measure one scan, without a BIDS dataset. For research use only."
    )
    parser.add_argument("scan", type=Path, metavar="SCAN", help="a NIfTI file, or one person's DICOM folder")
    parser.add_argument("output_dir", type=Path, metavar="OUTPUT_DIR", help="gets the report and the table")
    parser.add_argument("--model", type=Path, metavar="DIR", help="a group run's model folder, to score the scan with")
    parser.add_argument("--age", type=float, metavar="N", help="in years, for the model")
    parser.add_argument("--sex", type=str.upper, choices=("F", "M"), help="for the model")
    parser.add_argument("--site", metavar="NAME", help="as the model's study named it")
    parser.add_argument("--nprocs", type=int, metavar="N", help="cores (default: all allowed)")
    parser.add_argument("--verbose", "-v", action="store_true", help="say more, with tracebacks")
    parser.add_argument("--version", action="version", version=f"parkscan {__version__}")
    arguments = parser.parse_args(argv)
    if arguments.age is not None and not 0 < arguments.age <= _MAX_AGE_YEARS:
        raise UsageError(f"--age is in years, up to {_MAX_AGE_YEARS}, but got {arguments.age:g}")
    return arguments


def _select_arguments(arguments: argparse.Namespace, *names: str) -> dict[str, Any]:
    """Return the value of each of `names` that the user set."""
    return {name: value for name in names if (value := getattr(arguments, name)) is not None}


def run_command(argv: list[str] | None) -> None:
    """Run the command with the arguments `argv`, or those of the process if it is None."""
    arguments = _parse_arguments(argv)
    if arguments.verbose:
        log.setLevel(logging.DEBUG)

    # Imported late, to keep --help fast.
    import pandas as pd

    from bids_app.cli.configure import resolve_settings
    from bids_app.cli.single_scan import (
        MEASURES_FILE_NAME,
        SINGLE_SCAN_PARTICIPANT,
        find_scan_candidates,
        process_single_scan,
    )
    from bids_app.dataset import files
    from bids_app.dataset.derivatives import validate_output_directories
    from bids_app.group.prediction.preparation import PredictionSetup
    from bids_app.group.prediction.run import run_prediction
    from bids_app.participant.options import ScanOptions

    output_directory = arguments.output_dir
    validate_output_directories(arguments.scan, output_directory, None)
    covariates = _select_arguments(arguments, "age", "sex", "site")
    if covariates and not arguments.model:
        log.info("Without --model, the %s changes no result.", " and ".join(covariates))

    with tempfile.TemporaryDirectory(prefix="parkscan-") as scratch_directory:
        bids_directory = Path(scratch_directory, "dataset")
        flags = _select_arguments(arguments, "output_dir", "model", "nprocs")
        settings = resolve_settings(flags | {"bids_dir": bids_directory})
        setup = PredictionSetup.from_settings(settings) if arguments.model else None
        options = (setup.settings if setup else settings).get_options(ScanOptions)
        candidates = find_scan_candidates(arguments.scan, Path(scratch_directory))
        process_single_scan(candidates, options, setup.model if setup else None)
        if setup:
            participants = pd.DataFrame([{"participant_id": SINGLE_SCAN_PARTICIPANT, **covariates}])
            participants = participants.rename(columns={"site": setup.model.site_column or "site"})
            files.write_table(bids_directory / "participants.tsv", participants)
            run_prediction(setup)
    log.info(
        "Finished. The report is %s, and the table %s",
        output_directory / f"{SINGLE_SCAN_PARTICIPANT}.html",
        output_directory / MEASURES_FILE_NAME,
    )


def main(argv: list[str] | None = None) -> int:
    return run_with_exit_code(lambda: run_command(argv))
