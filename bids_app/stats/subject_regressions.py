"""Longitudinal data, and each participant's regression on time: the sufficient statistics of a linear mixed model."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property

import numpy as np
from scipy import sparse

_MIN_TIME_SUM_OF_SQUARES = 1e-12  # below it, the visits count as simultaneous


@dataclass(frozen=True, eq=False)
class LongitudinalData:
    """Measures taken at the same visits. Each array except `has_level` has one row per visit."""

    years: np.ndarray
    values: np.ndarray  # (visit, measure); NaN is missing
    participant_indices: np.ndarray  # consecutive, from 0
    scanner_segments: np.ndarray  # a participant's visits are comparable only within one segment
    has_level: np.ndarray  # (measure,); false if only differences between visits are meaningful

    @cached_property
    def regressions(self) -> SubjectRegressions:
        regressions = SubjectRegressions.from_visits(
            self.years, self.values, self.participant_indices, self.scanner_segments
        )
        return replace(regressions, observation_count=regressions.observation_count * self.has_level)

    def fit_composite_regressions(self, weights: np.ndarray) -> SubjectRegressions:
        """Return the regressions of the sum of the measures under `weights`, omitting visits that lack a component."""
        columns = np.flatnonzero(weights)
        composite = (
            self.values[:, columns] @ weights[columns, None] if columns.size else np.full((len(self.years), 1), np.nan)
        )
        return replace(self, values=composite, has_level=self.has_level[columns].all(keepdims=True)).regressions


def divide_or_zero(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    """Return `numerator / denominator`, or 0 where `denominator` is 0, as for the mean of an empty set."""
    return numerator / np.where(denominator == 0, np.inf, denominator)


def _build_summation_matrix(groups: np.ndarray, group_count: int) -> sparse.csr_array:
    """Return the (group, row) matrix that sums the rows of each of `groups`."""
    return sparse.csr_array((np.ones(len(groups)), (groups, np.arange(len(groups)))), (group_count, len(groups)))


@dataclass(frozen=True, eq=False)
class SubjectRegressions:
    """Least-squares fits on time. Each array is (participant, measure), with 0 where there are too few values."""

    slope: np.ndarray
    time_sum_of_squares: np.ndarray  # about the mean time; the slope's variance is the residual variance over this
    residual_sum_of_squares: np.ndarray
    difference_count: np.ndarray  # independent differences between the participant's values
    mean_value: np.ndarray
    mean_time: np.ndarray
    observation_count: np.ndarray  # values in the two means; 0 where only change is known, and no level

    @classmethod
    def from_visits(
        cls,
        times: np.ndarray,
        values: np.ndarray,
        participant_indices: np.ndarray,
        scanner_segments: np.ndarray | None = None,
    ) -> SubjectRegressions:
        """Regress each participant's `values` on `times`.

        Parameters
        ----------
        times : ndarray of shape (visit_count,)
        values : ndarray of shape (visit_count, measure_count)
            NaN is missing.
        participant_indices : ndarray of shape (visit_count,)
            Consecutive, from 0.
        scanner_segments : ndarray of shape (visit_count,), optional
            A participant's segments share a slope but have separate intercepts, as after a change of scanner. The
            participant's level is that of their lowest-numbered segment.
        """
        keys = np.column_stack(
            [participant_indices, participant_indices if scanner_segments is None else scanner_segments]
        )
        keys, segment_indices = np.unique(keys, axis=0, return_inverse=True)
        segment_summation = _build_summation_matrix(segment_indices, len(keys))
        participant_summation = _build_summation_matrix(participant_indices, participant_indices.max() + 1)
        is_observed = np.isfinite(values)
        counts = segment_summation @ is_observed.astype(float)
        x = times[:, None] * is_observed
        y = np.where(is_observed, values, 0)
        mean_time = divide_or_zero(segment_summation @ x, counts)
        mean_value = divide_or_zero(segment_summation @ y, counts)
        x = (x - mean_time[segment_indices]) * is_observed
        y = (y - mean_value[segment_indices]) * is_observed

        time_squares = participant_summation @ x**2
        time_squares[time_squares < _MIN_TIME_SUM_OF_SQUARES] = 0
        slope = divide_or_zero(participant_summation @ (x * y), time_squares)
        residual_squares = participant_summation @ (y - slope[participant_indices] * x) ** 2
        difference_count = _build_summation_matrix(keys[:, 0], len(slope)) @ np.maximum(counts - 1, 0)
        first_segments = np.unique(keys[:, 0], return_index=True)[1]
        return cls(
            slope,
            time_squares,
            residual_squares,
            difference_count,
            mean_value[first_segments],
            mean_time[first_segments],
            counts[first_segments],
        )

    @classmethod
    def concatenate(cls, parts: Sequence[SubjectRegressions], axis: int) -> SubjectRegressions:
        return cls(*(np.concatenate([getattr(part, field.name) for part in parts], axis) for field in fields(cls)))

    def __getitem__(self, key: object) -> SubjectRegressions:
        return SubjectRegressions(*(getattr(self, field.name)[key] for field in fields(self)))

    @property
    def slope_count(self) -> np.ndarray:
        """The number of participants with a slope, for each measure."""
        return np.count_nonzero(self.time_sum_of_squares, axis=0)

    @property
    def mean_time_sum_of_squares(self) -> np.ndarray:
        """The mean of `time_sum_of_squares` over the participants with a slope, for each measure."""
        return divide_or_zero(self.time_sum_of_squares.sum(0), self.slope_count)

    def compute_slope_weights(self, slope_ratio: np.ndarray) -> np.ndarray:
        """Return each slope's precision relative to a visit's. `slope_ratio` is true-slope over residual variance."""
        return self.time_sum_of_squares / (1 + slope_ratio * self.time_sum_of_squares)
