"""The training tasks of the saved classifiers: the feature sets, participants, weights and folds of each."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from bids_app.core.messages import Message
from bids_app.group.confounds import get_overlap_skip_reason
from bids_app.group.disclosure import ProtectedSample
from bids_app.group.features.sets import FeatureSet
from bids_app.group.study.study import Study
from bids_app.learn import validation
from bids_app.learn.learners import Learner
from bids_app.participant.registry import MODALITIES
from bids_app.report.display_names import format_modality
from bids_app.stats.folds import Fold
from bids_app.stats.matching import MIN_GROUP_SIZE
from bids_app.stats.weights import compute_overlap_weights


def _join_regional_blocks(feature_sets: list[FeatureSet]) -> FeatureSet:
    blocks = {block.name: block for features in feature_sets for block in features.blocks if block.is_regional}
    return FeatureSet(tuple(blocks.values()))


def _join_feature_sets(feature_sets: list[FeatureSet]) -> FeatureSet:
    return FeatureSet(tuple(block for features in feature_sets for block in features.blocks))


@dataclass(frozen=True, eq=False)
class TrainingTask:
    """The training sample, outer folds and feature sets of one saved classifier."""

    name: str
    feature_sets: list[FeatureSet]
    groups: list[str]
    labels: pd.Series
    weights: np.ndarray
    splits: list[Fold]

    @property
    def classes(self) -> np.ndarray:
        return pd.Index(self.groups).get_indexer(self.labels)

    @property
    def held_out_rows(self) -> np.ndarray:
        return np.concatenate([test for _, test in self.splits])

    @property
    def visits(self) -> pd.Index:
        """The visits that have all of `feature_sets`."""
        return _join_feature_sets(self.feature_sets).visits

    @property
    def modalities(self) -> tuple[str, ...]:
        return _join_feature_sets(self.feature_sets).spec.modalities

    @property
    def sources(self) -> list[str]:
        return sorted({block.spec.modality or block.name for block in _join_feature_sets(self.feature_sets).blocks})

    @property
    def regional_features(self) -> FeatureSet:
        return _join_regional_blocks(self.feature_sets)

    def get_cache_key(self, features: FeatureSet | None) -> tuple:
        """Return a key that is equal for fits of `features` to the same sample. None denotes the confounds alone."""
        return tuple(self.labels.index), self.weights.tobytes(), features.name if features else self.modalities


def _build_task(
    name: str, feature_sets: list[FeatureSet], study: Study, sample: ProtectedSample, learner: Learner, seed: int
) -> TrainingTask | Message:
    """Return the task for `feature_sets`, or the reason why no classifier can be trained on them."""
    regional_set = _join_regional_blocks(feature_sets)
    joined_set = _join_feature_sets(feature_sets)
    modalities = joined_set.spec.modalities
    has_regional_set = any(set(features.blocks) == set(regional_set.blocks) for features in feature_sets)
    if len(regional_set.blocks) > 1 and not has_regional_set:
        feature_sets = [*feature_sets, regional_set]
    labels = sample.select_labels(joined_set.visits)
    groups = [group for group in study.groups if (labels == group).sum() >= MIN_GROUP_SIZE]
    if len(groups) < 2:
        return Message("too_few_training_groups", t"under two groups have {MIN_GROUP_SIZE} such people")
    labels = labels[labels.isin(groups)]
    if skip_reason := get_overlap_skip_reason(study.get_covariates(modalities).table.loc[labels.index], labels):
        return skip_reason
    weights = compute_overlap_weights(study.get_balancing_variables(modalities).table.loc[labels.index], labels)
    repeat_count = min(
        validation.get_multiclass_repeat_count(len(labels), any(features.is_wide for features in feature_sets)),
        learner.get_repeat_count(labels.value_counts().min()),
    )
    splits = validation.make_outer_folds(labels.to_numpy(str), np.random.default_rng(seed), repeat_count)
    return TrainingTask(name, feature_sets, groups, labels, weights.to_numpy(), splits)


def build_training_tasks(
    feature_sets: list[FeatureSet], study: Study, sample: ProtectedSample, learner: Learner, seed: int
) -> tuple[list[TrainingTask], list[Message]]:
    """Return a task for all `feature_sets` and one for each modality alone, with notes on those that are skipped."""
    if any(features.spec.blocks[0].kind == "planimetry" for features in feature_sets):  # it includes MRPI
        feature_sets = [
            features for features in feature_sets if [block.kind for block in features.spec.blocks] != ["mrpi"]
        ]
    sets_by_task = {"all": feature_sets}
    for modality in (*MODALITIES, None):  # None denotes the user's tables
        modality_sets = [
            features for features in feature_sets if {block.spec.modality for block in features.blocks} == {modality}
        ]
        if 0 < len(modality_sets) < len(feature_sets):
            sets_by_task[modality or "tables"] = modality_sets
    tasks = []
    notes = []
    for name, task_sets in sets_by_task.items():
        result = _build_task(name, task_sets, study, sample, learner, seed)
        if isinstance(result, TrainingTask):
            tasks.append(result)
        else:
            source = format_modality(name)
            notes.append(Message("classifier_not_saved", t"No classifier for {source} data was saved: {result}."))
    return tasks, notes
