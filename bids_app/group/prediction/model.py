"""The saved model. Its fields are stored under the keys in `schema`, so a new field needs a new format version."""

import math
from collections.abc import Mapping, Set
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from bids_app.core.errors import DataError
from bids_app.core.formatting import join_with_and
from bids_app.core.measures import PROCESSING_STAGES, BlockSpec
from bids_app.core.messages import Message
from bids_app.dataset.quality import QcRule
from bids_app.group.component import ModelComponent, ModelContext
from bids_app.group.features.references import SpatialReferences
from bids_app.group.features.specs import FeatureSetParser
from bids_app.group.prediction.out_of_distribution import FeatureDistribution
from bids_app.stats.norms.counts import compute_max_healthy_count
from bids_app.stats.norms.distribution import EXPECTED_ABNORMAL_FRACTION
from bids_app.stats.norms.model import ControlNorms

RETRAIN_HINT = "retrain the model by running its study's participant and group levels with this parkscan"


def describe_changed_methods(stages: Set[str]) -> str:
    """Return a clause stating that the methods of the processing `stages` differ from the training study's."""
    stage_names = join_with_and(PROCESSING_STAGES[name].display_name for name in sorted(stages))
    return f"the method for {stage_names} is not that of the model's study"


@dataclass(frozen=True, eq=False)
class SavedBlock:
    """The training distribution and the control norms of one feature block."""

    modality: str | None  # None for a user's table
    columns: list[str] | None  # None for voxels
    distribution: FeatureDistribution
    norms: ControlNorms | None


def get_table_columns(blocks: Mapping[str, SavedBlock]) -> dict[str, list[str]]:
    """Return the feature names of each of `blocks` that comes from `--features-table`."""
    return {name: block.columns or [] for name, block in blocks.items() if not block.modality}


@dataclass(frozen=True, eq=False)
class SavedModel:
    """All that the predict level needs from a training study."""

    version: str  # of the parkscan that trained it
    is_simulated: bool
    group_column: str
    site_column: str | None
    groups: list[str]
    control_group: str | None
    processing_settings: dict[str, dict[str, Any]]  # the participant level's settings, by modality
    method_versions: dict[str, int]  # by processing stage, keyed as by `qualify_borrowed_stages`
    qc_rules: list[QcRule]
    protocols: list[str]  # of the training scans
    free_water_fit: str | None  # one-shell or two-shell, if the training study had free water
    variable_names: list[str]  # the covariates
    dataset_variables: list[str]  # the covariates that came from the dataset's tables; the others were measured
    variable_ranges: dict[str, list[float]]  # [low, high] of each numeric covariate
    # For each categorical one of `dataset_variables`: the description of each level, or "" if it has none.
    variable_levels: dict[str, dict[str, str]]
    advances_age: bool  # whether a later visit without an age gets the baseline age plus the elapsed time
    training_digests: list[str]  # of the training scans and table rows
    references: SpatialReferences
    blocks: dict[str, SavedBlock]
    components: dict[str, ModelComponent]  # by the name of the analysis, in the order of the registry
    personal_data: list[str]  # descriptions of any data of individual participants that the model holds

    def get_block_specs(self) -> list[BlockSpec]:
        """Return the spec of each of `blocks`. Raise `DataError` if this release does not define one of them."""
        specs = FeatureSetParser(get_table_columns(self.blocks), self.references.atlases).block_specs
        if unknown_names := [name for name in self.blocks if name not in specs]:
            raise DataError(
                f"the model, from parkscan {self.version}, needs the feature set {unknown_names[0]}, which this "
                "release lacks"
            )
        return [specs[name] for name in self.blocks]

    @cached_property
    def context(self) -> ModelContext:
        """The parts of the model that its components may read."""
        return ModelContext(
            groups=self.groups,
            control_group=self.control_group,
            block_specs=dict(zip(self.blocks, self.get_block_specs(), strict=True)),
            block_centres={name: block.distribution.centre for name, block in self.blocks.items()},
        )

    @property
    def is_norms_only(self) -> bool:
        return not self.components

    def compute_max_healthy_count(self, value_counts: Mapping[str, int]) -> int | None:
        """Return the number of abnormal z-scores that 95% of controls do not exceed, or None if it is not known.

        `value_counts` holds a visit's number of z-scores in each block. The blocks are taken to be as correlated with
        each other as they are within.
        """
        total_count = sum(value_counts.values())
        correlation = sum(
            count / total_count * norms.square_correlation
            for name, count in value_counts.items()
            if count and (norms := self.blocks[name].norms)
        )
        if math.isnan(correlation):
            return None
        return compute_max_healthy_count(total_count, EXPECTED_ABNORMAL_FRACTION, correlation)

    def can_predict_without(self, stages: Set[str]) -> bool:
        """Return whether any block remains when the measures of the processing `stages` are unusable."""
        return not self.blocks or any(not spec.processing_stages & stages for spec in self.get_block_specs())

    def list_caveats(self) -> list[Message]:
        """List the limitations that apply to every prediction, those of the components first."""
        caveats = [caveat for component in self.components.values() for caveat in component.list_caveats()]
        return caveats + self.list_study_caveats()

    def list_study_caveats(self) -> list[Message]:
        """List the limitations that come from the training study, and from no component."""
        caveats = []
        if self.is_norms_only and not self.control_group:
            group = self.groups[0]
            caveats.append(
                Message(
                    "norms_without_controls",
                    t"The norms are those of the study's group {group}, who are not known to be healthy.",
                )
            )
        if self.is_simulated:
            caveats.append(Message("model_trained_on_simulation", t"The model was trained on simulated data."))
        return caveats
