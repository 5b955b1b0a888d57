"""The predictive distribution of a new control's values, and its z-scores, centiles and reference ranges."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import special

from bids_app.stats.norms.support import MeasureSupport
from bids_app.stats.skew import SkewTransform, apply_log_transform, invert_log_transform

ABNORMAL_Z_THRESHOLD = 2
EXPECTED_ABNORMAL_FRACTION = float(2 * special.ndtr(-ABNORMAL_Z_THRESHOLD))
_MIN_TAIL = 1e-300


def convert_t_to_z(t: np.ndarray, df: np.ndarray) -> np.ndarray:
    """Return the normal deviate with the tail area that `t` has at `df` degrees of freedom."""
    return -np.sign(t) * special.ndtri(np.maximum(special.stdtr(df, -np.abs(t)), _MIN_TAIL))


@dataclass(frozen=True, eq=False)
class PredictiveDistribution:
    """The distributions of some participants' features, if they were controls.

    A normal score is the normal deviate of a value's centile, in which tied values count as half. For a continuous
    feature it equals the z-score. A discrete feature can have too many ties, as at zero, for any value to be unusually
    low. Its high z-scores then take the probability that the low ones leave unused, as in a one-sided reference range,
    so that `EXPECTED_ABNORMAL_FRACTION` of controls still lie beyond `ABNORMAL_Z_THRESHOLD`.

    The last two axes of every argument broadcast against (participant, feature).
    """

    centres: np.ndarray  # (participant, feature), after any log transform
    scales: np.ndarray  # (participant, feature)
    zero_probabilities: np.ndarray  # (participant, feature)
    degrees_of_freedom: np.ndarray  # (feature,)
    log_offsets: np.ndarray
    skew: SkewTransform
    support: MeasureSupport

    def _compute_t_statistics(self, values: np.ndarray) -> np.ndarray:
        """Return the t statistics of `values` in the continuous part of the distribution."""
        return self.skew.apply((apply_log_transform(values, self.log_offsets) - self.centres) / self.scales)

    @property
    def _excludes_zero(self) -> np.ndarray:
        """Whether the continuous part of each feature is rounded to at least 1."""
        return self.support.is_count & self.support.has_point_mass

    def _compute_tails(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the probabilities of a value up to `values`, and above them, before any rounding."""
        t = np.where(self._excludes_zero & (values <= 0.5), -np.inf, self._compute_t_statistics(values))
        continuous_fractions = 1 - self.zero_probabilities
        lower = self.zero_probabilities + continuous_fractions * special.stdtr(self.degrees_of_freedom, t)
        return lower, continuous_fractions * special.stdtr(self.degrees_of_freedom, -t)

    def _compute_discrete_tails(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the probabilities of a value below `values`, of an equal one and of one above them."""
        half_widths = self.support.is_count / 2
        below, at_or_above = self._compute_tails(values - half_widths)
        at_or_below, above = self._compute_tails(np.maximum(values, 0) + half_widths)
        is_zero = values <= half_widths
        ties = np.where(below < above, at_or_below - below, at_or_above - above)  # from the precise tail
        return np.where(is_zero, 0, below), np.where(is_zero, at_or_below, ties), above

    def _convert_tails_to_scores(self, values: np.ndarray, tails: np.ndarray, signs: np.ndarray) -> np.ndarray:
        """Return the deviates of `tails` for the discrete features, and the scores of `values` for the others."""
        discrete_scores = signs * special.ndtri(np.maximum(tails, _MIN_TAIL))
        return np.where(self.support.is_discrete, discrete_scores, self._compute_continuous_scores(values))

    def _compute_continuous_scores(self, values: np.ndarray) -> np.ndarray:
        return convert_t_to_z(self._compute_t_statistics(values), self.degrees_of_freedom)

    def compute_normal_scores(self, values: np.ndarray) -> np.ndarray:
        if not self.support.is_discrete.any():
            return self._compute_continuous_scores(values)
        below, ties, above = self._compute_discrete_tails(values)
        return self._convert_tails_to_scores(values, np.minimum(below, above) + ties / 2, np.sign(above - below))

    def invert_normal_scores(self, scores: np.ndarray) -> np.ndarray:
        """Return the quantiles at the normal deviates `scores`. Each is a value that can occur."""
        lower = (special.ndtr(scores) - self.zero_probabilities) / (1 - self.zero_probabilities)
        upper = special.ndtr(-scores) / (1 - self.zero_probabilities)
        t = np.sign(upper - lower) * special.stdtrit(self.degrees_of_freedom, np.minimum(lower, upper).clip(1e-100))
        values = invert_log_transform(self.centres + self.scales * self.skew.invert(t), self.log_offsets)
        values = np.where(self._excludes_zero, np.maximum(values, 1), values)
        return self.support.to_possible_values(np.where(self.support.has_point_mass & (lower <= 0), 0, values))

    @cached_property
    def _lower_limits(self) -> np.ndarray:
        return self.invert_normal_scores(np.array(-ABNORMAL_Z_THRESHOLD, float))

    @cached_property
    def _unused_probabilities(self) -> np.ndarray:
        """Twice the shortfall of the probability below `_lower_limits`, which is 0 for a continuous feature."""
        below, _, _ = self._compute_discrete_tails(self._lower_limits)
        return np.maximum(EXPECTED_ABNORMAL_FRACTION - 2 * below, 0) * self.support.is_discrete

    def compute_z_scores(self, values: np.ndarray) -> np.ndarray:
        if not self.support.is_discrete.any():
            return self._compute_continuous_scores(values)
        below, ties, above = self._compute_discrete_tails(values)
        # A low value is abnormal only if all its ties can be.
        lower = np.clip(EXPECTED_ABNORMAL_FRACTION, below + ties / 2, below + ties)
        upper = above + ties / 2
        unused = self._unused_probabilities
        # The mean of both tails. The opposite one is 0 up to `unused`, and equals `upper` at the median.
        upper = (upper + np.maximum(upper - unused, 0) / (1 - 2 * unused)) / 2
        return self._convert_tails_to_scores(values, np.where(below < above, lower, upper), np.sign(above - below))

    def compute_reference_range(self) -> np.ndarray:
        """Return the lowest and highest values that are not abnormal, as (2, participant, feature)."""
        unused = self._unused_probabilities
        upper = (EXPECTED_ABNORMAL_FRACTION * (1 - 2 * unused) + unused) / (2 - 2 * unused)
        upper_limits = self.invert_normal_scores(-special.ndtri(upper))
        if self.support.is_count.any():
            upper_limits -= self.support.is_count & (self.compute_z_scores(upper_limits) > ABNORMAL_Z_THRESHOLD)
        return np.array([self._lower_limits, upper_limits])
