"""Novelty detection by the Mahalanobis distance to the nearest group: an unseen disorder is far from every group."""

from dataclasses import dataclass, replace

import numpy as np

from bids_app.stats import folds
from bids_app.stats.adjustment import CovariateAdjustment, DesignMatrix

MAX_COVARIANCE_FEATURES = 1000  # above it, a covariance is too large to save and too noisy to be useful
_FOLD_COUNT = 10
_THRESHOLD_QUANTILE = 0.95  # of the training participants' held-out distances


@dataclass(frozen=True, eq=False)
class NearestCentroidModel:
    adjustment: CovariateAdjustment
    centroids: np.ndarray  # (group, feature), adjusted
    precision: np.ndarray  # inverse of the within-group covariance, with Ledoit-Wolf shrinkage
    distance_threshold: float

    @classmethod
    def _fit_without_threshold(cls, design: DesignMatrix) -> NearestCentroidModel:
        from sklearn.covariance import ledoit_wolf  # slow to import

        adjustment = CovariateAdjustment.fit(design)
        groups = design.group_codes
        values = np.ma.masked_array(adjustment.apply(design, adjustment.scale), np.isnan(design.features))
        centroids = np.array([np.ma.filled(values[groups == group].mean(0), 0) for group in range(groups.max() + 1)])
        residuals = values - centroids[groups]
        stds = np.ma.filled(residuals.std(0), 0)
        inverse_stds = np.divide(1, stds, out=np.zeros_like(stds), where=stds > 1e-6)
        covariance = ledoit_wolf(np.ma.filled(residuals, 0) * inverse_stds, assume_centered=True)[0]
        precision = np.linalg.inv(covariance + 1e-6 * np.eye(len(covariance)))
        return cls(
            replace(adjustment, scale=adjustment.scale * inverse_stds), centroids * inverse_stds, precision, np.inf
        )

    @classmethod
    def fit(cls, design: DesignMatrix, rng: np.random.Generator) -> NearestCentroidModel:
        """Fit to the groups of `design`, and set `distance_threshold` by cross-validation."""
        splits = folds.make_stratified_folds(design.group_codes, _FOLD_COUNT, rng)
        held_out_distances = [
            cls._fit_without_threshold(design.select_rows(train)).compute_distances(design.select_rows(test))
            for train, test in splits
        ]
        threshold = float(np.quantile(np.concatenate(held_out_distances), _THRESHOLD_QUANTILE))
        return replace(cls._fit_without_threshold(design), distance_threshold=threshold)

    def compute_distances(self, design: DesignMatrix) -> np.ndarray:
        """Return each row's Mahalanobis distance to the nearest centroid, divided by sqrt(observed feature count)."""
        is_missing = np.isnan(design.features)
        differences = (self.adjustment.apply(design, self.adjustment.scale) - self.centroids[:, None]) * ~is_missing
        weighted = differences @ self.precision
        squared_distances = (weighted * differences).sum(-1)
        for row in np.flatnonzero(is_missing.any(1)):  # marginalise over the missing features
            missing_terms = weighted[:, row, is_missing[row]]
            missing_precision = self.precision[np.ix_(is_missing[row], is_missing[row])]
            squared_distances[:, row] -= (missing_terms * np.linalg.solve(missing_precision, missing_terms.T).T).sum(1)
        return np.sqrt(np.maximum(squared_distances.min(0), 0) / np.maximum((~is_missing).sum(1), 1))
