"""Longitudinal volumes of regions that some visits lack. The other cases are in `integration/test_change_outputs`."""

import numpy as np
import pandas as pd
import pytest

from bids_app.dataset import files
from bids_app.dataset.status import ProcessingStatus
from bids_app.participant.longitudinal.volumes import build_volume_table


def build_volumes(directory, region, single_scan_volumes, changes):
    """Return the table of `region` at three visits, indexed by session. The scans have a volume only of the pons."""
    statuses = {}
    for number, volume in enumerate(single_scan_volumes, 1):
        row = {"atlas": "parkscan", "region": "pons", "measure": "volume", "value": volume}
        reason = "outside the image" if np.isnan(volume) else None
        files.write_table(directory / f"{number}_stats.tsv", pd.DataFrame([row | {"reason": reason}]))
        statuses[f"ses-{number}"] = ProcessingStatus(outputs={"a_stats.tsv": f"{number}_stats.tsv"})
    table = pd.DataFrame({"session_id": ["ses-2", "ses-3"], "value": changes})
    table = table.assign(reference_session="ses-1", atlas="parkscan", region=region, measure="volume")
    table["reason"] = ["no change" if np.isnan(change) else None for change in changes]
    return build_volume_table(directory, statuses, table).set_index("session_id")


def test_region_missing_at_follow_up_takes_level_from_other_visits(tmp_path):
    table = build_volumes(tmp_path, "pons", [100, np.nan, 64], [np.nan, 0])
    assert table["value"].tolist() == pytest.approx([80, np.nan, 80], nan_ok=True)
    assert table["reason"].dropna().to_dict() == {"ses-2": "no change"}


def test_region_missing_at_reference_has_no_volume(tmp_path):
    table = build_volumes(tmp_path, "pons", [np.nan, 100, 90], [np.nan, np.nan])
    assert table["value"].isna().all()
    assert table["reason"].tolist() == ["outside the image", "no change", "no change"]


def test_total_without_single_scan_parts_has_reason_and_no_volume(tmp_path):
    table = build_volumes(tmp_path, "whole_brain", [100, 100, 100], [-0.01, -0.02])
    assert table["value"].isna().all()
    assert table["reason"].notna().all()
