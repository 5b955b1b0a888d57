"""Simulated follow-up in a table of measures, with known yearly rates."""

from dataclasses import dataclass

import numpy as np

from bids_app.stats.subject_regressions import LongitudinalData


@dataclass(frozen=True)
class FollowUpSimulator:
    """A group whose measures change linearly in each participant. The defaults resemble log volumes."""

    participant_count: int = 60
    visit_count: int = 4  # planned visits, before dropout
    interval_range_years: tuple[float, float] = (0.3, 1.5)
    dropout_probability: float = 0.2  # after each visit
    dropout_log_odds_per_sd: float = 0.0  # increase for each SD that the latest value is below 0
    rates: tuple[float, ...] = (-0.022,)  # one for each measure
    rate_sd: float = 0.012
    noise_sd: float = 0.007
    intercept_sd: float = 0.1
    correlation: float = 0.3  # of a participant's intercept and rate

    def draw_values(self, years: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Draw new participants' (participant, visit, measure) values at `years`, of shape (participant, visit)."""
        intercept_scores, independent_scores = rng.standard_normal((2, len(years), 1, len(self.rates)))
        rates = self.rates + self.rate_sd * (
            self.correlation * intercept_scores + np.sqrt(1 - self.correlation**2) * independent_scores
        )
        true_values = self.intercept_sd * intercept_scores + rates * years[:, :, None]
        return true_values + rng.normal(0, self.noise_sd, true_values.shape)

    def draw_dataset(self, rng: np.random.Generator) -> LongitudinalData:
        """Draw the visit times, values and dropout of one study."""
        intervals = rng.uniform(*self.interval_range_years, (self.participant_count, self.visit_count))
        years = intervals.cumsum(1) - intervals[:, :1]
        values = self.draw_values(years, rng)
        dropout_odds = (
            self.dropout_probability
            / (1 - self.dropout_probability)
            * np.exp(-self.dropout_log_odds_per_sd * values[:, :, 0] / self.intercept_sd)
        )
        drops_out = rng.random(years.shape) < dropout_odds / (1 + dropout_odds)
        is_attended = drops_out.cumsum(1) - drops_out == 0
        participant_indices = np.nonzero(is_attended)[0]
        return LongitudinalData(
            years[is_attended],
            values[is_attended],
            participant_indices,
            np.zeros_like(participant_indices),
            np.ones(len(self.rates), bool),
        )
