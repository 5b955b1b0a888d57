"""Reading and writing the fixture archives."""

import tarfile
from pathlib import Path

INPUTS_ARCHIVE = Path(__file__).with_name("inputs.tar.xz")
FORMAT_1_ARCHIVE = Path(__file__).with_name("format_1.tar.xz")
FORMAT_2_ARCHIVE = Path(__file__).with_name("format_2.tar.xz")
_RENDERED_SUFFIXES = (".gz", ".webp", ".png", ".svg", ".html")


def extract_archive(path, output_directory):
    with tarfile.open(path) as archive:
        archive.extractall(output_directory)


def truncate_images_and_pages(directory):
    """Replace every image, figure and page under `directory` with an empty file, to keep an archive small."""
    for path in directory.rglob("*"):
        if path.suffix in _RENDERED_SUFFIXES:
            path.write_bytes(b"")


def _normalize_entry(entry):
    if entry.name.endswith(".lock"):
        return None
    return entry.replace(mtime=0, uid=0, gid=0, uname="", gname="", deep_white_mask=False)


def write_archive(path, directory):
    """Archive `directory` without lock files, owners or modification times."""
    with tarfile.open(path, "w:xz") as archive:
        archive.add(directory, ".", filter=_normalize_entry)
