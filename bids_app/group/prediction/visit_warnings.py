"""The warnings about a new visit's scans, and the display form of any warning about a visit."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from bids_app.core.messages import Message
from bids_app.dataset.quality import QcRule
from bids_app.report import display_names
from bids_app.report.qc_status import format_qc_reason


@dataclass(frozen=True)
class _QcReason:
    """The reason for a scan's QC status, as a parameter of a message. By default it is formatted as `text`."""

    text: str  # as in the scan table
    display_text: str  # with the metrics' display names and units

    def __format__(self, format_spec: str) -> str:
        return self.text


def iter_scan_warnings(
    scan: Mapping[Any, Any], rules: Sequence[QcRule], protocols: Collection[str]
) -> Iterator[Message]:
    """Yield the warnings about `scan`, a row of the scan table, given the study's QC `rules` and `protocols`."""
    modality = scan["modality"]
    is_measured = pd.isna(scan["failure"])
    if scan["qc"] != "ok":
        reason = _QcReason(scan["reason"], format_qc_reason(scan, rules))
        if scan["qc"] == "flagged":
            yield Message(
                "scan_flagged_by_model_qc",
                t"the {modality:modality} scan is flagged by the study's quality control ({reason:qc_reason})",
            )
        else:
            yield Message(
                "scan_excluded_by_model_qc",
                t"the {modality:modality} scan fails the study's quality control ({reason:qc_reason})",
            )
    if is_measured and scan["protocol"] not in protocols:
        yield Message(
            "protocol_not_in_training", t"the {modality:modality} scanner or protocol was not in the training data"
        )


def format_visit_warning(warning: Message, blocks: display_names.BlockSpecsByName) -> str:
    """Format `warning` with display names. `blocks` holds the model's feature sets."""
    return warning.to_text(
        {
            "feature_set": lambda name: f"the set “{display_names.format_feature_set_name(name, blocks)}”",
            "modality": display_names.format_modality,
            "variable": display_names.format_variable_name,
            "qc_reason": lambda reason: reason.display_text,
        }
    )
