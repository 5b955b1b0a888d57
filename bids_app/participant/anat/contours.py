"""Tracing of a smooth border near an initial plane curve, and the rasterisation of a closed outline.

Curves have shape (2, point), and run clockwise around the structure if the first axis points right and the second up.
"""

import numpy as np
from scipy import interpolate, ndimage

OFFSET_STEP_MM = 0.1
OFFSETS_MM = np.arange(-45, 46) * OFFSET_STEP_MM  # of the candidate borders, along the outward normal
_POINT_SPACING_MM = 0.5
_OFFSET_CHANGE_STD_MM = 0.12  # between adjacent points


def interpolate_curve(knots: np.ndarray) -> np.ndarray:
    """Return points about `_POINT_SPACING_MM` apart on the cubic spline through `knots`."""
    arc_lengths = np.cumulative_sum(np.linalg.norm(np.diff(knots), axis=0), include_initial=True)
    positions = np.linspace(0, arc_lengths[-1], round(arc_lengths[-1] / _POINT_SPACING_MM) + 1)
    return interpolate.CubicSpline(arc_lengths, knots, axis=1)(positions)


def compute_normals(curve: np.ndarray) -> np.ndarray:
    """Return the outward unit normals of `curve`, smoothed so that adjacent search lines do not cross."""
    tangents = ndimage.gaussian_filter1d(np.gradient(curve, axis=1), 1.5 / _POINT_SPACING_MM, mode="nearest")
    return np.stack([-tangents[1], tangents[0]]) / np.linalg.norm(tangents, axis=0)


def estimate_offsets(log_likelihoods: np.ndarray) -> np.ndarray:
    """Return the posterior mean offset of each point, given `log_likelihoods` of shape (point, `OFFSETS_MM`).

    The offsets form a Gaussian random walk, solved by the forward-backward algorithm. Unlike the most probable path,
    the mean is a continuous function of the image.
    """
    likelihoods = np.exp(log_likelihoods - log_likelihoods.max(1, keepdims=True)) + 1e-30
    transitions = np.exp(-0.5 * (np.subtract.outer(OFFSETS_MM, OFFSETS_MM) / _OFFSET_CHANGE_STD_MM) ** 2)

    def propagate_messages(rows: np.ndarray) -> np.ndarray:
        messages = np.ones_like(rows)
        for index in range(1, len(rows)):
            message = transitions @ (messages[index - 1] * rows[index - 1])
            messages[index] = message / message.sum()
        return messages

    posteriors = likelihoods * propagate_messages(likelihoods) * propagate_messages(likelihoods[::-1])[::-1]
    return posteriors @ OFFSETS_MM / posteriors.sum(1)


def rasterise_outline(outline: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Return the pixels whose centres a closed `outline`, in pixel coordinates, encircles clockwise."""
    start = outline[:, :, None]
    end = np.roll(start, -1, axis=1)
    rows = np.arange(shape[0])
    directions = (end[0] > rows).astype(int) - (start[0] > rows)
    segments, crossed_rows = np.nonzero(directions)
    (start_rows, start_columns), (end_rows, end_columns) = start[:, segments, 0], end[:, segments, 0]
    columns = start_columns + (crossed_rows - start_rows) * (end_columns - start_columns) / (end_rows - start_rows)
    winding_changes = np.zeros((shape[0], shape[1] + 1), int)
    np.subtract.at(
        winding_changes,
        (crossed_rows, np.ceil(columns).astype(int).clip(0, shape[1])),
        directions[segments, crossed_rows],
    )
    return winding_changes.cumsum(1)[:, :-1] > 0
