"""Checks and descriptions of confounds that several analyses share."""

from collections.abc import Iterable, Sequence
from itertools import chain

import pandas as pd

from bids_app.core.formatting import join_with_and
from bids_app.core.messages import Message
from bids_app.report import display_names
from bids_app.stats.matching import MIN_GROUP_SIZE, find_non_overlapping_variable
from bids_app.stats.variables import AGE_SQUARED, add_age_squared, encode_variables

# For each feature set, its modalities and the variables of its participants.
type VariablesByModality = Iterable[tuple[tuple[str, ...], pd.DataFrame]]
# The groups, the display name of the data source, and the reason.
type SkippedComparison = tuple[Sequence[str], str, Message]


def describe_modalities(modalities: tuple[str, ...]) -> str:
    """Return a noun phrase for the features of `modalities`. An empty tuple denotes the user's tables."""
    if not modalities:
        return "the tables"
    names = join_with_and(map(display_names.format_modality, modalities))
    return f"the {names} measures" if len(modalities) == 1 else f"sets of {names} measures"


def get_overlap_skip_reason(variables: pd.DataFrame, groups: pd.Series) -> Message | None:
    """Return a reason to skip the comparison if one of `variables` separates `groups` completely."""
    column_name = find_non_overlapping_variable(variables, groups)
    if column_name is None:
        return None
    display_name = display_names.format_variable_name(column_name)
    return Message(
        "groups_do_not_overlap",
        t"they do not overlap in {display_name}, so the diagnosis cannot be separated from it. If {column_name} "
        t"is what defines the groups, leave it out of --match-on and --covariates",
    )


def get_regression_skip_reason(pair: tuple[str, str], groups: pd.Series, covariates: pd.DataFrame) -> Message | None:
    """Return a reason to skip `pair` if its effect cannot be estimated. `groups` labels the visits of the sample."""
    covariates = covariates.loc[groups.index]
    term_count = int((encode_variables(add_age_squared(covariates)).std() > 0).sum())
    min_sample_size = MIN_GROUP_SIZE + 1 + term_count
    if min((groups == group).sum() for group in pair) < MIN_GROUP_SIZE or len(groups) < min_sample_size:
        return Message(
            "regression_sample_too_small",
            t"a comparison needs {MIN_GROUP_SIZE} people of each group and, with these covariates, "
            t"{min_sample_size} in all",
        )
    return get_overlap_skip_reason(covariates, groups)


def list_nonconstant_variables(variables: pd.DataFrame, include_age_squared: bool = False) -> list[str]:
    """List the columns of `variables` that vary, since a constant has no effect on an adjustment."""
    names = [str(name) for name, column in variables.items() if column.nunique() > 1]
    if include_age_squared and "age" in names:
        names.insert(names.index("age") + 1, AGE_SQUARED)
    return names


def format_variable_list(variables_by_modality: VariablesByModality, include_age_squared: bool = False) -> str:
    """List the variables common to all data sources, then those specific to each. Return "" if there are none."""
    names_by_source: dict[str, list[str]] = {}
    for modalities, variables in variables_by_modality:
        names_by_source.setdefault(describe_modalities(modalities), []).extend(
            map(display_names.format_variable_name, list_nonconstant_variables(variables, include_age_squared))
        )
    name_lists = names_by_source.values()
    common_names = [name for name in chain(*name_lists) if all(name in names for names in name_lists)]
    specific_phrases = []
    for source, names in names_by_source.items():
        if specific_names := [name for name in names if name not in common_names]:
            specific_phrases.append(f"{join_with_and(specific_names)} for {source}")
    return ", as well as ".join(join_with_and(items) for items in (common_names, specific_phrases) if items)


def format_adjustment_sentence(prefix: str, covariates: VariablesByModality, include_age_squared: bool = False) -> str:
    """Complete the sentence `prefix` with the list of covariates, or state that there were none."""
    covariate_list = format_variable_list(covariates, include_age_squared)
    return f"{prefix} {covariate_list}." if covariate_list else "No covariate was adjusted for."


def merge_skip_notes(skipped: Iterable[SkippedComparison], verb: str) -> list[Message]:
    """Merge `skipped` into one note per reason and list of data sources. `verb` is a participle, such as "compared"."""
    sources_by_comparison: dict[tuple[str, Message], list[str]] = {}
    for groups, source, reason in skipped:
        sources_by_comparison.setdefault((join_with_and(groups), reason), []).append(source)
    comparisons_by_sources: dict[tuple[str, Message], list[str]] = {}
    for (comparison, reason), sources in sources_by_comparison.items():
        comparisons_by_sources.setdefault((join_with_and(sources), reason), []).append(comparison)
    notes = []
    for (source_list, reason), comparisons in comparisons_by_sources.items():
        comparison_list = "; ".join(comparisons)
        explanation = display_names.to_upper_first(str(reason))
        notes.append(Message("comparisons_skipped", t"Not {verb} ({source_list}): {comparison_list}. {explanation}."))
    return notes
