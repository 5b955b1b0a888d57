"""Logging to the terminal, and the conversion of exceptions to exit codes, for every command."""

import errno
import logging
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from bids_app.core.errors import IO_ERROR_EXIT_CODE, OUT_OF_MEMORY_MESSAGE, ParkscanError

log = logging.getLogger("bids_app")

# Worker processes keep freed arrays of up to 32 MiB, and 256 MiB in all. By default glibc returns each large array to
# the kernel, which must zero its pages again for the next.
_WORKER_MALLOC_TUNABLES = f"glibc.malloc.mmap_threshold={2**25}:glibc.malloc.trim_threshold={2**28}"
_BLAS_THREAD_VARIABLES = ("OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")
_INTERRUPT_EXIT_CODE = 130  # the shell's convention: 128 + SIGINT


class _StderrHandler(logging.Handler):
    """A handler that looks up `sys.stderr` for each record, because a progress bar redirects it while it is shown."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        print(prefix + self.format(record), file=sys.stderr)


@contextmanager
def log_to_stderr(level: int) -> Iterator[None]:
    """Print parkscan's log records of `level` and above to standard error, for the duration of the context."""
    previous_handlers = log.handlers
    previous_level = log.level
    log.handlers = [_StderrHandler()]
    log.setLevel(level)
    try:
        yield
    finally:
        log.handlers = previous_handlers
        log.setLevel(previous_level)


@log_to_stderr(logging.INFO)
def run_with_exit_code(command: Callable[[], None]) -> int:
    """Run `command` and return its exit code. An exception is logged, with a traceback only under `--verbose`."""
    # These must be set before any BLAS loads, here or in a worker: see `bids_app.core.runtime.threads`.
    os.environ |= dict.fromkeys(_BLAS_THREAD_VARIABLES, "1")
    os.environ.setdefault("GLIBC_TUNABLES", _WORKER_MALLOC_TUNABLES)
    warnings.filterwarnings("ignore", module="joblib")  # It warns about the jobs that an error cancels.
    try:
        command()
    except KeyboardInterrupt:
        log.error("interrupted; run the same command to resume")
        return _INTERRUPT_EXIT_CODE
    except ParkscanError as error:
        log.error("%s", error)
        return error.exit_code
    except OSError as error:
        is_disk_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        log.error("%s%s", error, "; free disk space, and run the same command to resume" if is_disk_full else "")
        return IO_ERROR_EXIT_CODE
    except MemoryError:
        log.error("%s", OUT_OF_MEMORY_MESSAGE)
        return ParkscanError.exit_code
    except Exception as error:
        is_verbose = log.isEnabledFor(logging.DEBUG)
        log.error("unexpected %s: %s (-v shows the traceback)", type(error).__name__, error, exc_info=is_verbose)
        return ParkscanError.exit_code
    return 0
