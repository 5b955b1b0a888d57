"""A reviewer's decisions on scans, from the table of `--qc-overrides`."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from bids_app.core.errors import DataError
from bids_app.core.measures import MODALITY_DEFINITIONS
from bids_app.core.messages import Message
from bids_app.dataset.files import escape_formula, unescape_formula
from bids_app.dataset.status import ScanKey
from bids_app.dataset.tables.rows import VISIT_COLUMNS, build_visit_index

_QC_STATUSES_BY_LABEL = {"ok": "ok", "include": "ok", "included": "ok", "excluded": "excluded", "exclude": "excluded"}
_UNDECIDED_LABEL = "flagged"


@dataclass(frozen=True)
class QcOverride:
    """One row of `--qc-overrides`. If its session or its modality is empty, it covers every one."""

    participant: str
    session: str
    column_values: dict[str, str]  # the row's other non-empty cells, by column

    @property
    def key(self) -> ScanKey:
        """The participant, session and modality. A row may give a modality by its name or by its BIDS suffix."""
        label = self.column_values.get("modality", "").casefold()
        names_by_suffix = {definition.suffix.casefold(): name for name, definition in MODALITY_DEFINITIONS.items()}
        return self.participant, self.session, names_by_suffix.get(label, label)

    @property
    def _qc_label(self) -> str:
        return self.column_values.get("qc", "").casefold()

    @property
    def qc_status(self) -> str | None:
        """The decision, "ok" or "excluded"; None if the row is undecided or invalid."""
        return _QC_STATUSES_BY_LABEL.get(self._qc_label)

    @property
    def is_undecided(self) -> bool:
        """Whether the `qc` cell is "flagged", which leaves the scan's status to the QC rules."""
        return self._qc_label == _UNDECIDED_LABEL

    @property
    def is_valid(self) -> bool:
        return self.qc_status is not None or self.is_undecided

    @property
    def comment(self) -> str:
        return self.column_values.get("reason", "")

    def covers_scan(self, key: ScanKey) -> bool:
        """Return whether this row applies to the scan `key`."""
        return all(label in ("", scan_label) for label, scan_label in zip(self.key, key, strict=True))

    def to_row(self) -> dict[str, str]:
        """Return the cells by column, including the ids and the modality's name."""
        return self.column_values | dict(zip((*VISIT_COLUMNS, "modality"), self.key, strict=True))

    def format_decision(self) -> str:
        """Return the decision and the comment as a sentence for a report; empty if the row has neither."""
        if not self.qc_status:
            return f"A reviewer wrote: “{self.comment}”" if self.comment else ""
        decision = "A reviewer passed it" if self.qc_status == "ok" else "A reviewer failed it"
        return f"{decision}: “{self.comment}”" if self.comment else f"{decision}."


def parse_qc_overrides(table: pd.DataFrame | None) -> list[QcOverride]:
    """Return an override for each row of `table`, which holds text and is indexed by visit."""
    if table is None:
        return []
    overrides = []
    for (participant_id, session_id), cells in zip(table.index, table.to_numpy(object), strict=True):
        column_values = {
            column: unescape_formula(cell) for column, cell in zip(table.columns, cells, strict=True) if pd.notna(cell)
        }
        overrides.append(QcOverride(participant_id, session_id, column_values))
    return overrides


def build_overrides_table(overrides: Sequence[QcOverride]) -> pd.DataFrame | None:
    """Return `overrides` as a table for `parse_qc_overrides`, or None if there are none."""
    if not overrides:
        return None
    records = [{name: escape_formula(cell) for name, cell in override.column_values.items()} for override in overrides]
    return pd.DataFrame(records, build_visit_index([override.key[:2] for override in overrides]), dtype="str")


def match_overrides_to_scans(scans: pd.DataFrame, overrides: Sequence[QcOverride]) -> list[list[QcOverride]]:
    """Return, for each row of `scans`, those of `overrides` that cover it, in their order."""
    overrides_by_participant = defaultdict(list)
    for override in overrides:
        overrides_by_participant[override.participant].append(override)
    scan_keys = scans[[*VISIT_COLUMNS, "modality"]].itertuples(index=False, name=None)
    return [
        [override for override in overrides_by_participant[key[0]] if override.covers_scan(key)] for key in scan_keys
    ]


def _check_overrides(overrides: Sequence[QcOverride], matched_keys: set[ScanKey]) -> None:
    """Raise `DataError` if any of `overrides` has no decision, or has a key that is not in `matched_keys`."""
    for override in overrides:
        if not override.qc_status:
            cell = repr(override.column_values["qc"]) if "qc" in override.column_values else "no value"
            raise DataError(f"--qc-overrides: column qc has {cell} for {override.participant}; expected ok or excluded")
        if override.key not in matched_keys:
            visit = f"{override.participant} {override.session}".rstrip()
            raise DataError(f"--qc-overrides: no scan matches its row for {visit}")


def _describe_override(comment: str) -> Message:
    if comment:
        return Message("qc_overridden_with_comment", t"set by --qc-overrides: {comment}")
    return Message("qc_overridden", t"set by --qc-overrides")


def apply_qc_overrides(scans: pd.DataFrame, table: pd.DataFrame) -> pd.DataFrame:
    """Return `scans` with `qc`, `reason` and `is_overridden` updated by each row of `table` in turn.

    A scan whose processing failed stays excluded, because it has no measures.

    Parameters
    ----------
    scans : pandas.DataFrame
        The result of `quality.apply_qc_rules`.
    table : pandas.DataFrame
        The rows of `--qc-overrides`, as for `parse_qc_overrides`.

    Raises
    ------
    DataError
        If a row has an invalid `qc` cell, or has a decision but covers no scan.
    """
    overrides = [override for override in parse_qc_overrides(table) if not override.is_undecided]
    overrides_by_scan = match_overrides_to_scans(scans, overrides)
    _check_overrides(overrides, {override.key for scan_overrides in overrides_by_scan for override in scan_overrides})

    qc_statuses = scans["qc"].tolist()
    reasons = scans["reason"].tolist()
    is_overridden = np.zeros(len(scans), bool)
    for index in np.flatnonzero(scans["failure"].isna()):
        for override in overrides_by_scan[index]:
            if override.qc_status != qc_statuses[index]:
                qc_statuses[index] = override.qc_status
                reasons[index] = str(_describe_override(override.comment))
                is_overridden[index] = True
    return scans.assign(qc=pd.array(qc_statuses, "str"), reason=pd.array(reasons, "str"), is_overridden=is_overridden)
