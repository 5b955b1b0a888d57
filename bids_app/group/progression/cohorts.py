"""Selection of the features and the cohorts on which progression models are fitted."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from bids_app.core.errors import DataError, UsageError
from bids_app.core.formatting import format_truncated_list
from bids_app.core.messages import Message
from bids_app.group.features.sets import FeatureSet
from bids_app.group.features.specs import FeatureSetSpec
from bids_app.group.progression.overlap import evaluate_group_overlap
from bids_app.group.study.longitudinal_features import build_follow_up_records, has_volumes, recompute_block
from bids_app.group.study.scanner_segments import assign_scanner_segments
from bids_app.group.study.study import Study
from bids_app.staging import sequence
from bids_app.staging.model import BiomarkerSample
from bids_app.stats.matching import MIN_GROUP_SIZE
from bids_app.stats.variables import DummyCoding, encode_variables


@dataclass(frozen=True, eq=False)
class ProgressionCohort:
    """One patient group and the controls. Each frame has one row per visit that has `features`, in any group."""

    group: str
    control: str
    features: FeatureSetSpec
    values: pd.DataFrame  # every candidate biomarker
    covariates: pd.DataFrame
    visits: pd.DataFrame  # group, order, years, site and scanner_segment
    clinical_scores: pd.DataFrame
    training_visits: pd.Index  # the baseline visits of the controls, and of this group's patients who can be adjusted

    @property
    def coding(self) -> DummyCoding:
        """The coding of `covariates`. A level that no training visit has is unknown to it, since it has no effect."""
        return DummyCoding.from_table(self.covariates.loc[self.training_visits])

    def to_full_sample(self) -> BiomarkerSample:
        """Return all visits as a sample. Only those of `group` are marked as patients."""
        is_patient = (self.visits["group"] == self.group).to_numpy()
        covariates = encode_variables(self.covariates, self.coding).to_numpy()
        return BiomarkerSample(self.values.to_numpy(float), covariates, is_patient)

    def to_baseline_sample(self) -> BiomarkerSample:
        """Return `training_visits` as a sample."""
        return self.to_full_sample().select_rows(self.values.index.get_indexer(self.training_visits))


def select_staging_features(study: Study, requested_set_name: str | None) -> FeatureSetSpec | None:
    """Return the set `requested_set_name` or, if that is None, the first regional set that has any visit."""
    feature_store = study.feature_store
    feature_tables = study.records.feature_tables
    set_names = (
        [requested_set_name] if requested_set_name else [*study.options.features, *feature_tables, "volumes", "dti-roi"]
    )
    if not requested_set_name and "volumes" not in feature_tables:
        set_names = ["staging-volumes" if name == "volumes" else name for name in set_names]
    for spec in feature_store.parse_feature_sets(*set_names):
        if all(map(feature_store.is_regional, spec.blocks)):
            if len(feature_store.get_set_visits(spec).visits):
                return spec
        elif requested_set_name:
            raise UsageError("--staging-features needs regions or a table of them; voxels have no order")
    return None


def resolve_biomarker_names(names: tuple[str, ...], columns: pd.Index) -> np.ndarray:
    """Return the sorted indices in `columns` of `names`, the value of --biomarkers."""
    column_indices = np.arange(len(columns)) if names == ("all",) else np.unique(columns.get_indexer(names))
    if (column_indices < 0).any():
        raise DataError(
            f"--biomarkers names {format_truncated_list(set(names) - set(columns))}, "
            f"but the usable features are {format_truncated_list(columns, 20)}"
        )
    if len(column_indices) > sequence.MAX_STAGING_BIOMARKERS:
        raise DataError(
            f"--biomarkers selects {len(column_indices)} biomarkers; the limit is {sequence.MAX_STAGING_BIOMARKERS}"
        )
    return column_indices


def build_progression_cohorts(
    study: Study, features: FeatureSetSpec, control: str, participle: str
) -> tuple[list[ProgressionCohort], list[Message]]:
    """Return a cohort for each patient group that is large enough and overlaps the controls, and notes on the rest.

    `control` is the name of the control group, and `participle` completes "PSP was not ..." in a note.
    """
    values = study.feature_store.get_regional_set(features).table
    norm_covariates = study.get_norm_covariates(features.modalities)
    covariates = norm_covariates.table.loc[values.index]
    scores = study.resolve_variables(study.options.clinical_scores, (), features.modalities).table.loc[values.index]
    visits = study.records.visits.assign(site=study.records.get_sites(features.modalities)).loc[values.index]
    sorted_visits = visits.sort_values("order").index
    segment_indices, _ = assign_scanner_segments(study.records, features.modalities, sorted_visits)
    visits["scanner_segment"] = pd.Series(segment_indices, sorted_visits)
    baseline_groups = study.get_training_groups(values.index)
    controls = baseline_groups.index[baseline_groups == control]
    control_count = len(controls)
    min_control_count = MIN_GROUP_SIZE + int((encode_variables(covariates.loc[controls]).std() > 0).sum())

    cohorts = []
    notes = list(norm_covariates.notes)
    for group in study.groups:
        if group == control:
            continue
        patients = baseline_groups.index[baseline_groups == group]
        patient_count = len(patients)
        if patient_count < MIN_GROUP_SIZE or control_count < min_control_count:
            notes.append(
                Message(
                    "progression_group_too_small",
                    t"{group} was not {participle}: it has {patient_count} usable participants and there are "
                    t"{control_count} controls. The model requires {MIN_GROUP_SIZE} patients and, with these "
                    t"covariates, {min_control_count} controls.",
                )
            )
            continue
        overlap = evaluate_group_overlap(
            study, features.modalities, baseline_groups.loc[patients.union(controls)], group, participle
        )
        notes += overlap.notes
        if overlap.training_visits is not None:
            cohorts.append(
                ProgressionCohort(group, control, features, values, covariates, visits, scores, overlap.training_visits)
            )
    return cohorts, notes


def read_visit_values(study: Study, cohort: ProgressionCohort) -> tuple[pd.DataFrame, pd.DataFrame, list[Message]]:
    """Return the `values` and `covariates` of `cohort` from `study`, with registered volumes at follow-up, and notes.

    The baseline visits keep their single-scan values, so a model does not depend on any follow-up visit.
    """
    visits = cohort.values.index
    feature_set = study.feature_store.get_regional_set(cohort.features)
    if not any(map(has_volumes, feature_set.blocks)):
        return feature_set.table.reindex(visits), cohort.covariates, []
    # With --split-column, a participant's training visit need not be their earliest.
    baseline_visits = study.get_training_groups(visits).index.append(study.records.get_baseline_groups(visits).index)
    baseline_visits = baseline_visits[~baseline_visits.get_level_values(0).duplicated()]
    records, notes = build_follow_up_records(study, baseline_visits)
    values = FeatureSet(tuple(recompute_block(records, block) for block in feature_set.blocks)).table
    covariates = replace(study, records=records).get_norm_covariates(cohort.features.modalities).table
    return values.reindex(visits), covariates.loc[visits], notes
