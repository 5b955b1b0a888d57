"""Table 1 in journal style: a column per group, and rows for each variable and each of its levels."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from bids_app.core.formatting import format_p_expression, join_with_and
from bids_app.report import display_names
from bids_app.report.rendering import format_number
from bids_app.stats.demographics import SignificantPair, get_significant_pairs
from bids_app.stats.variables import is_numeric_column

type TableOneRow = tuple[str, bool, list[str]]  # label, whether it is indented, cells

_STANDARD_VARIABLES = ("age", "sex", "site", "tiv")  # capitalised even if they are columns of a user's table
_MM3_PER_ML = 1000


@dataclass(frozen=True, eq=False)
class TableOne:
    """The formatted content that the macro `render_table_one` displays."""

    headings: list[str]
    rows: list[TableOneRow]
    note: str


def _select_format_spec(column: pd.Series) -> str:
    """Return a spec that shows the SD of `column` to two digits, with at least one decimal for values under 1,000."""
    std = column.std()
    decimal_count = int(np.clip(1 - np.floor(np.log10(std)), 0, 10)) if std > 0 else 1
    min_decimal_count = int(column.abs().max() < 1000)
    return f"z,.{max(decimal_count, min_decimal_count)}f"


def _build_variable_rows(label: str, column: pd.Series, group_values: list[pd.Series]) -> Iterator[TableOneRow]:
    """Yield the rows of one variable. `group_values` splits `column` by group, and includes missing values."""
    samples = [values.dropna() for values in group_values]
    if is_numeric_column(column):
        spec = _select_format_spec(column)
        mean_cells = [
            f"{format_number(sample.mean(), spec)} ({format_number(sample.std(), spec)})" if len(sample) else "n/a"
            for sample in samples
        ]
        range_cells = [
            f"{sample.min():{spec}} to {sample.max():{spec}}" if len(sample) else "n/a" for sample in samples
        ]
        yield f"{label}, mean (SD)", False, mean_cells
        yield "range", True, range_cells
    else:
        yield f"{label}, n (%)", False, [""] * len(samples)
        for level in sorted(column.dropna().unique()):
            masks = [sample == level for sample in samples]
            yield level, True, [f"{mask.sum():,} ({mask.mean():.0%})" if len(mask) else "n/a" for mask in masks]
    if column.isna().any():
        yield "unknown, n", True, [f"{values.isna().sum():,}" for values in group_values]


def _format_note(tests: pd.DataFrame, pairs_by_variable: Mapping[str, Sequence[SignificantPair]]) -> str:
    """Name the test of each variable that indexes `tests`, and list the significant post hoc pairs."""
    sentences = ["SD is the standard deviation. Percentages are of those whose value is known."]
    test_clauses = [
        f"{test_name} for {join_with_and(map(display_names.format_variable_name, rows.index))}"
        for test_name, rows in tests.dropna(subset="test").groupby("test")
    ]
    if test_clauses:
        sentences.append(
            "p is how often chance alone would make the groups so different, and is not corrected: "
            f"{'; '.join(test_clauses)}."
        )
    for name, pairs in pairs_by_variable.items():
        # Rounded to two digits first, so that the note agrees with the column post_hoc of demographics.tsv.
        clauses = (f"{pair.inequality} ({format_p_expression(float(f'{pair.p_value:.2g}'))})" for pair in pairs)
        sentences.append(f"Pairs that differ in {display_names.format_variable_name(name)}: {'; '.join(clauses)}.")
    return " ".join(sentences)


def build_table_one(
    variables: pd.DataFrame,
    groups: pd.Series,
    demographics: pd.DataFrame,
    group_order: Sequence[str],
    user_columns: Collection[str],
) -> TableOne:
    """Format the demographics of one sample.

    Parameters
    ----------
    variables : DataFrame
        One row per participant. Columns with no values are omitted.
    groups : Series
        Each participant's group, with the index of `variables`.
    demographics : DataFrame
        The table that `summarise_demographics` returned for `variables` and `groups`.
    group_order : sequence of str
        The order of the columns. Groups with no participants are omitted.
    user_columns : collection of str
        The variables that come from the user's tables. Their units are unknown, except that of age.
    """
    displayed_groups = [group for group in group_order if (groups == group).any()]
    tests = demographics.drop_duplicates("variable", keep="last").set_index("variable")
    has_tests = tests["test"].notna().any()
    rows = []
    for name in variables.columns[variables.notna().any()]:
        is_derived = name not in user_columns
        column = variables[name]
        if name == "tiv" and is_derived:
            label = f"{display_names.format_variable_name(name)} (mL)"
            column = column / _MM3_PER_ML
        else:
            label = display_names.format_variable_name(name, include_unit=name == "age" or is_derived)
        if name in _STANDARD_VARIABLES or is_derived:
            label = display_names.to_upper_first(label)
        group_values = [column[groups == group] for group in displayed_groups]
        for row_index, (row_label, is_indented, cells) in enumerate(_build_variable_rows(label, column, group_values)):
            p_text = format_number(tests.loc[name, "p_value"], "p") if row_index == 0 else ""
            rows.append((row_label, is_indented, [*cells, p_text] if has_tests else cells))
    headings = [f"{group} (n = {(groups == group).sum():,})" for group in displayed_groups]
    if has_tests:
        headings.append("p")
    return TableOne(headings, rows, _format_note(tests, get_significant_pairs(demographics)))
