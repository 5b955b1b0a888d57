"""The participant level's outputs, read back as tables of scans and of measures."""

import json
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from bids_app.core.errors import DataError
from bids_app.core.measures import (
    MEASURE_DEFINITIONS,
    MODALITY_DEFINITIONS,
    PROCESSING_STAGES,
    find_outdated_stages,
    qualify_borrowed_stages,
)
from bids_app.dataset.layout import VisitId
from bids_app.dataset.saved_scan import ScanDerivatives
from bids_app.dataset.status import (
    SCANNER_SIGNIFICANT_DIGITS,
    ProcessingStatus,
    ScanKey,
    find_statuses,
    normalise_metadata_values,
    read_regional_table,
)
from bids_app.dataset.tables.rows import VISIT_COLUMNS

type DataDictionary = dict[str, dict[str, str]]  # the description of each column of a table, as in a BIDS sidecar

MIXED_SETTINGS_HINT = "run the participant level on all participants, with the same options"
_PROTOCOL_SIGNIFICANT_DIGITS = 2
_SCAN_COLUMNS = (*VISIT_COLUMNS, "modality", "failure", "scanner", "protocol")
_FREE_WATER_FIT_DESCRIPTION = "one-shell or two-shell. Free water of the two must not be compared"


def describe_measure(measure: str, source: str) -> dict[str, str]:
    """Return the sidecar entry of a column that has `measure` in the region that `source` describes."""
    definition = MEASURE_DEFINITIONS[measure]
    return {"Description": f"{definition.display_name}: {source}", "Units": definition.unit or "unitless"}


def _select_method_versions(modality: str, status: ProcessingStatus) -> dict[str, int]:
    """Return the versions in `status` of the stages that this release has, keyed as by `qualify_borrowed_stages`."""
    known_versions = {stage: version for stage, version in status.methods.items() if stage in PROCESSING_STAGES}
    return qualify_borrowed_stages(modality, known_versions)


def _build_scan_row(key: ScanKey, status: ProcessingStatus) -> dict[str, Any]:
    participant_id, session_id, modality = key
    scanner = normalise_metadata_values(status.scanner, SCANNER_SIGNIFICANT_DIGITS)
    protocol = normalise_metadata_values(status.protocol, _PROTOCOL_SIGNIFICANT_DIGITS)
    return {
        "participant_id": participant_id,
        "session_id": session_id,
        "modality": modality,
        "failure": status.reason,
        "scanner": " ".join(scanner.values()).strip() or None,
        "protocol": json.dumps([modality, scanner, protocol], sort_keys=True),
        **status.qc,
    }


@dataclass(frozen=True, eq=False)
class ParticipantDerivatives:
    """The status of each selected scan in an output directory, with access to its measures and maps."""

    output_directory: Path
    statuses: dict[ScanKey, ProcessingStatus]
    ignored_scans: Collection[ScanKey] | None = None  # as for `find_statuses`

    @classmethod
    def from_directory(
        cls,
        output_directory: Path,
        participant_labels: tuple[str, ...],
        session_labels: tuple[str, ...],
        mixed_settings_hint: str = MIXED_SETTINGS_HINT,
        ignored_scans: Collection[ScanKey] | None = None,
    ) -> ParticipantDerivatives:
        """Read the status files of the selected scans.

        Parameters
        ----------
        output_directory : Path
            The directory that holds the participants' outputs.
        participant_labels, session_labels : tuple of str
            The labels to select, without `sub-` or `ses-`. An empty tuple selects all.
        mixed_settings_hint : str, optional
            The remedy to give in the error for mixed settings.
        ignored_scans : collection of ScanKey, optional
            The scans to skip; by default, those that are recorded as orphaned.

        Raises
        ------
        DataError
            If the successful scans of one modality differ in their processing settings or method versions.
        """
        participant_patterns = [f"sub-{label}" for label in participant_labels or ["*"]]
        statuses_by_visit = find_statuses(output_directory, participant_patterns, ignored_scans)
        statuses = {
            (visit.participant, visit.session, modality): status
            for (visit, modality), status in statuses_by_visit.items()
            if not session_labels or visit.session.removeprefix("ses-") in session_labels
        }
        derivatives = cls(output_directory, statuses, ignored_scans)
        for modality in MODALITY_DEFINITIONS:
            derivatives._check_uniform_settings(modality, mixed_settings_hint)
        return derivatives

    def _select_successful_statuses(self, modality: str) -> dict[ScanKey, ProcessingStatus]:
        return {key: status for key, status in self.statuses.items() if key[2] == modality and status.status == "ok"}

    def _get_representative_status(self, modality: str) -> ProcessingStatus | None:
        """Return any successful status of `modality`. All of them have the same settings."""
        return next(iter(self._select_successful_statuses(modality).values()), None)

    def _collect_method_versions(self, modality: str) -> dict[str, int]:
        """Return the version of each stage that any successful scan of `modality` depends on."""
        versions: dict[str, int] = {}
        for status in self._select_successful_statuses(modality).values():
            versions |= _select_method_versions(modality, status)
        return versions

    def _check_uniform_settings(self, modality: str, hint: str) -> None:
        """Raise `DataError` with the remedy `hint` if the scans of `modality` differ in settings or method versions."""
        # A scan that borrows no stage, such as a series with a field map, is compatible with any version of that stage.
        borrowed_versions = {
            name: version
            for name, version in self._collect_method_versions(modality).items()
            if name not in PROCESSING_STAGES
        }
        scans_by_settings = {}
        for key, status in self._select_successful_statuses(modality).items():
            versions = _select_method_versions(modality, status)
            settings = json.dumps(status.settings | {"methods": borrowed_versions | versions}, sort_keys=True)
            scans_by_settings[settings] = key, json.dumps(status.settings | {"methods": versions}, sort_keys=True)
        if len(scans_by_settings) > 1:
            examples = "; ".join(
                f"{key[0]} by parkscan {self.statuses[key].version}, with {settings}"
                for key, settings in scans_by_settings.values()
            )
            raise DataError(f"the {modality} outputs were made in different ways ({examples}); {hint}")

    def build_scan_table(self) -> pd.DataFrame:
        """Return a row for each scan, with its ids, `modality`, `failure`, `scanner`, `protocol` and QC metrics."""
        rows = [_build_scan_row(key, status) for key, status in self.statuses.items()]
        return pd.DataFrame(rows) if rows else pd.DataFrame([], columns=list(_SCAN_COLUMNS))

    def read_measure_table(self, modality: str, visits: pd.MultiIndex) -> pd.DataFrame:
        """Return the measures of `modality`, indexed by `visits`, with the column levels (atlas, measure, region)."""
        tables = (
            read_regional_table(self.output_directory, self.statuses[visit[0], visit[1], modality]) for visit in visits
        )
        return pd.DataFrame([table.set_index(["atlas", "measure", "region"])["value"] for table in tables], visits)

    def get_free_water_fits(self, visits: pd.Index) -> pd.Series:
        """Return the kind of free-water fit (one-shell or two-shell) of each of `visits` that has one."""
        statuses = self._select_successful_statuses(MEASURE_DEFINITIONS["fw"].modality)
        fits = {key[:2]: status.protocol.get("free_water") for key, status in statuses.items()}
        return pd.Series([fits.get(visit) for visit in visits], visits, "str").dropna()

    def build_wide_table(self) -> tuple[pd.DataFrame, DataDictionary]:
        """Return all regional measures as one table, and the descriptions of its columns.

        Returns
        -------
        table : pandas.DataFrame
            A row for each visit, with its ids and a column `<atlas>_<region>_<measure>` for each measure. If both
            kinds of free-water fit occur, the column `free_water_fit` follows the ids, because they are not comparable.
        descriptions : DataDictionary
            An entry for each column except the ids.
        """
        visits = pd.MultiIndex.from_tuples(sorted({key[:2] for key in self.statuses}), names=VISIT_COLUMNS)
        id_table = visits.to_frame().replace("", None)
        descriptions = {}
        if (fits := self.get_free_water_fits(visits)).nunique() > 1:
            id_table["free_water_fit"] = fits
            descriptions["free_water_fit"] = {"Description": _FREE_WATER_FIT_DESCRIPTION}
        tables = [id_table]
        for modality in MODALITY_DEFINITIONS:
            is_measured = visits.isin([key[:2] for key in self._select_successful_statuses(modality)])
            table = self.read_measure_table(modality, visits[is_measured]).reindex(visits)
            column_names = []
            for atlas, measure, region in table:
                column_name = f"{atlas}_{region}_{measure}"
                column_names.append(column_name)
                if measure in MEASURE_DEFINITIONS:  # a later release may have written others
                    descriptions[column_name] = describe_measure(measure, f"{region.replace('_', ' ')} ({atlas})")
            tables.append(table.set_axis(column_names, axis=1))
        return pd.concat(tables, axis=1).reset_index(drop=True), descriptions

    def get_scan(self, modality: str, visit: VisitId) -> ScanDerivatives:
        """Return the reader for the images of the scan of `modality` at `visit`."""
        return ScanDerivatives(self.output_directory, modality, self.statuses[visit[0], visit[1], modality])

    def iter_standard_maps(self, modality: str, measure: str, visits: pd.Index) -> Iterator[np.ndarray]:
        """Yield the standard-space map of `measure` for each of `visits`, with NaN outside the scan's coverage."""
        return (self.get_scan(modality, visit).read_masked_standard_map(measure) for visit in visits)

    def get_processing_settings(self, modality: str) -> dict[str, Any] | None:
        """Return the settings that all outputs of `modality` share, or None if there are no outputs."""
        status = self._get_representative_status(modality)
        return status.settings if status else None

    def get_method_versions(self) -> dict[str, int]:
        """Return the version of each stage that produced the outputs, keyed as by `qualify_borrowed_stages`."""
        versions: dict[str, int] = {}
        for modality in MODALITY_DEFINITIONS:
            versions |= self._collect_method_versions(modality)
        return versions

    def find_outdated_release(self, modality: str) -> str | None:
        """Return the version of parkscan that wrote the outputs of `modality`, or None if their methods are current."""
        statuses = self._select_successful_statuses(modality).values()
        return next((status.version for status in statuses if find_outdated_stages(status.methods)), None)

    def select_visits_with_maps(self, modality: str, measures: tuple[str, ...], visits: pd.Index) -> pd.Index:
        """Return those of `visits` that have a standard-space map of all `measures`. Older outputs may lack some."""
        return visits[[all(map(self.get_scan(modality, visit).has_standard_map, measures)) for visit in visits]]
