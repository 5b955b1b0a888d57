"""Regularised optical flow between nearly aligned images, with an unpenalised uniform strain in each region.

The penalty is on the curl of the displacement, and on the difference of its divergence from the region's strain. So a
region that shrinks evenly while the CSF around it expands is nearly free, however stiff the tissue is.

The lattice is staggered. A cell has 2 x 2 x 2 voxels, and holds each component of the displacement at the lower face
that is normal to it.
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import combinations_with_replacement

import numpy as np
from scipy import ndimage, sparse
from scipy.sparse.linalg import LinearOperator, cg

from bids_app.core.imaging.filters import apply_ramp
from bids_app.core.imaging.volume import Volume
from bids_app.core.runtime.kernels import kernel
from bids_app.participant.longitudinal.cells import average_over_cells, build_cell_fraction_matrix

_STIFFNESS = 0.8  # per squared strain; a residual of white matter's intensity costs 1
_CSF_STIFFNESS_FRACTION = 0.05
_SHEAR_STIFFNESS_FRACTION = np.float32(0.005)  # keeps the system positive definite
_REGION_STRAIN_PENALTY = 3e-3  # in mm³; matters only in a region whose borders the image does not show
_TENSOR_ROWS = ([0, 1, 2], [1, 3, 4], [2, 4, 5])  # the channels are xx, xy, xz, yy, yz, zz


@kernel
def _apply_cell_terms(
    faces: np.ndarray,
    strides: np.ndarray,
    structure_tensor: np.ndarray,
    weights: np.ndarray,
    target_expansion: np.ndarray,
    pressure: np.ndarray,
    out: np.ndarray,
) -> None:
    """Write the gradient of the data and divergence terms to `out`, and the weighted excess expansion to `pressure`."""
    x, y, z = faces[0], faces[1], faces[2]
    next_x, next_y, next_z = x[strides[0] :], y[strides[1] :], z[1:]
    count = len(next_x)
    for n in range(count):
        pressure[n] = weights[n] * (next_x[n] - x[n] + next_y[n] - y[n] + next_z[n] - z[n] - target_expansion[n])
    force = np.zeros(len(x), np.float32)
    for axis in range(3):
        tx, ty, tz = (
            structure_tensor[axis],
            structure_tensor[(1, 3, 4)[axis]],
            structure_tensor[(2, 4, 5)[axis]],
        )
        for n in range(count):
            force[n] = tx[n] * (next_x[n] + x[n]) + ty[n] * (next_y[n] + y[n]) + tz[n] * (next_z[n] + z[n])
        stride = strides[axis]
        next_out, next_pressure, next_force = out[axis, stride:], pressure[stride:], force[stride:]
        for n in range(len(next_out)):
            next_out[n] = pressure[n] - next_pressure[n] + np.float32(0.25) * (force[n] + next_force[n])


@kernel
def _add_edge_terms(faces: np.ndarray, strides: np.ndarray, weights: np.ndarray, out: np.ndarray) -> None:
    """Add to `out` the gradient of the curl and shear terms, which lie on the edges of the cells."""
    start = strides[0]
    stress = np.empty(faces.shape[1] - start, np.float32)
    for plane in range(3):
        edge_weights = weights[plane, start:]
        for axis, other_axis in ((plane, (plane + 1) % 3), ((plane + 1) % 3, plane)):
            u, previous_u = faces[axis, start:], faces[axis, start - strides[other_axis] :]
            v, previous_v = faces[other_axis, start:], faces[other_axis, start - strides[axis] :]
            current_out = out[axis, start:]
            for n in range(len(stress)):
                derivative = u[n] - previous_u[n]
                curl = derivative - (v[n] - previous_v[n])
                stress[n] = edge_weights[n] * (curl + _SHEAR_STIFFNESS_FRACTION * derivative)
            for n in range(len(stress)):
                current_out[n] += stress[n]
            previous_out = out[axis, start - strides[other_axis] :]
            for n in range(len(stress)):
                previous_out[n] -= stress[n]


def _upsample_component(component: np.ndarray, normal_axis: int) -> np.ndarray:
    """Interpolate a `component` linearly from the cells' lower faces on `normal_axis` to the voxel centres."""
    for axis in (2, 1, 0):
        step = np.roll(component, -1, axis) - component
        offsets = (step / 4, 3 * step / 4) if axis == normal_axis else (np.roll(step, 1, axis) / -4, step / 4)
        shape = np.multiply(component.shape, np.where(np.arange(3) == axis, 2, 1))
        component = np.stack([component + offset for offset in offsets], axis + 1).reshape(shape)
    return component


def _clear_border(data: np.ndarray) -> np.ndarray:
    """Return `data` with zero in the outermost cells, so that no stencil wraps around."""
    cleared = np.zeros(data.shape, np.float32)
    cleared[..., 1:-1, 1:-1, 1:-1] = data[..., 1:-1, 1:-1, 1:-1]
    return cleared


@dataclass(frozen=True, eq=False)
class FlowLattice:
    """The cells on which a displacement is fitted.

    A vector of parameters holds the displacements at all faces, in mm, and then the strain of each region.
    """

    cell_mm: float
    cell_weights: np.ndarray  # the penalty on each cell's squared expansion, which is in mm
    region_fractions: sparse.csr_array  # (region, cell)

    @classmethod
    def from_tissue(cls, tissue_fraction: Volume, mask: np.ndarray, region_fractions: sparse.csr_array) -> FlowLattice:
        """Create a lattice that covers `mask`, and is stiff where `tissue_fraction` is high."""
        cell_mm = 2 * float(tissue_fraction.grid.zooms[0])
        is_active = ndimage.binary_dilation(average_over_cells(mask.astype(np.float32)) > 0)
        purity = apply_ramp(average_over_cells(tissue_fraction.data), 0.5, 1)
        stiffness = _STIFFNESS * is_active * (_CSF_STIFFNESS_FRACTION + (1 - _CSF_STIFFNESS_FRACTION) * purity)
        return cls(cell_mm, _clear_border(stiffness / cell_mm**2), region_fractions)

    def coarsen(self) -> FlowLattice:
        """Return a lattice of the same stiffness with cells of twice the size."""
        entries = self.region_fractions.tocoo()
        cell_indices = np.unravel_index(entries.col, self.shape)
        region_fractions = build_cell_fraction_matrix(entries.row, cell_indices, entries.data, self.shape)
        return FlowLattice(2 * self.cell_mm, _clear_border(average_over_cells(self.cell_weights) / 4), region_fractions)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.cell_weights.shape

    @cached_property
    def _edge_weights(self) -> np.ndarray:
        """The penalty on the squared curl in the planes xy, yz and zx, as (plane, i, j, k)."""
        faces = (np.minimum(self.cell_weights, np.roll(self.cell_weights, 1, axis)) for axis in range(3))
        return np.stack([np.minimum(face, np.roll(face, 1, (axis + 1) % 3)) for axis, face in enumerate(faces)])

    @property
    def _strain_penalty(self) -> np.float32:
        return np.float32(_REGION_STRAIN_PENALTY / self.cell_mm**3)

    def make_zero_parameters(self) -> np.ndarray:
        return np.zeros(3 * self.cell_weights.size + self.region_fractions.shape[0], np.float32)

    def _get_faces(self, parameters: np.ndarray) -> np.ndarray:
        return parameters[: 3 * self.cell_weights.size].reshape(3, *self.shape)

    def get_region_strains(self, parameters: np.ndarray) -> np.ndarray:
        return parameters[3 * self.cell_weights.size :]

    def compute_divergence(self, parameters: np.ndarray) -> np.ndarray:
        """Compute the divergence in each cell, which is its log volume ratio to first order."""
        faces = self._get_faces(parameters)
        return np.sum([np.roll(faces[axis], -1, axis) - faces[axis] for axis in range(3)], 0) / self.cell_mm

    def interpolate_displacement(self, parameters: np.ndarray) -> np.ndarray:
        """Interpolate the displacement at the voxels, as (3, i, j, k) in mm."""
        return np.stack([_upsample_component(face, axis) for axis, face in enumerate(self._get_faces(parameters))])

    def compute_data_force(self, structure_tensor: np.ndarray, parameters: np.ndarray) -> np.ndarray:
        """Compute the force on each cell that the displacement of `parameters` has removed from the images."""
        faces = self._get_faces(parameters)
        centres = np.stack([faces[axis] + np.roll(faces[axis], -1, axis) for axis in range(3)]) / 2
        return np.stack([(structure_tensor[channels] * centres).sum(0) for channels in _TENSOR_ROWS])

    def _compute_diagonal(self, structure_tensor: np.ndarray) -> np.ndarray:
        parts = []
        for axis, channels in enumerate(_TENSOR_ROWS):
            cell_terms = self.cell_weights + structure_tensor[channels[axis]] / 4
            previous_axis = (axis - 1) % 3
            edges, previous_edges = self._edge_weights[[axis, previous_axis]]
            edge_terms = edges + np.roll(edges, -1, (axis + 1) % 3)
            edge_terms += previous_edges + np.roll(previous_edges, -1, previous_axis)
            parts.append((cell_terms + np.roll(cell_terms, 1, axis) + edge_terms).ravel())
        region_terms = self.cell_mm**2 * (self.region_fractions.power(2) @ self.cell_weights.ravel())
        return np.concatenate([*parts, region_terms + self._strain_penalty])

    def solve_parameters(
        self, structure_tensor: np.ndarray, force: np.ndarray, initial_parameters: np.ndarray, iteration_count: int
    ) -> np.ndarray:
        """Solve for the parameters that balance `force`, of shape (3, *shape), by conjugate gradients."""
        strides = np.array([self.shape[1] * self.shape[2], self.shape[2], 1])
        structure_tensor, force = _clear_border(structure_tensor), _clear_border(force)
        tensor = structure_tensor.reshape(6, -1)
        expansion_matrix = self.cell_mm * self.region_fractions
        pressure = np.zeros(self.cell_weights.size, np.float32)

        def multiply(parameters: np.ndarray) -> np.ndarray:
            out = np.zeros_like(parameters)
            faces, out_faces = (self._get_faces(vector).reshape(3, -1) for vector in (parameters, out))
            strains = self.get_region_strains(parameters)
            weights = self.cell_weights.ravel()
            _apply_cell_terms(faces, strides, tensor, weights, strains @ expansion_matrix, pressure, out_faces)
            _add_edge_terms(faces, strides, self._edge_weights.reshape(3, -1), out_faces)
            self.get_region_strains(out)[:] = self._strain_penalty * strains - expansion_matrix @ pressure
            return out

        right_side = self.make_zero_parameters()
        self._get_faces(right_side)[:] = [(force[axis] + np.roll(force[axis], 1, axis)) / 2 for axis in range(3)]
        diagonal = self._compute_diagonal(structure_tensor)
        inverse_diagonal = np.divide(1, diagonal, out=np.zeros_like(diagonal), where=diagonal > 1e-7)
        matrix, preconditioner = (
            LinearOperator((len(diagonal),) * 2, function, dtype=np.float32)
            for function in (multiply, inverse_diagonal.__mul__)
        )
        return cg(matrix, right_side, initial_parameters, maxiter=iteration_count, M=preconditioner)[0]


def compute_structure_tensor(gradient: np.ndarray, weighted_gradient: np.ndarray) -> np.ndarray:
    """Compute the mean outer product of an image's gradient in each cell, as xx, xy, xz, yy, yz, zz."""
    pairs = combinations_with_replacement(range(3), 2)
    return np.stack([average_over_cells(weighted_gradient[row] * gradient[column]) for row, column in pairs])
