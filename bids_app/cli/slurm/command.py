"""The shell command that a Slurm job runs, with or without a container."""

import re
import shlex
import shutil
import sys
from pathlib import Path
from typing import Any

from bids_app.cli.parser import find_unused_options, format_flag
from bids_app.core.errors import MissingInputError, UsageError
from bids_app.core.options import Settings
from bids_app.group.features.user_atlas import find_atlas_lookup_table
from bids_app.group.study.options import StudyOptions

_CONTAINER_RUNTIMES = ["apptainer", "singularity"]


def _as_tuple(value: object) -> tuple:
    return value if isinstance(value, tuple) else (value,)


def make_absolute_path(path: Path) -> Path:
    """Return `path` as an absolute path without `..`, which Apptainer would drop from the target of a bind mount.

    Symbolic links after the last `..` are not resolved, because a table or an atlas is named after its link.
    """
    path = path.absolute()
    dotted_prefix = next((prefix for prefix in (path, *path.parents) if prefix.name == ".."), None)
    return dotted_prefix.resolve() / path.relative_to(dotted_prefix) if dotted_prefix else path


def _format_runtime_lookup() -> str:
    """Return shell code that finds the container runtime on the job's node, which may differ from this node."""
    # The paths on this node come first, because a job may not inherit this shell's environment modules.
    local_paths = [path for name in _CONTAINER_RUNTIMES if (path := shutil.which(name))]
    candidates = shlex.join(local_paths + _CONTAINER_RUNTIMES)
    return f'"$({{ type -P {candidates}; echo {_CONTAINER_RUNTIMES[0]}; }} | head -n 1)"'


def _list_bind_options(settings: Settings) -> list[str]:
    """Return a `--bind` option for each path in `settings`. Only the output and work directories are writable."""
    options = settings.get_options(StudyOptions)
    values = (item for value in settings.values.values() for item in _as_tuple(value))
    paths = {make_absolute_path(value) for value in values if isinstance(value, Path)}
    paths |= {make_absolute_path(table) for table in map(find_atlas_lookup_table, options.atlas) if table.exists()}
    writable_paths = {make_absolute_path(path) for path in (options.output_dir, options.work_dir) if path}
    if invalid_paths := [path for path in paths if re.search("[:,]", str(path))]:
        raise UsageError(f"Apptainer cannot bind {invalid_paths[0]}, because it contains a colon or a comma")
    return [f"--bind={path}:{path}:{'rw' if path in writable_paths else 'ro'}" for path in sorted(paths)]


def _format_launcher(settings: Settings, container: Path | None) -> str:
    """Return the shell code that starts `parkscan`, in the image `container` if there is one."""
    if container is None:
        return shlex.join([sys.executable, "-m", "bids_app"])
    if not container.exists():
        raise MissingInputError(f"the container image {container} does not exist")
    arguments = ["run", "--containall", *_list_bind_options(settings), str(make_absolute_path(container))]
    return f"{_format_runtime_lookup()} {shlex.join(arguments)}"


def _format_argument(value: object) -> str:
    return str(make_absolute_path(value) if isinstance(value, Path) else value)


def format_level_command(level: str, settings: Settings, container: Path | None, **overrides: Any) -> str:
    """Return the shell command that runs `level` with its explicit `settings`, updated with `overrides`.

    Every setting becomes a flag, so that a later edit of the `--config` file cannot change a queued job.
    """
    names = settings.explicit_names - find_unused_options(level)
    values = {name: value for name, value in settings.values.items() if name in names} | overrides
    arguments = [_format_argument(values.pop("bids_dir")), _format_argument(values.pop("output_dir")), level]
    for name, value in values.items():
        if name == "dry_run" or value in (None, ()) or value is False:
            continue
        arguments.append(format_flag(name))
        if value is not True:
            arguments += map(_format_argument, _as_tuple(value))
    return f"{_format_launcher(settings, container)} {shlex.join(arguments)}"
