"""The fit of each visit's displacement and surface shifts from the participant's template."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from bids_app.core.imaging.denoising import denoise_volume
from bids_app.core.imaging.filters import smooth_volume
from bids_app.core.imaging.volume import Volume
from bids_app.core.runtime.threads import map_in_threads
from bids_app.participant.longitudinal.cells import average_over_cells
from bids_app.participant.longitudinal.flow import FlowLattice, compute_structure_tensor
from bids_app.participant.longitudinal.partition import TemplatePartition
from bids_app.participant.longitudinal.surface import SurfaceModel, SurfaceRegression
from bids_app.participant.longitudinal.template import TEMPLATE_VOXEL_MM, ParticipantTemplate, VisitComparison
from bids_app.participant.longitudinal.whitening import fit_whitening_filter

_COARSE_SIGMA_MM = 2  # so that the first step captures displacements of a few mm
_COARSE_ITERATION_COUNT = 30
_FINE_ITERATION_COUNT = 60
_DENOISING_FACTOR = 1.2
# Fourth order: a second-order difference underestimates sharp edges, and so overestimates displacements.
_DERIVATIVE_STENCIL = np.array([1, -8, 0, 8, -1]) / (12 * TEMPLATE_VOXEL_MM)


@dataclass(frozen=True, eq=False)
class FlowProblem:
    """The data term of the optical flow, linearised about one image."""

    lattice: FlowLattice
    weighted_gradient: np.ndarray
    structure_tensor: np.ndarray
    nuisance_images: np.ndarray  # the differences that a change in contrast or blur would make
    nuisance_projector: np.ndarray  # (nuisance, voxel): gives their weighted least-squares coefficients

    @classmethod
    def from_image(cls, lattice: FlowLattice, image: Volume, weights: np.ndarray) -> FlowProblem:
        gradient = np.stack([ndimage.correlate1d(image.data, _DERIVATIVE_STENCIL, axis) for axis in range(3)])
        weighted_gradient = gradient * weights
        nuisances = np.stack([image.data, smooth_volume(image, 1).data - image.data]).reshape(2, -1)
        weighted_nuisances = nuisances * weights.ravel()
        projector = np.linalg.inv(weighted_nuisances @ nuisances.T) @ weighted_nuisances
        return cls(
            lattice, weighted_gradient, compute_structure_tensor(gradient, weighted_gradient), nuisances, projector
        )

    def compute_force(self, residual: np.ndarray) -> np.ndarray:
        """Compute the force of `residual` on each cell, after regressing out the nuisance images."""
        nuisance = self.nuisance_projector @ residual.ravel() @ self.nuisance_images
        return -average_over_cells(self.weighted_gradient * (residual - nuisance.reshape(residual.shape)))

    def update_parameters(
        self, parameters: list[np.ndarray], residuals: list[np.ndarray], iteration_count: int
    ) -> list[np.ndarray]:
        """Take a Gauss-Newton step for each visit, from its `parameters` and the residual that they leave."""

        def solve(index: int) -> np.ndarray:
            force = self.compute_force(residuals[index])
            force += self.lattice.compute_data_force(self.structure_tensor, parameters[index])
            return self.lattice.solve_parameters(self.structure_tensor, force, parameters[index], iteration_count)

        return map_in_threads(solve, range(len(parameters)))


@dataclass(frozen=True, eq=False)
class VolumeChange:
    """The components of a change in volume, as log ratios to first order."""

    divergence: np.ndarray  # in each cell
    region_strains: np.ndarray  # by main label
    surface_shifts_mm: np.ndarray  # by parcel, outwards


@dataclass(frozen=True, eq=False)
class VisitDeformation:
    """The difference of one visit from the template, and what the fit leaves unexplained."""

    change: VolumeChange
    residual_force: np.ndarray  # on each cell of the lattice
    surface_residual: np.ndarray  # at each voxel of the surface model


@dataclass(frozen=True, eq=False)
class DeformationFit:
    """The deformations of all visits except the last. The template is their mean shape, so all of them sum to zero."""

    flow: FlowProblem
    surface: SurfaceRegression
    deformations: list[VisitDeformation]


def _compare_visits(
    template: ParticipantTemplate, lattice: FlowLattice, parameters: list[np.ndarray]
) -> VisitComparison:
    displacements = [lattice.interpolate_displacement(visit_parameters) for visit_parameters in parameters]
    return template.compare_visits([*displacements, -sum(displacements[1:], displacements[0])])


def _fit_coarse_flow(template: ParticipantTemplate, lattice: FlowLattice) -> list[np.ndarray]:
    comparison = template.compare_visits([0.0] * len(template.visits))
    mean_image = comparison.mean_image
    image, *residuals = (
        smooth_volume(mean_image.with_data(data), _COARSE_SIGMA_MM).data
        for data in (mean_image.data, *comparison.residuals[:-1])
    )
    problem = FlowProblem.from_image(lattice, mean_image.with_data(image), template.comparable_mask)
    return problem.update_parameters(
        [lattice.make_zero_parameters()] * len(residuals), residuals, _COARSE_ITERATION_COUNT
    )


def _denoise_mean_image(comparison: VisitComparison, tissue_fraction: Volume) -> Volume:
    """Denoise the mean image, whose noise would otherwise be taken for borders. The residuals give its level."""
    visit_count = len(comparison.residuals)
    tissue_mask = tissue_fraction.data > 0.9
    variance_sum = sum(float(residual[tissue_mask].var()) for residual in comparison.residuals)
    noise_std = np.sqrt(variance_sum / (visit_count - 1) / visit_count)
    return denoise_volume(comparison.mean_image, _DENOISING_FACTOR * noise_std)


def fit_deformations(template: ParticipantTemplate, partition: TemplatePartition) -> DeformationFit:
    """Fit the displacement and the surface shifts of each visit, in alternation."""
    lattice = FlowLattice.from_tissue(template.tissue_fraction, template.comparable_mask, partition.region_fractions)
    parameters = _fit_coarse_flow(template, lattice)

    comparison = _compare_visits(template, lattice, parameters)
    image = _denoise_mean_image(comparison, template.tissue_fraction)
    whitening = fit_whitening_filter(template, comparison)
    model = SurfaceModel.from_template(template, partition, image)
    surface = SurfaceRegression.from_image(model, image, template.compute_voxel_weights(comparison.residuals))

    def whiten_without_surface(residual: np.ndarray, shifts_mm: np.ndarray) -> np.ndarray:
        return whitening.apply(residual - model.make_shift_image(shifts_mm) * model.shift_response)

    def compute_flow_residuals(comparison: VisitComparison) -> list[np.ndarray]:
        return [whiten_without_surface(entry, surface.fit_shifts(entry)[0]) for entry in comparison.residuals[:-1]]

    residuals = compute_flow_residuals(comparison)
    weights = template.compute_voxel_weights([*residuals, sum(residuals[1:], residuals[0])])
    flow = FlowProblem.from_image(lattice, image.with_data(whitening.apply(image.data)), weights)
    parameters = flow.update_parameters(parameters, residuals, _FINE_ITERATION_COUNT)
    residuals = compute_flow_residuals(_compare_visits(template, lattice, parameters))
    parameters = flow.update_parameters(parameters, residuals, _FINE_ITERATION_COUNT)

    deformations = []
    for visit_parameters, residual in zip(
        parameters, _compare_visits(template, lattice, parameters).residuals, strict=False
    ):
        shifts_mm, surface_residual = surface.fit_shifts(residual)
        residual_force = flow.compute_force(whiten_without_surface(residual, shifts_mm))
        strains = lattice.get_region_strains(visit_parameters)
        change = VolumeChange(lattice.compute_divergence(visit_parameters), strains, shifts_mm)
        deformations.append(VisitDeformation(change, residual_force, surface_residual))
    return DeformationFit(flow, surface, deformations)
