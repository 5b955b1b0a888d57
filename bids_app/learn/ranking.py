"""Feature ranking for two classes, by Fisher ratio or ReliefF.

`labellings` are boolean arrays of shape (labelling, row), true for the positive class.

ReliefF (Kononenko 1994) rewards a feature that differs between nearest neighbours of different classes (misses), and
penalises one that differs between those of the same class (hits). Differences are fractions of each feature's range,
and distances are their sums.
"""

from collections.abc import Iterable, Iterator

import numpy as np

from bids_app.core.runtime.kernels import finite_kernel, kernel, reduction_kernel

RELIEFF_NEIGHBOUR_COUNT = 10
_BLOCK_WIDTH = 1024  # columns that fit in the CPU cache together
_MAX_BATCH_ELEMENTS = 20_000_000  # limits the memory of one batch of labellings


@reduction_kernel
def _add_pairwise_maxima(block: np.ndarray, width: int, sums: np.ndarray) -> None:
    """Add the sum of `max(block[i], block[j])` over the first `width` columns to `sums[i, j]`, for i <= j."""
    for first in range(0, len(sums), 4):  # 4 x 2 register tiles, so that each load serves several pairs
        a, b, c, d = block[first], block[first + 1], block[first + 2], block[first + 3]
        for j in range(first, len(sums), 2):
            e = block[j]
            f = block[j + 1]
            ae = be = ce = de = af = bf = cf = df = np.float32(0)
            for k in range(width):
                ae, be, ce, de = ae + max(a[k], e[k]), be + max(b[k], e[k]), ce + max(c[k], e[k]), de + max(d[k], e[k])
                af, bf, cf, df = af + max(a[k], f[k]), bf + max(b[k], f[k]), cf + max(c[k], f[k]), df + max(d[k], f[k])
            for index, total in enumerate((ae, be, ce, de, af, bf, cf, df)):
                row = first + index % 4
                column = j + index // 4
                if row <= column < len(sums):
                    sums[row, column] += total


@finite_kernel
def _write_normalised_block(values: np.ndarray, start: int, inverse_ranges: np.ndarray, block: np.ndarray) -> None:
    """Write `(values - values[0]) / range` to `block` and `1 / range` to `inverse_ranges`, from column `start`."""
    width = len(inverse_ranges)
    first_row = values[0, start:]
    low = np.zeros(width, np.float32)
    high = np.zeros(width, np.float32)
    for i in range(len(values)):
        row = values[i, start:]
        normalised = block[i]
        for k in range(width):
            offset = np.float32(row[k] - first_row[k])
            normalised[k] = offset
            low[k] = min(low[k], offset)
            high[k] = max(high[k], offset)
    for k in range(width):
        inverse_ranges[k] = 1 / (high[k] - low[k]) if high[k] > low[k] else 0
    for i in range(len(values)):
        normalised = block[i]
        for k in range(width):
            normalised[k] *= inverse_ranges[k]


def _compute_distances(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the range-normalised Manhattan distances between the rows of `values`, and 1 / each column's range.

    It uses |a - b| = 2 max(a, b) - a - b, which takes fewer operations. The diagonal of the maxima holds the row sums.
    """
    row_count, column_count = values.shape
    sums = np.zeros((row_count, row_count))
    scale = np.zeros(column_count, values.dtype)
    block = np.zeros((row_count + 3, _BLOCK_WIDTH), np.float32)
    for start in range(0, column_count, _BLOCK_WIDTH):
        inverse_ranges = scale[start : start + _BLOCK_WIDTH]
        _write_normalised_block(values, start, inverse_ranges, block)
        _add_pairwise_maxima(block, len(inverse_ranges), sums)
    row_sums = sums.diagonal()
    upper = np.triu(2 * sums - row_sums - row_sums[:, None])
    return upper + upper.T, scale


@kernel
def _add_pair_weights(neighbour_indices: np.ndarray, is_positive: np.ndarray, out: np.ndarray) -> None:
    """Add each pair's ReliefF weight to the upper triangle of `out`: positive for a miss, negative for a hit."""
    row_count = len(is_positive)
    positive_count = is_positive.sum()
    for i in range(row_count):
        class_size = positive_count if is_positive[i] else row_count - positive_count
        hit_count = min(RELIEFF_NEIGHBOUR_COUNT, class_size - 1)
        miss_count = min(RELIEFF_NEIGHBOUR_COUNT, row_count - class_size)
        remaining_hits = hit_count
        remaining_misses = miss_count
        for j in neighbour_indices[i]:
            if j != i and is_positive[j] == is_positive[i] and remaining_hits:
                out[min(i, j), max(i, j)] -= 1 / (row_count * hit_count)
                remaining_hits -= 1
            elif is_positive[j] != is_positive[i] and remaining_misses:
                out[min(i, j), max(i, j)] += 1 / (row_count * miss_count)
                remaining_misses -= 1


@reduction_kernel
def _add_weighted_differences(values: np.ndarray, pair_weights: np.ndarray, out: np.ndarray) -> None:
    """Add the sum of `pair_weights[l, i, j] * |values[i] - values[j]|` over all pairs to `out[l]`.

    Neighbours are processed four at a time, and padded with the row itself, whose difference is 0.
    """
    row_count, column_count = values.shape
    neighbours = np.empty(row_count + 4, np.int64)
    for start in range(0, column_count, _BLOCK_WIDTH):
        width = min(_BLOCK_WIDTH, column_count - start)
        for index in range(len(pair_weights)):
            sums = out[index, start:]
            for i in range(row_count):
                row = values[i, start:]
                weights = pair_weights[index, i]
                neighbour_count = 0
                for j in range(i + 1, row_count):
                    neighbours[neighbour_count] = j
                    neighbour_count += weights[j] != 0
                for padding_index in range(neighbour_count, neighbour_count + 4):
                    neighbours[padding_index] = i
                for first in range(0, neighbour_count, 4):
                    p, q, r, s = neighbours[first], neighbours[first + 1], neighbours[first + 2], neighbours[first + 3]
                    a, b, c, d = values[p, start:], values[q, start:], values[r, start:], values[s, start:]
                    wa, wb, wc, wd = weights[p], weights[q], weights[r], weights[s]
                    for k in range(width):
                        x = row[k]
                        partial_sum = sums[k] + wa * abs(x - a[k]) + wb * abs(x - b[k])
                        sums[k] = partial_sum + wc * abs(x - c[k]) + wd * abs(x - d[k])


def iter_relieff_weights(values: np.ndarray, batches: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """Yield ReliefF weights of shape (labelling, feature) for each of `batches`, from one distance matrix."""
    distances, scale = _compute_distances(values)
    neighbour_indices = np.argsort(distances, axis=1, kind="stable")
    for labellings in batches:
        pair_weights = np.zeros((len(labellings), *distances.shape), values.dtype)
        for is_positive, out in zip(labellings, pair_weights, strict=True):
            _add_pair_weights(neighbour_indices, is_positive, out)
        weights = np.zeros((len(labellings), values.shape[1]), values.dtype)
        _add_weighted_differences(values, pair_weights, weights)
        yield weights * scale


@kernel
def compute_fisher_ratios(values: np.ndarray, labellings: np.ndarray) -> np.ndarray:
    """Return (mean₁ - mean₂)² / (variance₁ + variance₂), with sample variances, as (labelling, column)."""
    ratios = np.empty((len(labellings), values.shape[1]))
    for index, is_positive in enumerate(labellings):
        counts = np.zeros(2)
        sums = np.zeros((2, values.shape[1]))
        squares = np.zeros((2, values.shape[1]))
        for row in range(len(values)):
            group = int(is_positive[row])
            counts[group] += 1
            for column in range(values.shape[1]):
                value = values[row, column] - values[0, column]  # centred to avoid cancellation
                sums[group, column] += value
                squares[group, column] += value * value
        for column in range(values.shape[1]):
            negative_mean = sums[0, column] / max(counts[0], 1)
            positive_mean = sums[1, column] / max(counts[1], 1)
            variance_sum = (squares[0, column] - counts[0] * negative_mean * negative_mean) / max(counts[0] - 1, 1)
            variance_sum += (squares[1, column] - counts[1] * positive_mean * positive_mean) / max(counts[1] - 1, 1)
            ratios[index, column] = (negative_mean - positive_mean) ** 2 / max(variance_sum, 1e-300)
    return ratios


def _iter_fisher_ratios(values: np.ndarray, batches: list[np.ndarray]) -> Iterator[np.ndarray]:
    return (compute_fisher_ratios(values, labellings) for labellings in batches)


def _find_top_indices(scores: np.ndarray, count: int) -> np.ndarray:
    """Return the indices of the `count` highest `scores` in each row, in descending order of score."""
    if scores.shape[1] <= 2 * count:
        return np.argsort(-scores, axis=1, kind="stable")[:, :count]
    top_indices = np.sort(np.argpartition(-scores, count, axis=1)[:, :count], axis=1)
    return np.take_along_axis(top_indices, _find_top_indices(np.take_along_axis(scores, top_indices, 1), count), 1)


def rank_features(values: np.ndarray, labellings: np.ndarray, method: str, count: int) -> np.ndarray:
    """Return the `count` best column indices for each labelling, best first. `method` is "fisher" or "relieff"."""
    batch_size = max(_MAX_BATCH_ELEMENTS // max(values.shape[1], len(values) ** 2), 1)
    batches = [
        np.ascontiguousarray(labellings[start : start + batch_size]) for start in range(0, len(labellings), batch_size)
    ]
    iter_scores = {"fisher": _iter_fisher_ratios, "relieff": iter_relieff_weights}[method]
    return np.concatenate(
        [_find_top_indices(scores, count) for scores in iter_scores(np.ascontiguousarray(values), batches)]
    )
