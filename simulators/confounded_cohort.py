"""Simulated case-control tables in which the group is confounded with age and site, and has no effect of its own."""

from collections.abc import Callable

import numpy as np

from bids_app.stats.effects import compute_q_values, estimate_group_effects
from bids_app.stats.metrics import ALPHA

type _Shape = tuple[int, ...]

# Each kind of noise: a function that draws it, its mean and its variance.
_NOISE_KINDS: dict[str, tuple[Callable[[np.random.Generator, _Shape], np.ndarray], float, float]] = {
    "normal": (lambda rng, shape: rng.standard_normal(shape), 0, 1),
    "log-normal": (lambda rng, shape: rng.lognormal(0, 0.5, shape), np.exp(0.125), np.exp(0.5) - np.exp(0.25)),
    "zero-inflated": (lambda rng, shape: (rng.random(shape) < 0.4) * rng.exponential(1, shape), 0.4, 0.64),
    "count": (lambda rng, shape: rng.poisson(2, shape), 2, 2),
}
NOISE_KINDS = list(_NOISE_KINDS)


def _draw_log_normal(rng: np.random.Generator, means: np.ndarray, relative_sds: np.ndarray) -> np.ndarray:
    log_variances = np.log1p(relative_sds**2)
    return means * rng.lognormal(-log_variances / 2, np.sqrt(log_variances), means.shape)


# Each draws non-negative values with the given means, and with a spread that grows with the second argument.
_POSITIVE_KINDS: dict[str, Callable[[np.random.Generator, np.ndarray, np.ndarray], np.ndarray]] = {
    "log-normal": lambda rng, means, spread: _draw_log_normal(rng, means, 0.5 * spread),
    "zero-inflated": lambda rng, means, spread: (
        (rng.random(means.shape) < 0.5) * _draw_log_normal(rng, 2 * means, 0.5 * spread)
    ),
    "count": lambda rng, means, spread: rng.poisson(_draw_log_normal(rng, means, 0.3 * spread**2)).astype(float),
}
POSITIVE_KINDS = list(_POSITIVE_KINDS)


def _simulate_confounds(
    rng: np.random.Generator, group_sizes: tuple[int, int], feature_count: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return a mask of the patients, the covariates, and their (participant, feature) effects."""
    is_patient = np.repeat([False, True], group_sizes)
    age = rng.normal(62 + 6 * is_patient, 7 + 2 * is_patient)
    site = rng.random(len(is_patient)) < 0.3 + 0.4 * is_patient
    confounds = np.column_stack([(age - 65) / 10, ((age - 65) / 15) ** 2, site])
    return is_patient, np.column_stack([age, age**2, site]), confounds @ rng.standard_normal((3, feature_count))


def simulate_confounded_cohort(
    rng: np.random.Generator, group_sizes: tuple[int, int], feature_count: int = 60, noise_kind: str = "normal"
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return (participant, feature) values, a mask of the patients, and the covariates age, age² and site.

    `group_sizes` counts controls and patients. Patients are older, mostly from another site, and have twice the SD.
    """
    is_patient, covariates, confounding = _simulate_confounds(rng, group_sizes, feature_count)
    draw_noise, mean, variance = _NOISE_KINDS[noise_kind]
    noise = (draw_noise(rng, confounding.shape) - mean) / np.sqrt(variance)
    return 30 + confounding + noise * (1 + is_patient[:, None]), is_patient, covariates


def simulate_positive_cohort(
    rng: np.random.Generator,
    group_sizes: tuple[int, int],
    kind: str,
    patient_spread: float = 2,
    feature_count: int = 60,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return what `simulate_confounded_cohort` does, for measures that start at 0 and have multiplicative confounds."""
    is_patient, covariates, confounding = _simulate_confounds(rng, group_sizes, feature_count)
    spreads = np.where(is_patient, patient_spread, 1.0)[:, None]
    return _POSITIVE_KINDS[kind](rng, 3 * np.exp(0.1 * confounding), spreads), is_patient, covariates


def has_finding(values: np.ndarray, is_patient: np.ndarray, covariates: np.ndarray) -> bool:
    """Return whether any feature's group difference is significant after FDR correction."""
    p_values = estimate_group_effects(values, is_patient, covariates)[0]["p_value"].to_numpy()
    return bool((compute_q_values(p_values) < ALPHA).any())
