"""Random head poses, bias fields and noise for simulated scans."""

import numpy as np

from bids_app.core.imaging.affine import make_rotation
from bids_app.core.imaging.volume import Grid, make_translation

_HEAD_RADIUS_MM = 80


def draw_random_pose(
    rng: np.random.Generator, rotation_degrees: float, translation_mm: float, centre: np.ndarray
) -> np.ndarray:
    """Return a 4x4 rigid transform: a rotation about `centre` and a translation, of fixed size and random direction."""
    axis, direction = (vector / np.linalg.norm(vector) for vector in rng.standard_normal((2, 3)))
    return make_translation(translation_mm * direction) @ make_rotation(rotation_degrees * axis, centre)


def simulate_bias_field(grid: Grid, rng: np.random.Generator, strength: float) -> np.ndarray:
    """Return a multiplicative field whose logarithm is a random quadratic, with an SD of about `strength` in a head."""
    points = grid.compute_points()
    points = (points - points.mean((1, 2, 3), keepdims=True)) / _HEAD_RADIUS_MM
    linear = rng.normal(0, strength, 3).astype("f4")
    quadratic = rng.normal(0, strength / 2, (3, 3)).astype("f4")
    return np.exp(np.tensordot(linear, points, 1) + (np.tensordot(quadratic, points, 1) * points).sum(0))


def add_rician_noise(signal: np.ndarray, sigma: float, rng: np.random.Generator) -> np.ndarray:
    """Return the magnitude of `signal` plus complex Gaussian noise with an SD of `sigma` in each component."""
    real, imaginary = rng.standard_normal((2, *signal.shape), np.float32) * np.float32(sigma)
    return np.sqrt(np.square(signal + real) + np.square(imaginary))  # several times faster than np.hypot
