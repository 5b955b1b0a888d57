"""The design matrices and folds of a classification cohort."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from bids_app.group.analyses.classify.comparisons import ClassificationCohort
from bids_app.group.features.sets import FeatureSet
from bids_app.learn import validation
from bids_app.learn.learners import Learner
from bids_app.stats.adjustment import DesignMatrix
from bids_app.stats.folds import Fold
from bids_app.stats.terms import AdjustmentTerms


def build_feature_design(features: FeatureSet, variables: pd.DataFrame, terms: AdjustmentTerms) -> DesignMatrix:
    """Return the design of `features` at the visits that index `variables`, which are its covariates."""
    return terms.with_sites(features.build_design(terms.encode_covariates(variables)), variables)


def build_confound_design(variables: pd.DataFrame) -> DesignMatrix | None:
    """Return a design whose features are the encoded `variables`, or None if they give no column."""
    values = AdjustmentTerms.from_variables(variables, shrink_sites=False).encode_covariates(variables).to_numpy()
    return DesignMatrix(np.ascontiguousarray(values), values[:, :0]) if values.shape[1] else None


@dataclass(frozen=True, eq=False)
class ClassificationJob:
    """A cohort with its features and learner. Rows are the cross-validation visits, then the validation visits."""

    cohort: ClassificationCohort
    features: FeatureSet
    learner: Learner
    repeat_count: int
    seed: int

    @property
    def visits(self) -> pd.Index:
        return self.cohort.cv_visits.append(self.cohort.validation_visits)

    @property
    def classes(self) -> np.ndarray:
        """The index in `cohort.groups` of each row's group."""
        return pd.Index(self.cohort.groups).get_indexer(self.cohort.labels[self.visits])

    @property
    def cv_rows(self) -> np.ndarray:
        return np.arange(len(self.cohort.cv_visits))

    def make_outer_folds(self, rng: np.random.Generator) -> list[Fold]:
        """Split `cv_rows`. Seed a new `rng` with `seed`, so that the estimate and its permutation test share folds."""
        return validation.make_outer_folds(self.classes[self.cv_rows], rng, self.repeat_count)

    def build_design(self, variables: pd.DataFrame) -> DesignMatrix:
        """Return the design of `features`, with `variables`, which are indexed by visit, as its covariates."""
        cohort = self.cohort
        variables = variables.loc[self.visits.append(cohort.adjustment_only_labels.index)]
        terms = AdjustmentTerms.from_variables(variables, shrink_sites=cohort.is_weighted)
        design = build_feature_design(self.features, variables, terms)
        if not cohort.is_weighted:
            return design
        row_count = len(self.visits)
        other_classes = len(cohort.groups) + cohort.adjustment_only_labels.factorize()[0]
        design = replace(design, groups=np.append(self.classes, other_classes))
        other_samples = design.select_rows(np.arange(row_count, len(design))) if len(other_classes) else None
        return replace(
            design.select_rows(np.arange(row_count)),
            weights=cohort.all_weights.to_numpy(),
            adjustment_only_samples=other_samples,
        )

    def build_baseline_design(self) -> DesignMatrix | None:
        """Return the design of the confounds-only baseline, or None if there are no confounds."""
        design = build_confound_design(self.cohort.confounds.loc[self.visits])
        if design is None or not self.cohort.is_weighted:
            return design
        return replace(design, weights=self.cohort.all_weights.to_numpy())
