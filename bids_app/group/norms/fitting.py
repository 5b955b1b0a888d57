"""Fitting of each regional block's norms, and cross-validated z-scores for every visit."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import special

from bids_app.core.measures import BlockSpec
from bids_app.dataset.layout import VisitId
from bids_app.group.features.specs import ADDITIONAL_FEATURE_SETS, build_imaging_block_specs
from bids_app.group.norms.centiles import NormativeComparison
from bids_app.group.study.longitudinal_features import recompute_block
from bids_app.group.study.measurements import StudyFeatures
from bids_app.group.study.records import VisitRecords
from bids_app.group.study.study import Study
from bids_app.participant.registry import MODALITIES
from bids_app.stats.metrics import ALPHA
from bids_app.stats.norms.design import assign_control_folds, to_participant_variables
from bids_app.stats.norms.fitting import fit_control_norms
from bids_app.stats.norms.model import ControlNorms

_MIN_CONTROL_COUNT = 2
_MIN_FAILED_Z = 4


@dataclass(frozen=True, eq=False)
class FittedNorms:
    """One block's norms. `values`, `covariates` and `z_scores` have a row for every visit in the block."""

    norms: ControlNorms
    outlier_z_scores: pd.DataFrame  # for the training visits of `norms`; 0 except where a value was left out
    values: pd.DataFrame
    covariates: pd.DataFrame
    z_scores: pd.DataFrame
    reference_ranges: np.ndarray  # (2, visit, feature), from the same fold's norms as each z-score
    # For the participants' pages: `values` with longitudinal volumes in place of single-scan ones, and their z-scores.
    page_values: np.ndarray
    page_z_scores: np.ndarray

    @property
    def control_visits(self) -> pd.Index:
        return self.outlier_z_scores.index


def group_comparisons_by_visit(
    norms_by_block: Mapping[BlockSpec, FittedNorms],
) -> dict[VisitId, list[NormativeComparison]]:
    """Return, for each visit, one `NormativeComparison` per block that includes it, for its participant's page."""
    comparisons = defaultdict(list)
    for spec, fitted_norms in norms_by_block.items():
        columns = fitted_norms.values.columns.tolist()
        arrays = (fitted_norms.page_values, *fitted_norms.reference_ranges, fitted_norms.page_z_scores)
        for visit, *rows in zip(fitted_norms.values.index, *arrays, strict=True):
            comparisons[visit].append(NormativeComparison(spec, columns, *rows))
    return dict(comparisons)


def list_normative_blocks(study_features: StudyFeatures, required_specs: Collection[BlockSpec]) -> list[BlockSpec]:
    """List the blocks that get norms: the run's regional blocks, and the `normative_sets` of their modalities.

    `ADDITIONAL_FEATURE_SETS` are largely redundant, so they count only if --features or `required_specs` names them.
    """
    store = study_features.study.feature_store
    requested_features = study_features.study.options.features
    specs = [
        spec
        for spec in study_features.block_specs
        if requested_features or spec in required_specs or spec.name not in ADDITIONAL_FEATURE_SETS
    ]
    modalities = sorted({spec.modality for spec in specs if spec.modality})
    specs += [
        build_imaging_block_specs({})[name]
        for modality in modalities
        for name in MODALITIES[modality].feature_sets.normative_sets
    ]
    return [
        spec
        for spec in dict.fromkeys(specs)
        if spec.kind != "mrpi" and store.is_regional(spec) and store.get_block(spec).values.size
    ]


def _fit_controls(study: Study, spec: BlockSpec, visits: pd.Index) -> tuple[ControlNorms, pd.DataFrame]:
    """Return the result of `fit_control_norms` for `visits`, with the outliers' z-scores labelled."""
    block = study.feature_store.get_block(spec)
    covariates = study.get_norm_covariates(spec.modalities).table.loc[visits]
    norms, outlier_z_scores = fit_control_norms(block.values[block.visits.get_indexer(visits)], covariates)
    return norms, pd.DataFrame(outlier_z_scores, visits, block.columns)


def _select_training_visits(study: Study, spec: BlockSpec, group: str | None) -> pd.Index:
    groups = study.get_training_groups(study.feature_store.get_block(spec).visits)
    return groups.index[groups == group]


def select_failed_values(outlier_z_scores: pd.DataFrame) -> pd.DataFrame:
    """Return a mask of the outliers that chance would not give anywhere in the table, by Bonferroni's rule."""
    return outlier_z_scores.abs() > max(_MIN_FAILED_Z, -special.ndtri(ALPHA / 2 / outlier_z_scores.size))


def mask_failed_control_values(study: Study, spec: BlockSpec, values: pd.DataFrame) -> pd.DataFrame:
    """Return `values`, which are of block `spec`, with NaN wherever a control's measurement has probably failed."""
    control_visits = _select_training_visits(study, spec, study.control_group)
    if len(control_visits) < _MIN_CONTROL_COUNT:
        return values
    is_failed = select_failed_values(_fit_controls(study, spec, control_visits)[1])
    return values.mask(is_failed.reindex(values.index, columns=values.columns, fill_value=False))


def fit_block_norms(
    study: Study, spec: BlockSpec, reference_group: str, page_records: VisitRecords
) -> FittedNorms | None:
    """Fit the norms of `spec` to `reference_group`, or return None if that group is too small.

    Every visit of a training participant is scored by norms that were fitted without that participant's fold.
    `page_records`, from `build_page_records`, gives only the values that the pages show.
    """
    block = study.feature_store.get_block(spec)
    covariates = study.get_norm_covariates(spec.modalities).table.loc[block.visits]
    control_visits = _select_training_visits(study, spec, reference_group)
    if len(control_visits) < _MIN_CONTROL_COUNT:
        return None
    norms, outlier_z_scores = _fit_controls(study, spec, control_visits)
    if not np.isfinite(norms.sds).any():
        return None
    control_folds = assign_control_folds(covariates.loc[control_visits])
    folds_by_participant = pd.Series(control_folds, control_visits.get_level_values(0))
    visit_folds = folds_by_participant.reindex(block.visits.get_level_values(0)).fillna(-1)  # -1: not in training
    page_values = recompute_block(page_records, block).values
    z_scores = np.empty(block.values.shape)
    page_z_scores = np.empty(block.values.shape)
    reference_ranges = np.empty((2, *block.values.shape))
    for fold in visit_folds.unique():
        fold_mask = (visit_folds == fold).to_numpy()
        fold_norms = norms if fold < 0 else _fit_controls(study, spec, control_visits[control_folds != fold])[0]
        distribution = fold_norms.predict_distribution(to_participant_variables(covariates[fold_mask]))
        z_scores[fold_mask] = distribution.compute_z_scores(block.values[fold_mask])
        page_z_scores[fold_mask] = distribution.compute_z_scores(page_values[fold_mask])
        reference_ranges[:, fold_mask] = distribution.compute_reference_range()
    z_score_table = pd.DataFrame(z_scores, block.visits, block.columns)
    return FittedNorms(
        norms, outlier_z_scores, block.table, covariates, z_score_table, reference_ranges, page_values, page_z_scores
    )
