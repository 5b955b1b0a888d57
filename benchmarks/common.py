"""The benchmarks' command line, and helpers that run and time parkscan and its peers."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from statistics import median
from typing import Any

import pandas as pd
import psutil

from bids_app.cli.main import main as parkscan_main
from bids_app.core.runtime.jobs import run_jobs
from bids_app.core.runtime.resources import count_available_cores
from bids_app.core.runtime.threads import limit_threads

_MEMORY_POLL_SECONDS = 1  # reading a process's memory maps slows it down


def run_checks(description: str | None) -> None:
    """Run the entries of the main module's `CHECKS` that the command line names, on one thread."""
    # Workers cannot unpickle functions that are defined in `__main__`, so import the module under its own name.
    checks = import_module(sys.modules["__main__"].__spec__.name).CHECKS
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path, help="the directory that contains ixi, ixi-labels, scanners and tables")
    parser.add_argument("scratch", type=Path, help="the output directory; up-to-date outputs in it are reused")
    parser.add_argument("checks", nargs="*", choices=checks, help="the checks to run (default: all)")
    arguments = parser.parse_args()
    arguments.scratch.mkdir(parents=True, exist_ok=True)
    for name in arguments.checks or checks:
        print(f"\n== {name}", flush=True)
        with limit_threads(1):
            checks[name](arguments.data.resolve(), arguments.scratch.resolve())


def run_parkscan(*arguments: object) -> None:
    """Run parkscan in this process, and exit with its exit code if it fails."""
    if exit_code := parkscan_main([str(argument) for argument in arguments]):
        raise SystemExit(exit_code)


def map_parallel[T](function: Callable[[Any], T], items: Iterable[Any]) -> list[T]:
    """Apply `function` to each of `items` on all available cores, and return the results in order."""
    return list(run_jobs("", function, list(items), count_available_cores()))


def _call_unpacked[T](function: Callable[..., T], arguments: tuple) -> T:
    return function(*arguments)


def starmap_parallel[T](function: Callable[..., T], argument_tuples: Iterable[tuple]) -> list[T]:
    """Like `map_parallel`, but unpack each tuple into the arguments of `function`."""
    return map_parallel(partial(_call_unpacked, function), argument_tuples)


def read_tsv(path: Path) -> pd.DataFrame:
    return pd.read_csv(path, sep="\t")


def remove_directory(directory: Path) -> Path:
    """Remove `directory` if it exists, and return its path for reuse."""
    shutil.rmtree(directory, ignore_errors=True)
    return directory


def measure_cpu_time[T](function: Callable[[], T]) -> tuple[float, T]:
    """Call `function`, and return its CPU time in seconds and its result."""
    start_time = time.process_time()
    result = function()
    return time.process_time() - start_time, result


def time_interleaved(
    function: Callable[[], Any], time_peer: Callable[[], float], round_count: int
) -> tuple[float, float]:
    """Return the median CPU seconds of `function` and of a peer, whose time `time_peer` measures and returns.

    The speed of a shared machine drifts, so `function` runs twice before each run of the peer and twice after the last.
    """
    own_times = [measure_cpu_time(function)[0] for _ in range(2)]
    peer_times = []
    for _ in range(round_count):
        peer_times.append(time_peer())
        own_times += [measure_cpu_time(function)[0] for _ in range(2)]
    return median(own_times), median(peer_times)


def run_peer(command_line: str, working_directory: Path) -> float:
    """Run another package's program, with ITK limited to one thread, and return its CPU seconds."""
    environment = os.environ | {"ITK_GLOBAL_DEFAULT_NUMBER_OF_THREADS": "1"}
    process = subprocess.Popen(command_line.split(), cwd=working_directory, env=environment)
    _, process.returncode, usage = os.wait4(process.pid, 0)
    assert process.returncode == 0, f"{command_line} failed with wait status {process.returncode}"
    return usage.ru_utime + usage.ru_stime


def run_mrtrix(command_line: str, working_directory: Path) -> float:
    """Run an MRtrix command on one thread, and return its CPU seconds."""
    return run_peer(f"{command_line} -nthreads 0 -quiet -force", working_directory)


def print_speedup(label: str, seconds: float, peer_name: str, peer_seconds: float) -> None:
    print(f"{label}: {seconds:.3g} s against {peer_seconds:.3g} s for {peer_name}, {peer_seconds / seconds:.1f}x")


def get_program_path(name: str = "parkscan") -> Path:
    """Return the path of a console script in the current environment."""
    return Path(sys.executable).with_name(name)


def time_command(
    label: str, *arguments: object, program: str = "parkscan", environment: Mapping[str, str] | None = None
) -> float:
    """Run `program` in a subprocess, with `environment` added to the current one, and return its wall time in seconds.

    Print the wall time, the peak total memory (PSS) of its processes and, if it fails, the end of its output.
    """
    start_time = time.perf_counter()
    peak_bytes = 0
    command = [get_program_path(program), *map(str, arguments)]
    with tempfile.TemporaryFile() as log_file:
        process = psutil.Popen(command, stdout=log_file, stderr=log_file, env={**os.environ, **(environment or {})})
        wait_thread = threading.Thread(target=process.wait)
        wait_thread.start()
        while wait_thread.is_alive():
            with suppress(psutil.Error):
                process_tree = (process, *process.children(recursive=True))
                peak_bytes = max(peak_bytes, sum(member.memory_full_info().pss for member in process_tree))
            wait_thread.join(_MEMORY_POLL_SECONDS)
        seconds = time.perf_counter() - start_time
        log_file.seek(0)
        failure = f", exit code {process.returncode}: {log_file.read().decode()[-300:]}" if process.returncode else ""
    print(f"{label}: {seconds:.2f} s, {peak_bytes / 1e9:.2f} GB{failure}", flush=True)
    return seconds
