"""A table whose ids are row numbers is rejected, because its rows would be assigned to the wrong participants."""

import numpy as np
import pandas as pd
import pytest

from bids_app.dataset import files
from tests.support.scans import run_parkscan

ROW_COUNT = 24
PADDED_IDS = [f"sub-{number:03}" for number in range(ROW_COUNT + 2)]
UNPADDED_IDS = [f"sub-{number}" for number in range(ROW_COUNT + 2)]
ROW_NUMBERS_FROM_0 = list(range(ROW_COUNT))
ROW_NUMBERS_FROM_1 = list(range(1, ROW_COUNT + 1))


def run_group_dry_run(study_directory, participant_ids, column_name, table_ids):
    rng = np.random.default_rng(0)
    participants = pd.DataFrame({"participant_id": participant_ids})
    participants["group"] = np.resize(["control", "PSP"], len(participants))
    features = pd.DataFrame(rng.normal(6000, 400, (len(table_ids), 3)), columns=["midbrain", "pons", "thalamus"])
    features.insert(0, column_name, table_ids)
    files.write_table(study_directory / "bids/participants.tsv", participants)
    files.write_table(study_directory / "features.tsv", features)
    options = [
        "--features-table",
        study_directory / "features.tsv",
        "--analyses",
        "compare",
        "--covariates",
        "none",
        "--dry-run",
    ]
    return run_parkscan(study_directory / "bids", study_directory / "out", "group", *options)


@pytest.mark.parametrize(
    ("participant_ids", "column_name", "table_ids"),
    [
        pytest.param(PADDED_IDS[1:-1], "Measure:volume", ROW_NUMBERS_FROM_0, id="asegstats2table"),
        pytest.param(
            PADDED_IDS[:-2], "lh.aparc.thickness", ROW_NUMBERS_FROM_0, id="aparcstats2table-with-participant-0"
        ),
        pytest.param(PADDED_IDS[1:-1], "participant_id", ROW_NUMBERS_FROM_0, id="renamed-column"),
        pytest.param(UNPADDED_IDS[1:-1], "subject", ROW_NUMBERS_FROM_0, id="unpadded-participants"),
        pytest.param(
            PADDED_IDS[1:-1], "subject", ROW_NUMBERS_FROM_0[:5] + ROW_NUMBERS_FROM_0[:6:-1], id="sorted-and-filtered"
        ),
        pytest.param(
            PADDED_IDS[1:5] + PADDED_IDS[6:], "subject", ROW_NUMBERS_FROM_1, id="from-1-with-skipped-participant"
        ),
    ],
)
def test_group_level_rejects_row_number_ids(tmp_path, capsys, participant_ids, column_name, table_ids):
    assert run_group_dry_run(tmp_path, participant_ids, column_name, table_ids) == 65
    assert "row numbers" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("participant_ids", "column_name", "table_ids"),
    [
        pytest.param(PADDED_IDS[1:-1], "Measure:volume", ROW_NUMBERS_FROM_1, id="from-1"),
        pytest.param(PADDED_IDS[:-2], "participant_id", ROW_NUMBERS_FROM_0, id="from-0"),
        pytest.param(UNPADDED_IDS[1:-2], "participant_id", UNPADDED_IDS[:-2], id="participant-0-removed"),
        pytest.param(PADDED_IDS[1:5] + PADDED_IDS[6:-1], "record_id", ROW_NUMBERS_FROM_1, id="participant-5-removed"),
    ],
)
def test_group_level_accepts_numeric_ids(tmp_path, participant_ids, column_name, table_ids):
    assert run_group_dry_run(tmp_path, participant_ids, column_name, table_ids) == 0
