"""Anatomical landmarks and boundaries in template space, in mm."""

import numpy as np

# Midsagittal, as (y, z). The first three are from the raters of Lau et al. (2019); the rest are model-labelled.
BRAINSTEM_LANDMARKS = {
    "upper_notch": (-23.1, -21.5),  # between midbrain and pons
    "tectum_lower_edge": (-37.3, -10.9),
    "fossa_top": (-14.8, -11.3),  # in line with the mammillary bodies and the next, and on the midbrain itself
    "tectum_upper_edge": (-28.5, -2.5),
    "lower_notch": (-32.5, -47.5),  # between pons and medulla
}
FORAMEN_MAGNUM_Z_MM = -70
INFERIOR_COLLICULUS_MIN_Z_MM = -15.0  # model-labelled, 4 mm from the midline


def compute_height_above_plane(points: np.ndarray, origin: np.ndarray, direction: np.ndarray) -> np.ndarray:
    """Return the signed distance of `points` from a plane parallel to x. `origin` and `direction` are (y, z)."""
    origin_y, origin_z = origin.tolist()
    direction_y, direction_z = (direction / np.linalg.norm(direction)).tolist()
    return (points[2] - origin_z) * direction_y - (points[1] - origin_y) * direction_z


def compute_height_above_notch(points: np.ndarray, notch: np.ndarray, tectum: np.ndarray) -> np.ndarray:
    """Return the height above Oba's first line, which continues horizontally from `notch` to spare the ventral pons."""
    return np.minimum(
        compute_height_above_plane(points, notch, notch - tectum),
        compute_height_above_plane(points, notch, np.array([1.0, 0.0])),
    )


def is_in_cranial_vault(points: np.ndarray) -> np.ndarray:
    """Test which `points` lie above the eyes and ears, where the skull is a simple layer that defacing spares."""
    return points[2] > np.interp(points[1], (-70, 30), (-15, 15))


def is_under_calvaria(points: np.ndarray) -> np.ndarray:
    """Test which `points` of the intracranial surface lie under the calvaria, rather than on the skull base."""
    return points[2] > np.interp(points[1], (-65, -35, 5, 30, 50), (-54, -24, -26, -8, -4))
