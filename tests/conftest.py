"""Fixtures that tests in several directories use, and the order of the test modules."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from filelock import FileLock
from hypothesis import settings

from bids_app.core.runtime.threads import limit_threads
from bids_app.dataset import files
from bids_app.simulate.anatomy import SimulatedHead
from bids_app.simulate.cohort import create_cohort, simulate_participant_scans
from bids_app.simulate.scanner import DwiProtocol, simulate_dwi, simulate_t1w
from tests.support.scans import ANAT_STEM, collect_file_mtimes, run_parkscan
from tests.support.shortcuts import patch_figure_rendering, process_t1w_cached, reduce_resampling
from tools.browser import launch_chromium

settings.register_profile("seeded", derandomize=True, max_examples=25, deadline=None, database=None)
settings.load_profile("seeded")

PROTOCOL = DwiProtocol(voxel_mm=3, direction_count=20, snr=30)

# The first two compile different kernels, which the other process then finds cached. The other long modules follow, so
# that neither process is left with one at the end.
FIRST_TEST_MODULES = """
integration/test_classification integration/test_participant_level integration/test_cohort_of_scans
compatibility/test_pinned_tables compatibility/test_pinned_imaging compatibility/test_format_1
compatibility/test_format_2 participant/dwi/test_pipeline api/test_examples integration/test_model_disclosure
"""


def pytest_collection_modifyitems(items):
    ranks = {Path(__file__).parent / f"{name}.py": rank for rank, name in enumerate(FIRST_TEST_MODULES.split())}
    items.sort(key=lambda item: ranks.get(item.path, len(ranks)))


def get_region_values(measures, atlas, measure=None):
    """Return the values of `measures` in `atlas` by region, restricted to `measure` if it is given."""
    return pd.Series(
        {row.region: row.value for row in measures if row.atlas == atlas and measure in (None, row.measure)}
    )


def read_tsv(path):
    return pd.read_csv(path, sep="\t")


@pytest.fixture(scope="session", autouse=True)
def single_thread_limit():
    """A limit of one thread, because the test processes already run in parallel."""
    with limit_threads(1):
        yield


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def disabled_rendering(monkeypatch):
    patch_figure_rendering(monkeypatch)


@pytest.fixture
def reduced_resampling(monkeypatch):
    reduce_resampling(monkeypatch)


@pytest.fixture(scope="session")
def shared_directory(tmp_path_factory, worker_id):
    """A temporary directory that is common to all test processes."""
    base_directory = tmp_path_factory.getbasetemp()
    return base_directory if worker_id == "master" else base_directory.parent


@pytest.fixture(scope="session")
def process_t1w_once(shared_directory):
    """A replacement for `process_t1w` that caches its results across test processes."""
    return partial(process_t1w_cached, shared_directory)


@pytest.fixture(scope="module")
def browser():
    with launch_chromium() as chromium:
        yield chromium


@pytest.fixture(scope="session")
def head():
    return SimulatedHead.from_template()


@pytest.fixture(scope="session")
def t1w(head):
    return simulate_t1w(head, np.random.default_rng(1), voxel_mm=1.25)


@pytest.fixture(scope="session")
def anatomy(t1w, process_t1w_once):
    return process_t1w_once(t1w)


@pytest.fixture(scope="session")
def motionless_series(head):
    """A diffusion series of `head` without motion."""
    rng = np.random.default_rng(2)
    gradients = PROTOCOL.draw_gradients(rng)
    return simulate_dwi(head, PROTOCOL, gradients, np.tile(np.eye(4), (len(gradients), 1, 1)), rng)


def _write_raw_dataset(bids_directory):
    participant = create_cohort(bids_directory, 1, seed=0)["sub-001"]
    first_visit_only = replace(participant, visits=participant.visits[:1])
    simulate_participant_scans(("sub-001", first_visit_only), bids_directory, seed=0, protocol=PROTOCOL)
    truncated_t1w = (bids_directory / f"{ANAT_STEM}_T1w.nii.gz").read_bytes()[:9999]
    files.write_bytes(bids_directory / "sub-002/ses-1/anat/sub-002_ses-1_T1w.nii.gz", truncated_t1w)


@pytest.fixture(scope="session")
def participant_run(shared_directory):
    """The BIDS and output directories of one run of the participant level, which all test processes share.

    sub-001 has a simulated T1w and diffusion series. sub-002 has only a truncated T1w, which fails.
    """
    bids_directory = shared_directory / "bids"
    output_directory = shared_directory / "out"
    with FileLock(shared_directory / "participant_run.lock"):
        if not output_directory.exists():
            _write_raw_dataset(bids_directory)
            expected_mtimes = collect_file_mtimes(bids_directory)
            assert run_parkscan(bids_directory, output_directory, "participant", "--nprocs", 2) == 65
            assert collect_file_mtimes(bids_directory) == expected_mtimes
    return bids_directory, output_directory
