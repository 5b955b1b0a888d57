"""Registration of a simulated tensor field under a known deformation, for tests and benchmarks."""

import numpy as np

from bids_app.core.imaging.affine import make_rotation
from bids_app.core.imaging.sampling import sample_volume
from bids_app.core.imaging.template import StudyTemplate, TemplateSubject
from bids_app.core.imaging.volume import Volume
from bids_app.core.imaging.warp import (
    Warp,
    compute_deviatoric_tensors,
    compute_local_rotations,
    compute_principal_directions,
    reorient_tensors,
)
from bids_app.participant.dwi.template import DWI_TEMPLATE_LEVELS, make_tensor_subject
from bids_app.simulate.deform import draw_random_deformation
from simulators.tensors import simulate_template_tensors

_MIN_WHITE_MATTER_FA = 0.35


def _make_subject(tensors: Volume, warp: Warp, use_full_tensor: bool = True) -> TemplateSubject:
    deviatoric = compute_deviatoric_tensors(tensors.data)
    fa = np.sqrt((deviatoric**2).sum(0) + (deviatoric[[1, 2, 4]] ** 2).sum(0))
    md = tensors.data[[0, 3, 5]].mean(0)
    return make_tensor_subject(tensors.with_data(fa), md, md > 4e-4, tensors.data if use_full_tensor else None, warp)


def _resample_tensors(tensors: Volume, warp: Warp, points: np.ndarray) -> np.ndarray:
    return reorient_tensors(sample_volume(tensors, warp.map_forward(points)), compute_local_rotations(warp, points))


def measure_direction_errors(seed: int) -> dict[str, float]:
    """Deform the simulated tensors, register them back, and measure the error of their principal directions.

    The result is the mean angle in white matter, in degrees, for registration by `FA` and by the full `tensor`.
    """
    rng = np.random.default_rng(seed)
    ground_truth = simulate_template_tensors()
    grid = ground_truth.grid
    points = grid.compute_points()
    pose = make_rotation(rng.normal(0, 5, 3), np.zeros(3))
    displacement = sample_volume(draw_random_deformation(grid, rng, 2.5, 10), points, extend_edges=True)
    true_warp = Warp(Warp.from_mapped_points(grid, points + displacement, np.eye(4)).field, np.linalg.inv(pose))
    tensors = _resample_tensors(ground_truth, true_warp, points.reshape(3, -1)).reshape(ground_truth.data.shape)
    moving = ground_truth.with_data(tensors + rng.normal(0, 3e-5, tensors.shape).astype(np.float32) * (tensors[0] > 0))

    template = StudyTemplate.from_subject(_make_subject(ground_truth, Warp.from_affine(np.eye(4))), grid)
    white_matter_mask = template.image.data[0] > _MIN_WHITE_MATTER_FA
    expected = compute_principal_directions(ground_truth.data[:, white_matter_mask])
    errors = {}
    for name, use_full_tensor in (("FA", False), ("tensor", True)):
        subject = _make_subject(moving, Warp.from_affine(pose), use_full_tensor)
        warp = template.register_subject(subject, DWI_TEMPLATE_LEVELS)
        actual = compute_principal_directions(_resample_tensors(moving, warp, points[:, white_matter_mask]))
        cosines = np.abs((actual * expected).sum(0))
        errors[name] = float(np.degrees(np.arccos(np.minimum(cosines, 1))).mean())
    return errors
