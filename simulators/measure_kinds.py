"""Simulated measures that are not normal: skewed, zero-inflated, counts, and with a spread that grows with age."""

from collections.abc import Callable

import numpy as np
import pandas as pd

# Each takes a generator and (participant, feature) ages that are scaled to [-1, 1].
type MeasureGenerator = Callable[[np.random.Generator, np.ndarray], np.ndarray]

MEASURE_KINDS: dict[str, MeasureGenerator] = {
    "normal": lambda rng, age: rng.normal(8000 - 400 * age, 600),
    "widening": lambda rng, age: rng.normal(5000, 400 + 220 * age),
    "log-normal": lambda rng, age: rng.lognormal(8 + 1.2 * age, 0.9),
    "shifted log-normal": lambda rng, age: 30 - age + rng.lognormal(0 * age, 0.6),
    "gamma": lambda rng, age: rng.gamma(2, 300 * np.exp(0.4 * age)),
    "fraction": lambda rng, age: rng.beta(12 - 3 * age, 2),
    "zero-inflated": lambda rng, age: (rng.random(age.shape) < 0.5 + 0.3 * age) * rng.lognormal(6 + 0.3 * age, 1),
    "Poisson": lambda rng, age: rng.poisson(3 * np.exp(0.6 * age)),
    "negative binomial": lambda rng, age: rng.negative_binomial(2, 2 / (2 + 4 * np.exp(0.6 * age))),
}


def simulate_measures(
    rng: np.random.Generator, participant_count: int, kinds: list[str]
) -> tuple[np.ndarray, pd.DataFrame]:
    """Return healthy participants' values of one feature for each of `kinds`, and their ages (40 to 85) and sexes."""
    ages = rng.uniform(40, 85, participant_count).round(1)
    values = np.column_stack([MEASURE_KINDS[kind](rng, (ages - 62.5) / 22.5) for kind in kinds]).astype(float)
    return values, pd.DataFrame({"age": ages, "sex": rng.choice(["F", "M"], participant_count)})
