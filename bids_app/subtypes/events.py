"""The events of the z-score model, and the trajectories that an order of them predicts.

Scores are in control SDs, signed so that disease raises them. An order holds one biomarker index for each position: a
biomarker reaches z = 1 at its first occurrence, z = 2 at its second and z = 3 at its third. Every permutation of an
order therefore keeps each biomarker's events in sequence.
"""

from dataclasses import dataclass

import numpy as np

from bids_app.core.runtime.kernels import kernel

Z_LEVEL_COUNT = 3
_MAX_Z_SCORES = (2.0, 3.0, 5.0)  # the end point of a trajectory whose last event is at z = 1, 2 or 3
MIN_EVENT_PREVALENCE = 0.05  # fraction of the patients; the position of a rarer event cannot be estimated


@kernel
def find_trajectory_knots(order: np.ndarray, biomarker_count: int) -> np.ndarray:
    """Return (biomarker, knot): 0, the 1-based positions of the biomarker's events, then `len(order) + 1`."""
    knots = np.full((biomarker_count, Z_LEVEL_COUNT + 2), len(order) + 1)
    event_counts = np.zeros(biomarker_count, np.int64)
    for biomarker in range(biomarker_count):
        knots[biomarker, 0] = 0
    for position in range(len(order)):
        event_counts[order[position]] += 1
        knots[order[position], event_counts[order[position]]] = position + 1
    return knots


@kernel
def fill_trajectory_segment(trajectory: np.ndarray, start: int, stop: int, level: int, max_z_score: float) -> None:
    """Fill `trajectory[start:stop]` with a line from `level` to `level + 1`, or to `max_z_score` in the last segment.

    The line is evaluated at the midpoint of each stage.
    """
    increase = max_z_score - level if stop == len(trajectory) else 1.0
    slope = increase / (stop - start)
    for stage in range(start, stop):
        trajectory[stage] = level + slope * (stage - start + 0.5)


@kernel
def _compute_order_trajectories(order: np.ndarray, max_z_scores: np.ndarray) -> np.ndarray:
    """Return (biomarker, stage): the expected z-scores under one order."""
    knots = find_trajectory_knots(order, len(max_z_scores))
    trajectories = np.empty((len(max_z_scores), len(order) + 1))
    for biomarker in range(len(max_z_scores)):
        for level in range(Z_LEVEL_COUNT + 1):
            start = knots[biomarker, level]
            stop = knots[biomarker, level + 1]
            if start < stop:
                fill_trajectory_segment(trajectories[biomarker], start, stop, level, max_z_scores[biomarker])
    return trajectories


@dataclass(frozen=True, eq=False)
class ZScoreEvents:
    """The events of all biomarkers, indexed by biomarker and then by z threshold."""

    level_counts: np.ndarray  # (biomarker,): the number of events, which is also the z threshold of the last
    max_z_scores: np.ndarray  # (biomarker,): the z-score at which the trajectory ends

    @classmethod
    def from_scores(cls, scores: np.ndarray) -> ZScoreEvents:
        """Define an event at z = 1, and at each higher threshold that `MIN_EVENT_PREVALENCE` of `scores` reach."""
        upper_quantiles = np.nanquantile(scores, 1 - MIN_EVENT_PREVALENCE, axis=0)
        level_counts = np.clip(np.floor(upper_quantiles), 1, Z_LEVEL_COUNT).astype(np.int64)
        return cls(level_counts, np.array(_MAX_Z_SCORES)[level_counts - 1])

    @property
    def biomarker_indices(self) -> np.ndarray:
        """The biomarker of each event."""
        return np.repeat(np.arange(len(self.level_counts)), self.level_counts)

    @property
    def z_thresholds(self) -> np.ndarray:
        """The z-score of each event."""
        return np.concatenate([np.arange(1, count + 1) for count in self.level_counts])

    def compute_trajectories(self, orders: np.ndarray) -> np.ndarray:
        """Return (biomarker, state): the expected z-scores under `orders`, which is (subtype, position).

        A state is a pair of a subtype and a stage, flattened so that the stage varies fastest.
        """
        return np.hstack(
            [_compute_order_trajectories(order, self.max_z_scores) for order in np.array(orders, np.int64)]
        )

    def order_by_frequency(self, scores: np.ndarray) -> np.ndarray:
        """Return the order that sorts the events by decreasing prevalence in `scores`."""
        values = scores[:, self.biomarker_indices]
        prevalence = (values > self.z_thresholds).sum(0) / np.maximum(np.isfinite(values).sum(0), 1)
        return self.biomarker_indices[np.argsort(-prevalence, kind="stable")]

    def compute_mean_order(self, orders: np.ndarray) -> np.ndarray:
        """Sort the events by their mean position over the first axis of `orders`."""
        return self.biomarker_indices[np.argsort(compute_event_positions(orders).mean(0), axis=-1, kind="stable")]


def compute_event_positions(orders: np.ndarray) -> np.ndarray:
    """Return the 0-based position of each event along the last axis of `orders`."""
    return np.argsort(orders, axis=-1, kind="stable")
