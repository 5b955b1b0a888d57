"""A study's feature sets: their names, the visits that have each, and the values of those that are not voxelwise."""

from functools import reduce

import pandas as pd

from bids_app.core.atlases.pack import Atlas
from bids_app.core.measures import FREE_WATER_MEASURES, BlockSpec
from bids_app.group.features import regional
from bids_app.group.features.sets import FeatureBlock, FeatureSet, FeatureSetVisits, WeightMapper, drop_unusable_data
from bids_app.group.features.specs import DEFAULT_FEATURE_SETS, USER_ATLAS_PREFIXES, FeatureSetParser, FeatureSetSpec
from bids_app.group.study.records import VisitRecords


def select_visits_for_block(records: VisitRecords, spec: BlockSpec) -> pd.Index:
    """Return the visits of `records` that have the outputs from which the imaging block `spec` is computed."""
    visits = records.get_scans(str(spec.modality)).index
    if spec.measures == FREE_WATER_MEASURES:
        visits = visits.drop(records.find_free_water_mismatches())
    if spec.is_voxelwise or spec.kind == "atlas":
        return records.derivatives.select_visits_with_maps(str(spec.modality), spec.measures, visits)
    return visits


def compute_regional_values(
    records: VisitRecords, atlases: dict[str, Atlas], spec: BlockSpec
) -> tuple[pd.DataFrame, WeightMapper | None]:
    """Compute the block `spec`, which must not be voxelwise, with a row for each visit of `records` that has it."""
    if spec.modality is None:
        table = records.feature_tables.get(spec.name, pd.DataFrame(index=records.visits.index[:0]))
        return table[table.index.isin(records.visits.index)], None
    visits = select_visits_for_block(records, spec)
    if visits.empty:
        return pd.DataFrame(index=visits), None
    if spec.kind != "atlas":
        return regional.extract_regional_block(spec, records.get_measure_table(spec.modality).loc[visits])
    maps = {
        measure: records.derivatives.iter_standard_maps(spec.modality, measure, visits) for measure in spec.measures
    }
    return regional.compute_user_atlas_means(spec, maps, visits, atlases[str(spec.atlas)])


class FeatureStore:
    """Computes each regional block on first use, and caches it for every set and analysis that shares it."""

    def __init__(self, records: VisitRecords, atlases: dict[str, Atlas]) -> None:
        self._records = records
        self._atlases = atlases
        self._parser = FeatureSetParser(records.feature_tables, atlases)
        self._blocks: dict[BlockSpec, FeatureBlock] = {}
        self.block_specs = self._parser.block_specs

    def parse_feature_sets(self, *names: str) -> list[FeatureSetSpec]:
        return self._parser.parse_feature_sets(*names)

    def list_default_sets(self) -> tuple[str, ...]:
        """Return the names of the sets that are analysed without --features."""
        atlas_sets = [f"{prefix}-{atlas}" for atlas in self._atlases for prefix in USER_ATLAS_PREFIXES]
        return (*DEFAULT_FEATURE_SETS, *atlas_sets, *self._records.feature_tables)

    def get_block(self, spec: BlockSpec) -> FeatureBlock:
        """Return the block `spec`, which must not be voxelwise, without its unusable columns and visits."""
        if spec not in self._blocks:
            table, weight_mapper = compute_regional_values(self._records, self._atlases, spec)
            baseline_visits = self._records.get_baseline_groups(table.index[table.notna().any(axis=1)]).index
            table, exclusions = drop_unusable_data(table, baseline_visits)
            self._blocks[spec] = FeatureBlock.from_table(spec, table, weight_mapper, () if table.empty else exclusions)
        return self._blocks[spec]

    def is_regional(self, spec: BlockSpec) -> bool:
        return not spec.is_voxelwise and self.get_block(spec).is_regional

    def get_regional_set(self, spec: FeatureSetSpec) -> FeatureSet:
        return FeatureSet(tuple(map(self.get_block, spec.blocks)))

    def _get_block_visits(self, spec: BlockSpec) -> pd.Index:
        if spec.is_voxelwise:
            return self._records.get_baseline_groups(select_visits_for_block(self._records, spec)).index
        block = self.get_block(spec)
        return block.visits if block.values.size else block.visits[:0]

    def get_set_visits(self, spec: FeatureSetSpec) -> FeatureSetVisits:
        """Return the visits that have all blocks of `spec`. Voxelwise blocks use only the earliest usable scans."""
        return FeatureSetVisits(spec, reduce(pd.Index.intersection, map(self._get_block_visits, spec.blocks)))
