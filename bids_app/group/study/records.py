"""The data of a set of visits: the measures of their scans, the user's features tables, and the dataset's metadata."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

from bids_app.dataset.files import compute_short_digest
from bids_app.dataset.layout import VisitId
from bids_app.dataset.participant_derivatives import ParticipantDerivatives
from bids_app.dataset.tables.rows import VISIT_COLUMNS
from bids_app.participant.anat.modality import T1W
from bids_app.participant.dwi.modality import DIFFUSION
from bids_app.participant.registry import MODALITIES

# A row of features identifies its visit if it reaches either threshold.
_MIN_DISTINCT_VALUES = 5
_MIN_SIGNIFICANT_DIGITS = 10


def _count_significant_digits(value: float) -> int:
    """Count the significant digits of `value`, up to 6."""
    mantissa = f"{abs(value):.5e}"[:7].rstrip("0")
    return len(mantissa) - 1  # without the decimal point


def _is_distinctive(row: np.ndarray) -> bool:
    """Return whether `row` identifies its visit. Two participants can have the same few round numbers by chance."""
    values = np.unique(row[~np.isnan(row)])
    return len(values) >= _MIN_DISTINCT_VALUES or sum(map(_count_significant_digits, values)) >= _MIN_SIGNIFICANT_DIGITS


def resolve_column_name(name: str, site_column: str | None) -> str:
    """Return the metadata column of the variable `name`."""
    return site_column if name == "site" and site_column else name


@dataclass(frozen=True, eq=False)
class VisitRecords:
    """The data of the visits of a study, or of those to predict.

    Attributes
    ----------
    feature_tables : dict of DataFrame
        The user's features tables, by name.
    metadata_table : DataFrame
        The dataset's columns, by visit. Those in use are parsed into numbers or levels, and the others are text.
    visits : DataFrame
        The `group`, `order` and `years` of each visit in use.
    usable_scans : DataFrame
        A row for each scan that QC did not exclude.
    free_water_fit : str or None
        The only method of fitting free water that is accepted. None selects the most frequent at baseline.
    """

    derivatives: ParticipantDerivatives
    feature_tables: dict[str, pd.DataFrame]
    metadata_table: pd.DataFrame
    visits: pd.DataFrame
    usable_scans: pd.DataFrame
    site_column: str | None
    free_water_fit: str | None = None
    _measure_table_cache: dict[str, pd.DataFrame] = field(default_factory=dict, init=False)
    _scan_table_cache: dict[str, pd.DataFrame] = field(default_factory=dict, init=False)

    def get_scans(self, modality: str) -> pd.DataFrame:
        """Return the usable scans of `modality` at the visits in use, indexed by visit."""
        if modality not in self._scan_table_cache:
            scans = self.usable_scans[self.usable_scans["modality"] == modality].set_index(VISIT_COLUMNS)
            self._scan_table_cache[modality] = scans[scans.index.isin(self.visits.index)]
        return self._scan_table_cache[modality].copy(deep=False)

    @property
    def modalities(self) -> tuple[str, ...]:
        return tuple(modality for modality in MODALITIES if len(self.get_scans(modality)))

    def _get_free_water_fits(self) -> pd.Series:
        return self.derivatives.get_free_water_fits(self.get_scans(DIFFUSION.name).index)

    def resolve_free_water_fit(self) -> str | None:
        """Return `free_water_fit` if it is set, else the most frequent method at baseline; two-shell in a tie."""
        fits = self._get_free_water_fits()
        return self.free_water_fit or max(fits[self.get_baseline_groups(fits.index).index].mode(), default=None)

    def find_free_water_mismatches(self) -> pd.Index:
        """Return the visits fitted by another free-water method. One-shell and two-shell values are not comparable."""
        fits = self._get_free_water_fits()
        return fits.index[fits != self.resolve_free_water_fit()]

    def get_measure_table(self, modality: str) -> pd.DataFrame:
        """Return a row for each of `get_scans(modality)`, with (atlas, measure, region) columns."""
        if modality not in self._measure_table_cache:
            visits = self.get_scans(modality).index
            self._measure_table_cache[modality] = self.derivatives.read_measure_table(modality, visits)
        return self._measure_table_cache[modality]

    def with_measure_table(self, modality: str, measure_table: pd.DataFrame) -> VisitRecords:
        """Return a copy whose `get_measure_table(modality)` gives `measure_table`."""
        records = replace(self)
        records._measure_table_cache.update(self._measure_table_cache | {modality: measure_table})
        return records

    def get_baseline_groups(self, usable_visits: pd.Index) -> pd.Series:
        """Return each participant's group, indexed by the earliest of their `usable_visits`."""
        visits = self.visits[self.visits.index.isin(usable_visits)]
        return visits.loc[visits.groupby(level=0)["order"].idxmin(), "group"]

    def compute_digests(self, columns_by_table: Mapping[str, Sequence[str]]) -> dict[VisitId, set[str]]:
        """Compute short digests of each visit's input images, and of its values in `columns_by_table`."""
        digests: dict[VisitId, set[str]] = defaultdict(set)
        for (participant_id, session_id, _), status in self.derivatives.statuses.items():
            digests[VisitId(participant_id, session_id)] |= status.compute_scan_digests()
        for name in self.feature_tables.keys() & columns_by_table.keys():
            table = self.feature_tables[name][sorted(columns_by_table[name])]
            for visit, row in zip(table.index, table.to_numpy(np.float32), strict=True):
                if _is_distinctive(row):
                    digests[visit].add(compute_short_digest(np.nan_to_num(row).tobytes()))
        return digests

    def get_column_name(self, name: str) -> str:
        """Return the metadata column of the variable `name`."""
        return resolve_column_name(name, self.site_column)

    def _join_scanner_names(self, modalities: tuple[str, ...]) -> pd.Series:
        columns = [self.get_scans(modality)["scanner"].reindex(self.visits.index) for modality in modalities]
        scanners = pd.concat(columns, axis=1)
        names = [" / ".join(dict.fromkeys(filter(pd.notna, row))) or None for row in scanners.to_numpy()]
        return pd.Series(names, self.visits.index, "str")

    def _compute_motion_columns(self, modalities: tuple[str, ...]) -> dict[str, pd.Series]:
        """Return the motion covariate of each of `modalities` that has one, by its variable name."""
        columns = {}
        for modality in modalities:
            definition = MODALITIES[modality].definition
            if definition.motion:
                metrics = self.get_scans(modality).reindex(columns=list(definition.motion.qc_metrics))
                columns[definition.motion_variable] = metrics.astype(float).mean(axis=1)
        return columns

    def _resolve_variable(self, name: str, modalities: tuple[str, ...]) -> dict[str, pd.Series]:
        if (column_name := self.get_column_name(name)) in self.metadata_table:
            return {name: self.metadata_table.loc[self.visits.index, column_name].rename(name)}
        if name == "site" and modalities:
            return {name: self._join_scanner_names(modalities)}
        if name == "motion":
            return self._compute_motion_columns(modalities)
        if name == "tiv" and len(self.get_scans(T1W.name)):
            return {name: self.get_measure_table(T1W.name)["parkscan", "volume", "tiv"]}
        return {}

    def get_variable_columns(self, name: str, modalities: tuple[str, ...]) -> dict[str, pd.Series]:
        """Return the variable `name` from the metadata, else from the scans. A column with no values is omitted.

        Measured motion has one column for each of `modalities`, and any other variable has at most one.
        """
        return {key: column for key, column in self._resolve_variable(name, modalities).items() if column.notna().any()}

    def get_variable_table(self, names: Iterable[str], modalities: tuple[str, ...]) -> pd.DataFrame:
        """Return those of the variables `names` that have values, as numbers or levels, for every visit in use."""
        columns = {key: column for name in names for key, column in self.get_variable_columns(name, modalities).items()}
        return pd.DataFrame(columns).reindex(self.visits.index)

    def get_sites(self, modalities: tuple[str, ...]) -> pd.Series:
        """Return the site of every visit in use, which is NaN if neither the metadata nor the scans give one."""
        return self.get_variable_table(["site"], modalities).reindex(columns=["site"])["site"].astype("str")
