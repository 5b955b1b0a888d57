"""Loading of a study from the participant level's outputs and the input tables: its visits, groups and QC results."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from bids_app.core.errors import DataError, MissingInputError
from bids_app.core.formatting import MAX_LISTED_PARTICIPANTS, format_truncated_list
from bids_app.core.group_labels import CONTROL_GROUP_ALIASES
from bids_app.core.messages import Message
from bids_app.dataset.layout import is_simulated_dataset, require_labels
from bids_app.dataset.orphaned_scans import describe_orphaned_scans
from bids_app.dataset.overrides import apply_qc_overrides
from bids_app.dataset.participant_derivatives import MIXED_SETTINGS_HINT, ParticipantDerivatives
from bids_app.dataset.quality import QcThresholds, StudyQcRules, fit_qc_rules, select_uncovered_rules
from bids_app.dataset.tables.columns import normalise_levels
from bids_app.dataset.tables.issues import ValidationIssue, raise_if_issues
from bids_app.dataset.tables.rows import VISIT_COLUMNS, build_visit_index
from bids_app.group.features.specs import FeatureSetParser
from bids_app.group.features.user_atlas import read_user_atlas
from bids_app.group.study.options import StudyOptions, TableOptions
from bids_app.group.study.records import VisitRecords
from bids_app.group.study.study import Study
from bids_app.group.study.table_loading import InputTables, read_input_tables
from bids_app.group.study.validation.checks import (
    describe_ignored_outputs,
    describe_review,
    filter_selected_visits,
    validate_study_tables,
)
from bids_app.group.study.validation.roles import list_non_confound_scores
from bids_app.participant.registry import MODALITIES
from bids_app.report.display_names import format_modality

_TRAINING_LABELS = ["train", "training", "cv", "cross-validation"]
_VALIDATION_LABELS = ["validation", "test"]
_DEFAULT_GROUP = "all"  # the only group of a study without diagnoses


@dataclass(frozen=True, eq=False)
class _GroupAssignment:
    diagnoses: pd.Series  # by visit; NaN if missing
    groups: list[str]  # those to analyse, in order
    control_group: str | None
    notes: list[Message]


def find_participant_derivatives(
    options: TableOptions,
    input_tables: InputTables,
    feature_tables: dict[str, pd.DataFrame],
    mixed_settings_hint: str = MIXED_SETTINGS_HINT,
) -> tuple[ParticipantDerivatives, pd.MultiIndex]:
    """Find the participant level's outputs, and return them with every visit that has a scan or a row of features.

    `mixed_settings_hint` ends the error message if the outputs were made with different settings.

    Raises
    ------
    MissingInputError
        If there is no such visit.
    """
    output_dir = options.output_dir
    derivatives = ParticipantDerivatives.from_directory(
        output_dir, options.participant_label, options.session_label, mixed_settings_hint, input_tables.ignored_scans
    )
    visits = {key[:2] for key in derivatives.statuses}.union(*(table.index for table in feature_tables.values()))
    require_labels("sub", options.participant_label, {participant_id for participant_id, _ in visits}, output_dir)
    require_labels("ses", options.session_label, {session_id for _, session_id in visits}, output_dir)
    if not visits:
        error_text = f"{output_dir} holds no participant's results; run that level first, or give --features-table"
        notes = describe_orphaned_scans(input_tables.orphaned_scans)
        raise MissingInputError(". ".join([error_text, *map(str, notes)]))
    return derivatives, build_visit_index(sorted(visits))


def _raise_with_file_issues(issue: ValidationIssue, input_tables: InputTables) -> None:
    """Raise `DataError` for `issue`, after the issues of `input_tables` that concern no column and may be its cause."""
    raise_if_issues([*(file_issue for file_issue in input_tables.issues if not file_issue.column), issue])


def _find_unlisted_participants(input_tables: InputTables, listed_ids: pd.Index, options: StudyOptions) -> list[str]:
    """Return the ids that have outputs or features in `input_tables`, but are not in `listed_ids`.

    Raises
    ------
    DataError
        If `listed_ids` has none of the participants that `options` selects.
    """
    feature_visits = (table.values.index for table in input_tables.feature_tables.values())
    visits = build_visit_index(sorted({key[:2] for key in input_tables.output_scans}.union(*feature_visits)))
    participant_ids = filter_selected_visits(pd.DataFrame(index=visits), options).index.unique(0)
    if len(participant_ids) and participant_ids.intersection(listed_ids).empty:
        message = Message(
            "no_participant_listed",
            t"no one with data ({participant_ids:list3}) is in participants.tsv ({listed_ids:list3}); spell the ids "
            t"alike, or name their column with --id-column",
        )
        _raise_with_file_issues(ValidationIssue(message), input_tables)
    return sorted(participant_ids.difference(listed_ids))


def _require_column(metadata_table: pd.DataFrame, name: str, flag: str) -> pd.Series:
    if name not in metadata_table:
        available_columns = format_truncated_list(metadata_table, 20)
        raise DataError(f"there is no column {name!r}; name one with {flag}. The columns are {available_columns}")
    return metadata_table[name]


def _match_group(requested_name: str, groups: list[str], flag: str) -> str:
    """Return the one of `groups` that equals `requested_name`, the value of `flag`, ignoring case."""
    for group in groups:
        if group.casefold() == requested_name.strip().casefold():
            return group
    raise DataError(f"{flag} names {requested_name!r}, but the groups are {', '.join(groups)}")


def _find_control_group(groups: list[str], control_label: str | None, descriptions: Mapping[str, str]) -> str | None:
    """Return the group `control_label`, else the group whose name, or else description, is an alias of controls."""
    if control_label:
        return _match_group(control_label, groups, "--control-label")
    candidates = [group for group in groups if group.casefold() in CONTROL_GROUP_ALIASES]
    if not candidates:
        candidates = [group for group in groups if descriptions.get(group, "").casefold() in CONTROL_GROUP_ALIASES]
    if len(candidates) > 1:
        raise DataError(
            f"{' and '.join(candidates)} could each be the controls; spell them alike, or give --control-label"
        )
    return candidates[0] if candidates else None


def _read_diagnoses(
    metadata_table: pd.DataFrame, listed_ids: pd.Index, options: StudyOptions
) -> tuple[pd.Series, list[Message]]:
    """Return each visit's group, and notes. It is `_DEFAULT_GROUP` if neither the data nor `options` name any."""
    group_column = options.group_column
    is_empty = group_column not in metadata_table or metadata_table[group_column].isna().all()
    if is_empty and group_column == StudyOptions.group_column and not (options.groups or options.control_label):
        note = Message(
            "study_without_groups",
            t"No column {group_column} has values, so everyone is in one group; --group-column names another column.",
        )
        visits = metadata_table.index
        return pd.Series(_DEFAULT_GROUP, visits).where(visits.isin(listed_ids, level=0)), [note]
    return normalise_levels(_require_column(metadata_table, group_column, "--group-column")), []


def _select_groups(
    diagnoses: pd.Series, descriptions: Mapping[str, str], options: StudyOptions
) -> tuple[list[str], str | None]:
    """Return the groups to analyse, and the control group if it is one of them."""
    available_groups = sorted(diagnoses.dropna().unique(), key=str.casefold)
    control_group = _find_control_group(available_groups, options.control_label, descriptions)
    requested_groups = dict.fromkeys(_match_group(name, available_groups, "--groups") for name in options.groups)
    groups = list(requested_groups) or sorted(available_groups, key=lambda group: group != control_group)
    if not groups:
        raise DataError(f"column {options.group_column} is empty for everyone who has data")
    return groups, control_group if control_group in groups else None


def _assign_groups(
    input_tables: InputTables, metadata_table: pd.DataFrame, listed_ids: pd.Index, options: StudyOptions
) -> _GroupAssignment:
    descriptions = input_tables.get_column_description(options.group_column).levels
    try:
        diagnoses, notes = _read_diagnoses(metadata_table, listed_ids, options)
        groups, control_group = _select_groups(diagnoses, descriptions, options)
    except DataError as error:
        _raise_with_file_issues(ValidationIssue.from_error(error), input_tables)
        raise
    return _GroupAssignment(diagnoses, groups, control_group, notes)


def _read_training_mask(metadata_table: pd.DataFrame, split_column: str) -> pd.Series:
    """Return whether each visit that has a value in `split_column` is in the training split."""
    labels = normalise_levels(_require_column(metadata_table, split_column, "--split-column")).dropna().str.casefold()
    invalid_labels = labels[~labels.isin(_TRAINING_LABELS + _VALIDATION_LABELS)]
    if invalid_labels.size:
        participant_id = invalid_labels.index[0][0]
        raise DataError(
            f"column {split_column} has {invalid_labels.iloc[0]!r} for {participant_id}; expected train or validation"
        )
    return labels.isin(_TRAINING_LABELS)


def _describe_missing_diagnosis(group_column: str) -> Message:
    return Message("diagnosis_missing", t"Left out for having no {group_column}")


def _describe_omitted_participants(
    assignment: _GroupAssignment, listed_ids: pd.Index, options: StudyOptions
) -> Iterator[Message]:
    """Yield a note on the participants who are not analysed, for each reason that applies to any."""
    diagnoses = assignment.diagnoses
    visits = diagnoses.index
    if participant_ids := visits[diagnoses.notna() & ~diagnoses.isin(assignment.groups)].unique(0).tolist():
        yield Message(
            "participants_in_unselected_group",
            t"In a group that --groups leaves out: {participant_ids:list{MAX_LISTED_PARTICIPANTS}}.",
        )
    if participant_ids := visits[diagnoses.isna()].unique(0).tolist():
        reason = _describe_missing_diagnosis(options.group_column)
        yield Message("participants_without_diagnosis", t"{reason}: {participant_ids:list{MAX_LISTED_PARTICIPANTS}}.")
    if (participant_ids := listed_ids.difference(visits.unique(0)).tolist()) and not options.participant_label:
        yield Message(
            "listed_participants_without_data",
            t"In participants.tsv, but without data: {participant_ids:list{MAX_LISTED_PARTICIPANTS}}.",
        )


def _mark_follow_up_scans(scans: pd.DataFrame, visit_order: pd.Series) -> pd.Series:
    """Return whether each of `scans` follows another of the same participant and modality."""
    return scans.join(visit_order, on=VISIT_COLUMNS).groupby(["participant_id", "modality"])["order"].rank() > 1


def _evaluate_scan_quality(
    derivatives: ParticipantDerivatives, visit_order: pd.Series, input_tables: InputTables, options: StudyOptions
) -> tuple[pd.DataFrame, StudyQcRules]:
    """Fit the QC rules, and return the scan table of `derivatives` with them and the overrides applied.

    `visit_order` is the rank of each visit within its participant.
    """
    scans = derivatives.build_scan_table()
    thresholds = QcThresholds(
        options.exclusion, options.qc_sds, options.qc_robust_sds, options.qc_step_mm, options.qc_striped_volumes
    )
    is_follow_up = _mark_follow_up_scans(scans, visit_order)
    baseline_rules = fit_qc_rules(scans[~is_follow_up], thresholds)
    rules = StudyQcRules(
        baseline=baseline_rules,
        follow_up=[*baseline_rules, *select_uncovered_rules(fit_qc_rules(scans, thresholds), baseline_rules)],
        follow_up_scans=set(scans.loc[is_follow_up, [*VISIT_COLUMNS, "modality"]].itertuples(index=False, name=None)),
    )
    scans = rules.apply(scans)
    if input_tables.overrides is not None:
        overrides = filter_selected_visits(input_tables.overrides, options, keep_sessionless=True)
        scans = apply_qc_overrides(scans, overrides)
    return scans, rules


def _build_cohort_table(
    scans: pd.DataFrame, feature_tables: dict[str, pd.DataFrame], diagnoses: pd.Series, group_column: str
) -> pd.DataFrame:
    """Build a table with a row for each scan and each row of features, with its group, QC status and reason."""
    feature_rows = [
        table.index.to_frame(index=False).assign(modality=name, qc="ok", is_overridden=False)
        for name, table in feature_tables.items()
    ]
    cohort = pd.concat([scans, *feature_rows], ignore_index=True)
    visits = pd.MultiIndex.from_frame(cohort[VISIT_COLUMNS])
    reasons = pd.Series(str(_describe_missing_diagnosis(group_column)), diagnoses.index[diagnoses.isna()], "str")
    return cohort.assign(
        group=diagnoses.reindex(visits).to_numpy(),
        reason=cohort["reason"].fillna(reasons.reindex(visits).reset_index(drop=True)),
    )


def _describe_outdated_methods(derivatives: ParticipantDerivatives) -> Iterator[Message]:
    for modality in MODALITIES:
        if release := derivatives.find_outdated_release(modality):
            display_name = format_modality(modality)
            yield Message(
                "study_methods_outdated",
                t"The {display_name} outputs were made by the methods of parkscan {release}, so a model of them cannot "
                t"score scans that are measured now. Run the participant level again to update them.",
            )


def _describe_free_water_mismatches(records: VisitRecords) -> Iterator[Message]:
    if visits := records.find_free_water_mismatches().tolist():
        fit_method = records.resolve_free_water_fit()
        yield Message(
            "study_free_water_fits_differ",
            t"Free water from one shell and from two is never pooled. The {fit_method} fits are used, so these visits "
            t"have none: {visits:list12}.",
        )


def _describe_scans(records: VisitRecords) -> Iterator[Message]:
    yield from _describe_outdated_methods(records.derivatives)
    yield from _describe_free_water_mismatches(records)
    for name, modality in MODALITIES.items():
        yield from modality.list_study_notes(records.get_scans(name))


def load_study(options: StudyOptions) -> Study:
    """Read and validate the inputs that `options` names, assign the groups, and apply quality control.

    Raises
    ------
    MissingInputError
        If there is no participants file, or no participant has data.
    DataError
        If a table or an atlas is invalid, or lacks a column or group that `options` names.
    UsageError
        If the name of a features table or an atlas is ambiguous.
    """
    input_tables = read_input_tables(options, needs_participants=True)
    listed_ids = input_tables.listed_participants
    assert listed_ids is not None
    unlisted_ids = _find_unlisted_participants(input_tables, listed_ids, options)
    listed_labels = tuple(label for label in options.participant_label if f"sub-{label}" not in unlisted_ids)
    options = replace(options, participant_label=listed_labels)
    feature_tables = {
        name: filter_selected_visits(table.values[table.values.index.isin(listed_ids, level=0)], options)
        for name, table in input_tables.feature_tables.items()
    }
    derivatives, all_visits = find_participant_derivatives(options, input_tables, feature_tables)

    metadata = input_tables.metadata
    metadata_table, metadata_notes = metadata.build_metadata_table(all_visits, list_non_confound_scores(options))
    assignment = _assign_groups(input_tables, metadata_table, listed_ids, options)
    diagnoses = assignment.diagnoses
    if options.site_column:
        _require_column(metadata_table, options.site_column, "--site-column")

    timeline = metadata.build_timeline_table(all_visits).assign(group=diagnoses)
    scans, qc_rules = _evaluate_scan_quality(derivatives, timeline["order"], input_tables, options)
    usable_scans = scans[scans["qc"] != "excluded"]
    visits = timeline[np.asarray(diagnoses.isin(assignment.groups))]
    records = VisitRecords(derivatives, feature_tables, metadata_table, visits, usable_scans, options.site_column)
    validated = validate_study_tables(input_tables, records, options)
    records = replace(records, feature_tables=validated.feature_tables, metadata_table=validated.metadata_table)

    atlases_with_notes = [read_user_atlas(path) for path in options.atlas]
    atlas_names = [atlas.name for atlas, _ in atlases_with_notes]
    FeatureSetParser(feature_tables, atlas_names).check_name_conflicts(records.modalities)
    return Study(
        options=options,
        records=records,
        visit_times=metadata.visit_times,
        atlases={atlas.name: atlas for atlas, _ in atlases_with_notes},
        cohort=_build_cohort_table(scans, records.feature_tables, diagnoses, options.group_column),
        qc_rules=qc_rules,
        qc_overrides=[override for override in input_tables.review.overrides if override.participant in listed_ids],
        review=input_tables.review,
        listed_ids=set(listed_ids),
        unlisted_ids=unlisted_ids,
        groups=assignment.groups,
        control_group=assignment.control_group,
        training_mask=_read_training_mask(metadata_table, options.split_column) if options.split_column else None,
        is_simulated=is_simulated_dataset(options.bids_dir),
        notes=(
            *assignment.notes,
            *input_tables.notes,
            *_describe_omitted_participants(assignment, listed_ids, options),
            *describe_ignored_outputs(input_tables, options, listed_ids),
            *describe_review(input_tables, options),
            *metadata_notes,
            *validated.notes,
            *(note for _, notes in atlases_with_notes for note in notes),
            *_describe_scans(records),
        ),
        level_descriptions={name: description.levels for name, description in input_tables.column_descriptions.items()},
        column_summaries=tuple(validated.column_summaries),
    )
