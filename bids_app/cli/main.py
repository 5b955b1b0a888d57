"""The `parkscan` command."""

import logging
from collections.abc import Mapping
from typing import Any

from bids_app.cli.console import log, run_with_exit_code
from bids_app.cli.parser import build_parser, check_level_flags, validate_level
from bids_app.core.options import Settings
from bids_app.dataset.tables.workbooks import check_workbook_size, is_workbook


def resolve_level_settings(flags: Mapping[str, Any], *levels: str) -> Settings:
    """Resolve `flags`, the user's values by field name, for a run of `levels`.

    Raises
    ------
    ParkscanError
        If a flag is invalid, a workbook is too large, or the output or work directory must not be written to.
    """
    # Imported late, to keep --help fast.
    from bids_app.cli.configure import resolve_settings

    check_level_flags(flags, *levels)
    settings = resolve_settings(flags)
    for path in filter(is_workbook, settings.values["features_table"]):
        check_workbook_size(path)

    # Imported last, because it loads the imaging libraries.
    from bids_app.dataset.derivatives import validate_output_directories

    validate_output_directories(settings.values["bids_dir"], settings.values["output_dir"], settings.values["work_dir"])
    return settings


def _run_level(level: str, settings: Settings) -> None:
    """Import and run the analysis `level`, so that no level pays for the imports of another."""
    match level:
        case "participant":
            from bids_app.participant.run import run_participant_level

            run_participant_level(settings)
        case "group":
            from bids_app.group.run import run_group_level

            run_group_level(settings)
        case "predict":
            from bids_app.group.prediction.run import run_predict_level

            run_predict_level(settings)


def run_command(argv: list[str] | None) -> None:
    """Run the command with the arguments `argv`, or those of the process if it is None."""
    flags = vars(build_parser().parse_args(argv))
    level = validate_level(flags.pop("analysis_level"))
    settings = resolve_level_settings(flags, level)
    if settings.values["verbose"]:
        log.setLevel(logging.DEBUG)
    _run_level(level, settings)


def main(argv: list[str] | None = None) -> int:
    return run_with_exit_code(lambda: run_command(argv))
