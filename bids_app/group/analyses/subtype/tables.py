"""The output tables of one group's subtypes."""

import numpy as np
import pandas as pd

from bids_app.group.progression.reporting import BIOMARKER_COLUMN_DESCRIPTIONS, get_biomarker_directions
from bids_app.staging.model import BiomarkerSample
from bids_app.subtypes import model as subtype_model
from bids_app.subtypes.inference import SubtypeInferenceResult
from bids_app.subtypes.model import SubtypeModel

SUBTYPE_COLUMN_DESCRIPTIONS = BIOMARKER_COLUMN_DESCRIPTIONS | {
    "subtypes": "How many subtypes the model has",
    "log_likelihood": "Summed over held-out patients, up to a constant; only where more than two subtypes were tried",
    "gain": "In held-out log likelihood per patient, over one subtype fewer",
    "gain_error": "The standard error of the gain",
    "gain_needed": "The gain from which this further subtype is accepted, if all before it were",
    "split_p_value": "Of two orders against one; n/a if the next two columns rule out a split",
    "split_log_bayes_factor": "Of two orders against one",
    "split_rarer_share": "The fraction of the patients on the rarer of those two orders",
    "split_gain_ratio": "The held-out gain over that needed; a significant split with a Bayes factor under 20 needs 1",
    "chosen": "1 for the number of subtypes that was fitted",
    "subtype": "From 1, the commonest first. A visit at stage 0 or the last stage has none, as all subtypes look alike",
    "position": "In the subtype's fitted order, from 1. The model assumes an order, and does not test for one",
    "z": "The event is the biomarker's reaching this many control SDs, in the patients' direction",
    "probability": "Of that subtype, taking the fitted orders as known",
    "stage": "How many of the subtype's events the visit has passed, from 0; n/a with under half of the biomarkers",
    "share": "The subtype's fitted fraction of the patients",
    "patients": "How many were given this subtype at baseline",
    "mean_z": "In control SDs, in the patients' direction; patients are weighted by their subtype probability",
    "bootstrap_share": "The fraction of bootstrap samples that put this event at this position",
    "people": "How many have a subtype at two visits or more",
    "kept": "How many of them have the same subtype at the first of those visits and the last",
    "chance": "The fraction expected to keep their subtype if the last visits were permuted among patients",
    "p_value": "One-sided, from permutations of the last visits",
}


def build_subtype_selection_table(inference: SubtypeInferenceResult) -> pd.DataFrame:
    """Tabulate the evidence for each number of subtypes that was tried, and mark the selected number."""
    held_out = inference.held_out_likelihood
    mixture = inference.model.mixture
    split = inference.split
    columns = {
        "log_likelihood": held_out.log_likelihood,
        "gain": held_out.gain,
        "gain_error": held_out.gain_standard_error,
        "gain_needed": held_out.compute_required_gain(len(mixture.events.level_counts)),
    }
    row_count = max(len(held_out.gain), 2 if split.is_tested else 1)
    table = pd.DataFrame(columns).reindex(range(row_count))
    table.insert(0, "subtypes", table.index + 1)
    is_split_row = table["subtypes"] == 2
    return table.assign(
        chosen=(table["subtypes"] == len(mixture.orders)).astype(int),
        split_p_value=np.where(is_split_row, split.test.p_value, np.nan),
        split_log_bayes_factor=np.where(is_split_row, split.test.log_bayes_factor, np.nan),
        split_rarer_share=np.where(is_split_row, split.rarer_share, np.nan),
        split_gain_ratio=np.where(is_split_row, split.gain_ratio, np.nan),
    )


def build_subtype_fraction_table(model: SubtypeModel, baseline_assignments: pd.DataFrame) -> pd.DataFrame:
    """Tabulate each subtype's mixture weight and its number of patients in `baseline_assignments`."""
    subtype_numbers = range(1, len(model.mixture.mixture_weights) + 1)
    patient_counts = [int((baseline_assignments["subtype"] == number).sum()) for number in subtype_numbers]
    return pd.DataFrame(
        {"subtype": subtype_numbers, "share": model.mixture.mixture_weights, "patients": patient_counts}
    )


def build_subtype_profile_table(
    model: SubtypeModel, patients: BiomarkerSample, biomarker_names: pd.Index
) -> pd.DataFrame:
    """Tabulate each subtype's mean z-score per biomarker, weighting `patients` by their subtype probabilities."""
    z_scores = model.scaler.transform(patients)
    weights = np.nan_to_num(model.assign_subtypes(patients).probabilities)
    weight_sums = weights.T @ np.isfinite(z_scores)
    means = weights.T @ np.nan_to_num(z_scores) / np.where(weight_sums > 0, weight_sums, np.nan)
    columns = {"biomarker": biomarker_names, "direction": get_biomarker_directions(model.scaler)}
    subtype_tables = [
        pd.DataFrame({"subtype": number, **columns, "mean_z": row}) for number, row in enumerate(means, 1)
    ]
    return pd.concat(subtype_tables, ignore_index=True)


def build_subtype_positional_variance_table(
    inference: SubtypeInferenceResult, biomarker_names: pd.Index
) -> pd.DataFrame:
    """Tabulate the bootstrap frequency of each event at each position, omitting zeros."""
    frequencies = subtype_model.compute_subtype_positional_variance(inference.bootstrap_orders)
    events = inference.model.mixture.events
    subtype, event, position = np.nonzero(frequencies)
    return pd.DataFrame(
        {
            "subtype": subtype + 1,
            "biomarker": biomarker_names[events.biomarker_indices[event]],
            "z": events.z_thresholds[event],
            "position": position + 1,
            "bootstrap_share": frequencies[subtype, event, position],
        }
    )
