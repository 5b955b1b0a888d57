"""A participant who is removed from participants.tsv is in no file that a later group run writes."""

import tomllib

import pandas as pd
import pytest

from bids_app.dataset import files
from tests.conftest import read_tsv
from tests.support.scans import collect_file_mtimes
from tests.support.stored_study import PARTICIPANT_IDS, run_group, write_overrides, write_study

REMOVED_ID = "sub-c3"


def remove_participant(study_directory):
    participants = read_tsv(study_directory / "bids/participants.tsv")
    files.write_table(
        study_directory / "bids/participants.tsv", participants[participants["participant_id"] != REMOVED_ID]
    )


@pytest.mark.parametrize("selection", [[], ["--participant-label", *PARTICIPANT_IDS]])
def test_group_level_writes_removed_participant_to_no_file(tmp_path, rng, selection):
    study_directory = write_study(tmp_path)
    features = pd.DataFrame({"participant_id": PARTICIPANT_IDS, "score": rng.normal(10, 1, len(PARTICIPANT_IDS))})
    files.write_table(study_directory / "scores.tsv", features)
    overrides_path = write_overrides(study_directory / "qc.tsv", (REMOVED_ID, None, None, "ok"))
    options = ["--features-table", study_directory / "scores.tsv", "--qc-overrides", overrides_path, *selection]
    run_group(study_directory, *options)
    remove_participant(study_directory)
    previous_mtimes = collect_file_mtimes(study_directory / "out")

    run_group(study_directory, *options)

    written_paths = [
        path
        for path, mtime in collect_file_mtimes(study_directory / "out").items()
        if mtime != previous_mtimes.get(path)
    ]
    assert study_directory / "out/group/main/measures.tsv" in written_paths
    assert [path for path in written_paths if REMOVED_ID in str(path)] == []
    assert (
        "c3" not in tomllib.loads((study_directory / "out/group/main/settings.toml").read_text())["participant_label"]
    )
    assert [path for path in written_paths if REMOVED_ID.encode() in path.read_bytes()] == []


def test_group_level_logs_removed_participant_without_reading_their_outputs(tmp_path, capsys):
    study_directory = write_study(tmp_path)
    remove_participant(study_directory)
    status_path = study_directory / f"out/{REMOVED_ID}/ses-1/anat/{REMOVED_ID}_ses-1_status.json"
    status_path.write_text("not JSON")

    run_group(study_directory)

    assert REMOVED_ID in capsys.readouterr().err
    assert status_path.exists()
