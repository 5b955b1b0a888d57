"""Fitting of one group's subtype model, with its uncertainty and the subtype and stage of every visit."""

from dataclasses import asdict, dataclass

import numpy as np
import pandas as pd

from bids_app.group.analyses.subtype import tables
from bids_app.group.analyses.subtype.analysis import SubtypeOptions
from bids_app.group.features.specs import FeatureSetSpec
from bids_app.group.progression.planning import ProgressionJob
from bids_app.group.progression.reporting import MAX_BIOMARKERS_PER_FINDING, add_biomarker_display_names
from bids_app.subtypes.inference import SubtypeInferenceResult, infer_subtypes
from bids_app.subtypes.model import build_subtype_sequence_table, compute_subtype_stability


@dataclass(frozen=True, eq=False)
class GroupSubtypeResult:
    """The subtype model of `group` against `control`, with its output tables by name."""

    group: str
    control: str
    features: FeatureSetSpec
    inference: SubtypeInferenceResult
    tables: dict[str, pd.DataFrame]
    baseline_assignments: pd.DataFrame  # the subtype, probability and stage of each training patient

    @property
    def subtype_count(self) -> int:
        return len(self.inference.model.mixture.orders)

    @property
    def event_labels(self) -> pd.Series:
        """The display name of each biomarker, with its direction in the patients."""
        return self.get_labelled_table("profiles").drop_duplicates("biomarker").set_index("biomarker")["event"]

    def get_labelled_table(self, table_name: str) -> pd.DataFrame:
        """Return `tables[table_name]`, which has a `biomarker` column, with directions and display names."""
        directions = self.tables["profiles"][["biomarker", "direction"]].drop_duplicates()
        return add_biomarker_display_names(self.tables[table_name].merge(directions, how="left"), self.features)

    def list_top_biomarkers(self) -> list[list[str]]:
        """List, for each subtype, the biomarkers with the highest mean z-scores."""
        return [
            rows.nlargest(MAX_BIOMARKERS_PER_FINDING, "mean_z")["biomarker"].tolist()
            for _, rows in self.tables["profiles"].groupby("subtype")
        ]


def fit_group_subtypes(job: ProgressionJob, options: SubtypeOptions) -> GroupSubtypeResult:
    cohort = job.cohort
    rng = np.random.default_rng(options.derive_seed(job.cohort.group))
    training_sample = cohort.to_baseline_sample().select_columns(job.biomarker_indices)
    inference = infer_subtypes(training_sample, rng, options.max_subtypes, split=job.evaluate_split(options))
    model = inference.model

    full_sample = cohort.to_full_sample().select_columns(job.biomarker_indices)
    assignments = model.assign_subtypes(full_sample).to_table(cohort.values.index)
    is_in_group = cohort.visits["group"] == cohort.group
    baseline_assignments = assignments.loc[cohort.training_visits[training_sample.is_patient]].dropna(subset="stage")
    stability = compute_subtype_stability(assignments[is_in_group].join(cohort.visits["order"]), rng)
    has_stability_test = stability.people > 0 and len(model.mixture.orders) > 1
    tables_by_name = {
        "selection": tables.build_subtype_selection_table(inference),
        "sequences": build_subtype_sequence_table(model.mixture, inference.bootstrap_orders, job.biomarker_names),
        "assignments": assignments[is_in_group].reset_index(),
        "other_assignments": cohort.visits[["group"]].join(assignments)[~is_in_group].reset_index(),
        "shares": tables.build_subtype_fraction_table(model, baseline_assignments),
        "profiles": tables.build_subtype_profile_table(
            model, training_sample.select_rows(training_sample.is_patient), job.biomarker_names
        ),
        "positional_variance": tables.build_subtype_positional_variance_table(inference, job.biomarker_names),
        "stability": pd.DataFrame([asdict(stability)] if has_stability_test else []),
    }
    return GroupSubtypeResult(
        cohort.group, cohort.control, cohort.features, inference, tables_by_name, baseline_assignments
    )
