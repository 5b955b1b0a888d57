"""The `parkscan-slurm` command."""

from dataclasses import fields

from bids_app.cli.console import log, run_with_exit_code
from bids_app.cli.main import resolve_level_settings
from bids_app.cli.parser import CommandParser, add_option, build_parser, validate_level
from bids_app.cli.slurm.options import SlurmOptions


def _build_slurm_parser() -> CommandParser:
    """Extend the parser of `parkscan` with the Slurm options, and make its level optional."""
    parser = build_parser()
    parser.prog = "parkscan-slurm"
    parser.usage = "%(prog)s BIDS_DIR OUTPUT_DIR [{participant,group,predict}] [options]"
    parser.description = "Submit one array over the participants who are not done, then the group job."

    level_action = next(action for action in parser._actions if action.dest == "analysis_level")
    level_action.nargs = "?"
    level_action.required = False
    level_action.default = "group"
    level_action.help = "group (default) follows the array with the group job; predict scores each participant instead"

    argument_group = parser.add_argument_group(SlurmOptions.title)
    for field in fields(SlurmOptions):
        if field.name == "sbatch":  # Its values start with dashes, so each needs its own flag.
            add_option(argument_group, field, action="append")
        else:
            add_option(argument_group, field)
    return parser


def run_command(argv: list[str] | None) -> None:
    """Run the command with the arguments `argv`, or those of the process if it is None."""
    flags = vars(_build_slurm_parser().parse_args(argv))
    level = validate_level(flags.pop("analysis_level"))

    # Imported late, to keep --help fast.
    from bids_app.cli.configure import validate_settings
    from bids_app.cli.slurm.scripts import build_slurm_scripts, submit_slurm_scripts

    slurm_flags = {field.name: flags.pop(field.name) for field in fields(SlurmOptions) if field.name in flags}
    slurm_options = validate_settings([SlurmOptions], slurm_flags).get_options(SlurmOptions)
    submitted_levels = ("participant", "group") if level == "group" else (level,)
    settings = resolve_level_settings({"nprocs": 1} | flags, *submitted_levels)
    scripts = build_slurm_scripts(level, settings, slurm_options)
    if not scripts:
        log.info("There is nothing to do.")
    elif settings.values["dry_run"]:
        print("\n".join(scripts.values()), end="")
    else:
        submit_slurm_scripts(scripts, settings.values["output_dir"], settings.values["work_dir"])


def main(argv: list[str] | None = None) -> int:
    return run_with_exit_code(lambda: run_command(argv))
