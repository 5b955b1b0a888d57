"""Checksums of the files that parkscan wrote, so that a file that a user wrote or edited is never lost.

A file is overwritten or deleted only if it has the SHA-256 checksum that parkscan recorded for its path. Any other file
stays where it is, or is renamed to ``kept-N_NAME`` if a new output needs its path.
"""

import hashlib
import logging
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Annotated, Literal

from pydantic import ValidationError

from bids_app.core.errors import ParkscanError
from bids_app.dataset import files
from bids_app.dataset.locks import lock_path
from bids_app.dataset.stored_record import StoredRecord, declare_key

log = logging.getLogger(__name__)

BACKUP_PREFIX = "kept-"
_MANIFEST_NAME = ".checksums.json"


class _StoredManifest(StoredRecord):
    format_version: Annotated[Literal[1], declare_key("format_version")] = 1
    # By relative path. A path has two checksums while its file is being replaced, and none after it is removed.
    checksums: Annotated[dict[str, list[str]], declare_key("sha256")]


def _compute_checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def has_checksum(path: Path, checksums: Collection[str]) -> bool:
    """Return whether the SHA-256 checksum of the file at `path` is one of `checksums`.

    A dangling symlink, such as a file that DataLad has dropped, has no content to lose and matches any checksum.
    """
    if path.is_symlink() and not path.exists():
        return bool(checksums)
    try:
        return files.hash_file(path) in checksums
    except ParkscanError:
        return False


def move_to_backup(source: Path, target: Path) -> None:
    """Rename the user's file `source` to the first unused ``kept-N_NAME`` beside `target`, and log a warning."""
    candidates = (target.with_name(f"{BACKUP_PREFIX}{number}_{target.name}") for number in count(1))
    backup_path = next(path for path in candidates if not path.exists(follow_symlinks=False))
    source.rename(backup_path)
    log.warning(
        "parkscan now writes a result with the name of your %s, so yours was moved to %s", target.name, backup_path
    )


class OutputManifest:
    """Writes and removes output files, and records their checksums. The caller must hold the lock that guards them.

    Parameters
    ----------
    output_directory : Path
        The directory that contains every file.
    participant_id : str, optional
        The participant whose files these are. Each participant has a separate manifest in their own directory, so
        concurrent jobs share none. By default, the manifest is that of the files that belong to the whole dataset.
    """

    def __init__(self, output_directory: Path, participant_id: str = "") -> None:
        self.output_directory = output_directory
        self._path = output_directory / participant_id / _MANIFEST_NAME
        try:
            self._checksums = _StoredManifest.from_document(files.read_json(self._path)).checksums
        except ParkscanError, ValidationError:
            self._checksums = {}

    def _get_key(self, path: Path) -> str:
        return path.relative_to(self.output_directory).as_posix()

    def _update_entries(self, checksums: Mapping[str, list[str]]) -> None:
        """Merge `checksums` into the manifest, and write it if that changes it."""
        merged = dict(sorted({**self._checksums, **checksums}.items()))
        if merged != self._checksums:
            files.write_json(self._path, _StoredManifest(checksums=merged).to_document())
            self._checksums = merged

    def is_recorded(self, path: Path) -> bool:
        """Return whether the manifest has an entry for `path`."""
        return self._get_key(path) in self._checksums

    def is_unmodified(self, path: Path) -> bool:
        """Return whether the file at `path` is as parkscan wrote it."""
        return has_checksum(path, self._checksums.get(self._get_key(path), []))

    def register_legacy_files(self, paths: Iterable[Path]) -> None:
        """Record `paths`, which a release without checksums wrote, as parkscan's. Existing entries take precedence."""
        unrecorded_paths = [path for path in paths if not self.is_recorded(path)]
        # A dangling symlink cannot be hashed, and `has_checksum` matches it with any placeholder.
        checksums = {
            self._get_key(path): [files.hash_file(path) if path.is_file() else ""] for path in unrecorded_paths
        }
        self._update_entries(checksums)

    @contextmanager
    def _prepare_replacement(self, checksums: Mapping[Path, str]) -> Iterator[None]:
        """Back up any user's file at a path in `checksums`; the block then writes files with those checksums.

        The old and the new checksum are both saved first, so a killed run leaves no file of its own unrecognised.
        """
        accepted_checksums = {}
        for path, checksum in checksums.items():
            key = self._get_key(path)
            accepted_checksums[key] = sorted({*self._checksums.get(key, []), checksum})
            if path.exists(follow_symlinks=False) and not has_checksum(path, accepted_checksums[key]):
                move_to_backup(path, path)
        self._update_entries(accepted_checksums)
        yield
        self._update_entries({self._get_key(path): [checksum] for path, checksum in checksums.items()})

    def write_files(self, contents: Mapping[Path, str | bytes]) -> None:
        """Write each file of `contents` atomically, text as UTF-8. A file that is up to date is not rewritten."""
        encoded = {path: data.encode() if isinstance(data, str) else data for path, data in contents.items()}
        checksums = {path: _compute_checksum(data) for path, data in encoded.items()}
        with self._prepare_replacement(checksums):
            for path, data in encoded.items():
                if not (path.is_file() and has_checksum(path, [checksums[path]])):
                    files.write_bytes(path, data)

    def select_outdated_files(self, contents: Mapping[Path, str], legacy_checksums: Collection[str]) -> dict[Path, str]:
        """Return the entries of `contents` that must be written. An edited file stays until parkscan's text changes.

        Parameters
        ----------
        contents : mapping of Path to str
            The text of files that are the same in every run.
        legacy_checksums : collection of str
            The checksums of these files in the releases that had no manifest.
        """
        outdated_files = {}
        for path, text in contents.items():
            checksum = _compute_checksum(text.encode())
            previous_checksums = self._checksums.get(self._get_key(path), legacy_checksums)
            is_edited = path.is_file() and not has_checksum(path, previous_checksums)
            is_current = checksum in previous_checksums if is_edited else has_checksum(path, [checksum])
            if not (is_current and path.is_file()):
                outdated_files[path] = text
        return outdated_files

    def move_files(self, source_directory: Path, names: Iterable[str]) -> None:
        """Move the files with the relative paths `names` from `source_directory` to the output directory."""
        sources = {self.output_directory / name: source_directory / name for name in names}
        with self._prepare_replacement({path: files.hash_file(source) for path, source in sources.items()}):
            for path, source in sources.items():
                path.parent.mkdir(parents=True, exist_ok=True)
                source.replace(path)

    def remove_files(self, paths: Iterable[Path]) -> None:
        """Delete those of `paths` that are as parkscan wrote them, and leave the others."""
        recorded_paths = [path for path in paths if self._checksums.get(self._get_key(path))]
        for path in recorded_paths:
            if self.is_unmodified(path):
                path.unlink(missing_ok=True)
            elif path.exists():
                log.warning("%s is no longer an output of parkscan; it was not deleted, because it was edited", path)
        self._update_entries({self._get_key(path): [] for path in recorded_paths})


@contextmanager
def lock_dataset_manifest(output_directory: Path) -> Iterator[OutputManifest]:
    """Lock and yield the manifest of the files in `output_directory` that belong to no participant."""
    with lock_path(output_directory / "checksums"):
        yield OutputManifest(output_directory)
