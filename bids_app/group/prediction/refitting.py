"""The normative models that the saved model holds, fitted again on the `ProtectedSample`."""

from collections.abc import Mapping, Sequence
from functools import reduce

import numpy as np
import pandas as pd

from bids_app.core.measures import BlockSpec
from bids_app.group.disclosure import ProtectedSample
from bids_app.stats.disclosure import (
    MIN_CELL_SIZE,
    build_design,
    drop_identifiable_rows,
    find_identifiable_rows,
    is_saturated,
)
from bids_app.stats.missingness import group_columns_by_missingness
from bids_app.stats.norms.fitting import fit_control_norms
from bids_app.stats.norms.model import ControlNorms
from bids_app.stats.skew import find_point_masses


def _can_isolate_control(values: Mapping[BlockSpec, np.ndarray], covariates: Mapping[BlockSpec, pd.DataFrame]) -> bool:
    """Return whether the Gram matrices of all missingness patterns of `values` together isolate a control.

    The difference between two Gram matrices is the Gram matrix of the controls that only one of them includes.
    """
    designs = []
    for spec, table in covariates.items():
        design = pd.DataFrame(build_design(table), table.index)
        designs += [design[is_observed] for is_observed, _ in group_columns_by_missingness(values[spec])]
    return bool(find_identifiable_rows(pd.concat(designs, axis=1).fillna(0).to_numpy()).any())


def _fit_protected_norms(values: np.ndarray, covariates: pd.DataFrame) -> tuple[ControlNorms, np.ndarray]:
    """Fit norms in which neither a point mass nor an outlier isolates a control. Also return the values fitted.

    The other values of a point mass are fitted alone. An outlier is in the model's other means, so its absence here
    would disclose it, unless it is one of `MIN_CELL_SIZE` absent values.
    """
    values = values.astype(float)
    design = build_design(covariates)
    for column in np.flatnonzero(find_point_masses(values)):
        is_positive = values[:, column] > 0
        values[is_positive & ~drop_identifiable_rows([design], is_positive), column] = np.nan
    norms, outlier_z_scores = fit_control_norms(values, covariates)
    outlier_counts = np.count_nonzero(outlier_z_scores, axis=0)
    isolating_columns = np.flatnonzero((outlier_counts > 0) & (outlier_counts < MIN_CELL_SIZE))
    for column in isolating_columns:
        # The last digits of the values pick the rows, so that a reader of the model cannot.
        rows = np.flatnonzero(np.isfinite(norms.to_model_scale(values)[:, column]) & (outlier_z_scores[:, column] == 0))
        order = np.argsort(np.sin(1e6 * values[rows, column]), kind="stable")
        values[rows[order[: MIN_CELL_SIZE - outlier_counts[column]]], column] = np.nan
    if len(isolating_columns):
        norms, _ = fit_control_norms(values, covariates)
    return norms, norms.support.mask_zeros(values)


def refit_control_norms(sample: ProtectedSample, specs: Sequence[BlockSpec]) -> dict[BlockSpec, ControlNorms]:
    """Return the norms to save for each of `specs`, omitting those for which `sample` has too few controls."""
    norms = {}
    values = {}
    covariates = {}
    for spec in specs:
        block = sample.get_block(spec)
        table = sample.select_control_covariates(block.visits, spec.modalities)
        if is_saturated(build_design(table)):
            continue
        block_norms, values[spec] = _fit_protected_norms(block.values[block.visits.get_indexer(table.index)], table)
        if np.isfinite(block_norms.sds).any():
            norms[spec] = block_norms
            covariates[spec] = table
    if not norms or not _can_isolate_control(values, covariates):
        return norms
    common_visits = reduce(pd.Index.intersection, (table.index for table in covariates.values()))
    for spec, table in covariates.items():
        is_common = drop_identifiable_rows([build_design(table)], table.index.isin(common_visits))
        # A minority of the controls would misstate the leverages, and then the blocks differ by many controls.
        reference_covariates = table[is_common] if is_common.mean() >= 0.5 else table
        norms[spec] = norms[spec].pool_leverages(values[spec], reference_covariates)
    return norms
