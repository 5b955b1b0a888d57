"""The event-based model of one patient group and its controls, from raw values to stages."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy import stats

from bids_app.staging import sequence
from bids_app.staging.mixture import BiomarkerMixtures
from bids_app.stats.adjustment import CovariateAdjustment, DesignMatrix
from bids_app.stats.metrics import ALPHA

MIN_BIOMARKERS = 3
LENIENT_ALPHA = 0.2  # late events affect few patients, so a strict test drops the biomarkers that separate late stages
_MAX_EXPECTED_FALSE_POSITIVES = 10  # lowers the threshold below `LENIENT_ALPHA` for more than 50 candidates
_ITERATION_COUNT = 20
_SWEEPS_PER_ITERATION = 4
_FINAL_SWEEP_COUNT = 40
_ASCENT_START_COUNT = 10

BiomarkerRule = Literal["lenient", "bonferroni"]


@dataclass(frozen=True, eq=False)
class BiomarkerSample:
    """The raw input of the progression models, with one row for each visit and NaN for a missing value."""

    values: np.ndarray  # (visit, biomarker)
    covariates: np.ndarray  # (visit, covariate)
    is_patient: np.ndarray  # (visit,)

    def select_rows(self, index: np.ndarray) -> BiomarkerSample:
        return BiomarkerSample(self.values[index], self.covariates[index], self.is_patient[index])

    def select_columns(self, index: np.ndarray) -> BiomarkerSample:
        return BiomarkerSample(self.values[:, index], self.covariates, self.is_patient)


@dataclass(frozen=True, eq=False)
class BiomarkerScaler:
    """Maps raw values to covariate-adjusted scores in control SDs, signed so that the patients' mean is positive."""

    adjustment: CovariateAdjustment
    scale: np.ndarray  # (biomarker,): the sign over the controls' residual SD, or 0 if the controls do not vary

    @classmethod
    def fit(cls, sample: BiomarkerSample) -> BiomarkerScaler:
        """Fit the covariate slopes and the SDs on the controls of `sample`, and the signs on its patients."""
        controls = sample.select_rows(~sample.is_patient)
        adjustment = CovariateAdjustment.fit(DesignMatrix(controls.values, controls.covariates))
        adjusted_values = np.ma.masked_invalid(cls(adjustment, np.ones(1)).transform(sample))
        control_stds = np.ma.filled(adjusted_values[~sample.is_patient].std(0, ddof=1), 0)
        signs = np.where(np.ma.filled(adjusted_values[sample.is_patient].mean(0), 0) < 0, -1, 1)
        has_variance = control_stds > 1e-9 * np.abs(adjustment.feature_means)
        return cls(adjustment, np.divide(signs, control_stds, out=np.zeros_like(control_stds), where=has_variance))

    def transform(self, sample: BiomarkerSample) -> np.ndarray:
        """Return (visit, biomarker): the scores, with NaN where `sample.values` is missing."""
        adjusted_values = self.adjustment.apply(DesignMatrix(sample.values, sample.covariates))
        return np.where(np.isnan(sample.values), np.nan, adjusted_values * self.scale)


def compute_group_differences(sample: BiomarkerSample) -> tuple[np.ndarray, np.ndarray]:
    """Compare patients with controls on each covariate-adjusted biomarker.

    The standard error includes that of the controls' regression. Otherwise, sampling error in its slopes would be
    mistaken for a disease effect whenever the groups differ in a covariate.

    Returns
    -------
    differences : ndarray of shape (biomarker,)
        Patients minus controls, in control SDs, with the sign of the raw values.
    p_values : ndarray of shape (biomarker,)
        From a two-sided t-test.
    """
    scaler = BiomarkerScaler.fit(sample)
    is_patient = sample.is_patient
    scores = np.ma.masked_invalid(scaler.transform(sample))
    covariates = np.nan_to_num(sample.covariates - scaler.adjustment.covariate_means)
    covariates /= np.abs(covariates).max(0) + 1e-300
    # The squared norm of these weights is the leverage of the patients' mean covariates in the controls' regression.
    control_weights, _, rank, _ = np.linalg.lstsq(covariates[~is_patient].T, covariates[is_patient].mean(0), rcond=1e-8)
    groups = (scores[is_patient], scores[~is_patient])
    degrees_of_freedom = np.maximum(scores.count(0) - 2 - rank, 1)
    variances = sum(group.var(0) * group.count(0) for group in groups) / degrees_of_freedom
    variances *= sum(1 / np.maximum(group.count(0), 1) for group in groups) + control_weights @ control_weights
    differences = groups[0].mean(0) - groups[1].mean(0)
    p_values = 2 * stats.t.sf(np.ma.filled(np.abs(differences) / np.ma.sqrt(variances), 0), degrees_of_freedom)
    return np.ma.filled(differences, np.nan) * np.sign(scaler.scale), p_values


def compute_lenient_threshold(candidate_count: int) -> float:
    """Return the p-value below which the `lenient` rule selects one of `candidate_count` biomarkers."""
    return min(LENIENT_ALPHA, _MAX_EXPECTED_FALSE_POSITIVES / candidate_count)


def select_significant_biomarkers(
    sample: BiomarkerSample, min_count: int = 0, rule: BiomarkerRule = "bonferroni"
) -> np.ndarray:
    """Return the sorted indices of the columns that differ between patients and controls.

    The `bonferroni` rule, which is that of Scotton 2022, selects the columns that survive Bonferroni correction. The
    `lenient` rule requires one such column as evidence of disease, and then selects all below
    `compute_lenient_threshold`. The count is clipped to between `min_count` and `MAX_STAGING_BIOMARKERS`, taking the
    smallest p-values first.
    """
    p_values = compute_group_differences(sample)[1]
    selected_count = (p_values < ALPHA / len(p_values)).sum()
    if selected_count and rule == "lenient":
        selected_count = (p_values < compute_lenient_threshold(len(p_values))).sum()
    selected_count = np.clip(selected_count, min_count, sequence.MAX_STAGING_BIOMARKERS)
    return np.sort(np.argsort(p_values, kind="stable")[:selected_count])


@dataclass(frozen=True, eq=False)
class EventSequenceModel:
    """A fitted event-based model."""

    scaler: BiomarkerScaler
    mixtures: BiomarkerMixtures
    order: np.ndarray  # sorted by posterior mean position, which is more stable than the maximum-likelihood order

    @classmethod
    def fit(cls, sample: BiomarkerSample, rng: np.random.Generator, use_kde: bool = True) -> EventSequenceModel:
        """Alternate between sampling the order and refitting the densities to its event probabilities.

        The other biomarkers thus inform which values are abnormal, which a univariate mixture identifies poorly.
        """
        scaler = BiomarkerScaler.fit(sample)
        scores = scaler.transform(sample)
        patient_scores = scores[sample.is_patient]
        event_probabilities = np.zeros(scores.shape)

        # Initially, events are sorted by mean score, and patients are spread uniformly over the stages by severity.
        filled_scores = np.nan_to_num(patient_scores)
        order = np.argsort(-filled_scores.sum(0) / np.maximum(np.isfinite(patient_scores).sum(0), 1), kind="stable")
        stages = stats.rankdata(filled_scores.sum(1)) / (len(patient_scores) + 1) * (len(order) + 1)
        event_probabilities[sample.is_patient] = np.clip(stages[:, None] - np.argsort(order) - 0.5, 0.02, 0.98)

        order_batches = []
        for _ in range(_ITERATION_COUNT):
            mixtures = BiomarkerMixtures.fit(scores, event_probabilities, use_kde)
            log_ratios = mixtures.compute_log_ratios(patient_scores)
            order_draws = sequence.sample_orders(log_ratios, order, _SWEEPS_PER_ITERATION, rng)
            order_batches.append(order_draws)
            event_probabilities[sample.is_patient] = np.mean(
                [sequence.compute_event_posterior(log_ratios, draw) for draw in order_draws[1::2]], axis=0
            )
            order = order_draws[-1]
        order_batches.append(sequence.sample_orders(log_ratios, order, _FINAL_SWEEP_COUNT, rng))
        burn_in = _ITERATION_COUNT // 2
        return cls(scaler, mixtures, sequence.compute_mean_order(np.concatenate(order_batches[burn_in:])))

    def compute_log_ratios(self, sample: BiomarkerSample) -> np.ndarray:
        """Return (visit, biomarker): the log of the abnormal over the normal density, and 0 for a missing value."""
        return self.mixtures.compute_log_ratios(self.scaler.transform(sample))

    def predict_stage_posterior(self, sample: BiomarkerSample) -> np.ndarray:
        """Return (visit, stage): posterior probabilities, for stages from 0 to the number of biomarkers."""
        return sequence.compute_stage_posterior(self.compute_log_ratios(sample), self.order)

    def predict_stages(self, sample: BiomarkerSample) -> np.ndarray:
        """Return the most probable stage of each visit."""
        return self.predict_stage_posterior(sample).argmax(1)

    def sample_order_posterior(
        self, sample: BiomarkerSample, sweep_count: int, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the maximum-likelihood order and (sweep, position) MCMC draws, with the densities held fixed."""
        log_ratios = self.compute_log_ratios(sample.select_rows(sample.is_patient))
        initial_orders = [self.order, *(rng.permutation(self.order) for _ in range(_ASCENT_START_COUNT - 1))]
        best_order = sequence.find_maximum_likelihood_order(log_ratios, initial_orders)
        return best_order, sequence.sample_orders(log_ratios, best_order, sweep_count, rng)
