"""Completion of a warp where the image does not determine it, by uniform growth or shrinkage of each deep structure.

An edge constrains only the displacement across it. A border without contrast, such as the top of the midbrain, is
placed by the smoothness penalty, which assumes that it has not moved, so about a quarter of any atrophy is missed. Here
each structure may instead change its volume uniformly at no cost. That change is estimated from the edges that are
visible, by universal kriging, and is applied to the remaining borders.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np

from bids_app.core.atlases import labels, pack
from bids_app.core.imaging.cosine_warp import CosineBasis, CosineLevel, accumulate_normal_equations, normalise_edges
from bids_app.core.imaging.poisson import solve_displacement_from_divergence
from bids_app.core.imaging.sampling import resample_volume, sample_on_grid
from bids_app.core.imaging.volume import Grid, Volume
from bids_app.core.imaging.warp import Warp
from bids_app.core.runtime.threads import map_in_threads
from bids_app.participant.anat.tissues import CSF, GREY, load_standardised_template, load_template_fractions

_BOUNDS_MM = np.array([[-42.0, 42.0], [-58.0, 30.0], [-68.0, 32.0]])
_VENTRICLE_LABEL_IDS = (*labels.LATERAL_VENTRICLES, labels.THIRD_VENTRICLE, labels.FOURTH_VENTRICLE)
# Relative to that of the template against itself, since a scan's edges correlate only partly with it. The value is
# calibrated so that simulated atrophy is recovered in full.
_EDGE_PRECISION = 0.45
_SOLVER_ITERATION_COUNT = 10


@dataclass(frozen=True, eq=False)
class _GrowthModel:
    grid: Grid
    estimator: np.ndarray  # (structure, 3 * voxel): maps a displacement field to each structure's relative growth
    corrections: np.ndarray  # (structure, 3 * voxel): the part of a unit of growth that registration does not recover


def _list_structure_fractions() -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Return the template fractions of the structures whose growth is applied, and of those whose growth is not.

    The latter are modelled so that their growth is not attributed to their neighbours.
    """
    csf_fraction = load_template_fractions().data[CSF]
    anatomical_labels = pack.load_atlas("Neuromorphometrics").labels.data

    def get_nucleus_fractions(label_ids: tuple[int, ...]) -> list[np.ndarray]:
        return [(anatomical_labels[GREY] == label_id) * (1 - csf_fraction) for label_id in label_ids]

    brainstem_parts = [
        pack.load_atlas("Infratentorial").make_mask(part).data * (1 - csf_fraction) for part in ("midbrain", "pons")
    ]
    ventricles = [(anatomical_labels[CSF] == label_id) * csf_fraction for label_id in _VENTRICLE_LABEL_IDS]
    return (
        brainstem_parts + get_nucleus_fractions((*labels.THALAMUS, *labels.PUTAMEN)),
        ventricles + get_nucleus_fractions(labels.CAUDATE),
    )


@cache
def _build_growth_model(level: CosineLevel) -> _GrowthModel:
    """Simulate how a linearised registration at `level` responds to the growth of each structure of the template."""
    template = load_standardised_template()
    box = template.grid.compute_bounding_box(_BOUNDS_MM)
    grid = template.grid.crop(box).with_spacing(level.spacing_mm)
    edges = normalise_edges(resample_volume(template, grid), level)
    weights = np.full(grid.shape, _EDGE_PRECISION, np.float32)
    _, block_hessians = accumulate_normal_equations(edges, edges, weights, level.spacing_mm)
    gradients = np.array(np.gradient(edges, np.float32(level.spacing_mm)))
    basis = CosineBasis(grid, level)

    def compute_forces(field: np.ndarray) -> np.ndarray:
        return gradients * (weights * (gradients * field).sum(0))

    def simulate_growth(fraction: np.ndarray) -> np.ndarray:
        growth = solve_displacement_from_divergence(resample_volume(template.with_data(fraction).crop(box), grid))
        missed = growth
        coefficients = np.zeros((3, *basis.penalties.shape), np.float32)
        for _ in range(2):  # the second solution corrects the error of summing the Hessian over blocks
            gradient = basis.project(compute_forces(missed)) - basis.penalties * coefficients
            coefficients += basis.solve(block_hessians, gradient, _SOLVER_ITERATION_COUNT)
            missed = growth - basis.evaluate(coefficients)
        return np.stack([growth, missed, compute_forces(missed)]).reshape(3, -1)

    targets, neighbours = _list_structure_fractions()
    growths, corrections, residual_forces = np.stack(map_in_threads(simulate_growth, targets + neighbours), axis=1)
    estimator = np.linalg.inv(residual_forces @ growths.T)[: len(targets)] @ residual_forces
    return _GrowthModel(grid, estimator, corrections[: len(targets)].copy())


def add_unobserved_growth(warp: Warp, enlargement: Warp, level: CosineLevel) -> Warp:
    """Return the warp from the template to the scan, with the growth of each structure that `warp` could not observe.

    `warp` was refined at `level`, and starts from the deformed template that `enlargement` maps back to the template.
    """
    model = _build_growth_model(level)
    points = model.grid.compute_points().reshape(3, -1)
    displacements = warp.compute_displacement(enlargement.map_backward(points))
    homogeneous = np.vstack([points, np.ones_like(points[:1])])
    displacements -= np.linalg.lstsq(homogeneous.T[::37], displacements.T[::37])[0].T @ homogeneous
    correction = ((model.estimator @ displacements.ravel()) @ model.corrections).reshape(3, *model.grid.shape)
    grid = warp.field.grid
    corrected_points = grid.compute_points() + sample_on_grid(Volume(correction, model.grid.affine), grid)
    return Warp.from_mapped_points(grid, warp.map_forward(enlargement.map_backward(corrected_points)), warp.affine)
