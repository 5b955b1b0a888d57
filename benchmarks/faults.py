"""Whether a run that is killed, runs out of disk or shares its directory ends with the files of a clean run.

All checks except `huge_header` need the default demo in SCRATCH/demo, and the outputs of `clean`.
"""

import hashlib
import os
import resource
import shutil
import signal
import subprocess
import time
from functools import partial
from pathlib import Path

import nibabel as nib
import numpy as np

from benchmarks.common import get_program_path, read_tsv, remove_directory, run_checks
from bids_app.dataset import files
from bids_app.simulate.raw_dataset import write_raw_dataset_description

_DISCARD_OUTPUT = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
_PARTICIPANT_LABELS = ("005", "006")  # sub-006 has two visits, so the change stage runs too
_KILL_COUNT = 10
_MAX_ADDRESS_SPACE_BYTES = 2 * 10**9

type CommandLine = list[str | Path]


def _build_participant_command(scratch_directory: Path, output_directory: Path, *labels: str) -> CommandLine:
    bids_directory = scratch_directory / "demo/bids"
    return [get_program_path(), bids_directory, output_directory, "participant", "--participant-label", *labels]


def _prepare_group_command(scratch_directory: Path, bids_directory: Path, output_directory: Path) -> CommandLine:
    """Link the demo's participant outputs into `output_directory`, and return the command that analyses them."""
    output_directory.mkdir(exist_ok=True)
    for participant_directory in (scratch_directory / "demo/derivatives").glob("sub-*/"):
        link_path = output_directory / participant_directory.name
        if not link_path.exists():
            link_path.symlink_to(participant_directory)
    options = "--groups control PSP --features volumes gm-pca --permutations 99 --biomarkers midbrain scp pons"
    return [get_program_path(), bids_directory, output_directory, "group", *options.split()]


def _prepare_level_commands(scratch_directory: Path, run_directory: Path) -> dict[str, CommandLine]:
    """Return the command of each level, which writes to the subdirectory of `run_directory` with the level's name."""
    run_directory.mkdir(exist_ok=True)
    return {
        "participant": _build_participant_command(
            scratch_directory, run_directory / "participant", *_PARTICIPANT_LABELS
        ),
        "group": _prepare_group_command(scratch_directory, scratch_directory / "demo/bids", run_directory / "group"),
    }


def _list_files(directory: Path) -> set[Path]:
    return {Path(parent, name) for parent, _, names in os.walk(directory) for name in names}


def _hash_files(directory: Path) -> dict[str, str]:
    """Hash all files, including hidden ones, except locks and the settings, which contain the output path."""
    paths = (path for path in _list_files(directory) if path.suffix not in (".lock", ".toml"))
    return {str(path.relative_to(directory)): hashlib.sha256(path.read_bytes()).hexdigest() for path in paths}


def _print_differences(label: str, actual_directory: Path, expected_directory: Path) -> None:
    actual = _hash_files(actual_directory)
    expected = _hash_files(expected_directory)
    differing_names = sorted({name for name, _ in actual.items() ^ expected.items()})
    print(f"{label}: {len(expected)} files; these differ: {differing_names}", flush=True)


def write_clean_outputs(_data_directory: Path, scratch_directory: Path) -> None:
    """Write the reference outputs. They use one core, so that the comparisons also cover `--nprocs`."""
    commands = _prepare_level_commands(scratch_directory, remove_directory(scratch_directory / "clean"))
    processes = [subprocess.Popen([*command, "--nprocs", "1"], **_DISCARD_OUTPUT) for command in commands.values()]
    for process in processes:
        assert process.wait() == 0, f"{process.args} failed with exit code {process.returncode}"


def _kill_while_writing(command: CommandLine, output_directory: Path, file_count: int, kill_group: bool) -> bool:
    """Start `command`, and kill it once it has created `file_count` files. Return False if it finished first.

    The trigger is a file count because only writing can corrupt outputs. `kill_group` kills the workers too.
    """
    initial_paths = _list_files(output_directory)
    new_paths = set()
    process = subprocess.Popen(command, start_new_session=True, **_DISCARD_OUTPUT)
    while True:
        new_paths |= _list_files(output_directory) - initial_paths
        if len(new_paths) >= file_count:
            break
        if process.poll() is not None:
            return False
        time.sleep(0.02)
    send_signal = os.killpg if kill_group else os.kill
    send_signal(process.pid, signal.SIGKILL)
    process.wait()
    return True


def check_kills(_data_directory: Path, scratch_directory: Path) -> None:
    """Kill each level ten times, alternately its main process and its process group, and then run it to completion."""
    run_directory = remove_directory(scratch_directory / "killed")
    rng = np.random.default_rng(0)
    for level, command in _prepare_level_commands(scratch_directory, run_directory).items():
        output_directory = run_directory / level
        clean_directory = scratch_directory / "clean" / level
        kill_count = 0
        while kill_count < _KILL_COUNT:
            if _kill_while_writing(command, output_directory, rng.integers(1, 120), kill_group=bool(kill_count % 2)):
                kill_count += 1
                continue
            _print_differences(f"{level}, finished after {kill_count} kills", output_directory, clean_directory)
            if level == "participant":
                shutil.rmtree(output_directory)  # otherwise the next run has nothing to write
        subprocess.run(command, check=True, **_DISCARD_OUTPUT)
        _print_differences(f"{level}, after {_KILL_COUNT} kills", output_directory, clean_directory)


def check_full_disk(_data_directory: Path, scratch_directory: Path) -> None:
    """Run each level on a tmpfs with 25 MB free, and again after enlarging it. Mounting requires root."""
    mount_point = remove_directory(scratch_directory / "full")
    mount_point.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=30m", "tmpfs", mount_point], check=True)
    try:
        for level, command in _prepare_level_commands(scratch_directory, mount_point).items():
            for size_bytes in (shutil.disk_usage(mount_point).used + 25_000_000, 10**9):
                subprocess.run(["mount", "-o", f"remount,size={size_bytes}", mount_point], check=True)
                result = subprocess.run(command, capture_output=True, text=True, check=False)
                print(f"exit code {result.returncode}: {result.stderr.splitlines()[-1][:150]}")
            _print_differences(level, mount_point / level, scratch_directory / "clean" / level)
    finally:
        subprocess.run(["umount", mount_point], check=True)


def check_shared_directory(_data_directory: Path, scratch_directory: Path) -> None:
    """Run eight concurrent jobs in one output directory, four for each participant."""
    output_directory = remove_directory(scratch_directory / "shared")
    commands = [_build_participant_command(scratch_directory, output_directory, label) for label in _PARTICIPANT_LABELS]
    processes = [subprocess.Popen([*command, "--nprocs", "1"], **_DISCARD_OUTPUT) for command in commands * 4]
    print("exit codes", [process.wait() for process in processes])
    _print_differences("eight jobs", output_directory, scratch_directory / "clean/participant")


def check_row_order(_data_directory: Path, scratch_directory: Path) -> None:
    """Run the group level with the rows of every input table shuffled."""
    bids_directory = remove_directory(scratch_directory / "shuffled-bids")
    output_directory = remove_directory(scratch_directory / "shuffled")
    shutil.copytree(scratch_directory / "demo/bids", bids_directory, ignore=shutil.ignore_patterns("ses-*"))
    for path in bids_directory.rglob("*.tsv"):
        files.write_table(path, read_tsv(path).sample(frac=1, random_state=1))
    command = _prepare_group_command(scratch_directory, bids_directory, output_directory)
    subprocess.run(command, check=True, **_DISCARD_OUTPUT)
    _print_differences("rows shuffled", output_directory, scratch_directory / "clean/group")


def check_huge_header(_data_directory: Path, scratch_directory: Path) -> None:
    """Run the participant level, with 2 GB of address space, on a NIfTI header that declares 100 GB of data."""
    bids_directory = scratch_directory / "huge"
    write_raw_dataset_description(bids_directory, "A header that declares 100 GB")
    header = nib.Nifti1Image(np.zeros((4, 4, 4), np.float32), np.eye(4)).header
    header.set_data_shape((3000, 3000, 2778))
    files.write_bytes(bids_directory / "sub-1/anat/sub-1_T1w.nii", header.binaryblock + bytes(1000))
    command = [get_program_path(), bids_directory, remove_directory(scratch_directory / "huge-out"), "participant"]
    limit_memory = partial(resource.setrlimit, resource.RLIMIT_AS, (_MAX_ADDRESS_SPACE_BYTES,) * 2)
    start_time = time.perf_counter()
    result = subprocess.run(command, capture_output=True, text=True, check=False, preexec_fn=limit_memory)
    seconds = time.perf_counter() - start_time
    print(f"exit code {result.returncode} in {seconds:.2f} s: {result.stderr.splitlines()[-1]}")


CHECKS = {
    "clean": write_clean_outputs,
    "kills": check_kills,
    "full_disk": check_full_disk,
    "shared_directory": check_shared_directory,
    "row_order": check_row_order,
    "huge_header": check_huge_header,
}

if __name__ == "__main__":
    run_checks(__doc__)
