"""Site effects for simulated tables of biomarkers."""

from dataclasses import replace

import numpy as np

from bids_app.staging.model import BiomarkerSample

_SITE_EFFECT_STD = 0.5  # in control SDs; half of its variance is common to all biomarkers


def add_site_effects(sample: BiomarkerSample, site_count: int, rng: np.random.Generator) -> BiomarkerSample:
    """Assign the participants at random to sites of equal size, each with its own offsets and a dummy covariate."""
    site_indices = rng.permutation(len(sample.values)) % site_count
    offsets = rng.standard_normal((site_count, sample.values.shape[1])) + rng.standard_normal((site_count, 1))
    offsets *= _SITE_EFFECT_STD / np.sqrt(2) * np.nanstd(sample.values[~sample.is_patient], axis=0)
    covariates = np.hstack([sample.covariates, np.eye(site_count)[site_indices]])
    return replace(sample, values=sample.values + offsets[site_indices], covariates=covariates)
