"""Simulation of a user's edits to an output directory, and inspection of the backups that they cause."""

import os
import time

from bids_app.dataset import files

USER_TEXT = "written by the user\n"


def read_backups(directory):
    """Return the text of each backup file below `directory`, by its relative path."""
    return {path.relative_to(directory).as_posix(): path.read_text() for path in directory.rglob("kept-*")}


def append_user_text(path):
    """Append `USER_TEXT` to the file at `path`, and return its new text."""
    text = path.read_text() + USER_TEXT
    path.write_text(text)
    return text


def remove_checksums(directory):
    """Convert `directory` to the outputs of 0.2.0, written an hour ago."""
    for path in list(directory.rglob(".checksums.json")):
        path.unlink()
    for path in directory.rglob("analysis.json"):
        files.write_json(path, {key: value for key, value in files.read_json(path).items() if key != "sha256"})
    mtime = time.time() - 3600
    for path in directory.rglob("*"):
        os.utime(path, (mtime, mtime))
