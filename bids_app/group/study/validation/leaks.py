"""Detection of columns that are not measurements: copies of the diagnosis or of a covariate, and row indices."""

import re
from collections.abc import Iterator

import numpy as np
import pandas as pd
from scipy import stats

from bids_app.group.study.validation.plausibility import is_integer_valued, subsample_rows
from bids_app.stats.variables import is_numeric_column

_DIAGNOSIS_NAME = re.compile(
    r"(^|[\W_])(dx|diag\w*|group|label|class|status|cohort|case|patient|control"
    r"|duration|onset|ledd|\w*updrs\w*|hoehn|psprs|edss|alsfrs\w*)($|[\W_])"  # variables that only patients have
)
_ID_NAME = re.compile(r"(.*[\W_])?(id|mrn|rid)|(record|subject|participant|patient|study|scan)[\W_]?(id|no|nr|num\w*)?")
_INDEX_NAME = re.compile(r"unnamed: \d+|index|idx|row[\W_]?(number|no|num)?|n[or]\.?|#|x|\.\.\.\d+")

_FALSE_POSITIVE_RATE = 1e-3  # per table
_MIN_CONSTANT_FRACTION = 0.95  # of a group; a diagnosis that was entered twice may differ for a few participants
_SUSPECT_NAME_CONSTANT_FRACTION = 0.8  # suffices for a column that matches _DIAGNOSIS_NAME
_SUSPECT_NAME_ALPHA = 0.05
_MAX_CODE_COUNT = 8
_MIN_GAP_IN_RANGES = 10  # between groups: about 30 SDs, which no biomarker reaches
_MIN_PARTICIPANTS = 10
_MIN_COPY_CORRELATION = 0.998  # of a variable with its copy, even a rounded one
_MIN_TIE_FRACTION = 0.25  # of a column that may hold codes
_MIN_AGREEING_PARTICIPANTS = 16  # for a few levels not to agree by chance


def _is_quantitative(values: np.ndarray) -> bool:
    """Return whether `values` are neither binary nor small integer codes."""
    distinct_values = np.unique(values)
    return len(distinct_values) > 2 and not np.isin(distinct_values, range(_MAX_CODE_COUNT)).all()


def find_label_leak_columns(table: pd.DataFrame, groups: pd.Series) -> Iterator[tuple[str, str, float]]:
    """Yield (column, group, value) where a column has `value` in nearly all of `group`, and rarely in another group.

    Even a strong biomarker varies within a group, unless the whole group is at 0. `groups` has one label for each row
    of `table`.
    """
    values = table.to_numpy(float)
    rows_by_group = {group: rows for group, rows in groups.groupby(groups.to_numpy()).indices.items() if len(rows) > 1}
    has_suspect_name = np.array([bool(_DIAGNOSIS_NAME.search(name.casefold())) for name in table.columns])
    min_fractions = np.where(has_suspect_name, _SUSPECT_NAME_CONSTANT_FRACTION, _MIN_CONSTANT_FRACTION)
    reported_columns = set()
    for group, group_rows in rows_by_group.items():
        sample = pd.DataFrame(values[subsample_rows(group_rows, 200)])
        medians = sample.median().to_numpy()
        candidates = np.flatnonzero((sample == medians).sum().to_numpy() > sample.count().to_numpy() / 2)
        for column in candidates:
            is_observed = ~np.isnan(values[:, column])
            is_equal = values[:, column] == medians[column]
            is_different = is_observed & ~is_equal
            counts = {name: (is_equal[rows].sum(), is_different[rows].sum()) for name, rows in rows_by_group.items()}
            if column in reported_columns or counts[group][0] < min_fractions[column] * sum(counts[group]):
                continue
            if medians[column] == 0 and not has_suspect_name[column] and _is_quantitative(values[is_observed, column]):
                continue  # a floor effect, as of a lesion load in controls
            p_values = [
                stats.fisher_exact([counts[group], (equal_count, different_count)]).pvalue
                for equal_count, different_count in counts.values()
                if 0 < min_fractions[column] * (equal_count + different_count) <= different_count
            ]
            alpha = _SUSPECT_NAME_ALPHA if has_suspect_name[column] else _FALSE_POSITIVE_RATE / len(candidates)
            if min(p_values, default=1) < alpha:
                reported_columns.add(column)
                yield table.columns[column], group, medians[column]


def find_noisy_label_columns(table: pd.DataFrame, groups: pd.Series) -> pd.Index:
    """Return the columns in which the gap between two `groups` is so large that they must be a label plus noise."""
    by_group = subsample_rows(table, 500).groupby(groups)
    is_large_group = by_group.count() >= _MIN_PARTICIPANTS / 2
    minima = by_group.min().where(is_large_group)
    maxima = by_group.max().where(is_large_group)
    max_range = (maxima - minima).max()
    return table.columns[(max_range > 0) & (minima.max() - maxima.min() > _MIN_GAP_IN_RANGES * max_range)]


def _is_enumeration(integers: np.ndarray) -> bool:
    """Return whether `integers` are distinct, and consecutive or so dense that measurements would have had a tie."""
    count = len(integers)
    if count < _MIN_PARTICIPANTS or len(np.unique(integers)) < count:
        return False
    span = np.ptp(integers) + 1
    expected_tie_count = count * (count - 1) / (2 * span)
    return span == count or expected_tie_count > -np.log(_FALSE_POSITIVE_RATE / 100)


def is_id_column_name(name: str) -> bool:
    return bool(_ID_NAME.fullmatch(name.casefold()))


def find_index_columns(table: pd.DataFrame) -> list[str]:
    """Return the columns that number the rows or the participants of `table`, which is indexed by visit."""
    values = table.to_numpy(float)
    participant_ids = table.index.get_level_values(0)
    is_first_visit = ~participant_ids.duplicated()
    id_digits = participant_ids[is_first_visit].str.extract(r"(\d{1,15})\D*$", expand=False)
    id_numbers = pd.to_numeric(id_digits).to_numpy(float)
    integer_columns = np.flatnonzero(is_integer_valued(values[:100]))
    has_ties = (np.diff(np.sort(values[np.ix_(is_first_visit, integer_columns)], axis=0), axis=0) == 0).any(0)
    index_columns = []
    for column in integer_columns[~has_ties]:
        name = table.columns[column]
        cells = values[:, column]
        is_observed = ~np.isnan(cells)
        if not is_observed[is_first_visit].any() or not is_integer_valued(cells):
            continue
        participant_values = cells[is_first_visit & is_observed]
        steps = np.diff(participant_values[np.argsort(id_numbers[is_observed[is_first_visit]])])
        is_monotonic_in_ids = len(participant_values) >= _MIN_PARTICIPANTS and ((steps > 0).all() or (steps < 0).all())
        if (
            is_id_column_name(name)
            or _INDEX_NAME.fullmatch(name.casefold())
            or is_monotonic_in_ids
            or _is_enumeration(participant_values)
            or _is_enumeration(cells[is_observed])
        ):
            index_columns.append(name)
    return index_columns


def has_group_difference(column: pd.Series, groups: pd.Series) -> bool:
    """Return whether `column` differs between `groups` by the Kruskal-Wallis test."""
    samples = [sample.to_numpy() for _, sample in column.dropna().groupby(groups)]
    return len(samples) > 1 and stats.kruskal(*samples).pvalue < _FALSE_POSITIVE_RATE


def _centre_columns(values: np.ndarray, is_observed: np.ndarray) -> np.ndarray:
    """Subtract from each column of `values` its mean over `is_observed`, and set the other cells to 0."""
    values = np.where(is_observed, values, 0)
    return np.where(is_observed, values - values.sum(0) / is_observed.sum(0), 0)


def _find_numeric_copies(table: pd.DataFrame, variable: pd.Series) -> pd.Index:
    """Return the columns of `table` that are a linear function of `variable`, up to rounding."""
    sample = subsample_rows(variable.dropna(), 1000)
    values = table.loc[sample.index].to_numpy(float)
    is_observed = ~np.isnan(values)
    with np.errstate(all="ignore"):
        x = _centre_columns(values, is_observed)
        y = _centre_columns(sample.to_numpy()[:, None], is_observed)
        correlation = (x * y).sum(0) / np.sqrt((x**2).sum(0) * (y**2).sum(0))
    return table.columns[(np.abs(correlation) > _MIN_COPY_CORRELATION) & (is_observed.sum(0) >= _MIN_PARTICIPANTS)]


def _find_categorical_copies(table: pd.DataFrame, variable: pd.Series) -> pd.Index:
    """Return the columns of `table` that have one value for each level of `variable`, as codes and indicators do."""
    if not 1 < variable.nunique() <= variable.count() - _MIN_PARTICIPANTS:
        return table.columns[:0]
    is_tie = np.diff(np.sort(table[:200], axis=0), axis=0) == 0
    candidates = table.loc[:, is_tie.mean(0) > _MIN_TIE_FRACTION]
    by_level = candidates.groupby(variable)
    minima = by_level.min()
    maxima = by_level.max()
    varies_within_level = (maxima > minima).any()
    varies_between_levels = minima.max() > minima.min()
    agreeing_counts = candidates[variable.notna()].count() - minima.count()  # each level's first row agrees trivially
    is_copy = ~varies_within_level & varies_between_levels & (agreeing_counts >= _MIN_AGREEING_PARTICIPANTS)
    return candidates.columns[is_copy]


def find_covariate_duplicates(table: pd.DataFrame, variables: pd.DataFrame) -> dict[str, str]:
    """Map each column of `table` that duplicates one of `variables`, in any units or coding, to the first such name."""
    variable_by_column: dict[str, str] = {}
    for name, variable in variables.items():
        find_copies = _find_numeric_copies if is_numeric_column(variable) else _find_categorical_copies
        variable_by_column = dict.fromkeys(find_copies(table, variable), str(name)) | variable_by_column
    return variable_by_column
