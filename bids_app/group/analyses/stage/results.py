"""The result of staging one patient group."""

from dataclasses import dataclass
from functools import cached_property

import pandas as pd

from bids_app.group.features.specs import FeatureSetSpec
from bids_app.group.progression.reporting import add_biomarker_display_names
from bids_app.staging.model import EventSequenceModel
from bids_app.staging.verdict import SequenceAssessment
from bids_app.stats.metrics import ALPHA


@dataclass(frozen=True, eq=False)
class GroupStagingResult:
    """The event-based model of `group` against `control`, with its output tables by name."""

    group: str
    control: str
    features: FeatureSetSpec
    tables: dict[str, pd.DataFrame]
    model: EventSequenceModel
    adjusted_biomarkers: pd.DataFrame  # the baseline biomarkers of this group and the controls, in control SDs
    visits: pd.DataFrame  # every staged visit: group, order, years and stage
    clinical_scores: pd.DataFrame  # with the index of `visits`
    baseline_variables: pd.DataFrame  # the covariates and scores of the baseline visits
    assessment: SequenceAssessment
    top_biomarkers: list[str]  # those that differ significantly from the controls, by descending difference

    @cached_property
    def events(self) -> pd.DataFrame:
        """The sequence table, with the display names of its biomarkers."""
        return add_biomarker_display_names(self.tables["sequence"], self.features)

    @property
    def patient_visits(self) -> pd.DataFrame:
        """The staged visits of this group."""
        return self.visits[self.visits["group"] == self.group]

    @property
    def score_columns(self) -> list[str]:
        """The numeric columns of `clinical_scores` that are observed in at least one patient."""
        scores = self.clinical_scores.loc[self.patient_visits.index]
        return list(scores.select_dtypes(float).dropna(axis=1, how="all"))

    @property
    def has_stage_progression(self) -> bool | None:
        """Whether stages increase significantly at follow-up; None if no patient has two staged visits."""
        sign_test = self.tables["sign_test"]
        return None if sign_test.empty else bool(sign_test["p_value"].item() <= ALPHA)
