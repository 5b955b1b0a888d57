"""Detection of features and covariates that lie outside the distribution of the training data."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from bids_app.core.messages import Message
from bids_app.stats.variables import is_numeric_column

# The threshold is this multiple of this quantile of the training rows' distances.
_THRESHOLD_FACTOR = 1.2
_THRESHOLD_QUANTILE = 0.99
_MIN_OBSERVED_COUNT = 4  # training values, for a column to enter the distance
_CONSTANT_COLUMN_TOLERANCE = 1e-18  # sum of squares over squared mean, up to which the variance is rounding error
_MIN_VARIANCE_FRACTION = 0.01  # lower bound on a leave-one-out variance, relative to the variance of all rows


@dataclass(frozen=True, eq=False)
class FeatureDistribution:
    """A threshold on the root-mean-square distance of a block's values from their training mean.

    The threshold comes from leave-one-out distances, because a new visit does not contribute to the mean either.
    """

    centre: np.ndarray  # (feature,)
    inverse_std: np.ndarray  # (feature,), with NaN for an ignored feature; a single 1 if distances are unscaled
    distance_threshold: float

    @classmethod
    def from_columns(cls, values: np.ndarray, rows: np.ndarray) -> FeatureDistribution:
        """Fit a distance in units of each column's SD.

        Parameters
        ----------
        values : ndarray of shape (visit, feature)
            NaN marks a missing value. It is read one row at a time, because it may be memory-mapped.
        rows : ndarray of int
            The indices of the training visits.
        """
        counts = sum(np.isfinite(values[row]).astype(float) for row in rows)
        mean = sum(np.nan_to_num(values[row].astype(float)) for row in rows) / np.maximum(counts, 1)
        sum_of_squares = sum(np.nan_to_num(values[row] - mean) ** 2 for row in rows)
        variance = sum_of_squares / np.maximum(counts - 1, 1)
        is_usable = (counts >= _MIN_OBSERVED_COUNT) & (sum_of_squares > _CONSTANT_COLUMN_TOLERANCE * mean**2)

        # A row's deviation from the mean of the other rows is n / (n - 1) times its deviation from the mean of all.
        deviation_factor = counts / np.maximum(counts - 1, 1)
        distances = []
        for row in rows:
            contribution = (values[row] - mean) ** 2 * deviation_factor  # to `sum_of_squares`
            other_rows_variance = np.maximum(
                (sum_of_squares - contribution) / np.maximum(counts - 2, 1), _MIN_VARIANCE_FRACTION * variance
            )
            squared_z_scores = (contribution * deviation_factor)[is_usable] / other_rows_variance[is_usable]
            distances.append(np.sqrt(np.nanmean(squared_z_scores)) if is_usable.any() else 0)
        inverse_std = np.divide(1, np.sqrt(variance), out=np.full(len(mean), np.nan), where=is_usable)
        return cls(mean, inverse_std, _THRESHOLD_FACTOR * float(np.nanquantile(distances, _THRESHOLD_QUANTILE)))

    @classmethod
    def from_voxels(cls, centre: np.ndarray, embeddings: np.ndarray) -> FeatureDistribution:
        """Fit an unscaled distance.

        Parameters
        ----------
        centre : ndarray of shape (voxel,)
            The mean of the training maps.
        embeddings : ndarray of shape (visit, dimension)
            The centred training maps, in coordinates that preserve their norms.
        """
        count = len(embeddings)
        distances = np.linalg.norm(embeddings, axis=1) * count / (count - 1) / np.sqrt(len(centre))
        return cls(centre, np.ones(1), _THRESHOLD_FACTOR * float(np.quantile(distances, _THRESHOLD_QUANTILE)))

    def compute_distance_ratio(self, values: np.ndarray) -> float:
        """Return the distance of `values` divided by the threshold, or 0 if no usable feature is observed."""
        squares = ((values - self.centre) * self.inverse_std) ** 2
        return float(np.sqrt(np.nanmean(squares)) / self.distance_threshold) if np.isfinite(squares).any() else 0.0


def _round_extremes(column: pd.Series) -> tuple[float, float]:
    """Return the minimum and maximum of `column`, rounded to 1/50 to 1/5 of their difference.

    Each is one participant's value, which the saved model must not disclose.
    """
    low = float(column.min())
    high = float(column.max())
    decimals = -int(np.floor(np.log10((high - low) / 5 or abs(high) or 1)))
    return round(low, decimals), round(high, decimals)


def compute_variable_ranges(variables: pd.DataFrame) -> dict[str, list[float]]:
    """Return the training range `[low, high]` of each numeric column of `variables`.

    The range of age is rounded outwards to whole years. Any other is extended by half its width on each side, because
    only a gross difference matters.
    """
    ranges = {}
    for name, column in variables.items():
        if not (is_numeric_column(column) and column.notna().any()):
            continue
        if name == "age":
            ranges["age"] = [float(np.floor(column.min())), float(np.ceil(column.max()))]
        else:
            low, high = _round_extremes(column)
            ranges[str(name)] = [1.5 * low - high / 2, 1.5 * high - low / 2]
    return ranges


def list_out_of_range_warnings(ranges: Mapping[str, list[float]], variables: Mapping[str, Any]) -> list[Message]:
    """Return a warning for each of one visit's `variables` that lies outside its entry in `ranges`."""
    return [
        Message(
            "variable_outside_training_range",
            t"{name:variable} {value:.4g} is outside the training range, {low:.4g} to {high:.4g}",
        )
        for name, (low, high) in ranges.items()
        if isinstance(value := variables.get(name), float) and (value < low or value > high)
    ]
