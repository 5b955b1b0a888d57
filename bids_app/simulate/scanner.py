"""Simulated acquisition of raw T1w and diffusion images of a `SimulatedHead`."""

from dataclasses import dataclass
from functools import cache

import numpy as np

from bids_app.core.atlases import pack
from bids_app.core.imaging.filters import apply_ramp, smooth_to_resolution, smooth_volume
from bids_app.core.imaging.sampling import resample_volume, sample_volume
from bids_app.core.imaging.volume import Grid, Volume, apply_affine
from bids_app.participant.anat.tissues import TEMPLATE_TISSUE_MODEL
from bids_app.participant.dwi.gradients import GradientTable
from bids_app.participant.dwi.series import DwiSeries, PhaseEncoding
from bids_app.simulate.anatomy import SimulatedHead, load_template_tissue_fractions
from bids_app.simulate.artefacts import add_rician_noise, draw_random_pose, simulate_bias_field

ANTERIOR = np.array([0.0, 1.0, 0.0])
_B0_SIGNALS = np.array([2.6, 1.35, 1.0], np.float32)  # of CSF, grey matter and white matter
_DIFFUSIVITIES = np.array([3.0e-3, 0.8e-3, 0.72e-3], np.float32)  # of the same tissues, in mm²/s
_WHITE_MATTER_INTENSITY = 400  # in the stored integers
_BIAS_STRENGTH = 0.08
_MAX_FA = 0.9
# The world axis that each tract mainly follows. It determines the direction within a sheet, where FA is constant.
_TRACTS_BY_AXIS = {
    0: ("genu", "body_of", "splenium", "pontine"),
    1: ("cingulum", "superior_longitudinal", "sagittal", "posterior_thalamic", "anterior_limb", "middle_cerebellar"),
    2: ("corticospinal", "cerebral_peduncle", "posterior_limb", "superior_corona", "medial_lemniscus"),
}


@cache
def compute_fibre_dyads() -> Volume:
    """Return the outer product of the fibre direction with itself, as nine channels in template space at 2 mm.

    Unlike a direction, whose sign is arbitrary, a dyad can be interpolated. The direction is the minor eigenvector of
    the FA template's structure tensor: it follows the tracts, but is not a measured tensor field.
    """
    fa = resample_volume(pack.load_fa_template(), pack.load_fa_template().grid.with_spacing(2))
    gradient = np.array(np.gradient(fa.data))
    structure_tensor = smooth_volume(fa.with_data((gradient[:, None] * gradient).reshape(9, *fa.data.shape)), 2.5).data
    structure_tensor /= structure_tensor[::4].sum(0) + 1e-9  # channels 0, 4 and 8 are the diagonal
    for axis, tracts in _TRACTS_BY_AXIS.items():
        tract_mask = resample_volume(pack.load_atlas("JHU").make_mask(*tracts), fa.grid)
        structure_tensor[4 * axis] -= 0.3 * smooth_volume(tract_mask, 2).data
    brain_mask = smooth_volume(fa, 2).data > 0
    directions = np.zeros((3, *fa.data.shape), np.float32)
    directions[:, brain_mask] = np.linalg.eigh(structure_tensor[:, brain_mask].T.reshape(-1, 3, 3))[1][:, :, 0].T
    return fa.with_data((directions[:, None] * directions).reshape(9, *fa.data.shape))


def simulate_t1w(head: SimulatedHead, rng: np.random.Generator, voxel_mm: float = 1.25, snr: float = 30) -> Volume:
    """Return a T1w image of `head` with a bias field and Rician noise. `snr` is that of white matter."""
    grid = Grid.from_bounds((-92, -112, -88), (92, 112, 102), voxel_mm)
    template = smooth_to_resolution(pack.load_head_template(), voxel_mm)
    template_points = head.map_to_template(grid.compute_points())
    intensity = sample_volume(template, template_points, extend_edges=True)
    tissue_change = head.tissue_density.with_data(head.tissue_density.data - 1)
    intensity += (intensity - TEMPLATE_TISSUE_MODEL.csf) * sample_volume(tissue_change, template_points)
    signal = intensity / TEMPLATE_TISSUE_MODEL.white
    noisy_signal = add_rician_noise(signal * simulate_bias_field(grid, rng, _BIAS_STRENGTH), 1 / snr, rng)
    return Volume(_WHITE_MATTER_INTENSITY * noisy_signal, grid.affine)


@dataclass(frozen=True)
class DwiProtocol:
    """A single-shell acquisition with axial slices and anterior-to-posterior phase encoding."""

    voxel_mm: float = 2.5
    field_of_view_mm: tuple[float, float, float] = (180, 210, 170)
    direction_count: int = 30
    bval: float = 1000  # s/mm²
    snr: float = 25  # of white matter at b=0

    def draw_gradients(self, rng: np.random.Generator) -> GradientTable:
        """Return one b=0, then a Fibonacci lattice of directions on a hemisphere, in random order and sign."""
        steps = np.arange(self.direction_count) + 0.5
        z = steps / self.direction_count
        azimuth = np.pi * (1 + 5**0.5) * steps
        vectors = np.column_stack([np.sqrt(1 - z * z) * np.cos(azimuth), np.sqrt(1 - z * z) * np.sin(azimuth), z])
        vectors = rng.permutation(vectors) * rng.choice([-1, 1], (self.direction_count, 1))
        return GradientTable(np.array([0.0] + [self.bval] * self.direction_count), np.vstack([np.zeros(3), vectors]))

    def make_grid(self, voxel_mm: float) -> Grid:
        """Return a grid with a spacing of `voxel_mm` that covers the field of view, centred on the origin."""
        half_extent = (np.array(self.field_of_view_mm) - self.voxel_mm) / 2
        return Grid.from_bounds(tuple(-half_extent), tuple(half_extent), voxel_mm)


def draw_random_walk_poses(rng: np.random.Generator, volume_count: int, step_mm: float) -> np.ndarray:
    """Return (volume, 4, 4): a random walk of rigid poses from the identity, with steps of about `step_mm`."""
    poses = [np.eye(4)]
    for step_size in rng.exponential(step_mm / 1.3, volume_count - 1):
        poses.append(draw_random_pose(rng, step_size, step_size, np.zeros(3)) @ poses[-1])
    return np.array(poses)


def simulate_eddy_currents(gradients: GradientTable, strength: float) -> np.ndarray:
    """Return (volume, 4, 4): a scaling and shear along the phase-encoding axis, of `strength` times the gradient."""
    distortions = np.tile(np.eye(4), (len(gradients), 1, 1))
    distortions[:, 1, :3] += strength * gradients.vectors
    return distortions


def simulate_dwi(
    head: SimulatedHead,
    protocol: DwiProtocol,
    gradients: GradientTable,
    poses: np.ndarray,
    rng: np.random.Generator,
    eddy_strength: float = 0,
) -> DwiSeries:
    """Simulate a diffusion series with a tissue and a CSF compartment, a bias field and Rician noise.

    Parameters
    ----------
    head : SimulatedHead
    protocol : DwiProtocol
    gradients : GradientTable
        Directions are in scanner coordinates.
    poses : ndarray of shape (volume, 4, 4)
        Rigid motion of the head for each volume, in scanner mm.
    rng : numpy.random.Generator
    eddy_strength : float
        The `strength` of `simulate_eddy_currents`.
    """
    grid = protocol.make_grid(protocol.voxel_mm)
    fine_grid = protocol.make_grid(0.65 * protocol.voxel_mm)
    template_points = head.map_to_template(fine_grid.compute_points())
    tissue_fractions = sample_volume(load_template_tissue_fractions(), template_points)
    brain_mask = tissue_fractions.sum(0) > 0.01
    b0_signals = tissue_fractions[:, brain_mask] * _B0_SIGNALS[:, None]
    template_points = template_points[:, brain_mask]
    tissue_signal = b0_signals[1:].sum(0) + 1e-9
    md = _DIFFUSIVITIES[1:] @ b0_signals[1:] / tissue_signal
    fa_ratio = sample_volume(head.fa_ratio, template_points)
    template_fa = sample_volume(pack.load_fa_template(), template_points)
    fa = np.minimum(template_fa * apply_ramp(tissue_signal, 0.2, 0.8) * fa_ratio, _MAX_FA)
    md = md * (1.5 - 0.5 * fa_ratio)  # MD rises by half the fraction by which FA falls
    # The eigenvalues are `md * (1 + 2 * anisotropy)` along the fibre and `md * (1 - anisotropy)` across it.
    anisotropy = fa / np.sqrt(3 - 2 * fa**2)
    dyads = sample_volume(compute_fibre_dyads(), template_points)
    u, _, vt = np.linalg.svd(head.template_to_scanner[:3, :3])  # `u @ vt` is the rotation of the head

    bias_field = simulate_bias_field(grid, rng, _BIAS_STRENGTH)
    points = grid.compute_points()
    data = np.empty((len(gradients), *grid.shape), np.float32)
    signal = np.zeros(fine_grid.shape, np.float32)
    distortions = simulate_eddy_currents(gradients, eddy_strength)
    for index, (pose, distortion) in enumerate(zip(poses, distortions, strict=True)):
        bval = np.float32(gradients.bvals[index])
        direction = (gradients.vectors[index] @ pose[:3, :3] @ u @ vt).astype(np.float32)
        squared_cosine = np.outer(direction, direction).ravel() @ dyads
        signal[brain_mask] = tissue_signal * np.exp(-bval * md * (1 - anisotropy + 3 * anisotropy * squared_cosine))
        signal[brain_mask] += b0_signals[0] * np.exp(-bval * _DIFFUSIVITIES[0])
        transform = distortion @ pose
        acquired_signal = sample_volume(
            smooth_to_resolution(Volume(signal, fine_grid.affine), protocol.voxel_mm),
            apply_affine(np.linalg.inv(transform), points),
        )
        data[index] = add_rician_noise(acquired_signal * bias_field / np.linalg.det(transform), 1 / protocol.snr, rng)
    image = Volume(_WHITE_MATTER_INTENSITY * data, grid.affine)
    phase_encoding = PhaseEncoding(-ANTERIOR, is_sign_known=True, readout_time=0.04)
    return DwiSeries("simulated", image, gradients, grid, np.array([0, 0, 1.0]), phase_encoding)
