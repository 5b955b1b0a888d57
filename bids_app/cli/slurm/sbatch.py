"""The #SBATCH lines of a job: parkscan's resource requests, merged with the user's --sbatch options."""

import argparse
import logging
import re
import shlex
from collections.abc import Mapping, Sequence
from itertools import chain

from bids_app.core.errors import UsageError

log = logging.getLogger(__name__)

# Each of parkscan's requests, with the options that sbatch treats as mutually exclusive with it.
_CONFLICTING_OPTIONS = {
    "job-name": (),
    "output": (),
    "time": (),
    "cpus-per-task": ("cpus-per-gpu",),
    "mem": ("mem-per-cpu", "mem-per-gpu"),
}
_UNSUPPORTED_OPTION_REASONS = {
    "array": "parkscan-slurm numbers the tasks itself; give --participant-label or --max-array",
    "wrap": "parkscan-slurm writes the command itself",
    "test-only": "give --dry-run to see the scripts without submitting them",
    "quiet": "parkscan-slurm needs the job id, which that would suppress",
}
_SHORT_FLAGS = {"job-name": "-J", "output": "-o", "time": "-t", "cpus-per-task": "-c", "array": "-a", "quiet": "-Q"}
_GB_PER_MEMORY_UNIT = {"K": 2**-20, "": 2**-10, "M": 2**-10, "G": 1, "T": 2**10}


def _build_sbatch_parser() -> argparse.ArgumentParser:
    """Build a parser of the sbatch options that affect parkscan's. Like sbatch, it accepts abbreviations."""
    parser = argparse.ArgumentParser(add_help=False, exit_on_error=False, argument_default=argparse.SUPPRESS)
    for name in chain(_CONFLICTING_OPTIONS, *_CONFLICTING_OPTIONS.values(), _UNSUPPORTED_OPTION_REASONS):
        short_flags = [_SHORT_FLAGS[name]] if name in _SHORT_FLAGS else []
        nargs = "?" if name in _UNSUPPORTED_OPTION_REASONS else None
        parser.add_argument(f"--{name}", *short_flags, dest=name, nargs=nargs)
    return parser


def parse_sbatch_options(lines: Sequence[str]) -> dict[str, str]:
    """Return the options in `lines`, the values of `--sbatch`, that affect parkscan's requests, by long name.

    Raises
    ------
    UsageError
        If a line is malformed, or has an option that would break the jobs.
    """
    parser = _build_sbatch_parser()
    user_options: dict[str, str] = {}
    for line in lines:
        if not line.lstrip().startswith("-"):
            raise UsageError(f"--sbatch takes an option with its dashes, such as --partition=short, but got {line!r}")
        try:
            user_options |= vars(parser.parse_known_args(shlex.split(line))[0])
        except (argparse.ArgumentError, ValueError) as error:
            raise UsageError(f"--sbatch={line} cannot be parsed: {error}") from error
    if unsupported_names := user_options.keys() & _UNSUPPORTED_OPTION_REASONS:
        name = min(unsupported_names)
        raise UsageError(f"--sbatch does not support --{name}: {_UNSUPPORTED_OPTION_REASONS[name]}")
    if not re.fullmatch(r"[1-9]\d*", cpu_count := user_options.get("cpus-per-task", "1")):
        raise UsageError(f"--cpus-per-task must be a positive integer, but got {cpu_count!r}")
    return user_options


def resolve_cpu_count(default_count: int, lines: Sequence[str]) -> int:
    """Return the number of CPUs that a job will have: `--cpus-per-task` in `lines`, or else `default_count`."""
    return int(parse_sbatch_options(lines).get("cpus-per-task", default_count))


def warn_if_insufficient_memory(level: str, required_gb: int, cpu_count: int, lines: Sequence[str]) -> None:
    """Log a warning if a memory option in `lines` gives the job of `level` less than `required_gb`."""
    user_options = parse_sbatch_options(lines)
    for name, multiplier in (("mem", 1), ("mem-per-cpu", cpu_count)):
        if match := re.fullmatch(r"(?P<amount>\d+)(?P<unit>[KMGT]?)B?", user_options.get(name, "").upper()):
            granted_gb = multiplier * int(match["amount"]) * _GB_PER_MEMORY_UNIT[match["unit"]]
            if 0 < granted_gb < required_gb:  # Zero requests all of a node's memory.
                log.warning(
                    "%s",
                    f"--{name}={user_options[name]} gives a {level} job {granted_gb:.3g} GB, where parkscan would ask "
                    f"for {required_gb} GB; raise it if the job runs out of memory",
                )


def format_sbatch_directives(requests: Mapping[str, object], lines: Sequence[str]) -> str:
    """Return the #SBATCH lines for parkscan's `requests` and the user's `lines`, which replace any that conflict."""
    user_names = parse_sbatch_options(lines).keys()
    options = [
        f"--{name}={shlex.quote(str(value))}"
        for name, value in requests.items()
        if user_names.isdisjoint({name, *_CONFLICTING_OPTIONS.get(name, ())})
    ]
    options += lines
    if any("\n" in option for option in options):
        raise UsageError("a path or an --sbatch option contains a line break")
    return "".join(f"#SBATCH {option}\n" for option in options)
