"""The overlap of a patient group with the controls, without which a confound would be staged as a disease."""

from dataclasses import dataclass

import pandas as pd

from bids_app.core.messages import Message
from bids_app.group.confounds import get_overlap_skip_reason
from bids_app.group.study.study import Study
from bids_app.stats.matching import MIN_GROUP_SIZE
from bids_app.stats.variables import is_numeric_column


@dataclass(frozen=True, eq=False)
class GroupOverlap:
    """The visits on which a group's model can be fitted."""

    training_visits: pd.Index | None  # None if the group is skipped
    notes: list[Message]


def _find_levels_without_controls(covariates: pd.DataFrame, is_patient: pd.Series) -> dict[str, pd.Series]:
    """Return, for each categorical covariate, the values of the patients whose level no control has."""
    values_by_name = {}
    for name, column in covariates.items():
        control_levels = column[~is_patient].dropna()
        if not is_numeric_column(column) and len(control_levels):
            values = column[column.notna() & ~column.isin(control_levels)]
            if len(values):
                values_by_name[str(name)] = values
    return values_by_name


def _get_skip_reason(study: Study, modalities: tuple[str, ...], groups: pd.Series) -> Message | None:
    """Apply the regional comparison's rule of overlap, to its covariates and to the variables of `--match-on`."""
    for variables in (
        study.get_covariates(modalities),
        study.resolve_variables(study.options.match_on, (), modalities),
    ):
        if reason := get_overlap_skip_reason(variables.table.loc[groups.index], groups):
            return reason
    return None


def evaluate_group_overlap(
    study: Study, modalities: tuple[str, ...], groups: pd.Series, group: str, participle: str
) -> GroupOverlap:
    """Select the visits of `groups`, which labels the baselines of `group` and the controls, that can be compared.

    The covariates' effects are fitted in the controls alone. A patient with a level that no control has, such as a
    site, is therefore left out: its effect would count as disease, or as a subtype. `participle` completes
    "PSP was not ..." in a note.
    """
    notes = []
    reason = _get_skip_reason(study, modalities, groups)
    covariates = study.get_norm_covariates(modalities).table.loc[groups.index]
    if not reason and (values_by_name := _find_levels_without_controls(covariates, groups == group)):
        for name, values in values_by_name.items():
            levels = sorted(values.unique())
            participant_ids = list(values.index.unique(0))
            notes.append(
                Message(
                    "progression_level_without_controls",
                    t"{group}: no control has the {name:variable} {levels:list}, so it cannot be adjusted for. The "
                    t"model of stages or subtypes is fitted without {participant_ids:list}, and their stages may "
                    t"reflect it.",
                )
            )
            groups = groups.drop(values.index, errors="ignore")
        patient_count = int((groups == group).sum())
        if patient_count >= MIN_GROUP_SIZE:
            reason = _get_skip_reason(study, modalities, groups)
        else:
            names = list(values_by_name)
            reason = Message(
                "too_few_patients_at_control_levels",
                t"only {patient_count} patients share their {names:and} with a control, "
                t"and {MIN_GROUP_SIZE} are needed",
            )
    if reason:
        note = Message("progression_group_confounded", t"{group} was not {participle} against the controls: {reason}.")
        return GroupOverlap(None, [note])
    return GroupOverlap(groups.index, notes)
