"""The group level's handling of invalid, unused and mismatched inputs, through the command line."""

import pytest

from bids_app.stats import folds
from tests.support.table_study import read_group_table, run_group_on_table, simulate_table_study


@pytest.mark.parametrize(
    ("options", "expected_exit_code", "expected_text"),
    [
        (["--groups", "PD", "--analyses", "classify"], 65, "Everyone is in one group, PD"),
        (["--groups", "PD", "MSA"], 65, "the groups are control, PD"),
        (["--group-column", "dx"], 65, "no column 'dx'"),
        (["--covariates", "weight"], 65, "no column 'weight'"),
        (["--match-on", "ward"], 65, "cannot be separated"),
        (["--features", "gm-roy"], 64, "no feature set 'gm-roy'"),
        (["--features", "gm-roi"], 65, "no usable data for gm-roi"),
        (["--analyses", "stage"], 65, "PD was not staged. No biomarker differs"),
        (["--analysis-name", "../x"], 64, "analysis-name"),
        (["--participant-label", "999"], 18, "sub-999"),
        (["--dry-run"], 0, "table: control"),
    ],
)
def test_rejected_or_dry_run_logs_reason_and_writes_nothing(
    tmp_path, rng, capsys, options, expected_exit_code, expected_text
):
    participants, features = simulate_table_study(rng, {"control": 10, "PD": 10})
    participants["ward"] = participants["group"]
    assert run_group_on_table(tmp_path, participants, features, *options) == expected_exit_code
    assert expected_text in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


@pytest.mark.usefixtures("disabled_rendering")
def test_group_column_and_unmatched_participants_are_excluded(tmp_path, rng, capsys, monkeypatch):
    monkeypatch.setattr(folds, "MAX_LEAVE_TWO_OUT_PAIRS", 30)
    participants, features = simulate_table_study(rng, {"0": 15, "1": 15})
    features["Group"] = participants["group"].to_numpy(int)
    assert run_group_on_table(tmp_path, participants[1:], features[:-1], "--match-on", "none") == 0
    assert "Group" not in read_group_table(tmp_path, "features/table.tsv")
    stderr = capsys.readouterr().err
    assert "Not in participants.tsv: sub-000" in stderr
    assert "without data: sub-029" in stderr


def test_table_named_like_joined_feature_set_is_rejected(tmp_path, rng, capsys):
    participants, features = simulate_table_study(rng, {"control": 10, "PD": 10})
    for name in ("b", "table+b"):
        features.to_csv(tmp_path / f"{name}.tsv", sep="\t")
    table_paths = [tmp_path / f"{name}.tsv" for name in ("table", "b", "table+b")]
    assert run_group_on_table(tmp_path, participants, features, "--features-table", *table_paths) == 64
    assert "rename the file" in capsys.readouterr().err


@pytest.mark.usefixtures("disabled_rendering")
def test_report_notes_unused_template_option(tmp_path, rng):
    participants, features = simulate_table_study(rng, {"control": 10, "PSP": 10})
    assert run_group_on_table(tmp_path, participants, features, "--template", "study", "--analyses", "compare") == 0
    assert "No template was built" in (tmp_path / "out/group/main/report.html").read_text()
