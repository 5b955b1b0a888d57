"""The measures whose change is analysed, grouped by source: one modality or one user's table."""

from collections import defaultdict
from dataclasses import dataclass
from functools import reduce

import numpy as np
import pandas as pd

from bids_app.core.feature_columns import list_asymmetry_columns
from bids_app.core.measures import BlockSpec
from bids_app.core.messages import Message
from bids_app.group.analyses.change.visits import find_comparable_visits
from bids_app.group.confounds import describe_modalities
from bids_app.group.regional_samples import build_regional_samples
from bids_app.group.study.registered_changes import RegisteredVolumeChanges, select_longitudinal_visits
from bids_app.group.study.study import Study
from bids_app.participant.anat.modality import T1W
from bids_app.stats.subject_regressions import LongitudinalData

FEATURE_KEY_COLUMNS = ["features", "feature"]
FRACTION_UNIT = "fraction"
NATIVE_UNIT = "own units"
REGISTERED_SOURCE = "registered visits"
CROSS_SECTIONAL_SOURCE = "separate visits"


@dataclass(frozen=True, eq=False)
class LongitudinalSource:
    """The measures of one modality or table at all of its usable visits."""

    title: str
    visits: pd.DataFrame  # with `group`, `years` and `scanner_segment`; sorted by participant and time
    values: np.ndarray  # (visit, measure); logarithms if the unit is FRACTION_UNIT
    measures: pd.DataFrame  # one row per measure: `features`, `feature`, `unit`, `source` and `has_level`

    def to_longitudinal_data(self, participant_ids: pd.Index) -> LongitudinalData:
        """Select the visits of `participant_ids`, indexed in that order. An absent participant gets one NaN row."""
        participant_indices = participant_ids.get_indexer(self.visits.index.get_level_values(0))
        row_mask = participant_indices >= 0
        absent_indices = np.setdiff1d(np.arange(len(participant_ids)), participant_indices)
        return LongitudinalData(
            years=np.pad(self.visits["years"].to_numpy(float)[row_mask], (0, len(absent_indices))),
            values=np.pad(self.values[row_mask], ((0, len(absent_indices)), (0, 0)), constant_values=np.nan),
            participant_indices=np.concatenate([participant_indices[row_mask], absent_indices]),
            scanner_segments=np.pad(self.visits["scanner_segment"].to_numpy(int)[row_mask], (0, len(absent_indices))),
            has_level=self.measures["has_level"].to_numpy(bool),
        )

    def count_participants_with_follow_up(self, group: str) -> int:
        """Count the participants of `group` who have two visit times in one scanner segment."""
        time_counts = (
            self.visits[self.visits["group"] == group].groupby(["participant_id", "scanner_segment"])["years"].nunique()
        )
        return len(time_counts.index[time_counts > 1].unique(0))


def _prepare_cross_sectional_block(spec: BlockSpec, table: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the values of `table` on the scale of the fit, and a description of each column.

    Strictly positive columns are log-transformed. Relative change is undefined for a measure that can be zero.
    """
    is_asymmetry = table.columns.isin(list_asymmetry_columns(spec))
    is_positive = ~(table <= 0).any().to_numpy() & ~is_asymmetry
    values = table.to_numpy(float, copy=True)
    values[:, is_positive] = np.log(values[:, is_positive])
    descriptions = {
        "unit": np.where(is_positive, FRACTION_UNIT, NATIVE_UNIT),
        "source": CROSS_SECTIONAL_SOURCE,
        "has_level": True,
    }
    return pd.DataFrame(values, table.index, table.columns), pd.DataFrame(descriptions, table.columns)


def _merge_registered_volumes(
    values: pd.DataFrame, descriptions: pd.DataFrame, volumes: pd.DataFrame, added_columns: pd.Index
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Replace columns of `values` by the registered `volumes`, and prepend `added_columns`, which have no level."""
    registered_columns = volumes.columns.intersection(values.columns).append(added_columns)
    column_order = added_columns.append(values.columns)
    registered_descriptions = pd.DataFrame(
        {"unit": FRACTION_UNIT, "source": REGISTERED_SOURCE, "has_level": ~registered_columns.isin(added_columns)},
        registered_columns,
    )
    values = pd.concat([values.drop(columns=registered_columns, errors="ignore"), volumes[registered_columns]], axis=1)
    return values[column_order], pd.concat(
        [descriptions.drop(registered_columns, errors="ignore"), registered_descriptions]
    ).loc[column_order]


def _build_source(
    study: Study,
    title: str,
    columns_by_block: dict[BlockSpec, pd.Index],
    visits: pd.DataFrame,
    registered: RegisteredVolumeChanges,
) -> LongitudinalSource:
    values = []
    measures = []
    added_totals = set[str]()
    for spec, column_names in columns_by_block.items():
        block, descriptions = _prepare_cross_sectional_block(
            spec, study.feature_store.get_block(spec).table.reindex(visits.index)[column_names]
        )
        if spec.measures == ("volume",) and not registered.log_volume_ratios.empty:
            atlas = spec.atlas or "parkscan"
            cross_sectional_volumes = study.records.get_measure_table(T1W.name)[atlas]["volume"].reindex(visits.index)
            volumes = registered.compute_log_volumes(atlas, cross_sectional_volumes)
            totals = volumes.columns.difference([*cross_sectional_volumes.columns, *added_totals], sort=False)
            block, descriptions = _merge_registered_volumes(block, descriptions, volumes, totals)
            added_totals.update(totals)
        values.append(block.to_numpy(float))
        measures.append(descriptions.rename_axis("feature").reset_index().assign(features=spec.name))
    return LongitudinalSource(title, visits, np.hstack(values), pd.concat(measures, ignore_index=True))


def collect_longitudinal_sources(
    study: Study, specs: list[BlockSpec], keep_scanner_changes: bool
) -> tuple[list[LongitudinalSource], list[Message]]:
    """Return each source that has longitudinal visits, and notes on the excluded visits."""
    if any(spec.kind == "volumes" for spec in specs):
        # That block has the sides separately. Add the bilateral volumes, which a trial would use.
        specs = list(dict.fromkeys([*specs, *study.feature_store.parse_feature_sets("volumes-parkscan")[0].blocks]))
    columns_by_source: dict[tuple[str | None, str], dict[BlockSpec, pd.Index]] = defaultdict(dict)
    for sample in build_regional_samples(study, specs):
        modality = sample.spec.modality
        title = describe_modalities(sample.spec.modalities) if modality else sample.spec.name
        columns_by_source[modality, title][sample.spec] = sample.values.columns
    registered = study.registered_changes
    sources = []
    notes = list(registered.notes)
    for (modality, title), columns_by_block in columns_by_source.items():
        usable_visits = reduce(
            pd.Index.union, (study.feature_store.get_block(spec).visits for spec in columns_by_block)
        )
        usable_visits = usable_visits[~usable_visits.isin(registered.rejected_visits)]
        if len(select_longitudinal_visits(usable_visits)):
            comparable = find_comparable_visits(study, modality, title, usable_visits, keep_scanner_changes)
            notes += comparable.notes
            if len(comparable.visits):
                sources.append(_build_source(study, title, columns_by_block, comparable.visits, registered))
    return sources, notes
