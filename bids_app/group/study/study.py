"""The input of every analysis: a study's groups, QC results and confounding variables."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import pandas as pd

from bids_app.core.atlases.pack import Atlas
from bids_app.core.errors import DataError, UsageError
from bids_app.core.formatting import format_truncated_list
from bids_app.core.messages import Message
from bids_app.dataset.overrides import QcOverride
from bids_app.dataset.quality import StudyQcRules
from bids_app.dataset.reviews import Review
from bids_app.dataset.tables.visit_times import VisitTimes
from bids_app.group.study.feature_store import FeatureStore
from bids_app.group.study.options import StudyOptions
from bids_app.group.study.records import VisitRecords
from bids_app.group.study.registered_changes import RegisteredVolumeChanges, read_registered_changes
from bids_app.report.display_names import format_modality, format_variable_name

DEFAULT_BALANCING_VARIABLES = ("age", "sex", "site", "motion")
DEFAULT_COVARIATES = (*DEFAULT_BALANCING_VARIABLES, "tiv")
DEFAULT_NORM_COVARIATES = ("age", "sex", "site", "tiv")


@dataclass(frozen=True, eq=False)
class ResolvedVariables:
    table: pd.DataFrame  # numbers or levels, for every visit
    notes: tuple[Message, ...]  # on the default variables that have no values


def _describe_missing_variable(name: str, modalities: tuple[str, ...]) -> Message:
    display_name = format_variable_name(name)
    if modalities and name in ("site", "motion"):
        modality_name = format_modality(modalities[0])
        return Message(
            "default_scan_variable_missing",
            t"No {display_name} is known for the {modality_name} scans, "
            t"so the analyses could not take it into account.",
        )
    return Message(
        "default_variable_missing", t"No {display_name} is known, so the analyses could not take it into account."
    )


@dataclass(frozen=True, eq=False)
class Study:
    options: StudyOptions
    records: VisitRecords
    visit_times: VisitTimes
    atlases: dict[str, Atlas]  # the user's, by name
    cohort: pd.DataFrame  # a row for each scan or row of features, with its `group` and its QC status in `qc`
    qc_rules: StudyQcRules
    qc_overrides: list[QcOverride]  # every row of the review, whether or not its participant is selected
    review: Review  # saved by the group level
    listed_ids: set[str]  # every participant in participants.tsv, whether or not selected
    unlisted_ids: list[str]  # have data but no row in participants.tsv; they are logged, and never written to a file
    groups: list[str]  # the controls first, unless --groups gives another order
    control_group: str | None
    training_mask: pd.Series | None  # for each visit that has a value in --split-column
    is_simulated: bool
    notes: tuple[Message, ...]  # on exclusions and assumptions
    level_descriptions: Mapping[str, Mapping[str, str]]  # by column and level, from the sidecars
    column_summaries: tuple[str, ...]  # how each column was parsed, for --dry-run

    @cached_property
    def feature_store(self) -> FeatureStore:
        return FeatureStore(self.records, self.atlases)

    @cached_property
    def registered_changes(self) -> RegisteredVolumeChanges:
        return read_registered_changes(self.records)

    def resolve_variables(
        self, requested_names: tuple[str, ...], default_names: tuple[str, ...], modalities: tuple[str, ...]
    ) -> ResolvedVariables:
        """Return the variables `requested_names` or, if that is empty, those of `default_names` that have values.

        `("none",)` requests no variables. `modalities` selects the scans from which site and motion are derived.

        Raises
        ------
        UsageError
            If `requested_names` includes the group column.
        DataError
            If any of `requested_names` has no values.
        """
        if requested_names == ("none",):
            requested_names = default_names = ()
        group_column = self.options.group_column
        if group_column in requested_names:
            raise UsageError(f"{group_column} is the diagnosis, so it cannot also be a confound or a score")
        columns: dict[str, pd.Series] = {}
        notes = []
        for name in requested_names or [name for name in default_names if name != group_column]:
            variable_columns = self.records.get_variable_columns(name, modalities)
            if not variable_columns and requested_names:
                available_columns = format_truncated_list(self.records.metadata_table, 20)
                raise DataError(f"there is no column {name!r} with values; the columns are {available_columns}")
            if not variable_columns and len(modalities) < 2:
                notes.append(_describe_missing_variable(name, modalities))
            columns |= variable_columns
        return ResolvedVariables(pd.DataFrame(columns).reindex(self.records.visits.index), tuple(notes))

    def get_covariates(self, modalities: tuple[str, ...]) -> ResolvedVariables:
        """Return the covariates of a comparison between groups."""
        return self.resolve_variables(self.options.covariates, DEFAULT_COVARIATES, modalities)

    def get_norm_covariates(self, modalities: tuple[str, ...]) -> ResolvedVariables:
        """Return the covariates of a comparison of one participant with the controls."""
        return self.resolve_variables(self.options.covariates, DEFAULT_NORM_COVARIATES, modalities)

    def get_balancing_variables(self, modalities: tuple[str, ...]) -> ResolvedVariables:
        """Return the variables on which the groups of a comparison are matched or weighted."""
        return self.resolve_variables(self.options.match_on, DEFAULT_BALANCING_VARIABLES, modalities)

    def get_training_groups(self, usable_visits: pd.Index) -> pd.Series:
        """Return each participant's group, indexed by the earliest of their `usable_visits` in the training split."""
        if self.training_mask is not None:
            usable_visits = usable_visits.intersection(self.training_mask.index[self.training_mask])
        return self.records.get_baseline_groups(usable_visits)
