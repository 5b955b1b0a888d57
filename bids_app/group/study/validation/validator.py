"""The table validator of the group and predict levels.

It collects all issues, so that one error lists them before anything is measured or fitted. The levels differ in where
the types and plausible ranges come from: a study infers them from its own data, and a prediction takes them from the
saved model.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import pandas as pd

from bids_app.core.messages import Message
from bids_app.dataset.tables.cells import parse_numbers
from bids_app.dataset.tables.columns import ColumnDescription, mask_invalid_ages
from bids_app.dataset.tables.ids import parse_visit_key
from bids_app.dataset.tables.issues import ValidationIssue, filter_issues
from bids_app.group.study.options import TableOptions
from bids_app.group.study.table_loading import FeatureTable, InputTables
from bids_app.group.study.validation.feature_columns import validate_feature_values
from bids_app.group.study.validation.head_size import find_undersized_tivs, is_tissue_volume_name
from bids_app.group.study.validation.plausibility import PlausibleRange
from bids_app.group.study.validation.roles import RolesByColumn, summarise_feature_columns, summarise_metadata_columns


@dataclass(frozen=True, eq=False)
class ParsedVariable:
    """A metadata column as numbers or levels."""

    values: pd.Series
    type_reason: Message | None = None
    issues: Sequence[ValidationIssue] = ()
    overridable_issues: Sequence[ValidationIssue] = ()  # which --accept can suppress
    notes: Sequence[Message] = ()


class VariableSchema(Protocol):
    """The source of the types and plausible ranges of the metadata variables."""

    @property
    def column_names(self) -> Collection[str]:
        """The metadata columns to parse, if they exist."""

    def parse_variable(self, cells: pd.Series, description: ColumnDescription) -> ParsedVariable:
        """Parse `cells`, which are text unless they are ages or come from a features table."""

    def find_implausible_values(self, values: pd.Series) -> Iterable[ValidationIssue]:
        """Check the `values` of a numeric variable at the visits in use."""


class TableValidator:
    """Collects the issues, notes and column summaries of the tables of one run.

    Parameters
    ----------
    input_tables : InputTables
        The tables. The issues from reading them are collected at once.
    visits : MultiIndex
        The visits in use. Issues of other participants are ignored.
    roles : mapping
        The roles of the metadata columns in use. Issues of other metadata columns are ignored.
    options : TableOptions
        The source of --accept and --dry-run.
    """

    def __init__(
        self, input_tables: InputTables, visits: pd.Index, roles: RolesByColumn, options: TableOptions
    ) -> None:
        self._input_tables = input_tables
        self._visits = visits
        self._roles = roles
        self._is_dry_run = options.dry_run
        self._accepted_columns = {name.casefold() for name in options.accept}
        self._accepted_participants = {parse_visit_key(name).participant for name in options.accept}
        self._type_reasons: dict[str, Message] = {}
        self._tivs: pd.Series | None = None
        self.issues: list[ValidationIssue] = []
        self.notes = input_tables.metadata.visit_times.describe_rejections(visits)
        self.column_summaries: list[str] = []
        self.add_issues(input_tables.issues)
        self.add_issues(
            input_tables.metadata.find_ambiguous_session_orders(visits, input_tables.sessionless_participants)
        )

    def is_column_accepted(self, column_name: str) -> bool:
        """Return whether --accept names `column_name`."""
        return column_name.casefold() in self._accepted_columns

    def add_issues(self, issues: Iterable[ValidationIssue]) -> None:
        """Add the `issues` that concern the participants and metadata columns in use."""
        self.issues += filter_issues(issues, self._visits, self._roles)

    def add_overridable_issues(self, issues: Iterable[ValidationIssue]) -> None:
        """Add the `issues` of which --accept names neither the column nor the participant."""
        for issue in issues:
            if issue.column and self.is_column_accepted(issue.column):
                continue
            if not (issue.visit and issue.visit[0] in self._accepted_participants):
                self.issues.append(issue)

    def _merge_fallback_covariates(
        self, metadata_table: pd.DataFrame, fallback_covariates: Mapping[str, pd.Series]
    ) -> pd.DataFrame:
        metadata_table = metadata_table.copy()
        for variable, column in fallback_covariates.items():
            if variable in metadata_table and metadata_table[variable].notna().any():
                continue
            self.notes.append(
                Message("fallback_covariate_used", t"The features table's column {column.name} serves as {variable}.")
            )
            if variable == "age":
                column, age_issues = mask_invalid_ages(column, "the features table")
                self.add_issues(age_issues)
            metadata_table[variable] = column
        return metadata_table

    def validate_metadata(
        self, metadata_table: pd.DataFrame, fallback_covariates: Mapping[str, pd.Series], schema: VariableSchema
    ) -> pd.DataFrame:
        """Return a copy of `metadata_table` in which the variables of `schema` are parsed and validated.

        `metadata_table` may have more visits than those in use. Each of `fallback_covariates` is added to it, unless
        it has values for that variable.
        """
        metadata_table = self._merge_fallback_covariates(metadata_table, fallback_covariates)
        for name in metadata_table.columns.intersection(list(schema.column_names)):
            variable = schema.parse_variable(metadata_table[name], self._input_tables.get_column_description(name))
            metadata_table[name] = variable.values
            self.add_issues(variable.issues)
            self.add_overridable_issues(variable.overridable_issues)
            self.notes += variable.notes
            if variable.type_reason:
                self._type_reasons[name] = variable.type_reason
        numeric_table = metadata_table.loc[self._visits].select_dtypes(float)
        for name in numeric_table.columns.drop("age", errors="ignore"):  # ages have fixed limits
            self.add_overridable_issues(schema.find_implausible_values(numeric_table[name]))
        if "tiv" in numeric_table:
            self._tivs = numeric_table["tiv"]
            cells = metadata_table.loc[self._visits, list(filter(is_tissue_volume_name, metadata_table))].astype("str")
            volumes = pd.DataFrame({name: parse_numbers(column)[0] for name, column in cells.items()}, self._visits)
            self.add_overridable_issues(find_undersized_tivs(self._tivs, volumes))
        return metadata_table

    def summarise_metadata(self, metadata_table: pd.DataFrame) -> None:
        """Add a summary of each column of `metadata_table`, which has the visits in use."""
        self.column_summaries += summarise_metadata_columns(metadata_table, self._roles, self._type_reasons)

    def validate_features(
        self,
        feature_table: FeatureTable,
        features: pd.DataFrame,
        visits: pd.Index,
        exclusion_reasons: Mapping[str, Message],
        *,
        training_range: PlausibleRange | None = None,
        groups: pd.Series | None = None,
        is_baseline: np.ndarray | None = None,
    ) -> pd.DataFrame:
        """Validate the rows and columns of a features table that are in use, after `validate_metadata`.

        Parameters
        ----------
        feature_table : FeatureTable
            The table as it was read.
        features : DataFrame
            Its rows and columns that are in use.
        visits : MultiIndex
            The parsing issues of the participants of these visits are reported.
        exclusion_reasons : mapping
            The reason for each of its other columns.
        training_range : PlausibleRange, optional
            A saved model's range for `features`. By default, the range is estimated from `features`.
        groups : Series, optional
            The group of each row of `features`, in a study.
        is_baseline : ndarray, optional
            Whether each row of `features` is its participant's first, in a study.

        Returns
        -------
        DataFrame
            `features` with its rare errors corrected, or the same object if it has none.
        """
        self.issues += feature_table.select_issues(visits, features.columns)
        if training_range is None and features.empty:
            return features
        plausible_range = training_range or PlausibleRange.from_values(features.to_numpy())
        features, notes, issues = validate_feature_values(
            features, feature_table.file_name, plausible_range, groups, is_baseline
        )
        self.notes += notes
        self.add_overridable_issues(issues)
        if self._tivs is not None:
            self.add_overridable_issues(find_undersized_tivs(self._tivs, features))
        if self._is_dry_run:
            self.column_summaries += summarise_feature_columns(feature_table.file_name, features, exclusion_reasons)
        return features
