"""Simulated tables of biomarkers with a known order of events."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy import special

from bids_app.staging.model import BiomarkerSample
from bids_app.subtypes.events import Z_LEVEL_COUNT, ZScoreEvents


def _make_log_normal(noise: np.ndarray) -> np.ndarray:
    """Transform standard normal `noise` to log-normal noise with mean 0 and variance 1."""
    return (np.exp(0.5 * noise) - np.exp(0.125)) / np.sqrt(np.exp(0.5) - np.exp(0.25))


def draw_correlated_noise(
    rng: np.random.Generator, shape: tuple[int, int], correlation: float, block_correlation: float, skewed: bool
) -> np.ndarray:
    """Draw (participant, biomarker) noise with mean 0 and variance 1, which is log-normal if `skewed`.

    A fraction `correlation` of the variance is common to all biomarkers, and a further `block_correlation` is common
    to each of three interleaved blocks.
    """
    noise = np.sqrt(1 - correlation - block_correlation) * rng.standard_normal(shape)
    noise += np.sqrt(correlation) * rng.standard_normal((shape[0], 1))
    noise += np.sqrt(block_correlation) * rng.standard_normal((shape[0], 3))[:, np.arange(shape[1]) % 3]
    return _make_log_normal(noise) if skewed else noise


@dataclass(frozen=True)
class EventProgressionSimulator:
    """A study of a disease in which each biomarker shifts once, in a single order."""

    patients: int = 341
    controls: int = 260
    biomarkers: int = 19
    shifts: tuple[float, float] = (1.5, 2.5)  # range of the effect sizes, in SDs
    skewed: bool = False  # whether the noise is log-normal
    correlation: float = 0.0  # between the noise of any two biomarkers
    gradual: float = 0.0  # width of each event's sigmoid, in stages; 0 gives a step
    missing: float = 0.0  # probability that a value is NaN

    def draw(self, rng: np.random.Generator) -> tuple[BiomarkerSample, np.ndarray, np.ndarray]:
        """Return the sample, with controls first, and its true order and stages. Each shift has a random sign."""
        shape = (self.controls + self.patients, self.biomarkers)
        is_patient = np.arange(shape[0]) >= self.controls
        order = rng.permutation(self.biomarkers)
        stages = is_patient * rng.integers(0, self.biomarkers + 1, shape[0])
        stages_since_event = stages[:, None] - np.argsort(order) - 0.5
        progress = (
            special.expit(stages_since_event / self.gradual) * is_patient[:, None]
            if self.gradual
            else stages_since_event > 0
        )
        # `draw_correlated_noise` draws more variates, so it would change the study that each seed gives.
        noise = np.sqrt(1 - self.correlation) * rng.standard_normal(shape)
        noise += np.sqrt(self.correlation) * rng.standard_normal((shape[0], 1))
        if self.skewed:
            noise = _make_log_normal(noise)
        values = noise + progress * rng.uniform(*self.shifts, self.biomarkers) * rng.choice([-1, 1], self.biomarkers)
        values[rng.random(shape) < self.missing] = np.nan
        return BiomarkerSample(values, np.empty((shape[0], 0)), is_patient), order, stages


@dataclass(frozen=True, eq=False)
class SubtypeGroundTruth:
    """The true orders of a `Disease`, and the true state of each patient."""

    orders: np.ndarray  # (subtype, position); it has no rows if the course has no order
    subtypes: np.ndarray  # (patient,): index into `orders`
    stages: np.ndarray  # (patient,)


@dataclass(frozen=True)
class Disease:
    """A study of a disease with one of four courses.

    - `events`: each biomarker shifts once, in an order.
    - `z-scores`: each biomarker passes z = 1, 2 and 3, in an order, and ends at 5.
    - `together`: all biomarkers decline proportionally, each at its own rate.
    - `fixed`: every patient has the same deficit.
    """

    course: Literal["events", "z-scores", "together", "fixed"] = "events"
    patients: int = 60
    controls: int = 60
    biomarkers: int = 19
    shares: tuple[float, ...] = (1.0,)  # relative frequencies of the subtypes, each of which has its own order
    opposed: bool = False  # whether the last subtype's order is the reverse of the first's, and not random
    shifts: tuple[float, float] = (1.0, 2.0)  # range of the effect sizes, in SDs; ignored by `z-scores`
    gradual: float = 0.0  # width of each sigmoid of the `events` course, in stages; 0 gives a step
    stage_shape: tuple[float, float] = (1.0, 1.0)  # parameters of the beta distribution of stages; (1, 1) is uniform
    correlation: float = 0.0  # between the noise of any two biomarkers
    block_correlation: float = 0.0  # added to `correlation` within each third of the biomarkers
    skewed: bool = False  # whether the noise is log-normal
    missing: float = 0.0  # probability that a value is NaN
    ageing: float = 0.0  # mean loss per decade, in SDs; age is a covariate unless this is 0

    def _draw_deficits(self, rng: np.random.Generator) -> tuple[np.ndarray, SubtypeGroundTruth]:
        """Return the (patient, biomarker) disease effects in SDs, and their ground truth."""
        event_biomarkers = np.repeat(np.arange(self.biomarkers), Z_LEVEL_COUNT if self.course == "z-scores" else 1)
        stage_count = len(event_biomarkers) + 1
        orders = np.array([rng.permutation(event_biomarkers) for _ in self.shares])
        if self.opposed:
            orders[-1] = orders[0, ::-1]
        subtypes = rng.choice(len(orders), self.patients, p=np.divide(self.shares, sum(self.shares)))
        stages = (rng.beta(*self.stage_shape, self.patients) * stage_count).astype(int)
        shifts = rng.uniform(*self.shifts, self.biomarkers)
        if self.course == "z-scores":
            events = ZScoreEvents(np.full(self.biomarkers, Z_LEVEL_COUNT), np.full(self.biomarkers, 5.0))
            trajectories = events.compute_trajectories(orders)
            return trajectories.T[subtypes * stage_count + stages], SubtypeGroundTruth(orders, subtypes, stages)
        if self.course == "events":
            stages_since_event = stages[:, None] - np.argsort(orders)[subtypes] - 0.5
            progress = special.expit(stages_since_event / self.gradual) if self.gradual else stages_since_event > 0
            return progress * shifts, SubtypeGroundTruth(orders, subtypes, stages)
        severity = stages / len(event_biomarkers) if self.course == "together" else np.ones(self.patients)
        return np.outer(severity, shifts), SubtypeGroundTruth(orders[:0], subtypes, stages)

    def draw(self, rng: np.random.Generator) -> tuple[BiomarkerSample, SubtypeGroundTruth]:
        """Return a sample of volumes that the disease lowers, with controls first, and the patients' ground truth."""
        shape = (self.controls + self.patients, self.biomarkers)
        is_patient = np.arange(shape[0]) >= self.controls
        deficits, ground_truth = self._draw_deficits(rng)
        scores = draw_correlated_noise(rng, shape, self.correlation, self.block_correlation, self.skewed)
        scores[is_patient] += deficits
        age = rng.normal(65 + 3 * is_patient, 8)[:, None]
        scores += (age - 65) / 10 * rng.uniform(0, 2 * self.ageing, self.biomarkers)
        scores[rng.random(shape) < self.missing] = np.nan
        volumes = rng.uniform(500, 5000, self.biomarkers) * (1 - 0.05 * scores)
        return BiomarkerSample(volumes, age if self.ageing else age[:, :0], is_patient), ground_truth
