import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

from bids_app.core.imaging.volume import Volume
from bids_app.participant.longitudinal.flow import FlowLattice, compute_structure_tensor


def build_lattice(tissue_fraction):
    """Build a lattice of one region, whose mask reaches the edge of the grid."""
    region_fractions = sparse.csr_array(np.ones((1, tissue_fraction.size // 8), np.float32))
    image = Volume(tissue_fraction.astype(np.float32), np.eye(4))
    return FlowLattice.from_tissue(image, np.ones(tissue_fraction.shape, bool), region_fractions)


def draw_structure_tensor(shape, rng):
    gradient = rng.normal(0, 0.2, (3, *shape)).astype(np.float32)
    return compute_structure_tensor(gradient, gradient)


def test_solver_recovers_translation_and_uniform_strain(rng):
    shape = (24, 20, 28)
    lattice = build_lattice(np.ones(shape))
    structure_tensor = draw_structure_tensor(shape, rng)
    face_mm = lattice.cell_mm * np.indices(lattice.shape)
    expected = np.float32([*(0.01 * face_mm + np.reshape([0.3, -0.2, 0.1], (3, 1, 1, 1))).ravel(), 0.03])
    force = lattice.compute_data_force(structure_tensor, expected)
    actual = lattice.solve_parameters(structure_tensor, force, lattice.make_zero_parameters(), 300)
    interior = (slice(None), *[slice(4, -4)] * 3)
    expected_displacement = lattice.interpolate_displacement(expected)[interior]
    np.testing.assert_allclose(lattice.interpolate_displacement(actual)[interior], expected_displacement, atol=0.002)
    np.testing.assert_allclose(lattice.get_region_strains(actual), 0.03, rtol=0.02)


@settings(max_examples=10)
@given(st.tuples(*[st.integers(4, 7)] * 3), st.integers(0, 1000))
def test_response_to_forces_is_symmetric_and_positive(cell_shape, seed):
    rng = np.random.default_rng(seed)
    shape = tuple(2 * length for length in cell_shape)
    lattice = build_lattice(rng.random(shape))
    structure_tensor = draw_structure_tensor(shape, rng)
    forces = rng.standard_normal((2, 3, *cell_shape), np.float32)
    interior_forces = np.pad(forces[..., 1:-1, 1:-1, 1:-1], [(0, 0), (0, 0), (1, 1), (1, 1), (1, 1)])
    identity = np.broadcast_to(np.float32([1, 0, 0, 1, 0, 1]).reshape(6, 1, 1, 1), structure_tensor.shape)
    solutions = [lattice.solve_parameters(structure_tensor, f, lattice.make_zero_parameters(), 2000) for f in forces]
    displacements = [lattice.compute_data_force(identity, solution).ravel() for solution in solutions]
    work = interior_forces.reshape(2, -1) @ np.transpose(displacements)
    np.testing.assert_allclose(work, work.T, atol=1e-3 * work.max())
    assert np.linalg.eigvalsh(work).min() > 0
