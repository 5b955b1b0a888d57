"""Conversion of a classifier fitted to a study's design matrix into a `PairModel`, which reads a visit's blocks."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from bids_app.group.analyses.classify.classifier import BlockSelector, PairModel
from bids_app.group.features.sets import FeatureSet
from bids_app.group.features.voxels import VoxelEmbedding
from bids_app.learn.model import BinaryClassifier
from bids_app.stats.adjustment import CovariateAdjustment


@dataclass(frozen=True, eq=False)
class _ExportedBlock:
    selector: BlockSelector
    adjustment: CovariateAdjustment  # restricted to the selected inputs
    support_vectors: np.ndarray  # (support vector, selected input)


def _export_column_block(model: BinaryClassifier, block_name: str, block_slice: slice) -> _ExportedBlock:
    """Export the inputs that `model` selected among the design columns `block_slice`."""
    non_pca_columns = np.flatnonzero(model.preprocessor.non_pca_mask)
    full_adjustment = model.preprocessor.adjustment
    # Principal components follow the other columns in `selected_indices`, and map to -1.
    selected_columns = np.append(non_pca_columns, -1)[np.minimum(model.selected_indices, len(non_pca_columns))]
    is_in_block = (selected_columns >= block_slice.start) & (selected_columns < block_slice.stop)
    columns = selected_columns[is_in_block]
    adjustment = CovariateAdjustment(
        feature_means=full_adjustment.feature_means[columns],
        covariate_means=full_adjustment.covariate_means,
        slopes=full_adjustment.slopes[:, columns],
        scale=full_adjustment.scale[columns],
        site_shifts=full_adjustment.site_shifts[:, columns],
        site_factors=full_adjustment.site_factors[:, columns],
    )
    return _ExportedBlock(
        BlockSelector(block_name, column_indices=columns - block_slice.start),
        adjustment,
        model.decision_function.support_vectors[:, is_in_block],
    )


def _export_pca_block(
    model: BinaryClassifier, block_name: str, block_slice: slice, embedding: VoxelEmbedding
) -> _ExportedBlock:
    """Export the principal components that `model` selected in a block, as axes in voxel space."""
    preprocessor = model.preprocessor
    full_adjustment = model.preprocessor.adjustment
    first_index, basis = preprocessor.get_block_components(block_slice)
    is_in_block = (model.selected_indices >= first_index) & (model.selected_indices < first_index + basis.shape[1])
    component_indices = model.selected_indices[is_in_block]
    axes = basis[:, component_indices - first_index] * preprocessor.scale[component_indices]
    support_vectors = model.decision_function.support_vectors[:, is_in_block]
    if not model.decision_function.kernel_width:  # a linear kernel reduces to one weight map over all components
        axes = axes @ support_vectors.T
        support_vectors = np.ones((1, 1))
    adjustment = CovariateAdjustment(
        feature_means=full_adjustment.feature_means[block_slice] @ axes,
        covariate_means=full_adjustment.covariate_means,
        slopes=full_adjustment.slopes[:, block_slice] @ axes,
        scale=np.ones(axes.shape[1]),
        site_shifts=full_adjustment.site_shifts[:, block_slice] @ axes,
        site_factors=np.ones((len(full_adjustment.site_factors), axes.shape[1])),
    )
    return _ExportedBlock(
        BlockSelector(block_name, axes=embedding.project_to_voxels(axes).astype(np.float32)),
        adjustment,
        support_vectors,
    )


def export_pair_model(
    model: BinaryClassifier, features: FeatureSet, embeddings: Mapping[str, VoxelEmbedding]
) -> PairModel:
    """Reduce `model`, fitted to `features`, to its selected inputs. `embeddings` are by PCA block name."""
    exported_blocks = [
        _export_pca_block(model, block.name, block_slice, embeddings[block.name])
        if block.spec.kind == "pca"
        else _export_column_block(model, block.name, block_slice)
        for block, block_slice in features.get_block_slices()
    ]
    per_feature_fields = ("feature_means", "slopes", "scale", "site_shifts", "site_factors")
    concatenated_fields = {
        name: np.concatenate([getattr(exported.adjustment, name) for exported in exported_blocks], axis=-1)
        for name in per_feature_fields
    }
    return PairModel(
        selectors=[exported.selector for exported in exported_blocks],
        adjustment=replace(exported_blocks[0].adjustment, **concatenated_fields),
        decision_function=replace(
            model.decision_function,
            support_vectors=np.hstack([exported.support_vectors for exported in exported_blocks]),
        ),
        decision_std=model.decision_std,
    )
