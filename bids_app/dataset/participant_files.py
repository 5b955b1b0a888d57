"""Replacement of one participant's page and outputs. The caller must hold the participant's lock."""

from collections.abc import Iterable
from pathlib import Path

from bids_app.dataset.manifest import OutputManifest, move_to_backup
from bids_app.dataset.migrations.outputs import is_generated_page, select_unmodified_files


def get_page_path(output_directory: Path, participant_id: str) -> Path:
    """Return the path of the page of `participant_id` in `output_directory`."""
    return output_directory / f"{participant_id}.html"


def _load_page_manifest(output_directory: Path, participant_id: str) -> OutputManifest:
    """Load the manifest of `participant_id`, after recording any page that a release without checksums wrote."""
    manifest = OutputManifest(output_directory, participant_id)
    path = get_page_path(output_directory, participant_id)
    if not manifest.is_recorded(path) and is_generated_page(path):
        manifest.register_legacy_files([path])
    return manifest


def save_page(output_directory: Path, participant_id: str, content: str | bytes) -> None:
    """Write `content` as the page of `participant_id` in `output_directory`."""
    manifest = _load_page_manifest(output_directory, participant_id)
    manifest.write_files({get_page_path(output_directory, participant_id): content})


def invalidate_page(output_directory: Path, participant_id: str) -> None:
    """Remove the page of `participant_id`, or back it up if edited. Without a page, a participant is unfinished."""
    manifest = _load_page_manifest(output_directory, participant_id)
    path = get_page_path(output_directory, participant_id)
    if path.exists(follow_symlinks=False) and not manifest.is_unmodified(path):
        move_to_backup(path, path)
    manifest.remove_files([path])


def _resolve_output_paths(output_directory: Path, participant_id: str, names: Iterable[str]) -> list[Path]:
    """Return the paths of `names`, which come from a status file, without any outside the participant's directory."""
    participant_directory = (output_directory / participant_id).resolve()
    paths = [output_directory / name for name in names if not Path(name).is_absolute()]
    return [path for path in paths if path.parent.resolve().is_relative_to(participant_directory)]


def register_legacy_outputs(
    output_directory: Path, participant_id: str, names: Iterable[str], status_path: Path
) -> None:
    """Record the checksums of unedited outputs that have none. Call this before changing the status file.

    Parameters
    ----------
    output_directory : Path
        The directory that holds the participants' outputs.
    participant_id : str
        The participant whose outputs these are.
    names : iterable of str
        The outputs that the status file lists, relative to `output_directory`.
    status_path : Path
        The status file, which was written after the outputs.
    """
    paths = select_unmodified_files(_resolve_output_paths(output_directory, participant_id, names), status_path)
    OutputManifest(output_directory, participant_id).register_legacy_files(paths)


def remove_outputs(output_directory: Path, participant_id: str, names: Iterable[str]) -> None:
    """Delete the unedited outputs of `participant_id` among `names`, which are relative to `output_directory`."""
    paths = _resolve_output_paths(output_directory, participant_id, names)
    OutputManifest(output_directory, participant_id).remove_files(paths)
