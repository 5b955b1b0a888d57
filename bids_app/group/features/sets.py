"""Feature sets, each of which is one or more blocks of columns with a row for each visit."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np
import pandas as pd

from bids_app.core.feature_columns import qualify_column_name
from bids_app.core.imaging.volume import Volume
from bids_app.core.measures import BlockSpec
from bids_app.core.messages import Message
from bids_app.dataset.layout import VisitId
from bids_app.group.features.specs import FeatureSetSpec
from bids_app.stats.adjustment import MIN_VOXELWISE_FEATURES, DesignMatrix, is_high_dimensional

# Converts weights on a block's columns to a standard-space map for each measure.
type WeightMapper = Callable[[pd.Series], dict[str, Volume]]
MIN_OBSERVED_FRACTION = 0.5  # of a visit's features, or of a feature's visits
_PERMUTATION_BATCH_BYTES = 400_000_000  # for the voxelwise scores of one batch


@dataclass(frozen=True, eq=False)
class BlockExclusion:
    """The columns or the visits that were excluded from a block for one reason."""

    reason: Message  # a clause, which is displayed before the names of the columns or visits
    columns: Sequence[str] = ()
    visits: Sequence[VisitId] = ()


@dataclass(frozen=True, eq=False)
class FeatureBlock:
    """The values of the block that `spec` defines."""

    spec: BlockSpec
    values: np.ndarray  # (visit, column), memory-mapped if it is large
    visits: pd.Index
    columns: pd.Index
    weight_mapper: WeightMapper | None = None
    exclusions: tuple[BlockExclusion, ...] = ()

    @classmethod
    def from_table(
        cls,
        spec: BlockSpec,
        table: pd.DataFrame,
        weight_mapper: WeightMapper | None = None,
        exclusions: tuple[BlockExclusion, ...] = (),
    ) -> FeatureBlock:
        values = np.array(table, np.float32 if table.shape[1] >= MIN_VOXELWISE_FEATURES else float, order="C")
        return cls(spec, values, table.index, table.columns, weight_mapper, exclusions)

    @property
    def name(self) -> str:
        return self.spec.name

    @property
    def table(self) -> pd.DataFrame:
        return pd.DataFrame(self.values, self.visits, self.columns, copy=False)

    @property
    def is_regional(self) -> bool:
        """Whether the columns are named measures, as opposed to voxels or a table with as many columns."""
        return not self.spec.is_voxelwise and len(self.columns) < MIN_VOXELWISE_FEATURES


@dataclass(frozen=True, eq=False)
class FeatureSetVisits:
    """The visits that have a feature set. For a voxelwise set, they are determined before any value is computed."""

    spec: FeatureSetSpec
    visits: pd.Index


@dataclass(frozen=True, eq=False)
class FeatureSet:
    """Blocks that are joined by column, for the visits that they have in common."""

    blocks: tuple[FeatureBlock, ...]

    @property
    def spec(self) -> FeatureSetSpec:
        return FeatureSetSpec.from_blocks(*(block.spec for block in self.blocks))

    @property
    def name(self) -> str:
        return self.spec.name

    @property
    def visits(self) -> pd.Index:
        return reduce(pd.Index.intersection, (block.visits for block in self.blocks))

    @property
    def is_empty(self) -> bool:
        return self.visits.empty or not all(block.values.size for block in self.blocks)

    @property
    def is_wide(self) -> bool:
        return is_high_dimensional(sum(len(block.columns) for block in self.blocks), self._get_pca_slices())

    @property
    def table(self) -> pd.DataFrame:
        visits = self.visits
        tables = [block.table.loc[visits].set_axis(self.get_column_names(block), axis=1) for block in self.blocks]
        return pd.concat(tables, axis=1).sort_index()

    def get_column_names(self, block: FeatureBlock) -> pd.Index:
        """Return the names of the columns of `block` in the set. A name that another block shares is qualified."""
        other_blocks = [other for other in self.blocks if other is not block and other.is_regional]
        other_names = {name for other in other_blocks for name in other.columns}
        if not block.is_regional or other_names.isdisjoint(block.columns):
            return block.columns
        return pd.Index(
            [qualify_column_name(block.spec, name) if name in other_names else name for name in block.columns]
        )

    def get_block_slices(self) -> list[tuple[FeatureBlock, slice]]:
        """Pair each block with the slice of its columns in the set."""
        ends = np.cumsum([len(block.columns) for block in self.blocks]).tolist()
        return [(block, slice(end - len(block.columns), end)) for block, end in zip(self.blocks, ends, strict=True)]

    def _get_pca_slices(self) -> tuple[slice, ...]:
        return tuple(columns for block, columns in self.get_block_slices() if block.spec.kind == "pca")

    def build_design(self, covariates: pd.DataFrame) -> DesignMatrix:
        """Build the design matrix of the features and `covariates`, for the visits that index `covariates`."""
        row_indices = [block.visits.get_indexer(covariates.index) for block in self.blocks]
        pca_slices = self._get_pca_slices()
        if len(self.blocks) == 1:
            return DesignMatrix(
                np.asarray(self.blocks[0].values), covariates.to_numpy(float), pca_slices, row_indices[0]
            )
        features = np.hstack([block.values[rows] for block, rows in zip(self.blocks, row_indices, strict=True)])
        return DesignMatrix(features, covariates.to_numpy(float), pca_slices)

    @property
    def working_bytes(self) -> int:
        """The approximate memory of a job: a fold's preprocessed copy, and the scores of a batch of permutations."""
        value_bytes = sum(block.values.nbytes for block in self.blocks)
        return 3 * value_bytes + _PERMUTATION_BATCH_BYTES * any(not block.is_regional for block in self.blocks)

    def drop_weight_mappers(self) -> FeatureSet:
        """Return the set without the blocks' `weight_mapper`, which a worker process does not need."""
        return FeatureSet(tuple(replace(block, weight_mapper=None) for block in self.blocks))


def drop_unusable_data(
    table: pd.DataFrame, baseline_visits: pd.Index
) -> tuple[pd.DataFrame, tuple[BlockExclusion, ...]]:
    """Drop the mostly missing or constant columns of `table`, then its mostly missing rows, and list the exclusions.

    Only the rows `baseline_visits` decide on the columns, so that follow-up cannot change a baseline analysis.
    """
    baseline_table = table.loc[baseline_visits]
    is_sparse_column = baseline_table.notna().mean().fillna(0) < MIN_OBSERVED_FRACTION
    is_constant_column = ~is_sparse_column & (baseline_table.max() == baseline_table.min())
    scope = " at baseline" if table.index.get_level_values(0).has_duplicates else ""
    usable_table = table.loc[:, ~(is_sparse_column | is_constant_column)]
    is_sparse_row = usable_table.notna().mean(axis=1) < MIN_OBSERVED_FRACTION
    exclusions = (
        BlockExclusion(
            Message("block_columns_mostly_missing", t"left out as mostly n/a{scope}"),
            columns=table.columns[is_sparse_column].tolist(),
        ),
        BlockExclusion(
            Message("block_columns_constant", t"left out as constant{scope}"),
            columns=table.columns[is_constant_column].tolist(),
        ),
        BlockExclusion(
            Message("block_visits_mostly_missing", t"visits left out for having under half of the features"),
            visits=table.index[is_sparse_row].tolist(),
        ),
    )
    return usable_table[~is_sparse_row], tuple(
        exclusion for exclusion in exclusions if exclusion.columns or exclusion.visits
    )
