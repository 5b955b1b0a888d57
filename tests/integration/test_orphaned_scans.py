"""Outputs whose scans are no longer in the dataset are reported and ignored, but not deleted."""

import shutil

import pytest

from bids_app.dataset import files
from bids_app.participant.longitudinal import stage
from tests.conftest import read_tsv
from tests.support.scans import collect_file_mtimes
from tests.support.stored_study import (
    run_group,
    run_level,
    write_change_table,
    write_outputs,
    write_overrides,
    write_study,
)

FIRST_VISIT_SCANS = {("sub-c0", "ses-1", "anat"), ("sub-c0", "ses-1", "dwi")}
SCAN_COUNT = 15


@pytest.fixture
def study_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(stage, "run_change_stage", write_change_table)
    return write_study(tmp_path)


def relabel_session(study_directory, participant_id, old_session_id, new_session_id):
    for path in list((study_directory / "bids" / participant_id / old_session_id).rglob("*.nii.gz")):
        new_name = str(path.relative_to(study_directory)).replace(old_session_id, new_session_id)
        files.write_bytes(study_directory / new_name, path.read_bytes())
    shutil.rmtree(study_directory / "bids" / participant_id / old_session_id)


def delete_all_images(study_directory):
    for directory in (study_directory / "bids").glob("sub-*"):
        shutil.rmtree(directory)


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("sub-c0/ses-1", FIRST_VISIT_SCANS),
        ("sub-c0/ses-1/*/*.nii.gz", FIRST_VISIT_SCANS),
        ("sub-c0/ses-2/dwi", {("sub-c0", "ses-2", "dwi")}),
        ("sub-p2", {("sub-p2", "ses-1", "anat")}),
    ],
)
def test_group_level_reports_and_ignores_but_preserves_orphaned_outputs(study_directory, capsys, pattern, expected):
    for path in list((study_directory / "bids").glob(pattern)):
        shutil.move(path, study_directory / f"deleted-{path.name}")
    previous_mtimes = collect_file_mtimes(study_directory / "out")

    scans = set(run_group(study_directory).index)

    assert len(scans) == SCAN_COUNT - len(expected)
    assert scans.isdisjoint(expected)
    log_text = capsys.readouterr().err
    assert all(" ".join(key) in log_text for key in expected)
    assert previous_mtimes.keys() <= collect_file_mtimes(study_directory / "out").keys()


def test_group_level_takes_first_remaining_session_as_baseline(study_directory):
    shutil.rmtree(study_directory / "bids/sub-c0/ses-1")
    run_group(study_directory)
    measures = read_tsv(study_directory / "out/group/main/measures.tsv").query("participant_id == 'sub-c0'")
    assert measures[["session_id", "visit_order"]].to_numpy().tolist() == [["ses-2", 0]]
    assert "ses-1" not in (study_directory / "out/sub-c0.html").read_text()


@pytest.mark.parametrize("new_session_id", ["ses-01", "ses-baseline"])
def test_relabelled_session_replaces_reference_of_change(study_directory, new_session_id):
    relabel_session(study_directory, "sub-c0", "ses-1", new_session_id)
    write_outputs(study_directory, "sub-c0")
    assert run_level(study_directory, "participant") == 0
    change = read_tsv(study_directory / "out/sub-c0/sub-c0_desc-change_stats.tsv")
    assert change[["reference_session", "session_id"]].to_numpy().tolist() == [[new_session_id, "ses-2"]]
    assert set(run_group(study_directory).loc["sub-c0"].index.unique(0)) == {new_session_id, "ses-2"}


def test_stored_review_follows_relabelled_session(study_directory):
    run_group(
        study_directory,
        "--qc-overrides",
        write_overrides(study_directory / "qc.tsv", ("sub-c1", "ses-1", "anat", "excluded")),
    )
    relabel_session(study_directory, "sub-c1", "ses-1", "ses-baseline")
    write_outputs(study_directory, "sub-c1")
    assert run_group(study_directory).loc[("sub-c1", "ses-baseline", "anat"), "qc"] == "excluded"


def test_participant_level_drops_deleted_session_from_page_once(study_directory, capsys):
    shutil.rmtree(study_directory / "bids/sub-c0/ses-1")
    orphan_mtimes = collect_file_mtimes(study_directory / "out/sub-c0/ses-1")
    assert run_level(study_directory, "participant") == 0
    assert "sub-c0 ses-1 anat" in capsys.readouterr().err
    assert "ses-1" not in (study_directory / "out/sub-c0.html").read_text()
    assert collect_file_mtimes(study_directory / "out/sub-c0/ses-1") == orphan_mtimes

    previous_mtimes = collect_file_mtimes(study_directory / "out/sub-c0")
    assert run_level(study_directory, "participant") == 0
    assert collect_file_mtimes(study_directory / "out/sub-c0") == previous_mtimes


def test_restored_session_is_used_again(study_directory):
    shutil.move(study_directory / "bids/sub-c0/ses-1", study_directory / "removed")
    assert run_level(study_directory, "participant") == 0
    shutil.move(study_directory / "removed", study_directory / "bids/sub-c0/ses-1")
    assert run_level(study_directory, "participant") == 0
    assert read_tsv(study_directory / "out/sub-c0/sub-c0_desc-change_stats.tsv")["reference_session"].tolist() == [
        "ses-1"
    ]


def test_selection_and_filter_file_orphan_no_scan(study_directory):
    files.write_json(study_directory / "filter.json", {"t1w": {"session": "2"}})
    previous_mtimes = collect_file_mtimes(study_directory / "out/sub-c0")
    assert (
        run_level(
            study_directory,
            "participant",
            "--session-label",
            "2",
            "--bids-filter-file",
            study_directory / "filter.json",
        )
        == 0
    )
    assert collect_file_mtimes(study_directory / "out/sub-c0") == previous_mtimes


def test_group_level_on_outputs_alone_ignores_only_recorded_orphans(study_directory):
    shutil.rmtree(study_directory / "bids/sub-c0/ses-1")
    assert run_level(study_directory, "participant") == 0
    delete_all_images(study_directory)
    scans = set(run_group(study_directory).index)
    assert len(scans) == SCAN_COUNT - len(FIRST_VISIT_SCANS)
    assert scans.isdisjoint(FIRST_VISIT_SCANS)


def test_group_level_uses_scans_that_datalad_dropped(study_directory):
    image_path = study_directory / "bids/sub-c1/ses-1/anat/sub-c1_ses-1_T1w.nii.gz"
    image_path.unlink()
    image_path.symlink_to("../../../.git/annex/objects/dropped.nii.gz")
    shutil.rmtree(study_directory / "bids/sub-c2/ses-1")
    (study_directory / "bids/.gitmodules").write_text('[submodule "sub-c2"]\n\tpath = sub-c2\n')
    assert len(run_group(study_directory)) == SCAN_COUNT


def test_predict_level_drops_deleted_sessions_and_participants(study_directory):
    run_group(study_directory)
    model_options = ["--model", study_directory / "out/group/main/model"]
    assert run_level(study_directory, "predict", *model_options) == 0
    shutil.rmtree(study_directory / "bids/sub-c0/ses-1")
    shutil.rmtree(study_directory / "bids/sub-p2")
    assert run_level(study_directory, "predict", *model_options) == 0
    predictions = read_tsv(study_directory / "out/predictions.tsv").set_index("participant_id")
    assert predictions.loc["sub-c0", ["session_id", "order"]].tolist() == ["ses-2", 0]
    assert "sub-p2" not in predictions.index
