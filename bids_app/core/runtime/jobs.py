"""Independent jobs in worker processes, with a progress bar and recovery from worker crashes."""

import logging
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from functools import cache

from joblib import Parallel, delayed, parallel_config
from joblib.externals.loky import process_executor
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn

from bids_app.core.errors import OUT_OF_MEMORY_MESSAGE, ParkscanError
from bids_app.core.runtime.resources import get_available_memory
from bids_app.core.runtime.threads import limit_threads

log = logging.getLogger(__name__)

WORKER_BASE_BYTES = 700_000_000  # the libraries, the atlases and a small job


@cache
def _initialize_worker(parent_pid: int) -> None:
    """Make a worker exit when `parent_pid` does, so that it cannot write into a later run's outputs."""

    def exit_with_parent() -> None:
        while os.getppid() == parent_pid:
            time.sleep(0.1)
        os._exit(1)

    if os.getpid() != parent_pid:
        # Otherwise loky mistakes the cached atlases for a memory leak, and restarts the worker.
        process_executor._USE_PSUTIL = False
        threading.Thread(target=exit_with_parent, daemon=True).start()


def _run_job[Item, Result](job: Callable[[Item], Result], item: Item, thread_count: int, parent_pid: int) -> Result:
    _initialize_worker(parent_pid)
    with limit_threads(thread_count):
        return job(item)


def _create_worker_pool(worker_count: int) -> Parallel:
    with parallel_config("loky", inner_max_num_threads=1):  # see `bids_app.core.runtime.threads`
        return Parallel(worker_count, return_as="generator", batch_size=1, max_nbytes=None)


def _iter_results[Item, Result](
    job: Callable[[Item], Result],
    items: Sequence[Item],
    worker_count: int,
    thread_count: int,
    on_worker_crash: Callable[[Item], Result] | None,
) -> Iterator[Result]:
    """Yield the results in order. After a crash, retry the items in progress singly to isolate the cause."""
    completed_count = 0
    isolate_until_index = 0
    crashed_indices = set[int]()
    while completed_count < len(items):
        is_isolated = completed_count < isolate_until_index
        pending_items = items[completed_count : completed_count + 1] if is_isolated else items[completed_count:]
        batch = (delayed(_run_job)(job, item, thread_count, os.getpid()) for item in pending_items)
        try:
            for result in _create_worker_pool(worker_count)(batch):
                completed_count += 1
                yield result
        except (process_executor.TerminatedWorkerError, MemoryError) as error:
            if not is_isolated and worker_count > 1:
                log.warning("a worker died or ran out of memory; retrying its jobs one at a time")
                isolate_until_index = completed_count + worker_count
            elif worker_count > 1 and completed_count not in crashed_indices:  # this may have been its first attempt
                crashed_indices.add(completed_count)
            elif on_worker_crash is None:
                raise ParkscanError(OUT_OF_MEMORY_MESSAGE) from error
            else:
                completed_count += 1
                yield on_worker_crash(items[completed_count - 1])


def run_jobs[Item, Result](
    title: str,
    job: Callable[[Item], Result],
    items: Sequence[Item],
    nprocs: int,
    bytes_per_job: float = 0,
    on_worker_crash: Callable[[Item], Result] | None = None,
) -> Iterator[Result]:
    """Yield `job(item)` for each of `items`, in order, computed in worker processes.

    Parameters
    ----------
    title : str
        Label of the progress bar.
    job : callable
        A picklable function of one item.
    items : sequence
        The inputs.
    nprocs : int
        Total number of cores. If items or memory limit the workers to fewer, the other cores run threads in each job.
    bytes_per_job : float
        Memory that a job needs beyond `WORKER_BASE_BYTES`.
    on_worker_crash : callable, optional
        Gives the result for an item whose worker dies or runs out of memory even when it runs alone.

    Raises
    ------
    ParkscanError
        If such an item occurs and `on_worker_crash` is None.
    """
    max_workers_in_memory = int(get_available_memory() // (WORKER_BASE_BYTES + bytes_per_job))
    worker_count = max(min(nprocs, len(items), max_workers_in_memory), 1)
    results = _iter_results(job, items, worker_count, nprocs // worker_count, on_worker_crash)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn(), TimeElapsedColumn())
    console = Console(stderr=True)
    with Progress(*columns, console=console, disable=not console.is_terminal, transient=True) as progress:
        yield from progress.track(results, len(items), description=title)
