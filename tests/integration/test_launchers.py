"""The Boutiques descriptor agrees with the parser, and `bosh` can launch it."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from bids_app.cli.parser import ANALYSIS_LEVELS, build_parser
from tools.descriptor import DESCRIPTOR_PATH, build_descriptor

EXAMPLES_DIRECTORY = DESCRIPTOR_PATH.with_name("examples")
SCRIPTS_DIRECTORY = Path(sys.executable).parent


def run_bosh(*arguments, cwd):
    """Run `bosh` with `cwd` as its working and home directory, and return its standard output."""
    environment = os.environ | {"PATH": f"{SCRIPTS_DIRECTORY}:{os.environ['PATH']}", "HOME": str(cwd)}
    command = [SCRIPTS_DIRECTORY / "bosh", *arguments]
    return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, check=True).stdout


def test_descriptor_matches_parser():
    assert json.loads(DESCRIPTOR_PATH.read_text()) == build_descriptor(), "run python -m tools.descriptor"


def test_descriptor_is_valid(tmp_path):
    assert run_bosh("validate", DESCRIPTOR_PATH, cwd=tmp_path).strip() == "OK"


@pytest.mark.parametrize("level", ANALYSIS_LEVELS)
def test_example_invocation_parses_to_same_values(tmp_path, level):
    example_path = EXAMPLES_DIRECTORY / f"{level}.json"
    stdout = run_bosh("exec", "simulate", DESCRIPTOR_PATH, "-i", example_path, cwd=tmp_path)
    _, *arguments = shlex.split(stdout.strip().splitlines()[-1])
    assert vars(build_parser().parse_args(arguments)) == json.loads(example_path.read_text())


def test_bosh_launches_participant_level(participant_run, tmp_path):
    bids_directory, output_directory = participant_run
    (tmp_path / "bids").symlink_to(bids_directory)
    shutil.copytree(output_directory, tmp_path / "out", ignore=shutil.ignore_patterns("*.html"))
    example_path = EXAMPLES_DIRECTORY / "participant.json"
    run_bosh("exec", "launch", DESCRIPTOR_PATH, example_path, "--no-container", "--skip-data-collection", cwd=tmp_path)
    assert "was measured" in (tmp_path / "out/sub-001.html").read_text()
