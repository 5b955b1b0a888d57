"""A demo resumes in its own directory, and never writes into another demo's."""

import pytest

from bids_app.cli.demo.workspace import DemoWorkspace
from bids_app.core.errors import UsageError


@pytest.fixture
def demo_directory(tmp_path):
    """The directory of an interrupted demo from scans."""
    DemoWorkspace.create(tmp_path, "scans", None, seed=0, nprocs=1)
    (tmp_path / "bids/sub-001").mkdir(parents=True)
    return tmp_path


def test_create_resumes_with_other_nprocs(demo_directory):
    assert DemoWorkspace.create(demo_directory, "scans", None, seed=0, nprocs=2).nprocs == 2


@pytest.mark.parametrize(("kind", "seed"), [("scans", 1), ("tables", 0)])
def test_create_rejects_directory_of_other_demo(demo_directory, kind, seed):
    with pytest.raises(UsageError, match="did not create"):
        DemoWorkspace.create(demo_directory, kind, None, seed, nprocs=1)
