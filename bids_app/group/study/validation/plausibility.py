"""Detection of values that cannot be measurements: missing-value codes, other units, and shifted rows.

Each limit lies far beyond any patient's value. Limits are ratios and gaps rather than multiples of the SD, which
skewed measures exceed.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from bids_app.core.messages import Message
from bids_app.dataset.tables.issues import LOCATIONS, ValidationIssue
from bids_app.stats.skew import IQR_PER_SD

# For each missing-value code, its minimum distance from a column's range, in widths of that range. Short and rare codes
# need a larger gap, since a true extreme count could equal them.
_RARE_CODE_GAP = 4
_MIN_GAP_BY_CODE = dict.fromkeys((9999, 99999, 999999, 9999999), 0.5) | {999: 1, 99: 2}
_MIN_GAP_BY_CODE |= dict.fromkeys((9998, 8888, 7777, 998, 888, 777, 88), _RARE_CODE_GAP)
_MIN_GAP_BY_CODE |= {-code: gap for code, gap in _MIN_GAP_BY_CODE.items()}
_MIN_GAP_BY_CODE |= dict.fromkeys((-999, -99, -9, -8, -7, -4, -1), 0.5)

# Limits for cells.
_MIN_INLIER_COUNT = 5  # for a column's range to be used
_RELIABLE_INLIER_COUNT = 20  # with fewer, the limits are widened
_MIN_UPPER_FACTOR = 5  # above the range of a positive column
_MIN_LOWER_FACTOR = 200  # below it; disease can reduce a measure nearly to 0
_POSITIVE_MARGIN_RANGES = 3  # the margin of a wide positive column, in widths of its log range
_SIGNED_MARGIN_RANGES = 50  # the margin of a column that reaches 0, in widths of its range
_MAX_GROUP_CELL_FACTOR = 600  # a larger ratio between groups in any column is a factor of 1,000 in units

# Limits for a row's scale factor, which is its median ratio to the columns' centres.
_MIN_ROW_FACTOR = 7
_MIN_ROW_Z_SCORE = 8  # of the log factor
_MAX_GROUP_ROW_FACTOR = 50  # a larger factor for a whole group is not an effect of disease
_MIN_ROW_COLUMNS = 3
_MAX_ROW_COLUMNS = 60
_TRAINING_RANGE_SDS = 5  # the width of a saved model's range

# Limits for shifted rows.
_SHIFT_MIN_ROWS = 15
_SHIFT_RELIABLE_ROWS = 40  # with fewer, the z-scores are imprecise, and the gain must be larger
_SHIFT_MAX_INCOMPLETE_FRACTION = 0.25  # of the rows whose last cell is missing
_SHIFT_MIN_CELLS = 3
_SHIFT_MIN_GAIN = 30  # the reduction in the sum of squared z-scores when the shift is undone
_SHIFT_MAX_Z_SCORE = 4  # of a cell once the shift is undone; also clips its z-score before that

_MAD_TO_SD = 1.4826


def subsample_rows[Rows: (np.ndarray, pd.Series, pd.DataFrame)](rows: Rows, min_count: int) -> Rows:
    """Return evenly spaced `rows`: at least `min_count` if there are that many, and fewer than twice that."""
    return rows[:: max(len(rows) // min_count, 1)]


def _compute_lower_quantiles(values: np.ndarray, *probabilities: float) -> list[np.ndarray]:
    """Return each column's quantiles without NaN or interpolation, so that a median never falls between two units."""
    sorted_values = np.sort(values, axis=0)
    last_indices = np.maximum((~np.isnan(values)).sum(0) - 1, 0)
    columns = np.arange(values.shape[1])
    return [sorted_values[(probability * last_indices).astype(int), columns] for probability in probabilities]


def _is_listed_code(values: np.ndarray) -> np.ndarray:
    is_code = values == np.rint(values)  # only integers need the slow lookup
    is_code[is_code] = np.isin(values[is_code], list(_MIN_GAP_BY_CODE))
    return is_code


def is_integer_valued(values: np.ndarray) -> np.ndarray:
    """Return whether each column of `values` has only integers and NaN."""
    return ~(np.abs(values - np.rint(values)) > 0).any(0)


@dataclass(frozen=True, eq=False)
class PlausibleRange:
    """The range of the inliers in each column of a table.

    Each field has shape (n_columns,), and each method takes `values` of shape (n_rows, n_columns).
    """

    low: np.ndarray
    high: np.ndarray
    centre: np.ndarray  # NaN unless the column is clearly positive
    inlier_count: np.ndarray  # infinite for a saved model's range

    @classmethod
    def from_bounds(cls, low: np.ndarray, high: np.ndarray) -> PlausibleRange:
        """Create the range of a saved model's training data."""
        return cls(low, high, np.where(low > 0, (low + high) / 2, np.nan), np.full(len(low), np.inf))

    @classmethod
    def from_values(cls, values: np.ndarray) -> PlausibleRange:
        """Estimate each column's range by growing it from the median, until all remaining `values` are outliers."""
        values = np.where(_is_listed_code(values), np.nan, values)
        low_decile, median, high_decile = _compute_lower_quantiles(subsample_rows(values, 2000), 0.1, 0.5, 0.9)
        is_signed = low_decile < 0
        width = high_decile - low_decile
        centre = np.where(~is_signed & (median > 0), median, np.nan)
        floor = np.where(is_signed, low_decile - _MIN_UPPER_FACTOR * width, centre / _MIN_UPPER_FACTOR)
        ceiling = np.where(is_signed, high_decile + _MIN_UPPER_FACTOR * width, centre * _MIN_UPPER_FACTOR)
        is_inlier = ~((values < floor) | (values > ceiling) | np.isnan(values))
        is_count = is_integer_valued(values[:100])  # a count can be 0, even if its observed minimum is 1
        while True:
            inlier_count = is_inlier.sum(0)
            low = np.where(inlier_count > 0, values.min(0, where=is_inlier, initial=np.inf), np.nan)
            high = np.where(inlier_count > 0, values.max(0, where=is_inlier, initial=-np.inf), np.nan)
            plausible_range = cls(np.where(is_count & (low == 1), 0, low), high, centre, inlier_count)
            is_new_inlier = ~(is_inlier | np.isnan(values) | (values == 0))
            if is_new_inlier.any():
                is_new_inlier &= ~plausible_range.is_outlier(values)
            if not is_new_inlier.any():
                return plausible_range
            is_inlier |= is_new_inlier

    @property
    def is_training_range(self) -> bool:
        return bool(np.isinf(self.inlier_count).all())

    @property
    def _small_sample_factor(self) -> np.ndarray:
        """The factor, at least 1, that widens the limits because a small sample underestimates a range."""
        return np.maximum(1, _RELIABLE_INLIER_COUNT / np.maximum(self.inlier_count, 1))

    @property
    def _is_far_from_zero(self) -> np.ndarray:
        return self.low > (self.high - self.low) / 2 * self._small_sample_factor**2

    def is_outlier(self, values: np.ndarray) -> np.ndarray:
        """Return a mask of the `values` that have another order of magnitude than their column, or the wrong sign."""
        low = self.low
        high = self.high
        width = high - low
        factor = self._small_sample_factor
        with np.errstate(all="ignore"):
            ratio = (high / low) ** (_POSITIVE_MARGIN_RANGES * factor)
            margin = np.where(width > 0, _SIGNED_MARGIN_RANGES * factor * width, np.inf)
            ceiling = np.where(low > 0, high * np.maximum(_MIN_UPPER_FACTOR, ratio), high + margin)
            floor = np.where(low > 0, np.minimum(-low, low - _POSITIVE_MARGIN_RANGES * factor * width), low - margin)
            min_positive = np.where(low > 0, low / np.maximum(_MIN_LOWER_FACTOR, ratio), 0)
        is_beyond_limits = (values > ceiling) | (values < floor) | ((values > 0) & (values < min_positive))
        return is_beyond_limits & (self.inlier_count >= _MIN_INLIER_COUNT)

    def is_missing_value_code(self, values: np.ndarray, is_score: bool) -> np.ndarray:
        """Return a mask of the missing-value codes far outside their column's range, or below a non-negative range.

        A single-digit negative number can be a feature's true value, but not that of a non-negative score (`is_score`).
        """
        is_outside = (values < self.low) | (values > self.high)
        rows, columns = np.nonzero(is_outside)
        is_code = _is_listed_code(values[is_outside])
        rows = rows[is_code]
        columns = columns[is_code]
        codes = values[rows, columns]
        low = self.low[columns]
        high = self.high[columns]
        has_range = self.inlier_count[columns] >= _MIN_INLIER_COUNT
        min_gaps = pd.Series(codes).map(_MIN_GAP_BY_CODE).to_numpy()

        is_distant = has_range & (np.maximum(low - codes, codes - high) > min_gaps * (high - low))
        is_distant &= (np.abs(codes) > 9) | self._is_far_from_zero[columns]
        is_common_negative_code = (codes < -9) & (min_gaps < _RARE_CODE_GAP)
        is_negative_score = (codes < 0) & has_range & is_score & (high > -codes)
        mask = np.zeros(values.shape, bool)
        mask[rows, columns] = is_distant | ((low >= 0) & (is_common_negative_code | is_negative_score))
        return mask

    def is_failed_measurement(self, values: np.ndarray) -> np.ndarray:
        """Return a mask of the zeros in columns that are otherwise far from 0, as programs write a failed measurement.

        Columns of small integers are exempt, since a count or a score can be 0.
        """
        is_zero = values == 0
        is_continuous = (np.modf(self.low)[0] > 0) | (np.modf(self.high)[0] > 0) | (self.low > 100)
        has_few_zeros = self.inlier_count >= np.maximum(2 * _MIN_INLIER_COUNT, 3 * is_zero.sum(0))
        return is_zero & (is_continuous & self._is_far_from_zero & has_few_zeros)

    def estimate_row_scale_factors(self, values: np.ndarray) -> np.ndarray:
        """Return each row's median ratio to `centre` if that is implausible, and otherwise NaN; shape (n_rows,)."""
        columns = np.flatnonzero(~np.isnan(self.centre) & (self.inlier_count >= _MIN_INLIER_COUNT))[:_MAX_ROW_COLUMNS]
        if len(columns) < _MIN_ROW_COLUMNS:
            return np.full(len(values), np.nan)
        ratios = pd.DataFrame(values[:, columns] / self.centre[columns])
        log_ratios = np.log(ratios.where(ratios > 0))
        log_factors = log_ratios.median(axis=1).where(log_ratios.count(axis=1) >= _MIN_ROW_COLUMNS)
        if self.is_training_range:  # a column's relative SD is an upper bound on that of the rows' factors
            std = np.median((self.high - self.low)[columns] / self.centre[columns]) / _TRAINING_RANGE_SDS
        else:
            std = _MAD_TO_SD * log_factors.abs().quantile(0.5, "lower")
        is_outlier = log_factors.abs() > max(np.log(_MIN_ROW_FACTOR), _MIN_ROW_Z_SCORE * std)
        while not self.is_training_range:  # rows at the end of a long tail are inliers, since no gap separates them
            low = log_factors[~is_outlier].min()
            high = log_factors[~is_outlier].max()
            is_new_inlier = is_outlier & log_factors.between(2 * low - high, 2 * high - low)
            if not is_new_inlier.any():
                break
            is_outlier &= ~is_new_inlier
        return np.exp(log_factors.where(is_outlier)).to_numpy()


def _is_group_effect(mask: np.ndarray, groups: pd.Series | None) -> np.ndarray:
    """Return whether each column of `mask` is true for at least half of some group, as for a strong biomarker."""
    is_group_effect = np.zeros(mask.shape[1], bool)
    if groups is None or not mask.any():
        return is_group_effect
    for rows in groups.groupby(groups.to_numpy()).indices.values():
        if 1 < len(rows) < len(mask):
            is_group_effect |= mask[rows].sum(0) >= max(len(rows) / 2, 2)
    return is_group_effect


def _find_rescaled_columns(
    table: pd.DataFrame, source_prefix: str, training_range: PlausibleRange
) -> Iterator[ValidationIssue]:
    """Yield an issue for each column that spans under 1/1,000 of `training_range`, as ml do in place of mm³."""
    is_narrow = (table.max() - table.min()).to_numpy() < (training_range.high - training_range.low) / 1000
    narrow_table = table.loc[:, is_narrow]
    for column_name in narrow_table.columns[narrow_table.nunique() >= _MIN_INLIER_COUNT]:
        message = Message(
            "column_in_other_units",
            t"{source_prefix}column {column_name} must be in other units than the study's; convert it",
        )
        yield ValidationIssue(message, column=column_name)


def find_implausible_values(
    table: pd.DataFrame,
    source_prefix: str,
    plausible_range: PlausibleRange,
    groups: pd.Series | None = None,
    is_score: bool = False,
) -> Iterator[ValidationIssue]:
    """Yield an issue for each missing-value code, and for each row, column or cell in other units.

    Parameters
    ----------
    table : DataFrame
        Numeric columns, indexed by visit.
    source_prefix : str
        The start of each message, such as ``"features.tsv: "``.
    plausible_range : PlausibleRange
        The ranges of the columns of `table`.
    groups : Series, optional
        The group of each row. A large difference that is common to a group is accepted as an effect of disease.
    is_score : bool
        Whether the columns are scores or covariates, as opposed to features.
    """
    values = table.to_numpy(float)
    reference = "the study's" if plausible_range.is_training_range else "the other"
    is_code = plausible_range.is_missing_value_code(values, is_score) | plausible_range.is_failed_measurement(values)
    if is_code.any():
        values = np.where(is_code, np.nan, values)

    row_factors = plausible_range.estimate_row_scale_factors(values)
    is_moderate = np.abs(np.log(row_factors)) < np.log(_MAX_GROUP_ROW_FACTOR)
    if _is_group_effect(is_moderate[:, None], groups).item():
        row_factors = np.where(is_moderate, np.nan, row_factors)
    is_rescaled_row = ~np.isnan(row_factors)
    if is_rescaled_row.any():
        column_names = table.columns[~np.isnan(plausible_range.centre)].tolist()
        message = Message(
            "row_in_other_units",
            t"{source_prefix}{LOCATIONS} must be in other units than {reference} rows, in column "
            t"{column_names:list3}; convert each such row",
        )
        for row in np.flatnonzero(is_rescaled_row):
            yield ValidationIssue(message, table.index[row], value=f"{row_factors[row]:.3g} times the typical values")
    elif plausible_range.is_training_range:
        yield from _find_rescaled_columns(table, source_prefix, plausible_range)

    is_outlier = plausible_range.is_outlier(values) & ~is_rescaled_row[:, None]
    if (is_group_effect := _is_group_effect(is_outlier, groups)).any():
        ratios = values / plausible_range.centre
        is_unit_error = (ratios > _MAX_GROUP_CELL_FACTOR) | ((ratios > 0) & (ratios < 1 / _MAX_GROUP_CELL_FACTOR))
        is_outlier &= ~is_group_effect | is_unit_error
    for column, row in np.argwhere((is_code | is_outlier).T):
        column_name = table.columns[column]
        if is_code[row, column]:
            message = Message(
                "missing_value_code",
                t"{source_prefix}column {column_name} has a code for a missing value, for {LOCATIONS}; write n/a "
                t"instead",
            )
        else:
            low = plausible_range.low[column]
            high = plausible_range.high[column]
            message = Message(
                "value_out_of_range",
                t"{source_prefix}column {column_name} is far from {reference} values, about {low:.4g} to {high:.4g}, "
                t"for {LOCATIONS}; check the units, the sign, and the separators for decimals and thousands",
            )
        yield ValidationIssue(message, table.index[row], column_name, f"{table.iat[row, column]:.7g}")


def find_shifted_rows(table: pd.DataFrame, source_prefix: str) -> Iterator[ValidationIssue]:
    """Yield an issue for each row of `table` that lost a cell, so that its later values are one column to the left.

    A spreadsheet pads such a row, so its last cell is missing, and the preceding values fit the next columns much
    better than their own.
    """
    is_incomplete = table.iloc[:, -1].isna()
    if len(table) < _SHIFT_MIN_ROWS or not 0 < is_incomplete.mean() < _SHIFT_MAX_INCOMPLETE_FRACTION:
        return
    low_quartile, median, high_quartile = subsample_rows(table, 500).quantile([0.25, 0.5, 0.75]).to_numpy()
    std = np.where(high_quartile > low_quartile, (high_quartile - low_quartile) / IQR_PER_SD, np.nan)
    values = table[is_incomplete].to_numpy()[:, :-1]
    # The columns are reversed, so that a sum over the shifted cells is a cumulative sum.
    current_z = np.nan_to_num(np.abs(values - median[:-1]) / std[:-1])[:, ::-1]
    restored_z = np.nan_to_num(np.abs(values - median[1:]) / std[1:], nan=_SHIFT_MAX_Z_SCORE - 1)[:, ::-1]
    gains = np.cumsum(np.minimum(current_z, _SHIFT_MAX_Z_SCORE) ** 2 - restored_z**2, axis=1)
    gains[np.maximum.accumulate(restored_z, axis=1) > _SHIFT_MAX_Z_SCORE] = 0
    gains[:, : _SHIFT_MIN_CELLS - 1] = 0
    min_gain = _SHIFT_MIN_GAIN * max(_SHIFT_RELIABLE_ROWS / len(table), 1)
    message = Message(
        "shifted_row",
        t"{source_prefix}the values of {LOCATIONS} appear to be shifted one column to the left; restore the missing "
        t"cell",
    )
    for visit, row_gains in zip(table.index[is_incomplete], gains, strict=True):
        if row_gains.max(initial=0) > min_gain:
            yield ValidationIssue(message, visit, value=f"from about {table.columns[-2 - row_gains.argmax()]}")
