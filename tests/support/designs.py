"""Simulated inputs for the tests of `bids_app.learn` and `bids_app.stats`."""

import numpy as np
import pandas as pd
from hypothesis import strategies as st

from bids_app.stats.adjustment import DesignMatrix
from bids_app.stats.rates import estimate_group_rates
from bids_app.stats.subject_regressions import SubjectRegressions
from bids_app.stats.terms import AdjustmentTerms
from bids_app.stats.weights import compute_overlap_weights

SEEDS = st.integers(0, 2**32 - 1)


def simulate_design(rng, group_sizes=(19, 19), feature_count=30, effect=0.0, pca=False):
    """Return a design with two covariates, and its labels. `effect` shifts the positives' first three features."""
    is_positive = np.repeat([False, True], group_sizes)
    covariates = rng.standard_normal((len(is_positive), 2))
    noise = rng.standard_normal((len(is_positive), feature_count))
    values = noise + covariates @ rng.standard_normal((2, feature_count))
    values[is_positive, :3] += effect
    return DesignMatrix(values, covariates, (slice(0, feature_count),) if pca else ()), is_positive


def simulate_confounded_variables(rng, group_sizes=(40, 30)):
    """Return a table of age and site, and a mask of the patients, who are older and mostly from site A."""
    is_patient = np.repeat([False, True], group_sizes)
    age = 62 + 7 * (rng.standard_normal(len(is_patient)) * np.where(is_patient, 0.6, 1) + is_patient)
    site = np.where(rng.random(len(is_patient)) < np.where(is_patient, 0.75, 0.25), "A", "B")
    return pd.DataFrame({"age": age, "site": pd.Series(site, dtype="str")}), is_patient


def simulate_confounded_design(rng, effect=0.0, feature_count=12, missing_fraction=0.0):
    """Return a weighted design of 70 rows whose features depend on age and site, and a mask of the patients.

    `effect` lowers the patients' first three features. Only patients have missing values.
    """
    variables, is_patient = simulate_confounded_variables(rng)
    age = (variables[["age"]].to_numpy() - 62) / 7
    values = rng.standard_normal((70, feature_count)) - age - 0.4 * age**2 + (variables[["site"]].to_numpy() == "A")
    values[is_patient, :3] -= effect
    values[(rng.random(values.shape) < missing_fraction) & is_patient[:, None]] = np.nan
    terms = AdjustmentTerms.from_variables(variables, shrink_sites=True)
    design = DesignMatrix(
        values,
        terms.encode_covariates(variables).to_numpy(),
        groups=is_patient.astype(int),
        weights=compute_overlap_weights(variables, pd.Series(is_patient)).to_numpy(),
    )
    return terms.with_sites(design, variables), is_patient


def simulate_controls(rng, participant_count, feature_count=12):
    """Return values and covariates of controls whose decline accelerates, and whose SD increases, with age.

    Site C has a higher mean and SD, and the last feature is skewed.
    """
    covariates = pd.DataFrame(
        {"age": rng.uniform(20, 85, participant_count).round(), "site": rng.choice(list("ABC"), participant_count)}
    )
    age = covariates[["age"]].to_numpy()
    is_site_c = covariates[["site"]].to_numpy() == "C"
    noise = rng.standard_normal((participant_count, feature_count)) * (0.5 + age / 80) * (1 + 0.7 * is_site_c)
    values = 50 - (np.maximum(age - 40, 0) / 15) ** 2 + is_site_c * np.linspace(1, 4, feature_count) + noise
    values[:, -1] = np.exp((values[:, -1] - 50) / 4)
    return values, covariates


def fit_follow_up_studies(simulator, study_count, rng):
    """Return the regressions and the rates of `study_count` simulated studies, each fitted as one measure."""
    studies = [simulator.draw_dataset(rng).regressions for _ in range(study_count)]
    regressions = SubjectRegressions.concatenate(studies, axis=1)
    return regressions, estimate_group_rates(regressions)


def simulate_degenerate_measures(rng, participant_count):
    """Return measures that are constant, binary, tied, mostly zero, mostly missing or huge, and their covariates."""
    normal, uniform = rng.standard_normal(participant_count), rng.random(participant_count)
    columns = [
        0 * normal,
        5 + 0 * normal,
        np.nan * normal,
        uniform < 0.2,
        np.round(30 - rng.poisson(0.5, participant_count)),
        np.where(uniform < 0.8, 2.5, normal),
        np.where(uniform < 0.85, 0, np.exp(normal)),
        np.where(uniform < 0.6, np.nan, normal),
        np.exp(8 * normal),
        1e-9 * normal,
        rng.poisson(0.3, participant_count),
    ]
    covariates = {"age": rng.uniform(50, 80, participant_count), "site": rng.choice(list("AB"), participant_count)}
    return np.column_stack(columns), pd.DataFrame(covariates)
