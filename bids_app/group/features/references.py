"""The spatial references of a study's features, which prediction reuses to measure new participants identically."""

from dataclasses import dataclass, field

import numpy as np

from bids_app.core.atlases.pack import Atlas
from bids_app.core.imaging.template import StudyTemplate
from bids_app.group.features.skeleton import Skeleton


@dataclass(frozen=True, eq=False)
class SpatialReferences:
    templates: dict[str, StudyTemplate] = field(default_factory=dict)  # by modality
    skeleton: Skeleton | None = None
    atlases: dict[str, Atlas] = field(default_factory=dict)  # the user's, by name
    masks: dict[str, np.ndarray] = field(default_factory=dict)  # on the output grid, by the name of a PCA block
