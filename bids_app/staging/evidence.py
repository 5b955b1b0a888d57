"""Tests of whether patients follow a sequence of events, and of whether they follow more than one.

A fitted order, however stable, is not evidence of a sequence: if all patients have the same deficit, or all regions
decline together, the fit sorts regions by effect size. Three models are therefore compared: a straight line from the
controls, one path, and two ordered paths. Each comparison is repeated, from the covariate adjustment on, in studies
simulated from its null model, so that the p-value allows for the noise and for the error of that adjustment.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from bids_app.core.formatting import format_p_expression
from bids_app.staging import curves
from bids_app.staging.curves import PATH_POINT_COUNT, ProgressionPathFit
from bids_app.staging.model import BiomarkerSample, BiomarkerScaler
from bids_app.staging.noise import estimate_pooled_covariance, estimate_shrunk_covariance, impute_missing_scores
from bids_app.staging.null_studies import generate_null_studies
from bids_app.stats.metrics import is_at_permutation_floor

MAX_NULL_SIMULATIONS = 99
STRONG_LOG_BAYES_FACTOR = 3.0  # a Bayes factor of 20
MIN_SPLIT_LOG_BAYES_FACTOR = -20.0  # below it a split is not tested; true subtypes are seldom so poorly supported
MIN_SUBTYPE_FRACTION = 0.1  # of the patients; a path with fewer describes outliers and not a subtype
_MAX_EXCEEDANCES = 10  # stopping rule of the sequential Monte Carlo p-value (Besag and Clifford 1991)


@dataclass(frozen=True)
class BayesFactorTest:
    """The evidence for an alternative model over a null model. The field names are keys of `verdict.json`."""

    log_bayes_factor: float  # negative if the null model fits better
    p_value: float  # probability, under the null model, of a Bayes factor at least as large
    simulations: int

    @property
    def is_bound(self) -> bool:
        """Whether no simulation reached the observed Bayes factor, so that `p_value` is an upper bound."""
        return bool(is_at_permutation_floor(self.p_value, self.simulations))

    def format_p_value(self) -> str:
        return format_p_expression(self.p_value, is_bound=self.is_bound)


SKIPPED_TEST = BayesFactorTest(np.nan, np.nan, 0)


@dataclass(frozen=True, eq=False)
class _PathModelComparison:
    null_fit: ProgressionPathFit
    alternative_fit: ProgressionPathFit

    @property
    def log_bayes_factor(self) -> float:
        return self.alternative_fit.log_evidence - self.null_fit.log_evidence


type _ModelComparator = Callable[[np.ndarray, np.ndarray], _PathModelComparison]  # of patients' and controls' scores


def _compare_line_with_sequence(scores: np.ndarray, control_scores: np.ndarray) -> _PathModelComparison:
    precision = np.linalg.inv(estimate_shrunk_covariance(control_scores))
    responsibilities = curves.initialise_responsibilities(scores, PATH_POINT_COUNT)
    line_fit, sequence_fit = (
        curves.fit_progression_paths(scores, precision, dictionary, responsibilities, uniform_stages=False)
        for dictionary in (curves.build_linear_shapes(PATH_POINT_COUNT), curves.build_sigmoid_shapes(PATH_POINT_COUNT))
    )
    return _PathModelComparison(line_fit, sequence_fit)


def _compare_one_path_with_two(scores: np.ndarray, control_scores: np.ndarray) -> _PathModelComparison:
    """Compare two paths with the best single path.

    A second path gains from any misfit of the first, which the simulated studies lack. So the single path has as many
    points as the two together, and is started from a smooth path and refitted, to escape local optima. The smooth path
    is no candidate itself, because it can wind through two subtypes. The stages of two paths are uniform, so that they
    cannot divide one course into an early and a late part. One coarse path with fitted stage weights is a candidate
    too, because it fits a few well-separated stages of unequal frequency best.
    """
    point_count = 2 * PATH_POINT_COUNT
    sigmoid_shapes = curves.build_sigmoid_shapes(point_count)
    responsibilities = curves.initialise_responsibilities(scores, point_count)
    precision = np.linalg.inv(estimate_shrunk_covariance(control_scores))
    smooth_fit = curves.fit_smooth_path(scores, precision, responsibilities)
    sigmoid_fit = curves.fit_progression_paths(scores, precision, sigmoid_shapes, smooth_fit.responsibilities)

    residuals = curves.select_best_fit(smooth_fit, sigmoid_fit).compute_residuals(scores)
    precision = np.linalg.inv(estimate_pooled_covariance(control_scores, residuals))
    coarse_shapes = curves.build_sigmoid_shapes(PATH_POINT_COUNT)
    coarse_start = curves.initialise_responsibilities(scores, PATH_POINT_COUNT)
    one_path_fit = curves.select_best_fit(
        curves.fit_progression_paths(scores, precision, coarse_shapes, coarse_start, uniform_stages=False),
        curves.fit_progression_paths(scores, precision, sigmoid_shapes, sigmoid_fit.responsibilities),
        curves.fit_progression_paths(scores, precision, curves.build_linear_shapes(point_count), responsibilities),
    )
    return _PathModelComparison(one_path_fit, curves.fit_two_paths(scores, precision, one_path_fit))


def _run_comparison(sample: BiomarkerSample, compare_models: _ModelComparator) -> _PathModelComparison:
    scores = BiomarkerScaler.fit(sample).transform(sample)
    return compare_models(impute_missing_scores(scores[sample.is_patient]), scores[~sample.is_patient])


def _calibrate_bayes_factor(
    sample: BiomarkerSample, compare_models: _ModelComparator, observed: _PathModelComparison, rng: np.random.Generator
) -> BayesFactorTest:
    """Compare `observed`, the result of `compare_models` for `sample`, with studies simulated from its null fit."""
    scores = replace(sample, values=BiomarkerScaler.fit(sample).transform(sample))
    null_studies = generate_null_studies(scores, observed.null_fit, rng)
    exceedance_count = 0
    simulation_count = 0
    while simulation_count < MAX_NULL_SIMULATIONS and exceedance_count < _MAX_EXCEEDANCES:
        simulated = _run_comparison(next(null_studies), compare_models)
        exceedance_count += simulated.log_bayes_factor >= observed.log_bayes_factor
        simulation_count += 1
    if exceedance_count == _MAX_EXCEEDANCES:
        p_value = exceedance_count / simulation_count
    else:
        p_value = (exceedance_count + 1) / (simulation_count + 1)
    return BayesFactorTest(observed.log_bayes_factor, p_value, simulation_count)


def compute_order_evidence(sample: BiomarkerSample, rng: np.random.Generator) -> BayesFactorTest:
    """Test sequential change against the null model that all biomarkers change proportionally, or not at all."""
    observed = _run_comparison(sample, _compare_line_with_sequence)
    return _calibrate_bayes_factor(sample, _compare_line_with_sequence, observed, rng)


def compute_subtype_evidence(sample: BiomarkerSample, rng: np.random.Generator) -> tuple[BayesFactorTest, float]:
    """Test two ordered paths against the best single path. Also return the fraction of patients on the rarer path.

    The Bayes factor penalises a second path heavily, so a negative one can still be significant. The p-value is NaN
    under `MIN_SPLIT_LOG_BAYES_FACTOR`, and for a fraction under `MIN_SUBTYPE_FRACTION`.
    """
    observed = _run_comparison(sample, _compare_one_path_with_two)
    rarer_fraction = float(observed.alternative_fit.responsibilities.mean(0).reshape(2, -1).sum(1).min())
    if observed.log_bayes_factor <= MIN_SPLIT_LOG_BAYES_FACTOR or rarer_fraction < MIN_SUBTYPE_FRACTION:
        return replace(SKIPPED_TEST, log_bayes_factor=observed.log_bayes_factor), rarer_fraction
    return _calibrate_bayes_factor(sample, _compare_one_path_with_two, observed, rng), rarer_fraction
