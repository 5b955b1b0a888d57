"""Detection of a participant who has two ids, from feature rows that are identical or improbably close."""

import numpy as np
import pandas as pd
from scipy import stats
from scipy.spatial import KDTree

from bids_app.dataset.layout import VisitId

_MIN_DISTINCT_VALUES = 8  # of a row, for two participants not to have it by chance
_HASHED_COLUMN_COUNT = 200  # approximate size of the sample of columns by which identical rows are found
_MAX_DISTANCE_COLUMNS = 32  # in which distances are computed
_MIN_DISTANCE_COLUMNS = 3
_SEARCH_COLUMN_COUNT = 6  # in which candidate pairs are searched
_SEARCH_NEIGHBOUR_COUNT = 3  # including the point itself
_MIN_OBSERVED_FRACTION = 0.8  # of a row or a column
_REFERENCE_NEIGHBOUR = 8  # k, where the distance to the k-th neighbour is the local scale
_FALSE_POSITIVE_RATE = 1e-6  # per table
_MAX_DISTANCE_RATIO = 0.15  # to the local scale; twins are no closer
_MAX_INTERVENING_FRACTION = 0.02  # of the rows that rank between a pair, averaged over columns
_MIN_EIGENVALUE = 0.01  # of the standardised columns' covariance, for a direction to count as a dimension


def _find_identical_rows(values: np.ndarray) -> list[tuple[int, int]]:
    first_row_by_bytes: dict[bytes, int] = {}
    column_step = max(values.shape[1] // _HASHED_COLUMN_COUNT, 1)
    sample = np.nan_to_num(values[:, ::column_step]) + 0.0  # adding 0.0 converts -0.0 to 0.0
    pairs = [(first_row_by_bytes.setdefault(cells.tobytes(), row), row) for row, cells in enumerate(sample)]
    return [
        (first_row, row)
        for first_row, row in pairs
        if first_row != row
        and np.array_equal(values[first_row], values[row], equal_nan=True)
        and len(np.unique(values[row])) >= _MIN_DISTINCT_VALUES
    ]


def _standardise_continuous_columns(values: np.ndarray) -> pd.DataFrame:
    """Return a sample of the continuous columns of `values`, robustly scaled, with arcsinh to shorten their tails.

    Rows with many missing values are dropped; the index holds the original row numbers.
    """
    table = pd.DataFrame(values[:, :: max(values.shape[1] // (2 * _MAX_DISTANCE_COLUMNS), 1)])
    iqr = table.quantile(0.75) - table.quantile(0.25)
    is_continuous = (table.nunique() >= min(len(table) / 4, 20)) & (iqr > 0)
    is_usable = is_continuous & (table.notna().mean() > _MIN_OBSERVED_FRACTION)
    table = np.arcsinh((table - table.median()) / iqr).loc[:, is_usable].iloc[:, :_MAX_DISTANCE_COLUMNS]
    return table[table.notna().mean(axis=1) > _MIN_OBSERVED_FRACTION].fillna(0)


def _find_rank_adjacent_pairs(points: np.ndarray) -> np.ndarray:
    """Return the row indices, shape (n_pairs, 2), of near neighbours between which few other `points` rank."""
    search_points = points[:, :_SEARCH_COLUMN_COUNT]
    _, neighbours = KDTree(search_points).query(search_points, k=_SEARCH_NEIGHBOUR_COUNT)
    rows = np.repeat(np.arange(len(points)), _SEARCH_NEIGHBOUR_COUNT)
    pairs = np.unique(np.sort([rows, neighbours.ravel()], axis=0), axis=1).T
    pairs = pairs[pairs[:, 0] != pairs[:, 1]]
    min_ranks = stats.rankdata(points, "min", axis=0)[pairs]
    max_ranks = stats.rankdata(points, "max", axis=0)[pairs]
    intervening_counts = max_ranks.max(1) - min_ranks.min(1) - 1
    return pairs[intervening_counts.mean(1) <= _MAX_INTERVENING_FRACTION * len(points)]


def _find_near_identical_rows(values: np.ndarray) -> list[tuple[int, int]]:
    """Return the pairs of rows that are too close for chance, as are a row and its rounded or reprocessed copy.

    In d dimensions, the distance to a point's nearest neighbour is under a fraction t of the distance to its k-th with
    a probability of about k t^d, whatever the distribution.
    """
    table = _standardise_continuous_columns(values)
    points = table.to_numpy()
    if len(points) <= _REFERENCE_NEIGHBOUR or points.shape[1] < _MIN_DISTANCE_COLUMNS:
        return []
    dimension_count = max(int((np.linalg.eigvalsh(np.cov(points.T)) > _MIN_EIGENVALUE).sum()), 1)
    chance_ratio = (_FALSE_POSITIVE_RATE / _REFERENCE_NEIGHBOUR / len(points)) ** (1 / dimension_count)
    max_ratio = min(chance_ratio, _MAX_DISTANCE_RATIO)
    # Rounding can make two rows equal, so the columns' resolution is a lower bound on each distance.
    steps = pd.DataFrame(np.diff(np.sort(points, axis=0), axis=0))
    resolution = np.linalg.norm(steps[steps > 0].min()) / 2
    first_rows, second_rows = _find_rank_adjacent_pairs(points).T
    distances = np.maximum(np.linalg.norm(points[first_rows] - points[second_rows], axis=1), resolution)
    local_scales = KDTree(points).query(points[first_rows], k=[_REFERENCE_NEIGHBOUR + 1])[0][:, 0]
    is_duplicate = distances < max_ratio * local_scales
    return list(zip(table.index[first_rows[is_duplicate]], table.index[second_rows[is_duplicate]], strict=True))


def find_duplicate_participants(table: pd.DataFrame) -> list[tuple[VisitId, VisitId]]:
    """Return the pairs of visits in the feature `table` that have different participant ids but duplicate values."""
    if table.empty:
        return []
    values = table.to_numpy(float)
    visits = table.index
    pairs = sorted({tuple(sorted(pair)) for pair in _find_identical_rows(values) + _find_near_identical_rows(values)})
    return [(visits[first], visits[second]) for first, second in pairs if visits[first][0] != visits[second][0]]
