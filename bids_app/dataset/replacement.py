"""Atomic replacement of a group analysis's directory, which preserves the files that a user added or edited.

The directory's manifest, `analysis.json`, has the checksum of every file that parkscan wrote. The next run deletes only
the files that still match it.
"""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from bids_app import __version__
from bids_app.core.errors import ParkscanError
from bids_app.dataset import files
from bids_app.dataset.manifest import has_checksum, move_to_backup
from bids_app.dataset.migrations.outputs import find_legacy_analysis_files

ANALYSIS_FORMAT_VERSION = 2
_MANIFEST_NAME = "analysis.json"
_MAX_MANIFEST_SIZE_MB = 200


def _write_manifest(directory: Path) -> None:
    """Record every file in the finished analysis `directory` as parkscan's, with its checksum."""
    names = sorted(files.list_relative_paths(directory) - {_MANIFEST_NAME})
    manifest = {
        "format_version": ANALYSIS_FORMAT_VERSION,
        "version": __version__,
        "files": sorted([*names, _MANIFEST_NAME]),
        "sha256": {name: files.hash_file(directory / name) for name in names},
    }
    files.write_json(directory / _MANIFEST_NAME, manifest)


def list_generated_files(directory: Path) -> set[str]:
    """Return the relative paths of the unedited outputs in `directory`; none if its manifest is unreadable."""
    manifest_path = directory / _MANIFEST_NAME
    try:
        manifest = files.read_json(manifest_path, _MAX_MANIFEST_SIZE_MB)
    except ParkscanError:
        return set()
    if "sha256" in manifest:
        checksums = {directory / name: checksum for name, checksum in manifest["sha256"].items()}
        paths = [path for path, checksum in checksums.items() if has_checksum(path, [checksum])]
    else:
        paths = find_legacy_analysis_files(manifest_path, manifest)
    names = {path.relative_to(directory).as_posix() for path in paths if path.is_relative_to(directory)}
    return names | {_MANIFEST_NAME}


def _get_previous_path(path: Path) -> Path:
    """Return the path that the directory `path` is renamed to while it is being replaced."""
    return path.with_name(f".{path.name}.old")


def _get_temporary_path(path: Path) -> Path:
    """Return a sibling of the directory `path` that never contains a user's file, and so can always be deleted."""
    return path.with_name(f".{path.name}.new")


def _move_without_overwriting(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    if target.exists(follow_symlinks=False):
        move_to_backup(source, target)
    else:
        source.rename(target)


def _move_user_files(source_directory: Path, target_directory: Path) -> None:
    """Move what a user wrote or edited in `source_directory` to the same relative paths in `target_directory`."""
    generated_paths = {source_directory / name for name in list_generated_files(source_directory)}
    generated_directories = {parent for path in generated_paths for parent in path.parents}
    for parent, directory_names, file_names in source_directory.walk():
        user_names = [name for name in file_names if parent / name not in generated_paths]
        # A directory without outputs is moved as a whole, so the walk must not enter it.
        user_names += [name for name in directory_names if parent / name not in generated_directories]
        directory_names[:] = [name for name in directory_names if parent / name in generated_directories]
        for name in user_names:
            _move_without_overwriting(parent / name, target_directory / parent.relative_to(source_directory) / name)


def repair_interrupted_replacement(path: Path) -> None:
    """Complete or roll back a call of `replace_directory_atomically` on `path` that was interrupted."""
    previous_path = _get_previous_path(path)
    temporary_path = _get_temporary_path(path)
    shutil.rmtree(temporary_path, ignore_errors=True)
    if not previous_path.exists():
        return
    if path.exists():
        _move_user_files(previous_path, path)
        # Rename before deleting: once the manifest is gone, the remaining outputs would count as a user's files.
        shutil.rmtree(previous_path.rename(temporary_path), ignore_errors=True)
    else:
        previous_path.rename(path)


@contextmanager
def replace_directory_atomically(path: Path) -> Iterator[Path]:
    """Yield an empty directory, which replaces `path` if the block succeeds. The caller must hold a lock on `path`."""
    path = path.resolve()
    repair_interrupted_replacement(path)
    temporary_directory = _get_temporary_path(path)
    temporary_directory.mkdir(parents=True)
    try:
        yield temporary_directory
        _write_manifest(temporary_directory)
        if path.exists():
            path.rename(_get_previous_path(path))
        temporary_directory.rename(path)
    finally:
        repair_interrupted_replacement(path)
