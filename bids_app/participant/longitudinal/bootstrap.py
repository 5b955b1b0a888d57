"""Replicates of a visit's error, by a wild bootstrap: the residual is refitted with a random sign in each block."""

from collections.abc import Iterator

import numpy as np
from scipy import sparse

from bids_app.core.runtime.threads import iter_in_threads
from bids_app.participant.longitudinal.cells import average_over_cells, repeat_over_cells
from bids_app.participant.longitudinal.deformation import DeformationFit, VisitDeformation, VolumeChange
from bids_app.participant.longitudinal.surface import SurfaceRegression

_REPLICATE_COUNT = 24
_BLOCK_CELL_COUNT = 2  # of the coarse lattice, along each axis; artefacts within a block stay correlated
_ITERATION_COUNT = 20
_INFLATION = 1.9  # the fit has absorbed part of the noise, so the residuals are too small
_COMMON_SHIFT_FACTOR = 0.6  # both factors were calibrated on real rescans


def _assign_blocks(cell_shape: tuple[int, ...]) -> np.ndarray:
    """Return the index of the block that contains each cell."""
    block_indices = [indices // _BLOCK_CELL_COUNT for indices in np.indices(cell_shape, sparse=True)]
    return np.ravel_multi_index(block_indices, [indices.max() + 1 for indices in block_indices])


def _fit_surface_replicates(
    surface: SurfaceRegression, residual: np.ndarray, cell_blocks: np.ndarray, signs: np.ndarray
) -> np.ndarray:
    """Return the surface shifts, as (replicate, parcel), for `signs` of shape (replicate, block)."""
    voxel_blocks = cell_blocks[*(indices // 4 for indices in np.nonzero(surface.model.mask))]
    coordinates = (surface.model.parcel_labels, voxel_blocks)
    shape = (len(surface.normal_matrices), signs.shape[1])
    block_scores = (sparse.csr_array((surface.weights * residual * term, coordinates), shape) for term in surface.terms)
    return surface.solve_coefficients(np.stack([scores @ signs.T for scores in block_scores], 1))[:, 0].T


def draw_error_replicates(fit: DeformationFit, deformation: VisitDeformation) -> Iterator[VolumeChange]:
    """Yield replicates of the error of `deformation`. For speed, the displacement is fitted on a coarser lattice.

    Every visit gets the same signs, so the difference of two visits' replicates is a replicate of their difference.
    """
    lattice = fit.flow.lattice.coarsen()
    structure_tensor = average_over_cells(fit.flow.structure_tensor)
    residual_force = average_over_cells(deformation.residual_force)
    cell_blocks = _assign_blocks(lattice.shape)
    signs = np.random.default_rng(0).choice(np.array([-1, 1], np.float32), (_REPLICATE_COUNT, cell_blocks.max() + 1))
    shifts_mm = _fit_surface_replicates(fit.surface, deformation.surface_residual, cell_blocks, signs)

    def fit_replicate(index: int) -> VolumeChange:
        force = residual_force * signs[index][cell_blocks]
        parameters = lattice.solve_parameters(structure_tensor, force, lattice.make_zero_parameters(), _ITERATION_COUNT)
        divergence = repeat_over_cells(lattice.compute_divergence(parameters))
        return VolumeChange(divergence, lattice.get_region_strains(parameters), shifts_mm[index])

    return iter_in_threads(fit_replicate, range(_REPLICATE_COUNT))


def estimate_variances(replicates: np.ndarray, border_densities: np.ndarray) -> np.ndarray:
    """Estimate the variance of each region's change from `replicates` of its error, of shape (replicate, region).

    An artefact that shifts a whole border leaves no residual, and does not average out over a large region. Its size
    is taken from the error of a typical region's border. `border_densities` are proportional to each region's area
    against CSF over its volume.
    """
    variances = np.square(replicates).mean(0)
    squared_densities = np.square(border_densities) + 1e-12
    shift_variance = np.median(variances / squared_densities)
    return _INFLATION**2 * variances + _COMMON_SHIFT_FACTOR**2 * shift_variance * squared_densities
