"""Temporary storage that is private to one run: scratch directories, and memory-mapped arrays in them."""

import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np

from bids_app.dataset.files import compute_short_digest


@contextmanager
def open_scratch_directory(locked_path: Path, work_dir: Path | None = None) -> Iterator[Path]:
    """Yield an empty directory, and delete it afterwards.

    Parameters
    ----------
    locked_path : Path
        A path whose lock the caller holds. It determines the directory's name, so a run first deletes whatever a
        killed run left there.
    work_dir : Path, optional
        The parent of the directory; by default, that of `locked_path`.
    """
    if work_dir:
        directory = work_dir / f"parkscan-{compute_short_digest(str(locked_path.resolve()).encode())}"
    else:
        directory = locked_path.with_name(f".{locked_path.name}.work")
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir(parents=True)
    try:
        yield directory.resolve()
    finally:
        shutil.rmtree(directory, ignore_errors=True)


def stack_on_disk(directory: Path, participant_arrays: Iterable[np.ndarray]) -> list[np.ndarray]:
    """Stack the participants' values in a file for each measure, which worker processes can share.

    Rows are appended with `write`, because filling a memory map on a full disk crashes instead of raising `OSError`.

    Parameters
    ----------
    directory : Path
        The scratch directory that receives the files.
    participant_arrays : iterable of numpy.ndarray
        An array of shape (measure, voxel) for each participant.

    Returns
    -------
    list of numpy.ndarray
        For each measure, a copy-on-write float32 memory map of shape (participant, voxel).
    """
    measure_files: list[BinaryIO] = []
    with ExitStack() as stack:
        for array in participant_arrays:
            if not measure_files:
                measure_files = [stack.enter_context((directory / uuid.uuid4().hex).open("wb")) for _ in array]
                voxel_count = len(array[0])
            for file, row in zip(measure_files, array, strict=True):
                file.write(np.ascontiguousarray(row, np.float32).data)
    return [np.memmap(file.name, np.float32, mode="c").reshape(-1, voxel_count) for file in measure_files]
