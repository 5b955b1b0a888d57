"""The scripts that `parkscan-slurm --dry-run` prints, and the commands that bash expands them to."""

import os
import re
import shutil
import subprocess

import pytest

from bids_app.cli.parser import build_parser
from bids_app.cli.slurm.main import main

SHEBANG = "#!/bin/bash"
PARTICIPANT_IDS = [f"sub-{index}" for index in range(7)]


@pytest.fixture
def bids_directory(tmp_path):
    """A dataset with empty scans, and a space in its path."""
    directory = tmp_path / "my study"
    for participant_id in PARTICIPANT_IDS:
        (directory / participant_id / "anat").mkdir(parents=True)
        (directory / participant_id / f"anat/{participant_id}_T1w.nii").touch()
    return directory


@pytest.fixture
def container_path(tmp_path):
    path = tmp_path / "parkscan.sif"
    path.touch()
    return path


def generate_scripts(capsys, *arguments):
    assert main([*map(str, arguments), "--dry-run"]) == 0
    return [SHEBANG + text for text in capsys.readouterr().out.split(SHEBANG)[1:]]


def expand_command(script, task_id=0, program_directory=""):
    """Return the arguments that `script` would execute, by running it with `printf` in place of `exec`."""
    script = script.replace("\nexec ", "\nprintf '%s\\n' ")
    environment = {"SLURM_ARRAY_TASK_ID": str(task_id), "PATH": f"{program_directory}:{os.defpath}"}
    process = subprocess.run(["/bin/bash", "-c", script], env=environment, capture_output=True, text=True, check=True)
    return process.stdout.splitlines()


def parse_command(script):
    """Parse the arguments that follow `python -m bids_app` in `script`."""
    return build_parser().parse_args(expand_command(script)[3:])


def test_array_has_only_pending_participants(participant_run, capsys):
    array_script, _ = generate_scripts(capsys, *participant_run)
    assert "--array=0-0" in array_script
    assert parse_command(array_script).participant_label == ["sub-002"]


def test_sbatch_option_reaches_every_job(participant_run, capsys):
    array_script, group_script = generate_scripts(capsys, *participant_run, "--sbatch=--partition=short")
    assert "#SBATCH --partition=short" in array_script
    assert "#SBATCH --partition=short" in group_script


def test_group_command_quotes_shell_syntax(participant_run, capsys):
    _, group_script = generate_scripts(capsys, *participant_run, "--control-label", "$(id); 'x'")
    actual = parse_command(group_script)
    assert (actual.analysis_level, actual.control_label, actual.nprocs) == ("group", "$(id); 'x'", 2)


def test_job_gets_only_flags_of_its_level(participant_run, capsys):
    array_script, group_script = generate_scripts(
        capsys, *participant_run, "--groups", "a", "b", "--modalities", "anat"
    )
    assert {"--groups", "--modalities"} & set(expand_command(array_script)) == {"--modalities"}
    assert {"--groups", "--modalities"} & set(expand_command(group_script)) == {"--groups"}


@pytest.fixture
def batched_script(bids_directory, container_path, tmp_path, capsys):
    options = ["--max-array", 3, "--skip-bids-validation", "--container", container_path]
    (script,) = generate_scripts(capsys, bids_directory, tmp_path / "out", "participant", *options)
    return script


def test_tasks_take_several_participants_beyond_array_limit(batched_script):
    assert "--array=0-2" in batched_script
    arguments = [argument for task_id in range(3) for argument in expand_command(batched_script, task_id)]
    assert [argument for argument in arguments if argument.startswith("sub-")] == PARTICIPANT_IDS


def test_container_binds_dataset_read_only(batched_script, bids_directory):
    assert f"--bind={bids_directory}:{bids_directory}:ro" in expand_command(batched_script)


@pytest.mark.usefixtures("batched_script")
def test_dry_run_creates_no_output_directory(tmp_path):
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("analysis", ["tbss", "vbm"])
def test_voxelwise_group_job_time_grows_with_permutations(bids_directory, tmp_path, capsys, analysis):
    def get_requested_minutes(permutation_count):
        options = ["--skip-bids-validation", "--analyses", analysis, "--permutations", permutation_count]
        _, group_script = generate_scripts(capsys, bids_directory, tmp_path / "out", *options)
        return int(re.search(r"--time=(\d+)", group_script)[1])

    assert get_requested_minutes(20_000) > 5 * get_requested_minutes(999)


def test_jobs_use_cpu_count_and_memory_of_sbatch_options(bids_directory, tmp_path, capsys):
    options = ["--skip-bids-validation", "--sbatch=-c 3", "--sbatch=--mem-per-cpu=4G"]
    for script in generate_scripts(capsys, bids_directory, tmp_path / "out", *options):
        assert parse_command(script).nprocs == 3
        assert "--mem=" not in script


def test_insufficient_memory_option_gives_warning(bids_directory, tmp_path, capsys):
    options = ["--skip-bids-validation", "--sbatch=-c 3", "--sbatch=--mem-per-cpu=1G", "--dry-run"]
    assert main([str(bids_directory), str(tmp_path / "out"), *options]) == 0
    assert "gives a group job 3 GB, where parkscan would ask for 6 GB" in capsys.readouterr().err


@pytest.fixture
def relative_path_script(bids_directory, container_path, tmp_path, capsys, monkeypatch):
    """A script for paths with `..`, one of them after a symbolic link, made on a node with no container runtime."""
    (tmp_path / "link").symlink_to(bids_directory / "sub-0")
    monkeypatch.chdir(bids_directory)
    monkeypatch.setenv("PATH", "")
    options = ["--skip-bids-validation", "--container", f"../{container_path.name}"]
    (script,) = generate_scripts(capsys, "../link/..", "../out", "participant", *options)
    return script


def test_container_gets_absolute_paths(relative_path_script, bids_directory, container_path, tmp_path):
    output_directory = tmp_path / "out"
    binds = [f"--bind={bids_directory}:{bids_directory}:ro", f"--bind={output_directory}:{output_directory}:rw"]
    expected = ["run", "--containall", *binds, str(container_path), str(bids_directory), str(output_directory)]
    assert expand_command(relative_path_script)[1:8] == expected


def test_job_finds_container_runtime_on_its_own_node(relative_path_script, tmp_path):
    singularity_path = tmp_path / "singularity"
    singularity_path.touch(0o755)
    expected = shutil.which("apptainer", path=os.defpath) or str(singularity_path)
    assert expand_command(relative_path_script, program_directory=tmp_path)[0] == expected
