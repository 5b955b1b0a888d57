"""The demo from tables recovers and prints the simulated progression."""

import io
from contextlib import redirect_stderr

import pytest

from bids_app.cli.demo import main, tables
from tests.conftest import read_tsv
from tests.support.shortcuts import patch_figure_rendering, reduce_resampling


@pytest.fixture(scope="module")
def demo_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("demo")


@pytest.fixture(scope="module")
def demo_log(demo_directory):
    with pytest.MonkeyPatch.context() as patch, redirect_stderr(io.StringIO()) as stderr:
        patch_figure_rendering(patch)
        reduce_resampling(patch)
        patch.setattr(tables, "_STUDY_FLAGS", tables._STUDY_FLAGS | {"permutations": 9, "max_subtypes": 2})
        exit_code = main.main([str(demo_directory), "--tables", "--subjects-per-group", "40", "--nprocs", "1"])
    assert exit_code == 0, stderr.getvalue()
    return stderr.getvalue()


def test_demo_recovers_subtype_counts(demo_log):
    assert "Subtypes of PSP: 1 planted, 1 recovered" in demo_log
    assert "Subtypes of CBS: 2 planted, 2 recovered" in demo_log


def test_demo_recovers_first_events(demo_directory, demo_log):
    sequence = read_tsv(demo_directory / "derivatives/group/main/staging/PSP/sequence.tsv")["biomarker"]
    assert f"recovered  {', '.join(sequence)}" in demo_log
    assert sequence[:3].tolist() == ["midbrain", "scp", "pons"]
