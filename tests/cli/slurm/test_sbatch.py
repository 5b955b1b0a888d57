"""Merging parkscan's resource requests with the user's --sbatch options."""

import pytest

from bids_app.cli.slurm.sbatch import format_sbatch_directives
from bids_app.core.errors import UsageError

REQUESTS = {"job-name": "a", "output": "b", "cpus-per-task": 1, "mem": "3G", "time": 9}


@pytest.mark.parametrize(
    ("line", "replaced_names"),
    [
        ("--mem-per-cpu=4G", {"mem"}),
        ("--mem-per-c 4G", {"mem"}),
        ("--gpus=1 --mem-per-gpu=4G --cpus-per-gpu=2", {"mem", "cpus-per-task"}),
        ("-t 5 -c4 -J 'my study'", {"time", "cpus-per-task", "job-name"}),
        ("--mem-bind=local --time-min=5 --account=mem --comment='-c 2'", set()),
    ],
)
def test_user_option_replaces_conflicting_requests(line, replaced_names):
    expected = [f"#SBATCH --{name}={value}" for name, value in REQUESTS.items() if name not in replaced_names]
    assert format_sbatch_directives(REQUESTS, [line]).splitlines() == [*expected, f"#SBATCH {line}"]


@pytest.mark.parametrize("line", ["--array=0-3", "-a0-3", "--wrap ls", "-Q", "-c", "-c 0", "partition=a", "-J 'a"])
def test_unsupported_or_malformed_option_is_rejected(line):
    with pytest.raises(UsageError):
        format_sbatch_directives(REQUESTS, [line])
