"""External validation of the saved classifiers, in new participants with known diagnoses."""

from collections import defaultdict

import numpy as np
import pandas as pd

from bids_app.core.messages import Message
from bids_app.stats import metrics


def _select_validation_visits(predictions: pd.DataFrame, groups: list[str]) -> pd.DataFrame:
    """Return the earliest scored visit of each participant of `groups` who is not in the training data."""
    training_ids = predictions.loc[predictions["in_training"] == 1, "participant_id"]
    scored = predictions[predictions["group"].isin(groups) & predictions["predicted_group"].notna()]
    return scored[~scored["participant_id"].isin(training_ids)].sort_values("order").drop_duplicates("participant_id")


def _get_exclusion_reason(group: str | float, is_in_training: bool, groups: list[str]) -> Message:
    """Return why a participant with the diagnosis `group`, which is NaN if unknown, is not in the validation."""
    if is_in_training:
        return Message("validation_participant_in_training", t"the model was trained on them")
    if pd.isna(group):
        return Message("validation_participant_without_diagnosis", t"they have no diagnosis")
    if group in groups:
        return Message("validation_participant_not_scored", t"they could not be scored")
    group_list = ", ".join(groups)
    return Message("validation_diagnosis_unknown", t"their diagnosis, {group}, is none of the model's ({group_list})")


def describe_validation_exclusions(predictions: pd.DataFrame, groups: list[str]) -> list[Message]:
    """Name the participants whom the validation of `groups` excludes, by reason, unless none has a diagnosis."""
    if predictions["group"].isna().all():
        return []
    is_included = predictions["participant_id"].isin(_select_validation_visits(predictions, groups)["participant_id"])
    excluded = predictions[~is_included].groupby("participant_id").agg({"group": "first", "in_training": "max"})
    ids_by_reason = defaultdict(list)
    for participant_id, group, in_training in excluded.itertuples():
        ids_by_reason[_get_exclusion_reason(group, in_training == 1, groups)].append(participant_id)
    total_count = predictions["participant_id"].nunique()
    return [
        Message(
            "validation_exclusion",
            t"Left out of the validation, since {reason}: {len(participant_ids)} of {total_count} people "
            t"({participant_ids:list100}).",
        )
        for reason, participant_ids in sorted(ids_by_reason.items(), key=lambda item: str(item[0]))
    ]


def compute_external_validation(predictions: pd.DataFrame, groups: list[str]) -> dict[str, pd.DataFrame]:
    """Return the tables "validation" and "confusion" for `predictions`, or none if no visit is eligible."""
    scored = _select_validation_visits(predictions, groups)
    if scored.empty:
        return {}
    classes = pd.Index(groups).get_indexer(scored["group"])
    predicted_classes = pd.Index(groups).get_indexer(scored["predicted_group"])
    probabilities = scored.reindex(columns=[f"probability_{group}" for group in groups]).fillna(0).to_numpy(float).T

    def build_recall_row(measure: str, group: str | None, mask: np.ndarray) -> dict[str, object]:
        recall = metrics.compute_mean_recall(predicted_classes[mask], classes[mask])
        group_sizes = np.unique(classes[mask], return_counts=True)[1]
        low, high = metrics.compute_wilson_interval(recall, group_sizes.tolist(), cross_validated=False)
        return {"measure": measure, "group": group, "value": recall, "ci_low": low, "ci_high": high, "n": mask.sum()}

    observed_classes = np.unique(classes)
    rows = [build_recall_row("sensitivity", groups[index], classes == index) for index in observed_classes]
    if len(observed_classes) > 1:
        rows.insert(0, build_recall_row("balanced_accuracy", None, np.ones(len(classes), bool)))
        for index in observed_classes:
            auc = metrics.compute_auc(probabilities[index], classes == index)
            rows.append({"measure": "auc", "group": groups[index], "value": auc, "n": len(classes)})
    if len(observed_classes) == len(groups):
        calibration_error = metrics.compute_calibration_error(probabilities, classes)
        rows.append({"measure": "calibration_error", "value": calibration_error, "n": len(classes)})
    counts = pd.crosstab(scored["group"], scored["predicted_group"]).reindex(index=groups, columns=groups, fill_value=0)
    return {"validation": pd.DataFrame(rows), "confusion": counts.stack().rename("people").reset_index()}


def describe_external_validation(validation: pd.DataFrame) -> str:
    """Format the first row of `validation` as a finding."""
    row = validation.iloc[0]
    metric_name = "balanced accuracy" if row["measure"] == "balanced_accuracy" else f"sensitivity for {row['group']}"
    sample_text = "one person" if row["n"] == 1 else f"{row['n']} people"
    return (
        f"External validation in {sample_text} with a diagnosis: {metric_name} {row['value']:.0%} "
        f"(95% interval {row['ci_low']:.0%} to {row['ci_high']:.0%})."
    )
