"""Thread parallelism within one job.

Results must not depend on the thread count. Work is therefore split only between independent outputs, never within
a sum, and BLAS, which does split sums, is limited to one thread.
"""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from functools import cache
from itertools import pairwise
from typing import Any

from threadpoolctl import threadpool_limits

thread_limit = ContextVar("threads", default=1)
_get_thread_pool = cache(ThreadPoolExecutor)
_BUFFERED_RESULTS_PER_THREAD = 8  # so that one slow item does not leave the other threads idle


def run_in_chunks(
    function: Callable[..., None], item_count: int, *arguments: Any, min_chunk_size: int = 1, chunk_alignment: int = 1
) -> None:
    """Call `function(start, stop, *arguments)` on chunks that cover `range(item_count)`, in parallel threads.

    Chunks have about `min_chunk_size` items or more, and start at multiples of `chunk_alignment`. A nested call, from
    a thread of the pool, runs serially. Python threads are used because numba's parallel loops take several times as
    long to compile.
    """
    chunk_count = min(item_count // min_chunk_size, 2 * thread_limit.get())
    if thread_limit.get() == 1 or chunk_count < 2:
        function(0, item_count, *arguments)
        return
    starts = [item_count * index // chunk_count // chunk_alignment * chunk_alignment for index in range(chunk_count)]
    list(
        _get_thread_pool(thread_limit.get()).map(
            lambda bounds: function(*bounds, *arguments), pairwise([*starts, item_count])
        )
    )


def iter_in_threads[Item, Result](function: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
    """Yield `function(item)` for each of `items`, in order, computed in threads with a bounded look-ahead."""
    if thread_limit.get() == 1 or len(items) < 2:
        return (function(item) for item in items)
    return _get_thread_pool(thread_limit.get()).map(
        function, items, buffersize=_BUFFERED_RESULTS_PER_THREAD * thread_limit.get()
    )


def map_in_threads[Item, Result](function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Return `function(item)` for each of `items`, in order, computed in threads."""
    return list(iter_in_threads(function, items))


def run_concurrently[First, Second](first: Callable[[], First], second: Callable[[], Second]) -> tuple[First, Second]:
    """Call two independent functions concurrently, and return both results. Each may use the thread pool itself."""
    if thread_limit.get() == 1:
        return first(), second()
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(copy_context().run, second)
        return first(), future.result()


@contextmanager
def limit_threads(thread_count: int) -> Iterator[None]:
    """Let this module's functions use `thread_count` threads within the context, and limit BLAS to one."""
    token = thread_limit.set(thread_count)
    try:
        with threadpool_limits(1, user_api="blas"):
            yield
    finally:
        thread_limit.reset(token)
