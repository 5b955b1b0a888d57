"""Leases on a file system without flock, between processes that report different host names."""

import errno
import fcntl
import signal
import subprocess
import sys
from threading import Timer
from types import SimpleNamespace

import psutil
import pytest

from bids_app.core.errors import IO_ERROR_EXIT_CODE
from bids_app.dataset import locks

LEASE_SECONDS = 1.0
LOCK_HOLDER_SCRIPT = f"""
import pathlib, socket, sys
socket.gethostname = lambda: "another-node"
from bids_app.dataset import locks
locks.LEASE_SECONDS = {LEASE_SECONDS}
locks._is_flock_host_local = lambda directory: True
with locks.lock_path(pathlib.Path(sys.argv[1])):
    print(flush=True)
    input()
"""


@pytest.fixture(autouse=True)
def unsupported_flock(monkeypatch):
    def raise_not_implemented(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", raise_not_implemented)
    monkeypatch.setattr(locks, "LEASE_SECONDS", LEASE_SECONDS)


@pytest.fixture
def lock_holder(tmp_path):
    """A process that holds the lease on `tmp_path / "main"` under another host name."""
    command = [sys.executable, "-c", LOCK_HOLDER_SCRIPT, tmp_path / "main"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, text=True, **pipes) as process:
        try:
            process.stdout.readline()
            assert "another-node" in (tmp_path / ".main.lease.lock").read_text()
            yield process
        finally:
            process.kill()


def test_lease_expires_only_after_holder_dies(tmp_path, lock_holder):
    kill_timer = Timer(3 * LEASE_SECONDS, lock_holder.kill)
    kill_timer.start()
    with locks.lock_path(tmp_path / "main"):
        assert lock_holder.poll() == -signal.SIGKILL
    kill_timer.join()


def test_holder_exits_after_losing_lease_while_suspended(tmp_path, lock_holder):
    lock_holder.send_signal(signal.SIGSTOP)
    with locks.lock_path(tmp_path / "main"):
        lock_holder.send_signal(signal.SIGCONT)
        assert lock_holder.wait(timeout=60) == IO_ERROR_EXIT_CODE
        assert "lost its lock" in lock_holder.stderr.read()
        assert (tmp_path / ".main.lease.lock").exists()


@pytest.mark.parametrize(("mount_options", "expected"), [("rw,localflock", True), ("rw,flock", False)])
def test_nearest_mount_determines_whether_flock_is_host_local(tmp_path, monkeypatch, mount_options, expected):
    mounts = [SimpleNamespace(mountpoint=tmp_path, opts=mount_options), SimpleNamespace(mountpoint="/", opts="nolock")]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)
    assert locks._is_flock_host_local(tmp_path / "out") == expected
