"""The `parkscan-demo` command."""

from pathlib import Path

from bids_app.cli.console import run_with_exit_code
from bids_app.cli.parser import CommandParser
from bids_app.core.errors import UsageError

_MIN_GROUP_SIZES = {"scans": 5, "tables": 30}
_MAX_GROUP_SIZE = 1000


def build_demo_parser() -> CommandParser:
    parser = CommandParser(
        "parkscan-demo",
        description="Simulate a study, analyse it, and print what was planted beside what was recovered.",
    )
    parser.add_argument(
        "output_dir", type=Path, metavar="OUTPUT_DIR", help="gets a study, new people, and the results of each"
    )
    parser.add_argument(
        "--tables", action="store_true", help="simulate tables of volumes in place of scans, for a much larger study"
    )
    parser.add_argument(
        "--subjects-per-group",
        type=int,
        metavar="N",
        help="scan N people each with PD, PSP, CBS and no disorder (default: a quicker study of 8 with PSP and 8 "
        "controls); with --tables, N each with PSP, CBS and no disorder (default: 80)",
    )
    parser.add_argument("--random-seed", type=int, default=0, metavar="N", help="default: 0")
    parser.add_argument("--nprocs", type=int, metavar="N", help="cores (default: all allowed)")
    return parser


def run_command(argv: list[str] | None) -> None:
    """Run the command with the arguments `argv`, or those of the process if it is None."""
    arguments = build_demo_parser().parse_args(argv)
    kind = "tables" if arguments.tables else "scans"
    group_size = arguments.subjects_per_group
    if group_size is not None and not _MIN_GROUP_SIZES[kind] <= group_size <= _MAX_GROUP_SIZE:
        raise UsageError(
            f"--subjects-per-group must be from {_MIN_GROUP_SIZES[kind]} to {_MAX_GROUP_SIZE}, but got {group_size}"
        )

    # Imported late, to keep --help fast.
    from bids_app.cli.demo.workspace import DemoWorkspace

    workspace = DemoWorkspace.create(arguments.output_dir, kind, group_size, arguments.random_seed, arguments.nprocs)
    if arguments.tables:
        from bids_app.cli.demo import tables

        tables.run_demo(workspace, group_size)
    else:
        from bids_app.cli.demo import scans

        scans.run_demo(workspace, group_size)


def main(argv: list[str] | None = None) -> int:
    return run_with_exit_code(lambda: run_command(argv))
