"""The findings, notes and methods paragraph of subtyping.

The model assumes an event order for each subtype and does not test it, so no sentence here states a temporal order.
"""

import pandas as pd

from bids_app.core.formatting import format_p_expression, join_with_and
from bids_app.core.messages import Message
from bids_app.group.analyses.subtype.analysis import SubtypeOptions
from bids_app.group.analyses.subtype.fitting import GroupSubtypeResult
from bids_app.group.progression.planning import ProgressionJob
from bids_app.group.progression.reporting import describe_biomarker_selection, describe_split_test
from bids_app.report.group_page import Finding, FindingStyle
from bids_app.staging.split import MAX_SUBTYPE_BIOMARKERS, MIN_PATIENTS_PER_PATH
from bids_app.staging.uncertainty import INTERVAL_PERCENT, ORDER_BOOTSTRAP_COUNT
from bids_app.subtypes import events, selection
from bids_app.subtypes.model import STABILITY_PERMUTATION_COUNT

SUBTYPE_REFERENCES = {"Young 2018": "Young et al. 2018, Nature Communications 9:4273"}


def build_subtype_summary(results: list[GroupSubtypeResult]) -> pd.DataFrame:
    """Return one row per group, with every statistic that its finding cites."""
    rows = []
    for result in results:
        fractions_text = ", ".join(f"{row.subtype}: {row.share:.0%}" for row in result.tables["shares"].itertuples())
        row = {
            "group": result.group,
            "patients": result.inference.patient_count,
            "subtype_count": result.subtype_count,
            "fractions": fractions_text,
            "p_subtypes": result.inference.split.test.p_value,
            "p_subtypes_is_bound": result.inference.split.test.is_bound,
        }
        for stability in result.tables["stability"].to_dict("records"):
            row |= stability | {"kept_fraction": stability["kept"] / stability["people"]}
        rows.append(row | {"note": str(result.inference.note or "")})
    return pd.DataFrame(rows)


def _describe_stability(result: GroupSubtypeResult) -> list[str]:
    """Return a sentence on the longitudinal stability of the subtypes, or no sentence if it was not tested."""
    return [
        f"Of the patients with a subtype at two visits or more, {stability['kept']} of {stability['people']} "
        f"({stability['kept'] / stability['people']:.0%}) kept it, against {stability['chance']:.0%} by chance "
        f"({format_p_expression(stability['p_value'])})."
        for stability in result.tables["stability"].to_dict("records")
    ]


def _describe_subtype_count(result: GroupSubtypeResult) -> list[str]:
    """Return the summary sentence on the number of subtypes, followed by its details."""
    patient_count = result.inference.patient_count
    split = result.inference.split
    if not split.is_tested:
        return [f"{result.group}: one pattern was fitted to {patient_count} patients, and no split was tested."]
    if not split.is_split:
        return [
            f"{result.group}: no split into subtypes was shown.",
            "Two orders did not fit the patients clearly better than one. Similar or rare subtypes can be missed in "
            f"{patient_count} patients.",
        ]
    if result.subtype_count == 1:
        return [
            f"{result.group}: the patients show more than one pattern, but --max-subtypes allowed only one.",
            str(split.describe_split()),
        ]
    sentences = [
        f"{result.group}: the data support {result.subtype_count} subtypes among {patient_count} patients.",
        str(split.describe_split()),
    ]
    profiles = result.get_labelled_table("profiles").drop_duplicates("biomarker").set_index("biomarker")
    phrases = profiles["phrase"] + " (" + profiles["direction"] + ")"
    for row, names in zip(result.tables["shares"].itertuples(), result.list_top_biomarkers(), strict=True):
        sentences.append(
            f"Subtype {row.subtype} ({row.share:.0%} of patients) is most affected in {join_with_and(phrases[names])}."
        )
    return sentences


def build_subtype_finding(result: GroupSubtypeResult) -> Finding:
    summary, *details = filter(
        None, [*_describe_subtype_count(result), str(result.inference.note or ""), *_describe_stability(result)]
    )
    is_limited = result.subtype_count == 1 or result.inference.note
    style: FindingStyle = "neutral" if not result.inference.split.is_split else "warn" if is_limited else "good"
    return Finding(summary, " ".join(details), style, "patterns", is_featured=True)


def list_subtype_notes(result: GroupSubtypeResult) -> list[Message]:
    """List the assumptions that were made about the group's biomarkers."""
    notes = []
    group = result.group
    if result.inference.is_prestandardised:
        notes.append(
            Message(
                "subtype_biomarkers_prestandardised",
                t"{group}: the controls have a mean near 0 and an SD near 1 in every biomarker, so subtyping treated "
                t"the values as z-scores, and did not scale them again.",
            )
        )
    if len(result.inference.model.mixture.events.level_counts) == MAX_SUBTYPE_BIOMARKERS:
        notes.append(
            Message(
                "subtype_biomarker_limit_reached",
                t"{group}: subtyping takes at most {MAX_SUBTYPE_BIOMARKERS} biomarkers, and used those that differ "
                t"most significantly from the controls.",
            )
        )
    return notes


def describe_subtype_methods(
    jobs: list[ProgressionJob], results: list[GroupSubtypeResult], options: SubtypeOptions
) -> list[str]:
    levels = join_with_and(str(level) for level in range(1, events.Z_LEVEL_COUNT + 1))
    sentences = [
        "Subtype and stage inference (Young 2018) was applied to the baseline visits of "
        f"{join_with_and(result.group for result in results)}.",
        *describe_biomarker_selection(jobs, options, MAX_SUBTYPE_BIOMARKERS),
        f"Each was expressed as a z-score against the controls, with events at z = {levels}; all but the lowest had "
        f"to be reached by {events.MIN_EVENT_PREVALENCE:.0%} of the patients.",
    ]
    if prestandardised_groups := [result.group for result in results if result.inference.is_prestandardised]:
        sentences.append(
            f"For {join_with_and(prestandardised_groups)}, the values were z-scores already and were not scaled again."
        )
    if any(result.inference.split.is_tested for result in results):
        sentences.append(describe_split_test())
    if any(result.tables["selection"]["gain"].notna().any() for result in results):
        sentences.append(
            f"Where there was more than one, from 2 to {options.max_subtypes} subtypes, and at most one for every "
            f"{MIN_PATIENTS_PER_PATH} patients, were compared by {selection.SUBTYPE_FOLD_COUNT}-fold cross-validation, "
            "allowing for correlated and skewed noise. A further subtype was accepted if it raised the held-out log "
            "likelihood by "
            f"{selection.MIN_GAIN_T_STATISTIC} standard errors, and by {selection.MIN_LOG_LIKELIHOOD_GAIN} for each "
            "patient and biomarker."
        )
    sentences.append(
        f"Each event's {INTERVAL_PERCENT}% range of positions came from {ORDER_BOOTSTRAP_COUNT} bootstraps, which "
        "kept the biomarkers, the events and the number of subtypes fixed."
    )
    if any(not result.tables["stability"].empty for result in results):
        sentences.append(
            "Agreement between each patient's earliest and latest subtype was tested against "
            f"{STABILITY_PERMUTATION_COUNT:,} permutations."
        )
    return sentences
