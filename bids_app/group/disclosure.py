"""The participants, covariates and feature values that the saved model may be fitted on.

The saved model holds several fits to overlapping samples. Each takes its data from `ProtectedSample`, so that neither
one fit nor the difference between two isolates fewer than `MIN_CELL_SIZE` participants. The study's own analyses use
all the data.
"""

from dataclasses import replace
from functools import reduce

import numpy as np
import pandas as pd

from bids_app.core.measures import BlockSpec
from bids_app.group.features.sets import FeatureBlock
from bids_app.group.norms.fitting import list_normative_blocks
from bids_app.group.study.measurements import StudyFeatures
from bids_app.stats.disclosure import (
    MIN_CELL_SIZE,
    build_design,
    count_cell_sizes,
    drop_identifiable_rows,
    find_identifiable_rows,
    suppress_covariates,
)
from bids_app.stats.missingness import group_columns_by_missingness


def _assign_strata(measurements: StudyFeatures) -> pd.Series:
    """Return a code for each training participant, shared by those who enter exactly the same fits.

    Those are the participants of one group who have the same blocks, at baselines in the same order.
    """
    study = measurements.study
    specs = dict.fromkeys([*measurements.block_specs, *list_normative_blocks(measurements, measurements.block_specs)])
    samples = [measurements.get_block(spec).visits for spec in specs]
    if not samples:
        return pd.Series(dtype=int)
    samples.append(reduce(pd.Index.intersection, samples))
    baselines = [study.records.visits.loc[study.get_training_groups(visits).index].droplevel(1) for visits in samples]
    keys = pd.concat([baseline["order"] for baseline in baselines], axis=1, ignore_index=True)
    keys = keys.rank(axis=1, method="dense")
    keys["group"] = pd.concat(baselines)["group"].groupby(level=0).first()
    return keys.groupby(list(keys), dropna=False).ngroup()


class ProtectedSample:
    """The training data of the saved model.

    Parameters
    ----------
    measurements : StudyFeatures
        The study and its features.

    Attributes
    ----------
    excluded_ids : Index
        The participants of strata smaller than `MIN_CELL_SIZE`, such as the only control without a diffusion scan.
    """

    def __init__(self, measurements: StudyFeatures) -> None:
        self._measurements = measurements
        self._study = measurements.study
        self._reference_group = self._study.control_group or self._study.groups[0]
        self._strata = _assign_strata(measurements)
        self._blocks: dict[BlockSpec, FeatureBlock] = {}
        self.excluded_ids = self._strata.index[self._strata.map(self._strata.value_counts()) < MIN_CELL_SIZE]

    def select_labels(self, visits: pd.Index) -> pd.Series:
        """Return the group at each participant's earliest training visit in `visits`, without `excluded_ids`."""
        labels = self._study.get_training_groups(visits)
        return labels[~labels.index.isin(self.excluded_ids, level=0)]

    def select_control_covariates(self, visits: pd.Index, modalities: tuple[str, ...]) -> pd.DataFrame:
        """Return the suppressed covariates of the controls in `visits`, for norms of features of `modalities`."""
        labels = self.select_labels(visits)
        controls = labels.index[labels == self._reference_group]
        return suppress_covariates(self._study.get_norm_covariates(modalities).table.loc[controls])

    def select_covariates(self, labels: pd.Series, modalities: tuple[str, ...]) -> pd.DataFrame:
        """Return the suppressed covariates of the visits that index `labels`, for a fit to all their groups.

        Subtracting the norms from such a fit leaves the patients, so a level that the norms have must not be rare
        among them.
        """
        covariates = self._study.get_covariates(modalities).table.loc[labels.index]
        patient_sizes = count_cell_sizes(covariates[labels != self._reference_group]).reindex(labels.index)
        control_sizes = count_cell_sizes(covariates) - patient_sizes
        is_rare = (patient_sizes < MIN_CELL_SIZE) & (control_sizes >= MIN_CELL_SIZE)
        return suppress_covariates(covariates.mask(is_rare), labels)

    def get_block(self, spec: BlockSpec) -> FeatureBlock:
        """Return the block of `spec`, with NaN for each value that other participants' missing values isolate."""
        if spec not in self._blocks:
            block = self._measurements.get_block(spec)
            has_missing = block.is_regional and np.isnan(block.values).any()
            self._blocks[spec] = self._suppress_values(block) if has_missing else block
        return self._blocks[spec]

    def _suppress_values(self, block: FeatureBlock) -> FeatureBlock:
        labels = self.select_labels(block.visits)
        controls = self.select_control_covariates(block.visits, block.spec.modalities)
        if labels.empty:
            return block
        strata = self._strata[labels.index.get_level_values(0)].set_axis(labels.index)
        covariates = self.select_covariates(labels, block.spec.modalities)
        control_design = pd.DataFrame(build_design(controls), controls.index).reindex(labels.index, fill_value=0)
        stratum_design = build_design(covariates[[]], strata)
        designs = [np.hstack([build_design(covariates, strata), control_design]), control_design.to_numpy()]
        # A design that is saturated without missing values would suppress every value.
        designs = [stratum_design, *(design for design in designs if not find_identifiable_rows(design).any())]
        rows = block.visits.get_indexer(labels.index)
        values = block.values.copy()
        for is_observed, columns in group_columns_by_missingness(values[rows]):
            keep_mask = drop_identifiable_rows(designs, is_observed)
            values[np.ix_(rows[~keep_mask], columns)] = np.nan
        return replace(block, values=values)
