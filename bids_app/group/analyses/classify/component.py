"""The saved classifiers as a component of the model, and the probabilities that they give a new visit."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self

import pandas as pd

from bids_app.core.measures import BlockSpec
from bids_app.core.messages import Message
from bids_app.group.analyses.classify.classifier import (
    BlockSelector,
    ClassDecision,
    CrossValidationMetrics,
    EnsembleClassifier,
    EnsembleMember,
    NoveltyDetector,
    PairModel,
    PairwiseMetrics,
)
from bids_app.group.analyses.classify.prediction_report import (
    build_classifier_description,
    build_classifier_overview,
    build_classifier_sheet_part,
    list_classifier_caveats,
)
from bids_app.group.component import (
    ComponentDescription,
    ComponentOverview,
    ComponentScore,
    ModelComponent,
    ModelContext,
    PredictionInput,
    VisitDiagnosis,
)
from bids_app.group.disclosure import ProtectedSample
from bids_app.learn.svm import DecisionFunction
from bids_app.stats.nearest_group import NearestCentroidModel
from bids_app.stats.terms import AdjustmentTerms

NOVELTY_WARNING = Message(
    "visit_unlike_every_group",
    t"the person is far from every group of the study, and may have a disorder that it lacks",
)
_NO_CLASSIFIER_WARNING = Message("no_usable_classifier", t"no classifier has the data that it needs")


@dataclass(frozen=True, eq=False)
class ClassifierComponent(ModelComponent):
    """One classifier for each combination of data sources. It writes the columns `probability_GROUP`."""

    classifiers: list[EnsembleClassifier]

    def apply_disclosure_control(self, sample: ProtectedSample, specs: Sequence[BlockSpec]) -> Self:
        return self  # `train_classifiers` fits them on the protected sample.

    def _select_classifier(self, visit: PredictionInput, context: ModelContext) -> EnsembleClassifier | None:
        """Return the classifier for the data that `visit` has. One that needs a scan that failed QC comes last."""
        failed_modalities = visit.failed_modalities
        valid_sources = {context.block_specs[name].modality or name for name in visit.values} - failed_modalities
        candidates = [
            subset for classifier in self.classifiers if (subset := classifier.subset_to_blocks(visit.values))
        ]
        return min(
            candidates,
            key=lambda classifier: (
                bool(failed_modalities & classifier.modalities),
                not valid_sources >= set(classifier.required_sources),
            ),
            default=None,
        )

    def score_visit(self, visit: PredictionInput, context: ModelContext) -> ComponentScore:
        classifier = self._select_classifier(visit, context)
        if classifier is None:
            empty_cells = {f"probability_{group}": None for group in context.groups}
            return ComponentScore(cells=empty_cells, warnings=[_NO_CLASSIFIER_WARNING])

        probabilities = classifier.predict_probabilities(visit.values, context.block_centres, visit.variables)
        decision = ClassDecision.from_probabilities(probabilities, classifier)
        warnings = []
        for member in classifier.members:
            warnings += member.terms.describe_unknown_variables(visit.variables[tuple(member.modalities)])
        if classifier.novelty_detector and classifier.novelty_detector.is_novel(visit.values, visit.variables):
            warnings.append(NOVELTY_WARNING)
        cells = {f"probability_{group}": probabilities.get(group) for group in context.groups}
        return ComponentScore(
            cells={**cells, "predicted_group": decision.top_group, "classifier": classifier.name},
            warnings=warnings,
            diagnosis=VisitDiagnosis(decision.candidate_groups, classifier.modalities),
            build_sheet_part=partial(build_classifier_sheet_part, classifier, decision),
        )

    def list_personal_data(self) -> list[str]:
        if any(classifier.has_support_vectors for classifier in self.classifiers):
            return ["the RBF support vectors, which are training participants' selected features"]
        return []

    def list_caveats(self) -> list[Message]:
        return list_classifier_caveats(self.classifiers)

    def build_description(self, context: ModelContext) -> ComponentDescription:
        return build_classifier_description(self.classifiers, context)

    def build_overview(self, predictions: pd.DataFrame, context: ModelContext) -> ComponentOverview:
        return build_classifier_overview(self.classifiers, predictions, context)


ClassifierComponent.stored_keys = {
    ClassifierComponent: {"classifiers": "classifiers"},
    EnsembleClassifier: {
        "name": "name",
        "required_sources": "sources",
        "members": "members",
        "calibration_slopes": "slopes",
        "metrics": "record",
        "novelty_detector": "likeness",
    },
    EnsembleMember: {
        "feature_set_name": "features",
        "modalities": "modalities",
        "terms": "terms",
        "pair_models": "pairs",
        "pair_weights": "shares",
    },
    PairModel: {
        "selectors": "inputs",
        "adjustment": "adjustment",
        "decision_function": "machine",
        "decision_std": "spread",
        "imputes_raw_mean": "fills_gaps",
    },
    BlockSelector: {"block_name": "block", "column_indices": "columns", "axes": "axes"},
    DecisionFunction: {
        "support_vectors": "support",
        "dual_coefficients": "beta",
        "intercept": "intercept",
        "kernel_width": "width",
    },
    CrossValidationMetrics: {
        "balanced_accuracy": "balanced_accuracy",
        "ci_low": "ci_low",
        "ci_high": "ci_high",
        "calibration_error": "calibration_error",
        "confounds_accuracy": "confounds_accuracy",
        "participant_counts": "people",
        "min_effective_size": "least_effective",
        "pairwise_metrics": "pairs",
    },
    PairwiseMetrics: {"groups": "groups", "balanced_accuracy": "balanced_accuracy", "ci_low": "ci_low"},
    NoveltyDetector: {
        "block_names": "blocks",
        "modalities": "modalities",
        "terms": "terms",
        "distance_model": "groups",
    },
    NearestCentroidModel: {
        "adjustment": "adjustment",
        "centroids": "centres",
        "precision": "precision",
        "distance_threshold": "limit",
    },
    AdjustmentTerms: {"coding": "coding", "sites": "sites"},
}
