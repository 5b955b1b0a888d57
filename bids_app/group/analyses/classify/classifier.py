"""A saved classifier, which holds only the inputs that it uses, and the decision that its probabilities support."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bids_app.learn import multiclass
from bids_app.learn.svm import DecisionFunction
from bids_app.report.display_names import format_modality
from bids_app.stats.adjustment import CovariateAdjustment
from bids_app.stats.nearest_group import NearestCentroidModel
from bids_app.stats.terms import AdjustmentTerms
from bids_app.stats.weights import compute_required_effective_size

type BlockValues = Mapping[str, np.ndarray]  # by block name
type CovariatesByModality = Mapping[tuple[str, ...], Mapping[str, Any]]  # for each combination of modalities

MIN_DECISIVE_ODDS = 2  # the ratio of the highest probability to the next, below which a decision is indecisive
_DISPLAY_NAMES = {"all": "main", "tables": "table"}  # any other classifier is named after its modality


@dataclass(frozen=True, eq=False)
class BlockSelector:
    """The SVM's inputs from one block: the values at `column_indices`, or the centred voxels projected on `axes`."""

    block_name: str
    column_indices: np.ndarray | None = None
    axes: np.ndarray | None = None

    def extract_inputs(self, values: np.ndarray, centre: np.ndarray) -> np.ndarray:
        return values[self.column_indices] if self.axes is None else np.nan_to_num(values - centre) @ self.axes


@dataclass(frozen=True, eq=False)
class PairModel:
    """The saved binary classifier of one pair of groups in one feature set."""

    selectors: list[BlockSelector]
    adjustment: CovariateAdjustment
    decision_function: DecisionFunction
    decision_std: float
    # Whether missing inputs are imputed with the raw mean before adjustment, which migrated models require.
    imputes_raw_mean: bool = False

    def compute_decision(
        self, values: BlockValues, centres: BlockValues, terms: AdjustmentTerms, variables: Mapping[str, Any]
    ) -> float:
        """Return one visit's decision value in units of `decision_std`. It is positive for the second group."""
        row = np.concatenate(
            [
                selector.extract_inputs(values[selector.block_name].astype(float), centres[selector.block_name])
                for selector in self.selectors
            ]
        )
        if self.imputes_raw_mean:
            row = np.where(np.isnan(row), self.adjustment.feature_means, row)
        adjusted_inputs = self.adjustment.apply(terms.build_participant_design(row, variables), self.adjustment.scale)
        return self.decision_function.compute_decisions(adjusted_inputs).item() / self.decision_std


@dataclass(frozen=True, eq=False)
class EnsembleMember:
    """The pair models of one feature set, in the order of `multiclass.list_class_pairs`."""

    feature_set_name: str
    modalities: list[str]
    terms: AdjustmentTerms
    pair_models: list[PairModel]
    pair_weights: np.ndarray  # (pair,): this member's weight in each pair's pooled decision

    @property
    def block_names(self) -> list[str]:
        return [selector.block_name for selector in self.pair_models[0].selectors]

    def compute_decisions(
        self, values: BlockValues, centres: BlockValues, variables: CovariatesByModality
    ) -> np.ndarray:
        covariates = variables[tuple(self.modalities)]
        return np.array([pair.compute_decision(values, centres, self.terms, covariates) for pair in self.pair_models])


@dataclass(frozen=True, eq=False)
class NoveltyDetector:
    """A model of the groups' regional features, which detects a visit that is far from every group."""

    block_names: list[str]
    modalities: list[str]
    terms: AdjustmentTerms
    distance_model: NearestCentroidModel

    def is_novel(self, values: BlockValues, variables: CovariatesByModality) -> bool:
        """Return whether a visit exceeds the distance threshold. It is False if `values` lacks a required block."""
        if not values.keys() >= set(self.block_names):
            return False
        row = np.concatenate([values[name] for name in self.block_names]).astype(float)
        distance = self.distance_model.compute_distances(
            self.terms.build_participant_design(row, variables[tuple(self.modalities)])
        )
        return bool(distance.item() > self.distance_model.distance_threshold)


@dataclass(frozen=True)
class PairwiseMetrics:
    """The cross-validated accuracy of one pair's decision, in the participants of those two groups."""

    groups: list[str]
    balanced_accuracy: float
    ci_low: float


@dataclass(frozen=True)
class CrossValidationMetrics:
    """The nested cross-validation metrics of the whole procedure, including the weighting of feature sets."""

    balanced_accuracy: float
    ci_low: float
    ci_high: float
    calibration_error: float
    confounds_accuracy: float | None
    participant_counts: dict[str, int]  # by group
    min_effective_size: float  # the smallest group's effective size, after balancing
    pairwise_metrics: list[PairwiseMetrics]  # may be empty in a migrated model


@dataclass(frozen=True, eq=False)
class EnsembleClassifier:
    """A calibrated multiclass classifier that pools the pairwise decisions of several feature sets."""

    name: str  # "all", "tables", or the name of a modality
    required_sources: list[str]  # the modalities and tables that a visit must have
    members: list[EnsembleMember]
    calibration_slopes: np.ndarray
    metrics: CrossValidationMetrics
    novelty_detector: NoveltyDetector | None

    @property
    def title(self) -> str:
        return f"{_DISPLAY_NAMES.get(self.name) or format_modality(self.name)} classifier"

    @property
    def groups(self) -> list[str]:
        return list(self.metrics.participant_counts)

    @property
    def modalities(self) -> set[str]:
        return {modality for member in self.members for modality in member.modalities}

    @property
    def block_names(self) -> list[str]:
        member_block_names = [name for member in self.members for name in member.block_names]
        return list(
            dict.fromkeys(member_block_names + (self.novelty_detector.block_names if self.novelty_detector else []))
        )

    @property
    def has_support_vectors(self) -> bool:
        return any(pair.decision_function.kernel_width for member in self.members for pair in member.pair_models)

    @property
    def is_above_chance(self) -> bool:
        return self.metrics.ci_low > 1 / len(self.groups)

    def can_discriminate(self, first: str, second: str) -> bool:
        """Return whether the pair's accuracy is above chance. Without pairwise metrics, return `is_above_chance`."""
        results = (pair.ci_low > 0.5 for pair in self.metrics.pairwise_metrics if {first, second} == set(pair.groups))
        return next(results, self.is_above_chance)

    @property
    def has_confound_overlap(self) -> bool:
        min_group_size = min(self.metrics.participant_counts.values())
        return self.metrics.min_effective_size >= compute_required_effective_size(min_group_size)

    def subset_to_blocks(self, block_names: Collection[str]) -> EnsembleClassifier | None:
        """Keep the members that need only `block_names`. Return None if that leaves a pair with zero weight."""
        members = [member for member in self.members if set(member.block_names) <= set(block_names)]
        if not members or not np.sum([member.pair_weights for member in members], 0).all():
            return None
        return replace(self, members=members)

    def predict_probabilities(
        self, values: BlockValues, centres: BlockValues, variables: CovariatesByModality
    ) -> dict[str, float]:
        """Return each group's probability for one visit, under equal priors. `centres` are the training means."""
        decisions = [member.compute_decisions(values, centres, variables) for member in self.members]
        pooled = np.average(decisions, axis=0, weights=[member.pair_weights for member in self.members])
        probabilities = multiclass.compute_class_probabilities(
            pooled[:, None], self.calibration_slopes, len(self.groups)
        )
        return dict(zip(self.groups, probabilities[:, 0].tolist(), strict=True))


@dataclass(frozen=True)
class ClassDecision:
    """The groups that one visit's probabilities support, given the classifier's cross-validated accuracy."""

    ranked_probabilities: dict[str, float]  # by group, in descending order
    close_groups: list[str]  # those within `MIN_DECISIVE_ODDS` of `top_group`
    indistinguishable_groups: list[str]  # those not discriminated from `top_group` above chance
    is_classifier_valid: bool  # whether it is above chance overall, and its groups overlap in their confounds

    @classmethod
    def from_probabilities(cls, probabilities: Mapping[str, float], classifier: EnsembleClassifier) -> ClassDecision:
        ranked = dict(sorted(probabilities.items(), key=lambda entry: -entry[1]))
        top_group, *other_groups = ranked
        close_groups = [group for group in other_groups if MIN_DECISIVE_ODDS * ranked[group] > ranked[top_group]]
        indistinguishable_groups = [
            group for group in other_groups if not classifier.can_discriminate(top_group, group)
        ]
        return cls(
            ranked,
            close_groups,
            indistinguishable_groups,
            classifier.is_above_chance and classifier.has_confound_overlap,
        )

    @property
    def top_group(self) -> str:
        return next(iter(self.ranked_probabilities))

    @property
    def candidate_groups(self) -> list[str]:
        """`top_group`, followed by the groups that cannot be ruled out."""
        if self.close_groups:
            return [self.top_group, *self.close_groups]
        second_group = list(self.ranked_probabilities)[1]
        return [self.top_group, second_group] if second_group in self.indistinguishable_groups else [self.top_group]

    @property
    def is_decisive(self) -> bool:
        return len(self.candidate_groups) == 1

    @property
    def is_uncertain(self) -> bool:
        return bool(self.close_groups or self.indistinguishable_groups or not self.is_classifier_valid)
