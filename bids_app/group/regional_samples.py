"""The regional measures and baseline visits that the compare and change analyses test."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from bids_app.core.measures import BlockSpec
from bids_app.core.messages import Message
from bids_app.group.features.specs import ADDITIONAL_FEATURE_SETS
from bids_app.group.study.study import Study
from bids_app.stats.effects import impute_group_means
from bids_app.stats.variables import add_age_squared, encode_variables, is_numeric_column

_MIN_DISTINCT_VALUES = 5  # with fewer, two columns of a user's table may be equal by chance


@dataclass(frozen=True, eq=False)
class RegionalSample:
    """One block's measures. Every table has a row for each participant's earliest usable visit."""

    spec: BlockSpec
    values: pd.DataFrame
    groups: pd.Series
    covariates: pd.DataFrame
    clinical_scores: pd.DataFrame

    def select_groups(self, *groups: str) -> RegionalSample:
        keep_mask = self.groups.isin(groups).to_numpy()
        return RegionalSample(
            self.spec,
            self.values[keep_mask],
            self.groups[keep_mask],
            self.covariates[keep_mask],
            self.clinical_scores[keep_mask],
        )

    def encode_covariates(self, excluded_name: str | None = None) -> np.ndarray:
        """Return the numeric covariates except `excluded_name`, with age squared and group means for missing values."""
        covariates = self.covariates.loc[:, self.covariates.columns != excluded_name]
        return impute_group_means(encode_variables(add_age_squared(covariates)), self.groups.to_numpy())


def list_comparison_blocks(study: Study) -> list[BlockSpec]:
    """List the non-empty regional blocks of `--features`, or by default of all standard feature sets."""
    store = study.feature_store
    set_specs = store.parse_feature_sets(
        *(study.options.features or (*store.list_default_sets(), *ADDITIONAL_FEATURE_SETS))
    )
    specs = dict.fromkeys(spec for set_spec in set_specs for spec in set_spec.blocks)
    return [spec for spec in specs if store.is_regional(spec) and store.get_block(spec).values.size]


def _compute_measure_key(spec: BlockSpec, column: pd.Series) -> tuple[object, int]:
    """Return a key that identifies a measure by its values, since atlases may name a shared region differently.

    A user's counts or codes can be equal by chance, so their key includes the column name.
    """
    is_discrete = spec.kind == "table" and column.nunique() < _MIN_DISTINCT_VALUES
    return column.name if is_discrete else None, hash(column.to_numpy().tobytes())


def build_regional_samples(study: Study, specs: list[BlockSpec]) -> list[RegionalSample]:
    """Build the sample of each block in `specs`. Duplicate columns are dropped, so that a measure is tested once."""
    samples = []
    seen_keys = set[tuple[object, int]]()
    for spec in specs:
        block = study.feature_store.get_block(spec)
        groups = study.records.get_baseline_groups(block.visits)
        values = block.table.loc[groups.index]
        is_new = []
        for _, column in values.items():
            key = _compute_measure_key(spec, column)
            is_new.append(key not in seen_keys)
            seen_keys.add(key)
        values = values.loc[:, is_new]
        scores = study.resolve_variables(study.options.clinical_scores, (), spec.modalities).table.loc[groups.index]
        scores = scores[[name for name, column in scores.items() if is_numeric_column(column)]]
        if not values.empty:
            covariates = study.get_covariates(spec.modalities).table.loc[groups.index]
            samples.append(RegionalSample(spec, values, groups, covariates, scores))
    return samples


def describe_duplicate_columns(
    study: Study, specs: list[BlockSpec], samples: list[RegionalSample]
) -> Iterator[Message]:
    """Yield a note for each user's table from which `build_regional_samples` dropped columns."""
    tested_columns = {sample.spec: sample.values.columns for sample in samples}
    for spec in specs:
        all_columns = study.feature_store.get_block(spec).columns
        column_names = all_columns.difference(tested_columns.get(spec, []), sort=False).tolist()
        if spec.kind == "table" and column_names:
            yield Message(
                "duplicate_measures_tested_once",
                t"{spec.name}: these columns repeat an earlier measure, which is tested once: {column_names:list}.",
            )
