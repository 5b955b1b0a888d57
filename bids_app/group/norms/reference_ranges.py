"""Selection and formatting of the rows in a participant's reference range tables."""

from collections.abc import Iterable, Sequence
from functools import cache
from math import floor, log10

import numpy as np

from bids_app.core.feature_columns import get_column_measure
from bids_app.core.measures import MEASURE_DEFINITIONS, BlockSpec
from bids_app.group.norms.centiles import KEY_FEATURES, NormativeComparison
from bids_app.report import display_names
from bids_app.report.group_summary import ReferenceRangeRow
from bids_app.stats.norms.distribution import ABNORMAL_Z_THRESHOLD

_EXTREME_Z_THRESHOLD = 3
_FULLY_LISTED_SETS = ("planimetry", "staging-volumes")  # of other sets, a page lists only the KEY_FEATURES
_MAX_ABNORMAL_ROW_COUNT = 10
_SIZE_MEASURES = ("volume", "area", "width")


def describe_direction(measure: str | None, is_higher: bool) -> str:
    """Return the comparative for a value of `measure`: "smaller" or "larger" for a size, else "lower" or "higher"."""
    if measure in _SIZE_MEASURES:
        return "larger" if is_higher else "smaller"
    return "higher" if is_higher else "lower"


@cache
def build_feature_labels(spec: BlockSpec, column: str) -> tuple[str, str, str]:
    """Return the table label, sentence phrase and unit of `column`. The first two name any non-default atlas."""
    specs_by_name = display_names.index_specs_by_name([spec])
    include_source = spec.kind in ("bundled", "atlas")
    measure = get_column_measure(spec, column)
    return (
        display_names.format_feature_name(
            column, spec.name, specs_by_name, include_unit=True, include_source=include_source
        ),
        display_names.format_feature_phrase(column, spec.name, specs_by_name, include_source=include_source),
        (measure and MEASURE_DEFINITIONS[measure].unit) or "",
    )


def _build_row(comparison: NormativeComparison, column_index: int) -> ReferenceRangeRow:
    spec = comparison.spec
    column = comparison.columns[column_index]
    value = float(comparison.values[column_index])
    low = float(comparison.reference_low[column_index])
    high = float(comparison.reference_high[column_index])
    z_score = float(comparison.z_scores[column_index])
    decimal_count = max(
        0, 1 - floor(log10((high - low) / 3 or 1))
    )  # the range spans at least 30 units of the last digit
    format_spec = f"z,.{decimal_count}f"
    if spec.modality:  # imaging measures are non-negative, but the norms of formats 1 and 2 have no bounds
        low = max(low, 0)
    deviation_text = ""
    if abs(z_score) > ABNORMAL_Z_THRESHOLD:
        direction = describe_direction(get_column_measure(spec, column), z_score > 0)
        deviation_text = f"much {direction}" if abs(z_score) > _EXTREME_Z_THRESHOLD else direction
    return ReferenceRangeRow(
        *build_feature_labels(spec, column),
        value=format(value, format_spec),
        reference_range=f"{low:{format_spec}} to {high:{format_spec}}",
        z_score=round(z_score, 3),
        deviation_text=deviation_text,
    )


def _compute_valid_mask(comparison: NormativeComparison) -> np.ndarray:
    """Return True for each column that has a z-score and a finite reference range."""
    return (
        np.isfinite(comparison.z_scores)
        & np.isfinite(comparison.reference_high)
        & (comparison.reference_high >= comparison.reference_low)
    )


def _deduplicate_rows(rows: Iterable[ReferenceRangeRow], max_count: int | None = None) -> list[ReferenceRangeRow]:
    """Return the first `max_count` of `rows` with distinct names or values. Feature sets can share a measure."""
    unique_rows: dict[tuple[str, str], ReferenceRangeRow] = {}
    for row in rows:
        unique_rows.setdefault((row.name, row.value), row)
        if len(unique_rows) == max_count:
            break
    return list(unique_rows.values())


def rank_reference_rows(
    comparisons: Sequence[NormativeComparison], max_count: int | None = None, z_threshold: float = -1
) -> list[ReferenceRangeRow]:
    """Return up to `max_count` rows with |z| above `z_threshold`, by decreasing |z|. The defaults select all rows."""
    candidates = [
        (abs(comparison.z_scores[index]), comparison, index)
        for comparison in comparisons
        for index in np.flatnonzero(_compute_valid_mask(comparison)).tolist()
        if abs(comparison.z_scores[index]) > z_threshold
    ]
    candidates.sort(key=lambda candidate: -candidate[0])
    return _deduplicate_rows((_build_row(comparison, index) for _, comparison, index in candidates), max_count)


def list_key_reference_rows(comparisons: Sequence[NormativeComparison]) -> list[ReferenceRangeRow]:
    """Return the rows of the measures most relevant to parkinsonism, followed by the most abnormal of the others."""
    imaging_comparisons = {comparison.spec.name: comparison for comparison in comparisons if comparison.spec.modality}
    key_rows = []
    for name in dict.fromkeys([*_FULLY_LISTED_SETS, *KEY_FEATURES]):
        if comparison := imaging_comparisons.get(name):
            key_rows += [
                _build_row(comparison, index)
                for index in np.flatnonzero(_compute_valid_mask(comparison)).tolist()
                if name in _FULLY_LISTED_SETS or comparison.columns[index] in KEY_FEATURES[name]
            ]
    abnormal_rows = rank_reference_rows(comparisons, _MAX_ABNORMAL_ROW_COUNT, ABNORMAL_Z_THRESHOLD)
    return _deduplicate_rows([*key_rows, *abnormal_rows])
