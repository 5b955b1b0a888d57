"""Voxel features for PCA, as an isometric embedding of the participants' maps.

PCA depends only on the distances between participants, so each map is replaced by a low-dimensional vector with exactly
those distances. That is a change of basis, which learns nothing: components are still fitted inside each fold.
"""

from dataclasses import dataclass
from functools import cache
from itertools import product

import numpy as np
import pandas as pd

from bids_app.core.atlases import pack
from bids_app.core.atlases.regional import MIN_COVERAGE
from bids_app.core.imaging.sampling import sample_labels
from bids_app.core.imaging.volume import Volume
from bids_app.core.measures import MEASURE_DEFINITIONS

_MAX_CHUNK_VOXELS = 8192
_MIN_RELATIVE_EIGENVALUE = 1e-12  # a smaller eigenvalue of the Gram matrix is rounding error


def _split_into_chunks(voxel_indices: np.ndarray) -> list[np.ndarray]:
    return np.array_split(voxel_indices, len(voxel_indices) // _MAX_CHUNK_VOXELS + 1)


@cache
def get_template_brain_mask() -> np.ndarray:
    """Return the template's intracranial mask on the output grid."""
    return sample_labels(pack.load_intracranial_mask(), pack.OUTPUT_GRID.compute_points()) > 0


def build_voxel_vector(maps: dict[str, np.ndarray], mask: np.ndarray) -> np.ndarray:
    """Return one visit's `maps`, given by measure, within `mask` and scaled for PCA. The shape is (measure, voxel)."""
    return np.array(
        [image[mask] * MEASURE_DEFINITIONS[name].voxel_scale_factor for name, image in maps.items()], np.float32
    )


@dataclass(frozen=True, eq=False)
class VoxelEmbedding:
    """The mapping from an embedding back to voxels. Each axis is a weighted sum of the participants' maps."""

    stacks: dict[str, np.ndarray]  # (visit, voxel of the template's brain), by measure
    row_indices: np.ndarray  # the rows of `stacks` that were embedded
    voxel_indices: np.ndarray  # the columns of `stacks` that were embedded
    participant_weights: np.ndarray  # (embedded row, axis)

    @property
    def mask(self) -> np.ndarray:
        """The embedded voxels, on the output grid."""
        mask = np.zeros_like(get_template_brain_mask())
        mask.flat[np.flatnonzero(get_template_brain_mask())[self.voxel_indices]] = True
        return mask

    def _compute_weighted_sums(self, row_weights: np.ndarray) -> np.ndarray:
        chunks = (
            stack[np.ix_(self.row_indices, voxel_indices)]
            for stack in self.stacks.values()
            for voxel_indices in _split_into_chunks(self.voxel_indices)
        )
        return np.concatenate([chunk.T @ row_weights for chunk in chunks])

    def compute_mean_vector(self) -> np.ndarray:
        """Compute the flattened voxel vector that is at the origin of the embedding."""
        return self._compute_weighted_sums(np.full(len(self.row_indices), 1 / len(self.row_indices)))

    def project_to_voxels(self, directions: np.ndarray) -> np.ndarray:
        """Map `directions`, of shape (axis,) or (axis, n), to the space of flattened voxel vectors."""
        return self._compute_weighted_sums(self.participant_weights @ directions)

    def build_weight_maps(self, weights: pd.Series) -> dict[str, Volume]:
        """Build a standard-space map for each measure from `weights`, which has one value for each axis."""
        images = np.zeros((len(self.stacks), *get_template_brain_mask().shape), np.float32)
        images[:, self.mask] = self.project_to_voxels(weights.to_numpy()).reshape(len(images), -1)
        return {name: Volume(image, pack.OUTPUT_GRID.affine) for name, image in zip(self.stacks, images, strict=True)}


def _get_mask_criterion(measures: tuple[str, ...]) -> tuple[str, float]:
    criterion = MEASURE_DEFINITIONS[measures[0]].mask_criterion
    assert criterion is not None
    return criterion


def list_required_maps(measures: tuple[str, ...]) -> tuple[str, ...]:
    """Return `measures`, together with the measure whose map selects their voxels."""
    mask_measure, _ = _get_mask_criterion(measures)
    return tuple(dict.fromkeys((mask_measure, *measures)))


def _select_rows_and_voxels(stacks: dict[str, np.ndarray], measures: tuple[str, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of the visits and of the voxels to embed.

    A visit that covers too little of the mask is excluded, so that it does not reduce the mask for all the others.
    """
    mask_measure, min_mean = _get_mask_criterion(measures)
    mask_stack = stacks[mask_measure]
    is_cortical = MEASURE_DEFINITIONS[measures[0]].is_cortical
    sums, counts = np.zeros((2, mask_stack.shape[1]))
    for mask_values, measure_values in zip(mask_stack, stacks[measures[0]], strict=True):
        is_observed = np.isfinite(mask_values) & ((measure_values > 0) | (not is_cortical))
        sums += np.where(is_observed, mask_values, 0)
        counts += is_observed
    mask = (counts >= MIN_COVERAGE * len(mask_stack)) & (sums >= min_mean * counts)
    row_indices = np.flatnonzero([mask.any() and np.isfinite(row[mask]).mean() >= MIN_COVERAGE for row in mask_stack])
    for row_index in row_indices:
        mask &= np.isfinite(mask_stack[row_index])
    return row_indices, np.flatnonzero(mask)


def embed_maps(
    stacks: dict[str, np.ndarray], measures: tuple[str, ...], visits: pd.Index
) -> tuple[pd.DataFrame, VoxelEmbedding]:
    """Embed the maps of `measures` by the eigendecomposition of their centred Gram matrix.

    Parameters
    ----------
    stacks : dict of ndarray
        For each of `list_required_maps(measures)`, the values from `build_voxel_vector`, with a row for each of
        `visits` and a column for each voxel of `get_template_brain_mask`.

    Returns
    -------
    coordinates : DataFrame
        A row for each visit that covers enough of the mask, and a column for each axis.
    embedding : VoxelEmbedding
    """
    row_indices, voxel_indices = _select_rows_and_voxels(stacks, measures)
    measure_stacks = {name: stacks[name] for name in measures}
    gram = np.zeros((len(row_indices), len(row_indices)))
    if len(row_indices):
        for stack, chunk_indices in product(measure_stacks.values(), _split_into_chunks(voxel_indices)):
            values = stack[np.ix_(row_indices, chunk_indices)].astype(float)
            values -= values.mean(0)
            gram += values @ values.T
    eigenvalues, eigenvectors = np.linalg.eigh(gram)
    is_nonzero = eigenvalues > _MIN_RELATIVE_EIGENVALUE * eigenvalues.max(initial=0)
    singular_values = np.sqrt(eigenvalues[is_nonzero])
    eigenvectors = eigenvectors[:, is_nonzero]
    embedding = VoxelEmbedding(measure_stacks, row_indices, voxel_indices, eigenvectors / singular_values)
    return pd.DataFrame(eigenvectors * singular_values, visits[row_indices]), embedding
