"""The balanced cohorts of classification: one visit per participant, for cross-validation or for validation."""

from dataclasses import dataclass, replace
from functools import cached_property, reduce
from itertools import combinations

import numpy as np
import pandas as pd

from bids_app.core.messages import Message
from bids_app.group.analyses.classify.analysis import ClassificationOptions
from bids_app.group.analyses.classify.balancing import GroupBalancer, NoOverlapError
from bids_app.group.confounds import SkippedComparison, get_overlap_skip_reason, merge_skip_notes
from bids_app.group.features.sets import FeatureSetVisits
from bids_app.group.features.specs import FeatureSetSpec
from bids_app.group.study.study import Study
from bids_app.report.display_names import format_feature_set_name
from bids_app.stats.matching import MIN_GROUP_SIZE, compute_standardised_differences
from bids_app.stats.weights import compute_overlap_weights

_MIN_VALIDATION_GROUP_SIZE = 3


@dataclass(frozen=True, eq=False, kw_only=True)
class ClassificationCohort:
    """The participants of one comparison of groups in one feature set. Series are indexed by visit."""

    features: FeatureSetSpec
    groups: tuple[str, ...]  # two, or more for the multiclass model
    labels: pd.Series  # the group of each eligible participant
    weights: pd.Series  # of the cross-validation sample
    is_weighted: bool  # rather than matched
    adjustment_only_labels: pd.Series  # of the other groups' participants, used only to fit the adjustment
    # The next three have a row for every visit of the study.
    covariates: pd.DataFrame
    balancing_variables: pd.DataFrame
    sites: pd.Series
    skip_reason: Message | None = None
    template_participants: frozenset[str] = frozenset()  # members of a study template, excluded from validation

    @property
    def cv_visits(self) -> pd.Index:
        """The visits of the cross-validation sample."""
        return self.weights.index

    @property
    def validation_visits(self) -> pd.Index:
        """The eligible visits outside the cross-validation sample, except those of `template_participants`."""
        remaining_visits = self.labels.index.difference(self.cv_visits)
        return remaining_visits[~remaining_visits.get_level_values(0).isin(self.template_participants)]

    @property
    def confounds(self) -> pd.DataFrame:
        """The union of the columns of `balancing_variables` and `covariates`."""
        return self.balancing_variables.join(
            self.covariates[self.covariates.columns.difference(self.balancing_variables.columns)]
        )

    @property
    def has_validation_set(self) -> bool:
        """Whether `validation_visits` has enough participants of every group."""
        counts = self.labels[self.validation_visits].value_counts().reindex(self.groups, fill_value=0)
        return not self.skip_reason and bool(counts.min() >= _MIN_VALIDATION_GROUP_SIZE)

    @cached_property
    def all_weights(self) -> pd.Series:
        """The weights of `cv_visits`, then those of `validation_visits`, which are balanced separately."""
        validation_weights = pd.Series(1.0, self.validation_visits)
        if self.is_weighted and self.has_validation_set:
            validation_weights = compute_overlap_weights(
                self.balancing_variables.loc[validation_weights.index], self.labels[validation_weights.index]
            )
        return pd.concat([self.weights, validation_weights])

    def build_samples_table(self) -> pd.DataFrame:
        """Return the rows of samples.tsv: each eligible visit's group, sample and weight."""
        is_cv = self.labels.index.isin(self.cv_visits)
        is_validation = self.labels.index.isin(self.validation_visits) & self.has_validation_set
        sample_names = np.select([is_cv, is_validation], ["cross-validation", "validation"], "unmatched")
        weights = self.all_weights.reindex(self.labels.index).where(is_cv | is_validation)
        return self.labels.to_frame().assign(set=sample_names, weight=weights).reset_index()

    def build_balance_table(self) -> pd.DataFrame:
        """Return each confound's standardised difference before balancing, after it, and in the remainder."""
        confounds = self.confounds.loc[self.labels.index]
        weights_by_column = {
            "before": pd.Series(1.0, self.labels.index),
            "matched": self.weights,
            "remainder": pd.Series(1.0, self.validation_visits),
        }
        differences = {
            name: compute_standardised_differences(confounds, self.labels, weights)
            for name, weights in weights_by_column.items()
            if self.labels[weights.index].nunique() == len(self.groups)
        }
        return pd.DataFrame(differences).reindex(columns=list(weights_by_column)).rename_axis("variable").reset_index()


def _select_eligible_labels(study: Study, usable_visits: pd.Index) -> tuple[pd.Series, pd.Series, pd.Series]:
    """Select each participant's earliest visit in `usable_visits`, in groups with enough training participants.

    Returns the group labels of those visits, the labels of the training subset, and the sizes of the omitted groups.
    """
    training_mask = study.training_mask
    if training_mask is not None:
        usable_visits = usable_visits.intersection(training_mask.index)
    labels = study.records.get_baseline_groups(usable_visits)
    training_labels = labels if training_mask is None else labels[training_mask[labels.index]]
    group_sizes = training_labels.value_counts().reindex(study.groups, fill_value=0)
    omitted_sizes = group_sizes[group_sizes < MIN_GROUP_SIZE]
    omitted_groups = omitted_sizes.index
    return labels[~labels.isin(omitted_groups)], training_labels[~training_labels.isin(omitted_groups)], omitted_sizes


def _balance_cohort(
    cohort: ClassificationCohort, pool_labels: pd.Series, balancer: GroupBalancer | None
) -> ClassificationCohort:
    """Balance `pool_labels`, and return `cohort` with the weights of its own visits, or with a `skip_reason`."""
    labels = cohort.labels
    if skip_reason := get_overlap_skip_reason(cohort.confounds.loc[labels.index], labels):
        return replace(cohort, skip_reason=skip_reason)
    weights = pd.Series(1.0, pool_labels.index)
    if balancer:
        try:
            weights = balancer.compute_weights(cohort.balancing_variables, pool_labels)
        except NoOverlapError as error:
            return replace(cohort, skip_reason=error.reason)
    return replace(cohort, weights=weights[weights.index.isin(labels.index)].sort_index())


def build_classification_cohorts(
    study: Study, set_visits: list[FeatureSetVisits], options: ClassificationOptions
) -> tuple[list[ClassificationCohort], list[Message]]:
    """Build, for each feature set in `set_visits`, a cohort for each pair of groups and one for all groups.

    Returns
    -------
    cohorts : list of ClassificationCohort
        Those that cannot be balanced are included, with a `skip_reason`.
    notes : list of Message
        The skipped groups and comparisons, and the notes on the variables.
    """
    split_replaces_matching = not options.is_weighted and study.training_mask is not None
    is_jointly_matched = not options.is_weighted and not split_replaces_matching and options.matching == "all"
    balancer = None if split_replaces_matching else GroupBalancer(options, reserve_validation_set=is_jointly_matched)
    cohorts = []
    skipped: list[SkippedComparison] = []
    notes: list[Message] = []
    for feature_set in set_visits:
        spec = feature_set.spec
        joint_sets = set_visits if is_jointly_matched else [feature_set]
        usable_visits = reduce(pd.Index.intersection, (joint_set.visits for joint_set in joint_sets))
        labels, training_labels, omitted_sizes = _select_eligible_labels(study, usable_visits)
        display_name = format_feature_set_name(spec.name, study.feature_store.block_specs)
        for group, participant_count in omitted_sizes.items():
            reason = Message(
                "group_too_small_to_classify",
                t"only {participant_count} of its people are usable, and {MIN_GROUP_SIZE} are needed",
            )
            skipped.append(([str(group)], display_name, reason))
        covariates = study.get_covariates(spec.modalities)
        joint_modalities = {modality for joint_set in joint_sets for modality in joint_set.spec.modalities}
        balancing_variables = study.get_balancing_variables(tuple(sorted(joint_modalities)))
        notes += [*covariates.notes, *balancing_variables.notes]

        eligible_groups = [group for group in study.groups if (labels == group).any()]
        comparisons: list[tuple[str, ...]] = [*combinations(eligible_groups, 2)]
        if len(eligible_groups) > 2:
            comparisons.append(tuple(eligible_groups))
        for groups in comparisons:
            is_compared = training_labels.isin(groups)
            cohort = ClassificationCohort(
                features=spec,
                groups=groups,
                labels=labels[labels.isin(groups)],
                weights=pd.Series(1.0, labels.index[:0]),
                is_weighted=options.is_weighted,
                adjustment_only_labels=training_labels[~is_compared & options.is_weighted],
                covariates=covariates.table,
                balancing_variables=balancing_variables.table,
                sites=study.records.get_sites(spec.modalities).fillna(""),
            )
            pool_labels = training_labels if is_jointly_matched else training_labels[is_compared]
            cohort = _balance_cohort(cohort, pool_labels, balancer)
            cohorts.append(cohort)
            if cohort.skip_reason:
                skipped.append((groups, display_name, cohort.skip_reason))
    return cohorts, [*notes, *merge_skip_notes(skipped, "classified")]
