"""Selection of the feature columns of a user's table, and validation of their values."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping

import numpy as np
import pandas as pd

from bids_app.core.formatting import format_index_label
from bids_app.core.messages import Message
from bids_app.dataset.tables.issues import LOCATIONS, ValidationIssue
from bids_app.dataset.tables.rows import normalise_column_name
from bids_app.dataset.tables.timeline import TIME_COLUMNS
from bids_app.group.study.validation import leaks
from bids_app.group.study.validation.duplicates import find_duplicate_participants
from bids_app.group.study.validation.plausibility import PlausibleRange, find_implausible_values, find_shifted_rows

# Reasons for which a column is not a feature. Each completes "excluded as".
COVARIATE_REASON = Message("column_is_covariate", t"a covariate")
DIAGNOSIS_REASON = Message("column_is_diagnosis", t"the diagnosis")
SPLIT_REASON = Message("column_is_split", t"the split")
INDEX_REASON = Message("column_is_index", t"an index")
TEXT_REASON = Message("column_is_text", t"text")
_TIV_REASON = Message("column_is_tiv", t"the intracranial volume")
_FREESURFER_QC_REASON = Message("column_is_freesurfer_qc", t"a FreeSurfer processing metric")
_TIME_OR_REDCAP_REASON = Message("column_is_time_or_redcap", t"a time, or a REDCap system field")

# These two patterns match the result of `to_alphanumeric`.
_TIV_NAME = re.compile(
    r"((e|s|sb)?(tiv|t?icv)|(estimated|segmented)?(total)?intracranial(vol|volume)?|parkscantivvolume)(mm3|ml|cm3)?"
)
_FREESURFER_QC_NAME = re.compile(r"([lr]h)?(surfaceholes|euler(number)?)|maskvol(toetiv)?")
_REDCAP_FIELD_NAME = re.compile(r"redcap_\w+|\w+_complete")
_NON_ALPHANUMERIC = re.compile(r"[\W_]")
_MAX_CORRECTED_FRACTION = 0.005  # of a table's rows


def to_alphanumeric(name: str) -> str:
    return _NON_ALPHANUMERIC.sub("", name.casefold())


def find_fallback_covariates(tables: Collection[pd.DataFrame]) -> dict[str, pd.Series]:
    """Return the first `tiv` and `age` columns in the feature `tables`, for use where the metadata have none."""
    tiv = next((table[name] for table in tables for name in table if _TIV_NAME.fullmatch(to_alphanumeric(name))), None)
    age = next((table[name] for table in tables for name in table if normalise_column_name(name) == "age"), None)
    return {name: column for name, column in (("tiv", tiv), ("age", age)) if column is not None}


def find_non_features_by_name(names: Iterable[str], reserved_names: Mapping[str, Message]) -> dict[str, Message]:
    """Return the reason for each of `names` that cannot be a feature.

    `reserved_names` gives the reasons for the normalised names of metadata columns.
    """
    reasons = {}
    for name in names:
        alphanumeric_name = to_alphanumeric(name)
        normalised_name = normalise_column_name(name)
        if _TIV_NAME.fullmatch(alphanumeric_name):
            reasons[name] = _TIV_REASON
        elif _FREESURFER_QC_NAME.fullmatch(alphanumeric_name):
            reasons[name] = _FREESURFER_QC_REASON
        elif normalised_name in reserved_names:
            reasons[name] = reserved_names[normalised_name]
        elif normalised_name in TIME_COLUMNS or _REDCAP_FIELD_NAME.fullmatch(normalised_name):
            reasons[name] = _TIME_OR_REDCAP_REASON
    return reasons


def _find_label_leaks(table: pd.DataFrame, file_name: str, groups: pd.Series) -> Iterator[ValidationIssue]:
    evidence_by_column = dict.fromkeys(
        leaks.find_noisy_label_columns(table, groups),
        Message("varies_only_between_groups", t"it hardly varies except between the groups"),
    )
    for column_name, group, value in leaks.find_label_leak_columns(table, groups):
        evidence_by_column[column_name] = Message(
            "constant_within_group", t"it is {value:g} in all or nearly all of {group} and not in another group"
        )
    for column_name, evidence in evidence_by_column.items():
        message = Message(
            "column_leaks_diagnosis",
            t"{file_name}: column {column_name} leaks the diagnosis, since {evidence}; remove it, or give it to "
            t"--accept if it is a true measure",
        )
        yield ValidationIssue(message, column=column_name)


def find_non_features_by_value(
    table: pd.DataFrame, file_name: str, groups: pd.Series, confounds: pd.DataFrame
) -> tuple[dict[str, Message], list[ValidationIssue]]:
    """Find the columns that are indices or copies of confounds, and those that leak the diagnosis.

    Parameters
    ----------
    table : DataFrame
        All rows of the file, indexed by visit.
    file_name : str
        Its name, for messages.
    groups : Series
        The group of each participant in use, indexed by one of their visits in `table`.
    confounds : DataFrame
        The covariates and balancing variables, for at least the visits of `groups`.

    Returns
    -------
    reasons : dict
        The reason for each column that is not a feature.
    issues : list of ValidationIssue
        One for each column that leaks the diagnosis.
    """
    participant_table = table.loc[groups.index]
    index_columns = leaks.find_index_columns(table)
    issues = []
    for column_name in index_columns:
        if leaks.is_id_column_name(column_name) and leaks.has_group_difference(participant_table[column_name], groups):
            message = Message(
                "id_leaks_diagnosis", t"{file_name}: column {column_name} is an id, and leaks the diagnosis; remove it"
            )
            issues.append(ValidationIssue(message))
    copies = leaks.find_covariate_duplicates(participant_table, confounds.loc[groups.index])
    reasons = {name: Message("column_is_copy", t"a copy of {variable}") for name, variable in copies.items()}
    reasons |= dict.fromkeys(index_columns, INDEX_REASON)
    issues += _find_label_leaks(participant_table.drop(columns=list(reasons)), file_name, groups)
    return reasons, issues


def validate_feature_values(
    table: pd.DataFrame,
    file_name: str,
    plausible_range: PlausibleRange,
    groups: pd.Series | None = None,
    is_baseline: np.ndarray | None = None,
) -> tuple[pd.DataFrame, list[Message], list[ValidationIssue]]:
    """Validate the feature values in `table`, which is indexed by visit, against `plausible_range`.

    A large table is not rejected for a rare error that has only one remedy. A failed measurement that is written as 0
    becomes missing. Both visits of a duplicate pair are dropped if `groups` is given, as it is for a study.
    The rows of the mask `is_baseline` alone decide which of their own zeros are failed measurements.

    Returns
    -------
    table : DataFrame
        The corrected table, or the same object if nothing was corrected.
    notes : list of Message
        The rare errors.
    issues : list of ValidationIssue
        All other errors.
    """
    notes = []
    max_corrected_count = _MAX_CORRECTED_FRACTION * len(table)
    is_failed = plausible_range.is_failed_measurement(table.to_numpy(float))
    if is_baseline is not None and not is_baseline.all():
        baseline_values = table[is_baseline].to_numpy(float)
        is_failed[is_baseline] = PlausibleRange.from_values(baseline_values).is_failed_measurement(baseline_values)
    if 0 < is_failed.any(1).sum() < max_corrected_count:
        cells = [f"{table.columns[j]} of {format_index_label(table.index[i])}" for i, j in np.argwhere(is_failed)]
        notes.append(
            Message(
                "failed_measurements_masked",
                t"{file_name}: a 0 that must be a failed measurement counts as missing: {cells:list20}.",
            )
        )
        table = table.mask(is_failed)
    issues = [
        *find_implausible_values(table, f"{file_name}: ", plausible_range, groups),
        *find_shifted_rows(table, f"{file_name}: "),
    ]

    message = Message(
        "duplicate_feature_rows",
        t"{file_name} has one participant twice, since two ids have identical or nearly identical values: "
        t"{LOCATIONS}; keep one of each pair",
    )
    pairs = find_duplicate_participants(table)
    duplicate_issues = [
        ValidationIssue(message, second, value=f"as {format_index_label(first)}") for first, second in pairs
    ]
    if not 0 < len(pairs) < max_corrected_count:
        return table, notes, issues + duplicate_issues
    duplicates = [issue.location_label for issue in duplicate_issues]
    note = Message("duplicate_participants", t"{file_name} has one participant twice: {duplicates:list100}.")
    if groups is not None:
        note = Message("duplicate_participants_excluded", t"{note} Both ids are excluded until you remove one.")
        table = table.drop(list({visit for pair in pairs for visit in pair}))
    return table, [*notes, note], issues


def describe_excluded_columns(file_name: str, reasons: Mapping[str, Message]) -> Iterator[Message]:
    """Yield one note for each distinct reason in `reasons`, which is by column name."""
    columns_by_reason = defaultdict(list)
    for column_name, reason in reasons.items():
        columns_by_reason[reason].append(column_name)
    for reason, column_names in columns_by_reason.items():
        yield Message(
            "columns_excluded", t"{file_name}: excluded from the features as {reason}: {column_names:list20}."
        )
