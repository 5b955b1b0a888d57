"""Sample sizes for a two-arm trial that compares the mean change from baseline to its end.

Change over T years has variance T² s + 2 e, where s is the variance of true rates and e the residual variance of a
visit. Both are estimated by regressing the squared deviations of participants' slopes on their expectations, with the
mixed model's weights. That is one Fisher scoring step, and consists of sums over participants, so resampling is cheap.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import stats

from bids_app.stats.metrics import ALPHA
from bids_app.stats.subject_regressions import SubjectRegressions, divide_or_zero

TRIAL_BOOTSTRAP_COUNT = 1000
# The two variances are identifiable if the noise fraction of a slope's variance has a smaller standard error.
_MAX_NOISE_FRACTION_SE = 0.35
_MIN_BOUND_RATIO = 1.1  # worst-case over best-case variance, above which the SD is reported as an upper bound


@dataclass(frozen=True, eq=False)
class ChangeVarianceComponents:
    """The between-participant and residual variances of change. Arrays have shape (bootstrap sample, measure)."""

    mean_rate: np.ndarray  # weighted mean of the participants' slopes
    rate_variance: np.ndarray
    noise_variance: np.ndarray
    # Two equally spaced visits cannot separate the variances. Each is then estimated with the other fixed at 0.
    is_identifiable: np.ndarray  # (measure,)

    @classmethod
    def from_regressions(
        cls, regressions: SubjectRegressions, slope_ratio: np.ndarray, counts: np.ndarray
    ) -> ChangeVarianceComponents:
        """Estimate the components in each resample. The first resample determines `is_identifiable`.

        `counts`, of shape (bootstrap sample, participant), gives the number of times that each participant is drawn.
        """
        weights = regressions.compute_slope_weights(slope_ratio)
        has_follow_up = regressions.time_sum_of_squares > 0
        noise_fractions = divide_or_zero(weights, regressions.time_sum_of_squares)  # of each slope's variance
        rate = divide_or_zero(counts @ (weights * regressions.slope), counts @ weights)
        offsets = regressions.slope - rate[0]
        shift = rate - rate[0]
        # Bessel's correction, because the mean was estimated from the same participants.
        bessel_factor = 1 - divide_or_zero(np.ones(1), counts @ has_follow_up)

        def sum_squared_deviations(factors: np.ndarray) -> np.ndarray:
            sums = [counts @ (factors * offsets**power) for power in range(3)]
            return divide_or_zero(np.maximum(sums[2] - 2 * shift * sums[1] + shift**2 * sums[0], 0), bessel_factor)

        # The normal equations: [[aa, ab], [ab, bb]] times the two variances is [ay, by].
        aa = counts @ weights**2
        ab = counts @ (weights * noise_fractions)
        bb = counts @ (noise_fractions**2 + regressions.difference_count - has_follow_up)
        ay = sum_squared_deviations(weights**2)
        by = sum_squared_deviations(weights * noise_fractions) + counts @ regressions.residual_sum_of_squares
        determinant = aa * bb - ab**2
        # The variance of a typical participant's slope, relative to its noise component.
        slope_variance = 1 + slope_ratio * regressions.mean_time_sum_of_squares
        is_identifiable = 2 * aa[0] < determinant[0] * (_MAX_NOISE_FRACTION_SE * slope_variance) ** 2

        rate_only_variance = divide_or_zero(ay, aa)
        noise_only_variance = divide_or_zero(by, bb)
        rate_variance = divide_or_zero(ay * bb - by * ab, determinant)
        noise_variance = divide_or_zero(by * aa - ay * ab, determinant)
        is_rate_variance_zero = rate_variance <= 0
        is_noise_variance_zero = (noise_variance <= 0) & (rate_variance > 0)
        rate_variance = np.select(
            [~is_identifiable | is_noise_variance_zero, is_rate_variance_zero], [rate_only_variance, 0], rate_variance
        )
        noise_variance = np.select(
            [~is_identifiable | is_rate_variance_zero, is_noise_variance_zero], [noise_only_variance, 0], noise_variance
        )
        return cls(rate, rate_variance, noise_variance, is_identifiable)

    def _compute_change_variances(self, years: float) -> np.ndarray:
        return np.array([self.rate_variance * years**2, 2 * self.noise_variance])

    def compute_change_sd(self, years: float) -> np.ndarray:
        """Return the SD of change over `years`; the worst case where the components are not identifiable."""
        variances = self._compute_change_variances(years)
        return np.sqrt(np.where(self.is_identifiable, variances.sum(0), variances.max(0)))

    def is_upper_bound(self, years: float) -> np.ndarray:
        """Return, for each measure, whether the first sample's SD of change over `years` is only an upper bound."""
        variances = self._compute_change_variances(years)[:, 0]
        return ~self.is_identifiable & (variances.max(0) > _MIN_BOUND_RATIO * variances.min(0))

    def compute_effect_size(self, years: float, rate: np.ndarray | None = None) -> np.ndarray:
        """Return the mean change over `years`, divided by its SD. `rate` defaults to `mean_rate`."""
        return divide_or_zero((self.mean_rate if rate is None else rate) * years, self.compute_change_sd(years))


def draw_bootstrap_counts(has_follow_up: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return (sample, participant) counts of the rows in `has_follow_up`: the original sample, then the resamples."""
    counts = np.tile(has_follow_up.astype(float), (TRIAL_BOOTSTRAP_COUNT + 1, 1))
    if participant_count := has_follow_up.sum():
        counts[1:, has_follow_up] = rng.multinomial(
            participant_count, np.full(participant_count, 1 / participant_count), TRIAL_BOOTSTRAP_COUNT
        )
    return counts


def bootstrap_rates(
    regressions: SubjectRegressions, fit: pd.DataFrame, counts: np.ndarray
) -> tuple[np.ndarray, ChangeVarianceComponents]:
    """Return the rates in `fit`, shifted by each resample's change in mean slope, and the variance components.

    `fit` comes from `estimate_group_rates`, and `counts` from `draw_bootstrap_counts`.
    """
    components = ChangeVarianceComponents.from_regressions(regressions, fit["slope_ratio"].to_numpy(), counts)
    return fit["rate"].to_numpy() + components.mean_rate - components.mean_rate[0], components


def compute_effect_interval(effects: np.ndarray, participant_counts: np.ndarray) -> np.ndarray:
    """Return the first sample's effect size and the limits of its 95% interval, as (3, measure).

    `effects` has shape (bootstrap sample, measure), oriented to be positive. Percentile intervals are too narrow in
    small samples, so they are expanded to match Student's t. Resampling a small sample also understates how large the
    true SD may be, so the lower limit allows for that by χ².
    """
    effects = np.where(effects == 0, effects[0], effects)  # a resample of one participant has no SD
    participant_counts = np.maximum(participant_counts, 2)
    tail = stats.norm.sf(
        np.sqrt(participant_counts / (participant_counts - 1)) * stats.t.isf(ALPHA / 2, participant_counts - 1)
    )
    sorted_effects = np.sort(effects[1:], axis=0)
    rank = (tail * (len(effects) - 1)).astype(int)
    columns = np.arange(effects.shape[1])
    effect_at_max_sd = effects[0] * np.sqrt(
        stats.chi2.ppf(ALPHA / 2, participant_counts - 1) / (participant_counts - 1)
    )
    return np.array(
        [effects[0], np.minimum(sorted_effects[rank, columns], effect_at_max_sd), sorted_effects[-1 - rank, columns]]
    )


def compute_sample_size_per_arm(effect: np.ndarray, slowing: float, power: float) -> np.ndarray:
    """Return the sample size for a two-sided t-test at 5%, or infinity unless `effect` is positive.

    `effect` is the untreated change over its SD, and `slowing` the fraction of it that treatment prevents. The last
    term is Guenther's correction for the t-test, without which small trials are underpowered.

    Examples
    --------
    >>> compute_sample_size_per_arm(np.array([2.2 / 1.5, 0]), slowing=0.5, power=0.8).tolist()
    [31.0, inf]
    """
    z_alpha = stats.norm.isf(ALPHA / 2)
    z_power = stats.norm.ppf(power)
    with np.errstate(divide="ignore", over="ignore"):
        sample_size = 2 * ((z_alpha + z_power) / (slowing * np.maximum(effect, 0))) ** 2 + z_alpha**2 / 4
    return np.maximum(np.ceil(sample_size), 2)
