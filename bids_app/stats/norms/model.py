"""The fitted norms.

Each feature, or its logarithm, is regressed on the covariates. Each site has a location and a scale, the scale varies
with age, and the residuals have a skew; all are shrunk across features. Outliers are left out of the fit.

An ordinary z-score is too large if the controls are few, or the participant is unlike them in a covariate. Each score
is therefore a t statistic for one new case (Crawford and Garthwaite 2006), converted to the z of equal tail area.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from bids_app.stats.missingness import group_columns_by_missingness
from bids_app.stats.norms.design import (
    EncodedParticipants,
    ParticipantVariables,
    compute_leverages,
    compute_term_scales,
    to_participant_variables,
)
from bids_app.stats.norms.distribution import PredictiveDistribution
from bids_app.stats.norms.scale import ResidualScale
from bids_app.stats.norms.support import MeasureSupport
from bids_app.stats.skew import SkewTransform, apply_log_transform, invert_log_transform
from bids_app.stats.variables import DummyCoding


@dataclass(frozen=True, eq=False)
class ControlNorms:
    """The distribution of each feature in controls, conditional on the covariates."""

    coding: DummyCoding
    covariate_means: np.ndarray  # of the coding's columns, then of the age spline's basis
    coefficients: np.ndarray  # (feature, term); the first term is the intercept
    pattern_indices: np.ndarray  # (feature,); the index of each feature's missingness pattern
    inverse_gram_matrices: np.ndarray  # (pattern, term, term)
    degrees_of_freedom: np.ndarray  # (pattern,)
    sds: np.ndarray  # NaN where there are too few controls
    knots: np.ndarray  # of the age spline; the first and last span the controls' ages
    log_offsets: np.ndarray  # added to a feature before its logarithm; 0 for no log transform
    residual_scale: ResidualScale
    between_site_variance: np.ndarray  # added to the variance at a site without controls
    skew: SkewTransform
    support: MeasureSupport
    square_correlation: float  # between two features' squared z-scores, on average; NaN if unknown

    def pool_leverages(self, values: np.ndarray, reference_covariates: pd.DataFrame) -> ControlNorms:
        """Return norms whose inverse Gram matrices are all multiples of one, so that their differences are empty.

        Parameters
        ----------
        values : ndarray of shape (control_count, feature_count)
            The values that the norms were fitted on, after `support.mask_zeros`. Each matrix is scaled to its features'
            number of observations.
        reference_covariates : DataFrame
            The covariates of the controls that make the one matrix.
        """
        encoded = EncodedParticipants.from_variables(
            to_participant_variables(reference_covariates), self.coding, self.knots
        )
        terms = encoded.build_terms(self.covariate_means)
        scales = compute_term_scales(terms)
        _, inverse, _ = compute_leverages(np.zeros((len(terms), 1)), terms * scales)
        observed_counts = np.array([is_observed.sum() for is_observed, _ in group_columns_by_missingness(values)])
        factors = len(terms) / np.maximum(observed_counts, 1)
        return replace(self, inverse_gram_matrices=factors[:, None, None] * inverse * np.outer(scales, scales))

    def to_model_scale(self, values: np.ndarray) -> np.ndarray:
        """Put `values` on the scale of `sds`, with NaN for the zeros of a point mass."""
        return apply_log_transform(self.support.mask_zeros(values), self.log_offsets)

    def to_measurement_scale(self, model_values: np.ndarray) -> np.ndarray:
        """Invert the log transforms of `to_model_scale`."""
        return invert_log_transform(model_values, self.log_offsets)

    def predict_distribution(self, participants: Sequence[ParticipantVariables]) -> PredictiveDistribution:
        """Return the distribution of the features of controls who have the covariates of `participants`."""
        encoded = EncodedParticipants.from_variables(participants, self.coding, self.knots)
        terms = encoded.build_terms(self.covariate_means)
        pattern_leverages = np.column_stack(
            [(terms @ inverse * terms).sum(1) for inverse in self.inverse_gram_matrices]
        )
        sds = self.sds * self.residual_scale.compute_factors(encoded.ages, self.knots, encoded.sites)
        variances = sds**2 * (1 + pattern_leverages[:, self.pattern_indices])
        return PredictiveDistribution(
            centres=terms @ self.coefficients.T,
            scales=np.sqrt(variances + np.outer(encoded.sites < 0, self.between_site_variance)),
            zero_probabilities=self.support.predict_zero_probabilities(terms),
            degrees_of_freedom=self.degrees_of_freedom[self.pattern_indices],
            log_offsets=self.log_offsets,
            skew=self.skew,
            support=self.support,
        )

    def is_age_out_of_range(self, age: object) -> bool:
        """Return whether `age` is known and lies outside the controls' range."""
        return isinstance(age, float) and len(self.knots) > 0 and bool(age < self.knots[0] or age > self.knots[-1])

    def select_feature(self, index: int) -> ControlNorms:
        """Return the norms of the feature at `index` alone."""
        rows = [index]
        patterns = self.pattern_indices[rows]
        scale = self.residual_scale
        skew = self.skew
        support = self.support
        return replace(
            self,
            coefficients=self.coefficients[rows],
            pattern_indices=np.zeros(1, int),
            inverse_gram_matrices=self.inverse_gram_matrices[patterns],
            degrees_of_freedom=self.degrees_of_freedom[patterns],
            sds=self.sds[rows],
            log_offsets=self.log_offsets[rows],
            residual_scale=ResidualScale(scale.age_coefficients[:, rows], scale.site_factors[:, rows]),
            between_site_variance=self.between_site_variance[rows],
            skew=SkewTransform(skew.curvatures[rows], skew.centres[rows], skew.scales[rows]),
            support=MeasureSupport(
                support.bounds[:, rows],
                support.is_count[rows],
                support.has_point_mass[rows],
                support.zero_coefficients[rows],
            ),
        )

    @property
    def largest_site(self) -> str | None:
        """The site with the most controls, or None if site is not a covariate."""
        sites = self.coding.levels.get("site", [])
        fractions = {site: self.covariate_means[index] for site, index in self.coding.get_level_columns("site").items()}
        remainder = 1 - sum(fractions.values())  # the first of two sites has no column
        return max(sites, key=lambda site: fractions.get(site, remainder), default=None)
