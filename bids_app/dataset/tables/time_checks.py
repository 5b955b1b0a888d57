"""The plausibility check of the intervals between visits, which is the same for every source of times."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from itertools import pairwise
from statistics import median

import numpy as np

from bids_app.dataset.tables.cells import DAYS_PER_YEAR
from bids_app.dataset.tables.timeline import (
    DAYS_FROM_BASELINE_COLUMN,
    TimeSource,
    contradicts_label_order,
    merge_same_day_times,
    to_day_number,
)

type YearsByParticipant = Mapping[str, Mapping[str, float]]  # by participant id and session id

# A 12-week trial is longer. Visit numbers, years, and up to 69 months in a column of days are shorter.
MIN_FOLLOW_UP_DAYS = 70
_MAX_MISREAD_MONTHS_YEARS = 0.5  # 15 years of follow-up, if its months are read as days
_MAX_MISREAD_MONTHS_GAP = 26  # visits every two years, with some delay; visits every four weeks are further apart
_MAX_FOLLOW_UP_YEARS = 30  # the placeholder 1970-01-01 is further than this from any date since 2000
_MIN_OUTLIER_GAP_YEARS = 10
_MIN_OUTLIER_GAP_RATIO = 5  # to the median follow-up

_AGE_TOLERANCE_YEARS = 0.5  # beyond rounding, since an age may be that of a clinical visit near the scan
_CAPPED_AGE = 89  # de-identification replaces higher ages by this or by 90
_MAX_AGE_SPAN_RATIO = 1.5  # of the total follow-up by the ages to that by another source
_MAX_CONSTANT_AGE_FRACTION = 0.2  # rates from the other participants' rounded ages are too low by about as much
_MIN_PATTERN_PARTICIPANTS = 3  # for a defect to be attributed to a whole column
_MIN_BINNING_PARTICIPANTS = 10  # for the spacing of the ages to show that they are binned


class TimeDefect(Enum):
    """The reason why one source does not give a participant's times."""

    TOO_LONG = auto()
    TOO_SHORT = auto()  # for yearly rates; the times may be true, and still give the order
    CONTRADICTS_AGES = auto()
    MISTYPED_AGE = auto()
    COARSE_AGES = auto()


def _compute_span(times: Iterable[float]) -> float:
    """Return the range of `times`, or 0 if there are none."""
    values = list(times)
    return max(values, default=0) - min(values, default=0)


def is_too_short(follow_up_years: float) -> bool:
    """Return whether `follow_up_years` is less than `MIN_FOLLOW_UP_DAYS`."""
    return round(follow_up_years * DAYS_PER_YEAR) < MIN_FOLLOW_UP_DAYS


def are_whole_years(ages: Collection[float]) -> bool:
    """Return whether most `ages` are integers."""
    return 2 * sum(age % 1 == 0 for age in ages) > len(ages)


def find_long_follow_ups(source: TimeSource, years: YearsByParticipant) -> set[str]:
    """Return the participants with an interval that is impossible, or far longer than the typical follow-up."""
    spans = [span for times in years.values() if not is_too_short(span := _compute_span(times.values()))]
    max_gap = max(_MIN_OUTLIER_GAP_YEARS, _MIN_OUTLIER_GAP_RATIO * median(spans or [0]))
    origin = [0.0] if source.column_name == DAYS_FROM_BASELINE_COLUMN else []
    return {
        participant_id
        for participant_id, times in years.items()
        if _compute_span([*origin, *times.values()]) > _MAX_FOLLOW_UP_YEARS
        or any(later - earlier > max_gap for earlier, later in pairwise(sorted(times.values())))
    }


def find_short_follow_ups(years: YearsByParticipant) -> set[str]:
    """Return the participants whose visits, of which each has several in `years`, are too close for a yearly rate.

    Visits on one day are accepted as repeats if others have a longer follow-up, unless that day is a placeholder.
    """
    days = {name: list(map(to_day_number, times.values())) for name, times in years.items()}
    spans = {name: _compute_span(values) / DAYS_PER_YEAR for name, values in days.items()}
    if spans and max(spans.values()) < _MAX_MISREAD_MONTHS_YEARS:
        gaps = [later - earlier for values in days.values() for earlier, later in pairwise(sorted(set(values)))]
        if is_too_short(median(spans.values())) or median(gaps) <= _MAX_MISREAD_MONTHS_GAP:
            return set(spans)
    day_counts = Counter(days[name][0] for name, span in spans.items() if span == 0)
    return {
        name
        for name, span in spans.items()
        if is_too_short(span) and (span > 0 or day_counts[days[name][0]] >= _MIN_PATTERN_PARTICIPANTS)
    }


@dataclass(frozen=True, eq=False)
class ReferenceAges:
    """The ages at the participants' sessions, against which the other sources are checked."""

    ages: YearsByParticipant  # of the participants who have several
    resolution_years: float  # 1 for whole years, more for bins, and less for decimals

    @classmethod
    def from_ages(cls, ages: YearsByParticipant) -> ReferenceAges:
        all_ages = [age for session_ages in ages.values() for age in session_ages.values()]
        distinct_ages = np.unique(all_ages)
        resolution_years = float(are_whole_years(all_ages))
        if len(ages) >= _MIN_BINNING_PARTICIPANTS and len(distinct_ages) > 1:
            resolution_years = max(resolution_years, np.diff(distinct_ages).min())
        return cls(ages, resolution_years)

    def _compute_tolerance(self, ages: Collection[float]) -> float:
        """Return the largest error in years of an interval between one participant's `ages`."""
        return max(self.resolution_years, are_whole_years(ages)) + _AGE_TOLERANCE_YEARS

    def _pair_with_ages(self, participant_id: str, times: Mapping[str, float]) -> list[tuple[float, float]]:
        """Return the (time, age) of each session that has both and whose age is not capped, sorted."""
        ages = self.ages.get(participant_id, {})
        times = merge_same_day_times(times)
        return sorted((times[name], age) for name, age in ages.items() if name in times and age < _CAPPED_AGE)

    def _is_contradicted(self, pairs: list[tuple[float, float]]) -> bool:
        """Return whether the times in `pairs` disagree with their ages. Repeated ages may be copies."""
        first_times = {age: time for time, age in reversed(pairs)}
        return (
            _compute_span(first_times.values()) == 0
            or _compute_span(age - time for age, time in first_times.items()) > self._compute_tolerance(first_times)
            or any(later[1] < earlier[1] - _AGE_TOLERANCE_YEARS for earlier, later in pairwise(pairs))
        )

    def _has_excess_ageing(self, all_pairs: Iterable[list[tuple[float, float]]]) -> bool:
        """Return whether the ages in `all_pairs` increase by more in total than rounding can explain."""
        spans = [[_compute_span(values) for values in zip(*pairs, strict=True)] for pairs in all_pairs if pairs]
        total_years, total_ageing = np.reshape(spans, (-1, 2)).sum(0)
        step_years = max(self.resolution_years, 1)
        poisson_sd = np.sqrt(total_years * step_years)  # of the steps of rounded ages that fall within the intervals
        return total_ageing > _MAX_AGE_SPAN_RATIO * total_years + 3 * poisson_sd + 2 * step_years

    def find_contradictions(self, years: YearsByParticipant) -> tuple[set[str], set[str]]:
        """Compare `years`, in which each participant has several times, with the ages.

        Returns
        -------
        wrong_time_ids : set of str
            The participants whose times are rejected. If those of most short follow-ups are, or of most long ones,
            the rest of that kind are rejected too, since they come from the same column.
        wrong_age_ids : set of str
            The participants whose ages are the likelier error, since they contradict the order of the labels, or
            imply a longer follow-up than any that is confirmed.
        """
        pairs = {name: self._pair_with_ages(name, times) for name, times in years.items()}
        spans = {name: _compute_span(times.values()) for name, times in years.items()}
        comparable_ids = {name for name in years if len({age for _, age in pairs[name]}) > 1}
        contradicted_ids = {name for name in comparable_ids if self._is_contradicted(pairs[name])}
        short_ids = {name for name, span in spans.items() if is_too_short(span)}

        wrong_time_ids: set[str] = set()
        for stratum in (short_ids, years.keys() - short_ids):
            count = len(contradicted_ids & stratum)
            is_majority = count >= _MIN_PATTERN_PARTICIPANTS and 2 * count > len(comparable_ids & stratum)
            if is_majority or self._has_excess_ageing(pairs[name] for name in stratum - contradicted_ids):
                wrong_time_ids |= stratum

        confirmed_spans = [spans[name] for name in comparable_ids - contradicted_ids - wrong_time_ids]
        max_span = max(confirmed_spans, default=np.inf) + self.resolution_years + _AGE_TOLERANCE_YEARS
        wrong_age_ids = {
            name
            for name in contradicted_ids - wrong_time_ids - short_ids
            if spans[name] <= max_span < _compute_span(self.ages[name].values())
            or (contradicts_label_order(self.ages[name]) and not contradicts_label_order(years[name]))
        }
        return wrong_time_ids | (contradicted_ids - wrong_age_ids), wrong_age_ids

    def is_too_coarse(self, participant_ids: Iterable[str]) -> bool:
        """Return whether the ages of `participant_ids` are rounded so coarsely that many of them do not change."""
        is_constant = [_compute_span(self.ages[name].values()) == 0 for name in participant_ids if name in self.ages]
        max_count = max(_MAX_CONSTANT_AGE_FRACTION * len(is_constant), _MIN_PATTERN_PARTICIPANTS - 1)
        return self.resolution_years >= 1 and sum(is_constant) > max_count
