"""Local affine transforms from the template to the scan, which are less noisy than the warp's fine detail."""

import numpy as np

from bids_app.core.atlases import pack
from bids_app.core.imaging.affine import AFFINE_GENERATORS, PointSamples, fit_affine
from bids_app.core.imaging.filters import apply_ramp, smooth_volume
from bids_app.core.imaging.sampling import sample_volume
from bids_app.core.imaging.volume import Volume, apply_affine
from bids_app.core.imaging.warp import Warp
from bids_app.participant.anat.tissues import TEMPLATE_TISSUE_MODEL, TissueModel

_STANDARD_OFFSETS = np.random.default_rng(0).standard_normal((3, 8000), np.float32)
_SMOOTHING_MM = 0.7
_MAX_REFINEMENT_MM = 2.5  # root mean square; a larger displacement from the warp is a failed registration


def _make_patch_points(centre: tuple[float, float, float], sigmas_mm: tuple[float, float, float]) -> np.ndarray:
    return np.array(centre, np.float32)[:, None] + np.array(sigmas_mm, np.float32)[:, None] * _STANDARD_OFFSETS


def linearise_warp(warp: Warp, centre: tuple[float, float, float], sigmas_mm: tuple[float, float, float]) -> np.ndarray:
    """Return the affine that best fits `warp` in a Gaussian window of `sigmas_mm` at the template point `centre`."""
    points = _make_patch_points(centre, sigmas_mm)
    matrix = np.eye(4)
    matrix[:3] = np.linalg.lstsq(np.vstack([points, np.ones(points.shape[1])]).T, warp.map_forward(points).T)[0].T
    return matrix


def _crop_and_normalise(image: Volume, model: TissueModel, points: np.ndarray) -> Volume:
    """Crop `image` around `points`, and clip it at white matter, to suppress arteries and their flow artefacts."""
    cropped = image.crop(image.grid.compute_bounding_box(points, 4))
    return smooth_volume(cropped.with_data(apply_ramp(cropped.data, model.csf, model.white)), _SMOOTHING_MM)


def refine_local_affine(
    image: Volume,
    model: TissueModel,
    initial_matrix: np.ndarray,
    centre: tuple[float, float, float],
    sigmas_mm: tuple[float, float, float],
    family: np.ndarray = AFFINE_GENERATORS,
) -> np.ndarray:
    """Register the template to `image` in a Gaussian window, by the transforms that `family` generates.

    Return the affine from the template to the scan, or `initial_matrix` if the registration fails.
    """
    points = _make_patch_points(centre, sigmas_mm)
    scan_points = apply_affine(initial_matrix, points)
    template = _crop_and_normalise(pack.load_t1w_template(), TEMPLATE_TISSUE_MODEL, points)
    matrix = fit_affine(
        PointSamples(points, sample_volume(template, points)),
        _crop_and_normalise(image, model, scan_points),
        initial_matrix,
        family,
    ).matrix
    displacement_mm = np.sqrt(((apply_affine(matrix, points) - scan_points) ** 2).sum(0).mean())
    return matrix if displacement_mm < _MAX_REFINEMENT_MM else initial_matrix


def fit_local_affine(
    image: Volume,
    model: TissueModel,
    warp: Warp,
    centre: tuple[float, float, float],
    sigmas_mm: tuple[float, float, float],
) -> np.ndarray:
    """Return the result of `refine_local_affine`, starting from that of `linearise_warp`."""
    return refine_local_affine(image, model, linearise_warp(warp, centre, sigmas_mm), centre, sigmas_mm)
