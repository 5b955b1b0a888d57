"""Warnings keep the stored names in predictions.tsv, and have display names on pages."""

import re

import pandas as pd
import pytest

from bids_app.core.messages import Message
from bids_app.dataset.quality import QcRule
from bids_app.group.features.specs import build_imaging_block_specs
from bids_app.group.prediction.out_of_distribution import list_out_of_range_warnings
from bids_app.group.prediction.outputs import read_display_warnings
from bids_app.group.prediction.visit_warnings import format_visit_warning, iter_scan_warnings


def build_scan_warning(reason, is_overridden=False):
    scan = {"modality": "dwi", "protocol": "A", "failure": None, "qc": "excluded", "striped_volumes": 7}
    rules = [QcRule("striped_volumes", 5, "excluded", "over 5")]
    (warning,) = iter_scan_warnings(scan | {"reason": reason, "is_overridden": is_overridden}, rules, ["A"])
    return warning


def test_scan_warning_has_stored_names():
    warning = build_scan_warning("striped_volumes 7 is over 5")
    assert warning.code == "scan_excluded_by_model_qc"
    assert str(warning) == "the dwi scan fails the study's quality control (striped_volumes 7 is over 5)"


@pytest.mark.parametrize(
    "warning",
    [
        build_scan_warning("striped_volumes 7 is over 5"),
        Message("example", t"9% of {'fw-roi':feature_set} is missing"),
        *list_out_of_range_warnings({"tiv": [1.2, 1.8]}, {"tiv": 2.5}),
    ],
    ids=["modality and QC metric", "feature set", "variable"],
)
def test_format_visit_warning_replaces_names_and_keeps_numbers(warning):
    actual = format_visit_warning(warning, build_imaging_block_specs(()))
    assert not re.search("dwi|_|-roi|tiv", actual)
    assert re.findall(r"[\d.]*\d", actual) == re.findall(r"[\d.]*\d", str(warning))


def test_format_visit_warning_keeps_reviewer_comment():
    comment = "the dwi scan is blurred, and tiv is unknown here"
    warning = build_scan_warning(f"set by --qc-overrides: {comment}", is_overridden=True)
    assert format_visit_warning(warning, build_imaging_block_specs(())).endswith(f": {comment})")


@pytest.mark.parametrize(
    ("sidecar", "expected"),
    [
        ('{"InputsHash": "0", "Warnings": {"": [{"code": "example", "text": "display text"}]}}', "display text"),
        ('{"InputsHash": "0"}', "table text"),
        (None, "table text"),
    ],
    ids=["current release", "0.2.0", "0.1.0"],
)
def test_read_display_warnings_falls_back_to_table(tmp_path, sidecar, expected):
    (tmp_path / "sub-01").mkdir()
    if sidecar:
        (tmp_path / "sub-01/sub-01_predictions.json").write_text(sidecar)
    predictions = pd.DataFrame(
        {"participant_id": ["sub-01", "sub-02"], "session_id": None, "warnings": ["table text", None]}
    )
    assert read_display_warnings(tmp_path, predictions) == [expected, ""]
