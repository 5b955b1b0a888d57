"""The labels, methods text and histogram bins that the reports of progression models share."""

import numpy as np
import pandas as pd

from bids_app.core.formatting import join_with_and
from bids_app.group.confounds import format_adjustment_sentence
from bids_app.group.features.specs import FeatureSetSpec
from bids_app.group.progression.options import BiomarkerOptions
from bids_app.group.progression.planning import ProgressionJob
from bids_app.report.display_names import add_feature_labels, format_feature_set_name, index_specs_by_name
from bids_app.staging import evidence, split, uncertainty
from bids_app.staging.model import BiomarkerScaler, compute_lenient_threshold
from bids_app.stats.metrics import ALPHA

MAX_BIOMARKERS_PER_FINDING = 3
BIOMARKER_COLUMN_DESCRIPTIONS = {
    "bootstrap_low": f"With bootstrap_high, the positions of the middle {uncertainty.INTERVAL_PERCENT}% of bootstraps",
    "direction": "Whether the patients' values are lower or higher than the controls'",
}


def add_biomarker_display_names(rows: pd.DataFrame, features: FeatureSetSpec) -> pd.DataFrame:
    """Add the display columns `label`, `phrase` and `event` to `rows`, which has `biomarker` and `direction`."""
    labelled_rows = add_feature_labels(
        rows.assign(features=features.name, feature=rows["biomarker"]),
        index_specs_by_name(features.blocks),
    )
    return labelled_rows.assign(event=labelled_rows["label"] + " (" + labelled_rows["direction"] + ")")


def get_biomarker_directions(scaler: BiomarkerScaler) -> np.ndarray:
    """Return "lower" or "higher" for each biomarker: the direction of the patients relative to the controls."""
    return np.where(scaler.scale < 0, "lower", "higher")


def compute_stage_bin_edges(last_stage: int, max_bin_count: int) -> np.ndarray:
    """Return histogram edges for the stages 0 to `last_stage`, with the same integer width for every bin."""
    bin_width = last_stage // max_bin_count + 1
    return np.arange(-0.5, last_stage + bin_width, bin_width)


def describe_split_test() -> str:
    """Return the methods sentences on the test for more than one pattern."""
    return (
        f"In groups of at least {2 * split.MIN_PATIENTS_PER_PATH} patients, two orders were compared with one, on up "
        f"to {split.MAX_SUBTYPE_BIOMARKERS} biomarkers. More than one pattern was reported if at least "
        f"{evidence.MIN_SUBTYPE_FRACTION:.0%} of the patients followed each order, with p ≤ {ALPHA} from up to "
        f"{evidence.MAX_NULL_SIMULATIONS} permutations of the residuals of the single order, and if either an "
        f"approximate Bayes factor of {np.exp(evidence.STRONG_LOG_BAYES_FACTOR):.0f} or the cross-validated likelihood "
        "of a second subtype confirmed it."
    )


def describe_biomarker_selection(
    jobs: list[ProgressionJob], options: BiomarkerOptions, max_biomarker_count: int
) -> list[str]:
    """Return the methods sentences on covariate adjustment and on the selection of biomarkers."""
    cohort = jobs[0].cohort
    if options.biomarkers:
        criterion = "that were named in advance"
    elif options.biomarker_rule == "lenient":
        criterion = (
            f"that differed from controls in a t-test at p < {compute_lenient_threshold(cohort.values.shape[1]):.2g}, "
            f"provided that one did so at p < {ALPHA} after Bonferroni's correction"
        )
    else:
        criterion = f"that differed from controls in a t-test at p < {ALPHA} after Bonferroni's correction"
    if any(len(job.biomarker_indices) == max_biomarker_count for job in jobs):
        criterion += f", up to the {max_biomarker_count} with the smallest p-values"
    counts_text = join_with_and(f"{len(job.biomarker_indices)} for {job.cohort.group}" for job in jobs)
    control_covariates = cohort.covariates.loc[cohort.training_visits[~cohort.to_baseline_sample().is_patient]]
    set_display_name = format_feature_set_name(cohort.features.name, index_specs_by_name(cohort.features.blocks))
    return [
        format_adjustment_sentence(
            "Features were regressed, in the controls, on", [(cohort.features.modalities, control_covariates)]
        ),
        f"The candidate biomarkers came from {set_display_name}. The model took those ({counts_text}) {criterion}.",
    ]
