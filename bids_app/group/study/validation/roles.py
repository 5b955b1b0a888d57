"""The roles of metadata columns in an analysis, and the summary of each column that --dry-run prints."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from enum import StrEnum

import pandas as pd

from bids_app.core.formatting import format_truncated_list
from bids_app.core.messages import Message
from bids_app.dataset.tables.timeline import TIME_COLUMNS
from bids_app.group.study.options import StudyOptions
from bids_app.group.study.records import resolve_column_name
from bids_app.group.study.study import DEFAULT_BALANCING_VARIABLES, DEFAULT_COVARIATES
from bids_app.stats.variables import is_numeric_column

_MAX_SUMMARISED_FEATURES = 300  # the remaining features share one line
_MAX_LISTED_LEVELS = 30


class ColumnRole(StrEnum):
    """A use of a metadata column. The value is its display name."""

    DIAGNOSIS = "diagnosis"
    COVARIATE = "covariate"
    BALANCING = "balanced"
    CLINICAL_SCORE = "clinical score"
    DEMOGRAPHIC = "in Table 1"
    SPLIT = "split"


type RolesByColumn = Mapping[str, Sequence[ColumnRole]]


def assign_column_roles(options: StudyOptions) -> dict[str, list[ColumnRole]]:
    """Return the roles of each column that the group level reads under `options`, whether or not it exists."""
    variables_by_role = {
        ColumnRole.COVARIATE: options.covariates or DEFAULT_COVARIATES,
        ColumnRole.BALANCING: options.match_on or DEFAULT_BALANCING_VARIABLES,
        ColumnRole.CLINICAL_SCORE: options.clinical_scores,
        ColumnRole.DEMOGRAPHIC: DEFAULT_COVARIATES,
        ColumnRole.SPLIT: (options.split_column,) if options.split_column else (),
    }
    roles = defaultdict(list)
    for role, names in variables_by_role.items():
        for name in names:
            roles[resolve_column_name(name, options.site_column)].append(role)
    roles.pop("none", None)  # as in --covariates none
    return {**roles, options.group_column: [ColumnRole.DIAGNOSIS]}


def list_confound_columns(roles: RolesByColumn) -> list[str]:
    """Return the columns that are covariates or balancing variables."""
    confound_roles = {ColumnRole.COVARIATE, ColumnRole.BALANCING}
    return [name for name, column_roles in roles.items() if confound_roles.intersection(column_roles)]


def list_non_confound_scores(options: StudyOptions) -> set[str]:
    """Return the clinical scores in `options` that are neither confounds nor default covariates."""
    return set(options.clinical_scores) - {*list_confound_columns(assign_column_roles(options)), *DEFAULT_COVARIATES}


def _format_missing_count(column: pd.Series) -> str:
    return f"{column.isna().sum()} of {len(column)} missing"


def _format_value_summary(column: pd.Series) -> str:
    if is_numeric_column(column):
        return f"numbers from {column.min():.5g} to {column.max():.5g}" if column.count() else "numbers"
    levels = [f"{level} ({count})" for level, count in column.value_counts().sort_index().items()]
    return f"categorical, with levels {format_truncated_list(levels, _MAX_LISTED_LEVELS) or 'none'}"


def summarise_metadata_columns(
    metadata_table: pd.DataFrame, roles: RolesByColumn, type_reasons: Mapping[str, Message]
) -> Iterator[str]:
    """Yield a heading, and a line with the roles, values and reason for the type of each metadata column."""
    yield "The dataset's columns were read as follows."
    for name, column in metadata_table.items():
        if name in roles:
            reason = f" ({type_reasons[name]})" if name in type_reasons else ""
            summary = f"{', '.join(roles[name])}; {_format_value_summary(column)}{reason}"
        else:
            summary = "time of the visit" if name in TIME_COLUMNS else "not used"
        yield f"  {name}: {summary}; {_format_missing_count(column)}"


def summarise_feature_columns(
    file_name: str, features: pd.DataFrame, exclusion_reasons: Mapping[str, Message]
) -> Iterator[str]:
    """Yield a heading, and a line for each column of `features` and each excluded column."""
    yield f"The columns of {file_name} were read as follows."
    for name, column in features.iloc[:, :_MAX_SUMMARISED_FEATURES].items():
        yield f"  {name}: feature; {_format_value_summary(column)}; {_format_missing_count(column)}"
    if (remainder := features.iloc[:, _MAX_SUMMARISED_FEATURES:]).size:
        missing_count = remainder.isna().sum(axis=None)
        yield f"  {remainder.shape[1]:,} more: features; numbers; {missing_count:,} of {remainder.size:,} missing"
    for name, reason in exclusion_reasons.items():
        yield f"  {name}: excluded as {reason}"
