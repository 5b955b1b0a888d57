"""A z-score model that is small enough to enumerate, with a reference implementation of its trajectories."""

from itertools import permutations

import numpy as np

from bids_app.subtypes.events import ZScoreEvents

EVENTS = ZScoreEvents(np.array([3, 1, 2]), np.array([5.0, 2.0, 3.0]))
COVARIANCE = np.array([[1.0, 0.4, 0.2], [0.4, 1.3, -0.1], [0.2, -0.1, 0.8]])
ALL_ORDERS = np.array(sorted(set(permutations(EVENTS.biomarker_indices))))


def compute_reference_trajectories(order):
    """Return (biomarker, stage): the expected z-scores of `EVENTS` under `order`, by linear interpolation."""
    trajectories = []
    for biomarker, max_z_score in enumerate(EVENTS.max_z_scores):
        knots = [0, *np.flatnonzero(order == biomarker) + 1, len(order) + 1]
        boundary_values = np.interp(np.arange(len(order) + 2), knots, [*range(len(knots) - 1), max_z_score])
        trajectories.append((boundary_values[:-1] + boundary_values[1:]) / 2)
    return np.array(trajectories)
