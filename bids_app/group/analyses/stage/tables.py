"""The output tables of one group's staging."""

from dataclasses import asdict

import numpy as np
import pandas as pd

from bids_app.group.progression.cohorts import ProgressionCohort
from bids_app.group.progression.reporting import BIOMARKER_COLUMN_DESCRIPTIONS, get_biomarker_directions
from bids_app.staging import longitudinal, sequence, uncertainty
from bids_app.staging.model import BiomarkerSample, EventSequenceModel, compute_group_differences
from bids_app.staging.selection import has_enough_biomarkers
from bids_app.stats.variables import is_numeric_column

_REVIEW_STAGE_FRACTION = 0.5  # a control whose stage exceeds this fraction of the events is flagged for review
STAGING_COLUMN_DESCRIPTIONS = BIOMARKER_COLUMN_DESCRIPTIONS | {
    "balanced_accuracy": "The mean of sensitivity and specificity, as a fraction, in held-out participants",
    "ci_low": "With ci_high, a 95% Wilson interval",
    "sensitivity": "The fraction of patients correctly classified",
    "specificity": "The fraction of controls correctly classified",
    "p_value": "Not corrected for multiple comparisons",
    "stage": "How many events the model counts, from 0. Only under the verdict sequence is it a point in time",
    "stage_low": f"With stage_high, the stages that hold the middle {uncertainty.INTERVAL_PERCENT}% of the posterior",
    "probability_0": "With the columns after it, the posterior probability of each stage",
    "review": "1 for a control who is past half of the sequence",
    "position": "In the fitted order, from 1. verdict.json says whether that is an order in time",
    "bootstrap_used": "The fraction of bootstrap samples that selected this biomarker",
    "advanced": "How many patients have a higher stage at their last visit than at their first",
    "retreated": "How many have a lower one",
    "stayed": "How many have the same; they take no part in the one-sided sign test",
    "difference": "Patients minus controls, adjusted, in control SDs",
    "per_year": "In stages, or in control SDs",
    "slope": "The variable's change per stage",
    "years": "Since the participant's first visit",
}


def build_event_sequence_table(
    biomarker_names: pd.Index,
    model: EventSequenceModel,
    orders_by_method: dict[str, np.ndarray],
    max_likelihood_order: np.ndarray,
) -> pd.DataFrame:
    """Tabulate each biomarker's position, from 1, in the fitted order and in its alternative estimates."""
    low, high = uncertainty.compute_position_intervals(orders_by_method["bootstrap"])
    table = pd.DataFrame(
        {
            "position": np.argsort(model.order) + 1,
            "biomarker": biomarker_names,
            "direction": get_biomarker_directions(model.scaler),
            "bootstrap_low": low,
            "bootstrap_high": high,
            "likeliest_position": np.argsort(max_likelihood_order) + 1,
            "cross_validated_position": np.argsort(sequence.compute_mean_order(orders_by_method["cross-validation"]))
            + 1,
        }
    )
    return table.sort_values("position")


def _build_association_table(cohort: ProgressionCohort, visits: pd.DataFrame) -> pd.DataFrame:
    """Regress each numeric clinical score on the stage in patients, and age on the stage in both groups."""
    records = [
        {"group": cohort.group} | row
        for _, score in cohort.clinical_scores.items()
        if is_numeric_column(score)
        for row in longitudinal.regress_on_stage(visits[visits["group"] == cohort.group], score)
    ]
    if "age" in cohort.covariates:
        for group in (cohort.group, cohort.control):
            rows = longitudinal.regress_on_stage(
                visits[visits["group"] == group], cohort.covariates["age"], include_mixed_model=False
            )
            records += [{"group": group} | row for row in rows]
    return pd.DataFrame(records)


def build_progression_check_tables(
    cohort: ProgressionCohort, visits: pd.DataFrame, adjusted_biomarkers: pd.DataFrame
) -> dict[str, pd.DataFrame]:
    """Build the tables that validate stages against clinical scores, age and follow-up."""
    patient_visits = visits[visits["group"] == cohort.group]
    measures = pd.concat([patient_visits["stage"], adjusted_biomarkers.loc[patient_visits.index]], axis=1)
    annual_change = (
        longitudinal.estimate_annual_change(measures, patient_visits["years"]).rename_axis("measure").reset_index()
    )
    follow_up = longitudinal.build_follow_up_table(patient_visits).reset_index()
    return {
        "associations": _build_association_table(cohort, visits),
        "follow_up": follow_up,
        "sign_test": pd.DataFrame([] if follow_up.empty else [asdict(longitudinal.run_sign_test(patient_visits))]),
        "yearly_change": annual_change[annual_change["n"] > 0],
    }


def build_positional_variance_table(
    orders_by_method: dict[str, np.ndarray], biomarker_names: pd.Index, order: np.ndarray
) -> pd.DataFrame:
    """Tabulate the frequency of each biomarker at each position, per method, with the biomarkers in `order`."""
    frequencies = {
        method: pd.DataFrame(
            sequence.compute_positional_variance(sampled_orders), biomarker_names, range(1, len(biomarker_names) + 1)
        ).iloc[order]
        for method, sampled_orders in orders_by_method.items()
    }
    return pd.concat(frequencies).stack().rename_axis(["method", "biomarker", "position"]).rename("share").reset_index()


def build_biomarker_table(
    biomarker_names: pd.Index, candidates: BiomarkerSample, selected_indices: np.ndarray
) -> pd.DataFrame:
    """Tabulate the group difference of every candidate biomarker, and whether the model uses it."""
    difference, p_value = compute_group_differences(candidates)
    table = pd.DataFrame({"biomarker": biomarker_names, "difference": difference, "p_value": p_value})
    return table.assign(used=table.index.isin(selected_indices).astype(int))


def build_stage_tables(
    cohort: ProgressionCohort, model: EventSequenceModel, full_sample: BiomarkerSample
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the visits that have enough biomarkers for a stage, and the table of all visits with posteriors."""
    posterior = model.predict_stage_posterior(full_sample)
    observed_counts = np.isfinite(full_sample.values).sum(1)
    event_count = len(model.order)
    low, high = uncertainty.compute_stage_intervals(posterior)
    staged_visits = cohort.visits.assign(
        stage=posterior.argmax(1), biomarkers_present=observed_counts, stage_low=low, stage_high=high
    )
    staged_visits = staged_visits[has_enough_biomarkers(full_sample.values)]
    is_late_stage = staged_visits["stage"] > _REVIEW_STAGE_FRACTION * event_count
    staged_visits["review"] = (is_late_stage & (staged_visits["group"] == cohort.control)).astype(int)
    probabilities = pd.DataFrame(posterior, cohort.values.index).add_prefix("probability_").loc[staged_visits.index]
    table = (
        cohort.visits[["group"]]
        .join(staged_visits.drop(columns=["group", "site", "scanner_segment"]).convert_dtypes())
        .join(probabilities)
    )
    return staged_visits, table.reset_index()
