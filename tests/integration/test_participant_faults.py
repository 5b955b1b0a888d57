"""The participant level with corrupted or missing inputs, a full disk, and inconsistent settings."""

import errno
import shutil

import pytest

from bids_app.dataset import files
from bids_app.participant import execution
from tests.support.scans import (
    ANAT_STEM,
    DWI_STEM,
    collect_file_mtimes,
    copy_first_participant,
    read_status_json,
    run_parkscan,
)


@pytest.fixture
def directories(participant_run, tmp_path):
    """Writable copies of the BIDS and output directories, with sub-001 only."""
    return [copy_first_participant(directory, tmp_path / directory.name) for directory in participant_run]


def test_outputs_are_reused_after_corrupted_scan_is_restored(directories, monkeypatch):
    bids_directory, output_directory = directories
    expected_mtimes = collect_file_mtimes(output_directory / "sub-001/ses-1/dwi")
    del expected_mtimes[output_directory / f"{DWI_STEM}_status.json"]
    scan_path = bids_directory / f"{DWI_STEM}_dwi.nii.gz"
    valid_content = scan_path.read_bytes()

    scan_path.write_bytes(valid_content[:-5000])
    assert run_parkscan(bids_directory, output_directory, "participant") == 65
    assert "cut short" in read_status_json(output_directory / DWI_STEM)["reason"]

    scan_path.write_bytes(valid_content)
    monkeypatch.delattr("bids_app.participant.dwi.stage.process_dwi")
    assert run_parkscan(bids_directory, output_directory, "participant") == 0
    assert read_status_json(output_directory / DWI_STEM)["status"] == "ok"
    assert expected_mtimes.items() <= collect_file_mtimes(output_directory).items()


def test_scans_dropped_from_datalad_dataset_keep_their_statuses(directories, capsys):
    bids_directory, output_directory = directories
    for scan_path in list(bids_directory.rglob("*.nii.gz")):
        scan_path.unlink()
        scan_path.symlink_to("annex")

    assert run_parkscan(bids_directory, output_directory, "participant") == 65
    assert "fetch it first" in capsys.readouterr().err
    assert [read_status_json(output_directory / stem)["status"] for stem in (ANAT_STEM, DWI_STEM)] == ["ok", "ok"]


def test_full_disk_leaves_previous_outputs_intact(directories, monkeypatch, capsys):
    bids_directory, output_directory = directories

    def raise_disk_full(job, visit_statuses, warnings, temporary_directory):
        (temporary_directory / "partial_output").touch()
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(execution, "run_scan_stage", raise_disk_full)
    expected_mtimes = collect_file_mtimes(output_directory / "sub-001/ses-1")

    assert run_parkscan(bids_directory, output_directory, "participant", "--distortion", "none") == 74
    assert "free disk space" in capsys.readouterr().err
    assert collect_file_mtimes(output_directory / "sub-001/ses-1") == expected_mtimes
    assert not list(output_directory.rglob("partial_output"))


def test_group_level_rejects_mixed_settings(directories, capsys):
    bids_directory, output_directory = directories
    status_text = (output_directory / f"{DWI_STEM}_status.json").read_text()
    other_status_text = status_text.replace('"distortion": "auto"', '"distortion": "none"')
    other_stem = DWI_STEM.replace("001", "003")
    files.write_text(output_directory / f"{other_stem}_status.json", other_status_text)
    files.write_bytes(bids_directory / f"{other_stem}_dwi.nii.gz", b"")  # without a raw scan, the status is an orphan

    assert run_parkscan(bids_directory, output_directory, "group") == 65
    assert "made in different ways" in capsys.readouterr().err


def test_dry_run_reports_all_errors(participant_run, tmp_path, capsys):
    source_directory, _ = participant_run
    bids_directory = shutil.copytree(source_directory, tmp_path / "bids")
    (bids_directory / f"{DWI_STEM}_dwi.bval").write_text("0 1000")
    (bids_directory / f"{ANAT_STEM}_T1w.json").write_text("{")

    assert run_parkscan(bids_directory, tmp_path / "out", "participant", "--dry-run") == 65
    stderr = capsys.readouterr().err
    for expected in ("2 b-values", "not valid JSON", "cut short", "would measure", "3 of 3 scans"):
        assert expected in stderr
    assert not (tmp_path / "out").exists()
