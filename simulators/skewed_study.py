"""Valid feature tables with extreme distributions, for measuring the false-positive rate of table validation."""

import numpy as np
import pandas as pd

from bids_app.simulate.tables import draw_correlated_noise


def simulate_skewed_study(rng: np.random.Generator) -> tuple[pd.DataFrame, np.ndarray]:
    """Return the participants table and the (participant, feature) values of a valid study that resembles a faulty one.

    The features are skewed, correlated and in mixed units, and some are rounded or mostly zero. Disease shifts them by
    up to 5 SD, and one patient by up to 5 SD more.
    """
    participant_count = int(rng.choice([12, 20, 40, 100, 300]))
    feature_count = int(rng.choice([3, 8, 20, 60]))
    classes = rng.permutation(participant_count) % rng.integers(2, 4)
    participants = pd.DataFrame(
        {"group": np.take(["control", "PD", "PSP"], classes), "sex": rng.choice(["F", "M"], participant_count)}
    )
    participants["age"] = rng.normal(65, 8, participant_count).round(1)
    scores = draw_correlated_noise(
        rng, (participant_count, feature_count), rng.uniform(0, 0.7), rng.uniform(0, 0.2), skewed=False
    )
    shifts = rng.uniform(0, 5, feature_count) * rng.choice([-1, 0, 1], feature_count)
    effects = np.outer((classes > 0) + (np.arange(participant_count) == np.argmax(classes)) * 1.0, shifts)
    skew = rng.uniform(0.1, 1.2, feature_count)
    skewed_scores = (np.exp(skew * scores) - np.exp(skew**2 / 2)) / np.sqrt(np.expm1(skew**2) * np.exp(skew**2))
    values_by_type = [
        skewed_scores + effects,  # z-scores
        1 + rng.uniform(0.03, 0.15, feature_count) * (skewed_scores + effects),  # volumes
        np.exp(skew * (scores + effects)),  # concentrations
        np.maximum(skewed_scores + effects, 0),  # lesion loads
    ]
    type_indices = (
        rng.integers(len(values_by_type), size=feature_count)
        if rng.random() < 0.5
        else rng.integers(len(values_by_type))
    )
    values = np.choose(type_indices, values_by_type) * 10 ** rng.uniform(-3, 4, feature_count)
    values = np.where((values.std(0) > 5) & (rng.random(feature_count) < 0.3), values.round(), values)
    values[rng.random(values.shape) < rng.choice([0, 0.03])] = np.nan
    return participants, values
