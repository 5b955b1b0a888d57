"""The commands' help, and flags that belong to another level."""

from importlib import import_module

import pytest

from bids_app.core.errors import UsageError
from tests.support.scans import run_parkscan


@pytest.fixture
def dry_run_arguments(participant_run, tmp_path):
    """A dry run of the participant level, whose configuration file has an option of the group level."""
    config_path = tmp_path / "study.toml"
    config_path.write_text("permutations = 9")
    return [*participant_run, "participant", "--participant-label", "001", "--dry-run", "--config", config_path]


@pytest.mark.parametrize("module_name", ["main", "demo.main", "scan", "slurm.main"])
def test_command_prints_help(module_name, capsys):
    with pytest.raises(SystemExit, match="0"):
        import_module(f"bids_app.cli.{module_name}").main(["--help"])
    assert "--nprocs" in capsys.readouterr().out


def test_own_flag_and_group_option_in_config_give_no_warning(dry_run_arguments, capsys):
    assert run_parkscan(*dry_run_arguments, "--qc-step-mm", 2) == 0
    assert "unused" not in capsys.readouterr().err


def test_participant_level_warns_about_group_flag(dry_run_arguments, capsys):
    assert run_parkscan(*dry_run_arguments, "--exclusion", "paper") == 0
    assert "--exclusion is unused at the participant level; it is an option of group" in capsys.readouterr().err


def test_participant_level_rejects_predict_flag(dry_run_arguments, tmp_path, capsys):
    assert run_parkscan(*dry_run_arguments, "--model", tmp_path) == UsageError.exit_code
    assert "--model belongs to the predict level" in capsys.readouterr().err
