"""File locks that stop two runs, on one host or on several, from writing the same outputs."""

import errno
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock
import psutil

from bids_app.core.errors import IO_ERROR_EXIT_CODE

log = logging.getLogger(__name__)

# Longer than a stall of a file server, but shorter than the spare time of a Slurm task that waits for the lease.
LEASE_SECONDS = 300.0
_RENEWALS_PER_LEASE = 100
_WARNING_DELAY_SECONDS = 5  # a longer wait for a lock is logged
_POLL_INTERVAL_SECONDS = 0.5
_FLOCK_UNSUPPORTED_ERRNOS = (errno.ENOSYS, errno.EOPNOTSUPP, errno.ENOLCK)
# With these mount options of Lustre and NFS, flock succeeds, but does not exclude other hosts.
_LOCAL_FLOCK_MOUNT_OPTIONS = {"localflock", "nolock", "local_lock=flock", "local_lock=all"}


def _is_flock_host_local(directory: Path) -> bool:
    """Return whether the file system of `directory` is mounted with an option that limits flock to this host."""
    directory = directory.resolve()
    options_by_mount = {Path(mount.mountpoint): mount.opts for mount in psutil.disk_partitions(all=True)}
    options = next((options_by_mount[path] for path in (directory, *directory.parents) if path in options_by_mount), "")
    return not _LOCAL_FLOCK_MOUNT_OPTIONS.isdisjoint(options.split(","))


def _exit_on_lost_lease(compromise: filelock.LeaseCompromise) -> None:
    """Exit without cleaning up, because another run may now be using this run's scratch directory."""
    log.error(
        "this run lost its lock, %s, which happens after a suspension of over %.0f minutes. It exits, so that two runs "
        "do not write the same outputs; run the same command to resume",
        compromise.lock_file,
        LEASE_SECONDS / 60,
    )
    os._exit(IO_ERROR_EXIT_CODE)


def _wait_for_lock(lock: filelock.BaseFileLock, path: Path) -> None:
    """Block until `lock`, which guards `path`, is acquired. Log a warning if that is not almost immediate."""
    try:
        lock.acquire(timeout=_WARNING_DELAY_SECONDS)
    except filelock.Timeout:
        expiry_hint = ""
        if isinstance(lock, filelock.SoftFileLease):
            expiry_hint = f" If it has died, its lock expires within {LEASE_SECONDS / 60:.0f} minutes."
        log.warning("waiting for another run, which is working on %s in %s.%s", path.name, path.parent, expiry_hint)
        lock.acquire(poll_interval=_POLL_INTERVAL_SECONDS)


def _acquire_lock(path: Path) -> filelock.BaseFileLock:
    """Acquire and return a flock for `path` if that excludes other hosts, and otherwise a lease."""
    if not _is_flock_host_local(path.parent):
        try:
            # filelock's own fallback is a marker file that only the host which wrote it could reclaim.
            lock = filelock.FileLock(path.with_name(f".{path.name}.lock"), fallback_to_soft=False)
            _wait_for_lock(lock, path)
            return lock
        except OSError as error:
            if error.errno not in _FLOCK_UNSUPPORTED_ERRNOS:
                raise
    lease = filelock.SoftFileLease(
        path.with_name(f".{path.name}.lease.lock"),
        lease_duration=LEASE_SECONDS,
        heartbeat_interval=LEASE_SECONDS / _RENEWALS_PER_LEASE,
        on_compromise=_exit_on_lost_lease,
    )
    _wait_for_lock(lease, path)
    return lease


@contextmanager
def lock_path(path: Path) -> Iterator[None]:
    """Hold an exclusive lock on `path`, which need not exist, for the block. Wait if another run holds it.

    The operating system releases the lock of a process that dies. If the file system has no lock that spans hosts, the
    process holds a lease instead, which it renews until it exits.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = _acquire_lock(path)
    try:
        yield
    finally:
        lock.release()


@contextmanager
def lock_participant(output_directory: Path, participant_id: str) -> Iterator[Path]:
    """Lock the outputs of `participant_id` in `output_directory`, and yield the locked path.

    The lock file is in the participant's own directory, so that a job writes nowhere else.
    """
    path = output_directory / participant_id / participant_id
    with lock_path(path):
        yield path
