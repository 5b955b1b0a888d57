"""Regional measures as the rows of a table. A region that cannot be measured has the value NaN and a reason."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from bids_app.core.atlases.pack import Atlas
from bids_app.core.imaging.sampling import as_labels
from bids_app.core.messages import Message
from bids_app.core.runtime.kernels import kernel

MIN_COVERAGE = 0.9  # fraction of a region that must lie in the field of view


@dataclass(frozen=True)
class RegionalMeasure:
    """One row of a regional table. `reason` explains a NaN `value`."""

    atlas: str
    region: str
    measure: str
    value: float
    reason: Message | None = None

    @classmethod
    def from_value_or_reason(
        cls, reason: Message | None, atlas: str, region: str, measure: str, value: float
    ) -> RegionalMeasure:
        """Create a row with `value`, or with NaN if `reason` is given or `value` is not finite."""
        if reason is None and not np.isfinite(value):
            reason = Message("region_value_not_finite", t"nothing to measure was found there")
        return cls(atlas, region, measure, np.nan if reason else float(value), reason)


def get_low_coverage_reason(coverage: float, min_coverage: float = MIN_COVERAGE) -> Message | None:
    """Return the reason for a missing value if the fraction `coverage` is below `min_coverage`, else None."""
    if coverage < min_coverage:
        coverage_percent = int(100 * coverage)
        return Message("region_coverage_low", t"only {coverage_percent}% is in the field of view")
    return None


def build_measure_table(measures: Iterable[RegionalMeasure]) -> pd.DataFrame:
    """Build a table with one column per field of `RegionalMeasure`, with each reason formatted as text."""
    rows = (vars(row) | {"reason": row.reason and str(row.reason)} for row in measures)
    return pd.DataFrame(rows).astype({"reason": "str"})


@kernel
def _accumulate_by_label(labels: np.ndarray, values: np.ndarray, label_count: int) -> np.ndarray:
    sums = np.zeros(label_count)
    for n in range(len(labels)):
        if labels[n] > 0:
            sums[labels[n]] += values[n]
    return sums


def sum_by_label(labels: np.ndarray, values: np.ndarray | None = None, max_label: int = 0) -> np.ndarray:
    """Sum `values` within each label, or count its voxels if `values` is None.

    The result is indexed by label, up to the larger of `max_label` and `labels.max()`. Label 0 is the background,
    and its sum is 0.
    """
    summands = np.ones(labels.size, np.float32) if values is None else np.ascontiguousarray(values, np.float32).ravel()
    flat_labels = as_labels(labels).ravel()
    return _accumulate_by_label(flat_labels, summands, int(max(flat_labels.max(initial=0).item(), max_label)) + 1)


def average_by_label(
    labels: np.ndarray, values: np.ndarray, weights: np.ndarray | None = None, max_label: int = 0
) -> np.ndarray:
    """Average `values` within each label, indexed as in `sum_by_label`. A label with no weight gives NaN."""
    with np.errstate(invalid="ignore", divide="ignore"):
        weighted_values = values if weights is None else values * weights
        return sum_by_label(labels, weighted_values, max_label) / sum_by_label(labels, weights, max_label)


def build_regional_measures(
    atlas: Atlas, measure: str, values: np.ndarray, coverage: np.ndarray
) -> list[RegionalMeasure]:
    """Build one row per region of `atlas`, from `values` and `coverage` fractions that are indexed by label."""
    return [
        RegionalMeasure.from_value_or_reason(
            get_low_coverage_reason(coverage[label]), atlas.name, region, measure, values[label]
        )
        for label, region in atlas.region_names.items()
    ]
