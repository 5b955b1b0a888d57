"""Grouping of features by missingness pattern, so that each group can share one regression."""

from collections import defaultdict

import numpy as np


def group_columns_by_missingness(values: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return the observed-row mask and the column indices of each missingness pattern in (row, feature) `values`."""
    is_observed = np.isfinite(values).T.copy()
    columns_by_pattern = defaultdict(list)
    for column, row_mask in enumerate(is_observed):
        columns_by_pattern[row_mask.tobytes()].append(column)
    return [
        (is_observed[column_indices[0]], np.array(column_indices)) for column_indices in columns_by_pattern.values()
    ]
