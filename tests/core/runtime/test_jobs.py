"""Worker processes that crash, or that the available memory cannot hold."""

import os
import signal

import pytest

from bids_app.core.errors import ParkscanError
from bids_app.core.runtime.jobs import run_jobs
from bids_app.core.runtime.resources import get_available_memory


@pytest.fixture
def crashing_job():
    """A job that always kills its worker for the path `fatal`, and the first time for `flaky`."""

    def run_job(path):  # a local function is pickled by value, so a new worker need not import this module
        if path.name == "fatal" or (path.name == "flaky" and not path.exists()):
            path.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return path.name

    return run_job


@pytest.fixture
def slurm_memory_limit(monkeypatch):
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "1500")


def test_worker_crash_loses_only_fatal_item(tmp_path, crashing_job):
    paths = [tmp_path / name for name in ("a", "flaky", "b", "fatal", "c")]
    actual = list(run_jobs("", crashing_job, paths, 2, on_worker_crash=lambda _: "crashed"))
    assert actual == ["a", "flaky", "b", "crashed", "c"]


def test_worker_crash_without_handler_raises(tmp_path, crashing_job):
    with pytest.raises(ParkscanError, match="more memory"):
        list(run_jobs("", crashing_job, [tmp_path / "fatal", tmp_path / "c"], 2))


@pytest.mark.usefixtures("slurm_memory_limit")
def test_available_memory_respects_slurm_limit():
    assert get_available_memory() <= 1500 * 2**20


@pytest.mark.usefixtures("slurm_memory_limit")
def test_jobs_run_in_main_process_if_memory_is_insufficient_for_workers():
    assert set(run_jobs("", lambda _: os.getpid(), range(4), 2, bytes_per_job=5e8)) == {os.getpid()}
